"""`burnish verify`. It parses and prints, and `burnish.tools.verify` does the work."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, get_args

from burnish.cli.train import parse_tool_command
from burnish.config.language_model import FastPath
from burnish.config.settings import Settings, option
from burnish.tools.environment import describe_environment
from burnish.utils import RunError, show

if TYPE_CHECKING:
    from burnish.tools.verify import Finding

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
class VerifyArguments(Settings):
    """The flag that `burnish verify` adds to those of the training command."""

    json: bool = option(False, "Print one JSON object, which includes the versions and the hardware.")


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Check that every switch of a run gives the plain gradient on this model, data and machine."""
    recipe, (flags,) = parse_tool_command(name, summary, arguments, VerifyArguments)

    from burnish.tools.verify import verify

    findings: list[Finding] = []
    for finding in verify(recipe.args, recipe.build):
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
