"""A job's processes as a torch.distributed group: NCCL or HCCL between devices, gloo between CPUs and for talk."""

import os
import sys
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from hydratune.backends.pytorch.devices import pick_device
from hydratune.config.schema import HardwareConfig
from hydratune.errors import UserError
from hydratune.launching.placement import Placement
from hydratune.process import share_of_cores
from hydratune.strategy import Ranks

COLLECTIVES = {"cuda": "nccl", "npu": "hccl"}
TIMEOUT = timedelta(hours=1)  # the others wait this long while one rank downloads, tokenizes or saves


def device_count(hardware: HardwareConfig) -> int:
    """How many processes to spawn: `hardware.devices`, else one for each GPU."""
    if hardware.strategy == "single":
        return 1
    device = pick_device(hardware)
    if device.type == "mps":
        raise UserError(f"hardware={hardware.strategy} cannot use mps. Use hardware=single, or hardware.device=cpu.")
    if device.type == "cpu":
        return hardware.devices or hardware.stages or 2
    found = torch.get_device_module(device).device_count()
    if (hardware.devices or 0) > found:
        raise UserError(f"hardware.devices={hardware.devices}, but torch finds {found} {device.type} device(s) here.")
    return hardware.devices or found


class TorchRanks(Ranks):
    def __init__(self, placement: Placement, hardware: HardwareConfig) -> None:
        self.rank, self.size, self.local_size = placement.rank, placement.size, placement.local_size
        if placement.local_size == placement.size:  # one machine: nothing listens beyond it
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        if (kind := pick_device(hardware).type) in COLLECTIVES:
            module = torch.get_device_module(kind)
            module.set_device(placement.device_index(module.device_count()))
        backend = COLLECTIVES.get(kind, "gloo")
        distributed.init_process_group(backend, placement.rendezvous, TIMEOUT, self.size, self.rank)
        distributed.all_reduce(torch.zeros(1, device=kind))  # NCCL allocates at first use: now, while there is room
        # On the host, so that a vote never waits for a GPU.
        self.talk: Any = distributed.new_group(backend="gloo", timeout=TIMEOUT)

    def gather[Value](self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self.talk)
        return values

    def threads(self) -> int:
        return share_of_cores(self.local_size)  # also where it has a node to itself: torchrun leaves it one thread

    def close(self) -> None:
        distributed.destroy_process_group()
