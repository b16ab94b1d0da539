"""Download and tokenize for nodes that are offline: `python -m experiments.fetch data=imdb model=bert,roberta`."""

from hydratune import cli
from hydratune.config.schema import Config


def job(config: Config) -> None:
    config = cli.training_settings(config)
    from hydratune.fetching import fetch

    fetch(config)


def main() -> None:
    cli.run_command("fetch", job)


if __name__ == "__main__":
    main()
