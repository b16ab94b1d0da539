"""An epoch of SST-2 under MindSpore, compiling included, beside the same model with every row padded to 128.

.venv-mindspore/bin/python benchmarks/ascend.py --data DIR [OVERRIDE ...]
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator

import numpy as np
from measure import print_figures, script, take_turns, verdict
from workloads import add_locations

import hydratune
from hydratune.backends.mindspore.shapes import Microbatch
from hydratune.process import tune_process

REQUIRED, WIDTH = 3.0, 128
RECIPE = ["experiment=sst2_lora", "model=tiny", "trainer.epochs=1", "hardware=ascend", "hardware.device=cpu"]


class PaddedRows(Microbatch):
    @property
    def capacity(self) -> int:
        return self.windows


def one_window_a_row(lengths: np.ndarray, budget: int) -> Iterator[Microbatch]:
    """In one shape throughout, so that it compiles once."""
    for rows in np.split(np.arange(len(lengths)), range(budget // WIDTH, len(lengths), budget // WIDTH)):
        yield PaddedRows(rows, np.arange(len(rows)) * WIDTH, budget // WIDTH, WIDTH)


def contestant(side: str, overrides: list[str]) -> None:
    tune_process()
    if side == "padded":
        from hydratune.backends.mindspore import strategy

        strategy.fill_shapes = one_window_a_row
    with tempfile.TemporaryDirectory() as folder:
        result = hydratune.train(hydratune.compose(*RECIPE, *overrides), folder)
    print_figures(seconds=result["seconds"]["training"], accuracy=100 * result["valid"]["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="more settings, as for experiments.train")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--padded-tokens", type=int, default=64 * WIDTH, help="the padded side's microbatch")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    add_locations(parser)
    args = parser.parse_intermixed_args()
    if args.side:
        contestant(args.side, [f"data.path={args.data / 'sst2'}", *args.overrides])
        return
    own = {"hydratune": [], "padded": [f"hardware.micro_batch_tokens={args.padded_tokens}"]}
    sides = {
        side: script("ascend.py", "--data", args.data, "--side", side, *args.overrides, *own[side]) for side in own
    }
    figures = take_turns(sides, args.rounds)
    sys.exit(
        not verdict("mindspore", figures["padded"]["seconds"] / figures["hydratune"]["seconds"], REQUIRED, figures)
    )


if __name__ == "__main__":
    main()
