"""The three parts of a transformer, each general enough for every family on the fast path."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hydratune.backends.pytorch import fused
from hydratune.backends.pytorch.packed.attention import Attention
from hydratune.backends.pytorch.packed.dropout import dropout
from hydratune.backends.pytorch.packed.pack import Pack
from hydratune.backends.pytorch.packed.projection import Projection
from hydratune.data.tokens import Tokens

type Layer = Callable[[Tensor], Tensor]


@dataclass
class Embedding:
    words: Any
    positions: Any = None
    types: Any = None
    norm: Any = None
    dropout: float = 0.0
    first_position: int = 0

    def __call__(self, pack: Pack) -> Tensor:
        if type(self.words) is nn.Embedding and pack.ids_T.is_cpu:  # a dense gradient is as large as the whole table
            hidden_TC = functional.embedding(pack.ids_T, self.words.weight, self.words.padding_idx, sparse=True)
        else:
            hidden_TC = self.words(pack.ids_T)
        if self.types:
            hidden_TC = hidden_TC + self.types(pack.types_T)
        if self.positions:
            hidden_TC = hidden_TC + self.positions(pack.positions_T + self.first_position)
        return dropout(self.norm(hidden_TC) if self.norm else hidden_TC, pack.rate(self.dropout))


class Residual(NamedTuple):
    """The residual stream between blocks, in the form that spares the next one a pass through memory."""

    hidden_TC: Tensor
    unadded_TC: Tensor | None = None  # a pre-norm block's last branch, which the next norm adds
    copy_TC: Tensor | None = None  # of a post-norm block's result, which its norm may have cast already

    def whole(self) -> Tensor:
        return self.hidden_TC if self.unadded_TC is None else self.hidden_TC + self.unadded_TC


@dataclass
class Block:
    """Attention, then a feed-forward network. The residual stream and the norms stay in fp32, as under autocast."""

    stock: Any  # the layer whose weights these are
    qkv: Projection
    attention: Attention
    attention_out: Projection
    attention_norm: Layer
    up: Projection
    activation: Layer
    down: Projection
    mlp_norm: Layer
    pre_norm: bool
    gated: bool = False
    attention_out_dropout: float = 0.0
    inner_dropout: float = 0.0
    down_dropout: float = 0.0

    @property
    def projections(self) -> list[Projection]:
        return [self.qkv, self.attention_out, self.up, self.down]

    def __call__(self, residual: Residual, pack: Pack, read_only: bool) -> Residual:
        """With `read_only`, for the last block, all after attention is computed only for the rows the head reads."""
        hidden_TC, unadded_TC, copy_TC = residual
        inputs_TC = hidden_TC if copy_TC is None else copy_TC
        if self.pre_norm:
            hidden_TC, inputs_TC = self._add_and_norm(hidden_TC, unadded_TC, self.attention_norm, pack)
        mixed_TC = self.attention_out(self.attention(self.qkv(inputs_TC, pack), pack, read_only), pack)
        mixed_TC = dropout(mixed_TC, pack.rate(self.attention_out_dropout))
        if read_only:
            hidden_TC = hidden_TC.index_select(0, pack.read_R)
        middle_norm = self.mlp_norm if self.pre_norm else self.attention_norm
        hidden_TC, inputs_TC = self._add_and_norm(hidden_TC, mixed_TC, middle_norm, pack)
        fed_TC = self._feed_forward(inputs_TC, pack)
        if self.pre_norm:
            return Residual(hidden_TC, unadded_TC=fed_TC)
        hidden_TC, copy_TC = self._add_and_norm(hidden_TC, fed_TC, self.mlp_norm, pack)
        return Residual(hidden_TC, copy_TC=copy_TC)

    @torch.no_grad()
    def copy_weights(self, dtype: torch.dtype) -> None:
        """Ahead of the first product, which would do it otherwise."""
        for projection in self.projections:
            projection.matrix(dtype)
            projection.bias(dtype)

    def _add_and_norm(
        self, hidden_TC: Tensor, branch_TC: Tensor | None, norm: Layer, pack: Pack
    ) -> tuple[Tensor, Tensor]:
        """The residual stream with the branch added, and what the next branch reads."""
        if type(norm) is nn.LayerNorm and pack.dtype != torch.float32 and fused.serves(hidden_TC.device):
            from hydratune.backends.pytorch.fused.layer_norm import AddAndNorm

            settings = (norm.eps, self.pre_norm, pack.dtype, pack.aside)
            return AddAndNorm.apply(hidden_TC, branch_TC, norm.weight, norm.bias, *settings)
        sum_TC = hidden_TC if branch_TC is None else hidden_TC + branch_TC
        normed_TC = norm(sum_TC)
        return sum_TC if self.pre_norm else normed_TC, normed_TC

    def _feed_forward(self, hidden_TC: Tensor, pack: Pack) -> Tensor:
        inner_TC = self.up(hidden_TC, pack)
        if self.gated:
            inner_TC, gate_TC = inner_TC.chunk(2, dim=1)
            inner_TC = self.activation(inner_TC.contiguous()) * gate_TC
        else:
            inner_TC = self.activation(inner_TC)
        return dropout(self.down(dropout(inner_TC, pack.rate(self.inner_dropout)), pack), pack.rate(self.down_dropout))


@dataclass
class Head:
    reads: Literal["first", "last", "mean", "scored"]
    output: Layer | Projection
    norm: Layer | None = None

    def tokens_read(self, rows: Tokens, rounded: Callable[[int], int]) -> np.ndarray:
        match self.reads:
            case "first":
                return rows.offsets[:-1]
            case "last":
                return rows.offsets[1:] - 1
            case "mean":
                return np.arange(rounded(len(rows.ids)))
        predicting = np.flatnonzero(rows.marks) - 1  # each scored token is predicted from the one before
        return np.pad(predicting, (0, rounded(len(predicting)) - len(predicting)))

    def __call__(self, hidden_RC: Tensor, pack: Pack) -> Tensor:
        hidden_RC = self.norm(hidden_RC) if self.norm else hidden_RC
        if self.reads == "mean":
            # A product, since on a GPU index_add sums in an order that varies.
            owns_NR = torch.arange(len(pack.lengths_N), device=hidden_RC.device)[:, None] == pack.example_R
            hidden_RC = owns_NR.to(hidden_RC.dtype) @ hidden_RC / pack.lengths_N[:, None]
        return self.output(hidden_RC, pack) if isinstance(self.output, Projection) else self.output(hidden_RC)
