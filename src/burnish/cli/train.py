"""The commands that train: settings in, a saved model out."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import burnish
from burnish import rewards
from burnish.cli.launch import Launch
from burnish.cli.parser import parse, require
from burnish.config.online import SamplingConfig
from burnish.config.registry import METHODS, MethodSpec
from burnish.config.script import ModelConfig, RewardArguments, ScriptArguments
from burnish.config.settings import Settings
from burnish.config.training import TrainingConfig
from burnish.utils.errors import InputError, suggest
from burnish.utils.logging import get_logger, show

logger = get_logger(__name__)


@dataclass(frozen=True)
class Recipe:
    """A trainer that is yet to be made."""

    trainer: str
    args: Any
    arguments: dict[str, Any]
    own: Sequence[Any] = ()  # the settings of a command that looks at the run

    def build(self, args: TrainingConfig | None = None, **changes: Any) -> Any:
        return getattr(burnish, self.trainer)(args=args or self.args, **self.arguments | changes)


def main(name: str, arguments: Sequence[str]) -> None:
    run(_recipe(METHODS[name], name, arguments))


def _recipe(entry: MethodSpec, command: str, arguments: Sequence[str], *own: type[Settings]) -> Recipe:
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

    from burnish.training.output_dir import OutputDir
    from burnish.training.progress import format_metrics

    args = recipe.args
    if "TORCHELASTIC_RUN_ID" not in os.environ:  # whose restarts resume by themselves
        OutputDir(args).check(args.resume_from_checkpoint)  # before minutes go into loading
    trainer = recipe.build()
    trainer.train()
    if trainer._eval_sets and args.eval_strategy == "no" and not args.always_evaluates:
        logger.info(format_metrics(trainer.evaluate()))
    trainer.save_model()
    logger.info(f"Saved to {args.output_dir}.")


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
                logger.info(f"{field.name} has no effect without --use_peft, so the whole model is trained.")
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


def find_reward(name: str, max_completion_length: int) -> Callable[..., Any]:
    if name == "get_soft_overlong_punishment":
        return rewards.get_soft_overlong_punishment(max_completion_length, max_completion_length // 5)
    if name in rewards.__all__:
        return getattr(rewards, name)
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not source:
        raise InputError(
            f"There is no built-in reward {name!r}.{suggest(name, rewards.__all__)} "
            "Name your own as module.function or file.py:function."
        )
    try:
        module = _import_file(Path(source).resolve()) if source.endswith(".py") else _import_from(Path.cwd(), source)
        function = getattr(module, attribute, None)
    except Exception as error:  # the user's own code
        raise InputError(f"Cannot load the reward {name}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise InputError(f"{source} has no function {attribute!r}.{suggest(attribute, dir(module))}")
    return function


def _import_from(folder: Path, name: str) -> ModuleType:
    sys.path.append(str(folder))  # as for a script of the user's
    return import_module(name)


@cache
def _import_file(path: Path) -> ModuleType:
    """Once, and under a name by which pickle finds its functions."""
    name = f"burnish_reward_{path.stem}" if "." in path.stem or find_spec(path.stem) else path.stem
    spec = spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(path.parent))
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
