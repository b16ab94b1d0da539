"""Pipeline parallelism: each rank has one stage of the model, and replicas of the pipeline share each batch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn import functional

from hydratune.backends.pytorch.devices import PRECISIONS
from hydratune.backends.pytorch.gradients import squared_norm
from hydratune.backends.pytorch.losses import targets_of
from hydratune.backends.pytorch.models import build_model
from hydratune.backends.pytorch.packed.network import PackedNetwork
from hydratune.backends.pytorch.scorer import by_example
from hydratune.backends.pytorch.single import SingleDevice
from hydratune.backends.pytorch.stages import plan_stage
from hydratune.backends.pytorch.tensors import save_tensors
from hydratune.config.checks import check_topology
from hydratune.config.schema import Config
from hydratune.data.feed import Step
from hydratune.data.tokens import Tokens, balanced_shares, in_order, microbatches
from hydratune.strategy import Blueprint, Objective, Ranks

SCHEDULES = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}


def _own_group(groups: np.ndarray) -> Any:
    return distributed.new_subgroups_by_enumeration(groups.tolist())[0]


class Pipeline(SingleDevice):
    """A replica's stages are neighbouring ranks, which launchers put on one node where they fit."""

    network: PackedNetwork

    def __init__(self, config: Config, blueprint: Blueprint, objective: Objective, ranks: Ranks) -> None:
        hardware = config.hardware
        self.stages = hardware.stages or (ranks.local_size if ranks.local_size > 1 else ranks.size)
        check_topology(hardware, ranks.size, self.stages)
        self.replicas, (self.replica, self.index) = ranks.size // self.stages, divmod(ranks.rank, self.stages)
        self.is_first, self.is_last = self.index == 0, self.index == self.stages - 1
        self.stage = plan_stage(blueprint, self.index, self.stages)
        super().__init__(config, blueprint, objective, ranks)

        grid = np.arange(ranks.size).reshape(self.replicas, self.stages)
        self.own_replica, self.same_stage, self.ends = map(_own_group, (grid, grid.T, grid[:, [0, -1]]))
        self._connect()
        # The first and the last stage each hold a copy of tied embeddings.
        words, output = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        is_tied = output is not None and self.model.config.tie_word_embeddings
        self.tied = {name: weight for name, weight in self.parameters.items() if is_tied and weight is words.weight}

        # torch sizes its buffers once. No balanced microbatch has more tokens than this.
        rows = -(-config.trainer.batch_size // (self.replicas * hardware.microbatches))
        self.capacity = self.network.pack_class.rounded(rows * blueprint.base.tokenizer.model_max_length)
        self.schedule = self._build_schedule()

    def _build_model(self) -> Any:
        return build_model(self.blueprint, self.stage.device_map)[0]

    def _place_network(self) -> PackedNetwork:
        for module in self.model.modules():
            if not any(weight.is_meta for weight in module.parameters()):
                module.to(self.device)
        return PackedNetwork(
            self.model, self.device, PRECISIONS[self.precision], self.hardware.activation_checkpointing
        )

    def _connect(self) -> None:
        """NCCL allocates at each connection's first use, and cannot take memory that torch has cached by then."""
        greeting = torch.zeros(1, device=self.device)
        for group in (self.own_replica, self.same_stage, self.ends):
            if group is not None:  # a middle stage is at neither end
                distributed.all_reduce(greeting, group=group)
        if not self.is_first:
            distributed.recv(greeting, self.ranks.rank - 1)
        if not self.is_last:
            distributed.send(greeting, self.ranks.rank + 1)

    def _build_schedule(self) -> Any:
        def example(*shape: int) -> Tensor:
            return torch.zeros(shape, device=self.device, requires_grad=True)

        hidden = example(self.capacity, self.model.config.hidden_size)
        # With both examples given, torch runs no extra pass to infer shapes, which would add to the gradients.
        stage = PipelineStage(
            _Calls(self._train_microbatch),
            self.index,
            self.stages,
            self.device,
            input_args=(example(1).detach() if self.is_first else hidden,),
            output_args=(example(1) if self.is_last else hidden,),
            group=self.own_replica,
        )
        kind = SCHEDULES[self.hardware.schedule]
        return kind(stage, self.hardware.microbatches, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)

    def _forward(self, hidden_TC: Tensor, rows: Tokens) -> Tensor:
        """This stage's part: to hidden states, or on the last stage to logits."""
        pack = self.network.pack(rows)
        hidden_TC = self.network.embedding(pack) if self.is_first else hidden_TC[: pack.size]
        hidden_TC = self.network.run_blocks(hidden_TC, pack, self.stage.blocks)
        return self.network.head(hidden_TC, pack) if self.is_last else hidden_TC

    def _train_microbatch(self, hidden_TC: Tensor) -> Tensor:
        """Only hidden states pass between stages. Each looks up its own microbatch: they come in order."""
        step, (index, share) = self._step, next(self._shares)
        self._seed(step, index)
        # The schedule needs every microbatch, so an empty one runs a row that carries no weight.
        rows = step.batch.take(share) if len(share) else step.batch.take(np.array([0]))
        outputs = self._forward(hidden_TC, rows)
        if not self.is_last:
            return functional.pad(outputs, (0, 0, 0, self.capacity - len(outputs))).requires_grad_()
        targets = targets_of(rows, len(outputs), self.device)
        loss = self.summed_loss(outputs, targets) * (bool(len(share)) / step.batch.target_count)
        self._loss += loss.detach()
        return (loss * self.optimizer.loss_scale)[None]

    def _backward(self, step: Step) -> Tensor:
        count = self.hardware.microbatches
        shares = balanced_shares(step.batch.lengths, self.replicas * count)[self.replica :: self.replicas]
        self._step, self._shares, self._loss = step, enumerate(shares), torch.zeros((), device=self.device)
        self.gradients.clear()
        placeholder = torch.zeros(count, device=self.device)
        self.schedule.step(*[placeholder] * self.is_first, target=placeholder, return_outputs=False)
        for weight in self.tied.values():
            distributed.all_reduce(weight.grad, group=self.ends)
        if self.replicas > 1:
            distributed.all_reduce(self.gradients.flat, group=self.same_stage)
        distributed.all_reduce(self._loss)
        return self._loss

    def _squared_norm(self) -> Tensor:
        total = super()._squared_norm()
        for weight in self.tied.values():  # each copy counts half
            assert weight.grad is not None
            total -= squared_norm(weight.grad) / 2
        distributed.all_reduce(total, group=self.own_replica)
        return total

    @torch.no_grad()
    def score(self, rows: Tokens) -> np.ndarray:
        self.set_training(False)
        # A pipeline cannot retry, so it makes no more of a language model's logits at once than training does.
        is_capped = self.blueprint.is_language and not self.hardware.micro_batch_tokens
        groups = microbatches(rows.lengths, min(self.budget, self.capacity) if is_capped else self.budget)
        scores = []
        for group in groups[self.replica :: self.replicas]:
            part = rows.take(group)
            shape = (self.network.pack_class.rounded(len(part.ids)), self.model.config.hidden_size)
            hidden_TC = torch.empty(shape, device=self.device)
            if not self.is_first:
                distributed.recv(hidden_TC, self.ranks.rank - 1)
            outputs = self._forward(hidden_TC, part)
            if self.is_last:
                scores.append(by_example(self.raw_scores(outputs, part), part))
            else:
                distributed.send(outputs, self.ranks.rank + 1)
        by_replica = self.ranks.gather(scores)[self.stages - 1 :: self.stages]
        parts = [by_replica[index % self.replicas][index // self.replicas] for index in range(len(groups))]
        return in_order(parts, groups)

    def generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        return []

    def save(self, folder: Path) -> None:
        if self.replica == 0:
            copies = tuple(self.tied) if self.is_last else ()
            for kind, tensors in (("model", self.parameters), ("optimizer", self.optimizer.state())):
                own = {name: tensor for name, tensor in tensors.items() if not name.startswith(copies)}
                save_tensors(folder, kind, own, part=f"-stage{self.index}")


class _Calls(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function
