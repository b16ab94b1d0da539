"""MindSpore's profiler over a bounded window of steps."""

from collections.abc import Generator, Iterator
from pathlib import Path

from mindspore import profiler

from hydratune.backends.profiling import Window
from hydratune.config.schema import ProfilerConfig
from hydratune.data.feed import Step
from hydratune.strategy import Ranks


def profiled(
    steps: Iterator[Step], steps_left: int, settings: ProfilerConfig, folder: Path, ranks: Ranks
) -> Generator[Step, None, None]:
    window = Window.of(settings, steps_left)
    return window.around(
        steps,
        profiler.profile(
            schedule=profiler.schedule(**window._asdict(), repeat=1),
            on_trace_ready=profiler.tensorboard_trace_handler(str(folder), f"rank{ranks.rank}"),
            record_shapes=settings.shapes,
            profile_memory=settings.memory,
            with_stack=settings.stacks,
            start_profile=False,
        ),
    )
