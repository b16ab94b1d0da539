"""Starting the processes of a job, for any backend."""

import multiprocessing
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from torch.multiprocessing.spawn import start_processes as mp_spawn


def start_processes(size: int, warm: bool, function: Callable[..., None], arguments: tuple[Any, ...]) -> list[Any]:
    """`mp.spawn`, or with `warm` the same from a server that has imported everything and touched no device."""
    if forks := warm and sys.platform == "linux" and not find_spec("torch_npu"):
        multiprocessing.set_forkserver_preload(["hydratune.backends.pytorch.preload"])
    return mp_spawn(function, arguments, size, join=False, start_method="forkserver" if forks else "spawn").processes
