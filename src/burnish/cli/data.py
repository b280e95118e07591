"""`burnish data`: the rows as the model will see them, without loading its weights."""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from burnish.cli.train import parse_any
from burnish.config.settings import Settings, option
from burnish.utils.logging import escape_control_chars, plural, show, show_marked

_BAR = 40


@dataclass(kw_only=True)
class Output(Settings):
    num_rows: Annotated[int, Field(ge=0)] = option(3, "Rows to show.")
    json: bool = option(False, "Print one JSON object.")


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    recipe = parse_any(name, summary, arguments, Output)
    (output,) = recipe.own

    from burnish.tools.data import survey
    from burnish.trainers.rehearsal import rehearse

    trainer = rehearse(recipe.build, "data")
    report = survey(trainer._preprocessor, trainer._loaded, output.num_rows)
    if output.json:
        show(json.dumps(report, indent=2))
        return
    is_coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    show(f"Trained tokens are {'green' if is_coloured else 'in [[double brackets]]'}; \\n is a line break.")
    for number, example in enumerate(report["examples"], start=1):
        for label, stretches in example.items():
            show(f"\nRow {number}, {label}: {plural(sum(len(each['ids']) for each in stretches), 'token')}")
            show_marked(((_spelt(each["text"]), each["trained"]) for each in stretches), is_coloured)
    show("\n" + "\n".join(_summary(report)))


def _spelt(text: str) -> str:
    """Also what `visible` lets through but nobody could see."""
    parts = (
        each if each.isprintable() else each.encode("unicode_escape").decode() for each in escape_control_chars(text)
    )
    return "".join(each + "\n" * (each == "\\n") for each in parts)


def _summary(report: dict[str, Any]) -> Iterator[str]:
    lengths = report["lengths"]
    yield f"{plural(report['rows'], 'row')}, {report['tokens']:,} tokens, {report['trained_tokens']:,} of them trained."
    yield f"Lengths from {lengths['min']:,} to {lengths['max']:,}, with a median of {lengths['median']:,}:"
    most = max(each["count"] for each in lengths["histogram"])
    for each in lengths["histogram"]:
        bar = "#" * math.ceil(_BAR * each["count"] / most)
        yield f"{each['from']:>8,} - {each['to']:<8,}{each['count']:>9,} {bar}".rstrip()
    if report["max_length"] is not None:
        cut = f"{plural(report['truncated_tokens'], 'token')} from {plural(report['truncated_rows'], 'row')}"
        yield f"max_length={report['max_length']} cuts {cut}."
    yield from (f"Dropped: {count:,} {reason}." for reason, count in report["dropped"].items())
    yield f"Duplicates: {report['duplicates']:,}."
    for name, each in report["overlap"].items():
        shared = f"{each['also_trained']:,} are also trained and {each['same_prompt']:,} have a trained row's prompt"
        yield f"Of {plural(each['rows'], 'row')} in {name}, {shared}."
    yield from (f"Warning: {each}" for each in report["warnings"])
