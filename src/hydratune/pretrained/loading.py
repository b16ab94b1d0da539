"""Around each `from_pretrained`: no chatter, no needless waiting on the hub, and failures as one message."""

import hashlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import transformers as hf
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import SafetensorError

from hydratune.data.sources import is_hub_id
from hydratune.errors import UserError, first_line
from hydratune.hub_client import cap_hub_timeout
from hydratune.storage import cache_folder


@contextmanager
def loading(name: str, commit: str | None = None, part: str = "") -> Iterator[None]:
    """A commit never changes, so a `part` of one that has loaded before, from the same files, skips the hub."""
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    cap_hub_timeout()
    is_known = commit is not None and _receipt(name, commit, part).exists()
    is_silent = not is_known and is_hub_id(name) and not _hub_answers(name)
    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = was_offline or is_known or is_silent  # the client would retry for minutes
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # it takes a pipeline's stage for offloading
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The following device_map keys")
            yield
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the model {name}: {_explained(error, is_silent)}") from error
    except SafetensorError as error:
        raise UserError(
            f"Cannot load the model {name}: its weights are damaged ({error}). Copy or download them again. "
            "A run's own model/ is exported again by resume=."
        ) from error
    finally:
        constants.HF_HUB_OFFLINE = was_offline
    if commit and not is_known and not is_silent:
        with suppress(OSError):
            (receipt := _receipt(name, commit, part)).parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()


def _receipt(name: str, commit: str, part: str) -> Path:
    config = try_to_load_from_cache(name, "config.json", revision=commit)
    files = (
        sorted(str(path) for path in Path(config).parent.rglob("*") if path.exists()) if isinstance(config, str) else []
    )
    return (
        cache_folder() / "loaded" / hashlib.sha256(repr([name, part, files, hf.__version__]).encode()).hexdigest()[:32]
    )


def _hub_answers(name: str) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # the client's errors share no base with those of its HTTP library
        return isinstance(error, HfHubHTTPError)
    return True


def _explained(error: Exception, is_silent: bool) -> str:
    if is_silent and isinstance(error.__cause__, LocalEntryNotFoundError):
        return (
            "the hub does not answer, and the model is not in its cache. "
            "Check the network, or run experiments.fetch where there is one."
        )
    pickle_hint = " If it has only pytorch_model.bin and you trust it, set model.allow_pickle=true."
    return f"{first_line(error)} model.name takes a hub id or a folder." + pickle_hint * ("safetensors" in str(error))
