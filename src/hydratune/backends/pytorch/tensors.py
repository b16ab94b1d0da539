"""A checkpoint's tensors: `KIND.safetensors`, or several `KIND-PART.safetensors` that together hold every name."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hydratune.errors import UserError


def save_tensors(folder: Path, kind: str, tensors: Mapping[str, Tensor], part: str = "") -> None:
    path = folder / f"{kind}{part}.safetensors"
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        raise UserError(f"Cannot write {path}: {error}. Free some space, then resume the run.") from error


@torch.no_grad()
def load_tensors(folder: Path, kind: str, tensors: Mapping[str, Tensor]) -> None:
    """Fill `tensors` in place, reading only those."""
    missing = set(tensors)
    for path in sorted(folder.glob(f"{kind}*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for name in missing & set(file.keys()):
                    tensors[name].copy_(file.get_tensor(name))
                    missing.remove(name)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if missing:
        raise UserError(f"{folder} lacks the {kind}'s {min(missing)}. Restore the checkpoint from a copy.")


def load_weights(folder: Path, parameters: Mapping[str, Tensor]) -> None:
    load_tensors(folder, "model", parameters)
