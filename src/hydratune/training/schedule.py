"""The learning rate as a function of the step."""

import math

from hydratune.config.schema import TrainerConfig


def learning_rate(trainer: TrainerConfig, step: int, total_steps: int) -> float:
    """The rate of step 1, 2, ...: the same as transformers' schedules of these names."""
    done, warmup = step - 1, trainer.warmup or 0
    warmup_steps = math.ceil(warmup * total_steps if warmup < 1 else warmup)
    if done < warmup_steps:
        return trainer.lr * done / warmup_steps
    progress = (done - warmup_steps) / max(total_steps - warmup_steps, 1)
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return trainer.lr * decay[trainer.schedule]
