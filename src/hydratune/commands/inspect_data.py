"""`inspect_data`: what training would read, without loading any weights."""

from collections import Counter, defaultdict
from itertools import combinations, groupby
from typing import Any

import numpy as np

from hydratune.config.schema import Config
from hydratune.data.examples import Example
from hydratune.data.splits import classes_of, pick, text_key
from hydratune.reporting.console import console, print_table, printable
from hydratune.training.dataset import Dataset, prepare, read_splits

SHOWN_LABELS = 20


def inspect_data(config: Config) -> None:
    dataset = prepare(config, read_splits(config.data))
    splits, out = dataset.splits, console()
    out.print(f"Task: {splits.labels.task}")
    out.print(
        printable(f"Columns: {', '.join(f'{i}: {name}' for i, name in enumerate(splits.tallies['train'].columns))}")
    )
    if splits.stream:
        out.print(f"Streamed: the training figures are of the first {len(splits.examples['train']):,} rows.")
    out.print()
    figures = {split: _figures(dataset, split) for split in splits.examples}
    print_table(["", *figures], ([name, *(each[name] for each in figures.values())] for name in figures["train"]))
    if splits.labels.names:
        _print_balance(dataset)
    problems = splits.notes() + _overlaps(dataset)
    out.print("Problems:" if problems else "No problems found.")
    for problem in problems:
        out.print(printable(f"- {problem}"))
    note = " ([[...]] carries loss)" if config.data.is_language else ""
    out.print(f"\nOne training example{note}:\n{printable(_decoded(dataset))}")


def _figures(dataset: Dataset, split: str) -> dict[str, Any]:
    task, examples, lengths = dataset.task, dataset.splits.examples[split], dataset.tokens[split].lengths
    tally, truncated = dataset.splits.tallies.get(split), 0
    if task.kind != "text" and (full := pick(examples, np.flatnonzero(lengths == task.max_length))):
        truncated = int((task.tokenize(full, task.max_length + 1).lengths > task.max_length).sum())
    return {
        "rows read": tally.read if tally else "held out",
        "rows skipped": tally.skipped.total() if tally else None,
        "examples": len(lengths),
        "tokens": int(lengths.sum()),
        "median length": int(np.median(lengths)),
        "95% are within": int(np.percentile(lengths, 95, method="higher")),
        "longest": int(lengths.max()),
        f"truncated at {task.max_length}": f"{truncated / len(lengths):.1%}",
    }


def _print_balance(dataset: Dataset) -> None:
    examples, names = dataset.splits.examples, dataset.splits.labels.names
    counts = {split: Counter(name for row in rows for name in classes_of(row)) for split, rows in examples.items()}
    shown = sorted(names, key=lambda name: -counts["train"][name])[:SHOWN_LABELS]

    def share(name: str, split: str) -> str:
        return f"{counts[split][name]:,} ({counts[split][name] / len(examples[split]):.1%})"

    print_table([f"{len(names):,} labels", *examples], ([name, *(share(name, s) for s in examples)] for name in shown))
    if len(names) > SHOWN_LABELS:
        lone = sum(counts["train"][name] == 1 for name in names)
        console().print(f"These are the {SHOWN_LABELS} most common. {lone:,} labels have a single training row.\n")


def _overlaps(dataset: Dataset) -> list[str]:
    """Duplicates within and across splits, and identical texts that have different labels."""
    pairs, problems = dataset.task.data.text_pair is not None, []
    groups: dict[str, dict[str, list[Example]]] = {}
    for split, examples in dataset.splits.examples.items():
        groups[split] = defaultdict(list)
        by_text = groups[split]
        for example in examples:
            by_text[text_key(example, pairs)].append(example)
        if repeated := [rows for rows in by_text.values() if len(rows) > 1]:
            extra = len(examples) - len(by_text)
            problems.append(f"{split}: {extra:,} duplicate rows repeat an earlier text (first: {repeated[0][1].place})")
        if conflicts := [rows for rows in repeated if len({row.label for row in rows}) > 1]:
            first = ", ".join(f"row {row.row} has {row.label!r}" for row in conflicts[0][:4])
            problems.append(f"{split}: {len(conflicts):,} texts have conflicting labels (first: {first})")
    for one, other in combinations(groups, 2):
        if shared := [rows[0] for key, rows in groups[other].items() if key in groups[one]]:
            problems.append(f"{len(shared):,} duplicate texts are in both {one} and {other} (first: {shared[0].place})")
    return problems


def _decoded(dataset: Dataset) -> str:
    row, decode = dataset.tokens["train"].take(np.array([0])), dataset.task.tokenizer.decode
    if row.targets is not None:
        return (
            f"{decode(row.ids.tolist())}\nLabel, which alone carries loss: {dataset.splits.examples['train'][0].label}"
        )
    runs = groupby(zip(row.marks.tolist(), row.ids.tolist(), strict=True), key=lambda pair: pair[0])
    texts = [(scored, decode([token for _, token in run])) for scored, run in runs]
    return "".join(f"[[{text}]]" if scored else text for scored, text in texts)
