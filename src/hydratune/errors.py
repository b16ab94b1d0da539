"""Errors that are shown as one message, without a traceback."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)


class UserError(Exception):
    """Something the user can mend. The message names the key, file or row, and the way out."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or lists them."""
    options = list(known)
    nearest = get_close_matches(word, options, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        in_text = re.search(r"\(os error (\d+)\)", str(error))  # safetensors and tokenizers raise no OSError
        code = int(in_text[1]) if in_text else getattr(error, "errno", 0)
        if code not in DISK_ERRORS or isinstance(error, UserError):
            raise
        raise UserError(
            f"Cannot use {getattr(error, 'filename', None) or 'the disk'}: {os.strerror(code)}. "
            "Free some space or mend the permissions, then resume the run or start it again."
        ) from error
