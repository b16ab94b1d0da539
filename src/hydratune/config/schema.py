"""Every key, with its type and default. docs/configuration.md explains them."""

from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any


@dataclass
class DataConfig:
    # Where the rows are.
    path: str | None = None
    valid_path: str | None = None
    test_path: str | None = None
    name: str | None = None
    revision: str | None = None
    source: Any = None
    streaming: bool = False
    # How a file is laid out. `auto` and null go by what the file shows.
    header: bool | int | None = None
    encoding: str = "utf-8"
    separator: str | None = None
    quote: str | None = "auto"
    sheet: str | None = None
    # Columns, by name or 0-based position.
    text: int | str | None = "text"
    text_pair: int | str | None = None
    label: int | str | None = "label"
    prompt: int | str | None = None
    answer: int | str | None = None
    # What the rows mean.
    task: str = "auto"
    label_names: list[str] | None = None
    label_separator: str = ","
    exact_labels: bool = False
    unseen_labels: str = "error"
    joiner: str = "\n"
    chat_template: bool = True
    loss_on: str = "answer"
    max_length: int = 512
    # Which rows are used, and how.
    valid_fraction: float = 0.1
    limit: int | None = None
    seed: int = 0
    per_class: int | None = None
    augment: list[Any] | None = None
    shuffle_buffer: int = 10_000

    @property
    def is_language(self) -> bool:
        return self.task in ("qa", "text")


@dataclass
class LoraConfig:
    rank: int = 0
    alpha: float = 32
    dropout: float = 0.1
    targets: list[str] | None = None


@dataclass
class ScratchConfig:
    layers: int = 8
    width: int = 768
    heads: int = 12
    hidden: int = 3072
    min_count: int = 5


@dataclass
class ModelConfig:
    name: str | None = None
    revision: str | None = None
    dropout: float | None = None
    allow_pickle: bool = False
    lora: LoraConfig = field(default_factory=LoraConfig)
    scratch: ScratchConfig | None = None

    @property
    def lora_dropout(self) -> float:
        return self.lora.dropout if self.dropout is None else self.dropout


@dataclass
class TrainerConfig:
    batch_size: int = 16
    lr: float = 3e-5
    weight_decay: float = 0.01
    schedule: str = "linear"
    warmup: float | None = 0.06
    clip: float | None = 1.0
    epochs: int | None = 3
    max_steps: int | None = None
    class_weights: Any = None
    label_smoothing: float = 0.0
    metric: str | None = None
    maximize: bool | None = None
    extra_metrics: list[Any] | None = None
    patience: int | None = None
    log_every: int | None = 10
    eval_every: int | str | None = "epoch"
    save_every: int | str | None = "epoch"
    keep: int | None = 2
    samples: int | None = 3


@dataclass
class HardwareConfig:
    strategy: str = "single"
    device: str = "auto"
    devices: int | None = None
    nodes: int = 1
    stages: int | None = None
    microbatches: int = 8
    schedule: str = "1f1b"
    precision: str = "auto"
    micro_batch_tokens: int | None = None
    activation_checkpointing: bool = False
    packed: bool = True
    cuda_graphs: bool = True
    threads: int | None = None
    deterministic: bool = False


@dataclass
class ProfilerConfig:
    enabled: bool = False
    wait: int = 1
    warmup: int = 1
    active: int = 2
    shapes: bool = False
    memory: bool = False
    stacks: bool = False


@dataclass
class HubConfig:
    repo: str | None = None
    private: bool = True
    every_save: bool = False


@dataclass
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    profiler: ProfilerConfig = field(default_factory=ProfilerConfig)
    hub: HubConfig = field(default_factory=HubConfig)
    seed: int = 42
    resume: str | None = None
    trust: bool = False


@dataclass
class EvalConfig:
    run: str | None = None
    data: DataConfig = field(default_factory=DataConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    extra_metrics: list[Any] | None = None
    output: str | None = None
    trust: bool = False


@dataclass
class PredictConfig:
    run: str | None = None
    input: str | None = None
    output: str | None = None
    text: str | None = None
    text_pair: str | None = None
    max_new_tokens: int = 256
    trust: bool = False
    data: DataConfig = field(default_factory=DataConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)


def flatten(section: Any, prefix: str = "") -> dict[str, Any]:
    """Settings by their dotted keys, as they are typed on the command line."""
    flat: dict[str, Any] = {}
    for entry in fields(section):
        value = getattr(section, entry.name)
        flat |= flatten(value, f"{prefix}{entry.name}.") if is_dataclass(value) else {prefix + entry.name: value}
    return flat


def from_dict[Section](kind: type[Section], values: dict[str, Any]) -> Section:
    """The inverse of `asdict`. OmegaConf is kept out of it, so a stored `${...}` stays text."""
    section = kind()
    for name, value in values.items():
        nested = ScratchConfig if name == "scratch" else type(getattr(section, name))
        setattr(section, name, from_dict(nested, value) if is_dataclass(nested) and value else value)
    return section


def overlay[Section](stored: Section, given: Any, keys: list[str]) -> Section:
    """A copy of `stored` in which the dotted `keys`, or whole groups, have the values of `given`."""
    merged, new = asdict(stored), asdict(given)  # type: ignore[call-overload]
    for key in keys:
        target, source = merged, new
        name, *deeper = key.split(".")
        while deeper and isinstance(target.get(name), dict) and isinstance(source.get(name), dict):
            target, source, name = target[name], source[name], deeper.pop(0)
        if name in target:
            target[name] = source[name]
    return from_dict(type(stored), merged)
