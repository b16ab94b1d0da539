"""The settings that a training command stands for."""

from hydratune.config.checks import check
from hydratune.config.composition import compose_training, overridden_keys
from hydratune.config.schema import Config, overlay
from hydratune.runs.folder import RunFolder
from hydratune.runs.trust import check_trusted

SHIPPED_CONFIGS = ("train", "inspect_data", "fetch")


def compose(*overrides: str) -> Config:
    """The settings of `python -m experiments.train OVERRIDES`, for `hydratune.train`."""
    config = compose_training(overrides)
    return settled(config, overridden_keys(overrides), "train") if config.resume else config


def settled(config: Config, given_keys: list[str], config_name: str | None) -> Config:
    """Checked settings. A resumed run keeps its own, but for those that the command names."""
    names_everything = "experiment" in given_keys or config_name not in SHIPPED_CONFIGS
    if config.resume and not names_everything:
        is_trusted = config.trust
        config = overlay(RunFolder(config.resume).read().config, config, given_keys)
        if not is_trusted:
            check_trusted(config, given_keys)
    check(config)
    return config
