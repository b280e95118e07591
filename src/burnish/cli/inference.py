"""The commands that use a finished model: `eval`, `chat` and `merge`. `burnish.tools` does their work."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import burnish
from burnish.cli.parser import parse, positional, require
from burnish.cli.user_code import reward_kwargs, tool_kwargs
from burnish.config.inference import ChatConfig, EvalConfig, MergeConfig
from burnish.config.script import Names, Paths, RewardArguments, ToolArguments
from burnish.config.settings import Index, OneOrMore, PathStr, Settings, option
from burnish.utils import InputError, logger, show


@dataclass(kw_only=True)
class EvalArguments(Settings):
    """The flags that name the data and the output of `burnish eval`."""

    dataset_name: Paths | None = option(None, "The files, folders, globs or Hub datasets to score the models on.")
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    dataset_split: str | None = option(None, "The split to read. Defaults to test, where there are splits.")
    dataset_streaming: bool = option(False, "Read a Hub dataset without downloading all of it, as for max_rows.")
    output_dir: PathStr | None = option(None, "The folder for eval.json, answers.jsonl and report.html. Required.")


@dataclass(kw_only=True)
class ChatArguments(Settings):
    """The flags that give `burnish chat` its tools."""

    tools: Names = option([], "The tools, as module.function or file.py:function. A name may also be a list of them.")
    mcp_servers: Names = option([], "The commands that start MCP servers, or their URLs. All their tools are used.")


@dataclass(kw_only=True)
class SteeringArguments(Settings):
    """Short forms of the `interventions` of `burnish chat`."""

    steer: PathStr | None = option(None, "Add the vector in this file to the activations, or these latents of an SAE.")
    ablate: PathStr | None = option(None, "Project out the vector in this file, or these latents of an SAE.")
    latents: Annotated[list[Index], OneOrMore] | None = option(None, "The latents, if steer or ablate names an SAE.")
    hook_name: str | None = option(None, "Where to steer or ablate. An SAE knows its own.")
    strength: float | None = option(None, "The multiple of the vector that steer adds. Defaults to 1.")

    def check(self) -> None:
        if self.steer is None and self.strength is not None:
            raise InputError("strength needs a vector or an SAE to steer with, as --steer.")
        if self.steer is None and self.ablate is None and (self.latents or self.hook_name):
            raise InputError("latents and hook_name need --steer or --ablate.")

    def entries(self) -> list[dict[str, object]]:
        """Return the flags as YAML would have them."""
        entries: list[dict[str, object]] = []
        for kind, name in (("ablate", self.ablate), ("steer", self.steer)):
            if name is not None:
                is_vector = self.latents is None or (self.steer and self.ablate and Path(name).is_file())
                source = {"vector": name} if is_vector else {"sae": name, "latents": self.latents}
                strength = {"strength": self.strength} if kind == "steer" and self.strength is not None else {}
                entries.append({"type": kind, "hook_name": self.hook_name, **source, **strength})
        return entries


@dataclass(kw_only=True)
class MergeArguments(Settings):
    """The flag that says where `burnish merge` writes."""

    output_dir: PathStr | None = option(None, "The new or empty folder that receives the full model. Required.")


def evaluate(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Score the models, and print the table."""
    models = positional(arguments)
    classes: list[type[Settings]] = [EvalArguments, RewardArguments, ToolArguments, EvalConfig]
    flags, rewards, tools, args = parse(f"{name} MODEL...", summary, classes, arguments[len(models) :])
    if not models:
        raise InputError("Name the models, checkpoints or adapters first: burnish eval MODEL... [flags].")
    require(flags, "output_dir")
    if not tools.environment_factory:
        require(flags, "dataset_name")

    from burnish.data.sources import Mixture
    from burnish.data.splits import Split
    from burnish.tools.evaluation.results import format_table

    split, is_required = flags.dataset_split or "test", flags.dataset_split not in (None, "train")
    splits = [
        Split(each, split, flags.dataset_config, is_required, streaming=flags.dataset_streaming)
        for each in flags.dataset_name or ()
    ]
    code = reward_kwargs(rewards, args.max_new_tokens or args.max_completion_length) | tool_kwargs(tools)
    result = burnish.evaluate(models, Mixture(splits) if splits else None, flags.output_dir, **code, **vars(args))
    show(format_table(result["models"]) or "No row gives a loss, and there are no rewards to score.")
    logger.info(f"Wrote eval.json, answers.jsonl and report.html to {flags.output_dir}.")


def chat(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Answer the lines of standard input."""
    models = positional(arguments)
    classes: list[type[Settings]] = [ChatArguments, SteeringArguments, ChatConfig]
    flags, steering, args = parse(f"{name} MODEL...", summary, classes, arguments[len(models) :])
    args.interventions = [*(args.interventions or ()), *steering.entries()]
    if not models:
        raise InputError("Name the model, checkpoint or adapter first: burnish chat MODEL [flags].")
    burnish.chat(models, tools=tool_kwargs(ToolArguments(**vars(flags)))["tools"], **vars(args))


def merge(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Merge an adapter into its base."""
    adapters = positional(arguments)
    flags, args = parse(f"{name} ADAPTER", summary, [MergeArguments, MergeConfig], arguments[len(adapters) :])
    if len(adapters) != 1:
        raise InputError("Name one adapter or checkpoint first: burnish merge ADAPTER --output_dir DIR.")
    require(flags, "output_dir")
    logger.info(f"Saved to {burnish.merge(adapters[0], flags.output_dir, **vars(args)).resolve()}.")
