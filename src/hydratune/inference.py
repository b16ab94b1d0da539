"""`eval` and `predict`: a run's model on other rows, a chunk at a time."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from hydratune.backends.pytorch.devices import PRECISIONS, pick_device, pick_precision, torch_settings
from hydratune.backends.pytorch.generation import generate
from hydratune.backends.pytorch.models import export, load_exported
from hydratune.backends.pytorch.scorer import Scorer
from hydratune.checkpoints import Checkpoints
from hydratune.config.schema import Config, DataConfig, EvalConfig, PredictConfig, overlay
from hydratune.data.examples import Example, Tally, read_examples, read_rows, wanted_columns
from hydratune.data.labels import Labels, without_placeholders
from hydratune.data.sources import Source, find_sources, input_source
from hydratune.data.splits import sample
from hydratune.data.table import NoTargets
from hydratune.data.tokens import batched
from hydratune.dataset import read_splits
from hydratune.errors import UserError
from hydratune.plan import blueprint_of
from hydratune.pretrained import Base
from hydratune.reporting.console import print_metrics
from hydratune.reporting.records import Record, dump_json_lines, write_records
from hydratune.run_folder import RunFolder, RunRecord
from hydratune.storage import write_record
from hydratune.tasks.base import Metrics, Task
from hydratune.tasks.catalog import build_task
from hydratune.tasks.labelled import LabelledTask
from hydratune.tasks.language import LanguageTask
from hydratune.trust import check_trusted

log = logging.getLogger(__name__)

SCORE_ROWS = 1_024
# What describes the training files, and says nothing about another file.
FILE_KEYS = ("valid_path", "test_path", "name", "revision", "source", "header", "separator", "quote", "sheet", "limit")


@dataclass
class Trained:
    record: RunRecord
    task: Task
    labels: Labels
    model_folder: Path


@contextmanager
def _opened(config: EvalConfig | PredictConfig, keys: list[str], other_rows: bool) -> Iterator[Trained]:
    """A run's task and model. `keys` are the settings given for this command; the rest are the run's own."""
    if "data" in keys:
        raise UserError("The data settings are the run's own, so a preset does not apply. Give keys such as data.path.")
    folder = RunFolder(str(config.run))
    record = folder.read()
    data = record.config.data
    if other_rows:
        data = replace(data, **{key: getattr(DataConfig(), key) for key in (*FILE_KEYS, "encoding")})
    data = overlay(data, config.data, [key.removeprefix("data.") for key in keys if key.startswith("data.")])
    base, labels = Base.load(folder.base, record.model_revision), Labels(record.task, record.labels)
    if "data.max_length" in keys:
        raise UserError(f"data.max_length is the run's own, {base.tokenizer.model_max_length}. Leave it out.")
    task = build_task(labels, base.tokenizer, data, getattr(config, "extra_metrics", None))
    with torch_settings(config.hardware), tempfile.TemporaryDirectory() as scratch:
        if folder.model.exists() and folder.read_result().get("status", "completed") == "completed":
            yield Trained(record, task, labels, folder.model)
            return
        checkpoints = Checkpoints(folder.checkpoints)
        progress = checkpoints.latest()
        if not progress.step:
            raise UserError(f"{folder.path} has neither a model nor a checkpoint. Finish it with resume={folder.path}.")
        step = progress.best_step or progress.step
        if record.config.model.allow_pickle and not config.trust:
            check_trusted(Config(model=record.config.model), keys)
        log.warning("This run has not finished; using its checkpoint of step %d.", step)
        export(blueprint_of(record.config, base, task), checkpoints.with_whole_model(step), Path(scratch, "model"))
        yield Trained(record, task, labels, Path(scratch, "model"))


def evaluate(config: EvalConfig, keys: list[str]) -> Metrics:
    other_rows = "data.path" in keys
    with _opened(config, keys, other_rows) as trained:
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
        output = _output_path(config.output, config.run, task.data.path)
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


def predict(config: PredictConfig, keys: list[str]) -> None:
    output = _output_path(config.output, config.run, config.input) if config.output else None
    with _opened(config, keys, other_rows=True) as trained:
        examples = _rows_to_predict(config, trained.task.data, tally := Tally())
        if (first := next(examples, None)) is None:
            raise UserError(f"input={config.input} has no rows.")
        records = _predictions(trained, config, chain([first], examples))
        if output:
            write_records(output, records)
            log.info("Wrote %s predictions to %s", f"{tally.read or 1:,}", output)
        else:
            _print_records(records)
    for note in tally.notes():
        log.warning("%s", note)


def _print_records(records: Iterator[Record]) -> None:
    for chunk in batched(records, SCORE_ROWS):
        try:
            dump_json_lines(sys.stdout, chunk)
            sys.stdout.flush()
        except BrokenPipeError:  # as after `| head`. Python would flush again as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return


def _rows_to_predict(config: PredictConfig, data: DataConfig, tally: Tally) -> Iterator[Example]:
    if config.input is None:
        if (config.text_pair is None) != (data.text_pair is None):
            raise UserError("Give text_pair= exactly when the model was trained on pairs.")
        return iter([Example(str(config.text), config.text_pair, row=1)])
    data = replace(data, task="qa" if data.task == "qa" else "auto")  # a text file's lines, not its passages
    return read_rows(input_source(config.input, data), data, wanted_columns(data, with_targets=False), tally)


def _predictions(trained: Trained, config: PredictConfig, examples: Iterator[Example]) -> Iterator[Record]:
    """A record for every row. One without text keeps its place, with null for each prediction."""
    task, hardware = trained.task, config.hardware
    empty: Record
    if isinstance(task, LanguageTask):
        device = pick_device(hardware)
        # Not bf16 unless asked: it rounds GPT-2's logits to 0.5, and greedy decoding would pick among the ties.
        precision = "fp32" if hardware.precision == "auto" else pick_precision(hardware, device)
        model = load_exported(trained.model_folder, True, PRECISIONS[precision]).to(device)
        write = partial(generate, model, max_new_tokens=config.max_new_tokens, end_id=task.end_id)
        empty = {"answer": None}

        def answer(chunk: list[Example]) -> list[Record]:
            return [{"answer": text} for text in task.continuations(chunk, write)]
    else:
        assert isinstance(task, LabelledTask)
        scorer = Scorer(load_exported(trained.model_folder, False), hardware)
        shape = task.predictions(np.zeros((1, len(task.labels) or 1)))[0]
        empty = {key: dict.fromkeys(value) if isinstance(value, dict) else None for key, value in shape.items()}

        def answer(chunk: list[Example]) -> list[Record]:
            return task.predictions(scorer.score(task.tokenize(chunk)))

    for chunk in batched(examples, SCORE_ROWS):
        filled = [example for example in chunk if example.text.strip()]
        answers = iter(answer(filled) if filled else [])
        for example in chunk:
            texts = {"text": example.text} | ({} if example.second is None else {"text_pair": example.second})
            yield {"row": example.row, **texts, **(next(answers) if example.text.strip() else empty)}


def _output_path(output: str, run: Any, source: str | None) -> Path:
    path, folder = Path(output).expanduser(), RunFolder(run)
    data = folder.read().config.data
    inputs = [Path(name).expanduser() for name in (source, data.path, data.valid_path, data.test_path) if name]
    guarded = [entry.resolve() for entry in (*inputs, *folder.entries)]
    # /dev/stdout is a link, and after `>>` it leads to a plain file.
    is_special = not path.is_file() or (path.is_symlink() and path.parent.resolve().parts[1:2] in (("dev",), ("proc",)))
    if path.exists() and (is_special or any(path.resolve().is_relative_to(entry) for entry in guarded)):
        raise UserError(
            f"output={output} would overwrite a folder, a pipe or device, the input, or the run's files. "
            "Choose another name, or leave output out to print."
        )
    return path
