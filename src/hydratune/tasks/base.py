"""What every task provides."""

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hydratune.config.schema import DataConfig
from hydratune.data.examples import Example
from hydratune.data.tokens import Tokens
from hydratune.errors import UserError, first_line

type Metrics = dict[str, Any]
type ExtraMetric = Callable[..., Metrics]  # takes predictions= and references=

TOKENIZE_ROWS = 2_048
ENCODING_VERSION = 1  # raise it when a change here gives other tokens for the same text, to retire cached ones


class Outcomes(NamedTuple):
    """One entry for each example: all that the metrics need, and far smaller than its logits."""

    loss: np.ndarray
    predicted: np.ndarray
    expected: np.ndarray
    confidence: np.ndarray  # the probability that a classifier gives to its own answer

    @classmethod
    def join(cls, parts: Iterable["Outcomes"]) -> "Outcomes":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Goal:
    """The validation metric that picks the best model."""

    metric: str
    maximize: bool

    def is_gain(self, metrics: Metrics, best: Metrics | None) -> bool:
        """A lower loss breaks ties, which are common while F1 or accuracy is still stuck at its floor."""

        def merit(of: Metrics) -> tuple[float, float]:
            score = of[self.metric] if self.maximize else -of[self.metric]
            return (-math.inf if math.isnan(score) else score), -of["loss"]  # nothing compares as greater than NaN

        return best is None or merit(metrics) > merit(best)


@dataclass
class Task(ABC):
    tokenizer: Any
    data: DataConfig
    labels: list[str]
    extra_metrics: Sequence[ExtraMetric] = ()

    kind: ClassVar[str]
    main_metric: ClassVar[str]

    @property
    def max_length(self) -> int:
        return self.tokenizer.model_max_length

    @abstractmethod
    def _tokenize(self, examples: Sequence[Example], max_length: int) -> Tokens: ...

    @abstractmethod
    def targets(self, examples: Sequence[Example]) -> np.ndarray | None: ...

    @abstractmethod
    def outcomes(self, rows: Tokens, scores: np.ndarray) -> Outcomes:
        """Judge a strategy's scores: logits for a classifier, each example's summed loss for a language model."""

    @abstractmethod
    def _metrics(self, outcomes: Outcomes) -> Metrics: ...

    def tokenize(self, examples: Sequence[Example], max_length: int | None = None) -> Tokens:
        parts = batched(examples, TOKENIZE_ROWS)
        return Tokens.join([self._tokenize(part, max_length or self.max_length) for part in parts])

    def encode(self, examples: Sequence[Example]) -> Tokens:
        return replace(self.tokenize(examples), targets=self.targets(examples))

    def measure(self, chunks: Iterable[Tokens], score: Callable[[Tokens], np.ndarray]) -> Metrics:
        """Score every row once, a chunk at a time."""
        return self.metrics(Outcomes.join(self.outcomes(rows, score(rows)) for rows in chunks))

    def metrics(self, outcomes: Outcomes) -> Metrics:
        metrics = {"examples": len(outcomes.loss), "loss": float(outcomes.loss.mean())}
        if not np.isfinite(metrics["loss"]):
            return metrics
        metrics |= self._metrics(outcomes)
        for metric in self.extra_metrics:
            try:
                values = metric(predictions=outcomes.predicted.tolist(), references=outcomes.expected.tolist())
            except (ValueError, TypeError) as error:
                raise UserError(f"extra_metrics: a metric does not fit this task: {first_line(error)}") from error
            if not isinstance(values, Mapping):
                raise UserError(f"extra_metrics: a metric gave {values!r:.40}. Return a dict from names to values.")
            metrics |= {name: np.asarray(value).tolist() for name, value in values.items()}
        return metrics

    @cached_property
    def signature(self) -> str:
        """A digest of all that decides the tokens of a text."""
        tokenizer, data = self.tokenizer, self.data
        if tokenizer.is_fast:
            # Truncation and padding are state that the last call left behind.
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else [tokenizer.get_vocab(), repr(tokenizer)]
        settings = [ENCODING_VERSION, self.kind, self.max_length, data.joiner, data.loss_on, data.chat_template]
        traits = ("chat_template", "truncation_side", "model_input_names", "eos_token", "split_special_tokens")
        described = [rules, settings, [getattr(tokenizer, trait) for trait in traits]]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]
