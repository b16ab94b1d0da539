"""What the label column means: which task it asks for, and which classes it has."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import tee
from typing import Any

from hydratune.config.schema import DataConfig
from hydratune.data.examples import Example, Tally, listed
from hydratune.errors import UserError

MAX_CLASSES = 100_000
FEW_VALUES = 20
UNLABELLED = "-1"


@dataclass
class Labels:
    task: str
    names: list[str]  # in the order of the model's outputs; none for regression and language models

    def apply(self, examples: Iterable[Example], data: DataConfig, tally: Tally) -> Iterator[Example]:
        """The examples that have a usable label, with that label in its settled form."""
        if data.is_language:
            yield from examples
            return
        known = {_identity(name, data): name for name in self.names}

        @cache
        def settle(raw: Any) -> Any:
            parts = [known[_identity(part, data)] for part in _parts(raw, self.task, data)]
            return tuple(sorted(set(parts))) if self.task == "multilabel" else parts[0]

        for example in examples:
            text, second, raw, file, row = example
            if raw == "":
                tally.skip("no label", example.place)
            elif isinstance(raw, tuple) and self.task != "multilabel":
                raise UserError(f"{example.place}: the label is a list. Set data.task=multilabel.")
            elif self.task == "regression":
                yield Example(text, second, _number(example), file, row)
            else:
                try:
                    yield Example(text, second, settle(raw), file, row)
                except KeyError:
                    tally.skip(self._why_unusable(example, data), example.place)

    def _why_unusable(self, example: Example, data: DataConfig) -> str:
        if example.label == UNLABELLED:
            return "no label"
        if data.unseen_labels == "skip":
            return "label unseen in training"
        raise UserError(
            f"{example.place}: the label {example.label!r:.60} never occurs in training, whose labels are "
            f"{self.names[:8]}{'...' * (len(self.names) > 8)}. Mend it, or set data.unseen_labels=skip to leave "
            "such rows out of the scores."
        )


def without_placeholders(examples: Iterable[Example]) -> Iterator[Example]:
    """-1 can be a score or a class, but a whole split of it is the hub's "unlabelled"."""
    ahead, examples = tee(examples)
    if all(example.label in (UNLABELLED, "-1.0") for example in ahead):
        return (example._replace(label="") for example in examples)
    return examples


def learn_labels(train: list[Example], data: DataConfig, notes: list[str]) -> Labels:
    if data.is_language:
        return Labels(data.task, [])
    counts = Counter(example.label for example in train if example.label != "")
    if not counts:
        raise UserError(f"{train[0].file} has no labels in its column {data.label!r}. Set data.label.")
    task = _infer_task(counts, train[0].file, data) if data.task == "auto" else data.task
    if task == "regression":
        return Labels(task, [])

    if task == "multilabel":
        _refuse_flags(counts, train[0], data)

    spellings: dict[str, Counter[str]] = {}
    for raw, count in counts.items():
        for part in _parts(raw, task, data):
            spellings.setdefault(_identity(part, data), Counter())[part] += count
    names = []
    for variants in spellings.values():
        names.append(min(variants, key=lambda name: (-variants[name], name)))
        if len(variants) > 1:
            notes.append(
                f"The labels {sorted(variants)} are read as one, {names[-1]!r}. "
                "data.exact_labels=true keeps them apart."
            )
    if not 2 <= len(names) <= MAX_CLASSES:
        raise UserError(
            f"{train[0].file} has {len(names):,} distinct label(s), such as {names[:3]!r:.80}, and training needs 2 "
            f"to {MAX_CLASSES:,}. Check that data.label names the right column."
        )
    if UNLABELLED in names and "0" in names:
        notes.append("The label -1 is read as a class. If it means unlabelled, name the classes with data.label_names.")
    given = {name: place for place, name in enumerate(data.label_names or [])}
    return Labels(task, sorted(names, key=lambda name: (given.get(name, len(given)), _natural_order(name))))


def _refuse_flags(counts: Counter[Any], first: Example, data: DataConfig) -> None:
    """Read as names, [0, 1, 0] would give every row the two classes 0 and 1, and a perfect score."""
    lists = [list(_parts(raw, "multilabel", data)) for raw in counts]
    widths, values = {len(parts) for parts in lists}, {part for parts in lists for part in parts}
    if len(widths) == 1 and min(widths) > 1 and len(values) <= 2:
        raise UserError(
            f"{first.place}: the labels look like one flag for each class, as in [0, 1, 1]. List the names or "
            "numbers of the classes that apply instead, as in [1, 2]."
        )


def _infer_task(counts: Counter[Any], file: str, data: DataConfig) -> str:
    if any(isinstance(raw, tuple) or len(listed(raw) or ()) > 1 for raw in counts):
        return "multilabel"
    fractions = [raw for raw in counts if (value := _float(raw)) is not None and not value.is_integer()]
    if fractions and sum(_float(raw) is not None for raw in counts) > len(counts) / 2:
        if len(counts) > FEW_VALUES:
            return "regression"
        raise UserError(
            f"{file} has {len(counts)} distinct labels such as {fractions[0]}, which may be scores or classes. "
            "Set data.task=regression or data.task=classification."
        )
    joined = [raw for raw in counts if data.label_separator in raw]
    if joined and all(re.fullmatch(r"-?\d+,\d+", raw) for raw in joined):
        raise UserError(
            f"{file} has labels such as {joined[0]}, which may be two classes or a number with a decimal comma. "
            "Set data.task=multilabel, regression or classification."
        )
    # "joy,love" beside "joy" and "love" is a list; "Washington, D.C." is a name.
    parts = Counter(part for raw in counts for part in _parts(raw, "multilabel", data))
    is_list = [all(parts[part] > 1 for part in _parts(raw, "multilabel", data)) for raw in joined]
    return "multilabel" if sum(is_list) > len(joined) / 2 else "classification"


def _parts(raw: str | tuple[str, ...], task: str, data: DataConfig) -> Iterable[str]:
    if isinstance(raw, tuple):
        return raw
    if task != "multilabel":
        return [raw]
    if (items := listed(raw)) is not None:
        return items
    return [part for cell in raw.split(data.label_separator) if (part := cell.strip())]


def _identity(label: str, data: DataConfig) -> str:
    """What two spellings of one label share. A column with gaps turns 1 into 1.0 on its way through pandas."""
    if data.exact_labels:
        return label
    plain = "".join(unicodedata.normalize("NFKC", label).split()).casefold()
    return re.sub(r"^(-?\d+)\.0$", r"\1", plain).removesuffix(".")


def _float(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:
        return None


def _number(example: Example) -> float:
    # 3,5 has a decimal comma. 3,500 might not, so it is refused.
    value = _float(re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", example.label))
    if value is None:
        raise UserError(
            f"{example.place}: the label {json.dumps(example.label):.60} is not a plain number. "
            "Write it as in 1234.5, or set data.task=classification."
        )
    return value


def _natural_order(name: str) -> tuple[float, str]:
    return (math.inf if (value := _float(name)) is None else value), name
