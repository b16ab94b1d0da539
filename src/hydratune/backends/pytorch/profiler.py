"""torch.profiler over a bounded window of steps."""

from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path

import torch

from hydratune.config.schema import ProfilerConfig
from hydratune.data.feed import Step
from hydratune.strategy import Ranks

TABLE_ROWS = 25


def profiled(
    steps: Iterator[Step], steps_left: int, settings: ProfilerConfig, folder: Path, ranks: Ranks
) -> Generator[Step, None, None]:
    """The same steps, with the profiler on while the loop works on some of them. A short run skips fewer."""
    spare = max(steps_left - settings.active, 0)
    warmup = min(settings.warmup, spare)
    wait = min(settings.wait, spare - warmup)

    def report(profile: torch.profiler.profile) -> None:
        folder.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(folder / f"trace-rank{ranks.rank}.json"))
        order = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
        table = profile.key_averages().table(sort_by=order, row_limit=TABLE_ROWS)
        (folder / f"operators-rank{ranks.rank}.txt").write_text(table)
        if ranks.is_main:
            print(table)

    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=wait, warmup=warmup, active=settings.active, repeat=1),
        on_trace_ready=report,
        record_shapes=settings.shapes,
        profile_memory=settings.memory,
        with_stack=settings.stacks,
    ) as profile:
        for step in islice(steps, wait + warmup + settings.active):
            yield step
            profile.step()
    yield from steps
