"""Data sets on the Hugging Face hub, through `datasets`."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from hydratune.config.schema import DataConfig
from hydratune.data.files import class_names
from hydratune.data.table import Table, from_records
from hydratune.errors import UserError, first_line
from hydratune.hub_client import cap_hub_timeout

HUB_TIMEOUT_SECONDS = 10


def hub_tables(data: DataConfig, splits: Collection[str]) -> dict[str, Callable[[], Table]]:
    """For each of `splits` that the data set has, a function that opens it."""
    import datasets

    cap_hub_timeout()
    obstacle, was_offline = _obstacle(data), datasets.config.HF_HUB_OFFLINE
    # Offline, `datasets` goes straight to its cache instead of retrying for minutes.
    datasets.config.HF_HUB_OFFLINE = bool(obstacle)
    try:
        loaded = datasets.load_dataset(data.path, data.name, revision=data.revision, streaming=data.streaming)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        if obstacle:
            raise UserError(
                f"data.path={data.path} is no file or folder here, and {obstacle}. "
                "Set data.path to a local file or folder, or check the name and the network."
            ) from error
        raise UserError(
            f"Cannot load data.path={data.path} from the hub: {' '.join(str(error).splitlines()[:2])} "
            "data.name chooses a configuration and data.revision a version."
        ) from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
    return {name: partial(_table, f"{data.path} ({name})", loaded[name]) for name in loaded if name in splits}


def _obstacle(data: DataConfig) -> str | None:
    from huggingface_hub import HfApi

    try:
        HfApi().dataset_info(str(data.path), revision=data.revision, timeout=HUB_TIMEOUT_SECONDS)
    except Exception as error:  # the client's errors share no base with those of its HTTP library
        return f"the hub could not be reached or did not offer it ({first_line(error)[:120]})"
    return None


def _table(name: str, split: Any) -> Table:
    table = from_records(name, enumerate(split, 1))
    table.class_names = class_names(split.features.to_dict() if split.features else {})
    return table
