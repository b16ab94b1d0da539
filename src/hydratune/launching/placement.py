"""One process's place in a job of several, as its launcher tells it."""

import os
from dataclasses import dataclass

from hydratune.launching import slurm

MSRUN = "msrun://"


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int
    local_size: int
    rendezvous: str = "env://"

    def device_index(self, visible: int) -> int:
        """With --gpus-per-task a process sees only its own device; with --gres it sees the whole node's."""
        return self.local_rank % visible


ALONE = Placement(0, 1, 0, 1)


def launched_placement() -> Placement | None:
    """This process's place, if torchrun, `accelerate launch`, srun or msrun started it as one of several.

    torchrun's variables win over SLURM's one by one, since it may run inside a task, and users may set some by hand.
    """
    env = os.environ
    if "MS_ROLE" in env and "MS_WORKER_NUM" in env:  # MindSpore settles the ranks as they meet
        size = int(env["MS_WORKER_NUM"])
        return Placement(0, size, 0, size, MSRUN)
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    size, rank = int(env.get("WORLD_SIZE", tasks)), env.get("RANK", env["SLURM_PROCID"] if tasks > 1 else None)
    if size == 1 or rank is None:
        return None
    if tasks == 1:  # a script that sets only RANK and WORLD_SIZE tells nothing of nodes
        return Placement(int(rank), size, int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", 1)))
    return Placement(
        int(rank),
        size,
        int(env.get("LOCAL_RANK", env["SLURM_LOCALID"])),
        int(env.get("LOCAL_WORLD_SIZE", -(-tasks // int(env["SLURM_STEP_NUM_NODES"])))),
        "env://" if "TORCHELASTIC_RUN_ID" in env else slurm.rendezvous(),
    )
