"""What only a GPU runs: flash attention and CUDA graphs, and whole commands on top of them."""

import copy
import json
from itertools import islice

import numpy as np
import pytest
import torch
import transformers as hf

from helpers import (
    DEMO,
    RECIPE,
    assert_identical_runs,
    demo_rows,
    interrupted,
    losses,
    random_rows,
    read_jsonl,
    run_here,
    train,
    write_csv,
    write_questions,
)
from hydratune.backends.pytorch import side_stream
from hydratune.backends.pytorch.ddp import DataParallel
from hydratune.backends.pytorch.devices import torch_settings
from hydratune.backends.pytorch.packed.attention import Attention
from hydratune.backends.pytorch.packed.flash import FlashPack
from hydratune.backends.pytorch.packed.network import PackedNetwork
from hydratune.backends.pytorch.packed.pack import WindowedPack
from hydratune.config.schema import HardwareConfig
from hydratune.strategy import Ranks
from test_packed import CASES, GPU, LENGTHS, build, gradients, our_outputs, stock_outputs
from test_steps import start

pytestmark = GPU
GRAPHS = ["hardware.device=cuda", "hardware.precision=auto"]
WINDOWS = [*GRAPHS, "hardware.cuda_graphs=false"]
EITHER_WAY = pytest.mark.parametrize("hardware", [WINDOWS, GRAPHS], ids=["windows", "graphs"])


@pytest.fixture
def deterministic():
    with torch_settings(HardwareConfig(deterministic=True)):
        yield


def data_for(family, folder):
    return ["data=qa", f"data.path={write_questions(folder / 'qa.jsonl')}"] if family in ("gpt2", "llama") else []


def run_steps(plan, strategy, count=30):
    found = [strategy.train_step(step, 1e-3) for step in islice(plan.dataset.feed.steps(0), count)]
    return [float(loss) for loss in found]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])  # as 2^-8 to 2^-11
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("family", "language"), CASES)
def test_half_precision_equals_the_stock_model_in_fp32(family, language, lora, dtype, tolerance):
    model = build(family, language, "cuda", lora)
    stock, rows = copy.deepcopy(model), random_rows(LENGTHS, language=language, types=family == "bert")
    network = PackedNetwork(model, model.device, dtype, for_graphs=True)
    assert network.pack_class is FlashPack
    torch.full((1 << 18,), torch.nan, device="cuda")  # what an unwritten row would now hold
    (logits, loss), (stock_logits, stock_loss) = our_outputs(network, rows), stock_outputs(stock, rows)
    assert (logits - stock_logits).norm() < tolerance * stock_logits.norm()
    ours, exact = gradients(model, loss * 256), gradients(stock, stock_loss * 256)  # fp16 needs its loss scaled
    ours, exact = (torch.cat([each[name].flatten() for name in exact]) for each in (ours, exact))
    assert (ours - exact).norm() < tolerance * exact.norm()


def test_very_low_attention_scores_leave_gradients_finite():
    """The shape and scores at which cuDNN's kernel gives NaN."""
    pack = WindowedPack(random_rows([192]), np.array([0]), torch.device("cuda"), torch.bfloat16, True)
    qkv = torch.randn(192, 3 * 64, device="cuda", dtype=torch.bfloat16) / 10
    qkv[:, 0], qkv[:, 64] = 8, -120
    with torch_settings(HardwareConfig()):
        Attention(1, 1, 1 / 8, 0)(qkv.requires_grad_(), pack, read_only=False).sum().backward()
    assert qkv.grad.isfinite().all()


@pytest.mark.parametrize(("causal", "reach"), [(False, None), (True, None), (False, 5), (True, 5)])
def test_flash_attention_sees_the_right_keys_and_drops_the_same_ones_both_ways(causal, reach):
    """With equal scores and one-hot values, the output is the matrix of weights."""
    rows = random_rows([30, 3, 25])
    pack = FlashPack(rows, rows.offsets[:-1], torch.device("cuda"), torch.float16, training=True)
    values = torch.eye(64, device="cuda", dtype=torch.float16, requires_grad=True)
    qkv = torch.cat([torch.zeros_like(values)] * 2 + [values], 1)
    back, example = np.subtract.outer(np.arange(58), np.arange(58)), rows.example_of_token
    visible = (example[:, None] == example) & (abs(back) <= (reach or 64)) & ((back >= 0) | (not causal))
    weights = Attention(1, 1, 1.0, 0.0, causal, reach)(qkv, pack, read_only=False)
    assert ((weights[:58, :58] > 0).cpu().numpy() == visible).all()
    torch.manual_seed(0)
    dropped = Attention(1, 1, 1.0, 0.25, causal, reach)(qkv, pack, read_only=False)
    kept = dropped > 0
    assert (kept.sum() / (weights > 0).sum()).item() == pytest.approx(0.75, abs=0.07)
    torch.testing.assert_close(dropped, weights * kept / 0.75, atol=1e-3, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(dropped, values, values)[0], dropped.T, atol=1e-3, rtol=0)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(
    ("family", "override"),
    [
        ("bert", "trainer.class_weights=balanced"),
        ("bert", "hardware.micro_batch_tokens=130"),
        ("bert", "hardware.precision=fp16"),
        ("bert", "model.lora.rank=4"),
        ("modernbert-mean", "trainer.label_smoothing=0.1"),
        ("gpt2", "hardware.micro_batch_tokens=200"),
        ("llama", "model.lora.rank=4"),
    ],
)
def test_graphs_change_no_bit_of_a_run_with_dropout(models, tmp_path, family, override):
    arguments = [models(family), *data_for(family, tmp_path), *GRAPHS, "model.dropout=0.1", override]
    (plan, graphed, _), (_, plain, _) = (start(*arguments) for _ in range(2))
    plain.graphs = None
    for _ in range(2):  # scoring comes between, and reads the same copies of the weights
        assert run_steps(plan, graphed) == run_steps(plan, plain)
        assert np.array_equal(*(each.score(plan.dataset.tokens["valid"]) for each in (graphed, plain)))
    assert len(graphed.graphs.recordings) > 1
    torch.testing.assert_close(graphed.parameters, plain.parameters, atol=0, rtol=0)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("unfinished", [2, side_stream.MAX_UNFINISHED])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_lagging_side_stream_changes_no_bit(models, tmp_path, monkeypatch, family, unfinished):
    """A tiny model's kernels end too soon to show a missing wait, or memory that is reused too early."""
    (plan, lagging, _), (_, plain, _) = (start(models(family), *data_for(family, tmp_path), *GRAPHS) for _ in range(2))
    plain.graphs, start_work = None, lagging.graphs.side_stream.start
    lagging.graphs.side_stream.start = lambda work: start_work(lambda: (torch.cuda._sleep(2_000_000), work()))
    monkeypatch.setattr(side_stream, "MAX_UNFINISHED", unfinished)
    assert run_steps(plan, lagging) == run_steps(plan, plain)
    torch.testing.assert_close(lagging.parameters, plain.parameters, atol=0, rtol=0)


@pytest.mark.usefixtures("deterministic")
def test_running_out_of_memory_while_recording_gives_up_graphs_and_nothing_else(models):
    (plan, tight, _), (_, roomy, _) = (start(models("bert"), *GRAPHS) for _ in range(2))
    loss, budget = tight.summed_loss, tight.budget

    def greedy(*arguments):
        if torch.cuda.is_current_stream_capturing() and tight.graphs.recordings:
            torch.empty(1 << 40, device="cuda")
        return loss(*arguments)

    tight.summed_loss = greedy
    assert run_steps(plan, tight) == run_steps(plan, roomy)
    assert (tight.graphs, tight.budget) == (None, budget)


@pytest.mark.usefixtures("deterministic")
def test_graphs_go_with_nccl(models, tmp_path):
    plan, alone, _ = start(models("bert"), *GRAPHS)
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/meeting", world_size=1, rank=0)
    try:
        reducing = DataParallel(plan.config, plan.blueprint, plan.objective, Ranks())
        assert run_steps(plan, reducing) == pytest.approx(run_steps(plan, alone), abs=0.02)
        assert reducing.graphs.recordings
    finally:
        torch.distributed.destroy_process_group()


@EITHER_WAY
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_gpu_step_never_synchronises_and_learns(models, precision, hardware):
    _, strategy, steps = start(models("bert"), *hardware, f"hardware.precision={precision}")
    first = float(strategy.train_step(steps[0], 1e-3))
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [strategy.train_step(steps[0], 1e-3) for _ in range(40)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert float(found[-1]) < first / 2


@EITHER_WAY
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_deterministic_run_resumes_exactly(models, tmp_path, monkeypatch, family, hardware):
    arguments = [models(family), *data_for(family, tmp_path), *RECIPE, *hardware, "hardware.deterministic=true"]
    train(tmp_path / "whole", *arguments)
    interrupted(monkeypatch, 33, tmp_path / "broken", *arguments)
    train(None, *arguments, f"resume={tmp_path / 'broken'}")
    assert_identical_runs(tmp_path / "broken", tmp_path / "whole")


@EITHER_WAY
@pytest.mark.parametrize("task", ["classification", "regression", "multilabel", "gpt2"])
def test_a_run_follows_the_cpus(models, tmp_path, task, hardware):
    def label(text, label):
        return {"regression": len(text) / 99, "multilabel": f"{label},n{len(text) % 2}"}.get(task, label)

    family = "gpt2" if task == "gpt2" else "bert"
    path = write_csv(tmp_path / "rows.csv", [["text", "label"], *([row["text"], label(**row)] for row in demo_rows())])
    data = data_for(family, tmp_path) or [f"data.path={path}", f"data.task={task}"]
    arguments = [models(family), *data, "model.dropout=0", "trainer.lr=3e-4", "trainer.log_every=1"]
    train(tmp_path / "cpu", *arguments)
    assert train(tmp_path / "gpu", *arguments, *hardware)["devices"][0]["device"] == "cuda"
    for split in ("train", "valid"):
        assert losses(tmp_path / "gpu", split) == pytest.approx(losses(tmp_path / "cpu", split), rel=0.03)


def test_predictions_equal_a_pipelines_and_the_profile_shows_kernels(models, tmp_path):
    train(tmp_path / "run", models("bert"), *GRAPHS, "profiler=torch", "profiler.wait=5", "profiler.active=9")
    trace = json.loads((tmp_path / "run/profile/trace-rank0.json").read_text())
    assert any(event.get("cat") == "kernel" and "flash" in event["name"] for event in trace["traceEvents"])
    out = tmp_path / "out.jsonl"
    assert run_here("predict", f"run={tmp_path / 'run'}", f"input={DEMO / 'test.csv'}", f"output={out}") is None
    classify = hf.pipeline("text-classification", model=str(tmp_path / "run/model"), device="cpu")
    expected = [each["label"] for each in classify([row["text"] for row in demo_rows("test")])]
    assert [row["label"] for row in read_jsonl(out)] == expected
