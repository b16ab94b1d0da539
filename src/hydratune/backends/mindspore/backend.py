"""MindSpore as a `Backend`."""

import os
from importlib.metadata import PackageNotFoundError, version

from hydratune.config.schema import Config, HardwareConfig
from hydratune.errors import UserError
from hydratune.pretrained.base import architecture_of

INSTALL = "In a Python 3.12 environment of its own, run in hydratune's folder: pip install '.[mindspore]'"

# Before the import, which with NumPy 2 ends in a traceback that names neither.
try:
    version("mindspore")
except PackageNotFoundError:
    raise UserError(f"hardware=ascend needs MindSpore. {INSTALL}") from None
if not version("numpy").startswith("1."):
    raise UserError(f"MindSpore needs NumPy 1, and this is NumPy {version('numpy')}. {INSTALL}")
os.environ.setdefault("GLOG_v", "3")  # its warnings are mostly progress notes

from hydratune.backends.mindspore.devices import applied, card_count, pick_precision  # noqa: E402
from hydratune.backends.mindspore.group import MindSporeRanks as join  # noqa: E402
from hydratune.backends.mindspore.model import check_architecture  # noqa: E402
from hydratune.backends.mindspore.profiler import profiled  # noqa: E402
from hydratune.backends.mindspore.strategy import MindSpore as build_strategy  # noqa: E402

__all__ = ["applied", "build_strategy", "check", "device_count", "join", "profiled"]


def check(config: Config) -> None:
    check_architecture(architecture_of(config.model), config.model.name)
    if config.hardware.device != "cpu":
        card_count()
    pick_precision(config.hardware)


def device_count(hardware: HardwareConfig) -> int:
    if hardware.device != "cpu" and (hardware.devices or 1) > card_count():
        raise UserError(f"hardware.devices={hardware.devices}, but MindSpore finds {card_count()} card(s) here.")
    return hardware.devices or 1
