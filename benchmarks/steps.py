"""Training speed beside the Hugging Face Trainer: real tokens a second over whole optimizer steps.

python benchmarks/steps.py --data DIR [WORKLOAD ...] [--modes default tuned compiled]
"""

import argparse
import statistics
import sys
from pathlib import Path

from measure import script, take_turns, verdict
from workloads import OTHERS, REFERENCE, WORKLOADS, add_locations

MAX_GB = {"imdb-bert": 5.0, "qa-gpt2": 4.5}  # on the other reference workloads, no more than the peer
OTHERS_REQUIRED = 1.6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"others, or any of {', '.join(WORKLOADS)}")
    parser.add_argument("--modes", nargs="+", choices=("default", "tuned", "compiled"), default=["tuned"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the figures too")
    add_locations(parser)
    args = parser.parse_args()
    names = list(OTHERS) if args.workloads == ["others"] else args.workloads or list(REFERENCE)
    places = ["--data", args.data, *(["--models", args.models] if args.models else [])]

    if args.chart:
        from chart import draw  # before anything is timed, since matplotlib may be missing

    measured, ratios, met = {}, {}, []
    for name in names:
        peers = {mode: script("peer.py", name, "--mode", mode, *places) for mode in args.modes}
        figures = measured[name] = take_turns({"hydratune": script("ours.py", name, *places), **peers}, args.rounds)
        peer = max((figures[mode] for mode in peers), key=lambda each: each["tokens_per_s"])
        ratios[name] = figures["hydratune"]["tokens_per_s"] / peer["tokens_per_s"]
        met.append(verdict(name, ratios[name], WORKLOADS[name].required, figures))
        if name in REFERENCE and figures["hydratune"]["peak_gb"] > (allowed := MAX_GB.get(name, peer["peak_gb"])):
            print(f"{name}: MISSED the memory limit of {allowed} GB")
            met.append(False)
    if names == list(OTHERS):
        met.append(verdict("geometric mean", statistics.geometric_mean(ratios.values()), OTHERS_REQUIRED, {}))
    if args.chart:
        draw(measured, args.chart)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
