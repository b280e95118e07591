"""Launchers, a rank that fails, a machine that dies, and a reader that closes the pipe.

The default tests fork their processes, and the slow ones start real ones.
"""

import atexit
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from burnish.cli import launch, main

import forks
import runs
import tiny
from ranks import LOOPBACK

REWARDS = """
import os, signal, time

def failing(completions, **columns):
    fault, culprit, others = os.environ["FAULT"].split()
    if culprit in (os.environ["RANK"], "all"):
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyError("planted")
    time.sleep(600 if others == "stuck" else 0)  # Under NCCL, a collective does not notice that a rank has left.
    return [0] * len(completions)

def failing_once(completions, trainer_state, **columns):
    assert (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], trainer_state.global_step) != ("1", "0", 3)
    return list(map(len, completions))
"""


def run_forked(arguments, log):
    if log is None:
        reader, descriptor = os.pipe()
        os.close(reader)
    else:
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    status = main(arguments)
    atexit._run_exitfuncs()
    sys.exit(status)


class Forked:
    """Stands in for the `Popen` of `python -m burnish`. It writes to the file `log`, or else to a closed pipe."""

    def __init__(self, command, env, log):
        assert command[:3] == [sys.executable, "-m", "burnish"]
        self._process = forks.start(__name__, "run_forked", command[3:], log, environment=env)
        self.kill, self.wait = self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode


@pytest.fixture
def two_ranks(tmp_path, monkeypatch):
    """Return a function that runs a command with `--num_processes 2`, and returns its status and its output."""

    def run_two(command, *arguments, log=tmp_path / "log"):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(launch.subprocess, "Popen", lambda command, env: Forked(command, env, log))
            main([command, "--num_processes=2", *arguments])
        return ended.value.code, log and log.read_text(encoding="utf-8")

    return run_two


@pytest.fixture(scope="module")
def flags(llama, tmp_path_factory):
    rows = tmp_path_factory.mktemp("launch") / "rows.jsonl"
    rows.write_text("\n".join(map(json.dumps, tiny.completion_rows())), encoding="utf-8")
    (rewards := rows.with_name("planted.py")).write_text(REWARDS, encoding="utf-8")

    def make_flags(output_dir, reward=None, **changes):
        settings = tiny.settings(output_dir, model_name_or_path=llama, dataset_name=rows, lr_scheduler_type="constant")
        settings |= {"batch_size": 4, "max_steps": 4, "learning_rate": 1e-3} | changes
        if reward:
            settings |= {"reward_funcs": f"{rewards}:{reward}", "num_generations": 2, "max_completion_length": 3}
        return [f"--{name}={value}" for name, value in settings.items()]

    return make_flags


@pytest.fixture(scope="module")
def assert_trained_as_one_process(flags, tmp_path_factory):
    baseline = tmp_path_factory.mktemp("one")
    assert main(["sft", *flags(baseline, max_steps=16)]) == 0

    def check(output_dir, steps=4):
        losses, expected = ([line["loss"] for line in runs.metrics(folder)] for folder in (output_dir, baseline))
        assert losses == pytest.approx(expected[:steps], rel=1e-3)

    return check


def run(*command, timeout=300):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, env=environment)


def isolated():
    """torchrun's store listens on every interface, so it runs in a network namespace that has only loopback."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or run(*prefix, "true").returncode:
        pytest.skip("needs a network namespace")
    return prefix


@forks.same_server
@pytest.mark.parametrize(
    ("fault", "prefix"),
    [("raise 1 stuck", "rank 1 failed"), ("raise 0 waiting", "error"), ("raise all waiting", "error")],
)
def test_an_error_on_any_rank_ends_all_with_one_message(fault, prefix, two_ranks, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", fault)
    status, output = two_ranks("grpo", *flags(tmp_path / "out", "failing"))
    assert status == 1 and "Traceback" not in output and output.count("KeyError") == 1, output
    assert output.splitlines()[-1].startswith(f"burnish: {prefix}: The reward function failing raised KeyError('pl")


@forks.same_server
def test_the_launcher_names_a_rank_that_was_killed(two_ranks, flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "kill 1 stuck")
    assert two_ranks("grpo", *flags(tmp_path / "out", "failing"))[0] == 128 + signal.SIGKILL
    assert "burnish: rank 1 was ended by signal 9." in capsys.readouterr().err


@forks.same_server
def test_an_error_before_the_ranks_join_is_printed_once(two_ranks):
    assert two_ranks("sft") == (2, "burnish: error: --model_name_or_path is required.\n")


@forks.same_server
@pytest.mark.parametrize("processes", [1, 2])
def test_a_broken_pipe_stops_training_with_a_checkpoint(processes, two_ranks, flags, tmp_path):
    if processes == 1:
        process = Forked([sys.executable, "-m", "burnish", "sft", *flags(tmp_path)], dict(os.environ), None)
        process.wait()
    assert (process.poll() if processes == 1 else two_ranks("sft", *flags(tmp_path), log=None)[0]) == 141
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


@forks.same_server
def test_a_broken_pipe_does_not_cost_a_finished_run_its_model(flags, tmp_path):
    process = Forked([sys.executable, "-m", "burnish", "sft", *flags(tmp_path, max_steps=1)], dict(os.environ), None)
    process.wait()
    assert process.poll() == 141 and (tmp_path / "model.safetensors").exists()


@pytest.mark.slow
def test_num_processes_trains_as_one_process_does_and_prints_once(flags, assert_trained_as_one_process, tmp_path):
    done = run(sys.executable, "-m", "burnish", "sft", "--num_processes", 2, "--tp_size", 2, *flags(tmp_path))
    assert done.returncode == 0 and done.stderr.count("step 2/4") == done.stderr.count("Saved to") == 1, done.stderr
    assert_trained_as_one_process(tmp_path)


@pytest.mark.slow
def test_accelerate_and_the_static_torchrun_that_it_starts(flags, assert_trained_as_one_process, tmp_path):
    launcher = ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]
    done = run(*isolated(), sys.executable, "-m", *launcher, "-m", "burnish", "sft", "--fsdp", *flags(tmp_path))
    assert done.returncode == 0 and done.stderr.count("Saved to") == 1, done.stderr
    assert_trained_as_one_process(tmp_path)


SCRIPT = """
from accelerate.logging import get_logger
from burnish import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser

script, args, model = TrlParser((ScriptArguments, SFTConfig, ModelConfig)).parse_args_and_config()
get_logger(__name__).warning("parsed")
SFTTrainer(model.model_name_or_path, args, train_dataset=script.dataset_name).train()
"""
FSDP_CONFIG = """
distributed_type: FSDP
num_processes: 2
mixed_precision: "no"
fsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: false, fsdp_cpu_ram_efficient_loading: true}
"""


@pytest.mark.slow
def test_a_script_under_accelerates_fsdp_config(flags, assert_trained_as_one_process, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT, encoding="utf-8")
    (tmp_path / "fsdp.yaml").write_text(FSDP_CONFIG, encoding="utf-8")
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", tmp_path / "fsdp.yaml"]
    done = run(*isolated(), *launcher, tmp_path / "script.py", *flags(tmp_path / "out"))
    assert done.returncode == 0 and done.stderr.count("parsed") == done.stderr.count("own FSDP2") == 1, done.stderr
    assert_trained_as_one_process(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_the_command_with_an_accelerate_config(name, flags, assert_trained_as_one_process, tmp_path):
    done = run(
        sys.executable, "-m", "burnish", "sft", "--accelerate_config", name, "--num_processes=2", *flags(tmp_path)
    )
    assert done.returncode == 0 and done.stderr.count("DeepSpeed run as burnish's own FSDP2") == 1, done.stderr
    assert_trained_as_one_process(tmp_path)


@pytest.mark.slow
def test_two_nodes_survive_one_being_killed_and_restarted(flags, assert_trained_as_one_process, tmp_path):
    arguments = flags(tmp_path, max_steps=16, save_strategy="steps", save_steps=2)
    done = run(*isolated(), sys.executable, __file__, tmp_path, *arguments, timeout=400)
    assert done.returncode == 0 and "Resuming from" in done.stderr, done.stderr[-5000:]
    assert_trained_as_one_process(tmp_path, 16)


TWO_HOSTS = """
ip link set lo up
unshare -n sh -c 'until ip link show wire1 >/dev/null 2>&1; do sleep 0.1; done
    ip link set lo up && ip addr add 192.0.2.2/24 dev wire1 && ip link set wire1 up && cd "$0" &&
    GLOO_SOCKET_IFNAME=wire1 PET_NODE_RANK=1 exec "$@"' "$SECOND" "$@" &
other=$!
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link add wire0 type veth peer name wire1 netns $other || { kill $other; exit 77; }
ip addr add 192.0.2.1/24 dev wire0 && ip link set wire0 up && cd "$FIRST" &&
    GLOO_SOCKET_IFNAME=wire0 PET_NODE_RANK=0 "$@" || { kill $other; exit 1; }
wait $other
"""


@pytest.mark.slow
@pytest.mark.parametrize("shares_disk", [True, False])
def test_two_hosts_save_and_resume(shares_disk, flags, assert_trained_as_one_process, tmp_path, monkeypatch):
    """Each host is a network namespace, and a virtual cable joins the two and nothing else."""
    isolated()
    for host in ("FIRST", "SECOND"):
        (tmp_path / host).mkdir()
        monkeypatch.setenv(host, str(tmp_path / ("FIRST" if shares_disk else host)))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=192.0.2.1"]
    for steps in (2, 4):
        arguments = flags("out", max_steps=steps, save_strategy="steps", save_steps=2, resume_from_checkpoint=True)
        done = run(
            "unshare", "-rn", "sh", "-c", TWO_HOSTS, "sh", *launcher, "-m", "burnish", "sft", "--fsdp", *arguments
        )
        if done.returncode == 77:
            pytest.skip("needs a veth device")
        assert done.returncode == 0, done.stderr[-5000:]
    writers = {file.name.split("-")[1] for file in tmp_path.glob("*/out/checkpoint-4/training/*")}
    assert "checkpoint-2, after step 2" in done.stderr and len(writers) == 1 + shares_disk
    assert_trained_as_one_process(tmp_path / "FIRST" / "out")


@pytest.mark.slow
def test_under_torchrun_a_failed_run_says_why_once_and_restarts_from_its_checkpoint(flags, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    command = [*launcher, "--local-addr=127.0.0.1", "-m", "burnish", "grpo"]
    done = run(*isolated(), *command, *flags(tmp_path, "failing_once", save_strategy="steps", save_steps=2))
    assert done.returncode == 0 and "checkpoint-3, after step 3" in done.stderr, done.stderr[-5000:]
    assert done.stderr.count("burnish: rank 1 failed: The reward function failing_once raised AssertionError") == 1
    assert "Traceback" not in done.stderr, done.stderr


def kill_and_restart(folder, flags):
    def node(is_host):
        rendezvous = [
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:29400",
            "--rdzv-id=run",
            "--local-addr=127.0.0.1",
        ]
        rendezvous.append(
            f"--rdzv-conf=is_host={is_host},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=6"
        )
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=5", *rendezvous]
        environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        nodes.append(psutil.Popen([*launcher, "-m", "burnish", "sft", "--fsdp", *flags], env=environment))
        return nodes[-1]

    def kill(process):
        for member in (*process.children(recursive=True), process) if process.poll() is None else ():
            member.kill()

    nodes = []
    try:
        host, victim, deadline = node(True), node(False), time.monotonic() + 120
        while not any(Path(folder).glob("checkpoint-*")):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        kill(victim)
        return node(False).wait(240) or host.wait(30)
    finally:
        for process in nodes:
            kill(process)


if __name__ == "__main__":
    sys.exit(kill_and_restart(sys.argv[1], sys.argv[2:]))
