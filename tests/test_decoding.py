"""What rewards get of a completion whose reasoning the prompt has opened."""

from pathlib import Path

import numpy as np
import pytest

from burnish.rewards import think_format_reward
from burnish.rollout.requests import Completion

import steps
import tiny

THINKING = tiny.CHATML.replace("<start>assistant\n{% endif", "<start>assistant\n<think>\n{% endif")
NOT_THINKING = THINKING.replace("<think>\n", "<think>\n\n</think>\n\n")
QUESTION = tiny.chat("Weather?")
SAMPLE = "Hmm</think>Cold"


class FixedSampler:
    def __init__(self, ids):
        self.completion = Completion(np.array(ids, np.int32), *np.zeros((2, len(ids)), np.float32), False)

    def sample(self, requests, sampling):
        return [[self.completion] * len(request.seeds) for request in requests]


def rewarded(folder, tokenizer, prompt=QUESTION, sample=SAMPLE, method="GRPO"):
    """Return the text that a reward function gets, and the logged `think_format_reward`."""
    ids, seen = tokenizer.encode(f"{sample}<eos>"), []

    def spy(completions, completion_ids, **columns):
        assert completion_ids[0] == ids
        seen.append(completions[0] if isinstance(prompt, str) else completions[0][0]["content"])
        return [0] * len(completions)

    settings = {"batch_size": 2, "max_completion_length": 32} | ({} if "DPO" in method else {"num_generations": 2})
    arguments = {"processing_class": tokenizer, "reward_funcs": [think_format_reward, spy]}
    trainer = steps.make(method, tiny.model(), folder, [{"prompt": prompt}], settings, FixedSampler(ids), **arguments)
    return seen, trainer.evaluate([{"prompt": prompt}])["eval_rewards/think_format_reward/mean"]


@pytest.mark.parametrize("method", ["GRPO", "RLOO", "OnlineDPO"])
def test_a_completion_begins_with_the_templates_think(method, tmp_path):
    assert rewarded(tmp_path, tiny.tokenizer(THINKING), method=method) == ([f"<think>\n{SAMPLE}"], 1)


@pytest.mark.parametrize(
    ("template", "prompt", "sample", "text", "reward"),
    [
        (THINKING, QUESTION, "Hmm", "<think>\nHmm", 0),
        (THINKING, QUESTION, f"<think>{SAMPLE}", f"<think>\n<think>{SAMPLE}", 0),
        (NOT_THINKING, QUESTION, SAMPLE, SAMPLE, 0),
        (tiny.CHATML, tiny.chat("Say <think>"), SAMPLE, SAMPLE, 0),
        (tiny.CHATML, QUESTION, f"<think>{SAMPLE}", f"<think>{SAMPLE}", 1),
        (tiny.CHATML, tiny.chat("Weather?", "<think>"), SAMPLE, SAMPLE, 1),
        (tiny.CHATML, "Weather? <think>\n", SAMPLE, SAMPLE, 1),
    ],
    ids=["unclosed", "opened twice", "closed by the template", "typed", "sampled", "prefilled", "string"],
)
@pytest.mark.parametrize("are_special", [False, True])
def test_only_an_open_think_counts(template, prompt, sample, text, reward, are_special, tmp_path):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=are_special)
    assert rewarded(tmp_path, tokenizer, prompt, sample) == ([text], reward)


@pytest.mark.peers
def test_every_template_of_trl_rewards_a_closed_think(tmp_path):
    folder, opened = Path(pytest.importorskip("trl").__file__).with_name("chat_templates"), set()
    for path in sorted(folder.glob("*.jinja")):
        tokenizer = tiny.tokenizer(path.read_text(encoding="utf-8"))
        prompt = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
        is_open = prompt.rstrip().endswith("<think>")
        opened |= {path.stem} if is_open else set()
        assert rewarded(tmp_path, tokenizer)[1] == is_open, path.stem
    assert {"qwen3_thinking_2507", "deepseek_r1_distill"} <= opened
