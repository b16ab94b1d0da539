"""The fast path against the stock padded model, on every device that is here."""

import copy
import logging

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from helpers import architecture, is_decoder, random_rows
from hydratune.backends.pytorch.devices import torch_settings
from hydratune.backends.pytorch.gradients import Gradients
from hydratune.backends.pytorch.losses import SummedLoss, targets_of
from hydratune.backends.pytorch.networks import PaddedNetwork, choose_network, packing_obstacle
from hydratune.backends.pytorch.packed import onednn
from hydratune.backends.pytorch.packed.dropout import noise
from hydratune.backends.pytorch.packed.explicit import ExplicitAttention, tiles
from hydratune.backends.pytorch.packed.flash import FlashPack
from hydratune.backends.pytorch.packed.network import PackedNetwork
from hydratune.backends.pytorch.packed.pack import CpuPack, WindowedPack
from hydratune.backends.pytorch.packed.windows import lay_out
from hydratune.config.schema import HardwareConfig
from hydratune.strategy import Objective

CPU = torch.device("cpu")
GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# A GPU's layout runs on the CPU too.
PLACES = [("cpu", CpuPack), ("cpu", WindowedPack), pytest.param("cuda", WindowedPack, marks=GPU)]
ENCODERS = ["bert", "distilbert", "roberta", "modernbert", "modernbert-mean"]
DECODERS = ["gpt2", "llama", "mistral", "qwen2"]
LENGTHS = [5, 170, 2, 31, 48, 49, 9, 170, 17, 210]  # some share windows, exceed the sliding ones, or are tiled


@pytest.fixture(autouse=True)
def as_in_a_run():
    with torch_settings(HardwareConfig()):
        yield


def build(family, language, device="cpu", lora=False):
    torch.manual_seed(1)
    config = architecture(family)
    config.num_labels = 3
    if is_decoder(family):
        config.pad_token_id = 0
    model = (hf.AutoModelForCausalLM if language else hf.AutoModelForSequenceClassification).from_config(config)
    if lora:
        kind, conv = "CAUSAL_LM" if language else "SEQ_CLS", family == "gpt2"
        fresh = ["pre_classifier"] if family == "distilbert" else None  # as in a run
        settings = peft.LoraConfig(
            task_type=kind, target_modules="all-linear", fan_in_fan_out=conv, modules_to_save=fresh
        )
        peft.get_peft_model(model, settings)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "lora_B" in name:  # as drawn, they are all zeros or ones
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(device).eval()


def stock_outputs(model, rows):
    """The model's own loss on a padded batch, with none of our code."""
    pad = model.config.pad_token_id or 0

    def padded(values, fill):
        parts = torch.tensor(values).long().split(rows.lengths.tolist())
        return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=fill).to(model.device)

    inputs = {"input_ids": padded(rows.ids, pad), "attention_mask": padded(np.ones_like(rows.ids), 0)}
    if rows.targets is None:
        labels = padded(np.where(rows.marks, rows.ids, -100), -100)
        outputs = model(**inputs, labels=labels)
        return outputs.logits[:, :-1][labels[:, 1:] >= 0].log_softmax(1), outputs.loss
    if rows.marks.any():
        inputs["token_type_ids"] = padded(rows.marks, 0)
    outputs = model(**inputs, labels=torch.tensor(rows.targets, device=model.device))
    return outputs.logits, outputs.loss


def our_outputs(network, rows):
    logits = network(rows)
    shown = logits.detach().float().clone()
    if rows.targets is None:
        shown = shown[: rows.target_count, : network.model.config.vocab_size].log_softmax(1)
    summed_loss = SummedLoss(Objective("classification"), rows.targets is None, logits.device)
    return shown, summed_loss(logits, targets_of(rows, len(logits), logits.device)) / rows.target_count


def gradients(model, loss):
    loss.backward()
    return {name: weight.grad.to_dense() for name, weight in model.named_parameters() if weight.grad is not None}


def packed(model, dtype=torch.float32, pack_class=None, recompute=False):
    network = PackedNetwork(model, model.device, dtype, recompute)
    network.pack_class = pack_class or network.pack_class
    return network


def assert_equals_stock(network, rows):
    stock = copy.deepcopy(network.model)
    (logits, loss), (stock_logits, stock_loss) = our_outputs(network, rows), stock_outputs(stock, rows)
    torch.testing.assert_close(logits, stock_logits, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradients(network.model, loss), gradients(stock, stock_loss), atol=1e-5, rtol=1e-4)


CASES = [(family, False) for family in [*ENCODERS, "gpt2", "llama"]] + [(family, True) for family in DECODERS]


@pytest.mark.parametrize(("device", "pack_class"), PLACES)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("family", "language"), CASES)
def test_logits_and_gradients_equal_the_stock_models(family, language, lora, device, pack_class):
    model = build(family, language, device, lora)
    stock, rows = copy.deepcopy(model), random_rows(LENGTHS, language=language, types=family == "bert")
    (logits, loss), (stock_logits, stock_loss) = (
        our_outputs(packed(model, pack_class=pack_class), rows),
        stock_outputs(stock, rows),
    )
    torch.testing.assert_close(logits, stock_logits, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(loss, stock_loss, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradients(model, loss), gradients(stock, stock_loss), atol=1e-5, rtol=1e-4)
    assert packing_obstacle(model, model.device) is None


def attend_to_each_example(qkv, pack, causal, reach, scale, rate):
    """What the flash kernel is documented to compute."""
    mixed = []
    for example in zip(*(part.transpose(0, 1).split(pack.offsets.diff().tolist(), 1) for part in qkv), strict=True):
        back = torch.arange(example[0].shape[1])[:, None] - torch.arange(example[0].shape[1])
        visible = (back.abs() <= (reach or pack.longest)) & ((back >= 0) | (not causal))
        mixed.append(scaled_dot_product_attention(*example, visible, rate, scale=scale, enable_gqa=True))
    return torch.cat(mixed, 1).transpose(0, 1)


@pytest.mark.parametrize(("family", "language"), CASES)
def test_all_around_the_flash_kernel_equals_the_stock_model(monkeypatch, family, language):
    monkeypatch.setattr("hydratune.backends.pytorch.packed.flash.attend", attend_to_each_example)
    assert_equals_stock(
        packed(build(family, language, "cpu"), pack_class=FlashPack), random_rows(LENGTHS, language=language)
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("family", DECODERS)
def test_causal_examples_with_a_window_each_equal_the_stock_model(family, device):
    model, rows = build(family, True, device), random_rows([70, 41, 55], language=True)
    network = packed(model, pack_class=WindowedPack)
    assert not network.pack(rows).shares_windows
    assert_equals_stock(network, rows)


@pytest.mark.parametrize(("device", "pack_class"), PLACES)
@pytest.mark.parametrize("family", [*ENCODERS, "gpt2", "llama"])
def test_an_example_cannot_affect_its_neighbours(family, device, pack_class):
    network, rows = packed(build(family, False, device), pack_class=pack_class), random_rows(LENGTHS)
    before = network(rows)
    rows[6][:] = rows[6][::-1].copy()
    assert (network(rows) != before).any(1).tolist() == [row == 6 for row in range(len(rows))]


@pytest.mark.parametrize(("device", "pack_class"), PLACES)
@pytest.mark.parametrize(
    ("family", "language"), [("bert", False), ("modernbert", False), ("gpt2", True), ("llama", True)]
)
def test_bf16_gradients_point_the_same_way(family, language, device, pack_class):
    model, rows = build(family, language, device), random_rows(LENGTHS, language=language)
    stock = copy.deepcopy(model)
    ours = gradients(model, our_outputs(packed(model, torch.bfloat16, pack_class), rows)[1])
    exact = gradients(stock, stock_outputs(stock, rows)[1])
    ours, exact = (torch.cat([each[name].flatten() for name in exact]) for each in (ours, exact))
    assert (ours - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(("family", "language"), [("electra", False), ("bert", False), ("neox", True)])
def test_the_padded_path_equals_the_stock_model(family, language):
    model, rows = build(family, language), random_rows(LENGTHS, language=language, types=family == "bert")
    stock = copy.deepcopy(model)
    (logits, loss), expected = our_outputs(PaddedNetwork(model, CPU, torch.float32), rows), stock_outputs(stock, rows)
    torch.testing.assert_close(logits, expected[0])
    torch.testing.assert_close(gradients(model, loss), gradients(stock, expected[1]))


def test_a_model_that_reads_its_last_column_is_padded_on_the_left():
    config = hf.XLNetConfig(vocab_size=600, d_model=16, n_layer=1, n_head=2, d_inner=16, initializer_range=0.3)
    model, rows = hf.XLNetForSequenceClassification(config).eval(), random_rows([9, 3])
    alone = torch.cat([model(torch.tensor(rows[row])[None].long()).logits for row in range(2)])
    torch.testing.assert_close(PaddedNetwork(model, CPU, torch.float32)(rows), alone)


@pytest.mark.parametrize(("device", "pack_class"), PLACES)
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_recomputed_activations_draw_the_same_dropout(family, device, pack_class):
    def run(seed, recompute):
        model, rows = build(family, family == "gpt2", device).train(), random_rows(LENGTHS, language=family == "gpt2")
        torch.manual_seed(seed)
        return gradients(model, our_outputs(packed(model, pack_class=pack_class, recompute=recompute), rows)[1])

    torch.testing.assert_close(run(0, True), run(0, False))
    with pytest.raises(AssertionError):
        torch.testing.assert_close(run(1, False), run(0, False))


@pytest.mark.parametrize(
    ("family", "rate"),
    [
        *(("bert", rate) for rate in ("hidden_dropout_prob", "attention_probs_dropout_prob")),
        *(("distilbert", rate) for rate in ("dropout", "attention_dropout")),
        *(("modernbert", rate) for rate in ("embedding_dropout", "attention_dropout", "mlp_dropout")),
        *(("gpt2", rate) for rate in ("embd_pdrop", "attn_pdrop", "resid_pdrop")),
        ("llama", "attention_dropout"),
    ],
)
def test_each_dropout_is_as_strong_as_the_stock_models(family, rate):
    config = architecture(family)
    rates = {key: 0.0 for key, value in config.to_dict().items() if "drop" in key and isinstance(value, float)}
    config.update(rates | {rate: 0.2, "num_labels": 3, "pad_token_id": 0})
    torch.manual_seed(0)
    model = hf.AutoModelForSequenceClassification.from_config(config).train()
    rows = random_rows([6]).take(np.zeros(3000, int))
    with torch.no_grad():
        ours, stock = packed(model)(rows), stock_outputs(model, rows)[0]
    assert ours.std(0).mean().item() == pytest.approx(stock.std(0).mean().item(), rel=0.06)


def test_attention_with_dropout_equals_its_formula():
    rows = random_rows([16])
    pack = CpuPack(rows, rows.offsets[:-1], CPU, torch.float32, training=True)
    torch.manual_seed(0)
    qkv, upstream = torch.randn(16, 9, 8, requires_grad=True), torch.randn(16, 3, 8)
    torch.manual_seed(1)
    ours = ExplicitAttention.apply(qkv, pack, True, None, 0.3, 0.25)
    torch.manual_seed(1)
    query, key, value = qkv.transpose(0, 1).chunk(3)
    weights = (query @ key.mT * 0.3 + torch.full((16, 16), -torch.inf).triu(1)).softmax(-1)
    plain = ((weights * noise(weights, 0.25)) @ value).transpose(0, 1)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(torch.autograd.grad(ours, qkv, upstream), torch.autograd.grad(plain, qkv, upstream))


@pytest.mark.parametrize(("causal", "reach"), [(False, None), (True, None), (False, 20)])
def test_attention_with_dropout_has_the_gradient_of_its_formula(causal, reach):
    rows = random_rows([200, 5, 20, 31, 9])  # windows of two widths, tiles, spare slots and filler tokens
    pack = CpuPack(rows, rows.offsets[:-1], CPU, torch.float64, training=True)

    def attend(qkv, rate=0.25):
        torch.manual_seed(1)
        return ExplicitAttention.apply(qkv, pack, causal, reach, 0.3, rate)

    torch.manual_seed(0)
    qkv = torch.randn(len(pack.ids_T), 6, 4, dtype=torch.float64, requires_grad=True)
    assert not torch.allclose(attend(qkv), attend(qkv, rate=0.0))
    assert torch.autograd.gradcheck(attend, qkv, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_masks_are_fair_and_uncorrelated(dtype):
    torch.manual_seed(0)
    size = 3_000_000
    masks = [noise(torch.empty(size, dtype=dtype), 0.1) for _ in range(4)]
    assert masks[0].unique().tolist() == [0, torch.tensor(1 / 0.9, dtype=dtype).item()]
    dropped = [(mask == 0).double() for mask in masks]
    dropped += [dropped[0].roll(lag) for lag in (1, 768, 1 << 20)]
    five_sigma = 5 / size**0.5
    assert all(abs(each.mean() - 0.1) < 0.3 * five_sigma for each in dropped)
    assert (torch.corrcoef(torch.stack(dropped)) - torch.eye(len(dropped))).abs().max() < five_sigma


def test_a_mask_does_not_depend_on_those_drawn_before():
    def draw(size):
        torch.manual_seed(0)
        return noise(torch.empty(size), 0.37)

    short = draw(1000).clone()
    assert torch.equal(draw(9_000_000)[:1000], short) and torch.equal(draw(1000), short)


@pytest.mark.parametrize("mkl_is_at_home", [False, True])
@pytest.mark.parametrize(("family", "lora"), [("bert", False), ("bert", True), ("gpt2", False)])
def test_either_library_of_products_gives_the_stock_gradients(monkeypatch, family, lora, mkl_is_at_home):
    monkeypatch.setattr(onednn, "_mkl_is_at_home", lambda: mkl_is_at_home)
    model, rows = build(family, family == "gpt2", lora=lora), random_rows(LENGTHS, language=family == "gpt2")
    stock, network = copy.deepcopy(model), packed(model)
    buffer = Gradients([each for each in model.parameters() if each.requires_grad], network.overwrites_gradients_of())
    buffer.flat.fill_(torch.nan)  # the last step's, which must leave no trace
    buffer.clear()
    for _ in range(2):  # the second is added to the first
        ours, exact = gradients(model, our_outputs(network, rows)[1]), gradients(stock, stock_outputs(stock, rows)[1])
    torch.testing.assert_close(ours, exact, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_private_operators_equal_public_ones(monkeypatch, dtype):
    monkeypatch.setattr(onednn, "_mkl_is_at_home", lambda: False)
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(37, 24).to(dtype), torch.randn(24, 50).to(dtype).T, torch.randn(50).to(dtype)
    for matrix in (weight, onednn.prepack(weight) if onednn.serves(CPU, dtype) else weight):
        torch.testing.assert_close(
            onednn.linear(inputs, matrix, bias), torch.nn.functional.linear(inputs, weight, bias)
        )


def test_very_long_examples_equal_the_stock_model():
    model, rows = build("modernbert", False), random_rows([1100, 7])
    torch.testing.assert_close(packed(model)(rows), stock_outputs(model, rows)[0], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("altered", [False, True])
def test_an_unknown_or_altered_model_takes_the_stock_path(altered, caplog):
    model = build("bert" if altered else "electra", False)
    if altered:
        model.bert.encoder.layer[1].register_forward_hook(lambda module, inputs, outputs: outputs * 1.1)
    with caplog.at_level(logging.INFO, "hydratune"):
        assert choose_network(model, CPU, torch.float32, HardwareConfig()).padded
    assert ("differ" if altered else "no packed path") in caplog.text


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=40), st.integers(1, 200))
def test_examples_never_overlap_or_straddle_windows(lengths, shared_width):
    layout = lay_out(np.array(lengths), shared_width)
    widths = [width for count, width in layout.shapes for _ in range(count)]
    window_of_slot, uses = np.repeat(np.arange(len(widths)), widths), np.zeros(layout.slots)
    for first, length in zip(layout.first_slots, lengths, strict=True):
        assert window_of_slot[first] == window_of_slot[first + length - 1]
        uses[first : first + length] += 1
    assert uses.max() == 1


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 600), min_size=1, max_size=60) | st.lists(st.integers(60, 128), min_size=60, max_size=99)
)
def test_flash_attention_is_given_every_row_and_little_filler(lengths):
    rows = random_rows(lengths)
    pack = FlashPack(rows, rows.offsets[:-1], CPU, torch.bfloat16, training=True)
    sizes = pack.offsets.diff()
    assert sizes[: len(rows)].tolist() == lengths and pack.offsets[-1] == pack.size == len(pack.ids_T)
    assert 0 <= sizes.min() <= sizes.max() <= pack.longest
    assert pack.size - sum(lengths) < max(64, sum(lengths) / 16)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(1, 700), st.booleans(), st.none() | st.integers(0, 800))
def test_tiles_hold_each_query_once_with_every_key_that_it_sees(width, causal, reach):
    covered, uses = np.zeros((width, width), bool), np.zeros(width)
    for rows, seen in tiles(width, causal, reach):
        covered[rows, seen] = True
        uses[rows] += 1
    back = np.subtract.outer(np.arange(width), np.arange(width))
    visible = (abs(back) <= (width if reach is None else reach)) & ((back >= 0) | (not causal))
    assert covered[visible].all() and (uses == 1).all()
