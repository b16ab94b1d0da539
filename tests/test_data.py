"""Labels, splits, the token cache and the order of steps."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

import hydratune
from helpers import demo_rows, random_rows, settings, write_csv, write_jsonl, write_questions
from hydratune.config.checks import AUGMENTERS
from hydratune.config.schema import DataConfig
from hydratune.data.augment import BUILT_IN
from hydratune.data.cache import cached_tokens
from hydratune.data.examples import Example, listed
from hydratune.data.feed import ShuffledFeed
from hydratune.data.splits import hold_out
from hydratune.data.tokens import microbatches
from hydratune.errors import UserError
from hydratune.reporting.records import write_records
from hydratune.training.dataset import prepare, read_splits

quick = examples(max_examples=100, derandomize=True, deadline=None)


def splits_of(tmp_path, labels, test=None, **keys):
    for name, values in {"train": labels * 10, "test": test}.items():
        if values:
            write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name} {i}", "label": v} for i, v in enumerate(values)])
    return read_splits(DataConfig(path=str(tmp_path), **keys))


def dataset(model, *overrides):
    config = hydratune.compose(*settings(model, *overrides))
    return prepare(config, read_splits(config.data))


def rows_of(steps):
    return [tuple(step.batch[row]) for step in steps for row in range(len(step.batch))]


@pytest.mark.parametrize(
    ("labels", "task", "names"),
    [
        ([698, 10, 9], "classification", ["9", "10", "698"]),
        ([True, False], "classification", ["False", "True"]),
        (
            ["Pos", "pos ", "pos", "pos", "pos.", "ｐｏｓ", "not good", "Not  good", "not good"],
            "classification",
            ["not good", "pos"],
        ),
        ([1, 1, 1.0, 0], "classification", ["0", "1"]),
        ([-1, 1], "classification", ["-1", "1"]),
        (["Washington, D.C.", "Paris"], "classification", ["Paris", "Washington, D.C."]),
        ([["a", "b"], [], ["a"]], "multilabel", ["a", "b"]),
        (["['a', 'b']", "[]"], "multilabel", ["a", "b"]),
        (["['a b' 'c']", "['c']"], "multilabel", ["a b", "c"]),
        (["[1 2]", "[12]", "[ 1 12]"], "multilabel", ["1", "2", "12"]),
        (["[not good]", "[good]"], "classification", ["[good]", "[not good]"]),
        (["4,27", "4", "27", "4,27,8", "8"], "multilabel", ["4", "8", "27"]),
        ([value / 7 for value in range(30)], "regression", []),
    ],
)
def test_labels_decide_the_task_and_its_classes(tmp_path, labels, task, names):
    splits = splits_of(tmp_path, labels)
    assert (splits.labels.task, splits.labels.names) == (task, names)
    assert sum(map(len, splits.examples.values())) == len(labels) * 10


def test_merged_spellings_are_reported_and_can_be_kept_apart(tmp_path):
    assert "['A', 'a']" in splits_of(tmp_path, ["a", "A", "b"]).notes()[0]
    assert splits_of(tmp_path, ["a", "A", "b"], exact_labels=True).labels.names == ["A", "a", "b"]


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        (["a", "A"], {}, "1 distinct label"),
        ([None], {}, "has no labels"),
        ([[0, 1, 0], [1, 1, 0]], {}, "one flag for each class"),
        ([1, 2], {"label_names": ["a", "b"]}, "row 2: .*count from 0"),
        ([0.5, 1], {}, "data.task=regression or"),
        (["3,5", "3"], {}, "decimal comma"),
        ([1, "high"], {"task": "regression"}, "row 2: .*not a plain number"),
        (["a", "b"], {"test": ["a", "c"]}, "test.jsonl, row 2: .*'c'.*data.unseen_labels=skip"),
    ],
)
def test_unusable_labels_are_explained(tmp_path, labels, keys, message):
    with pytest.raises(UserError, match=message):
        splits_of(tmp_path, labels, **keys)


def test_label_names_and_an_unlabelled_split_of_scores(tmp_path):
    assert splits_of(tmp_path, [0, 1, 1.0, -1], label_names=["z", "a"]).labels.names == ["z", "a"]
    assert splits_of(tmp_path, ["[0, 1]", "[1]", "[]"], label_names=["z", "a"]).labels.names == ["z", "a"]
    assert "test" not in splits_of(tmp_path, [0.5, 2], test=[-1.0, -1.0], task="regression").examples


def test_unlabelled_and_unseen_rows_are_counted(tmp_path):
    splits = splits_of(tmp_path, [0, 1, None], test=[-1, -1, 7], unseen_labels="skip")
    assert "test" not in splits.examples
    assert splits.summary()["skipped"] == {
        "train": {"no label": 10},
        "test": {"no label": 2, "label unseen in training": 1},
    }


@quick
@given(st.lists(st.tuples(st.integers(0, 30), st.sampled_from("abcdefg")), min_size=1), st.floats(0.05, 0.9))
def test_a_hold_out_loses_nothing_leaks_nothing_and_keeps_every_class(rows, fraction):
    all_rows = [
        Example(f"Text {n}" if row % 2 else f"text  {n}", None, label, "", row) for row, (n, label) in enumerate(rows)
    ]
    train, valid = hold_out(all_rows, fraction, seed=0, pairs=False)
    assert sorted(train + valid) == sorted(all_rows)
    assert not {row.text.split()[1] for row in train} & {row.text.split()[1] for row in valid}
    assert {row.label for row in train} == {row.label for row in all_rows}


def test_hold_out_and_limit_are_seeded_samples_of_a_sorted_file(tmp_path):
    path = write_csv(tmp_path / "a.csv", [("text", "label"), *((f"row {i}", "ab"[i >= 800]) for i in range(1000))])
    first, again, other = (read_splits(DataConfig(path=str(path), seed=seed, limit=100)).examples for seed in (1, 1, 2))
    assert first == again != other
    assert Counter(row.label for row in first["valid"]) == {"a": 80, "b": 20}
    assert 8 < sum(row.label == "b" for row in first["train"]) < 35


@quick
@given(st.lists(st.integers(1, 50), max_size=30), st.integers(1, 200), st.booleans())
def test_microbatches_hold_each_row_once_within_the_budget(lengths, budget, padded):
    lengths = np.array(lengths, int)
    groups = microbatches(lengths, budget, padded)
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    for group in groups:
        assert len(group) == 1 or (lengths[group].max() * len(group) if padded else lengths[group].sum()) <= budget


@quick
@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 20))
def test_an_epoch_shows_each_row_once_and_any_step_can_be_reached_directly(size, batch_size, after):
    tokens = random_rows([6] * size)
    feed = ShuffledFeed(tokens, batch_size, seed=3)
    epoch = list(islice(feed.steps(0), feed.steps_per_epoch()))
    assert sorted(rows_of(epoch)) == sorted(tuple(tokens[row]) for row in range(size))
    assert [step.ends_epoch for step in epoch] == [False] * (len(epoch) - 1) + [True]
    assert rows_of(islice(feed.steps(after), 5)) == rows_of(islice(feed.steps(0), after, after + 5))


def test_each_epoch_draws_fresh_rows_from_each_class(models):
    steps = list(islice(dataset(models("bert"), "data.per_class=5", "trainer.batch_size=20").feed.steps(0), 2))
    assert [np.bincount(step.batch.targets).tolist() for step in steps] == [[5] * 4] * 2
    assert set(rows_of(steps[:1])) != set(rows_of(steps[1:]))


def exclaim():
    return lambda text, rng: text + "!" * rng.randint(1, 9)


@pytest.mark.parametrize("augment", ["[chars,word_drop,word_swap,case,punctuation]", "[{_target_:test_data.exclaim}]"])
def test_augmentation_is_fresh_each_epoch_repeatable_and_for_training_only(models, augment):
    plain = dataset(models("bert"), "trainer.batch_size=999")
    changed = dataset(models("bert"), "trainer.batch_size=999", f"data.augment={augment}")
    first, second = (set(rows_of([step])) for step in islice(changed.feed.steps(0), 2))
    assert len(first - second) > 80 < len(first - set(rows_of(islice(plain.feed.steps(0), 1))))
    assert set(rows_of(islice(changed.feed.steps(1), 1))) == second
    assert np.array_equal(changed.tokens["valid"].ids, plain.tokens["valid"].ids)


@quick
@given(st.text(), st.sampled_from(AUGMENTERS))
def test_augmenters_take_any_text_and_repeat_themselves(text, name):
    assert BUILT_IN[name](text, random.Random(0)) == BUILT_IN[name](text, random.Random(0))


def test_a_stream_shows_each_row_once_and_replays_exactly(models, tmp_path):
    path = write_questions(tmp_path / "qa.jsonl")
    streamed = dataset(models("gpt2"), "data=qa", f"data.path={path}", "data.streaming=true", "data.shuffle_buffer=50")
    length = streamed.feed.steps_per_epoch()
    steps = list(islice(streamed.feed.steps(0), 2 * length))
    first, second, valid = rows_of(steps[:length]), rows_of(steps[length:]), streamed.tokens["valid"]
    assert first != second and sorted(first) == sorted(second)
    assert (
        len({*first, *(tuple(valid[row]) for row in range(len(valid)))}) == len(first) + len(valid) == len(demo_rows())
    )
    assert [step.number for step in steps if step.ends_epoch] == [length, 2 * length]
    assert rows_of(islice(streamed.feed.steps(length + 3), 4)) == rows_of(steps[length + 3 :][:4])


def test_the_cache_tokenizes_once_under_concurrency_and_mends_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("HYDRATUNE_CACHE", str(tmp_path))
    tokens, calls = random_rows([50] * 100), []

    def load(_=None):
        return cached_tokens("content", lambda: calls.append(1) or tokens)

    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(load, range(4)))
    assert len(calls) == 1
    assert all(np.array_equal(each.ids, tokens.ids) and isinstance(each.ids.base, np.memmap) for each in loaded)
    [path] = tmp_path.rglob("ids.npy")
    for damage in (lambda data: data[:-8] + bytes(8), lambda data: data[:200]):
        path.write_bytes(damage(path.read_bytes()))
        assert np.array_equal(load().ids, tokens.ids)
    assert len(calls) == 3


def test_the_cache_goes_by_content(models, tmp_path, caplog):
    def tokenizes(name, rows, *overrides):
        caplog.clear()
        with caplog.at_level("INFO", "hydratune"):
            dataset(models("bert"), f"data.path={write_csv(tmp_path / name, [('text', 'label'), *rows])}", *overrides)
        return "Tokenizing" in caplog.text

    rows = [(f"{row['text']} {tmp_path.name}", row["label"]) for row in demo_rows()]
    assert tokenizes("a.csv", rows)
    assert not tokenizes("b.csv", rows, "seed=7")
    assert tokenizes("a.csv", rows, "data.max_length=9")
    assert tokenizes("a.csv", [("edited", "sport"), *rows[1:]])


def own_rows(count):
    return {"train": ({"text": f"row {i}", "label": i % 2} for i in range(count))}


def test_a_source_of_the_users_own():
    splits = read_splits(DataConfig(source={"_target_": "test_data.own_rows", "count": 40}))
    assert splits.summary()["rows"] == {"train": 36, "valid": 4}


@pytest.mark.parametrize("name", ["cv{}_{}.csv", "{1}{0}.csv"])
@pytest.mark.parametrize("scored", ["test", "dev"])
def test_folds_are_told_from_parts_by_their_rows(tmp_path, name, scored):
    def write(number, split, rows):
        write_csv(tmp_path / name.format(number, split), [("text", "label"), *((f"row {i}", i % 2) for i in rows)])

    for number in range(3):
        write(number, scored, range(number, 60, 3))
        write(number, "train", range(60 + number, 120, 3))
    assert read_splits(DataConfig(path=str(tmp_path))).tallies["train"].read == 60
    for number in range(3):
        write(number, "train", [row for row in range(60) if row % 3 != number])
    with pytest.raises(UserError, match="look like folds: they hold 60 of the 60 rows"):
        read_splits(DataConfig(path=str(tmp_path)))
    one_fold = {"test_path" if scored == "test" else "valid_path": str(tmp_path / name.format(0, scored))}
    with pytest.raises(UserError, match="they hold 20 of the 20 rows"):
        read_splits(DataConfig(path=str(tmp_path), **one_fold))


def test_a_test_file_without_labels_is_left_out_unless_it_was_asked_for(tmp_path):
    write_csv(tmp_path / "train.csv", [("id", "text", "label"), *((i, f"row {i}", i % 2) for i in range(40))])
    unlabelled = write_csv(tmp_path / "test.csv", [("id", "text"), (1, "Which is this?")])
    splits = read_splits(DataConfig(path=str(tmp_path)))
    assert list(splits.examples) == ["train", "valid"] and "test split is not scored" in splits.notes()[0]
    for key in ("test_path", "valid_path"):
        with pytest.raises(UserError, match="has no column 'label'"):
            read_splits(DataConfig(path=str(tmp_path), **{key: str(unlabelled)}))


@quick
@given(st.lists(st.from_regex(r"""[a-z\[][a-z, "]{0,8}[a-z\]"]|it's, ok""", fullmatch=True), max_size=4))
def test_a_list_of_names_reads_back_as_python_numpy_and_predict_write_it(tmp_path_factory, names):
    assert listed(str(names)) == listed(str(np.array(names))) == names
    write_records(path := tmp_path_factory.getbasetemp() / "labels.csv", [{"labels": names}])
    cell = pd.read_csv(path, keep_default_na=False, dtype=str)["labels"][0]
    assert (listed(cell) if cell.startswith("[") else cell.split(",")) == names
