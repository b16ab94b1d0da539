"""Linear layers in the compute precision, from fp32 weights that stay in the stock model."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hydratune.backends.pytorch.gradients import add_gradient, add_product, can_add_product
from hydratune.backends.pytorch.packed import onednn
from hydratune.backends.pytorch.packed.dropout import dropout
from hydratune.backends.pytorch.packed.pack import Pack
from hydratune.backends.pytorch.packed.windows import round_up

VOCABULARY_STEP = 64  # a ragged width costs a quarter of the speed


class Projection:
    """Layers that read the same input, as one matrix product. Each is a Linear or GPT-2's Conv1D, with LoRA or not."""

    def __init__(self, *layers: Any) -> None:
        self.layers = layers
        self.bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self.adapted = any(hasattr(layer, "lora_A") for layer in layers)
        self.transposed = isinstance(self.bases[0], Conv1D)  # it stores its weight as (in, out)
        self.widths = [base.weight.shape[self.transposed] for base in self.bases]
        self._copies: dict[str, Any] = {}
        self._spare: Tensor | None = None

    def __call__(self, inputs_TC: Tensor, pack: Pack) -> Tensor:
        inputs_TC = inputs_TC.to(pack.dtype)
        outputs_TC = _Linear.apply(self, pack, inputs_TC, self.bases[0].weight)
        return self._add_adapters(outputs_TC, inputs_TC, pack) if self.adapted else outputs_TC

    @property
    def weights(self) -> list[Tensor]:
        return [base.weight for base in self.bases]

    @property
    def biases(self) -> list[Tensor]:
        return [base.bias for base in self.bases if base.bias is not None]

    @property
    def trains(self) -> bool:
        return self.bases[0].weight.requires_grad

    def product(self, inputs_TC: Tensor) -> Tensor:
        return onednn.linear(inputs_TC, self.matrix(inputs_TC.dtype), self.bias(inputs_TC.dtype))

    def learn(self, inputs_TC: Tensor, grad_TC: Tensor, pack: Pack) -> None:
        pack.aside(lambda: self._add_gradients(inputs_TC, grad_TC))

    def _add_gradients(self, inputs_TC: Tensor, grad_TC: Tensor) -> None:
        def factors(grad_TC: Tensor) -> tuple[Tensor, Tensor]:
            return (inputs_TC.T, grad_TC) if self.transposed else (grad_TC.T, inputs_TC)

        axis = int(self.transposed)
        if can_add_product(grad_TC) and not onednn.serves(grad_TC.device, grad_TC.dtype):
            for weight, part_TC in zip(self.weights, grad_TC.split(self.widths, dim=1), strict=True):
                add_product(weight, *factors(part_TC[:, : weight.shape[axis]]))
        else:
            left, right = factors(grad_TC)
            for weight, part in zip(self.weights, onednn.linear(left, right.T).split(self.widths, axis), strict=True):
                add_gradient(weight, part[: len(weight)])
        if self.biases:
            for bias, part in zip(self.biases, grad_TC.sum(0).split(self.widths), strict=True):
                add_gradient(bias, part)

    def weights_changed(self) -> None:
        if self.trains:
            self._copies.clear()

    def matrix(self, dtype: torch.dtype, backward: bool = False) -> Tensor:
        """The weights for `onednn.linear`, as (out, in) or, `backward`, as (in, out)."""
        if not self.trains and onednn.serves(self.bases[0].weight.device, dtype):
            if (key := "backward" if backward else "forward") not in self._copies:
                self._copies[key] = onednn.prepack(self._joined(dtype).T if backward else self._joined(dtype))
            return self._copies[key]
        if "plain" not in self._copies:
            self._copies["plain"] = self._spare = self._joined(dtype, self._spare)
        return self._copies["plain"].T if backward else self._copies["plain"]

    def bias(self, dtype: torch.dtype) -> Tensor | None:
        if "bias" not in self._copies:
            self._copies["bias"] = torch.cat(self.biases).to(dtype) if self.biases else None
        return self._copies["bias"]

    def _joined(self, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        parts = [weight.detach().T if self.transposed else weight.detach() for weight in self.weights]
        if len(parts) == 1 and dtype == parts[0].dtype:
            return parts[0]
        if out is None:
            shape = (sum(self.widths), parts[0].shape[1])
            strides = (1, shape[0]) if self.transposed else (shape[1], 1)  # as stored, so that copying is sequential
            out = parts[0].new_empty_strided(shape, strides, dtype=dtype)
        for part, place in zip(parts, out.split(self.widths), strict=True):
            place.copy_(part)
        return out

    def _add_adapters(self, outputs_TC: Tensor, inputs_TC: Tensor, pack: Pack) -> Tensor:
        """All adapters at once, each with its own dropout mask. K counts them."""
        downs, ups = [], []
        for layer, width in zip(self.layers, self.widths, strict=True):
            if hasattr(layer, "lora_A"):
                downs.append(layer.lora_A["default"].weight)
                up = layer.lora_B["default"].weight
                ups.append(up if len(up) == width else functional.pad(up, (0, 0, 0, width - len(up))))
                scale, rate = layer.scaling["default"], getattr(layer.lora_dropout["default"], "p", 0)
            else:
                ups.append(inputs_TC.new_empty(width, 0, dtype=torch.float32))
        dropped_KTC = dropout(inputs_TC.expand(len(downs), -1, -1), pack.rate(rate))
        narrow_TC = (dropped_KTC @ torch.stack(downs).to(pack.dtype).mT).transpose(0, 1).flatten(1)
        return outputs_TC.addmm_(narrow_TC, torch.block_diag(*ups).to(pack.dtype).T, alpha=scale)


class VocabularyProjection(Projection):
    """A language model's output layer. Its logits are for a softmax: shifted, and padded with minus infinity."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.words = self.widths[0]
        self.widths = [round_up(self.words, VOCABULARY_STEP)]

    def product(self, inputs_TC: Tensor) -> Tensor:
        logits_RV = super().product(inputs_TC)
        logits_RV[:, self.words :] = -torch.inf
        return logits_RV

    def learn(self, inputs_TC: Tensor, grad_TC: Tensor, pack: Pack) -> None:
        self._add_gradients(inputs_TC, grad_TC)  # not aside: a tied embedding adds to the same gradient

    def _joined(self, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        weight = self.weights[0].detach()
        out = weight.new_zeros(self.widths[0], weight.shape[1], dtype=dtype) if out is None else out
        # GPT-2's logits all lie near -100, where bf16 has steps of 0.5. So their common part is left out.
        mean = weight.mean(0)
        for rows, place in zip(weight.split(1024), out[: self.words].split(1024), strict=True):
            place.copy_(rows - mean)
        return out


class _Linear(torch.autograd.Function):
    """Computes with a copy of the weights, and adds their gradients straight to the fp32 originals'."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, pack: Pack, inputs_TC: Tensor, weight: Tensor) -> Tensor:
        """`weight` only tells autograd whether there is anything to train."""
        ctx.projection, ctx.pack = projection, pack
        if projection.trains:
            ctx.save_for_backward(inputs_TC)
        return projection.product(inputs_TC)

    @staticmethod
    def backward(ctx: Any, grad_TC: Tensor) -> tuple[None, None, Tensor, None]:
        projection = ctx.projection
        if projection.trains:
            projection.learn(ctx.saved_tensors[0], grad_TC, ctx.pack)
        return None, None, onednn.linear(grad_TC, projection.matrix(grad_TC.dtype, backward=True)), None
