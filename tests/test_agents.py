"""Episodes with tools and environments: what is trained, what rewards get, and what waits for what."""

import asyncio
import json
import random
import threading
import time
from itertools import pairwise

import numpy as np
import pytest
import torch
from peft import LoraConfig

import burnish
from burnish import BurnishError
from burnish.data.sequence import prefix_ids
from burnish.environments import group_seed
from burnish.rollout.engine import Engine
from burnish.utils.seeds import derive_seed
from burnish.utils.terms import Round

import agents
import plain
import tiny

THINKING = (*agents.CALLS, agents.THOUGHT)
TEMPLATES = {"keeping": agents.KEEPING, "forgetting": agents.FORGETTING}


def in_order(turns, args, prompts=2):
    seeds = (derive_seed(args.seed, "sample", 0, 0, row, index) for row in range(prompts) for index in range(4))
    return [turns[seed] for seed in seeds]


def plain_loss(kind, logps, rewards):
    """At a ratio of 1, each of these losses has REINFORCE's gradient, with its own weight for a token."""
    centered = rewards - rewards.mean(1, keepdim=True)
    advantages = (centered * 4 / 3 if kind == "rloo" else centered / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    sums = torch.stack([each.mean() if kind in ("grpo", "gspo") else each.sum() for each in logps])
    return -(advantages * sums).sum() / (sum(map(len, logps)) if kind == "dapo" else len(logps))


LOSSES = {
    "dapo": {},
    "grpo": {"loss_type": "grpo"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "off_policy_mask_threshold": 1.0},
    "rloo": {"kind": "RLOO", "beta": 0.0},
}
SWITCHES = {
    "as it is": {},
    "micro-batches": {"micro_batch_tokens": 50},
    "no sharing": {"disabled_fast_paths": ["shared_prefixes"]},
    "recomputed": {"gradient_checkpointing": True},
    "offloaded": {"activation_offloading": True},
}


@pytest.mark.parametrize(
    ("template", "loss", "switch", "architecture"),
    tiny.covering(TEMPLATES, LOSSES, SWITCHES, ("llama", "gemma2", "gpt2", "hybrid")),
)
def test_each_turn_is_trained_in_the_context_in_which_it_was_sampled(
    tmp_path, monkeypatch, template, loss, switch, architecture
):
    turns, recorder, model = agents.spy_on_turns(monkeypatch), agents.Recorder(), tiny.model(architecture)
    reference, changes = (
        plain.copy_of(model),
        LOSSES[loss] | SWITCHES[switch] | {"max_completion_length": 250, "batch_size": 12},
    )
    arguments = {"reward_funcs": recorder}
    trainer = agents.make(
        tmp_path, template=TEMPLATES[template], words=THINKING, model=model, arguments=arguments, **changes
    )
    _, gradients = trainer.compute_gradients(trainer.train_examples[:3])

    episodes, logps = in_order(turns, trainer.args, prompts=3), []
    for episode in episodes:
        distributions, tokens = agents.plain_distributions(reference, episode, trainer.args)
        logps.append(distributions.gather(1, tokens[:, None])[:, 0])
        sampled = np.concatenate([turn.logprobs for _, turn in episode])
        torch.testing.assert_close(logps[-1].detach(), torch.from_numpy(sampled), atol=1e-4, rtol=0)
    rewards = torch.tensor(agents.reward([each["completion_ids"] for each in recorder.episodes])).view(3, 4)
    plain_loss(loss, logps, rewards).backward()
    expected = {name: weight.grad for name, weight in reference.named_parameters()}
    torch.testing.assert_close(gradients, expected, atol=2e-5, rtol=1e-3)

    pairs = [(before, after) for episode in episodes for before, (after, _) in pairwise(episode)]
    grows = [after[: len(context) + len(turn.ids)] == [*context, *turn.ids] for (context, turn), after in pairs]
    assert len(grows) > 3 and all(grows) == (template == "keeping")


def test_a_rewritten_context_is_the_one_that_the_template_renders(tmp_path, monkeypatch):
    turns, recorder = agents.spy_on_turns(monkeypatch), agents.Recorder()
    words, arguments = (agents.CALLS[0], agents.THOUGHT), {"reward_funcs": recorder}
    trainer = agents.make(tmp_path, template=agents.FORGETTING, words=words, arguments=arguments)
    trainer.compute_gradients(trainer.train_examples[:2])
    tokenizer, compared = trainer.processing_class, 0
    for episode, seen in zip(in_order(turns, trainer.args), recorder.episodes, strict=True):
        starts = [index for index, message in enumerate(seen["completions"]) if message["role"] == "assistant"]
        for (context, _), previous, start in zip(episode[1:], starts, starts[1:], strict=False):
            if "reasoning_content" in seen["completions"][previous]:
                chat, compared = seen["prompts"] + seen["completions"][:start], compared + 1
                options = {"tools": [agents.add], "add_generation_prompt": True, "return_dict": False}
                assert context == tokenizer.apply_chat_template(chat, **options)
    assert compared


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_shared_prefix_is_computed_once_at_any_depth(tmp_path, template):
    trainer = agents.make(
        tmp_path,
        template=TEMPLATES[template],
        words=THINKING,
        num_generations=32,
        batch_size=32,
        max_completion_length=120,
        micro_batch_tokens=8000,
    )
    (step,) = trainer.prepare_steps(trainer.train_examples[:1], Round(0))
    (batch,) = step.batches
    distinct, prompt = len(set(prefix_ids(batch.sequences))), len(trainer.train_examples[0].ids)
    assert distinct <= len(batch) <= distinct + len(batch.sequences)  # A sequence never shares its last token.
    assert max(segment.context for segment in batch.segments) > prompt + 10
    assert (len(batch.sequences) > len(batch.lengths)) == (template == "forgetting")


@pytest.mark.parametrize("template", TEMPLATES)
def test_an_episode_keeps_its_cache_over_a_call(tmp_path, monkeypatch, template):
    turns, sizes = agents.spy_on_turns(monkeypatch), []
    trainer = agents.make(tmp_path, template=TEMPLATES[template], words=THINKING)
    trainer._generator.generate(trainer.train_examples[:1], Round(1), 2)  # The first round also probes.
    turns.clear()
    with trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel())):
        trainer._generator.generate(trainer.train_examples[3:], Round(0), 8)
    new, prompt = 0, len(trainer.train_examples[3].ids)
    for episode in turns.values():
        ends = [episode[0][0], *([*context, *turn.ids] for context, turn in episode)]
        for before, after in pairwise(ends):
            new += len(after) - next(
                (i for i, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), len(before)
            )
    assert max(map(len, turns.values())) > 2
    assert sum(sizes) <= prompt + new + sizes.count(2)  # A single row is padded to two.


def test_rewards_get_the_messages_and_the_metrics_count_sampled_tokens(tmp_path, monkeypatch):
    turns, recorder = agents.spy_on_turns(monkeypatch), agents.Recorder()
    trainer = agents.make(tmp_path, arguments={"reward_funcs": recorder}, max_completion_length=400)
    trainer.train()
    episodes, results = in_order(turns, trainer.args), recorder.messages("tool")
    calls = [call for message in recorder.messages("assistant") for call in message.get("tool_calls", ())]
    assert {json.dumps(each) for each in results} == {
        json.dumps({"role": "tool", "name": "add", "content": text}) for text in ("3", "34")
    }
    assert {"type": "function", "function": {"name": "add", "arguments": {"a": 30, "b": 4}}} in calls
    for episode, seen in zip(episodes, recorder.episodes, strict=True):
        context, last = episode[-1]
        assert seen["completion_ids"] == [*context, *last.ids][len(episode[0][0]) :]
        assert seen["prompts"] == agents.rows()[seen["level"]]["prompt"] and "environments" not in seen
    lengths = [sum(len(turn.ids) for _, turn in episode) for episode in episodes]
    assert tiny.logged(trainer, "completions/mean_length") == [np.mean(lengths)]
    assert tiny.logged(trainer, "tools/call_frequency") == [len(calls) / 8]
    assert tiny.logged(trainer, "tools/failure_frequency") == [0]


@pytest.mark.parametrize("limit", [0, 1])
def test_the_iterations_and_the_tokens_of_an_episode_are_bounded(tmp_path, limit):
    recorder = agents.Recorder()
    settings = {"max_tool_calling_iterations": limit, "max_completion_length": 50, "batch_size": 16}
    agents.make(tmp_path, arguments={"reward_funcs": recorder}, **settings).train()
    turns = [sum(each["role"] == "assistant" for each in episode["completions"]) for episode in recorder.episodes]
    assert max(turns) == limit + 1
    assert max(len(episode["completion_ids"]) for episode in recorder.episodes) <= 50
    assert all(episode["completions"][-1]["role"] == "assistant" for episode in recorder.episodes)


def test_an_episode_ends_within_a_table_of_positions(tmp_path):
    recorder, model = agents.Recorder(), tiny.model("gpt2", n_positions=90)
    trainer = agents.make(tmp_path, model=model, arguments={"reward_funcs": recorder}, max_steps=2)
    trainer.train()
    prompts = [len(trainer.train_examples[each["level"]].ids) for each in recorder.episodes]
    totals = [prompt + len(each["completion_ids"]) for prompt, each in zip(prompts, recorder.episodes, strict=True)]
    assert 70 < max(totals) <= 90


@pytest.mark.parametrize("is_async", [False, True])
def test_tools_run_at_once_and_a_slow_one_holds_up_no_other_episode(tmp_path, monkeypatch, is_async):
    """The first call returns only when another episode has had two more turns."""
    turns, first, waited = agents.spy_on_turns(monkeypatch), threading.Lock(), []

    def is_overtaken():
        return any(len(episode) > 2 for episode in list(turns.values()))

    def plain_add(a, b):
        if first.acquire(blocking=False):
            deadline = time.monotonic() + 20
            while not is_overtaken() and time.monotonic() < deadline:
                time.sleep(0.002)
            waited.append(is_overtaken())
        return a + b

    async def async_add(a, b):
        return await asyncio.to_thread(plain_add, a, b)

    tools = [agents.tool(async_add if is_async else plain_add)]
    agents.make(tmp_path, arguments={"tools": tools}, max_completion_length=200, batch_size=16).train()
    assert waited == [True]


def jittery(seed):
    delays = random.Random(seed)

    def add(a, b):
        time.sleep(delays.choice([0, 0, 0.002, 0.02]))
        return a + b

    return agents.tool(add)


TIMED = {
    "llama": {},
    "bf16": {"bf16": True},
    "lora": {"arguments": {"peft_config": LoraConfig(r=2, init_lora_weights=False)}},
    "forgetting": {"template": agents.FORGETTING},
    "gemma2": {},
    "gpt2": {},
    "experts": {},
    "hybrid": {},
    "bloom": {},
}


@pytest.mark.parametrize("case", tiny.quick(TIMED, "llama", "bf16", "forgetting", "experts"))
def test_timing_changes_no_bit_of_an_episode(tmp_path, monkeypatch, case):
    runs, invariant, step = [], set(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: invariant.add(engine.is_invariant) or step(engine))
    for seed in range(2):
        changes, model = dict(TIMED[case]), tiny.model(case if case in tiny.ARCHITECTURES else "llama")
        arguments = changes.pop("arguments", {}) | {"tools": [jittery(seed)]}
        trainer = agents.make(
            tmp_path, words=THINKING, model=model, arguments=arguments, max_completion_length=150, **changes
        )
        with trainer._weights.compute_precision():
            groups, _ = trainer._generator.generate(trainer.train_examples, Round(0), 6)
        runs.append([(each.logprobs.tobytes(), each.entropies.tobytes()) for g in groups for each in g.completions])
    assert runs[0] == runs[1]
    assert invariant == {"gpt2": {False}, "experts": {False}, "hybrid": {False}, "bloom": set()}.get(case, {True})


# Environments


def test_an_environment_gives_tools_an_observation_and_a_reward(tmp_path):
    recorder, agents.Counter.made = agents.Recorder(), 0
    arguments = {"tools": None, "environment_factory": agents.Counter}
    totals = []

    def total(environments, **columns):
        totals.extend((each.total, each.row) for each in environments)
        return [0.0] * len(environments)

    arguments["reward_funcs"] = [recorder, total]
    trainer = agents.make(tmp_path, arguments=arguments, max_steps=2, reward_weights=[2, 1], max_completion_length=400)
    trainer.train()
    assert agents.Counter.made == 8 and trainer.reward_func_names == ["recorder", "total", "Counter"]
    starts = set()
    for seen, (end, row) in zip(recorder.episodes, totals, strict=True):
        text, _, start = seen["prompts"][0]["content"].partition(" from ")
        calls = [call["function"]["arguments"] for each in seen["completions"] for call in each.get("tool_calls", ())]
        assert row == agents.rows()[seen["level"]] and text == row["prompt"][0]["content"]
        assert end == int(start) + sum(sum(each.values()) for each in calls)
        results = [int(each["content"]) for each in seen["completions"] if each["role"] == "tool"]
        assert results == sorted(results)  # The calls of a turn keep their order.
        starts.add(start)
    assert len(starts) > 4
    first = [end % 7 for end, _ in totals[:8]]
    assert tiny.logged(trainer, "rewards/Counter/mean")[0] == pytest.approx(np.mean(first))
    expected = 2 * tiny.logged(trainer, "rewards/recorder/mean")[0] + np.mean(first)
    assert tiny.logged(trainer, "reward")[0] == pytest.approx(expected)


class Riddle:
    """It has no tools, and both of its methods are async."""

    async def reset(self, **row):
        self.row, self.seed = row, group_seed()
        return "<end> riddle"

    async def get_reward(self, completion):
        return len(completion[-1]["content"])


def test_the_column_environment_picks_one_of_several(tmp_path):
    recorder, names = agents.Recorder(), ["count", "riddle", "riddle", "count"]
    factories = {"count": agents.Counter, "riddle": Riddle}
    arguments = {"tools": None, "environment_factory": factories, "reward_funcs": recorder}
    trainer = agents.make(
        tmp_path, arguments=arguments | {"train_dataset": [{"environment": n} for n in names]}, batch_size=16
    )
    trainer.train()
    riddles = [each for each in recorder.episodes if each["environment"] == "riddle"]
    assert all(type(each["environments"]) is factories[each["environment"]] for each in recorder.episodes)
    assert all(each["environments"].row == {} for each in recorder.episodes)
    assert all(len(each["completions"]) == 1 and each["prompts"] == tiny.chat("<end> riddle") for each in riddles)
    seeds = [each["environments"].seed for each in riddles]
    assert len(set(seeds[:4])) == len(set(seeds[4:])) == 1 and seeds[0] != seeds[4]
    lengths = [len(each["completions"][0]["content"]) for each in riddles]
    assert tiny.logged(trainer, "rewards/Riddle/mean") == [np.mean(lengths)]
    with pytest.raises(BurnishError, match=r"row 1: its environment 'cuont' is not among .*'count'"):
        agents.make(tmp_path, arguments=arguments | {"train_dataset": [{"environment": "cuont"}]})


def test_an_environment_needs_no_rows_and_no_other_reward(tmp_path):
    arguments = {"tools": None, "environment_factory": agents.Counter, "reward_funcs": None, "train_dataset": None}
    trainer = agents.make(tmp_path, kind="RLOO", arguments=arguments, max_steps=2)
    trainer.train()
    assert len(tiny.logged(trainer, "rewards/Counter/mean")) == 2
    with pytest.raises(BurnishError, match="give a train_dataset or max_steps"):
        agents.make(tmp_path / "again", arguments=arguments, max_steps=-1).train()


def undocumented(a):
    return a


class Broken(agents.Counter):
    def reset(self, **row):
        return 1 / 0


class Wordless(agents.Counter):
    def reset(self, **row):
        return {"observation": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"template": "{% for each in messages %}{{ each.content }}{% endfor %}"}, "cannot render a tool call"),
        ({"template": None}, "the tokenizer has none"),
        (
            {"template": agents.KEEPING.replace("| tojson", "| string | upper | lower")},
            "Set tokenizer.response_template",
        ),
        ({"arguments": {"tools": [undocumented]}}, "A tool needs type hints"),
        ({"arguments": {"tools": ["add"]}}, "not str"),
        ({"arguments": {"environment_factory": agents.Counter}}, "Two tools have the name 'add'"),
        ({"arguments": {"environment_factory": dict}}, "needs a method reset"),
        ({"arguments": {"environment_factory": agents.Counter()}}, "a class or a function, not Counter"),
        ({"arguments": {"train_dataset": tiny.prompt_rows()}}, "row 1: a prompt with tools must be a list of messages"),
        ({"kind": "AsyncGRPO", "arguments": {"rollout_func": print}}, "GRPOTrainer and RLOOTrainer take it"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, changes, message):
    with pytest.raises(BurnishError, match=message):
        agents.make(tmp_path, **changes)


@pytest.mark.parametrize(
    ("factory", "message"),
    [(Broken, r"Broken.reset raised ZeroDivisionError.* on train_dataset, row"), (Wordless, "reset returned dict")],
)
def test_a_reset_that_fails_names_its_row(tmp_path, factory, message):
    with pytest.raises(BurnishError, match=message):
        agents.make(tmp_path, arguments={"tools": None, "environment_factory": factory}).train()


# rollout_func


def scripted(prompts, trainer, **changes):
    render = trainer.processing_class.apply_chat_template
    completions = [[262, 90, 91 + index % 3, 4][: 2 + index % 3] for index in range(len(prompts))]
    output = {
        "prompt_ids": render(prompts, add_generation_prompt=True, return_dict=False),
        "completion_ids": completions,
    }
    output |= {"logprobs": [[-1.0] * len(ids) for ids in completions], "turns": list(range(len(prompts))), "game": "go"}
    return output | {"env_mask": [[1, 0, 1, 1][: len(ids)] for ids in completions]} | changes


class Padded(burnish.GRPOTrainer):
    def compute_loss(self, model, inputs, **options):
        self.masks = inputs["tool_mask"] * inputs["completion_mask"]
        return super().compute_loss(model, inputs, **options)


@pytest.mark.parametrize("is_padded", [False, True])
def test_rollout_func_gives_the_tokens_their_mask_and_more_columns(tmp_path, monkeypatch, is_padded):
    monkeypatch.setattr(burnish, "GRPOTrainer", Padded if is_padded else burnish.GRPOTrainer, raising=False)
    recorder, model = agents.Recorder(), tiny.model()
    reference, arguments = plain.copy_of(model), {"tools": None, "rollout_func": scripted, "reward_funcs": recorder}
    trainer = agents.make(tmp_path, model=model, arguments=arguments, suppress_tokens=None, temperature=1.0)
    _, gradients = trainer.compute_gradients(trainer.train_examples[:2])
    output = scripted([each["prompts"] for each in recorder.episodes], trainer)
    assert [(each["turns"], each["game"]) for each in recorder.episodes] == [(index, "go") for index in range(8)]
    sequences = [(p + c, len(p)) for p, c in zip(output["prompt_ids"], output["completion_ids"], strict=True)]
    logps = zip(plain.logprobs(reference, sequences)[0], output["env_mask"], strict=True)
    rewards = torch.tensor(agents.reward(output["completion_ids"])).view(2, 4)
    plain_loss("dapo", [values[torch.tensor(mask).bool()] for values, mask in logps], rewards).backward()
    torch.testing.assert_close(gradients, {name: weight.grad for name, weight in reference.named_parameters()})
    assert not is_padded or trainer.masks.sum() == sum(map(sum, output["env_mask"]))


def test_tools_go_on_from_the_turn_that_rollout_func_gives(tmp_path):
    def first_turn(prompts, trainer):
        return scripted(prompts, trainer, completion_ids=[[262, 4]] * 8, logprobs=None, env_mask=None)

    recorder = agents.Recorder()
    agents.make(tmp_path, arguments={"rollout_func": first_turn, "reward_funcs": recorder}).train()
    assert all(each["completions"][1]["content"] == "3" and len(each["completions"]) > 2 for each in recorder.episodes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"completion_ids": [[5]]}, "'completion_ids' needs 8 entries"),
        ({"env_mask": [[1]] * 8}, "env_mask has 1 values for 2 completion_ids"),
        ({"prompt_ids": [[999]] * 8}, "must be from 0 to 271"),
        ({"prompt_ids": ["text"] * 8}, "result for train_dataset, row"),
    ],
)
def test_a_wrong_result_of_rollout_func_is_named(tmp_path, changes, message):
    arguments = {"tools": None, "rollout_func": lambda prompts, trainer: scripted(prompts, trainer, **changes)}
    with pytest.raises(ValueError, match=message):
        agents.make(tmp_path, arguments=arguments).train()
