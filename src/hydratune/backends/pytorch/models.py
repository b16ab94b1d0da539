"""Building the stock model, with LoRA if asked, and exporting it."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import nn

from hydratune.backends.pytorch.tensors import load_weights
from hydratune.config.schema import LoraConfig
from hydratune.errors import UserError, first_line
from hydratune.pretrained import loading
from hydratune.storage import atomic
from hydratune.strategy import Blueprint

# By default transformers may fetch compiled kernels from the hub.
NO_REMOTE_CODE = {"trust_remote_code": False, "use_kernels": False}


def auto_class(is_language: bool) -> Any:
    return hf.AutoModelForCausalLM if is_language else hf.AutoModelForSequenceClassification


def build_model(blueprint: Blueprint) -> tuple[Any, Any]:
    """The transformers model in fp32 on the CPU, and peft's wrapper around it if it has LoRA."""
    settings, architecture = blueprint.settings, copy.deepcopy(blueprint.base.architecture)
    torch.manual_seed(blueprint.seed)
    if settings.scratch:
        return _from_scratch(architecture), None
    with loading(str(settings.name)):
        model, report = auto_class(blueprint.is_language).from_pretrained(
            settings.name,
            config=architecture,
            revision=blueprint.base.revision,
            dtype=torch.float32,
            use_safetensors=None if settings.allow_pickle else True,
            **NO_REMOTE_CODE,
            ignore_mismatched_sizes=True,  # a model tuned for other labels gets a new head
            output_loading_info=True,
        )
    if not settings.lora.rank:
        return model, None
    fresh = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    # peft cannot save a module within a saved one, so a head of several layers is named as a whole.
    body = f"{model.base_model_prefix}."
    modules = {name.rpartition(".")[0] if name.startswith(body) else name.partition(".")[0] for name in fresh}
    return model, _add_lora(model, settings.lora, sorted(modules), blueprint)


def load_exported(folder: Path, is_language: bool, dtype: torch.dtype = torch.float32) -> Any:
    with loading(str(folder)):
        model = auto_class(is_language).from_pretrained(folder, dtype=dtype, use_safetensors=True, **NO_REMOTE_CODE)
    return model.requires_grad_(False)


def trained_parameters(model: Any) -> dict[str, nn.Parameter]:
    """By the model's own names, without the levels that peft adds."""
    return {
        name.replace(".modules_to_save.default", "").replace(".default.", "."): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def export(blueprint: Blueprint, checkpoint: Path, model_folder: Path, adapter_folder: Path | None = None) -> None:
    """Write a checkpoint as a model for `from_pretrained`. It needs no strategy, so every topology exports alike."""
    model, wrapper = build_model(blueprint)
    load_weights(checkpoint, trained_parameters(model))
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


def _from_scratch(architecture: Any) -> Any:
    model = auto_class(is_language=False).from_config(architecture)
    # At full size the sinusoids would drown the freshly drawn words.
    model.base_model.embeddings.position_embeddings.weight.requires_grad_(False).mul_(architecture.initializer_range)
    return model


def _add_lora(model: Any, lora: LoraConfig, fresh_modules: list[str], blueprint: Blueprint) -> Any:
    import peft

    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type, "all-linear")
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM" if blueprint.is_language else "SEQ_CLS",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout if blueprint.settings.dropout is None else blueprint.settings.dropout,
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
