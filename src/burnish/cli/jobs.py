"""The commands that train: settings in, a saved model out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import burnish
from burnish.cli.flags import parse, require
from burnish.cli.launch import Launch
from burnish.cli.reward_names import find_reward
from burnish.config.online import SamplingConfig
from burnish.config.registry import METHODS, Entry
from burnish.config.script import ModelConfig, RewardArguments, ScriptArguments
from burnish.config.settings import Settings
from burnish.config.training import LoopConfig
from burnish.core.console import say, show
from burnish.core.errors import InputError


@dataclass(frozen=True)
class Recipe:
    """A trainer that is yet to be made."""

    trainer: str
    args: Any
    arguments: dict[str, Any]
    own: Sequence[Any] = ()  # the settings of a command that looks at the run

    def build(self, args: LoopConfig | None = None, **changes: Any) -> Any:
        return getattr(burnish, self.trainer)(args=args or self.args, **self.arguments | changes)


def main(name: str, arguments: Sequence[str]) -> None:
    run(_recipe(METHODS[name], name, arguments))


def _recipe(entry: Entry, command: str, arguments: Sequence[str], *own: type[Settings]) -> Recipe:
    found = parse(
        command, entry.summary, [*own, Launch, ModelConfig, ScriptArguments, *entry.flags, entry.config], arguments
    )
    _, model, script, *extras, args = found[len(own) :]
    require(model, "model_name_or_path")
    require(script, "datasets" if script.datasets else "dataset_name")
    args.eval_fraction = args.eval_fraction or script.test_split_size or None
    given: dict[str, Any] = {"revision": model.model_revision, "attn_implementation": model.attn_implementation}
    given |= {"quantization_config": _quantization(model)}
    if options := {key: value for key, value in given.items() if value is not None}:
        args.model_init_kwargs = options | (args.model_init_kwargs or {})
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    keywords = _adapter(model) | datasets_of(script, evaluates and not args.eval_fraction)
    for extra in extras:
        keywords |= (
            _rewards(extra, args) if isinstance(extra, RewardArguments) else {"ref_model": extra.ref_model_name_or_path}
        )
    return Recipe(f"{entry.name}Trainer", args, {"model": model.model_name_or_path} | keywords, found[: len(own)])


def parse_any(command: str, summary: str, arguments: Sequence[str], *own: type[Settings]) -> Recipe:
    """For a command that takes a job's name and that job's flags."""
    usage = f"usage: burnish {command} {'|'.join(METHODS)} [that command's flags]"
    if not arguments or arguments[0] in ("-h", "--help"):
        show(f"{usage}\n\n{summary}")
        raise SystemExit(0)
    if arguments[0] not in METHODS:
        raise InputError(f"burnish {command} does not take {arguments[0]!r}; {usage}.")
    return _recipe(METHODS[arguments[0]], f"{command} {arguments[0]}", arguments[1:], *own)


def run(recipe: Recipe) -> None:
    getattr(burnish, recipe.trainer)  # the quick way to import all that follows

    from burnish.run.folder import RunFolder
    from burnish.run.progress import line_of

    args = recipe.args
    if "TORCHELASTIC_RUN_ID" not in os.environ:  # whose restarts resume by themselves
        RunFolder(args).check(args.resume_from_checkpoint)  # before minutes go into loading
    trainer = recipe.build()
    trainer.train()
    if trainer._eval_sets and args.eval_strategy == "no" and not args.always_evaluates:
        say(line_of(trainer.evaluate()))
    trainer.save_model()
    say(f"Saved to {args.output_dir}.")


def datasets_of(script: ScriptArguments, needs_test_split: bool) -> dict[str, Any]:
    from burnish.data.sources import Mixture, Split

    names, split, entries = script.dataset_name or [], script.dataset_train_split, script.datasets or []
    streaming, found = script.dataset_streaming or script.streaming, dict[str, Any]()
    if names and entries:
        raise InputError("dataset_name and datasets both name the data. Give only one.")
    parts = [Split(each, split, script.dataset_config, split != "train", streaming=streaming) for each in names]
    for each in entries:
        where = each.data_dir, each.data_files, each.columns
        parts.append(Split(each.path, each.split, each.name, each.split != "train", *where, streaming))
    fractions, weights = (
        [getattr(each, key) for each in entries if getattr(each, key)] for key in ("fraction", "weight")
    )
    if parts:
        found["train_dataset"] = Mixture(parts, script.dataset_weights or fractions or weights or None, not fractions)
    if script.eval_dataset_name is not None:
        found["eval_dataset"] = Split(script.eval_dataset_name, script.dataset_test_split, script.eval_dataset_config)
    elif parts and (needs_test_split or script.dataset_test_split != "test"):
        found["eval_dataset"] = Mixture(
            [replace(each, split=script.dataset_test_split, required=True) for each in parts]
        )
    return found


def _rewards(flags: RewardArguments, args: SamplingConfig) -> dict[str, Any]:
    functions = [find_reward(name, args.max_completion_length) for name in flags.reward_funcs]
    return {"reward_funcs": [*filter(None, [flags.reward_model_name_or_path]), *functions]}


def _quantization(model: ModelConfig) -> dict[str, Any] | None:
    code = {"bnb_4bit_quant_type": model.bnb_4bit_quant_type, "bnb_4bit_use_double_quant": model.use_bnb_nested_quant}
    return {"load_in_4bit": True, **code} if model.load_in_4bit else None


def _adapter(model: ModelConfig) -> dict[str, Any]:
    if not model.use_peft:
        for field in fields(model):
            if (
                field.name.startswith(("lora_", "use_rslora", "use_dora"))
                and getattr(model, field.name) != field.default
            ):
                say(f"{field.name} has no effect without --use_peft, so the whole model is trained.")
        return {}
    from peft import LoraConfig

    targets = model.lora_target_modules
    config = LoraConfig(
        r=model.lora_r,
        lora_alpha=model.lora_alpha,
        lora_dropout=model.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        target_parameters=model.lora_target_parameters,
        modules_to_save=model.lora_modules_to_save,
        use_rslora=model.use_rslora,
        use_dora=model.use_dora,
    )
    return {"peft_config": config}
