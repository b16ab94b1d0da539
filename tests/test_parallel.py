"""DDP and pipelines give the result of one device, and fail cleanly."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from itertools import combinations, pairwise

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hydratune
from helpers import (
    EXACT,
    assert_same_run,
    command,
    logged_steps,
    run,
    settings,
    train,
    wait_until,
    write_questions,
)
from hydratune.backends.pytorch.models import build_model, trained_parameters
from hydratune.backends.pytorch.stages import cut, plan_stage
from hydratune.data.tokens import balanced_shares
from hydratune.errors import UserError
from hydratune.runs.folder import RunFolder
from hydratune.training.plan import make_plan
from test_data import quick

TOPOLOGIES = {
    "ddp2": (2, "hardware=ddp hardware.devices=2"),
    "ddp3": (3, "hardware=ddp hardware.devices=3"),
    "stages2": (2, "hardware=pipeline hardware.devices=2 hardware.microbatches=4 hardware.schedule=gpipe"),
    "stages3": (3, "hardware=pipeline hardware.devices=3 hardware.microbatches=4"),
    "2x2": (4, "hardware=pipeline hardware.devices=4 hardware.stages=2 hardware.microbatches=3"),
}
SCRATCH = "model=scratch model.scratch={layers:3,width:32,heads:2,hidden:48,min_count:1}"
JOBS = {
    "classifier": ("bert", ""),
    "lora": ("bert", "model.lora.rank=4"),
    "tied": ("gpt2", "data=qa"),
    "streamed": ("llama", "data=qa data.streaming=true data.shuffle_buffer=9 hardware.activation_checkpointing=true"),
    "resampled": ("modernbert-mean", "data.per_class=4 data.augment=[chars]"),
    "roberta": ("roberta", ""),
    "scratch": (None, SCRATCH),
}
CASES = [
    *((job, topology) for job in ("classifier", "lora", "tied") for topology in TOPOLOGIES),
    *((job, topology) for job in ("streamed", "resampled") for topology in ("ddp2", "stages2")),
    *((job, "stages2") for job in ("roberta", "scratch")),
]


@pytest.fixture(scope="module")
def reference(models, tmp_path_factory):
    """`reference(job)` gives a job's arguments and the folder of its run on one device."""
    root = tmp_path_factory.mktemp("reference")

    def get(job, *more):
        family, overrides = JOBS[job]
        data = [f"data.path={write_questions(root / 'qa.jsonl')}"] if "data=qa" in overrides else []
        arguments = [family and models(family), *EXACT, *overrides.split(), *data, *more]
        if not (folder := root / f"{job}{len(more)}").exists():
            train(folder, *arguments)
        return arguments, folder

    return get


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("job", "topology"), CASES)
def test_every_topology_gives_the_result_of_one_device(reference, tmp_path, job, topology, device):
    size, hardware = TOPOLOGIES[topology]
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    arguments, expected = reference(job)
    result = train(tmp_path, *arguments, *hardware.split(), f"hardware.device={device}", isolated=True)
    assert_same_run(tmp_path, expected)
    assert [each["peak_memory_gb"] > 0 for each in result["devices"]] == [True] * size


def start(folder, *arguments, **options):
    where = f"resume={folder}" if (folder / "run.json").exists() else f"hydra.run.dir={folder}"
    return subprocess.Popen(command("train", *arguments, where), stderr=subprocess.PIPE, text=True, **options)


def ranks_of(process):
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]


def ended(process, ranks):
    """The command's messages, once it and all its ranks are gone."""
    messages = process.communicate(timeout=30)[1]
    deadline = time.monotonic() + 30
    while any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert process.returncode != 0
    return messages


def test_a_run_survives_kills_and_changes_of_topology(reference, tmp_path):
    arguments, expected = reference("tied", "trainer.epochs=40", "trainer.lr=2e-5")

    process = start(tmp_path, *settings(*arguments), "hardware=ddp")
    wait_until(lambda: logged_steps(tmp_path) > 14, process)
    ranks = ranks_of(process)
    listening = [each for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
    assert listening and {each.laddr.ip for each in listening} <= {"127.0.0.1", "::1"}
    ranks[1].kill()
    assert "Rank 1 was killed by SIGKILL" in ended(process, ranks)
    assert "Rank 1 was killed by SIGKILL" in json.loads((tmp_path / "result.json").read_text())["error"]

    process = start(tmp_path, "hardware=pipeline", "hardware.device=cpu", "hardware.precision=fp32")
    wait_until(lambda: logged_steps(tmp_path) > 42, process)
    ranks = ranks_of(process)
    process.kill()
    ended(process, ranks)
    assert list((tmp_path / "checkpoints").glob("step-*/model-stage1.safetensors"))

    process = start(tmp_path, "hardware.strategy=ddp", "hardware.devices=3")
    wait_until(lambda: logged_steps(tmp_path) > 70, process)
    ranks = ranks_of(process)
    ranks[2].send_signal(signal.SIGTERM)  # one rank's signal is every rank's decision
    ended(process, ranks)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["status"], result["steps"]) == ("interrupted", logged_steps(tmp_path))

    run(
        "train",
        f"resume={tmp_path}",
        "hardware=single",
        "hardware.device=cpu",
        "hardware.precision=fp32",
        cwd=tmp_path.parent,
    )
    assert_same_run(tmp_path, expected)


def failing_on_rank_one():
    def augment(text, rng):
        if torch.distributed.get_rank() == 1 and rng.random() < 0.01:
            raise ValueError("the real cause")
        return text

    return augment


def test_the_first_error_is_shown_with_its_rank(models, tmp_path):
    augment = "data.augment=[{_target_:test_parallel.failing_on_rank_one}]"
    process = start(tmp_path, *settings(models("bert")), "hardware=ddp", augment)
    wait_until((tmp_path / "run.json").exists, process)
    messages = ended(process, ranks_of(process))
    assert "Rank 1 failed" in messages and "the real cause" in messages
    assert messages.count("Traceback") == 1
    assert json.loads((tmp_path / "result.json").read_text())["error"] == "the real cause (rank 1)"


def rows_of_this_process():
    return {"train": [{"text": f"{os.getpid()} {row}", "label": row % 2} for row in range(40)]}


def test_ranks_that_read_different_rows_are_refused(models, tmp_path):
    with pytest.raises(UserError, match="different rows"):
        train(tmp_path, models("bert"), "hardware=ddp", "data.source={_target_:test_parallel.rows_of_this_process}")


def test_two_launchers_stand_for_two_nodes(reference, tmp_path):
    arguments, expected = reference("classifier")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    job = ["-m", "experiments.train", *settings(*arguments), "hardware=pipeline", "profiler=torch"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    nodes = [subprocess.Popen([*launcher, f"--node-rank={node}", *job], cwd=tmp_path, env=env) for node in (0, 1)]
    assert [node.wait(180) for node in nodes] == [0, 0]
    [folder] = tmp_path.glob("outputs/*/*")
    assert_same_run(folder, expected)
    assert len(list(folder.glob("profile/trace-rank*.json"))) == 4


@pytest.mark.parametrize("job", ["classifier", "tied", "scratch"])
def test_a_stage_holds_only_its_own_weights(reference, job):
    blueprint = make_plan(hydratune.compose(*settings(*reference(job)[0])), RunFolder(".")).blueprint
    whole = trained_parameters(build_model(blueprint)[0])
    stages = [
        trained_parameters(build_model(blueprint, plan_stage(blueprint, index, 3).device_map)[0]) for index in range(3)
    ]
    held = [(name, weight) for stage in stages for name, weight in stage.items() if not weight.is_meta]
    assert sorted(name for name, _ in held) == sorted([*whole, *["transformer.wte.weight"] * (job == "tied")])
    assert all(torch.equal(weight, whole[name]) for name, weight in held)


@quick
@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.integers(1, 8))
def test_no_cut_is_better_balanced(costs, stages):
    stages = min(stages, len(costs))
    runs = cut(costs, stages)
    assert len(runs) == stages and all(runs) and [block for run in runs for block in run] == list(range(len(costs)))
    others = (pairwise([0, *cuts, len(costs)]) for cuts in combinations(range(1, len(costs)), stages - 1))
    best = min(max(sum(costs[start:end]) for start, end in other) for other in others)
    assert max(sum(costs[block] for block in run) for run in runs) == best


@quick
@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(1, 9))
def test_shares_are_balanced_and_fit_a_stages_buffer(lengths, count):
    shares = balanced_shares(np.array(lengths), count)
    loads = [sum(lengths[row] for row in share) for share in shares]
    assert sorted(np.concatenate(shares)) == list(range(len(lengths)))
    assert max(loads) - min(loads) <= max(lengths)
    assert max(loads) <= -(-len(lengths) // count) * max(lengths)
