"""`hydra/launcher=slurm`: what to ask SLURM for, and waiting for it."""

import logging
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError

from hydratune.config.schema import HardwareConfig
from hydratune.errors import UserError
from hydratune.runs.folder import FINISHED, RunFolder

log = logging.getLogger(__name__)

ID_FILE = "slurm-job"
CPUS_PER_TASK = 4
MAX_POLL_SECONDS = 30
MAX_ARRAY = 1_000  # SLURM's default MaxArraySize allows no more
DEVICE_KEYS = ("gres", "gpus_per_node", "gpus_per_task")


@dataclass
class Submission:
    folder: RunFolder
    hardware: HardwareConfig
    arguments: tuple[Any, ...]


class _Executor(SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 2  # a dry run needs no SLURM

    def configure(self, parameters: dict[str, Any]) -> None:
        self.update_parameters(**self._convert_parameters(parameters))

    def script(self, jobs: int) -> str:
        self.parameters["map_count"] = jobs if jobs > 1 else None
        return self._make_submission_file_text(self._submitit_command_str, "")


def resources(hardware: HardwareConfig, given: dict[str, Any]) -> dict[str, Any]:
    """A task for each device. What the launcher's own keys say wins."""
    nodes = given.get("nodes", hardware.nodes)
    devices = hardware.devices or (1 if hardware.strategy in ("single", "mindspore") else hardware.stages or 0) * nodes
    tasks = given.get("tasks_per_node", devices // nodes)
    if not tasks:
        raise UserError(f"hardware={hardware.strategy} on SLURM needs hardware.devices, the count over all nodes.")
    if hardware.devices not in (None, nodes * tasks) or (hardware.strategy == "single" and nodes * tasks > 1):
        raise UserError(
            f"{nodes} nodes of {tasks} tasks do not fit hardware={hardware.strategy} with "
            f"hardware.devices={hardware.devices or 1}. Set only hardware.nodes and hardware.devices."
        )
    derived: dict[str, Any] = {"nodes": nodes, "tasks_per_node": tasks}
    if "cpus_per_gpu" not in given:
        derived["cpus_per_task"] = hardware.threads or CPUS_PER_TASK
    if hardware.device != "cpu" and not given.keys() & DEVICE_KEYS:
        derived["gres"] = f"{'npu' if hardware.device == 'npu' or hardware.strategy == 'mindspore' else 'gpu'}:{tasks}"
    unbound = ["--gpu-bind=none"] * ("gpus_per_task" in given)  # NCCL fails where a rank cannot see its peers' GPUs
    # Without --kill-on-bad-exit, the other ranks would wait for one that has failed. A wckey needs accounting.
    fixed = {"srun_args": ["--kill-on-bad-exit", *unbound], "wckey": None}
    return derived | given | fixed | {"additional_parameters": {"requeue": True} | given["additional_parameters"]}


def run_on_cluster(call: Callable[..., Any], submissions: Sequence[Submission], settings: dict[str, Any]) -> None:
    """Submit an array for each kind of hardware, and wait. A job that is still queued is not submitted again."""
    given = {key: value for key, value in settings.items() if value is not None and key != "mode"}
    logs, is_dry_run = Path(given.pop("submitit_folder")), given.pop("dry_run")
    minutes, warning = given.get("timeout_min"), given.get("signal_delay_s")
    if not (isinstance(minutes, int) and isinstance(warning, int) and 0 < warning < 60 * minutes):
        raise UserError(
            "hydra.launcher.timeout_min takes whole minutes, and hydra.launcher.signal_delay_s fewer seconds than "
            f"those, not {minutes} and {warning}."
        )
    queued = set() if is_dry_run else _queued()
    arrays: dict[str, tuple[dict[str, Any], list[Submission]]] = {}
    for each in submissions:
        if _job_id(each.folder) not in queued:
            wanted = resources(each.hardware, given)
            arrays.setdefault(repr(wanted), (wanted, []))[1].append(each)
    for wanted, members in arrays.values():
        executor = _Executor(logs)
        executor.configure(wanted)
        if is_dry_run:
            print(executor.script(len(members)))
            continue
        for start in range(0, len(members), MAX_ARRAY):
            _submit(executor, call, members[start : start + MAX_ARRAY])
    if not is_dry_run:
        _wait([each.folder for each in submissions], logs)


def _submit(executor: _Executor, call: Callable[..., Any], members: list[Submission]) -> None:
    try:
        jobs = executor.map_array(call, *zip(*(each.arguments for each in members), strict=True))
    except FailedJobError as error:
        raise UserError(f"SLURM refused the job. See it with hydra.launcher.dry_run=true.\n{error}") from error
    for each, job in zip(members, jobs, strict=True):
        each.folder.path.mkdir(parents=True, exist_ok=True)
        (each.folder.path / ID_FILE).write_text(job.job_id)


def _wait(folders: list[RunFolder], logs: Path) -> None:
    """By squeue, which every cluster has; submitit asks sacct, which needs accounting."""
    waiting, started = {_job_id(folder): folder for folder in folders}, time.monotonic()
    arrays = " ".join(sorted({job.partition("_")[0] for job in waiting}))
    log.info(
        "Waiting for %d SLURM jobs. They go on if this command ends; to stop them: scancel %s", len(waiting), arrays
    )
    while waiting:
        time.sleep(min(1 + (time.monotonic() - started) / 60, MAX_POLL_SECONDS))
        try:
            ended = sorted(waiting.keys() - _queued())
        except UserError as error:  # a busy controller is no reason to give up a weekend's sweep
            log.warning("%s", error)
            continue
        for job in ended:
            folder, place = waiting.pop(job), str(logs).replace("%j", job)
            (folder.path / ID_FILE).unlink()
            status = folder.read_result().get("status")
            if status not in (*FINISHED, "failed") and (status := _final_state(job)) != "cancelled":
                message = f"SLURM ended job {job} early ({status}). Its logs are in {place}."
                folder.record_stop({"status": "failed", "error": message})
            log.info("Job %s in %s: %s.", job, folder.path.name, status)


def _final_state(job: str) -> str:
    command = ["squeue", "--states=all", "--noheader", "--format=%T", f"--jobs={job}"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip().lower() or "forgotten since"


def _job_id(folder: RunFolder) -> str:
    return (folder.path / ID_FILE).read_text() if (folder.path / ID_FILE).exists() else ""


def _queued() -> set[str]:
    command = ["squeue", "--me", "--all", "--noheader", "--array", "--format=%i"]
    try:
        return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    except FileNotFoundError as error:
        raise UserError("There is no SLURM here. Run this on a login node, or drop hydra/launcher=slurm.") from error
    except subprocess.CalledProcessError as error:
        raise UserError(f"squeue failed: {error.stderr.strip()}") from error
