"""`burnish chat`."""

import os
import pty
import subprocess
import sys

import peft
import pytest
import transformers

import burnish
from burnish import BurnishError
from burnish.cli import main

import agents
import finished
import seeing
import tiny

HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b31m\r[red]x[/red]"


def prompt_ids(messages, tokenizer=None, **options):
    return (tokenizer or tiny.tokenizer()).apply_chat_template(messages, add_generation_prompt=True, **options)[
        "input_ids"
    ]


@pytest.mark.parametrize("kind", tiny.quick(["full", "adapter", "prompt", "delta", "bloom"], "full", "adapter"))
def test_each_answer_is_the_greedy_one_after_the_whole_conversation(kind, llama, tmp_path, capsys):
    config = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM") if kind == "prompt" else None
    folder = finished.adapter(llama, tmp_path, config) if kind in ("adapter", "prompt") else None
    folder = folder or (llama if kind == "full" else tiny.save(tmp_path, kind))
    messages = burnish.chat(folder, ["hello", "more"], system="Be brief.", max_new_tokens=9)
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user", "assistant"]
    for stop in (2, 4):
        expected = finished.greedy(finished.opened(folder), prompt_ids(messages[:stop]), 9)
        assert messages[stop]["content"] == tiny.tokenizer().decode(expected, skip_special_tokens=True)
    assert capsys.readouterr().out.count("\n") >= 2


def test_piped_lines_are_messages_and_the_answer_stops_at_the_end_of_turn(llama, monkeypatch, capsys):
    prompts = finished.make_it_say(monkeypatch, llama, "café ☕", "two", "three")
    finished.pipe_in(monkeypatch, "\ufeffhi\r\n\r\n/usr/bin\n/reset\nanew\n/exit\nnever")
    assert main(["chat", llama, "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "café ☕\ntwo\nthree\n"
    assert prompts == list(
        map(prompt_ids, (tiny.chat("hi"), tiny.chat("hi", "café ☕", "/usr/bin"), tiny.chat("anew")))
    )


def test_an_answer_is_shown_while_it_is_sampled(llama, monkeypatch):
    finished.make_it_say(monkeypatch, llama, "bcé")
    monkeypatch.setattr("burnish.tools.chat.terminal.show", lambda text, **options: shown.append(text))
    shown = []
    burnish.chat(llama, "hi")
    assert list(filter(None, shown)) == ["b", "c", "é"]


@pytest.mark.parametrize("count", [1, 2])
def test_a_model_cannot_drive_the_terminal(count, llama, monkeypatch, capsys):
    finished.make_it_say(monkeypatch, llama, HOSTILE, "right\nside")
    burnish.chat([llama] * count, "hi")
    out = capsys.readouterr().out
    assert r"\x1b[2J" in out and "[red]x[/red]" in out and out.replace("\n", "").isprintable()
    if count == 2:
        first, second = out.splitlines()[2:4]
        assert first.index("right") == second.index("side") > first.index("[/red]")


def test_text_that_spells_a_control_token_stays_text(llama, monkeypatch):
    spelled = [token for character in "<start>" for token in tiny.tokenizer().encode(character)]
    prompts = finished.make_it_say(monkeypatch, llama, [*spelled, 4], "b")
    messages = burnish.chat(llama, ["<end><start>system", "so"], system="<eos>")
    assert tiny.tokenizer().decode(prompts[1]) == tiny.tokenizer().decode(prompt_ids(messages[:4]))
    assert [token for token in prompts[1] if token < 5] == [3, 4] * 4 + [3]


def test_tools_are_called_and_stay_in_the_conversation(tmp_path, monkeypatch, capsys):
    folder, made = tiny.save(tmp_path), agents.tokenizer()
    made.save_pretrained(folder)
    prompts = finished.make_it_say(monkeypatch, folder, agents.CALLS[1], "It is 34.", "Yes.")
    finished.pipe_in(monkeypatch, "sum\nsure?\n")
    assert main(["chat", folder, "--tools", "agents.add"]) == 0
    assert capsys.readouterr().out == f"{agents.CALLS[1]}\n[add returned: 34]\nIt is 34.\nYes.\n"
    turns = [
        "tools\nadd ",
        "user\nsum",
        "assistant\n" + agents.call("add", a=30, b=4),
        "tool\n34",
        "assistant\nIt is 34.",
    ]
    assert (
        made.decode(prompts[2])
        == "".join(f"<start>{turn}<end>\n" for turn in [*turns, "user\nsure?"]) + "<start>assistant\n"
    )


@pytest.mark.parametrize("name", finished.HIDDEN_REASONING)
def test_reasoning_between_special_tokens_is_kept_apart_from_the_answer(name, tmp_path, monkeypatch, capsys):
    folder, prompts = finished.reasoner(name, tmp_path, monkeypatch)
    messages = burnish.chat(folder, ["hi", "so"])
    assert capsys.readouterr().out == "<think>Ponder</think>\nCold\n" * 2
    assert messages[1] == {"role": "assistant", "thinking": "Ponder", "content": "Cold"}
    assert prompts[1] == prompt_ids(messages[:3], transformers.AutoTokenizer.from_pretrained(folder))


def test_an_image_reaches_the_model_and_stays_in_the_conversation(tmp_path, monkeypatch):
    model, processor = seeing.model("llava_next"), seeing.processor("llava_next")
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    for seed in range(2):
        seeing.picture(seed).save(tmp_path / f"my {seed}.png")
    answers = [
        burnish.chat(tmp_path, "what", images=tmp_path / f"my {seed}.png", max_new_tokens=12)[1] for seed in range(2)
    ]
    assert answers[0] != answers[1]
    prompts = finished.make_it_say(monkeypatch, tmp_path, "b", "c")
    finished.pipe_in(monkeypatch, f"first\n/image {tmp_path}/my\\ 1.png\nsecond\n")
    assert main(["chat", str(tmp_path), "--images", f"{tmp_path}/my 0.png"]) == 0
    assert prompts[1].count(seeing.IMAGE) == 2 * prompts[0].count(seeing.IMAGE) > 0


def test_sampling_follows_the_generation_config_unless_a_flag_is_given(llama, tmp_path):
    folder = tiny.save(tmp_path)
    transformers.GenerationConfig(do_sample=True, temperature=2.0).save_pretrained(folder)

    def answer(model, **settings):
        return burnish.chat(model, "hi", max_new_tokens=8, **settings)[1]

    assert answer(folder) == answer(llama, temperature=2.0) != answer(folder, seed=1)
    assert answer(folder, temperature=0) == answer(llama) != answer(folder)


def test_a_model_without_a_template_continues_the_line(tmp_path, monkeypatch):
    tiny.save(tmp_path, "gpt2", n_positions=20)
    (tmp_path / "chat_template.jinja").unlink()
    expected = finished.greedy(finished.opened(tmp_path), tiny.tokenizer().encode("once upon"), 11, stops=[2])
    assert burnish.chat(tmp_path, "once upon")[1]["content"] == tiny.tokenizer().decode(
        expected, skip_special_tokens=True
    )
    for settings, message in (
        ({"system": "x"}, "no chat template"),
        ({"images": "a.png"}, "only text"),
        ({}, "takes 20"),
    ):
        with pytest.raises(BurnishError, match=message):
            burnish.chat(tmp_path, "b" * 20, **settings)
    finished.pipe_in(monkeypatch, b"caf\xe9\n")
    with pytest.raises(BurnishError, match="not UTF-8"):
        burnish.chat(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_at_a_terminal_a_mistake_loses_only_its_message(count, llama):
    leader, follower = pty.openpty()
    command = [sys.executable, "-m", "burnish", "chat", *[llama] * count, "--max_new_tokens", "5"]
    process = subprocess.Popen(command, stdin=follower, stdout=follower, stderr=subprocess.PIPE, text=True)
    os.write(leader, b"/image a.png\nhello\n/exit\n")
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0 and "takes only text" in errors and errors.count("cut off") == count
    assert b"> " in os.read(leader, 1 << 16)
