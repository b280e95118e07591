"""The small commands: `plan`, `report` and `env`. They import torch only after parsing, so `--help` is quick."""

from collections.abc import Sequence
from dataclasses import dataclass

import burnish
from burnish.cli import sae
from burnish.cli.parser import parse, positional
from burnish.cli.train import parse_tool_command
from burnish.config.settings import PathStr, Settings, option
from burnish.tools.environment import describe_environment
from burnish.utils import logger, show


@dataclass(kw_only=True)
class ReportArguments(Settings):
    """The flag that says where `burnish report` writes."""

    output: PathStr | None = option(None, "The file to write. Defaults to report.html, in a single run's folder.")


def plan(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Estimate a run's memory from its data and its models' configs."""
    if list(arguments[:1]) == ["sae"]:
        recipe = sae.parse_recipe(f"{name} sae", summary, arguments[1:])
    else:
        recipe, _ = parse_tool_command(name, summary, arguments, others=["sae"])

    from burnish.memory.plan import gigabytes

    trainer = recipe.build(lazy=True)
    trainer.setup_data()
    trainer.setup_models(meta=True)
    sizes = trainer.memory_plan.breakdown
    for part, size in (sizes | {"total": sum(sizes.values())}).items():
        show(f"{part:20}{gigabytes(size):>10}")


def report(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Draw one run, or several, as an HTML page."""
    runs = positional(arguments)
    (flags,) = parse(f"{name} RUN...", summary, [ReportArguments], arguments[len(runs) :])
    logger.info(f"Wrote {burnish.report(*runs, output=flags.output)}.")


def env(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Print the versions, the devices and the available fast paths."""
    parse(name, summary, [], arguments)
    for label, value in describe_environment():
        show(f"{label:14} {value}")
