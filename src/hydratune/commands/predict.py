"""`predict`: a record for each row of a file, a chunk at a time."""

import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import batched, chain

import numpy as np

from hydratune.backends.pytorch.devices import PRECISIONS, pick_device, pick_precision
from hydratune.backends.pytorch.generation import generate
from hydratune.backends.pytorch.models import load_exported
from hydratune.backends.pytorch.scorer import Scorer
from hydratune.commands.trained import SCORE_ROWS, Trained, opened, output_path
from hydratune.config.schema import DataConfig, PredictConfig
from hydratune.data.examples import Example, Tally, read_rows, wanted_columns
from hydratune.data.sources import input_source
from hydratune.errors import UserError
from hydratune.reporting.records import Record, dump_json_lines, write_records
from hydratune.tasks.labelled import LabelledTask
from hydratune.tasks.language import LanguageTask

log = logging.getLogger(__name__)


def predict(config: PredictConfig, keys: list[str]) -> None:
    output = output_path(config.output, config.run, config.input) if config.output else None
    with opened(config, keys, other_rows=True) as trained:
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
