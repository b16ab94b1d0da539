"""How a job's processes come to be: this one alone, spawned from it, or already started by a launcher."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

from hydratune.errors import UserError
from hydratune.interrupts import handled_by
from hydratune.process import tune_process

GRACE_SECONDS = 5  # for the other ranks to notice a failure and record it, before they are killed


@dataclass(frozen=True)
class Placement:
    """One process's place in a job of several."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    rendezvous: str = "env://"


def launched_placement() -> Placement | None:
    """This process's place, if torchrun, `accelerate launch` or srun started it as one of several."""
    env = os.environ
    if int(env.get("WORLD_SIZE", 1)) > 1 and "RANK" in env:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        # A script that sets only RANK and WORLD_SIZE tells nothing of nodes.
        return Placement(rank, size, int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", 1)))
    if (size := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        address = env.get("MASTER_ADDR") or _first_host(env["SLURM_STEP_NODELIST"])
        port = env.get("MASTER_PORT") or 20_000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])) % 10_000
        local_size = -(-size // int(env["SLURM_STEP_NUM_NODES"]))
        return Placement(
            int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), local_size, f"tcp://{address}:{port}"
        )
    return None


def _first_host(nodes: str) -> str:
    return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]


@dataclass(order=True)
class _Failure:
    when: float  # the first failure is the cause, and the others are ranks that lost it
    message: str = field(compare=False)


def spawn(work: Callable[[Placement], Any], size: int, start_processes: Callable[..., Any]) -> Any:
    """Run `work` in `size` new processes and return the first one's result. If any fails, all end."""
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(size)]
    with tempfile.TemporaryDirectory(prefix="hydratune-") as meeting:
        # They meet in a file, so there is no port to choose or to leave open.
        arguments = (work, size, f"file://{meeting}/store", [sender for _, sender in pipes], _log_level())
        processes = start_processes(_run_rank, arguments, nprocs=size, join=False).processes

        def pass_on(*_: Any) -> None:
            for process in processes:
                process.terminate()

        try:
            with handled_by(pass_on):
                outcomes = _collect(processes, [receiver for receiver, _ in pipes])
        finally:
            for process in processes:
                process.kill()
                process.join()
    if failures := [outcome for outcome in outcomes.values() if isinstance(outcome, _Failure)]:
        if not (message := min(failures).message):
            raise KeyboardInterrupt
        raise UserError(message)
    return outcomes[0]


def _collect(processes: list[Any], receivers: list[Connection]) -> dict[int, Any]:
    """Each rank's result or failure, as far as they come in before the grace after a failure runs out."""
    outcomes: dict[int, Any] = {}
    running, deadline = set(range(len(processes))), None
    while running:
        signs = [*receivers, *(processes[rank].sentinel for rank in running)]
        if not wait(signs, None if deadline is None else max(deadline - time.monotonic(), 0)):
            break
        for rank in sorted(running):
            code = processes[rank].exitcode
            if receivers[rank].poll():
                outcomes[rank] = receivers[rank].recv()
            if code is not None:
                running.remove(rank)
                outcomes.setdefault(rank, _silent_end(rank, code))
        if deadline is None and any(isinstance(outcome, _Failure) for outcome in outcomes.values()):
            deadline = time.monotonic() + GRACE_SECONDS
    return outcomes


def _silent_end(rank: int, code: int) -> _Failure:
    if code in (-signal.SIGINT, -signal.SIGTERM):
        return _Failure(0, f"Rank {rank} was stopped before training began.")
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return _Failure(0, f"Rank {rank} {how}" + (", perhaps for lack of memory." if code == -signal.SIGKILL else "."))


def _log_level() -> int:
    return logging.getLogger("hydratune").getEffectiveLevel()


def _run_rank(
    rank: int, work: Callable[[Placement], Any], size: int, rendezvous: str, senders: list[Connection], log_level: int
) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    tune_process()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hydratune").setLevel(log_level)
    try:
        outcome = work(Placement(rank, size, rank, size, rendezvous))
    except KeyboardInterrupt:
        outcome = _Failure(time.time(), "")
    except UserError as error:
        outcome = _Failure(time.time(), f"{error} (rank {rank})")
    except Exception:
        outcome = _Failure(time.time(), f"Rank {rank} failed:\n{traceback.format_exc()}")
    with suppress(OSError):
        senders[rank].send(outcome)
    if isinstance(outcome, _Failure):
        sys.stdout.flush()
        os._exit(1)  # an orderly exit can wait for ever on the other ranks


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
