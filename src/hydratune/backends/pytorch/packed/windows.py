"""Where each example sits during attention.

Attention costs the square of its width, and each call has an overhead. So short examples share a window under a block
mask, long ones get a window each, and windows of one width run as a batch.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

WIDTH_STEP = 16  # each new width builds new kernels


@dataclass(frozen=True)
class Layout:
    shapes: list[tuple[int, int]]  # (windows, width) of each batch; their slots lie end to end
    first_slots: np.ndarray  # where each example starts

    @property
    def slots(self) -> int:
        return sum(count * width for count, width in self.shapes)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def lay_out(lengths: np.ndarray, shared_width: int) -> Layout:
    """Examples of at most `shared_width` tokens share windows, longest first into the tightest gap."""
    sizes = lengths.tolist()
    shared_width = round_up(min(shared_width, sum(sizes)), WIDTH_STEP)
    widths: list[int] = []
    gaps: list[tuple[int, int]] = []  # (free slots, window) of the shared windows, sorted
    window_of, start_of = np.empty(len(sizes), np.int64), np.empty(len(sizes), np.int64)
    for example in np.argsort(-lengths, kind="stable").tolist():
        size = sizes[example]
        if (tightest := bisect_left(gaps, (size, 0))) < len(gaps):
            free, window = gaps.pop(tightest)
        else:
            free, window = max(round_up(size, WIDTH_STEP), shared_width), len(widths)
            widths.append(free)
        window_of[example], start_of[example] = window, widths[window] - free
        insort(gaps, (free - size, window))
    # Windows were opened widest first, so those of one width are neighbours.
    shapes = [(widths.count(width), width) for width in dict.fromkeys(widths)]
    return Layout(shapes, (np.cumsum(widths) - widths)[window_of] + start_of)
