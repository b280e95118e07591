"""Compares what llama.cpp does with a file with what the trained model does."""

import re
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase as Tokenizer

from burnish.data.chat import ChatTemplate, probe_tool, shared_length
from burnish.models.parts import Model
from burnish.models.reopening import fp32_logits, quietly
from burnish.tools.gguf import probes
from burnish.tools.gguf.architecture import Architecture
from burnish.tools.gguf.programs import CONTEXT, Server, ServerError
from burnish.tools.gguf.vocabulary import Vocabulary, token_difference
from burnish.utils import RunError
from burnish.utils.fingerprint import values_of

_POSITIONS = 16  # of each text
_TOP_TOKENS = 1000
_END_LIKE = re.compile(
    r"(?i)(?=[<\[].*[>\]]$).*(end|eo[mst]|/s>|stop|return|call|turn|fim|repo|file|pad(?!\d)|flush|response).*"
)
_MAX_END_LIKE = 100
_LOWEST_LOGPROB = -60.0  # llama.cpp reports the logs of fp32 probabilities, which run out of digits further down.
# The error of the log-probabilities, as a share of their spread, that rounding explains in an unquantized file.
_TOLERANCE = {"f32": 0.001, "bf16": 0.1}
_GEMMA_TOLERANCE = 0.01  # llama.cpp looks GELU up in a table of fp16 values.


class Prediction(NamedTuple):
    """What the trained model predicts after some tokens."""

    ids: list[int]
    logprobs: Tensor  # the trained model's for the next token, [vocabulary]


class Distance(NamedTuple):
    """How far llama.cpp's predictions are from the trained model's."""

    kl: float
    error: float  # of the log-probabilities, as a share of their spread


def _fail(problem: str) -> NoReturn:
    raise RunError(f"The file failed its check, so nothing was exported: {problem}. `--verify false` skips the check.")


def predict(model: Model, tokenizer: Tokenizer, architecture: Architecture) -> list[Prediction]:
    """Return the trained model's predictions for the last tokens of a few answers."""
    limit, predictions = min(architecture.metadata["context_length"], CONTEXT) - 2, []
    short = architecture.metadata.get("rope.scaling.original_context_length", CONTEXT)
    for probe in probes.answered(tokenizer):
        ids = probes.trained_ids(tokenizer, probe)[:-1][:limit]
        # llama.cpp chooses longrope's factors by its context. Padding makes transformers choose the same.
        padding = ids[-1:] * (short + 1 - len(ids)) if short < CONTEXT else []
        with quietly():
            logits = fp32_logits(model, torch.tensor([ids + padding]), torch.device("cpu"), values_of)[0]
        ends = range(1, len(ids) + 1)[-_POSITIONS:]
        predictions += [Prediction(ids[:end], logits[end - 1].double().log_softmax(-1)) for end in ends]
    return predictions


def measure(server: Server, predictions: list[Prediction], tokenizer: Tokenizer) -> Distance:
    """Compare the likeliest tokens at each position. For the KL, all the others count as one."""
    letter = tokenizer.encode("a", add_special_tokens=False)[-1]  # No probabilities come with half a character.
    kls, errors, spreads = [], [], []
    for ids, logprobs in predictions:
        (reply,) = server.force(ids, letter, n_probs=min(_TOP_TOKENS, len(logprobs)))["completion_probabilities"]
        if any(entry["logprob"] is None for entry in reply["top_logprobs"]):
            _fail("llama.cpp computes NaN with it. Try another quantization")
        top = [entry for entry in reply["top_logprobs"] if entry["logprob"] > _LOWEST_LOGPROB]
        found = torch.tensor([entry["logprob"] for entry in top], dtype=torch.float64)
        expected = logprobs[[entry["id"] for entry in top]]
        # The rest is known only as well as fp32 sums to one.
        p, q = (torch.cat([side.exp(), (1 - side.exp().sum()).clamp(min=1e-6)[None]]) for side in (expected, found))
        p, q = p / p.sum(), q / q.sum()
        kls.append(torch.xlogy(p, p / q).sum())
        errors.append((found - expected).var(correction=0))
        spreads.append(expected.var(correction=0))
    error = (torch.stack(errors).sum() / torch.stack(spreads).sum().clamp(min=1e-6)).sqrt()
    return Distance(max(torch.stack(kls).mean().item(), 0.0), error.item())


def check_conversion(distance: Distance, precision: str, architecture: Architecture) -> None:
    """Raise unless an unquantized file predicts what the model does."""
    allowed = max(_TOLERANCE[precision], _GEMMA_TOLERANCE if architecture.is_gemma else 0)
    if not distance.error <= allowed:
        _fail(
            f"before any quantization, its next-token probabilities are not the trained model's (KL {distance.kl:.2g};"
            f" the logits are off by {distance.error:.1%} of their spread, and {allowed:.1%} is allowed)"
        )


def check_prompts(server: Server, tokenizer: Tokenizer, vocabulary: Vocabulary) -> list[str]:
    """Raise unless ordinary prompts get the trained text and ids. Return notes on the unusual ones that do not."""
    for probe in probes.prompts(tokenizer):
        text = probe.text
        if probe.chat is not None:
            text = server.render(probe.chat)
            if difference := _text_difference(text, probe.text, vocabulary):
                _fail(f"the rendered prompt differs: {difference}")
        if (found := server.tokenize(text)) != (expected := probes.trained_ids(tokenizer, probe)):
            _fail(f"the token ids differ: {token_difference(tokenizer, found, expected)}")
    notes = _check_tools(server, tokenizer, vocabulary) if tokenizer.chat_template else []
    for label, probe in vocabulary.unusual.items():
        if (found := server.tokenize(probe.text)) != (expected := probes.trained_ids(tokenizer, probe)):
            notes.append(f"The token ids differ for {label}: {token_difference(tokenizer, found, expected)}.")
    return notes


def _check_tools(server: Server, tokenizer: Tokenizer, vocabulary: Vocabulary) -> list[str]:
    """llama.cpp has its own ways with tools, which no file can change. So a difference is only noted."""
    template, chat = ChatTemplate(tokenizer), probes.as_chat("What is the time?")
    tools: list[object] = [{"type": "function", "function": probe_tool("look_up", "Look it up.")}]
    if "look_up" not in (expected := template.try_apply(chat, tools, add_generation_prompt=True)):
        return []
    try:
        difference = _text_difference(server.render(chat, tools=tools), expected, vocabulary)
    except ServerError:
        difference = "llama.cpp refuses it"
    return [f"The rendered prompt differs for a chat with tools: {difference}."] if difference else []


def _text_difference(found: str, trained: str, vocabulary: Vocabulary) -> str:
    """llama.cpp takes the BOS off a rendered prompt if it adds one when it tokenizes."""
    found, trained = found.removeprefix(vocabulary.bos), vocabulary.lead + trained.removeprefix(vocabulary.bos)
    if found == trained:
        return ""
    around = slice(max(shared_length(found, trained) - 20, 0), shared_length(found, trained) + 40)
    return f"llama.cpp writes {found[around]!r} where training wrote {trained[around]!r}"


def check_stopping(server: Server, tokenizer: Tokenizer, vocabulary: Vocabulary) -> list[str]:
    """Make llama.cpp generate each stop token, and then a letter. It must stop at all but the letter.

    It also knows some end tokens by their text, whatever a file says. Return a note on those.
    """
    letter = tokenizer.encode("a", add_special_tokens=False)[-1]

    def stops_at(token: int) -> bool:
        return server.force([letter], token)["stop_type"] == "eos"

    for token, text in ({letter: "a"} | vocabulary.stop_tokens).items():
        if (stops := stops_at(token)) != (token in vocabulary.stop_tokens):
            _fail(f"llama.cpp {'stops' if stops else 'does not stop'} at {text!r}, unlike the trained model")
    tokens = enumerate(vocabulary.metadata["tokenizer.ggml.tokens"])
    alike = [
        (token, text) for token, text in tokens if _END_LIKE.fullmatch(text) and token not in vocabulary.stop_tokens
    ]
    further = [text for token, text in alike[:_MAX_END_LIKE] if stops_at(token)]
    note = f"llama.cpp also stops at {', '.join(further)}, which matters only if the model writes one of them."
    return [note] if further else []
