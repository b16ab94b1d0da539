"""Checkpoints: naming, atomic commit, rotation, the best and the latest."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hydratune.errors import UserError
from hydratune.storage import (
    DamagedRecord,
    checksums_of,
    commit,
    draft_of,
    read_checksums,
    read_record,
    remove,
    write_checksums,
    write_record,
)
from hydratune.strategy import Ranks

log = logging.getLogger(__name__)

PROGRESS_FILE = "progress.json"


@dataclass
class Progress:
    """All of a run's state that is not a tensor."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    saving_seconds: float = 0.0  # how long training has waited for checkpoints
    validating_seconds: float = 0.0
    unlogged_losses: list[float] = field(default_factory=list)
    evaluation_due: bool = False  # a stop does not wait for an evaluation, so the resumed run begins with it
    best_step: int | None = None
    best: dict[str, Any] | None = None  # the validation metrics at best_step
    evaluations_without_gain: int = 0


class Checkpoints:
    def __init__(self, folder: Path, keep: int | None = None, ranks: Ranks | None = None) -> None:
        self.folder, self.keep, self.ranks = folder, keep, ranks or Ranks()
        self._committing: Future[None] | None = None
        self._damaged: set[int] = set()

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:07d}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def latest(self) -> Progress:
        """Where the newest whole checkpoint stands; the start, if there is none."""
        for step in reversed(self.steps()):
            if self._is_unchanged(step) and (progress := self._read(step)):
                return progress
            log.warning("%s is damaged, so it is passed over.", self.path(step))
            self._damaged.add(step)
        if self.steps():
            raise UserError(f"Every checkpoint in {self.folder} is damaged. Restore one, or start a new run.")
        return Progress()

    def with_whole_model(self, step: int) -> Path:
        """A checkpoint's folder, for one who reads only its weights."""
        folder = self.path(step)
        if not folder.is_dir() or not self._is_unchanged(step, prefix="model"):
            raise UserError(f"The model in {folder} is damaged or missing. Restore it from a copy, or start a new run.")
        return folder

    def save(self, write_tensors: Callable[[Path], None], progress: Progress) -> None:
        """Every rank calls this. Training waits for the writing, but not for the disk."""
        self.wait()
        draft = draft_of(self.path(progress.step))
        if self.ranks.is_main:
            for abandoned in self.folder.glob(".*step-*"):
                remove(abandoned)
            draft.mkdir(parents=True)
        self.ranks.gather(None)
        write_tensors(draft)
        self.ranks.gather(None)
        if self.ranks.is_main:
            record = asdict(progress) | {"files": {path.name: path.stat().st_size for path in draft.iterdir()}}
            background = ThreadPoolExecutor(1)
            self._committing = background.submit(self._commit, draft, record)
            background.shutdown(wait=False)

    def wait(self) -> None:
        """Return once the last checkpoint is on the disk under its real name."""
        committing, self._committing = self._committing, None
        if committing:
            committing.result()

    def _commit(self, draft: Path, record: dict[str, Any]) -> None:
        write_record(draft / PROGRESS_FILE, record)
        write_checksums(draft, checksums_of(draft.iterdir()))
        commit(draft, self.path(record["step"]))
        self._damaged.discard(record["step"])
        earlier = [step for step in self.steps() if step <= record["step"]]
        whole = [step for step in earlier if step not in self._damaged]
        kept = whole[-self.keep :] if self.keep else whole
        # Each one's own best too, since a damaged checkpoint gives way to the one before.
        bests = [progress.best_step for progress in map(self._read, kept) if progress]
        for step in earlier:
            if step not in kept and step not in bests:
                remove(self.path(step))

    def _is_unchanged(self, step: int, prefix: str = "") -> bool:
        folder = self.path(step)
        try:
            written = {name: value for name, value in read_checksums(folder).items() if name.startswith(prefix)}
            return checksums_of(folder / name for name in written) == written
        except (FileNotFoundError, DamagedRecord):
            return False

    def _read(self, step: int) -> Progress | None:
        if not self._is_unchanged(step, prefix=PROGRESS_FILE):
            return None
        try:
            record = read_record(self.path(step) / PROGRESS_FILE)
            whole = all((self.path(step) / name).stat().st_size == size for name, size in record.pop("files").items())
        except (FileNotFoundError, DamagedRecord):
            return None
        del record["format_version"]
        return Progress(**record) if whole else None
