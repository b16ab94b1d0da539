"""For each family of models, which of its modules play which part."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from hydratune.backends.pytorch.packed.attention import Attention
from hydratune.backends.pytorch.packed.pack import Pack
from hydratune.backends.pytorch.packed.parts import Block, Embedding, Head, Layer
from hydratune.backends.pytorch.packed.projection import Projection, VocabularyProjection

type Parts = tuple[Embedding, list[Block], Head]


def bert(model: Any) -> Parts:
    """Also RoBERTa, which differs in its first position and its head."""
    config, body, stock = model.config, model.base_model, model.base_model.embeddings
    is_bert, rate, heads = config.model_type == "bert", config.hidden_dropout_prob, config.num_attention_heads
    embedding = Embedding(
        stock.word_embeddings,
        stock.position_embeddings,
        stock.token_type_embeddings,
        stock.LayerNorm,
        rate,
        first_position=0 if is_bert else config.pad_token_id + 1,
    )
    blocks = [
        Block(
            layer,
            qkv=Projection(layer.attention.self.query, layer.attention.self.key, layer.attention.self.value),
            attention=Attention(heads, heads, layer.attention.self.scaling, config.attention_probs_dropout_prob),
            attention_out=Projection(layer.attention.output.dense),
            attention_norm=layer.attention.output.LayerNorm,
            up=Projection(layer.intermediate.dense),
            activation=_activation(layer.intermediate.intermediate_act_fn),
            down=Projection(layer.output.dense),
            mlp_norm=layer.output.LayerNorm,
            pre_norm=False,
            attention_out_dropout=rate,
            down_dropout=rate,
        )
        for layer in body.encoder.layer
    ]

    def classify(first_NC: Tensor) -> Tensor:
        first_N1C = first_NC[:, None]
        return model.classifier(model.dropout(body.pooler(first_N1C)) if is_bert else first_N1C)

    return embedding, blocks, Head("first", classify)


def distilbert(model: Any) -> Parts:
    config, stock = model.config, model.base_model.embeddings
    embedding = Embedding(stock.word_embeddings, stock.position_embeddings, None, stock.LayerNorm, config.dropout)
    blocks = [
        Block(
            layer,
            qkv=Projection(layer.attention.q_lin, layer.attention.k_lin, layer.attention.v_lin),
            attention=Attention(config.n_heads, config.n_heads, layer.attention.scaling, config.attention_dropout),
            attention_out=Projection(layer.attention.out_lin),
            attention_norm=layer.sa_layer_norm,
            up=Projection(layer.ffn.lin1),
            activation=_activation(layer.ffn.activation),
            down=Projection(layer.ffn.lin2),
            mlp_norm=layer.output_layer_norm,
            pre_norm=False,
            down_dropout=config.dropout,
        )
        for layer in model.base_model.transformer.layer
    ]
    head = Head("first", lambda first_NC: model.classifier(model.dropout(model.pre_classifier(first_NC).relu())))
    return embedding, blocks, head


def modernbert(model: Any) -> Parts:
    config, body, heads = model.config, model.base_model, model.config.num_attention_heads
    embedding = Embedding(body.embeddings.tok_embeddings, norm=body.embeddings.norm, dropout=config.embedding_dropout)
    blocks = [
        Block(
            layer,
            qkv=Projection(layer.attn.Wqkv),
            attention=Attention(
                heads,
                heads,
                layer.attn.head_dim**-0.5,
                config.attention_dropout,
                reach=config.local_attention // 2 if kind == "sliding_attention" else None,
                rotary=partial(_rotary, body.rotary_emb, (kind,)),
            ),
            attention_out=Projection(layer.attn.Wo),
            attention_norm=layer.attn_norm,
            up=Projection(layer.mlp.Wi),
            activation=_activation(layer.mlp.act),
            down=Projection(layer.mlp.Wo),
            mlp_norm=layer.mlp_norm,
            pre_norm=True,
            gated=True,
            attention_out_dropout=config.attention_dropout,
            inner_dropout=config.mlp_dropout,
        )
        for layer, kind in zip(body.layers, config.layer_types, strict=True)
    ]
    head = Head(
        "mean" if config.classifier_pooling == "mean" else "first",
        lambda pooled_NC: model.classifier(model.drop(model.head(pooled_NC))),
        body.final_norm,
    )
    return embedding, blocks, head


def gpt2(model: Any) -> Parts:
    config, body = model.config, model.base_model
    blocks = [
        Block(
            layer,
            qkv=Projection(layer.attn.c_attn),
            attention=Attention(
                config.n_head, config.n_head, _gpt2_scale(config, index), config.attn_pdrop, causal=True
            ),
            attention_out=Projection(layer.attn.c_proj),
            attention_norm=layer.ln_1,
            up=Projection(layer.mlp.c_fc),
            activation=_activation(layer.mlp.act),
            down=Projection(layer.mlp.c_proj),
            mlp_norm=layer.ln_2,
            pre_norm=True,
            attention_out_dropout=config.resid_pdrop,
            down_dropout=config.resid_pdrop,
        )
        for index, layer in enumerate(body.h)
    ]
    return Embedding(body.wte, body.wpe, dropout=config.embd_pdrop), blocks, _decoder_head(model, body.ln_f)


def llama(model: Any) -> Parts:
    """Also Mistral and Qwen2, which may add a sliding window."""
    config, body = model.config, model.base_model

    def reach(attention: Any) -> int | None:
        window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        return window - 1 if window else None

    blocks = [
        Block(
            layer,
            qkv=Projection(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
            attention=Attention(
                config.num_attention_heads,
                config.num_key_value_heads,
                layer.self_attn.scaling,
                config.attention_dropout,
                causal=True,
                reach=reach(layer.self_attn),
                rotary=partial(_rotary, body.rotary_emb, ()),
            ),
            attention_out=Projection(layer.self_attn.o_proj),
            attention_norm=layer.input_layernorm,
            up=Projection(layer.mlp.gate_proj, layer.mlp.up_proj),
            activation=_activation(layer.mlp.act_fn),
            down=Projection(layer.mlp.down_proj),
            mlp_norm=layer.post_attention_layernorm,
            pre_norm=True,
            gated=True,
        )
        for layer in body.layers
    ]
    return Embedding(body.embed_tokens), blocks, _decoder_head(model, body.norm)


def _gpt2_scale(config: Any, index: int) -> float:
    scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    return scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale


def _decoder_head(model: Any, norm: Layer) -> Head:
    if hasattr(model, "lm_head"):
        return Head("scored", VocabularyProjection(model.lm_head), norm)
    return Head("last", model.score, norm)


def _rotary(module: Any, arguments: tuple[str, ...], pack: Pack) -> tuple[Tensor, Tensor]:
    def angles() -> list[Tensor]:
        like = pack.ids_T.new_empty(0, dtype=pack.dtype)
        return [part_1TD[0, :, None] for part_1TD in module(like, pack.positions_T[None], *arguments)]

    return pack.shared(("rotary", *arguments), angles)


def _activation(module: Any) -> Layer:
    # GPT-2's GELU is written as eight operators, and torch has it as one.
    return partial(functional.gelu, approximate="tanh") if type(module).__name__ == "NewGELUActivation" else module


FAMILIES: dict[str, Callable[[Any], Parts]] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), bert),
    **dict.fromkeys(("llama", "mistral", "qwen2"), llama),
    "distilbert": distilbert,
    "modernbert": modernbert,
    "gpt2": gpt2,
}
