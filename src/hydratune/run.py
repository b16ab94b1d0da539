"""`train(config)`: claims the folder and builds a rank's parts. The one place that picks a strategy."""

import logging
from contextlib import closing, nullcontext
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from hydratune.backends.pytorch.ddp import DataParallel
from hydratune.backends.pytorch.devices import torch_settings
from hydratune.backends.pytorch.group import TorchRanks, device_count, start_processes
from hydratune.backends.pytorch.single import SingleDevice
from hydratune.checkpoints import Checkpoints
from hydratune.config.checks import check, check_topology
from hydratune.config.resuming import check_same_recipe, with_absolute_paths
from hydratune.config.schema import Config
from hydratune.errors import UserError
from hydratune.hub import Publisher
from hydratune.launch import Placement, launched_placement, spawn
from hydratune.loop import is_finished
from hydratune.plan import Plan, make_plan
from hydratune.reporting.console import print_result
from hydratune.run_folder import RunFolder
from hydratune.session import Session
from hydratune.storage import atomic, write_record
from hydratune.strategy import Ranks, Strategy

log = logging.getLogger(__name__)


def train(config: Config, folder: str | Path | None = None) -> dict[str, Any]:
    """Train into `folder`, or continue the run at `config.resume`. Returns what result.json holds."""
    check(config)
    config = with_absolute_paths(config)
    run = RunFolder(config.resume or folder or datetime.now().strftime("outputs/%Y-%m-%d/%H-%M-%S-%f"))
    if config.resume:
        check_same_recipe(run.read().config, config)
    if placement := launched_placement():
        return _train_in_group(config, run, placement)
    if config.hardware.strategy == "single":
        return _train_rank(config, run, Ranks())
    return spawn(partial(_train_in_group, config, run), device_count(config.hardware), start_processes)


def _train_in_group(config: Config, folder: RunFolder, placement: Placement) -> dict[str, Any]:
    check_topology(config.hardware, placement.size, config.hardware.stages)
    ranks = TorchRanks(placement, config.hardware)
    if not ranks.is_main:
        logging.getLogger("hydratune").setLevel(logging.ERROR)
    # Under a launcher, each process made up a folder's name from its own clock.
    result = _train_rank(config, RunFolder(ranks.gather(folder.path)[0]), ranks)
    ranks.close()  # not on failure: the others must not lose this rank before it has said why
    return result


def _train_rank(config: Config, folder: RunFolder, ranks: Ranks) -> dict[str, Any]:
    with folder.claimed(resuming=bool(config.resume)) if ranks.is_main else nullcontext():
        # The first rank downloads and tokenizes, and the others then find everything cached.
        plan = make_plan(config, folder) if ranks.is_main else None
        ranks.gather(None)
        plan = plan or make_plan(config, folder)
        if any(other != plan.dataset.splits.fingerprints for other in ranks.gather(plan.dataset.splits.fingerprints)):
            raise UserError("The ranks read different rows. data.path or data.source must give the same on each.")
        if result := _earlier_result(plan, folder):
            log.info("This run is complete. Raise trainer.epochs or trainer.max_steps to train it further.")
            if config.hub.repo and ranks.is_main:
                with closing(Publisher(config)) as publisher:
                    publisher.push_result(folder.model, result)
        else:
            with torch_settings(replace(config.hardware, threads=config.hardware.threads or ranks.threads())):
                strategy = build_strategy(plan, ranks)
                ranks.gather(None)  # every rank has read the folder, and has a model
                if ranks.is_main:
                    _begin(plan, folder, strategy.describe(), ranks)
                result = Session(plan, folder, strategy, ranks).run()
    if ranks.is_main:
        print_result(result, folder.path)
    return result


def build_strategy(plan: Plan, ranks: Ranks) -> Strategy:
    arguments = (plan.config, plan.blueprint, plan.objective, ranks)
    if plan.config.hardware.strategy == "pipeline":
        from hydratune.backends.pytorch.pipeline import Pipeline  # torch's pipelining takes a second to import

        return Pipeline(*arguments)
    return DataParallel(*arguments) if plan.config.hardware.strategy == "ddp" else SingleDevice(*arguments)


def _earlier_result(plan: Plan, folder: RunFolder) -> dict[str, Any] | None:
    result = folder.read_result()
    if result.get("status") != "completed":
        return None
    progress = Checkpoints(folder.checkpoints).latest()
    stands = progress.step == result["steps"] and is_finished(plan.config.trainer, plan.total_steps, progress)
    return result if stands else None


def _begin(plan: Plan, folder: RunFolder, device: dict[str, Any], ranks: Ranks) -> None:
    if not plan.config.resume:
        with atomic(folder.base) as draft:
            plan.dataset.base.save(draft)
    folder.write(plan.record())
    if earlier := folder.read_result():  # it must not still say "completed" if this longer run is killed
        write_record(folder.result, earlier | {"status": "interrupted"})
    summary = plan.dataset.splits.summary()
    rows = ", ".join(f"{count:,} {split}" for split, count in summary["rows"].items() if count)
    labels = f" of {len(summary['labels']):,} labels" if summary["labels"] else ""
    log.info("Run: %s", folder.path)
    log.info("Task: %s%s; rows: %s", summary["task"], labels, rows)
    task, lengths = plan.dataset.task, plan.dataset.tokens["train"].lengths
    if task.kind != "text" and (full := (lengths == task.max_length).mean()):
        log.info("%.1f%% of training rows reach data.max_length, and end at %d tokens", 100 * full, task.max_length)
    log.info(
        "Training %s steps on %s, %s, %s",
        f"{plan.total_steps:,}",
        device["device"] if ranks.size == 1 else f"{ranks.size} x {device['device']} ({plan.config.hardware.strategy})",
        device["precision"],
        device["path"],
    )
