"""Tokenized examples, end to end with no padding. A whole split and a single microbatch have the same shape."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    # One for each token: its token type for a classifier; for a language model, 1 if predicting it carries loss.
    marks: np.ndarray
    offsets: np.ndarray  # example i is ids[offsets[i]:offsets[i + 1]]
    targets: np.ndarray | None = None  # one for each example; a language model's targets are its marked tokens

    @classmethod
    def from_lists(cls, ids: Sequence[Sequence[int]], marks: Sequence[Sequence[int]] | None = None) -> "Tokens":
        flat = np.fromiter(chain.from_iterable(ids), np.int32)
        flat_marks = np.fromiter(chain.from_iterable(marks), np.uint8) if marks else np.zeros(len(flat), np.uint8)
        return cls(flat, flat_marks, offsets_of(np.array([len(row) for row in ids], np.int64)))

    @classmethod
    def join(cls, parts: Sequence["Tokens"]) -> "Tokens":
        targets = [part.targets for part in parts if part.targets is not None]
        return cls(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.marks for part in parts]),
            offsets_of(np.concatenate([part.lengths for part in parts])),
            np.concatenate(targets) if targets else None,
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.ids[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def positions(self) -> np.ndarray:
        """Each token's place in its own example."""
        return np.arange(len(self.ids)) - np.repeat(self.offsets[:-1], self.lengths)

    @property
    def example_of_token(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def target_count(self) -> int:
        """What a summed loss is divided by."""
        return int(self.marks.sum()) if self.targets is None else len(self)

    def take(self, rows: np.ndarray) -> "Tokens":
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = offsets_of(lengths)
        index = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        return Tokens(self.ids[index], self.marks[index], offsets, None if self.targets is None else self.targets[rows])

    def chunks(self, size: int, after: int = 0) -> Iterator["Tokens"]:
        for start in range(after, len(self), size):
            yield self.take(np.arange(start, min(start + size, len(self))))


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths)])


def microbatches(lengths: np.ndarray, budget: int, padded: bool = False) -> list[np.ndarray]:
    """Rows, longest first, in groups of at most `budget` tokens. A longer row is a group of its own."""
    order = np.argsort(-lengths, kind="stable")
    even_share = lengths.sum() / max(-(-lengths.sum() // budget), 1)  # a tiny last group would be slow
    cuts, used, widest = [], 0, 0
    for place, length in enumerate(lengths[order].tolist()):
        if not used or used + (widest if padded else length) > budget or (used >= even_share and not padded):
            cuts.append(place)
            used, widest = 0, length
        used += widest if padded else length
    return np.split(order, cuts)[1:]


def balanced_shares(lengths: np.ndarray, count: int) -> list[np.ndarray]:
    """Rows dealt into `count` shares of about equal tokens: the longest first, each to the lightest share."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, share) for share in range(count)]
    for row in np.argsort(-lengths, kind="stable").tolist():
        load, share = loads[0]
        shares[share].append(row)
        heapq.heapreplace(loads, (load + int(lengths[row]), share))
    return [np.array(rows, np.int64) for rows in shares]


def in_order(parts: Sequence[np.ndarray | None], groups: Sequence[np.ndarray]) -> np.ndarray:
    """The results of groups of rows, back in the rows' order. An empty group's may be None."""
    return np.concatenate([part for part in parts if part is not None])[np.argsort(np.concatenate(groups))]
