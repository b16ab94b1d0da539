"""Apply a run's model: `python -m experiments.predict run=DIR input=FILE output=FILE`."""

from hydratune import cli
from hydratune.config.checks import check_predict
from hydratune.config.schema import PredictConfig


def job(config: PredictConfig) -> None:
    check_predict(config)
    from hydratune.commands.predict import predict

    predict(config, cli.given_keys())


def main() -> None:
    cli.run_command("predict", job, texts=("text", "text_pair"))


if __name__ == "__main__":
    main()
