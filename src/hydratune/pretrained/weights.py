"""What identifies the weights in a local folder, which has no commit as a hub model does."""

from pathlib import Path

from hydratune.storage import checksums_of


def weight_checksums(name: str | None) -> dict[str, str]:
    """By file name. A hub model has none, nor has one from scratch."""
    if name is None:
        return {}
    folder = Path(name)
    return checksums_of(list(folder.glob("*.safetensors")) or folder.glob("pytorch_model*.bin"))
