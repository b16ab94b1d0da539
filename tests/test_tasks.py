"""Each task from a file to predictions, checked against transformers, peft and scikit-learn."""

import csv
import json
import math
import os
import shutil

import numpy as np
import openpyxl
import pandas as pd
import peft
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from scipy import stats
from sklearn import metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hydratune
from helpers import (
    DEMO,
    demo_rows,
    events,
    last_weights,
    losses,
    read_jsonl,
    run,
    settings,
    train,
    write_csv,
    write_jsonl,
    write_questions,
)
from hydratune.commands.evaluate import evaluate
from hydratune.commands.inspect_data import inspect_data
from hydratune.commands.predict import predict
from hydratune.config.schema import DataConfig, EvalConfig, HardwareConfig, PredictConfig
from hydratune.data.examples import Example
from hydratune.errors import UserError
from hydratune.tasks.base import Goal
from hydratune.tasks.labelled import matthews
from test_data import dataset, quick

EXACT = HardwareConfig(device="cpu", precision="fp32")
TEXTS, LABELS = ([row[key] for row in demo_rows("test")] for key in ("text", "label"))


def predictions(folder, source, name="out.jsonl", **keys):
    output = folder.parent / name
    predict(PredictConfig(run=str(folder), input=str(source), output=str(output), hardware=EXACT, **keys), [])
    return read_jsonl(output) if name.endswith("jsonl") else output


def pipeline(folder, task="text-classification"):
    return hf.pipeline(task, model=str(folder / "model"), device="cpu")


@pytest.fixture(scope="module")
def classifier(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier") / "run"
    return folder, train(folder, models("bert"), "trainer.epochs=6", "data.max_length=16")


def test_in_a_new_process_predict_eval_and_pipeline_agree_with_the_run(classifier, tmp_path):
    (folder, result), exact = classifier, ["hardware.precision=fp32", "hardware.device=cpu"]
    run("predict", f"run={folder}", f"input={DEMO / 'test.csv'}", "output=out.jsonl", *exact, cwd=tmp_path)
    run("eval", f"run={folder}", "output=scores.json", *exact, cwd=tmp_path)
    ours, stock = read_jsonl(tmp_path / "out.jsonl"), pipeline(folder)(TEXTS, truncation=True)
    predicted = [row["label"] for row in ours]
    assert [row["text"] for row in ours] == TEXTS
    assert predicted == [row["label"] for row in stock]
    assert [row["score"] for row in ours] == pytest.approx([row["score"] for row in stock], abs=1e-5)
    assert json.loads((tmp_path / "scores.json").read_text())["loss"] == pytest.approx(result["test"]["loss"], abs=1e-6)
    assert result["test"]["accuracy"] == metrics.accuracy_score(LABELS, predicted)
    assert result["test"]["f1_macro"] == pytest.approx(metrics.f1_score(LABELS, predicted, average="macro"))
    assert result["test"]["mcc"] == pytest.approx(metrics.matthews_corrcoef(LABELS, predicted))
    assert result["test"]["per_class"]["sport"]["examples"] == 15
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.jsonl", "scores.json"]


def test_predict_one_text(classifier):
    text = "Salt, then pepper? It's ${oc.env:HOME} (a=b)"
    record = json.loads(run("predict", f"run={classifier[0]}", f"text={text}", "hardware.precision=fp32").stdout)
    assert (record["text"], record["label"]) == (text, pipeline(classifier[0])(text, truncation=True)[0]["label"])


def test_predict_the_lines_of_a_text_file(classifier, tmp_path):
    (path := tmp_path / "lines.txt").write_text("one, two\n\nthree\n")
    predict(
        PredictConfig(str(classifier[0]), str(path), str(tmp_path / "out"), data=DataConfig(text="body")), ["data.text"]
    )
    assert [(row["row"], row["text"]) for row in read_jsonl(tmp_path / "out")] == [
        (1, "one, two"),
        (2, ""),
        (3, "three"),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", 'text\none\n""\ntwo\n\n'), ("a.json", '[{"text": "one"}, {"text": ""}, {"text": "two"}]')],
)
def test_an_empty_text_alone_in_its_row_keeps_its_place(classifier, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [row["text"] for row in predictions(classifier[0], tmp_path / name)] == ["one", "", "two"]


def test_a_checkpoint_with_other_names_is_refused(models, tmp_path):
    weights = shutil.copytree(models("bert"), tmp_path / "wrapped") / "model.safetensors"
    save_file({f"net.{name}_": tensor.clone() for name, tensor in load_file(weights).items()}, weights)
    with pytest.raises(UserError, match=r"lacks \d+ of its architecture's weights"):
        train(tmp_path / "run", weights.parent)


def test_eval_on_another_file(classifier, tmp_path):
    path = write_csv(
        tmp_path / "new.csv", [("Body", "label"), *zip(TEXTS, map(str.upper, LABELS), strict=True)], delimiter=";"
    )
    config = EvalConfig(str(classifier[0]), DataConfig(path=str(path), text="body"), EXACT)
    assert evaluate(config, ["data.path", "data.text"])["accuracy"] == classifier[1]["test"]["accuracy"]


@pytest.mark.parametrize("hidden", [[("text",), (TEXTS[0],)], [("text", "label"), (TEXTS[0], -1)]])
def test_eval_on_a_folder_passes_over_a_test_file_without_labels(classifier, tmp_path, hidden):
    write_csv(tmp_path / "test.csv", hidden)
    shutil.copy(DEMO / "test.csv", tmp_path / "dev.csv")
    config = EvalConfig(str(classifier[0]), DataConfig(path=str(tmp_path)), EXACT)
    assert evaluate(config, ["data.path"])["accuracy"] == classifier[1]["test"]["accuracy"]
    (tmp_path / "dev.csv").rename(tmp_path / "train.csv")
    with pytest.raises(UserError, match="label"):
        evaluate(config, ["data.path"])


def test_outputs_keep_every_row_and_users_text_stays_text(classifier, tmp_path):
    texts = ["", "=HYPERLINK(1)", "NA", 'a,"b"\nc']
    source = write_csv(tmp_path / "in.csv", [("id", "text"), *enumerate(texts)])
    folder, expected = classifier[0], predictions(classifier[0], source)
    assert [(row["text"], row["label"] is None) for row in expected] == [(text, not text) for text in texts]
    assert json.loads(predictions(folder, source, "out.json").read_text()) == expected
    assert pd.read_parquet(predictions(folder, source, "out.parquet")).label[1:].tolist() == [
        row["label"] for row in expected[1:]
    ]
    with predictions(folder, source, "out.csv").open(newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == ["", "'=HYPERLINK(1)", *texts[2:]]
    cell = openpyxl.load_workbook(predictions(folder, source, "out.xlsx")).active["B3"]
    assert (cell.value, cell.data_type) == (texts[1], "s")


def test_predict_never_destroys_a_file(classifier, tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"text": "fine"}\n' * 5000 + "broken\n")
    (earlier := tmp_path / "earlier.jsonl").write_text("kept")
    for output, message in [
        (source, "overwrite"),
        (classifier[0] / "result.json", "overwrite"),
        (earlier, "line 5001"),
    ]:
        before = output.read_bytes()
        with pytest.raises(UserError, match=message):
            predict(PredictConfig(str(classifier[0]), str(source), str(output)), [])
        assert output.read_bytes() == before


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "modernbert", "gpt2", "electra"])
def test_lora_adapter_and_merged_model_both_reload_with_their_head(models, tmp_path, family):
    result = train(tmp_path, models(family), "model.lora.rank=4", "trainer.max_steps=12")
    tokenizer, names = hf.AutoTokenizer.from_pretrained(tmp_path / "model"), result["data"]["labels"]
    merged = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "adapter", num_labels=4)
    adapted.config.pad_token_id = merged.config.pad_token_id
    batch, labels = (
        tokenizer(TEXTS, padding=True, return_tensors="pt"),
        torch.tensor([names.index(name) for name in LABELS]),
    )
    for model in (merged, adapted):
        assert model.eval()(**batch, labels=labels).loss.item() == pytest.approx(result["test"]["loss"], abs=1e-5)
    saved = last_weights(tmp_path)
    assert any("lora_B" in name and weight.any() for name, weight in saved.items())
    assert sum(weight.numel() for weight in saved.values()) < merged.num_parameters() / 4


def test_lora_trains_an_output_layer_that_the_model_lacked(models, tmp_path):
    body = shutil.copytree(models("llama"), tmp_path / "body")
    hf.AutoModel.from_pretrained(body, tie_word_embeddings=False).save_pretrained(body)
    data = ["data=qa", f"data.path={write_questions(tmp_path / 'qa.jsonl')}", "model.dropout=0"]
    for path in ("packed", "padded"):
        recipe = ["model.lora.rank=4", "trainer.max_steps=4", f"hardware.packed={path == 'packed'}"]
        assert train(tmp_path / path, body, *data, *recipe)["devices"][0]["path"] == path
    assert losses(tmp_path / "packed") == pytest.approx(losses(tmp_path / "padded"), abs=1e-5)


def test_a_misspelt_lora_target_is_refused(models, tmp_path):
    with pytest.raises(UserError, match=r"no layer kye.*key"):
        train(tmp_path, models("bert"), "model.lora.rank=4", "model.lora.targets=[query,kye]")


def test_multilabel(models, tmp_path):
    def labels(row):
        return [row["label"], *["long"] * (len(row["text"]) > 48)]

    for split in ("train", "test"):
        write_jsonl(tmp_path / f"{split}.jsonl", [row | {"label": labels(row)} for row in demo_rows(split)])
    result = train(
        folder := tmp_path / "run", models("bert"), f"data.path={tmp_path}", "trainer.class_weights=balanced"
    )
    ours, names = predictions(folder, tmp_path / "test.jsonl"), result["data"]["labels"]
    for row, stock in zip(ours, pipeline(folder)(TEXTS, top_k=None), strict=True):
        assert row["probabilities"] == pytest.approx({each["label"]: each["score"] for each in stock}, abs=1e-5)
    truth, guess = (
        [[name in row for name in names] for row in rows]
        for rows in (map(labels, demo_rows("test")), [row["labels"] for row in ours])
    )
    assert result["test"]["f1_micro"] == pytest.approx(metrics.f1_score(truth, guess, average="micro"))
    assert result["test"]["f1_macro"] == pytest.approx(metrics.f1_score(truth, guess, average="macro"))


def test_regression_on_pairs(models, tmp_path):
    for split in ("train", "test"):
        rows = [(row["label"], row["text"], len(row["text"]) / 49) for row in demo_rows(split)]
        write_csv(tmp_path / f"{split}.csv", [("text", "other", "label"), *rows])
    result = train(folder := tmp_path / "run", models("bert"), f"data.path={tmp_path}", "data.text_pair=other")
    ours, truth = [row["value"] for row in predictions(folder, tmp_path / "test.csv")], [row[2] for row in rows]
    stock = pipeline(folder)([{"text": first, "text_pair": second} for first, second, _ in rows])
    assert ours == pytest.approx([row["score"] for row in stock], abs=1e-5)
    assert result["test"]["pearson"] == pytest.approx(stats.pearsonr(ours, truth)[0], abs=1e-4)
    assert result["test"]["spearman"] == pytest.approx(stats.spearmanr(ours, truth)[0], abs=1e-4)
    assert result["valid"]["mse"] == min(losses(folder, "valid")) < losses(folder)[0]

    def scored(*values):
        path = write_csv(tmp_path / "new.csv", [("text", "other", "label"), *(("a", "b", value) for value in values)])
        return evaluate(EvalConfig(str(folder), DataConfig(path=str(path)), EXACT), ["data.path"])["examples"]

    assert scored(-1, -1, 0.5) == 3
    with pytest.raises(UserError, match="2 of 2 rows skipped: no label"):
        scored(-1.0, -1.0)


def test_scratch_builds_its_vocabulary_from_training_text_alone(tmp_path):
    sizes = [f"model.scratch.{size}" for size in ("layers=2", "width=32", "heads=2", "hidden=64", "min_count=2")]
    result = train(tmp_path, None, "model=scratch", *sizes, "trainer.epochs=40")
    classify = pipeline(tmp_path)
    vocabulary = classify.tokenizer.get_vocab()
    assert "the" in vocabulary and not {"The", "risotto"} & set(vocabulary)
    assert metrics.accuracy_score(LABELS, [row["label"] for row in classify(TEXTS)]) == result["test"]["accuracy"]
    assert losses(tmp_path)[-1] < losses(tmp_path)[0] / 2


METRIC = """
import datasets
import evaluate

class Errors(evaluate.Metric):
    def _info(self):
        features = datasets.Features(predictions=datasets.Value("int32"), references=datasets.Value("int32"))
        return evaluate.MetricInfo(description="", citation="", inputs_description="", features=features)

    def _compute(self, predictions, references, each=1):
        return {"errors": float(each * sum(p != r for p, r in zip(predictions, references)))}
"""


def test_a_metric_of_evaluate_can_pick_the_best_model(models, tmp_path):
    (tmp_path / "errors").mkdir()
    (tmp_path / "errors/errors.py").write_text(METRIC)
    metric = [
        f"trainer.extra_metrics=[{{path:{tmp_path / 'errors'},each:2}}]",
        "trainer.metric=errors",
        "trainer.maximize=false",
    ]
    result = train(tmp_path / "run", models("bert"), *metric)
    assert result["test"]["errors"] == pytest.approx(2 * 60 * (1 - result["test"]["accuracy"]))
    assert result["valid"]["errors"] == min(event["errors"] for event in events(tmp_path / "run", "valid"))


@pytest.mark.parametrize(
    ("family", "prompt", "answer"),
    [
        ("gpt2", "the sauce\n", "the team<|end|>"),
        ("llama-chat", "<|turn|>user\nthe sauce<|done|>\n<|turn|>assistant\n", "the team<|done|>"),
        ("gpt2-wordpiece", "[CLS] the sauce [SEP]", "the team [SEP]"),
    ],
)
def test_only_the_answer_and_its_end_carry_loss(models, tmp_path, family, prompt, answer):
    data = ["data=qa", f"data.path={write_questions(tmp_path / 'qa.jsonl')}"]
    task = dataset(models(family), *data).task
    row = task.encode([Example("the sauce", "the team")])
    assert [task.tokenizer.decode(row.ids[row.marks == mark]) for mark in (0, 1)] == [prompt, answer]
    long = task.tokenize([Example("the sauce " * 99, "the team"), Example("the sauce", "the team " * 99)], 40)
    assert long.lengths.tolist() == [40, 40]
    assert task.tokenizer.decode(long[0]).endswith(answer) and long[1][-1] != task.end_id
    row = dataset(models(family), *data, "data.loss_on=all").task.encode([Example("the sauce", "the team")])
    assert row.marks.tolist() == [0] + [1] * (len(row.ids) - 1)


@pytest.mark.parametrize(
    ("family", "override"),
    [("gpt2", "data.streaming=true"), ("llama-chat", "seed=1"), ("gpt2-wordpiece", "seed=1"), ("neox", "seed=1")],
)
def test_a_language_model_learns_to_answer_and_to_stop(models, tmp_path, family, override):
    path, folder = write_questions(tmp_path / "qa.jsonl"), tmp_path / "run"
    result = train(
        folder, models(family), "data=qa", f"data.path={path}", "trainer.lr=1e-2", "trainer.epochs=4", override
    )
    assert result["valid"]["perplexity"] == pytest.approx(math.exp(result["valid"]["loss"]))
    answers = [
        row["answer"] for row in predictions(folder, write_csv(tmp_path / "in.csv", [["question"], *zip(TEXTS[:9])]))
    ]
    assert {answer.replace(" .", ".") for answer in answers} <= {f"It is {label}." for label in LABELS}
    if family == "gpt2":
        stock = pipeline(folder, "text-generation")(
            [text + "\n" for text in TEXTS[:9]], do_sample=False, return_full_text=False
        )
        assert answers == [each[0]["generated_text"] for each in stock]
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert b"    generated: It is" in board.Tensors("valid/samples")[-1].tensor_proto.string_val[0]


def test_a_language_models_lora_reloads_with_the_runs_loss(models, tmp_path):
    path = write_questions(tmp_path / "qa.jsonl")
    data = ["data=qa", f"data.path={path}", f"data.test_path={write_jsonl(tmp_path / 't.jsonl', read_jsonl(path)[:1])}"]
    result = train(
        folder := tmp_path / "run", models("llama"), *data, "data.loss_on=all", "model.lora.rank=4", "trainer.epochs=1"
    )
    text = "{question}\n{answer}<|end|>".format(**read_jsonl(path)[0])
    ids = hf.AutoTokenizer.from_pretrained(folder / "model")(text, return_tensors="pt").input_ids
    for model in (
        hf.AutoModelForCausalLM.from_pretrained(folder / "model"),
        peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter"),
    ):
        assert model(input_ids=ids, labels=ids).loss.item() == pytest.approx(result["test"]["loss"], abs=1e-5)


@pytest.mark.parametrize("streaming", [False, True])
def test_plain_text_in_blocks(models, tmp_path, streaming):
    (path := tmp_path / "book.txt").write_text("".join(f"{i} {text}\n\n" for i, text in enumerate(TEXTS * 30)))
    data = [
        "data=text",
        f"data.path={path}",
        "data.max_length=64",
        f"data.streaming={streaming}",
        "data.valid_fraction=0.2",
    ]
    prepared = dataset(models("gpt2"), *data)
    blocks = prepared.tokens["valid"]
    assert set(blocks.lengths[:-1]) == {64}
    text = prepared.task.tokenizer.decode(np.append(blocks.ids[0], blocks.ids[blocks.marks > 0]))
    assert text == "".join(f"{example.text}<|end|>" for example in prepared.splits.examples["valid"])
    train(tmp_path / "run", models("gpt2"), *data, "trainer.epochs=1", "trainer.eval_every=10", "trainer.samples=1")
    assert losses(tmp_path / "run", "valid")[-1] < losses(tmp_path / "run", "valid")[0]


def test_inspect_data_finds_the_problems_without_weights(models, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(hf.PreTrainedModel, "from_pretrained", None)
    rows = [("the sauce", "a"), ("The  sauce", "b"), ("", "a"), ("the " * 7, "[red]b"), ("the " * 6, "a")]
    for name, table in {"train": rows, "dev": [("the team", "a")], "test": rows[:1]}.items():
        write_csv(tmp_path / f"{name}.csv", [("text", "label"), *table])
    inspect_data(hydratune.compose(*settings(models("bert"), f"data.path={tmp_path}", "data.max_length=8")))
    shown = " ".join(capsys.readouterr().out.split())
    for part in ("rows read 5 1 1", "truncated at 8 25.0%", "[red]b 1 (25.0%)", "1 of 5 rows skipped: no text"):
        assert part in shown
    for part in ("1 duplicate rows", "1 texts have conflicting", "in both train and test", "[CLS] the sauce [SEP]"):
        assert part in shown
    inspect_data(
        hydratune.compose(*settings(models("gpt2"), "data=qa", f"data.path={write_questions(tmp_path / 'q.jsonl')}"))
    )
    assert "\n[[It is " in capsys.readouterr().out


@quick
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1))
@pytest.mark.filterwarnings("ignore:A single label")
def test_mcc_is_scikit_learns(pairs):
    predicted, expected = np.array(pairs).T
    assert matthews(predicted, expected, 4) == pytest.approx(metrics.matthews_corrcoef(expected, predicted), abs=1e-12)


@pytest.mark.parametrize("maximize", [True, False])
def test_any_score_is_better_than_nan(maximize):
    goal, undefined, defined = Goal("auc", maximize), {"auc": math.nan, "loss": 1}, {"auc": 0.3, "loss": 2}
    assert goal.is_gain(defined, undefined) and not goal.is_gain(undefined, defined)


def bare_number(predictions, references):
    return 0.5


def test_a_metric_that_names_no_value_is_refused_before_training(models, tmp_path):
    with pytest.raises(UserError, match="Return a dict"):
        train(tmp_path, models("bert"), "trainer.extra_metrics=[{_target_:test_tasks.bare_number,_partial_:true}]")
    assert not (tmp_path / "run.json").exists()


def test_an_output_replaces_no_pipe_and_no_open_descriptor(classifier, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with (tmp_path / "log").open("a") as redirected:
        for output in (pipe, f"/dev/fd/{redirected.fileno()}"):
            with pytest.raises(UserError, match="a pipe or device"):
                predict(PredictConfig(str(classifier[0]), text="fine", output=str(output)), [])
    assert pipe.is_fifo()
