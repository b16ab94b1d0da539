"""From settings to all that training reads: the splits, the task and the feed."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from hydratune.config.schema import Config, DataConfig
from hydratune.data.augment import build_augmenters
from hydratune.data.cache import cached_tokens, fingerprint
from hydratune.data.examples import Example, Tally, read_examples
from hydratune.data.feed import Augmenting, Feed, ShuffledFeed
from hydratune.data.labels import Labels, learn_labels, without_placeholders
from hydratune.data.sources import Source, find_sources
from hydratune.data.splits import hold_out, refuse_folds, sample, text_key
from hydratune.data.stream import VALID_ROWS, StreamFeed, hold_out_from_stream
from hydratune.data.table import NoTargets
from hydratune.data.tokens import Tokens
from hydratune.errors import UserError
from hydratune.pretrained.base import Base, load_base
from hydratune.tasks.base import Task
from hydratune.tasks.catalog import build_task

log = logging.getLogger(__name__)


@dataclass
class Splits:
    """A data set before it is tokenized."""

    labels: Labels
    examples: dict[str, list[Example]]  # of a stream, `train` is only the start
    tallies: dict[str, Tally]
    fingerprints: dict[str, str]
    remarks: list[str] = field(default_factory=list)
    stream: Callable[[], Iterator[Example]] | None = None
    streamed_rows: int | None = None

    def notes(self) -> list[str]:
        tallied = [f"{split}: {note}" for split, tally in self.tallies.items() for note in tally.notes()]
        return tallied + self.remarks

    def summary(self) -> dict[str, Any]:
        """The `data` entry of result.json."""
        counts = {split: len(examples) for split, examples in self.examples.items()}
        return {
            "task": self.labels.task,
            "rows_read": self.tallies["train"].read,
            "rows_skipped": self.tallies["train"].skipped.total(),
            "skipped": {split: dict(tally.skipped) for split, tally in self.tallies.items() if tally.skipped},
            "rows": counts | ({"train": self.streamed_rows} if self.stream else {}),
            "labels": self.labels.names,
            "fingerprint": self.fingerprints,
        }


@dataclass
class Dataset:
    splits: Splits
    base: Base
    task: Task
    tokens: dict[str, Tokens]
    feed: Feed


def prepare(config: Config, splits: Splits, base: Base | None = None) -> Dataset:
    """Tokenize. A resumed run passes its own `base`, so that nothing depends on what the hub serves today."""
    data, trainer, train = config.data, config.trainer, splits.examples["train"]
    if splits.labels.task != "classification" and data.per_class:
        raise UserError(f"data.per_class needs one class a row, and the labels were read as {splits.labels.task}.")
    texts = (text for example in train for text in (example.text, example.second) if text)
    base = base or load_base(config.model, data, splits.labels, texts)
    task = build_task(splits.labels, base.tokenizer, data, trainer.extra_metrics)
    tokens = {split: _tokens(task, split, splits) for split in splits.examples}
    augmenters = build_augmenters(data.augment or [])
    feed: Feed
    if splits.stream:
        rows = splits.streamed_rows if data.task == "qa" else None
        feed = StreamFeed(
            splits.stream, task.encode, augmenters, trainer.batch_size, config.seed, data.shuffle_buffer, rows
        )
    else:
        rebuild = Augmenting(train, augmenters, task.encode) if augmenters else None
        feed = ShuffledFeed(tokens["train"], trainer.batch_size, config.seed, data.per_class, rebuild)
    return Dataset(splits, base, task, tokens, feed)


def _tokens(task: Task, split: str, splits: Splits) -> Tokens:
    examples = splits.examples[split]

    def tokenize() -> Tokens:
        log.info("Tokenizing %s %s rows", f"{len(examples):,}", split)
        return task.tokenize(examples)

    content = fingerprint(examples) if splits.stream else splits.fingerprints[split]
    return replace(cached_tokens(task.signature + content, tokenize), targets=task.targets(examples))


def read_splits(data: DataConfig) -> Splits:
    sources = find_sources(data)
    if "train" not in sources:
        raise UserError(f"data.path={data.path} has no train split, only {list(sources)}. Give the file to train on.")
    return _streamed_splits(sources, data) if data.streaming else _whole_splits(sources, data)


def _read(
    split: str, source: Source, data: DataConfig, tally: Tally, remarks: list[str], cap: int | None = None
) -> list[Example]:
    try:
        return list(islice(read_examples(source, data, tally), cap))
    except NoTargets as error:
        if split != "test" or data.test_path or tally.read:
            raise
        remarks.append(f"The test split is not scored. {error}")  # GLUE and competitions ship it so
        return []


def _whole_splits(sources: dict[str, Source], data: DataConfig) -> Splits:
    tallies, pairs = {split: Tally() for split in sources}, data.text_pair is not None
    remarks: list[str] = []
    raw = {split: _read(split, source, data, tallies[split], remarks) for split, source in sources.items()}
    _check_any(raw["train"], tallies["train"], data)
    labels = learn_labels(raw["train"], data, remarks)
    for split in sorted(raw.keys() - {"train"}):
        refuse_folds(raw["train"], raw[split], pairs)
        raw[split] = list(without_placeholders(raw[split]))
    examples = {split: list(labels.apply(raw.pop(split), data, tallies[split])) for split in sources}
    if not examples.get("valid"):
        examples["train"], examples["valid"] = hold_out(examples["train"], data.valid_fraction, data.seed, pairs)
    _check_valid(examples["valid"], data)
    order = ("train", "valid", "test")
    examples = {split: sample(examples[split], data.limit, data.seed) for split in order if examples.get(split)}
    return Splits(labels, examples, tallies, {split: fingerprint(rows) for split, rows in examples.items()}, remarks)


def _streamed_splits(sources: dict[str, Source], data: DataConfig) -> Splits:
    """A stream has no random access: `data.limit` and the cap on scored rows take its first rows."""
    tallies = {split: Tally() for split in sources}
    cap = min(VALID_ROWS, data.limit or VALID_ROWS)
    remarks: list[str] = []
    scored = {
        split: _read(split, sources[split], data, tallies[split], remarks, cap)
        for split in ("valid", "test")
        if split in sources
    }
    held: set[str] = set()
    if not scored.get("valid"):
        rows = read_examples(sources["train"], data, Tally())
        scored["valid"] = hold_out_from_stream(rows, data.valid_fraction, data.seed)[:cap]
        held = {text_key(example, pairs=False) for example in scored["valid"]}

    def stream() -> Iterator[Example]:
        # Each pass counts afresh, and the one that got furthest is reported.
        tally = Tally()
        rows = read_examples(sources["train"], data, tally)
        for example in islice((row for row in rows if text_key(row, pairs=False) not in held), data.limit):
            if tally.read > tallies["train"].read:
                tallies["train"] = tally
            yield example

    start = list(islice(stream(), VALID_ROWS))
    _check_any(start, tallies["train"], data)
    _check_valid(scored["valid"], data)
    examples = {"train": start} | {split: rows for split, rows in scored.items() if rows}
    fingerprints = {split: fingerprint(rows) for split, rows in examples.items()}
    splits = Splits(Labels(data.task, []), examples, tallies, fingerprints, remarks, stream)
    if not sources["train"].remote:  # one pass finds a bad row now, instead of hours into training
        counted = 0
        fingerprints["train"] = fingerprint(row for row in stream() if (counted := counted + 1))
        splits.streamed_rows = counted
    return splits


def _check_any(train: list[Example], tally: Tally, data: DataConfig) -> None:
    if not train:
        raise UserError(" ".join([f"data.path={data.path} has no usable training rows.", *tally.notes()]))


def _check_valid(valid: list[Example], data: DataConfig) -> None:
    if not valid:
        raise UserError(
            f"data.path={data.path} has no rows to spare for validation: there are too few, or each has its own "
            "label. Check data.label, raise data.valid_fraction, or give data.valid_path."
        )
