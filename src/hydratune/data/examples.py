"""From a table's rows to examples. A row that cannot be one is counted, with the reason."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hydratune.config.schema import DataConfig
from hydratune.data.sources import Source
from hydratune.data.table import MAX_CELL_CHARS, Table, Wanted, is_blank
from hydratune.errors import UserError

QUOTED = r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"'


class Example(NamedTuple):
    text: str  # or the prompt
    second: str | None = None  # the other text of a pair, or the answer
    label: Any = None  # a class's name, a tuple of them, or a number; only text until labels are settled
    file: str = ""
    row: int = 0

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.row}"


@dataclass
class Tally:
    """What became of a source's rows."""

    read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    flagged: Counter[str] = field(default_factory=Counter)  # used, but worth a look
    first_seen: dict[str, str] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] += 1
        self.first_seen.setdefault(reason, place)

    def flag(self, reason: str, place: str) -> None:
        self.flagged[reason] += 1
        self.first_seen.setdefault(reason, place)

    def notes(self) -> list[str]:
        return [
            f"{count:,} of {self.read:,} rows {verb}: {reason} (first: {self.first_seen[reason]})"
            for verb, counts in (("skipped", self.skipped), ("to check", self.flagged))
            for reason, count in counts.items()
        ]


def wanted_columns(data: DataConfig, with_targets: bool = True) -> dict[str, int | str]:
    inputs, target = {"qa": (["prompt"], ["answer"]), "text": (["text"], [])}.get(
        data.task, (["text", "text_pair"], ["label"])
    )
    keys = inputs + target if with_targets else inputs
    return {key: getattr(data, key) for key in keys if getattr(data, key) is not None}


def read_examples(source: Source, data: DataConfig, tally: Tally) -> Iterator[Example]:
    """The rows that have every text. Labels are judged later, when all have been seen."""
    wanted = wanted_columns(data)
    first, second = ("prompt", "answer") if data.task == "qa" else ("text", "text_pair")
    for example in read_rows(source, data, wanted, tally):
        if not example.text.strip():
            tally.skip(f"no {first}", example.place)
        elif example.second is not None and not example.second.strip():
            tally.skip(f"no {second}", example.place)
        else:
            yield example


def read_rows(source: Source, data: DataConfig, wanted: Wanted, tally: Tally) -> Iterator[Example]:
    """Every row, with or without text."""
    for table in source.tables(wanted):
        tally.columns = table.columns
        yield from _table_rows(table, data, wanted, tally)


def _table_rows(table: Table, data: DataConfig, wanted: Wanted, tally: Tally) -> Iterator[Example]:
    at = {key: table.position(key, column) for key, column in wanted.items()}
    if len(set(at.values())) < len(at):
        raise UserError(f"{table.name}: two of {', '.join('data.' + key for key in at)} name the same column.")
    text_at, second_at = at.get("prompt", at.get("text", 0)), at.get("answer", at.get("text_pair"))
    label_at, width = at.get("label"), len(table.columns)
    names = None if label_at is None else data.label_names or table.class_names.get(table.columns[label_at])
    # A text whose separators were not quoted spills into the cells after it.
    spill = next((index + 1 for index in reversed(range(width)) if table.columns[index].strip()), width)
    spill = max(spill, *(index + 1 for index in at.values()))

    for number, cells in table.rows:
        if len(cells) != width:
            cells = _fitted(table, number, cells)
        try:
            label = None if label_at is None else _label(cells[label_at], names, data.label_separator)
        except IndexError:
            raise UserError(
                f"{table.name}, row {number}: the label is beyond the {len(names or [])} of data.label_names, which "
                "count from 0. If the file counts from 1, put a spare name first."
            ) from None
        example = Example(
            _text(cells[text_at], table, number),
            None if second_at is None else _text(cells[second_at], table, number),
            label,
            table.name,
            number,
        )
        tally.read += 1
        if width > 1 and cells == table.columns:
            tally.skip("repeats the header", example.place)
            continue
        if spill < width and not all(map(is_blank, cells[spill:])):
            tally.flag("cells under no heading are not read", example.place)
        yield example


def _fitted(table: Table, number: int, cells: Sequence[Any]) -> list[Any]:
    width = len(table.columns)
    if not all(map(is_blank, cells[width:])):
        raise UserError(
            f"{table.name}, row {number}: {len(cells)} cells where {width} are expected. Quote any text that "
            "contains the separator, or set data.separator or data.quote."
        )
    return [*cells[:width], *[None] * (width - len(cells))]


def _text(cell: Any, table: Table, number: int) -> str:
    if not isinstance(cell, str):
        if isinstance(cell, list | dict | bytes):
            raise UserError(f"{table.name}, row {number}: expected text, not {cell!r:.60}. Choose another column.")
        return "" if is_blank(cell) else str(cell)
    if len(cell) > MAX_CELL_CHARS:
        raise UserError(
            f"{table.name}, row {number}: a cell is above the limit of {MAX_CELL_CHARS:,} characters. Split it."
        )
    if not cell.isascii():
        try:
            cell.encode()
        except UnicodeEncodeError:
            raise UserError(
                f"{table.name}, row {number}: the text has half of a \\u surrogate pair, as a cut emoji leaves. "
                "Remove it."
            ) from None
    return cell


def _label(cell: Any, names: list[str] | None, separator: str) -> str | tuple[str, ...]:
    """The label as text, empty if there is none. With `names`, an index gives way to its name."""
    if isinstance(cell, list):
        return tuple(filter(None, (str(_label(part, names, separator)) for part in cell)))
    label = "" if is_blank(cell) else str(cell).strip()
    if not names or (isinstance(cell, str) and label in names):
        return label
    if (items := listed(label)) is not None:
        return _label(items, names, separator)
    parts = [part.strip().removesuffix(".0") for part in label.split(separator)]
    if parts == ["-1"]:  # how the hub marks an unlabelled row
        return ""
    if not all(part.isdecimal() for part in parts):
        return label
    return names[int(parts[0])] if len(parts) == 1 else tuple(names[int(part)] for part in parts)


def listed(label: str) -> list[str] | None:
    """The items of a list that pandas wrote into a cell: ['a', 'b'], or from NumPy ['a' 'b'] and [1 2]."""
    if not (label.startswith("[") and label.endswith("]")):
        return None
    inner = label[1:-1].strip()
    if re.fullmatch(rf"(?:(?:{QUOTED})[\s,]*)+", inner):
        cells = [re.sub(r"""\\(['"\\])""", r"\1", cell[1:-1]) for cell in re.findall(QUOTED, inner)]
    else:
        cells = [cell.strip().strip("'\"") for cell in inner.split(None if re.fullmatch(r"[\d.\s]*", inner) else ",")]
    return [cell for cell in cells if cell]
