"""Run workloads for burnish and for its peer, each in a process of its own, and print the ratios.

python benchmarks/run.py sft sft-lora --data FOLDER
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from workloads import WORKLOADS

_COLUMNS = ("Workload", "Run", "Step", "Ratio", "Peak memory", "Start-up", "First step", "Of the ceiling", "Result")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"Of {', '.join(WORKLOADS)}; all by default.")
    parser.add_argument("--data", help="A folder with the files that rows.py names. Without it, the Hub.")
    parser.add_argument("--steps", type=int, help="Steps to run. The first is not timed.")
    parser.add_argument("--no-peer", action="store_true", help="Run burnish alone.")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if args.steps is not None and args.steps < 2:
        parser.error("--steps must be at least 2")
    if args.worker:
        return work(args)

    ceiling = float(subprocess.check_output([sys.executable, Path(__file__).with_name("ceiling.py")]))
    print(f"Matrix products reach {ceiling / 1e9:,.0f} GFLOP/s here.\n")
    print(f"| {' | '.join(_COLUMNS)} |\n|{' --- |' * len(_COLUMNS)}")
    for name in args.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        ours = measure(name, "burnish", "defaults", args)
        print_row(name, "burnish", ours, ours, ceiling)
        for variant in () if args.no_peer else workload.peer_settings:
            print_row(name, f"{workload.peer}, {variant}", measure(name, workload.peer, variant, args), ours, ceiling)
    return None


def measure(name, library, variant, args):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+b") as log:
        command = [sys.executable, __file__, name, "--worker", library, variant, folder]
        command += [f"--{flag}={value}" for flag in ("data", "steps") if (value := getattr(args, flag))]
        started = time.time()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{library} failed on {name}:\n{log.read()[-3000:].decode(errors='replace')}")
        times, facts = json.loads(Path(folder, "result.json").read_text(encoding="utf-8"))
    first, *rest = (later - earlier for earlier, later in pairwise(times))
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"step": statistics.mean(rest), "first": first, "start": times[0] - started, "peak": peak} | facts


def work(args):
    (name,), (library, variant, folder) = args.workloads, args.worker
    workload = WORKLOADS[name]
    times, facts = workload.run(library, variant, args.data, args.steps or workload.steps, str(Path(folder, "out")))
    torch = sys.modules["torch"]
    if torch.cuda.is_available():
        facts["peak"] = torch.cuda.max_memory_allocated()
    Path(folder, "result.json").write_text(json.dumps([times, facts]), encoding="utf-8")


def print_row(name, label, run, ours, ceiling):
    share = f"{run['operations'] / run['step'] / ceiling:.0%}" if "operations" in run else ""
    ratio = "" if run is ours else f"{run['step'] / ours['step']:.1f}x"
    seconds = [f"{run[key]:.{2 if run[key] < 10 else 1}f} s" for key in ("step", "start", "first")]
    cells = (name, label, seconds[0], ratio, f"{run['peak'] / 1e9:.2f} GB", *seconds[1:], share, run["result"])
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
