"""Summarise a run or a sweep, finished or not: `python -m experiments.report DIR`."""

import argparse
from pathlib import Path

from hydratune import cli


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR", help="a run's or a sweep's folder, also as run=DIR")
    folder = Path(parser.parse_args().folder.removeprefix("run="))
    from hydratune.sweeps.report import report

    with cli.errors_as_messages():
        report(folder)


if __name__ == "__main__":
    main()
