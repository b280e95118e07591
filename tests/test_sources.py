"""Opening files, folders, datasets and Hub names as rows."""

import json

import datasets
import pytest

from burnish import BurnishError, SFTConfig
from burnish.data.loading import load_examples
from burnish.data.sft import SFTPreprocessor
from burnish.data.splits import Split

import tiny

ROWS = [{"text": 'naïve, "quoted"'}, {"text": "007"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def values(source, split="train"):
    return [dict(row.values) for row in tiny.read_rows(source, "dataset", split)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", ("\n" + LINES).replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.json", json.dumps(ROWS, indent=1).encode()),
        ("a.json", LINES.encode()),
        ("a.csv", 'text\n"naïve, ""quoted"""\n007\n'.encode()),
        ("a.txt", 'naïve, "quoted"\n\n007'.encode()),
    ],
)
def test_text_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert values(tmp_path / name) == values(str(tmp_path)) == ROWS


def test_a_csv_with_semicolons(tmp_path):
    (tmp_path / "a.csv").write_text("prompt;completion\n1,5?;yes\n", encoding="utf-8")
    assert values(tmp_path / "a.csv") == [{"prompt": "1,5?", "completion": "yes"}]


def test_datasets_and_their_files(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(tmp_path / "saved")
    assert values(dataset) == values(tmp_path / "a.parquet") == values(tmp_path / "saved") == ROWS
    assert values(tmp_path / "saved", "test") == ROWS[1:]


def test_a_hub_name_goes_to_the_datasets_library(monkeypatch):
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: asked.append((*names, split)) or ROWS)
    assert values(Split("owner/name", "test", "main")) == ROWS
    assert asked == [("owner/name", "main", "test")]


def test_a_folder_keeps_its_splits_apart(tmp_path):
    for name in ("train-00", "train-01", "test"):
        (tmp_path / f"{name}.txt").write_text(name, encoding="utf-8")
    assert values(tmp_path) == [{"text": "train-00"}, {"text": "train-01"}]
    assert values(tmp_path, "test") == [{"text": "test"}]


def test_splits_with_compound_names_are_not_merged(tmp_path):
    for name in ("train_sft", "train_gen"):
        (tmp_path / f"{name}-00000-of-00001.txt").write_text(name, encoding="utf-8")
    assert values(tmp_path, "train_sft") == [{"text": "train_sft"}]
    with pytest.raises(BurnishError, match="It has 'train_gen', 'train_sft'"):
        values(tmp_path)


def test_tools_with_different_parameters_stay_as_written(tmp_path):
    rows = [{"tools": [{"parameters": {"city": "Oslo", "n": "2"}}]}, {"tools": [{"parameters": {"n": 2}}]}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    assert values(tmp_path / "a.jsonl") == rows
    rows = [{"tools": [{"parameters": {"city": "Oslo"}}]}, {"tools": [{"parameters": {"n": 2}}]}]
    assert values(datasets.Dataset.from_list(rows)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": }\n', r"a.jsonl, line 3: it is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n5\n', "line 2: a row must be an object"),
        ("a.jsonl", '{"text": "”"}\n'.encode() + b'{"text": "\xe9"}', "line 2: it is not UTF-8"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.csv", b"a,b\n1,2,3\n", "line 2: it has 3 cells"),
        ("a.parquet", b"not parquet", "Cannot read"),
        ("a.pdf", b"", "must end in one of"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BurnishError, match=message):
        load_examples(tmp_path / name, "dataset", SFTPreprocessor(tiny.tokenizer(), SFTConfig()), True)


def test_other_bad_sources():
    with pytest.raises(BurnishError, match="no such file"):
        values("missing.jsonl")
    with pytest.raises(BurnishError, match="must be one split"):
        values({"train": ROWS})
