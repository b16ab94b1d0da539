"""Building the stock model, with LoRA if asked, and exporting it."""

import copy
import warnings
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import transformers as hf
from accelerate import init_empty_weights
from accelerate.hooks import remove_hook_from_submodules
from torch import nn

from hydratune.backends.pytorch.tensors import load_tensors
from hydratune.config.schema import LoraConfig
from hydratune.errors import UserError, first_line
from hydratune.pretrained.base import frozen_checksums, read_architecture
from hydratune.pretrained.loading import loading
from hydratune.storage import atomic
from hydratune.strategy import Blueprint

# By default transformers may fetch compiled kernels from the hub.
NO_REMOTE_CODE = {"trust_remote_code": False, "use_kernels": False}


def auto_class(is_language: bool) -> Any:
    return hf.AutoModelForCausalLM if is_language else hf.AutoModelForSequenceClassification


def build_model(blueprint: Blueprint, device_map: dict[str, str] | None = None) -> tuple[Any, Any]:
    """The transformers model in fp32 on the CPU, and peft's wrapper around it if it has LoRA.

    The weights that `device_map` leaves on the meta device are never read.
    """
    settings = blueprint.settings
    if settings.scratch:
        return _from_scratch(copy.deepcopy(blueprint.base.architecture), blueprint.seed, device_map or {}), None
    model, report = _load_pretrained(blueprint, device_map)
    if blueprint.base.checksums and blueprint.base.checksums != frozen_checksums(settings):
        raise UserError(
            f"The weights in model.name={settings.name} have changed since this run began, and its LoRA adapter "
            "fits only the old ones. Put those back, or start a new run."
        )
    remove_hook_from_submodules(model)
    fresh = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    body = f"{model.base_model_prefix}."
    if lost := sorted(name for name in fresh if name.startswith(body) and ".pooler." not in name):
        raise UserError(
            f"model.name={settings.name} lacks {len(lost)} of its architecture's weights, or has them in another "
            f"shape, such as {lost[0]}. Save it with save_pretrained, beside the config that it was built from."
        )
    _draw_weights(model, fresh, blueprint.seed)
    if not settings.lora.rank:
        return model, None
    torch.manual_seed(blueprint.seed)
    # peft cannot save a module within a saved one, so a head of several layers is named as a whole.
    modules = {name.rpartition(".")[0] if name.startswith(body) else name.partition(".")[0] for name in fresh}
    return model, _add_lora(model, settings.lora, sorted(modules), blueprint)


def download_weights(blueprint: Blueprint) -> None:
    """Fetch the very files that `build_model` will read, without filling memory with them."""
    if not blueprint.settings.scratch:
        _load_pretrained(blueprint, {"": "meta"})


def _load_pretrained(blueprint: Blueprint, device_map: dict[str, str] | None) -> tuple[Any, dict[str, Any]]:
    settings = blueprint.settings
    part, guard = ("any weights", nullcontext()) if settings.allow_pickle else ("weights", _no_pickles())
    with loading(str(settings.name), blueprint.base.revision, part), guard:
        return auto_class(blueprint.is_language).from_pretrained(
            settings.name,
            config=copy.deepcopy(blueprint.base.architecture),
            revision=blueprint.base.revision,
            dtype=torch.float32,
            use_safetensors=None if settings.allow_pickle else True,
            **NO_REMOTE_CODE,
            ignore_mismatched_sizes=True,  # a model tuned for other labels gets a new head
            output_loading_info=True,
            device_map=device_map,
        )


def load_exported(folder: Path, is_language: bool, dtype: torch.dtype = torch.float32) -> Any:
    with loading(str(folder)), _no_pickles():
        model = auto_class(is_language).from_pretrained(
            folder, config=read_architecture(str(folder)), dtype=dtype, use_safetensors=True, **NO_REMOTE_CODE
        )
    return model.requires_grad_(False)


@contextmanager
def _no_pickles() -> Iterator[None]:
    """`use_safetensors` is not enough: transformers loads any file that config.json or a shard index names."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ValueError("its files name a pickle in the place of safetensors.")

    load, torch.load = torch.load, refuse
    try:
        yield
    finally:
        torch.load = load


def trained_parameters(model: Any) -> dict[str, nn.Parameter]:
    """By the model's own names, without the levels that peft adds."""
    return {
        name.replace(".modules_to_save.default", "").replace(".default.", "."): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def first_weights(blueprint: Blueprint) -> tuple[dict[str, np.ndarray], list[str]]:
    """For another backend: the weights as torch would begin with them, and the names of those that train."""
    model = build_model(blueprint)[0]
    trained = trained_parameters(model)
    weights = {name.replace(".base_layer.", "."): weight for name, weight in model.named_parameters()} | trained
    return {name: weight.detach().numpy() for name, weight in weights.items()}, list(trained)


def export(blueprint: Blueprint, checkpoint: Path, model_folder: Path, adapter_folder: Path | None = None) -> None:
    """Write a checkpoint as a model for `from_pretrained`. It needs no strategy, so every topology exports alike."""
    model, wrapper = build_model(blueprint)
    load_tensors(checkpoint, "model", trained_parameters(model))
    if wrapper is not None:
        if adapter_folder:
            with atomic(adapter_folder) as draft:
                wrapper.save_pretrained(draft, save_embedding_layers=False)
                blueprint.base.tokenizer.save_pretrained(draft)
        model = wrapper.merge_and_unload()
    if blueprint.is_language:
        model.generation_config.eos_token_id = blueprint.end_id
        model.generation_config.pad_token_id = blueprint.base.tokenizer.pad_token_id
    with atomic(model_folder) as draft:
        model.save_pretrained(draft)
        blueprint.base.tokenizer.save_pretrained(draft)


def _draw_weights(model: Any, names: Collection[str], seed: int) -> None:
    """Initialise weights as the model would, each module from its own seed, whichever others this rank holds."""
    for module_name, module in model.named_modules():
        own = dict(module.named_parameters(module_name, recurse=False))
        if fresh := [weight for name, weight in own.items() if name in names and not weight.is_meta]:
            torch.manual_seed(zlib.crc32(module_name.encode(), seed % 2**32))
            for weight in fresh:
                weight._is_hf_initialized = False
            model._init_weights(module)


def _from_scratch(architecture: Any, seed: int, device_map: dict[str, str]) -> Any:
    with init_empty_weights():
        model = auto_class(is_language=False).from_config(architecture)
    for name, module in model.named_modules():
        if hasattr(module, "weight") and device_map.get(f"{name}.weight") != "meta":
            module.to_empty(device="cpu")
    _draw_weights(model, dict(model.named_parameters()), seed)
    positions = model.base_model.embeddings.position_embeddings.weight.requires_grad_(False)
    angles = torch.arange(len(positions))[:, None] / 10_000 ** (
        torch.arange(architecture.dim) // 2 * 2 / architecture.dim
    )
    # At full size the sinusoids would drown the freshly drawn words.
    positions.copy_(
        torch.where(torch.arange(architecture.dim) % 2 == 0, angles.sin(), angles.cos())
        * architecture.initializer_range
    )
    return model


def _add_lora(model: Any, lora: LoraConfig, fresh_modules: list[str], blueprint: Blueprint) -> Any:
    import peft

    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type, "all-linear")
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM" if blueprint.is_language else "SEQ_CLS",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=blueprint.settings.lora_dropout,
        target_modules="all-linear" if lora.targets == ["all-linear"] else lora.targets or usual,
        modules_to_save=fresh_modules or None,  # frozen and unsaved, a new layer would be drawn anew at each load
        fan_in_fan_out=model.config.model_type == "gpt2",
        revision=blueprint.base.revision,
    )
    layers = {name for name, module in model.named_modules() if getattr(module, "weight", torch.empty(0)).ndim == 2}
    for target in lora.targets or []:
        if target != "all-linear" and not any(f".{name}".endswith(f".{target}") for name in layers):
            known = sorted({name.rpartition(".")[2] for name in layers})
            raise UserError(f"model.lora.targets: this model has no layer {target}. It has: {', '.join(known)}.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise UserError(f"model.lora.targets: {first_line(error)}") from error
