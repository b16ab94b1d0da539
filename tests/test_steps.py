"""Whole optimizer steps against the stock model in a plain PyTorch loop."""

from itertools import islice

import numpy as np
import pytest
import torch
import transformers as hf
from torch.nn import functional

import hydratune
from helpers import assert_same_weights, before_step, demo_rows, losses, settings, train, write_csv, write_questions
from hydratune.backends.pytorch.losses import SummedLoss
from hydratune.backends.pytorch.models import build_model, trained_parameters
from hydratune.backends.pytorch.optimizer import AdamW
from hydratune.backends.pytorch.packed.flash import FlashPack
from hydratune.backends.pytorch.packed.pack import WindowedPack
from hydratune.backends.pytorch.single import SingleDevice
from hydratune.config.schema import TrainerConfig
from hydratune.errors import UserError
from hydratune.runs.folder import RunFolder
from hydratune.strategy import Objective, Ranks
from hydratune.training.plan import make_plan
from hydratune.training.schedule import learning_rate
from test_packed import GPU, stock_outputs

LR = 1e-4


def start(model, *overrides):
    config = hydratune.compose(*settings(model, "trainer.batch_size=13", *overrides))
    plan = make_plan(config, RunFolder("."))
    steps = list(islice(plan.dataset.feed.steps(0), 5))
    return plan, SingleDevice(config, plan.blueprint, plan.objective, Ranks()), steps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize(
    ("family", "override"),
    [
        ("bert", "hardware.micro_batch_tokens=9999"),
        ("bert", "hardware.micro_batch_tokens=50"),
        ("bert", "model.lora.rank=4"),
        ("electra", "hardware.micro_batch_tokens=70"),
        ("gpt2", "hardware.micro_batch_tokens=90"),
        ("gpt2", "hardware.activation_checkpointing=true"),
        ("llama", "model.lora.rank=4"),
    ],
)
def test_steps_equal_a_plain_loop(models, tmp_path, family, override, device):
    data = ["data=qa", f"data.path={write_questions(tmp_path / 'qa.jsonl')}"] if family in ("gpt2", "llama") else []
    recipe = ["model.dropout=0", "trainer.clip=0.5", "trainer.weight_decay=1", f"hardware.device={device}"]
    plan, strategy, steps = start(models(family), *data, *recipe, override)
    stock = build_model(plan.blueprint)[0].to(device).train()
    weights = trained_parameters(stock)
    groups = [
        {"params": [weight for weight in weights.values() if weight.ndim > 1], "weight_decay": 1},
        {"params": [weight for weight in weights.values() if weight.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR)
    for step in steps:
        loss = stock_outputs(stock, step.batch)[1]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert float(strategy.train_step(step, LR)) == pytest.approx(loss.item(), abs=1e-5)
    assert_same_weights(strategy.parameters, weights, 1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_a_sweeps_forked_job_can_use_the_device(models, tmp_path, device):
    arguments = [models("bert"), "trainer=smoke", "model.dropout=0", f"hardware.device={device}"]
    assert train(tmp_path / "forked", *arguments, isolated=True)["devices"][0]["device"] == device
    train(tmp_path / "here", *arguments)
    assert losses(tmp_path / "forked") == pytest.approx(losses(tmp_path / "here"), abs=1e-5)


def test_a_near_tie_is_settled_in_fp32(models):
    (plan, rounded, _), (_, exact, _) = (
        start(models("bert"), f"hardware.precision={kind}") for kind in ("bf16", "fp32")
    )
    rows = plan.dataset.tokens["test"]
    logits = exact.score(rows)
    row = int(np.argmax(logits[:, 1] - logits[:, 0]))  # an outlier, so that few other rows come as close
    for strategy in (rounded, exact):  # it now has its first two classes all but level
        strategy.model.classifier.bias.data += torch.tensor([9 + logits[row, 1] - logits[row, 0] + 1e-5, 9, 0, 0])
    errors = np.abs(rounded.score(rows) - exact.score(rows)).max(1)
    assert errors[row] < 1e-5 < np.median(errors)


def limit_memory(strategy, tokens):
    """Run out of memory on a large microbatch, but only after a backward pass has dirtied the gradients."""
    block = strategy.network.blocks[0]
    norm = block.mlp_norm

    def overflow(grad):
        if len(grad) > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def watched(hidden):
        hidden.register_hook(overflow)
        return norm(hidden)

    block.mlp_norm = watched


def test_running_out_of_memory_gives_the_same_step(models):
    (_, roomy, steps), (_, tight, _) = (start(models("bert"), "model.dropout=0") for _ in range(2))
    limit_memory(tight, 80)
    for step in steps:
        assert float(tight.train_step(step, LR)) == pytest.approx(float(roomy.train_step(step, LR)), abs=1e-6)
    assert tight.budget < 160
    assert_same_weights(tight.parameters, roomy.parameters, 1e-5)


def test_an_example_that_never_fits_is_explained(models):
    _, strategy, steps = start(models("bert"))
    limit_memory(strategy, 1)
    with pytest.raises(UserError, match=r"data\.max_length"):
        strategy.train_step(steps[0], LR)


@pytest.mark.parametrize("pack_class", [WindowedPack, FlashPack])
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_a_step_reads_nothing_back_from_the_device(models, tmp_path, monkeypatch, family, pack_class):
    """Meta tensors have no values, so any operator that would wait for a GPU raises on them."""
    monkeypatch.setattr("hydratune.backends.pytorch.scorer.pick_device", lambda hardware: torch.device("meta"))
    monkeypatch.setattr("hydratune.backends.pytorch.networks.packing_obstacle", lambda model, device: None)
    monkeypatch.setattr(SingleDevice, "_seed", lambda *_: None)
    monkeypatch.setattr(hf.PreTrainedModel, "train", torch.nn.Module.train)
    data = ["data=qa", f"data.path={write_questions(tmp_path / 'qa.jsonl')}"] if family != "bert" else []
    _, strategy, steps = start(models(family), *data, "hardware.precision=fp16", "hardware.device=auto")
    strategy.network.pack_class = pack_class
    loss = strategy.train_step(steps[0], LR)
    with pytest.raises(RuntimeError, match="meta"):
        float(loss)


@pytest.mark.parametrize("kernels", [("cpu",), ()], ids=["in the kernel", "around it, as on an NPU"])
def test_loss_scaling_skips_an_overflow_and_equals_torchs_scaler(monkeypatch, kernels):
    monkeypatch.setattr("hydratune.backends.pytorch.optimizer.SCALING_KERNELS", kernels)
    ours, theirs = (torch.nn.Parameter(torch.ones(2, 2)) for _ in range(2))
    optimizer = AdamW({"weight": ours}, TrainerConfig(clip=None), scales_loss=True)
    stock, scaler = torch.optim.AdamW([theirs], lr=0.1), torch.amp.GradScaler("cpu")
    for factor in (1.0, torch.inf, -3.0, 2.0):
        ours.grad = theirs.grad = None
        (ours.square().sum() * factor * optimizer.loss_scale).backward()
        optimizer.step(0.1, ours.grad.norm())
        scaler.scale(theirs.square().sum() * factor).backward()
        scaler.step(stock)
        scaler.update()
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(optimizer.state()["weight.exp_avg"], stock.state[theirs]["exp_avg"])
        assert optimizer.loss_scale == scaler.get_scale()


@pytest.mark.parametrize(
    ("name", "stock_name"), [("linear",) * 2, ("cosine",) * 2, ("constant", "constant_with_warmup")]
)
@pytest.mark.parametrize(("warmup", "steps"), [(None, 0), (0.25, 5), (3, 3)])
def test_schedules_equal_those_of_transformers(name, stock_name, warmup, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    stock = hf.get_scheduler(stock_name, optimizer, num_warmup_steps=steps, num_training_steps=20)
    for step in range(1, 21):
        ours = learning_rate(TrainerConfig(lr=0.5, schedule=name, warmup=warmup), step, 20)
        assert ours == pytest.approx(stock.get_last_lr()[0])
        optimizer.step()
        stock.step()


def test_weights_and_smoothing_follow_their_definitions():
    logits, weights = torch.tensor([[2.0, -1.0], [0.5, 0.25]]), np.array([1, 3], np.float32)

    def loss(task, targets):
        return SummedLoss(Objective(task, weights, 0.2), False, logits.device)(logits, torch.tensor(targets))

    soft = torch.tensor([[0.9, 0.1], [0.1, 0.9]])
    assert loss("classification", np.array([0, 1])) == pytest.approx(
        -(soft * torch.tensor(weights) * logits.log_softmax(1)).sum()
    )
    each = soft * torch.tensor(weights) * functional.logsigmoid(logits) + (1 - soft) * functional.logsigmoid(-logits)
    assert loss("multilabel", np.eye(2, dtype=np.uint8)) == pytest.approx(-each.mean(1).sum())


def test_balanced_weights_equal_scikit_learns(models, tmp_path):
    from sklearn.utils.class_weight import compute_class_weight

    rows = [[row["text"], "rare" if row["label"] == "sport" else "common"] for row in demo_rows()]
    path = write_csv(tmp_path / "rows.csv", [["text", "label"], *rows])
    plan, _, _ = start(models("bert"), f"data.path={path}", "trainer.class_weights=balanced")
    expected = compute_class_weight("balanced", classes=np.arange(2), y=plan.dataset.tokens["train"].targets)
    assert plan.objective.class_weights == pytest.approx(expected)
    plan, _, _ = start(models("bert"), f"data.path={path}", "trainer.class_weights={rare:5}")
    assert plan.objective.class_weights.tolist() == [1, 5]


def test_cudnns_attention_is_off_for_a_run_and_no_longer(models, tmp_path, monkeypatch):
    seen = []
    before_step(monkeypatch, 1, lambda _: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    train(tmp_path, models("bert"), "trainer=smoke")
    assert [*seen, torch.backends.cuda.cudnn_sdp_enabled()] == [False, True]


def test_a_model_too_large_for_the_device_ends_in_a_message(models, tmp_path, monkeypatch):
    def too_large(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(AdamW, "__init__", too_large)
    with pytest.raises(UserError, match="do not fit the device"):
        train(tmp_path, models("bert"))
