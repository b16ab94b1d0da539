"""Augmenters that misbehave on cue. They import nothing heavy, since every rank of a test's job loads them."""

import os
import signal
import time
from pathlib import Path


def failing_on_rank_one(variable="SLURM_PROCID", rate=0.02):
    def augment(text, rng):
        if os.environ[variable] == "1" and rng.random() < rate:
            raise ValueError("the real cause")
        return text

    return augment


def slow_while(flag):
    """Gives a test the time to interrupt a run, which goes on at full speed once the file is gone."""

    def augment(text, rng):
        time.sleep(0.02 * Path(flag).exists())
        return text

    return augment


def killing_while(flag):
    def augment(text, rng):
        if Path(flag).exists() and rng.random() < 0.01:
            os.kill(os.getpid(), signal.SIGKILL)
        return text

    return augment
