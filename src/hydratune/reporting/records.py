"""Records written in the format that a file's name asks for, a chunk at a time."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain
from pathlib import Path
from typing import Any, TextIO

from hydratune.errors import UserError
from hydratune.storage import atomic

type Record = dict[str, Any]

SHEET_ROWS, SHEET_COLUMNS, SHEET_CELL_CHARS = 1_048_576, 16_384, 32_767


def write_records(path: Path, records: Iterable[Record]) -> None:
    """The file appears only when it is whole. Any unknown suffix gets JSON Lines."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as draft:
            WRITERS.get(path.suffix.lower(), _write_json_lines)(draft, iter(records))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. Choose another output.") from error


def dump_json_lines(file: TextIO, records: Iterable[Record]) -> None:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    file.writelines(encode(record) + "\n" for record in records)


def _write_json_lines(path: Path, records: Iterator[Record]) -> None:
    with path.open("w", encoding="utf-8") as file:
        dump_json_lines(file, records)


def _write_json(path: Path, records: Iterator[Record]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write("[")
        for index, record in enumerate(records):
            file.write(("," if index else "") + "\n" + json.dumps(record, ensure_ascii=False))
        file.write("\n]\n")


def _grid(records: Iterator[Record]) -> Iterator[list[Any]]:
    """Headings, then rows. A mapping becomes a column for each key, and a list one cell."""
    for index, record in enumerate(records):
        flat: Record = {}
        for key, value in record.items():
            if isinstance(value, dict):
                flat |= {f"{key}.{name}": inner for name, inner in value.items()}
            else:
                flat[key] = _as_cell(value) if isinstance(value, list) else value
        if index == 0:
            yield list(flat)
        yield list(flat.values())


def _as_cell(names: list[str]) -> str:
    is_plain = names and not any("," in name or name.startswith("[") for name in names)
    return ",".join(names) if is_plain else json.dumps(names, ensure_ascii=False)


def _write_delimited(path: Path, records: Iterator[Record]) -> None:
    def defused(cell: Any) -> Any:
        # A spreadsheet would run these as formulas. A plain number is harmless.
        is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) and not re.fullmatch(r"[+-][\d.]+", cell)
        return "'" + cell if is_formula else cell

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerows(map(defused, row) for row in _grid(records))


def _write_workbook(path: Path, records: Iterator[Record]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def as_text(value: str) -> Any:
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        cell.data_type = "s"  # never a formula
        return cell

    for number, row in enumerate(_grid(records), 1):
        longest = max(len(cell) if isinstance(cell, str) else 0 for cell in row)
        if number > SHEET_ROWS or len(row) > SHEET_COLUMNS or longest > SHEET_CELL_CHARS:
            raise UserError(
                f"Row {number:,} does not fit a sheet, which holds {SHEET_ROWS:,} rows, {SHEET_COLUMNS:,} columns and "
                f"{SHEET_CELL_CHARS:,} characters a cell. Name the output .csv or .jsonl."
            )
        sheet.append([as_text(cell) if isinstance(cell, str) else cell for cell in row])
    workbook.save(path)


def _write_parquet(path: Path, records: Iterator[Record]) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    def column_type(name: str, value: Any) -> Any:
        # Not inferred from the values, since the first rows may all be empty.
        if isinstance(value, dict):
            return pa.struct(dict.fromkeys(value, pa.float64()))
        known = {"row": pa.int64(), "score": pa.float64(), "value": pa.float64(), "labels": pa.list_(pa.string())}
        return known.get(name, pa.string())

    first = next(records)
    schema = pa.schema({name: column_type(name, value) for name, value in first.items()})
    with ParquetWriter(path, schema) as writer:
        for chunk in batched(chain([first], records), 10_000):
            writer.write_table(pa.Table.from_pylist(chunk, schema))


WRITERS: dict[str, Callable[[Path, Iterator[Record]], None]] = {
    ".json": _write_json,
    ".csv": _write_delimited,
    ".tsv": _write_delimited,
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
}
