"""One reader for each file format."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from hydratune.config.schema import DataConfig
from hydratune.data.delimited import read_delimited
from hydratune.data.lines import read_lines
from hydratune.data.table import (
    TITLE_ROWS,
    Row,
    Table,
    Wanted,
    from_grid,
    from_records,
    names_found,
    without_trailing_blanks,
)
from hydratune.errors import UserError, first_line

MAX_JSON_CHARS = 1_000_000_000  # a JSON list is parsed whole
PASSAGE_CHARS = 4_000

# Numbers keep their spelling, as they do in a CSV file.
_decode_json = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).decode


def read_json(path: Path, data: DataConfig, wanted: Wanted) -> Table:
    """A list of records or one record a line: both are saved under either suffix."""
    if path.stat().st_size > MAX_JSON_CHARS and file_format(path) == ".json":
        raise UserError(f"{path} is above the limit of 1 GB for .json files. Save it as JSON Lines, named .jsonl.")
    start = next((line.lstrip()[0] for line in read_lines(path, data.encoding, MAX_JSON_CHARS) if line.strip()), "")
    if start == "[":
        records = _parse(path, "".join(read_lines(path, data.encoding, MAX_JSON_CHARS)), 1)
        return from_records(str(path), enumerate(records, 1))
    lines = enumerate(read_lines(path, data.encoding), 1)
    return from_records(str(path), ((number, _parse(path, line, number)) for number, line in lines if line.strip()))


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return _decode_json(text.rstrip())
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}). The file must be one list of "
            "records, or have one whole record on each line."
        ) from error
    except RecursionError:
        raise UserError(f"{path}, line {line}: the JSON is nested too deeply. Records should be flat.") from None


def read_parquet(path: Path, data: DataConfig, wanted: Wanted) -> Table:
    import pyarrow.parquet

    with _parquet_errors(path):
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)

    def rows() -> Iterator[tuple[Any, ...]]:
        with _parquet_errors(path):
            for batch in file.iter_batches(batch_size=2048, use_threads=False):
                yield from zip(*(column.to_pylist() for column in batch), strict=True)

    # Files written by `datasets` name their classes.
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return Table(str(path), file.schema_arrow.names, enumerate(rows(), 1), class_names(features))


@contextmanager
def _parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}") from error


def class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """The names of each ClassLabel column, or list of them, from `datasets`' description of its features."""
    kinds = {column: kind.get("feature", kind) for column, kind in features.items() if isinstance(kind, dict)}
    return {column: kind["names"] for column, kind in kinds.items() if kind.get("_type") == "ClassLabel"}


def read_workbook(path: Path, data: DataConfig, wanted: Wanted) -> Table:
    import openpyxl

    try:
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (BadZipFile, KeyError, OSError) as error:
        raise UserError(f"{path} is not a readable workbook: {first_line(error)}. Save it as xlsx or CSV.") from error

    def grid(name: str) -> Iterator[Row]:
        workbook[name].reset_dimensions()  # some writers record too small a range, which would cut rows off
        for number, cells in enumerate(workbook[name].iter_rows(values_only=True), 1):
            yield number, ["" if cell is None else str(cell) for cell in cells]

    filled = [sheet.title for sheet in workbook.worksheets if any(any(cells) for _, cells in grid(sheet.title))]
    if not filled:
        raise UserError(f"{path} has no rows.")
    headed = [name for name in filled if any(names_found(cells, wanted) for _, cells in islice(grid(name), TITLE_ROWS))]
    chosen = [name for name in filled if name == data.sheet] if data.sheet else headed or filled
    if len(chosen) != 1:
        raise UserError(f"{path} has rows on the sheets {', '.join(map(repr, filled))}. Choose one with data.sheet.")
    return from_grid(str(path), grid(chosen[0]), data, wanted)


def read_text(path: Path, data: DataConfig, wanted: Wanted) -> Table:
    """One column of lines or passages. Where more columns are wanted, the file is a table by another name."""
    if len(wanted) > 1 or data.separator:
        return read_delimited(path, data, wanted)
    lines = enumerate(read_lines(path, data.encoding), 1)
    texts = _passages(lines) if data.task == "text" else ((number, line.rstrip("\n")) for number, line in lines)
    return Table(
        str(path), ["text"], without_trailing_blanks((number, [text]) for number, text in texts), is_plain_text=True
    )


def _passages(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Runs of lines, ending at a blank one where possible, so that shuffling and hold-outs keep text in context."""
    passage, start = "", 1
    for number, line in lines:
        passage += line
        if len(passage) >= (2 * PASSAGE_CHARS if line.strip() else PASSAGE_CHARS):
            yield start, passage
            passage, start = "", number + 1
    yield start, passage


READERS: dict[str, Callable[[Path, DataConfig, Wanted], Table]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), read_delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
    ".txt": read_text,
}


def file_format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, data: DataConfig, wanted: Wanted) -> Table:
    if file_format(path) not in READERS:
        raise UserError(f"{path} has no format that hydratune reads. Save it as one of: {' '.join(READERS)}.")
    return READERS[file_format(path)](path, data, wanted)
