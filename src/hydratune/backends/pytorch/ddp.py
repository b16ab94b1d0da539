"""Data parallelism: each rank has the whole model and a share of every batch."""

from pathlib import Path

import numpy as np
from torch import Tensor, distributed

from hydratune.backends.pytorch.single import SingleDevice
from hydratune.data.feed import Step
from hydratune.data.tokens import Tokens, balanced_shares, in_order


class DataParallel(SingleDevice):
    """Not torch's wrapper, which needs a backward pass from every rank and cannot redo one that ran out of memory."""

    def _backward(self, step: Step) -> Tensor:
        share = balanced_shares(step.batch.lengths, self.ranks.size)[self.ranks.rank]
        loss = self._accumulate(step.batch.take(share), step)
        # Each share's loss is already divided by the whole step's targets, so sums give the mean.
        distributed.all_reduce(self.gradients.flat)
        distributed.all_reduce(loss)
        return loss

    def score(self, rows: Tokens) -> np.ndarray:
        shares = balanced_shares(rows.lengths, self.ranks.size)
        own = shares[self.ranks.rank]
        return in_order(self.ranks.gather(super().score(rows.take(own)) if len(own) else None), shares)

    def save(self, folder: Path) -> None:
        if self.ranks.is_main:
            super().save(folder)
