"""`burnish export`. It parses and prints, and `burnish.tools.gguf` does the work."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import burnish
from burnish.cli.parser import parse, positional, require
from burnish.config.export import ExportConfig
from burnish.config.settings import PathStr, Settings, option
from burnish.utils import InputError, show


@dataclass(kw_only=True)
class ExportArguments(Settings):
    """The flag that says where `burnish export` writes."""

    output: PathStr | None = option(None, "The file to write, such as model.gguf. Required.")


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Export a model, and print what was checked."""
    models = positional(arguments)
    flags, args = parse(f"{name} MODEL", summary, [ExportArguments, ExportConfig], arguments[len(models) :])
    if len(models) != 1:
        raise InputError("Name one model, checkpoint or adapter first: burnish export MODEL --output model.gguf.")
    require(flags, "output")
    result = burnish.export(models[0], flags.output, **vars(args))
    show(f"Wrote {result.path} ({result.path.stat().st_size / 1e6:,.1f} MB) and {result.modelfile}.")
    if result.kl is not None:
        show(f"Checked in llama.cpp against the trained model: {', '.join(result.checked)}.")
        show(f"KL from the trained model at {args.quantization}: {result.kl:.2g} nats a token.")
    show(f"For llama.cpp: llama-server -m {shlex.quote(str(result.path))}")
    show(f"For Ollama: ollama create NAME -f {shlex.quote(str(result.modelfile))}")
