"""A run's report.html, and the command in it."""

import html
import re
import shlex
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import transformers as hf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

import hydratune
from helpers import ROOT, demo_rows, interrupted, losses, run, run_here, train, write_csv, write_questions
from hydratune.config.composition import overrides_of
from hydratune.reporting.charts import Axis
from hydratune.storage import read_record
from test_data import quick

ATTACK = "<script>alert(1)</script> {{ 7*7 }} ${oc.env:HOME}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.source = set(), set(), path.read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    @property
    def command(self):
        return shlex.split(html.unescape(re.findall("<pre>(.*?)</pre>", self.source, re.S)[-1]))


def test_the_diagnosis_agrees_with_the_exported_model(models, tmp_path):
    train(tmp_path, models("bert"))
    rows, diagnosis = demo_rows("test"), read_record(tmp_path / "diagnosis.json")["test"]
    answers = hf.pipeline("text-classification", str(tmp_path / "model"), device="cpu")([row["text"] for row in rows])
    expected = confusion_matrix([row["label"] for row in rows], [answer["label"] for answer in answers])
    assert diagnosis["confusion"] == [[*cell, expected[tuple(cell)]] for cell in np.argwhere(expected).tolist()]
    wrong = [
        (answer["score"], row["text"])
        for answer, row in zip(answers, rows, strict=True)
        if answer["label"] != row["label"]
    ]
    assert [each["texts"][0] for each in diagnosis["mistakes"][:3]] == [text for _, text in sorted(wrong)[:-4:-1]]
    confidence = sum(each["confidence"] * each["rows"] for each in diagnosis["calibration"])
    assert confidence == pytest.approx(sum(answer["score"] for answer in answers), abs=1e-4)

    written = (tmp_path / "report.html").read_text()
    assert html.escape(max(wrong)[1], quote=False) in html.unescape(written)
    (tmp_path / "report.html").unlink()
    assert "accuracy" in run("report", tmp_path).stdout
    assert (tmp_path / "report.html").read_text() == written


@pytest.mark.parametrize("task", ["classification", "many", "multilabel", "regression"])
def test_users_words_stay_text_and_the_command_repeats_the_run(models, tmp_path, task):
    label = {
        "classification": lambda index: f"{ATTACK} {index % 3}",
        "many": lambda index: f"{ATTACK} {index % 40}",
        "multilabel": lambda index: f"{ATTACK} {index % 3},b{index % 2}",
        "regression": lambda index: index / 100,
    }[task]
    rows = [(f"{ATTACK} {row['text']}", label(index)) for index, row in enumerate(demo_rows())]
    path = write_csv(tmp_path / "Tom's rows.csv", [("${text}", "${a b"), *rows])
    data = [f"data.path={path}", "data.text=${text}", "data.label=${a b", f"data.task={task.replace('many', 'auto')}"]
    result = train(tmp_path / "run", models("bert"), "trainer=smoke", *data)
    page = Page(tmp_path / "run/report.html")
    assert ATTACK in html.unescape(page.source)
    assert all(ATTACK in name for name in result["data"]["labels"] if not name.startswith("b"))
    assert "svg" in page.tags and not page.tags & {"script", "link", "img"} and not page.attributes & {"src", "href"}
    hydratune.train(hydratune.compose(*page.command[3:]), tmp_path / "again")
    assert losses(tmp_path / "again") == losses(tmp_path / "run")


def test_the_report_of_a_killed_run_has_its_best_model_so_far(models, tmp_path, monkeypatch):
    interrupted(monkeypatch, 5, tmp_path, models("bert"), "trainer.eval_every=2", "hub.repo=me/tuned")
    best = read_record(tmp_path / "result.json")["valid"]["accuracy"]
    copy = shutil.copytree(tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))
    assert run_here("report", copy) is None
    assert all(part in Page(copy / "report.html").source for part in (f"{best:.4f}", "after 5 of"))
    (tmp_path / "result.json").unlink()
    assert run_here("report", tmp_path) is None
    page = Page(tmp_path / "report.html")
    assert all(part in page.source for part in (f"{best:.4f}", "valid accuracy", "Confusion", "confident mistakes"))
    assert not [argument for argument in page.command if argument.startswith("hub.")]


def test_the_report_says_that_one_command_does_not_repeat_a_lengthened_run(models, tmp_path):
    train(tmp_path, models("bert"), "trainer.max_steps=2")
    assert "made longer" not in Page(tmp_path / "report.html").source
    train(None, models("bert"), "trainer.max_steps=4", f"resume={tmp_path}")
    assert "made longer after step 2" in Page(tmp_path / "report.html").source


def test_a_language_models_report_shows_its_answers(models, tmp_path):
    data = ["data=qa", f"data.path={write_questions(tmp_path / 'qa.jsonl')}"]
    train(tmp_path / "run", models("gpt2"), "trainer=smoke", *data)
    assert re.search("Sample generations.*It is ", Page(tmp_path / "run/report.html").source, re.S)


@pytest.mark.parametrize("path", sorted((ROOT / "conf/experiment").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_presets_settings_can_be_typed(path):
    config = hydratune.compose(f"experiment={path.stem}")
    assert hydratune.compose(*overrides_of(config)) == config


@settings(quick, max_examples=15)
@given(st.text("a1 ,'\"\\${}=[]:é\n", min_size=1, max_size=8))
def test_any_words_survive_the_command_line(words):
    config = hydratune.compose()
    config.data.text = config.data.path = words
    config.data.label_names, config.data.source = [words, "1"], {"_target_": "a.b", "x y": [words, None]}
    assert hydratune.compose(*overrides_of(config)) == config


@quick
@example([1e-4, 1.0000000000000002e-4])
@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=5))
def test_an_axis_holds_its_values(values):
    axis = Axis(values, 10, 200)
    assert all(10 <= axis(value) <= 200 for value in values) and 2 <= len(axis.ticks) <= 8


def test_a_run_made_longer_and_stopped_does_not_show_its_old_models_scores(models, tmp_path, monkeypatch):
    train(tmp_path, models("bert"), "trainer=smoke")
    assert "Test rows" in (tmp_path / "report.html").read_text()
    interrupted(monkeypatch, 6, tmp_path, models("bert"), "trainer.max_steps=9", f"resume={tmp_path}")
    assert run_here("report", tmp_path) is None
    assert "Test rows" not in (tmp_path / "report.html").read_text()
