"""Seeded hold-outs and samples."""

from collections import Counter
from collections.abc import Hashable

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
    """By name, cv1_test.csv and cv2_test.csv could be parts of one file. Folds show by their rows."""
    files = {example.file for example in scored}
    if not 1 < len(files) == len({example.file for example in train}):
        return
    trained = {text_key(example, pairs) for example in train}
    if 2 * (leaked := sum(text_key(example, pairs) in trained for example in scored)) > len(scored):
        raise UserError(
            f"{min(files)} and the files numbered like it look like folds: {leaked:,} of their {len(scored):,} rows "
            "are in the training files too. Give one fold's files as data.path, data.valid_path and data.test_path. "
            "If they are parts of one file, join them."
        )


def sample(examples: list[Example], limit: int | None, seed: int) -> list[Example]:
    """At most `limit` random examples, in their order. The first rows of a sorted file would be of one class."""
    if limit is None or limit >= len(examples):
        return examples
    return pick(examples, np.sort(np.random.default_rng([seed, 1]).choice(len(examples), limit, replace=False)))


def pick(examples: list[Example], rows: np.ndarray) -> list[Example]:
    return [examples[row] for row in rows.tolist()]
