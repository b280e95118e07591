import asyncio
import math
import pickle

import datasets
import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from burnish import BurnishError, rewards
from burnish.cli.user_code import find_reward
from burnish.rollout.rewards import RewardFunctions
from burnish.trainers.grpo import group_relative_advantages
from burnish.trainers.rloo import leave_one_out_advantages

import steps
import tiny

ROWS = [{"prompt": "b", "answer": 1}, {"prompt": "c", "answer": 2, "hint": "h"}]


def make(folder, functions, rows=ROWS, **settings):
    settings = {"num_generations": 4, "max_completion_length": 5, "shuffle_dataset": False} | settings
    return steps.make("GRPO", tiny.model(), folder, rows, settings, reward_funcs=functions)


def first_log(trainer):
    trainer.train()
    return trainer.state.log_history[0]


def test_unscored_samples_get_no_advantage():
    table = np.array([[1, np.nan, 0, np.nan], [np.nan] * 4, [np.nan, 3, np.nan, np.nan]])
    assert group_relative_advantages(table, "none").tolist() == [[0.5, 0, -0.5, 0], [0] * 4, [0] * 4]
    assert leave_one_out_advantages(table, False).tolist() == [[1, 0, -1, 0], [0] * 4, [0] * 4]
    assert all(
        np.isfinite(advantages).all()
        for advantages in (group_relative_advantages(table, "group"), leave_one_out_advantages(table, True))
    )


@pytest.mark.parametrize("value", [0.35, 100.1])
def test_equal_rewards_give_exactly_zero(value):
    table = np.full((1, 8), value)
    assert not any(
        advantages.any()
        for advantages in (
            group_relative_advantages(table, "group"),
            group_relative_advantages(table, "batch"),
            leave_one_out_advantages(table, True),
        )
    )


@pytest.mark.parametrize("scores", [[1, None, 0, math.nan] + [None] * 4, [None] * 8])
def test_metrics_stay_finite_without_rewards(scores, tmp_path):
    log = first_log(make(tmp_path, lambda **_: scores))
    assert all(map(math.isfinite, log.values())) and log.get("reward") == (scores[0] and 0.5)


def test_functions_get_trls_arguments_and_are_weighted(tmp_path):
    def plain(prompts, completions, completion_ids, answer, hint, trainer_state, log_metric, log_extra):
        assert prompts == ["b"] * 4 + ["c"] * 4 and hint == [None] * 4 + ["h"] * 4 and trainer_state.max_steps == 1
        assert completions == tiny.tokenizer().batch_decode(completion_ids, skip_special_tokens=True)
        log_metric("mine", 7)
        return answer

    async def waiting(completions, **columns):
        await asyncio.sleep(0)
        return torch.arange(8.0)

    log = first_log(make(tmp_path, [plain, waiting], reward_weights=[2, -1]))
    assert (log["rewards/plain/mean"], log["rewards/waiting/mean"], log["reward"], log["mine"]) == (1.5, 3.5, -0.5, 7)


def test_a_chat_prompt_gives_chat_completions_and_template_options_apply(tmp_path):
    seen = []
    tokenizer = tiny.tokenizer("{{ greeting }}" + tiny.CHATML)
    args = steps.burnish.GRPOConfig(
        **tiny.settings(tmp_path, max_steps=1, max_completion_length=3, chat_template_kwargs={"greeting": "Hi"})
    )
    trainer = steps.burnish.GRPOTrainer(
        tiny.model(),
        lambda completions, **_: seen.extend(completions) or [0] * 8,
        args,
        [{"prompt": tiny.chat("q")}],
        None,
        tokenizer,
    )
    trainer.train()
    assert seen[0][0]["role"] == "assistant"
    assert tokenizer.decode(trainer.train_examples[0].ids) == "Hi<start>user\nq<end>\n<start>assistant\n"


def test_each_sample_gets_its_own_whole_copy_of_a_column(tmp_path):
    def using_up(info, **columns):
        return [record["numbers"].pop() + (record["name"] is None) for record in info]

    rows = datasets.Dataset.from_list([{"prompt": "b", "info": {"numbers": [1, 2], "name": None}}] * 2)
    assert first_log(make(tmp_path, using_up, rows))["reward"] == 3


def raising(answer, **columns):
    return [1 / (value - 2) for value in answer]


async def raising_later(**columns):
    return raising(**columns)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: [0] * 5 + [math.inf] * 3, "<lambda> returned inf for a sample of train_dataset, row 2"),
        (lambda **_: ["1"] * 8, "<lambda> returned '1' for a sample of train_dataset, row 1"),
        (lambda **_: [0] * 3, "<lambda> returned 3 rewards for the 8 samples of train_dataset, row 1"),
        (lambda **_: 0.5, "<lambda> returned a float"),
        (raising, r"raising raised ZeroDivisionError.* on train_dataset, row 2\."),
        (raising_later, r"raising_later raised ZeroDivisionError.* on train_dataset, row 2\."),
    ],
)
def test_a_bad_reward_names_the_function_and_the_row(function, message, tmp_path):
    with pytest.raises(BurnishError, match=message):
        make(tmp_path, function).train()


def test_a_reward_model_by_name_gives_its_own_scores(tmp_path):
    folder, texts = tiny.save(tmp_path / "judge", auto=AutoModelForSequenceClassification, num_labels=1), []

    def watch(prompts, completions, **columns):
        texts.extend(prompt + completion + "<eos>" for prompt, completion in zip(prompts, completions, strict=True))
        return [0] * 8

    log = first_log(make(tmp_path / "out", [folder, watch]))
    scores = AutoModelForSequenceClassification.from_pretrained(folder)(
        **tiny.tokenizer()(texts, padding=True, return_tensors="pt")
    )
    assert log["rewards/judge/mean"] == pytest.approx(scores.logits.mean().item(), abs=1e-5)


def test_a_language_model_is_not_taken_for_a_reward_model(llama, tmp_path):
    with pytest.raises(BurnishError, match="not a trained reward model"):
        make(tmp_path, llama)


def test_built_in_rewards():
    answers = [r"So \boxed{\frac{1}{2}}", tiny.chat("", r"\boxed{3}")[1:], "12 apples", r"\boxed{1}"]
    assert rewards.accuracy_reward(answers, solution=["0.5", 4, "12", ""]) == [1, 0, 0, None]
    thoughts = ["<think>a\n</think>b", "<think>a", " <think></think>", "<think><think></think>"]
    assert rewards.think_format_reward(thoughts) == [1, 0, 0, 0]
    penalty = rewards.get_soft_overlong_punishment(10, 4)
    assert penalty([[0] * length for length in (6, 7, 10, 11)]) == [0, -0.25, -1, -1]


def test_rewards_for_reasoning():
    texts = [r"\boxed{1}</think>\boxed{2}", r"\boxed{2}</think>", r"\boxed{2}", "no end", r"</think>\boxed{2}"]
    assert rewards.reasoning_accuracy_reward(texts, ["2", "2", "2", "", ""]) == [1, 0, 0, 0, None]
    assert rewards.reasoning_accuracy_reward([r"\boxed{1}|\boxed{2}"], ["2"], ["#", "|"]) == [1]
    cosine, lengths = pickle.loads(pickle.dumps(find_reward("get_cosine_scaled_reward", 4))), (0, 2, 9, 0, 9, 1)
    scores = cosine([r"\boxed{2}"] * 6, [2, 2, 2, 3, 3, None], [[0] * length for length in lengths])
    assert scores == [1, 0.75, 0.5, -1, -0.5, None]
    repeats = find_reward("get_repetition_penalty_reward", 4)
    assert repeats(completion_ids=[[], [1, 1], [1, 2, 3, 4], [1] * 6], size=[0] * 4) == [0, 0, 0, -0.75]
    functions = [cosine, repeats, rewards.get_soft_overlong_punishment(2, 1)]
    names = ["cosine_scaled_reward", "repetition_penalty_reward", "soft_overlong_punishment"]
    assert RewardFunctions(functions, None, None).names == names
    for arguments in ({"max_penalty": 1}, {"ngram_size": 0}):
        with pytest.raises(BurnishError, match=next(iter(arguments))):
            rewards.get_repetition_penalty_reward(**arguments)


def test_rewards_by_name(tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text("def one(**columns):\n    return [1]\n", encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [])
    assert find_reward("my_rewards.one", 9)() == find_reward("my_rewards.py:one", 9)() == [1]
    assert find_reward("think_format_reward", 9) is rewards.think_format_reward
    for name, message in [
        ("acuracy_reward", "Did you mean"),
        ("my_rewards.py:two", "no function"),
        ("no.py:f", "Cannot load"),
    ]:
        with pytest.raises(BurnishError, match=message):
            find_reward(name, 9)
