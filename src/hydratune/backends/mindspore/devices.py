"""The device and precision under MindSpore, whose settings can be made only once in a process."""

from collections.abc import Iterator
from contextlib import contextmanager

import mindspore as ms
from mindspore._c_expression import DeviceManagerConf, MSContext

from hydratune.config.schema import HardwareConfig
from hydratune.errors import UserError
from hydratune.process import peak_host_memory_gb

PRECISIONS = {"fp32": ms.float32, "bf16": ms.bfloat16, "fp16": ms.float16}


def card_count() -> int:
    if not ms.device_context.ascend.is_available() or not (count := ms.device_context.ascend.device_count()):
        raise UserError(
            "MindSpore finds no Ascend card. Install CANN and source its set_env.sh, "
            "or add hardware.device=cpu to run MindSpore on the CPU."
        )
    return count


def pick_precision(hardware: HardwareConfig) -> str:
    if hardware.precision != "auto":
        return hardware.precision
    if hardware.device == "cpu":
        return "fp32"
    if MSContext.get_instance().get_ascend_soc_version() == "ascend910":
        raise UserError(
            "The first Ascend 910 has no bf16, and its fp16 hides the overflows that loss scaling looks for. "
            "Choose hardware.precision yourself."
        )
    return "bf16"


def configure(hardware: HardwareConfig, card: int | None = None) -> None:
    """The first call in a process decides. Without a `card`, MindSpore takes the first, or the one msrun assigns."""
    if DeviceManagerConf.get_instance().is_device_enable():
        return
    ms.set_device(*(("CPU",) if hardware.device == "cpu" else ("Ascend", card)))
    if hardware.threads:
        ms.device_context.cpu.op_tuning.threads_num(hardware.threads)
    if hardware.deterministic:
        ms.set_deterministic(True)


@contextmanager
def applied(hardware: HardwareConfig) -> Iterator[None]:
    configure(hardware)
    if (target := ms.get_context("device_target")) != ("CPU" if hardware.device == "cpu" else "Ascend"):
        raise UserError(f"MindSpore already runs on {target} in this process, and cannot change. Start a new one.")
    yield


def peak_memory_gb(hardware: HardwareConfig) -> float:
    return peak_host_memory_gb() if hardware.device == "cpu" else round(ms.runtime.max_memory_allocated() / 1e9, 3)
