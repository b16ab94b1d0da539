"""A progress bar on a terminal, plain lines elsewhere, and tables."""

import re
import shlex
import time
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

RATE_WINDOW_STEPS = 50
SILENCE_SECONDS = 30


def console() -> Console:
    """Prints users' text as it is, and never folds a path in two."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Control characters in users' text would steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def figure(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) >= 1e-3 or not value else f"{value:.2e}"
    return f"{value:,}" if type(value) is int else "" if value is None else printable(str(value))


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(printable(heading), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(figure, row))
    out = console()
    if not out.is_terminal:
        out.width = 1_000  # a log file has no edge to fold at
    out.print(table, "", sep="\n")


def print_metrics(splits: dict[str, dict[str, Any]]) -> None:
    names = {
        name: None for metrics in splits.values() for name, value in metrics.items() if not isinstance(value, dict)
    }
    print_table(["", *splits], ([name, *(metrics.get(name) for metrics in splits.values())] for name in names))


def print_stop(step: int, folder: Path) -> None:
    console().print(f"Stopped after step {step:,}. Continue with: resume={shlex.quote(str(folder))}")


def print_result(result: dict[str, Any], folder: Path) -> None:
    out = console()
    if result["status"] == "pruned":
        out.print(f"Pruned after step {result['steps']:,}.")
        return
    if result["status"] != "completed":
        print_stop(result["steps"], folder)
        return
    out.print()
    print_metrics({split: result[split] for split in ("valid", "test") if result[split]})
    out.print(
        f"Training time {duration(result['train_seconds'])} for {result['steps']:,} steps and {result['tokens']:,} "
        f"tokens; best {result['metric']} at step {result['best_step']:,}.\nModel: {folder / 'model'}\n"
        f"Report: {folder / 'report.html'}"
    )


class Display:
    def __init__(self, total_steps: int, step: int, tokens: int) -> None:
        self.total_steps, self.out, self.loss, self.noted = total_steps, console(), "", 0.0
        self.marks = deque([(time.monotonic(), step, tokens)], maxlen=RATE_WINDOW_STEPS)
        columns = (BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}"))
        self.bar = Progress(*columns, console=self.out, refresh_per_second=2, transient=True)
        self.task = self.bar.add_task("starting", total=total_steps, completed=step)
        if self.out.is_terminal:
            self.bar.start()

    def advance(self, step: int, tokens: int) -> None:
        self.marks.append((time.monotonic(), step, tokens))
        self.bar.update(self.task, completed=step, description=self._status())

    def note(self, text: str) -> None:
        """Say what is going on between steps. A log gets a line only after a long silence."""
        self.bar.update(self.task, description=text)
        if not self.out.is_terminal and time.monotonic() - max(self.marks[-1][0], self.noted) > SILENCE_SECONDS:
            self.out.print(text)
            self.noted = time.monotonic()

    def show(self, event: dict[str, Any]) -> None:
        line = f"step {event['step']}/{self.total_steps}"
        if event["split"] == "train":
            self.loss = f"loss {figure(event['loss'])}  "
            if not self.out.is_terminal:
                self.out.print(f"{line}  {self._status()}")
        else:
            shown = (
                f"{name} {figure(value)}"
                for name, value in event.items()
                if isinstance(value, float) and name != "time"
            )
            self.out.print("  ".join([line, event["split"], *shown]))
            self.marks = deque([(time.monotonic(), *self.marks[-1][1:])], maxlen=RATE_WINDOW_STEPS)

    def close(self) -> None:
        if self.out.is_terminal:
            self.bar.stop()

    def _status(self) -> str:
        seconds, steps, tokens = (now - then for now, then in zip(self.marks[-1], self.marks[0], strict=True))
        left = (self.total_steps - self.marks[-1][1]) * seconds / steps
        return f"{self.loss}{tokens / seconds:,.0f} tokens/s  {duration(left)} left"
