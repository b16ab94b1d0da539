"""Dropout from bulk random bits. On a CPU, torch's own costs more than the attention that it is applied to."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 1 << 20
SAME_WIDTH_INTEGERS = {2: torch.int16, 4: torch.int32}


@cache
def _tables(integer: torch.dtype) -> Tensor:
    bits = np.random.SFC64(0).random_raw(BLOCK * integer.itemsize // 2)
    return torch.from_numpy(bits.view(np.int64)).view(integer).view(2, 2 * BLOCK)


def noise(like: Tensor, rate: float) -> Tensor:
    """What dropout multiplies by: 0 with probability `rate`, to within 1 in 100,000, and else 1 / (1 - rate).

    The bits are tabulation hashing: the XOR of two fixed random tables, each read from a fresh random offset. They are
    uniform and pairwise independent, within a mask and between masks, and come at the speed of memory. The offsets
    come from torch's generator, so seeding it, or recomputing activations, gives the same masks.
    """
    integer = SAME_WIDTH_INTEGERS[like.dtype.itemsize]
    (first, second), limits = _tables(integer), torch.iinfo(integer)
    threshold = min(limits.min + round(rate * 2**limits.bits), limits.max)
    kept = torch.tensor(1 / (1 - rate), dtype=like.dtype).view(integer).item()
    mask = torch.empty(like.numel(), dtype=integer)
    for block in mask.split(BLOCK):
        here, there = torch.randint(BLOCK, (2,)).tolist()
        torch.bitwise_xor(first[here : here + len(block)], second[there : there + len(block)], out=block)
        block.ge_(threshold).mul_(kept)
    return mask.view(like.dtype).view(like.shape)


def dropout(values: Tensor, rate: float) -> Tensor:
    if not rate:
        return values
    return values * noise(values, rate) if values.is_cpu else functional.dropout(values, rate)
