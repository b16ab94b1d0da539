"""Rows in the few shapes that get compiled: windows of one width, filled longest row first under a block mask."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hydratune.data.tokens import Tokens

MIN_WIDTH, MIN_SLOTS = 64, 256
SLOTS_PER_ROW = 4  # a shape has room for this many times fewer rows than tokens


@dataclass(frozen=True)
class Microbatch:
    rows: np.ndarray
    first_slots: np.ndarray
    windows: int
    width: int

    @property
    def capacity(self) -> int:
        """How many rows of logits it gives. Those beyond its own rows mean nothing."""
        return self.windows * self.width // SLOTS_PER_ROW

    def inputs(self, batch: Tokens, first_position: int) -> list[np.ndarray]:
        """Each slot's token, type, position and example, and each example's first slot."""
        part = batch.take(self.rows)
        slots = self.first_slots[part.example_of_token] + part.positions
        by_slot = np.zeros((4, self.windows * self.width), np.int32)
        by_slot[:, slots] = part.ids, part.marks, part.positions + first_position, part.example_of_token + 1
        return [
            *by_slot[:3],
            by_slot[3].reshape(self.windows, self.width),
            self.padded(self.first_slots.astype(np.int32)),
        ]

    def padded(self, by_row: np.ndarray) -> np.ndarray:
        return np.pad(by_row, [(0, self.capacity - len(by_row)), *[(0, 0)] * (by_row.ndim - 1)])


def power_of_two(least: int) -> int:
    return 1 << (int(least) - 1).bit_length()


def fill_shapes(lengths: np.ndarray, budget: int) -> Iterator[Microbatch]:
    """Widths and sizes are powers of two. A microbatch has at most `budget` slots, unless one window needs more."""
    sizes, waiting = lengths.tolist(), np.argsort(-lengths, kind="stable").tolist()
    largest = 1 << (budget.bit_length() - 1)
    while waiting:
        width = max(power_of_two(sizes[waiting[0]]), MIN_WIDTH)
        wanted = power_of_two(max(sum(max(sizes[row], SLOTS_PER_ROW) for row in waiting), MIN_SLOTS))
        windows = max(min(wanted, largest) // width, 1)
        emptiest = [(0, window) for window in range(windows)]
        placed: dict[int, int] = {}
        left = []
        for row in waiting:
            used, window = emptiest[0]
            if used + sizes[row] <= width and len(placed) < windows * width // SLOTS_PER_ROW:
                placed[row] = window * width + used
                heapq.heapreplace(emptiest, (used + sizes[row], window))
            else:
                left.append(row)
        yield Microbatch(np.array([*placed]), np.array([*placed.values()]), windows, width)
        waiting = left
