"""CSV and TSV files, read as text so that `NA`, `null` and `007` survive."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hydratune.config.schema import DataConfig
from hydratune.data.lines import MAX_LINE_CHARS, read_lines
from hydratune.data.table import PEEK_ROWS, TITLE_ROWS, Row, Table, Wanted, from_grid, names_found
from hydratune.errors import UserError


def read_delimited(path: Path, data: DataConfig, wanted: Wanted) -> Table:
    csv.field_size_limit(MAX_LINE_CHARS)
    separator = {"tab": "\t", r"\t": "\t"}.get(data.separator or "", data.separator)
    separator = separator or _find_separator(path, data, wanted)
    quote = data.quote
    if quote == "auto":
        quote = None if separator == "\t" and _has_literal_quotes(path, data) else '"'
    return from_grid(str(path), _rows(path, data, separator, quote), data, wanted)


def _rows(path: Path, data: DataConfig, separator: str, quote: str | None) -> Iterator[Row]:
    reader = csv.reader(
        read_lines(path, data.encoding),
        delimiter=separator,
        quotechar=quote,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        skipinitialspace=separator != " ",
        strict=True,  # else a stray quote swallows the rows after it
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, row {line}: a quoted cell does not end where it should ({error}). Mend the row, or set "
            "data.quote=null if quotes in this file are ordinary characters."
        ) from error


def _find_separator(path: Path, data: DataConfig, wanted: Wanted) -> str:
    """The separator that reveals the wanted headings, else the one that gives rows of equal width."""
    lines = [line[:100_000] for line in islice(read_lines(path, data.encoding), PEEK_ROWS)]

    def merit(separator: str) -> tuple[int, float]:
        rows = [cells for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True) if cells]
        found = [names_found(cells, wanted) for cells in rows[:TITLE_ROWS]] or [0]
        widths = [len(cells) for cells in rows]
        if max(found):
            return max(found), widths[found.index(max(found))] > 1
        evenness = max((widths.count(width) / len(widths) for width in set(widths) - {1}), default=0)
        return 0, round(evenness, 1)

    return max("\t,;|" if {".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes} else ",\t;|", key=merit)


def _has_literal_quotes(path: Path, data: DataConfig) -> bool:
    """Whether a TSV file's quotes are part of its text. Some writers quote cells as CSV does, and others never."""
    if not any('"' in line for line in read_lines(path, data.encoding)):
        return False
    reader = csv.reader(read_lines(path, data.encoding), delimiter="\t", strict=True)
    try:
        # A cell with both a tab and a line break is two rows run together.
        return any("\n" in cell and "\t" in cell for cells in reader for cell in cells)
    except csv.Error:
        return True
