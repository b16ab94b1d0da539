"""Each task's summed loss. The host folds targets, class weights and smoothing into two tables, zero on spare rows."""

import numpy as np
from mindspore import Tensor, ops

from hydratune.strategy import Objective


def loss_tables(targets: np.ndarray, outputs: int, objective: Objective) -> tuple[np.ndarray, np.ndarray]:
    """The two arguments that follow the logits in `LOSSES`, with a row for each target."""
    weights, smoothing = 1 if objective.class_weights is None else objective.class_weights, objective.label_smoothing
    if objective.task == "regression":
        return np.ones((len(targets), 1)), targets[:, None]
    if objective.task == "multilabel":
        soft = targets * (1 - smoothing) + smoothing / 2
        return soft * weights / outputs, (1 - soft) / outputs
    soft = (targets[:, None] == np.arange(outputs)) * (1 - smoothing) + smoothing / outputs
    return soft * weights, np.zeros((len(targets), 1))


def _cross_entropy(logits: Tensor, shares: Tensor, _: Tensor) -> Tensor:
    return -(shares * ops.log_softmax(logits, -1)).sum()


def _binary_cross_entropy(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    log_p = ops.log_softmax(ops.stack([logits, ops.zeros_like(logits)], -1).reshape(-1, 2), -1)
    return -(ops.stack([positive, negative], -1).reshape(-1, 2) * log_p).sum()


def _squared_error(logits: Tensor, present: Tensor, targets: Tensor) -> Tensor:
    return (present * ops.square(logits - targets)).sum()


LOSSES = {"classification": _cross_entropy, "multilabel": _binary_cross_entropy, "regression": _squared_error}
