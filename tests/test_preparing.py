"""Preparing many rows: in several processes, with a cache of words, and with plain chats rendered directly."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

import burnish
from burnish.data import workers
from burnish.data.batching import _call
from burnish.data.chat import ChatTemplate
from burnish.data.loading import load_examples
from burnish.data.preference import DPOPreprocessor
from burnish.data.sft import SFTPreprocessor
from burnish.data.word_cache import WordCache
from burnish.utils.fingerprint import fingerprint

import tiny

pytestmark = pytest.mark.skipif(workers.worker_count(2) < 2, reason="needs fork")
MERGES = [("b", "Ġ"), ("Ġ", "Ġ"), ("Ġ", "b"), ("b", "b"), (".", "Ġ"), ("Ċ", "Ġ"), ("1", "1"), ("'", "s")]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(workers, "_SERIAL_ROWS", 5)
    monkeypatch.setattr(workers, "_CHUNK_ROWS", 7)


def prepared(rows, processes, preprocessor=SFTPreprocessor, formatting_func=None, **fields):
    config = burnish.SFTConfig if preprocessor is SFTPreprocessor else burnish.DPOConfig
    options = {"formatting_func": formatting_func} if formatting_func else {}
    args = config("unused", dataset_num_proc=processes, max_length=60, **fields)
    return load_examples(rows, "rows", preprocessor(tiny.tokenizer(), args, **options), True)


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize("preprocessor", [SFTPreprocessor, DPOPreprocessor])
def test_workers_give_the_same_examples_and_counts(preprocessor, is_file, tmp_path):
    rows = [row | {"completion": row["chosen"]} for row in tiny.preference_rows(90)]
    rows[20], rows[41]["prompt"], rows[70]["prompt"] = {"other": 1}, "b" * 99, "<end>"
    if is_file:
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    else:
        rows[55]["unpicklable"] = lambda: None
    source = tmp_path / "rows.jsonl" if is_file else rows
    alone, shared = (prepared(source, processes, preprocessor, skip_bad_rows=True) for processes in (1, 3))
    assert fingerprint(shared.items) == fingerprint(alone.items) and shared.stats == alone.stats
    assert str(shared.stats) == str(alone.stats) and shared.stats.warning_sentences() == alone.stats.warning_sentences()
    assert shared.stats.skipped == 1 and shared.stats.dropped and shared.stats.warnings


def test_the_first_bad_row_is_named():
    rows = [{"text": 5 if index in (30, 33, 80) else "b"} for index in range(90)]
    with pytest.raises(burnish.BurnishError, match="rows, row 31:"):
        prepared(rows, 2)


@pytest.mark.parametrize(("processes", "is_forked"), [(None, False), (2, True)])
def test_a_formatting_func_is_forked_only_on_request(processes, is_forked):
    examples = prepared([{"a": 1}] * 40, processes, formatting_func=lambda row: str(os.getpid())).items
    assert (len({example[0].ids.tobytes() for example in examples}) > 1) == is_forked


def test_a_worker_that_dies_is_reported():
    parent = os.getpid()
    with pytest.raises(burnish.BurnishError, match="has died"):
        prepared([{"a": 1}] * 40, 2, formatting_func=lambda row: "b" if os.getpid() == parent else os._exit(1))


def split_by(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def changed(tokens=(), **parts):
    tokenizer = tiny.tokenizer(adds_bos=True, adds_eos=True, merges=MERGES)
    tokenizer.add_tokens(list(tokens))
    for name, part in parts.items():
        setattr(tokenizer.backend_tokenizer, name, part)
    return tokenizer


CACHED = [changed(), changed([AddedToken("<l>", lstrip=True), "   "], normalizer=normalizers.NFC())]
CACHED.append(
    changed(pre_tokenizer=split_by(r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"))
)
PIECES = ["a", "b", "1", ".", "'s", " ", " ", "\n", "\u00a0", "\u0301", "中", "<end>", "<l>"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join), st.sampled_from(CACHED), st.booleans())
def test_cached_words_give_the_tokenizers_own_ids(text, tokenizer, adds):
    assert WordCache.of(tokenizer) is not None
    assert _call(tokenizer, [text] * 64, adds)[0].tolist() == tokenizer.encode(text, add_special_tokens=adds)


@pytest.mark.parametrize(
    "changes",
    [
        {"tokens": [AddedToken("<r>", rstrip=True)]},
        {"tokens": ["two words"]},
        {"normalizer": normalizers.Strip()},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)},
        {"pre_tokenizer": split_by(r"\w+ ?|\W")},
        {"pre_tokenizer": split_by(r"(?<=bb) b| ?\w+|\W")},
    ],
)
def test_words_are_not_cached_where_a_token_may_span_two(changes):
    assert WordCache.of(changed(**changes)) is None


def test_a_new_token_empties_the_cache():
    tokenizer = changed()
    _call(tokenizer, ["b <x>"] * 64)
    tokenizer.add_tokens(["<x>"])
    assert _call(tokenizer, ["b <x>"] * 64)[0].tolist() == tokenizer.encode("b <x>", add_special_tokens=False)


def test_plain_chats_are_rendered_as_transformers_does(monkeypatch):
    monkeypatch.setattr("burnish.data.plain_chats._CHECKED_CHATS", 1)
    source = "{{ bos_token }}{% set n = namespace(a=0) %}{{ tools is none }}"
    source += "{{ messages | tojson }}{{ add_generation_prompt }}"
    template, chat = ChatTemplate(tokenizer := tiny.tokenizer(source)), tiny.chat("é", "b")
    expected = [
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=flag) for flag in (False, True)
    ]
    assert template.apply(chat) == expected[0]
    tokenizer.apply_chat_template = None
    assert [template.apply(chat), template.apply(chat, add_generation_prompt=True)] == expected
