"""A run's folder: what lies where, and who may write to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hydratune.config.schema import Config, from_dict
from hydratune.errors import UserError
from hydratune.storage import read_record, write_record


@dataclass
class RunRecord:
    """What was settled before the first step."""

    config: Config
    task: str
    labels: list[str]
    fingerprints: dict[str, str]
    model_revision: str | None
    total_steps: int


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.record = self.path / "run.json"
        self.result = self.path / "result.json"
        self.metrics = self.path / "metrics.jsonl"
        self.base = self.path / "base"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.profile = self.path / "profile"

    @property
    def entries(self) -> list[Path]:
        return [entry for entry in vars(self).values() if entry != self.path]

    def read(self) -> RunRecord:
        if not self.record.is_file():
            raise UserError(f"{self.path} is not a run's folder: it has no run.json. Runs are under outputs/.")
        record = read_record(self.record)
        del record["format_version"]
        return RunRecord(from_dict(Config, record.pop("config")), **record)

    def write(self, record: RunRecord) -> None:
        write_record(self.record, asdict(record))

    def read_result(self) -> dict[str, Any]:
        return read_record(self.result) if self.result.exists() else {}

    @contextmanager
    def claimed(self, resuming: bool) -> Iterator[None]:
        """Hold the folder against other processes. The system frees the lock however this one ends."""
        from filelock import FileLock, Timeout  # imports asyncio, which `--help` should not wait for

        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Wait for it, or choose another folder.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another hydra.run.dir.") from error
        try:
            if not resuming:
                self._check_unused()
            yield
        finally:
            if not self.record.exists():
                Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()

    def _check_unused(self) -> None:
        if self.record.exists():
            raise UserError(
                f"{self.path} already holds a run. Continue it with resume={self.path}, "
                "or choose another hydra.run.dir."
            )
        for entry in self.entries:
            if entry.exists():
                raise UserError(f"A run in {self.path} would overwrite {entry.name}. Choose another hydra.run.dir.")
