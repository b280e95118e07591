"""Nothing is lost in rendering, on small templates that behave like real ones. Trained stretches are in [brackets]."""

import json
from copy import deepcopy

import datasets
import pytest
import torch
from tokenizers import AddedToken

import burnish
from burnish.data.chat import stop_token_ids
from burnish.data.contexts import ContextPreprocessor
from burnish.data.preference import DPOPreprocessor, KTOPreprocessor, RewardPreprocessor
from burnish.data.prompts import PromptPreprocessor

import tiny
from chats import ARGUMENTS, RESULT, SYSTEM, TOOL, WRAPPED_TOOL, answer, asked, call, user
from tokenized import bracketed, loaded, tokens

# Reasoning has a channel, and is dropped once an answer or a question follows. Only a first system message counts.
CHANNELS = (
    "{% for m in messages %}{% set answered = messages[loop.index:] | rejectattr('role', 'eq', 'tool')"
    " | rejectattr('tool_calls', 'defined') | list %}"
    "{% if m.role == 'assistant' %}"
    "{% if m.thinking and not answered %}<start>A<ch>think:{{ m.thinking }}<end>{% endif %}"
    "{% if m.tool_calls %}<start>A to={{ m.tool_calls[0].function.values() | join }}<call>"
    "{% else %}<start>A<ch>final:{{ m.content }}{{ '<eos>' if loop.last else '<end>' }}{% endif %}"
    "{% elif m.role != 'system' or loop.first %}<start>{{ m.role }}:{{ m.content }}<end>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<start>A{% endif %}"
)
# Its prompt opens the reasoning, it strips that from every answer, and it writes calls only without a content.
PREFILLS = (
    "{% for m in messages %}{% if m.role == 'user' %}<start>{{ m.content }}"
    "{% elif m.content is none %}<ch><call>{{ m.tool_calls[0].function.name }}"
    "{{ m.tool_calls[0].function.arguments | tojson }}<end>"
    "{% else %}<ch>{{ m.content.split('</think>')[-1] }}<end>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<ch><think>\n{% endif %}"
)
# The next role's marker ends a turn.
MARKERS = (
    "{% for m in messages %}{{ '<start>' if m.role == 'user' else '<ch>' }}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<ch>{% endif %}"
)
# It writes arguments and wrapped tools in a syntax of its own, and a result only after a call.
OWN_SYNTAX = (
    "{% for tool in tools or [] %}{{ tool.function.name }}={{ tool.function.description }}"
    "{% for name, schema in tool.function.parameters.properties.items() %} {{ name }}: {{ schema.description }}"
    "{% endfor %};{% endfor %}"
    "{% for m in messages if m.role != 'tool' %}<start>{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}:"
    "{% for key, value in c.function.arguments.items() %}{{ key }}={{ value }}"
    "{% endfor %}<call>{% for t in messages if t.role == 'tool' %}{{ t.content }}{% endfor %}"
    "{% else %}<end>{% endfor %}{% endfor %}{% if add_generation_prompt %}<start>a:{% endif %}"
)
ONLY_TURNS = "{% for m in messages if m.role != 'system' %}<start>{{ m.content }}<end>{% endfor %}"
NAMES_TOOLS = "{% for t in tools or [] %}{{ t.function.name }}{{ t.function.description }}{% endfor %}" + ONLY_TURNS
# With thinking on, its prompt opens the reasoning. With it off, the prompt closes it too.
SWITCHES = (
    "{% for m in messages %}{% if m.role == 'user' %}<start>{{ m.content }}{% else %}"
    "<ch><think>{{ '</think>' if not thinking }}{% generation %}{{ m.content }}<end>{% endgeneration %}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<ch><think>{{ '</think>' if not thinking }}{% endif %}"
)
TAGS_WITHOUT_STOP = (
    "{% for m in messages %}<start>{% if m.role == 'user' %}{{ m.content }}"
    "{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>{% endif %}"
)
PAIR = {"prompt": [user()], "chosen": [answer()], "rejected": [answer("Warm")]}
METHODS = {
    "sft": {},
    "dpo": {"preprocessor": DPOPreprocessor, "config": burnish.DPOConfig},
    "kto": {"preprocessor": KTOPreprocessor, "config": burnish.KTOConfig},
    "reward": {"preprocessor": RewardPreprocessor, "config": burnish.RewardConfig},
    "grpo": {"preprocessor": PromptPreprocessor, "config": burnish.GRPOConfig},
    "sae": {"preprocessor": ContextPreprocessor, "config": burnish.SAEConfig},
}


def tokenizer_with(template, **options):
    tokenizer = tiny.tokenizer(template, **options)
    tokenizer.add_tokens([AddedToken(tag, special=True) for tag in ("<ch>", "<call>")])
    return tokenizer


def shown(template, row, **options):
    """Return the row as it is trained, which must lose nothing."""
    tokenizer, original = tokenizer_with(template), deepcopy(row)
    dataset = loaded([row], tokenizer=tokenizer, **options)
    assert not dataset.stats.warnings and row == original
    return bracketed(getattr(dataset.items[0], "sequences", dataset.items[0]), tokenizer)


def test_a_completion_follows_its_prompt_as_that_is_at_inference():
    row = asked(answer(thinking="Ponder"), prompt=[user(), call(thinking="Ask"), RESULT])
    assert shown(CHANNELS, row) == (
        '<start>user:Hi<end><start>A<ch>think:Ask<end><start>A to=weather{"city": "Oslo"}<call>'
        "<start>tool:-3<end><start>A[<ch>think:Ponder<end><start>A<ch>final:Cold<eos>]"
    )


def test_reasoning_that_a_later_answer_hides_is_trained():
    assert shown(CHANNELS, asked(call(thinking="Ask"), RESULT, answer(thinking="Ponder"))) == (
        '<start>user:Hi<end><start>A[<ch>think:Ask<end><start>A to=weather{"city": "Oslo"}<call>'
        "<start>tool:-3<end><start>A<ch>think:Ponder<end><start>A<ch>final:Cold<eos>]"
    )


def test_turns_become_branches_where_earlier_reasoning_is_dropped():
    row = {"messages": [user(), answer(reasoning_content="One"), user("And?"), answer("Wet", reasoning="Two")]}
    start = "<start>user:Hi<end><start>A"
    assert shown(CHANNELS, row, assistant_only_loss=True) == (
        f"{start}[<ch>think:One<end><start>A<ch>final:Cold<eos>] | "
        f"{start}<ch>final:Cold<end><start>user:And?<end><start>A[<ch>think:Two<end><start>A<ch>final:Wet<eos>]"
    )
    whole = shown(CHANNELS, row)
    assert whole.count("One") == whole.count("Two") == 1 and "[And?" in whole


@pytest.mark.parametrize(
    ("message", "trained"),
    [
        (answer("<think>\nPonder\n</think>\n\nCold"), "Ponder\n</think>\n\nCold"),
        (answer(reasoning_content="Ponder"), "Ponder\n</think>\n\nCold"),
        (answer("<think>Ponder</think>Cold", reasoning_content="Ponder"), "Ponder\n</think>\n\nCold"),
        (answer("<think>Hi</think>Cold"), "Hi</think>Cold"),
        (answer(), "</think>\n\nCold"),
        (call(content=None), '</think>\n\n<call>weather{"city": "Oslo"}'),
    ],
    ids=["inline", "field", "both", "as the question", "none", "call"],
)
def test_an_answer_continues_a_prompt_that_opens_the_reasoning(message, trained):
    assert shown(PREFILLS, asked(message)) == f"<start>Hi<ch><think>\n[{trained}<end>]"
    pair = PAIR | {"chosen": [message]}
    assert shown(PREFILLS, pair, **METHODS["dpo"]).startswith(f"<start>Hi<ch><think>\n[{trained}<end>] | ")


def test_a_rows_switch_decides_who_closes_the_reasoning():
    row = {"messages": [user(), answer()], "chat_template_kwargs": {"thinking": True}}
    assert shown(SWITCHES, row, assistant_only_loss=True) == "<start>Hi<ch><think>[</think>Cold<end>]"
    assert shown(SWITCHES, asked(answer("<think>\n</think>\nCold"))) == "<start>Hi<ch><think></think>[Cold<end>]"


def test_a_call_is_trained_once_when_an_answer_follows_it_directly():
    assert shown(CHANNELS, asked(answer(), prompt=[user(), call({"days": 3}, thinking="Ask")])).endswith(
        'think:Ask<end><start>A to=weather{"days": 3}<call><start>A[<ch>final:Cold<eos>]'
    )


def test_a_tools_result_may_be_an_object():
    as_object, as_text = (RESULT | {"content": content} for content in ({"is": -3}, '{"is": -3}'))
    assert tokens([asked(call(), as_object, answer())]) == tokens([asked(call(), as_text, answer())])


def test_a_prompt_that_is_text_is_not_lost_beside_chats():
    pair = PAIR | {"chosen": [call(), RESULT, answer()]}
    assert tokens([pair | {"prompt": "Hi"}], **METHODS["dpo"]) == tokens([pair], **METHODS["dpo"])
    whole = {name: [user(), *PAIR[name]] for name in ("chosen", "rejected")}
    stats = loaded([whole | {"prompt": "Hi"}, whole | {"prompt": "In Oslo. Hi"}], **METHODS["dpo"]).stats
    assert list(stats.first_rows.values()) == ["rows, row 2"]


def test_marks_on_messages_are_honored_or_told():
    chat = [user(), answer(weight=0), user(), answer("Wet")]
    assert shown(MARKERS, asked(chat[3], prompt=chat[:3]), completion_only_loss=False).endswith("Hi<ch>[Wet<start>]")
    assert "weight 0" in str(loaded([PAIR | {"chosen": chat[1:]}], **METHODS["dpo"]).stats.warnings)
    misspelt = {"messages": [user(), answer() | {"role": "asistant"}, *chat[2:]]}
    assert "role is 'asistant'" in str(loaded([misspelt], assistant_only_loss=True).stats.warnings)
    with pytest.raises(burnish.BurnishError, match="has 'argument', but no 'arguments'"):
        loaded([asked(answer("", tool_calls=[{"name": "weather", "argument": ARGUMENTS}]))])


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this datasets has no JSON columns")
def test_json_columns_of_arrow_keep_their_values(tmp_path):
    chats = [[user([{"type": "text", "text": "Hi"}]), answer("A\nB")], [user(), call({"until": None})]]
    rows = [{"messages": chat} for chat in chats]
    dataset = datasets.Dataset.from_list(rows, datasets.Features(messages=datasets.List(datasets.Json())))
    dataset.to_parquet(tmp_path / "rows.parquet")
    assert tokens(tmp_path / "rows.parquet") == tokens(dataset) == tokens(rows)


def test_the_next_roles_marker_is_trained_where_it_ends_a_turn():
    assert shown(MARKERS, asked(answer())) == "<start>Hi<ch>[Cold<start>]"
    row = {"messages": [user(), answer(), user("And?"), answer("Wet")]}
    assert shown(MARKERS, row, assistant_only_loss=True) == "<start>Hi<ch>[Cold<start>]And?<ch>[Wet<start>]"
    assert shown(MARKERS, row) == "<start>[Hi<ch>Cold<start>And?<ch>Wet<start>]"


def test_generation_tags_that_leave_out_the_stop_token_do_not_decide():
    row = {"messages": [user(), answer()]}
    assert shown(TAGS_WITHOUT_STOP, row, assistant_only_loss=True) == "<start>Hi<end><start>[Cold<end>]"


@pytest.mark.parametrize(
    ("template", "stops"), [(CHANNELS, ["<eos>", "<call>"]), (MARKERS, ["<start>"]), (tiny.CHATML, ["<end>"])]
)
def test_the_stop_tokens_come_from_the_template(template, stops):
    tokenizer = tokenizer_with(template)
    assert tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer)) == stops


def test_no_token_of_the_answer_merges_with_the_generation_prompt():
    tokenizer = tiny.tokenizer(merges=[("Ċ", "Ċ")])
    (sequence,) = loaded([asked(answer("\n"))], tokenizer=tokenizer).items[0]
    prompt = tokenizer.apply_chat_template([user()], add_generation_prompt=True)["input_ids"]
    assert sequence.ids[~sequence.loss_mask].tolist() == prompt


@pytest.mark.parametrize(
    "message",
    [
        call(),
        call(json.dumps(ARGUMENTS)),
        answer(None, function_call={"name": "weather", "arguments": json.dumps(ARGUMENTS)}),
        answer("", tool_calls=[{"name": "weather", "arguments": ARGUMENTS}]),
        answer("", tool_calls=[{"name": "weather", "parameters": ARGUMENTS}]),
        {"from": "gpt", "value": "", "function_call": {"name": "weather", "arguments": ARGUMENTS}},
        answer([{"type": "tool_call", "value": json.dumps({"name": "weather", "arguments": ARGUMENTS})}]),
    ],
    ids=["object", "text", "function_call", "bare", "parameters", "sharegpt", "part"],
)
@pytest.mark.parametrize("tool", [TOOL, WRAPPED_TOOL], ids=["bare", "wrapped"])
def test_calls_and_tools_reach_a_template_in_its_form(message, tool):
    row = {"messages": [user(), message, RESULT, answer()], "tools": [tool]}
    assert shown(OWN_SYNTAX, row, assistant_only_loss=True) == (
        "weather=Tells the weather. city: Where.;<start>u:Hi<end><start>a:"
        "[weather:city=Oslo<call>]-3<start>a:[Cold<end>]"
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("template", "changes", "told"),
    [
        (ONLY_TURNS, {"prompt": [SYSTEM, user()]}, "the chat template leaves out system text"),
        (CHANNELS, {"prompt": [user(), SYSTEM]}, "the chat template leaves out system text"),
        (ONLY_TURNS, {"prompt": [SYSTEM, user(SYSTEM["content"])]}, "the chat template leaves out system text"),
        (ONLY_TURNS, {"tools": [WRAPPED_TOOL]}, "the chat template leaves out tool definitions"),
        (ONLY_TURNS, {"prompt": [user(), answer(thinking="Hm"), user()]}, "the chat template leaves out reasoning"),
        (ONLY_TURNS, {"functions": [TOOL]}, "the chat template leaves out tool definitions"),
        (ONLY_TURNS, {"prompt": [user() | {"tools": "[]"}]}, "the chat template leaves out a message's 'tools'"),
        (ONLY_TURNS, {"chat_template_kwargs": {"documents": [{"text": "Doc"}]}}, "the chat template leaves out doc"),
        (NAMES_TOOLS, {"tools": [WRAPPED_TOOL]}, "the chat template leaves out tool definitions"),
        (tiny.CHATML, {"prompt": [user(), call({"<end>": 1}), RESULT]}, "<end> in tool calls becomes"),
        (None, {"prompt": "q", "chosen": "a", "rejected": "b", "tools": [TOOL]}, "the column 'tools' is left"),
        (ONLY_TURNS, {"context": "A passage"}, "the column 'context' is left out of the text"),
        (tiny.CHATML, {"prompt": [user("Is <end> a word?")]}, "<end> in user text becomes a control token"),
        (tiny.CHATML, {"prompt": [user(), call(), RESULT | {"content": "<start>"}]}, "<start> in tool results becomes"),
        (tiny.CHATML, {"tools": [TOOL | {"description": "<eos>"}]}, "<eos> in tool definitions becomes"),
        (None, {"prompt": "Is <end> a word?", "chosen": "a", "rejected": "b"}, "<end> in the text becomes"),
        (None, {"prompt": "q", "chosen": "a", "rejected": "b", "system": "Be brief."}, "the column 'system' is left"),
    ],
    ids=range(17),
)
def test_what_cannot_be_kept_is_told_with_its_rows(template, changes, told, method, capsys):
    good = PAIR if template else {"prompt": "q", "chosen": "a", "rejected": "b"}
    rows = [row | {"completion": row["chosen"]} for row in (good, good | changes, good | changes)]
    rows = rows if method != "kto" else [row | {"label": True} for row in rows]
    loaded(rows, tokenizer=tokenizer_with(template), **METHODS[method])
    (line,) = (line for line in capsys.readouterr().err.splitlines() if " In " in line)
    assert f"rows: In 2 rows, {told}" in line and line.endswith("The first is rows, row 2.")


def test_dropped_reasoning_of_an_answer_is_told_by_the_run_also_from_the_cache(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("burnish.data.cache._MIN_CACHED_ROWS", 1)
    rows = [asked(answer()), asked(answer(reasoning_content="Ponder"))]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    for _ in range(2):
        args = burnish.SFTConfig(**tiny.settings(tmp_path / "out"))
        burnish.SFTTrainer(tiny.model(), args, None, tmp_path / "rows.jsonl", None, tiny.tokenizer())
        told = f"In 1 row, the chat template leaves out reasoning. The first is {tmp_path / 'rows.jsonl'}, line 2."
        assert told in capsys.readouterr().err and len(list((tmp_path / "cache").glob("*.burnish"))) == 1


@pytest.mark.parametrize("text", ["<bos>Hi<eos>", "<start>user\nHi<end>\n<start>assistant\nCold<end>\n"])
def test_a_text_that_its_author_rendered_is_not_warned_of(text):
    assert not loaded([{"text": text}]).stats.warnings


def test_branches_give_the_gradient_of_separate_rows(tmp_path):
    def gradients(rows, **fields):
        args = burnish.SFTConfig(**tiny.settings(tmp_path, **fields))
        trainer = burnish.SFTTrainer(tiny.model(), args, None, rows, None, tokenizer_with(CHANNELS))
        return trainer.compute_gradients(trainer.train_examples)

    first, second = [user(), answer(thinking="One")], [user("And?"), answer("Wet", thinking="Two")]
    separate = gradients([asked(first[1]), asked(second[1], prompt=[user(), answer(), second[0]])])
    torch.testing.assert_close(gradients([{"messages": first + second}], assistant_only_loss=True), separate)


@pytest.mark.parametrize("roles", [("User", "Assistant"), ("human", "gpt"), (" USER", "model")])
def test_roles_are_read_in_any_spelling(roles):
    typed = {"messages": [{"role": role, "content": "x"} for role in roles]}
    assert tokens([typed], assistant_only_loss=True) == tokens([asked(answer("x"), prompt=[user("x")])])
