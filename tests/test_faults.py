"""Each fault ends in an exact resume or a clear message."""

import errno
import json
import os
import random
import resource
import shutil
import signal
import socket
import subprocess

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from helpers import (
    DEMO,
    RECIPE,
    assert_identical_runs,
    before_step,
    command,
    events,
    interrupted,
    losses,
    run,
    run_here,
    saved_steps,
    train,
)
from hydratune.backends.pytorch.single import SingleDevice
from hydratune.errors import UserError
from hydratune.runs.checkpoints import Checkpoints, Progress
from hydratune.strategy import Ranks
from hydratune.tasks.base import Outcomes
from hydratune.training import evaluation, scored
from kills import MOMENTS, kill_and_resume


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("kills")


@pytest.mark.parametrize(("hardware", "moment"), [*(("single", each) for each in MOMENTS), ("ddp", "save")])
def test_a_run_killed_at_any_moment_resumes_exactly(models, root, monkeypatch, hardware, moment):
    for name in ("HYDRATUNE_CACHE", "KILL_PLAN"):
        monkeypatch.setenv(name, "")  # so that they are restored
    kill_and_resume(root, models("bert"), hardware, moment, random.Random(0))


@pytest.mark.parametrize("room", [100_000, 3_000])  # too little for a checkpoint, and for a line of metrics
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(models, unbroken, tmp_path, monkeypatch, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with monkeypatch.context() as patch, pytest.raises(UserError, match="Free some space"):
            before_step(patch, 30, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])))
            train(tmp_path, models("bert"), *RECIPE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_steps(tmp_path) == [20]
    train(None, models("bert"), *RECIPE, f"resume={tmp_path}")
    assert_identical_runs(tmp_path, unbroken)


def test_the_best_of_a_checkpoint_that_may_be_fallen_back_on_is_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=2)
    for step, best in [(1, 1), (2, 1), (3, 1), (4, 4)]:
        checkpoints.save(
            lambda folder: (folder / "model.safetensors").write_text("whole"), Progress(step, best_step=best)
        )
    checkpoints.wait()
    (checkpoints.path(4) / "model.safetensors").write_text("cut")
    assert (checkpoints.latest().best_step, checkpoints.steps()) == (1, [1, 3, 4])


def flip_a_bit(path, place=-9):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def test_no_wrong_bit_in_a_checkpoint_goes_unnoticed(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2):
        checkpoints.save(lambda folder: (folder / "model.safetensors").write_text("whole"), Progress(step))
    checkpoints.wait()
    for path in checkpoints.path(2).iterdir():
        for place in range(path.stat().st_size):
            flip_a_bit(path, place)
            assert Checkpoints(tmp_path).latest() == Progress(1), (path.name, place)
            flip_a_bit(path, place)
    assert checkpoints.latest() == Progress(2)


def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_is_not_kept(models, unbroken, tmp_path, monkeypatch):
    interrupted(monkeypatch, 45, tmp_path, models("bert"), *RECIPE)
    flip_a_bit(tmp_path / "checkpoints/step-0000045/optimizer.safetensors")
    interrupted(monkeypatch, 50, tmp_path, models("bert"), *RECIPE, f"resume={tmp_path}")
    assert saved_steps(tmp_path) == [40, 50]
    train(None, models("bert"), *RECIPE, f"resume={tmp_path}")
    assert_identical_runs(tmp_path, unbroken)


def test_a_run_stopped_in_the_test_split_scores_only_the_rest(models, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(evaluation, "SCORE_TOKENS", 1)  # a row at a time
    monkeypatch.setattr(scored, "SAVE_SECONDS", 0)
    recipe, whole, stopped = [models("bert"), "trainer.max_steps=2"], tmp_path / "whole", tmp_path / "stopped"
    counts, calls, score = train(whole, *recipe)["data"]["rows"], [], SingleDevice.score

    def counted(strategy, rows):
        calls.append(len(rows))
        if len(calls) == counts["valid"] + 26:
            signal.raise_signal(signal.SIGTERM)
        return score(strategy, rows)

    monkeypatch.setattr(SingleDevice, "score", counted)
    with pytest.raises(KeyboardInterrupt):
        train(stopped, *recipe)
    assert f"Continue with: resume={stopped}" in capsys.readouterr().out
    before = len(calls)
    train(None, *recipe, f"resume={stopped}")
    assert sum(calls[before:]) == counts["test"] - 25
    assert events(stopped, "test") == events(whole, "test")
    assert (stopped / "diagnosis.json").read_bytes() == (whole / "diagnosis.json").read_bytes()
    assert not list(stopped.rglob("*test-scores"))


@pytest.mark.parametrize("seed", range(20))
def test_saved_scores_are_read_back_up_to_the_first_damaged_file(tmp_path, monkeypatch, seed):
    rng, writer, ends = np.random.default_rng(seed), scored.SavedScored(tmp_path, Ranks()), [0]
    for is_due in [*(rng.random(12) < 0.5), True]:
        monkeypatch.setattr(scored, "SAVE_SECONDS", 0 if is_due else 1e9)
        rows = rng.integers(2, 9)
        flags = rng.integers(2, size=(3, rows), dtype=np.uint8).T  # as of three labels, and column by column in memory
        writer.add(Outcomes(rng.random(rows), flags, 1 - flags, rng.random(rows, np.float32)))
        ends += [writer.rows] * int(is_due)
    files = sorted(tmp_path.iterdir())
    whole = rng.integers(len(files) + 1)
    for path in files[whole:][:1]:
        flip_a_bit(path, rng.integers(path.stat().st_size))
    reader = scored.SavedScored(tmp_path, Ranks())
    assert (reader.rows, reader.earlier_seconds > 0) == (ends[whole], whole > 0)
    for read, written in zip(Outcomes.join(reader.parts), Outcomes.join(writer.parts), strict=True) if whole else []:
        np.testing.assert_array_equal(read, written[: reader.rows], strict=True)


def test_a_complete_run_needs_no_checkpoint(models, tmp_path):
    result = train(tmp_path, models("bert"), "trainer=smoke")
    flip_a_bit(tmp_path / "checkpoints/step-0000004/optimizer.safetensors")
    assert train(None, models("bert"), "trainer=smoke", f"resume={tmp_path}") == result


def test_a_damaged_best_model_is_never_used(models, tmp_path, monkeypatch):
    recipe = [models("bert"), "trainer.max_steps=6", "trainer.eval_every=2", "trainer.lr=1e-12"]  # no gain after step 2
    interrupted(monkeypatch, 5, tmp_path, *recipe)
    flip_a_bit(best := tmp_path / "checkpoints/step-0000002/model.safetensors")
    assert "step-0000002 is damaged" in run_here("predict", f"run={tmp_path}", "text=fine")
    with pytest.raises(UserError, match="step-0000002 is damaged"):
        train(None, *recipe, f"resume={tmp_path}")
    assert not (tmp_path / "model").exists()
    flip_a_bit(best)
    assert train(None, *recipe, f"resume={tmp_path}")["best_step"] == 2


def test_a_complete_run_without_its_best_checkpoint_keeps_its_model(models, tmp_path):
    recipe = [models("bert"), "trainer.eval_every=2", "trainer.lr=1e-12"]  # no gain after step 2
    train(tmp_path, *recipe, "trainer.max_steps=4")
    shutil.rmtree(tmp_path / "checkpoints/step-0000002")
    with pytest.raises(UserError, match="step-0000002 is damaged or missing"):
        train(None, *recipe, "trainer.max_steps=6", f"resume={tmp_path}")
    assert run_here("predict", f"run={tmp_path}", "text=fine") is None


def test_a_model_cut_short_is_named_and_exported_again(models, tmp_path):
    result = train(tmp_path, models("bert"), "trainer=smoke")
    whole = (weights := tmp_path / "model/model.safetensors").read_bytes()
    weights.write_bytes(whole[:-9])
    assert "its weights are damaged" in run_here("predict", f"run={tmp_path}", "text=fine")
    assert train(None, models("bert"), "trainer=smoke", f"resume={tmp_path}") == result
    assert weights.read_bytes() == whole

    weights.unlink()
    shutil.rmtree(tmp_path / "checkpoints")
    assert train(None, models("bert"), "trainer=smoke", f"resume={tmp_path}") == result
    with pytest.raises(UserError, match="nothing is pushed"):
        train(None, models("bert"), "trainer=smoke", f"resume={tmp_path}", "hub.repo=me/tuned")


def test_an_evaluation_that_was_not_saved_is_logged_once(models, unbroken, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    interrupted(monkeypatch, 54, tmp_path, models("bert"), *RECIPE)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Free some space"):
        patch.setattr(Checkpoints, "save", fail)
        train(None, models("bert"), *RECIPE, f"resume={tmp_path}")
    train(None, models("bert"), *RECIPE, f"resume={tmp_path}")
    assert losses(tmp_path, "valid") == losses(unbroken, "valid")


def test_an_adapter_is_never_put_on_other_weights_than_it_was_trained_on(models, tmp_path, monkeypatch):
    weights = shutil.copytree(models("bert"), tmp_path / "base") / "model.safetensors"
    recipe, original = [weights.parent, "trainer=smoke", "model.lora.rank=2"], weights.read_bytes()

    def replace_weights(_):
        save_file({name: 2 * each for name, each in load_file(weights).items()}, tmp_path / "new")
        (tmp_path / "new").replace(weights)

    train(tmp_path / "unbroken", *recipe)
    interrupted(monkeypatch, 2, folder := tmp_path / "run", *recipe)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="have changed since this run began"):
        before_step(patch, 3, replace_weights)  # the export reads them again
        train(None, *recipe, f"resume={folder}")
    assert "have changed since this run began" in run_here("train", f"resume={folder}")
    assert "have changed since this run began" in run_here("predict", f"run={folder}", "text=fine")
    assert not (folder / "model").exists()

    weights.write_bytes(original)
    train(None, *recipe, f"resume={folder}")
    assert_identical_runs(folder, tmp_path / "unbroken")


def test_predict_ends_quietly_when_its_reader_has_left(unbroken):
    reading, writing = os.pipe()
    os.close(reading)
    arguments = command("predict", f"run={unbroken}", f"input={DEMO}/train.csv")
    with os.fdopen(writing, "w") as closed:
        done = subprocess.run(arguments, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_damaged_cache_changes_nothing(models, tmp_path, monkeypatch):
    monkeypatch.setenv("HYDRATUNE_CACHE", str(tmp_path / "cache"))
    train(tmp_path / "first", models("bert"), "trainer=smoke")
    for path in tmp_path.glob("cache/tokens/*/ids.npy"):
        path.write_bytes(path.read_bytes()[:-400] + bytes(400))
    train(tmp_path / "second", models("bert"), "trainer=smoke")
    assert losses(tmp_path / "second", "test") == losses(tmp_path / "first", "test")


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    for arguments in ([f"hydra.run.dir={tmp_path}/file/run"], ["-m", f"hydra.sweep.dir={tmp_path}/file/sweep"]):
        assert f"{tmp_path}/file" in run("train", *arguments, succeeds=False).stderr


def test_a_read_only_run_predicts_and_says_why_it_cannot_be_resumed(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    for path in (folder, *folder.rglob("*")):
        path.chmod(path.stat().st_mode & ~0o222)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)  # root may write anywhere
    predicted, resumed = (
        subprocess.run([*as_a_user, *command(*arguments)], capture_output=True, text=True, cwd=tmp_path)
        for arguments in (["predict", f"run={folder}", "text=fine"], ["train", f"resume={folder}"])
    )
    assert json.loads(predicted.stdout)["text"] == "fine"
    assert resumed.stderr.startswith(f"Error: Cannot write to {folder}: Permission denied.")


def test_of_two_processes_that_resume_one_run_the_second_is_turned_away(models, unbroken, tmp_path, monkeypatch):
    interrupted(monkeypatch, 45, tmp_path, models("bert"), *RECIPE)
    refusals = []
    before_step(
        monkeypatch,
        50,
        lambda _: refusals.append(run("train", f"resume={tmp_path}", succeeds=False, cwd=tmp_path.parent)),
    )
    train(None, models("bert"), *RECIPE, f"resume={tmp_path}")
    assert "Another run is using" in refusals[0].stderr
    assert_identical_runs(tmp_path, unbroken)


def test_a_hub_that_hangs_ends_in_a_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        env = os.environ | hub | {"HF_HUB_ETAG_TIMEOUT": "1"}
        done = run("train", "model=tiny", succeeds=False, env=env, cwd=tmp_path)
    assert "the hub does not answer" in done.stderr


def test_a_hub_that_hangs_holds_up_neither_a_push_nor_a_data_set(models, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("hydratune.training.hub.SILENCE_SECONDS", 0.2)
    monkeypatch.setattr("hydratune.data.hub.HUB_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert train(tmp_path / "run", models("bert"), "trainer=smoke", "hub.repo=me/tuned")["status"] == "completed"
        with pytest.raises(UserError, match=r"hub could not be reached.*timed out"):
            train(tmp_path / "other", models("bert"), "data.path=me/rows")
    assert "Could not push to hub.repo=me/tuned: timed out" in caplog.text
