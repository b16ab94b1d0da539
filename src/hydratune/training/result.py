"""What result.json holds."""

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from hydratune.runs.checkpoints import Progress
from hydratune.storage import FORMAT_VERSION
from hydratune.tasks.base import Metrics
from hydratune.training.plan import Plan

LIBRARIES = ("hydratune", "torch", "transformers", "tokenizers", "datasets", "peft", "numpy")


def describe_run(
    plan: Plan,
    progress: Progress,
    status: str,
    test: Metrics | None,
    devices: list[dict[str, Any]],
    seconds: dict[str, float],
) -> dict[str, Any]:
    """`seconds` are those of the phases before and after the loop."""
    in_loop = {"validating": progress.validating_seconds, "saving": progress.saving_seconds}
    phases = {"preparing": 0.0, "training": max(progress.seconds - sum(in_loop.values()), 0), **in_loop} | seconds
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "steps": progress.step,
        "best_step": progress.best_step,
        "metric": plan.goal.metric,
        "maximize": plan.goal.maximize,
        "valid": _figures(progress.best),
        "test": _figures(test),
        "data": plan.dataset.splits.summary(),
        "model": {"name": plan.config.model.name, "revision": plan.dataset.base.revision},
        "tokens": progress.tokens,
        "train_seconds": round(progress.seconds, 2),
        "saving_seconds": round(progress.saving_seconds, 2),
        "seconds": {phase: round(spent, 2) for phase, spent in phases.items()},
        "devices": devices,
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in LIBRARIES},
    }


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:  # as in a checkout that was put on the path, not installed
        return None


def _figures(metrics: Metrics | None) -> Metrics | None:
    return metrics and {name: value for name, value in metrics.items() if name != "diagnosis"}
