"""Every check that needs neither data nor a model, so that a slip is reported at once."""

import codecs
import math
import re
from collections.abc import Callable
from typing import Any

from hydratune.config.schema import Config, DataConfig, EvalConfig, HardwareConfig, PredictConfig, flatten
from hydratune.errors import UserError, suggest

AUGMENTERS = ("chars", "word_drop", "word_swap", "case", "punctuation")
HUB_TOKEN = r"\bhf_[A-Za-z0-9]{30,}\b"
PRESET_ENCODERS = {
    "google-bert/bert-base-uncased",
    "google/bert_uncased_L-2_H-128_A-2",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
}
CHOICES = {
    "data.task": ("auto", "classification", "multilabel", "regression", "qa", "text"),
    "data.loss_on": ("answer", "all"),
    "data.unseen_labels": ("error", "skip"),
    "trainer.schedule": ("linear", "cosine", "constant"),
    "hardware.strategy": ("single", "ddp", "pipeline", "mindspore"),
    "hardware.schedule": ("1f1b", "gpipe"),
    "hardware.device": ("auto", "cpu", "cuda", "mps", "npu"),
    "hardware.precision": ("auto", "fp32", "bf16", "fp16"),
}


def _is_codec(name: str) -> bool:
    try:
        return bool(codecs.lookup(name))
    except LookupError:
        return False


def _is_weighting(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(weight, int | float) and weight >= 0 for weight in value.values())
    return value == "balanced"


def _is_target(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


# What a value must be, the test of it, and the keys that it applies to. A null is never tested.
RULES: list[tuple[str, Callable[[Any], Any], str]] = [
    (
        "above 0",
        lambda value: 0 < value < math.inf,
        """data.limit data.per_class data.shuffle_buffer model.lora.alpha model.scratch.layers model.scratch.width
        model.scratch.heads model.scratch.hidden model.scratch.min_count trainer.batch_size trainer.lr trainer.clip
        trainer.epochs trainer.max_steps trainer.patience trainer.log_every trainer.keep hardware.micro_batch_tokens
        hardware.devices hardware.nodes hardware.stages hardware.microbatches hardware.threads profiler.active
        max_new_tokens""",
    ),
    (
        "0 or more",
        lambda value: 0 <= value < math.inf,
        """seed data.seed model.lora.rank trainer.weight_decay trainer.warmup trainer.samples
        profiler.wait profiler.warmup""",
    ),
    (
        "at least 0 and below 1",
        lambda value: 0 <= value < 1,
        "model.dropout model.lora.dropout trainer.label_smoothing",
    ),
    ("true, false or a row's number, counted from 1", lambda value: value is False or value > 0, "data.header"),
    ("between 0 and 1", lambda value: 0 < value < 1, "data.valid_fraction"),
    ("at least 8", lambda value: value >= 8, "data.max_length"),
    (
        "a column's name or its 0-based position",
        lambda value: value.strip() if isinstance(value, str) else value >= 0,
        "data.text data.text_pair data.label data.prompt data.answer",
    ),
    (
        "a number of steps, epoch or null",
        lambda value: value == "epoch" if isinstance(value, str) else value > 0,
        "trainer.eval_every trainer.save_every",
    ),
    ("one character, or tab", lambda value: len(value) == 1 or value in ("tab", r"\t"), "data.separator"),
    ("one character, auto or null", lambda value: len(value) == 1 or value == "auto", "data.quote"),
    ("at least one character", bool, "data.label_separator"),
    ("an encoding that Python knows, such as utf-8 or cp1252", _is_codec, "data.encoding"),
    ("balanced, or a weight for each label as in {spam:5,ham:1}", _is_weighting, "trainer.class_weights"),
    ("a mapping with a _target_", _is_target, "data.source"),
    ("a hub name such as user/model", re.compile(r"([\w.-]+/)?[\w.-]+").fullmatch, "hub.repo"),
]


def check_values(settings: Any) -> None:
    """Check each key on its own, for any command's settings."""
    flat = flatten(settings)
    for key, options in CHOICES.items():
        if key in flat and flat[key] not in options:
            raise UserError(f"{key}={flat[key]} is not an option. {suggest(flat[key], options)}")
    for expectation, holds, keys in RULES:
        for key in keys.split():
            if flat.get(key) is not None and not holds(flat[key]):
                raise UserError(f"{key} must be {expectation}, not {flat[key]!r}.")


def check(config: Config) -> None:
    """Check a training run's keys, and how they go together."""
    check_values(config)
    for key, value in flatten(config).items():
        _refuse(
            not config.resume and re.search(HUB_TOKEN, str(value)),
            f"{key} holds a hub token, and settings are stored with the run. Read HF_TOKEN in your own code instead.",
        )
    _check_data(config.data)
    check_topology(config.hardware, config.hardware.devices, config.hardware.stages)
    data, model, trainer, hardware = config.data, config.model, config.trainer, config.hardware
    scratch, has_classes = model.scratch, data.task in ("auto", "classification", "multilabel")
    _refuse(not model.name and not scratch, "model.name is not set. Give a hub id or a folder, or use model=scratch.")
    _refuse(model.name and scratch, "model.name cannot go with model=scratch, which loads nothing. Drop one of them.")
    _refuse(scratch and scratch.width % scratch.heads, "model.scratch.heads must divide model.scratch.width.")
    _refuse(scratch and model.lora.rank, "model.lora.rank needs pretrained weights, and model=scratch has none.")
    _refuse(
        data.is_language and (scratch or model.name in PRESET_ENCODERS),
        f"data.task={data.task} needs a language model, and {model.name or 'scratch'} is an encoder. Use model=gpt2.",
    )
    _refuse(not trainer.epochs and not trainer.max_steps, "Set trainer.epochs or trainer.max_steps.")
    _refuse(trainer.patience and not trainer.eval_every, "trainer.patience counts evaluations: set trainer.eval_every.")
    _refuse(trainer.class_weights and not has_classes, f"trainer.class_weights cannot go with data.task={data.task}.")
    _refuse(
        trainer.label_smoothing and not has_classes, f"trainer.label_smoothing cannot go with data.task={data.task}."
    )
    _refuse(trainer.extra_metrics and data.is_language, f"trainer.extra_metrics cannot go with data.task={data.task}.")
    _refuse(
        (hardware.device, hardware.precision) == ("cpu", "fp16"),
        "hardware.precision=fp16 is for GPUs. With hardware.device=cpu use auto, bf16 or fp32.",
    )
    if hardware.strategy == "mindspore":
        _refuse(
            data.is_language or scratch,
            "hardware=ascend trains BERT and RoBERTa classifiers. For others, use hardware=single hardware.device=npu.",
        )
        _refuse(hardware.device in ("cuda", "mps"), "hardware=ascend takes hardware.device=npu or cpu.")
        _refuse(
            (hardware.device, hardware.precision) == ("cpu", "bf16"),
            "MindSpore has no bf16 on a CPU. Use hardware.precision=auto.",
        )


def check_topology(hardware: HardwareConfig, devices: int | None, stages: int | None) -> None:
    """Called with what the settings say, and again once the job knows its size."""
    strategy = hardware.strategy
    _refuse(strategy == "single" and (devices or 1) > 1, f"{devices} devices need hardware=ddp or hardware=pipeline.")
    _refuse(devices and devices % hardware.nodes, f"hardware.nodes={hardware.nodes} must divide the {devices} devices.")
    _refuse(strategy != "pipeline" and stages, "hardware.stages needs hardware=pipeline.")
    _refuse(
        hardware.devices not in (None, devices), f"hardware.devices={hardware.devices}, but {devices} were launched."
    )
    if strategy == "pipeline":
        _refuse(not hardware.packed, "hardware=pipeline cannot go with hardware.packed=false. Use hardware=ddp.")
        _refuse(1 in (stages, devices), "A pipeline needs hardware.stages and hardware.devices of at least 2.")
        _refuse(devices and stages and devices % stages, f"hardware.stages={stages} must divide the {devices} devices.")
        _refuse((stages or 0) > hardware.microbatches, f"hardware.microbatches must be at least the {stages} stages.")


def check_eval(config: EvalConfig | PredictConfig) -> None:
    check_values(config)
    _refuse(not config.run, "run is not set. Give a run's folder: run=outputs/DATE/TIME.")
    several = config.hardware.strategy != "single" or (config.hardware.devices or 1) > 1
    _refuse(several, "eval and predict use one device. Leave out hardware.strategy and hardware.devices.")


def check_predict(config: PredictConfig) -> None:
    check_eval(config)
    _refuse((config.input is None) == (config.text is None), 'Give either input=FILE or text="...".')
    _refuse(config.data.path, "data.path is not read by predict. Give the file as input=FILE.")


def _check_data(data: DataConfig) -> None:
    _refuse(not data.path and not data.source, "data.path is not set. Give a file, a folder or a hub data set's id.")
    needed = {"qa": ("prompt", "answer"), "text": ("text",)}.get(data.task, ("text", "label"))
    for key in needed:
        _refuse(getattr(data, key) is None, f"data.{key} is not set, and data.task={data.task} needs that column.")
    _refuse(
        data.task != "qa" and (data.prompt is not None or data.answer is not None),
        "data.prompt and data.answer are for prompts with answers. Use data=qa.",
    )
    _refuse(data.is_language and data.text_pair is not None, f"data.text_pair cannot go with data.task={data.task}.")
    _refuse(data.streaming and not data.is_language, "data.streaming is for language models: data=qa or data=text.")
    _refuse(
        data.per_class and data.task not in ("auto", "classification"),
        f"data.per_class needs one class a row, so it cannot go with data.task={data.task}.",
    )
    _refuse(data.augment and data.task == "text", "data.augment cannot go with data.task=text.")
    for entry in data.augment or []:
        if entry not in AUGMENTERS and not _is_target(entry):
            raise UserError(f"data.augment has no augmenter {entry}. {suggest(str(entry), AUGMENTERS)}")


def _refuse(condition: object, message: str) -> None:
    if condition:
        raise UserError(message)
