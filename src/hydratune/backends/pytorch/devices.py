"""Which device and precision to use, and what they are set to for the length of a job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from accelerate.utils import is_cuda_available, is_mps_available, is_npu_available

from hydratune.backends.pytorch.packed.onednn import cpu_has_bf16
from hydratune.config.schema import HardwareConfig
from hydratune.errors import UserError
from hydratune.process import peak_host_memory_gb

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PROBES = {"cuda": is_cuda_available, "mps": is_mps_available, "cpu": lambda: True, "npu": is_npu_available}
CARDS = ("cuda", "npu")


def pick_device(hardware: HardwareConfig) -> torch.device:
    if hardware.device == "auto":
        return torch.device(next(kind for kind, is_there in PROBES.items() if is_there()))
    if not PROBES[hardware.device]():
        way = "Install torch_npu and CANN, or use" if hardware.device == "npu" else "Use"
        raise UserError(f"hardware.device={hardware.device}, but torch finds none here. {way} hardware.device=auto.")
    return torch.device(hardware.device)


def pick_precision(hardware: HardwareConfig, device: torch.device) -> str:
    if (hardware.precision, device.type) == ("fp16", "cpu"):
        raise UserError("hardware.precision=fp16 is for GPUs, and this run is on a CPU. Use auto, bf16 or fp32.")
    if hardware.precision != "auto":
        return hardware.precision
    if device.type in CARDS:
        return "bf16" if torch.get_device_module(device).is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"


@cache
def is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def torch_settings(hardware: HardwareConfig) -> Iterator[None]:
    """Restored afterwards, since the caller may be a notebook."""
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    cudnn_attends = torch.backends.cuda.cudnn_sdp_enabled()
    torch.set_num_threads(hardware.threads or threads)
    # An H100's default. With a mask, at widths of 64 mod 128, its gradients can be NaN: pytorch/pytorch#196678.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if hardware.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cuda.enable_cudnn_sdp(cudnn_attends)
        if hardware.deterministic:
            torch.use_deterministic_algorithms(deterministic)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy from pinned memory is queued behind the GPU's work; any other would wait for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def peak_memory_gb(device: torch.device) -> float:
    if device.type in CARDS:
        return round(torch.get_device_module(device).max_memory_allocated(device) / 1e9, 3)
    return peak_host_memory_gb()
