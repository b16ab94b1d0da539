"""Linear layers in the compute precision, from fp32 weights that stay in the stock model."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hydratune.backends.pytorch.packed import onednn
from hydratune.backends.pytorch.packed.dropout import dropout
from hydratune.backends.pytorch.packed.pack import Pack


class Projection:
    """Layers that read the same input, as one matrix product. Each is a Linear or GPT-2's Conv1D, with LoRA or not."""

    def __init__(self, *layers: Any, centered: bool = False) -> None:
        """`centered` subtracts the mean output, which a softmax ignores and bf16 would spend its digits on."""
        self.layers, self.centered = layers, centered
        self.bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self.adapted = any(hasattr(layer, "lora_A") for layer in layers)
        self.transposed = not isinstance(self.bases[0], nn.Linear)  # Conv1D stores its weight as (in, out)
        self.widths = [base.weight.shape[self.transposed] for base in self.bases]
        self.copy: WorkingCopy | None = None

    def __call__(self, inputs_TC: Tensor, pack: Pack) -> Tensor:
        inputs_TC = inputs_TC.to(pack.dtype)
        if self.copy is None or self.copy.dtype != pack.dtype:
            self.copy = WorkingCopy(self, pack.dtype)
        weights = [base.weight for base in self.bases]
        biases = [base.bias for base in self.bases if base.bias is not None]
        if torch.is_grad_enabled():
            outputs_TC = _Linear.apply(self, inputs_TC, *weights, *biases)
        else:
            outputs_TC = onednn.linear(inputs_TC, self.copy.packed, self.copy.bias)
        return self._with_adapters(outputs_TC, inputs_TC, pack) if self.adapted else outputs_TC

    @property
    def trains(self) -> bool:
        return self.bases[0].weight.requires_grad

    def weights_changed(self) -> None:
        if self.trains:
            self.copy = None

    def _with_adapters(self, outputs_TC: Tensor, inputs_TC: Tensor, pack: Pack) -> Tensor:
        parts = list(outputs_TC.split(self.widths, dim=1))
        for index, layer in enumerate(self.layers):
            for name in getattr(layer, "lora_A", ()):
                down, up = (matrix[name].weight.to(inputs_TC.dtype) for matrix in (layer.lora_A, layer.lora_B))
                rate = pack.rate(getattr(layer.lora_dropout[name], "p", 0))
                narrow_TC = functional.linear(dropout(inputs_TC, rate), down)
                parts[index] = torch.addmm(parts[index], narrow_TC, up.T, alpha=layer.scaling[name])
        return torch.cat(parts, dim=1)


class WorkingCopy:
    """A projection's weights as one (out, in) matrix in the compute precision, valid until they change."""

    def __init__(self, projection: Projection, dtype: torch.dtype) -> None:
        parts = [base.weight.detach() for base in projection.bases]
        self.parts = [part.T if projection.transposed else part for part in parts]
        self.dtype, self.centered = dtype, projection.centered
        biases = [base.bias.detach() for base in projection.bases if base.bias is not None]
        self.bias = torch.cat(biases).to(dtype) if biases else None

    def _build(self) -> Tensor:
        parts = self.parts
        if self.centered and self.dtype != parts[0].dtype:
            return torch.sub(parts[0], parts[0].mean(0), out=torch.empty_like(parts[0], dtype=self.dtype))
        return parts[0].to(self.dtype) if len(parts) == 1 else torch.cat([part.to(self.dtype) for part in parts])

    @cached_property
    def plain(self) -> Tensor:
        return self._build()

    @cached_property
    def packed(self) -> Tensor:
        return onednn.prepack(self._build())

    @cached_property
    def packed_transpose(self) -> Tensor:
        return onednn.prepack(self._build().T)


class _Linear(torch.autograd.Function):
    """Computes with the working copy and sends the gradients to the fp32 weights."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, inputs_TC: Tensor, *parameters: Tensor) -> Tensor:
        ctx.projection = projection
        copy = projection.copy
        assert copy is not None
        if not projection.trains:  # prepacking pays only for weights that outlive the step
            return onednn.linear(inputs_TC, copy.packed, copy.bias)
        ctx.save_for_backward(inputs_TC)
        return onednn.linear(inputs_TC, copy.plain, copy.bias)

    @staticmethod
    def backward(ctx: Any, grad_TC: Tensor) -> tuple[Tensor | None, ...]:
        projection, copy = ctx.projection, ctx.projection.copy
        if not projection.trains:
            return None, onednn.linear(grad_TC, copy.packed_transpose), *[None] * (len(ctx.needs_input_grad) - 2)
        (inputs_TC,) = ctx.saved_tensors
        if projection.transposed:
            weight_grads = onednn.linear(inputs_TC.T, grad_TC.T).split(projection.widths, dim=1)
        else:
            weight_grads = onednn.linear(grad_TC.T, inputs_TC.T).split(projection.widths)
        bias_grads = () if copy.bias is None else grad_TC.sum(0).split(projection.widths)
        return None, onednn.linear(grad_TC, copy.plain.T), *weight_grads, *bias_grads
