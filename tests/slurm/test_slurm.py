"""Against a real SLURM with two nodes: `make test-slurm`."""

import json
import os
import shlex
import subprocess
import sys
import time

import pytest

from helpers import (
    EXACT,
    assert_same_run,
    command,
    logged_steps,
    read_result,
    run,
    settings,
    train,
    wait_until,
)
from hydratune.launching.placement import Placement

ON_SLURM = ["hydra/launcher=slurm", "hardware.threads=1"]
TWO_NODES = ["hardware=ddp", "hardware.devices=2", "hardware.nodes=2"]
SMALL_PIPELINE = [
    "experiment=imdb_pipeline",
    "data=demo",
    "model.scratch={layers:2,width:32,heads:2,hidden:48,min_count:1}",
    "hardware.microbatches=2",
    *EXACT,
]


@pytest.fixture(autouse=True)
def empty_queue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    slurm("scancel", "--me")


def slurm(*arguments):
    return subprocess.check_output(list(map(str, arguments)), text=True).strip()


def sbatch(options, *arguments):
    script = f"srun {shlex.join(command('train', *arguments, 'hardware.threads=1'))}"
    return slurm("sbatch", "--parsable", "--open-mode=append", *options.split(), "--wrap", script)


def fact(job, field):
    return slurm("squeue", "--noheader", "--states=all", "--jobs", job, f"--Format={field}")


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def final_state(job):
    until(lambda: job not in slurm("squeue", "--noheader", "--format=%i").split())
    return fact(job, "State")


def test_a_sweep_is_one_array_with_the_local_scores_and_outlives_its_command(models, tmp_path):
    recipe = [*settings(models("bert"), *EXACT), "hardware=ddp", "hardware.devices=2", "trainer.epochs=1"]
    sweep = ["-m", *recipe, "trainer.lr=1e-3,1e-4", "seed=1,2,3"]
    on_slurm = [*sweep, *ON_SLURM, "hydra.launcher.array_parallelism=2", "hydra.sweep.dir=slurm"]
    with subprocess.Popen(command("train", *on_slurm)) as process:
        wait_until(lambda: read_result(tmp_path / "slurm/0").get("status") == "completed", process)
        process.kill()
    assert "finished before" in run("train", *on_slurm).stderr
    logs = sorted(path.name for path in (tmp_path / "slurm/slurm").glob("[0-9]*_*"))
    assert logs == [f"{logs[0].split('_')[0]}_{index}" for index in range(6)]

    run("train", *sweep, "hydra.sweep.dir=local")
    for job in "012345":
        assert_same_run(tmp_path / "slurm" / job, tmp_path / "local" / job)


def test_two_stages_and_two_replicas_over_two_nodes(tmp_path):
    train(tmp_path / "one", None, *SMALL_PIPELINE, "hardware=single", "hardware.microbatches=8", "profiler=none")
    job = [*settings(None, *SMALL_PIPELINE), "hardware.stages=2"]
    run("train", *job, *ON_SLURM, "hardware.devices=4", "hardware.nodes=2", "hydra.sweep.dir=launched")
    assert final_state(sbatch("--nodes=2 --ntasks-per-node=2", *job)) == "COMPLETED"
    [by_hand] = tmp_path.glob("outputs/*/*")
    for folder in (tmp_path / "launched/0", by_hand):
        assert_same_run(folder, tmp_path / "one")
        assert len(list(folder.glob("profile/trace-rank*.json"))) == 4


@pytest.fixture
def slow_job(models, tmp_path):
    """One long epoch with no checkpoint of its own, which is slow while the file `slow` exists."""
    augment = f"data.augment=[{{_target_:faulty.slow_while,flag:{tmp_path / 'slow'}}}]"
    arguments = [models("bert"), *EXACT, "data.limit=null", "trainer.batch_size=4", "trainer.epochs=3", augment]
    train(tmp_path / "unbroken", *arguments, "trainer.eval_every=null")
    (tmp_path / "slow").touch()
    return [*settings(*arguments), "trainer.eval_every=null", "trainer.save_every=null"]


def assert_no_step_is_lost(job, folder, interrupt):
    until(lambda: logged_steps(folder) > 5)
    interrupt()
    until(lambda: fact(job, "State") == "PENDING")
    saved = max(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))
    assert 5 < saved == logged_steps(folder) < 162


def test_a_launched_job_requeues_itself_when_time_runs_out(slow_job, tmp_path):
    with subprocess.Popen(command("train", *slow_job, *ON_SLURM, *TWO_NODES, "hydra.sweep.dir=sweep")) as process:
        wait_until((tmp_path / "sweep/0/slurm-job").exists, process)
        job = slurm("squeue", "--noheader", "--format=%i")
        assert_no_step_is_lost(job, tmp_path / "sweep/0", lambda: slurm("scancel", "--signal=USR2", job))
        (tmp_path / "slow").unlink()
    assert process.returncode == 0
    assert_same_run(tmp_path / "sweep/0", tmp_path / "unbroken")


def test_a_preempted_batch_job_comes_back_to_its_folder(slow_job, tmp_path):
    job = sbatch("--nodes=2 --ntasks-per-node=1", *slow_job, "hardware=ddp")
    until(lambda: list(tmp_path.glob("outputs/*/*/run.json")))
    folder = next(tmp_path.glob("outputs/*/*/run.json")).parent
    urgent = ["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true"]
    assert_no_step_is_lost(job, folder, lambda: slurm(*urgent))
    (tmp_path / "slow").unlink()
    assert final_state(job) == "COMPLETED"
    assert list(tmp_path.glob("outputs/*/*/run.json")) == [folder / "run.json"]
    assert_same_run(folder, tmp_path / "unbroken")


@pytest.mark.parametrize(("options", "state"), [([], "CANCELLED"), (["--signal=INT"], "FAILED")])
def test_a_job_that_its_user_stops_saves_and_stays_stopped(slow_job, tmp_path, monkeypatch, options, state):
    monkeypatch.delenv("MASTER_ADDR")  # on one node, the tasks need no address
    job = sbatch("--nodes=1 --ntasks=2", *slow_job, "hardware=ddp", "hydra.run.dir=run")
    until(lambda: logged_steps(tmp_path / "run") > 5)
    slurm("scancel", *options, job)
    assert final_state(job) == state
    assert read_result(tmp_path / "run")["steps"] == logged_steps(tmp_path / "run")


def test_an_error_on_rank_one_alone_fails_the_job_with_its_message(models, tmp_path):
    failing = [*settings(models("bert")), "data.augment=[{_target_:faulty.failing_on_rank_one}]"]
    arguments = [*failing, *ON_SLURM, *TWO_NODES, "hydra.sweep.dir=sweep"]
    assert "the real cause (rank 1)" in run("train", *arguments, succeeds=False).stdout
    [logs] = tmp_path.glob("sweep/slurm/[0-9]*")
    assert fact(logs.name, "State") == "FAILED"


@pytest.mark.parametrize("layout", ["--gres=gpu:2", "--gpus-per-task=1"])
def test_each_task_gets_a_gpu_of_its_own(layout):
    probe = (
        "import dataclasses, json, os; from hydratune.launching.placement import launched_placement;"
        "print(json.dumps([dataclasses.astuple(launched_placement()), os.environ['CUDA_VISIBLE_DEVICES']]))"
    )
    lines = slurm("srun", "--nodes=2", "--ntasks-per-node=2", layout, sys.executable, "-c", probe).splitlines()
    tasks = sorted(map(json.loads, lines))
    places = [Placement(*place) for place, _ in tasks]
    seen = [visible.split(",") for _, visible in tasks]
    assert [(place.rank, place.size, place.local_size) for place in places] == [(rank, 4, 2) for rank in range(4)]
    assert [gpus[place.device_index(len(gpus))] for place, gpus in zip(places, seen, strict=True)] == list("0101")
    assert len({place.rendezvous for place in places}) == 1
    assert os.environ["MASTER_ADDR"] in places[0].rendezvous


def test_a_search_runs_its_trials_on_the_cluster(models, tmp_path):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=2", "hydra.sweep.dir=search"]
    run("train", *settings(models("bert")), *ON_SLURM, *search, "trainer.lr=tag(log,interval(1e-4,1e-2))")
    assert (tmp_path / "search/study.log").read_text().count("intermediate_value") >= 4
    assert len((tmp_path / "search/summary.csv").read_text().splitlines()) == 3
