"""`burnish plan`: what a run would need of memory, from its data and its models' configs."""

from collections.abc import Sequence

from burnish.cli.jobs import parse_any
from burnish.core.console import show


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    recipe = parse_any(name, summary, arguments)

    from burnish.lm.loading import without_weights
    from burnish.memory.plan import gigabytes
    from burnish.trainers.base import Planned

    try:
        with without_weights():
            recipe.build()
    except Planned as planned:
        parts = planned.args[0] | {"total": sum(planned.args[0].values())}
        show("\n".join(f"{part:16}{gigabytes(size):>10}" for part, size in parts.items()))
