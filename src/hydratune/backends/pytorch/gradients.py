"""All gradients in one buffer that lasts the whole run: nothing to allocate in a step, and one tensor to reduce."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hydratune.backends.pytorch.devices import is_ampere_or_later

STALE = "holds_last_steps_gradient"
ADD_ROWS = 1024
NORM_BLOCK = 1 << 22


class Gradients:
    def __init__(self, parameters: Iterable[Tensor], overwritten: Iterable[Tensor]) -> None:
        """The `overwritten` parameters get their gradients through `add_gradient` alone, so they need no zeroing."""
        parameters, lazy = list(parameters), set(overwritten)
        self.lazy = [parameter for parameter in parameters if parameter in lazy]
        ordered = self.lazy + [parameter for parameter in parameters if parameter not in lazy]
        sizes = [parameter.numel() for parameter in ordered]
        self.flat = ordered[0].new_zeros(sum(sizes))
        for parameter, part in zip(ordered, self.flat.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        self.zeroed = self.flat[sum(sizes[: len(self.lazy)]) :]

    def clear(self, lazily: bool = True) -> None:
        """`lazily` promises that a backward pass follows."""
        (self.zeroed if lazily else self.flat).zero_()
        for parameter in self.lazy:
            setattr(parameter, STALE, lazily)

    def squared_norm(self) -> Tensor:
        return squared_norm(self.flat)


def squared_norm(values: Tensor) -> Tensor:
    if values.is_cpu:  # dot products are faster there, and round less, than torch's norm
        return torch.stack([block @ block for block in values.view(-1).split(NORM_BLOCK)]).sum()
    return torch.linalg.vector_norm(values).square()


def add_gradient(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = gradient.to(parameter.dtype, copy=True)
    elif vars(parameter).pop(STALE, False):
        parameter.grad.copy_(gradient)
    elif gradient.is_cpu:  # adding across types makes a converted copy, which in blocks stays in the cache
        for total, part in zip(parameter.grad.split(ADD_ROWS), gradient.split(ADD_ROWS), strict=True):
            total.add_(part)
    else:
        parameter.grad.add_(gradient)


def can_add_product(factor: Tensor) -> bool:
    """Only cuBLAS sums half-precision factors into an fp32 result, and torch lets it from Ampere on."""
    return factor.dtype == torch.float32 or is_ampere_or_later(factor.device)


def add_product(parameter: Tensor, left: Tensor, right: Tensor) -> None:
    """`add_gradient(parameter, left @ right)`, with the product never stored."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    total, kept = parameter.grad, 0 if vars(parameter).pop(STALE, False) else 1
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=kept)
    else:
        torch.addmm(total, left, right, total.dtype, beta=kept, out=total)
