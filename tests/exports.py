"""Tiny models and tokenizers of the kinds that `burnish export` converts."""

import json
import os
import shutil
from functools import cache

import pytest
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from burnish.tools.gguf import probes

import tiny

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")

_GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2}
_GEMMA = _GROUPED | {"head_dim": 16, "query_pre_attn_scalar": 5, "sliding_window": 9}
FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": False, "head_dim": 16, "attention_bias": True, "mlp_bias": True},
    "mistral": _GROUPED | {"sliding_window": None},
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "qwen3": _GROUPED | {"head_dim": 16},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6},
    "phi3": _GROUPED,
}

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LLAMA3 = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_O200K = _TEKKEN.replace("]+|[^", f"]+{_ENDINGS}?|[^").replace(r"]*|\p{N}|", rf"]*{_ENDINGS}?|\p{{N}}{{1,3}}|")
_PATTERNS = {"llama3": _LLAMA3, "qwen2": _LLAMA3.replace("{1,3}", ""), "tekken": _TEKKEN, "o200k": _O200K}
BYTE_LEVEL = ("gpt2", "smollm", *_PATTERNS)
SENTENCEPIECE = ("llama2", "legacy", "gemma", "phi3")
OWN_TOKENIZERS = {"mistral": "llama2", "qwen2": "qwen2", "qwen3": "qwen2", "phi3": "phi3"}
OWN_TOKENIZERS |= {"llama": "llama3", "gemma2": "gemma", "gemma3_text": "gemma"}
WITH_BOS = "{{ bos_token }}" + tiny.CHATML
_SPECIAL = ["<pad>", "<s>", "</s>", "<start>", "<end>", "<unk>", "<|endoftext|>"]
_TEXTS = [probe.text for probe in probes.prompts(tiny.tokenizer(None)) + probes.answered(tiny.tokenizer(None))]


def _learn(pre_tokenizer, alphabet, size):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizer
    core.train_from_iterator(
        _TEXTS, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    model = json.loads(core.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(pair) for pair in model["merges"]]


@cache
def _byte_merges():
    """Many of them cross the places where a pre-tokenizer splits, so a wrong one gives other ids."""
    alphabet, merges = pre_tokenizers.ByteLevel.alphabet(), []
    for kind in ("o200k", "gpt2"):
        merges += _learn(byte_splitter(kind), alphabet, 600)[1]
    merges = list({left + right: (left, right) for left, right in reversed(merges)}.values())[::-1]
    return [*sorted(alphabet), *map("".join, merges)], merges


def byte_splitter(kind):
    if kind in ("gpt2", "smollm"):
        digits = [pre_tokenizers.Digits(individual_digits=True)] * (kind == "smollm")
        return pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    split = pre_tokenizers.Split(Regex(_PATTERNS.get(kind, kind)), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _bpe(tokens, merges, **options):
    return Tokenizer(models.BPE({token: index for index, token in enumerate(_SPECIAL + tokens)}, merges, **options))


def _sentencepiece(kind):
    tokens, merges = _learn(pre_tokenizers.Metaspace(), [], 200)
    core = _bpe([f"<0x{byte:02X}>" for byte in range(256)] + tokens, merges, byte_fallback=True, unk_token="<unk>")
    if kind == "llama2":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prepend = [normalizers.Prepend("▁")] * (kind != "gemma")
        core.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return core


def tokenizer(kind="llama3", template=WITH_BOS, adds_bos=True, **changes):
    """`changes` replace parts of the tokenizer, such as its normalizer."""
    if kind in SENTENCEPIECE:
        core = _sentencepiece(kind)
    else:
        core = _bpe(*_byte_merges(), ignore_merges=kind in ("llama3", "tekken"))
        core.pre_tokenizer, core.decoder = byte_splitter(kind), decoders.ByteLevel()
    strips = {"</s>", "<start>", "<end>"} if kind == "phi3" else ()
    core.add_special_tokens([AddedToken(token, rstrip=token in strips, normalized=False) for token in _SPECIAL])
    core.post_processor = processors.TemplateProcessing(single="<s> " * adds_bos + "$A", special_tokens=[("<s>", 1)])
    for name, part in changes.items():
        setattr(core, name, part)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def model(family="llama", **changes):
    """Its norms and biases are random too, since their first values would hide a fault."""
    torch.manual_seed(0)
    shape = tiny._SHAPE | FAMILIES.get(family, _GROUPED) | changes
    return randomized(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **shape)))


def randomized(network):
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
    return network


def save(folder, family="llama", words=None, **changes):
    words = words or tokenizer()
    words.save_pretrained(folder)
    model(family, **{"vocab_size": len(words) + 9} | changes).save_pretrained(folder)
    return folder


def read(path):
    """Return a file's metadata and its tensors, by name."""
    import gguf

    reader = gguf.GGUFReader(path)
    return {key: field.contents() for key, field in reader.fields.items()}, {item.name: item for item in reader.tensors}


def install(monkeypatch, folder, program, script):
    """Put a shell script on the PATH in place of one of llama.cpp's programs."""
    folder.mkdir(exist_ok=True)
    (folder / program).write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
    (folder / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
