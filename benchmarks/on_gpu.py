"""On a machine with a GPU: the `gpu` tests, `burnish verify` and the benchmarks, then one short table.

pip install -e '.[test,peers]' && python benchmarks/on_gpu.py --data FOLDER
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import rows
from workloads import SMALL

_ROOT = Path(__file__).parents[1]
_VERIFIED = {
    "sft": ("gsm8k_sft.jsonl", "--torch_compile", "--activation_checkpointing", "--activation_offloading"),
    "dpo": ("gsm8k_preferences.jsonl",),
    "grpo": ("gsm8k_prompts.jsonl", "--reward_funcs", "think_format_reward"),
}


def run(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=_ROOT, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout[-4000:], done.stderr[-4000:], sep="\n", file=sys.stderr)
    return done.returncode == 0, done.stdout.strip()


def checks(data, workloads):
    """(name, whether it passed, what it found)"""
    passed, out = run("-m", "pytest", "-q", "-m", "gpu")
    yield "gpu tests", passed, out.rpartition("\n")[2]
    for job, (name, *flags) in _VERIFIED.items():
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, name)
            file.write_text("\n".join(map(json.dumps, rows.load(name, data)[:64])), encoding="utf-8")
            places = ["--model_name_or_path", SMALL, "--dataset_name", file]
            passed, out = run("-m", "burnish", "verify", job, *places, "--json", *flags)
        report = json.loads(out or "{}")
        error = report and report["switches"][-1]["gradient_error"]
        yield (
            f"verify {job}",
            passed,
            f"gradient error {error:.1e}" if passed else ", ".join(report.get("at_fault", [])),
        )
    for name in workloads:
        passed, out = run("benchmarks/run.py", name, "--only", "defaults", *(["--data", data] if data else []))
        cells = out.rpartition("\n")[2].split(" | ")
        yield name, passed, f"{cells[3]} the peer; {cells[2]} s; {cells[4]} GB" if passed else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["sft", "sft-lora", "sft-long", "dpo", "grpo", "sae-step"])
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), help="As for run.py.")
    parser.add_argument("--allow-cpu", action="store_true", help="Rehearse without a GPU.")
    args = parser.parse_args()
    if not (torch.accelerator.is_available() or args.allow_cpu):
        sys.exit("torch sees no accelerator here.")
    print(run("-m", "burnish", "env")[1], end="\n\n| Check | Result | Found |\n| --- | --- | --- |\n")
    failures = 0
    for name, passed, found in checks(args.data, args.workloads):
        print(f"| {name} | {'passed' if passed else 'FAILED'} | {found} |", flush=True)
        failures += not passed
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
