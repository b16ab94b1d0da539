"""Seeded hold-outs and samples."""

import re
from collections import Counter
from collections.abc import Hashable
from pathlib import Path

import numpy as np

from hydratune.data.examples import Example
from hydratune.errors import UserError


def text_key(example: Example, pairs: bool) -> str:
    """Equal for examples that show a model the same input, but for case and spacing."""
    text = f"{example.text}\0{example.second}" if pairs else example.text
    return " ".join(text.casefold().split())


def classes_of(example: Example) -> tuple[Hashable, ...]:
    label = example.label
    return label if isinstance(label, tuple) else (label,) if isinstance(label, str) else ("",)


def hold_out(examples: list[Example], fraction: float, seed: int, pairs: bool) -> tuple[list[Example], list[Example]]:
    """Split into training and validation rows, stratified by label.

    Identical texts stay on one side, and every class keeps a training row.
    """
    numbers: dict[str, int] = {}
    group_of = np.array([numbers.setdefault(text_key(example, pairs), len(numbers)) for example in examples])
    members = np.argsort(group_of, kind="stable")
    starts = np.concatenate([[0], np.cumsum(np.bincount(group_of))])
    strata: dict[Hashable, int] = {}
    stratum_of = np.array([strata.setdefault(classes_of(example), len(strata)) for example in examples])

    # Every nth group of a list that is sorted by label, and shuffled within each, is a stratified sample.
    rng = np.random.default_rng([seed, 0])
    order = np.lexsort((rng.random(len(numbers)), stratum_of[members[starts[:-1]]]))
    quota = np.floor(np.arange(len(order) + 1) * max(fraction, 1 / len(order)) + rng.random())

    remaining = Counter(name for example in examples for name in classes_of(example))
    held = np.zeros(len(numbers), dtype=bool)
    for group in order[np.diff(quota) > 0].tolist():
        rows = members[starts[group] : starts[group + 1]].tolist()
        taken = Counter(name for row in rows for name in classes_of(examples[row]))
        if all(remaining[name] > count for name, count in taken.items()):
            remaining.subtract(taken)
            held[group] = True
    is_held = held[group_of]
    return pick(examples, np.flatnonzero(~is_held)), pick(examples, np.flatnonzero(is_held))


def refuse_folds(train: list[Example], scored: list[Example], pairs: bool) -> None:
    """By name, cv1_train.csv and cv2_train.csv could be parts of one file. Folds show by their rows."""
    if not scored or not re.search(r"\d", Path(scored[0].file).name) or train[0].file == train[-1].file:
        return
    rows = Counter(text_key(example, pairs) for example in scored)
    if 2 * (leaked := sum(rows.pop(text_key(example, pairs), 0) for example in train)) > len(scored):
        raise UserError(
            f"{train[0].file} and the files numbered like it look like folds: they hold {leaked:,} of the "
            f"{len(scored):,} rows that would be scored. Give one fold's files as data.path, data.valid_path and "
            "data.test_path. If they are parts of one file, join them."
        )


def sample(examples: list[Example], limit: int | None, seed: int) -> list[Example]:
    """At most `limit` random examples, in their order. The first rows of a sorted file would be of one class."""
    if limit is None or limit >= len(examples):
        return examples
    return pick(examples, np.sort(np.random.default_rng([seed, 1]).choice(len(examples), limit, replace=False)))


def pick(examples: list[Example], rows: np.ndarray) -> list[Example]:
    return [examples[row] for row in rows.tolist()]
