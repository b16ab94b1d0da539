"""A sweep that goes on must read what it read before, or its report would compare scores from other rows or weights."""

from collections.abc import Iterable
from functools import cache

from hydratune.config.schema import Config
from hydratune.errors import UserError
from hydratune.pretrained.weights import weight_checksums
from hydratune.runs.folder import FINISHED
from hydratune.sweeps.job import Job

WAY_OUT = "Restore them, or choose another hydra.sweep.dir."


def _has_trained(job: Job) -> bool:
    """Not so a job that failed on damaged weights, which may be mended and tried again."""
    return job.folder.record.exists() and (job.status in FINISHED or job.folder.checkpoints.exists())


class Inputs:
    def __init__(self, earlier: Iterable[Job]) -> None:
        self.weights_of = cache(weight_checksums)
        self._trained = [job for job in earlier if _has_trained(job)]
        self._checked_data: set[str] = set()

    def check_unchanged(self, config: Config) -> None:
        """Against every earlier job with the same data or model, whether or not it is asked for again."""
        self._check_weights(config.model.name)
        if repr(config.data) not in self._checked_data:
            self._checked_data.add(repr(config.data))
            self._check_rows(config)

    def _check_weights(self, name: str | None) -> None:
        if not (weights := self.weights_of(name)):
            return
        for job in self._trained:
            if job.config.model.name == name and job.weights and job.weights != weights:
                raise UserError(f"The weights in {name} have changed since {job.folder.path} was trained. {WAY_OUT}")

    def _check_rows(self, config: Config) -> None:
        """An unfinished job checks its own as it resumes."""
        finished = [job for job in self._trained if job.config.data == config.data and job.status in FINISHED]
        if not finished:
            return
        from hydratune.training.dataset import read_splits

        fingerprints = read_splits(config.data).fingerprints
        for job in finished:
            if job.folder.read().fingerprints != fingerprints:
                raise UserError(
                    f"The rows at {config.data.path} have changed since {job.folder.path} was trained. {WAY_OUT}"
                )
