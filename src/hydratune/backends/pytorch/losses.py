"""Losses as sums. The step divides once by its count of targets, so how a batch is cut cannot change the update."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hydratune.backends.pytorch import fused
from hydratune.backends.pytorch.devices import to_device
from hydratune.data.tokens import Tokens
from hydratune.strategy import Objective

CPU_BLOCK_LOGITS = 1 << 20  # what stays in the cache between passes
GPU_BLOCK_LOGITS = 1 << 27
LOG2_E = 1 / math.log(2)  # on a CPU, exp2 is three times as fast as exp


def targets_of(rows: Tokens, logit_rows: int, device: torch.device) -> Tensor:
    """One for each row of logits. A language model's spare rows get -1, and carry no loss."""
    if rows.targets is not None:
        return to_device(rows.targets, device)
    targets = rows.ids[rows.marks > 0]
    return to_device(np.concatenate([targets, np.full(logit_rows - len(targets), -1)]), device)


class SummedLoss:
    def __init__(self, objective: Objective, is_language: bool, device: torch.device) -> None:
        self.task, self.smoothing, self.is_language = objective.task, objective.label_smoothing, is_language
        self.weights = None if objective.class_weights is None else to_device(objective.class_weights, device)

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.is_language:
            return token_losses(logits, targets).sum()
        if self.task == "regression":
            return functional.mse_loss(logits[:, 0], targets, reduction="sum")
        if self.task == "multilabel":
            soft = targets * (1 - self.smoothing) + self.smoothing / 2
            return functional.binary_cross_entropy_with_logits(logits, soft, pos_weight=self.weights) * len(targets)
        return functional.cross_entropy(logits, targets, self.weights, reduction="sum", label_smoothing=self.smoothing)


def token_losses(logits_RV: Tensor, targets_R: Tensor) -> Tensor:
    """The cross-entropy of each row. In training it uses the logits up."""
    cross_entropy = _CrossEntropy.apply
    if fused.serves(logits_RV.device):
        from hydratune.backends.pytorch.fused.cross_entropy import CrossEntropy

        cross_entropy = CrossEntropy.apply
    return cross_entropy(logits_RV, targets_R.clamp(min=0)).where(targets_R >= 0, 0)


class _CrossEntropy(torch.autograd.Function):
    """In fp32, a block of rows at a time. The logits are a step's largest tensor, and this never copies them."""

    @staticmethod
    def forward(ctx: Any, logits_RV: Tensor, targets_R: Tensor) -> Tensor:
        size = max((CPU_BLOCK_LOGITS if logits_RV.is_cpu else GPU_BLOCK_LOGITS) // logits_RV.shape[1], 1)
        losses = []
        for block_RV, target_R1 in zip(logits_RV.split(size), targets_R[:, None].split(size), strict=True):
            log_p_RV = block_RV.float().log_softmax(1)
            log_p_R1 = log_p_RV.gather(1, target_R1)
            losses.append(-log_p_R1[:, 0])
            if ctx.needs_input_grad[0]:  # the gradient is softmax minus one-hot
                block_RV.copy_(log_p_RV.mul_(LOG2_E).exp2_().scatter_(1, target_R1, log_p_R1.expm1()))
        ctx.gradient_RV = logits_RV.detach()
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, grad_R: Tensor) -> tuple[Tensor, None]:
        gradient_RV, ctx.gradient_RV = ctx.gradient_RV, None
        return gradient_RV.mul_(grad_R[:, None].to(gradient_RV.dtype)), None
