"""A second CUDA stream, for work that the next kernels do not need. It runs on the cores that they leave idle."""

from collections import deque
from collections.abc import Callable

import torch

MAX_UNFINISHED = 16  # under three blocks' worth, since each holds on to the memory that it reads


class SideStream:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._unfinished: deque[tuple[torch.cuda.Event, Callable[[], None]]] = deque()

    def start(self, work: Callable[[], None]) -> None:
        """`work` follows all that is queued. Until `finish`, nothing else may change its inputs or use its results."""
        self.finish(leaving=MAX_UNFINISHED - 1)
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                work()
        finally:  # a graph's recording cannot end, even in an error, until its streams have met again
            self._unfinished.append((self._stream.record_event(), work))

    def finish(self, leaving: int = 0) -> None:
        """The current stream waits for the work, and the host does not."""
        while len(self._unfinished) > leaving:
            done, _ = self._unfinished.popleft()
            done.wait()
