"""Every private torch operator that hydratune uses. Each is probed, and has a public stand-in."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional


def cpu_has_bf16() -> bool:
    """Whether bf16 is in the silicon. Where it is emulated, it is slower than fp32."""
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, probe, bool)() for probe in probes)


@cache
def _works(dtype: torch.dtype) -> bool:
    try:
        ones = torch.ones(2, 2, dtype=dtype, device="cpu")
        packed = torch.ops.mkldnn._reorder_linear_weight(ones, 2)
        return torch.equal(torch.ops.mkldnn._linear_pointwise(ones, packed, None, "none", [], ""), ones + ones)
    except (AttributeError, RuntimeError):
        return False


def prepack(weight: Tensor) -> Tensor:
    """A weight laid out once as oneDNN reads it, instead of at each product. Only `linear` can use the result."""
    usable = weight.is_cpu and _works(weight.dtype)
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024) if usable else weight


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, with no gradient.

    torch would add the bias in a pass of its own, and in fp32 use MKL, which runs at half speed on AMD processors.
    """
    if weight.is_mkldnn or (
        weight.is_cpu and (weight.dtype == torch.float32 or weight.is_contiguous()) and _works(weight.dtype)
    ):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return functional.linear(inputs, weight, bias)
