"""`train(config)`: picks the backend, starts the processes, claims the folder and builds a rank's parts."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from hydratune.backends.pytorch.models import export
from hydratune.backends.pytorch.processes import start_processes
from hydratune.backends.tensors import has_whole_weights
from hydratune.config.checks import check, check_topology
from hydratune.config.resuming import check_same_recipe, with_absolute_paths
from hydratune.config.schema import Config, HardwareConfig
from hydratune.errors import UserError, disk_errors
from hydratune.launching import slurm
from hydratune.launching.interrupts import Interrupts, handled_by
from hydratune.launching.launch import RankLost, spawn
from hydratune.launching.placement import ALONE, MSRUN, Placement, launched_placement
from hydratune.reporting.console import print_result, print_stop
from hydratune.runs.checkpoints import Checkpoints
from hydratune.runs.folder import RunFolder
from hydratune.runs.trust import remember
from hydratune.storage import atomic
from hydratune.strategy import Backend, Ranks
from hydratune.training.hub import Publisher
from hydratune.training.loop import is_finished
from hydratune.training.plan import Plan, make_plan
from hydratune.training.session import Pruner, Session

log = logging.getLogger(__name__)


def train(
    config: Config, folder: str | Path | None = None, *, isolated: bool = False, pruner: Pruner | None = None
) -> dict[str, Any]:
    """Train into `folder`, or continue the run at `config.resume`. Returns what result.json holds.

    An `isolated` run has processes of its own even on one device, so it leaves nothing behind in this one. A signal
    always ends it in KeyboardInterrupt, even one that came too late to stop it, so that a sweep does not go on.
    """
    check(config)
    config = with_absolute_paths(config)
    remember(config)
    place = RunFolder(config.resume or folder or datetime.now().strftime("outputs/%Y-%m-%d/%H-%M-%S-%f"))
    earlier = None if config.resume else slurm.folder_before_restart(place.path, repr(config))
    if earlier and (place := RunFolder(earlier)).record.exists():
        config = replace(config, resume=str(earlier))
    if config.resume:
        check_same_recipe(place.read().config, config)
    run, backend = _Run(config, place, pruner), backend_of(config.hardware)
    backend.check(config)
    if placement := launched_placement():
        if placement.rendezvous == MSRUN and config.hardware.strategy != "mindspore":
            raise UserError("msrun starts MindSpore's workers. Use hardware=ascend, or torchrun.")
        return run.train_at(placement)
    size = backend.device_count(config.hardware)
    if size == 1 and not isolated:
        return run.train_at(ALONE)
    try:
        return spawn(run.train_at, size, partial(start_processes, size, isolated), raises_on_signal=isolated)
    except RankLost as error:
        if place.record.exists() and place.read_result().get("status") != "completed":
            place.clear_failure()  # the other ranks can only have said that they lost it
            place.record_stop({"status": "failed", "error": str(error)})
        raise


def backend_of(hardware: HardwareConfig) -> Backend:
    framework = "mindspore" if hardware.strategy == "mindspore" else "pytorch"
    return cast(Backend, import_module(f"hydratune.backends.{framework}.backend"))


@dataclass
class _Run:
    config: Config
    folder: RunFolder
    pruner: Pruner | None

    def train_at(self, placement: Placement) -> dict[str, Any]:
        hardware = self.config.hardware
        check_topology(hardware, placement.size, hardware.stages)
        with self._listening() as interrupts:
            ranks = backend_of(hardware).join(placement, hardware) if placement != ALONE else Ranks()
            if not ranks.is_main:
                logging.getLogger("hydratune").setLevel(logging.ERROR)
            # Under a launcher, each process made up a folder's name from its own clock.
            folder = self.folder = RunFolder(ranks.gather(self.folder.path)[0])
            with disk_errors(), folder.claimed(resuming=bool(self.config.resume)) if ranks.is_main else nullcontext():
                result = self._train(ranks, interrupts)
            if ranks.is_main:
                print_result(result, folder.path)
            ranks.close()  # not on failure: the others must not lose this rank before it has said why
            if result["status"] == "interrupted":
                slurm.requeue(interrupts.received)
        return result

    @contextmanager
    def _listening(self) -> Iterator[Interrupts]:
        """Every rank asks to be requeued, since SLURM may kill the others as soon as one has left."""
        try:
            with handled_by(interrupts := Interrupts()):
                yield interrupts
        except KeyboardInterrupt:
            if self.folder.read_result().get("status") != "failed":
                slurm.requeue(interrupts.received)
            raise

    def _train(self, ranks: Ranks, interrupts: Interrupts) -> dict[str, Any]:
        config, folder, backend, started = self.config, self.folder, backend_of(self.config.hardware), time.monotonic()
        # The first rank downloads and tokenizes, and the others then find everything cached.
        plan = make_plan(config, folder) if ranks.is_main else None
        ranks.gather(None)
        plan = plan or make_plan(config, folder)
        if any(other != plan.dataset.splits.fingerprints for other in ranks.gather(plan.dataset.splits.fingerprints)):
            raise UserError("The ranks read different rows. data.path or data.source must give the same on each.")
        if result := _earlier_result(plan, folder):
            limit = "trainer.patience" if result["steps"] < plan.total_steps else "trainer.epochs or trainer.max_steps"
            log.info("This run is complete. Raise %s to train it further.", limit)
            if ranks.is_main:
                _restore_model(plan, folder, result["best_step"])
                if config.hub.repo:
                    Publisher(config).conclude(folder.model, result)
            return result
        with backend.applied(replace(config.hardware, threads=config.hardware.threads or ranks.threads())):
            strategy = backend.build_strategy(config, plan.blueprint, plan.objective, ranks)
            session = Session(plan, folder, backend, strategy, ranks, self.pruner)
            ranks.gather(None)  # every rank has read the folder, and has a model
            if ranks.is_main:
                _begin(plan, folder, session.progress.step)
                _announce(plan, folder, strategy.describe(), ranks)
            ranks.gather(None)  # an earlier failure is cleared before any rank can record a new one
            session.seconds["preparing"] = time.monotonic() - started
            try:
                return session.run(interrupts)
            except KeyboardInterrupt:  # outside the training loop, or for the second time
                if ranks.is_main:
                    print_stop(session.progress.step, folder.path)
                raise


def _earlier_result(plan: Plan, folder: RunFolder) -> dict[str, Any] | None:
    result = folder.read_result()
    if result.get("status") != "completed":
        return None
    if result["steps"] >= plan.total_steps:
        return result
    if not (checkpoints := Checkpoints(folder.checkpoints)).steps():
        stored = folder.read()
        if (plan.total_steps, plan.config.trainer.patience) == (stored.total_steps, stored.config.trainer.patience):
            return result
        raise UserError(
            f"{folder.path} has no checkpoints to go on from: a sweep removes those of its finished jobs. "
            "Start a new run; its report.html has the command."
        )
    progress = checkpoints.latest()
    stands = progress.step == result["steps"] and is_finished(plan.config.trainer, plan.total_steps, progress)
    if not stands and progress.best_step:  # it may stay the best, and until the run goes on, model/ still answers
        checkpoints.with_whole_model(progress.best_step)
    return result if stands else None


def _restore_model(plan: Plan, folder: RunFolder, best_step: int) -> None:
    if has_whole_weights(folder.model):
        return
    checkpoints, fault = Checkpoints(folder.checkpoints), f"The weights in {folder.model} are damaged or missing"
    if best_step in checkpoints.steps():
        log.warning("%s, so they are exported again from step %d.", fault, best_step)
        export(plan.blueprint, checkpoints.with_whole_model(best_step), folder.model, folder.adapter)
    elif plan.config.hub.repo:
        raise UserError(f"{fault}, so nothing is pushed. Restore them from a copy.")
    else:
        log.warning("%s, and no checkpoint holds them.", fault)


def _begin(plan: Plan, folder: RunFolder, step: int) -> None:
    slurm.mark(folder.path, repr(plan.config))
    record = plan.record()
    if step:
        stored = folder.read()
        record.lengthened_after = step if record.total_steps > stored.total_steps else stored.lengthened_after
    folder.write(record)  # first, so that from here on a killed run can be resumed
    if not folder.base.exists():
        with atomic(folder.base) as draft:
            plan.dataset.base.save(draft)
    folder.clear_failure()
    if folder.result.exists():  # it must not still say "completed" if this longer run is killed
        folder.record_stop({"status": "interrupted"})


def _announce(plan: Plan, folder: RunFolder, device: dict[str, Any], ranks: Ranks) -> None:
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
