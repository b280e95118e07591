"""Time a script from its command to the beginning of its first SFT step, with burnish and with TRL.

    python benchmarks/startup.py --data FOLDER

They take turns, and a first round that fills the caches of both is left out.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tables import heading, row
from workloads import SMALL

_SCRIPT = """
import os, sys, time
from {library} import SFTConfig, SFTTrainer
from transformers import TrainerCallback

class Stop(TrainerCallback):
    def on_step_begin(self, *arguments, **context):
        print(imported, time.time(), flush=True)
        os._exit(0)

imported, (model, rows, folder) = time.time(), sys.argv[1:]
if "{library}" == "trl":  # It takes no file's name.
    from datasets import load_dataset
    rows = load_dataset("json", data_files=rows, split="train")
SFTTrainer(model, SFTConfig(folder, use_cpu=True), train_dataset=rows, callbacks=[Stop()]).train()
"""
# No trainer can begin sooner than this, if it trains transformers' model in fp32.
_FLOOR = """
import os, sys, time
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

imported = time.time()
AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
print(imported, time.time(), flush=True)
os._exit(0)
"""
SCRIPTS = {library: _SCRIPT.format(library=library) for library in ("burnish", "trl")} | {"loading alone": _FLOOR}


def start(library, data):
    """Return the seconds until the imports end, and until the first step begins."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", SCRIPTS[library], SMALL, data / "gsm8k_sft.jsonl", folder]
        started, process = time.time(), subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{library} failed:\n{process.stderr[-3000:]}")
    return [float(moment) - started for moment in process.stdout.split()[-2:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="The folder of gsm8k_sft.jsonl.")
    parser.add_argument("--rounds", type=int, default=5, help="Each figure is the median of so many.")
    args = parser.parse_args()
    rounds = [{library: start(library, args.data) for library in SCRIPTS} for _ in range(args.rounds + 1)]
    times = {name: list(map(median, zip(*(each[name] for each in rounds[1:]), strict=True))) for name in rounds[0]}
    print(heading(("Library", "Imports (s)", "To the first step (s)", "Share of TRL's time")))
    for library, (imports, total) in times.items():
        print(row(library, f"{imports:.1f}", f"{total:.1f}", f"{total / times['trl'][1]:.0%}"))


if __name__ == "__main__":
    main()
