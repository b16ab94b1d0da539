"""What must never run or leak, and what must always open."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import hydratune
from helpers import DEMO, ROOT, assert_same_weights, last_weights, losses, read_jsonl, read_result, run, run_here, train
from hydratune.commands.evaluate import evaluate
from hydratune.commands.predict import predict
from hydratune.config.checks import check
from hydratune.config.composition import instantiate
from hydratune.config.resuming import check_same_recipe
from hydratune.config.schema import Config, DataConfig, EvalConfig, HardwareConfig, HubConfig, PredictConfig
from hydratune.errors import UserError
from hydratune.runs.trust import remember
from hydratune.settings import settled
from hydratune.sweeps.report import report
from test_data import quick

FP32 = HardwareConfig(device="cpu", precision="fp32")


def resumed(folder, *overrides):
    keys = ["resume", *(override.partition("=")[0] for override in overrides)]
    return settled(hydratune.compose(f"resume={folder}", *overrides), keys, "train")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_stored_run_of_format_version_1_opens_whole(tmp_path):
    stored = ROOT / "tests/stored/version-1"
    folder = shutil.copytree(stored, tmp_path / "run")
    scores = evaluate(EvalConfig(str(folder), DataConfig(path=str(DEMO)), FP32), ["data.path"])
    assert scores["loss"] == pytest.approx(read_result(stored)["test"]["loss"], abs=1e-5)
    predict(PredictConfig(str(folder), text="The team won", output=str(tmp_path / "out.jsonl"), hardware=FP32), [])
    assert [*read_jsonl(tmp_path / "out.jsonl")[0]["probabilities"]] == read_result(stored)["data"]["labels"]
    report(folder)
    assert f"{scores['accuracy']:.4f}" in (folder / "report.html").read_text()

    shutil.rmtree(max((folder / "checkpoints").iterdir()))  # as if killed before it
    (folder / "result.json").unlink()
    hydratune.train(resumed(folder, f"data.path={DEMO}"))
    assert losses(folder) == pytest.approx(losses(stored), abs=1e-5)
    assert_same_weights(last_weights(folder), last_weights(stored), 1e-5)


@pytest.mark.parametrize(
    ("group", "key", "value"),
    [
        ("data", "source", {"_target_": "faulty.slow_while"}),
        ("data", "augment", ["chars", {"_target_": "faulty.slow_while"}]),
        ("trainer", "extra_metrics", ["someone/metric"]),
        ("model", "allow_pickle", True),
        ("hub", "repo", "someone/else"),
    ],
)
def test_a_strangers_run_names_no_code_without_consent(tmp_path, monkeypatch, group, key, value):
    monkeypatch.setenv("HYDRATUNE_CACHE", str(tmp_path / "cache"))  # in which no other test has agreed to anything
    folder = shutil.copytree(ROOT / "tests/stored/version-1", tmp_path / "run")
    record = json.loads((folder / "run.json").read_text())
    record["config"][group][key] = value
    (folder / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=f"{group}.{key}.*trust=true"):
        resumed(folder)
    assert getattr(getattr(resumed(folder, "trust=true"), group), key) == value
    if key == "source":
        with pytest.raises(UserError, match="trust=true"):
            evaluate(EvalConfig(str(folder)), [])
        assert "a preset does not apply" in run_here("eval", f"run={folder}", "+data=sst2")


def test_consent_to_publish_one_repository_covers_no_other(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/version-1", tmp_path / "run")
    record = json.loads((folder / "run.json").read_text())
    record["config"]["hub"] |= {"repo": "me/open", "private": False}
    (folder / "run.json").write_text(json.dumps(record))
    remember(Config(hub=HubConfig(repo="me/open", private=False)))
    assert not resumed(folder).hub.private
    with pytest.raises(UserError, match=r"hub\.private=false for me/secret"):
        resumed(folder, "hub.repo=me/secret")
    assert resumed(folder, "hub.repo=me/secret", "hub.private=true").hub.private


def test_ones_own_code_needs_no_consent(models, tmp_path):
    train(tmp_path, models("bert"), "trainer=smoke", "data.augment=[{_target_:faulty.slow_while,flag:none}]")
    assert resumed(tmp_path).data.augment == [{"_target_": "faulty.slow_while", "flag": "none"}]


def test_neither_a_pickle_nor_a_models_own_code_runs_unasked(models, tmp_path):
    pickled = shutil.copytree(models("bert"), tmp_path / "pickled")
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"model\.allow_pickle=true"):
        train(tmp_path / "run", pickled, "trainer=smoke")
    assert train(tmp_path / "run", pickled, "trainer=smoke", "model.allow_pickle=true")["status"] == "completed"

    custom = shutil.copytree(models("bert"), tmp_path / "custom")
    (custom / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (custom / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(UserError, match="Cannot load the model"):
        train(tmp_path / "other", custom)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("named_by", ["config", "index"])
def test_a_pickle_under_another_name_is_not_loaded(models, tmp_path, named_by):
    train(tmp_path / "run", models("bert"), "trainer=smoke")
    model = tmp_path / "run/model"
    torch.save(weights := load_file(model / "model.safetensors"), model / "adapter_model.bin")
    if named_by == "config":
        edit_json(model / "config.json", transformers_weights="adapter_model.bin")
    else:
        (model / "model.safetensors").unlink()
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "adapter_model.bin")}
        (model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "a pickle" in run_here("predict", f"run={tmp_path / 'run'}", "text=fine")
    with pytest.raises(UserError, match="a pickle"):
        train(tmp_path / "again", model, "trainer=smoke")


def test_a_kernel_that_a_models_config_names_is_not_fetched(models, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # so fetching it would fail
    kernel = {"attn_implementation": "kernels-community/no-such-kernel"}
    edit_json(shutil.copytree(models("bert"), tmp_path / "base") / "config.json", **kernel)
    assert train(tmp_path / "run", tmp_path / "base", "trainer=smoke")["status"] == "completed"
    edit_json(tmp_path / "run/model/config.json", **kernel)
    assert run_here("predict", f"run={tmp_path / 'run'}", "text=fine") is None


def test_a_token_among_the_settings_is_refused_and_not_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", secret := "hf_" + "s3cr3t" * 6)
    monkeypatch.chdir(tmp_path)
    for sweep in ([], ["-m"]):
        message = run_here("train", *sweep, "data.source={_target_:own.rows,token:${oc.env:HF_TOKEN}}")
        assert "data.source holds a hub token" in message and secret not in message
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and secret in path.read_text()]


def test_a_stored_token_neither_stops_a_resume_nor_is_shown():
    stored = Config(DataConfig(source={"_target_": "own.rows", "token": "hf_" + "s3cr3t" * 6}), resume="run")
    stored.model.name = "some/model"
    check(stored)
    with pytest.raises(UserError, match="another recipe") as refusal:
        check_same_recipe(stored, Config())
    assert "s3cr3t" not in str(refusal.value)


@quick
@given(st.lists(st.sampled_from(["${", "oc.env:HOME", "}", "\\", "a "]), max_size=6).map("".join))
def test_words_reach_a_users_own_code_as_they_are(words):
    arguments = {"one": words, "more": [{"nested": words}]}
    assert instantiate("data.source", {"_target_": "builtins.dict", **arguments}) == arguments


def test_no_token_reaches_a_sweeps_folder_or_its_output(models, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", secret := "hf_" + "s3cr3t" * 6)
    jobs = [f"model.name={models('bert')},/no/such", "trainer=smoke", "profiler=torch", "profiler.stacks=true"]
    done = run("train", "-m", *jobs, succeeds=False, cwd=tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"model.safetensors", "report.html", "trace-rank0.json"} <= {path.name for path in files}
    assert secret not in done.stdout + done.stderr
    assert not [path for path in files if secret.encode() in path.read_bytes()]
