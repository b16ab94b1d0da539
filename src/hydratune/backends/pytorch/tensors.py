"""torch's tensors to and from a checkpoint."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from hydratune.backends.tensors import read_tensors, write_tensors


def save_tensors(folder: Path, kind: str, tensors: Mapping[str, Tensor], part: str = "") -> None:
    write_tensors(
        folder, kind, {name: each.detach().cpu().contiguous().numpy() for name, each in tensors.items()}, part
    )


@torch.no_grad()
def load_tensors(folder: Path, kind: str, tensors: Mapping[str, Tensor]) -> None:
    """Fill `tensors` in place."""
    for name, values in read_tensors(folder, kind, tensors):
        tensors[name].copy_(torch.from_numpy(values))
