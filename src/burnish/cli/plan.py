"""`burnish plan`: what a run would need of memory, from its data and its models' configs."""

from collections.abc import Sequence

from burnish.cli.train import parse_any
from burnish.utils.logging import show


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    recipe = parse_any(name, summary, arguments)

    from burnish.memory.plan import gigabytes
    from burnish.trainers.rehearsal import rehearse

    parts = rehearse(recipe.build, "plan")._method.planner.breakdown
    parts |= {"total": sum(parts.values())}
    show("\n".join(f"{part:18}{gigabytes(size):>10}" for part, size in parts.items()))
