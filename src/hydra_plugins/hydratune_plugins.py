"""hydratune's sweepers and launcher. Hydra imports this for every application, so the work is imported on use."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from hydra_plugins.hydra_submitit_launcher import submitit_launcher
from omegaconf import DictConfig, open_dict


class GridSweeper(Sweeper):
    def __init__(self, **_: Any) -> None:
        """The settings are read from the config that `setup` is given."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)
        self.parts = (hydra_context, config, launcher)

    def sweep(self, arguments: list[str]) -> None:
        from hydratune.sweeps.grid import run_grid
        from hydratune.sweeps.sweep import Sweep

        run_grid(Sweep(*self.parts, arguments))


class OptunaSweeper(GridSweeper):
    def sweep(self, arguments: list[str]) -> None:
        from hydratune.sweeps.search import Search
        from hydratune.sweeps.sweep import Sweep

        Search(Sweep(*self.parts, arguments)).run()


class SlurmLauncher(submitit_launcher.SlurmLauncher):
    """Unlike its base, it takes its resources from each job's `hardware`, and a failure on any rank fails the job."""

    @property
    def is_dry_run(self) -> bool:
        return self.params["dry_run"]

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        from hydratune.runs.folder import RunFolder
        from hydratune.sweeps.cluster import Submission, run_on_cluster
        from hydratune.sweeps.sweep import compose_point

        submissions = []
        for number, overrides in enumerate(job_overrides, initial_job_idx):
            point = compose_point(self.hydra_context, self.config, overrides)
            with open_dict(point.composed):
                point.composed.hydra.job.num = number
            folder = RunFolder(Path(point.composed.hydra.sweep.dir, str(point.composed.hydra.sweep.subdir)))
            arguments = (list(overrides), "hydra.sweep.dir", number, f"job_id_for_{number}", Singleton.get_state())
            submissions.append(Submission(folder, point.config.hardware, arguments))
        run_on_cluster(self, submissions, self.params)
        return [_returned(each.folder.read_result()) for each in submissions]

    def __call__(self, *arguments: Any) -> None:
        """One task of a job. Its exit code tells SLURM how it went, and its folder tells the sweep."""
        from hydratune.cli import INTERRUPTED
        from hydratune.errors import UserError

        try:
            _ = super().__call__(*arguments).return_value
        except UserError:
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)


def _returned(result: dict[str, Any]) -> JobReturn:
    if result.get("status") == "completed":
        return JobReturn(status=JobStatus.COMPLETED, _return_value=result["valid"][result["metric"]])
    return JobReturn(status=JobStatus.FAILED, _return_value=RuntimeError(result.get("error")))
