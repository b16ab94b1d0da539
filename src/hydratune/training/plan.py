"""What a run will do, settled and checked before any weights load."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hydratune.config.schema import Config, TrainerConfig
from hydratune.errors import UserError, suggest
from hydratune.pretrained.base import Base, frozen_checksums
from hydratune.runs.folder import RunFolder, RunRecord
from hydratune.strategy import Blueprint, Objective
from hydratune.tasks.base import Goal, Task
from hydratune.tasks.labelled import LabelledTask
from hydratune.tasks.language import LanguageTask
from hydratune.training.dataset import Dataset, prepare, read_splits

log = logging.getLogger(__name__)

LOWER_IS_BETTER = ("loss", "perplexity", "mse", "mae", "rmse")


@dataclass
class Plan:
    config: Config
    dataset: Dataset
    blueprint: Blueprint
    objective: Objective
    goal: Goal
    total_steps: int

    def record(self) -> RunRecord:
        splits = self.dataset.splits
        return RunRecord(
            self.config,
            splits.labels.task,
            splits.labels.names,
            splits.fingerprints,
            self.dataset.base.revision,
            self.total_steps,
        )


def make_plan(config: Config, folder: RunFolder) -> Plan:
    splits, stored = read_splits(config.data), folder.read() if config.resume else None
    for note in splits.notes():
        log.warning("%s", note)
    if stored:
        _check_same_data(stored, splits.fingerprints, splits.labels.names, folder.path)
    base = Base.load(folder.base, stored.model_revision) if stored and folder.base.exists() else None
    dataset = prepare(config, splits, base)
    if base is None:
        dataset.base.checksums = frozen_checksums(config.model)

    trainer = config.trainer
    if not trainer.max_steps and splits.stream and splits.streamed_rows is None:
        raise UserError(
            "A stream from the hub has no known length, so trainer.epochs cannot end it. Set trainer.max_steps."
        )
    total_steps = trainer.max_steps or (trainer.epochs or 1) * dataset.feed.steps_per_epoch()
    if stored and total_steps < stored.total_steps:
        raise UserError(
            f"Cannot resume {folder.path} as a shorter run: trainer.epochs and trainer.max_steps gave "
            f"{stored.total_steps:,} steps and now give {total_steps:,}."
        )
    blueprint = blueprint_of(config, dataset.base, dataset.task)
    return Plan(config, dataset, blueprint, _objective(config, dataset), _tried_goal(config, dataset), total_steps)


def blueprint_of(config: Config, base: Base, task: Task) -> Blueprint:
    return Blueprint(config.model, base, config.seed, task.end_id if isinstance(task, LanguageTask) else None)


def _check_same_data(stored: RunRecord, fingerprints: dict[str, str], labels: list[str], folder: Path) -> None:
    changed = [
        f"the {split} rows"
        for split in stored.fingerprints | fingerprints
        if stored.fingerprints.get(split) != fingerprints.get(split)
    ]
    if changed := changed + ["the labels"] * (labels != stored.labels):
        raise UserError(
            f"Cannot resume {folder} with changed data: {' and '.join(changed)} differ from those it read from "
            f"{stored.config.data.path}. Point data.path at the same rows, or start a new run."
        )


def _objective(config: Config, dataset: Dataset) -> Objective:
    trainer, task, weights = config.trainer, dataset.task, None
    if trainer.label_smoothing and not task.labels:
        raise UserError(f"trainer.label_smoothing needs classes, and the labels were read as {task.kind}.")
    if trainer.class_weights and isinstance(task, LabelledTask):
        targets = np.asarray(dataset.tokens["train"].targets)
        if config.data.per_class:  # balance what an epoch shows, not what the file holds
            targets = np.repeat(
                np.arange(len(task.labels)),
                np.bincount(targets, minlength=len(task.labels)).clip(0, config.data.per_class),
            )
        weights = task.class_weights(trainer.class_weights, targets)
    return Objective(task.kind, weights, trainer.label_smoothing)


def _tried_goal(config: Config, dataset: Dataset) -> Goal:
    """Measures made-up scores, so that an unknown or broken metric fails now and not after an epoch."""
    task, trainer = dataset.task, config.trainer
    rng, rows = np.random.default_rng(0), next(dataset.tokens["valid"].chunks(256))
    trial = task.measure([rows], lambda rows: rng.normal(size=(len(rows), len(task.labels) or 1)))
    goal, known = goal_of(trainer, task.main_metric), [name for name in trial if isinstance(trial[name], float)]
    if goal.metric not in known:
        raise UserError(f"trainer.metric={goal.metric} is not a metric of this task. {suggest(goal.metric, known)}")
    return goal


def goal_of(trainer: TrainerConfig, main_metric: str) -> Goal:
    metric = trainer.metric or main_metric
    return Goal(metric, metric not in LOWER_IS_BETTER if trainer.maximize is None else trainer.maximize)
