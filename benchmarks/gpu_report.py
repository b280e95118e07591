"""The report of `on_gpu.py`, made from its results alone. The table of speed comes last."""

import math
from collections import Counter
from statistics import median

from gpu_jobs import PARTS, TEST_LOG
from gpu_test_log import read_outcomes
from gpu_workloads import SAE_TARGET, WORKLOADS
from tables import PLAN_COLUMNS, heading, pair, plan_row, row

_SPEED_COLUMNS = ("Workload", "Peer", "Step (s)", "Ratio", "Target", "Peak (GB)", "Allocated (GB)", "Estimate (GB)")
_SPEED_COLUMNS += ("Share", "Start-up (s)", "First step (s)", "Same result")
# The sides round differently, and draw an adapter's first weights and GRPO's samples differently.
_TOLERANCES = {"loss": {"abs_tol": 0.03}, "grad_norm": {"rel_tol": 0.1}, "completions/mean_length": {"rel_tol": 0.1}}
_UNEVEN = 1.5  # A step that takes so much longer than the fastest may have compiled again.


def report(results, output):
    machine, jobs = results["machine"], results["jobs"]
    jobs = dict(sorted(jobs.items(), key=lambda job: PARTS.index(job[0].split("/")[0])))
    versions = machine["environment"] | machine["installed"]
    size = "At the toy size, whose figures say nothing about speed. " * results["is_toy"]
    sections = [
        "; ".join(f"{name}: {value}" for name, value in versions.items()),
        "\n".join(f"- {name}: {note}" for name, run in jobs.items() for note in _notes(run)),
        _table(("Check", "Result", "Found"), _check_rows(jobs, output)),
        _table(PLAN_COLUMNS, _plan_rows(jobs)),
        f"{size}Matrix products reach {machine['ceiling'] / 1e12:.3g} TFLOP/s on {machine['name']}. The share is "
        "of that rate. It counts the layers' and the head's products and causal attention, but no padding, "
        "recomputation or repeated prompt. Cells read: burnish / peer.",
        _table(_SPEED_COLUMNS, _speed_rows(jobs)),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def differences(jobs, name):
    """Say how a peer's first step differs from burnish's."""
    ours = jobs.get(f"{name.split('/')[0]}/burnish", {}).get("first_step", {})
    theirs = jobs[name].get("first_step", {})
    return [
        f"{key} {ours[key]:.4g} / {value:.4g}"
        for key, value in theirs.items()
        if key in ours and not math.isclose(ours[key], value, **_TOLERANCES[key])
    ]


def _table(columns, rows):
    return "\n".join([heading(columns), *rows]) if (rows := list(rows)) else ""


def _notes(run):
    if run["status"] != "passed":
        yield f"{run['status']}. {run['error'][:300]}"
    if attempts := run.get("attempts"):
        yield f"earlier attempts: {', '.join(attempts)}"
    if facts := run.get("paths") or run.get("settings"):
        yield ", ".join(f"{name}={value}" for name, value in facts.items())
    yield from run.get("messages", ())
    if (steps := run.get("steps")) and max(steps) > _UNEVEN * min(steps):
        yield f"uneven steps, from {min(steps):.3g} to {max(steps):.3g} s"


def _check_rows(jobs, output):
    for name, run in jobs.items():
        if name == "tests":
            outcomes = read_outcomes(output / TEST_LOG) if (output / TEST_LOG).exists() else {}
            counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes.values()).items())
            yield row(name, run["status"], counts)
        elif name.startswith("verify/"):
            errors = {each["switch"]: each["gradient_error"] for each in run.get("switches", ())}
            found = ", ".join(f"{switch} {error:.0e}" for switch, error in errors.items() if error is not None)
            yield row(name, run["status"], found and f"gradient errors: {found}")


def _plan_rows(jobs):
    for name, run in jobs.items():
        if name.startswith("plans/"):
            _, workload, budget = name.split("/")
            yield plan_row(workload, float(budget.removesuffix("GB")) * 1e9, run)


def _speed_rows(jobs):
    for part in filter(WORKLOADS.__contains__, PARTS):
        sides = {name.split("/")[1]: run for name, run in jobs.items() if name.startswith(f"{part}/")}
        if not sides:
            continue
        ours = sides.pop("burnish", {"status": "not run"})
        for peer, theirs in (sides or {"none": {"status": "not run"}}).items():
            is_compared = "first_step" in ours and "first_step" in theirs
            faults = ", ".join(differences(jobs, f"{part}/{peer}")) if is_compared else None
            agreement = f"NO: {faults}" if faults else "yes" if is_compared else ""
            if peer == "vllm":  # It only samples, in processes of its own whose memory is not counted.
                sampling = {"status": ours["status"]} | ({"steps": ours["sampling"]} if "sampling" in ours else {})
                yield _speed_row(part, peer, sampling, {key: theirs.get(key) for key in ("status", "steps")}, "")
            else:
                yield _speed_row(part, peer, ours, theirs, agreement)


def _speed_row(part, peer, ours, theirs, agreement):
    workload = WORKLOADS[part]
    runs = ours, theirs = [run | ({"step": median(run["steps"])} if run.get("steps") else {}) for run in (ours, theirs)]
    target = workload.targets.get(peer) if hasattr(workload, "targets") else SAE_TARGET
    if all(run["status"] == "passed" for run in runs):
        ratio = theirs["step"] / ours["step"]
        verdict = "void" if agreement.startswith("NO") else "met" if ratio >= (target or 0) else "missed"
        if verdict == "met" and part == "gpu-sft" and ours["peak"] > theirs["peak"]:
            verdict = "met, but in more memory"
        comparison = f"{ratio:.2f}x", f"{target}x: {verdict}" if target else ""
    else:
        comparison = pair(runs, "status", ""), f"{target}x" if target else ""
    share = f"{ours['operations'] / ours['step'] / ours['ceiling']:.0%}" if "operations" in ours else ""
    if share and (target_share := getattr(workload, "target_share", None)):
        share += f" (target {target_share:.0%})"
    sizes = pair(runs, "peak"), pair(runs, "allocated"), pair([ours], "estimate")
    name = f"{part}, sampling" if peer == "vllm" else part
    times = pair(runs, "start"), pair(runs, "first")
    if peer == "trl-best" and not theirs.get("settings", {}).get("liger", True):  # The targets are against Liger.
        peer += ", without Liger"
    return row(name, peer, pair(runs, "step"), *comparison, *sizes, share, *times, agreement)
