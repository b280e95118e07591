"""The Modelfile makes Ollama render chats as the trained template does."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress

import httpx
import pytest
import torch
import transformers

import burnish
from burnish.tools.gguf.modelfile import modelfile
from burnish.tools.gguf.probes import as_chat
from burnish.tools.gguf.vocabulary import convert_vocabulary

import exports

_TURNS = "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
_PLAIN = "{{ bos_token }}" + _TURNS + "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
TEMPLATES = {
    "plain": _PLAIN,
    "default system message": _PLAIN.replace(
        "{% for", "{% if messages[0].role != 'system' %}<start>system\nBe kind.<end>\n{% endif %}{% for"
    ),
    "system message in the last question": (
        "{{ bos_token }}{% for message in messages if message.role != 'system' %}{% if message.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ message.content }}[/INST]{% else %} {{ message.content + eos_token }}{% endif %}{% endfor %}"
    ),
    "awkward text": _PLAIN.replace("<end>", '<end>{% raw %}"""\nSYSTEM {{ .Secret }} \\n\x1b\u2028{% endraw %}'),
}


def write(words, name="a.gguf"):
    return modelfile(name, words, convert_vocabulary(words, len(words), [], "model"))


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_becomes_one_line_of_go_without_a_bos(template):
    text, notes = write(exports.tokenizer(template=TEMPLATES[template]), "my model.gguf")
    source, go, *stops = text.splitlines()
    assert source == 'FROM "./my model.gguf"' and not notes
    assert go.startswith('TEMPLATE """') and go.count('"""') == 2 and go.isprintable() and "<s>" not in go
    assert stops[0] == 'PARAMETER stop "</s>"' and all(stop.startswith("PARAMETER stop") for stop in stops)


@pytest.mark.parametrize(
    ("template", "note"),
    [
        (exports.WITH_BOS, ": tools."),
        (_PLAIN.replace("message.content", "message.content | trim"), ": whitespace around a message."),
        (_PLAIN.replace("message.role", "loop.index"), ": chats of several turns."),
        (_PLAIN.replace("message.content", "message.content * 2"), "has no form in Go"),
        (None, "no chat template"),
    ],
    ids=range(5),
)
def test_it_says_what_go_cannot_express(template, note):
    text, (found,) = write(exports.tokenizer(template=template))
    assert note in found and f"# {found}\n" in text


def test_a_stop_token_cannot_add_an_instruction():
    words = exports.tokenizer(template=None)
    words.add_special_tokens({"eos_token": '"\nSYSTEM evil'})
    assert "SYSTEM" not in write(words)[0]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A client of a server with its own home, and the variables that point the command to it."""
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not installed")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{free.getsockname()[1]}"
    home = str(tmp_path_factory.mktemp("ollama"))
    env = {"PATH": os.environ["PATH"], "HOME": home, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=env) as server:
        try:
            with httpx.Client(base_url=f"http://{host}", trust_env=False, timeout=300) as client:
                for _ in range(600):
                    with suppress(httpx.ConnectError):
                        client.get("/")
                        break
                    time.sleep(0.1)
                yield client, env
        finally:
            server.terminate()


def create(ollama, folder, output, **settings):
    """Return a function that sends a chat to the exported model."""
    client, env = ollama
    result = burnish.export(folder, output, verify=False, **settings)
    subprocess.run(["ollama", "create", "exported", "-f", result.modelfile], env=env, check=True)
    request = {"model": "exported", "stream": False, "options": {"temperature": 0, "num_predict": 40}}
    return lambda chat, **more: client.post("/api/chat", json=request | {"messages": chat} | more).json()


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES)
def test_ollama_renders_chats_as_the_trained_template_does(template, ollama, tmp_path):
    words = exports.tokenizer(template=TEMPLATES[template])
    send = create(ollama, exports.save(tmp_path / "model", "mistral", words), tmp_path / "my model.gguf")
    for turns in (["Hi"], ["Hi", "Hello", "Who?", "Me", "Bye"]):
        for chat in (as_chat(*turns), as_chat(*turns, system="Be brief.")):
            expected = words.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            assert "<s>" + send(chat, _debug_render_only=True)["_debug_info"]["rendered_template"] == expected
            assert send(chat)["prompt_eval_count"] == len(words.encode(expected, add_special_tokens=False))


@pytest.mark.slow
@pytest.mark.parametrize("family", exports.FAMILIES)
def test_ollama_gives_each_family_its_probabilities(family, ollama, tmp_path):
    """Ollama has its own code for some families. It differs for a short window, and for biases with a head_dim."""
    words = exports.tokenizer(exports.OWN_TOKENIZERS[family], _PLAIN)
    local = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "default", "rope_theta": 900.0},
    }
    changes = {"llama": {"head_dim": 8}, "gemma3_text": {"sliding_window": 512, "rope_parameters": local}}.get(
        family, {}
    )
    folder = exports.save(tmp_path / "model", family, words, vocab_size=len(words), **changes)
    send = create(ollama, folder, tmp_path / "a.gguf", quantization="f32")
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    found, expected = [], []
    for chat in map(as_chat, ("Why is the sky blue?", "Hi", "Add two numbers.", "What's 12 * 12?")):
        ids = words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = send(chat, logprobs=True, top_logprobs=5, options={"temperature": 0, "num_predict": 1})
        for token in reply.get("logprobs", []):  # There are none for half a character.
            found += [entry["logprob"] for entry in token["top_logprobs"]]
            expected += network(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(5).values.tolist()
    assert found and found == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_smollm2_answers_and_stops_in_ollama(ollama, tmp_path):
    send = create(ollama, "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "a.gguf")
    turns = ("What is the capital of Italy?", "The capital of Italy is Rome.", "What is the capital of France?")
    reply = send(as_chat(*turns, system="Answer in one sentence."))
    assert "Paris" in reply["message"]["content"] and reply["done_reason"] == "stop"
