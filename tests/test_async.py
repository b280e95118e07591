"""Asynchronous GRPO: which weights sample a round, the correction for that, and resuming with episodes in flight."""

import asyncio
import copy
import itertools
import random
import threading
import time
from random import randint

import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from burnish import AsyncGRPOConfig, BurnishError
from burnish.rollout import ahead
from burnish.trainers.importance_sampling import expected_score
from burnish.utils.cores import SharedCores
from burnish.utils.seeds import derive_seed
from burnish.utils.threads import run_in_thread

import agents
import plain
import runs
import tiny
from stand_in import FaultyVLLM


class Jittery(agents.Counter):
    delays = random.Random()

    def add(self, a: int, b: int) -> int:
        """Add two numbers to the total, after a while.

        Args:
            a: The first.
            b: The second.
        """
        time.sleep(self.delays.choice([0, 0, 0.001, 0.015]))
        return super().add(a, b)


def make(folder, callbacks=None, kind="AsyncGRPO", arguments=None, **changes):
    usual = {"tools": None, "environment_factory": Jittery, "callbacks": callbacks}
    settings = {"max_steps": 6, "max_completion_length": 70, "learning_rate": 1e-2, "max_staleness": 2} | changes
    if kind == "GRPO":
        del settings["max_staleness"]
    return agents.make(folder, kind, arguments=usual | (arguments or {}), **settings)


def trained(trainer, **options):
    trainer.train(**options)
    return agents.weights(trainer)


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_with_no_lag_it_is_the_synchronous_trainer(tmp_path):
    expected = trained(make(tmp_path / "sync", kind="GRPO", max_steps=3))
    assert_same(trained(make(tmp_path / "async", max_staleness=0, max_steps=3)), expected)
    stale = trained(make(tmp_path / "stale", max_staleness=1, max_steps=3))
    assert not torch.equal(stale["model.norm.weight"], expected["model.norm.weight"])


class Versions(TrainerCallback):
    """Keeps a plain copy of the model before each step, and each step's gradient."""

    def __init__(self):
        self.models, self.gradients = [], []

    def on_step_begin(self, args, state, control, model, **context):
        self.models.append(plain.copy_of(model))

    def on_pre_optimizer_step(self, args, state, control, model, **context):
        self.gradients.append({name: weight.grad.clone() for name, weight in model.named_parameters()})


def episodes_of(turns, args, round):
    return [turns[derive_seed(args.seed, "sample", round, 0, row, index)] for row in range(2) for index in range(4)]


@pytest.mark.parametrize(
    ("changes", "staleness"),
    [
        ({"max_staleness": 2}, [0, 1, 2, 2, 2, 2]),
        ({"max_staleness": 2, "weight_sync_steps": 2}, [0, 1, 2, 1, 2, 1]),
        ({"max_staleness": 3, "num_iterations": 2}, [0, 1, 2, 3, 2, 3]),
    ],
)
def test_a_round_is_sampled_with_the_weights_that_its_number_says(tmp_path, monkeypatch, changes, staleness):
    turns, versions = agents.spy_on_turns(monkeypatch), Versions()
    trainer = make(tmp_path, [versions], **changes)
    trainer.train()
    assert tiny.logged(trainer, "sample/staleness_max") == staleness
    steps = trainer.args.steps_per_round
    assert len(turns) == 8 * 6 // steps  # No round past the end is sampled.
    for step in range(0, 6, steps):
        episode = max(episodes_of(turns, trainer.args, step // steps), key=len)
        sampled = torch.cat([torch.from_numpy(turn.logprobs) for _, turn in episode])
        for version, model in enumerate(versions.models):
            logprobs, tokens = agents.plain_distributions(model, episode, trainer.args)
            is_same = torch.allclose(logprobs.gather(1, tokens[:, None])[:, 0], sampled, atol=1e-4)
            assert is_same == (version == step - staleness[step])


@pytest.mark.parametrize("mode", ["centered", "clipped", "truncated", "padded"])
def test_the_gradient_is_weighted_by_the_ratio_to_the_sampler(tmp_path, monkeypatch, mode):
    """Five tokens can be drawn, so the likeliest eight give the exact mean that score centering subtracts."""
    turns, versions, recorder, (low, high) = agents.spy_on_turns(monkeypatch), Versions(), agents.Recorder(), (0.9, 1.3)
    bounds = {"vllm_importance_sampling_clip_min": low, "vllm_importance_sampling_clip_max": high}
    changes = {"score_centering": mode != "clipped", "max_steps": 2, "max_grad_norm": 0, "epsilon": 0.05, **bounds}
    changes |= {"vllm_importance_sampling_mode": "token_truncate" if mode == "truncated" else "token_mask"}
    arguments = {"tools": [agents.add], "environment_factory": None, "reward_funcs": recorder}
    trainer = make(tmp_path, [versions], arguments=arguments, learning_rate=3e-2, **changes)
    if mode == "padded":
        trainer.compute_loss = lambda *args, **options: type(trainer).compute_loss(trainer, *args, **options)
    trainer.train()

    def bounded(ratios):
        return ratios.clamp(low, high) if mode == "truncated" else ratios * ((ratios >= low) & (ratios <= high))

    rewards = torch.tensor(agents.reward([each["completion_ids"] for each in recorder.episodes[8:]])).view(2, 4)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    losses, (old, model) = [], versions.models
    for episode, advantage in zip(episodes_of(turns, trainer.args, 1), advantages, strict=True):
        logp, tokens = agents.plain_distributions(model, episode, trainer.args)
        logq = agents.plain_distributions(old, episode, trainer.args)[0].detach()
        own, ratios = logp.gather(1, tokens[:, None])[:, 0], (logp - logq).exp()
        ratio = ratios.gather(1, tokens[:, None])[:, 0]
        if mode == "clipped":
            losses.append(-torch.minimum(ratio * advantage, ratio.clamp(0.95, 1.05) * advantage) * (bounded(ratio) > 0))
        else:
            mean = (logq.exp() * bounded(ratios.detach()) * logp).sum(1)
            losses.append(-advantage * (bounded(ratio.detach()) * own - mean))
    torch.cat(losses).mean().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(versions.gradients[1], expected, atol=1e-5, rtol=1e-3)
    assert 0.05 < tiny.logged(trainer, "sampling/frac_modified_importance_sampling_ratio")[1] < 0.95


@pytest.mark.parametrize("rest", [0.2, 1.1])
def test_the_tokens_that_are_not_listed_count_with_their_common_ratio(rest):
    args, logits = AsyncGRPOConfig("unused"), torch.tensor([[1.0, 0.5, -1, -2, -1.5]], requires_grad=True)
    logp = logits.log_softmax(1)
    tail = logp.detach().exp()[:, 2:] / rest
    sampler = torch.cat([torch.tensor([[0.97, 0.03]]) * (1 - tail.sum()), tail], dim=1)
    ratios = logp.detach().exp() / sampler
    exact = (sampler * ratios * ((ratios >= 0.5) & (ratios <= 5)) * logp).sum()
    gradients = (
        torch.autograd.grad(each, logits, retain_graph=True)[0]
        for each in (expected_score(logp[:, :2], sampler[:, :2], args).sum(), exact)
    )
    torch.testing.assert_close(*gradients)


RESUMED = {
    "as it is": {},
    "lora in bf16": {"bf16": True, "arguments": {"peft_config": LoraConfig(r=2, lora_dropout=0.1)}, "max_staleness": 1},
    "slow syncs": {"max_staleness": 4, "weight_sync_steps": 3, "beta": 0.1},
    "no lead": {"max_staleness": 1, "weight_sync_steps": 2},
    "rounds of two steps": {"max_staleness": 2, "num_iterations": 2, "dynamic_sampling": True},
    "experts": {"model": "experts"},
    "hybrid": {"model": "hybrid"},
    "forgetting": {"template": agents.FORGETTING, "words": (*agents.CALLS, agents.THOUGHT)},
    "no tools": {
        "arguments": {"environment_factory": None, "train_dataset": tiny.prompt_rows()},
        "max_completion_length": 6,
    },
}


@pytest.mark.parametrize("case", tiny.quick(RESUMED, "as it is", "slow syncs", "no tools"))
def test_a_run_that_dies_with_episodes_in_flight_resumes_to_the_same_bits(tmp_path, case):
    def build(folder, callbacks=None, **more):
        changes = copy.deepcopy(RESUMED[case]) | {"save_strategy": "steps", "save_steps": 2} | more
        return make(tmp_path / folder, callbacks, model=tiny.model(changes.pop("model", "llama")), **changes)

    expected = trained(build("whole"))
    for step in (3, 5):
        with pytest.raises(runs.Crash):
            build("broken", [runs.crash_after(step)]).train(resume_from_checkpoint=step > 3)
    assert_same(trained(build("broken", max_concurrent_rollouts=8), resume_from_checkpoint=True), expected)
    assert runs.metrics(tmp_path / "broken")[:-1] == runs.metrics(tmp_path / "whole")[:-1]


def test_a_failure_saves_the_finished_steps_with_the_weights_of_the_rounds_in_flight(tmp_path):
    def failing(trainer_state, **columns):
        return agents.reward(**columns) if trainer_state.global_step < 3 else 1 / 0

    failing.__name__, settings = "reward", {"save_strategy": "steps", "save_steps": 50, "max_steps": 5}
    with pytest.raises(BurnishError, match="ZeroDivisionError"):
        make(tmp_path / "broken", arguments={"reward_funcs": failing}, **settings).train()
    with pytest.raises(BurnishError, match="rounds sampled ahead: was 2 with"):
        make(tmp_path / "broken", max_staleness=1, **settings).train(resume_from_checkpoint=True)
    resumed = trained(make(tmp_path / "broken", **settings), resume_from_checkpoint=True)
    assert_same(resumed, trained(make(tmp_path / "whole", **settings)))


def test_sampling_beside_the_update_gives_the_bits_of_sampling_in_turn(tmp_path):
    settings = {
        "max_steps": 4,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "arguments": {"eval_dataset": agents.rows(2)},
    }
    expected = trained(make(tmp_path / "beside", **settings))
    assert_same(trained(make(tmp_path / "in turn", tool_threads=0, **settings)), expected)


def test_without_tool_threads_the_tools_run_in_the_main_one(tmp_path):
    threads = set()
    arguments = {"tools": [agents.tool(lambda a, b: threads.add(threading.get_ident()))], "environment_factory": None}
    make(tmp_path, arguments=arguments, tool_threads=0, max_steps=2).train()
    assert threads == {threading.get_ident()}


def test_only_the_main_thread_sets_the_global_generator(tmp_path, monkeypatch):
    threads, set_state = set(), torch.set_rng_state
    monkeypatch.setattr(torch, "set_rng_state", lambda state: threads.add(threading.get_ident()) or set_state(state))
    make(tmp_path, max_steps=2, max_staleness=1).train()
    assert threads == {threading.get_ident()}


def test_later_rounds_go_on_during_an_update(tmp_path, monkeypatch):
    turns, seen = agents.spy_on_turns(monkeypatch), []
    is_updating = threading.Event()

    def add(a, b):
        if len(turns) > 8:  # It is the second round's.
            is_updating.wait(20)
        return a + b

    class Waiting(Versions):
        def on_pre_optimizer_step(self, args, state, control, **context):
            before, deadline = sum(map(len, list(turns.values()))), time.monotonic() + 20
            is_updating.set()
            while not seen and time.monotonic() < deadline:
                seen.extend([True] * (sum(map(len, list(turns.values()))) > before))
            control.should_training_stop = True

    arguments = {"tools": [agents.tool(add)], "environment_factory": None}
    settings = {"max_staleness": 1, "max_concurrent_rollouts": 8, "max_completion_length": 200}
    make(tmp_path, [Waiting()], arguments=arguments, **settings).train()
    assert seen


class Dice(Jittery):
    """Everything in it draws from the global generator."""

    async def reset(self, **row):
        await asyncio.sleep(self.delays.random() / 100)
        return super().reset()

    def add(self, a: int, b: int) -> int:
        """Add two numbers and a throw.

        Args:
            a: The first.
            b: The second.
        """
        return super().add(a, b) + randint(1, 6) + round(random.random())


def test_what_tools_resets_and_rewards_draw_from_the_module_random_does_not_depend_on_timing(tmp_path):
    def noisy(completions, **columns):
        return [random.random() for _ in completions]

    arguments, functions = {"environment_factory": Dice, "reward_funcs": noisy}, dict(vars(random))
    assert_same(*(trained(make(tmp_path / name, arguments=arguments, max_steps=3)) for name in "ab"))
    assert vars(random) == functions


def test_no_sampler_outlives_a_run_that_is_interrupted(tmp_path, monkeypatch):
    futures, workers, start = [], [], ahead.Worker.__init__
    monkeypatch.setattr(ahead.Worker, "__init__", lambda worker: workers.append(worker) or start(worker))

    def interrupt(generator, flight):
        futures.append(flight.future)
        raise KeyboardInterrupt

    monkeypatch.setattr(ahead.AheadGenerator, "_wait_for", interrupt)
    monkeypatch.setattr(ahead.AheadGenerator, "play", lambda *arguments: time.sleep(0.3))
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path, max_steps=1).train()
    assert futures[0].done() and workers and not any(worker._thread.is_alive() for worker in workers)


def test_a_sampler_that_hangs_ends_the_run(tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(ahead, "_SECONDS_TO_STOP", 0)
    monkeypatch.setattr(ahead.AheadGenerator, "play", lambda *arguments: release.wait(20))
    with pytest.raises(BurnishError, match="no progress"):
        make(tmp_path, rollout_worker_timeout=0.3, max_steps=1).train()
    release.set()


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_server_samples_each_round_with_its_weights(tmp_path, staleness):
    with FaultyVLLM() as server:
        settings = {
            "vllm_server_base_url": server.url,
            "max_staleness": staleness,
            "max_steps": 4,
            "max_completion_length": 40,
        }
        settings |= {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
        arguments = {"eval_dataset": agents.rows(1)}
        trainer = make(tmp_path / "whole", arguments=arguments, **settings)
        expected = trained(trainer)
        gaps = tiny.logged(trainer, "sampling/sampling_logp_difference/max")
        assert [gap > 1e-3 for gap in gaps] == [False, *[staleness > 0] * 3]
        assert sum(tiny.logged(trainer, "tools/call_frequency")) > 0
        resumed = make(tmp_path / "resumed", arguments=arguments, tool_threads=0, **settings)
        assert_same(trained(resumed, resume_from_checkpoint=tmp_path / "whole" / "checkpoint-3"), expected)


def test_the_plan_counts_the_samplers_beside_the_activations(tmp_path):
    parts = [make(tmp_path, max_staleness=lag).memory_plan.breakdown for lag in (0, 1, 3)]
    assert "sampler's cache" not in parts[0] or "activations" not in parts[0]
    assert parts[2]["sampler's cache"] == 2 * parts[1]["sampler's cache"] and parts[2]["activations"]
    assert parts[2]["other models"] == 2 * parts[1]["other models"] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_sync_steps": 3, "max_staleness": 1}, "needs a max_staleness of at least 2"),
        ({"vllm_importance_sampling_clip_min": 6}, "must lie below"),
        ({"num_sampler_logprobs": 0}, "at least 1"),
        ({"max_staleness": -1}, "max_staleness"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(changes, message):
    with pytest.raises(BurnishError, match=message):
        AsyncGRPOConfig("unused", **changes)


def test_threads_take_the_cores_in_turn_unless_those_are_idle(monkeypatch):
    clock, cores, order = itertools.count(), SharedCores(True), []
    monkeypatch.setattr("burnish.utils.cores.time.process_time", lambda: next(clock))
    cores.take()
    waiting = threading.Event()
    other = run_in_thread(lambda: (cores.take(waiting.set), order.append("other"), cores.give_back()))
    assert waiting.wait(20)
    order.append("first")
    cores.give_back()
    cores.take()
    assert order == ["first", "other"] and other.result(20)
    monkeypatch.setattr("burnish.utils.cores.time.process_time", lambda: 0)
    assert run_in_thread(lambda: cores.take() or True).result(20)
