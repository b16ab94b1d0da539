"""What the commands in experiments/ share: Hydra's set-up, and errors as messages."""

import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from hydratune.config.composition import (
    CONF_DIR,
    overridden_keys,
    plain_errors,
    register_schemas,
    resolve,
)
from hydratune.config.overrides import as_typed
from hydratune.config.schema import Config
from hydratune.errors import UserError, disk_errors
from hydratune.process import tune_process
from hydratune.settings import settled

INTERRUPTED = 130


def run_command(
    config_name: str, job: Callable[[Any], Any], texts: Collection[str] = (), ignored: tuple[str, ...] = ()
) -> None:
    """Call `job` with the settings from the command line; with -m, once for each point of the sweep.

    The keys in `texts` hold users' own words, which are kept from Hydra: it would split and interpolate them.
    Keys that begin with one of `ignored` are dropped.
    """
    split = [argument.partition("=") for argument in sys.argv[1:] if not argument.lstrip("+").startswith(ignored)]
    literal = {key: _unquoted(value) for key, _, value in split if key in texts}
    sys.argv[1:] = [as_typed("".join(parts)) for parts in split if parts[0] not in texts]

    @hydra.main(str(CONF_DIR), config_name, version_base="1.3")
    def main(composed: DictConfig) -> Any:
        tune_process()  # here, since a launcher may call this in another process
        _remove_if_empty(output_folder())  # a launched process may train elsewhere, and be killed there
        try:
            return job(replace(resolve(composed), **literal))
        except UserError as error:
            if is_multirun():  # the other jobs go on
                print(f"Error: {error}", file=sys.stderr, flush=True)
                raise
            _refuse(error)  # Hydra would print a line of its own first
        finally:
            _remove_if_empty(output_folder())

    register_schemas()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    with errors_as_messages():
        main()


@contextmanager
def errors_as_messages() -> Iterator[None]:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with plain_errors(), disk_errors():
            yield
    except UserError as error:
        _refuse(error)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _refuse(error: UserError) -> NoReturn:
    sys.exit(f"Error: {error}")


def _unquoted(value: str) -> str:
    """Those who know Hydra quote a value a second time."""
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] == "'" else value


def output_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def is_multirun() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def given_keys() -> list[str]:
    """The keys and groups that the command line names."""
    return overridden_keys(HydraConfig.get().overrides.task)


def training_settings(config: Config) -> Config:
    return settled(config, given_keys(), HydraConfig.get().job.config_name)


def _remove_if_empty(folder: Path) -> None:
    # Hydra makes the folder before the job starts, even for a job that is refused or resumes elsewhere.
    if folder != Path.cwd():
        with suppress(OSError):
            folder.rmdir()
