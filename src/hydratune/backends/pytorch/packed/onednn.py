"""torch's private oneDNN operators. `serves` probes them, and `linear` falls back on public ones."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional


def cpu_has_bf16() -> bool:
    """Whether bf16 is in the silicon. Where it is emulated, it is slower than fp32."""
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, probe, bool)() for probe in probes)


def serves(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether oneDNN's own operators are the fastest way to multiply there."""
    return device.type == "cpu" and _works(dtype) and not (dtype == torch.float32 and _mkl_is_at_home())


@cache
def _mkl_is_at_home() -> bool:
    """torch's fp32 products are MKL's: up to 2.7 times as fast as oneDNN, but half as fast on an AMD with AVX-512."""
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkl.is_available() and ("Intel" in cpu.get("cpu_name", "") or not cpu.get("avx512_f"))


@cache
def _works(dtype: torch.dtype) -> bool:
    try:
        ones = torch.ones(2, 2, dtype=dtype, device="cpu")
        return torch.equal(torch.ops.mkldnn._linear_pointwise(ones, prepack(ones), None, "none", [], ""), ones + ones)
    except (AttributeError, RuntimeError):
        return False


def prepack(weight: Tensor) -> Tensor:
    """Where oneDNN `serves`: a weight laid out once, instead of at each product. Only `linear` can use it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, with no gradient. torch would add the bias in a pass of its own."""
    if weight.is_mkldnn or (
        serves(weight.device, weight.dtype) and (weight.dtype == torch.float32 or weight.is_contiguous())
    ):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return functional.linear(inputs, weight, bias)
