"""A stock model run on packed examples."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hydratune.backends.pytorch.packed.families import FAMILIES
from hydratune.backends.pytorch.packed.pack import Pack
from hydratune.backends.pytorch.packed.projection import Projection
from hydratune.data.tokens import Tokens


class PackedNetwork:
    """Reads the model's weights and never alters its modules, so the model stays its own oracle."""

    padded = False

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, recompute: bool = False) -> None:
        self.model, self.device, self.dtype, self.recompute = model, device, dtype, recompute
        self.embedding, self.blocks, self.head = FAMILIES[model.config.model_type](model)
        self.projections = [projection for block in self.blocks for projection in block.projections]
        self.fused_attention = device.type != "cpu"

    def __call__(self, rows: Tokens) -> Tensor:
        pack = self.pack(rows)
        return self.head(self.run_blocks(self.embedding(pack), pack, range(len(self.blocks))), pack)

    def pack(self, rows: Tokens) -> Pack:
        read = self.head.tokens_read(rows)
        return Pack(rows, read, self.device, self.dtype, self.model.training, self.fused_attention)

    def run_blocks(self, hidden_TC: Tensor, pack: Pack, indices: range) -> Tensor:
        for index in indices:
            block, is_last = self.blocks[index], index == len(self.blocks) - 1
            if self.recompute and pack.training:
                hidden_TC = checkpoint(block, hidden_TC, pack, is_last, use_reentrant=False)
            else:
                hidden_TC = block(hidden_TC, pack, is_last)
        return hidden_TC

    def weights_changed(self) -> None:
        for projection in self.projections:
            projection.weights_changed()
        if isinstance(self.head.output, Projection):
            self.head.output.weights_changed()

    def overwrites_gradients_of(self) -> list[Tensor]:
        return [weight for projection in self.projections for weight in projection.weights]
