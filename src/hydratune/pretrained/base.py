"""A model's architecture and tokenizer: everything about it but the weights."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers as hf
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from hydratune.config.schema import DataConfig, ModelConfig, ScratchConfig
from hydratune.data.labels import Labels
from hydratune.errors import UserError
from hydratune.pretrained.loading import loading
from hydratune.pretrained.weights import weight_checksums
from hydratune.storage import read_checksums, write_checksums

PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
# Their position ids start after the padding id.
OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
MAX_VOCABULARY = 500_000


@dataclass
class Base:
    architecture: Any  # a transformers config, with the task's labels
    tokenizer: Any  # its model_max_length is the run's truncation
    revision: str | None = None  # the hub's commit
    checksums: dict[str, str] = field(default_factory=dict)  # for a folder, which has no commit: see `frozen_checksums`

    def save(self, folder: Path) -> None:
        self.architecture.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.checksums:
            write_checksums(folder, self.checksums)

    @classmethod
    def load(cls, folder: Path, revision: str | None = None) -> "Base":
        with loading(str(folder)):
            architecture = read_architecture(str(folder))
            tokenizer = hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return cls(architecture, tokenizer, revision, read_checksums(folder))


def frozen_checksums(model: ModelConfig) -> dict[str, str]:
    """Of the local weights that a run relies on to the end, since its checkpoints hold only what LoRA trains."""
    return weight_checksums(model.name) if model.lora.rank else {}


def load_base(model: ModelConfig, data: DataConfig, labels: Labels, training_texts: Iterable[str]) -> Base:
    if model.scratch:
        base = _from_scratch(model.scratch, data.max_length, training_texts)
    else:
        base = _pretrained(str(model.name), model.revision)
    architecture, tokenizer = base.architecture, base.tokenizer

    positions = getattr(architecture, "max_position_embeddings", 0)
    if architecture.model_type in OFFSET_POSITIONS:
        positions -= architecture.pad_token_id + 1
    tokenizer.model_max_length = min(data.max_length, positions) if positions > 0 else data.max_length
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(architecture, "pad_token_id", None) is None and not data.is_language:
        architecture.pad_token_id = tokenizer.pad_token_id  # a decoder's classifier finds its last token by it

    if data.is_language:
        _check_causal(architecture, model)
    else:
        names = labels.names or ["value"]
        architecture.id2label = dict(enumerate(names))
        architecture.label2id = {name: index for index, name in enumerate(names)}
        architecture.problem_type = PROBLEM_TYPES[labels.task]
    if model.dropout is not None:
        for key, value in architecture.to_dict().items():
            if ("dropout" in key or key.endswith("pdrop")) and type(value) in (int, float):
                setattr(architecture, key, model.dropout)
    return base


def architecture_of(model: ModelConfig) -> Any:
    with loading(str(model.name)):
        return read_architecture(str(model.name), model.revision)


def read_architecture(name: str, revision: str | None = None) -> Any:
    architecture = hf.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    # In config.json these can name a kernel on the hub, which transformers would download and import.
    architecture._attn_implementation = "eager" if architecture._attn_implementation == "eager" else None
    architecture._experts_implementation = None
    return architecture


def _pretrained(name: str, revision: str | None) -> Base:
    if Path(name).is_dir():
        revision = None
    else:  # pinned, so that weights, tokenizer and a later resume all come from one commit
        with loading(name):
            config_file = hf.utils.cached_file(name, "config.json", revision=revision)
        if config_file is None:
            raise UserError(
                f"model.name={name} has no config.json on the hub, so it is not a whole transformers model. "
                "For an adapter or a GGUF file, name the model that it was made from."
            )
        revision = Path(config_file).parent.name
    with loading(name, revision, "tokenizer"):
        options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
        architecture = read_architecture(name, revision)
        if architecture.model_type in ("gpt2", "distilbert"):
            # With BERT's tokenizer, `pipeline` would pass token types, which GPT-2 embeds as if they were words.
            options["model_input_names"] = ["input_ids", "attention_mask"]
        tokenizer = hf.AutoTokenizer.from_pretrained(name, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"model.name={name} has no tokenizer files. Save its tokenizer into the same folder.")
    return Base(architecture, tokenizer, revision)


def _check_causal(architecture: Any, model: ModelConfig) -> None:
    from transformers.models.auto import modeling_auto

    kind = architecture.model_type
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(architecture, "is_decoder", 0)
    if is_encoder or kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise UserError(f"model.name={model.name} is a {kind} model, not a causal language model. Try model=gpt2.")


def _from_scratch(scratch: ScratchConfig, max_length: int, texts: Iterable[str]) -> Base:
    """DistilBERT's code is a plain encoder, so the result loads wherever transformers is installed."""
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    words = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    words.normalizer = normalizers.BertNormalizer(lowercase=True, strip_accents=False)
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordLevelTrainer(
        vocab_size=MAX_VOCABULARY,
        min_frequency=scratch.min_count,
        special_tokens=list(special.values()),
        show_progress=False,
    )
    words.train_from_iterator(texts, trainer)
    if words.get_vocab_size() == len(special):
        raise UserError(f"No word occurs model.scratch.min_count={scratch.min_count} times in training. Lower it.")
    words.post_processor = processors.TemplateProcessing(
        single="[CLS] $A",
        pair="[CLS] $A [SEP] $B",
        special_tokens=[(token, words.token_to_id(token)) for token in ("[CLS]", "[SEP]")],
    )
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=["input_ids", "attention_mask"], **special
    )
    architecture = hf.DistilBertConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=max_length,
        sinusoidal_pos_embds=True,
        activation="relu",
        n_layers=scratch.layers,
        dim=scratch.width,
        n_heads=scratch.heads,
        hidden_dim=scratch.hidden,
    )
    return Base(architecture, tokenizer)
