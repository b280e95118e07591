"""Files that are easy to misread: each gives the rows that were meant, or a message with the cause."""

import bz2
import csv
import io
import json
import lzma
import re
import sys
import zipfile

import openpyxl
import pandas
import pyarrow
import pytest

from burnish import BurnishError, diff
from burnish.data.formats import RowFormats
from burnish.data.sources import open_source

import tiny

ROWS = [{"prompt": f"café {index}?", "completion": str(index * 7)} for index in range(12)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
FRAME = pandas.DataFrame(ROWS)


def rows_of(path):
    """A bad row is given as its error message."""
    source = open_source(path, "rows", "train", RowFormats(None, "text", False).names)
    return [row.values if row.fault is None else str(row.error(row.fault)) for row in source.rows]


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return rows_of(tmp_path / name)

    return read


def pairs(*cells):
    return [{"prompt": prompt, "completion": answer} for prompt, answer in zip(cells[::2], cells[1::2], strict=True)]


@pytest.mark.parametrize(
    ("first", "strays"),
    [("Hi 🙂", 1), ("Hi 🙂", 500), ("é", 30), ("日本語", 1), ("Grüße aus Köln " * 50, 3)],
    ids=range(5),
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_stray_bytes_do_not_turn_utf8_into_windows_1252(first, strays, name, read):
    with pytest.raises(BurnishError, match="line 2: it is not UTF-8 text"):
        read(name, f'{{"text": "{first}"}}\n'.encode() + b'{"text": "it\x92s fine"}\n' * strays)


def test_one_windows_1252_byte_in_a_large_file(read):
    content = b"it\x92s\n" + b"a" * 2**21 + b"\n"
    assert read("a.txt", content)[0] == {"text": "it\u2019s"}
    with pytest.raises(BurnishError, match="line 1: it is not UTF-8 text"):
        read("a.txt", content + "🙂".encode())


def test_windows_1252_that_is_valid_utf8_in_places_is_still_read(read):
    lines = ["Das Haus ist „groß“, sagte er.", *["Die Bäume blühen schön, und die Vögel zwitschern."] * 5]
    assert read("a.txt", "\r\n".join(lines).encode("cp1252")) == [{"text": line} for line in lines]


@pytest.mark.parametrize(
    "cells",
    [
        ("Greet:", '"Hello', "Height:", '6 ft 2"'),
        ("Greet:", '"Hello', "Plain:", "words", "Height:", '6 ft 2"'),
        ('"Who', "me", 'Size 5"', "yes"),
        ("Quote:", '"To be"', "Say:", 'a "b" c'),
        ("Quote:", '"To be" he said', "Say:", "b"),
    ],
)
@pytest.mark.parametrize("title", ["", "Export\n\n"])
def test_quotation_marks_in_a_plain_tsv_are_text(cells, title, read, caplog):
    lines = ["prompt\tcompletion", *("\t".join(row.values()) for row in pairs(*cells))]
    assert read("a.tsv", title + "\n".join(lines)) == pairs(*cells)
    assert f"line {2 + title.count(chr(10))}: quotation marks are read as text" in caplog.text


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("answer", ['say "hi"', "two\nlines", "a\tb", "if x:\n\treturn 1\nelse: 2"])
def test_a_quoted_tsv_is_unquoted_without_a_word(answer, quoting, read, caplog):
    csv.writer(file := io.StringIO(), delimiter="\t", quoting=quoting).writerows([ROWS[0], ("q", answer), ("r", "s")])
    assert read("a.tsv", file.getvalue()) == pairs("q", answer, "r", "s") and not caplog.records


def test_quotation_marks_that_may_be_text_are_not_dropped_in_silence(read, caplog):
    assert read("a.tsv", 'prompt\tcompletion\nGreet:\t"Hello"\n') == pairs("Greet:", "Hello")
    assert "line 2: the quotation marks around a cell are left out" in caplog.text
    assert len(read("a.tsv", 'prompt\tcompletion\tnote\nGreet:\t"Hello\nHeight:\t6 ft 2"\ttall\n')) == 1
    assert "line 2: a quotation mark joins the next line to this row" in caplog.text


@pytest.mark.parametrize(
    "appended",
    [
        "prompt,completion\nc,d\n",
        "\ufeffprompt,completion\r\nc,d\r\n",
        '\ufeff"prompt","completion"\n"c","d"\n',
        "Prompt, COMPLETION,\nc,d,\n",
        "completion,prompt\nd,c\n",
    ],
)
def test_the_header_of_an_appended_table_is_not_a_row(appended, read, caplog):
    assert read("a.csv", "prompt,completion\nprompt,b\n" + appended) == pairs("prompt", "b", "c", "d")
    assert "line 3 repeats the header" in caplog.text


def test_an_appended_table_may_have_other_unused_columns(read):
    rows = read("a.csv", "id,prompt,completion\n1,a,b\nprompt,completion,source\nc,d,web\nprompt,completion\ne,f\n")
    assert rows == [pairs("a", "b")[0] | {"id": "1"}, pairs("c", "d")[0] | {"source": "web"}, *pairs("e", "f")]
    assert read("a.csv", "id,text\n1,text\n") == [{"id": "1", "text": "text"}]


@pytest.mark.parametrize("delimiter", ";|")
def test_the_delimiter_of_a_very_wide_table(delimiter, read):
    header = [*(f"column {index}" for index in range(8000)), "text"]
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([header, range(8001)])
    assert read("a.csv", file.getvalue())[0]["text"] == "8000"


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl.gz", "a.parquet", "a.xlsx"])
def test_a_git_lfs_pointer_is_not_data(name, read):
    with pytest.raises(BurnishError, match="git lfs pull"):
        read(name, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")


def test_other_ways_to_save_a_table(read):
    assert read("a.txt", FRAME.to_csv(sep="\t", index=False).encode("utf-16")) == ROWS  # Excel's "Unicode Text"
    assert read("a.csv", FRAME.to_csv(sep="|", index=False)) == read("a.csv", FRAME.to_csv()) == ROWS
    assert read("a.csv", "text\na|b\n") == read("a.txt", "\ufeff\n\ufeffa|b\n") == [{"text": "a|b"}]


def test_a_wide_table_takes_linear_work(read):
    def count_calls(width):
        names, calls = [*map(str, range(width)), "text"], []
        sys.setprofile(lambda frame, event, function: calls.append(getattr(function, "__name__", "")))
        try:
            assert len(read("a.csv", ",".join(names) + "\n" + "a," * width + "b\n")[0]) == width + 1
        finally:
            sys.setprofile(None)
        return len(calls) + width * (calls.count("count") + calls.count("index"))  # These two scan a list.

    assert count_calls(2000) < 5 * count_calls(500)
    with pytest.raises(BurnishError, match="100,001 columns, and the limit is 100,000"):
        read("a.csv", "text" + "," * 100_000 + "\na\n")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", [None, "index", "split", "records", "table"])
@pytest.mark.parametrize("index", [range(12), [f"id-{number}" for number in range(12)]], ids=["numbers", "names"])
def test_pandas_json(orient, index, indent, read):
    rows = read("a.json", FRAME.set_axis(index).to_json(orient=orient, indent=indent))
    assert [{name: row[name] for name in ROWS[0]} for row in rows] == ROWS


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"data": ROWS}),
        json.dumps({"version": 1, "authors": [{"name": "me"}], "examples": ROWS}, indent=1),
        '{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}\n",
        json.dumps(FRAME.to_dict("list")),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_one_object_that_holds_the_rows(text, name, read):
    assert read(name, text) == ROWS


@pytest.mark.parametrize(
    "row",
    [
        {"messages": tiny.chat("q", "a")},
        {"dialog": tiny.chat("q", "a")},
        {"prompt": tiny.chat("q"), "completion": tiny.chat("q", "a")[1:]},
        {"chosen": {"from": "gpt", "value": "a"}, "rejected": {"from": "gpt", "value": "b"}},
        {"input_ids": [5, 6], "labels": [5, 6]},
        {"prompt": "q", "tests": [{"input": "1"}]},
    ],
)
def test_a_file_of_one_row_is_not_taken_for_a_table(row, read):
    assert read("a.jsonl", json.dumps(row)) == read("a.json", json.dumps(row, indent=1)) == [row]


def test_a_table_in_one_object_has_its_own_limit(read, monkeypatch):
    monkeypatch.setattr("burnish.data.json_files.MAX_ROW_CHARS", 1000)
    monkeypatch.setattr("burnish.data.json_files._MAX_TABLE_CHARS", 200_000)
    assert read("a.json", json.dumps({"data": ROWS * 300})) == ROWS * 300
    with pytest.raises(BurnishError, match="Save its rows as JSON Lines"):
        read("a.json", json.dumps({"data": ROWS * 900}))
    with pytest.raises(BurnishError, match="has rows under 'train' and 'test'"):
        read("a.json", json.dumps({"train": ROWS, "test": ROWS}))
    with pytest.raises(BurnishError, match="line 3: it is not valid JSON"):
        read("a.json", '{"data": [\n{"text": "a"},\n{"text": b}\n]}')


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("bz2", bz2.compress), ("xz", lzma.compress), ("lz4", lambda data: pyarrow.compress(data, "lz4", asbytes=True))],
)
def test_compressed_files_in_a_folder(suffix, compress, read, tmp_path):
    assert read(f"b.jsonl.{suffix}", compress(LINES) * 2) == ROWS * 2
    assert not read(f"empty.jsonl.{suffix}", compress(b""))
    assert read("a.jsonl", LINES) * 3 == rows_of(tmp_path)
    with pytest.raises(BurnishError, match="Cannot read"):
        read(f"b.jsonl.{suffix}", compress(LINES)[:-20])


def test_a_folder_names_the_files_that_it_cannot_read(read, tmp_path, caplog):
    for name in ("b.xls", "c.jsonl.zip", "README.md", "cat.png", "~$a.xlsx"):
        (tmp_path / name).write_bytes(b"other")
    (tmp_path / "moved.jsonl").symlink_to("nowhere")
    assert read("a.jsonl", LINES) == rows_of(tmp_path) == ROWS
    assert "left out b.xls, c.jsonl.zip, moved.jsonl." in caplog.text


def test_a_folder_skips_a_readme_but_not_data_of_such_a_name(read, tmp_path, caplog):
    for name in ("README.txt", "LICENSE", "requirements.txt", "dataset_info.json"):
        (tmp_path / name).write_bytes(b"other")
    assert read("requirements.jsonl", LINES) == rows_of(tmp_path) == ROWS and not caplog.records


def workbook(*records, merge=(), edits=()):
    """`edits` are regular expressions and their replacements in the XML, which make it another program's."""
    book = openpyxl.Workbook()
    for record in records:
        book.active.append(record)
    for cells in merge:
        book.active.merge_cells(cells)
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(edited := io.BytesIO(), "w") as target:
        for name in source.namelist():
            content = source.read(name)
            for pattern, replacement in edits:
                content = re.sub(pattern, replacement, content)
            target.writestr(name, content)
    return edited.getvalue()


NO_VALUE, CALCULATED = rb"</f><v ?/>|</f><v></v>", (b' fullCalcOnLoad="1"', b"")


@pytest.mark.parametrize(
    ("edits", "answer"),
    [
        ([], None),
        ([(NO_VALUE, b"</f><v>0</v>")], None),  # XlsxWriter's placeholder
        ([(NO_VALUE, b"</f><v>0</v>"), CALCULATED], "0"),
        ([(NO_VALUE, b"</f><v>6</v>")], "6"),
        ([(b'<c r="B3"', b'<c r="B3" t="str"'), CALCULATED], ""),
    ],
)
def test_a_formula_needs_a_stored_value(edits, answer, read):
    zero, row = read("a.xlsx", workbook(list(ROWS[0]), ["none", 0], ["sum", "=SUM(A1:A3)"], edits=edits))
    assert [zero] == pairs("none", "0")
    assert "row 3: the formula in B3 has no stored value" in row if answer is None else [row] == pairs("sum", answer)


def test_a_formula_in_a_column_that_is_not_trained_gets_a_warning(read, caplog):
    rows = read("a.xlsx", workbook(["text", "length"], ["a", "=LEN(A2)"], ["b", "=LEN(A3)"], [None, "=LEN(A4)"]))
    assert rows == [{"text": "a", "length": ""}, {"text": "b", "length": ""}]
    assert caplog.text.count("has no stored value") == 1


def test_a_cell_that_is_merged_over_rows_belongs_to_each(read):
    records = [["Title"], ["completion", "prompt"], ["a", "q"], ["b"], ["c"]]
    assert read("a.xlsx", workbook(*records, merge=["A1:B1", "B3:B4"])) == pairs("q", "a", "q", "b", "", "c")


def test_a_workbook_past_the_limits_is_refused(read, monkeypatch):
    monkeypatch.setattr("burnish.data.workbooks._MAX_ROWS", 1000)
    with pytest.raises(BurnishError, match="more than 1,000 rows"):
        read("a.xlsx", workbook(["text"], ["a"], edits=[(b'<row r="2"', b'<row r="1000000000000"')]))
    monkeypatch.setattr("burnish.data.workbooks._MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(BurnishError, match="the limit for a workbook"):
        read("a.xlsx", workbook(["text"], ["a"]))


def test_diff_reads_its_datasets_in_the_given_encoding(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.tools.charts._data_url", lambda axes: "data:,")
    (path := tmp_path / "a.csv").write_bytes("prompt,completion\n今天天气,很好\n".encode("gbk"))
    other = tiny.save(tmp_path / "other", seed=1)
    result = diff(llama, other, path, tmp_path / "out", control=path, encoding="gbk", use_cpu=True)
    assert result["samples"][0]["prompt"] == "今天天气" and result["control"]
