"""The `burnish` command. Nothing imports torch until a job needs it."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from burnish import __version__
from burnish.cli import train as jobs
from burnish.config.registry import METHODS
from burnish.utils.errors import BurnishError, InputError, suggest
from burnish.utils.imports import require_torch
from burnish.utils.logging import show
from burnish.utils.process import process_info

# name: (module, its function that takes the name, the summary and the arguments, summary)
_TOOLS = {
    "sae": ("sae", "train", "Train sparse autoencoders on a model's activations."),
    "sae-eval": ("sae", "evaluate", "Evaluate a saved SAE on text."),
    "cache-activations": ("sae", "cache", "Store a model's activations for later SAE runs."),
    "diff": ("tools", "diff", "Show what changed between two models: tokens, passages, layers and features."),
    "report": ("tools", "report", "Draw one run, or several side by side, as a page."),
    "data": ("tools", "data", "Show the rows of a run as the model will see them, without loading weights."),
    "plan": ("tools", "plan", "Show what a run would need of memory, without loading weights."),
    "verify": ("tools", "verify", "Check that each switch of a run gives the plain gradient on this machine."),
    "demo": ("demo", "main", "Fine-tune a small model and show its answers before and after."),
    "env": ("tools", "env", "Show versions, devices, memory and the fast paths available."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except BurnishError as error:
        alarm = sys.modules.get("burnish.distributed.alarm")
        if alarm.sound(error) if alarm and alarm.is_listening() else process_info().local_rank == 0:
            show(f"burnish: error: {error}", sys.stderr, on_any_rank=True)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 0


def _dispatch(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        show(_overview())
    elif name == "--version":
        show(f"burnish {__version__}")
    elif name in METHODS:
        require_torch()
        jobs.main(name, arguments[1:])
    elif name in _TOOLS:
        module, function, summary = _TOOLS[name]
        if name != "env":
            require_torch()
        getattr(import_module(f"burnish.cli.{module}"), function)(name, summary, arguments[1:])
    else:
        raise InputError(f"There is no command {name!r}.{suggest(name, [*METHODS, *_TOOLS])} See `burnish --help`.")


def _overview() -> str:
    summaries = {name: job.summary for name, job in METHODS.items()} | {name: tool[-1] for name, tool in _TOOLS.items()}
    width = max(map(len, summaries))
    lines = "\n".join(f"  {name:{width}}  {summary}" for name, summary in summaries.items())
    return f"usage: burnish COMMAND [flags]\n\n{lines}\n\n`burnish COMMAND --help` lists a command's flags."
