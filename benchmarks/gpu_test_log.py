"""A pytest plugin that logs each outcome at once, so that a run that is cut short can go on where it stopped."""

import json
import os
from pathlib import Path

LOG, EARLIER = "BURNISH_TEST_LOG", "BURNISH_EARLIER_TEST_LOG"  # The second is a copy, which no process appends to.


def read_outcomes(path):
    """The latest outcome of each test."""
    lines = Path(path).read_text(encoding="utf-8").splitlines()
    return {entry["test"]: entry["outcome"] for entry in map(json.loads, lines)}


def pytest_collection_modifyitems(items):
    """Leave out what has passed, and run last what has failed."""
    outcomes = read_outcomes(os.environ[EARLIER])
    left = (item for item in items if outcomes.get(item.nodeid) != "passed")
    items[:] = sorted(left, key=lambda item: item.nodeid in outcomes)


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        entry = {"test": report.nodeid, "outcome": report.outcome, "report": report.longreprtext[-20_000:]}
        with Path(os.environ[LOG]).open("a", encoding="utf-8") as log:
            log.write(f"{json.dumps(entry)}\n")
