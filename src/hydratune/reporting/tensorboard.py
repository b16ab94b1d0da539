"""TensorBoard's event files, written without a tensor framework."""

import time
import zlib
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from hydratune.config.schema import Config, flatten
from hydratune.storage import remove

NOT_CURVES = ("step", "time", "epoch", "examples", "scored_tokens")


class Board:
    """A view of metrics.jsonl. Each start rebuilds it from `history`, so no step is drawn twice."""

    def __init__(self, folder: Path, config: Config, history: list[dict[str, Any]]) -> None:
        remove(folder)
        folder.mkdir()
        # EventFileWriter would meet a full disk in a thread of its own, and print a traceback from there.
        self.writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self.writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        settings = {
            key: value if isinstance(value, bool | int | float) else str(value)
            for key, value in flatten(config).items()
            if value is not None and key != "resume"
        }
        run = folder.parent  # TensorBoard averages the runs that share a name
        name = f"{run.parent.name}/{run.name} {zlib.crc32(bytes(run)):08x}"
        self._write(hparams_pb(settings, trial_id=name), 0, time.time())
        self.writer.flush()
        for event in history:
            self.add(event)

    def add(self, event: dict[str, Any]) -> None:
        for name, value in event.items():
            tag = f"{event['split']}/{name}"
            if isinstance(value, int | float) and name not in NOT_CURVES:
                self._write(scalar_pb(tag, value), event["step"], event["time"])
            elif name == "samples":
                self._write(text_pb(tag, _as_code(value)), event["step"], event["time"])
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()

    def _write(self, summary: Any, step: int, when: float) -> None:
        self.writer.write(Event(summary=summary, step=step, wall_time=when).SerializeToString())


def _as_code(samples: list[dict[str, str]]) -> str:
    """TensorBoard renders Markdown; in an indented block, users' text stays text."""
    text = "\n\n".join("\n".join(f"{key}: {value}" for key, value in sample.items()) for sample in samples)
    return "\n".join(f"    {line}" for line in text.splitlines())
