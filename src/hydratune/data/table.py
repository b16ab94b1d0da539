"""The one shape that every reader yields, and how a column is found in it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, dropwhile, islice
from typing import Any

from hydratune.config.schema import DataConfig
from hydratune.errors import UserError

type Row = tuple[int, Sequence[Any]]  # its number in the file, counted from 1, and its cells
Wanted = Mapping[str, int | str]  # for each key of the data group that names a column, that name or position

MAX_CELL_CHARS = 5_000_000
PEEK_ROWS = 500
TITLE_ROWS = 30
USUAL_HEADINGS = {
    *("text", "sentence", "sentence1", "sentence2", "review", "content", "message", "mention", "id"),
    *("label", "labels", "sentiment", "class", "category", "target", "score", "rating"),
    *("question", "prompt", "answer"),
}


class NoTargets(UserError):
    pass


@dataclass
class Table:
    name: str
    columns: list[str]
    rows: Iterator[Row]
    class_names: dict[str, list[str]] = field(default_factory=dict)  # for columns that hold a class's index
    is_plain_text: bool = False  # its one column answers to any name

    def position(self, key: str, column: int | str) -> int:
        found = [0] if self.is_plain_text else matching_columns(self.columns, column)
        if len(found) == 1:
            return found[0]
        if found:
            raise UserError(f"{self.name} has {len(found)} columns called {column!r}. Give data.{key} a position.")
        listing = ", ".join(f"{index}: {name[:30]!r}" for index, name in enumerate(self.columns[:20]))
        raise (NoTargets if key in ("label", "answer") else UserError)(
            f"{self.name} has no column {column!r}. Its columns are {listing}. Set data.{key} to a name or a "
            "position; if these are not its headings, set data.header or data.separator."
        )


@lru_cache(maxsize=4096)
def _plain(heading: str) -> str:
    return re.sub(r"[\s_]+", " ", heading.replace("\ufeff", "")).strip().casefold()


def matching_columns(columns: Sequence[Any], column: int | str) -> list[int]:
    """Positions that `column` could mean. `a|b` means a where there is one, else b."""
    if isinstance(column, int):
        return [column] if column < len(columns) else []
    if columns.count(column) == 1:
        return [columns.index(column)]
    headings = [_plain(str(heading)[:200]) for heading in columns]
    for name in (column, *column.split("|")):
        if found := [index for index, heading in enumerate(headings) if heading == _plain(name)]:
            return found
    return []


def is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None or cell != cell


def from_records(name: str, records: Iterable[tuple[int, Any]]) -> Table:
    """A table of mappings, such as JSON objects. The first few hundred give the columns."""
    records = iter(records)
    head = list(islice(records, PEEK_ROWS))
    if not head:
        raise UserError(f"{name} has no rows.")
    keys = (key for _, record in head if isinstance(record, Mapping) for key in record)
    columns = {_plain(key): key for key in keys}

    def rows() -> Iterator[Row]:
        for number, record in chain(head, records):
            if not isinstance(record, Mapping):
                raise UserError(f'{name}, row {number}: expected a record such as {{"text": ...}}, not {record!r:.40}.')
            cells = {_plain(key): cell for key, cell in record.items()}
            if len(cells) < len(record):
                raise UserError(f"{name}, row {number}: two keys differ only in case or spacing. Rename one.")
            yield number, [cells.get(column) for column in columns]

    return Table(name, list(columns.values()), rows())


def from_grid(name: str, grid: Iterable[Row], data: DataConfig, wanted: Wanted) -> Table:
    """A table of rows of text, such as a CSV file or a sheet, which may have a header and a title above it."""
    grid = dropwhile(lambda row: not _is_filled(row), grid)
    start = list(islice(grid, PEEK_ROWS))
    if not (head := list(filter(_is_filled, start))):
        raise UserError(f"{name} has no rows.")
    header = _find_header(name, head, data.header, wanted)
    if header is None:
        columns, rows = [str(index) for index in range(_usual_width(head))], chain(start, grid)
    else:
        columns, rows = list(head[header][1]), chain(start[start.index(head[header]) + 1 :], grid)
    # In a single column, an empty row is an empty text, and predictions must keep its place.
    return Table(name, columns, without_trailing_blanks(rows) if len(columns) == 1 else filter(_is_filled, rows))


def _is_filled(row: Row) -> bool:
    return any(map(str.strip, row[1]))


def without_trailing_blanks(rows: Iterable[Row]) -> Iterator[Row]:
    blanks: list[int] = []
    for row in rows:
        if _is_filled(row):
            yield from ((number, [""]) for number in blanks)
            blanks.clear()
            yield row
        else:
            blanks.append(row[0])


def names_found(cells: Sequence[str], wanted: Wanted) -> int:
    return sum(bool(matching_columns(cells, column)) for column in wanted.values() if isinstance(column, str))


def _usual_width(head: list[Row]) -> int:
    widths = [len(cells) for _, cells in head]
    return max(sorted(set(widths), reverse=True), key=widths.count)


def _find_header(name: str, head: list[Row], header: bool | int | None, wanted: Wanted) -> int | None:
    """The index in `head` of the row of headings, if there is one."""
    if header is not None and not header:
        return None
    if header is not None and header is not True:
        numbers = [number for number, _ in head]
        if header not in numbers:
            raise UserError(f"data.header={header}, but row {header} of {name} is empty.")
        return numbers.index(header)
    top = [cells for _, cells in head[:TITLE_ROWS]]
    if any(found := [names_found(cells, wanted) for cells in top]):
        return found.index(max(found))
    # A title fills one cell, and a row of headings more, unless it is pandas' `,text`.
    wide = (index for index, cells in enumerate(top) if sum(map(bool, cells)) > 1 or (len(cells) == 2 and cells[1]))
    first = next(wide, 0)
    usual = [_plain(cell[:200]) in USUAL_HEADINGS for cell in top[first] if cell]
    if header or all(usual) or any(isinstance(column, str) for column in wanted.values()):
        return first
    if "label" in wanted:
        label, *others = ["".join(cells[int(wanted["label"]) :][:1]) for _, cells in head]
        if label and label in others:
            return None
        if any(usual):
            return first
    raise UserError(
        f"{name}: cannot tell whether row {head[first][0]} holds headings or data: {list(top[first])!r:.100}. "
        "Set data.header=true or data.header=false."
    )
