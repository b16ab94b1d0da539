"""One rank's part in a run: train from the latest checkpoint, then score, export and report."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from hydratune.backends.pytorch.models import export
from hydratune.data.feed import Step
from hydratune.errors import first_line
from hydratune.launching.interrupts import Interrupts
from hydratune.reporting.reporter import Reporter, read_events, reporting
from hydratune.reporting.run_page import write_run_page
from hydratune.runs.checkpoints import Checkpoints, Progress
from hydratune.runs.folder import RunFolder
from hydratune.storage import remove, write_record
from hydratune.strategy import Backend, Ranks, Strategy
from hydratune.tasks.base import Metrics
from hydratune.training.evaluation import Evaluator
from hydratune.training.hub import Publisher
from hydratune.training.loop import Loop, is_finished
from hydratune.training.plan import Plan
from hydratune.training.result import describe_run
from hydratune.training.scored import SavedScored, Scored

log = logging.getLogger(__name__)

type Pruner = Callable[[int, float], bool]  # from an evaluation's number and score to whether to give the run up


class Session:
    def __init__(
        self, plan: Plan, folder: RunFolder, backend: Backend, strategy: Strategy, ranks: Ranks, pruner: Pruner | None
    ) -> None:
        self.plan, self.folder, self.backend, self.strategy, self.ranks = plan, folder, backend, strategy, ranks
        self.config, self.pruner, self.is_pruned = plan.config, pruner, False
        self.seconds: dict[str, float] = defaultdict(float)
        self.checkpoints = Checkpoints(folder.checkpoints, self.config.trainer.keep, ranks)
        self.progress = self.checkpoints.latest()
        self.reporter, self.evaluator = Reporter(), Evaluator(plan.dataset, strategy, ranks)
        self.publisher = Publisher(self.config) if self.config.hub.repo and ranks.is_main else None

    def run(self, interrupts: Interrupts) -> dict[str, Any]:
        result = self._run_to_result(interrupts)
        if self.publisher:  # after the result is written, so that nothing here can undo it
            self.publisher.conclude(self.folder.model, result)
        return result

    def _run_to_result(self, interrupts: Interrupts) -> dict[str, Any]:
        try:
            with ExitStack() as stack:
                if self.ranks.is_main:
                    outputs = reporting(self.folder, self.config, self.plan.total_steps, self.progress)
                    self.reporter = stack.enter_context(outputs)
                if not self._is_finished():
                    self._train(interrupts)
                if self._is_finished():
                    return self._finish()
                return self._conclude("pruned" if self.is_pruned else "interrupted")
        except (KeyboardInterrupt, Exception) as error:
            rank = f" (rank {self.ranks.rank})" * (self.ranks.size > 1)
            failure = {"error": first_line(error) + rank} if isinstance(error, Exception) else {}
            result = self._result("failed" if failure else "interrupted", [self.strategy.describe()]) | failure
            with suppress(OSError):  # a full disk may be the very failure
                self.folder.record_stop(result)
            raise

    def _is_finished(self) -> bool:
        return is_finished(self.config.trainer, self.plan.total_steps, self.progress)

    def _train(self, interrupts: Interrupts) -> None:
        plan, progress, config = self.plan, self.progress, self.config
        if progress.step:
            log.info("Resuming after step %d of %d.", progress.step, plan.total_steps)
            self.strategy.load(self.checkpoints.path(progress.step), with_optimizer=True)
        with interrupts.deferred(), ExitStack() as stack:
            stack.callback(self.checkpoints.wait)
            steps: Iterator[Step] = plan.dataset.feed.steps(after=progress.step)
            if config.profiler.enabled:
                window = self.backend.profiled(
                    steps, plan.total_steps - progress.step, config.profiler, self.folder.profile, self.ranks
                )
                steps = stack.enter_context(closing(window))

            def vote() -> bool:
                return any(self.ranks.gather(bool(interrupts.received) or self.is_pruned))

            validate = partial(self._validate, vote)
            loop = Loop(
                config.trainer, plan.total_steps, plan.goal, self.strategy, validate, self._save, vote, self.reporter
            )
            loop.run(steps, progress)
        self.is_pruned = self.ranks.gather(self.is_pruned)[0]  # and the first rank has committed the last checkpoint

    def _validate(self, should_stop: Callable[[], bool]) -> Metrics | None:
        started = time.monotonic()
        metrics = self.evaluator.measure("valid", Scored(), self.reporter, should_stop)
        if metrics and self.ranks.is_main and math.isfinite(metrics["loss"]):
            metrics |= self.evaluator.samples(self.config.trainer.samples)
            if self.pruner:  # the next vote tells the other ranks
                done = sum(event["split"] == "valid" for event in read_events(self.folder.metrics))
                self.is_pruned = self.pruner(done + 1, metrics[self.plan.goal.metric])
        self.progress.validating_seconds += time.monotonic() - started
        return metrics

    def _save(self, progress: Progress) -> None:
        started = time.monotonic()
        self.checkpoints.save(self.strategy.save, progress)
        progress.saving_seconds += (waited := time.monotonic() - started)
        progress.seconds += waited
        if self.publisher and self.config.hub.every_save and not self._is_finished():
            self.checkpoints.wait()
            write = partial(export, self.plan.blueprint, self.checkpoints.path(progress.step))
            scores = {"valid": progress.best} if progress.best_step == progress.step else {}
            self.publisher.push(write, progress.step, scores, final=False)

    def _finish(self) -> dict[str, Any]:
        best_step, test = self.progress.best_step, None
        assert best_step is not None  # the last step is always evaluated
        best = self.checkpoints.with_whole_model(best_step)
        test_scores = best / "test-scores"  # beside the weights that gave them, so that they never outlive those
        if "test" in self.plan.dataset.tokens:
            log.info("Scoring the test split with the best model, from step %d.", best_step)
            scored = SavedScored(test_scores, self.ranks)
            if scored.rows:
                log.info("Resuming after %s test rows.", f"{scored.rows:,}")
            self.seconds["testing"] = scored.earlier_seconds
            with self._timed("testing"):
                self.strategy.load(best, with_optimizer=False)
                test = self.evaluator.measure("test", scored, self.reporter)
            self.reporter.log(best_step, "test", test or {})
        if self.ranks.is_main:
            with self._timed("exporting"):
                export(self.plan.blueprint, best, self.folder.model, self.folder.adapter)
            remove(test_scores)
        return self._conclude("completed", test)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[phase] += time.monotonic() - started

    def _conclude(self, status: str, test: Metrics | None = None) -> dict[str, Any]:
        result = self._result(status, self.ranks.gather(self.strategy.describe()), test)
        if self.ranks.is_main:
            if status != "interrupted":  # a signal leaves no time for it
                self._report(result, test)
            write_record(self.folder.result, result)  # last, since it says that all else is there
        return result

    def _report(self, result: dict[str, Any], test: Metrics | None) -> None:
        self.reporter.concluded(result)
        scored = {"valid": self.progress.best or {}, "test": test or {}}
        write_record(self.folder.diagnosis, {split: of.get("diagnosis") for split, of in scored.items()})
        try:
            write_run_page(self.folder, result)
        except Exception:  # a page is not worth a trained model
            log.warning("Could not write %s.", self.folder.report, exc_info=True)

    def _result(self, status: str, devices: list[dict[str, Any]], test: Metrics | None = None) -> dict[str, Any]:
        return describe_run(self.plan, self.progress, status, test, devices, self.seconds)
