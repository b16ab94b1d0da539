"""torch.profiler over a bounded window of steps."""

from collections.abc import Generator, Iterator
from pathlib import Path

import torch

from hydratune.backends.profiling import Window
from hydratune.config.schema import ProfilerConfig
from hydratune.data.feed import Step
from hydratune.strategy import Ranks

TABLE_ROWS = 25


def profiled(
    steps: Iterator[Step], steps_left: int, settings: ProfilerConfig, folder: Path, ranks: Ranks
) -> Generator[Step, None, None]:
    window = Window.of(settings, steps_left)

    def report(profile: torch.profiler.profile) -> None:
        folder.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(folder / f"trace-rank{ranks.rank}.json"))
        order = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
        table = profile.key_averages().table(sort_by=order, row_limit=TABLE_ROWS)
        (folder / f"operators-rank{ranks.rank}.txt").write_text(table)
        if ranks.is_main:
            print(table)

    return window.around(
        steps,
        torch.profiler.profile(
            schedule=torch.profiler.schedule(**window._asdict(), repeat=1),
            on_trace_ready=report,
            record_shapes=settings.shapes,
            profile_memory=settings.memory,
            with_stack=settings.stacks,
        ),
    )
