"""Files as people save them give the same examples, or a message that names the cause."""

import csv
import gzip
import io
import json

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import write_csv, write_jsonl
from hydratune.config.schema import DataConfig
from hydratune.data.examples import Tally, read_examples
from hydratune.data.sources import find_sources, input_source
from hydratune.errors import UserError

ROWS = [
    ("NA", "007"),
    ("null", "a"),
    ('She said "no", twice; then left', "007"),
    ("café\nau lait", "a"),
    ("${oc.env:HOME}", "a"),
]
TABLE = [("text", "label"), *ROWS]


def read(path, split="train", tally=None, **keys):
    data = DataConfig(path=str(path), **keys)
    return [(row.text, row.label) for row in read_examples(find_sources(data)[split], data, tally or Tally())]


def as_text(rows=TABLE, **options):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


SAVED = {
    "plain": as_text(),
    "semicolons": as_text(delimiter=";"),
    "tabs": as_text(delimiter="\t"),
    "pipes": as_text(delimiter="|"),
    "bom": "\ufeff" + as_text(),
    "crlf": as_text().replace("\n", "\r\n"),
    "cr": as_text().replace("\n", "\r"),
    "blank rows": as_text([(), TABLE[0], (), *ROWS[:2], ("", ""), (" ",), *ROWS[2:], ()]),
    "trailing separator": as_text([(*row, "") for row in TABLE]),
    "trailing separator below the header": as_text([TABLE[0], *((*row, "") for row in ROWS)]),
    "header case": as_text([(" TEXT ", "Label"), *ROWS]),
    "title": "Reviews, March\n\n" + as_text(delimiter=";"),
    "excel hint": "sep=;\n" + as_text(delimiter=";"),
    "all quoted": as_text(quoting=csv.QUOTE_ALL),
    "other order": as_text([(label, index, text) for index, (text, label) in enumerate(TABLE)]),
}


@pytest.mark.parametrize("suffix", [".csv", ".TSV", ".txt"])
@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_give_the_same_examples(tmp_path, form, suffix):
    (path := tmp_path / f"rows{suffix}").write_bytes(SAVED[form].encode())
    assert read(path) == ROWS


def test_every_format_gives_the_same_examples(tmp_path):
    frame, records = pd.DataFrame(ROWS, columns=TABLE[0]), [{"text": text, "label": label} for text, label in ROWS]
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_excel(tmp_path / "rows.xlsx", index=False, startrow=2, startcol=1)
    (tmp_path / "rows.json").write_text(json.dumps(records, indent=2))
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(as_text().encode()))
    write_jsonl(tmp_path / "lines.json", records)
    write_jsonl(tmp_path / "rows.jsonl", [*records[:-1], {"Label": ROWS[-1][1], "TEXT": ROWS[-1][0]}])
    assert [read(path) for path in tmp_path.iterdir()] == [ROWS] * 6


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.text('ab,;|"\n é', min_size=1).map(lambda text: f"x{text}"), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, texts, separator):
    rows = [(text, str(index % 2)) for index, text in enumerate(texts)]
    assert read(write_csv(tmp_path_factory.getbasetemp() / "any.csv", [TABLE[0], *rows], delimiter=separator)) == rows


@pytest.mark.parametrize("texts", [['"open', "plain", 'close"'], ['"Quoted" start', "a"], ['5" disk', '"never closed']])
def test_literal_quotes_in_a_tsv_merge_no_rows(tmp_path, texts):
    (path := tmp_path / "rows.tsv").write_text("text\tlabel\n" + "".join(f"{text}\ta\n" for text in texts))
    assert read(path) == [(text, "a") for text in texts]


def test_columns_by_position_with_and_without_a_header(tmp_path):
    assert read(write_csv(tmp_path / "with.csv", [("Review", "Stars"), *ROWS]), text=0, label=1) == ROWS
    assert read(write_csv(tmp_path / "without.csv", ROWS), text=0, label=1) == ROWS
    asked = [("why", "question"), ("so", "answer"), ("how", "question")]
    assert read(write_csv(tmp_path / "asked.csv", asked), text=0, label=1) == asked
    unclear = write_csv(tmp_path / "unclear.csv", [("v2", "v1"), *ROWS])
    with pytest.raises(UserError, match=r"data\.header=true or data\.header=false"):
        read(unclear, text=0, label=1)
    assert read(unclear, text=0, label=1, header=True) == ROWS
    assert read(unclear, text=0, label=1, header=False) == [("v2", "v1"), *ROWS]
    assert read(write_csv(tmp_path / "low.csv", [("a", "b"), ("c", "d"), *ROWS]), text=0, label=1, header=2) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,label\nfine,a\ncaf\xe9,b\n", "row 3: not utf-8.*data.encoding=cp1252"),
        ("a.csv", "text,label\nfine,a\n".encode("utf-16"), "data.encoding=utf-16"),
        ("a.csv", b'text,label\nfine,a\n"open,b\nnext,a\n', "row 3: .*data.quote=null"),
        ("a.csv", b"text,label\nfine,a\nwell, yes,b\n", "row 3: 3 cells where 2"),
        ("a.csv", b"review,label\nfine,a\n", "no column 'text'.*'review'.*data.text"),
        ("a.csv", b"text,label,text\nfine,a,b\n", "2 columns called 'text'"),
        ("a.csv", b"", "has no rows"),
        ("a.csv", b"text,label\n" + b"x" * 5_000_001 + b",a\n", "row 2: .*limit of 5,000,000"),
        ("a.csv", b"text,label\n" + b"x" * 20_000_001, "row 2: .*limit of 20,000,000"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", b'{"text": ["a"], "label": 1}\n', "row 1: expected text"),
        ("a.jsonl", b'{"text": "\\ud83d", "label": 1}\n', "row 1: .*surrogate"),
        ("a.json", b'[{"text": "a", "label": 1}, 5]', "row 2: expected a record"),
        ("a.parquet", b"no", "not a readable Parquet"),
        ("a.xlsx", b"no", "not a readable workbook"),
        ("a.pdf", b"no", "no format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_row_and_the_way_out(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as caught:
        read(tmp_path / name)
    assert name in str(caught.value)


def test_another_encoding_when_asked(tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(as_text().encode("cp1252"))
    assert read(path, encoding="cp1252") == ROWS


def test_skipped_rows_are_counted_with_their_reason(tmp_path):
    rows = [("text", "label", ""), ("a", "x", ""), ("", "x", ""), ("text", "label", ""), ("b", "y", "spilt")]
    assert read(write_csv(tmp_path / "rows.csv", rows), tally=(tally := Tally())) == [("a", "x"), ("b", "y")]
    assert (tally.read, tally.skipped, tally.flagged.total()) == (4, {"no text": 1, "repeats the header": 1}, 1)
    assert "rows.csv, row 3" in tally.notes()[0]


def test_a_workbook_of_several_sheets_asks_which(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["notes"])
    sheet = workbook.create_sheet("rows")
    for row in TABLE:
        sheet.append(row)
    workbook.save(path := tmp_path / "rows.xlsx")
    assert read(path) == ROWS
    workbook.active.append(TABLE[0])
    workbook.save(path)
    with pytest.raises(UserError, match=r"data\.sheet"):
        read(path)
    assert read(path, sheet="rows") == ROWS


def test_class_labels_get_their_names_and_minus_one_is_unlabelled(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "pos"]))
    datasets.Dataset.from_dict({"text": list("abc"), "label": [1, 0, -1]}, features).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [("a", "pos"), ("b", "neg"), ("c", "")]


def test_folders_of_splits_and_shards(tmp_path):
    for name in ("Train-00.csv", "Train-01.csv", "imdb_dev.csv", "test.csv", "constrained.csv", ".train.csv"):
        write_csv(tmp_path / name, [TABLE[0], (name, "a")])
    found = {split: [text for text, _ in read(tmp_path, split)] for split in ("train", "valid", "test")}
    assert found == {"train": ["Train-00.csv", "Train-01.csv"], "valid": ["imdb_dev.csv"], "test": ["test.csv"]}
    (outer := tmp_path / "outer").mkdir()
    (outer / "data").mkdir()
    (outer / "LICENSE.txt").write_text("words")
    assert read(write_csv(outer / "data/train.csv", TABLE).parents[1]) == ROWS
    write_jsonl(tmp_path / "test.jsonl", [])
    with pytest.raises(UserError, match="several test files"):
        read(tmp_path)
    with pytest.raises(UserError, match="no such file"):
        read(tmp_path / "gone.csv")


@pytest.mark.parametrize("pattern", ["fold{}/{}.csv", "{}/{}.csv", "fold_{}_{}.csv"])
def test_cross_validation_folds_are_never_merged(tmp_path, pattern):
    for path in (tmp_path / pattern.format(fold, split) for fold in (1, 2) for split in ("train", "test")):
        path.parent.mkdir(exist_ok=True)
        write_csv(path, TABLE)
    with pytest.raises(UserError, match="not numbered parts of one"):
        read(tmp_path)


def test_parts_are_predicted_in_the_order_of_their_numbers(tmp_path):
    for number in (10, 2, 1):
        write_csv(tmp_path / f"test-{number}.csv", [("text", "label"), (f"part {number}", "a")])
    rows = read_examples(input_source(str(tmp_path), DataConfig()), DataConfig(), Tally())
    assert [row.text for row in rows] == ["part 1", "part 2", "part 10"]


@pytest.mark.parametrize("name", ["rows.csv.gz", "rows.parquet"])
def test_damage_in_the_middle_of_a_compressed_file_is_explained(tmp_path, name):
    frame = pd.DataFrame({"text": [f"row {number}" for number in range(5000)], "label": "a"})
    frame.to_parquet(tmp_path / name) if name.endswith("parquet") else frame.to_csv(tmp_path / name, index=False)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[:20] + b"\xff" * 200 + content[220:])
    with pytest.raises(UserError, match=name):
        read(tmp_path / name)
