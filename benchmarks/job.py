"""The whole command beside the tuned Trainer: from process start, through one epoch, to an exported model.

    python benchmarks/job.py --data DIR [mentions-bert] [imdb-bert]

Both sides read the same files, tokenize them, train, evaluate, save a checkpoint and export the best model.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from measure import run, script, train_command, verdict
from workloads import Workload, add_locations, located, read

ROWS = {"mentions-bert": None, "imdb-bert": 2000}
REQUIRED = {"mentions-bert": 1.4, "imdb-bert": 2.0}
MAX_SAVING_SHARE = 0.05


def peer_job(work: Workload, folder: Path) -> None:
    import pandas as pd
    import transformers as hf
    from peer import build, training_arguments

    settings = training_arguments(
        str(folder / "out"),
        work,
        "tuned",
        num_train_epochs=1,
        per_device_eval_batch_size=work.batch_size,
        train_sampling_strategy="group_by_length",
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
    )
    train, valid = (read(str(folder / f"{split}.parquet")) for split in ("train", "valid"))
    model, tokenizer, examples, collator = build(work, pd.concat([train, valid]))
    trainer = hf.Trainer(
        model,
        settings,
        data_collator=collator,
        train_dataset=examples[: len(train)],
        eval_dataset=examples[len(train) :],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model(str(folder / "out/model"))


def write_splits(work: Workload, rows: int | None, folder: Path) -> None:
    """A tenth of the rows are for validation, none of them a class's first."""
    table = read(work.file)
    table = table.sample(rows or len(table), random_state=0)
    valid = table[table.duplicated(work.label)].sample(len(table) // 10, random_state=0)
    valid.to_parquet(folder / "valid.parquet", index=False)
    table.drop(valid.index).to_parquet(folder / "train.parquet", index=False)


def compare(name: str, args: argparse.Namespace, folder: Path) -> bool:
    work, out = located(name, args), folder / "out"
    write_splits(work, ROWS[name], folder)
    overrides = [*replace(work, file=str(folder)).overrides(), "trainer.epochs=1", f"hydra.run.dir={out}"]
    rounds = []
    for index in range(args.rounds):
        os.environ["HYDRATUNE_CACHE"] = str(folder / f".cache-{index}")  # empty, so both sides tokenize
        ours = run(train_command(*overrides))["wall_s"]
        result = json.loads((out / "result.json").read_text())
        shutil.rmtree(out)
        peer = run(script("job.py", name, "--data", args.data, "--peer-in", folder))["wall_s"]
        shutil.rmtree(out)
        rounds.append((ours, peer, result["saving_seconds"] / result["train_seconds"]))
    ours, peer, saving = map(statistics.median, zip(*rounds, strict=True))
    figures = {"hydratune_s": round(ours, 1), "tuned_s": round(peer, 1), "saving_share": round(saving, 3)}
    if saving > MAX_SAVING_SHARE:
        print(f"{name}: MISSED the limit of {MAX_SAVING_SHARE:.0%} of training time spent on saving")
    return verdict(name, peer / ours, REQUIRED[name], figures) and saving <= MAX_SAVING_SHARE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-in", type=Path, help=argparse.SUPPRESS)
    add_locations(parser)
    args = parser.parse_args()
    if args.peer_in:
        peer_job(located(args.workloads[0], args), args.peer_in)
        return
    with tempfile.TemporaryDirectory() as folder:
        met = [compare(name, args, Path(folder)) for name in args.workloads]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
