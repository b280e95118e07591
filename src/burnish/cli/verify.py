"""`burnish verify`: whether each switch of a run gives the plain gradient on this model, data and machine."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from burnish.cli.env import facts
from burnish.cli.train import parse_any
from burnish.config.settings import Settings, option
from burnish.utils.errors import RunError
from burnish.utils.logging import show

if TYPE_CHECKING:
    from burnish.tools.verify import Finding

_REMEDIES = {
    "micro-batches": "a --micro_batch_tokens as large as a step",
    "packing": "--disabled_fast_paths packing",
    "shared prefixes": "--disabled_fast_paths shared_prefixes",
    "kernels": "--disabled_fast_paths kernels",
    "fused layers": "--disabled_fast_paths fused_layers",
    "checkpointing": "--activation_checkpointing false",
    "offloading": "--activation_offloading false",
    "compile": "--torch_compile false",
    "precision": "--bf16 false --fp16 false",
}


@dataclass(kw_only=True)
class Output(Settings):
    json: bool = option(False, "Print one JSON object, with the versions and the hardware.")


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    recipe = parse_any(name, summary, arguments, Output)

    from burnish.tools.verify import verify

    findings: list[Finding] = []
    (output,) = recipe.own
    for finding in verify(recipe.args, recipe.build):
        if not output.json:
            header = f"{'Switch':18}{'Loss error':>12}{'Gradient error':>16}{'Time':>10}{'Peak':>10}\n"
            show(header * (not findings) + _line(finding))
        findings.append(finding)
    faults = [each.switch for each in findings if each.verdict == "at fault"]
    if output.json:
        report = {"method": arguments[0], "at_fault": faults, "switches": list(map(asdict, findings))}
        show(json.dumps(report | {"environment": dict(facts())}, indent=2))
    if faults:
        remedies = " and ".join(_REMEDIES[each] for each in faults if each in _REMEDIES)
        advice = f"Train with {remedies}, and report" if remedies else "No switch is wrong alone. Report"
        raise RunError(f"At fault: {', '.join(faults)}. {advice} this with the output of --json.")


def _line(finding: "Finding") -> str:
    if finding.error is not None:
        return f"{finding.switch:18}  {finding.verdict}: {finding.error}"
    loss, gradient = ("" if each is None else f"{each:.1e}" for each in (finding.loss_error, finding.gradient_error))
    cost = f"{finding.seconds:>8.2f} s{(finding.peak_bytes or 0) / 1e9:>7.2f} GB"
    return f"{finding.switch:18}{loss:>12}{gradient:>16}{cost}  {finding.verdict}"
