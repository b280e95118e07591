"""The layouts of rows in common use."""

import json

import pytest

import burnish
from burnish.data.preference import DPOPreprocessor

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
    ],
    ids=range(12),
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
