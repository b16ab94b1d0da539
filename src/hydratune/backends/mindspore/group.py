"""A job's processes as a MindSpore cluster: HCCL between cards, MCCL between CPUs."""

import os
import pickle
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import mindspore as ms
import numpy as np
from mindspore import communication, ops

from hydratune.backends.mindspore.devices import card_count, configure
from hydratune.config.schema import HardwareConfig
from hydratune.launching.placement import MSRUN, Placement
from hydratune.storage import atomic
from hydratune.strategy import Ranks

SHORT_WORDS = 32  # enough for a vote, which then takes one round
# It ignores the signals on which the workers save, and the kernel ends it with the worker that started it.
SCHEDULER = """
import ctypes, signal
ctypes.CDLL(None).prctl(1, signal.SIGKILL)
import mindspore
for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR2:
    signal.signal(number, signal.SIG_IGN)
mindspore.set_device("CPU")
mindspore.communication.init()
"""


class MindSporeRanks(Ranks):
    def __init__(self, placement: Placement, hardware: HardwareConfig) -> None:
        self.local_size, card = placement.local_size, None
        if placement.rendezvous != MSRUN:
            _do_as_msrun(placement)
            card = None if hardware.device == "cpu" else placement.device_index(card_count())
        configure(replace(hardware, threads=hardware.threads or self.threads()), card)
        communication.init("mccl" if hardware.device == "cpu" else "hccl")
        if os.environ["MS_ROLE"] == "MS_SCHED":  # msrun gives it the same command; MindSpore serves until all have left
            sys.exit(0)
        self.rank, self.size = communication.get_rank(), communication.get_group_size()
        self._all_gather = ops.AllGather()

    def gather[Value](self, value: Value) -> list[Value]:
        """MCCL carries only floats, so each holds two bytes."""
        message = pickle.dumps(value)
        words = np.frombuffer(message + b"\0" * (len(message) % 2), np.uint16)
        start = self._exchange(np.concatenate([divmod(len(words), 2**16), words[:SHORT_WORDS]]), SHORT_WORDS + 2)
        longest = int((start[:, 0].astype(int) * 2**16 + start[:, 1]).max())
        rows = start[:, 2:] if longest <= SHORT_WORDS else self._exchange(words, 1 << longest.bit_length())
        return [pickle.loads(row.tobytes()) for row in rows]

    def _exchange(self, words: np.ndarray, size: int) -> np.ndarray:
        padded = ms.Tensor(np.pad(words, (0, size - len(words))).astype(np.float32))
        return self._all_gather(padded).asnumpy().astype(np.uint16).reshape(self.size, size)


def _do_as_msrun(placement: Placement) -> None:
    """Set a worker's variables, and on the first rank start the scheduler through which the workers meet."""
    host, port = _scheduler_address(placement)
    os.environ.update(MS_WORKER_NUM=str(placement.size), MS_SCHED_HOST=host, MS_SCHED_PORT=str(port))
    if placement.rank == 0:
        subprocess.Popen([sys.executable, "-c", SCHEDULER], env=os.environ | {"MS_ROLE": "MS_SCHED"}, process_group=0)
    os.environ.update(MS_ROLE="MS_WORKER", MS_NODE_ID=str(placement.rank), RANK_ID=str(placement.rank))


def _scheduler_address(placement: Placement) -> tuple[str, int]:
    place = urlsplit(placement.rendezvous)
    if place.scheme == "env":  # torchrun listens on MASTER_PORT itself
        return socket.gethostbyname(os.environ["MASTER_ADDR"]), int(os.environ["MASTER_PORT"]) + 1
    if place.scheme == "tcp":
        return socket.gethostbyname(str(place.hostname)), int(place.port or 0)
    note = Path(place.path)
    if placement.rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as probe, atomic(note) as draft:
            draft.write_text(str(probe.getsockname()[1]))
    while not note.exists():
        time.sleep(0.05)
    return "127.0.0.1", int(note.read_text())
