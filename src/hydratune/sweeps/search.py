"""`hydra/sweeper=optuna`: TPE proposes settings, and weak trials are stopped early."""

import logging
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.types import Override

from hydratune.config.resuming import INCIDENTAL_KEYS, recipe
from hydratune.config.schema import Config
from hydratune.errors import UserError
from hydratune.runs.folder import FINISHED
from hydratune.sweeps.grid import options_of
from hydratune.sweeps.job import Job
from hydratune.sweeps.study import open_study, optuna, reopened
from hydratune.sweeps.sweep import MAX_JOBS, Point, Sweep, check_own_repos

log = logging.getLogger(__name__)

distributions, TrialState = optuna.distributions, optuna.trial.TrialState
LEAST = {"n_trials": 1, "n_jobs": 1, "random_trials": 0, "seed": 0, "first_pruning": 1, "reduction": 2}


class Search:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.settings = sweep, sweep.settings
        for key, least in LEAST.items():
            if type(self.settings[key]) is not int or self.settings[key] < least:
                raise UserError(f"hydra.sweeper.{key} must be a whole number of at least {least}.")
        if self.settings.n_trials > MAX_JOBS:
            raise UserError(f"hydra.sweeper.n_trials must be at most {MAX_JOBS:,}.")
        self.arguments = {override.get_key_element(): override for override in sweep.parsed_arguments()}
        self.space = {key: _distribution(each) for key, each in self.arguments.items() if each.is_sweep_override()}
        if not self.space:
            raise UserError("A search needs something to vary, as in 'trainer.lr=tag(log,interval(1e-5,1e-3))'.")
        if self.space.keys() & {"seed", "data.seed"}:
            raise UserError(
                "A search over seeds would pick the luckiest. Search on one, then sweep the best over more."
            )
        # Every choice, and both ends of every range.
        corner = {key: _extremes(each)[0] for key, each in self.space.items()}
        others = [corner | {key: value} for key, each in self.space.items() for value in _extremes(each)[1:]]
        points = [self._point(values) for values in (corner, *others)]
        check_own_repos(points)
        self.corner = points[0].config

    def run(self) -> None:
        with self.sweep.running():
            self._open_study()
            unfinished = [trial.number for trial in self.study.get_trials(states=[TrialState.RUNNING])]
            if self.sweep.is_dry_run:
                self._launch([self.study.ask() for _ in range(self.settings.n_jobs)])
                return
            self._run_trials([reopened(self.study, number) for number in unfinished])
            while (left := self.settings.n_trials - len(self.study.trials)) > 0:
                self._run_trials([self.study.ask() for _ in range(min(left, self.settings.n_jobs))])

    def _open_study(self) -> None:
        self.goal = _goal(self.corner)
        self.study = open_study(None if self.sweep.is_dry_run else self.sweep.folder, self.goal[1])
        subject = repr([sorted(self.space.items()), recipe(self.corner)])
        if self.study.user_attrs.get("subject", subject) != subject:
            raise UserError(
                f"{self.sweep.folder} holds a search over other ranges or settings. Choose another hydra.sweep.dir."
            )
        self.study.set_user_attr("subject", subject)

    def _point(self, values: dict[str, Any]) -> Point:
        return self.sweep.point(
            [f"{key}={values[key]}" if key in values else str(each.input_line) for key, each in self.arguments.items()]
        )

    def _proposal(self, trial: optuna.Trial) -> dict[str, Any]:
        """A trial that has its values keeps them. Each has a seed of its own, so a resumed search proposes the same."""
        self.study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=self.settings.random_trials,
            constant_liar=True,
            seed=(self.settings.seed * MAX_JOBS + trial.number) % 2**32,
        )
        return {key: _suggest(trial, key, distribution) for key, distribution in self.space.items()}

    def _checked_point(self, trial: optuna.Trial) -> Point | None:
        """Values that are each right may still not go together."""
        try:
            return self._point(self._proposal(trial))
        except UserError as error:
            log.warning("Trial %d is left out: %s", trial.number + 1, error)
            self.study.tell(trial.number, state=TrialState.FAIL)
            return None

    def _launch(self, trials: list[optuna.Trial]) -> list[tuple[optuna.Trial, Job]]:
        proposed = [(trial, point) for trial in trials if (point := self._checked_point(trial))]
        trials, points = [trial for trial, _ in proposed], [point for _, point in proposed]
        loosely = not any(f"{key}.".startswith(INCIDENTAL_KEYS) for key in self.space)
        jobs = self.sweep.place(points, self.settings.keep_checkpoints, loosely)
        if self.settings.prune:
            shared = {"first": self.settings.first_pruning, "reduction": self.settings.reduction}
            shared |= {"folder": str(self.sweep.folder), "maximize": self.goal[1]}
            jobs = [replace(job, pruning=shared | {"trial": t.number}) for job, t in zip(jobs, trials, strict=True)]
        self.sweep.launch(points, jobs)
        return list(zip(trials, jobs, strict=True))

    def _run_trials(self, trials: list[optuna.Trial]) -> None:
        for trial, job in self._launch(trials):
            result = job.folder.read_result()
            if job.status not in (*FINISHED, "failed"):
                raise UserError(f"{job.folder.path} was stopped. Repeat the command to go on with the search.")
            log.info("Trial %d of %d: %s.", trial.number + 1, self.settings.n_trials, job.status)
            if job.status == "failed":
                continue  # it stays open, so TPE counts it as bad and the next start tries it again
            if (result["metric"], result["maximize"]) != self.goal:
                raise UserError("The trials of a search must share their task and trainer.metric.")
            if job.status == "pruned":
                self.study.tell(trial.number, state=TrialState.PRUNED)
            else:
                self.study.tell(trial.number, result["valid"][result["metric"]])


def _goal(config: Config) -> tuple[str, bool]:
    """The study must know its direction before any trial has run, and the default metric depends on the labels."""
    from hydratune.tasks.catalog import TASKS
    from hydratune.training.dataset import read_splits
    from hydratune.training.plan import goal_of

    goal = goal_of(config.trainer, TASKS[read_splits(config.data).labels.task].main_metric)
    return goal.metric, goal.maximize


def _distribution(override: Override) -> Any:
    sweep: Any = override.value()
    on_log_scale = "log" in sweep.tags
    try:
        if override.is_interval_sweep():
            kind = distributions.IntDistribution if isinstance(sweep.start, int) else distributions.FloatDistribution
            return kind(sweep.start, sweep.end, log=on_log_scale)
        if override.is_range_sweep() and all(isinstance(n, int) for n in (sweep.start, sweep.stop, sweep.step)):
            values = range(sweep.start, sweep.stop, sweep.step)  # as in a grid, the end is left out
            low, high = sorted([values[0], values[-1]])
            return distributions.IntDistribution(low, high, log=on_log_scale, step=abs(values.step))
    except (ValueError, IndexError) as error:
        raise UserError(f"Cannot search {override.input_line}: {error}") from error
    return distributions.CategoricalDistribution([option.partition("=")[2] for option in options_of(override)])


def _extremes(distribution: Any) -> list[Any]:
    return list(getattr(distribution, "choices", None) or (distribution.low, distribution.high))


def _suggest(trial: optuna.Trial, key: str, distribution: Any) -> Any:
    if isinstance(distribution, distributions.CategoricalDistribution):
        return trial.suggest_categorical(key, distribution.choices)
    suggest: Any = trial.suggest_int if isinstance(distribution, distributions.IntDistribution) else trial.suggest_float
    return suggest(key, distribution.low, distribution.high, step=distribution.step, log=distribution.log)
