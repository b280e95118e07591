"""Real launchers, a rank that fails, and a machine that dies."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from burnish.cli import main

import runs
import tiny
from ranks import LOOPBACK

REWARDS = """
import os, time

def failing(completions, **columns):
    if os.environ["RANK"] == "1":
        raise KeyError("planted")
    time.sleep(600)  # as a rank does that waits in a collective which cannot notice

def failing_once(completions, trainer_state, **columns):
    assert (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], trainer_state.global_step) != ("1", "0", 3)
    return list(map(len, completions))
"""


@pytest.fixture
def flags(llama, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, tiny.completion_rows())), encoding="utf-8")

    def of(output, **changes):
        settings = tiny.settings(tmp_path / output, model_name_or_path=llama, dataset_name=tmp_path / "rows.jsonl")
        settings |= {"batch_size": 4, "max_steps": 4, "learning_rate": 1e-3} | changes
        return [f"--{name}={value}" for name, value in settings.items()]

    return of


def run(*command, timeout=150):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, env=environment)


def assert_same_losses(first, second):
    found, expected = ([line["loss"] for line in runs.metrics(each)] for each in (first, second))
    assert found == pytest.approx(expected, rel=1e-3)


def isolated():
    """torchrun's store listens on every interface, so it runs in a network namespace that has only loopback."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or run(*prefix, "true").returncode:
        pytest.skip("needs a network namespace")
    return prefix


@pytest.mark.slow
def test_num_processes_trains_as_one_process_does_and_prints_once(flags, tmp_path):
    done = run(sys.executable, "-m", "burnish", "sft", "--num_processes", 2, "--tp_size", 2, *flags("two"))
    assert done.returncode == 0 and done.stderr.count("step 2/4") == done.stderr.count("Saved to") == 1, done.stderr
    assert main(["sft", *flags("one")]) == 0
    assert_same_losses(tmp_path / "two", tmp_path / "one")


def test_an_error_on_one_rank_ends_all_with_that_error(flags, tmp_path):
    (tmp_path / "planted.py").write_text(REWARDS, encoding="utf-8")
    own = flags("out", reward_funcs=f"{tmp_path / 'planted.py'}:failing", num_generations=2, max_completion_length=3)
    done = run(sys.executable, "-m", "burnish", "grpo", "--num_processes", 2, *own)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "burnish: rank 1 failed: The reward function failing raised KeyError('planted')" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"],
        ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"],
    ],
    ids=["torchrun", "accelerate"],
)
def test_other_launchers(launcher, flags, tmp_path):
    done = run(*isolated(), sys.executable, "-m", *launcher, "-m", "burnish", "sft", "--fsdp", *flags("two"))
    assert done.returncode == 0 and done.stderr.count("Saved to") == 1, done.stderr
    assert main(["sft", *flags("one")]) == 0
    assert_same_losses(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_two_nodes_survive_one_being_killed_and_restarted(flags, tmp_path):
    own = flags("two", max_steps=60, save_strategy="steps", save_steps=5)
    done = run(*isolated(), sys.executable, __file__, tmp_path / "two", *own, timeout=400)
    assert done.returncode == 0 and "Resuming from" in done.stderr, done.stderr[-5000:]
    assert main(["sft", *flags("one", max_steps=60)]) == 0
    assert_same_losses(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_torchrun_restarts_a_failed_run_from_its_checkpoint(flags, tmp_path):
    (tmp_path / "planted.py").write_text(REWARDS, encoding="utf-8")
    own = {"reward_funcs": f"{tmp_path / 'planted.py'}:failing_once", "num_generations": 2, "max_completion_length": 3}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    command = [*launcher, "--local-addr=127.0.0.1", "-m", "burnish", "grpo"]
    done = run(*isolated(), *command, *flags("out", save_strategy="steps", save_steps=2, **own))
    assert done.returncode == 0 and "checkpoint-2, after step 2" in done.stderr, done.stderr[-5000:]


def kill_and_restart(folder, flags):
    def node(is_host):
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--rdzv-id=run", "--local-addr=127.0.0.1"]
        meeting.append(f"--rdzv-conf=is_host={is_host},last_call_timeout=1")
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=5", *meeting]
        environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        nodes.append(psutil.Popen([*launcher, "-m", "burnish", "sft", "--fsdp", *flags], env=environment))
        return nodes[-1]

    def kill(process):
        for each in (*process.children(recursive=True), process) if process.poll() is None else ():
            each.kill()

    nodes = []
    try:
        host, victim, deadline = node(True), node(False), time.monotonic() + 120
        while not any(Path(folder).glob("checkpoint-*")):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        kill(victim)
        return node(False).wait(240) or host.wait(30)
    finally:
        for each in nodes:
            kill(each)


if __name__ == "__main__":
    sys.exit(kill_and_restart(sys.argv[1], sys.argv[2:]))
