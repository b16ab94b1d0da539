"""From a sweep's jobs to a ranking of its settings, with what seed noise leaves open."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from hydratune.config.resuming import recipe
from hydratune.config.schema import flatten
from hydratune.sweeps.job import Job

SEED_KEYS = ("seed", "data.seed")  # repeats of one setting
FITTING_ROUNDS = 100


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # half of the 95% interval, which one value does not have


def estimate(values: list[float]) -> Estimate | None:
    """Student's t interval."""
    if (count := len(values)) < 2:
        return Estimate(values[0], None) if values else None
    margin = special.stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(count)
    return Estimate(float(np.mean(values)), float(margin))


def fair_means(scores: list[dict[Any, float]]) -> list[float]:
    """Each setting's mean, less the luck of the seeds that it has. Where all have the same seeds, the plain mean."""
    numbers: dict[Any, int] = {}
    cells = [(at, numbers.setdefault(seed, len(numbers)), own[seed]) for at, own in enumerate(scores) for seed in own]
    setting, seed, score = map(np.array, zip(*cells, strict=True))
    luck = np.zeros(len(numbers))
    for _ in range(FITTING_ROUNDS):  # least squares, by turns
        means = np.bincount(setting, score - luck[seed]) / np.bincount(setting)
        luck = np.bincount(seed, score - means[setting]) / np.bincount(seed)
    return means.round(10).tolist()


@dataclass
class Trial:
    job: Job
    result: dict[str, Any]
    status: str

    @property
    def seeds(self) -> tuple[int, int]:
        return self.job.config.data.seed, self.job.config.seed

    @property
    def scored(self) -> str:
        """What its validation score is of. Two tokenizers cut the same rows into different tokens."""
        return f"{self.result['data']['fingerprint']['valid']} {self.result['valid'].get('scored_tokens')}"

    def score(self, split: str) -> float | None:
        return (self.result.get(split) or {}).get(self.result.get("metric"))


@dataclass
class Setting:
    """The jobs that differ only in their seeds."""

    values: dict[str, Any]  # of the keys that differ within the sweep
    trials: list[Trial]
    gap: Estimate | None = None  # to the leader, seed by seed
    verdict: str = ""

    @property
    def name(self) -> str:
        return " ".join(f"{key}={shown(value)}" for key, value in self.values.items())

    @property
    def completed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "completed"]

    @property
    def has_failures(self) -> bool:
        return any(trial.status == "failed" for trial in self.trials)

    def scores(self, split: str) -> dict[tuple[int, int], float]:
        return {trial.seeds: score for trial in self.completed if (score := trial.score(split)) is not None}

    def estimate(self, split: str) -> Estimate | None:
        return estimate(list(self.scores(split).values()))


@dataclass
class Ranking:
    """Settings that were scored by one metric on the same validation rows, the best first."""

    metric: str
    maximize: bool
    data: str
    settings: list[Setting] = field(default_factory=list)

    @property
    def leader(self) -> Setting:
        return self.settings[0]

    def rank(self) -> None:
        """A setting with a failed seed ranks below those without: its mean is that of its survivors."""
        sign = -1 if self.maximize else 1
        means = dict(
            zip(map(id, self.settings), fair_means([each.scores("valid") for each in self.settings]), strict=True)
        )

        def demerit(setting: Setting) -> tuple[bool, float, float]:
            losses = [trial.result["valid"]["loss"] for trial in setting.completed]
            return setting.has_failures, sign * means[id(setting)], np.mean(losses)

        self.settings.sort(key=demerit)
        self.leader.verdict, leading = "leader", self.leader.scores("valid")
        for setting in self.settings[1:]:
            scores = setting.scores("valid")
            setting.gap = gap = estimate(
                [score - leading[seeds] for seeds, score in scores.items() if seeds in leading]
            )
            if setting.has_failures and not self.leader.has_failures:
                setting.verdict = "some seeds failed"
            elif gap is None or gap.margin is None:
                setting.verdict = "too few shared seeds"
            elif abs(gap.mean) <= gap.margin:
                setting.verdict = "within seed noise"
            else:
                setting.verdict = "behind" if sign * gap.mean > 0 else "ahead on shared seeds"


@dataclass
class Summary:
    keys: list[str]
    rankings: list[Ranking]
    unranked: list[Setting]  # none of their jobs has completed

    @property
    def settings(self) -> list[Setting]:
        return [*(setting for ranking in self.rankings for setting in ranking.settings), *self.unranked]


def shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "null" if value is None else str(value)


def summarise(jobs: list[Job]) -> Summary:
    # Keys such as the hardware's count only where nothing else tells two jobs apart.
    by_recipe = len({repr(recipe(job.config)) for job in jobs}) == len(jobs)
    flat = [recipe(job.config) if by_recipe else flatten(job.config) for job in jobs]
    all_keys = dict.fromkeys(key for settings in flat for key in settings if key not in SEED_KEYS)
    keys = [key for key in all_keys if len({repr(settings.get(key)) for settings in flat}) > 1]
    groups: dict[str, Setting] = {}
    for job, settings in zip(jobs, flat, strict=True):
        values = {key: settings.get(key) for key in keys}
        groups.setdefault(repr(values), Setting(values, [])).trials.append(
            Trial(job, job.folder.read_result(), job.status)
        )

    # The rows that a data seed holds out stand for those of the other data seeds that were swept with it.
    first_rows: dict[str, str] = {}
    rankings: dict[tuple[Any, ...], list[Setting]] = defaultdict(list)
    for setting in (each for each in groups.values() if each.completed):
        result = setting.completed[0].result
        prints = [trial.scored for trial in setting.completed]
        rows = next((first_rows[each] for each in prints if each in first_rows), prints[0])
        first_rows |= dict.fromkeys(prints, rows)
        rankings[result["metric"], result["maximize"], rows].append(setting)
    ranked = [
        Ranking(metric, maximize, str(settings[0].completed[0].job.config.data.path), settings)
        for (metric, maximize, _), settings in rankings.items()
    ]
    for ranking in ranked:
        ranking.rank()
    unranked = [setting for setting in groups.values() if not setting.completed]
    for setting in unranked:
        setting.verdict = ", ".join(sorted({trial.status for trial in setting.trials}))
    return Summary(keys, ranked, unranked)
