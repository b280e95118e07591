"""`burnish eval`."""

import json
import math
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from filelock import FileLock

import burnish
from burnish import BurnishError
from burnish.cli import main
from burnish.tools.evaluation import results
from burnish.tools.evaluation.progress import code_identity
from burnish.tools.evaluation.statistics import difference, estimate, pass_at_k

import agents
import finished
import plain
import seeing
import steps
import tiny

FIXTURE = Path(__file__).parent / "fixtures" / "eval-v1" / "eval.json"
HOSTILE = "<script>alert(1)</script>\x1b[2J"
QUICK = {"max_completion_length": 6}


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    return finished.adapter(llama, tmp_path_factory.mktemp("adapter"))


def answers(folder):
    return list(map(json.loads, Path(folder, "answers.jsonl").read_text(encoding="utf-8").split("\n")[:-1]))


def is_odd(completion_ids, **columns):
    return [float(ids[0] % 2) for ids in completion_ids]


def test_the_command_gives_the_plain_loss_and_scores_the_greedy_answers(llama, tuned, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [row | {"level": index} for index, row in enumerate(tiny.completion_rows(12))]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    reward = (
        "def sized(completion_ids, level, **more):\n    return [ids[0] + n for ids, n in zip(completion_ids, level)]"
    )
    Path("own.py").write_text(reward, encoding="utf-8")
    flags = "--dataset_name rows.jsonl --output_dir out --reward_funcs own.py:sized --temperature 0 --max_new_tokens 5"
    assert main(["eval", llama, tuned, *flags.split()]) == 0
    result, records = json.loads(Path("out/eval.json").read_bytes()), answers("out")
    for entry, folder, own in zip(result["models"], (llama, tuned), (records[:12], records[12:]), strict=True):
        model = finished.opened(folder)
        ids = [finished.greedy(model, tiny.tokenizer().encode(row["prompt"]), 5) for row in rows]
        assert entry["loss"]["mean"] == pytest.approx(plain.sft_loss(model, rows).item(), rel=1e-5)
        assert entry["rewards"]["sized"]["mean"] == pytest.approx(np.mean([each[0] for each in ids]) + 5.5)
        assert [each["answers"][0]["completion"] for each in own] == tiny.tokenizer().batch_decode(
            ids, skip_special_tokens=True
        )
    first, second = (entry["loss"] for entry in result["models"])
    assert second["difference"]["mean"] == pytest.approx(second["mean"] - first["mean"]) and "difference" not in first
    table = capsys.readouterr().out
    assert f"{second['difference']['mean']:+.4f}" in table and "rewards/sized" in table
    assert sorted(path.name for path in Path("out").iterdir()) == ["answers.jsonl", "eval.json", "report.html"]


def test_preference_accuracy_compares_the_two_answers(llama, tuned, tmp_path):
    rows = [row | {"rejected": tiny.words(len(row["chosen"]), 99)} for row in tiny.preference_rows()]
    result, margins = burnish.evaluate([llama, tuned], rows, tmp_path, num_generations=0), []
    for entry, model in zip(result["models"], map(finished.opened, (llama, tuned)), strict=True):
        sides = [[plain.encode(row["prompt"], row[side]) for row in rows] for side in ("chosen", "rejected")]
        chosen, rejected = (torch.stack([each.sum() for each in plain.logprobs(model, side)[0]]) for side in sides)
        margins.append(chosen - rejected)
        assert 0 < entry["preference_accuracy"]["mean"] == (chosen > rejected).float().mean() < 1
    assert [each["margin"] for each in answers(tmp_path)] == pytest.approx(torch.cat(margins).tolist(), abs=1e-3)
    assert result["models"][1]["implicit_reward_accuracy"]["mean"] == (margins[1] > margins[0]).float().mean()


def test_a_reward_model_gets_the_accuracy_that_its_trainer_reports(llama, tmp_path):
    trainer = steps.make(
        "Reward", llama, tmp_path / "model", rows := tiny.preference_rows(), {}, peft_config=peft.LoraConfig()
    )
    trainer.save_model()
    (entry,) = burnish.evaluate(tmp_path / "model", rows, tmp_path / "out")["models"]
    assert entry["preference_accuracy"]["mean"] == trainer.evaluate(rows)["eval_accuracy"] and entry["loss"] is None
    for call in (
        lambda: burnish.chat(tmp_path / "model", "hi"),
        lambda: burnish.evaluate(tmp_path / "model", rows, tmp_path / "out", reward_funcs=is_odd),
    ):
        with pytest.raises(BurnishError, match="is a reward model"):
            call()


def test_every_layout_of_one_exchange_gets_the_same_scores(llama, tmp_path):
    (question, answer), other = tiny.chat("say b", "cde"), [{"role": "assistant", "content": "x"}]
    rows = [
        {"messages": [question, answer]},
        {"prompt": [question], "completion": [answer]},
        {"conversations": [{"from": "human", "value": "say b"}, {"from": "gpt", "value": "cde"}]},
        {"instruction": "say b", "output": "cde"},
        {"Question": "say b", "Answer": "cde"},
        {"prompt": [question], "chosen": [answer], "rejected": other},
        {"chosen": [question, answer], "rejected": [question, *other]},
        {"prompt": [question], "completion": [answer], "label": True},
        {"prompt": [question], "completion": [answer], "label": False},
        {"prompt": [question]},
        {"messages": [question]},
        {"text": "say b"},
        {"input_ids": tiny.tokenizer().encode("say b<eos>")},
    ]
    burnish.evaluate(llama, rows, tmp_path, **QUICK)
    records = answers(tmp_path)
    losses = [each.get("loss") for each in records]
    assert losses == pytest.approx([losses[0]] * 8 + [None] * 3 + [losses[-1]] * 2) and None not in (
        losses[0],
        losses[-1],
    )
    assert [each.get("answers") for each in records] == [records[0]["answers"]] * 11 + [None] * 2
    with pytest.raises(BurnishError, match=r"row 12: it needs a value for 'prompt'"):
        burnish.evaluate(llama, rows, tmp_path, reward_funcs=is_odd)


def test_all_answers_of_a_chat_count_and_rows_may_have_images(llama, tmp_path):
    rows = [{"messages": tiny.chat("b", "cd", "e", "fgh")}]
    trainer = steps.make("SFT", llama, tmp_path, rows, {"assistant_only_loss": True})
    (entry,) = burnish.evaluate(llama, rows, tmp_path / "chat", **QUICK)["models"]
    assert entry["loss"] == {"mean": pytest.approx(trainer.evaluate(rows)["eval_loss"]), "interval": None, "rows": 1}
    model, rows = seeing.model("llava_next"), seeing.completion_rows(3)
    for part in (model, seeing.processor("llava_next")):
        part.save_pretrained(tmp_path / "seeing")
    (entry,) = burnish.evaluate(tmp_path / "seeing", rows, tmp_path / "images", **QUICK)["models"]
    expected = -torch.cat(seeing.logprobs(model, "llava_next", rows, "completion")).mean().item()
    assert entry["loss"]["mean"] == pytest.approx(expected, rel=1e-5) and entry["answers"]["count"] == 3


def test_pass_at_k_weights_and_abstentions(llama, tmp_path):
    def later_rows(level, **columns):
        return [None if each < 2 else each for each in level]

    def never(prompts, **columns):
        return [None] * len(prompts)

    settings = {"reward_funcs": [is_odd, later_rows, never], "reward_weights": [2, 1, 1], "pass_at_k": [1, 2, 4]}
    first, second = burnish.evaluate([llama, llama], agents.rows(5), tmp_path, **settings, **QUICK)["models"]
    odd = np.array([[each["rewards"]["is_odd"] for each in record["answers"]] for record in answers(tmp_path)[:5]])
    passes = {k: each["mean"] for k, each in first["rewards"]["is_odd"]["pass_at_k"].items()}
    pairs = np.mean([odd[:, [a, b]].max(1) for a in range(4) for b in range(a)])
    assert 0 < odd.mean() < 1 and passes == pytest.approx({"1": odd.mean(), "2": pairs, "4": odd.max(1).mean()})
    assert (first["rewards"]["later_rows"]["mean"], first["rewards"]["later_rows"]["rows"]) == (3, 3)
    assert first["rewards"]["never"]["mean"] is None and first["reward"]["mean"] == pytest.approx(
        2 * odd.mean() + 9 / 5
    )
    assert (second["reward"]["difference"]["mean"], second["reward"]["difference"]["verdict"]) == (0, "unclear")


def test_an_environment_needs_no_dataset_and_all_models_get_the_same_episodes(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path / "model")
    agents.tokenizer().save_pretrained(folder)
    finished.make_it_say(monkeypatch, folder, *[agents.CALLS[0], "b"] * 2)
    flags = f"--environment_factory agents.Counter --max_rows 1 --output_dir {tmp_path / 'out'} --max_new_tokens 60"
    assert main(["eval", folder, folder, *flags.split()]) == 0
    first, second = answers(tmp_path / "out")
    total = int(first["prompt"][0]["content"].split()[1]) + 3
    assert first == second and first["answers"][0]["rewards"] == {"Counter": total % 7}
    assert [message["content"] for message in first["answers"][0]["messages"]] == ["", str(total), "b"]
    assert "&#34;name&#34;: &#34;add&#34;" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def test_an_interrupted_evaluation_goes_on_unless_something_has_changed(tuned, tmp_path):
    seen, limit, rows, factor = deque(), np.zeros(1), agents.rows(14), 1  # The first two count as no settings.

    def counted(level, completion_ids, **columns):
        if len(seen) >= limit[0]:
            raise KeyboardInterrupt
        seen.extend(level)
        return [factor * each for each in is_odd(completion_ids)]

    def run(name, stop=math.inf, **changes):
        seen.clear()
        limit[0] = stop
        settings = {"reward_funcs": counted, "num_generations": 2} | QUICK | changes
        return burnish.evaluate([tmp_path / "base", tuned], rows, tmp_path / name, **settings)

    def interrupted():
        with pytest.raises(KeyboardInterrupt):
            run("broken", stop=30)

    tiny.save(tmp_path / "base")
    whole = run("whole")
    interrupted()
    assert not (tmp_path / "broken" / "eval.json").exists()
    assert run("broken") == whole and len(seen) == 20 and answers(tmp_path / "broken") == answers(tmp_path / "whole")
    interrupted()
    for part in (tmp_path / "broken").glob(".*/*.json"):
        part.write_bytes(part.read_bytes()[:-5])
    assert run("broken") == whole and len(seen) == 56
    interrupted()
    assert run("broken", seed=1) and len(seen) == 56
    interrupted()
    tiny.save(tmp_path / "base", seed=1)
    assert run("broken") != whole and len(seen) == 28 + 20
    interrupted()
    factor = 2
    assert run("broken") and len(seen) == 56


def test_the_values_that_code_holds_are_part_of_it():
    class Keywords:
        def __init__(self, *words):
            self.words, self.itself = set(words), self

        def score(self):
            return self.words

    def wrapped(function):
        return lambda: function()

    makers = [Keywords, lambda n: Keywords(n).score, lambda n: wrapped(lambda n=n: n), lambda n: partial(print, n)]
    for make in makers:
        assert code_identity(make(1)) == code_identity(make(1)) != code_identity(make(2))


def test_only_losses_on_the_same_tokens_and_beyond_rounding_get_a_verdict(llama, tmp_path):
    other, rows = tiny.save(tmp_path / "other"), [{"messages": tiny.chat("b", text)} for text in "cdefghij"]
    tiny.tokenizer(tiny.CHATML.replace("<end>", " .<end>")).save_pretrained(other)
    result = burnish.evaluate([llama, other], rows, tmp_path / "out", num_generations=0)
    assert "difference" not in result["models"][1]["loss"] and "other tokens to predict" in result["notes"][0]
    assert difference(observed([2] * 9), observed([2 + 1e-7] * 9), False)["verdict"] == "unclear"
    result = burnish.evaluate([llama, llama], tiny.preference_rows(), tmp_path / "out", num_generations=0)
    assert result["models"][1]["implicit_reward_accuracy"]["mean"] == 0.5


def test_a_few_rows_give_no_negative_loss_and_the_table_says_why_it_has_no_verdict():
    before, after = ([{"row": n, "loss": x, "loss_tokens": 1} for n, x in enumerate(each)] for each in ((2, 9), (1, 8)))
    metrics = results.list_metrics(results.EvalConfig(), [])
    entry = {"name": "a", **results.summarize_model(after, before, metrics, True)}
    assert entry["loss"]["interval"][0] == 0 and "6 rows that have changed" in results.format_table([entry, entry])


@pytest.mark.parametrize("num_generations", [0, 1])
def test_rows_that_max_length_leaves_no_answer_are_told(num_generations, llama, tmp_path):
    rows = tiny.completion_rows(4)
    result = burnish.evaluate(llama, rows, tmp_path, max_length=12, num_generations=num_generations, **QUICK)
    assert result["models"][0]["loss"]["rows"] == 2 and "2 of the rows are left out of the loss" in result["notes"][0]


def test_top_p_turns_sampling_on_and_a_reward_gets_the_reference_as_its_solution(llama, tmp_path):
    def length(solution, **columns):
        return list(map(len, solution))

    rows = [{"messages": tiny.chat("b", "cde")}, {"prompt": "b", "completion": "c", "solution": "defgh"}]
    found = []
    for settings in ({}, {"top_p": 0.99}, {"top_p": 0.99, "temperature": 1}):
        result = burnish.evaluate(llama, rows, tmp_path, reward_funcs=length, max_new_tokens=6, **settings)
        found.append((answers(tmp_path), result["settings"]["temperature"]))
    assert found[0][0] != found[1][0] and found[1] == found[2] and result["settings"]["max_completion_length"] == 6
    assert result["models"][0]["rewards"]["length"]["mean"] == 4


@pytest.mark.parametrize("name", finished.HIDDEN_REASONING)
def test_a_reward_gets_the_answer_apart_from_the_reasoning(name, tmp_path, monkeypatch):
    def is_cold(completions, **columns):
        return [float(each[-1]["content"] == "Cold") for each in completions]

    folder = finished.reasoner(name, tmp_path / "model", monkeypatch)[0]
    result = burnish.evaluate(folder, [{"prompt": tiny.chat("b")}], tmp_path / "out", reward_funcs=is_cold)
    assert result["models"][0]["rewards"]["is_cold"]["mean"] == 1


def test_models_with_other_tokenizers_are_compared_on_the_rows_that_both_keep(llama, tmp_path, caplog):
    other = tiny.save(tmp_path / "other")
    tiny.tokenizer(
        tiny.CHATML.replace("<start>{{ m", "{{ raise_exception('no') if message.content == 'x' }}<start>{{ m"),
        merges=[("b", "c")],
    ).save_pretrained(other)
    rows = [{"messages": tiny.chat(text, "bc")} for text in "wxy"]
    result = burnish.evaluate([llama, other], rows, tmp_path / "out", skip_bad_rows=True, reward_funcs=is_odd, **QUICK)
    assert [each["row"] for each in answers(tmp_path / "out")] == [0, 2] * 2 and "the 2 that they share" in caplog.text
    assert "difference" not in result["models"][1]["loss"] and "other tokens to predict" in result["notes"][-2]


def test_the_page_has_the_rows_that_changed_and_text_stays_text(llama, tuned, tmp_path):
    rows = [{"prompt": f"{HOSTILE}{index}:", "completion": tiny.words(2, index)} for index in range(8)]
    burnish.evaluate([llama, tuned], rows, tmp_path, **QUICK)
    page, records = (tmp_path / "report.html").read_text(encoding="utf-8"), answers(tmp_path)
    better = sum(new["loss"] < old["loss"] for old, new in zip(records[:8], records[8:], strict=True))
    assert 0 < better < 8 and f"{better} of 8 got better" in page and f"{8 - better} of 8 got worse" in page
    assert "<script>" not in page and "\x1b" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pass_at_k": 4}, "needs reward_funcs"),
        ({"pass_at_k": 4, "num_generations": 2, "reward_funcs": is_odd}, "at least 4"),
        ({"num_generations": 0, "reward_funcs": is_odd}, "need answers"),
        ({"reward_weights": [1, 2], "reward_funcs": is_odd}, "2 values for 1"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"base_model_name_or_path": "base"}, "is a full model"),
        ({"dataset": None}, "needs a dataset"),
        ({"dataset": [{"words": "b"}]}, "row 1: it needs 'text'"),
        ({"models": []}, "at least one model"),
        ({"models": transformers.GenerationConfig()}, "a name or a folder"),
    ],
)
def test_bad_input_is_refused_before_any_file_is_written(settings, message, llama, tmp_path):
    with pytest.raises(BurnishError, match=message):
        burnish.evaluate(**{"models": llama, "dataset": agents.rows(), "output_dir": tmp_path / "out"} | settings)
    assert not (tmp_path / "out").exists()


def test_other_files_and_another_evaluation_are_left_alone(llama, tmp_path):
    for name in ("eval.json", "answers.jsonl", "report.html"):
        (tmp_path / name).write_text("mine", encoding="utf-8")
        with pytest.raises(BurnishError, match="stays"):
            burnish.evaluate(llama, agents.rows(), tmp_path)
        (tmp_path / name).unlink()
    (tmp_path / ".burnish-eval-progress").mkdir(exist_ok=True)
    with (
        FileLock(tmp_path / ".burnish-eval-progress" / "lock"),
        pytest.raises(BurnishError, match="Another evaluation"),
    ):
        burnish.evaluate(llama, agents.rows(), tmp_path)


def test_a_row_past_the_models_positions_is_named(tmp_path):
    folder, rows = tiny.save(tmp_path, "gpt2", n_positions=40), tiny.completion_rows(2)
    with pytest.raises(BurnishError, match=r"row 2: it has 5\d tokens.*max_length"):
        burnish.evaluate(folder, rows, tmp_path / "out")
    assert burnish.evaluate(folder, rows, tmp_path / "out", max_length=40)["rows"] == 2


def test_format_1_keeps_its_fields_and_is_replaced_by_a_later_evaluation(llama, tuned, tmp_path):
    def paths(value):
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        return {(key, *rest) for key, item in items if key != "notes" for rest in ((), *paths(item))}

    (tmp_path / "eval.json").write_bytes(FIXTURE.read_bytes())
    result = burnish.evaluate(
        [llama, tuned], tiny.preference_rows(), tmp_path, reward_funcs=is_odd, pass_at_k=2, **QUICK
    )
    assert paths(json.loads(FIXTURE.read_bytes())) <= paths(result)


def observed(values, counts=None):
    return dict(enumerate(zip(values, np.ones(len(values)) if counts is None else counts, strict=True)))


def test_the_intervals_are_the_textbooks():
    assert estimate(observed([1] * 8 + [0] * 2))["interval"] == pytest.approx([0.4902, 0.9433], abs=1e-4)
    assert estimate(observed([2, 4, 6, 8, 10]))["interval"] == pytest.approx([2.0735, 9.9265], abs=2e-3)
    assert [pass_at_k(5, passed, 2) for passed in (0, 1, 4)] == pytest.approx([0, 0.4, 1])
    verdicts = [difference(observed([0] * size), observed([2] * size), True)["verdict"] for size in (5, 6)]
    assert (
        verdicts == ["unclear", "better"]
        and difference(observed([2] * 6), observed([3] * 6), False)["verdict"] == "worse"
    )


@pytest.mark.parametrize("kind", ["passes", "tokens"])
def test_an_interval_holds_the_truth_in_19_of_20_evaluations(kind):
    random, hits = np.random.default_rng(0), []
    for _ in range(1000):
        level, counts = random.random(40), None if kind == "passes" else random.integers(1, 50, 40)
        old, new = (level + shift + random.normal(0, 0.1, 40) for shift in (0, 0.1))
        if kind == "passes":
            old, new = level < 0.4, np.where(random.random(40) < 0.3, random.random(40), level) < 0.4
        first, second = (observed(each * (1.0 if counts is None else counts), counts) for each in (old, new))
        truths = (0.4, 0) if kind == "passes" else (0.5, 0.1)
        intervals = estimate(first)["interval"], difference(first, second, True)["interval"]
        hits.append([low <= truth <= high for truth, (low, high) in zip(truths, intervals, strict=True)])
    assert (np.mean(hits, 0) > 0.925).all() and (np.mean(hits, 0) < 0.99).all()
