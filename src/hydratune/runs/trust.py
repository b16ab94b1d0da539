"""A run's folder can come from anyone, and its settings can name code. That code runs only once the user has agreed."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydratune.config.schema import Config
from hydratune.errors import UserError
from hydratune.storage import cache_folder


def remember(config: Config) -> None:
    """Settings that a user trains with are that user's own."""
    with suppress(OSError):  # at worst, they are asked again
        for key, value in _risky_settings(config).items():
            _note(key, value).parent.mkdir(parents=True, exist_ok=True)
            _note(key, value).touch()


def check_trusted(config: Config, given_keys: list[str]) -> None:
    """Each risky setting must be one that the command names, or that this user has trained with."""
    for key, value in _risky_settings(config).items():
        if not {key, key.partition(".")[0]} & set(given_keys) and not _note(key, value).exists():
            raise UserError(
                f"This run has {key}={value}, which runs code or uploads, and which you have not trained with here. "
                "If you trust the run's author, add trust=true."
            )


def _risky_settings(config: Config) -> dict[str, Any]:
    settings = {
        "data.source": config.data.source,
        "data.augment": [entry for entry in config.data.augment or [] if not isinstance(entry, str)],
        "trainer.extra_metrics": config.trainer.extra_metrics,
        "model.allow_pickle": config.model.allow_pickle and f"true for {config.model.name}",
        "hub.repo": config.hub.repo,
        "hub.private": config.hub.repo and not config.hub.private and f"false for {config.hub.repo}",
    }
    return {key: value for key, value in settings.items() if value}


def _note(key: str, value: Any) -> Path:
    return cache_folder() / "trusted" / hashlib.sha256(f"{key}={value!r}".encode()).hexdigest()[:32]
