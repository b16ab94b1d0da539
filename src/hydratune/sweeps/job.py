"""One job of a sweep. Its folder is all that the sweep and the job share, so any launcher can run it."""

import logging
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hydratune.config.resuming import recipe
from hydratune.config.schema import Config, from_dict
from hydratune.errors import UserError, first_line
from hydratune.launching.placement import ALONE, launched_placement
from hydratune.runs.folder import FINISHED, RunFolder
from hydratune.storage import DamagedRecord, FolderInUse, read_record, remove, write_record

log = logging.getLogger(__name__)

JOB_FILE = "job.json"


@dataclass
class Job:
    folder: RunFolder
    config: Config  # as checked, so that editing a config file cannot change a job that is still queued
    keep_checkpoints: bool = True
    pruning: dict[str, Any] | None = None  # the arguments of its `TrialPruner`
    weights: dict[str, str] = field(default_factory=dict)  # checksums of the local model that it starts from

    @classmethod
    def read(cls, path: Path) -> "Job":
        """The job in a folder. A run that no sweep started counts as one too."""
        folder = RunFolder(path)
        if not (path / JOB_FILE).exists():
            return cls(folder, replace(folder.read().config, resume=None))
        record = read_record(path / JOB_FILE)
        config = from_dict(Config, record["config"])
        return cls(folder, config, record["keep_checkpoints"], record["pruning"], record.get("weights", {}))

    def write(self) -> None:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        record = {"config": asdict(self.config), "keep_checkpoints": self.keep_checkpoints, "pruning": self.pruning}
        write_record(self.folder.path / JOB_FILE, record | {"weights": self.weights})

    @property
    def status(self) -> str:
        return self.folder.read_result().get("status", "unfinished" if self.folder.record.exists() else "not started")

    def run(self) -> dict[str, Any]:
        """Train, or go on from the last checkpoint. A failure is recorded before it is raised."""
        is_main = (launched_placement() or ALONE).rank == 0  # under a launcher, every task comes here
        if is_main:  # a requeued job comes here without its sweep
            self.folder.clear_failure()
        try:
            result = self._train()
        except FolderInUse:
            raise
        except Exception as error:
            message = str(error) if isinstance(error, UserError) else first_line(error)
            with suppress(OSError):
                self.folder.record_stop({"status": "failed", "error": message})
            raise
        if is_main:
            if self.config.resume:  # the run lies elsewhere
                write_record(self.folder.result, result)
            self.tidy()
        return result

    def tidy(self) -> None:
        if self.status in FINISHED and not self.keep_checkpoints:
            remove(self.folder.checkpoints)

    def _train(self) -> dict[str, Any]:
        from hydratune.commands.train import train

        config, pruner = self.config, None
        if self.folder.record.exists():
            config = replace(config, resume=str(self.folder.path))
        if self.pruning:
            from hydratune.sweeps.study import TrialPruner

            pruner = TrialPruner(**self.pruning)
        return train(config, self.folder.path, isolated="SUBMITIT_FOLDER" not in os.environ, pruner=pruner)


def find_jobs(root: Path) -> list[Job]:
    folders = {path.parent for name in (JOB_FILE, "run.json") for path in root.rglob(name)}
    jobs = []
    for folder in sorted(folders, key=lambda path: (len(str(path)), path)):
        try:
            job = Job.read(folder)
            job.folder.read_result()
            if job.folder.record.exists() and recipe(stored := job.folder.read().config) != recipe(job.config):
                job.config = replace(stored, resume=None)  # its user has since made it longer, so it is another job
            jobs.append(job)
        except DamagedRecord as error:
            log.warning("A job is passed over: %s", error)
    return jobs
