"""Kills runs at random moments, and checks that each then ends exactly as an unbroken one does.

python tests/kills.py --kills 100 --seed 0
"""

import argparse
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from helpers import assert_identical_runs, demo_rows, train, write_model
from hydratune.launching.launch import RankLost
from hydratune.runs.checkpoints import Checkpoints
from hydratune.training import evaluation, scored

# For each moment, the paths whose use marks it, and at most how many uses to let pass.
MOMENTS = {
    "cache": (r"tokens/\.draft-", 25),
    "start": (r"\.draft-(run\.json|base|metrics)", 12),
    "step": (r"/tensorboard", 1),
    "save": (r"\.draft-step-", 90),
    "rotation": (r"\.removed-step-|^(optimizer|model)\.safetensors$", 20),
    "test": (r"/test-scores/", 8),
    "export": (r"\.draft-model", 12),
    "end": (r"\.draft-(diagnosis|report|result)", 10),
}
HARDWARE = {"single": ["hardware.threads=1"], "ddp": ["hardware=ddp", "hardware.threads=1"]}
RECIPE = [
    "data.source={_target_:kills.rows_and_a_trap}",
    *("trainer.batch_size=8", "trainer.max_steps=36", "trainer.log_every=2", "trainer.lr=1e-2"),
    *("trainer.eval_every=6", "trainer.save_every=4", "trainer.keep=1"),
]


def rows_and_a_trap():
    """The run's data. It is read before anything is written, so this is where a rank learns when to die."""
    evaluation.SCORE_TOKENS, scored.SAVE_SECONDS = 128, 0  # a small split is then saved in parts, like a long one
    if plan := os.environ.pop("KILL_PLAN", None):
        moment, seed = plan.split()
        rng, (pattern, most) = random.Random(seed), MOMENTS[moment]
        uses, delay = iter(range(rng.randrange(most), -1, -1)), rng.uniform(0, 0.4 if moment == "step" else 0.002)
        ranks = psutil.Process().parent().children()
        victim = rng.choice(ranks).pid if moment == "step" else os.getpid()
        at_once = moment != "step" and rng.random() < 0.5

        def kill():
            with suppress(ProcessLookupError):  # the run can end first
                os.kill(victim, signal.SIGKILL)

        def watch(event, arguments):
            is_use = (
                event.startswith(("open", "os.", "shutil.")) and arguments and re.search(pattern, str(arguments[0]))
            )
            if is_use and next(uses, None) == 0:
                timer = threading.Timer(0 if at_once else delay, kill)
                timer.run() if at_once else timer.start()

        sys.addaudithook(watch)
    return {"train": demo_rows(), "test": demo_rows("test")}


def is_killed(folder, arguments, plan):
    """Start the run in `folder`, or resume it, with the trap that `plan` names."""
    os.environ["KILL_PLAN"] = plan
    try:
        train(folder, *arguments, *[f"resume={folder}"] * (folder / "run.json").exists(), isolated=True)
    except RankLost:
        checkpoints = Checkpoints(folder / "checkpoints")
        assert checkpoints.latest().best_step in (None, *checkpoints.steps())
        return True
    return False


def kill_and_resume(root, model, hardware, moment, rng):
    """Returns whether the resumed run was killed as well."""
    arguments, unbroken, folder = [model, *RECIPE, *HARDWARE[hardware]], root / hardware, root / "killed"
    os.environ["HYDRATUNE_CACHE"], os.environ["KILL_PLAN"] = str(root / "cache"), ""
    if not unbroken.exists():
        train(unbroken, *arguments, isolated=True)
    for _ in range(20):  # a late trap may never spring
        shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(root / "cache", ignore_errors=True)
        if is_killed(folder, arguments, f"{moment} {rng.random()}"):
            break
    else:
        raise AssertionError(f"No run was killed at the moment {moment}.")
    # As under repeated preemption, the resumed run meets a trap too.
    if killed_again := is_killed(folder, arguments, f"{rng.choice([*MOMENTS])} {rng.random()}"):
        assert not is_killed(folder, arguments, "")
    assert_identical_runs(folder, unbroken)
    assert (folder / "report.html").exists()
    return killed_again


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, survived, killed_again = random.Random(args.seed), Counter(), 0
    with tempfile.TemporaryDirectory() as root:
        write_model("bert", model := Path(root, "model"))
        for _ in range(args.kills):
            case = rng.choice([*HARDWARE]), rng.choice([*MOMENTS])
            killed_again += kill_and_resume(Path(root), model, *case, rng)
            survived[" ".join(case)] += 1
    print(f"{survived.total()} kills, each resumed exactly: {dict(sorted(survived.items()))}")
    print(f"{killed_again} of these runs were killed a second time after resuming.")


if __name__ == "__main__":
    main()
