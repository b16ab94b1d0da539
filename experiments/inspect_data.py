"""Show what training would read: `python -m experiments.inspect_data data=table data.path=reviews.csv`."""

from hydratune import cli
from hydratune.config.schema import Config


def job(config: Config) -> None:
    config = cli.training_settings(config)
    from hydratune.commands.inspect_data import inspect_data

    inspect_data(config)


def main() -> None:
    cli.run_command("inspect_data", job)


if __name__ == "__main__":
    main()
