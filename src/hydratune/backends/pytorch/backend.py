"""PyTorch as a `Backend`."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.multiprocessing.spawn import start_processes

from hydratune.backends.pytorch.ddp import DataParallel
from hydratune.backends.pytorch.devices import torch_settings as applied
from hydratune.backends.pytorch.group import TorchRanks as join
from hydratune.backends.pytorch.group import device_count
from hydratune.backends.pytorch.profiler import profiled
from hydratune.backends.pytorch.single import SingleDevice
from hydratune.config.schema import Config, HardwareConfig
from hydratune.strategy import Blueprint, Objective, Ranks, Strategy

__all__ = ["applied", "build_strategy", "device_count", "join", "process_starter", "profiled"]


@contextmanager
def process_starter(hardware: HardwareConfig, size: int, warm: bool) -> Iterator[Callable[..., Any]]:
    """`mp.spawn`, or with `warm` the same from a server that has imported everything and touched no device."""
    forks = warm and sys.platform == "linux" and hardware.device != "npu"
    if forks:
        multiprocessing.set_forkserver_preload(["hydratune.backends.pytorch.preload"])
    method = "forkserver" if forks else "spawn"
    start = partial(start_processes, nprocs=size, join=False, start_method=method)
    yield lambda function, arguments: start(function, arguments).processes


def build_strategy(config: Config, blueprint: Blueprint, objective: Objective, ranks: Ranks) -> Strategy:
    if config.hardware.strategy == "pipeline":
        from hydratune.backends.pytorch.pipeline import Pipeline  # torch's pipelining takes a second to import

        return Pipeline(config, blueprint, objective, ranks)
    return (DataParallel if ranks.size > 1 else SingleDevice)(config, blueprint, objective, ranks)
