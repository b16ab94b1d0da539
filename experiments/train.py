"""Fine-tune a model: `python -m experiments.train data=imdb model=bert`."""

from hydratune import cli
from hydratune.config.schema import Config
from hydratune.sweeps.job import JOB_FILE, Job


def job(config: Config) -> float:
    """Return the best validation score, which is what a sweeper optimises."""
    folder = cli.output_folder()
    if cli.is_multirun() and (folder / JOB_FILE).exists():
        result = Job.read(folder).run()
    else:
        config = cli.training_settings(config)
        from hydratune.commands.train import train  # only now, so that a slip in the settings never waits for torch

        result = train(config, folder)
    if result["status"] == "interrupted":
        raise KeyboardInterrupt
    return result["valid"][result["metric"]]


def main() -> None:
    cli.run_command("train", job)


if __name__ == "__main__":
    main()
