"""Settings that touch the whole process. Entry points apply them; importing hydratune never does."""

import ctypes
import os
import platform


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
