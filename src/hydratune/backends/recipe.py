"""The optimizer's constants, which every backend must share for a run to move between them."""

BETAS, EPSILON, CLIP_EPSILON = (0.9, 0.999), 1e-8, 1e-6
FIRST_LOSS_SCALE, GROWTH_INTERVAL = 2.0**16, 2000
MOMENTS = ("exp_avg", "exp_avg_sq")


def decays(dimensions: int) -> bool:
    """As in the Trainer, biases and norms do not."""
    return dimensions > 1
