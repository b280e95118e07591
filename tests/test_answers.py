"""Methods that train on fixed rows, with `log_completions` or `reward_funcs`."""

import json
from pathlib import Path

import pytest
import torch
from test_parallel import LAYOUTS, needs_fsdp, pool

import burnish
from burnish import BurnishError
from burnish.cli import main

import finished
import forks
import tiny

two = pool(2)
USUAL = {
    "max_steps": 2,
    "eval_strategy": "steps",
    "learning_rate": 1e-2,
    "eval_max_new_tokens": 5,
    "eval_num_prompts": 3,
}


def first_token(completion_ids, level, **columns):
    return [ids[0] + each for ids, each in zip(completion_ids, level, strict=True)]


def rows_of(method):
    rows = tiny.completion_rows() if method == "SFT" else tiny.preference_rows()
    return [row | {"level": 1000 * index} for index, row in enumerate(rows)]


def make(method, folder, settings, **arguments):
    args = getattr(burnish, f"{method}Config")(**tiny.settings(folder, **USUAL | settings))
    arguments = {"train_dataset": rows_of(method), "eval_dataset": rows_of(method)} | arguments
    model = tiny.model(attention_dropout=0.1)
    return getattr(burnish, f"{method}Trainer")(model, args=args, processing_class=tiny.tokenizer(), **arguments)


def logged(path):
    return list(map(json.loads, Path(path).read_text(encoding="utf-8").splitlines()))


@pytest.mark.parametrize("method", tiny.quick(["SFT", "DPO", "KTO", "ORPO"], "SFT", "DPO"))
def test_answers_are_scored_at_each_evaluation_and_training_is_the_same(method, tmp_path):
    plain = make(method, tmp_path / "plain", {})
    trainer = make(method, tmp_path, {"log_completions": True}, reward_funcs=first_token)
    for each in (plain, trainer):
        each.train()
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)
    ids = [
        finished.greedy(trainer.model.eval(), tiny.tokenizer().encode(row["prompt"]), 5) for row in rows_of(method)[:3]
    ]
    records = logged(tmp_path / "completions" / "step-000002-eval.jsonl")
    assert [each["completion"] for each in records] == tiny.tokenizer().batch_decode(ids, skip_special_tokens=True)
    means = tiny.logged(trainer, "eval_rewards/first_token/mean")
    assert len(means) == 2 and means[1] == pytest.approx(sum(each[0] for each in ids) / 3 + 1000)
    before, after = (each.evaluate() for each in (plain, trainer))
    assert {
        name: after[name] for name in before if "second" not in name and "runtime" not in name
    }.items() <= before.items()


def test_the_command_answers_the_rows_that_it_has_held_out_and_keeps_the_best_model(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": "no token fits " * 9, "completion": "b"}, *rows_of("SFT")]
    Path("rows.json").write_text(json.dumps(rows), encoding="utf-8")
    flags = "--dataset_name rows.json --output_dir out --eval_fraction 0.25 --max_length 60 --packing --max_steps 2"
    flags += " --eval_strategy steps --eval_steps 1 --save_strategy best --metric_for_best_model reward"
    flags += " --reward_funcs test_answers.first_token --eval_max_new_tokens 2"
    held_out, evaluate = [], burnish.SFTTrainer.evaluate
    monkeypatch.setattr(
        burnish.SFTTrainer, "evaluate", lambda self: held_out.extend(self.eval_examples[""]) or evaluate(self)
    )
    assert main(["sft", "--model_name_or_path", llama, *flags.split()]) == 0
    texts = "".join(tiny.tokenizer().decode(sequence.ids) for example in held_out for sequence in example)
    prompts = [each["prompt"] for each in logged("out/completions/step-000001-eval.jsonl")]
    assert len(prompts) == 2 and all(prompt in texts for prompt in prompts) and Path("out/checkpoint-1").is_dir()


def test_named_sets_get_their_own_answers(tmp_path):
    sets = {"a/b": rows_of("SFT")[:1], "c": rows_of("SFT")[1:3]}
    metrics = make("SFT", tmp_path, {}, eval_dataset=sets, reward_funcs=first_token).evaluate()
    assert metrics["eval_a/b_reward"] < 1000 < metrics["eval_c_reward"]
    assert sorted(len(logged(path)) for path in (tmp_path / "completions").iterdir()) == [1, 2]


@pytest.mark.parametrize(("rows", "message"), [(None, "Give an eval_dataset"), ([{"text": "b"}], "need prompts")])
def test_without_prompts_it_is_refused_before_training(rows, message, tmp_path):
    with pytest.raises(BurnishError, match=message):
        make("SFT", tmp_path, {"log_completions": True, "eval_strategy": "no"}, eval_dataset=rows)


def rewards_of_run(folder, layout):
    trainer = make("DPO", folder, {"batch_size": 4} | layout, reward_funcs=first_token)
    trainer.train()
    return tiny.logged(trainer, "eval_reward")


@pytest.mark.slow
@needs_fsdp
@forks.same_server
@pytest.mark.parametrize("layout", ["fsdp", "tensor"])
def test_two_ranks_give_the_answers_of_one(layout, two, tmp_path):
    assert two.call(rewards_of_run, tmp_path / "two", LAYOUTS[layout]) == [rewards_of_run(tmp_path / "one", {})] * 2
