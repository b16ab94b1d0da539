"""The rows of a split that have been scored so far."""

import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save
from xxhash import xxh3_64_hexdigest

from hydratune.strategy import Ranks
from hydratune.tasks.base import Outcomes

SAVE_SECONDS = 60


class Scored:
    """The outcomes of the first `rows` rows."""

    def __init__(self) -> None:
        self.parts: list[Outcomes] = []
        self.rows = 0

    def add(self, outcomes: Outcomes) -> None:
        self.parts.append(outcomes)
        self.rows += len(outcomes.loss)


class SavedScored(Scored):
    """Begins with what `folder` holds, and adds a file to it each minute. The folder must belong to one model."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        super().__init__()
        self.folder, self.is_writer = folder, ranks.is_main
        self.earlier_seconds = 0.0
        # One rank reads for all, since a network disk may show each of them other files.
        files = {path.name: path.read_bytes() for path in folder.glob("*") if ranks.is_main}
        for name, content in sorted(ranks.gather(files)[0].items()):
            if name == _name(self.rows, content):
                arrays = load(content)
                self.earlier_seconds += arrays.pop("seconds").item()
                super().add(Outcomes(**arrays))
        self._saved_parts, self._saved_at = len(self.parts), time.monotonic()

    def add(self, outcomes: Outcomes) -> None:
        super().add(outcomes)
        if self.is_writer and (seconds := time.monotonic() - self._saved_at) >= SAVE_SECONDS:
            unsaved = Outcomes.join(self.parts[self._saved_parts :])
            arrays = unsaved._asdict() | {"seconds": [seconds]}
            # safetensors writes an array's memory as it lies, and reads it back row by row.
            content = save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
            self.folder.mkdir(exist_ok=True)
            (self.folder / _name(self.rows - len(unsaved.loss), content)).write_bytes(content)
            self._saved_parts, self._saved_at = len(self.parts), self._saved_at + seconds


def _name(first_row: int, content: bytes) -> str:
    """With the checksum in its name, a file that was cut short or altered is simply never asked for."""
    return f"{first_row:012d}-{xxh3_64_hexdigest(content)}.safetensors"
