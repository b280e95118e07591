"""Tools, environments and `rollout_func` give TRL's messages, tokens, metrics and losses."""

import copy
import re
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import datasets
import numpy as np
import pytest
from tokenizers import AddedToken

from burnish.data.chat import ChatTemplate
from burnish.rollout.requests import Completion
from burnish.rollout.sampler import LocalSampler
from burnish.rollout.turns import WholeTurns

import agents
import tiny

pytestmark = pytest.mark.peers
METRICS = "loss grad_norm reward num_tokens tools/call_frequency tools/failure_frequency completions/mean_length"
METRICS += " completions/max_length completions/min_terminated_length completions/clipped_ratio"
FAMILIES = "qwen2_5 qwen3 qwen3_5_nothink qwen3_coder llama3_1 gptoss glm4moe gemma4 lfm2_2_5 deepseekv3_v4"


def tokenizer_of(family):
    source = (Path(import_module("trl").__file__).with_name("chat_templates") / f"{family}.jinja").read_text("utf-8")
    tokenizer = tiny.tokenizer(source)
    tags = set(re.findall(r'<[|\N{FULLWIDTH VERTICAL LINE}][^<>\s\'"]+>|<[a-z_]+\|>|<\|"\|>', source))
    tokenizer.add_tokens([AddedToken(tag, special=True) for tag in sorted(tags)])
    return tokenizer


class Script:
    """Stands in for sampling in both libraries. A turn follows from the tokens before it."""

    def __init__(self, tokenizer):
        template, self.turns = ChatTemplate(tokenizer), []
        self.ends, question = [2, *template.stop_token_ids], tiny.chat("?")
        prompt = template.apply(question, add_generation_prompt=True)
        calls = [("add", {"a": 1, "b": 2}), ("add", {"a": 30, "b": 4}), ("other", {}), ("add", {"a": 1})]
        turns = [
            {"content": "", "tool_calls": [{"type": "function", "function": {"name": n, "arguments": a}}]}
            for n, a in calls
        ]
        for turn in (*turns, {"content": "Three."}, {"content": "I do not know."}):
            text = template.apply([*question, template.adapt({"role": "assistant", **turn})])
            ending = template.call_ending if "tool_calls" in turn else template.answer_ending
            assert text.startswith(prompt)
            ids = tokenizer.encode(text[len(prompt) :] + ending.missing)
            self.turns.append(ids[: next(at for at, token in enumerate(ids) if token in self.ends) + 1])

    def __call__(self, context, index):
        return self.turns[(sum(context) + index) % len(self.turns)]


class Steady(agents.Counter):
    def reset(self, level, **row):
        self.total = level
        return f" from {level}"


def run(library, family, folder, monkeypatch, arguments, **changes):
    tokenizer, recorder, module = tokenizer_of(family), agents.Recorder(), import_module(library)
    script = Script(tokenizer)
    model = tiny.model(vocab_size=len(tokenizer), eos_token_id=script.ends, max_position_embeddings=8192)

    def for_trl(self, prompt_ids, images, fields, num_generations, **options):
        turns = [script(ids, index % num_generations) for index, ids in enumerate(prompt_ids)]
        return copy.deepcopy(turns), None, None

    def for_burnish(request):
        for index in range(len(request.seeds)):
            whole = script(request.prompt.tolist(), 0 if request.drawn else index)
            ids = np.array(whole[: request.max_tokens], np.int32)
            yield Completion(ids, np.zeros(len(ids), "f"), np.zeros(len(ids), "f"), len(ids) < len(whole))

    monkeypatch.setattr(import_module("trl").GRPOTrainer, "_generate_single_turn", for_trl)
    turns = nullcontext(WholeTurns(lambda request: list(for_burnish(request))))
    monkeypatch.setattr(LocalSampler, "turns", lambda *arguments: turns)
    settings = {"num_generations": 4, "per_device_train_batch_size": 8, "max_steps": 2, "shuffle_dataset": False}
    settings |= {"learning_rate": 1e-3, "max_completion_length": 400} | changes
    args, rows = (
        module.GRPOConfig(**tiny.settings(folder / library, **settings)),
        datasets.Dataset.from_list(agents.rows()),
    )
    trainer = module.GRPOTrainer(model, recorder, args, rows, processing_class=tokenizer, **arguments)
    trainer.train()
    seen = [{name: each[name] for name in each.keys() - {"environments"}} for each in recorder.episodes]
    return seen, trainer.state.log_history[:2], set(recorder.episodes[0])


def assert_same(*script, names=METRICS, **changes):
    (ours, our_logs, our_columns), (theirs, their_logs, their_columns) = (
        run(library, *script, **changes) for library in ("burnish", "trl")
    )
    assert ours == theirs and our_columns == their_columns
    for mine, other in zip(our_logs, their_logs, strict=True):
        for name in names.split():
            assert mine[name] == pytest.approx(other[name], rel=1e-3, abs=1e-5), name
    return ours


@pytest.mark.parametrize("family", FAMILIES.split())
def test_tools(family, tmp_path, monkeypatch):
    episodes = assert_same(family, tmp_path, monkeypatch, {"tools": [agents.add]})
    assert max(len(each["completions"]) for each in episodes) >= 3


@pytest.mark.parametrize(
    "changes",
    [
        {"max_tool_calling_iterations": 1},
        {"max_completion_length": 170, "mask_truncated_completions": True},
        {
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "num_iterations": 2,
            "top_entropy_quantile": 1.0,
        },
    ],
)
def test_an_environment(tmp_path, monkeypatch, changes):
    names = METRICS if "num_iterations" not in changes else "loss grad_norm"
    assert_same("qwen2_5", tmp_path, monkeypatch, {"environment_factory": Steady}, names=names, **changes)


def test_rollout_func(tmp_path, monkeypatch):
    def rollout(prompts, trainer):
        ids = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
        completions = [[70, 80, 90 + index, 2][: 2 + index % 3] for index in range(len(prompts))]
        masks = [[1, 0, 1, 1][: len(each)] for each in completions]
        logprobs = [[0.0] * len(each) for each in completions]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": logprobs, "env_mask": masks, "n": [1] * 8}

    assert_same("qwen2_5", tmp_path, monkeypatch, {"rollout_func": rollout}, names=re.sub(r"tools/\w+", "", METRICS))
