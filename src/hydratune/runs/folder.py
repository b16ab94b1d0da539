"""A run's folder: what lies where, and who may write to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hydratune.config.schema import Config, from_dict
from hydratune.errors import UserError
from hydratune.storage import LOCK_FILE, locked, read_record, write_record

FINISHED = ("completed", "pruned")


@dataclass
class RunRecord:
    """What was settled before the first step."""

    config: Config
    task: str
    labels: list[str]
    fingerprints: dict[str, str]
    model_revision: str | None
    total_steps: int
    lengthened_after: int | None = None  # the last step that followed a shorter schedule


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.record = self.path / "run.json"
        self.result = self.path / "result.json"
        self.metrics = self.path / "metrics.jsonl"
        self.diagnosis = self.path / "diagnosis.json"
        self.report = self.path / "report.html"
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

    def record_stop(self, facts: dict[str, Any]) -> None:
        """Note an early end in result.json. Any rank may, and the first failure stands: later ones follow from it."""
        from filelock import FileLock

        with FileLock(self.path / ".result.lock"):
            if (earlier := self.read_result()).get("status") != "failed":
                write_record(self.result, earlier | facts)

    def clear_failure(self) -> None:
        if (earlier := self.read_result()).pop("error", None) is None:
            return
        if self.record.exists():
            write_record(self.result, earlier | {"status": "interrupted"})
        else:
            self.result.unlink()

    @contextmanager
    def claimed(self, resuming: bool) -> Iterator[None]:
        with locked(self.path, "run"):
            try:
                if not resuming:
                    self._check_unused()
                yield
            finally:
                if not self.record.exists():
                    (self.path / LOCK_FILE).unlink(missing_ok=True)

    def _check_unused(self) -> None:
        if self.record.exists():
            raise UserError(
                f"{self.path} already holds a run. Continue it with resume={self.path}, "
                "or choose another hydra.run.dir."
            )
        for entry in self.entries:
            if entry.exists():
                raise UserError(f"A run in {self.path} would overwrite {entry.name}. Choose another hydra.run.dir.")
