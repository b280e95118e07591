"""Measured peak memory against the planner's estimate and the budget.

python benchmarks/budgets.py --data FOLDER
"""

import argparse
import re
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace

from workloads import WORKLOADS

BUDGETS = {"sft": ("3.5GB", "3.7GB", "8GB"), "dpo": ("3.8GB", "4GB", "8GB"), "grpo": ("3.5GB", "3.7GB", "8GB")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(BUDGETS))
    parser.add_argument("--data")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        workload = replace(WORKLOADS[args.workloads[0]], memory_budget=args.worker)
        with tempfile.TemporaryDirectory() as folder:
            workload.run("burnish", None, args.data, 2, folder, lambda: None)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)
        return
    print("| Workload | Budget | Estimate (GB) | Peak (GB) | Peak over estimate |\n| --- | --- | --- | --- | --- |")
    for name in args.workloads:
        for budget in BUDGETS[name]:
            command = [
                sys.executable,
                __file__,
                name,
                "--worker",
                budget,
                *(["--data", args.data] if args.data else []),
            ]
            run = subprocess.run(command, capture_output=True, text=True)
            if run.returncode:
                sys.exit(run.stderr[-2000:])
            estimate, peak = float(re.search(r"Memory: about ([\d.]+)", run.stderr)[1]), float(run.stdout)
            print(f"| {name} | {budget} | {estimate:.2f} | {peak:.2f} | {peak / estimate - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
