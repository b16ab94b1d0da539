"""`predict` and `eval` beside a bf16 `transformers.pipeline` at its best batch size, on short and on long texts.

    python benchmarks/scoring.py --data DIR

Each side has a process of its own, and is timed from loading the model to its last result. Imports are not timed.
Where the hardware has no bf16, both sides use fp32.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from measure import print_figures, run, script, take_turns, verdict
from workloads import add_locations, located, read

ROWS = {"sst2-lora": 6000, "imdb-bert": 400}
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
REQUIRED = 1.5


def time_ours(command: str, folder: Path) -> None:
    from hydratune.commands.evaluate import evaluate
    from hydratune.commands.predict import predict
    from hydratune.config.schema import DataConfig, EvalConfig, PredictConfig

    rows, started = str(folder / "rows.parquet"), time.perf_counter()
    if command == "predict":
        predict(PredictConfig(str(folder / "run"), rows, str(folder / "out.jsonl")), [])
    else:
        evaluate(EvalConfig(str(folder / "run"), DataConfig(path=rows)), ["data.path"])
    print_figures(seconds=time.perf_counter() - started)


def time_pipeline(batch_size: int, folder: Path) -> None:
    """With a batch size of 0, find the best one on a part of the rows instead."""
    from peer import best_precision
    from transformers import pipeline

    from hydratune.backends.pytorch.devices import PRECISIONS

    dtype = PRECISIONS[best_precision()]
    started, texts = time.perf_counter(), read(str(folder / "rows.parquet")).iloc[:, 0].tolist()
    classify = pipeline("text-classification", model=str(folder / "run/model"), dtype=dtype, truncation=True)
    if batch_size:
        classify(texts, batch_size=batch_size)
        print_figures(seconds=time.perf_counter() - started)
        return
    part, seconds = texts[: len(texts) // 12], {}
    for size in (size for size in BATCH_SIZES if size <= len(part) // 4):
        classify(part, batch_size=size)  # a long run meets few new shapes
        started = time.perf_counter()
        classify(part, batch_size=size)
        seconds[size] = time.perf_counter() - started
    print_figures(batch_size=min(seconds, key=lambda size: seconds[size]))


def compare(name: str, args: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        work, rows = located(name, args), f"{folder}/rows.parquet"
        read(work.file).sample(ROWS[name], random_state=0).to_parquet(rows, index=False)
        quick = ["trainer.max_steps=1", "data.limit=4", f"hydra.run.dir={folder}/run"]
        run([sys.executable, "-m", "experiments.train", *replace(work, file=rows).overrides(), *quick])

        def side(which: str | int) -> list[str]:
            return script("scoring.py", "--data", args.data, "--side", which, folder)

        best = int(run(side(0))["batch_size"])
        figures = take_turns({"predict": side("predict"), "eval": side("eval"), "pipeline": side(best)}, args.rounds)
    seconds = {side: each["seconds"] for side, each in figures.items()}
    ratio = seconds["pipeline"] / max(seconds["predict"], seconds["eval"])
    return verdict(f"{ROWS[name]} rows of {name.partition('-')[0]}", ratio, REQUIRED, seconds | {"batch_size": best})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    add_locations(parser)
    args = parser.parse_args()
    if not args.side:
        met = [compare(name, args) for name in ROWS]
        sys.exit(not all(met))
    from hydratune.process import tune_process

    tune_process()
    which, folder = args.side[0], Path(args.side[1])
    if which.isdecimal():
        time_pipeline(int(which), folder)
    else:
        time_ours(which, folder)


if __name__ == "__main__":
    main()
