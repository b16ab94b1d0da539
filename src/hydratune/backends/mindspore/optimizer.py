"""torch's AdamW with clipping and fp16's loss scaling, as one compiled pass over all weights end to end."""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from hydratune.backends.recipe import BETAS, CLIP_EPSILON, EPSILON, FIRST_LOSS_SCALE, GROWTH_INTERVAL, MOMENTS, decays
from hydratune.config.schema import TrainerConfig

NORM_BLOCK = 1024  # summed in blocks, since a long running sum in fp32 stops growing


class AdamW(nn.Cell):
    def __init__(self, parameters: dict[str, ms.Parameter], trainer: TrainerConfig, scales_loss: bool) -> None:
        super().__init__(auto_prefix=False)
        self.names, self.weights = list(parameters), ms.ParameterTuple(parameters.values())
        self.sizes = [weight.size for weight in self.weights]
        self.starts = [0, *np.cumsum(self.sizes).tolist()]
        self.size = -(-self.starts[-1] // NORM_BLOCK) * NORM_BLOCK + NORM_BLOCK
        self.filler = Tensor(np.zeros(self.size - self.starts[-1], np.float32))
        self.decays = [trainer.weight_decay * decays(weight.ndim) for weight in self.weights]
        self.clip, self.scales_loss = trainer.clip or math.inf, scales_loss
        self.exp_avg, self.exp_avg_sq = (_state(name, np.zeros(self.size)) for name in MOMENTS)
        self.updates, self.steps_since_overflow = _state("updates", 0), _state("steps_since_overflow", 0)
        self.loss_scale = _state("loss_scale", FIRST_LOSS_SCALE)

    def joined(self, gradients: tuple[Tensor, ...]) -> Tensor:
        """As `construct` takes them."""
        return ops.concat([gradient.reshape(-1) for gradient in gradients] + [self.filler])

    @ms.jit
    def construct(self, gradient: Tensor, lr: Tensor) -> Tensor:
        """Update the weights and return the gradient's norm. A step with a non-finite one changes none of them."""
        scale = self.loss_scale + 0 if self.scales_loss else 1.0
        norm = ops.sqrt(ops.square(gradient).reshape(-1, NORM_BLOCK).sum(1).sum()) / scale
        taken = ops.isfinite(norm).astype(ms.float32)
        gradient = gradient / (ops.maximum((norm + CLIP_EPSILON) / self.clip, 1.0) * scale)
        gradient = ops.select(ops.isfinite(gradient), gradient, ops.zeros_like(gradient))
        updates = self.updates + taken
        exp_avg = self.exp_avg + (gradient - self.exp_avg) * (taken * (1 - BETAS[0]))
        exp_avg_sq = self.exp_avg_sq + (ops.square(gradient) - self.exp_avg_sq) * (taken * (1 - BETAS[1]))
        first, second = [-ops.expm1(ops.maximum(updates, 1.0) * math.log(beta)) for beta in BETAS]
        change = exp_avg * (lr * taken / first) / (ops.sqrt(exp_avg_sq / second) + EPSILON)
        for index, weight in enumerate(self.weights):
            own = change[self.starts[index] : self.starts[index + 1]].reshape(weight.shape)
            ops.assign(weight, weight * (1 - lr * taken * self.decays[index]) - own)
        ops.assign(self.exp_avg, exp_avg)
        ops.assign(self.exp_avg_sq, exp_avg_sq)
        ops.assign(self.updates, updates)
        if self.scales_loss:
            calm = (self.steps_since_overflow + 1) * taken
            grows = (calm % GROWTH_INTERVAL == 0).astype(ms.float32)
            ops.assign(self.loss_scale, scale * (taken * (1 + grows) + (1 - taken) * 0.5))
            ops.assign(self.steps_since_overflow, calm)
        return norm

    def state(self) -> dict[str, np.ndarray]:
        """Under the names of torch's checkpoints."""
        state = {name: getattr(self, name).asnumpy() for name in ("updates", "loss_scale", "steps_since_overflow")}
        for kind in MOMENTS:
            parts = np.split(getattr(self, kind).asnumpy(), self.starts[1:])
            for name, weight, part in zip(self.names, self.weights, parts, strict=False):
                state[f"{name}.{kind}"] = part.reshape(weight.shape)
        return state

    def restore(self, state: dict[str, np.ndarray]) -> None:
        for name in ("updates", "loss_scale", "steps_since_overflow"):
            overwrite(getattr(self, name), state[name])
        for kind in MOMENTS:
            parts = [state[f"{name}.{kind}"].ravel() for name in self.names]
            overwrite(getattr(self, kind), np.concatenate([*parts, self.filler.asnumpy()]))


def overwrite(parameter: ms.Parameter, values: np.ndarray | float) -> None:
    """Not `set_data`, after which graphs that are already compiled go on reading the old values."""
    ops.assign(parameter, Tensor(np.asarray(values, np.float32)))


def _state(name: str, values: np.ndarray | float) -> ms.Parameter:
    return ms.Parameter(Tensor(np.asarray(values, np.float32)), name, requires_grad=False)
