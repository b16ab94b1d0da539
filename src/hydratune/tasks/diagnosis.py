"""Where a model goes wrong, in a form small enough to store with every checkpoint."""

from typing import Any

import numpy as np

from hydratune.data.examples import Example
from hydratune.tasks.base import Outcomes

MISTAKES, MISTAKE_CHARS, CALIBRATION_BINS = 25, 1_000, 10


def diagnose(kind: str, labels: list[str], outcomes: Outcomes, examples: list[Example]) -> dict[str, Any]:
    def named(value: Any) -> str:
        if kind == "regression":
            return f"{value:.4g}"
        return labels[value] if kind == "classification" else ", ".join(labels[at] for at in np.flatnonzero(value))

    wrong = (outcomes.predicted != outcomes.expected).reshape(len(examples), -1).any(1)
    order = np.argsort(-(outcomes.confidence if kind == "classification" else outcomes.loss), kind="stable")
    diagnosis: dict[str, Any] = {
        "mistakes": [
            {
                "row": examples[row].row,
                "texts": [_shortened(text) for text in (examples[row].text, examples[row].second) if text],
                "expected": named(outcomes.expected[row]),
                "predicted": named(outcomes.predicted[row]),
                "confidence": None if kind == "regression" else float(outcomes.confidence[row]),
            }
            for row in order[wrong[order]][:MISTAKES].tolist()
        ]
    }
    if kind != "regression":
        diagnosis["calibration"] = _calibration(outcomes.confidence, ~wrong)
    if kind == "classification":
        cells, counts = np.unique(outcomes.expected * len(labels) + outcomes.predicted, return_counts=True)
        diagnosis["confusion"] = np.column_stack([*np.divmod(cells, len(labels)), counts]).tolist()
    return diagnosis


def _calibration(confidence: np.ndarray, right: np.ndarray) -> list[dict[str, float]]:
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return [
        {"confidence": float(confidence[rows].mean()), "accuracy": float(right[rows].mean()), "rows": int(rows.sum())}
        for rows in (bins == index for index in np.unique(bins))
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= MISTAKE_CHARS else text[:MISTAKE_CHARS] + "…"
