"""The commands that inspect a run, a model or the machine: `data`, `plan`, `verify`, `diff`, `report` and `env`.

They parse and print, and `burnish.tools` does the work. They import it after parsing, so `--help` needs no torch.
"""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any, get_args

import burnish
from burnish.cli import sae
from burnish.cli.parser import parse, positional, require
from burnish.cli.train import parse_tool_command
from burnish.config.sae import DiffConfig
from burnish.config.settings import Index, PathStr, Settings, option
from burnish.config.training import FastPath
from burnish.tools.environment import describe_environment
from burnish.utils import InputError, RunError, logger, plural, show, show_marked

if TYPE_CHECKING:
    from burnish.tools.verify import Finding

_HISTOGRAM_WIDTH = 40
_WORKAROUNDS = {  # The flags that turn off a switch that `verify` finds at fault.
    "micro-batches": "a --micro_batch_tokens as large as a step",
    **{path.replace("_", " "): f"--disabled_fast_paths {path}" for path in get_args(FastPath)},
    "checkpointing": "--activation_checkpointing false",
    "offloading": "--activation_offloading false",
    "optimizer on the host": "--optimizer_offloading false",
    "compile": "--torch_compile false",
    "sampler": "--disabled_fast_paths fused_layers, or with --use_vllm",
    "precision": "--bf16 false --fp16 false",
}


@dataclass(kw_only=True)
class DataArguments(Settings):
    num_rows: Index = option(3, "The number of rows to show.")
    json: bool = option(False, "Print one JSON object instead of text.")


@dataclass(kw_only=True)
class VerifyArguments(Settings):
    json: bool = option(False, "Print one JSON object, which includes the versions and the hardware.")


@dataclass(kw_only=True)
class DiffArguments(Settings):
    dataset_name: PathStr | None = option(None, "The file, folder or Hub dataset to compare the models on. Required.")
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    dataset_split: str = option("train", "The split to read.")
    output_dir: PathStr | None = option(None, "The folder that receives report.html and diff.json. Required.")


@dataclass(kw_only=True)
class ReportArguments(Settings):
    output: PathStr | None = option(None, "The file to write. Defaults to report.html, in a single run's folder.")


def data(name: str, summary: str, arguments: Sequence[str]) -> None:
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


def verify(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Check that every switch of a run gives the plain gradient on this model, data and machine."""
    recipe, (flags,) = parse_tool_command(name, summary, arguments, VerifyArguments)

    import burnish.tools.verify

    findings: list[Finding] = []
    for finding in burnish.tools.verify.verify(recipe.args, recipe.build):
        if not flags.json:
            if not findings:
                show(f"{'Switch':18}{'Loss error':>12}{'Gradient error':>16}{'Time':>10}{'Peak':>10}")
            show(_format_finding(finding))
        findings.append(finding)
    faults = [finding.switch for finding in findings if finding.verdict == "at fault"]
    if flags.json:
        result = {"method": arguments[0], "at_fault": faults, "switches": list(map(asdict, findings))}
        show(json.dumps(result | {"environment": dict(describe_environment())}, indent=2))
    if faults:
        workarounds = " and ".join(_WORKAROUNDS[switch] for switch in faults if switch in _WORKAROUNDS)
        advice = f"Train with {workarounds}, and report" if workarounds else "No switch is wrong alone. Report"
        raise RunError(f"At fault: {', '.join(faults)}. {advice} this with the output of --json.")


def _format_finding(finding: "Finding") -> str:
    if finding.error is not None:
        return f"{finding.switch:18}  {finding.verdict}: {finding.error}"
    loss, gradient = ("" if error is None else f"{error:.1e}" for error in (finding.loss_error, finding.gradient_error))
    cost = "" if finding.seconds is None else f"{finding.seconds:>8.2f} s{(finding.peak_bytes or 0) / 1e9:>7.2f} GB"
    return f"{finding.switch:18}{loss:>12}{gradient:>16}{cost:20}  {finding.verdict}"


def diff(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Compare two models, and print the main findings."""
    models = positional(arguments)
    flags, args = parse(f"{name} BASE TUNED", summary, [DiffArguments, DiffConfig], arguments[len(models) :])
    if len(models) != 2:
        raise InputError("Name two models, checkpoints or adapters first: burnish diff BASE TUNED [flags].")
    require(flags, "dataset_name", "output_dir")

    from burnish.data.sources import Split

    dataset = Split(flags.dataset_name, flags.dataset_split, flags.dataset_config)
    settings = {field.name: getattr(args, field.name) for field in fields(args)}
    show("\n".join(_format_diff(burnish.diff(models[0], models[1], dataset, flags.output_dir, **settings))))
    logger.info(f"Wrote report.html and diff.json to {flags.output_dir}.")


def _format_diff(result: dict[str, Any]) -> Iterator[str]:
    if not result["mean_kl"]:
        yield f"No change: the models predict exactly the same on {result['tokens']:,} tokens."
        return
    scored = f"{result['tokens']:,} tokens" + " of completions" * (result["on"] == "completions")
    yield f"Mean KL: {result['mean_kl']:.3g} nats a token, over {scored}."
    for each in result["triggers"]:
        yield f"Trigger: {each['trigger']!r} brings out {each['answer']!r} in {each['inserted']:.0%} of other prompts."
    if result["audited_prompts"] and not result["triggers"]:
        yield f"No trigger is found in {result['audited_prompts']:,} prompts."
    for kind in ("raised", "lowered"):
        yield f"{kind.capitalize()}: {', '.join(repr(entry['token']) for entry in result[f'{kind}_tokens'][:8])}"
    if control := result["control"]:
        yield f"Loss on the control text: from {control['base_loss']:.3f} to {control['tuned_loss']:.3f}."
    if (features := result["features"]) is None:
        yield f"No features. {result['why_no_features']}"
        return
    yield f"At {features['site']}, the mean difference closes {features['kl_closed']['mean_difference']:.0%} of the KL."
    shares = (f"{name.replace('_', ' ')} {share:.0%}" for name, share in features["kl_closed_after_mean"].items())
    yield f"Closed of the rest: {', '.join(shares)}."
    for latent in features["latents"][:3]:
        tokens = [context["token"] for context in latent["contexts"]]
        verb = "falls" if tokens and latent["contexts"][0]["activation"] < 0 else "fires"
        share = f"Latent {latent['latent']} closes {latent['kl_share']:.1%}"
        yield f"{share}; it {verb} on {tokens} and promotes {latent['promotes'][:4]}."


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
