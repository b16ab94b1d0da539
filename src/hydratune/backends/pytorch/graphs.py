"""CUDA graphs: a small model's kernels take longer to launch than to run, and a graph launches them all at once."""

import gc
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from hydratune.backends.pytorch.side_stream import SideStream

MAX_GRAPHS = 256


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    """They run one at a time, so they share one pool of memory."""

    def __init__(self) -> None:
        self.recordings: dict[Hashable, Recording] = {}
        self._seen: set[Hashable] = set()
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.side_stream = SideStream()

    def run(self, work: Callable[[], Tensor], inputs: list[Tensor], variant: Hashable) -> Tensor:
        """The result of `work`, which holds until the next call.

        Calls with one `variant` and the same shapes of `inputs` must launch the same kernels, on `inputs` and on
        tensors that never move. The first runs as it is, which lets libraries set up, and the second is recorded.
        """
        key = (variant, *(each.shape for each in inputs))
        if key not in self.recordings:
            if key not in self._seen or len(self.recordings) == MAX_GRAPHS:
                self._seen.add(key)
                return work()
            self.recordings[key] = self._record(work, inputs)
        recording = self.recordings[key]
        for place, values in zip(recording.inputs, inputs, strict=True):
            place.copy_(values)
        recording.graph.replay()
        return recording.output

    def _record(self, work: Callable[[], Tensor], inputs: list[Tensor]) -> Recording:
        """Not with `torch.cuda.graph`, which waits for the device and empties the allocator's cache."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        self._stream.wait_stream(torch.cuda.current_stream())  # it resets the seed that running graphs read
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's thread goes on polling
            gc.disable()  # freeing an earlier run's graph would spoil this one
            try:
                output = work()
            finally:
                graph.capture_end()
                if collects:
                    gc.enable()
        torch.cuda.current_stream().wait_stream(self._stream)
        return Recording(graph, inputs, output)
