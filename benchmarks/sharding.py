"""The memory of one rank, with and without sharding: SFT on short rows, two steps, a checkpoint and the saved model."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from workloads import LARGER

_LAYOUTS = {"1 process": [], "2, replicated": ["--num_processes=2"]}
_LAYOUTS |= {f"{count}, fsdp": [f"--num_processes={count}", "--fsdp"] for count in (2, 4)}
_LAYOUTS["4, fsdp, LoRA"] = [*_LAYOUTS["4, fsdp"], "--use_peft"]
_LAYOUTS["4, fsdp, LoRA and merging"] = [*_LAYOUTS["4, fsdp"], "--use_peft", "--merge_adapter"]


def peaks(flags):
    """Of each rank, in order."""
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        rows.write_text("".join(json.dumps({"text": f"{n} is a number. " * 4}) + "\n" for n in range(8)), "utf-8")
        command = [sys.executable, "-m", "burnish", "sft", f"--model_name_or_path={LARGER}", f"--dataset_name={rows}"]
        command += [f"--output_dir={folder}/out", "--batch_size=4", "--max_steps=2", "--use_cpu", *flags]
        process, found = psutil.Popen(command, stderr=subprocess.DEVNULL), {}
        while process.poll() is None:
            with suppress(psutil.Error):
                for rank in process.children() if flags else [process]:
                    found[rank.pid] = max(found.get(rank.pid, 0), rank.memory_info().rss)
            time.sleep(0.02)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed.")
        return [found[pid] for pid in sorted(found)]


if __name__ == "__main__":
    print("| Processes | Peak of the first rank (GB) | Of any other |\n| --- | --- | --- |")
    for name, flags in _LAYOUTS.items():
        first, *others = peaks(flags)
        print(f"| {name} | {first / 1e9:.2f} | {f'{max(others) / 1e9:.2f}' if others else ''} |", flush=True)
