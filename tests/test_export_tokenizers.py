"""An exported file renders, tokenizes and stops as the trained tokenizer does, or the export says why not."""

import json

import pytest
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

import burnish
from burnish.tools.gguf import programs, run, splitting, vocabulary
from burnish.tools.gguf.vocabulary import convert_vocabulary
from burnish.utils import InputError, RunError

import exports
import tiny
from exports import needs_llama_cpp

pytest.importorskip("gguf")

_INSTRUCT = "{% for message in messages %}{% if message.role == 'assistant' %}{{ message.content + eos_token }}"
_INSTRUCT += "{% else %}[INST] {{ message.content }} [/INST]{% endif %}{% endfor %}"
TEMPLATES = {
    "bos": exports.WITH_BOS,
    "no bos": tiny.CHATML,
    "text first": _INSTRUCT,
    "none": None,
    "generation tags": tiny.CHATML.replace(
        "{{ message.content }}", "{% generation %}{{ message.content }}{% endgeneration %}"
    ),
    "named": {"default": tiny.CHATML.partition("{% endif %}")[2], "tool_use": tiny.CHATML},
    "variables": "{{ pad_token }}{{ date_string | default('then') }}{{ '?' if enable_thinking else '!' }}"
    + tiny.CHATML,
}


def export(folder, words, stops=None, **changes):
    exports.save(folder / "model", "mistral", words, **changes)
    if stops:
        (folder / "model" / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}), encoding="utf-8")
    return burnish.export(folder / "model", folder / "a.gguf", quantization="f32")


def convert(words, name="model"):
    return convert_vocabulary(words, len(words), [], name)


@needs_llama_cpp
@pytest.mark.parametrize(("kind", "template"), tiny.covering(exports.BYTE_LEVEL + exports.SENTENCEPIECE, TEMPLATES))
def test_each_tokenizer_and_template_passes_the_check(kind, template, tmp_path):
    result = export(tmp_path, exports.tokenizer(kind, TEMPLATES[template]))
    assert "token ids" in result.checked and ("the rendered prompt" in result.checked) == (template != "none")
    assert not result.not_checked and "prompt differs" not in str(result.notes)


@pytest.mark.parametrize(
    ("adds", "template", "expected"),
    [(True, "bos", True), (True, "no bos", False), (True, "none", True), (False, "bos", False), (False, "none", False)],
)
def test_llama_cpp_adds_a_bos_only_where_training_had_one(adds, template, expected):
    result = convert(exports.tokenizer("llama3", TEMPLATES[template], adds))
    assert result.metadata["tokenizer.ggml.add_bos_token"] == expected
    assert ("plain text starts differently" in str(result.notes)) == (template == "no bos")


@needs_llama_cpp
@pytest.mark.parametrize("kind", tiny.quick(["qwen2", "gemma"], "gemma"))
def test_llama_cpp_stops_at_every_stop_token(kind, tmp_path):
    words = exports.tokenizer(kind)
    words.add_tokens(["<one>", "<two>", "<three>", "<four>"], special_tokens=True)
    stops = list(range(len(words) - 4, len(words)))
    result = export(tmp_path, words, stops)
    assert exports.read(result.path)[0]["tokenizer.ggml.eos_token_ids"] == [2, 4, *stops]
    assert "stopping" in result.checked and result.modelfile.read_text(encoding="utf-8").count("PARAMETER stop") == 6


def test_tokens_and_rows_need_not_match():
    words = exports.tokenizer()
    words.add_tokens(["<plain>", "<lost>"])
    fewer, more = (convert_vocabulary(words, len(words) + extra, [], "model") for extra in (-1, 2))
    assert fewer.metadata["tokenizer.ggml.tokens"][-1] == "<plain>" and "leaves out 1 token " in str(fewer.notes)
    assert more.metadata["tokenizer.ggml.token_type"][-4:] == [4, 4, 5, 5]
    words.chat_template = "<lost>" + tiny.CHATML
    with pytest.raises(InputError, match="'<lost>', but the embeddings have no row"):
        convert_vocabulary(words, len(words) - 1, [], "model")


def test_the_name_changes_llama_cpps_tokenizer_only_if_it_should():
    assert convert(exports.tokenizer(), "my-Phi-3-phi3").metadata["general.name"] == "my-Phi 3-phi 3"
    assert convert(exports.tokenizer("phi3")).metadata["general.name"] == "model (phi3)"


def test_differences_in_unusual_text_are_noted():
    assert not convert(exports.tokenizer()).notes
    assert "no NFC normalizer" in str(convert(exports.tokenizer(normalizer=normalizers.NFC())).notes)
    words = exports.tokenizer()
    words.add_tokens([AddedToken("<mask>", lstrip=True)])
    assert "added tokens inside a text" in str(convert(words).notes)
    words = tiny.tokenizer()
    words.backend_tokenizer.model = models.BPE(
        words.get_vocab() | {"zzz": len(words)}, [("Ġ", "a")], ignore_merges=True
    )
    assert "cannot set ignore_merges=True" in str(convert(words).notes)


REFUSED = {
    "llama.cpp makes": {"normalizer": normalizers.Lowercase()},
    "add_prefix_space": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "splits by x": {"pre_tokenizer": exports.byte_splitter("x")},
    "neither ByteLevel nor byte_fallback": {"pre_tokenizer": pre_tokenizers.Whitespace()},
    "it is WordLevel": {"model": models.WordLevel({"<unk>": 5}, "<unk>")},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_tokenizer_that_llama_cpp_cannot_reproduce_is_refused(message):
    with pytest.raises(InputError, match=f"cannot reproduce this model's tokenizer.*{message}"):
        convert(exports.tokenizer(**REFUSED[message]))


def test_more_stop_tokens_than_a_file_can_name_are_refused():
    with pytest.raises(InputError, match="7 stop tokens"):
        convert_vocabulary(exports.tokenizer(), 900, range(7), "model")


FAULTS = {
    "pre-tokenizer": ("tokenizer.ggml.pre", "qwen2", "the token ids differ"),
    "stop token": ("tokenizer.ggml.eot_token_id", 2, "does not stop at '<end>'"),
    "template": ("tokenizer.chat_template", exports.WITH_BOS.replace("\n", " "), "the rendered prompt differs"),
    "bos": ("tokenizer.chat_template", exports.WITH_BOS.replace("bos_token", "bos_token + bos_token"), "differ"),
    "broken file": ("tokenizer.ggml.pre", "none", "cannot load the file.*unknown pre-tokenizer"),
}


@needs_llama_cpp
@pytest.mark.parametrize("fault", tiny.quick(FAULTS, "pre-tokenizer", "stop token", "template"))
def test_a_faulty_tokenizer_fails_the_check(fault, tmp_path, monkeypatch):
    key, value, message = FAULTS[fault]

    def convert_badly(*arguments):
        result = vocabulary.convert_vocabulary(*arguments)
        result.metadata[key] = value
        return result

    monkeypatch.setattr(run, "convert_vocabulary", convert_badly)
    with pytest.raises(RunError, match=message):
        export(tmp_path, exports.tokenizer())
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "wrong"), [("gpt2", "smollm"), ("smollm", "gpt-2"), ("o200k", "llama-bpe"), ("tekken", "qwen2")]
)
def test_the_probes_tell_similar_pre_tokenizers_apart(kind, wrong, tmp_path, monkeypatch):
    names = {patterns: dict.fromkeys(known, wrong) for patterns, known in splitting._PRE_TOKENIZERS.items()}
    monkeypatch.setattr(splitting, "_PRE_TOKENIZERS", names)
    with pytest.raises(RunError, match="the token ids differ"):
        export(tmp_path, exports.tokenizer(kind))


@needs_llama_cpp
def test_what_llama_cpp_does_of_its_own_accord_is_noted_and_a_templates_arguments_are_kept(tmp_path):
    template = (
        "\n{{ pad_token }}" + tiny.CHATML + "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"
    )
    words = exports.tokenizer("gpt2", template)
    words.add_tokens(["<new>", AddedToken("<mask>", lstrip=True, special=True)])
    folder = exports.save(tmp_path / "model", "llama", words, vocab_size=len(words))
    notes = " ".join(burnish.export(folder, tmp_path / "a.gguf").notes)
    assert "such as '<mask>'" in notes and "<|endoftext|>" in notes and "would set enable_thinking" in notes
    result = burnish.export(folder, tmp_path / "b.gguf", chat_template_kwargs={"enable_thinking": True})
    with programs.serving(result.path) as server:
        assert server.render(tiny.chat("hi")).endswith("<think>") and "enable_thinking" not in str(result.notes)
    (tmp_path / "model" / "generation_config.json").write_text('{"eos_token_id": [2, 3],}', encoding="utf-8")
    with pytest.raises(InputError, match="generation_config"):
        burnish.export(folder, tmp_path / "c.gguf")
