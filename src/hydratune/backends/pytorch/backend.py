"""PyTorch as a `Backend`."""

from hydratune.backends.pytorch.ddp import DataParallel
from hydratune.backends.pytorch.devices import pick_device
from hydratune.backends.pytorch.devices import torch_settings as applied
from hydratune.backends.pytorch.group import TorchRanks as join
from hydratune.backends.pytorch.group import device_count
from hydratune.backends.pytorch.profiler import profiled
from hydratune.backends.pytorch.single import SingleDevice
from hydratune.config.schema import Config
from hydratune.strategy import Blueprint, Objective, Ranks, Strategy

__all__ = ["applied", "build_strategy", "check", "device_count", "join", "profiled"]


def check(config: Config) -> None:
    pick_device(config.hardware)


def build_strategy(config: Config, blueprint: Blueprint, objective: Objective, ranks: Ranks) -> Strategy:
    if config.hardware.strategy == "pipeline":
        from hydratune.backends.pytorch.pipeline import Pipeline  # torch's pipelining takes a second to import

        return Pipeline(config, blueprint, objective, ranks)
    return (DataParallel if ranks.size > 1 else SingleDevice)(config, blueprint, objective, ranks)
