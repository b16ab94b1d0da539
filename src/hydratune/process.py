"""The whole process: its cores, its memory, and settings that entry points apply and importing hydratune never does."""

import ctypes
import os
import platform
import resource
import sys


def tune_process() -> None:
    keep_freed_memory()
    # oneDNN builds a kernel for each new shape, and by default remembers too few for packed batches.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "8192")


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, to be faulted in again next step."""
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def share_of_cores(processes: int) -> int:
    """The cores for one of a machine's `processes`, within those that it is bound to."""
    import psutil

    cores = psutil.cpu_count(logical=False) or 1
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else cores
    is_own = "SLURM_CPU_BIND_LIST" in os.environ
    return max(min(allowed, cores // processes) if is_own else min(allowed, cores) // processes, 1)


def peak_host_memory_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9, 3)
