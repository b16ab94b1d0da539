"""Attention as plain matrix products. On a CPU, torch's kernel trains far more slowly with dropout or in bf16."""

from typing import Any

import torch
from torch import Tensor

from hydratune.backends.pytorch.packed.dropout import noise
from hydratune.backends.pytorch.packed.pack import WindowedPack

TILE = 96  # queries at a time, where they cannot see every key


class ByHead:
    """Moves rows between the order of tokens and the order that products read, in one copy each way.

    That order is by batch of windows, then head, window and slot. Spare slots and filler tokens get zeros, so each
    direction is the other's gradient.
    """

    def __init__(self, pack: WindowedPack, heads: int) -> None:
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


def tiles(width: int, causal: bool, reach: int | None) -> list[tuple[slice, slice]]:
    """Runs of a window's queries, each with the keys that it can see. The rest would only be masked."""
    if width <= 2 * TILE or (reach is None and not causal):
        return [(slice(0, width), slice(0, width))]
    behind = width if reach is None else reach
    ahead = 0 if causal else behind
    starts = range(0, width, TILE)
    return [(slice(start, start + TILE), slice(max(start - behind, 0), start + TILE + ahead)) for start in starts]


class ExplicitAttention(torch.autograd.Function):
    """From queries, keys and values with equally many heads, as (T, 3H, D), to the mixed values, as (T, H, D)."""

    @staticmethod
    def forward(
        ctx: Any, qkv_THD: Tensor, pack: WindowedPack, causal: bool, reach: int | None, scale: float, rate: float
    ) -> Tensor:
        heads = qkv_THD.shape[1] // 3
        inputs, outputs = pack.shared(("by head", heads), lambda: (ByHead(pack, 3 * heads), ByHead(pack, heads)))
        qkv = inputs.to_windows(qkv_THD)
        mixed, weights, ctx.tiles = torch.empty_like(qkv[: len(qkv) // 3]), [], []
        batches = zip(inputs.batches(qkv), pack.biases(causal, reach), outputs.batches(mixed), strict=True)
        for batch, (qkv_HWLD, bias_WLL, mixed_HWLD) in enumerate(batches):
            query, key, value = qkv_HWLD.chunk(3)
            for rows, seen in tiles(query.shape[2], causal, reach):
                scores_HWQK = query[:, :, rows] @ key[:, :, seen].mT
                weights_HWQK = torch.add(bias_WLL[:, rows, seen], scores_HWQK, alpha=scale, out=scores_HWQK).softmax(-1)
                mask_HWQK = noise(weights_HWQK, rate) if rate else None
                _write(mixed_HWLD[:, :, rows], _kept(weights_HWQK, mask_HWQK, out=scores_HWQK), value[:, :, seen])
                weights.append(weights_HWQK)
                ctx.tiles.append((batch, rows, seen, mask_HWQK))
        mixed_THD = outputs.to_tokens(mixed)
        ctx.save_for_backward(qkv, mixed_THD, *weights)
        ctx.orders, ctx.scale = (inputs, outputs), scale
        return mixed_THD

    @staticmethod
    def backward(ctx: Any, grad_THD: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, mixed_THD, *weights), (inputs, outputs) = ctx.saved_tensors, ctx.orders
        is_tiled = len(weights) > len(inputs.shapes)  # tiles share keys, whose gradients then add up
        grad, qkv_grad = outputs.to_windows(grad_THD), (torch.zeros_like if is_tiled else torch.empty_like)(qkv)
        # The softmax's gradient needs each row's weighted mean of its gradients, which is cheaper from the outputs.
        means = outputs.to_windows((grad_THD * mixed_THD).sum(-1, keepdim=True).mul_(ctx.scale))
        sources, targets = inputs.batches(qkv), inputs.batches(qkv_grad)
        upstream = list(zip(*map(outputs.batches, (grad, grad * ctx.scale, means)), strict=True))
        for (batch, rows, seen, mask_HWQK), weights_HWQK in zip(ctx.tiles, weights, strict=True):
            (query, key, value), (query_grad, key_grad, value_grad) = sources[batch].chunk(3), targets[batch].chunk(3)
            grad_HWQD, scaled_HWQD, mean_HWQ1 = (part[:, :, rows] for part in upstream[batch])
            kept_HWQK = _kept(weights_HWQK, mask_HWQK)
            _write(value_grad[:, :, seen], kept_HWQK.mT, grad_HWQD, adding=is_tiled)
            scores_grad = scaled_HWQD @ value[:, :, seen].mT
            scores_grad.mul_(kept_HWQK).addcmul_(weights_HWQK, mean_HWQ1, value=-1)
            _write(query_grad[:, :, rows], scores_grad, key[:, :, seen])
            _write(key_grad[:, :, seen], scores_grad.mT, query[:, :, rows], adding=is_tiled)
        return inputs.to_tokens(qkv_grad), None, None, None, None, None


def _write(place: Tensor, left: Tensor, right: Tensor, adding: bool = False) -> None:
    if adding:
        place += left @ right
    elif place.is_contiguous():
        torch.matmul(left, right, out=place)
    else:  # torch would multiply one matrix at a time
        place.copy_(left @ right)


def _kept(weights: Tensor, mask: Tensor | None, out: Tensor | None = None) -> Tensor:
    return weights if mask is None else torch.mul(weights, mask, out=out)
