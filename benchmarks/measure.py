"""What the benchmarks share: contestants in processes of their own, taking turns."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
type Figures = dict[str, float]


def script(name: str, *arguments: Any) -> list[str]:
    return [sys.executable, str(HERE / name), *map(str, arguments)]


def train_command(*arguments: Any) -> list[str]:
    return [sys.executable, "-m", "experiments.train", *map(str, arguments)]


def run(command: Sequence[str]) -> Figures:
    """The figures on the command's last line of JSON, if it has one, and its wall time."""
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    lines = [line for line in done.stdout.splitlines() if line.startswith('{"')] or ["{}"]
    return {"wall_s": time.perf_counter() - started, **json.loads(lines[-1])}


def take_turns(contestants: Mapping[str, Sequence[str]], rounds: int) -> dict[str, Figures]:
    """Each contestant's median figures. Alternating spreads the machine's drift over all of them."""
    runs = [{name: run(command) for name, command in contestants.items()} for _ in range(rounds)]
    return {
        name: {key: round(statistics.median(each[name][key] for each in runs), 2) for key in runs[0][name]}
        for name in contestants
    }


def verdict(name: str, ratio: float, required: float, figures: Any) -> bool:
    met = ratio >= required
    print(f"{name}: {ratio:.2f}x, {required}x required{'' if met else ', MISSED'}  {json.dumps(figures)}", flush=True)
    return met


def device_time() -> float:
    """The time once the device has finished what it was given."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def add_laps(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, help="optimizer steps in a lap; a turn is an untimed lap and a timed one")
    parser.add_argument("--turns", type=int, default=1, help="if several, a line of input follows each")


class Laps:
    """Times passes over the same batches, and prints the figures of each."""

    def __init__(self, turns: int, prints: bool) -> None:
        self.takes_turns, self.prints = turns > 1, prints
        self.seconds: list[float] = []
        self.started = device_time()

    def end(self, tokens: int, **figures: float) -> None:
        import torch

        self.seconds.append(device_time() - self.started)
        if self.prints:
            print_figures(tokens_per_s=tokens / self.seconds[-1], warm_up_s=self.seconds[0], **figures)
        if self.takes_turns and len(self.seconds) % 2 == 0:
            torch.cuda.empty_cache()  # for the others
            sys.stdin.readline()
        self.started = device_time()


def print_figures(**figures: float) -> None:
    import torch

    figures.setdefault("peak_gb", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9)
    if torch.cuda.is_available():
        figures["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
    print(json.dumps({key: round(value, 2) for key, value in figures.items()}), flush=True)
