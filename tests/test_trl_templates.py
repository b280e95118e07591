"""Every chat template that TRL installs, on seeded conversations in which every part has a word of its own."""

import importlib.util
import itertools
import json
import random
import re
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from tokenizers import AddedToken

import burnish
from burnish.data import turns
from burnish.data.chat import stop_token_ids
from burnish.data.preference import DPOPreprocessor
from burnish.data.prompts import PromptPreprocessor

import tiny
from chats import ARGUMENTS, RESULT, TOOL, WRAPPED_TOOL, answer, asked, call, user
from tokenized import loaded, tokens, trained_spans

pytestmark = pytest.mark.peers
TRL = importlib.util.find_spec("trl")
FOLDER = Path(TRL.origin).with_name("chat_templates") if TRL else Path()
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
TAG = re.compile(r"<[|｜][^<>\s]+?>|<[\w]+\|>|</?(?:\w+_of_\w+|think|tool_call|assistant|s)>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
ASSISTANTS = ("assistant text", "reasoning", "tool calls")


def tokenizer_for(name):
    """The template's tags are tokens, and so are two newlines, which can merge across the end of a prompt."""
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer(source, merges=[("Ċ", "Ċ")])
    tags = sorted(set(TAG.findall(source)))
    tokenizer.add_tokens([AddedToken(tag, special="think>" not in tag, normalized=False) for tag in tags])
    return tokenizer


def conversation(seed, exchanges=None, tools=True):
    """Return a row, and the words of each kind of part."""
    rng, words, numbers = random.Random(seed), defaultdict(list), itertools.count(1000)

    def word(kind):
        words[kind].append(f"Word{next(numbers)}")
        return words[kind][-1]

    def reasoned(message):
        if style == "inline":
            return message | {"content": f"<think>\n{word('reasoning')}\n</think>\n\n{message['content']}"}
        return message | {style: word("reasoning")} if style else message

    def new_call():
        arguments = {"city": word("tool calls")}
        function = {"name": "weather", "arguments": json.dumps(arguments) if seed % 2 else arguments}
        return {"id": f"call{next(numbers):05}", "type": "function", "function": function}

    style = [None, "inline", "reasoning_content", "thinking"][seed % 4]
    chat = [{"role": "system", "content": word("system text")}] if rng.random() < 0.5 else []
    has_tools = tools and seed % 3 == 0
    for _ in range(exchanges or rng.randint(1, 3)):
        chat.append({"role": "user", "content": f'Say "{word("user text")}",\nplease. Très bien!'})
        for _ in range(rng.randint(0, 2) * has_tools):
            calls = [new_call() for _ in range(rng.randint(1, 2))]
            chat.append(reasoned({"role": "assistant", "content": "", "tool_calls": calls}))
            result = {"role": "tool", "name": "weather"}
            chat += [
                result | {"tool_call_id": one["id"], "content": f'{{"is": "{word("tool results")}"}}'} for one in calls
            ]
        chat.append(reasoned({"role": "assistant", "content": word("assistant text")}))
    if not has_tools:
        return {"messages": chat}, words
    city = {"city": {"type": "string", "description": word("tool definitions")}}
    tool = {"name": "weather", "description": word("tool definitions")}
    tool["parameters"] = {"type": "object", "properties": city, "required": ["city"]}
    return {"messages": chat, "tools": [tool if seed % 2 else {"type": "function", "function": tool}]}, words


def load(row, tokenizer, **options):
    """Return None if the row is refused, which only the template may cause."""
    try:
        return loaded([row], tokenizer=tokenizer, max_length=None, **options)
    except burnish.BurnishError as error:
        assert re.search("the chat template (refuses it|leaves out)", str(error))
        assert "tools" in row or row["messages" if "messages" in row else "prompt"][0]["role"] == "system"
    return None


def check_parts(words, dataset, sequences, tokenizer, trained_words):
    """A kind of part is reported if, and only if, one of its words is lost."""
    text = "".join(tokenizer.decode(sequence.ids) for sequence in sequences)
    trained = "".join(span for sequence in sequences for _, span in trained_spans(sequence, tokenizer))
    for kind, listed in words.items():
        lost = [word for word in listed if word not in (trained if word in trained_words else text)]
        told = [warning for warning in dataset.stats.warnings if re.search(f"leaves? (out )?{kind}", warning)]
        assert bool(lost) == bool(told), (kind, lost, told, text)
    assert all(trained.count(word) <= 1 for kind in ASSISTANTS for word in words[kind])
    return trained


@pytest.mark.parametrize("name", NAMES)
def test_every_part_is_trained_or_told(name):
    tokenizer = tokenizer_for(name)
    stops = tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer))
    assert stops
    for seed in range(12):
        row, words = conversation(seed)
        chat, written = row["messages"], {word for kind in ASSISTANTS for word in words[kind]}
        if dataset := load(row, tokenizer):
            check_parts(words, dataset, dataset.items[0], tokenizer, written)

        if dataset := load(row, tokenizer, assistant_only_loss=True):
            trained = check_parts(words, dataset, dataset.items[0], tokenizer, written)
            assert set(re.findall(r"Word\d+", trained)) <= written
            spans = [span for sequence in dataset.items[0] for span in trained_spans(sequence, tokenizer)]
            assert len(spans) == sum(message["role"] == "assistant" for message in chat)
            assert all(any(stop in span[-60:] for stop in stops) for _, span in spans), spans
            assert all(span.count("</think>") <= 1 for _, span in spans), spans

        first = max(index for index, message in enumerate(chat) if message["role"] == "user") + 1
        split = {"prompt": chat[:first], "completion": chat[first:]} | {key: row[key] for key in row.keys() & {"tools"}}
        written &= set(re.findall(r"Word\d+", json.dumps(chat[first:])))
        if dataset := load(split, tokenizer):
            check_parts(words, dataset, dataset.items[0], tokenizer, written)
            if not any("generation prompt skips" in warning for warning in dataset.stats.warnings):
                prompt = loaded([split], PromptPreprocessor, burnish.GRPOConfig, tokenizer).items[0]
                sequence = dataset.items[0][0]
                assert sequence.ids[: sequence.loss_mask.argmax()].tolist() == prompt.ids.tolist()

        pair = split | {"chosen": split.pop("completion"), "rejected": [{"role": "assistant", "content": "No."}]}
        if dataset := load(pair, tokenizer, preprocessor=DPOPreprocessor, config=burnish.DPOConfig):
            check_parts(words, dataset, dataset.items[0].sequences[:1], tokenizer, written)


@pytest.mark.parametrize("name", NAMES)
def test_a_long_chat_is_rendered_as_if_turn_by_turn(name, monkeypatch):
    tokenizer = tokenizer_for(name)
    for seed, only_assistant in ((0, True), (2, True), (6, False)):
        row, _ = conversation(seed, exchanges=7 if seed % 3 == 0 else 16)
        results = []
        for window in (6, 10**6):
            monkeypatch.setattr(turns, "_WINDOW", window)
            dataset = load(row, tokenizer, assistant_only_loss=only_assistant)
            results.append(dataset and [(part.ids.tolist(), part.loss_mask.tolist()) for part in dataset.items[0]])
        assert results[0] == results[1]


@pytest.mark.parametrize("name", NAMES)
def test_a_typed_stop_token_is_told(name):
    tokenizer = tokenizer_for(name)
    stop = tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer))[0]
    dataset = load({"messages": tiny.chat(f"Is {stop} a word?", "No.")}, tokenizer)
    assert f"{stop} in user text becomes a control token" in dataset.stats.warnings


ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = f"{ANALYSIS}Ponder<|end|><|start|>assistant<|channel|>final<|message|>Cold<|return|>"
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>'


@pytest.mark.parametrize(
    ("name", "row", "patterns"),
    [
        ("gptoss", asked(answer(thinking="Ponder"), prompt=[user(), call(thinking="Ask"), RESULT]), [FINAL]),
        ("gptoss", asked(call(thinking="Ask"), RESULT, answer(thinking="Ponder")), [f"{ANALYSIS}Ask*", FINAL]),
        ("deepseek_r1_distill", asked(answer("<think>\nPonder\n</think>\n\nCold")), ["Ponder\n</think>\n\nCold<*>"]),
        ("deepseek_r1_distill", asked(call(content=None)), ['*weather\n```json\n{"city": "Oslo"}\n```*']),
        ("gemma4", asked(call(json.dumps(ARGUMENTS))), [GEMMA_CALL]),
        ("gemma4_v5", asked(call(json.dumps(ARGUMENTS))), [GEMMA_CALL]),
        ("gemma4", {"messages": [user(), call(), RESULT, answer()]}, [GEMMA_CALL, "Cold<turn|>\n"]),
        ("glm4moe", {"messages": [user(), answer(), user(), answer("Wet")]}, ["*Cold<|user|>", "*Wet<|user|>"]),
    ],
    ids=range(8),
)
def test_the_trained_text_of_known_cases(name, row, patterns):
    tokenizer = tokenizer_for(name)
    dataset = loaded([row], tokenizer=tokenizer, assistant_only_loss=True)
    spans = [span for sequence in dataset.items[0] for _, span in trained_spans(sequence, tokenizer)]
    assert not dataset.stats.warnings and len(spans) == len(patterns) and all(map(fnmatchcase, spans, patterns))


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_bare_tools_give_the_text_of_wrapped_ones(name):
    bare, wrapped = ([asked(answer(), tools=[tool])] for tool in (TOOL, WRAPPED_TOOL))
    assert tokens(bare, tokenizer=tokenizer_for(name)) == tokens(wrapped, tokenizer=tokenizer_for(name))


@pytest.mark.parametrize("name", NAMES)
def test_tool_calling_is_supported_where_trl_says_so(name):
    tokenizer = tokenizer_for(name)
    assert burnish.supports_tool_calling(tokenizer) == pytest.importorskip("trl").supports_tool_calling(tokenizer)
