"""Time and memory on 100,000 rows and on a million, for preparation, streaming and `predict`.

    python benchmarks/scale.py

The rows are made up from the demo's words and the models are tiny, so that handling the rows is what is timed.
"""

import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hydratune

SIZES = (100_000, 1_000_000)
MAX_TIME_RATIO, MAX_MEMORY_RATIO = 12, 1.05  # memory is allowed the noise between runs
TINY = [f"model.scratch.{size}" for size in ("layers=1", "width=16", "heads=1", "hidden=16")]


def write_rows(path: Path, count: int) -> None:
    demo, rng = Path(str(hydratune.compose().data.path), "train.csv"), random.Random(0)
    words = demo.read_text().split()
    with path.open("w", newline="") as file:
        rows = ((" ".join(rng.choices(words, k=rng.randint(4, 20))), rng.choice("abc")) for _ in range(count))
        csv.writer(file).writerows([("text", "label"), *rows])


def stream_an_epoch(rows: str) -> None:
    """All that training does with a stream, without the model, whose memory varies with the batch."""
    from hydratune.training.dataset import prepare, read_splits

    columns = ["data.prompt=text", "data.answer=label"]
    config = hydratune.compose("data=qa", "model=gpt2", "data.streaming=true", f"data.path={rows}", *columns)
    next(step for step in prepare(config, read_splits(config.data)).feed.steps(0) if step.ends_epoch)


def measure(*arguments: str) -> tuple[float, float]:
    """Seconds, and peak memory in GB. GNU time starts the command, since a child inherits its parent's peak."""
    started = time.perf_counter()
    timed = ["/usr/bin/time", "--format=%M", sys.executable, *arguments]
    done = subprocess.run(timed, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - started, int(done.stderr.split()[-1]) * 1024 / 1e9


def main() -> None:
    figures: dict[str, list[tuple[float, float]]] = {"preparation": [], "streaming": [], "predict": []}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HYDRATUNE_CACHE"] = f"{folder}/cache"
        measure("-m", "experiments.train", "model=scratch", *TINY, "trainer=smoke", f"hydra.run.dir={folder}/run")
        for size in SIZES:
            write_rows(rows := Path(folder, f"{size}.csv"), size)
            commands = {
                "preparation": ["-m", "experiments.inspect_data", "data=table", f"data.path={rows}", "model=tiny"],
                "streaming": [__file__, str(rows)],
                "predict": ["-m", "experiments.predict", f"run={folder}/run", f"input={rows}", f"output={folder}/out"],
            }
            for name, command in commands.items():
                figures[name].append(measure(*command))
    missed = False
    for name, ((seconds, memory), (more_seconds, more_memory)) in figures.items():
        grows = name != "preparation" and more_memory > MAX_MEMORY_RATIO * memory
        missed |= (miss := grows or more_seconds > MAX_TIME_RATIO * seconds)
        print(
            f"{name}: {seconds:.1f} s and {memory:.2f} GB, then {more_seconds:.1f} s and {more_memory:.2f} GB",
            "MISSED" * miss,
        )
    sys.exit(missed)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        stream_an_epoch(sys.argv[1])
    else:
        main()
