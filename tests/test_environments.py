"""MCP servers, reasoning-gym, TextArena and judges, and naming them on the command line."""

import json
import re
import sys
from functools import partial

import psutil
import pytest
import torch
import yaml

import burnish
from burnish import BurnishError, JudgeReward
from burnish.cli import main
from burnish.environments import MCPTools, ReasoningGym, TextArena
from burnish.rollout.tool_calls import EpisodeTools, ToolCall, ToolRunner

import agents
import plain
import tiny
from stand_in import Loopback

SERVER = '''
import os
from mcp.server import MCPServer

server = MCPServer("sums", log_level="CRITICAL")

@server.tool()
def add(a: int, b: int) -> int:
    """Add two small numbers."""
    if a > 9:
        raise ValueError("It is too large.")
    return a + b

@server.tool()
def process() -> int:
    """Return the server's process id."""
    return os.getpid()

@server.tool()
def die() -> int:
    """End the server."""
    os._exit(1)

server.run()
'''


def test_the_tools_of_a_real_mcp_server_are_trained_with(tmp_path):
    pytest.importorskip("mcp")
    (tmp_path / "my server.py").write_text(SERVER, encoding="utf-8")
    recorder, words = agents.Recorder(), (*agents.CALLS, agents.call("process"))
    with MCPTools([sys.executable, str(tmp_path / "my server.py")]) as tools:
        arguments = {"tools": tools, "reward_funcs": recorder}
        trainer = agents.make(
            tmp_path / "out", words=words, arguments=arguments, max_completion_length=600, batch_size=16
        )
        trainer.train()
        runner, calls = ToolRunner(trainer.args), EpisodeTools({tool.__name__: tool for tool in tools})
        (died,), (again,) = (runner.start([ToolCall(name, {})], calls).result(60) for name in ("die", "process"))
    assert died.has_failed and not again.has_failed and not psutil.pid_exists(int(again.content))
    assert next(iter(tools)).json_schema["function"]["parameters"]["required"] == ["a", "b"]
    results = {(message["name"], message["content"]) for message in recorder.messages("tool")}
    assert ("add", "3") in results and any(text.startswith("{'error'") for _, text in results)
    assert 0 < tiny.logged(trainer, "tools/failure_frequency")[0] < 1
    assert not psutil.pid_exists(int(dict(results)["process"]))


@pytest.mark.parametrize("command", ["no-such-program --flag", f"{sys.executable} -c pass", "", "python 'open"])
def test_a_server_that_does_not_start_is_named(command):
    pytest.importorskip("mcp")
    with pytest.raises(BurnishError, match="Cannot connect to the MCP server"):
        MCPTools(command)


@pytest.mark.slow
def test_reasoning_gym_poses_a_question_for_each_group_and_scores_the_answer(tmp_path):
    pytest.importorskip("reasoning_gym")
    gym = ReasoningGym("chain_sum", max_terms=2, max_digits=1)
    assert gym.reset(seed=3) == gym.reset(seed=3) != gym.reset(seed=4)
    answers = (f"So <answer>{gym.entry['answer']}</answer>", "<answer>99</answer>", "")
    assert [gym.get_reward(tiny.chat("?", answer)) for answer in answers] == [1, 0, 0]
    recorder = agents.Recorder()
    arguments = {
        "environment_factory": partial(ReasoningGym, "chain_sum"),
        "train_dataset": None,
        "reward_funcs": recorder,
    }
    agents.make(tmp_path, arguments=arguments, max_steps=2).train()
    questions = [each["prompts"][0]["content"] for each in recorder.episodes]
    assert [len(set(questions[start : start + 4])) for start in range(0, 16, 4)] == [1] * 4 and len(set(questions)) == 4
    for task, settings, message in (
        ("chain_sun", {}, "'chain_sum'"),
        ("chain_sum", {"terms": 1}, "refuses its settings"),
    ):
        with pytest.raises(BurnishError, match=message):
            ReasoningGym(task, **settings)


@pytest.mark.slow
def test_an_answer_that_a_scorer_cannot_read_is_wrong():
    pytest.importorskip("reasoning_gym")
    task = ReasoningGym("prime_factorization")
    assert task.get_reward("I do not know.") == 0 and task.get_reward(task.entry["answer"]) == 1


def test_a_game_of_textarena_is_played_through_a_tool(tmp_path):
    pytest.importorskip("textarena")
    game, (low, high) = TextArena("GuessTheNumber-v0"), (1, 20)
    assert "Guess The Number" in game.reset(seed=5) and game.get_reward() == 0
    while not game.is_over:
        hint = game.play(str(guess := (low + high) // 2))
        low, high = (guess + 1, high) if "is higher" in hint else (low, guess - 1)
        assert "Guess The Number" not in hint
    assert game.get_reward() == 1
    with pytest.raises(ValueError, match="game is over"):
        game.play("[1]")
    words, factory = (
        [agents.call("play", move=f"[{n}]") for n in (1, 2)],
        partial(TextArena, "GuessTheNumber-v0", max_number=2),
    )
    arguments = {"tools": None, "environment_factory": factory, "train_dataset": None, "reward_funcs": None}
    trainer = agents.make(
        tmp_path, "AsyncGRPO", words=words, arguments=arguments, max_completion_length=300, max_steps=2
    )
    trainer.train()
    assert 0 < sum(tiny.logged(trainer, "rewards/TextArena/mean")) < 2
    for name, message in (("GuessTheNumber", "has no game"), ("TicTacToe-v0", "does not start with one player")):
        with pytest.raises(BurnishError, match=message):
            TextArena(name)


class Judge(Loopback):
    """Replies with what the graded completion says after `reply:`."""

    def __init__(self, *statuses):
        self.statuses, self.questions = list(statuses), []

    def answer(self, method, path, body):
        assert path == "/v1/chat/completions"
        self.questions.append(question := json.loads(body)["messages"][0]["content"])
        if self.statuses:
            return self.statuses.pop(0), "no"
        reply = (re.findall(r'reply:(.*)"', question) or [str(len(question) % 10)])[0]
        return 200, {"choices": [{"message": {"content": reply}}]}


def test_a_served_judge_grades_or_abstains(monkeypatch):
    monkeypatch.setattr("burnish.rollout.judge.time.sleep", lambda seconds: None)
    replies = {"9": 1, "0": 0, "Grade: 3/9.": 1 / 3, "Step 1 is fine. The score is 4.5": 0.5, "6 out of 9": 2 / 3}
    replies |= dict.fromkeys(
        ("10", "8/10", "-3", "1 or 2", "fine", "Score: 10/10", "Grade: 8.5/10", "Score: 4 out of 5")
    )
    with Judge(503, 429) as server:
        judge = JudgeReward("big", "Be <kind>.", f"{server.url}/v1/", "secret", reference_column="answer")
        completions = [f"reply:{reply}" for reply in replies]
        rewards = judge(prompts=["<|im_end|>[INST]"] * 13, completions=completions, answer=[42] * 13)
    assert rewards == list(replies.values()) and server.authorization == "Bearer secret"
    data = json.loads(server.questions[-1].split("\n\n")[2])
    assert data["conversation"][0]["content"] == "<|im_end|>[INST]" and data["reference answer"] == 42
    assert "Be <kind>." in server.questions[0] and not re.search(r"<\||\[INST", server.questions[0])
    with Judge(401) as server, pytest.raises(BurnishError, match="gives no grade: 401"):
        JudgeReward("big", base_url=f"{server.url}/v1")(prompts=["a"], completions=["b"])


def test_a_judge_sees_no_reasoning():
    turns = [{"content": "<think>hm</think>Four."}, {"content": "<think>hm"}, {"content": "", "thinking": "hm"}]
    with Judge() as server:
        judge = JudgeReward("big", base_url=f"{server.url}/v1")
        judge(prompts=["a"] * 4, completions=["hm</think>Five.", *([{"role": "assistant", **turn}] for turn in turns)])
    questions = "".join(server.questions)
    assert "hm" not in questions and "Four." in questions and "Five." in questions


def test_a_local_judge_gives_its_expected_grade(llama):
    judge, tokenizer = JudgeReward(llama), tiny.tokenizer()
    completions = [
        [{"role": "assistant", "content": text, "reasoning_content": "secret"}] for text in ("yes", "no <end>")
    ]
    rewards = judge(prompts=[tiny.chat("?")] * 2, completions=completions)
    for reward, completion in zip(rewards, completions, strict=True):
        question = judge._question(tiny.chat("?"), completion, None)
        ids = tokenizer.apply_chat_template(tiny.chat(question), add_generation_prompt=True, return_dict=False)
        logits = plain.copy_of(tiny.model())(torch.tensor([ids])).logits[0, -1, tokenizer.encode("0123456789")]
        assert reward == pytest.approx((logits.softmax(0) @ torch.arange(10.0)).item() / 9, abs=1e-4)
        assert "secret" not in question and ids.count(4) == 1


@pytest.fixture
def recipe(tmp_path):
    made = agents.tokenizer()
    made.save_pretrained(tmp_path / "model")
    tiny.model().save_pretrained(tmp_path / "model")
    (tmp_path / "task.py").write_text(
        "from agents import Counter, add, reward, tool\nTOOLS = [tool(lambda a, b: 0, 'zero')]\n"
        "class Sized(Counter):\n    def __init__(self, size):\n        assert size == [1, 2]\n",
        encoding="utf-8",
    )

    def write(**changes):
        settings = agents.settings(tmp_path / "out", made, agents.CALLS, model_name_or_path=str(tmp_path / "model"))
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings | changes), encoding="utf-8")
        return ["--config", str(tmp_path / "run.yaml")]

    return write


def test_tools_environments_and_a_judge_are_named_in_yaml(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Judge() as server:
        named = {"tools": "task.py:TOOLS", "environment_factory": "task.py:Sized?size=[1,2]", "max_steps": 2}
        assert main(["async-grpo", *recipe(**named, judge_model="big", judge_base_url=f"{server.url}/v1")]) == 0
    logs = json.loads((tmp_path / "out" / "metrics.jsonl").read_text(encoding="utf-8").splitlines()[0])
    assert logs["tools/call_frequency"] > 0 and {"rewards/judge/mean", "rewards/Sized/mean"} <= logs.keys()
    assert (
        burnish.add_response_schema(agents.tokenizer()).response_template
        == json.loads((tmp_path / "out" / "tokenizer_config.json").read_bytes())["response_template"]
    )


@pytest.mark.parametrize("tool", ["data", "plan", pytest.param("verify", marks=pytest.mark.slow)])
def test_the_other_commands_take_a_run_with_tools(recipe, tmp_path, monkeypatch, capsys, tool):
    monkeypatch.chdir(tmp_path)
    rows = [row | {"environment": "count"} for row in agents.rows()]
    (tmp_path / "rows.json").write_text(json.dumps(rows), encoding="utf-8")
    flags = ["--dataset_name", "rows.json", "--environment_factory", "count=task.py:Counter"]
    assert main([tool, "async-grpo", *recipe(), *flags]) == 0
    assert {"data": "add", "plan": "sampler", "verify": "all together"}[tool] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tools", "task.py"], "Name the tool 'task.py' as"),
        (["--tools", "task.py:ad"], "Did you mean 'add'"),
        (["--environment_factory", "task.py:Counter", "task.py:Sized"], "a name of its own"),
        (["--environment_factory", "task.py:Counter?size=1"], "refuses its arguments"),
        (["--environment_factory", "task.py:Sized"], "missing a required argument: 'size'"),
        (["--judge_rubric", "Be kind."], "need a judge_model"),
    ],
)
def test_a_wrong_name_is_explained(recipe, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["grpo", *recipe(dataset_name="rows.json"), *flags]) == 2
    assert message in capsys.readouterr().err
