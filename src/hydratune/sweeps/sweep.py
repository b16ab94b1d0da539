"""What a grid and a search share: checking jobs, finding their folders, launching them and ending in a report."""

import copy
import logging
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import configure_log
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from hydratune.config.composition import overridden_keys, plain_errors, resolve
from hydratune.config.overrides import value_text
from hydratune.config.resuming import recipe, with_absolute_paths
from hydratune.config.schema import Config, flatten
from hydratune.errors import UserError
from hydratune.launching import slurm
from hydratune.launching.placement import launched_placement
from hydratune.runs.folder import FINISHED, RunFolder
from hydratune.settings import settled
from hydratune.storage import locked
from hydratune.sweeps.inputs import Inputs
from hydratune.sweeps.job import Job, find_jobs

log = logging.getLogger(__name__)

MAX_JOBS = 10_000


@dataclass
class Point:
    """A job before it has a folder."""

    overrides: list[str]
    config: Config
    composed: DictConfig


def compose_point(context: HydraContext, master: DictConfig, overrides: Sequence[str]) -> Point:
    with plain_errors():
        composed = context.config_loader.load_sweep_config(master, list(overrides))
        HydraConfig.instance().set_config(copy.deepcopy(composed))  # for ${hydra:...}
        task = copy.deepcopy(composed)
        with open_dict(task):
            del task["hydra"]
        config = settled(resolve(task), overridden_keys(overrides), master.hydra.job.config_name)
    return Point(list(overrides), with_absolute_paths(config), composed)


def check_own_repos(points: Iterable[Point]) -> None:
    """Or the hub would show whichever job ended last."""
    owners: dict[str, Config] = {}
    for point in points:
        if (repo := point.config.hub.repo) and (owner := owners.setdefault(repo, point.config)) != point.config:
            one, other = flatten(owner), flatten(point.config)
            keys = [key for key in one if one[key] != other.get(key) and isinstance(one[key], int | float)]
            raise UserError(
                f"Several jobs would push to hub.repo={repo}, each over the last. Leave it out, and push the best "
                f"afterwards with resume=DIR hub.repo={repo}."
                + (f" Or tell them apart, as by adding -${{{keys[0]}}} to it." if keys else "")
            )


class Sweep:
    def __init__(self, context: HydraContext, master: DictConfig, launcher: Any, arguments: list[str]) -> None:
        if launched_placement():
            raise UserError("A sweep starts its own processes. Run it without srun or torchrun; see docs/slurm.md.")
        self.context, self.master, self.launcher, self.settings = context, master, launcher, master.hydra.sweeper
        self.arguments = [*(f"{key}={value}" for key, value in (self.settings.params or {}).items()), *arguments]
        self.folder = Path(master.hydra.sweep.dir).expanduser().absolute()
        self.folder = slurm.folder_before_restart(self.folder, repr(self.arguments)) or self.folder
        master.hydra.sweep.dir = str(self.folder).replace("${", r"\${")
        self.is_dry_run = getattr(launcher, "is_dry_run", False)
        self.jobs = {job.folder.path: job for job in find_jobs(self.folder)}
        self.requested: dict[Path, Job] = {}
        self.inputs = Inputs(self.jobs.values())

    def parsed_arguments(self) -> list[Override]:
        return OverridesParser.create(config_loader=self.context.config_loader).parse_overrides(self.arguments)

    def point(self, overrides: Sequence[str]) -> Point:
        try:
            return compose_point(self.context, self.master, overrides)
        except UserError as error:
            raise UserError(f"{error} (In the job {shlex.join(overrides)}; it was not started.)") from error

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the folder, then report. It fails if any job that was asked for has not finished."""
        if self.is_dry_run:
            yield
            return
        if RunFolder(self.folder).record.exists():
            raise UserError(f"{self.folder} holds a run, not a sweep. Choose another hydra.sweep.dir.")
        again = f"Repeat the command with hydra.sweep.dir={shlex.quote(str(self.folder))}"
        with locked(self.folder, "sweep"):
            slurm.mark(self.folder, repr(self.arguments))
            log.info("Sweep: %s", self.folder)
            try:
                yield
            except KeyboardInterrupt:
                log.warning("Stopped. %s to go on.", again)
                raise
            from hydratune.sweeps.report import report

            report(self.folder)
        if unfinished := [job for job in self.requested.values() if job.status not in FINISHED]:
            raise UserError(f"{len(unfinished)} of {len(self.requested)} jobs did not finish. {again} to retry them.")

    def place(self, points: list[Point], keep_checkpoints: bool, loosely: bool) -> list[Job]:
        """Each point's job: one with the same settings, or `loosely` with the same recipe, or else a new one."""
        exact = {repr(job.config): job for job in self.jobs.values()}
        taken = {exact[key].folder.path for point in points if (key := repr(point.config)) in exact}
        spare: dict[str, list[Job]] = {}
        for job in self.jobs.values():
            if loosely and job.folder.path not in taken and not job.config.resume:
                spare.setdefault(repr(recipe(job.config)), []).append(job)
        for point in points:
            if (key := repr(point.config)) not in exact:
                alike = [] if point.config.resume else spare.get(repr(recipe(point.config)))
                exact[key] = alike.pop(0) if alike else self._new_job(point)
        return [
            replace(exact[repr(point.config)], config=point.config, keep_checkpoints=keep_checkpoints)
            for point in points
        ]

    def launch(self, points: list[Point], jobs: list[Job]) -> None:
        due = {}
        for point, job in zip(points, jobs, strict=True):
            self.requested[job.folder.path] = job
            if not job.config.resume:
                self.inputs.check_unchanged(job.config)
            if job.status in FINISHED and not job.config.resume:
                if not self.is_dry_run:
                    Job.read(job.folder.path).tidy()  # it may have been stopped just before
            else:
                due[job.folder.path] = (point, job)
        if finished := len({job.folder.path for job in jobs}) - len(due):
            log.info("%d finished before, %d to run.", finished, len(due))
        batch = []
        for point, job in due.values():
            if not self.is_dry_run:
                job.weights = self.inputs.weights_of(job.config.model.name)
                job.write()
                job.folder.clear_failure()  # or one that never starts would show its old error
            place = {"dir": self.folder, "subdir": job.folder.path.relative_to(self.folder)}
            batch.append([*point.overrides, *(f"hydra.sweep.{k}={value_text(str(v))}" for k, v in place.items())])
        if batch:
            self.launcher.launch(batch, initial_job_idx=len(self.requested) - len(batch))
            configure_log(self.master.hydra.hydra_logging, self.master.hydra.verbose)

    def _new_job(self, point: Point) -> Job:
        """Its folder is Hydra's `sweep.subdir`, with a number that no earlier job has."""
        for number in count(len(self.jobs)):
            with open_dict(point.composed):
                point.composed.hydra.job.num = point.composed.hydra.job.id = number
            name = str(point.composed.hydra.sweep.subdir)
            for path in (self.folder / name, self.folder / f"{name}-{number}"):
                if path not in self.jobs and not path.exists():
                    return self.jobs.setdefault(path, Job(RunFolder(path), point.config))
        raise AssertionError
