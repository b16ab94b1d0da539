"""AdamW with clipping and fp16's loss scaling folded into one fused pass that never waits for the device."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from hydratune.backends.recipe import BETAS, CLIP_EPSILON, EPSILON, FIRST_LOSS_SCALE, GROWTH_INTERVAL, MOMENTS, decays
from hydratune.config.schema import TrainerConfig

# torch_npu's kernel accepts `grad_scale` and `found_inf`, and ignores them. So only these are trusted with them.
SCALING_KERNELS = ("cpu", "cuda", "meta")


class AdamW:
    def __init__(self, parameters: Mapping[str, Tensor], trainer: TrainerConfig, scales_loss: bool) -> None:
        self.parameters, self.trainer, self.scales_loss = parameters, trainer, scales_loss
        device = next(iter(parameters.values())).device
        self.moments = {
            name: (torch.zeros_like(parameter), torch.zeros_like(parameter)) for name, parameter in parameters.items()
        }
        self.updates = torch.zeros(len(parameters), device=device)  # torch counts for each tensor; all are equal
        self.scale = torch.tensor(FIRST_LOSS_SCALE, device=device)
        self.steps_since_overflow = torch.zeros((), device=device)
        counts = dict(zip(parameters, self.updates.unbind(), strict=True))
        self.groups = [
            (
                trainer.weight_decay * kind,
                {name: counts[name] for name in counts if decays(parameters[name].ndim) == kind},
            )
            for kind in (True, False)
        ]

    @property
    def loss_scale(self) -> Tensor | float:
        return self.scale if self.scales_loss else 1.0

    def state(self) -> dict[str, Tensor]:
        """Views of everything that a checkpoint must hold. Call `state_loaded` after writing to them."""
        moments = {
            f"{name}.{kind}": moment
            for name, pair in self.moments.items()
            for kind, moment in zip(MOMENTS, pair, strict=True)
        }
        shared = {
            "updates": self.updates[0],
            "loss_scale": self.scale,
            "steps_since_overflow": self.steps_since_overflow,
        }
        return moments | shared

    def state_loaded(self) -> None:
        self.updates.fill_(self.updates[0].item())

    def step(self, lr: float, scaled_norm: Tensor) -> None:
        """Update from the parameters' gradients, whose norm is given. A step with a non-finite one is skipped."""
        overflow = ~scaled_norm.isfinite()
        clipping = ((scaled_norm / self.loss_scale + CLIP_EPSILON) / (self.trainer.clip or torch.inf)).clamp(min=1)
        if overflow.device.type in SCALING_KERNELS:
            self._update(lr, clipping * self.loss_scale, overflow.float())
        elif not overflow:
            for parameter in self.parameters.values():
                cast(Tensor, parameter.grad).div_(clipping * self.loss_scale)
            self._update(lr, None, None)
        if self.scales_loss:
            grows = self.steps_since_overflow.add_(1) % GROWTH_INTERVAL == 0
            self.scale.mul_(torch.where(overflow, 0.5, 1.0 + grows))
            self.steps_since_overflow.mul_(~overflow)

    def _update(self, lr: float, divisor: Tensor | None, skip: Tensor | None) -> None:
        for decay, counts in self.groups:
            parameters = [self.parameters[name] for name in counts]
            adamw(
                parameters,
                [cast(Tensor, parameter.grad) for parameter in parameters],
                [self.moments[name][0] for name in counts],
                [self.moments[name][1] for name in counts],
                [],
                list(counts.values()),
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                amsgrad=False,
                beta1=BETAS[0],
                beta2=BETAS[1],
                lr=lr,
                weight_decay=decay,
                eps=EPSILON,
                maximize=False,
            )
