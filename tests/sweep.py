"""What burnish does with an architecture, checked against the model's own forward pass on one row at a time.

As a program, it prints the manual's table: python tests/sweep.py
"""

import json
import logging
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import families
import numpy as np
import torch

from burnish import BurnishError
from burnish.rollout.requests import SamplingParams, SamplingRequest
from burnish.rollout.sampler import LocalSampler

import plain
import steps
import tiny

PROMPT = tiny.words(37, 0) + ":"
ROWS = [{"prompt": PROMPT, "completion": tiny.words(length, length)} for length in (3, 30, 9)] + tiny.completion_rows(2)
COMMON = {
    "Llama 2 and 3, SmolLM2": "llama",
    "Llama 4": "llama4_text",
    "Mistral": "mistral",
    "Mixtral": "mixtral",
    "Qwen2.5": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3 MoE": "qwen3_moe",
    "Qwen3-Next": "qwen3_next",
    "Qwen3.5": "qwen3_5_text",
    "Qwen3.5 MoE": "qwen3_5_moe_text",
    "Gemma 2": "gemma2",
    "Gemma 3": "gemma3_text",
    "Gemma 4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "Phi-3 and Phi-4": "phi3",
    "DeepSeek-V3": "deepseek_v3",
    "DeepSeek-V3.2": "deepseek_v32",
    "GLM-4.5": "glm4_moe",
    "OLMo 3": "olmo3",
    "Granite 4": "granitemoehybrid",
    "Nemotron-H": "nemotron_h",
    "LFM2": "lfm2",
    "Falcon-H1": "falcon_h1",
    "Jamba": "jamba",
    "Mamba 2": "mamba2",
    "GPT-2": "gpt2",
    "BLOOM": "bloom",
}


class Outcome(NamedTuple):
    training: str
    sampling: str
    notices: str


@contextmanager
def listening():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("burnish").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("burnish").removeHandler(handler)


def own_logprobs(model, ids, start):
    ids = torch.tensor([ids], dtype=torch.long)
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0, start - 1 : -1]
    return logits.log_softmax(1).gather(1, ids[0, start:, None])[:, 0]


def check(name, folder):
    with listening() as messages:
        try:
            training, sampling = _check(name, folder, messages)
        except BurnishError as error:
            return Outcome("refused", "refused", str(error))
    return Outcome(training, sampling, " ".join(message for message in messages if "slower" in message))


def _check(name, folder, messages):
    settings = {"micro_batch_tokens": 10_000, "train_sampling_strategy": "sequential", "learning_rate": 0.0}
    try:
        model = families.model(name)
    except Exception:
        if name not in families.UNBUILDABLE:
            raise
        (folder := Path(folder, "model")).mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": name}), encoding="utf-8")
        steps.make("SFT", str(folder), folder.parent, ROWS, settings)
        raise
    copy = plain.copy_of(model)
    trainer = steps.make("SFT", model, folder, ROWS, settings | {"router_aux_loss_coef": 0})
    loss = -torch.cat([own_logprobs(copy, *plain.encode(**row)) for row in ROWS]).mean()
    plain.assert_same_step(trainer, copy, loss, tolerance=2e-4)
    if getattr(model.config.get_text_config(), "router_aux_loss_coef", 0):
        steps.make("SFT", model, folder, ROWS, settings | {"micro_batch_tokens": 90}).train()

    runner, prompt = trainer.model_wrapper.runner, tiny.tokenizer().encode(PROMPT)
    sampler = LocalSampler(trainer.model_wrapper, 3)
    requests = [SamplingRequest(np.array(ids, np.int32), [1, 2], 12) for ids in (prompt, prompt[:18])]
    for request, group in zip(requests, sampler.sample(requests, SamplingParams()), strict=True):
        for completion in group:
            ids, start = [*request.prompt, *completion.ids], len(request.prompt)
            expected = own_logprobs(copy, ids, start).detach()
            if name == "prophetnet" or "see later ones" in " ".join(messages):  # Later tokens change its logits.
                rows = (torch.tensor([ids[:stop]]) for stop in range(start, len(ids)))
                expected = torch.stack([copy(row).logits[0, -1] for row in rows]).log_softmax(1)[range(12), ids[start:]]
            torch.testing.assert_close(torch.from_numpy(completion.logprobs), expected, atol=2e-3, rtol=0)

    said = " ".join(messages)
    if not runner.can_pack:
        assert "separate rows" in said
        return "separate rows", "no cache" if "without a cache" in said else "`generate`"
    if runner.packed_limit:
        assert "runs alone" in said
        return "packed up to a length", "engine up to that length"
    in_engine = sampler._suits_engine(requests[0])
    assert in_engine or "through generate" in said
    training = "packed, but recurrent layers repeat a prefix" if runner.mixer_traits.fork_problem else "packed"
    return training, "engine" if in_engine else "`generate`"


def table_row(title, outcome):
    return f"| {title} | `{COMMON[title]}` | {outcome.training} | {outcome.sampling} |"


if __name__ == "__main__":
    for title, name in COMMON.items():
        with TemporaryDirectory() as folder:
            sys.stdout.write(table_row(title, check(name, folder)) + "\n")
