"""Attention within each example of a pack."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hydratune.backends.pytorch.packed import flash
from hydratune.backends.pytorch.packed.explicit import ExplicitAttention
from hydratune.backends.pytorch.packed.pack import CpuPack, Pack, WindowedPack

# A pack with a wider window goes to torch's kernel, which never stores the scores. With dropout, on a CPU, it would.
MAX_EXPLICIT_WIDTH = 1024


@dataclass(frozen=True)
class Attention:
    heads: int
    key_heads: int
    scale: float
    dropout: float
    causal: bool = False
    reach: int | None = None  # a sliding window: how far away a key may be
    rotary: Callable[[Pack], tuple[Tensor, Tensor]] | None = None

    def __call__(self, qkv_TC: Tensor, pack: Pack, read_only: bool) -> Tensor:
        """The mixed values of every token, or only of those that the head reads."""
        qkv_THD = qkv_TC.unflatten(1, (self.heads + 2 * self.key_heads, -1))
        if self.rotary:
            qkv_THD = _Rotation.apply(qkv_THD, self.heads + self.key_heads, *self.rotary(pack))
        rate = pack.rate(self.dropout)
        settings = (self.causal, self.reach, self.scale, rate)
        if isinstance(pack, flash.FlashPack):
            mixed_THD = flash.attend(qkv_THD.split([self.heads, self.key_heads, self.key_heads], 1), pack, *settings)
        elif isinstance(pack, CpuPack) and (rate or pack.shapes[0][1] <= MAX_EXPLICIT_WIDTH):
            mixed_THD = ExplicitAttention.apply(self._ungrouped(qkv_THD), pack, *settings)
        else:
            assert isinstance(pack, WindowedPack)
            mixed_SC = self._by_kernel(self._ungrouped(qkv_THD).index_select(0, pack.token_S), pack, rate)
            return mixed_SC.index_select(0, pack.slot_R if read_only else pack.slot_T)
        return (mixed_THD.index_select(0, pack.read_R) if read_only else mixed_THD).flatten(1)

    def _by_kernel(self, qkv_SHD: Tensor, pack: WindowedPack, rate: float) -> Tensor:
        # Alone in its window, a causal example never sees the spare slots after it. Without a mask, flash can run.
        is_plain = self.causal and self.reach is None and not pack.shares_windows
        mixed = []
        for batch, qkv_WLHD in enumerate(pack.split(qkv_SHD)):
            query, key, value = qkv_WLHD.transpose(1, 2).chunk(3, dim=1)
            bias_W1LL = None if is_plain else pack.biases(self.causal, self.reach)[batch][:, None]
            mixed_WHLD = scaled_dot_product_attention(query, key, value, bias_W1LL, rate, is_plain, scale=self.scale)
            mixed.append(mixed_WHLD.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

    def _ungrouped(self, qkv_THD: Tensor) -> Tensor:
        """With a key and a value for each query's head."""
        if self.key_heads == self.heads:
            return qkv_THD
        query_THD, shared_THD = qkv_THD.split([self.heads, 2 * self.key_heads], dim=1)
        return torch.cat([query_THD, shared_THD.repeat_interleave(self.heads // self.key_heads, dim=1)], 1)


class _Rotation(torch.autograd.Function):
    """Rotary positions on the first `count` heads, in fewer passes than autograd's: the gradient is the turn back."""

    @staticmethod
    def forward(ctx: Any, qkv_THD: Tensor, count: int, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
        ctx.turn_back = (count, cos_T1D, -sin_T1D)
        return _rotated(qkv_THD, count, cos_T1D, sin_T1D)

    @staticmethod
    def backward(ctx: Any, grad_THD: Tensor) -> tuple[Tensor | None, ...]:
        return _rotated(grad_THD, *ctx.turn_back), None, None, None


def _rotated(values_THD: Tensor, count: int, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
    result_THD = torch.empty_like(values_THD)
    result_THD[:, count:] = values_THD[:, count:]
    (first, second), sin_T1D = values_THD[:, :count].chunk(2, dim=2), sin_T1D.chunk(2, dim=2)[0]  # its halves are alike
    new_first, new_second = torch.mul(values_THD[:, :count], cos_T1D, out=result_THD[:, :count]).chunk(2, dim=2)
    new_first.addcmul_(second, sin_T1D, value=-1)
    new_second.addcmul_(first, sin_T1D)
    return result_THD
