"""Tokens on disk, named by their content and memory-mapped."""

import hashlib
import logging
import zlib
from collections.abc import Callable, Iterable
from itertools import batched
from pathlib import Path

import numpy as np
from filelock import FileLock

from hydratune.data.examples import Example
from hydratune.data.tokens import Tokens
from hydratune.storage import atomic, cache_folder

log = logging.getLogger(__name__)

ARRAYS = ("ids", "marks", "offsets")


def fingerprint(examples: Iterable[Example]) -> str:
    """A digest of texts and labels in their order, whatever file they came from."""
    digest = hashlib.sha256()
    for batch in batched(examples, 4096):
        digest.update("".join(f"{text}\0{second}\0{label}\x1e" for text, second, label, _, _ in batch).encode())
    return digest.hexdigest()[:32]


def cached_tokens(content: str, tokenize: Callable[[], Tokens]) -> Tokens:
    """The tokens of `content`, which names the examples and the encoding. Concurrent runs tokenize once."""
    entry = cache_folder() / "tokens" / hashlib.sha256(content.encode()).hexdigest()[:32]
    if (tokens := _load(entry)) is not None:
        return tokens
    try:
        with FileLock(entry.with_suffix(".lock")):
            if _load(entry) is None:
                _save(entry, tokens := tokenize())
    except OSError as error:
        log.warning("Tokens are not cached: %s. HYDRATUNE_CACHE chooses another folder.", error)
    return _load(entry) or tokens or tokenize()


def _checksum(tokens: Tokens) -> str:
    return " ".join(str(zlib.crc32(getattr(tokens, name))) for name in ARRAYS)


def _save(entry: Path, tokens: Tokens) -> None:
    with atomic(entry) as draft:
        draft.mkdir()
        for name in ARRAYS:
            np.save(draft / f"{name}.npy", getattr(tokens, name))
        (draft / "checksum").write_text(_checksum(tokens))


def _load(entry: Path) -> Tokens | None:
    """None for an entry that is missing or damaged."""
    try:
        tokens = Tokens(*(np.asarray(np.load(entry / f"{name}.npy", mmap_mode="r")) for name in ARRAYS))
        return tokens if _checksum(tokens) == (entry / "checksum").read_text() else None
    except (OSError, ValueError, EOFError):
        return None
