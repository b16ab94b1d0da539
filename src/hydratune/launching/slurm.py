"""Life inside a SLURM job: where the tasks meet, and how an interrupted job comes back to its own folder."""

import hashlib
import logging
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)

MAX_RESTARTS = 50  # a job that cannot save a step within its time limit must not come back for ever
PORTS = range(20_000, 30_000)  # below those that the system hands out


def rendezvous() -> str:
    """Where the tasks of this step meet. MASTER_ADDR and MASTER_PORT override it."""
    env = os.environ
    job, step = int(env["SLURM_JOB_ID"]), int(env["SLURM_STEP_ID"])
    if env["SLURM_STEP_NUM_NODES"] == "1" and "MASTER_ADDR" not in env and "MASTER_PORT" not in env:
        return f"file://{tempfile.gettempdir()}/hydratune-{job}.{step}-{env['SLURM_SRUN_COMM_PORT']}"
    address = env.get("MASTER_ADDR") or _scontrol("show", "hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
    return f"tcp://{address}:{env.get('MASTER_PORT') or PORTS[(job * 7 + step) % len(PORTS)]}"


def mark(folder: Path, work: str) -> None:
    """Note that this job does `work` in `folder`."""
    if "SLURM_JOB_ID" in os.environ:
        (folder / _marker(work)).touch()


def folder_before_restart(folder: Path, work: str) -> Path | None:
    """Where a requeued job began `work`: in `folder`, or in one like it but for the date and time in its name."""
    if not int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return None
    if (folder / _marker(work)).exists():
        return folder
    return max((marker.parent for marker in folder.parent.parent.glob(f"*/*/{_marker(work)}")), default=None)


def requeue(signals: list[int]) -> None:
    """Put an interrupted batch job back in the queue, if its time is up or it is being preempted.

    Never for a user's own Ctrl-C or kill: the job may be a whole Jupyter session.
    """
    if not (job := os.environ.get("SLURM_JOB_ID")) or set(signals) <= {signal.SIGINT}:
        return
    # The first task of an array can share the array's id, which stands for all of its tasks.
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    try:
        if _is_due(job, signals):
            log.info("Requeueing job %s.", job)
            refusal = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, timeout=60).stderr
            if refusal and _is_due(job, signals):  # else another rank was quicker
                log.warning("Could not requeue job %s: %s", job, refusal.strip())
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("Could not requeue job %s: %s", job, error)


def _is_due(job: str, signals: list[int]) -> bool:
    facts = dict(re.findall(r"(\w+)=(\S*)", _scontrol("show", "job", job)))
    if int(facts["Restarts"]) >= MAX_RESTARTS:
        log.warning("Job %s has restarted %d times, so it does not requeue itself again.", job, MAX_RESTARTS)
        return False
    was_warned = signal.SIGUSR2 in signals or facts.get("PreemptTime", "None") != "None"
    is_ending = (was_warned and facts["JobState"] == "RUNNING") or facts["Reason"] == "TimeLimit"
    return is_ending and facts["BatchFlag"] != "0" and facts["Requeue"] == "1"


def _marker(work: str) -> str:
    return f".slurm-{os.environ['SLURM_JOB_ID']}-{hashlib.sha256(work.encode()).hexdigest()[:12]}"


def _scontrol(*arguments: str) -> str:
    return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=True, timeout=60).stdout
