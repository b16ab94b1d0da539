"""Which examples make up each optimizer step: a function of the seed and the step, whatever the hardware."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import numpy as np

from hydratune.data.augment import Augmenter, augment
from hydratune.data.examples import Example
from hydratune.data.splits import pick
from hydratune.data.tokens import Tokens


@dataclass(frozen=True)
class Step:
    number: int  # counted from 1
    epoch: int  # counted from 1
    ends_epoch: bool
    batch: Tokens  # the whole batch, of which each rank takes a share


class Feed(Protocol):
    def steps_per_epoch(self) -> int: ...

    def steps(self, after: int) -> Iterator[Step]:
        """Every step that follows step `after`, without end."""


@dataclass
class ShuffledFeed:
    """Epochs over tokens that are all at hand."""

    tokens: Tokens
    batch_size: int
    seed: int
    per_class: int | None = None
    # Builds a batch from rows afresh for a step. Without it, the rows' stored tokens are used.
    rebuild: Callable[[np.ndarray, random.Random], Tokens] | None = None

    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.epoch_rows(1)) / self.batch_size)

    def epoch_rows(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, epoch])
        rows = rng.permutation(len(self.tokens))
        if self.per_class is None or self.tokens.targets is None:
            return rows
        rows = rows[np.argsort(self.tokens.targets[rows], kind="stable")]
        classes = self.tokens.targets[rows]
        place_in_class = np.arange(len(rows)) - np.searchsorted(classes, classes)
        return rng.permutation(rows[place_in_class < self.per_class])

    def steps(self, after: int) -> Iterator[Step]:
        length = self.steps_per_epoch()
        for epoch in count(after // length + 1):
            order, before = self.epoch_rows(epoch), (epoch - 1) * length
            for index in range(max(after - before, 0), length):
                rows, number = order[index * self.batch_size :][: self.batch_size], before + index + 1
                if self.rebuild:
                    batch = self.rebuild(rows, random.Random(f"{self.seed} {number}"))
                else:
                    batch = self.tokens.take(rows)
                yield Step(number, epoch, index == length - 1, batch)


@dataclass
class Augmenting:
    """A feed's `rebuild`: augments a step's examples and tokenizes them."""

    examples: list[Example]
    augmenters: list[Augmenter]
    encode: Callable[[list[Example]], Tokens]

    def __call__(self, rows: np.ndarray, rng: random.Random) -> Tokens:
        return self.encode([augment(example, self.augmenters, rng) for example in pick(self.examples, rows)])
