"""The GPU parity tests and the four reference workloads, on a machine with no network, within nine minutes.

    python benchmarks/gpu.py --bundle-from DIR   # once, with a network; DIR is the data sets' folder
    python benchmarks/gpu.py                     # on the GPU machine, with benchmarks/bundle/ copied along

The bundle holds model configs, tokenizers, a sample of each data set and Hydra. Weights are random. The machine needs
torch, transformers, accelerate, peft, pandas, pyarrow, scikit-learn, tensorboard, xxhash, pytest and hypothesis.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import HERE, Figures, run, script, verdict
from workloads import REFERENCE, read

BUNDLE, ROOT = HERE / "bundle", HERE.parent
SAMPLE_ROWS, REQUIRED, LIMIT_SECONDS = 5000, 2.0, 520
MODELS = sorted({work.model for work in REFERENCE.values()})


def make_bundle(data: Path) -> None:
    import transformers as hf

    for name in MODELS:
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


def write_random_models(folder: Path) -> None:
    import transformers as hf

    for name in MODELS:
        source = BUNDLE / "models" / name
        hf.AutoModel.from_config(hf.AutoConfig.from_pretrained(source)).save_pretrained(folder / name)
        hf.AutoTokenizer.from_pretrained(source).save_pretrained(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bundle-from", type=Path, metavar="DIR")
    parser.add_argument("--steps", type=int, default=30, help="timed optimizer steps, after as many untimed")
    args = parser.parse_args()
    if args.bundle_from:
        make_bundle(args.bundle_from)
        return
    if not BUNDLE.is_dir():
        parser.error(f"{BUNDLE} is missing: make it with --bundle-from")

    deadline = time.monotonic() + LIMIT_SECONDS
    paths = [ROOT / "src", ROOT, BUNDLE / "site", os.environ.get("PYTHONPATH")]
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    tests = [sys.executable, "-m", "pytest", "-q", "-rf", "--tb=short", "tests/test_packed.py", "tests/test_steps.py"]
    met = [subprocess.run(tests, cwd=ROOT, timeout=LIMIT_SECONDS).returncode == 0]

    figures: dict[str, dict[str, Figures]] = {name: {} for name in REFERENCE}
    with tempfile.TemporaryDirectory() as models:
        write_random_models(Path(models))
        shared = ["--data", BUNDLE / "data", "--models", models, "--steps", args.steps]
        # Compiling comes last, so that it alone is cut if time runs out.
        for name, side in [
            (name, side) for sides in (("hydratune", "tuned"), ("compiled",)) for name in REFERENCE for side in sides
        ]:
            program = ["ours.py", name] if side == "hydratune" else ["peer.py", name, "--mode", side]
            try:
                figures[name][side] = run(script(*program, *shared), timeout=deadline - time.monotonic())
                print(name, side, figures[name][side], flush=True)
            except (subprocess.TimeoutExpired, RuntimeError) as error:
                print(
                    name, side, "has no figure:", "out of time" if time.monotonic() >= deadline else error, flush=True
                )
                met.append(False)
    for name, sides in figures.items():
        speeds = {side: each["tokens_per_s"] for side, each in sides.items()}
        peer = max(speeds.get("tuned", 0), speeds.get("compiled", 0))
        if peer and "hydratune" in speeds:
            met.append(verdict(name, speeds["hydratune"] / peer, REQUIRED, speeds))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
