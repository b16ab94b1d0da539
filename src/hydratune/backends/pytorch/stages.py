"""Cutting a model into pipeline stages, before any of its weights are loaded."""

import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights

from hydratune.backends.pytorch.models import auto_class
from hydratune.backends.pytorch.networks import packing_obstacle
from hydratune.backends.pytorch.packed.families import FAMILIES
from hydratune.errors import UserError
from hydratune.strategy import Blueprint

PROBE_LAYERS, PROBE_VOCABULARY = 2, 1024
AFTER_ATTENTION = 0.75  # the share of a block's work that the last one skips when the head reads one row an example
# The first stage needs the most memory, for the embeddings and the microbatches in flight. So it wins a near tie.
FIRST_STAGE_RELIEF = 0.3  # of a block's work


@dataclass
class Stage:
    blocks: range
    device_map: dict[str, str]  # for each tensor, "meta" if it belongs to other stages alone


def cut(costs: list[float], stages: int) -> list[range]:
    """Runs of blocks, at least one each, such that the costliest run is as cheap as can be."""
    total = np.cumsum([0, *costs])
    # For each number of blocks covered so far: the costliest run, and the cuts that gave it.
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}
    for _ in range(stages):
        best = {
            end: min(
                (max(worst, total[end] - total[start]), [*cuts, end])
                for start, (worst, cuts) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, len(costs) + 1)
        }
    return [range(start, end) for start, end in pairwise(best[len(costs)][1])]


def plan_stage(blueprint: Blueprint, index: int, stages: int) -> Stage:
    architecture = blueprint.base.architecture
    if obstacle := packing_obstacle(_miniature(blueprint), torch.device("cpu")):
        raise UserError(f"hardware=pipeline needs the packed path, and {obstacle}. Use hardware=ddp.")
    if stages > architecture.num_hidden_layers:
        raise UserError(f"hardware.stages={stages} is more than the model's {architecture.num_hidden_layers} layers.")
    with init_empty_weights():
        skeleton = auto_class(blueprint.is_language).from_config(copy.deepcopy(architecture))
    skeleton.tie_weights()
    embedding, blocks, head = FAMILIES[architecture.model_type](skeleton)

    costs = [float(sum(weight.numel() for weight in block.stock.parameters())) for block in blocks]
    costs[0] *= 1 + FIRST_STAGE_RELIEF
    if head.reads == "scored":
        costs[-1] += skeleton.lm_head.weight.numel()
    elif head.reads != "mean":
        costs[-1] *= 1 - AFTER_ATTENTION
    runs = cut(costs, stages)

    stage_of = {part: 0 for part in (embedding.words, embedding.positions, embedding.types, embedding.norm) if part}
    for stage, run in enumerate(runs):
        stage_of |= {module: stage for block in run for module in blocks[block].stock.modules()}
    # What is neither embedding nor block is the head. A tied weight is kept wherever either of its modules is.
    modules = [module for module in skeleton.modules() if stage_of.get(module, stages - 1) == index]
    own = {weight for module in modules for weight in module.parameters(recurse=False)} | {*skeleton.buffers()}
    tensors = [*skeleton.named_parameters(remove_duplicate=False), *skeleton.named_buffers()]
    return Stage(runs[index], {name: "cpu" if tensor in own else "meta" for name, tensor in tensors})


def _miniature(blueprint: Blueprint) -> Any:
    """The same architecture with few layers and random weights, since no rank may hold the real one to probe."""
    small = copy.deepcopy(blueprint.base.architecture)
    small.num_hidden_layers = min(small.num_hidden_layers, PROBE_LAYERS)
    if getattr(small, "layer_types", None):
        small.layer_types = small.layer_types[:PROBE_LAYERS]
    small.vocab_size = PROBE_VOCABULARY
    if getattr(small, "pad_token_id", None):
        small.pad_token_id %= PROBE_VOCABULARY
    return auto_class(blueprint.is_language).from_config(small, dtype=torch.float32)
