"""The GPU tests, and the four reference workloads beside the peer, with no network and within nine minutes.

    python benchmarks/gpu.py --bundle-from DIR   # once, with a network; DIR is the data sets' folder
    python benchmarks/gpu.py                     # on the GPU machine, with benchmarks/bundle/ copied along

The bundle holds model configs, tokenizers, a sample of each data set and Hydra. Weights are random. The machine needs
torch, transformers, accelerate, peft, pandas, pyarrow, scikit-learn, tensorboard, xxhash, pytest and hypothesis.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice
from pathlib import Path
from subprocess import PIPE

import psutil
from measure import HERE, Figures, script, verdict
from workloads import REFERENCE, WORKLOADS, read

BUNDLE, ROOT = HERE / "bundle", HERE.parent
SAMPLE_ROWS, REQUIRED, ROUNDS = 5000, 2.0, 3
WARM_UP_SECONDS, LIMIT_SECONDS = 300, 520
TESTS = [*(f"tests/test_{name}.py" for name in ("gpu", "fused", "packed", "steps")), "-k", "cuda or gpu"]


def make_bundle(data: Path) -> None:
    import transformers as hf

    from hydratune.hub_client import cap_hub_timeout

    cap_hub_timeout()
    for name in {work.model for work in WORKLOADS.values()}:
        hf.AutoConfig.from_pretrained(name).save_pretrained(BUNDLE / "models" / name)
        hf.AutoTokenizer.from_pretrained(name).save_pretrained(BUNDLE / "models" / name)
    for work in REFERENCE.values():
        table, path = read(str(data / work.file)), BUNDLE / "data" / work.file
        table = table.sample(min(len(table), SAMPLE_ROWS), random_state=0)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            table.to_parquet(path, index=False)
        elif path.suffix == ".jsonl":
            table.to_json(path, orient="records", lines=True)
        else:
            table.to_csv(path, sep="\t" if path.suffix == ".tsv" else ",", index=False)
    pure_python = ["hydra-core", "hydra-submitit-launcher", "omegaconf", "antlr4-python3-runtime"]
    options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", f"--constraint={ROOT / 'constraints.txt'}"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, f"--target={BUNDLE / 'site'}", *pure_python], check=True
    )


def write_random_models(folder: Path, names: set[str]) -> None:
    import transformers as hf

    for name in names:
        source = BUNDLE / "models" / name
        hf.AutoModel.from_config(hf.AutoConfig.from_pretrained(source)).save_pretrained(folder / name)
        hf.AutoTokenizer.from_pretrained(source).save_pretrained(folder / name)


class Contestant:
    """A process that takes a turn when told to. Its first begins at once, and only warms it up."""

    def __init__(self, command: list[str], log: Path) -> None:
        self.log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=errors, text=True, bufsize=1)

    def figures(self) -> Figures | None:
        """Those of the turn that it is taking, unless it dies."""
        assert self.process.stdout
        laps = list(islice((line for line in self.process.stdout if line.startswith('{"')), 2))
        return json.loads(laps[1]) if len(laps) == 2 else None

    def take_turn(self) -> Figures | None:
        with suppress(BrokenPipeError):
            print(file=self.process.stdin)
        return self.figures()


def compare(names: list[str], modes: list[str], steps: int, folder: Path, tests: subprocess.Popen[bytes]) -> list[bool]:
    """Compiling takes minutes and timing seconds, so all warm up at once, and are then timed one at a time."""
    write_random_models(folder, {WORKLOADS[name].model for name in names})
    shared = ["--data", BUNDLE / "data", "--models", folder, "--steps", steps, "--turns", 1 + ROUNDS]
    programs = {"hydratune": ["ours.py"]} | {mode: ["peer.py", "--mode", mode] for mode in modes}
    contestants = {
        (name, side): Contestant(script(program, name, *options, *shared), folder / f"{name}-{side}.log")
        for name in names
        for side, (program, *options) in programs.items()
    }
    with ThreadPoolExecutor(len(contestants)) as threads:
        warming = {threads.submit(each.figures): key for key, each in contestants.items()}
        ready = {warming[each] for each in wait(warming, WARM_UP_SECONDS).done if each.result()}
        for key in contestants.keys() - ready:
            contestants[key].process.kill()
    met = [tests.wait() == 0]
    for name in names:
        rounds = [
            {side: contestants[name, side].take_turn() if (name, side) in ready else None for side in programs}
            for _ in range(ROUNDS)
        ]
        speeds = {}
        for side in programs:
            contestants[name, side].process.kill()
            if turns := [figures for each in rounds if (figures := each[side])]:
                speeds[side] = round(statistics.median(turn["tokens_per_s"] for turn in turns))
                print(name, side, [round(turn.pop("tokens_per_s")) for turn in turns], turns[-1], flush=True)
            if len(turns) < ROUNDS:
                print(name, side, "failed or ran out of time:", contestants[name, side].log.read_text()[-800:])
                met.append(False)
        ours = speeds.get("hydratune", 0)
        if peer := max((speeds.get(mode, 0) for mode in modes), default=0):
            met.append(verdict(name, ours / peer, REQUIRED, speeds))
    return met


def run_out_of_time() -> None:
    """Whatever waits for a process then goes on, and reports it as failed."""
    print(f"Out of time after {LIMIT_SECONDS} s.", flush=True)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--bundle-from", type=Path, metavar="DIR")
    parser.add_argument("--modes", nargs="*", default=["tuned", "compiled", "graphed"], help="the peer's")
    parser.add_argument("--steps", type=int, default=40, help="timed optimizer steps, after as many untimed")
    args = parser.parse_args()
    if args.bundle_from:
        make_bundle(args.bundle_from)
        return
    if not BUNDLE.is_dir():
        parser.error(f"{BUNDLE} is missing: make it with --bundle-from")

    paths = [ROOT / "src", ROOT, BUNDLE / "site", os.environ.get("PYTHONPATH")]
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # each contestant would take every core
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    deadline = threading.Timer(LIMIT_SECONDS, run_out_of_time)
    deadline.daemon = True
    deadline.start()
    tests = subprocess.Popen([sys.executable, "-m", "pytest", "-q", "-rf", "--tb=short", *TESTS], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        met = compare(args.workloads or list(REFERENCE), args.modes, args.steps, Path(folder), tests)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
