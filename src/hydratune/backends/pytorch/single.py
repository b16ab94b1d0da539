"""Training on one device. The distributed strategies build on it."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hydratune.backends.pytorch.devices import to_device
from hydratune.backends.pytorch.generation import generate
from hydratune.backends.pytorch.gradients import Gradients
from hydratune.backends.pytorch.graphs import Graphs
from hydratune.backends.pytorch.losses import SummedLoss, targets_of
from hydratune.backends.pytorch.models import build_model, trained_parameters
from hydratune.backends.pytorch.optimizer import AdamW
from hydratune.backends.pytorch.packed.flash import FlashPack
from hydratune.backends.pytorch.packed.network import PackedNetwork
from hydratune.backends.pytorch.scorer import Scorer
from hydratune.backends.pytorch.tensors import load_tensors, save_tensors
from hydratune.config.schema import Config
from hydratune.data.feed import Step
from hydratune.data.tokens import Tokens
from hydratune.strategy import Blueprint, Objective, Ranks

log = logging.getLogger(__name__)


class SingleDevice(Scorer):
    def __init__(self, config: Config, blueprint: Blueprint, objective: Objective, ranks: Ranks) -> None:
        self.blueprint, self.ranks = blueprint, ranks
        super().__init__(self._build_model(), config.hardware)
        self.parameters = {
            name: weight
            for name, weight in trained_parameters(self.model).items()
            if weight.device.type == self.device.type
        }
        self.gradients = Gradients(self.parameters.values(), self.network.overwrites_gradients_of())
        self.optimizer = AdamW(self.parameters, config.trainer, scales_loss=self.precision == "fp16")
        self.summed_loss = SummedLoss(objective, blueprint.is_language, self.device)
        self.graphed_tokens = self.network.graphed_tokens() if isinstance(self.network, PackedNetwork) else 0
        self.graphs = Graphs() if self.graphed_tokens else None

    def _build_model(self) -> Any:
        return build_model(self.blueprint)[0]

    def train_step(self, step: Step, lr: float) -> Tensor:
        self.set_training(True)
        loss = self._backward(step)
        norm = self._squared_norm().sqrt()
        self.optimizer.step(lr, norm)
        self.network.weights_changed()
        # Under fp16, an overflowing gradient only lowers the loss scale. Otherwise it must stop the run.
        return loss if self.optimizer.scales_loss else loss + 0 * norm

    def _backward(self, step: Step) -> Tensor:
        """Leave the gradient of the step's mean loss in the parameters, and return that loss."""
        return self._accumulate(step.batch, step)

    def _accumulate(self, rows: Tokens, step: Step) -> Tensor:
        def accumulate(groups: list[np.ndarray]) -> Tensor:
            self.gradients.clear(lazily=bool(groups) and not self.graphs)  # a graph always adds
            total = torch.zeros((), device=self.device)
            count = to_device(np.array([step.batch.target_count], np.float32), self.device)[0]
            for index, group in enumerate(groups):
                self._seed(step, index)
                total += self._learn(rows.take(group), count)
            return total

        return self.within_memory(self.network, rows, accumulate)

    def _learn(self, rows: Tokens, count: Tensor) -> Tensor:
        """Add the gradient of a microbatch's share of the loss, and return that share."""

        def backpropagate(logits: Tensor, targets: Tensor) -> Tensor:
            loss = self.summed_loss(logits, targets) / count
            (loss * self.optimizer.loss_scale).backward()
            return loss.detach()

        network = self.network
        if not self.graphs or len(rows.ids) > self.graphed_tokens:
            logits = network(rows)
            return backpropagate(logits, targets_of(rows, len(logits), self.device))
        assert isinstance(network, PackedNetwork)
        pack = network.pack(rows)
        assert isinstance(pack, FlashPack)
        targets = targets_of(rows, len(pack.read_R), self.device)
        pack.side_stream = side_stream = self.graphs.side_stream

        def work() -> Tensor:
            network.weights_changed()  # so that the graph refreshes the weights' copies itself
            try:
                return backpropagate(network.run(pack), targets)
            finally:
                side_stream.finish()
                network.weights_changed()  # some of them are in memory that other graphs use

        return self.graphs.run(work, [*pack.uploads, targets, count], (pack.size, len(rows), pack.longest))

    def _make_room(self) -> bool:
        graphs, self.graphs = self.graphs, None
        if graphs:
            log.warning("Out of memory: going on without CUDA graphs.")
        return bool(graphs)

    def _seed(self, step: Step, microbatch: int) -> None:
        """Dropout depends on nothing that came before, so a resumed run draws the same masks."""
        entropy = [self.blueprint.seed, step.number, self.ranks.rank, microbatch]
        seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.get_device_module(self.device).manual_seed(seed)

    def _squared_norm(self) -> Tensor:
        return self.gradients.squared_norm()

    def generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        assert self.blueprint.end_id is not None
        return generate(self.model, prompts, max_new_tokens, self.blueprint.end_id)

    def save(self, folder: Path) -> None:
        save_tensors(folder, "model", self.parameters)
        save_tensors(folder, "optimizer", self.optimizer.state())

    def load(self, folder: Path, with_optimizer: bool) -> None:
        load_tensors(folder, "model", self.parameters)
        self.network.weights_changed()
        if with_optimizer:
            load_tensors(folder, "optimizer", self.optimizer.state())
            self.optimizer.state_loaded()
