"""Which tokens of a row are trained. Trained stretches are shown in [brackets]."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish import BurnishError, SFTConfig
from burnish.data.sft import SFTPreprocessor
from burnish.data.stats import DatasetStats

import tiny
from tokenized import bracketed

STRIPS_REASONING = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "<end>{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
MARKED = (
    "{% for m in messages %}{% if m.role == 'user' %}Q:{{ m.content }}{% else %}"
    "A:{% generation %}{{ m.content }}<end>{% endgeneration %}{% endif %}{% endfor %}"
)
SYSTEM_IN_LAST_TURN = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}<start>{{ messages[0].content if loop.last }}"
    "{{ m.content }}:{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
)


def encode(rows, tokenizer=None, formatter=None, **fields):
    stats = DatasetStats("rows")
    preprocessor = SFTPreprocessor(tokenizer or tiny.tokenizer(), SFTConfig(**fields), formatting_func=formatter)
    examples = tiny.encoded(preprocessor, rows, stats)
    stats.report()
    return examples


def shown(row, tokenizer=None, **fields):
    tokenizer = tokenizer or tiny.tokenizer()
    (example,) = encode([row], tokenizer, **fields)
    return bracketed(example, tokenizer)


def test_each_form_of_row():
    assert shown({"text": "hi"}) == "h[i<eos>]"
    assert shown({"text": "hi<eos>"}) == "h[i<eos>]"
    assert shown({"body": "hi"}, dataset_text_field="body") == "h[i<eos>]"
    assert shown({"prompt": "1+1=", "completion": "2"}) == "1+1=[2<eos>]"
    assert shown({"prompt": "1+1=", "completion": "2"}, completion_only_loss=False) == "1[+1=2<eos>]"
    assert shown({"messages": tiny.chat("q", "r")}) == "<start>[user\nq<end>\n<start>assistant\nr<end>\n]"
    row = {"prompt": tiny.chat("q"), "completion": tiny.chat("q", "r")[1:]}
    assert shown(row) == "<start>user\nq<end>\n<start>assistant\n[r<end>\n]"
    assert shown({"q": "hi"}, formatter=lambda row: row["q"] + "!") == "h[i!<eos>]"


def test_sharegpt_rows_are_chats():
    turns = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]
    assert shown({"conversations": turns}) == shown({"messages": tiny.chat("q", "r")})


def test_ready_ids_are_used_as_they_are():
    ids = tiny.tokenizer().encode("wxyz")
    assert shown({"input_ids": ids}) == "w[xyz]"
    assert shown({"input_ids": ids, "labels": [-100, -100, ids[2], -100]}) == "wx[y]z"
    assert shown({"input_ids": ids, "completion_mask": [0, 0, 0, 1]}) == "wxy[z]"
    assert shown({"input_ids": [*ids, 0], "attention_mask": [1, 1, 1, 1, 0]}) == "w[xyz]"


def test_the_end_token_is_trained_when_it_is_also_the_pad_token():
    examples = encode([{"text": "b"}, {"text": "bcdef"}], tiny.tokenizer(pad="<eos>"))
    assert [(sequence.ids[sequence.loss_mask] == 2).sum() for (sequence,) in examples] == [1, 1]


def test_there_is_one_start_token_when_template_and_tokenizer_both_add_it():
    tokenizer = tiny.tokenizer("<bos>" + tiny.CHATML, adds_bos=True)
    chat = tiny.chat("q", "r")
    rendered = tokenizer.apply_chat_template(chat, tokenize=False)
    for row in ({"messages": chat}, {"prompt": chat[:1], "completion": chat[1:]}, {"text": rendered}, {"text": "hi"}):
        assert shown(row, tokenizer).count("<bos>") == 1


def test_there_is_one_end_token_when_the_tokenizer_adds_it():
    assert shown({"prompt": "1=", "completion": "1"}, tiny.tokenizer(adds_eos=True)) == "1=[1<eos>]"


def test_training_starts_at_a_token_merged_across_the_prompts_end():
    assert shown({"prompt": "say ", "completion": "ah"}) == "say[ ah<eos>]"


def test_rows_whose_prompt_fills_max_length_are_dropped_and_counted(capsys):
    rows = [{"prompt": prompt, "completion": "yes"} for prompt in ("b" * 9, "b", "b" * 6)]
    assert len(encode(rows, max_length=8)) == 2
    assert (
        "2 rows kept, 1 truncated, 1 dropped (1 with no token to train within max_length=8)" in capsys.readouterr().err
    )
    with pytest.raises(BurnishError, match=r"No row is left.*max_length=8"):
        encode(rows[:1], max_length=8)


def test_keep_end():
    assert shown({"prompt": "12345", "completion": "6"}, max_length=4, truncation_mode="keep_end") == "45[6<eos>]"


def test_assistant_turns_without_markers():
    text = shown({"messages": tiny.chat("q", "r", "s", "t")}, assistant_only_loss=True)
    turn = "<start>user\n{}<end>\n<start>assistant\n[{}<end>\n]"
    assert text == turn.format("q", "r") + turn.format("s", "t")


def test_assistant_turns_with_markers():
    text = shown({"messages": tiny.chat("q", "r", "s", "t")}, tiny.tokenizer(MARKED), assistant_only_loss=True)
    assert text == "Q:qA:[r<end>]Q:sA:[t<end>]"


def test_each_answer_is_trained_once_when_the_template_strips_earlier_reasoning():
    chat = tiny.chat("q", "x</think>r", "s", "y</think>t")
    first = "<start>user\nq<end><start>assistant\n"
    assert shown({"messages": chat}, tiny.tokenizer(STRIPS_REASONING), assistant_only_loss=True) == (
        f"{first}[x</think>r<end>] | {first}r<end><start>user\ns<end><start>assistant\n[y</think>t<end>]"
    )


def test_no_user_token_is_trained_when_the_template_moves_the_system_message():
    chat = [{"role": "system", "content": "SYS "}, *tiny.chat("q", "r")]
    text = shown({"messages": chat}, tiny.tokenizer(SYSTEM_IN_LAST_TURN), assistant_only_loss=True)
    assert text == "<start>SYS q:[r<end>]"


def test_tools_reach_the_template():
    assert '[{"name": "add"}]' in shown({"messages": tiny.chat("q", "r"), "tools": '[{"name": "add"}]'})


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.text("b aé\n🙂", max_size=6), min_size=2, max_size=6))
def test_the_trained_text_is_the_assistants_and_nothing_else(contents):
    tokenizer = tiny.tokenizer()
    ((sequence,),) = encode([{"messages": tiny.chat(*contents)}], tokenizer, assistant_only_loss=True)
    assert tokenizer.decode(sequence.ids[sequence.loss_mask]) == "".join(f"{text}<end>\n" for text in contents[1::2])


@pytest.mark.parametrize(
    ("strategy", "bins"),
    [("bfd", [[10], [7, 3], [4]]), ("bfd_split", [[10], [7, 3], [4, 3]]), ("wrapped", [[3, 7], [6, 4], [3, 4]])],
)
def test_packing_fills_sequences_to_max_length(strategy, bins):
    rows = [{"input_ids": [9] * length} for length in (3, 13, 7, 4)]
    examples = encode(rows, packing=True, max_length=10, packing_strategy=strategy)
    assert [[len(sequence) for sequence in example] for example in examples] == bins


@pytest.mark.parametrize(
    ("row", "fields", "message"),
    [
        ({"txet": "hi"}, {}, "needs 'text'.*Did you mean 'txet'"),
        ({"text": 5}, {}, "'text' must be text or a list of messages, not a number"),
        ({"text": "\ud83d"}, {}, "surrogate"),
        ({"messages": [{"content": "hi"}]}, {}, "message 1 of 'messages'"),
        ({"messages": [{"role": "user"}]}, {}, "'content' of message 1"),
        ({"messages": []}, {}, "no messages"),
        ({"prompt": "q", "completion": tiny.chat("r")}, {}, "both be text"),
        ({"text": "hi"}, {"assistant_only_loss": True}, "needs chats"),
        ({"text": "hi"}, {"completion_only_loss": True}, "needs a 'prompt'"),
        ({"input_ids": [1, 9999]}, {}, "must lie between"),
        ({"input_ids": [1, 2], "labels": [1]}, {}, "has 1 values"),
        ({"input_ids": ["a"]}, {}, "whole numbers"),
    ],
)
def test_a_bad_row_is_named(row, fields, message):
    with pytest.raises(BurnishError, match=f"rows, row 1: .*{message}"):
        encode([row], **fields)


def test_a_chat_needs_a_template():
    with pytest.raises(BurnishError, match=r"no chat template. Set chat_template_path"):
        encode([{"messages": tiny.chat("q", "r")}], tiny.tokenizer(None))
