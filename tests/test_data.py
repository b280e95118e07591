"""Files as people save them, mixtures, streams, the cache and `burnish data`."""

import csv
import datetime
import gzip
import io
import itertools
import json
import os
import pickle
from collections import Counter
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import datasets
import openpyxl
import pyarrow
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import burnish
from burnish.cli import main
from burnish.data import readers
from burnish.data.cache import _cache_name
from burnish.data.loading import load_examples
from burnish.data.preference import DPOPreprocessor, KTOPreprocessor, RewardPreprocessor
from burnish.data.preprocessor import Preprocessor
from burnish.data.prompts import PromptPreprocessor
from burnish.data.readers import MAX_DEPTH
from burnish.data.rows import MAX_ROW_CHARS
from burnish.data.sft import SFTPreprocessor
from burnish.data.sources import open_source
from burnish.data.splits import Split
from burnish.utils.fingerprint import fingerprint

import runs
import steps
import tiny
from tokenized import TOKENIZER, loaded, texts, tokens

ROWS = [
    {"prompt": 'café, "so"; then', "completion": "007"},
    {"prompt": "two\nlines – “curly”", "completion": "NA"},  # noqa: RUF001
    {"prompt": " 1,5 ", "completion": "TRUE"},
]


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows=ROWS, header=None, **options):
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n"} | options).writerows(
        [header or rows[0], *map(dict.values, rows)]
    )
    return file.getvalue()


def workbook(*records):
    book = openpyxl.Workbook()
    for record in records:
        book.active.append(list(record))
    book.create_sheet("empty")
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet():
    datasets.Dataset.from_list(ROWS).to_parquet(file := io.BytesIO())
    return file.getvalue()


def arrow(open_writer):
    rows = pyarrow.Table.from_pylist(ROWS)
    with open_writer(file := io.BytesIO(), rows.schema) as writer:
        writer.write(rows)
    return file.getvalue()


SHOUTED = [{" Prompt": row["prompt"], "COMPLETION ": row["completion"]} for row in ROWS]
TEXTS = {
    "lines.jsonl": lines(),
    "lines.json": lines(),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False),
    "array.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "indented.json": "\n".join(json.dumps(row, ensure_ascii=False, indent=2) for row in ROWS),
    "shouted.jsonl": lines(SHOUTED),
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(delimiter=";", quoting=csv.QUOTE_ALL).replace('";"', '"; "'),
    "tabs.tsv": table(delimiter="\t"),
    "shouted.csv": table(SHOUTED),
    "title.csv": "Export of March, 2024\n\n" + table(),
    "padded title.csv": "sep=;\nExport;\n;\n" + table(delimiter=";"),
}
SAVINGS = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "blank lines": lambda text: f"\n{text}\n\n".encode(),
    ".gz": lambda text: gzip.compress(text.encode()),
    ".zst": lambda text: pyarrow.compress(text.encode("utf-16"), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_file_gives_the_tokens_of_the_clean_rows_however_it_is_saved(name, tmp_path):
    for how, save in SAVINGS.items():
        path = tmp_path / (name + how * how.startswith("."))
        path.write_bytes(save(TEXTS[name]))
        assert tokens(path) == tokens(ROWS), how


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xlsx", lambda: workbook(ROWS[0], *map(dict.values, ROWS))),
        ("a.xlsx", lambda: workbook(["Title"], [], SHOUTED[0], *map(dict.values, ROWS))),
        ("a.parquet", parquet),
        ("a.parquet.gz", lambda: gzip.compress(parquet())),
        ("a.arrow", lambda: arrow(pyarrow.ipc.new_file)),
        ("a.arrow.zst", lambda: pyarrow.compress(arrow(pyarrow.ipc.new_file), "zstd", asbytes=True)),
        ("a.arrow", lambda: arrow(pyarrow.ipc.new_stream)),
    ],
)
def test_a_binary_file_gives_the_tokens_of_the_clean_rows(name, content, tmp_path):
    (tmp_path / name).write_bytes(content())
    assert tokens(tmp_path / name) == tokens(str(tmp_path / "a.*")) == tokens(tmp_path) == tokens(ROWS)


def test_a_workbooks_cells_are_text_as_typed(tmp_path):
    book = openpyxl.Workbook()
    for value, form in [
        ("text", "General"),
        (42, "General"),
        (0.1, "General"),
        (7, "000"),
        (0.25, "0%"),
        (True, "General"),
    ]:
        book.active.append([value])
        book.active.cell(book.active.max_row, 1).number_format = form
    book.save(tmp_path / "a.xlsx")
    assert [row["text"] for row in tiny.read_rows(tmp_path / "a.xlsx", "rows")] == ["42", "0.1", "007", "25%", "TRUE"]


cells = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n\t",;'), min_size=1).filter(
    str.strip
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.builds(lambda *two: dict(zip(ROWS[0], two, strict=True)), cells, cells), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_any_rows_come_back_as_they_were_written(tmp_path_factory, rows, delimiter):
    folder = tmp_path_factory.mktemp("rows")
    for name, text in [
        ("a.csv", table(rows, delimiter=delimiter)),
        ("a.jsonl", lines(rows)),
        ("a.json", json.dumps(rows)),
    ]:
        (folder / name).write_bytes(text.encode())
        assert [row.values for row in tiny.read_rows(folder / name, "rows")] == rows


def test_an_array_is_read_across_its_windows(tmp_path):
    rows = [{"text": "é\\" * (index % 300), "n": [index, 1.5e10, None, True]} for index in range(3000)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1), encoding="utf-8")
    assert [row.values for row in tiny.read_rows(tmp_path / "a.json", "rows")] == rows


def values(path, encoding=None):
    return [row.values for row in open_source(path, "rows", "train", {"text"}, encoding).rows]


@pytest.mark.parametrize("text", ["[{0}, {0},]", "{{\n{1}\n{{\n{1}"], ids=["array", "indented objects"])
def test_json_values_are_read_as_python_reads_them(text, tmp_path):
    row = r'{"big": 123456789012345678901234567890, "floats": [0.1, 1.0, NaN, -Infinity], "text": "\ud83d\u0041"}'
    (tmp_path / "a.json").write_text(text.format(row, row[1:]), encoding="utf-8")
    assert repr(values(tmp_path / "a.json")) == repr([json.loads(row)] * 2)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.txt"])
def test_the_encoding_setting_reaches_every_text_reader(name, tmp_path, capsys):
    rows = [{"text": "今天天气很好"}]
    text = {"a.jsonl": lines(rows), "a.json": json.dumps(rows, ensure_ascii=False), "a.txt": rows[0]["text"]}
    (tmp_path / name).write_bytes(text.get(name, table(rows)).encode("gbk"))
    assert tokens(tmp_path / name, encoding="GBK") == tokens(rows) and "not UTF-8" not in capsys.readouterr().err
    with pytest.raises(burnish.BurnishError, match=r"line \d: it is not UTF-8 text"):
        loaded(tmp_path / name, encoding="utf8")


@pytest.mark.parametrize("name", ["utf-9", "hex", ""])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(burnish.BurnishError, match=f"encoding cannot be '{name}': it should name a text encoding"):
        burnish.SFTConfig(encoding=name)


def test_a_file_that_is_not_unicode_gets_one_warning_with_the_line(tmp_path, caplog):
    (tmp_path / "a.tsv").write_bytes(b"text\n" + (b"plain " * 200 + b"\n") * 1000 + b"caf\xe9\n")
    assert values(tmp_path / "a.tsv")[-1] == {"text": "café"}
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "not UTF-8 at line 1002, so it is read as Windows-1252" in warning and "set encoding" in warning


def test_a_large_file_is_not_scanned_before_it_is_parsed(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text(lines([{"text": "日本語" * 1000}] * 1000), encoding="utf-8")
    open_bytes, ends = readers.DataFile.open_bytes, []

    @contextmanager
    def recording(file):
        with open_bytes(file) as stream:
            twin = os.dup(stream.fileno())  # it shares the position, and outlives the stream
            yield stream
        ends.append(os.lseek(twin, 0, os.SEEK_CUR))
        os.close(twin)

    monkeypatch.setattr(readers.DataFile, "open_bytes", recording)
    assert values(tmp_path / "a.jsonl") == [{"text": "日本語" * 1000}] * 1000
    assert 1 <= sum(ends) / (tmp_path / "a.jsonl").stat().st_size < 1.2


def test_the_csv_field_limit_is_the_callers_whenever_the_caller_runs(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "a.csv").write_text("text\n" + ("a" * (limit + 1) + "\n") * 12 + '"never closed', encoding="utf-8")
    limits = []
    with pytest.raises(burnish.BurnishError, match="line 14: it is not valid CSV"):
        for _ in open_source(tmp_path / "a.csv", "rows", "train", {"text"}).rows:
            limits.append(csv.field_size_limit())
    assert limits == [limit] * 12 and csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", lambda: b"text\n\xef\xf0\xe8\xe2\xe5\xf2\n", "line 2: it is not UTF-8 text, nor Windows-1252"),
        ("a.txt", lambda: b"a line of plain words\n" * 9 + b"\0\n", "line 10: .*it holds zero bytes"),
        ("a.csv", lambda: b'text\nfine\n"never closed\nmore\n', "line 3: it is not valid CSV"),
        ("a.jsonl", lambda: b'{"Text": "a", "TEXT": "b"}', "line 1: two of its columns are named 'text'"),
        ("a.json", lambda: b'[\n{"text": "a"},\n{"text": oops}\n]', "line 3: it is not valid JSON"),
        ("a.json", lambda: b'[{"text": "a"}', "array's end is missing"),
        ("a.json", lambda: b'[{"text": "a"}\n{"text": "b"}]', "line 2: .*a comma or"),
        ("a.json", lambda: b'[{"text": "a"}]\n\n[]', "more after the array's end"),
        ("a.json", lambda: b'[\n{"text":\n"a"},\n5]', "line 4, row 2: a row must be an object"),
        ("a.txt", lambda: "é".encode() + b"\n" * 2**20 + b"\xe9\n", "line 1048577: it is not UTF-8 text"),
        (
            "a.jsonl",
            lambda: b'{"text": "a", "x": ' + b"[" * MAX_DEPTH + b"]" * MAX_DEPTH + b"}",
            "the limit is 100 levels",
        ),
        ("a.jsonl.gz", lambda: gzip.compress(b"a" * (MAX_ROW_CHARS + 5), 1), "line 1: it is longer than 32,000,000"),
        ("a.jsonl.gz", lambda: gzip.compress(lines().encode())[:-20], "Cannot read"),
        ("a.xlsx", lambda: b"not a workbook", "as an Excel workbook"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content())
    with pytest.raises(burnish.BurnishError, match=message):
        loaded(tmp_path / name)


def test_bad_rows_can_be_skipped_and_are_listed(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{broken\n{"txet": "b"}\n{"text": "c"}', encoding="utf-8")
    assert texts(loaded(tmp_path / "a.jsonl", skip_bad_rows=True).items) == ["a", "c"]
    said = capsys.readouterr().err
    assert "line 2: it is not valid JSON" in said and "line 3: it needs" in said and "2 bad and skipped" in said


def test_each_row_of_a_table_has_its_own_form(tmp_path):
    chat = json.dumps(tiny.chat("q", "a"))
    rows = [dict(zip(("text", "prompt", "completion", "messages"), cells, strict=True)) for cells in
            [("t", "", "", ""), ("", "p", "c", ""), ("", "", "", chat)]]  # fmt: skip
    (tmp_path / "a.csv").write_text(table(rows), encoding="utf-8")
    expected = [{"text": "t"}, {"prompt": "p", "completion": "c"}, {"messages": tiny.chat("q", "a")}]
    assert tokens(tmp_path / "a.csv") == tokens(expected)


def test_data_files_under_a_builders_name_stay_text(tmp_path):
    (tmp_path / "a.csv").write_text(table(delimiter=";"), encoding="utf-8")
    assert tokens(Split("csv", data_files={"train": str(tmp_path / "*.csv")})) == tokens(ROWS)


@pytest.fixture
def two_files(tmp_path):
    for name, count in (("a", 8), ("b", 2)):
        (tmp_path / f"{name}.txt").write_text("".join(f"{name}{index}\n" for index in range(count)), encoding="utf-8")
    return str(tmp_path / "a.txt"), str(tmp_path / "b.txt")


def test_datasets_mix_by_weight_and_held_out_rows_never_repeat_into_training(two_files):
    assert Counter(text[0] for text in texts(loaded(list(two_files)).items)) == {"a": 8, "b": 2}
    assert Counter(text[0] for text in texts(loaded(dict(zip(two_files, (2, 1), strict=True))).items)) == {
        "a": 8,
        "b": 4,
    }
    split = loaded(dict.fromkeys(two_files, 1), eval_fraction=0.25)
    assert (
        len(split.held_out) == 3 and len(split.items) == 12 and not set(texts(split.held_out)) & set(texts(split.items))
    )


def test_a_yaml_file_with_datasets_env_and_a_rate_that_reads_as_text(two_files, llama, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RECIPE", "")
    (tmp_path / "run.yaml").write_text(
        f"model_name_or_path: {llama}\noutput_dir: {tmp_path / 'out'}\nlearning_rate: 2e-5\nuse_cpu: true\n"
        "env:\n  RECIPE: one\ntest_split_size: 0.1\n"
        f"datasets:\n- path: {two_files[0]}\n  fraction: 3\n- path: {two_files[1]}\n  fraction: 1\n",
        encoding="utf-8",
    )
    assert main(["sft", "--config", str(tmp_path / "run.yaml")]) == 0 and os.environ["RECIPE"] == "one"
    said = capsys.readouterr().err
    assert "an epoch has 3 from a.txt, 1 from b.txt" in said and "eval_loss" in said


@pytest.mark.parametrize("packing", [False, True])
def test_an_endless_stream_trains_and_resumes_into_a_longer_run(packing, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.data.streams.WINDOW", 64)

    def train(folder, count, resume=None):
        stream = ({"text": tiny.words(5 + index % 9, index)} for index in itertools.count())
        fields = {"max_steps": count, "batch_size": 20 if not packing else 10, "lr_scheduler_type": "constant"}
        fields |= {"packing": packing, "max_length": 24, "save_strategy": "steps", "save_steps": 2}
        trainer = steps.make("SFT", tiny.model(), folder, stream, fields)
        trainer.train(resume)
        return runs.weights(trainer)

    train(tmp_path / "twice", 2)
    torch.testing.assert_close(train(tmp_path / "twice", 4, True), train(tmp_path / "once", 4), rtol=0, atol=0)


def test_a_stream_needs_max_steps():
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    assert tokens(stream, max_steps=5) == tokens(ROWS)
    with pytest.raises(burnish.BurnishError, match="Set max_steps"):
        loaded(stream)


@pytest.mark.parametrize("keep_columns", [False, True])
def test_an_endless_evaluation_stream_is_refused_before_it_is_tokenized(keep_columns, monkeypatch):
    preprocessor = SFTPreprocessor(TOKENIZER, burnish.SFTConfig(), keep_columns)
    monkeypatch.setattr("burnish.data.loading.MAX_EVAL_STREAM_ROWS", 1500)
    finite = load_examples(({"text": str(index)} for index in range(1500)), "eval_dataset", preprocessor, False)
    assert texts(finite.items) == list(map(str, range(1500)))
    monkeypatch.delattr(Preprocessor, "_try_encode")
    with pytest.raises(burnish.BurnishError, match="eval_dataset is a stream of more than 1,500 rows"):
        load_examples(itertools.repeat({"text": "a"}), "eval_dataset", preprocessor, False)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("burnish.data.cache._MIN_CACHED_ROWS", 2)
    return tmp_path / "cache"


class Planted:
    def __reduce__(self):
        return Path.touch, (Path(os.environ["BURNISH_CACHE"], "ran"),)


def plant(path):
    """Replace a cache file with a well-formed one, checksum included, whose pickle would run code."""
    path.unlink()
    rows = pyarrow.table({"entry": [pickle.dumps(Planted())]})
    with pyarrow.ipc.new_file(file := io.BytesIO(), rows.schema) as writer:
        writer.write(rows)
    path.with_name(_cache_name(path.name.split("-")[1], file)).write_bytes(file.getvalue())


def test_the_cache_is_used_until_anything_changes_and_never_runs_code(cache, tmp_path, monkeypatch):
    encode, calls, path = SFTPreprocessor.encode, [], tmp_path / "a.jsonl"
    monkeypatch.setattr(SFTPreprocessor, "encode", lambda *inputs: calls.append(1) or encode(*inputs))

    def is_cached(**options):
        calls.clear()
        assert tokens(path, **options)
        return not calls

    path.write_text(lines(), encoding="utf-8")
    assert [is_cached(), is_cached(), is_cached(learning_rate=1)] == [False, True, True]
    assert tokens(path) == tokens(ROWS)
    (file,) = cache.iterdir()
    intact, ids = file.read_bytes(), loaded(path).items[1][0].ids.tobytes()
    for damaged in (b"", intact[:-9], intact.replace(ids, bytes(len(ids)))):
        file.write_bytes(damaged)
        assert [is_cached(), is_cached()] == [False, True]
    plant(file)
    assert not is_cached() and not (cache / "ran").exists()
    assert not is_cached(max_length=30) and not is_cached(tokenizer=tiny.tokenizer(adds_bos=True))
    assert not is_cached(encoding="latin-1")
    path.write_text(lines(ROWS[::-1]), encoding="utf-8")
    assert not is_cached()


@pytest.mark.parametrize("zone", [None, datetime.UTC], ids=["cached", "not plain data"])
def test_reward_columns_keep_their_types(zone, cache):
    columns = {"cost": Decimal("1.50"), "day": datetime.date(2024, 3, 1), "blob": b"\0", "tests": [{"weight": 1.0}]}
    columns |= {"when": datetime.datetime(2024, 3, 1, tzinfo=zone), "code": "007", "is_hard": True}
    dataset = datasets.Dataset.from_list([{"prompt": "q", "id": index} | columns for index in range(512)])
    for _ in range(2):
        prompts = loaded(dataset, PromptPreprocessor, burnish.GRPOConfig).items
        assert repr([prompt.row.values for prompt in prompts]) == repr(dataset.to_list())
        assert len(list(cache.iterdir())) == (zone is None)


@pytest.fixture
def inspect(tmp_path, capsys):
    tiny.save(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()

    def run(job, rows, *flags):
        (tmp_path / "a.jsonl").write_text(lines(rows), encoding="utf-8")
        places = ["--model_name_or_path", str(tmp_path / "model"), "--dataset_name", str(tmp_path / "a.jsonl")]
        assert main(["data", job, *places, *flags]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in flags else out

    return run


def test_data_shows_what_is_trained_with_control_characters_spelt_out(inspect):
    out = inspect("sft", [{"prompt": "a\x1b[2J\u200b\tb:", "completion": "c"}])
    assert r"a\x1b[2J\u200b\tb:[[c<eos>]]" in out and "\x1b" not in out and "Warning" not in out


def test_data_counts_cuts_duplicates_and_overlap(inspect, tmp_path):
    rows = [{"prompt": "ask:", "completion": "x" * 20}] * 2 + [{"prompt": "new:", "completion": "y" * 9}]
    (tmp_path / "held.jsonl").write_text(lines([rows[0], {"prompt": "new:", "completion": "z"}]), encoding="utf-8")
    report = inspect("sft", rows, "--max_length", "10", "--eval_dataset_name", str(tmp_path / "held.jsonl"), "--json")
    assert (report["truncated_rows"], report["truncated_tokens"], report["duplicates"]) == (3, 34, 1)
    assert report["overlap"] == {"eval_dataset": {"rows": 2, "also_trained": 1, "same_prompt": 2}}
    assert report["lengths"]["histogram"] == [{"from": 10, "to": 10, "count": 3}]
    assert "An end token is never trained" in report["warnings"][0]


@pytest.mark.parametrize("job", ["dpo", "kto", "reward", "grpo", "rloo", "online-dpo", "distill"])
def test_data_takes_every_job(job, inspect):
    assert tiny.preference_rows()[0]["prompt"] in inspect(job, tiny.preference_rows(), "--num_rows", "16")


@pytest.mark.parametrize(
    ("preprocessor_class", "args", "row"),
    [
        (SFTPreprocessor, burnish.SFTConfig(max_length=9), {"Question": "q", "answer": "a"} | {"text": "q a"}),
        (SFTPreprocessor, burnish.SFTConfig(assistant_only_loss=True), {"messages": tiny.chat(*"qaqb")}),
        (
            SFTPreprocessor,
            burnish.SFTConfig(packing=True, packing_strategy="wrapped", max_length=4),
            {"input_ids": [9] * 7},
        ),
        (DPOPreprocessor, burnish.DPOConfig(max_length=4), {"prompt": "q", "chosen": "bbbb", "rejected": "c"}),
        (KTOPreprocessor, burnish.KTOConfig(), {"prompt": "q", "completion": "b", "label": "true"}),
        (RewardPreprocessor, burnish.RewardConfig(), {"chosen": "b", "rejected": "c"}),
        (PromptPreprocessor, burnish.GRPOConfig(), {"prompt": "q"}),
    ],
)
def test_keep_columns_attaches_the_source_row_to_every_sequence(preprocessor_class, args, row, tmp_path):
    rows = [row | {"id": index} for index in range(3)]
    (tmp_path / "a.jsonl").write_text(lines(rows), encoding="utf-8")
    for dataset in (rows, datasets.Dataset.from_list(rows), tmp_path / "a.jsonl"):
        preprocessor = preprocessor_class(TOKENIZER, args, True)
        examples = load_examples(dataset, "rows", preprocessor, True).items
        parts = [
            getattr(example, "sequences", None) or preprocessor.sequences(example).values() for example in examples
        ]
        columns = [sequence.columns for sequences in parts for sequence in sequences]
        assert all(row in rows for row in columns) and all(row in columns for row in rows)
        plain = load_examples(dataset, "rows", preprocessor_class(TOKENIZER, args), True).items
        assert fingerprint(list(examples)) == fingerprint(list(plain))


@pytest.mark.parametrize(("header", "second"), [("prompt, completion", "4"), ("prompt,completion", " 4")])
def test_quoted_cells_do_not_hide_the_spaces_after_separators(header, second, tmp_path):
    (path := tmp_path / "rows.csv").write_text(f'{header}\n"1,000 or 2","Yes, ""2"""\n2+2?, 4\n', encoding="utf-8")
    assert [row["completion"] for row in tiny.read_rows(str(path), "rows")] == ['Yes, "2"', second]
