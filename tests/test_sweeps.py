"""Sweeps and searches on this machine, and the batch scripts that they would submit."""

import csv
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from helpers import (
    DEMO,
    assert_same_run,
    command,
    logged_steps,
    losses,
    read_result,
    run,
    run_here,
    settings,
    train,
    wait_until,
)
from hydratune.config.schema import Config
from hydratune.errors import UserError
from hydratune.launching.placement import launched_placement
from hydratune.runs.folder import RunFolder
from hydratune.storage import write_record
from hydratune.sweeps.job import Job, find_jobs
from hydratune.sweeps.report import report
from hydratune.sweeps.study import open_study
from hydratune.sweeps.summary import estimate, summarise
from test_data import quick


@pytest.fixture
def sweep(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(run_here, "train", "-m", *settings(models("bert")), "trainer=smoke", "hydra.sweep.dir=sweep")


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@contextmanager
def untouched(*folders):
    def times():
        return {path: path.stat().st_mtime_ns for folder in folders for path in folder.rglob("*")}

    before = times()
    yield
    assert times() == before


def test_a_job_is_the_run_that_its_settings_give_alone(sweep, models, tmp_path, capfd):
    assert sweep("trainer.lr=1e-2,1e-5", "seed=1,2") is None
    train(tmp_path / "alone", models("bert"), "trainer=smoke", "trainer.lr=1e-5", "seed=2")
    assert losses(tmp_path / "sweep/3") == losses(tmp_path / "alone") != losses(tmp_path / "sweep/2")
    assert not list(tmp_path.glob("sweep/**/optimizer*"))
    best = rows_of(tmp_path / "sweep/summary.csv")[0]
    assert f"Best: trainer.lr={float(best['trainer.lr']):g}." in capfd.readouterr().out

    with untouched(*(tmp_path / "sweep" / job for job in "0123")):
        assert sweep("seed=3,2,1", "trainer.lr=0.00001", "hardware.threads=1") is None
    assert [job.config.seed for job in find_jobs(tmp_path / "sweep")] == [1, 2, 1, 2, 3]

    again = [models("bert"), "trainer=smoke", "trainer.lr=1e-2", "seed=1", "resume=sweep/0"]
    assert train(None, *again) == read_result(tmp_path / "sweep/0")
    with pytest.raises(UserError, match="no checkpoints to go on from"):
        train(None, *again, "trainer.max_steps=9")


def test_every_job_is_checked_before_the_first_starts(sweep, tmp_path):
    assert "trainer.lr must be above 0" in sweep("trainer.lr=1e-3,-1")
    assert "hydra/sweeper=optuna" in sweep("trainer.lr=interval(0.1,0.2)")
    assert "more than 10,000 jobs" in sweep("seed=range(0,1000000000)")
    assert "trainer.lr must be above 0" in sweep("hydra/sweeper=optuna", "trainer.lr=interval(0,1)")
    assert "luckiest" in sweep("hydra/sweeper=optuna", "seed=1,2")
    assert "whole minutes" in sweep(
        "hydra/launcher=slurm", "hydra.launcher.dry_run=true", "hydra.launcher.timeout_min=4h"
    )
    assert not (tmp_path / "sweep").exists()


def test_jobs_may_not_push_over_each_other(sweep):
    dry_run = ["hydra/launcher=slurm", "hydra.launcher.dry_run=true"]
    assert "adding -${seed}" in sweep(*dry_run, "seed=1,2", "hub.repo=me/bert")
    assert "-${trainer.lr}" in sweep(*dry_run, "hydra/sweeper=optuna", "trainer.lr=1e-3,1e-4", "hub.repo=me/bert")
    assert sweep(*dry_run, "seed=1,2", "hub.repo=me/bert-${seed}") is None
    assert sweep(*dry_run, "hub.repo=me/bert") is None


def test_the_others_go_on_after_a_refused_job_and_a_killed_one(sweep, tmp_path):
    (flag := tmp_path / "flag").touch()
    jobs = [f"data.augment=[{{_target_:faulty.killing_while,flag:{flag}}}],null", "trainer.max_steps=60"]
    assert "3 of 4 jobs did not finish" in sweep(*jobs, "data.label=label,stars")
    found = rows_of(tmp_path / "sweep/jobs.csv")
    errors = {row["folder"]: row["error"] for row in found}
    assert "SIGKILL" in errors["0"] and "stars" in errors["1"] and errors["2"] == "" and "stars" in errors["3"]

    flag.unlink()
    with untouched(tmp_path / "sweep/2"):
        assert sweep(*jobs) is None
    assert "error" not in read_result(tmp_path / "sweep/0")
    assert losses(tmp_path / "sweep/0") == losses(tmp_path / "sweep/2")


def test_a_killed_ddp_sweep_resumes_its_broken_job_and_repeats_no_finished_one(sweep, models, tmp_path):
    jobs = ["hardware=ddp", "trainer.max_steps=60", "trainer.save_every=10", "model.dropout=0", "trainer.lr=1e-4"]
    arguments = ["-m", *settings(models("bert")), "trainer=smoke", "hydra.sweep.dir=sweep", *jobs, "seed=1,2"]
    with subprocess.Popen(command("train", *arguments)) as process:
        wait_until(lambda: logged_steps(tmp_path / "sweep/1") > 22, process)
        process.kill()
    first_line = (tmp_path / "sweep/1/metrics.jsonl").read_text().splitlines()[0]
    with untouched(tmp_path / "sweep/0"):
        assert sweep(*jobs, "seed=2,1") is None
    assert (tmp_path / "sweep/1/metrics.jsonl").read_text().startswith(first_line)  # with its time
    train(tmp_path / "alone", models("bert"), "trainer=smoke", *jobs[1:], "seed=2")
    assert_same_run(tmp_path / "sweep/1", tmp_path / "alone")


def test_a_job_made_longer_by_hand_no_longer_stands_for_its_old_settings(sweep, models, tmp_path):
    assert sweep("seed=1") is None
    train(None, models("bert"), "trainer=smoke", "seed=1", "trainer.max_steps=6", "resume=sweep/0")
    assert sweep("seed=1") is None
    jobs = rows_of(tmp_path / "sweep/jobs.csv")
    assert {job["folder"]: (job["trainer.max_steps"], job["steps"]) for job in jobs} == {
        "0": ("6", "6"),
        "1": ("4", "4"),
    }


def test_old_scores_are_not_reported_for_changed_rows(sweep, tmp_path):
    (rows := tmp_path / "rows.csv").write_text((DEMO / "train.csv").read_text())
    assert sweep(f"data.path={rows}", "hydra.sweep.subdir=seed${seed}") is None
    assert (tmp_path / "sweep/seed42/checkpoints").exists()  # a lone job keeps them
    rows.write_text((DEMO / "test.csv").read_text())
    assert "have changed since" in sweep(f"data.path={rows}", "seed=42,43")
    assert "have changed since" in sweep(f"data.path={rows}", "seed=43")  # it would be averaged with seed 42


def test_old_scores_are_not_reported_for_changed_weights(sweep, models, tmp_path):
    start = shutil.copytree(models("bert"), tmp_path / "start")
    (start / "model.safetensors").write_text("cut short")
    assert "did not finish" in sweep(f"model.name={start}")
    shutil.copy(Path(models("bert"), "model.safetensors"), start)
    assert sweep(f"model.name={start}") is None
    assert sweep(f"model.name={start}") is None
    shutil.copy(tmp_path / "sweep/0/model/model.safetensors", start)
    assert f"The weights in {start} have changed" in sweep(f"model.name={start}", "seed=43")
    assert not (tmp_path / "sweep/1").exists()


def test_a_search_prunes_and_a_resumed_one_proposes_the_same(sweep, tmp_path):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.random_trials=3", "trainer.max_steps=18", "trainer.eval_every=2"]
    space = ["trainer.lr=tag(log,interval(1e-6,1e-2))", "trainer.batch_size=range(4,12,4)", "trainer.clip=null,1"]
    arguments = [*search, *space, "trainer.metric=loss"]
    assert sweep(*arguments, "hydra.sweeper.n_trials=6", "hydra.sweep.dir=whole") is None
    assert sweep(*arguments, "hydra.sweeper.n_trials=4") is None
    open_study(tmp_path / "sweep", maximize=False).ask()  # as if killed with a trial begun
    with untouched(*(tmp_path / "sweep" / job for job in "0123")):
        assert sweep(*arguments, "hydra.sweeper.n_trials=6") is None
    jobs = rows_of(tmp_path / "sweep/jobs.csv")
    assert jobs == rows_of(tmp_path / "whole/jobs.csv") and len(jobs) == 6
    assert {job["status"] for job in jobs} == {"completed", "pruned"}
    assert all((int(job["steps"]) < 18) == (job["status"] == "pruned") for job in jobs)
    study = open_study(tmp_path / "sweep", maximize=False)
    assert study.direction == optuna.study.StudyDirection.MINIMIZE
    assert study.best_value == float(jobs[0]["valid"])
    assert {trial.params["trainer.batch_size"] for trial in study.trials} <= {4, 8}
    assert "other ranges or settings" in sweep(*arguments, "trainer.weight_decay=0.5")


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ("", "nodes=1 ntasks-per-node=1 cpus-per-task=4 requeue signal=USR2@120"),
        ("hardware.device=auto seed=1,2,3", "gres=gpu:1 array=0-2%3"),
        (
            "hardware=ddp hardware.device=cuda hardware.devices=8 hardware.nodes=2",
            "nodes=2 ntasks-per-node=4 gres=gpu:4",
        ),
        (
            "hardware=pipeline hardware.stages=3 hardware.nodes=2 hardware.threads=6",
            "ntasks-per-node=3 cpus-per-task=6",
        ),
        (
            "hardware.device=auto hydra.launcher.gpus_per_task=1 hydra.launcher.partition=a",
            "gpus-per-task=1 partition=a",
        ),
    ],
)
def test_a_dry_run_prints_the_script_that_the_hardware_needs(sweep, tmp_path, capsys, arguments, lines):
    assert sweep("hydra/launcher=slurm", "hydra.launcher.dry_run=true", *arguments.split()) is None
    script = capsys.readouterr().out.splitlines()
    assert {f"#SBATCH --{line}" for line in lines.split()} <= set(script)
    assert any("--gres" in line for line in script) == ("gres" in lines)
    assert any("--gpu-bind=none" in line for line in script) == ("gpus-per-task" in lines)
    assert not list(tmp_path.iterdir())


def test_the_slurm_launcher_never_trains_on_the_login_node(tmp_path):
    done = run(
        "train", "hydra/launcher=slurm", "hardware=ddp", "hydra.launcher.dry_run=true", succeeds=False, cwd=tmp_path
    )
    assert "on SLURM needs hardware.devices" in done.stderr


def test_rank_address_and_port_come_from_slurm_unless_given(monkeypatch):
    task = {"STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 2, "PROCID": 3, "LOCALID": 1, "JOB_ID": 10, "STEP_ID": 0}
    monkeypatch.setattr(os, "environ", {f"SLURM_{k}": str(v) for k, v in task.items()} | {"MASTER_ADDR": "head"})
    place = launched_placement()
    assert (place.rank, place.size, place.local_rank, place.local_size) == (3, 4, 1, 2)
    os.environ["SLURM_JOB_ID"] = "11"
    assert launched_placement().rendezvous != place.rendezvous
    os.environ.update(RANK="0", MASTER_PORT="1234")
    assert (launched_placement().rank, launched_placement().rendezvous) == (0, "tcp://head:1234")


def test_fetch_lets_a_run_start_offline(tmp_path):
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HYDRATUNE_CACHE": str(tmp_path / "tokens")}
    run("fetch", "model=tiny", "data.max_length=16,32", env=env, cwd=tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as silent:  # as behind a firewall that drops packets
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_ETAG_TIMEOUT": "1"}
        assert "Tokenizing" not in run("train", "model=tiny", "data.max_length=32", env=env, cwd=tmp_path).stderr


def test_the_warm_server_never_starts_a_gpus_driver_and_ends_quietly():
    watch = (
        "import os, torch; calls = []\n"
        "torch.cuda._lazy_init = lambda: calls.append(False)\n"
        "torch.cuda.is_available = lambda: calls.append(os.getenv('PYTORCH_NVML_BASED_CUDA_CHECK') == '1') or True\n"
        "import hydratune.backends.pytorch.preload; assert all(calls)"
    )
    done = subprocess.run([sys.executable, "-c", watch], capture_output=True, text=True)
    assert done.returncode == 0 and "leaked" not in done.stderr, done.stderr


def write_job(root, lr, seed, valid, test=0.5, **changes):
    config = Config(seed=seed)
    config.trainer.lr, config.data.path = lr, "rows.csv"
    Job(folder := RunFolder(root / f"{lr}-{seed}"), config).write()
    result = {"status": "completed", "metric": "accuracy", "maximize": True, "data": {"fingerprint": {"valid": "a"}}}
    scores = {"valid": {"accuracy": valid, "loss": 1.0}, "test": {"accuracy": test}}
    write_record(folder.result, result | scores | changes)


def test_the_ranking_pairs_seeds_and_never_looks_at_the_test_split(tmp_path, capsys):
    # The seeds' luck is far larger than the gaps, and the settings share it.
    scores = {1: [0.80, 0.85, 0.75], 2: [0.79, 0.841, 0.739], 3: [0.81, 0.82, 0.75]}
    for lr, values in scores.items():
        for seed, value in enumerate(values):
            write_job(tmp_path, lr, seed, value, test=lr / 10)
    write_job(tmp_path, 4, 0, 0.99)
    write_job(tmp_path, 4, 1, 0, status="failed", error="=1+1 <b>diverged</b>")
    write_job(tmp_path, 5, 0, 0.999, data={"fingerprint": {"valid": "other rows"}})
    ranking, apart = summarise(find_jobs(tmp_path)).rankings
    assert [(each.values["trainer.lr"], each.verdict) for each in ranking.settings] == [
        (1, "leader"),
        (3, "within seed noise"),
        (2, "behind"),
        (4, "some seeds failed"),
    ]
    assert apart.leader.values == {"trainer.lr": 5}
    mean, margin = ranking.settings[2].gap
    assert (mean - margin, mean + margin) == pytest.approx(stats.ttest_rel(scores[2], scores[1]).confidence_interval())

    report(tmp_path)
    assert "trainer.lr=1 seed=0" in capsys.readouterr().out
    assert "&lt;b&gt;diverged" in (tmp_path / "report.html").read_text()
    assert "'=1+1" in (tmp_path / "jobs.csv").read_text()
    assert [row["rank"] for row in rows_of(tmp_path / "summary.csv")] == list("12341")


def test_lucky_seeds_do_not_make_a_leader(tmp_path):
    for lr, scores in {1: [0.90, 0.91], 2: [0.92, 0.931, 0.5, 0.5]}.items():
        for seed, score in enumerate(scores):
            write_job(tmp_path, lr, seed, score)
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign/job.json").write_text("{}")
    assert summarise(find_jobs(tmp_path)).rankings[0].leader.values == {"trainer.lr": 2}


def test_a_search_goes_past_a_bad_combination_and_retries_a_failed_trial(sweep, tmp_path):
    (flag := tmp_path / "flag").touch()
    scratch = ["model=scratch", "model.name=null", "model.scratch={layers:1,hidden:8,min_count:1}"]
    space = ["model.scratch.width=12,8", "model.scratch.heads=2,3", "trainer.max_steps=60", "trainer.eval_every=null"]
    dying = f"data.augment=[{{_target_:faulty.killing_while,flag:{flag}}}]"
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=5", *scratch, *space, dying]
    assert "did not finish" in sweep(*search)
    assert run_here("report", tmp_path / "sweep/0") is None
    flag.unlink()
    assert sweep(*search) is None
    trials = open_study(tmp_path / "sweep", maximize=True).trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "FAIL"}
    assert all((trial.state.name == "FAIL") == ([*trial.params.values()] == ["8", "3"]) for trial in trials)


@quick
@given(st.lists(st.integers(0, 1000), min_size=2, max_size=9, unique=True))
def test_intervals_are_students(values):
    mean, margin = estimate(values)
    assert (mean - margin, mean + margin) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
