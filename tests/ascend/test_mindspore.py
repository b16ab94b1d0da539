"""MindSpore, on the CPU, against torch: `make test-mindspore`."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModelForSequenceClassification

import hydratune
from helpers import (
    EXACT,
    assert_identical_runs,
    assert_same_run,
    command,
    demo_rows,
    logged_steps,
    losses,
    read_result,
    settings,
    train,
    wait_until,
    write_csv,
)
from hydratune.backends.mindspore import backend, model
from hydratune.backends.mindspore.optimizer import overwrite
from hydratune.backends.mindspore.shapes import fill_shapes
from hydratune.backends.mindspore.strategy import MindSpore
from hydratune.backends.pytorch.models import build_model
from hydratune.backends.pytorch.single import SingleDevice
from hydratune.errors import UserError
from hydratune.runs.folder import RunFolder
from hydratune.strategy import Ranks
from hydratune.training.plan import make_plan
from test_data import quick

ASCEND = "hardware=ascend"
TWENTY_STEPS = [*EXACT, "trainer.max_steps=20", "trainer.weight_decay=0.5", "trainer.lr=1e-3"]
ONE_SHAPE = "hardware.micro_batch_tokens=256"  # each shape takes seconds to compile


def build(name, *overrides, precision="fp32"):
    config = hydratune.compose(*settings(name, ASCEND, *overrides))
    plan = make_plan(config, RunFolder("."))
    config.hardware.precision = precision
    with backend.applied(config.hardware):
        return plan, MindSpore(config, plan.blueprint, plan.objective, Ranks())


@pytest.fixture(scope="module")
def in_torch(models, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("torch"), models("bert"), *TWENTY_STEPS)
    return folder


def test_logits_of_real_bert_base_equal_torchs():
    plan, strategy = build("google-bert/bert-base-uncased", "data.limit=12")
    texts = [example.text for example in plan.dataset.splits.examples["test"]]
    with torch.no_grad():
        expected = build_model(plan.blueprint)[0].eval()(
            **plan.dataset.base.tokenizer(texts, padding=True, return_tensors="pt")
        )
    np.testing.assert_allclose(strategy.score(plan.dataset.tokens["test"]), expected.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "label", "overrides"),
    [
        ("bert", "label", "model.lora.rank=4 model.lora.targets=[query,key,value] data.text_pair=other"),
        ("bert", "tags", "data.task=multilabel trainer.class_weights=balanced trainer.label_smoothing=0.1"),
        ("roberta", "label", "trainer.class_weights={sport:3} trainer.label_smoothing=0.1 trainer.clip=null"),
        ("roberta", "score", "model.lora.rank=2 model.lora.targets=[dense] hardware.activation_checkpointing=true"),
    ],
)
def test_twenty_steps_follow_torch(models, tmp_path, family, label, overrides):
    rows = [
        (row["text"], row["text"][:20], row["label"], f"{row['label']},t{at % 3}", at / 90)
        for at, row in enumerate(demo_rows())
    ]
    path = write_csv(tmp_path / "rows.csv", [("text", "other", "label", "tags", "score"), *rows])
    arguments = [models(family), *TWENTY_STEPS, f"data.path={path}", f"data.label={label}", *overrides.split()]
    train(tmp_path / "torch", *arguments)
    train(tmp_path / "ours", *arguments, ASCEND, ONE_SHAPE)
    assert_same_run(tmp_path / "ours", tmp_path / "torch", 1e-4)
    if "lora" in overrides:
        merged = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "ours/model")
        adapted = AutoPeftModelForSequenceClassification.from_pretrained(
            tmp_path / "ours/adapter", num_labels=merged.num_labels
        )
        ids = torch.tensor([[2, 9, 77, 3]])
        torch.testing.assert_close(adapted(input_ids=ids).logits, merged(ids).logits, atol=1e-5, rtol=0)


def test_two_workers_of_ours_give_the_weights_of_one(models, in_torch, tmp_path):
    arguments = [*settings(models("bert"), *TWENTY_STEPS, ASCEND, ONE_SHAPE), "hardware.devices=2"]
    with subprocess.Popen(command("train", *arguments, f"hydra.run.dir={tmp_path}")) as process:
        wait_until((tmp_path / "run.json").exists, process)
        family = psutil.Process(process.pid).children(recursive=True)
        listening = {each.laddr.ip for member in family for each in member.net_connections() if each.status == "LISTEN"}
    assert (process.returncode, listening) == (0, {"127.0.0.1"})
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(family, timeout=3)[1])
    assert len(read_result(tmp_path)["devices"]) == 2
    assert_same_run(tmp_path, in_torch, 1e-4)


def test_two_workers_of_msrun_give_the_weights_of_one(models, in_torch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["msrun", "--worker_num=2", "--local_worker_num=2", f"--master_port={port}", "--join=True"]
    job = ["python", "-m", "experiments.train", *settings(models("bert"), *TWENTY_STEPS, ASCEND, ONE_SHAPE)]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([*launcher, *job], cwd=tmp_path, env=env, check=True, timeout=240)
    [folder] = tmp_path.glob("outputs/*/*")
    assert_same_run(folder, in_torch, 1e-4)


def test_a_failed_worker_ends_the_job_with_its_error(models, tmp_path):
    failing = "data.augment=[{_target_:faulty.failing_on_rank_one,variable:MS_NODE_ID,rate:1}]"
    with pytest.raises(UserError, match=r"(?s)Rank 1 failed.*the real cause"):
        train(tmp_path, models("bert"), ASCEND, ONE_SHAPE, "hardware.devices=2", failing)


@pytest.mark.parametrize(("first", "second"), [(ASCEND, "hardware=single"), ("hardware=single", ASCEND)])
def test_a_killed_run_finishes_under_the_other_backend(models, in_torch, tmp_path, first, second):
    (flag := tmp_path / "slow").touch()
    arguments = [models("bert"), *TWENTY_STEPS, ONE_SHAPE, f"data.augment=[{{_target_:faulty.slow_while,flag:{flag}}}]"]
    with subprocess.Popen(command("train", *settings(*arguments), first, f"hydra.run.dir={tmp_path}")) as process:
        wait_until(lambda: logged_steps(tmp_path) > 9, process)
        process.kill()
    flag.unlink()
    assert list(tmp_path.glob("checkpoints/step-0000008")) and logged_steps(tmp_path) < 20
    train(None, *arguments, second, f"resume={tmp_path}")
    assert_same_run(tmp_path, in_torch, 1e-4)


def test_with_dropout_a_resumed_run_is_exact_and_the_profiler_writes_a_trace(models, tmp_path):
    arguments = [
        models("bert"),
        ASCEND,
        ONE_SHAPE,
        "model.lora.rank=2",
        "trainer=smoke",
        "trainer.schedule=constant",
        "trainer.warmup=0",
        "trainer.eval_every=2",
    ]
    train(tmp_path / "whole", *arguments, "profiler=torch")
    train(tmp_path / "broken", *arguments, "trainer.max_steps=2")
    train(None, *arguments, f"resume={tmp_path / 'broken'}")
    assert_identical_runs(tmp_path / "broken", tmp_path / "whole")
    train(tmp_path / "without", *arguments, "model.dropout=0", "hardware=single")
    assert losses(tmp_path / "without")[0] != pytest.approx(losses(tmp_path / "whole")[0], abs=1e-4)
    assert list(tmp_path.glob("whole/profile/rank0*/**/trace_view.json"))


def test_dropout_keeps_its_rate_and_the_mean():
    builder = model.Builder({}, set(), None, None)
    dropout, rng = builder.dropout(0.3, 128, rows_per_slot=2), np.random.default_rng(0)
    draws = model.Tensor(rng.integers(model.MASKS, size=(2, 512), dtype=np.int32))
    kept = dropout(model.Tensor(np.ones((8, 2, 64, 64), np.float32)), draws).asnumpy().reshape(-1, 64)
    assert ((kept == 0).mean(), kept.mean()) == pytest.approx((0.3, 1), abs=0.01)
    assert len(np.unique(kept, axis=0)) > 0.9 * len(kept)


def test_fp16_follows_fp32_and_skips_a_step_that_overflows(models):
    plan, strategy = build(models("bert"), *TWENTY_STEPS, ONE_SHAPE, precision="fp16")
    exact = SingleDevice(
        replace(plan.config, hardware=replace(plan.config.hardware, precision="fp32")),
        plan.blueprint,
        plan.objective,
        Ranks(),
    )
    steps = list(islice(plan.dataset.feed.steps(0), 4))
    overwrite(strategy.optimizer.loss_scale, 2.0**40)
    strategy.train_step(steps[0], 1e-3)
    assert (float(strategy.optimizer.loss_scale), float(strategy.optimizer.updates)) == (2.0**39, 0)
    overwrite(strategy.optimizer.loss_scale, 1024)
    for step in steps:
        assert float(strategy.train_step(step, 1e-3)) == pytest.approx(float(exact.train_step(step, 1e-3)), abs=5e-3)


@pytest.mark.parametrize(
    ("family", "override", "message"),
    [
        ("distilbert", "data.path=/not/even/read", "another kind of model"),
        ("bert", "hardware.device=npu", "no Ascend card.*hardware.device=cpu"),
        ("bert", "hardware.device=auto", "no Ascend card"),
        ("bert", "model.lora={rank:2,targets:[word_embeddings]}", "only linear layers"),
    ],
)
def test_what_cannot_run_is_refused(models, tmp_path, family, override, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, models(family), ASCEND, override)
    assert not list(tmp_path.iterdir())


@quick
@given(st.lists(st.integers(1, 300), min_size=1, max_size=90), st.integers(1, 3000))
def test_each_row_lies_whole_in_one_window_of_a_few_shapes(lengths, budget):
    microbatches = list(fill_shapes(np.array(lengths), budget))
    assert sorted(row for each in microbatches for row in each.rows) == list(range(len(lengths)))
    for each in microbatches:
        spans = [range(start, start + lengths[row]) for row, start in zip(each.rows, each.first_slots, strict=True)]
        assert len({slot for span in spans for slot in span}) == sum(map(len, spans))
        assert all(span[0] // each.width == span[-1] // each.width < each.windows for span in spans)
        assert each.windows.bit_count() == each.width.bit_count() == 1 and len(each.rows) <= each.capacity
        assert each.windows == 1 or each.windows * each.width <= budget
