"""Download and tokenize for nodes that are offline: `python -m experiments.fetch data=imdb model=bert,roberta`."""

from hydratune import cli
from hydratune.config.schema import Config


def job(config: Config) -> None:
    config = cli.training_settings(config)
    from hydratune.commands.fetch import fetch

    fetch(config)


def main() -> None:
    # So that a training command works here as it is, without being sent to the nodes that are offline.
    cli.run_command("fetch", job, ignored=("hydra/launcher", "hydra.launcher.", "hydra/sweeper", "hydra.sweep"))


if __name__ == "__main__":
    main()
