"""PyTorch as a `Backend`."""

import torch

from hydratune.backends.pytorch.ddp import DataParallel
from hydratune.backends.pytorch.devices import pick_device
from hydratune.backends.pytorch.devices import torch_settings as applied
from hydratune.backends.pytorch.group import TorchRanks as join
from hydratune.backends.pytorch.group import device_count
from hydratune.backends.pytorch.profiler import profiled
from hydratune.backends.pytorch.single import SingleDevice
from hydratune.config.schema import Config
from hydratune.errors import UserError
from hydratune.strategy import Blueprint, Objective, Ranks, Strategy

__all__ = ["applied", "build_strategy", "check", "device_count", "join", "profiled"]


def check(config: Config) -> None:
    pick_device(config.hardware)


def build_strategy(config: Config, blueprint: Blueprint, objective: Objective, ranks: Ranks) -> Strategy:
    try:
        return _strategy_class(config, ranks)(config, blueprint, objective, ranks)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The model and its optimizer's state do not fit the device. Set model.lora.rank=8, or spread them over "
            "more devices with hardware=pipeline."
        ) from error


def _strategy_class(config: Config, ranks: Ranks) -> type[SingleDevice]:
    if config.hardware.strategy == "pipeline":
        from hydratune.backends.pytorch.pipeline import Pipeline  # torch's pipelining takes a second to import

        return Pipeline
    return DataParallel if ranks.size > 1 else SingleDevice
