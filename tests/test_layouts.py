"""The layouts of rows in common use."""

import csv
import json

import pytest

import burnish
from burnish.data.preference import DPOPreprocessor, KTOPreprocessor
from burnish.utils.fingerprint import fingerprint

import tiny
from tokenized import loaded, tokens

ASKED = {"prompt": tiny.chat("q"), "completion": tiny.chat("q", "a")[1:]}
CALL = {"name": "f", "arguments": {"x": 1}}


def calling(call):
    return {
        "messages": [*tiny.chat("q"), {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}]
    }


@pytest.mark.parametrize(
    ("row", "usual", "fields"),
    [
        ({"question": "q", "answer": "a"}, ASKED, {}),
        ({"instruction": "q", "input": "", "output": "a"}, ASKED, {}),
        ({"instruction": "do", "input": "this", "output": "a"}, ASKED | {"prompt": tiny.chat("do\n\nthis")}, {}),
        ({"question": "q", "answer": "a"}, {"prompt": "q\n\n", "completion": "a"}, {"tokenizer": tiny.tokenizer(None)}),
        ({"Ask": "q", "reply": "a"}, {"prompt": "q", "completion": "a"}, {"columns": "prompt=ask, completion=reply"}),
        (
            {"system": "s", "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            {"messages": [{"role": "system", "content": "s"}, *tiny.chat("q", "a")]},
            {},
        ),
        ({"instruction": "q", "input": float("nan"), "output": "a"}, ASKED, {}),
        ({"question": "this", "context": "do", "answer": "a"}, ASKED | {"prompt": tiny.chat("do\n\nthis")}, {}),
        ({"messages": [{"role": "developer", "content": "s"}]}, {"messages": [{"role": "system", "content": "s"}]}, {}),
        (calling(CALL | {"arguments": '{"x": 1}'}), calling(CALL), {}),
        ({"conversations": [*tiny.chat("q"), {"from": "function_call", "value": json.dumps(CALL)}]}, calling(CALL), {}),
        (
            {
                "messages": [
                    message | {"weight": index // 2} if index % 2 else message
                    for index, message in enumerate(tiny.chat(*"qaqb"))
                ]
            },
            {"prompt": tiny.chat(*"qaq"), "completion": tiny.chat(*"qb")[1:]},
            {},
        ),
        ({"question": "q", "context": ["x", "y"], "answer": "a"}, ASKED | {"prompt": tiny.chat("x\n\ny\n\nq")}, {}),
        ({"instruction": "q", "input": {"x": 1}, "output": "a"}, ASKED | {"prompt": tiny.chat('q\n\n{"x": 1}')}, {}),
        (ASKED | {"system": [{"type": "text", "text": "s"}]}, ASKED | {"system": "s"}, {}),
        ({"conversations": tiny.chat("q", "a"), "text": "hi"}, {"text": "hi"}, {"dataset_text_field": "text"}),
        ({"messages": tiny.chat([{"type": "text", "value": "q"}], "a")}, {"messages": tiny.chat("q", "a")}, {}),
        ({name: json.dumps(chat) for name, chat in ASKED.items()}, ASKED, {}),
        ({name: str(chat) for name, chat in ASKED.items()}, ASKED, {}),
    ],
    ids=range(19),
)
def test_a_layout_gives_the_tokens_of_the_usual_one(row, usual, fields):
    assert tokens([row], **fields) == tokens([usual], **fields | {"columns": None})


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "q"}]}
        | {"chosen": {"from": "gpt", "value": "a"}, "rejected": {"from": "gpt", "value": "b"}},
        {"question": "q", "chosen": "a", "rejected": "b"},
        {"system": "", "input": "q", "chosen": "a", "rejected": "b"},
    ],
)
def test_layouts_of_pairs(row):
    usual, options = {"chosen": tiny.chat("q", "a"), "rejected": tiny.chat("q", "b")}, {"config": burnish.DPOConfig}
    assert tokens([row], preprocessor=DPOPreprocessor, **options) == tokens(
        [usual], preprocessor=DPOPreprocessor, **options
    )


@pytest.mark.parametrize("label", [{"label": True}, {"kto_tag": "true"}])
def test_a_labelled_chat_is_judged_by_its_last_answer(label):
    options = {"preprocessor": KTOPreprocessor, "config": burnish.KTOConfig}
    other = {"prompt": tiny.chat("r"), "completion": tiny.chat("r", "b")[1:], "label": False}
    read = loaded([{"messages": tiny.chat("q", "a")} | label, other], **options).items
    assert fingerprint(read) == fingerprint(loaded([ASKED | {"label": True}, other], **options).items)


def test_chats_in_the_cells_of_a_table_are_parsed(tmp_path):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([ASKED, map(json.dumps, ASKED.values())])
    assert tokens(tmp_path / "rows.csv") == tokens([ASKED])


USUAL_ROLES = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}<end>{% endfor %}"


@pytest.mark.parametrize(
    ("row", "fields", "message"),
    [
        (calling(CALL), {"tokenizer": tiny.tokenizer(USUAL_ROLES)}, "leaves out its tool_calls"),
        ({"messages": [{"role": "critic", "content": "no"}]}, {"tokenizer": tiny.tokenizer(USUAL_ROLES)}, "'critic'"),
        ({"question": "q", "answer": "a", "text": "passage"}, {}, "Choose with --columns"),
        ({"prompt": "p", "completion": "c", "fixed": "f"}, {"columns": "completion=fixd"}, "Did you mean 'fixed'"),
    ],
    ids=range(4),
)
def test_nothing_is_left_out_unsaid(row, fields, message):
    with pytest.raises(burnish.BurnishError, match=message):
        loaded([row], **fields)


def test_a_template_gets_text_in_the_form_that_it_reads():
    parts = USUAL_ROLES.replace("m.content", "m.content[0].text")
    assert tokens([ASKED], tokenizer=tiny.tokenizer(parts)) == tokens([ASKED], tokenizer=tiny.tokenizer(USUAL_ROLES))
