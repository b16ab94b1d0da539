"""A residual sum, its LayerNorm and the cast to half precision, in one pass each way."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydratune.backends.pytorch.fused import OPTIONS
from hydratune.backends.pytorch.gradients import add_gradient

PARTS = 512  # of the weights' gradient: enough to fill a GPU, and summed in a fixed order


class AddAndNorm(torch.autograd.Function):
    """Returns the fp32 stream, which is the sum if `pre_norm` and else its norm, and the norm in `dtype`.

    The gradients of `weight` and `bias` are added straight to theirs, by work that is handed to `aside`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden_TC: Tensor,
        branch_TC: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        pre_norm: bool,
        dtype: torch.dtype,
        aside: Callable[[Callable[[], None]], None],
    ) -> tuple[Tensor, Tensor]:
        hidden_TC, branch_TC = _dense(hidden_TC, branch_TC)
        sum_TC = hidden_TC if branch_TC is None else torch.empty_like(hidden_TC)
        normed_TC, half_TC = None if pre_norm else torch.empty_like(sum_TC), torch.empty_like(sum_TC, dtype=dtype)
        ctx.sizes = (epsilon, len(weight), triton.next_power_of_2(len(weight)))
        _forward[(len(sum_TC),)](hidden_TC, branch_TC, weight, bias, sum_TC, normed_TC, half_TC, *ctx.sizes, **OPTIONS)
        ctx.pre_norm, ctx.dtype, ctx.aside, ctx.parameters = pre_norm, dtype, aside, (weight, bias)
        ctx.save_for_backward(sum_TC, weight)
        ctx.set_materialize_grads(False)
        return sum_TC if normed_TC is None else normed_TC, half_TC

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (sum_TC, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        hidden_TC = torch.empty_like(sum_TC)
        branch_TC = torch.empty_like(sum_TC, dtype=ctx.dtype) if needed[1] else None
        grid = (min(len(sum_TC), PARTS),)
        parts_P2C = weight.new_empty(*grid, 2, len(weight)) if needed[2] or needed[3] else None
        results = (hidden_TC, branch_TC, parts_P2C)
        _backward[grid](sum_TC, weight, *_dense(*grads), *results, len(sum_TC), ctx.pre_norm, *ctx.sizes, **OPTIONS)
        if parts_P2C is not None:
            ctx.aside(partial(_add_gradients, ctx.parameters, parts_P2C))
        return hidden_TC, branch_TC, *[None] * 6


def _add_gradients(parameters: tuple[Tensor, Tensor | None], parts_P2C: Tensor) -> None:
    for parameter, gradient in zip(parameters, parts_P2C.sum(0), strict=True):
        if parameter is not None and parameter.requires_grad:
            add_gradient(parameter, gradient)


def _dense(*tensors: Tensor | None) -> list[Any]:
    return [None if each is None else each.contiguous() for each in tensors]


@triton.jit
def _standardised(values: tl.tensor, inside: tl.tensor, epsilon: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    centred = tl.where(inside, values - tl.sum(values) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + epsilon)
    return centred * scale, scale


@triton.jit
def _forward(
    hidden_TC: tl.tensor,
    branch_TC: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sum_TC: tl.tensor,
    normed_TC: tl.tensor,
    half_TC: tl.tensor,
    epsilon: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    column = tl.arange(0, block)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    values = tl.load(hidden_TC + at, inside, 0)
    if branch_TC is not None:
        values += tl.load(branch_TC + at, inside, 0).to(tl.float32)
        tl.store(sum_TC + at, values, inside)
    standard, _ = _standardised(values, inside, epsilon, width)
    normed = standard * tl.load(weight + column, inside, 0)
    if bias is not None:
        normed += tl.load(bias + column, inside, 0)
    if normed_TC is not None:
        tl.store(normed_TC + at, normed, inside)
    tl.store(half_TC + at, normed, inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    sum_TC: tl.tensor,
    weight: tl.tensor,
    grad_stream_TC: tl.tensor,
    grad_half_TC: tl.tensor,
    grad_hidden_TC: tl.tensor,
    grad_branch_TC: tl.tensor,
    parts_P2C: tl.tensor,
    rows: tl.tensor,
    pre_norm: tl.constexpr,
    epsilon: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    part, column = tl.program_id(0), tl.arange(0, block)
    inside, zeros = column < width, tl.zeros([block], tl.float32)
    gain, grad_weight, grad_bias = tl.load(weight + column, inside, 0), zeros, zeros
    for row in range(part, rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * width + column
        values = tl.load(sum_TC + at, inside, 0)
        stream = zeros if grad_stream_TC is None else tl.load(grad_stream_TC + at, inside, 0)
        half = zeros if grad_half_TC is None else tl.load(grad_half_TC + at, inside, 0).to(tl.float32)
        standard, scale = _standardised(values, inside, epsilon, width)
        grad_normed = half if pre_norm else half + stream
        grad_weight += grad_normed * standard
        grad_bias += grad_normed
        grad = grad_normed * gain
        grad = scale * (grad - (tl.sum(grad) + standard * tl.sum(grad * standard)) / width)
        if pre_norm:
            grad += stream
        tl.store(grad_hidden_TC + at, grad, inside)
        if grad_branch_TC is not None:
            tl.store(grad_branch_TC + at, grad, inside)
    if parts_P2C is not None:
        tl.store(parts_P2C + 2 * part * width + column, grad_weight, inside)
        tl.store(parts_P2C + (2 * part + 1) * width + column, grad_bias, inside)
