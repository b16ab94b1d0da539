"""One stream of events, sent to the console, metrics.jsonl and TensorBoard."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from hydratune.config.schema import Config
from hydratune.reporting.console import Display
from hydratune.reporting.tensorboard import Board
from hydratune.runs.checkpoints import Progress
from hydratune.runs.folder import RunFolder
from hydratune.storage import atomic

type Event = dict[str, Any]


class Reporter:
    """Reports nothing, as every rank but the first should."""

    def stepped(self, progress: Progress) -> None:
        pass

    def scoring(self, split: str, done: int, total: int) -> None:
        pass

    def log(self, step: int, split: str, values: dict[str, Any]) -> None:
        pass

    def concluded(self, result: dict[str, Any]) -> None:
        pass


class MainReporter(Reporter):
    def __init__(self, lines: TextIO, board: Board, display: Display) -> None:
        self.lines, self.board, self.display = lines, board, display

    def stepped(self, progress: Progress) -> None:
        self.display.advance(progress.step, progress.tokens)

    def scoring(self, split: str, done: int, total: int) -> None:
        self.display.note(f"scoring {split}: {done:,}/{total:,} rows")

    def log(self, step: int, split: str, values: dict[str, Any]) -> None:
        event = {"step": step, "split": split, **values, "time": round(time.time(), 3)}
        event = {name: value for name, value in event.items() if name not in ("per_class", "diagnosis")}
        self.lines.write(json.dumps(event, ensure_ascii=False) + "\n")
        self.lines.flush()
        self.board.add(event)
        self.display.show(event)

    def concluded(self, result: dict[str, Any]) -> None:
        """TensorBoard's HParams view shows a curve's last value, which need not be the best model's."""
        metric = result["metric"]
        scores = {
            f"{split}_{metric}": result[split][metric] for split in ("valid", "test") if metric in (result[split] or {})
        }
        self.board.add({"step": result["best_step"], "split": "best", "time": time.time(), **scores})


def read_events(path: Path) -> list[Event]:
    events = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # a kill can cut the last line short
            events.append(json.loads(line))
    return events


@contextmanager
def reporting(folder: RunFolder, config: Config, total_steps: int, progress: Progress) -> Iterator[Reporter]:
    """Report from `progress` on. What a killed run logged beyond its checkpoint is dropped, since it runs again."""
    last = {"train": progress.step, "valid": progress.step - progress.evaluation_due, "test": -1}
    kept = [event for event in read_events(folder.metrics) if event["step"] <= last[event["split"]]]
    with atomic(folder.metrics) as draft:
        draft.write_text("".join(json.dumps(event, ensure_ascii=False) + "\n" for event in kept), encoding="utf-8")
    with ExitStack() as stack:
        yield MainReporter(
            stack.enter_context(folder.metrics.open("a", encoding="utf-8")),
            stack.enter_context(closing(Board(folder.tensorboard, config, kept))),
            stack.enter_context(closing(Display(total_steps, progress.step, progress.tokens))),
        )
