"""The `hydratune` console script: `hydratune train ...` is `python -m experiments.train ...`."""

import sys
from importlib import import_module
from pathlib import Path

COMMANDS = ("train", "inspect_data", "eval", "predict", "report", "fetch")


def main() -> None:
    command = sys.argv.pop(1).replace("-", "_") if len(sys.argv) > 1 else "__help"
    if command not in COMMANDS:
        print(f"usage: hydratune {{{','.join(COMMANDS)}}} [key=value ...]\n\nEach command has its own --help.")
        sys.exit(0 if command in ("_h", "__help") else 2)
    sys.path.append(str(Path.cwd()))  # as under `python -m`, a _target_ may live in the working directory
    import_module(f"experiments.{command}").main()


if __name__ == "__main__":
    main()
