"""hydratune's optimizer steps on one workload, in its ordinary shuffled order, warmed up as the peer is."""

import argparse
from itertools import islice

import torch
from measure import Laps, add_laps
from workloads import WORKLOADS, add_locations, located

import hydratune
from hydratune.backends.pytorch.backend import build_strategy
from hydratune.backends.pytorch.devices import torch_settings
from hydratune.backends.pytorch.group import TorchRanks
from hydratune.launching.placement import launched_placement
from hydratune.process import peak_host_memory_gb, tune_process
from hydratune.runs.folder import RunFolder
from hydratune.strategy import Ranks
from hydratune.training.plan import make_plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*", help="more settings, as for experiments.train")
    add_laps(parser)
    add_locations(parser)
    args = parser.parse_intermixed_args()
    work = located(args.workload, args)
    tune_process()
    config = hydratune.compose(*work.overrides(), *args.overrides)
    plan = make_plan(config, RunFolder("."))
    placement = launched_placement()
    ranks = TorchRanks(placement, config.hardware) if placement else Ranks()
    strategy = build_strategy(config, plan.blueprint, plan.objective, ranks)
    laps = Laps(args.turns, ranks.is_main)
    with torch_settings(config.hardware):
        for _ in range(2 * args.turns):
            tokens = 0
            for step in islice(plan.dataset.feed.steps(after=0), args.steps or work.steps):
                strategy.train_step(step, work.lr)
                tokens += len(step.batch.ids)
            graphs = getattr(strategy, "graphs", None)  # given up when the card's memory runs out
            recorded = {"graphs": len(graphs.recordings) if graphs else 0} if torch.cuda.is_available() else {}
            laps.end(tokens, peak_gb=max(ranks.gather(peak_host_memory_gb())), **recorded)


if __name__ == "__main__":
    main()
