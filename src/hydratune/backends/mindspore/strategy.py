"""Compiled training steps on one device, or data parallel on several."""

from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from hydratune.backends.mindspore.devices import PRECISIONS, peak_memory_gb, pick_precision
from hydratune.backends.mindspore.losses import LOSSES, loss_tables
from hydratune.backends.mindspore.model import MASKS, Builder, Classifier
from hydratune.backends.mindspore.optimizer import AdamW, overwrite
from hydratune.backends.mindspore.shapes import Microbatch, fill_shapes
from hydratune.backends.pytorch.models import first_weights
from hydratune.backends.tensors import read_tensors, write_tensors
from hydratune.config.schema import Config
from hydratune.data.feed import Step
from hydratune.data.tokens import Tokens, balanced_shares, in_order
from hydratune.errors import UserError
from hydratune.strategy import Blueprint, Objective, Ranks

CPU_BUDGET, CARD_BUDGET = 1024, 8192


class Gradient(nn.Cell):
    def __init__(self, model: Classifier, optimizer: AdamW, task: str) -> None:
        super().__init__(auto_prefix=False)
        self.model, self.optimizer, self.summed_loss = model, optimizer, LOSSES[task]
        self.differentiate = ms.value_and_grad(self.scaled_loss, None, optimizer.weights)

    def scaled_loss(self, inputs: Any, draws: Tensor, tables: Any, scale: Tensor) -> Tensor:
        return self.summed_loss(self.model(inputs, draws), tables[0], tables[1]) * scale

    @ms.jit
    def construct(self, share: Tensor, draws: Tensor, *arrays: Tensor) -> tuple[Tensor, Tensor]:
        """A microbatch's `share` of the step's loss, and its gradient. `arrays`: the inputs, then the loss tables."""
        scale = self.optimizer.loss_scale if self.optimizer.scales_loss else 1.0
        loss, gradients = self.differentiate(arrays[:-2], draws, arrays[-2:], share * scale)
        return loss / scale, self.optimizer.joined(gradients)


class Logits(nn.Cell):
    def __init__(self, model: Classifier) -> None:
        super().__init__(auto_prefix=False)
        self.model = model

    @ms.jit
    def construct(self, *inputs: Tensor) -> Tensor:
        return self.model(inputs, None)


class MindSpore:
    def __init__(self, config: Config, blueprint: Blueprint, objective: Objective, ranks: Ranks) -> None:
        self.hardware, self.seed, self.objective, self.ranks = config.hardware, blueprint.seed, objective, ranks
        self.precision, architecture = pick_precision(self.hardware), blueprint.base.architecture
        self.budget = self.hardware.micro_batch_tokens or (CPU_BUDGET if self.hardware.device == "cpu" else CARD_BUDGET)
        weights, trained = first_weights(blueprint)
        builder = Builder(weights, set(trained), blueprint.settings, PRECISIONS[self.precision])
        self.model = Classifier(builder, architecture, blueprint.base.tokenizer.model_max_length)
        if unused := [name for name in trained if name not in builder.parameters]:
            raise UserError(f"hardware=ascend adapts only linear layers, not {unused[0]}. Change model.lora.targets.")
        if self.hardware.activation_checkpointing:
            for layer in self.model.layers:
                layer.recompute()
        self.parameters = {name: builder.parameters[name] for name in trained}
        self.outputs, self.draw_rows = architecture.num_labels, max(builder.draw_rows, 1)
        self.optimizer = AdamW(self.parameters, config.trainer, scales_loss=self.precision == "fp16")
        self.gradient, self.logits = Gradient(self.model, self.optimizer, objective.task), Logits(self.model)
        self.all_reduce = ops.AllReduce() if ranks.size > 1 else None

    def train_step(self, step: Step, lr: float) -> Tensor:
        rows = step.batch.take(balanced_shares(step.batch.lengths, self.ranks.size)[self.ranks.rank])
        share, loss, gradient = Tensor(1 / step.batch.target_count, ms.float32), Tensor(0.0), None
        for index, microbatch in enumerate(fill_shapes(rows.lengths, self.budget)):
            rng = np.random.default_rng([self.seed, step.number, self.ranks.rank, index])
            draws = rng.integers(MASKS, size=(self.draw_rows, microbatch.windows * microbatch.width), dtype=np.int32)
            tables = loss_tables(np.asarray(rows.targets)[microbatch.rows], self.outputs, self.objective)
            padded = [Tensor(microbatch.padded(table.astype(np.float32))) for table in tables]
            part, own = self.gradient(share, Tensor(draws), *self._inputs(microbatch, rows), *padded)
            loss, gradient = (part, own) if gradient is None else (loss + part, gradient + own)
        if self.all_reduce:  # each share's loss is already divided by the whole step's targets
            gradient = self.all_reduce(ops.zeros(self.optimizer.size) if gradient is None else gradient)
            loss = self.all_reduce(loss.reshape(1))[0]
        norm = self.optimizer(gradient, Tensor(lr, ms.float32))
        # Under fp16, an overflowing gradient only lowers the loss scale. Otherwise it must stop the run.
        return loss if self.optimizer.scales_loss else loss + 0 * norm

    def score(self, rows: Tokens) -> np.ndarray:
        shares = balanced_shares(rows.lengths, self.ranks.size)
        own = rows.take(shares[self.ranks.rank])
        microbatches = list(fill_shapes(own.lengths, self.budget))
        parts = [self.logits(*self._inputs(each, own)).asnumpy()[: len(each.rows)] for each in microbatches]
        scores = in_order(parts, [each.rows for each in microbatches]) if parts else None
        return in_order(self.ranks.gather(scores), shares)

    def _inputs(self, microbatch: Microbatch, rows: Tokens) -> list[Tensor]:
        return [Tensor(array) for array in microbatch.inputs(rows, self.model.first_position)]

    def generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        return []

    def save(self, folder: Path) -> None:
        if self.ranks.is_main:
            write_tensors(folder, "model", {name: weight.asnumpy() for name, weight in self.parameters.items()})
            write_tensors(folder, "optimizer", self.optimizer.state())

    def load(self, folder: Path, with_optimizer: bool) -> None:
        for name, values in read_tensors(folder, "model", self.parameters):
            overwrite(self.parameters[name], values)
        if with_optimizer:
            self.optimizer.restore(dict(read_tensors(folder, "optimizer", self.optimizer.state())))

    def describe(self) -> dict[str, Any]:
        return {
            "device": "cpu" if self.hardware.device == "cpu" else "npu",
            "precision": self.precision,
            "path": f"mindspore {ms.__version__}",
            "peak_memory_gb": peak_memory_gb(self.hardware),
        }
