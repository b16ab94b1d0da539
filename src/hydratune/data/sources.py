"""Where each split's rows come from: files, a folder, the hub or the user's own function."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydratune.config.composition import instantiate
from hydratune.config.schema import DataConfig
from hydratune.data.files import READERS, file_format, read_file
from hydratune.data.hub import hub_tables
from hydratune.data.table import Table, Wanted, from_records
from hydratune.errors import UserError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Source:
    """One split's tables. They can be opened again and again, as each epoch of a stream does."""

    tables: Callable[[Wanted], Iterator[Table]]
    remote: bool = False


def find_sources(data: DataConfig) -> dict[str, Source]:
    """The sources of `train`, `valid` and `test`, as far as there are any. A lone file is `train`."""
    if data.source:
        sources = _own_sources(data.source)
    elif is_hub_id(data.path or ""):
        tables = hub_tables(data, SPLIT_NAMES)
        sources = {SPLIT_NAMES[name]: _single(table, remote=True) for name, table in tables.items()}
    else:
        sources = {split: _files(paths, data) for split, paths in _split_files("data.path", data.path or "").items()}
    for split, location in (("valid", data.valid_path), ("test", data.test_path)):
        if location:
            sources[split] = _files(_files_of(f"data.{split}_path", location, split), data)
    return sources


def input_source(location: str, data: DataConfig) -> Source:
    """The rows to predict for. Their order shows in the output, so part 2 comes before part 10."""
    paths = _files_of("input", location, "test")
    return _files(sorted(paths, key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)]), data)


def _files_of(key: str, location: str, split: str) -> list[Path]:
    """A file, or the files of a folder that belong to `split`."""
    found = _split_files(key, location)
    if len(found) > 1 and split not in found:
        raise UserError(f"{key}={location} holds no {split} file. Give the file itself.")
    return found.get(split) or next(iter(found.values()))


def is_hub_id(location: str) -> bool:
    path = Path(location).expanduser()
    looks_right = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", location) and file_format(path) not in READERS
    return bool(looks_right) and not path.exists()


def _files(paths: list[Path], data: DataConfig) -> Source:
    return Source(lambda wanted: (read_file(path, data, wanted) for path in paths))


def _single(table: Callable[[], Table], remote: bool = False) -> Source:
    return Source(lambda _: iter([table()]), remote)


def _own_sources(target: dict[str, Any]) -> dict[str, Source]:
    def source(name: str) -> Source:
        # Built afresh for each pass, since a generator can be read only once.
        records = lambda: enumerate(instantiate("data.source", target)[name], 1)  # noqa: E731
        return _single(lambda: from_records(f"{target['_target_']} ({name})", records()))

    return {SPLIT_NAMES[name]: source(name) for name in instantiate("data.source", target) if name in SPLIT_NAMES}


def _split_files(key: str, location: str) -> dict[str, list[Path]]:
    root = Path(location).expanduser()
    if root.is_file():
        return {"train": [root]}
    if not root.is_dir():
        raise UserError(f"{key}={location}: there is no such file or folder (looked for {root.absolute()}).")
    lone: list[Path] = []
    # Hub snapshots keep their files one folder down.
    for pattern in ("*", "*/*"):
        files = [path for path in sorted(root.glob(pattern)) if _is_data_file(path.relative_to(root))]
        splits: dict[str, list[Path]] = {}
        for path in files:
            words = re.findall("[a-z]+", str(path.relative_to(root)).lower())
            if split := next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None):
                splits.setdefault(split, []).append(path)
        for split, paths in splits.items():
            if len(set(map(_whole_of, paths))) > 1:
                raise UserError(
                    f"{root} has several {split} files that are not numbered parts of one: "
                    f"{', '.join(str(path.relative_to(root)) for path in paths[:5])}. "
                    "Give the files as data.path, data.valid_path and data.test_path."
                )
        if splits:
            return splits
        lone = lone or files
    if len(lone) == 1:
        return {"train": lone}
    raise UserError(f"{key}={location} has no files named train, valid, dev or test. Give the file itself.")


def _whole_of(path: Path) -> tuple[Path, str]:
    """Equal for the numbered parts of one file. Folds are no parts: one's training rows are another's test rows."""
    return path.parent, path.name if "fold" in path.name.lower() else re.sub(r"\d+(-[0-9a-f]{16})?", "", path.name)


def _is_data_file(relative: Path) -> bool:
    return file_format(relative) in READERS and not any(part.startswith((".", "~$")) for part in relative.parts)
