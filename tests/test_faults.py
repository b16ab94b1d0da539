"""Each fault ends in an exact resume or a clear message."""

import os
import random
import resource
import socket

import pytest

from helpers import (
    RECIPE,
    assert_identical_runs,
    before_step,
    interrupted,
    losses,
    run,
    saved_steps,
    train,
)
from hydratune.checkpoints import Checkpoints, Progress
from hydratune.errors import UserError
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
