"""The stock padded path, and the choice between it and the packed one."""

import logging
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hydratune.backends.pytorch.devices import to_device
from hydratune.backends.pytorch.packed.families import FAMILIES
from hydratune.backends.pytorch.packed.network import PackedNetwork
from hydratune.config.schema import HardwareConfig
from hydratune.data.tokens import Tokens

log = logging.getLogger(__name__)

PROBE_ROWS, PROBE_TOKENS = 3, 20
PROBE_TOLERANCE = 1e-3  # of the logits' range; fp32 rounding is a hundred times smaller


class Network(Protocol):
    padded: bool

    def __call__(self, rows: Tokens) -> Tensor:
        """Logits: a row for each example of a classifier, or for each scored token of a language model.

        The latter are only fit for a softmax, and spare rows may follow them.
        """

    def weights_changed(self) -> None: ...

    def overwrites_gradients_of(self) -> list[Tensor]: ...


class PaddedNetwork:
    padded = True

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.device, self.dtype = model, device, dtype

    def __call__(self, rows: Tokens) -> Tensor:
        is_language, at = self.model.can_generate(), (rows.example_of_token, rows.positions)
        if getattr(self.model.config, "summary_type", None) == "last":  # XLNet reads the last column: pad on the left
            at = (at[0], at[1] + (rows.lengths.max() - rows.lengths)[at[0]])

        def padded(values: np.ndarray | int, fill: int) -> Tensor:
            grid = np.full((len(rows), rows.lengths.max()), fill)
            grid[at] = values
            return to_device(grid, self.device)

        pad_id = getattr(self.model.config, "pad_token_id", None) or 0
        inputs: dict[str, Any] = {"input_ids": padded(rows.ids, pad_id), "attention_mask": padded(1, 0)}
        if is_language:
            inputs["use_cache"] = False
        elif rows.marks.any():
            inputs["token_type_ids"] = padded(rows.marks, 0)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits = self.model(**inputs).logits
        if not is_language:
            return logits.float()
        predicting = np.flatnonzero(rows.marks) - 1
        return logits[to_device(at[0][predicting], self.device), to_device(at[1][predicting], self.device)]

    def weights_changed(self) -> None:
        pass

    def overwrites_gradients_of(self) -> list[Tensor]:
        return []


def choose_network(model: Any, device: torch.device, dtype: torch.dtype, hardware: HardwareConfig) -> Network:
    obstacle = packing_obstacle(model, device) if hardware.packed else "hardware.packed is off"
    if obstacle is None:
        return PackedNetwork(model, device, dtype, hardware.activation_checkpointing, hardware.cuda_graphs)
    log.info("Using the stock padded path, with rows sorted by length: %s.", obstacle)
    if hardware.activation_checkpointing and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return PaddedNetwork(model, device, dtype)


@torch.no_grad()
def packing_obstacle(model: Any, device: torch.device) -> str | None:
    """Why this model cannot be packed, if it cannot. Its logits on a few rows must equal the stock model's."""
    if model.config.model_type not in FAMILIES:
        return f"{model.config.model_type} models have no packed path"
    rng, pad_id = np.random.default_rng(0), getattr(model.config, "pad_token_id", None)
    vocabulary = np.setdiff1d(np.arange(model.config.vocab_size), [pad_id or 0])
    longest = min(PROBE_TOKENS, model.config.max_position_embeddings - 2)
    ids = [rng.choice(vocabulary, longest // row).tolist() for row in range(1, PROBE_ROWS + 1)]
    rows = Tokens.from_lists(ids, [[0] + [model.can_generate()] * (len(row) - 1) for row in ids])
    model.eval()
    expected = PaddedNetwork(model, device, torch.float32)(rows)
    try:
        packed = PackedNetwork(model, device, torch.float32)(rows)[: len(expected), : expected.shape[1]]
    except (AttributeError, TypeError) as error:
        return f"this model is built unlike others of its family ({error})"
    if model.can_generate():
        packed, expected = packed.log_softmax(1), expected.log_softmax(1)
    if not (difference := (packed - expected).abs().max()) <= PROBE_TOLERANCE * expected.abs().max():
        return f"packed logits differ from this model's own by {difference:.2g}"
    return None
