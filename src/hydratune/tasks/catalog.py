"""Tasks and further metrics, by name."""

from functools import partial
from typing import Any

from hydratune.config.composition import instantiate
from hydratune.config.schema import DataConfig
from hydratune.data.labels import Labels
from hydratune.errors import UserError, first_line
from hydratune.tasks.base import ExtraMetric, Task
from hydratune.tasks.labelled import Classification, MultiLabel, Regression
from hydratune.tasks.language import PlainText, PromptAnswer

TASKS: dict[str, Any] = {task.kind: task for task in (Classification, MultiLabel, Regression, PromptAnswer, PlainText)}


def build_task(labels: Labels, tokenizer: Any, data: DataConfig, extra_metrics: list[Any] | None = None) -> Task:
    return TASKS[labels.task](tokenizer, data, labels.names, [_load_metric(entry) for entry in extra_metrics or []])


def _load_metric(entry: str | dict[str, Any]) -> ExtraMetric:
    """A metric of `evaluate` by hub name or folder, `{path: ..., option: ...}` with options, or a `_target_`."""
    options = {"path": entry} if isinstance(entry, str) else dict(entry)
    if "_target_" in options:
        return instantiate("extra_metrics", options)
    import evaluate

    try:
        return partial(evaluate.load(options.pop("path"), keep_in_memory=True).compute, **options)
    except (OSError, ImportError, KeyError) as error:
        raise UserError(
            f"extra_metrics: cannot load {entry}: {first_line(error)} Offline, give the metric's folder."
        ) from error
