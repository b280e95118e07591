"""Run workloads for burnish and for its peer, each in a process of its own, and print the ratios.

    python benchmarks/run.py sft sft-lora --data FOLDER

The peer runs with its defaults and with its best setting. `--against CHECKOUT` adds burnish as it is in another
checkout. The processes take turns step by step, so that a machine whose speed drifts slows all alike.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

from ceiling import measure_ceiling
from tables import heading, pair, row
from worker import ROOT, Worker
from workloads import WORKLOADS

_COLUMNS = (
    "Workload", "Side", "Step (s)", "Range (s)", "Ratio", "Peak (GB)", "Start-up (s)", "First step (s)", "Ceiling",
    "Products", "Result",
)  # fmt: skip
# burnish has glibc keep freed memory, and a peer's settings other than its defaults get that too.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"Of {', '.join(WORKLOADS)}; all by default.")
    parser.add_argument("--data", help="A folder with the files that rows.py names. Without it, the Hub.")
    parser.add_argument("--steps", type=int, help="Steps to run. The first is timed apart.")
    parser.add_argument("--only", nargs="*", default=["defaults", "best"], help="The peer's settings to run, if any.")
    parser.add_argument("--search", action="store_true", help="Run all the peer's other settings beside its best.")
    parser.add_argument("--against", type=Path, help="Also run the burnish in this checkout.")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if args.steps is not None and args.steps < 2:
        parser.error("--steps must be at least 2")
    names = args.workloads or WORKLOADS
    if unknown := set(args.only) - {setting for name in names for setting in WORKLOADS[name].peer_settings}:
        parser.error(f"these workloads have no setting {unknown.pop()}")

    with tempfile.TemporaryDirectory() as folder:
        ceiling = Worker(measure_ceiling, folder).result_or_exit()["ceiling"]
    print(
        f"torch's matrix products reach {ceiling / 1e9:,.0f} GFLOP/s here. A ratio is a side's step over the first's.\n"
    )
    print(heading(_COLUMNS), flush=True)
    have_run = []
    for name in names:
        workload = replace(WORKLOADS[name], data_folder=args.data, steps=args.steps or WORKLOADS[name].steps)
        peers = {setting: (workload.peer, values, ROOT) for setting, values in workload.peer_settings.items()}
        if args.search:
            best = {"best": peers.pop("best")}
            for setting in (setting for setting in peers if setting != "defaults"):
                have_run.append(print_rows(name, race(workload, best | {setting: peers[setting]}), ceiling))
            continue
        sides = {"burnish": ("burnish", {}, ROOT)}
        sides |= {f"{workload.peer}, {setting}": side for setting, side in peers.items() if setting in args.only}
        if args.against:
            sides[args.against.name] = "burnish", getattr(workload, "release_settings", {}), args.against.resolve()
        have_run.append(print_rows(name, race(workload, sides), ceiling))
    return 0 if all(have_run) else 1


def race(workload, sides):
    """Run each side, a library with its settings and a checkout of burnish, in turns."""
    with tempfile.TemporaryDirectory() as folder:
        workers, running = [], []
        for index, (library, settings, checkout) in enumerate(sides.values()):
            job = partial(workload.run, library, settings)
            options = {"takes_turns": True, "variables": _KEEP_MEMORY if settings and library != "burnish" else None}
            workers.append(Worker(job, Path(folder, f"{library}-{index}"), checkout, **options))
            running += workers[-1:] * workers[-1].take_turn()
        while running:
            running = [worker for worker in running if worker.take_turn()]
        return {side: _per_step(worker, workload.steps_per_turn) for side, worker in zip(sides, workers, strict=True)}


def _per_step(worker, size):
    """A side that fails costs the others nothing, since a run takes an hour."""
    if (run := worker.result())["status"] != "passed":
        print(f"{worker.folder.name} failed:\n{worker.log[-3000:]}", file=sys.stderr)
        return run
    steps = [seconds / size for seconds in run["steps"]]
    return run | {"step": mean(steps), "range": f"{min(steps):.3g} to {max(steps):.3g}", "first": run["first"] / size}


def print_rows(name, runs, ceiling):
    """Return whether all sides ran."""
    first = next(iter(runs.values()))
    for side, run in runs.items():
        if "step" not in run:
            print(row(name, side, *[""] * (len(_COLUMNS) - 3), run["error"]), flush=True)
            continue
        share = f"{run['operations'] / run['step'] / ceiling:.0%}" if "operations" in run else ""
        # Processes that take turns share a card, so only its allocator can tell their memory apart.
        memory = pair([run], "allocated") or pair([run], "peak")
        step, *times = (pair([run], key) for key in ("step", "start", "first"))
        products = f"{run['products'] / run['step']:.0%}" if run.get("products") else ""
        ratio = f"{run['step'] / first['step']:.2f}x" if "step" in first else ""
        print(row(name, side, step, run["range"], ratio, memory, *times, share, products, run["result"]), flush=True)
    return all("step" in run for run in runs.values())


if __name__ == "__main__":
    sys.exit(main())
