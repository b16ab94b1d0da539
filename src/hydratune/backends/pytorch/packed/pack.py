"""A microbatch on its device, with all that the layers need to know about its boundaries."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hydratune.backends.pytorch.devices import to_device
from hydratune.backends.pytorch.packed.windows import lay_out, round_up
from hydratune.backends.pytorch.side_stream import SideStream
from hydratune.data.tokens import Tokens

TOKEN_STEP = 16
CPU_SHARED_WIDTH = 48


class Pack:
    """Filler tokens follow the examples'. No loss depends on them, so their gradients are zero."""

    def __init__(
        self, rows: Tokens, read: np.ndarray, device: torch.device, dtype: torch.dtype, training: bool
    ) -> None:
        """`read` lists the tokens that the head reads."""
        self.device, self.dtype, self.training = device, dtype, training
        self.uploads: list[Tensor] = []  # every other tensor here is a view of one of these
        self.side_stream: SideStream | None = None  # whoever sets it must finish it
        self._shared: dict[Hashable, Any] = {}
        self.size = self.rounded(len(rows.ids))
        by_token = [self._filled(values) for values in (rows.ids, rows.marks, rows.positions)]
        self.ids_T, self.types_T, self.positions_T, self.read_R, self.example_R, self.lengths_N = self._upload(
            *by_token, read, self._filled(rows.example_of_token, -1)[read], rows.lengths
        )

    @staticmethod
    def rounded(tokens: int) -> int:
        """Counts of tokens are rounded up, since each new shape builds new kernels."""
        return round_up(tokens, TOKEN_STEP)

    def shared(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """What every layer would compute alike is computed once."""
        if key not in self._shared:
            self._shared[key] = build()
        return self._shared[key]

    def aside(self, work: Callable[[], None]) -> None:
        """For work whose results nothing else in the pass touches."""
        if self.side_stream:
            self.side_stream.start(work)
        else:
            work()

    def rate(self, dropout: float) -> float:
        return dropout if self.training else 0.0

    def _filled(self, values: np.ndarray, filler: int = 0) -> np.ndarray:
        return np.concatenate([values, np.full(self.size - len(values), filler)])

    def _upload(self, *arrays: np.ndarray) -> tuple[Tensor, ...]:
        self.uploads.append(to_device(np.concatenate(arrays), self.device))
        return self.uploads[-1].split([len(array) for array in arrays])


class WindowedPack(Pack):
    """For attention over batches of equally wide windows. Filler tokens are in none."""

    def __init__(
        self, rows: Tokens, read: np.ndarray, device: torch.device, dtype: torch.dtype, training: bool
    ) -> None:
        super().__init__(rows, read, device, dtype, training)
        layout = lay_out(rows.lengths, self._shared_width(rows))
        self.shapes, self.shares_windows = layout.shapes, sum(count for count, _ in layout.shapes) < len(rows)
        example_T = rows.example_of_token
        slot_T = layout.first_slots[example_T] + rows.positions
        token_S, example_S = np.zeros(layout.slots, np.int64), np.full(layout.slots, -1)
        token_S[slot_T], example_S[slot_T] = np.arange(len(slot_T)), example_T
        slot_T = self._filled(slot_T)
        self.slot_T, self.slot_R, self.token_S, self.example_S = self._upload(slot_T, slot_T[read], token_S, example_S)

    def _shared_width(self, rows: Tokens) -> int:
        return int(rows.lengths.max())  # so that attention is one call of torch's kernel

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


class CpuPack(WindowedPack):
    """Narrow windows of many widths: on a CPU, a call costs little and a spare slot much."""

    def _shared_width(self, rows: Tokens) -> int:
        return CPU_SHARED_WIDTH
