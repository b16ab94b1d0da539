"""What the loop asks of a backend."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, SupportsFloat, TypeVar

import numpy as np

from hydratune.config.schema import ModelConfig
from hydratune.data.feed import Step
from hydratune.data.tokens import Tokens
from hydratune.pretrained import Base

Value = TypeVar("Value")


@dataclass
class Blueprint:
    """All that decides a model's weights before the first step."""

    settings: ModelConfig
    base: Base
    seed: int
    end_id: int | None = None  # where a language model stops writing

    @property
    def is_language(self) -> bool:
        return self.end_id is not None


@dataclass
class Objective:
    task: str
    class_weights: np.ndarray | None = None
    label_smoothing: float = 0.0


class Ranks:
    """The processes of a job. This base is the job of one process."""

    rank = 0
    size = 1
    local_size = 1  # how many of them share this machine

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in rank order. All ranks must call it, so it is a barrier too."""
        return [value]

    def threads(self) -> int | None:
        """This rank's share of the machine's cores, where it must share them."""
        return None


class Strategy(Protocol):
    """A model with its optimizer, on some hardware. Every rank makes the same calls with the same arguments."""

    def train_step(self, step: Step, lr: float) -> SupportsFloat:
        """Update the weights once and return the mean loss. Only converting it waits for the device."""

    def score(self, rows: Tokens) -> np.ndarray:
        """A row for each example, in order: a classifier's logits, or a language model's summed loss."""

    def generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        """Greedy continuations, or none where the strategy cannot generate."""

    def save(self, folder: Path) -> None:
        """Write the trained weights and the optimizer's state, under the model's own names."""

    def load(self, folder: Path, with_optimizer: bool) -> None: ...

    def describe(self) -> dict[str, Any]:
        """This rank's device, precision, path and peak memory."""
