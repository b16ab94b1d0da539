"""Ctrl-C, SIGTERM and SLURM's warning as a request to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


@contextmanager
def handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()  # no other may handle signals
    previous = {number: signal.signal(number, handler) for number in SIGNALS if in_main_thread}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class Interrupts:
    """A handler that raises KeyboardInterrupt, except while there is work to save."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._deferring = False

    def __call__(self, number: int, _: Any) -> None:
        is_second_ctrl_c = number == signal.SIGINT and number in self.received
        self.received.append(number)
        if is_second_ctrl_c or not self._deferring:
            raise KeyboardInterrupt

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Signals are only noted in `received`. A second Ctrl-C does not wait."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
