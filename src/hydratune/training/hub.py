"""Pushing a run's model to the Hugging Face hub. The token comes only from the hub client's login or environment."""

import html
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCardData, get_session

from hydratune.config.schema import Config
from hydratune.data.sources import is_hub_id
from hydratune.errors import first_line

log = logging.getLogger(__name__)

SILENCE_SECONDS = 120


class Publisher:
    """Uploads in the background, one at a time. A failure is logged and never harms the run."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.uploads = ThreadPoolExecutor(1)
        self.last: Future[None] | None = None

    def push(self, write_model: Callable[[Path], None], step: int, scores: dict[str, Any], final: bool) -> None:
        """Upload what `write_model` puts in an empty place, so that nothing else of the run can go with it."""
        if self.last and not self.last.done() and not final:
            log.info("The hub is still receiving the last model, so step %d is not pushed.", step)
            return
        try:
            staging = tempfile.TemporaryDirectory(prefix="hydratune-")
            write_model(Path(staging.name, "model"))
        except Exception as error:  # safetensors has its own error for a full disk
            self._warn(error)
            return
        self.last = self.uploads.submit(self._upload, staging, step, scores)

    def conclude(self, model: Path, result: dict[str, Any]) -> None:
        """Push a completed run's model, and wait for all uploads."""
        with self.uploads:
            if result["status"] == "completed":
                scores = {split: result[split] for split in ("valid", "test")}
                log.info("Pushing to %s. The model is already in %s.", self.config.hub.repo, model)
                self.push(partial(shutil.copytree, model), result["best_step"], scores, final=True)

    def _upload(self, staging: tempfile.TemporaryDirectory[str], step: int, scores: dict[str, Any]) -> None:
        hub, folder, api = self.config.hub, Path(staging.name, "model"), HfApi()
        try:
            with staging, _timing_out():
                (folder / "README.md").write_text(model_card(self.config, step, scores), encoding="utf-8")
                repo = api.create_repo(str(hub.repo), private=hub.private, exist_ok=True).repo_id
                if hub.private and not api.model_info(repo, timeout=SILENCE_SECONDS).private:
                    raise PermissionError("it exists and is public; set hub.private=false to push there")
                api.upload_folder(repo_id=repo, folder_path=folder, commit_message=f"Step {step}")
            log.info("Pushed step %d to %s.", step, repo)
        except Exception as error:  # the client's errors share no base with those of its HTTP library
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        log.warning(
            "Could not push to hub.repo=%s: %s. The run is unharmed; once it is complete, resume= pushes again.",
            self.config.hub.repo,
            first_line(error),
        )


@contextmanager
def _timing_out() -> Iterator[None]:
    """By default the hub's client waits for ever."""
    client = get_session()
    usual, client.timeout = client.timeout, SILENCE_SECONDS
    try:
        yield
    finally:
        client.timeout = usual


def model_card(config: Config, step: int, scores: dict[str, Any]) -> str:
    """Names models and data only by their hub ids: a local path is nobody else's business."""
    model, data = (name if name and is_hub_id(name) else None for name in (config.model.name, config.data.path))
    header = ModelCardData(
        base_model=model,
        datasets=[data] if data else None,
        library_name="transformers",
        pipeline_tag="text-generation" if config.data.is_language else "text-classification",
        tags=["hydratune"],
    )
    trainer = config.trainer
    figures = [
        f"| {split} | {html.escape(name)} | {value:.4f} |"
        for split, metrics in scores.items()
        for name, value in (metrics or {}).items()
        if isinstance(value, float)
    ]
    return "\n".join(
        [
            f"---\n{header.to_yaml()}\n---\n\n# {config.hub.repo}\n",
            f"Trained with hydratune for {step:,} steps of {trainer.batch_size} examples, at a peak learning rate of "
            f"{trainer.lr:g}, with seed {config.seed}.\n",
            *(["| Split | Metric | Value |", "|---|---|---|", *figures, ""] if figures else []),
        ]
    )
