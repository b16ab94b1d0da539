"""`eval`: a run's scores on its own test rows or on others, a chunk at a time."""

import logging
from collections.abc import Iterator
from itertools import batched, chain, islice
from pathlib import Path

from hydratune.backends.pytorch.models import load_exported
from hydratune.backends.pytorch.scorer import Scorer
from hydratune.commands.trained import SCORE_ROWS, Trained, opened, output_path
from hydratune.config.schema import Config, DataConfig, EvalConfig
from hydratune.data.examples import Example, Tally, read_examples
from hydratune.data.labels import without_placeholders
from hydratune.data.sources import Source, find_sources
from hydratune.data.splits import sample
from hydratune.data.table import NoTargets
from hydratune.errors import UserError
from hydratune.reporting.console import print_metrics
from hydratune.runs.trust import check_trusted
from hydratune.storage import write_record
from hydratune.tasks.base import Metrics
from hydratune.training.dataset import read_splits

log = logging.getLogger(__name__)


def evaluate(config: EvalConfig, keys: list[str]) -> Metrics:
    other_rows = "data.path" in keys
    with opened(config, keys, other_rows) as trained:
        task, tally = trained.task, Tally()
        if not config.trust:  # of the stored settings that name code, scoring uses only this one
            check_trusted(Config(DataConfig(source=task.data.source)), keys)
        split, examples = _rows_to_score(trained, other_rows, tally)
        if (first := next(examples, None)) is None:
            raise UserError(" ".join([f"data.path={task.data.path} has no rows to score.", *tally.notes()]))
        scorer = Scorer(load_exported(trained.model_folder, task.data.is_language), config.hardware)
        metrics = task.measure(map(task.encode, batched(chain([first], examples), SCORE_ROWS)), scorer.score)
    for note in tally.notes():
        log.warning("%s", note)
    print_metrics({split: metrics})
    if config.output:
        output = output_path(config.output, config.run, task.data.path)
        output.parent.mkdir(parents=True, exist_ok=True)
        write_record(output, metrics | {"rows_skipped": tally.skipped.total()})
    return metrics


def _rows_to_score(trained: Trained, other_rows: bool, tally: Tally) -> tuple[str, Iterator[Example]]:
    data, record = trained.task.data, trained.record
    if not other_rows:
        splits = read_splits(data)
        split = "test" if "test" in splits.examples else "valid"
        same_rows = splits.fingerprints[split] == record.fingerprints.get(split)
        if splits.labels != trained.labels or (data == record.config.data and not same_rows):
            raise UserError(f"The rows at {data.path} have changed since this run. Give those to score as data.path.")
        if split == "valid":
            log.warning("This run has no labelled test split, so these are its validation scores.")
        return split, iter(splits.examples[split])
    sources = find_sources(data)
    split = next(name for name in ("test", "valid", "train") if name in sources)
    if split == "test" and "valid" in sources and not data.test_path and _is_unlabelled(sources[split], data):
        log.warning("The test split of %s has no labels, so these are its validation scores.", data.path)
        split = "valid"
    examples = read_examples(sources[split], data, tally)
    if len(sources) > 1 or not trained.labels.names:  # a lone file may hold one class, named -1
        examples = without_placeholders(examples)
    examples = trained.labels.apply(examples, data, tally)
    if data.limit:
        examples = (
            islice(examples, data.limit) if data.streaming else iter(sample(list(examples), data.limit, data.seed))
        )
    return (split if len(sources) > 1 else Path(str(data.path)).name), examples


def _is_unlabelled(source: Source, data: DataConfig) -> bool:
    try:
        return all(example.label == "" for example in without_placeholders(read_examples(source, data, Tally())))
    except NoTargets:
        return True
