"""Runs as users start, stop, lose and resume them."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hydratune
from helpers import (
    DEMO,
    RECIPE,
    assert_identical_runs,
    before_step,
    command,
    events,
    interrupted,
    logged_steps,
    losses,
    run,
    saved_steps,
    settings,
    train,
    wait_until,
    write_questions,
)
from hydratune.commands.evaluate import evaluate
from hydratune.config.schema import EvalConfig, HardwareConfig
from hydratune.errors import UserError
from hydratune.runs.folder import RunFolder


def status(folder):
    return json.loads((folder / "result.json").read_text())["status"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_killed_in_its_second_epoch_resumes_exactly(models, unbroken, tmp_path, number):
    with subprocess.Popen(command("train", *settings(models("bert"), *RECIPE), f"hydra.run.dir={tmp_path}")) as process:
        wait_until(lambda: logged_steps(tmp_path) > 66, process)
        process.send_signal(number)
    assert process.returncode != 0
    if number == signal.SIGTERM:
        assert (status(tmp_path), saved_steps(tmp_path)[-1]) == ("interrupted", logged_steps(tmp_path))
    assert 54 < saved_steps(tmp_path)[-1] < 162
    run("train", f"resume={tmp_path}", cwd=tmp_path.parent)
    assert_identical_runs(tmp_path, unbroken)
    board = EventAccumulator(str(tmp_path / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    assert [point.step for point in board.Tensors("train/loss")] == list(range(1, 163))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("bert", "data.per_class=20 data.augment=[chars,word_swap] trainer.log_every=4"),
        ("bert", "model.lora.rank=2 trainer.eval_every=2 trainer.patience=4 trainer.metric=loss trainer.maximize=true"),
        ("gpt2", "data=qa data.streaming=true data.shuffle_buffer=30 trainer.batch_size=40 trainer.samples=1"),
    ],
)
def test_ctrl_c_saves_and_the_run_goes_on_as_if_unbroken(models, tmp_path, monkeypatch, family, overrides):
    data = [f"data.path={write_questions(tmp_path / 'qa.jsonl')}"] if family == "gpt2" else []
    arguments = [models(family), *overrides.split(), *data]
    whole = train(tmp_path / "whole", *arguments)
    interrupted(monkeypatch, 7, tmp_path / "broken", *arguments)
    train(None, *arguments, f"resume={tmp_path / 'broken'}")
    assert_identical_runs(tmp_path / "broken", tmp_path / "whole")
    if "patience" in overrides:
        assert (whole["steps"], whole["best_step"]) == (10, 2)


@pytest.mark.parametrize("step", [54, 162])
def test_a_stop_does_not_wait_for_an_evaluation(models, unbroken, tmp_path, monkeypatch, step):
    interrupted(monkeypatch, step, tmp_path, models("bert"), *RECIPE)
    assert step not in [event["step"] for event in events(tmp_path, "valid")]
    train(None, models("bert"), *RECIPE, f"resume={tmp_path}")
    assert_identical_runs(tmp_path, unbroken)


def test_rotation_keeps_the_best_and_the_latest_and_the_best_is_exported(models, tmp_path):
    recipe = ["trainer.epochs=12", "trainer.lr=1e-2", "trainer.metric=loss", "trainer.keep=1"]
    result = train(tmp_path, models("bert"), *recipe)
    assert saved_steps(tmp_path) == [result["best_step"], result["steps"]]
    assert result["valid"]["loss"] == min(losses(tmp_path, "valid"))
    best = load_file(min((tmp_path / "checkpoints").iterdir()) / "model.safetensors")
    assert torch.equal(load_file(tmp_path / "model/model.safetensors")["classifier.weight"], best["classifier.weight"])
    assert [event["step"] for event in events(tmp_path, "test")] == [result["best_step"]]
    assert {path.suffix for path in (tmp_path / "checkpoints").glob("*/*")} == {".json", ".safetensors"}


def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_good_checkpoint(models, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="step 27 is nan"):
        before_step(patch, 27, lambda strategy: strategy.model.classifier.bias.data.fill_(torch.nan))
        train(tmp_path, models("bert"), *RECIPE)
    assert (status(tmp_path), saved_steps(tmp_path)) == ("failed", [20])
    train(None, models("bert"), *RECIPE, f"resume={tmp_path}")
    assert_identical_runs(tmp_path, unbroken)


def test_a_truncated_checkpoint_gives_way_to_the_one_before(models, unbroken, tmp_path, monkeypatch):
    interrupted(monkeypatch, 45, tmp_path, models("bert"), *RECIPE)
    assert evaluate(EvalConfig(str(tmp_path), hardware=HardwareConfig()), [])["examples"] == 60
    (tmp_path / "checkpoints/step-0000045/optimizer.safetensors").write_bytes(b"cut")
    train(None, models("bert"), *RECIPE, f"resume={tmp_path}")
    assert_identical_runs(tmp_path, unbroken)


def test_a_run_out_of_patience_goes_on_when_given_more(models, tmp_path, caplog):
    worsening = [models("bert"), "trainer.eval_every=2", "trainer.metric=loss", "trainer.maximize=true"]
    train(tmp_path / "patient", *worsening, "trainer.patience=3")
    result = train(folder := tmp_path / "run", *worsening, "trainer.patience=1")
    with caplog.at_level("INFO", "hydratune"):
        assert train(None, *worsening, "trainer.patience=1", f"resume={folder}") == result
    assert "Raise trainer.patience" in caplog.text

    shutil.copytree(folder, bare := tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match="no checkpoints to go on from"):
        train(None, *worsening, "trainer.patience=3", f"resume={bare}")
    assert train(None, *worsening, "trainer.patience=3", f"resume={folder}")["steps"] > result["steps"]
    assert losses(folder, "valid") == losses(tmp_path / "patient", "valid")


def test_what_a_resume_may_change(models, unbroken, tmp_path):
    folder, data = shutil.copytree(unbroken, tmp_path / "run"), shutil.copytree(DEMO, tmp_path / "moved")

    def resume(*overrides):
        return train(None, models("bert"), *RECIPE, f"resume={folder}", f"data.path={data}", *overrides)

    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=r"trainer.lr was 0.002 and is now 0.5; seed was 42"):
        resume("trainer.lr=0.5", "seed=1")
    with pytest.raises(UserError, match="shorter run"):
        resume("trainer.epochs=2")
    with pytest.raises(UserError, match="already holds a run"):
        train(folder, models("bert"))
    assert resume()["steps"] == 162
    assert all(path.read_bytes() == content for path, content in before.items() if path.name != ".lock")
    assert resume("trainer.epochs=4", "hardware.micro_batch_tokens=30")["steps"] == logged_steps(folder) == 216
    with (data / "test.csv").open("a") as file:
        file.write("One more row,sport\n")
    with pytest.raises(UserError, match="changed data: the test rows"):
        resume("trainer.epochs=5")
    with pytest.raises(UserError, match="have changed since"):
        evaluate(EvalConfig(str(folder)), [])


def test_a_finished_run_made_longer_is_unfinished_until_it_ends(models, unbroken, tmp_path, monkeypatch):
    folder, seen = shutil.copytree(unbroken, tmp_path / "run"), []
    before_step(monkeypatch, 163, lambda _: seen.append(status(folder)))
    train(None, models("bert"), *RECIPE, f"resume={folder}", "trainer.max_steps=164")
    assert [*seen, status(folder)] == ["interrupted", "completed"]


def test_resume_alone_keeps_the_runs_settings_in_python_too(models, unbroken, tmp_path, monkeypatch):
    interrupted(monkeypatch, 150, tmp_path, models("bert"), *RECIPE)
    hydratune.train(hydratune.compose(f"resume={tmp_path}"))
    assert_identical_runs(tmp_path, unbroken)


def test_a_folder_is_never_shared_or_taken_from_its_owner(models, tmp_path):
    with RunFolder(tmp_path).claimed(resuming=False):
        done = run("train", *settings(models("bert")), f"hydra.run.dir={tmp_path}", succeeds=False)
    assert "Another run is using" in done.stderr
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match="would overwrite model"):
        train(tmp_path, models("bert"))


def test_a_newer_format_is_refused(unbroken, tmp_path):
    record = json.loads((unbroken / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade hydratune"):
        RunFolder(tmp_path).read()


@pytest.mark.parametrize(
    ("override", "message"),
    [("trainer.metric=acuracy", "Did you mean accuracy"), ("model.name=/no/such", "model.name")],
)
def test_a_late_slip_leaves_nothing_behind(models, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, models("bert"), override)
    assert not list(tmp_path.iterdir())


def test_the_profile_covers_its_window_only(models, tmp_path, capsys):
    train(tmp_path, models("bert"), "experiment=imdb_profile", "data=demo", "trainer.epochs=1", "hardware.threads=1")
    names = {
        event.get("name", "")
        for event in json.loads((tmp_path / "profile/trace-rank0.json").read_text())["traceEvents"]
    }
    assert sorted(name for name in names if name.startswith("ProfilerStep")) == ["ProfilerStep#2", "ProfilerStep#3"]
    shown = capsys.readouterr().out
    assert "aten::" in shown and "Training time" in shown


def test_a_real_tensorboard_serves_the_curves_and_hyperparameters(unbroken):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def get(path):
        with suppress(OSError):
            return json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/data/plugin/{path}", timeout=5))

    server = subprocess.Popen(
        [sys.executable, "-m", "tensorboard.main", f"--logdir={unbroken}", "--host=127.0.0.1", f"--port={port}"]
    )
    try:
        curve = "scalars/scalars?run=tensorboard&tag=train/loss"
        wait_until(lambda: len(get(curve) or []) == 162, server)
        assert [point[2] for point in get(curve)] == pytest.approx(losses(unbroken))
        assert "trainer.lr" in str(get("hparams/experiment?request=%7B%7D"))
    finally:
        server.terminate()
        server.wait()
