"""The peer: the Hugging Face Trainer, timed on one workload.

`default` is the Trainer as its tutorials set it up. `tuned` adds what an expert would switch on: bf16, length-grouped
batches and an allocator that keeps freed memory; on a GPU, also loader processes and no waiting for each loss.
`compiled` adds torch.compile to that, and `graphed` its CUDA graphs.
The warm-up runs the same batches first, so no timed step pays for compiling or for a new shape.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers as hf
from measure import Laps, add_laps
from transformers.trainer_pt_utils import get_length_grouped_indices
from workloads import WORKLOADS, Workload, add_locations, located, read

from hydratune.backends.pytorch.devices import pick_device, pick_precision
from hydratune.config.schema import HardwareConfig
from hydratune.hub_client import cap_hub_timeout
from hydratune.process import tune_process

MODES = ("default", "tuned", "compiled", "graphed")
FEEDING_A_GPU = {
    "dataloader_num_workers": 2,
    "dataloader_persistent_workers": True,
    "accelerator_config": {"non_blocking": True},
    "logging_nan_inf_filter": False,
}


class Clock(hf.TrainerCallback):
    def __init__(self, laps: Laps, steps: int, tokens: int) -> None:
        self.laps, self.steps, self.tokens = laps, steps, tokens

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step % self.steps == 0:
            self.laps.end(self.tokens)


def best_precision() -> str:
    """The one that hydratune picks, so that neither side runs in an emulated one."""
    return pick_precision(HardwareConfig(), pick_device(HardwareConfig()))


def typical_batches(lengths: list[int], size: int, count: int, grouped: bool) -> list[int]:
    """Pick rows so that a short run sees the padding of a whole epoch.

    Batches are cut from the whole file as the Trainer's own sampler cuts them. `count` of them are then taken, spread
    evenly from the shortest batch to the longest.
    """
    torch.manual_seed(0)
    order = get_length_grouped_indices(lengths, size) if grouped else torch.randperm(len(lengths)).tolist()
    batches = [order[i : i + size] for i in range(0, len(order) - size + 1, size)]
    batches.sort(key=lambda rows: max(lengths[row] for row in rows))
    picks = [int((i + 0.5) / count * len(batches)) for i in np.random.default_rng(0).permutation(count)]
    return [row for pick in picks for row in batches[pick]]


def build(work: Workload, table: pd.DataFrame) -> tuple[Any, Any, list[dict[str, Any]], Any]:
    """The model, its tokenizer, the table's examples and their collator."""
    cap_hub_timeout()
    tokenizer = hf.AutoTokenizer.from_pretrained(work.model)
    if work.label is None:
        tokenizer.pad_token = tokenizer.eos_token
        texts, extra = [table["question"] + "\n" + table["answer"]], {}
        model = hf.AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32)
        collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    else:
        codes, classes = pd.factorize(table[work.label], sort=True)
        texts, extra = [table[name] for name in (work.text, work.text_pair) if name], {"labels": codes.tolist()}
        model = hf.AutoModelForSequenceClassification.from_pretrained(
            work.model, num_labels=len(classes), dtype=torch.float32
        )
        collator = hf.DataCollatorWithPadding(tokenizer)
    if work.lora:
        from peft import LoraConfig, get_peft_model

        kind = "SEQ_CLS" if work.label else "CAUSAL_LM"
        lora = LoraConfig(task_type=kind, target_modules=list(work.lora), r=8, lora_alpha=32, lora_dropout=0.1)
        model = get_peft_model(model, lora)
    columns = {**tokenizer(*(text.tolist() for text in texts), truncation=True, max_length=work.max_length), **extra}
    return (
        model,
        tokenizer,
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
        collator,
    )


def training_arguments(folder: str, work: Workload, mode: str, **more: Any) -> Any:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if mode != "default":
        tune_process()
    world = int(os.environ.get("WORLD_SIZE", 1))
    precision = "fp32" if mode == "default" or work.fp32 else best_precision()
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    arguments = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=work.batch_size // work.accumulation // world,
        gradient_accumulation_steps=work.accumulation,
        learning_rate=work.lr,
        use_cpu=not torch.cuda.is_available(),
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        torch_compile=mode in ("compiled", "graphed"),
        torch_compile_mode="reduce-overhead" if mode == "graphed" else None,
        report_to="none",
        disable_tqdm=True,
        **({"ddp_backend": backend, "ddp_find_unused_parameters": False} if world > 1 else {}),
        **(FEEDING_A_GPU if torch.cuda.is_available() and mode != "default" else {}),
        **more,
    )
    if arguments.n_gpu > 1:  # the Trainer would multiply its batch and use them all
        sys.exit("Show the benchmark one GPU, as with CUDA_VISIBLE_DEVICES=0.")
    return arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--mode", choices=MODES, default="tuned")
    add_laps(parser)
    add_locations(parser)
    args = parser.parse_args()
    work = located(args.workload, args)
    steps = args.steps or work.steps
    if torch.cuda.is_available():  # a GPU is faster on the whole batch
        work = replace(work, accumulation=1)

    with tempfile.TemporaryDirectory() as folder:
        settings = training_arguments(
            folder,
            work,
            args.mode,
            num_train_epochs=2 * args.turns,
            save_strategy="no",
            train_sampling_strategy="sequential",
        )
        model, _, examples, collator = build(work, read(work.file))
        lengths = [len(example["input_ids"]) for example in examples]
        batches = steps * work.accumulation * settings.world_size
        rows = typical_batches(lengths, settings.per_device_train_batch_size, batches, args.mode != "default")
        trainer = hf.Trainer(model, settings, data_collator=collator, train_dataset=[examples[row] for row in rows])
        laps = Laps(args.turns, settings.process_index == 0)
        trainer.add_callback(Clock(laps, steps, sum(lengths[row] for row in rows)))
        trainer.train()


if __name__ == "__main__":
    main()
