"""`experiments.report`: a run or a sweep on the terminal, as a page, and for a sweep as CSV files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydratune.config.composition import overrides_of
from hydratune.config.overrides import command_line
from hydratune.errors import UserError
from hydratune.reporting.charts import Series, interval_chart, line_chart
from hydratune.reporting.console import console, figure, print_table, printable
from hydratune.reporting.pages import write_page
from hydratune.reporting.records import Record, write_records
from hydratune.reporting.reporter import read_events
from hydratune.reporting.run_page import curve, report_run
from hydratune.runs.folder import FINISHED, RunFolder
from hydratune.sweeps.job import JOB_FILE, Job, find_jobs
from hydratune.sweeps.summary import Estimate, Ranking, Setting, Summary, shown, summarise

CHARTED_SETTINGS = 40


def report(path: Path) -> None:
    if (run := RunFolder(path)).record.exists():
        report_run(run)
        return
    if (run.path / JOB_FILE).exists():  # a page in its folder would be in the way of its run
        job = Job.read(run.path)
        console().print(
            printable(f"This job has no run here; it is {job.status}. {job.folder.read_result().get('error', '')}")
        )
        return
    if not (jobs := find_jobs(run.path)):
        raise UserError(f"{run.path} holds neither a run nor a sweep. They are under outputs/.")
    summary = summarise(jobs)
    tables = [_table(summary.keys, ranking) for ranking in summary.rankings]
    others = _unfinished_jobs(summary, run.path)
    write_records(run.path / "summary.csv", _setting_records(summary))
    write_records(run.path / "jobs.csv", _job_records(summary, run.path))
    sections = [table | _charts(ranking, summary) for table, ranking in zip(tables, summary.rankings, strict=True)]
    links = [(setting.name, _links(setting, run.path)) for setting in summary.settings]
    write_page(
        run.report, "sweep.html", name=run.path.name, jobs=len(jobs), rankings=sections, others=others, links=links
    )

    out = console()
    for table in tables:
        out.print("", printable(table["title"]), "", sep="\n")
        print_table(table["headings"], table["rows"])
        out.print(printable(f"{table['answer']}\nTo run it again: {table['command']}"))
    for other in others:
        out.print(printable(f"Job {other['folder']} ({other['name']}): {other['status']}. {other['detail']}"))
    out.print(f"Report: {run.report}")


def _with_margin(value: Estimate | None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value.mean:{sign}.4f}" + ("" if value.margin is None else f" ± {value.margin:.4f}")


def _table(keys: list[str], ranking: Ranking) -> dict[str, Any]:
    leader, rivals = ranking.leader, ranking.settings[1:]
    rows = [
        [
            *map(shown, setting.values.values()),
            f"{len(setting.completed)} of {len(setting.trials)}",
            _with_margin(setting.estimate("valid")),
            _with_margin(setting.gap, "+"),
            setting.verdict,
            _with_margin(setting.estimate("test")),
        ]
        for setting in ranking.settings
    ]
    headings = [*keys, "seeds", f"valid {ranking.metric}", "gap to leader", "verdict", f"test {ranking.metric}"]
    columns = len(headings) - (not any(row[-1] for row in rows))
    close = sum(setting.verdict in ("within seed noise", "ahead on shared seeds") for setting in rivals)
    if any(setting.verdict == "too few shared seeds" for setting in rivals):
        doubt = "To tell a gap from seed noise, sweep the best settings over seed=1,2,3."
    elif close:
        doubt = f"The gap to {close} other setting{'s' * (close > 1)} may be seed noise."
    else:
        doubt = "Its lead is more than seed noise." if any(each.verdict == "behind" for each in rivals) else ""
    return {
        "title": f"By validation {ranking.metric} on {Path(ranking.data).name}: means over seeds, with 95% intervals",
        "headings": headings[:columns],
        "rows": [row[:columns] for row in rows],
        "answer": f"Best: {leader.name}. {doubt}" if rivals else "There is no other completed setting to compare with.",
        # Its first seed, not its luckiest.
        "command": command_line("train", overrides_of(min(leader.completed, key=lambda each: each.seeds).job.config)),
    }


def _charts(ranking: Ranking, summary: Summary) -> dict[str, Any]:
    pruned = [each for each in summary.unranked if each.verdict == "pruned"] if len(summary.rankings) == 1 else []
    settings = [*ranking.settings, *pruned][:CHARTED_SETTINGS]
    events = [[read_events(trial.job.folder.metrics) for trial in setting.trials] for setting in settings]

    def curves(split: str, name: str) -> Any:
        series = [
            Series(setting.name, [curve(each, split, name) for each in logs])
            for setting, logs in zip(settings, events, strict=True)
        ]
        return line_chart(f"{split} {name}", "step", series)

    scores = [
        (" · ".join(map(shown, each.values.values())), [*each.scores("valid").values()], each.estimate("valid"))
        for each in settings
    ]
    return {
        "intervals": interval_chart(f"valid {ranking.metric}", [row for row in scores if row[1]]),
        "curves": [curves("valid", ranking.metric), curves("train", "loss")],
        "legend": [setting.name for setting in settings],
    }


def _unfinished_jobs(summary: Summary, root: Path) -> list[dict[str, str]]:
    def detail(trial: Any) -> str:
        if trial.status in FINISHED:
            return f"It had {figure(trial.score('valid'))} after {trial.result['steps']:,} steps."
        return trial.result.get("error", "")

    return [
        {
            "folder": str(trial.job.folder.path.relative_to(root)),
            "name": f"{setting.name} seed={trial.job.config.seed}".strip(),
            "status": trial.status,
            "detail": detail(trial),
        }
        for setting in summary.settings
        for trial in setting.trials
        if trial.status != "completed"
    ]


def _links(setting: Setting, root: Path) -> list[tuple[int, str]]:
    pages = ((trial.job.config.seed, trial.job.folder.report) for trial in setting.trials)
    return [(seed, os.path.relpath(page, root)) for seed, page in pages if page.exists()]


def _cells(values: dict[str, Any]) -> Record:
    return {key: str(value) if isinstance(value, list | dict) else value for key, value in values.items()}


def _setting_records(summary: Summary) -> Iterator[Record]:
    ranks = {id(each): rank for ranking in summary.rankings for rank, each in enumerate(ranking.settings, 1)}
    for setting in summary.settings:
        metric = setting.completed[0].result["metric"] if setting.completed else None
        record = {"rank": ranks.get(id(setting)), **_cells(setting.values), "metric": metric}
        record |= {"jobs": len(setting.trials), "completed": len(setting.completed)}
        for name, value in {
            "valid": setting.estimate("valid"),
            "gap": setting.gap,
            "test": setting.estimate("test"),
        }.items():
            mean, margin = value or (None, None)
            low, high = (None, None) if mean is None or margin is None else (mean - margin, mean + margin)
            record |= {f"{name}_mean": mean, f"{name}_low": low, f"{name}_high": high}
        yield record | {"verdict": setting.verdict}


def _job_records(summary: Summary, root: Path) -> Iterator[Record]:
    for setting in summary.settings:
        for trial in setting.trials:
            yield {
                "folder": str(trial.job.folder.path.relative_to(root)),
                **_cells(setting.values),
                "seed": trial.job.config.seed,
                "data.seed": trial.job.config.data.seed,
                "status": trial.status,
                **{key: trial.result.get(key) for key in ("steps", "metric")},
                **{split: trial.score(split) for split in ("valid", "test")},
                "error": trial.result.get("error"),
            }
