"""Dropout from bulk random bits. On a CPU, torch's own costs more than the attention that it is applied to."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

LEVELS = 1 << 16


def keep_mask(like: Tensor, rate: float) -> Tensor:
    """Ones and zeros of the shape and type of `like`, zero with probability `rate` to within 1 in 100,000."""
    # Seeded from torch's generator, so that torch.manual_seed and recomputed activations see the same masks.
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-like.numel() // 4))
    keep = bits.view(np.uint16)[: like.numel()] >= round(rate * LEVELS)
    return torch.from_numpy(keep.view(np.uint8)).view(like.shape).to(like.dtype)


def dropout(values: Tensor, rate: float) -> Tensor:
    if not rate:
        return values
    if not values.is_cpu:
        return functional.dropout(values, rate)
    return (values * keep_mask(values, rate)).mul_(1 / (1 - rate))
