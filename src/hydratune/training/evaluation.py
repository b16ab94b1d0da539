"""Scoring a split during a run: its metrics, and what the report shows beside them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from hydratune.reporting.reporter import Reporter
from hydratune.strategy import Ranks, Strategy
from hydratune.tasks.base import Metrics, Outcomes
from hydratune.tasks.diagnosis import diagnose
from hydratune.tasks.language import LanguageTask
from hydratune.training.dataset import Dataset
from hydratune.training.scored import Scored

SCORE_TOKENS = 32_768  # scored between two looks at whether to stop
SAMPLE_TOKENS, SAMPLE_PROMPT_CHARS = 64, 200


@dataclass
class Evaluator:
    dataset: Dataset
    strategy: Strategy
    ranks: Ranks

    def measure(
        self, split: str, scored: Scored, reporter: Reporter, should_stop: Callable[[], bool] = bool
    ) -> Metrics | None:
        """Score the rows that `scored` lacks. None if it gave up because the run should stop."""
        task, tokens = self.dataset.task, self.dataset.tokens[split]
        size = max(SCORE_TOKENS * self.ranks.size * len(tokens) // len(tokens.ids), 1)
        for rows in tokens.chunks(size, after=scored.rows):
            if should_stop():
                return None
            reporter.scoring(split, scored.rows, len(tokens))
            scored.add(task.outcomes(rows, self.strategy.score(rows)))
        outcomes = Outcomes.join(scored.parts)
        metrics = task.metrics(outcomes)
        if not isinstance(task, LanguageTask) and math.isfinite(metrics["loss"]):
            metrics["diagnosis"] = diagnose(task.kind, task.labels, outcomes, self.dataset.splits.examples[split])
        return metrics

    def samples(self, count: int | None) -> Metrics:
        """A language model's answers to the first validation prompts."""
        task = self.dataset.task
        if not count or not isinstance(task, LanguageTask):
            return {}
        examples = self.dataset.splits.examples["valid"][:count]
        if task.kind == "text":
            examples = [example._replace(text=example.text[:SAMPLE_PROMPT_CHARS]) for example in examples]
        written = task.continuations(examples, partial(self.strategy.generate, max_new_tokens=SAMPLE_TOKENS))
        return {
            "samples": [
                {"prompt": example.text, "generated": text, "expected": example.second or ""}
                for example, text in zip(examples, written, strict=False)
            ]
        }
