"""Starting a job's processes from this one, and ending them all when one fails."""

import logging
import multiprocessing
import os
import signal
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
from hydratune.launching.interrupts import SIGNALS, handled_by
from hydratune.launching.placement import ALONE, Placement
from hydratune.process import tune_process

GRACE_SECONDS = 5  # for the other ranks to notice a failure and record it, before they are killed


class RankLost(UserError):
    """A rank ended without a word."""


@dataclass(order=True)
class _Failure:
    when: float  # the first failure is the cause, and the others are ranks that lost it
    error: BaseException = field(compare=False)


def spawn(work: Callable[[Placement], Any], size: int, start: Callable[..., Any], raises_on_signal: bool) -> Any:
    """Run `work` in `size` new processes and return the first one's result. If any fails, all end."""
    received: list[int] = []
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(size)]
    with tempfile.TemporaryDirectory(prefix="hydratune-") as meeting:
        # They meet in a file, so there is no port to choose or to leave open.
        rendezvous, log_level = f"file://{meeting}/store", logging.getLogger("hydratune").getEffectiveLevel()
        processes = start(_run_rank, (work, size, rendezvous, [end for _, end in pipes], log_level, dict(os.environ)))

        def pass_on(number: int, _: Any) -> None:
            received.append(number)
            for process in processes:
                if number == signal.SIGUSR2:
                    with suppress(ProcessLookupError):
                        os.kill(process.pid, number)
                else:  # a rank that has had the terminal's Ctrl-C must not get a second
                    process.terminate()

        try:
            with handled_by(pass_on):
                outcomes = _collect(processes, [receiver for receiver, _ in pipes])
        finally:
            for process in processes:
                process.kill()
                process.join()
    if failures := [outcome for outcome in outcomes.values() if isinstance(outcome, _Failure)]:
        raise min(failures).error
    if received and raises_on_signal:
        raise KeyboardInterrupt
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
    if -code in SIGNALS:  # before it had begun to listen for them
        return _Failure(0, KeyboardInterrupt())
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    hint = ", perhaps for lack of memory." if code == -signal.SIGKILL else "."
    return _Failure(0, RankLost(f"Rank {rank} {how}{hint}"))


def _run_rank(
    rank: int,
    work: Callable[[Placement], Any],
    size: int,
    rendezvous: str,
    senders: list[Connection],
    log_level: int,
    environment: dict[str, str],
) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(environment)  # a forked rank has its server's
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    tune_process()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hydratune").setLevel(log_level)
    try:
        outcome = work(Placement(rank, size, rank, size, rendezvous) if size > 1 else ALONE)
    except KeyboardInterrupt:
        outcome = _Failure(time.time(), KeyboardInterrupt())
    except UserError as error:
        outcome = _Failure(time.time(), type(error)(f"{error} (rank {rank})" if size > 1 else str(error)))
    except Exception:
        outcome = _Failure(time.time(), UserError(f"Rank {rank} failed:\n{traceback.format_exc()}"))
    with suppress(OSError):
        senders[rank].send(outcome)
    if isinstance(outcome, _Failure):
        sys.stdout.flush()
        os._exit(1)  # an orderly exit can wait for ever on the other ranks


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
