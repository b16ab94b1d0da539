"""A text file's lines, in constant memory."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from hydratune.errors import UserError

MAX_LINE_CHARS = 20_000_000


def _open(path: Path, encoding: str, errors: str = "strict") -> TextIO:
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding, errors=errors)
    return path.open(encoding=encoding, errors=errors)


def read_lines(path: Path, encoding: str, limit: int = MAX_LINE_CHARS) -> Iterator[str]:
    try:
        with _open(path, encoding) as file:
            for number, line in enumerate(iter(partial(file.readline, limit), ""), 1):
                if len(line) == limit:
                    raise UserError(f"{path}, row {number}: longer than the limit of {limit:,} characters. Split it.")
                if "\0" in line[:8] and number == 1:
                    raise UnicodeError
                yield line
    except UnicodeError:
        with _open(path, "utf-8", errors="replace") as file:
            number = next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
        raise UserError(
            f"{path}, row {number}: not {encoding} text. Set data.encoding=cp1252 for a file from Western Windows "
            "or Excel, data.encoding=utf-16 for one saved as Unicode, or whichever encoding it has."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
