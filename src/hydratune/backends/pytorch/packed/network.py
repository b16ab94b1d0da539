"""A stock model run on packed examples."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hydratune.backends.pytorch.packed import flash
from hydratune.backends.pytorch.packed.families import FAMILIES
from hydratune.backends.pytorch.packed.pack import CpuPack, Pack, WindowedPack
from hydratune.backends.pytorch.packed.parts import Residual
from hydratune.backends.pytorch.packed.projection import Projection
from hydratune.data.tokens import Tokens

# Tokens times a block's weights. An estimate of where an H100 needs longer to run a block than Python to launch it.
MAX_LAUNCH_BOUND_WORK = 1.5e11


class PackedNetwork:
    """Reads the model's weights and never alters its modules, so the model stays its own oracle."""

    padded = False

    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, recompute: bool = False, for_graphs: bool = False
    ) -> None:
        self.model, self.device, self.dtype, self.recompute = model, device, dtype, recompute
        self.embedding, self.blocks, self.head = FAMILIES[model.config.model_type](model)
        self.projections = [projection for block in self.blocks for projection in block.projections]
        self.pack_class = self._pack_class(for_graphs)

    def __call__(self, rows: Tokens) -> Tensor:
        return self.run(self.pack(rows))

    def run(self, pack: Pack) -> Tensor:
        return self.head(self.run_blocks(self.embedding(pack), pack, range(len(self.blocks))), pack)

    def pack(self, rows: Tokens) -> Pack:
        read = self.head.tokens_read(rows, self.pack_class.rounded)
        return self.pack_class(rows, read, self.device, self.dtype, self.model.training)

    def _pack_class(self, for_graphs: bool) -> type[Pack]:
        block = self.blocks[0]
        head_size = sum(block.qkv.widths) // (block.attention.heads + 2 * block.attention.key_heads)
        if for_graphs and flash.serves(self.device, self.dtype, head_size):
            return flash.FlashPack
        return CpuPack if self.device.type == "cpu" else WindowedPack

    def graphed_tokens(self) -> float:
        """Up to how many tokens a pass gains from a CUDA graph: 0 if it cannot have one."""
        rotary_kind = str(getattr(getattr(self.model.base_model, "rotary_emb", None), "rope_type", ""))
        reads_back = "dynamic" in rotary_kind or "longrope" in rotary_kind  # they ask for the largest position
        if self.pack_class is not flash.FlashPack or self.recompute or reads_back:
            return 0
        return MAX_LAUNCH_BOUND_WORK / sum(weight.numel() for weight in self.blocks[0].stock.parameters())

    def run_blocks(self, hidden_TC: Tensor, pack: Pack, indices: range) -> Tensor:
        residual = Residual(hidden_TC)
        for index in indices:
            block, is_last = self.blocks[index], index == len(self.blocks) - 1
            if pack.side_stream:
                pack.side_stream.finish()
                if not is_last:
                    pack.side_stream.start(partial(self.blocks[index + 1].copy_weights, self.dtype))
            if self.recompute and pack.training:  # whole, so that one tensor is kept
                residual = checkpoint(block, Residual(residual.whole()), pack, is_last, use_reentrant=False)
            else:
                residual = block(residual, pack, is_last)
        return residual.whole()

    def weights_changed(self) -> None:
        for projection in self.projections:
            projection.weights_changed()
        if isinstance(self.head.output, Projection):
            self.head.output.weights_changed()

    def overwrites_gradients_of(self) -> list[Tensor]:
        return [weight for projection in self.projections for weight in projection.weights]
