"""Time the built-in sampler inside GRPO on a CPU, against llama.cpp's batched benchmark and against itself.

    python benchmarks/sampling.py --llama_cpp CHECKOUT

The checkout must have `llama-batched-bench` built for this machine, and the `gguf` package must be installed. Without
it, burnish runs alone. The sides take turns, and each figure is the median of its rounds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig

from burnish import GRPOConfig, GRPOTrainer
from burnish.rollout.sampler import LocalSampler, SamplingRequest

from tables import heading, row
from workloads import SMALL, length_reward

WORKLOADS = {"short": (16, 64, 1.0), "long": (8, 1000, 1.3)}  # samples, the prompt's tokens, and the target
_NEW_TOKENS, _SLOTS, _UNEVEN_TARGET = 64, 32, 1.25


class Done(Exception):
    """The measurement needs no update."""


def inside_grpo(measure, samples, prompt_tokens, args, folder):
    """Return `measure(model, requests, sampling)`, called where the trainer would sample its first round."""
    results = []

    class Trainer(GRPOTrainer):
        def create_sampler(self):
            return self

        def sample(self, requests, sampling):
            assert [len(request.prompt) for request in requests] == [prompt_tokens]
            results.append(measure(self.model_wrapper, requests, sampling))
            raise Done

    settings = {"num_generations": samples, "batch_size": samples, "max_completion_length": args.new_tokens}
    settings |= {"suppress_tokens": [2], "use_cpu": True, "save_strategy": "no", "torch_compile": args.compile}
    adapter = LoraConfig(r=16, target_modules="all-linear", init_lora_weights="gaussian") if args.lora else None
    rows = [{"prompt": " ".join(["Once", *["more"] * (prompt_tokens - 1)])}]
    try:
        Trainer(SMALL, length_reward, GRPOConfig(folder, **settings), rows, peft_config=adapter).train()
    except Done:
        return results[0]


def seconds(sampler, requests, sampling):
    started = time.perf_counter()
    groups = sampler.sample(requests, sampling)
    elapsed = time.perf_counter() - started
    assert all(
        len(each.ids) == request.max_tokens for request, group in zip(requests, groups, strict=True) for each in group
    )
    return elapsed


def llama_cpp_seconds(checkout, model, samples, prompt_tokens):
    threads = str(torch.get_num_threads())
    sizes = ["-npp", str(prompt_tokens), "-ntg", str(_NEW_TOKENS), "-npl", str(samples), "-c", "2048"]
    command = [checkout / "build/bin/llama-batched-bench", "-m", model, "-pps", "-kvu", "-t", threads, "-tb", threads]
    output = subprocess.run([*command, *sizes, "--output-format", "jsonl"], capture_output=True, text=True, check=True)
    return next(json.loads(line)["t"] for line in output.stdout.splitlines() if line.startswith("{"))


def against_llama_cpp(name, model_file, args, folder):
    samples, prompt_tokens, target = WORKLOADS[name]

    def measure(model, requests, sampling):
        sampler, ours, theirs = LocalSampler(model), [], []
        first = seconds(sampler, requests, sampling)
        for _ in range(args.rounds):
            ours.append(seconds(sampler, requests, sampling))
            theirs += [llama_cpp_seconds(args.llama_cpp, model_file, samples, prompt_tokens)] if model_file else []
        return first, median(ours), median(theirs) if theirs else None

    args.new_tokens = _NEW_TOKENS
    first, ours, theirs = inside_grpo(measure, samples, prompt_tokens, args, folder)
    comparison = (f"llama.cpp {theirs:.2f}", f"{theirs / ours:.2f}x") if theirs else ("", "")
    return row(name, f"{first:.2f}", f"{ours:.2f}", *comparison, f"at least {target}x")


def uneven_lengths(args, folder):
    lengths = np.random.default_rng(0).permutation(np.linspace(8, 256, 256).round().astype(int)).tolist()

    def measure(model, requests, sampling):
        def run(lengths):
            each = [SamplingRequest(requests[0].prompt, [seed], length) for seed, length in enumerate(lengths)]
            return seconds(sampler, each, sampling) / sum(lengths)

        sampler = LocalSampler(model, max_num_seqs=_SLOTS)
        run([8] * _SLOTS)
        return [sum(lengths) * run(each) for each in (lengths, [sum(lengths) // len(lengths)] * len(lengths))]

    args.new_tokens = max(lengths)
    uneven, even = inside_grpo(measure, _SLOTS, 64, args, folder)
    return row(
        "uneven",
        "",
        f"{uneven:.1f}",
        f"equal lengths {even:.1f}",
        f"{uneven / even:.2f}x",
        f"at most {_UNEVEN_TARGET}x",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="Of short, long and uneven; all by default.")
    parser.add_argument("--llama_cpp", type=Path, help="A checkout of llama.cpp.")
    parser.add_argument("--rounds", type=int, default=5, help="Rounds to time after the first.")
    parser.add_argument("--lora", action="store_true", help="Sample with an adapter of rank 16.")
    parser.add_argument("--compile", action="store_true", help="Set torch_compile.")
    args = parser.parse_args()
    if unknown := set(args.workloads) - {*WORKLOADS, "uneven"}:
        parser.error(f"there is no workload {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        model_file = args.llama_cpp and f"{folder}/model.gguf"
        if model_file:
            source = snapshot_download(SMALL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            convert = [sys.executable, args.llama_cpp / "convert_hf_to_gguf.py", source, "--outtype", "f16"]
            subprocess.run([*convert, "--outfile", model_file], capture_output=True, check=True)
        rows = [
            uneven_lengths(args, f"{folder}/{name}")
            if name == "uneven"
            else against_llama_cpp(name, model_file, args, f"{folder}/{name}")
            for name in args.workloads or (*WORKLOADS, "uneven")
        ]
    print(heading(("Workload", "First round (s)", "Round (s)", "Against (s)", "Ratio", "Target")), *rows, sep="\n")


if __name__ == "__main__":
    main()
