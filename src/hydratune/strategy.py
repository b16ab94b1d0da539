"""What the loop asks of a backend."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, SupportsFloat

import numpy as np

from hydratune.config.schema import Config, HardwareConfig, ModelConfig, ProfilerConfig
from hydratune.data.feed import Step
from hydratune.data.tokens import Tokens
from hydratune.launching.placement import Placement
from hydratune.pretrained.base import Base
from hydratune.process import share_of_cores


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

    def gather[Value](self, value: Value) -> list[Value]:
        """Every rank's value, in rank order. All ranks must call it, so it is a barrier too."""
        return [value]

    def threads(self) -> int | None:
        """This rank's share of the machine's cores, where it must share them."""
        return share_of_cores(self.local_size) if self.local_size > 1 else None

    def close(self) -> None:
        pass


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


class Backend(Protocol):
    """A tensor framework, as its `backend` module offers it."""

    def check(self, config: Config) -> None:
        """Refuse what this backend or this machine cannot run, before anything loads."""

    def device_count(self, hardware: HardwareConfig) -> int:
        """How many processes a job needs that no launcher has started."""

    def join(self, placement: Placement, hardware: HardwareConfig) -> Ranks: ...

    def applied(self, hardware: HardwareConfig) -> AbstractContextManager[None]:
        """Threads and determinism, for the length of a job."""

    def build_strategy(self, config: Config, blueprint: Blueprint, objective: Objective, ranks: Ranks) -> Strategy: ...

    def profiled(
        self, steps: Iterator[Step], steps_left: int, settings: ProfilerConfig, folder: Path, ranks: Ranks
    ) -> Generator[Step, None, None]:
        """The same steps, with the profiler on while the loop works on some of them."""
