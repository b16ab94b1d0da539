"""Attention within each example of a pack."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hydratune.backends.pytorch.packed.dropout import noise
from hydratune.backends.pytorch.packed.pack import Pack

# Beyond this width the scores take too much memory, and torch's kernel, which never stores them, is the better choice.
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
            qkv_THD = self._rotated(qkv_THD, *self.rotary(pack))
        windows = pack.split(qkv_THD.index_select(0, pack.token_S))
        mixed = [
            self._attend(qkv_WLHD, bias_W1LL, pack).transpose(1, 2).flatten(2).flatten(0, 1)
            for qkv_WLHD, bias_W1LL in zip(windows, pack.biases(self.causal, self.reach), strict=True)
        ]
        return torch.cat(mixed).index_select(0, pack.slot_R if read_only else pack.slot_T)

    def _rotated(self, qkv_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
        qk_THD, value_THD = qkv_THD.split([self.heads + self.key_heads, self.key_heads], dim=1)
        first, second = qk_THD.chunk(2, dim=2)
        return torch.cat([torch.addcmul(qk_THD * cos_T1D, torch.cat([-second, first], 2), sin_T1D), value_THD], 1)

    def _attend(self, qkv_WLHD: Tensor, bias_W1LL: Tensor, pack: Pack) -> Tensor:
        query, key, value = qkv_WLHD.transpose(1, 2).split([self.heads, self.key_heads, self.key_heads], dim=1)
        if self.key_heads != self.heads:
            key, value = (part.repeat_interleave(self.heads // self.key_heads, dim=1) for part in (key, value))
        rate = pack.rate(self.dropout)
        if pack.fused or (not rate and query.shape[2] > MAX_EXPLICIT_WIDTH):
            return functional.scaled_dot_product_attention(query, key, value, bias_W1LL, rate, scale=self.scale)
        return _ExplicitAttention.apply(query, key, value, bias_W1LL, self.scale, rate)


class _ExplicitAttention(torch.autograd.Function):
    """Plain matrix products, which on a CPU are several times as fast as torch's kernel, with all else in place."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, rate: float) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        scores_WHLL = query @ key.mT
        weights_WHLL = torch.add(bias, scores_WHLL, alpha=scale, out=scores_WHLL).softmax(-1)
        kept_WHLL = noise(weights_WHLL, rate).mul_(weights_WHLL) if rate else weights_WHLL
        mixed_WHLD = kept_WHLL @ value
        ctx.save_for_backward(query, key, value, weights_WHLL, kept_WHLL, mixed_WHLD)
        ctx.scale = scale
        return mixed_WHLD

    @staticmethod
    def backward(ctx: Any, grad_WHLD: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights_WHLL, kept_WHLL, mixed_WHLD = ctx.saved_tensors
        grad_WHLD = grad_WHLD.contiguous()
        value_grad = kept_WHLL.mT @ grad_WHLD
        grad_WHLD = grad_WHLD * ctx.scale
        # The softmax's gradient needs each row's weighted mean of its gradients, which is cheaper from the outputs.
        mean_WHL1 = (grad_WHLD * mixed_WHLD).sum(-1, keepdim=True)
        scores_grad = (grad_WHLD @ value.mT).mul_(kept_WHLL).addcmul_(weights_WHLL, mean_WHL1, value=-1)
        return scores_grad @ key, scores_grad.mT @ query, value_grad, None, None, None
