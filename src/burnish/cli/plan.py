"""`burnish plan`: what a run would need of memory, from its data and its models' configs."""

from collections.abc import Sequence

from burnish.cli.jobs import JOBS
from burnish.core.console import show
from burnish.core.errors import InputError


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    usage = f"usage: burnish plan {'|'.join(JOBS)} [that command's flags]"
    if not arguments or arguments[0] in ("-h", "--help"):
        show(f"{usage}\n\n{summary}")
        return
    if arguments[0] not in JOBS:
        raise InputError(f"There is no plan for {arguments[0]!r}; {usage}.")
    _, build = JOBS[arguments[0]].parse(f"plan {arguments[0]}", arguments[1:])

    from burnish.lm.loading import without_weights
    from burnish.memory.plan import gigabytes
    from burnish.trainers.base import Planned

    try:
        with without_weights():
            build()
    except Planned as planned:
        parts = planned.args[0] | {"total": sum(planned.args[0].values())}
        show("\n".join(f"{part:16}{gigabytes(size):>10}" for part, size in parts.items()))
