"""Score a run's model: `python -m experiments.eval run=DIR [data.path=FILE]`."""

from hydratune import cli
from hydratune.config.checks import check_eval
from hydratune.config.schema import EvalConfig


def job(config: EvalConfig) -> None:
    check_eval(config)
    from hydratune.commands.evaluate import evaluate

    evaluate(config, cli.given_keys())


def main() -> None:
    cli.run_command("eval", job)


if __name__ == "__main__":
    main()
