"""Fine-tune transformers from one Hydra command.

From Python: `hydratune.train(hydratune.compose("data=imdb", "model=bert"))`.
"""

from importlib import import_module
from typing import Any

_HOMES = {"compose": "hydratune.settings", "train": "hydratune.commands.train"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and config errors never wait for torch.
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(_HOMES[name]), name)
