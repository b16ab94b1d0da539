"""A checkpoint's tensors: `KIND.safetensors`, or several `KIND-PART.safetensors` that together hold every name."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from hydratune.errors import UserError


def write_tensors(folder: Path, kind: str, tensors: dict[str, np.ndarray], part: str = "") -> None:
    path = folder / f"{kind}{part}.safetensors"
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise UserError(f"Cannot write {path}: {error}. Free some space, then resume the run.") from error


def has_whole_weights(model: Path) -> bool:
    """Opening a file compares its size with its header."""
    paths = list(model.glob("*.safetensors"))
    try:
        for path in paths:
            safe_open(path, "np")
    except SafetensorError:
        return False
    return bool(paths)


def read_tensors(folder: Path, kind: str, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Reads only those named, one at a time."""
    missing = set(names)
    for path in sorted(folder.glob(f"{kind}*.safetensors")):
        try:
            with safe_open(path, "np") as file:
                for name in missing & set(file.keys()):
                    yield name, file.get_tensor(name)
                    missing.remove(name)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if missing:
        raise UserError(f"{folder} lacks the {kind}'s {min(missing)}. Restore the checkpoint from a copy.")
