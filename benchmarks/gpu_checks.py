"""The jobs that time nothing: a look at the machine, the `gpu` tests and `burnish verify`."""

import io
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import redirect_stdout
from importlib import metadata

import gpu_test_log
from ceiling import measure_ceiling
from worker import ROOT, current_device

_OPTIONAL = ("trl", "liger_kernel", "flash_attn", "bitsandbytes", "sae_lens", "vllm", "pytest", "xdist")
_MAX_TEST_PROCESSES = 6  # Each has a CUDA context of its own.
VERIFIED = {
    "sft": ("gpu-sft", "--activation_checkpointing", "--activation_offloading"),
    "lora": ("gpu-sft", "--use_peft", "--lora_target_modules", "all-linear"),
    "dpo": ("gpu-dpo",),
    "grpo": ("gpu-grpo", "--reward_funcs", "think_format_reward"),
    "compile": ("gpu-sft", "--torch_compile"),
}


def describe_machine(is_toy, folder, tick):
    import torch

    from burnish.tools.environment import describe_environment

    is_cuda = current_device() == "cuda"
    distributions = metadata.packages_distributions()
    return measure_ceiling(folder, tick, 256 if is_toy else None) | {
        "device": current_device(),
        "name": torch.cuda.get_device_name() if is_cuda else current_device(),
        "bytes": torch.cuda.mem_get_info()[1] if is_cuda else None,
        "has_flash_attention": is_cuda and torch.cuda.get_device_capability() >= (8, 0),
        "installed": {name: metadata.version(distributions[name][0]) for name in _OPTIONAL if name in distributions},
        "unmet": unmet_requirements(),
        "environment": dict(describe_environment()),
    }


def unmet_requirements():
    """burnish may be run from a checkout, in which case nothing has checked its dependencies."""
    import tomllib

    from packaging.requirements import Requirement

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    unmet = []
    for requirement in map(Requirement, project["dependencies"]):
        found = next(iter(metadata.distributions(name=requirement.name)), None)
        if found is None or not requirement.specifier.contains(found.version, prereleases=True):
            unmet.append(f"{requirement} ({found.version if found else 'not installed'})")
    return unmet


def write_model(shape, path, folder, tick):
    shape.write(path)
    return {}


def run_tests(log, root, folder, tick):
    """Run the `gpu` tests under `root` that `log` does not show as passed."""
    folder.mkdir()
    log.touch()
    variables = {gpu_test_log.LOG: str(log), gpu_test_log.EARLIER: str(shutil.copy(log, folder))}
    variables["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "benchmarks")])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | variables
    processes = min(os.cpu_count() // 2, _MAX_TEST_PROCESSES)
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "gpu_test_log", "--tb=short"]
    command += ["--continue-on-collection-errors", f"--numprocesses={processes if processes > 1 else 0}"]
    status = subprocess.run(command, cwd=root, env=environment).returncode
    outcomes = Counter(gpu_test_log.read_outcomes(log).values())
    faults = {
        "Tests failed.": outcomes["failed"],
        f"pytest ended with status {status}.": status not in (0, 5),  # 5 says that no test was left to run.
        "No test ran.": not outcomes["passed"] and current_device() != "cpu",
    }
    error = next(filter(faults.get, faults), None)
    return {"status": "failed", "error": error} if error else {}


def run_verify(workload, flags, folder, tick):
    from burnish.cli import main

    folder.mkdir()
    rows = folder / "rows.jsonl"
    rows.write_text("\n".join(map(json.dumps, workload.step_rows(0) + workload.step_rows(1))), encoding="utf-8")
    places = ["--model_name_or_path", workload.model, "--dataset_name", str(rows)]
    with redirect_stdout(io.StringIO()) as output:
        status = main(["verify", workload.method.lower(), *places, "--json", *flags])
    if not output.getvalue():
        return {"status": "failed", "error": f"The command ended with status {status}."}
    report = json.loads(output.getvalue())
    facts = {"switches": report["switches"]}
    return facts | ({"status": "failed", "error": f"At fault: {', '.join(report['at_fault'])}."} if status else {})
