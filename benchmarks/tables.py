"""The Markdown tables that the benchmarks print."""

PLAN_COLUMNS = ("Workload", "Budget (GB)", "Estimate (GB)", "Peak (GB)", "Allocated (GB)", "Peak over estimate", "Plan")
_TOLERATED_PLAN_ERROR = 0.15


def row(*cells):
    return f"| {' | '.join(str(cell).replace('|', '/') for cell in cells)} |"


def heading(columns):
    return f"{row(*columns)}\n|{' --- |' * len(columns)}"


def pair(runs, key, form=".3g"):
    """One fact of each run, as "burnish / peer"."""
    values = [format(run[key], form) if key in run else "-" for run in runs]
    return " / ".join(values) if set(values) != {"-"} else ""


def plan_row(name, budget, run):
    """Compare a run's peak with its budget in bytes, and with the planner's estimate."""
    if run["status"] != "passed":
        return row(name, f"{budget / 1e9:g}", "", "", "", "", run["status"])
    error = run["peak"] / run["estimate"] - 1
    faults = {"over the budget": run["peak"] > budget / 1e9, "far from the peak": abs(error) > _TOLERATED_PLAN_ERROR}
    sizes = (pair([run], key, ".2f") for key in ("estimate", "peak", "allocated"))
    return row(name, f"{budget / 1e9:g}", *sizes, f"{error:+.0%}", ", ".join(filter(faults.get, faults)) or "good")
