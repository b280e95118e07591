"""Run workloads for burnish and for its peer, each in a process of its own, and print the ratios.

    python benchmarks/run.py sft sft-lora --data FOLDER

With `--against CHECKOUT`, the peer is burnish as it is in another checkout, which shows what a change has cost.
The two processes take turns step by step, so that a machine whose speed drifts slows both alike.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

from ceiling import measure_ceiling
from tables import heading, pair, row
from worker import ROOT, Worker
from workloads import WORKLOADS

_COLUMNS = ("Workload", "Peer", "Step (s)", "Ratio", "Peak (GB)", "Start-up (s)", "First step (s)", "Ceiling", "Result")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"Of {', '.join(WORKLOADS)}; all by default.")
    parser.add_argument("--data", help="A folder with the files that rows.py names. Without it, the Hub.")
    parser.add_argument("--steps", type=int, help="Steps to run. The first is timed apart.")
    parser.add_argument("--only", help="Run this one of the peer's settings; `none` runs burnish alone.")
    parser.add_argument("--against", type=Path, help="Compare with the burnish in this checkout, not with a peer.")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if args.steps is not None and args.steps < 2:
        parser.error("--steps must be at least 2")

    with tempfile.TemporaryDirectory() as folder:
        ceiling = Worker(measure_ceiling, folder).result_or_exit()["ceiling"]
    print(f"Matrix products reach {ceiling / 1e9:,.0f} GFLOP/s here. Cells read: burnish / peer.\n")
    print(heading(_COLUMNS), flush=True)
    ours = ("burnish", {}, ROOT)
    for name in args.workloads or WORKLOADS:
        workload = replace(WORKLOADS[name], data_folder=args.data, steps=args.steps or WORKLOADS[name].steps)
        if args.against:
            print_row(name, args.against.name, race(workload, [ours, ("burnish", {}, args.against.resolve())]), ceiling)
            continue
        for variant in [args.only] if args.only else workload.peer_settings:
            peers = [] if variant == "none" else [(workload.peer, workload.peer_settings[variant], ROOT)]
            print_row(name, f"{workload.peer}, {variant}", race(workload, [ours, *peers]), ceiling)


def race(workload, sides):
    """Run each side, a library with its settings and a checkout of burnish, in turns."""
    with tempfile.TemporaryDirectory() as folder:
        workers, running = [], []
        for index, (library, settings, checkout) in enumerate(sides):
            job = partial(workload.run, library, settings)
            workers.append(Worker(job, Path(folder, f"{library}-{index}"), checkout, takes_turns=True))
            running += workers[-1:] * workers[-1].take_turn()
        while running:
            running = [worker for worker in running if worker.take_turn()]
        runs, size = [worker.result_or_exit() for worker in workers], workload.steps_per_turn
        return [run | {"step": mean(run["steps"]) / size, "first": run["first"] / size} for run in runs]


def print_row(name, peer, runs, ceiling):
    ours = runs[0]
    share = f"{ours['operations'] / ours['step'] / ceiling:.0%}" if "operations" in ours else ""
    ratio = f"{runs[-1]['step'] / ours['step']:.2f}x"
    # Processes that take turns share a card, so only its allocator can tell their memory apart.
    memory = pair(runs, "allocated") or pair(runs, "peak")
    times = (pair(runs, key) for key in ("start", "first"))
    print(row(name, peer, pair(runs, "step"), ratio, memory, *times, share, pair(runs, "result", "")), flush=True)


if __name__ == "__main__":
    main()
