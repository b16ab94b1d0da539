"""A language model's loss in one reading of the logits, and their gradient in one more."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydratune.backends.pytorch.fused import OPTIONS

BLOCK, WARPS = 4096, 8


class CrossEntropy(torch.autograd.Function):
    """In fp32. The gradient is written over the logits."""

    @staticmethod
    def forward(ctx: Any, logits_RV: Tensor, targets_R: Tensor) -> Tensor:
        logits_RV, (rows, words) = logits_RV.detach().contiguous(), logits_RV.shape
        log_sums_R = logits_RV.new_empty(rows, dtype=torch.float32)
        _log_sum_exp[(rows,)](logits_RV, log_sums_R, words, BLOCK, num_warps=WARPS, **OPTIONS)
        ctx.kept = (logits_RV, log_sums_R, targets_R.contiguous())
        return log_sums_R - logits_RV.gather(1, targets_R[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, grad_R: Tensor) -> tuple[Tensor, None]:
        (logits_RV, *kept), ctx.kept = ctx.kept, None
        rows, words = logits_RV.shape
        grid = (rows, triton.cdiv(words, BLOCK))
        _overwrite_with_gradient[grid](logits_RV, *kept, grad_R.contiguous(), words, BLOCK, num_warps=WARPS, **OPTIONS)
        return logits_RV, None


@triton.jit
def _log_sum_exp(logits_RV: tl.tensor, log_sums_R: tl.tensor, words: tl.constexpr, block: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    largest, total = -3e38, 0.0  # finite, so that a block of minus infinities adds nothing
    for start in range(0, words, block):
        word = start + tl.arange(0, block)
        logits = tl.load(logits_RV + row * words + word, word < words, float("-inf")).to(tl.float32)
        raised = tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(largest - raised) + tl.sum(tl.exp(logits - raised))
        largest = raised
    tl.store(log_sums_R + row, largest + tl.log(total))


@triton.jit
def _overwrite_with_gradient(
    logits_RV: tl.tensor,
    log_sums_R: tl.tensor,
    targets_R: tl.tensor,
    grad_R: tl.tensor,
    words: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, word = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    places = logits_RV + row * words + word
    softmax = tl.exp(tl.load(places, word < words, float("-inf")).to(tl.float32) - tl.load(log_sums_R + row))
    one_hot = (word == tl.load(targets_R + row)).to(tl.float32)
    tl.store(places, (softmax - one_hot) * tl.load(grad_R + row), word < words)
