"""Which steps a profiler sees, whichever framework's it is."""

from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any, NamedTuple

from hydratune.config.schema import ProfilerConfig
from hydratune.data.feed import Step


class Window(NamedTuple):
    wait: int
    warmup: int
    active: int

    @classmethod
    def of(cls, settings: ProfilerConfig, steps_left: int) -> "Window":
        """A short run skips fewer steps."""
        spare = max(steps_left - settings.active, 0)
        warmup = min(settings.warmup, spare)
        return cls(min(settings.wait, spare - warmup), warmup, settings.active)

    def around(self, steps: Iterator[Step], profile: Any) -> Generator[Step, None, None]:
        with profile:
            for step in islice(steps, sum(self)):
                yield step
                profile.step()
        yield from steps
