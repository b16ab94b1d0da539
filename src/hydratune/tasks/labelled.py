"""Tasks with one target for a text or a pair: a class, a set of classes, or a number."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hydratune.data.examples import Example
from hydratune.data.tokens import Tokens
from hydratune.errors import UserError, suggest
from hydratune.tasks.base import Metrics, Outcomes, Task


class LabelledTask(Task):
    @abstractmethod
    def predictions(self, scores: np.ndarray) -> list[dict[str, Any]]:
        """What `predict` writes for each row of logits."""

    @cached_property
    def label_ids(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.labels)}

    def class_weights(self, setting: str | dict[Any, float], targets: np.ndarray) -> np.ndarray:
        if isinstance(setting, str):
            return self._balanced_weights(targets).astype(np.float32)
        weights = np.ones(len(self.labels), np.float32)
        for name, weight in setting.items():
            if str(name) not in self.label_ids:
                raise UserError(f"trainer.class_weights: {name} is not a label. {suggest(str(name), self.labels[:30])}")
            weights[self.label_ids[str(name)]] = weight
        return weights

    def _balanced_weights(self, targets: np.ndarray) -> np.ndarray:
        raise UserError(f"trainer.class_weights needs classes, and the labels were read as {self.kind}.")

    def _tokenize(self, examples: Sequence[Example], max_length: int) -> Tokens:
        texts = [example.text for example in examples]
        seconds = None if examples[0].second is None else [example.second for example in examples]
        encoded = self.tokenizer(texts, seconds, truncation=True, max_length=max_length, return_attention_mask=False)
        return Tokens.from_lists(encoded["input_ids"], encoded.get("token_type_ids"))

    def _per_class(self, outcomes: Outcomes) -> Metrics:
        from sklearn.metrics import precision_recall_fscore_support

        figures = precision_recall_fscore_support(
            outcomes.expected,
            outcomes.predicted,
            labels=np.arange(len(self.labels)),
            average=None,
            zero_division=np.nan,
        )
        # A class that is neither present nor predicted has no F1, and stays out of the mean.
        per_class = {
            name: {"precision": precision, "recall": recall, "f1": f1, "examples": int(examples)}
            for name, scored, (precision, recall, f1, examples) in zip(
                self.labels, np.isfinite(figures[2]), np.nan_to_num(np.array(figures).T).tolist(), strict=True
            )
            if scored
        }
        f1_macro = float(np.mean([entry["f1"] for entry in per_class.values()] or 0))
        return {"f1_macro": f1_macro, "per_class": per_class}

    def _named(self, probabilities: np.ndarray) -> list[dict[str, float]]:
        return [dict(zip(self.labels, row, strict=True)) for row in probabilities.round(6).tolist()]


class Classification(LabelledTask):
    kind = "classification"
    main_metric = "accuracy"

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([self.label_ids[example.label] for example in examples], np.int64)

    def outcomes(self, rows: Tokens, scores: np.ndarray) -> Outcomes:
        expected, log_p = np.asarray(rows.targets), log_softmax(scores)
        return Outcomes(-log_p[np.arange(len(rows)), expected], scores.argmax(1), expected, np.exp(log_p.max(1)))

    def predictions(self, scores: np.ndarray) -> list[dict[str, Any]]:
        names = [self.labels[index] for index in scores.argmax(1).tolist()]
        return [
            {"label": name, "score": probabilities[name], "probabilities": probabilities}
            for name, probabilities in zip(names, self._named(np.exp(log_softmax(scores))), strict=True)
        ]

    def _metrics(self, outcomes: Outcomes) -> Metrics:
        _, predicted, expected, _ = outcomes
        accuracy, mcc = float(np.mean(predicted == expected)), matthews(predicted, expected, len(self.labels))
        return {"accuracy": accuracy, "mcc": mcc, **self._per_class(outcomes)}

    def _balanced_weights(self, targets: np.ndarray) -> np.ndarray:
        counts = np.bincount(targets, minlength=len(self.labels))
        return len(targets) / (np.count_nonzero(counts) * counts.clip(1))


class MultiLabel(LabelledTask):
    kind = "multilabel"
    main_metric = "f1_micro"

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        targets = np.zeros((len(examples), len(self.labels)), np.uint8)
        for row, example in zip(targets, examples, strict=True):
            row[[self.label_ids[name] for name in example.label]] = 1
        return targets

    def outcomes(self, rows: Tokens, scores: np.ndarray) -> Outcomes:
        expected, logits = np.asarray(rows.targets), scores.astype(np.float64)
        loss, confidence = np.logaddexp(0, logits) - logits * expected, np.exp(-np.logaddexp(0, -abs(logits)).sum(1))
        return Outcomes(loss.mean(1), (logits > 0).astype(np.uint8), expected, confidence)

    def predictions(self, scores: np.ndarray) -> list[dict[str, Any]]:
        sigmoid = np.exp(-np.logaddexp(0, -scores.astype(np.float64)))
        return [
            {"labels": [self.labels[index] for index in np.flatnonzero(row > 0)], "probabilities": probabilities}
            for row, probabilities in zip(scores, self._named(sigmoid), strict=True)
        ]

    def _metrics(self, outcomes: Outcomes) -> Metrics:
        from sklearn.metrics import accuracy_score, f1_score

        _, predicted, expected, _ = outcomes
        return {
            "accuracy": float(accuracy_score(expected, predicted)),
            "f1_micro": float(f1_score(expected, predicted, average="micro", zero_division=0)),
            **self._per_class(outcomes),
        }

    def _balanced_weights(self, targets: np.ndarray) -> np.ndarray:
        positives = targets.sum(0).clip(1)
        return (len(targets) - positives).clip(1) / positives


class Regression(LabelledTask):
    kind = "regression"
    main_metric = "mse"

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([example.label for example in examples], np.float32)

    def outcomes(self, rows: Tokens, scores: np.ndarray) -> Outcomes:
        predicted, expected = scores[:, 0].astype(np.float64), np.asarray(rows.targets, np.float64)
        return Outcomes((predicted - expected) ** 2, predicted, expected, np.zeros(len(rows)))

    def predictions(self, scores: np.ndarray) -> list[dict[str, Any]]:
        return [{"value": value} for value in scores[:, 0].tolist()]

    def _metrics(self, outcomes: Outcomes) -> Metrics:
        import pandas as pd

        loss, predicted, expected, _ = outcomes
        pairs = pd.DataFrame({"predicted": predicted, "expected": expected})
        return {
            "mse": float(loss.mean()),
            "mae": float(np.abs(predicted - expected).mean()),
            # A constant column correlates with nothing.
            "pearson": float(pairs.corr("pearson").fillna(0).to_numpy()[0, 1]),
            "spearman": float(pairs.corr("spearman").fillna(0).to_numpy()[0, 1]),
        }


def matthews(predicted: np.ndarray, expected: np.ndarray, classes: int) -> float:
    """From each class's shares. scikit-learn builds the whole confusion matrix: 6 GB at 20,000 classes."""
    said, true = (np.bincount(each, minlength=classes) / len(each) for each in (predicted, expected))
    spread = np.sqrt((1 - said @ said) * (1 - true @ true))
    return float((np.mean(predicted == expected) - said @ true) / spread) if spread else 0.0


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
