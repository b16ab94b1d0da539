"""Writes that a crash cannot leave half done, and checksums to tell that they still stand."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from hydratune.errors import UserError

FORMAT_VERSION = 1
LOCK_FILE = ".lock"
CHECKSUMS_FILE = "checksums.json"


class DamagedRecord(UserError):
    pass


class FolderInUse(UserError):
    pass


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hydratune"
    return Path(os.environ.get("HYDRATUNE_CACHE") or default)


@contextmanager
def locked(folder: Path, kind: str) -> Iterator[None]:
    """Hold a run's or sweep's folder against other processes. The system frees the lock however this one ends."""
    from filelock import FileLock, Timeout  # imports asyncio, which `--help` should not wait for

    lock = FileLock(folder / LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FolderInUse(f"Another {kind} is using {folder}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise FolderInUse(
            f"Cannot write to {folder}: {error.strerror}. Choose another hydra.{kind}.dir, "
            f"or, to resume this {kind}, copy it to where you can write."
        ) from error
    try:
        yield
    finally:
        lock.release()


def draft_of(path: Path) -> Path:
    """Where `path` is written until it is whole. The suffix stays, since writers go by it."""
    return path.with_name(f".draft-{path.name}")


def _set_aside(folder: Path) -> Path:
    aside = folder.with_name(f".removed-{folder.name}")
    shutil.rmtree(aside, ignore_errors=True)
    return folder.rename(aside)


def remove(path: Path) -> None:
    if path.is_dir():
        # Renamed first, so that a half-deleted folder is never taken for a whole one.
        shutil.rmtree(_set_aside(path))
    else:
        path.unlink(missing_ok=True)


def commit(draft: Path, path: Path) -> None:
    """Flush a file or folder to the disk, then give it its real name."""
    for written in [*draft.rglob("*"), draft]:
        descriptor = os.open(written, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    replaced = _set_aside(path) if draft.is_dir() and path.is_dir() else None
    draft.replace(path)
    if replaced:
        shutil.rmtree(replaced)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, which becomes `path` only if the block succeeds."""
    draft = draft_of(path)
    remove(draft)
    try:
        yield draft
        commit(draft, path)
    finally:
        remove(draft)


def write_record(path: Path, record: dict[str, Any]) -> None:
    with atomic(path) as draft:
        text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2, ensure_ascii=False)
        draft.write_text(text + "\n", encoding="utf-8")


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        version = record["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedRecord(f"{path} is damaged, or not hydratune's ({error!r}). Restore it from a copy.") from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, which is newer than this hydratune. Upgrade hydratune.")
    return record


def checksums_of(paths: Iterable[Path]) -> dict[str, str]:
    """By file name. XXH3 keeps up with the page cache, where SHA-256 would take seconds for each checkpoint."""
    checksums = {}
    for path in paths:
        with path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, xxh3_64).hexdigest()
    return checksums


def write_checksums(folder: Path, checksums: dict[str, str]) -> None:
    """Into a folder that is still a draft. It is no record, so that any damage to it reads as damage."""
    (folder / CHECKSUMS_FILE).write_text(json.dumps(checksums, indent=2) + "\n")


def read_checksums(folder: Path) -> dict[str, str]:
    """A folder need not have any."""
    try:
        return dict(json.loads((folder / CHECKSUMS_FILE).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise DamagedRecord(f"{folder / CHECKSUMS_FILE} is damaged. Restore it from a copy.") from error
