"""Triton kernels for work that torch would spread over several passes through a GPU's memory."""

import logging
from functools import cache

import torch

from hydratune.backends.pytorch.devices import is_ampere_or_later
from hydratune.errors import first_line

log = logging.getLogger(__name__)

OPTIONS = {"enable_fp_fusion": True}  # Triton is about to change its default, and warns unless it is told


@cache
def serves(device: torch.device) -> bool:
    """Whether they can run there. Ask before importing this package's modules."""
    if not is_ampere_or_later(device):
        return False
    try:  # Triton must be installed, find a C compiler, and know the card
        from hydratune.backends.pytorch.fused.cross_entropy import CrossEntropy

        CrossEntropy.apply(torch.zeros(1, 16, device=device), torch.zeros(1, dtype=torch.int64, device=device))
    except Exception as error:
        log.warning("Triton cannot run here, so steps are slower: %s", first_line(error))
        return False
    return True
