"""Which settings a resumed run may change."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydratune.config.checks import HUB_TOKEN
from hydratune.config.schema import Config, flatten
from hydratune.errors import UserError

# These cannot change a result.
INCIDENTAL_KEYS = (
    *("hardware.", "profiler.", "hub.", "resume", "trust", "model.allow_pickle"),
    *("trainer.samples", "trainer.log_every", "trainer.save_every", "trainer.keep"),
)
# Where the rows lie and how a file is laid out may change: their contents are compared instead.
FREE_KEYS = (
    *INCIDENTAL_KEYS,
    *("data.path", "data.valid_path", "data.test_path", "data.name", "data.revision"),
    *("data.header", "data.encoding", "data.separator", "data.quote", "data.sheet"),
    *("trainer.epochs", "trainer.max_steps", "trainer.patience", "trainer.eval_every"),
)


def recipe(config: Config) -> dict[str, Any]:
    """The settings that decide the result."""
    return {key: value for key, value in flatten(config).items() if not key.startswith(INCIDENTAL_KEYS)}


def check_same_recipe(stored: Config, given: Config) -> None:
    before, now = flatten(stored), flatten(given)
    changes = [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in before | now
        if before.get(key) != now.get(key) and not key.startswith(FREE_KEYS)
    ]
    if changes:
        raise UserError(
            f"Cannot resume {given.resume} with another recipe: {re.sub(HUB_TOKEN, 'hf_…', '; '.join(changes))}. "
            "Give resume= alone to keep the run's settings, or start a new run."
        )


def with_absolute_paths(config: Config) -> Config:
    """Local paths as they are stored, so that `resume` and `eval` work from any directory. Hub ids stay."""

    def absolute(location: str | None) -> str | None:
        path = Path(location or "").expanduser()
        return str(path.resolve()) if location and path.exists() else location

    paths: dict[str, Any] = {key: absolute(getattr(config.data, key)) for key in ("path", "valid_path", "test_path")}
    model = replace(config.model, name=absolute(config.model.name))
    return replace(config, data=replace(config.data, **paths), model=model)
