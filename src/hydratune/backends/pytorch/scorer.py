"""A model on a device, run in microbatches that fit its memory."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from hydratune.backends.pytorch.devices import PRECISIONS, peak_memory_gb, pick_device, pick_precision
from hydratune.backends.pytorch.losses import targets_of, token_losses
from hydratune.backends.pytorch.networks import Network, PaddedNetwork, choose_network
from hydratune.config.schema import HardwareConfig
from hydratune.data.tokens import Tokens, in_order, microbatches
from hydratune.errors import UserError

log = logging.getLogger(__name__)


CPU_BUDGET, GPU_BUDGET = 1152, 16_384
TIE_MARGIN = 0.05  # between logits; bf16 moves BERT's by up to 0.03
MAX_TIE_SHARE = 0.02  # an undecided model has ties everywhere, and settling them all would triple the time


class Scorer:
    def __init__(self, model: Any, hardware: HardwareConfig) -> None:
        self.model, self.hardware = model, hardware
        self.device = pick_device(hardware)
        self.precision = pick_precision(hardware, self.device)
        self.budget = hardware.micro_batch_tokens or (CPU_BUDGET if self.device.type == "cpu" else GPU_BUDGET)
        self.network = self._place_network()

    def _place_network(self) -> Network:
        return choose_network(self.model.to(self.device), self.device, PRECISIONS[self.precision], self.hardware)

    @torch.no_grad()
    def score(self, rows: Tokens) -> np.ndarray:
        self.set_training(False)
        scores = self._score_with(self.network, rows)
        if self.precision != "fp32" and len(
            ties := near_ties(scores, getattr(self.model.config, "problem_type", None))
        ):
            # So that a label is the model's own, as `pipeline` gives it in fp32, and not an accident of rounding.
            scores[ties] = self._score_with(PaddedNetwork(self.model, self.device, torch.float32), rows.take(ties))
        return scores

    def _score_with(self, network: Network, rows: Tokens) -> np.ndarray:
        def score_all(groups: list[np.ndarray]) -> np.ndarray:
            parts = [rows.take(group) for group in groups]
            scores = torch.cat([self.raw_scores(network(part), part) for part in parts])
            return in_order([by_example(scores, Tokens.join(parts))], groups)

        return self.within_memory(network, rows, score_all)

    def raw_scores(self, logits: torch.Tensor, rows: Tokens) -> torch.Tensor:
        """A classifier's logits; for a language model, whose logits are too large to keep, each token's loss."""
        if not self.model.can_generate():
            return logits
        return token_losses(logits, targets_of(rows, len(logits), self.device))[: rows.target_count]

    def describe(self) -> dict[str, Any]:
        return {
            "device": str(self.device),
            "precision": self.precision,
            "path": "padded" if self.network.padded else "packed",
            "peak_memory_gb": peak_memory_gb(self.device),
        }

    def set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)

    def within_memory[Result](
        self, network: Network, rows: Tokens, work: Callable[[list[np.ndarray]], Result]
    ) -> Result:
        """Do `work` on the rows' microbatches. When memory runs out, do it again from the start on smaller ones."""
        while True:
            groups = microbatches(rows.lengths, self.budget, network.padded)
            try:
                return work(groups)
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                    raise
                has_room = self._make_room()
                if not has_room and len(groups) == len(rows):
                    raise UserError(
                        "The device runs out of memory on a single example. Lower data.max_length, or set "
                        "hardware.activation_checkpointing=true or model.lora.rank=8."
                    ) from error
            # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
            clear_device_cache(garbage_collection=True)
            if not has_room:
                self.budget = max(min(self.budget, len(rows.ids)) // 2, 1)
                log.warning("Out of memory: going on with hardware.micro_batch_tokens=%d.", self.budget)

    def _make_room(self) -> bool:
        """Give up memory that only buys speed, and return whether there was any."""
        return False


def near_ties(logits: np.ndarray, problem_type: str | None) -> np.ndarray:
    """The rows whose labels rounding is most likely to have changed."""
    if logits.shape[1] == 1:
        return np.array([], int)
    if problem_type == "multi_label_classification":
        margins = np.abs(logits).min(1)
    else:
        margins = np.ptp(np.partition(logits, -2, axis=1)[:, -2:], axis=1)
    closest = np.argsort(margins)[: 2 + int(MAX_TIE_SHARE * len(logits))]
    return closest[margins[closest] < TIE_MARGIN]


def by_example(scores: torch.Tensor, rows: Tokens) -> np.ndarray:
    values = scores.cpu().numpy()
    if values.ndim == 2:
        return values
    return np.bincount(rows.example_of_token[rows.marks > 0], weights=values, minlength=len(rows))[:, None]
