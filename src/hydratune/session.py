"""One rank's part in a run: train from the latest checkpoint, then score, export and report."""

import logging
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from importlib.metadata import version
from typing import Any

from hydratune.backends.pytorch.models import export
from hydratune.backends.pytorch.profiler import profiled
from hydratune.checkpoints import Checkpoints, Progress
from hydratune.data.feed import Step
from hydratune.data.tokens import Tokens
from hydratune.errors import first_line
from hydratune.hub import Publisher
from hydratune.interrupts import stop_requests, stopping_at_once
from hydratune.loop import Loop, is_finished
from hydratune.plan import Plan
from hydratune.reporting.reporter import Reporter, reporting
from hydratune.run_folder import RunFolder
from hydratune.storage import FORMAT_VERSION, write_record
from hydratune.strategy import Ranks, Strategy
from hydratune.tasks.base import Metrics
from hydratune.tasks.language import LanguageTask

log = logging.getLogger(__name__)

SCORE_TOKENS = 32_768  # scored between two looks at whether to stop
SAMPLE_TOKENS, SAMPLE_PROMPT_CHARS = 64, 200
LIBRARIES = ("hydratune", "torch", "transformers", "tokenizers", "datasets", "peft", "numpy")


class Session:
    def __init__(self, plan: Plan, folder: RunFolder, strategy: Strategy, ranks: Ranks) -> None:
        self.plan, self.folder, self.strategy, self.ranks = plan, folder, strategy, ranks
        self.config = plan.config
        self.checkpoints = Checkpoints(folder.checkpoints, self.config.trainer.keep, ranks)
        self.progress = self.checkpoints.latest()
        self.reporter = Reporter()
        self.publisher = Publisher(self.config) if self.config.hub.repo and ranks.is_main else None

    def run(self) -> dict[str, Any]:
        result = self._run_to_result()
        if self.publisher:  # after the result is written, so that nothing here can undo it
            with closing(self.publisher):
                if result["status"] == "completed":
                    self.publisher.push_result(self.folder.model, result)
        return result

    def _run_to_result(self) -> dict[str, Any]:
        try:
            with stopping_at_once(), ExitStack() as stack:
                if self.ranks.is_main:
                    outputs = reporting(self.folder, self.config, self.plan.total_steps, self.progress)
                    self.reporter = stack.enter_context(outputs)
                if not self._is_finished():
                    self._train()
                return self._finish() if self._is_finished() else self._conclude("interrupted")
        except KeyboardInterrupt:
            self._write_result("interrupted", [self.strategy.describe()])
            raise
        except Exception as error:
            self._write_result("failed", [self.strategy.describe()], error=first_line(error))
            raise

    def _is_finished(self) -> bool:
        return is_finished(self.config.trainer, self.plan.total_steps, self.progress)

    def _train(self) -> None:
        plan, progress, config = self.plan, self.progress, self.config
        if progress.step:
            log.info("Resuming after step %d of %d.", progress.step, plan.total_steps)
            self.strategy.load(self.checkpoints.path(progress.step), with_optimizer=True)
        with stop_requests() as signalled, ExitStack() as stack:
            stack.callback(self.checkpoints.wait)
            steps: Iterator[Step] = plan.dataset.feed.steps(after=progress.step)
            if config.profiler.enabled:
                window = profiled(
                    steps, plan.total_steps - progress.step, config.profiler, self.folder.profile, self.ranks
                )
                steps = stack.enter_context(closing(window))

            def vote() -> bool:
                return any(self.ranks.gather(signalled()))

            validate = partial(self._validate, vote)
            loop = Loop(
                config.trainer, plan.total_steps, plan.goal, self.strategy, validate, self._save, vote, self.reporter
            )
            loop.run(steps, progress)
        self.ranks.gather(None)  # the first rank has committed the last checkpoint

    def _measure(self, split: str, should_stop: Callable[[], bool] = bool) -> Metrics | None:
        tokens = self.plan.dataset.tokens[split]
        size = max(SCORE_TOKENS * self.ranks.size * len(tokens) // len(tokens.ids), 1)

        def chunks() -> Iterator[Tokens]:
            for index, rows in enumerate(tokens.chunks(size)):
                if should_stop():
                    raise InterruptedError
                self.reporter.scoring(split, index * size, len(tokens))
                yield rows

        try:
            return self.plan.dataset.task.measure(chunks(), self.strategy.score)
        except InterruptedError:
            return None

    def _validate(self, should_stop: Callable[[], bool]) -> Metrics | None:
        task, count = self.plan.dataset.task, self.config.trainer.samples
        metrics = self._measure("valid", should_stop)
        if metrics and isinstance(task, LanguageTask) and count and self.ranks.is_main:
            examples = self.plan.dataset.splits.examples["valid"][:count]
            if task.kind == "text":
                examples = [example._replace(text=example.text[:SAMPLE_PROMPT_CHARS]) for example in examples]
            written = task.continuations(examples, partial(self.strategy.generate, max_new_tokens=SAMPLE_TOKENS))
            metrics["samples"] = [
                {"prompt": example.text, "generated": text, "expected": example.second or ""}
                for example, text in zip(examples, written, strict=False)
            ]
        return metrics

    def _save(self, progress: Progress) -> None:
        started = time.monotonic()
        self.checkpoints.save(self.strategy.save, progress)
        progress.saving_seconds += time.monotonic() - started
        if self.publisher and self.config.hub.every_save and not self._is_finished():
            self.checkpoints.wait()
            write = partial(export, self.plan.blueprint, self.checkpoints.path(progress.step))
            scores = {"valid": progress.best} if progress.best_step == progress.step else {}
            self.publisher.push(write, progress.step, scores, final=False)

    def _finish(self) -> dict[str, Any]:
        best_step, test = self.progress.best_step, None
        assert best_step is not None  # the last step is always evaluated
        best = self.checkpoints.path(best_step)
        if "test" in self.plan.dataset.tokens:
            log.info("Scoring the test split with the best model, from step %d.", best_step)
            self.strategy.load(best, with_optimizer=False)
            test = self._measure("test")
            self.reporter.log(best_step, "test", test or {})
        if self.ranks.is_main:
            export(self.plan.blueprint, best, self.folder.model, self.folder.adapter)
        return self._conclude("completed", test)

    def _conclude(self, status: str, test: Metrics | None = None) -> dict[str, Any]:
        return self._write_result(status, self.ranks.gather(self.strategy.describe()), test=test)

    def _write_result(self, status: str, devices: list[dict[str, Any]], **details: Any) -> dict[str, Any]:
        progress, plan = self.progress, self.plan
        result = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "steps": progress.step,
            "best_step": progress.best_step,
            "metric": plan.goal.metric,
            "maximize": plan.goal.maximize,
            "valid": progress.best,
            "test": None,
            **details,
            "data": plan.dataset.splits.summary(),
            "model": {"name": self.config.model.name, "revision": plan.dataset.base.revision},
            "tokens": progress.tokens,
            "train_seconds": round(progress.seconds, 2),
            "saving_seconds": round(progress.saving_seconds, 2),
            "devices": devices,
            "versions": {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
        }
        if self.ranks.is_main:
            write_record(self.folder.result, result)
        return result
