"""BERT and RoBERTa classifiers as MindSpore cells, over weights that have transformers' names.

Only operators that run on both Ascend and the CPU are used, so that the CPU tests cover what a card would run.
T counts the slots of a microbatch, W its windows, L their width, N its rows, H the heads and C the channels.
"""

import math
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from hydratune.backends.mindspore.shapes import MIN_WIDTH, power_of_two
from hydratune.config.schema import ModelConfig
from hydratune.errors import UserError

FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert")
MASKS = 8192
HIDDEN = -1e9  # added to the scores of other examples' keys


def check_architecture(architecture: Any, name: str | None) -> None:
    if architecture.model_type not in FAMILIES or architecture.is_decoder or architecture.hidden_act != "gelu":
        raise UserError(
            f"hardware=ascend trains BERT and RoBERTa encoders with GELU, and model.name={name} is another kind of "
            f"model ({architecture.model_type}). To train it on Ascend, use hardware=single hardware.device=npu."
        )


class Builder:
    """Hands the cells their weights, and notes what they took."""

    def __init__(self, weights: dict[str, np.ndarray], trained: set[str], settings: ModelConfig, dtype: Any) -> None:
        self.weights, self.trained, self.settings, self.dtype = weights, trained, settings, dtype
        self.parameters: dict[str, ms.Parameter] = {}  # cells overwrite a parameter's own name
        self.draw_rows = 0
        self._masks: dict[tuple[float, int], ms.Parameter] = {}

    def parameter(self, name: str) -> ms.Parameter:
        self.parameters[name] = ms.Parameter(Tensor(self.weights[name]), name, requires_grad=name in self.trained)
        return self.parameters[name]

    def dropout(self, rate: float, width: int, rows_per_slot: int = 1) -> nn.Cell:
        if not rate:
            return Unchanged()
        if (rate, width) not in self._masks:
            masks = (np.random.default_rng(0).random((MASKS, width), np.float32) >= rate) / np.float32(1 - rate)
            self._masks[rate, width] = ms.Parameter(Tensor(masks), f"masks-{rate}-{width}", requires_grad=False)
        self.draw_rows += rows_per_slot
        return Dropout(self._masks[rate, width], self.draw_rows - rows_per_slot, self.draw_rows)


class Unchanged(nn.Cell):
    def construct(self, values: Tensor, draws: Tensor | None) -> Tensor:
        return values


class Dropout(nn.Cell):
    """Each row gets the mask that the host has drawn for it from a large pool.

    MindSpore's own dropout keeps its state in the compiled graph, where a resumed run could not restore it.
    """

    def __init__(self, masks: ms.Parameter, start: int, end: int) -> None:
        super().__init__(auto_prefix=False)
        self.masks, self.start, self.end = masks, start, end

    def construct(self, values: Tensor, draws: Tensor | None) -> Tensor:
        if draws is None:
            return values
        width = values.shape[-1]
        drawn = draws[self.start : self.end].reshape(-1)[: values.size // width]
        return values * ops.gather(self.masks.reshape(-1, width), drawn, 0).reshape(values.shape).astype(values.dtype)


class Linear(nn.Cell):
    """In the compute precision, with LoRA where the weights have it."""

    def __init__(self, builder: Builder, name: str) -> None:
        super().__init__(auto_prefix=False)
        self.weight, self.bias = builder.parameter(f"{name}.weight"), builder.parameter(f"{name}.bias")
        self.precision, self.product = builder.dtype, ops.MatMul(transpose_b=True)
        self.adapted = f"{name}.lora_A.weight" in builder.weights
        if self.adapted:
            lora = builder.settings.lora
            self.down, self.up = (builder.parameter(f"{name}.lora_{side}.weight") for side in "AB")
            self.scale = lora.alpha / lora.rank
            self.dropout = builder.dropout(builder.settings.lora_dropout, self.weight.shape[1])

    def construct(self, inputs_TC: Tensor, draws: Tensor | None) -> Tensor:
        inputs_TC, dtype = inputs_TC.astype(self.precision), self.precision
        outputs_TC = ops.bias_add(self.product(inputs_TC, self.weight.astype(dtype)), self.bias.astype(dtype))
        if self.adapted:
            narrow_TC = self.product(self.dropout(inputs_TC, draws), self.down.astype(dtype))
            outputs_TC = outputs_TC + self.product(narrow_TC * self.scale, self.up.astype(dtype))
        return outputs_TC


class Norm(nn.Cell):
    def __init__(self, builder: Builder, name: str, architecture: Any) -> None:
        super().__init__(auto_prefix=False)
        self.weight, self.bias = builder.parameter(f"{name}.weight"), builder.parameter(f"{name}.bias")
        self.normalize = ops.LayerNorm(1, 1, float(architecture.layer_norm_eps))

    def construct(self, hidden_TC: Tensor) -> Tensor:
        return self.normalize(hidden_TC, self.weight, self.bias)[0]


class Layer(nn.Cell):
    """The residual stream, the norms and the softmax stay in fp32, as under torch's autocast."""

    def __init__(self, builder: Builder, name: str, architecture: Any, longest: int) -> None:
        super().__init__(auto_prefix=False)
        self.heads, channels = architecture.num_attention_heads, architecture.hidden_size
        self.scale = (channels // self.heads) ** -0.5
        self.query, self.key, self.value = (
            Linear(builder, f"{name}.attention.self.{part}") for part in ("query", "key", "value")
        )
        self.out, self.up, self.down = (
            Linear(builder, f"{name}.{part}.dense") for part in ("attention.output", "intermediate", "output")
        )
        self.attention_norm = Norm(builder, f"{name}.attention.output.LayerNorm", architecture)
        self.mlp_norm = Norm(builder, f"{name}.output.LayerNorm", architecture)
        widest = max(power_of_two(longest), MIN_WIDTH)
        self.attention_dropout = builder.dropout(architecture.attention_probs_dropout_prob, widest, self.heads)
        self.out_dropout = builder.dropout(architecture.hidden_dropout_prob, channels)
        self.down_dropout = builder.dropout(architecture.hidden_dropout_prob, channels)
        self.scores, self.mix = ops.BatchMatMul(transpose_b=True), ops.BatchMatMul()

    def construct(self, hidden_TC: Tensor, bias_W1LL: Tensor, read_N: Tensor | None, draws: Tensor | None) -> Tensor:
        """With `read_N`, for the last layer, all after attention is computed only for the slots that the head reads."""
        query_WHLC = self.by_head(self.query(hidden_TC, draws) * self.scale, bias_W1LL)
        key_WHLC = self.by_head(self.key(hidden_TC, draws), bias_W1LL)
        value_WHLC = self.by_head(self.value(hidden_TC, draws), bias_W1LL)
        weights_WHLL = ops.softmax(self.scores(query_WHLC, key_WHLC).astype(ms.float32) + bias_W1LL, -1)
        kept_WHLL = self.attention_dropout(weights_WHLL, draws).astype(value_WHLC.dtype)
        mixed_TC = self.mix(kept_WHLL, value_WHLC).transpose(0, 2, 1, 3).reshape(hidden_TC.shape)
        if read_N is not None:
            hidden_TC, mixed_TC = ops.gather(hidden_TC, read_N, 0), ops.gather(mixed_TC, read_N, 0)
        mixed_TC = self.out(mixed_TC, draws).astype(ms.float32)
        hidden_TC = self.attention_norm(hidden_TC + self.out_dropout(mixed_TC, draws))
        inner_TC = self.up(hidden_TC, draws)
        inner_TC = inner_TC * (ops.erf(inner_TC * math.sqrt(0.5)) * 0.5 + 0.5)  # MindSpore's GELU is an approximation
        return self.mlp_norm(hidden_TC + self.down_dropout(self.down(inner_TC, draws).astype(ms.float32), draws))

    def by_head(self, values_TC: Tensor, bias_W1LL: Tensor) -> Tensor:
        return values_TC.reshape(bias_W1LL.shape[0], bias_W1LL.shape[2], self.heads, -1).transpose(0, 2, 1, 3)


class Classifier(nn.Cell):
    def __init__(self, builder: Builder, architecture: Any, longest: int) -> None:
        super().__init__(auto_prefix=False)
        is_bert, channels, rate = (
            architecture.model_type == "bert",
            architecture.hidden_size,
            architecture.hidden_dropout_prob,
        )
        body = "bert" if is_bert else "roberta"
        self.first_position = 0 if is_bert else architecture.pad_token_id + 1
        self.words, self.types, self.positions = (
            builder.parameter(f"{body}.embeddings.{kind}_embeddings.weight")
            for kind in ("word", "token_type", "position")
        )
        self.norm = Norm(builder, f"{body}.embeddings.LayerNorm", architecture)
        self.dropout = builder.dropout(rate, channels)
        names = [f"{body}.encoder.layer.{index}" for index in range(architecture.num_hidden_layers)]
        self.layers = nn.CellList([Layer(builder, name, architecture, longest) for name in names], auto_prefix=False)
        head_rate = rate if architecture.classifier_dropout is None else architecture.classifier_dropout
        self.pooler_dropout = builder.dropout(0 if is_bert else head_rate, channels)
        self.pooler = Linear(builder, "bert.pooler.dense" if is_bert else "classifier.dense")
        self.head_dropout = builder.dropout(head_rate, channels)
        self.head = Linear(builder, "classifier" if is_bert else "classifier.out_proj")
        self.pooler.precision = self.head.precision = ms.float32

    def construct(self, inputs: tuple[Tensor, ...], draws: Tensor | None) -> Tensor:
        """Logits, from `Microbatch.inputs`. Without `draws` there is no dropout."""
        ids_T, types_T, positions_T, example_WL, read_N = inputs
        hidden_TC = ops.gather(self.words, ids_T, 0) + ops.gather(self.types, types_T, 0)
        hidden_TC = self.dropout(self.norm(hidden_TC + ops.gather(self.positions, positions_T, 0)), draws)
        windows, width = example_WL.shape
        apart_W1LL = example_WL.reshape(windows, 1, width, 1) != example_WL.reshape(windows, 1, 1, width)
        bias_W1LL = apart_W1LL.astype(ms.float32) * HIDDEN
        for index in range(len(self.layers)):
            hidden_TC = self.layers[index](
                hidden_TC, bias_W1LL, read_N if index == len(self.layers) - 1 else None, draws
            )
        pooled_NC = ops.tanh(self.pooler(self.pooler_dropout(hidden_TC, draws), draws))
        return self.head(self.head_dropout(pooled_NC, draws), draws)
