"""The `burnish` command. Nothing imports torch until a command needs it."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from typing import TextIO, cast

import burnish
from burnish.cli import train
from burnish.cli.failures import report_failure
from burnish.cli.launch import BROKEN_PIPE_STATUS
from burnish.config.registry import METHODS
from burnish.utils import BurnishError, InputError, require_torch, show, suggest

# For each command: its module, its function `(name, summary, arguments)`, and its summary.
_TOOLS = {
    "eval": ("inference", "evaluate", "Score models on the same rows, and tell a gain from noise."),
    "chat": ("inference", "chat", "Talk to a model in the terminal, or to two side by side."),
    "merge": ("inference", "merge", "Fold an adapter into its base model."),
    "export": ("export", "main", "Write a GGUF file for llama.cpp and Ollama, and check that it works."),
    "sae": ("sae", "train", "Train sparse autoencoders on a model's activations."),
    "sae-eval": ("sae", "evaluate", "Evaluate a saved SAE on text."),
    "latents": ("sae", "latents", "List the latents of an SAE that a text turns on, with their top examples."),
    "cache-activations": ("sae", "cache", "Store a model's activations for later SAE runs."),
    "diff": ("diff", "main", "Show what changed between two models: tokens, passages, layers and features."),
    "report": ("tools", "report", "Draw one run, or several side by side, as a page."),
    "data": ("data", "main", "Show the rows of a run as the model will see them, without loading weights."),
    "plan": ("tools", "plan", "Show what a run would need of memory, without loading weights."),
    "verify": ("verify", "main", "Check that each switch of a run gives the plain gradient on this machine."),
    "demo": ("demo", "main", "Fine-tune a small model and show its answers before and after."),
    "env": ("tools", "env", "Show versions, devices, memory and the fast paths available."),
}
_TRL_NAMES = {"distillation": "distill", "async_grpo": "async-grpo"}


class _PipeGuard:
    """Wraps stdout or stderr so that no work is lost when its reader leaves, as `| head` does.

    From then on output is discarded. Training stops as on SIGTERM, with a checkpoint, and anything else finishes.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.is_broken = self._has_signalled = False

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            self.is_broken = True
            # Under `2>&1` both are the one pipe.
            for descriptor in [number for number in (1, 2) if os.path.sameopenfile(number, self._stream.fileno())]:
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        if self.is_broken and not self._has_signalled and callable(signal.getsignal(signal.SIGTERM)):
            self._has_signalled = True  # SIGTERM has a handler only while the training loop runs.
            signal.raise_signal(signal.SIGTERM)
        return len(text)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, by default that of `sys.argv`, and return its exit status."""
    stdout, stderr = _PipeGuard(sys.stdout), _PipeGuard(sys.stderr)
    with redirect_stdout(sys.stdout and cast(TextIO, stdout)), redirect_stderr(sys.stderr and cast(TextIO, stderr)):
        try:
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        except KeyboardInterrupt:
            return 130
        except SystemExit:
            if not (stdout.is_broken or stderr.is_broken):
                raise
        except Exception as error:
            if report_failure(error) and not isinstance(error, BurnishError):
                raise
            return 2 if isinstance(error, InputError) else 1
    return BROKEN_PIPE_STATUS if stdout.is_broken or stderr.is_broken else 0


def _dispatch(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "--help"
    name = _TRL_NAMES.get(name, name)
    if name in ("-h", "--help"):
        show(_overview())
    elif name == "--version":
        show(f"burnish {burnish.__version__}")
    elif name in METHODS:
        require_torch()
        train.main(name, arguments[1:])
    elif name in _TOOLS:
        module, function, summary = _TOOLS[name]
        if name != "env":
            require_torch()
        getattr(import_module(f"burnish.cli.{module}"), function)(name, summary, arguments[1:])
    else:
        raise InputError(f"There is no command {name!r}.{suggest(name, [*METHODS, *_TOOLS])} See `burnish --help`.")


def _overview() -> str:
    summaries = {name: method.summary for name, method in METHODS.items()}
    summaries |= {name: summary for name, (_, _, summary) in _TOOLS.items()}
    width = max(map(len, summaries))
    lines = "\n".join(f"  {name:{width}}  {summary}" for name, summary in summaries.items())
    return f"usage: burnish COMMAND [flags]\n\n{lines}\n\n`burnish COMMAND --help` lists a command's flags."
