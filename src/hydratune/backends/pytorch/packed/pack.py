"""A microbatch on its device, with all that the layers need to know about its boundaries."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hydratune.backends.pytorch.devices import to_device
from hydratune.backends.pytorch.packed.windows import lay_out, round_up
from hydratune.data.tokens import Tokens

TOKEN_STEP = 16  # token counts are rounded up to this, since each new shape builds new kernels
CPU_SHARED_WIDTH = 48


class Pack:
    def __init__(
        self, rows: Tokens, read: np.ndarray, device: torch.device, dtype: torch.dtype, training: bool, fused: bool
    ) -> None:
        """`read` lists the tokens that the head reads. `fused` attention is one call of torch's own kernel."""
        self.dtype, self.training, self.fused = dtype, training, fused
        layout = lay_out(rows.lengths, int(rows.lengths.max()) if fused else CPU_SHARED_WIDTH)
        self.shapes, self.shares_windows = layout.shapes, sum(count for count, _ in layout.shapes) < len(rows)
        example_T, positions_T = rows.example_of_token, rows.positions
        slot_T = layout.first_slots[example_T] + positions_T
        token_S, example_S = np.zeros(layout.slots, np.int64), np.full(layout.slots, -1)
        token_S[slot_T], example_S[slot_T] = np.arange(len(slot_T)), example_T

        # Filler tokens are in no window and nothing reads them, so their gradients are zero.
        filler = (0, round_up(len(slot_T), TOKEN_STEP) - len(slot_T))
        by_token = [np.pad(values, filler) for values in (rows.ids, rows.marks, positions_T, slot_T)]
        arrays = [*by_token, token_S, example_S, read, slot_T[read], example_T[read], rows.lengths]
        on_device = to_device(np.concatenate(arrays), device).split([len(array) for array in arrays])
        self.ids_T, self.types_T, self.positions_T, self.slot_T, self.token_S, self.example_S = on_device[:6]
        self.read_R, self.slot_R, self.example_R, self.lengths_N = on_device[6:]
        self._shared: dict[Hashable, Any] = {}

    def shared(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """What every layer would compute alike is computed once."""
        if key not in self._shared:
            self._shared[key] = build()
        return self._shared[key]

    def rate(self, dropout: float) -> float:
        return dropout if self.training else 0.0

    def biases(self, causal: bool, reach: int | None) -> list[Tensor]:
        """For each batch of windows, 0 where a query may see a key and minus infinity elsewhere."""

        def bias(example_WL: Tensor) -> Tensor:
            allowed_WLL = example_WL[:, :, None] == example_WL[:, None, :]
            if causal:
                allowed_WLL.tril_()
            if reach is not None:
                allowed_WLL.tril_(reach).triu_(-reach)
            return torch.full_like(allowed_WLL, -torch.inf, dtype=self.dtype).masked_fill_(allowed_WLL, 0)

        return self.shared((causal, reach), lambda: [bias(example_WL) for example_WL in self.split(self.example_S)])

    def split(self, values_S: Tensor) -> list[Tensor]:
        """Slots as batches of windows: (S, ...) to a list of (W, L, ...)."""
        parts = values_S.split([count * width for count, width in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]
