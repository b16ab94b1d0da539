"""hydratune's optimizer steps on one workload, in its ordinary shuffled order, warmed up as the peer is."""

import argparse
from itertools import islice

import torch
from measure import device_time, print_figures
from workloads import WORKLOADS, add_locations, located

import hydratune
from hydratune.backends.pytorch.backend import build_strategy
from hydratune.backends.pytorch.devices import peak_memory_gb, torch_settings
from hydratune.backends.pytorch.group import TorchRanks
from hydratune.launching.placement import launched_placement
from hydratune.process import tune_process
from hydratune.runs.folder import RunFolder
from hydratune.strategy import Ranks
from hydratune.training.plan import make_plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*", help="more settings, as for experiments.train")
    parser.add_argument("--steps", type=int, help="timed optimizer steps, after as many untimed")
    add_locations(parser)
    args = parser.parse_intermixed_args()
    work = located(args.workload, args)
    tune_process()
    config = hydratune.compose(*work.overrides(), *args.overrides)
    plan = make_plan(config, RunFolder("."))
    placement = launched_placement()
    ranks = TorchRanks(placement, config.hardware) if placement else Ranks()
    strategy = build_strategy(config, plan.blueprint, plan.objective, ranks)
    marks = [device_time()]
    with torch_settings(config.hardware):
        for _ in range(2):
            tokens = 0
            for step in islice(plan.dataset.feed.steps(after=0), args.steps or work.steps):
                strategy.train_step(step, work.lr)
                tokens += len(step.batch.ids)
            marks.append(device_time())
    peak_gb = max(ranks.gather(peak_memory_gb(torch.device("cpu"))))
    if ranks.is_main:
        print_figures(tokens_per_s=tokens / (marks[2] - marks[1]), warm_up_s=marks[1] - marks[0], peak_gb=peak_gb)


if __name__ == "__main__":
    main()
