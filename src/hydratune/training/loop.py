"""The one training loop. It knows nothing of backends or of how many processes there are."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import SupportsFloat

from hydratune.config.schema import TrainerConfig
from hydratune.data.feed import Step
from hydratune.errors import UserError
from hydratune.reporting.reporter import Reporter
from hydratune.runs.checkpoints import Progress
from hydratune.strategy import Strategy
from hydratune.tasks.base import Goal, Metrics
from hydratune.training.schedule import learning_rate


@dataclass
class Loop:
    trainer: TrainerConfig
    total_steps: int
    goal: Goal
    strategy: Strategy
    validate: Callable[[], Metrics | None]  # None if it gave up because the run should stop
    save: Callable[[Progress], None]
    should_stop: Callable[[], bool]
    reporter: Reporter

    def run(self, steps: Iterable[Step], progress: Progress) -> None:
        """Train until the run is finished or should stop. Either way, it ends on a checkpoint."""
        trainer = self.trainer
        self._started = time.monotonic() - progress.seconds
        self._pending_losses: list[SupportsFloat] = []
        if progress.evaluation_due and self._between_steps(progress, saving=True):
            return
        for step in steps:
            lr = learning_rate(trainer, step.number, self.total_steps)
            self._pending_losses.append(self.strategy.train_step(step, lr))
            progress.step = step.number
            progress.tokens += len(step.batch.ids)
            progress.evaluation_due = step.number == self.total_steps or _is_due(trainer.eval_every, step)
            self.reporter.stepped(progress)

            if progress.evaluation_due or _is_due(trainer.log_every, step):
                _collect_losses(self._pending_losses, progress)
                losses, progress.unlogged_losses = progress.unlogged_losses, []
                values = {"loss": sum(losses) / len(losses), "lr": lr, "tokens": progress.tokens, "epoch": step.epoch}
                self.reporter.log(step.number, "train", values)
            if self._between_steps(progress, saving=_is_due(trainer.save_every, step)):
                return

    def _between_steps(self, progress: Progress, saving: bool) -> bool:
        """Evaluate and save as they are due, and return whether to end here."""
        if progress.evaluation_due and (metrics := self.validate()):
            self._judge(metrics, progress)
        ending = self.should_stop() or is_finished(self.trainer, self.total_steps, progress)
        progress.seconds = time.monotonic() - self._started
        if saving or ending or progress.best_step == progress.step:
            _collect_losses(self._pending_losses, progress)
            self.save(progress)
        return ending

    def _judge(self, metrics: Metrics, progress: Progress) -> None:
        progress.evaluation_due = False
        _check_finite(metrics["loss"], f"The validation loss after step {progress.step}")
        self.reporter.log(progress.step, "valid", metrics)
        if self.goal.is_gain(metrics, progress.best):
            progress.best = {name: value for name, value in metrics.items() if name != "samples"}
            progress.best_step, progress.evaluations_without_gain = progress.step, 0
        else:
            progress.evaluations_without_gain += 1


def is_finished(trainer: TrainerConfig, total_steps: int, progress: Progress) -> bool:
    out_of_patience = progress.evaluations_without_gain >= (trainer.patience or math.inf)
    return out_of_patience or (progress.step >= total_steps and not progress.evaluation_due)


def _is_due(every: int | str | None, step: Step) -> bool:
    return step.number % every == 0 if isinstance(every, int) else every == "epoch" and step.ends_epoch


def _collect_losses(pending: list[SupportsFloat], progress: Progress) -> None:
    """Reading a loss waits for the device, so it is put off until something is logged or saved."""
    for number, loss in enumerate(map(float, pending), progress.step - len(pending) + 1):
        _check_finite(loss, f"The loss or gradient of step {number}")
        progress.unlogged_losses.append(loss)
    pending.clear()


def _check_finite(value: float, subject: str) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"{subject} is {value}, so training stopped and nothing later was saved. Lower trainer.lr, "
            "or resume from the last checkpoint with hardware.precision=fp32."
        )
