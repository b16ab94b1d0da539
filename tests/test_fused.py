"""The Triton kernels against torch in fp64: on a GPU if there is one, and else in Triton's interpreter."""

import copy

import pytest
import torch
from torch.nn import functional

from helpers import random_rows
from hydratune.backends.pytorch import fused
from test_packed import build, gradients, our_outputs, packed, stock_outputs

pytest.importorskip("triton")
from hydratune.backends.pytorch.fused import cross_entropy, layer_norm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALVES = [torch.float16, torch.bfloat16] if DEVICE == "cuda" else [torch.float16]  # NumPy has no bf16
pytestmark = pytest.mark.parametrize("device", [DEVICE])


def assert_rounded(found, exact):
    """Off by no more than its own type's rounding, and a little for fp32's sums."""
    assert (found - exact).norm() <= (torch.finfo(found.dtype).eps + 1e-5) * exact.norm()


def in_fp64(*tensors):
    return [None if each is None else each.detach().double().requires_grad_() for each in tensors]


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("words", [70, 2 * cross_entropy.BLOCK + 5])
def test_cross_entropy(device, dtype, words):
    torch.manual_seed(0)
    logits = (torch.randn(5, words, device=device) * 4 - 100).to(dtype)
    logits[:, -9:] = -torch.inf
    targets, grad = torch.randint(words - 9, (5,), device=device), torch.randn(5, device=device)
    (wide,) = in_fp64(logits)
    exact = functional.cross_entropy(wide, targets, reduction="none")
    found = cross_entropy.CrossEntropy.apply(logits.requires_grad_().clone(), targets)
    assert_rounded(found, exact)
    assert_rounded(torch.autograd.grad(found, logits, grad)[0], torch.autograd.grad(exact, wide, grad)[0])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("pre_norm", "has_branch", "has_bias", "trains", "outputs"),
    [
        (False, True, True, True, 2),
        (False, True, True, False, 1),
        (True, True, False, True, 2),
        (True, False, True, True, 2),
    ],
)
def test_add_and_norm(monkeypatch, device, dtype, pre_norm, has_branch, has_bias, trains, outputs):
    monkeypatch.setattr(layer_norm, "PARTS", 3)
    torch.manual_seed(0)
    hidden, branch = (torch.randn(2, 7, 48, device=device) + 3).requires_grad_()
    weight, bias = (torch.randn(48, device=device, requires_grad=trains) for _ in range(2))
    inputs = [hidden, branch.to(dtype) if has_branch else None, weight, bias if has_bias else None]
    wide = in_fp64(*inputs)
    total = wide[0] + wide[1] if has_branch else wide[0]
    normed = functional.layer_norm(total, (48,), *wide[2:], eps=0.1)
    exact = (total if pre_norm else normed, normed)[:outputs]
    found = layer_norm.AddAndNorm.apply(*inputs, 0.1, pre_norm, dtype, lambda work: work())[:outputs]
    grads = [torch.randn(48, 7, device=device).to(each.dtype).T for each in found]
    wanted = [place for place, each in enumerate(inputs) if each is not None and each.requires_grad]
    torch.autograd.backward(found, grads, inputs=[inputs[place] for place in wanted])
    found += tuple(inputs[place].grad for place in wanted)
    exact += torch.autograd.grad(exact, [wide[place] for place in wanted], grads)
    for pair in zip(found, exact, strict=True):
        assert_rounded(*pair)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_model_on_them_has_the_stock_gradients(monkeypatch, device, family, recompute):
    monkeypatch.setattr(fused, "serves", lambda _: True)
    model, rows = build(family, family == "gpt2", device), random_rows([5, 9], language=family == "gpt2")
    stock, network = copy.deepcopy(model), packed(model, torch.float16, recompute=recompute)
    model.training = True  # for recomputing, and not in its modules, which would drop out
    monkeypatch.setattr(network.pack_class, "rate", lambda *_: 0.0)
    ours = gradients(model, our_outputs(network, rows)[1] * 256)
    exact = gradients(stock, stock_outputs(stock, rows)[1] * 256)
    ours, exact = (torch.cat([each[name].flatten() for name in exact]) for each in (ours, exact))
    assert (ours - exact).norm() < 0.004 * exact.norm()  # as for fp16 in test_gpu.py


def test_a_gpu_without_a_c_compiler_goes_without(monkeypatch, caplog, device):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.")

    assert fused.serves(torch.device(device)) == (device == "cuda")
    monkeypatch.setattr(fused, "is_ampere_or_later", lambda _: True)
    monkeypatch.setattr(cross_entropy.CrossEntropy, "apply", fail)
    assert not fused.serves.__wrapped__(torch.device(device))
    assert "steps are slower: Failed to find C compiler." in caplog.text
