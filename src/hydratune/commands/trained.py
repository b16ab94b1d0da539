"""What `eval` and `predict` share: a run's model and task, and where they may write."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydratune.backends.pytorch.devices import torch_settings
from hydratune.backends.pytorch.models import export
from hydratune.config.schema import Config, DataConfig, EvalConfig, PredictConfig, overlay
from hydratune.data.labels import Labels
from hydratune.errors import UserError
from hydratune.pretrained.base import Base
from hydratune.runs.checkpoints import Checkpoints
from hydratune.runs.folder import RunFolder, RunRecord
from hydratune.runs.trust import check_trusted
from hydratune.tasks.base import Task
from hydratune.tasks.catalog import build_task
from hydratune.training.plan import blueprint_of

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
def opened(config: EvalConfig | PredictConfig, keys: list[str], other_rows: bool) -> Iterator[Trained]:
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


def output_path(output: str, run: Any, source: str | None) -> Path:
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
