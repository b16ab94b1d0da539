"""A job's processes as a torch.distributed group: NCCL between GPUs, gloo between CPUs and for small talk."""

import os
import sys
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import distributed

from hydratune.backends.pytorch.devices import pick_device
from hydratune.config.schema import HardwareConfig
from hydratune.errors import UserError
from hydratune.placement import Placement
from hydratune.strategy import Ranks, Value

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
    found = torch.cuda.device_count()
    if (hardware.devices or 0) > found:
        raise UserError(f"hardware.devices={hardware.devices}, but torch finds {found} GPU(s) here.")
    return hardware.devices or found


class TorchRanks(Ranks):
    def __init__(self, placement: Placement, hardware: HardwareConfig) -> None:
        self.rank, self.size, self.local_size = placement.rank, placement.size, placement.local_size
        if placement.local_size == placement.size:  # one machine: nothing listens beyond it
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        if on_gpus := pick_device(hardware).type == "cuda":
            torch.cuda.set_device(placement.device_index(torch.cuda.device_count()))
        distributed.init_process_group(
            "nccl" if on_gpus else "gloo", placement.rendezvous, TIMEOUT, self.size, self.rank
        )
        # On the host, so that a vote never waits for a GPU.
        self.talk = distributed.new_group(backend="gloo", timeout=TIMEOUT)

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self.talk)
        return values

    def threads(self) -> int:
        """This rank's share of the machine's cores, within those that it is bound to."""
        cores = psutil.cpu_count(logical=False) or 1
        allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else cores
        is_own = "SLURM_CPU_BIND_LIST" in os.environ
        return max(min(allowed, cores // self.local_size) if is_own else min(allowed, cores) // self.local_size, 1)

    def close(self) -> None:
        distributed.destroy_process_group()
