"""Whether the packed path costs accuracy: a small model on SST-2, beside the Trainer with the same recipe.

python benchmarks/quality.py --data DIR
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
import transformers as hf
from peer import build, training_arguments
from scipy import stats
from workloads import SST2, Workload, add_locations, read

import hydratune
from hydratune.config.schema import TrainerConfig
from hydratune.sweeps.summary import estimate

WORK = Workload(SST2, "google/bert_uncased_L-2_H-128_A-2", 64, 128, 0, text="sentence", lr=3e-4)
SEEDS = range(1, 6)


def ours(data: Path, seed: int, folder: str) -> float:
    overrides = [*replace(WORK, file=str(data / "sst2")).overrides(), "trainer.epochs=1", f"seed={seed}"]
    return hydratune.train(hydratune.compose(*overrides, "trainer.log_every=null"), folder)["valid"]["accuracy"]


def trainer(data: Path, seed: int, folder: str) -> float:
    """On ordinary shuffled batches, as ours are."""
    hf.set_seed(seed)
    train, valid = (read(str(data / "sst2" / name)) for name in ("train.tsv", "dev.tsv"))
    model, _, examples, collator = build(WORK, pd.concat([train, valid]))
    recipe = {"weight_decay": TrainerConfig.weight_decay, "warmup_steps": TrainerConfig.warmup, "seed": seed}
    settings = training_arguments(folder, WORK, "tuned", num_train_epochs=1, save_strategy="no", **recipe)
    peer = hf.Trainer(model, settings, data_collator=collator, train_dataset=examples[: len(train)])
    peer.train()
    answers = peer.predict(examples[len(train) :])
    return float((answers.predictions.argmax(1) == answers.label_ids).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_locations(parser)
    data = parser.parse_args().data.absolute()
    scores: dict[str, list[float]] = {"ours": [], "trainer": []}
    for seed in SEEDS:
        for side in (ours, trainer):
            with tempfile.TemporaryDirectory() as folder:
                scores[side.__name__].append(100 * side(data, seed, folder))
    for name, values in scores.items():
        print(f"{name}: {estimate(values)} of {[round(value, 2) for value in values]}")
    low, high = stats.ttest_ind(*scores.values(), equal_var=False).confidence_interval()
    print(f"ours less the Trainer's, in points: {low:+.2f} to {high:+.2f} (95%, Welch); it must reach 0")
    sys.exit(bool(high < 0))


if __name__ == "__main__":
    main()
