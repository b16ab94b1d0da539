"""From Hydra's config groups and overrides to plain dataclasses."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from hydratune.config.overrides import LITERAL_KEYS, as_typed, uninterpolated, value_text
from hydratune.config.schema import Config, EvalConfig, ModelConfig, PredictConfig, ScratchConfig, flatten
from hydratune.errors import UserError, first_line, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it at the top.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def register_schemas() -> None:
    store = ConfigStore.instance()
    store.store("train_schema", Config)
    store.store("eval_schema", EvalConfig)
    store.store("predict_schema", PredictConfig)
    OmegaConf.register_new_resolver("packaged", lambda name: str(_PACKAGE / name), replace=True)


def compose_training(overrides: Sequence[str]) -> Config:
    register_schemas()
    with plain_errors(), hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return resolve(hydra.compose("train", [as_typed(override) for override in overrides]))


def overrides_of(config: Config) -> list[str]:
    """The arguments that give these settings, whatever config files they came from."""
    model = ["model=scratch"] * bool(config.model.scratch)
    defaults = flatten(replace(Config(), model=ModelConfig(scratch=ScratchConfig() if model else None)))
    # The default options of the groups set these two, so they are always named.
    named = {"data.path", *["model.name"] * (not model)}
    return model + [
        f"{key}={value_text(value, escaped=key not in LITERAL_KEYS)}"
        for key, value in flatten(config).items()
        if (key in named or value != defaults[key]) and key not in ("resume", "trust")
    ]


def resolve(composed: DictConfig) -> Any:
    _refuse_added_keys(composed)
    return OmegaConf.to_object(composed)


def overridden_keys(overrides: Sequence[str]) -> list[str]:
    return [override.partition("=")[0].lstrip("+~") for override in overrides]


def instantiate(key: str, target: dict[str, Any]) -> Any:
    """Build the user's own object from its `_target_`."""
    try:
        # The settings are resolved already. Hydra resolves them again as it copies them, and again as it reads them.
        return hydra.utils.instantiate(uninterpolated(uninterpolated(target)), _convert_="all")
    except HydraException as error:
        raise UserError(f"{key}: could not build {target['_target_']}: {error.__cause__ or error}") from error


def _refuse_added_keys(node: DictConfig, prefix: str = "") -> None:
    """Hydra lets `+key=value` past the schema, and a typo there would be ignored."""
    schema = OmegaConf.get_type(node)
    if schema is None or schema is dict:
        return
    known = [entry.name for entry in fields(schema)]
    for name, value in node.items_ex(resolve=False):
        if name not in known:
            raise _unknown_key(f"{prefix}{name!s}")
        if isinstance(value, DictConfig):
            _refuse_added_keys(value, f"{prefix}{name!s}.")


def _unknown_key(key: str) -> UserError:
    known = [*flatten(Config()), "experiment", *(entry.name for entry in fields(PredictConfig))]
    group = key.rpartition(".")[0]
    if group.startswith("hydra"):
        return UserError(f"{key} is not a key here. Add --cfg hydra -p {group} to list those that are.")
    same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2] and name != key]
    siblings = [name for name in known if name.rpartition(".")[0] == group and name != key]
    hint = f"Did you mean {same_name[0]}?" if same_name else suggest(key, siblings or known)
    return UserError(f"{key} is not a key of this command. {hint}")


@contextmanager
def plain_errors() -> Iterator[None]:
    """Reword Hydra's and OmegaConf's errors as one message that names the key."""
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if not error.options:
            raise UserError(first_line(error)) from error
        raise UserError(f"{group}={option} is not an option. {suggest(option, error.options)}") from error
    except OverrideParseException as error:
        raise UserError(f"Cannot read the argument {error.override}. Write key=value.") from error
    except (HydraException, OmegaConfBaseException) as error:
        cause = error.__cause__ or error.__context__ if isinstance(error, HydraException) else error
        named = re.search(r"(?:override '|merging override \+*)([\w.]+)", str(error))
        key = named[1] if named else getattr(cause, "full_key", None)
        if key and isinstance(cause, ConfigAttributeError | ConfigKeyError):
            raise _unknown_key(key) from error
        if key and isinstance(cause, OmegaConfBaseException):
            raise UserError(f"{key}: {first_line(cause)}") from error
        raise UserError(str(error)) from error
