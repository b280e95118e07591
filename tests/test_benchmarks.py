"""The benchmarks that need no data: the command for a GPU at its toy size, and the count of a step's operations."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def on_gpu(folder, *arguments):
    """Return the exit status, the report and the jobs."""
    places = ["--output", folder / "results", "--models", folder / "models"]
    command = [sys.executable, BENCHMARKS / "on_gpu.py", "--toy", *places, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    results = json.loads((folder / "results" / "results.json").read_text(encoding="utf-8"))
    return process.returncode, process.stdout, results["jobs"]


@pytest.mark.slow
def test_the_gpu_command_goes_on_after_a_failure_and_ends_with_a_table(tmp_path):
    (tmp_path / "models" / "toy-Llama").mkdir(parents=True)  # It has no weights, so gpu-lora fails.
    status, report, jobs = on_gpu(tmp_path, "gpu-lora", "gpu-sft", "--only", "burnish")
    assert status == 1 and [job["status"] for job in jobs.values()] == ["failed", "passed"]
    assert all(jobs["gpu-sft/burnish"][fact] for fact in ("steps", "peak", "estimate", "operations"))
    assert [line.split()[1] for line in report.splitlines()[-4:]] == ["Workload", "---", "gpu-sft", "gpu-lora"]


def test_trls_best_gives_up_only_what_fails(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from gpu_peers import Tuning

    tuning, tried = Tuning(4, is_best=True, liger=True, padding_free=True), []
    while tuning:
        tried.append((tuning.liger, tuning.padding_free))
        tuning = tuning.after("failed")
    assert tried == [(True, True), (True, False), (False, True), (False, False)]


@pytest.mark.slow
def test_the_gpu_command_does_every_part_and_takes_up_what_is_left(tmp_path):
    status, _, jobs = on_gpu(tmp_path, "--minutes", "0.1")
    assert status == 3 and jobs["gpu-sft/burnish"]["status"] == "unfinished"
    status, report, jobs = on_gpu(tmp_path)
    assert status == 0, report
    assert {name.split("/")[0] for name, job in jobs.items() if job["status"] == "passed"} == {
        *("gpu-sft", "gpu-lora", "gpu-lora-4bit", "gpu-dpo", "gpu-grpo", "gpu-sae", "tests", "verify", "plans")
    }
    again = on_gpu(tmp_path)[2]  # It looks again for a peer that was not installed.
    assert all(again[name] == job for name, job in jobs.items() if job["status"] != "not installed")


@pytest.mark.slow
def test_a_step_on_a_gpus_path_stays_within_its_operations():
    pytest.importorskip("triton")
    output = subprocess.check_output([sys.executable, BENCHMARKS / "launches.py"], text=True)
    rows = {cells[0]: cells[1:] for line in output.splitlines() if (cells := line.strip("| ").split(" | "))}
    assert 1000 < int(rows["full"][0]) <= 2000 and 1000 < int(rows["LoRA"][0]) <= 2500
    assert rows["full"][2] == rows["LoRA"][2] == "0"
