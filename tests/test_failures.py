"""Errors in a user's code, forked children and divergence: no run hangs, loses finished work or saves a broken one."""

import asyncio
import multiprocessing
import os
import signal
import sys
import time
from itertools import product

import pytest
import torch
from test_parallel import LAYOUTS, MIXED, cases, pool
from test_resume import saved_steps
from transformers import DataCollatorForSeq2Seq, TrainerCallback

from burnish import BurnishError
from burnish.cli.user_code import find_reward
from burnish.distributed import failures
from burnish.sae.architectures import ARCHITECTURES
from burnish.utils import process_info

import forks
import plain
import runs
import steps
import tiny
from ranks import LOOPBACK
from runs import make, weights

two, four = pool(2), pool(4, per_machine=2)
RARELY = {"save_steps": 99}


class PlantedError(Exception):
    pass


def plant(trainer, place, after, ranks=(0,), error=PlantedError):
    """Make a user's code at `place` raise once the run has taken `after` steps."""

    def check(*arguments, **context):
        if trainer.state.global_step == after and process_info().rank in ranks:
            raise error

    def checked(function):
        return lambda *arguments, **options: check() or function(*arguments, **options)

    if place == "reward":
        trainer.reward_funcs[0] = checked(trainer.reward_funcs[0])
    elif place == "compute_metrics":
        trainer.compute_metrics = checked(lambda predictions: {})
    elif place == "data_collator":
        trainer.data_collator = checked(DataCollatorForSeq2Seq(tiny.tokenizer()))
    elif place.startswith("on_"):
        trainer.add_callback(type("Failing", (TrainerCallback,), {place: check}))
    else:
        setattr(trainer, place, checked(getattr(trainer, place)))
    return trainer


def fail(trainer):
    with pytest.raises((PlantedError, BurnishError)) as caught:
        trainer.train()
    assert {type(caught.value), type(caught.value.__cause__)} & {PlantedError, failures.RankFailedError}


def fail_and_resume(name, place, after, folder, ranks=(0,), **settings):
    """Return the saved steps, having checked that going on from them gives the bits of an unbroken run."""
    fail(plant(make(name, folder / "broken", **RARELY | settings), place, after, ranks))
    saved = saved_steps(folder / "broken")
    resumed, unbroken = (
        plant(make(name, folder / run, **RARELY | settings), place, None) for run in ("broken", "unbroken")
    )
    resumed.train(resume_from_checkpoint=True)
    unbroken.train()
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0, equal_nan=True)
    assert tiny.logged(resumed, "eval_loss") == tiny.logged(unbroken, "eval_loss")
    return saved


EVALUATED = {"eval_strategy": "steps", "eval_steps": 3}
WORST = EVALUATED | {"load_best_model_at_end": True, "greater_is_better": True}
FAULTS = [
    ("grpo", "reward", 6, {}, [6]),
    ("sft", "compute_metrics", 3, WORST, [3]),
    ("topk saes", "on_step_end", 3, {}, [3]),  # Its rounds do not depend on its weights.
    ("sft in fp16", "data_collator", 5, {}, [5]),
    ("online dpo", "reward", 6, {}, [6]),
    ("rloo", "reward", 6, {}, [6]),
    ("sft", "compute_metrics", 8, EVALUATED, [8]),
    ("sft in bf16", "training_step", 5, {}, [5]),
    ("dpo", "compute_loss", 5, {}, [5]),
    *(
        ("kto", event, 3, EVALUATED, [3])
        for event in ("on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_log")
    ),
    ("kto", "on_optimizer_step", 2, EVALUATED, [3]),  # As in transformers, the step is not counted yet.
    ("sft", "on_step_end", 4, {"eval_strategy": "epoch"}, [4]),
    *(("sft with lora", event, 4, {}, [4]) for event in ("on_epoch_begin", "on_epoch_end")),
]


@pytest.mark.parametrize("fault", tiny.quick(FAULTS, *FAULTS[:4]), ids=lambda fault: f"{fault[0]}-{fault[1]}")
def test_an_error_saves_the_finished_steps(fault, tmp_path):
    name, place, after, settings, saved = fault
    assert fail_and_resume(name, place, after, tmp_path, **settings) == saved


def test_an_error_inside_an_on_policy_round_saves_nothing_and_says_so(tmp_path, capsys):
    fail(plant(make("grpo", tmp_path, save_steps=4), "on_step_end", 7))
    assert saved_steps(tmp_path) == [4] and "Step 7 is not saved" in capsys.readouterr().err


def test_an_evaluation_that_fails_inside_such_a_round_waits_for_its_end(tmp_path):
    trainer = make("grpo", tmp_path, **RARELY, **EVALUATED)
    fail(plant(plant(trainer, "evaluate", 3), "evaluate", 4))
    assert saved_steps(tmp_path) == [4]


def test_an_error_inside_an_update_saves_nothing(tmp_path):
    fail(plant(make("sft", tmp_path, **RARELY), "after_optimizer_step", 3))
    assert not saved_steps(tmp_path)


def test_a_run_without_checkpoints_writes_none(tmp_path):
    fail(plant(make("sft", tmp_path, save_strategy="no"), "on_step_end", 3))
    assert not saved_steps(tmp_path)


def test_a_failed_evaluation_can_be_turned_off_on_resuming(tmp_path):
    fail(plant(make("sft", tmp_path, **RARELY, **EVALUATED), "evaluate", 3))
    assert plant(make("sft", tmp_path), "evaluate", 3).train(resume_from_checkpoint=True).global_step == 8


def exiting(trainer_state, **columns):
    return sys.exit(0) if trainer_state.global_step == 2 else runs.noisy_reward(**columns)


async def exiting_later(**columns):
    return exiting(**columns)


async def exiting_in_a_task(**columns):
    return (await asyncio.gather(exiting_later(**columns)))[0]


@pytest.mark.parametrize("function", [exiting, exiting_later, exiting_in_a_task])
def test_a_reward_that_exits_is_an_error(function, tmp_path):
    trainer = make("grpo", tmp_path, **RARELY)
    trainer.reward_funcs[0] = function
    with pytest.raises(BurnishError, match=r"raised SystemExit\(0\) on train_dataset, row"):
        trainer.train()
    assert saved_steps(tmp_path) == [2]


def exit_in(name, place, ranks, folder):
    """Return the error's message and the saved steps."""
    with pytest.raises(BurnishError) as caught:
        plant(make(name, folder, **RARELY), place, 2, ranks, SystemExit(0)).train()
    return str(caught.value), saved_steps(folder)


@pytest.mark.parametrize("place", ["on_step_end", "data_collator", "compute_loss"])
def test_other_code_that_exits_is_an_error(place, tmp_path):
    message, saved = exit_in("sft", place, (0,), tmp_path)
    assert "raised SystemExit(0) before training had ended" in message and saved == [2]


def test_an_exit_with_a_failing_status_keeps_it(tmp_path):
    with pytest.raises(SystemExit, match="3"):
        plant(make("sft", tmp_path, **RARELY), "on_step_end", 2, error=SystemExit(3)).train()
    assert saved_steps(tmp_path) == [2]


def test_a_reward_file_that_exits_on_import_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [])
    (tmp_path / "leaving.py").write_text("raise SystemExit(0)\n", encoding="utf-8")
    with pytest.raises(BurnishError, match=r"Cannot load the reward .*SystemExit"):
        find_reward(f"{tmp_path / 'leaving.py'}:reward", 9)


def end_children(folder):
    """Each child gets its signal at once, which may be before it has run any Python."""
    statuses, context = [], multiprocessing.get_context("fork")

    def reward(**columns):
        for number in [signal.SIGTERM, signal.SIGUSR1] * 4:
            child = context.Process(target=time.sleep, args=(5,))
            child.start()
            os.kill(child.pid, number)
            child.join()
            statuses.append(child.exitcode == -number)
        with context.Pool(1) as workers:  # Leaving the block terminates them.
            workers.apply_async(time.sleep, (5,))
        signal.raise_signal(signal.SIGTERM)
        return runs.noisy_reward(**columns)

    trainer = make("grpo", folder, **RARELY)
    trainer.reward_funcs[0] = reward
    with pytest.raises(SystemExit):
        trainer.train()
    assert statuses == [True] * 8 and saved_steps(folder) == [2]


@forks.same_server
def test_a_signal_ends_a_forked_child_and_still_saves_its_parent(tmp_path):
    forks.run(__name__, "end_children", tmp_path)


def on_ranks(name, place, ranks, layout, folder):
    settings = LAYOUTS[layout] | (EVALUATED if place == "compute_metrics" else {})
    return fail_and_resume(name, place, 6, folder, ranks, **settings)


RANK_FAULTS = [
    ("grpo", "reward", (1,), "replicated"),
    ("sft", "on_step_end", (0,), "fsdp"),
    ("grpo", "reward", (1,), "fsdp"),
    ("sft", "compute_loss", (1,), "replicated"),
    ("sft", "compute_loss", (0, 1), "fsdp"),
    ("sft", "data_collator", (0, 1), "replicated"),
    ("sft", "compute_metrics", (0,), "tensor"),
    ("sft", "on_step_begin", (1,), "context"),
    ("topk saes", "on_log", (0,), "replicated"),
]


@forks.same_server
@pytest.mark.parametrize(
    ("name", "place", "ranks", "layout"), cases(*RANK_FAULTS[:2]) + cases(*RANK_FAULTS[2:], slow=True), ids=str
)
def test_an_error_on_any_rank_is_saved_by_all(name, place, ranks, layout, two, tmp_path):
    assert two.call(on_ranks, name, place, ranks, layout, tmp_path) == [[6], [6]]


@forks.same_server
@pytest.mark.parametrize(("name", "place"), [("grpo", "reward"), ("sft", "on_step_end")])
def test_an_exit_on_one_rank_is_an_error_on_all(name, place, two, tmp_path):
    (other, saved), (own, _) = two.call(exit_in, name, place, (1,), tmp_path)
    assert "Rank 1 has failed" in other and "SystemExit(0)" in own and saved == [2]


def fail_before_a_barrier(folder):
    failures._SECONDS_TO_WAIT = 0.5
    trainer = plant(make("sft", folder, **RARELY), "on_step_end", 3)
    trainer.add_callback(tiny.At(3, lambda control: torch.distributed.barrier()))
    trainer.train()


@forks.same_server
def test_a_rank_does_not_wait_for_one_that_is_stuck(tmp_path):
    shared = {"WORLD_SIZE": "2", "BURNISH_STORE": str(tmp_path / "store"), "GLOO_SOCKET_IFNAME": LOOPBACK}
    ranks = [
        forks.start(__name__, "fail_before_a_barrier", tmp_path, environment=shared | {"RANK": rank}) for rank in "01"
    ]
    try:
        ranks[0].join(60)
        assert ranks[0].exitcode == 1 and not saved_steps(tmp_path)
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def diverging(name, folder, after, value=torch.nan, **settings):
    trainer = make(name, folder, save_total_limit=1, **settings)

    def spoil(control):
        for master in trainer._weights.masters.values():
            master.mul_(value)
        trainer._weights.copy_to_model()

    trainer.add_callback(tiny.At(after, spoil))
    return trainer


@pytest.mark.parametrize(("name", "after"), tiny.covering(["sft", "grpo", "topk saes"], [8, 7, 6]))
def test_weights_that_are_not_finite_are_an_error_and_spare_the_last_checkpoint(name, after, tmp_path):
    with pytest.raises(BurnishError, match=f"diverged: after step {after + after % 2}, its weights"):
        diverging(name, tmp_path, after).train()
    assert saved_steps(tmp_path) == [(after - 1) // 2 * 2]


@pytest.mark.parametrize("name", tiny.quick(runs.RUNS, "dpo with lora"))
def test_divergence_is_an_error_without_checkpoints_too(name, tmp_path):
    with pytest.raises(BurnishError, match="not finite"):
        diverging(name, tmp_path, 7, save_strategy="no").train()


@pytest.mark.parametrize("name", ["sft", "grpo"])
def test_finite_weights_whose_loss_overflows_are_not_saved(name, tmp_path):
    with pytest.raises(BurnishError, match=r"no longer finite|logits are not finite"):
        diverging(name, tmp_path, 6, 1e15, save_steps=4).train()
    assert saved_steps(tmp_path) == [4]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("kind", [*ARCHITECTURES, *(name for name in runs.RUNS if "saes" not in name)])
def test_a_huge_learning_rate_is_an_error(kind, steps, tmp_path):
    name, settings = (kind, {}) if kind in runs.RUNS else ("topk saes", {"architecture": kind, "d_sae": 50})
    with pytest.raises(BurnishError, match="not finite"):
        make(name, tmp_path, learning_rate=1e30, warmup_steps=0, max_steps=steps, **settings).train()
    assert not saved_steps(tmp_path)


def test_one_bad_last_step_is_no_divergence(tmp_path):
    trainer = make("sft", tmp_path)
    trainer.model.model.norm.weight.register_hook(lambda grad: grad / (trainer.state.global_step != 7))
    trainer.train()
    assert len(tiny.logged(trainer)) == 7 and saved_steps(tmp_path)[-1] == 8


def overflowing_step(method, switch, culprit, where, folder):
    """One rank runs out of memory until the plan is tighter."""
    model = steps.build(method)
    step = steps.METHODS[method](model, folder, {"batch_size": 8} | switch)
    trainer, raised = step[0], []
    first_plan = trainer.memory_plan

    def overflow(*arguments):
        if process_info().rank == culprit and trainer.memory_plan is first_plan and not raised:
            raised.append(True)
            raise torch.OutOfMemoryError

    def hook(module, arguments, output):
        if torch.is_grad_enabled():
            output.register_hook(overflow) if where == "backward" else overflow()

    trainer.model.model.layers[1].mlp.register_forward_hook(hook)
    plain.assert_same_step(*step)
    return bool(raised), trainer.memory_plan is not first_plan, str(trainer.memory_plan)


@forks.same_server
@pytest.mark.parametrize(
    ("method", "layout", "culprit", "where"),
    cases(*tiny.covering(["sft", "dpo", "grpo"], LAYOUTS, [0, 1], ["forward", "backward"])),
)
def test_ranks_retry_a_step_together_when_one_runs_out_of_memory(method, layout, culprit, where, two, tmp_path):
    raised, is_tighter, plans = zip(
        *two.call(overflowing_step, method, LAYOUTS[layout], culprit, where, tmp_path), strict=True
    )
    assert raised[culprit] and all(is_tighter) and len(set(plans)) == 1


@pytest.mark.slow
@forks.same_server
@pytest.mark.parametrize(("layout", "culprit", "where"), cases(*product(MIXED, [0, 3], ["forward", "backward"])))
def test_four_ranks_retry_a_step_together(layout, culprit, where, four, tmp_path):
    raised, is_tighter, _ = zip(
        *four.call(overflowing_step, "dpo", MIXED[layout], culprit, where, tmp_path), strict=True
    )
    assert raised[culprit] and all(is_tighter)


def never_fitting(layout, folder):
    trainer = make("sft", folder, **RARELY, **LAYOUTS[layout])

    def overflow(module, arguments):
        if process_info().rank == 1 and trainer.state.global_step == 3:
            raise torch.OutOfMemoryError

    trainer.model.model.layers[1].mlp.register_forward_pre_hook(overflow)
    with pytest.raises(BurnishError, match="Step 4 ran out of memory even with the smallest plan"):
        trainer.train()


@forks.same_server
@pytest.mark.parametrize("layout", cases("fsdp") + cases("replicated", "tensor", slow=True))
def test_a_step_that_never_fits_on_one_rank_saves_and_stops_all(layout, two, tmp_path):
    two.call(never_fitting, layout, tmp_path)
    assert saved_steps(tmp_path) == [3]
