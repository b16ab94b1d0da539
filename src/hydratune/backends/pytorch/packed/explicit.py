"""Attention as plain matrix products, which on a CPU train several times as fast as torch's kernel."""

from typing import Any

import torch
from torch import Tensor

from hydratune.backends.pytorch.packed.dropout import noise
from hydratune.backends.pytorch.packed.pack import Pack


class ByHead:
    """Moves rows between the order of tokens and the order that products read, in one copy each way.

    That order is by batch of windows, then head, window and slot. Spare slots and filler tokens get zeros, so each
    direction is the other's gradient.
    """

    def __init__(self, pack: Pack, heads: int) -> None:
        self.shapes = [(heads, count, width) for count, width in pack.shapes]
        head_H11 = torch.arange(heads)[:, None, None]
        self.token_row = torch.cat([(token_WL * heads + head_H11).flatten() for token_WL in pack.split(pack.token_S)])
        is_used = torch.cat([(example_WL >= 0).repeat(heads, 1).flatten() for example_WL in pack.split(pack.example_S)])
        used, self.spare = is_used.nonzero()[:, 0], (~is_used).nonzero()[:, 0]
        self.window_row = used.new_zeros(len(pack.ids_T) * heads).index_copy_(0, self.token_row[used], used)
        self.first_filler = len(used)

    def to_windows(self, values_THD: Tensor) -> Tensor:
        return values_THD.flatten(0, 1).index_select(0, self.token_row).index_fill_(0, self.spare, 0)

    def to_tokens(self, rows: Tensor) -> Tensor:
        values = rows.index_select(0, self.window_row)
        values[self.first_filler :] = 0
        return values.unflatten(0, (-1, self.shapes[0][0]))

    def batches(self, rows: Tensor) -> list[Tensor]:
        """Views of each batch of windows, as (H, W, L, D)."""
        parts = rows.split([heads * count * width for heads, count, width in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]


class ExplicitAttention(torch.autograd.Function):
    """From queries, keys and values with equally many heads, as (T, 3H, D), to the mixed values, as (T, H, D)."""

    @staticmethod
    def forward(ctx: Any, qkv_THD: Tensor, pack: Pack, biases: list[Tensor], scale: float, rate: float) -> Tensor:
        heads = qkv_THD.shape[1] // 3
        inputs, outputs = pack.shared(("by head", heads), lambda: (ByHead(pack, 3 * heads), ByHead(pack, heads)))
        qkv = inputs.to_windows(qkv_THD)
        mixed, weights, ctx.masks = torch.empty_like(qkv[: len(qkv) // 3]), [], []
        for qkv_HWLD, bias_WLL, mixed_HWLD in zip(inputs.batches(qkv), biases, outputs.batches(mixed), strict=True):
            query, key, value = qkv_HWLD.chunk(3)
            scores_HWLL = query @ key.mT
            weights_HWLL = torch.add(bias_WLL, scores_HWLL, alpha=scale, out=scores_HWLL).softmax(-1)
            mask_HWLL = noise(weights_HWLL, rate) if rate else None
            torch.matmul(_kept(weights_HWLL, mask_HWLL, out=scores_HWLL), value, out=mixed_HWLD)
            weights.append(weights_HWLL)
            ctx.masks.append(mask_HWLL)
        mixed_THD = outputs.to_tokens(mixed)
        ctx.save_for_backward(qkv, mixed_THD, *weights)
        ctx.orders, ctx.scale = (inputs, outputs), scale
        return mixed_THD

    @staticmethod
    def backward(ctx: Any, grad_THD: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, mixed_THD, *weights), (inputs, outputs) = ctx.saved_tensors, ctx.orders
        grad, qkv_grad = outputs.to_windows(grad_THD), torch.empty_like(qkv)
        scaled = grad * ctx.scale
        # The softmax's gradient needs each row's weighted mean of its gradients, which is cheaper from the outputs.
        means = outputs.to_windows((grad_THD * mixed_THD).sum(-1, keepdim=True).mul_(ctx.scale))
        views = (*map(inputs.batches, (qkv, qkv_grad)), *map(outputs.batches, (grad, scaled, means)))
        for qkv_HWLD, into_HWLD, grad_HWLD, scaled_HWLD, mean_HWL1, weights_HWLL, mask_HWLL in zip(
            *views, weights, ctx.masks, strict=True
        ):
            (query, key, value), (query_grad, key_grad, value_grad) = qkv_HWLD.chunk(3), into_HWLD.chunk(3)
            kept_HWLL = _kept(weights_HWLL, mask_HWLL)
            torch.matmul(kept_HWLL.mT, grad_HWLD, out=value_grad)
            scores_grad = (scaled_HWLD @ value.mT).mul_(kept_HWLL).addcmul_(weights_HWLL, mean_HWL1, value=-1)
            torch.matmul(scores_grad, key, out=query_grad)
            torch.matmul(scores_grad.mT, query, out=key_grad)
        return inputs.to_tokens(qkv_grad), None, None, None, None


def _kept(weights: Tensor, mask: Tensor | None, out: Tensor | None = None) -> Tensor:
    return weights if mask is None else torch.mul(weights, mask, out=out)
