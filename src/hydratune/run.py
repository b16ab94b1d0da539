"""`train(config)`: claims the folder and builds a rank's parts. The one place that picks a strategy."""

import logging
from datetime import datetime
from pathlib import Path
from typing import Any

from hydratune.backends.pytorch.devices import torch_settings
from hydratune.backends.pytorch.single import SingleDevice
from hydratune.checkpoints import Checkpoints
from hydratune.config.checks import check
from hydratune.config.resuming import check_same_recipe, with_absolute_paths
from hydratune.config.schema import Config
from hydratune.loop import is_finished
from hydratune.plan import Plan, make_plan
from hydratune.reporting.console import print_result
from hydratune.run_folder import RunFolder
from hydratune.session import Session
from hydratune.storage import atomic
from hydratune.strategy import Ranks

log = logging.getLogger(__name__)


def train(config: Config, folder: str | Path | None = None) -> dict[str, Any]:
    """Train into `folder`, or continue the run at `config.resume`. Returns what result.json holds."""
    check(config)
    config = with_absolute_paths(config)
    run = RunFolder(config.resume or folder or datetime.now().strftime("outputs/%Y-%m-%d/%H-%M-%S-%f"))
    if config.resume:
        check_same_recipe(run.read().config, config)
    with run.claimed(resuming=bool(config.resume)):
        result = _train_rank(config, run, Ranks())
    print_result(result, run.path)
    return result


def _train_rank(config: Config, folder: RunFolder, ranks: Ranks) -> dict[str, Any]:
    plan = make_plan(config, folder)
    if result := _earlier_result(plan, folder):
        log.info("This run is complete. Raise trainer.epochs or trainer.max_steps to train it further.")
        return result
    with torch_settings(config.hardware):
        strategy = SingleDevice(config, plan.blueprint, plan.objective, ranks)
        if ranks.is_main:
            _begin(plan, folder, strategy.describe())
        return Session(plan, folder, strategy, ranks).run()


def _earlier_result(plan: Plan, folder: RunFolder) -> dict[str, Any] | None:
    result = folder.read_result()
    if result.get("status") != "completed":
        return None
    progress = Checkpoints(folder.checkpoints).latest()
    stands = progress.step == result["steps"] and is_finished(plan.config.trainer, plan.total_steps, progress)
    return result if stands else None


def _begin(plan: Plan, folder: RunFolder, device: dict[str, Any]) -> None:
    if not plan.config.resume:
        with atomic(folder.base) as draft:
            plan.dataset.base.save(draft)
    folder.write(plan.record())
    summary = plan.dataset.splits.summary()
    rows = ", ".join(f"{count:,} {split}" for split, count in summary["rows"].items() if count)
    labels = f" of {len(summary['labels']):,} labels" if summary["labels"] else ""
    log.info("Run: %s", folder.path)
    log.info("Task: %s%s; rows: %s", summary["task"], labels, rows)
    log.info(
        "Training %s steps on %s, %s, %s",
        f"{plan.total_steps:,}",
        device["device"],
        device["precision"],
        device["path"],
    )
