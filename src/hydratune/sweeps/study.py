"""An Optuna study in a sweep's folder, which the sweep and its jobs all write to."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydratune.errors import UserError

try:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
except ImportError as error:
    raise UserError("A search needs Optuna. In hydratune's folder, run: pip install '.[optuna]'") from error

STUDY_FILE, STUDY_NAME = "study.log", "hydratune"


def open_study(folder: Path | None, maximize: bool, pruner: Any = None) -> optuna.Study:
    """A journal file, since SQLite's locks fail on cluster file systems. Without a folder, it is kept in memory."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    path = str((folder or Path()) / STUDY_FILE)
    storage = optuna.storages.JournalStorage(JournalFileBackend(path, JournalFileOpenLock(path))) if folder else None
    direction = optuna.study.StudyDirection.MAXIMIZE if maximize else optuna.study.StudyDirection.MINIMIZE
    return optuna.create_study(
        storage=storage, study_name=STUDY_NAME, direction=direction, pruner=pruner, load_if_exists=True
    )


def reopened(study: optuna.Study, number: int) -> optuna.Trial:
    return optuna.Trial(study, study.trials[number]._trial_id)


@dataclass
class TrialPruner:
    """Successive halving: only the best 1 / `reduction` go on after evaluation `first`, `first * reduction`, ..."""

    folder: str
    trial: int
    maximize: bool
    first: int
    reduction: int

    def __call__(self, evaluation: int, score: float) -> bool:
        halving = optuna.pruners.SuccessiveHalvingPruner(min_resource=self.first, reduction_factor=self.reduction)
        trial = reopened(open_study(Path(self.folder), self.maximize, halving), self.trial)
        with warnings.catch_warnings(action="ignore"):  # a resumed job may report an evaluation again
            trial.report(score, evaluation)
        return trial.should_prune()
