"""The timed workloads. One definition serves hydratune and the peer, so both get the same recipe."""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

BERT = "google-bert/bert-base-uncased"
IMDB, SST2, MENTIONS, GSM8K = "imdb/train.parquet", "sst2/train.tsv", "esappmod/train.csv", "gsm8k/train.jsonl"


@dataclass(frozen=True)
class Workload:
    file: str
    model: str
    batch_size: int
    max_length: int
    steps: int  # timed on a CPU
    required: float = 1.0  # as a ratio to the tuned peer
    text: str = "text"
    text_pair: str | None = None
    label: str | None = "label"  # None: language modelling on question and answer, with loss on all tokens
    accumulation: int = 1  # the peer's, where a whole batch is slower or does not fit
    lora: tuple[str, ...] = ()
    lr: float = 2e-5
    fp32: bool = False

    def overrides(self) -> list[str]:
        """The same recipe as hydratune's settings."""
        if self.label is None:
            data = ["data=qa", "data.loss_on=all"]
        else:
            pair = self.text_pair or "null"
            data = ["data=table", f"data.text={self.text}", f"data.text_pair={pair}", f"data.label={self.label}"]
        lora = ["model.lora.rank=8", f"model.lora.targets=[{','.join(self.lora)}]"] if self.lora else []
        return [
            *data,
            *lora,
            f"data.path='{self.file}'",
            f"data.max_length={self.max_length}",
            f"model.name='{self.model}'",
            f"trainer.batch_size={self.batch_size}",
            f"trainer.lr={self.lr}",
            f"hardware.precision={'fp32' if self.fp32 else 'auto'}",
        ]


REFERENCE = {
    "imdb-bert": Workload(IMDB, BERT, 16, 512, 4, 2.2),
    "sst2-lora": Workload(SST2, BERT, 64, 128, 12, 2.0, text="sentence", lora=("query", "key", "value"), lr=1e-3),
    "mentions-bert": Workload(MENTIONS, BERT, 32, 128, 24, 1.6, text="mention", label="entity_id"),
    "qa-gpt2": Workload(GSM8K, "openai-community/gpt2", 32, 512, 3, 1.8, label=None, accumulation=4, lr=2e-4),
}
# These show whether a gain is general.
OTHERS = {
    "imdb-distilbert": Workload(IMDB, "distilbert/distilbert-base-uncased", 16, 256, 4),
    "pairs-roberta": Workload(
        MENTIONS, "FacebookAI/roberta-base", 32, 128, 12, text="mention", text_pair="entity_name", label="entity_id"
    ),
    "long-modernbert": Workload(IMDB, "answerdotai/ModernBERT-base", 4, 1024, 6),
    "qa-smollm2-lora": Workload(
        GSM8K, "HuggingFaceTB/SmolLM2-135M", 8, 512, 4, label=None, lora=("q_proj", "v_proj"), lr=2e-4
    ),
    "batch-of-one": Workload(IMDB, BERT, 1, 512, 16),
    "one-length": Workload(IMDB, BERT, 16, 32, 10),
    "sst2-fp32": Workload(SST2, BERT, 32, 128, 6, text="sentence", fp32=True),
}
WORKLOADS = REFERENCE | OTHERS


def add_locations(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="the data sets' folder: see docs/performance.md")
    parser.add_argument("--models", type=Path, help="a folder of models by their hub ids, instead of the hub")


def located(name: str, args: argparse.Namespace) -> Workload:
    work = WORKLOADS[name]
    model = str((args.models / work.model).absolute()) if args.models else work.model
    return replace(work, file=str((args.data / work.file).absolute()), model=model)


def read(file: str) -> pd.DataFrame:
    if file.endswith(".parquet"):
        return pd.read_parquet(file)
    if file.endswith(".jsonl"):
        return pd.read_json(file, lines=True)
    return pd.read_csv(file, sep="\t" if file.endswith(".tsv") else ",", keep_default_na=False)
