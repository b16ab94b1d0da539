"""DDP and a pipeline on two one-thread ranks, beside one such rank and beside the tuned Trainer under torchrun.

python benchmarks/parallel.py --data DIR
"""

import argparse
import os
import sys

from measure import HERE, script, take_turns, verdict
from workloads import add_locations

WORKLOAD, STEPS = "imdb-bert", 3
REQUIRED = {("ddp", "one"): 1.7, ("pipeline", "one"): 1.5, ("ddp", "tuned"): 2.0}
MAX_STAGE_MEMORY = 0.65


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    add_locations(parser)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    shared = [WORKLOAD, "--data", str(args.data), "--steps", str(STEPS)]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    contestants = {
        "one": script("ours.py", *shared),
        "ddp": [*torchrun, str(HERE / "ours.py"), *shared, "hardware=ddp"],
        "pipeline": [*torchrun, str(HERE / "ours.py"), *shared, "hardware=pipeline"],
        "tuned": [*torchrun, str(HERE / "peer.py"), *shared],
    }
    figures = take_turns(contestants, args.rounds)
    met = [
        verdict(
            f"{ours} against {other}",
            figures[ours]["tokens_per_s"] / figures[other]["tokens_per_s"],
            required,
            [figures[ours], figures[other]],
        )
        for (ours, other), required in REQUIRED.items()
    ]
    share = figures["pipeline"]["peak_gb"] / figures["one"]["peak_gb"]
    print(f"The larger stage's peak memory: {share:.0%} of one rank's, at most {MAX_STAGE_MEMORY:.0%} required")
    sys.exit(not all(met) or share > MAX_STAGE_MEMORY)


if __name__ == "__main__":
    main()
