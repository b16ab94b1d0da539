"""Small real models, small files, and short ways to run the commands."""

import csv
import json
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from hydra.core.global_hydra import GlobalHydra
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import hydratune
from hydratune.backends.pytorch.single import SingleDevice
from hydratune.data.tokens import Tokens
from hydratune.runs.folder import RunFolder

ROOT = Path(__file__).resolve().parents[1]
DEMO = ROOT / "src/hydratune/data/demo"
VOCABULARY = 600
CHAT_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# 40 rows in batches of 13 leave a last step of one row.
EXACT = [
    "model.dropout=0",
    "trainer.lr=1e-4",
    "trainer.clip=0.5",
    "trainer.batch_size=13",
    "data.limit=40",
    "trainer.log_every=1",
    "trainer.samples=0",
]
RECIPE = [
    "trainer.epochs=3",
    "trainer.batch_size=4",
    "trainer.log_every=1",
    "trainer.save_every=20",
    "hardware.precision=auto",
]


def architecture(family):
    # Wide initial weights, so that attention is far from uniform and a wrong mask shows.
    shared = {"vocab_size": VOCABULARY, "initializer_range": 0.1}
    sizes = shared | {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
    decoder = sizes | {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    match family:
        case "bert":
            return hf.BertConfig(**sizes)
        case "electra":
            return hf.ElectraConfig(**sizes, embedding_size=16)
        case "roberta":
            return hf.RobertaConfig(**sizes, max_position_embeddings=514)
        case "distilbert":
            return hf.DistilBertConfig(**shared, dim=32, n_layers=3, n_heads=4, hidden_dim=48)
        case "modernbert" | "modernbert-mean":
            return hf.ModernBertConfig(**sizes, **ids, classifier_pooling="mean" if "mean" in family else "cls")
        case "gpt2" | "gpt2-wordpiece":
            return hf.GPT2Config(**shared, n_embd=32, n_layer=3, n_head=4, bos_token_id=0, eos_token_id=0)
        case "llama" | "llama-chat":
            return hf.LlamaConfig(**decoder)
        case "mistral":
            return hf.MistralConfig(**decoder, sliding_window=24)
        case "qwen2":
            return hf.Qwen2Config(**decoder, use_sliding_window=True, sliding_window=24, max_window_layers=1)
        case "neox":
            return hf.GPTNeoXConfig(**sizes)


def is_decoder(family):
    return family.startswith(("gpt2", "llama", "mistral", "qwen2", "neox"))


def demo_rows(split="train"):
    with (DEMO / f"{split}.csv").open() as file:
        return list(csv.DictReader(file))


def word_pieces(texts, special):
    """The same every time. Left to itself, the trainer numbers the ## letters at random and breaks ties by number."""
    letters = sorted({f"##{letter}" for text in texts for word in text.split() for letter in word[1:]})
    learner = Tokenizer(models.WordPiece())
    learner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordPieceTrainer(vocab_size=VOCABULARY, special_tokens=[*special, *letters])
    learner.train_from_iterator(texts, trainer)
    return learner.get_vocab()


def write_model(family, folder):
    texts = [row["text"] for row in demo_rows()]
    if is_decoder(family) and family != "gpt2-wordpiece":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        special, alphabet = ["<|end|>", "<|turn|>", "<|done|>"], pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet)
        core.train_from_iterator(texts, trainer)
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")
        tokenizer.chat_template = CHAT_TEMPLATE if family == "llama-chat" else None
    else:
        names = ("unk", "pad", "cls", "sep") if family == "roberta" else ("pad", "unk", "cls", "sep")
        special = {f"{name}_token": f"[{name.upper()}]" for name in names}
        core = Tokenizer(models.WordPiece(word_pieces(texts, special.values()), unk_token="[UNK]"))
        core.pre_tokenizer, core.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family in ("bert", "gpt2-wordpiece"))]
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=inputs, **special)
    torch.manual_seed(0)
    auto = hf.AutoModelForCausalLM if is_decoder(family) else hf.AutoModelForMaskedLM
    auto.from_config(architecture(family)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def random_rows(lengths, seed=0, language=False, types=False):
    rng = np.random.default_rng(seed)
    ids = [rng.integers(4, VOCABULARY, length).tolist() for length in lengths]
    splits = [rng.integers(1, length) if language or types else length for length in lengths]
    tokens = Tokens.from_lists(ids, [[0] * at + [1] * (len(row) - at) for at, row in zip(splits, ids, strict=True)])
    return tokens if language else Tokens(tokens.ids, tokens.marks, tokens.offsets, rng.integers(0, 3, len(lengths)))


def write_csv(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_questions(path):
    return write_jsonl(path, [{"question": row["text"], "answer": f"It is {row['label']}."} for row in demo_rows()])


def settings(model, *overrides):
    fixed = [f"model.name={model}"] if model else []
    return [*fixed, "hardware.device=cpu", "hardware.precision=fp32", "trainer.lr=2e-3", *map(str, overrides)]


def train(folder, model, *overrides, **options):
    return hydratune.train(hydratune.compose(*settings(model, *overrides)), folder, **options)


def command(name, *arguments):
    return [sys.executable, "-m", f"experiments.{name}", *map(str, arguments)]


def run(name, *arguments, succeeds=True, **options):
    done = subprocess.run(command(name, *arguments), capture_output=True, text=True, timeout=300, **options)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def run_here(name, *arguments):
    """A command in this process, which has done its imports. Returns its error, if it has one."""
    GlobalHydra.instance().clear()
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        try:
            import_module(f"experiments.{name}").main()
        except SystemExit as end:
            return end.code
    return None


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, "the process ended first"
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_result(folder):
    return RunFolder(folder).read_result()


def logged_steps(folder):
    path = folder / "metrics.jsonl"
    return path.read_text().count('"train"') if path.exists() else 0


def events(folder, split="train"):
    found = [event for event in read_jsonl(folder / "metrics.jsonl") if event["split"] == split]
    return [{key: value for key, value in event.items() if key != "time"} for event in found]


def losses(folder, split="train"):
    return [event["loss"] for event in events(folder, split)]


def saved_steps(folder):
    return [int(path.name[5:]) for path in sorted((folder / "checkpoints").glob("step-*"))]


def before_step(monkeypatch, number, action):
    step = SingleDevice.train_step

    def watched(strategy, batch, lr):
        if batch.number == number:
            action(strategy)
        return step(strategy, batch, lr)

    monkeypatch.setattr(SingleDevice, "train_step", watched)


def interrupted(monkeypatch, number, folder, *arguments):
    with monkeypatch.context() as patch:
        before_step(patch, number, lambda _: signal.raise_signal(signal.SIGINT))
        result = train(folder, *arguments)
    assert (result["status"], result["steps"], saved_steps(folder)[-1]) == ("interrupted", number, number)


def last_weights(folder):
    newest = max((folder / "checkpoints").glob("step-*"))
    return {name: tensor for path in newest.glob("model*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_weights(ours, theirs, tolerance):
    """A key's bias has a true gradient of zero, and Adam magnifies its rounding noise, so it is left out."""
    assert ours.keys() == theirs.keys()
    for name in ours:
        one, other = ours[name].detach(), theirs[name].detach()
        if name.endswith("c_attn.bias"):
            one, other = (torch.cat(bias.chunk(3)[::2]) for bias in (one, other))
        if not name.endswith(("key.bias", "k_lin.bias")):
            torch.testing.assert_close(
                one, other, atol=tolerance, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
            )


def assert_same_run(folder, expected, tolerance=1e-5):
    for split in ("train", "valid", "test"):
        assert losses(folder, split) == pytest.approx(losses(expected, split), abs=tolerance)
        assert [event.get("examples") for event in events(folder, split)] == [
            event.get("examples") for event in events(expected, split)
        ]
    assert_same_weights(*(load_file(each / "model/model.safetensors") for each in (folder, expected)), tolerance)
    if (folder / "checkpoints").exists():  # a sweep removes them
        assert_same_weights(last_weights(folder), last_weights(expected), tolerance)


def assert_identical_runs(folder, other):
    assert (folder / "metrics.jsonl").exists()
    for split in ("train", "valid", "test"):
        assert events(folder, split) == events(other, split)
    torch.testing.assert_close(last_weights(folder), last_weights(other), atol=0, rtol=0)
    assert (folder / "model/model.safetensors").read_bytes() == (other / "model/model.safetensors").read_bytes()
