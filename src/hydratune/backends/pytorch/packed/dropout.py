"""Dropout whose masks cost nothing to draw. On a CPU, torch's own costs more than the attention it is applied to."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

OFFSETS = 1 << 22

_tapes: dict[tuple[float, torch.dtype], Tensor] = {}


def noise(like: Tensor, rate: float) -> Tensor:
    """What dropout multiplies by: 0 with probability `rate`, and else 1 / (1 - rate). It must not be written to.

    A mask is a stretch of one long tape of independent draws, from a random offset. So its elements are independent,
    and two masks are uncorrelated unless they have the same of four million offsets. The offset comes from torch's
    generator, so seeding it, or recomputing activations, gives the same masks.
    """
    key, needed = (rate, like.dtype), OFFSETS + like.numel()
    if len(_tapes.get(key, ())) < needed:
        # From a fixed seed, so that a longer tape begins as the shorter one did.
        draws = np.random.default_rng(0).random(needed + -needed % OFFSETS, np.float32)
        _tapes[key] = torch.from_numpy(draws).ge_(rate).div_(1 - rate).to(like.dtype)
    offset = int(torch.randint(OFFSETS, ()))
    return _tapes[key][offset : offset + like.numel()].view(like.shape)


def dropout(values: Tensor, rate: float) -> Tensor:
    if not rate:
        return values
    return values * noise(values, rate) if values.is_cpu else functional.dropout(values, rate)
