"""What the commands in experiments/ share: Hydra's set-up, and errors as messages."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from hydratune.config.checks import check
from hydratune.config.composition import CONF_DIR, overridden_keys, plain_errors, register_schemas, resolve
from hydratune.config.schema import Config, overlay
from hydratune.errors import UserError
from hydratune.process import tune_process
from hydratune.run_folder import RunFolder

INTERRUPTED = 130


def run_command(config_name: str, job: Callable[[Any], Any]) -> None:
    """Call `job` with the settings from the command line; with -m, once for each point of the sweep."""

    @hydra.main(str(CONF_DIR), config_name, version_base="1.3")
    def main(composed: DictConfig) -> Any:
        try:
            return job(resolve(composed))
        finally:
            _remove_if_empty(output_folder())

    register_schemas()
    tune_process()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    try:
        with plain_errors():
            main()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def output_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def given_keys() -> list[str]:
    """The keys and groups that the command line names."""
    return overridden_keys(HydraConfig.get().overrides.task)


def training_settings(config: Config) -> Config:
    """Checked settings. A resumed run keeps its own, but for those that the command names."""
    keys = given_keys()
    names_everything = "experiment" in keys or HydraConfig.get().job.config_name != "train"
    if config.resume and not names_everything:
        config = overlay(RunFolder(config.resume).read().config, config, keys)
    check(config)
    return config


def _remove_if_empty(folder: Path) -> None:
    # Hydra makes the folder before the job starts, even for a job that is refused or resumes elsewhere.
    if folder != Path.cwd():
        with suppress(OSError):
            folder.rmdir()
