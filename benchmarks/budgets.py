"""Measured peak memory against the planner's estimate and the budget.

python benchmarks/budgets.py --data FOLDER
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial

from tables import PLAN_COLUMNS, heading, plan_row
from worker import Worker
from workloads import WORKLOADS

BUDGETS = {"sft": (3.5e9, 3.7e9, 8e9), "dpo": (3.8e9, 4e9, 8e9), "grpo": (3.5e9, 3.7e9, 8e9)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(BUDGETS))
    parser.add_argument("--data")
    args = parser.parse_args()
    print(heading(PLAN_COLUMNS))
    for name in args.workloads:
        for budget in BUDGETS[name]:
            workload = replace(WORKLOADS[name], memory_budget=budget, steps=2, data_folder=args.data)
            with tempfile.TemporaryDirectory() as folder:
                result = Worker(partial(workload.run, "burnish", {}), folder).result_or_exit()
            print(plan_row(name, budget, result), flush=True)


if __name__ == "__main__":
    main()
