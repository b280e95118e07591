"""Measure everything on a machine with a GPU: the `gpu` tests, `burnish verify`, the workloads and the memory plans.

    python benchmarks/on_gpu.py --output FOLDER

It needs no network, no models and no data. Run it again with the same folder, and it does what is left.
It exits with 1 if something failed, and otherwise with 3 if something is left.
"""

import argparse
import json
import math
import os
import re
import signal
import sys
import tempfile
import time
from functools import partial, reduce
from pathlib import Path

from gpu_checks import describe_machine, write_model
from gpu_jobs import PARTS, TEST_LOG, make_jobs
from gpu_report import differences, report
from worker import Worker

_PART_SECONDS = 470
_JOB_SECONDS = 270  # Two jobs, such as a model's weights and its training, can share a part with time to spare.
_LEAST_SECONDS = 40  # With less, a job would hardly get through its imports.
_LOG_CHARACTERS = 100_000
_MESSAGE = re.compile(r"^burnish: (.*)|^\S*[/\\]burnish[/\\]\S* \w*Warning: (.*)|Warning: (burnish.*)", re.MULTILINE)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    folder, models = (lambda text: Path(text).resolve()), Path(tempfile.gettempdir(), "burnish-random-models")
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}; by default all, in this order.")
    parser.add_argument("--output", type=folder, required=True, help="The folder for results and logs.")
    parser.add_argument("--minutes", type=float, default=math.inf, help="Stop within this time.")
    parser.add_argument("--only", default="", help="Run only the jobs whose name contains this, such as `burnish`.")
    parser.add_argument("--again", help="Repeat the jobs whose name or status contains this, such as `failed`.")
    parser.add_argument("--profile", action="store_true", help="Write a profile of one more burnish step.")
    parser.add_argument("--models", type=folder, default=models, help="Keep the random models, 21 GB, here.")
    parser.add_argument("--toy", action="store_true", help="Rehearse with tiny models. This needs no GPU.")
    args = parser.parse_args(arguments)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    return args


class Measurements:
    """Runs jobs, and keeps the output folder up to date after each."""

    def __init__(self, args):
        self.args, self._file = args, args.output / "results.json"
        self._deadline = time.monotonic() + 60 * args.minutes
        args.output.mkdir(parents=True, exist_ok=True)
        self.machine = machine = self._call("machine", partial(describe_machine, args.toy), _JOB_SECONDS)
        if machine["status"] != "passed":
            sys.exit(f"burnish cannot start here. {machine['error']} See {args.output / 'log.txt'}.")
        if machine["device"] == "cpu" and not args.toy:
            sys.exit("torch sees no accelerator here. Rehearse with --toy.")
        if machine["unmet"]:
            print(f"Jobs may fail, because burnish needs {', '.join(machine['unmet'])}.")
        self.results = {"is_toy": args.toy, "machine": machine, "jobs": {}}
        if self._file.exists():
            earlier = json.loads(self._file.read_text(encoding="utf-8"))
            if (earlier["is_toy"], earlier["machine"]["name"]) != (args.toy, machine["name"]):
                sys.exit(f"{self._file} is of another size or another kind of device. Give another --output.")
            self.results["jobs"] = earlier["jobs"]
        self.jobs = self.results["jobs"]

    def run_part(self, part):
        """Return the names of its jobs."""
        deadline = min(self._deadline, time.monotonic() + _PART_SECONDS)
        jobs = [job for job in make_jobs(part, self.args, self.machine) if self.args.only in job.name]
        for job in jobs:
            again, earlier = self.args.again, self.jobs.get(job.name, {"status": "unfinished"})
            if again is not None and again in job.name and job.name == "tests":
                (self.args.output / TEST_LOG).unlink(missing_ok=True)
            if again is not None and (again in job.name or again in earlier["status"]):
                self._run(job, [], deadline)
            elif earlier["status"] in ("unfinished", "not installed"):
                self._run(job, earlier.get("attempts", []), deadline)
        return [job.name for job in jobs]

    def save(self):
        text = report(self.results, self.args.output)
        staged = self._file.with_suffix(".tmp")
        staged.write_text(json.dumps(self.results, indent=1), encoding="utf-8")
        staged.replace(self._file)
        (self.args.output / "results.md").write_text(text, encoding="utf-8")
        return text

    def _run(self, job, attempts, deadline):
        """`attempts` says how the earlier ones ended, which decides a peer's settings."""
        while True:
            tuning = job.tuning and reduce(lambda each, status: each.after(status) or each, attempts, job.tuning)
            result = self._attempt(job, tuning, deadline)
            print(f"{job.name}: {result['status']}. {result.get('error', '')[:200]}", flush=True)
            goes_on = tuning is not None and tuning.after(result["status"]) is not None
            if goes_on:
                attempts, result = [*attempts, result["status"]], result | {"status": "unfinished"}
            self.jobs[job.name] = result | {"attempts": attempts, "ceiling": self.machine["ceiling"]}
            self.save()
            if not goes_on:
                return

    def _attempt(self, job, tuning, deadline):
        if missing := [name for name in job.needs if name not in self.machine["installed"]]:
            return {"status": "not installed", "error": f"It needs {' and '.join(missing)}."}
        if hasattr(job.workload, "shape") and not (model := Path(job.workload.model)).exists():
            written = self._call_before(deadline, model.name, partial(write_model, job.workload.shape, model))
            if written["status"] != "passed":
                return written | {"status": written["status"].replace("out of memory", "failed")}
        call = partial(job.call, tuning) if tuning else job.call
        return self._call_before(deadline, job.name, call, python=job.python, profiled_step=job.profiled_step)

    def _call_before(self, deadline, name, call, **options):
        """A job that the deadline cuts short is unfinished, and one that outlasts its own time has timed out."""
        left, limit = deadline - time.monotonic(), math.inf if name == "tests" else _JOB_SECONDS
        result = self._call(name, call, min(left, limit), **options) if left >= _LEAST_SECONDS else None
        if result is None or (result["status"] == "timed out" and left < limit):
            return {"status": "unfinished", "error": "Time ran out. Run the command again."}
        return result

    def _call(self, name, call, timeout, **options):
        started = time.monotonic()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            worker = Worker(call, folder, **options)
            try:
                result = worker.result(timeout)
            finally:
                self._append("log.txt", name, worker.log[-_LOG_CHARACTERS:])
            if (profile := worker.folder / "profile").exists():
                self._append("profile.txt", name, profile.read_text(encoding="utf-8"))
            messages = dict.fromkeys("".join(groups) for groups in _MESSAGE.findall(worker.log))
        return result | {"seconds": time.monotonic() - started} | ({} if name == "tests" else {"messages": [*messages]})

    def _append(self, file_name, title, text):
        with (self.args.output / file_name).open("a", encoding="utf-8") as file:
            file.write(f"===== {title}, {time.strftime('%Y-%m-%d %H:%M:%S')}\n{text}\n")


def main(arguments=None):
    args = parse(arguments)
    # With several cards in sight, TRL would use them all.
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=card, HF_HUB_OFFLINE="1")
    measurements = Measurements(args)
    names = [name for part in args.parts or PARTS for name in measurements.run_part(part)]
    if not names:
        sys.exit(f"No job of these parts can run here and has {args.only!r} in its name.")
    print(f"\n{measurements.save()}", end="")
    jobs = measurements.jobs
    statuses = {
        jobs[name]["status"] for name in names if not name.startswith("plans/") or jobs[name]["status"] != "refused"
    }
    if statuses - {"passed", "not installed", "unfinished"} or any(differences(jobs, name) for name in names):
        return 1
    return 3 if "unfinished" in statuses else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *details: sys.exit(143))  # This ends the job that is running, too.
    sys.exit(main())
