"""What a sweep costs beyond its training, and what pruning saves.

python benchmarks/sweeps.py --data DIR [overhead] [search]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from measure import run, train_command
from workloads import add_locations

JOBS, MAX_OVERHEAD_SECONDS, MAX_GROWTH = 30, 2.0, 1.05
MAX_LOSS, MAX_STEP_SHARE = 0.01, 0.5
SEARCH = [
    *("hydra/sweeper=optuna", "hydra.sweeper.n_trials=16"),
    *(
        "data=sst2",
        "model=tiny",
        "data.limit=16000",
        "trainer.epochs=1",
        "trainer.batch_size=32",
        "trainer.eval_every=50",
    ),
    *(
        "trainer.lr=tag(log,interval(1e-5,3e-3))",
        "trainer.weight_decay=interval(0,0.1)",
        "model.dropout=interval(0,0.3)",
    ),
]


def results(folder: Path) -> list[dict[str, Any]]:
    paths = sorted(folder.glob("*/result.json"), key=lambda path: int(path.parent.name))
    return [json.loads(path.read_text()) for path in paths]


def overhead(folder: Path, _: argparse.Namespace) -> bool:
    """All but the steps counts: start-up, loading, scoring, saving, the export and the reports."""
    command = train_command("-m", "model=tiny", "trainer=smoke", f"seed=range({JOBS})", f"hydra.sweep.dir={folder}")
    started, sweep_gb = time.perf_counter(), {}
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if (done := len(list(folder.glob("*/result.json")))) not in sweep_gb and done < JOBS:
                sweep_gb[done] = sum(each.memory_info().rss for each in [process, *process.children()]) / 1e9
            time.sleep(0.2)
    jobs = results(folder)
    seconds = (time.perf_counter() - started - sum(job["seconds"]["training"] for job in jobs)) / JOBS
    job_gb = [job["devices"][0]["peak_memory_gb"] for job in jobs]
    second, last = sweep_gb[2] + job_gb[1], sweep_gb[JOBS - 1] + job_gb[-1]
    print(f"overhead: {seconds:.2f} s a job, under {MAX_OVERHEAD_SECONDS} required")
    print(f"memory: {second:.2f} GB at the second job and {last:.2f} GB at the last, within {MAX_GROWTH}x required")
    return not process.returncode and seconds < MAX_OVERHEAD_SECONDS and last <= second * MAX_GROWTH


def search(folder: Path, args: argparse.Namespace) -> bool:
    best, steps = {}, {}
    for prune in (True, False):
        own = [f"hydra.sweeper.prune={prune}", f"hydra.sweep.dir={folder / str(prune)}"]
        run(train_command(*SEARCH, f"data.path={args.data / 'sst2'}", *own))
        jobs = results(folder / str(prune))
        best[prune] = max(job["valid"]["accuracy"] for job in jobs if job["status"] == "completed")
        steps[prune] = sum(job["steps"] for job in jobs)
        print(f"prune={prune}: best {best[prune]:.2%} in {steps[prune]:,} steps", flush=True)
    lost, share = best[False] - best[True], steps[True] / steps[False]
    print(
        f"pruning lost {lost:.2%} (at most {MAX_LOSS:.0%}) in {share:.0%} of the steps (at most {MAX_STEP_SHARE:.0%})"
    )
    return lost <= MAX_LOSS and share <= MAX_STEP_SHARE


def main() -> None:
    parts = {"overhead": overhead, "search": search}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--keep", type=Path, help="a folder for the sweeps, instead of a temporary one")
    add_locations(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        met = [parts[name]((args.keep or Path(scratch)) / name, args) for name in args.parts]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
