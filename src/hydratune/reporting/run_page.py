"""A run's report.html, from what its folder holds."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from hydratune.config.composition import overrides_of
from hydratune.config.overrides import command_line
from hydratune.config.schema import HubConfig
from hydratune.errors import UserError
from hydratune.reporting.charts import Points, Series, line_chart
from hydratune.reporting.console import console, print_result, printable
from hydratune.reporting.pages import write_page
from hydratune.reporting.reporter import Event, read_events
from hydratune.runs.checkpoints import Checkpoints, Progress
from hydratune.runs.folder import FINISHED, RunFolder
from hydratune.storage import read_record
from hydratune.tasks.catalog import TASKS

MATRIX_CLASSES, CONFUSED_PAIRS = 20, 15
SPLIT_NAMES = {"valid": "Validation", "test": "Test"}


def report_run(run: RunFolder) -> None:
    result = run.read_result()
    write_run_page(run, result)
    if result.get("error"):
        console().print(printable(f"Failed: {result['error']}"))
    if "steps" in result:
        print_result(result, run.path)
    if result.get("status") != "completed":
        console().print(f"Report, as far as the run has come: {run.report}")


def write_run_page(folder: RunFolder, result: dict[str, Any]) -> None:
    record, events = folder.read(), read_events(folder.metrics)
    config = record.config
    metric = result.get("metric") or config.trainer.metric or TASKS[record.task].main_metric
    if result.get("status") in FINISHED:
        diagnoses = read_record(folder.diagnosis) if folder.diagnosis.exists() else {}
    else:  # test scores and diagnosis.json can only be from before the run was made longer
        progress, result = _progress_of(folder), result | {"metric": metric, "test": None}
        if progress.step > result.get("steps", 0):
            result |= {"steps": progress.step, "best_step": progress.best_step, "valid": progress.best}
        best = progress.best if progress.best_step == result.get("best_step") else None
        diagnoses = {"valid": (best or {}).get("diagnosis")}
    scores = {split: result[split] for split in SPLIT_NAMES if result.get(split)}
    # Without the upload, which would replace the published model.
    again = replace(config, model=replace(config.model, revision=record.model_revision), hub=HubConfig())
    sampled = [event for event in events if event.get("samples")]
    losses = [Series(split, [curve(events, split, "loss")]) for split in ("train", "valid")]
    write_page(
        folder.report,
        "run.html",
        name=folder.path.name,
        record=record,
        result=result,
        scores=scores,
        metrics=[name for name, value in scores.get("valid", {}).items() if isinstance(value, int | float)],
        curves=[
            line_chart("loss", "step", losses),
            line_chart(
                f"valid {metric}", "step", [Series("train", []), Series("valid", [curve(events, "valid", metric)])]
            )
            if metric != "loss"
            else "",
            line_chart("learning rate", "step", [Series("train", [curve(events, "train", "lr")])]),
        ],
        splits=[
            _split(SPLIT_NAMES[split], figures, diagnoses.get(split) or {}, record.labels)
            for split, figures in scores.items()
        ],
        samples=next((event for event in sampled if event["step"] == result.get("best_step")), sampled and sampled[-1]),
        command=command_line("train", overrides_of(again)),
    )


def _progress_of(folder: RunFolder) -> Progress:
    try:
        return Checkpoints(folder.checkpoints).latest()
    except UserError:  # the curves are still worth seeing
        return Progress()


def curve(events: list[Event], split: str, name: str) -> Points:
    points = ((event["step"], event.get(name, math.nan)) for event in events if event["split"] == split)
    return [point for point in points if math.isfinite(point[1])]


def _split(title: str, figures: dict[str, Any], diagnosis: dict[str, Any], labels: list[str]) -> dict[str, Any]:
    bins = diagnosis.get("calibration", [])
    points = [(each["confidence"], each["accuracy"]) for each in bins]
    return {
        "title": title,
        "classes": sorted(figures.get("per_class", {}).items(), key=lambda item: (item[1]["f1"], -item[1]["examples"])),
        "mistakes": diagnosis.get("mistakes", []),
        "confusion": _confusion(diagnosis["confusion"], labels) if "confusion" in diagnosis else None,
        "bins": bins,
        "calibration": line_chart("share of right answers", "confidence", [Series(title, [points])], unit_square=True),
        "calibration_error": sum(abs(b["confidence"] - b["accuracy"]) * b["rows"] for b in bins) / figures["examples"],
    }


def _confusion(cells: list[list[int]], labels: list[str]) -> dict[str, Any]:
    """With many classes: the whole matrix as a picture, and in figures the part where most mistakes are."""
    counts = {(expected, predicted): count for expected, predicted, count in cells}
    rows: Counter[int] = Counter()
    for (expected, _), count in counts.items():
        rows[expected] += count
    mistakes = sorted((cell for cell in counts if cell[0] != cell[1]), key=lambda cell: -counts[cell])
    in_order_of_trouble = dict.fromkeys([*(index for cell in mistakes for index in cell), *range(len(labels))])
    shown, is_large = sorted(list(in_order_of_trouble)[:MATRIX_CLASSES]), len(labels) > MATRIX_CLASSES
    return {
        "labels": labels,
        "shown": shown,
        "counts": counts,
        "rows": rows,
        "is_large": is_large,
        "pairs": [(*cell, counts[cell]) for cell in mistakes[:CONFUSED_PAIRS]] if is_large else [],
    }
