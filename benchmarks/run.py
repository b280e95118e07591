"""Run workloads for burnish and for its peer, each in a process of its own, and print the ratios.

    python benchmarks/run.py sft sft-lora --data FOLDER

With `--against CHECKOUT`, the peer is burnish as it is in another checkout, which shows what a change has cost.
The two processes take turns step by step, so that a machine whose speed drifts slows both alike.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from workloads import WORKLOADS

_OTHER_CHECKOUT = "other checkout"
_COLUMNS = ("Workload", "Peer", "Step (s)", "Ratio", "Peak (GB)", "Start-up (s)", "First step (s)", "Ceiling", "Result")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"Of {', '.join(WORKLOADS)}; all by default.")
    parser.add_argument("--data", help="A folder with the files that rows.py names. Without it, the Hub.")
    parser.add_argument("--steps", type=int, help="Steps to run. The first is timed apart.")
    parser.add_argument("--only", help="Run this one of the peer's settings; `none` runs burnish alone.")
    parser.add_argument("--against", type=Path, help="Compare with the burnish in this checkout, not with a peer.")
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if args.steps is not None and args.steps < 2:
        parser.error("--steps must be at least 2")
    if args.worker:
        work(args)
        return

    ceiling = float(subprocess.check_output([sys.executable, Path(__file__).with_name("ceiling.py")]))
    print(f"Matrix products reach {ceiling / 1e9:,.0f} GFLOP/s here. Cells read: burnish / peer.\n")
    print(f"| {' | '.join(_COLUMNS)} |\n|{' --- |' * len(_COLUMNS)}", flush=True)
    for name in args.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        if args.against:
            print_row(name, args.against.name, race(name, ["burnish", _OTHER_CHECKOUT], "none", args), ceiling)
            continue
        for variant in [args.only] if args.only else workload.peer_settings:
            libraries = ["burnish"] if variant == "none" else ["burnish", workload.peer]
            print_row(name, f"{workload.peer}, {variant}", race(name, libraries, variant, args), ceiling)


class Worker:
    """A process that runs only during its turns: its start-up, each step, and its end."""

    def __init__(self, name, library, variant, args, folder):
        self.folder, self.turns, self._steps_per_turn = Path(folder, library), [], WORKLOADS[name].steps_per_turn
        self.folder.mkdir()
        self._ticks, writing = os.pipe()
        environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        if library == _OTHER_CHECKOUT:
            library, environment["PYTHONPATH"] = "burnish", str(args.against.resolve() / "src")
        command = [sys.executable, __file__, name, "--worker", library, variant, self.folder, str(writing)]
        command += [f"--{flag}={value}" for flag in ("data", "steps") if (value := getattr(args, flag))]
        with (self.folder / "log").open("wb") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "pass_fds": [writing]}
            self._process = subprocess.Popen(command, env=environment, bufsize=0, **streams)
        os.close(writing)

    def take_turn(self):
        """Return whether the process has more to do."""
        started = time.perf_counter()
        if self.turns:
            self._process.stdin.write(b".")
        has_ticked = bool(os.read(self._ticks, 1))
        self.turns += [time.perf_counter() - started] * has_ticked
        return has_ticked

    def result(self):
        _, status, usage = os.wait4(self._process.pid, 0)
        if status:
            sys.exit(
                f"{self.folder.name} failed:\n{(self.folder / 'log').read_bytes()[-3000:].decode(errors='replace')}"
            )
        start, (first, *rest) = self.turns[0], (turn / self._steps_per_turn for turn in self.turns[1:])
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        facts = json.loads((self.folder / "facts.json").read_text(encoding="utf-8"))
        return {"step": mean(rest), "first": first, "start": start, "peak": peak / 1e9} | facts


def race(name, libraries, variant, args):
    with tempfile.TemporaryDirectory() as folder:
        workers, running = [], []
        for library in libraries:
            workers.append(Worker(name, library, variant, args, folder))
            running += workers[-1:] * workers[-1].take_turn()
        while running:
            running = [worker for worker in running if worker.take_turn()]
        return [worker.result() for worker in workers]


def work(args):
    def tick():
        if (torch := sys.modules["torch"]).accelerator.is_available():
            torch.accelerator.synchronize()
        os.write(int(ticks), b".")
        if not os.read(0, 1):
            sys.exit("The benchmark has ended.")

    (name,), (library, variant, folder, ticks) = args.workloads, args.worker
    workload = WORKLOADS[name]
    facts = workload.run(library, variant, args.data, args.steps or workload.steps, str(Path(folder, "out")), tick)
    if (cuda := sys.modules["torch"].cuda).is_available():
        facts["peak"] = cuda.max_memory_allocated() / 1e9
    Path(folder, "facts.json").write_text(json.dumps(facts), encoding="utf-8")


def print_row(name, peer, runs, ceiling):
    def both(key, form=".3g"):
        return " / ".join(format(run[key], form) for run in runs)

    ours = runs[0]
    share = f"{ours['operations'] / ours['step'] / ceiling:.0%}" if "operations" in ours else ""
    ratio = f"{runs[-1]['step'] / ours['step']:.2f}x"
    cells = (name, peer, both("step"), ratio, both("peak"), both("start"), both("first"), share, both("result", ""))
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
