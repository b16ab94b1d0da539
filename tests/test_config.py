import subprocess
import sys

import pytest

import hydratune
from helpers import ROOT
from hydratune.config.checks import CHOICES, RULES, check
from hydratune.config.schema import Config, PredictConfig, ScratchConfig, flatten
from hydratune.errors import UserError


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.lrr=1", "trainer.lrr is not a key.*Did you mean trainer.lr"),
        ("+trainer.lrr=1", "trainer.lrr is not a key"),
        ("+epochs=1", "Did you mean trainer.epochs"),
        ("lr=1", "Did you mean trainer.lr"),
        ("model.lora.rnk=1", "model.lora.rank"),
        ("trainer.lr=fast", "trainer.lr.*fast"),
        ("trainer.batch_size=2.5", "trainer.batch_size"),
        ("trainer.batch_size=null", "trainer.batch_size"),
        ("trainer.batch_size=0", "trainer.batch_size must be above 0"),
        ("trainer.lr=nan", "trainer.lr must be above 0"),
        ("model=bret", "Did you mean bert"),
        ("experiment=imdb", "experiment=imdb is not an option"),
        ("trainer.schedule=cosin", "Did you mean cosine"),
        ("trainer.eval_every=often", "trainer.eval_every"),
        ("trainer.patience=2 trainer.eval_every=null", "trainer.patience.*trainer.eval_every"),
        ("hardware.device=cpu hardware.precision=fp16", "hardware.precision"),
        ("data=table", "data.path is not set"),
        ("data=qa", "model=gpt2"),
        ("data.streaming=true", "data.streaming"),
        ("data.augment=[char]", "Did you mean chars"),
        ("data.augment=chars", "data.augment"),
        ("data.header=0", "counted from 1"),
        ("data.encoding=klingon", "data.encoding"),
        ("model=scratch model.lora.rank=8", "model.lora.rank"),
        ("model=scratch model.scratch.heads=7", "model.scratch.heads"),
        ("hardware=ascend experiment=qa_gpt2", "BERT and RoBERTa classifiers"),
        ("hardware=ddp hardware.devices=3 hardware.nodes=2", "hardware.nodes=2 must divide"),
        ("hub.token=secret", "hub.token is not a key"),
        ("trainer.lr", "Write key=value"),
    ],
)
def test_a_slip_gets_one_message_that_names_the_key(overrides, message):
    with pytest.raises(UserError, match=message) as caught:
        check(hydratune.compose(*overrides.split()))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("path", sorted((ROOT / "conf").glob("*/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_option_is_valid(path):
    needs = ["model=gpt2"] if (path.parent.name, path.stem) in [("data", "qa"), ("data", "text")] else []
    config = hydratune.compose(f"{path.parent.name}={path.stem}", "data.path=rows.csv", *needs)
    check(config)
    assert config.data.path == "rows.csv"


def test_values_need_no_second_quoting():
    data = hydratune.compose("data.path=Tom's reviews (1).csv", "data.separator=;", "data.text=评论").data
    assert (data.path, data.separator, data.text) == ("Tom's reviews (1).csv", ";", "评论")


def all_keys():
    config = Config()
    config.model.scratch = ScratchConfig()
    return {*flatten(config), *flatten(PredictConfig())}


def test_every_rule_names_a_real_key():
    assert {*CHOICES, *(key for _, _, keys in RULES for key in keys.split())} <= all_keys()


def test_every_key_is_documented():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [key for key in sorted(all_keys()) if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("arguments", "code"),
    [("train --help", 0), ("train trainer.lrr=1", 1), ("train trainer.lr=0", 1), ("predict", 1), ("eval --help", 0)],
)
def test_help_and_errors_come_before_any_heavy_import(arguments, code, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "experiments", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == code
    assert "hydra" in imported
    assert not imported & {"torch", "transformers", "numpy", "datasets"}
    assert len([line for line in done.stderr.splitlines() if not line.startswith("import time")]) == code
    assert not list(tmp_path.glob("outputs/*/*"))


def test_without_mindspore_or_with_numpy_2_the_message_says_what_to_install(monkeypatch, tmp_path):
    config = hydratune.compose("hardware=ascend")
    with pytest.raises(UserError, match=r"needs MindSpore.*\[mindspore\]"):
        hydratune.train(config, tmp_path)
    monkeypatch.setattr("importlib.metadata.version", {"mindspore": "2.10.0", "numpy": "2.4.6"}.get)
    with pytest.raises(UserError, match=r"needs NumPy 1.*\[mindspore\]"):
        hydratune.train(config, tmp_path)
    with pytest.raises(UserError, match="Install torch_npu"):
        hydratune.train(hydratune.compose("hardware.device=npu"), tmp_path)
