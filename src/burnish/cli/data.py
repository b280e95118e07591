"""`burnish data`. It parses and prints, and `burnish.tools.data` does the work."""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.cli.train import parse_tool_command
from burnish.config.settings import Index, Settings, option
from burnish.utils import plural, show, show_marked

_HISTOGRAM_WIDTH = 40


@dataclass(kw_only=True)
class DataArguments(Settings):
    """The flags that `burnish data` adds to those of the training command."""

    num_rows: Index = option(3, "The number of rows to show.")
    json: bool = option(False, "Print one JSON object instead of text.")


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Show the rows as the model will see them, without loading its weights."""
    recipe, (flags,) = parse_tool_command(name, summary, arguments, DataArguments)

    from burnish.tools.data import summarize_datasets

    trainer = recipe.build(lazy=True)
    trainer._reads_streams_first = True
    trainer.setup_data()
    result = summarize_datasets(trainer.preprocessor, trainer.loaded_datasets, flags.num_rows)
    if flags.json:
        show(json.dumps(result, indent=2))
        return
    use_color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    show(f"Trained tokens are {'green' if use_color else 'in [[double brackets]]'}; \\n is a line break.")
    for number, example in enumerate(result["examples"], start=1):
        for label, spans in example.items():
            show(f"\nRow {number}, {label}: {plural(sum(len(span['ids']) for span in spans), 'token')}")
            show_marked(((_escape_invisible(span["text"]), span["trained"]) for span in spans), use_color)
    show("\n" + "\n".join(_format_data_summary(result)))


def _escape_invisible(text: str) -> str:
    """Spell out every character that cannot be seen. A line break is spelled out and also kept."""
    escaped = (char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    return "".join("\\n\n" if char == "\\n" else char for char in escaped)


def _format_data_summary(result: dict[str, Any]) -> Iterator[str]:
    lengths = result["lengths"]
    yield f"{plural(result['rows'], 'row')}, {result['tokens']:,} tokens, {result['trained_tokens']:,} of them trained."
    yield f"Lengths from {lengths['min']:,} to {lengths['max']:,}, with a median of {lengths['median']:,}:"
    max_count = max(bucket["count"] for bucket in lengths["histogram"])
    for bucket in lengths["histogram"]:
        bar = "#" * math.ceil(_HISTOGRAM_WIDTH * bucket["count"] / max_count)
        yield f"{bucket['from']:>8,} - {bucket['to']:<8,}{bucket['count']:>9,} {bar}".rstrip()
    if result["max_length"] is not None:
        truncated = f"{plural(result['truncated_tokens'], 'token')} from {plural(result['truncated_rows'], 'row')}"
        yield f"max_length={result['max_length']} cuts {truncated}."
    yield from (f"Dropped: {count:,} {reason}." for reason, count in result["dropped"].items())
    yield f"Duplicates: {result['duplicates']:,}."
    for name, overlap in result["overlap"].items():
        trained = f"Of {plural(overlap['rows'], 'row')} in {name}, {overlap['also_trained']:,} are also trained"
        yield f"{trained} and {overlap['same_prompt']:,} have a trained row's prompt."
    yield from (f"Warning: {warning}" for warning in result["warnings"])
