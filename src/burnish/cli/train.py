"""The training commands, such as `burnish sft`, which turn flags into a trainer, train it and save the model."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import burnish
from burnish.cli.dataset_flags import dataset_kwargs
from burnish.cli.launch import Launch
from burnish.cli.parser import parse, require
from burnish.cli.user_code import reward_kwargs, tool_kwargs
from burnish.config.launcher import follow_launcher
from burnish.config.registry import METHODS, MethodSpec
from burnish.config.script import DatasetArguments, ModelConfig, RewardArguments, RunArguments, ToolArguments
from burnish.config.settings import Settings
from burnish.config.training import TrainingConfig
from burnish.scripts.model import get_peft_config, quantization_options
from burnish.utils import InputError, logger, pause_gc, show
from burnish.utils.logging import verbosity


@dataclass(frozen=True)
class Recipe:
    """A trainer's class and arguments. The tools build the trainer with changes, and some do so repeatedly."""

    trainer_class: Callable[..., Any]
    args: Any  # The config class of that trainer.
    kwargs: dict[str, object]
    run: RunArguments

    def build(self, args: TrainingConfig | None = None, **changes: object) -> Any:
        """Return a new trainer."""
        return self.trainer_class(args=args or self.args, **self.kwargs | changes)


Parsed = tuple[Recipe, list[Any]]  # The list has an instance of each of a tool's own classes of flags.


def main(name: str, arguments: Sequence[str]) -> None:
    """Run the training command `name`."""
    recipe, _ = _parse_recipe(METHODS[name], name, arguments)
    if recipe.run.do_train:
        train_and_save(recipe)
    else:
        _evaluate_only(recipe)


def parse_tool_command(
    tool: str, summary: str, arguments: Sequence[str], *tool_classes: type[Settings], others: Sequence[str] = ()
) -> Parsed:
    """Parse `burnish TOOL METHOD [flags]`. `others` are the methods that the tool has parsed itself."""
    usage = f"usage: burnish {tool} {'|'.join([*METHODS, *others])} [that command's flags]"
    if not arguments or arguments[0] in ("-h", "--help"):
        show(f"{usage}\n\n{summary}")
        raise SystemExit(0)
    if arguments[0] not in METHODS:
        raise InputError(f"burnish {tool} does not take {arguments[0]!r}; {usage}.")
    recipe, flags = _parse_recipe(METHODS[arguments[0]], f"{tool} {arguments[0]}", arguments[1:], *tool_classes)
    if not recipe.run.do_train:
        if "train_dataset" not in recipe.kwargs:
            raise InputError(f"burnish {tool} is about a run that trains, so --dataset_name is required.")
        logger.warning(f"do_train is false, but burnish {tool} describes the run as if it trained.")
    return recipe, flags


@pause_gc()
def _parse_recipe(method: MethodSpec, command: str, arguments: Sequence[str], *tool_classes: type[Settings]) -> Parsed:
    classes: list[type[Settings]] = [Launch, RunArguments, ModelConfig, DatasetArguments, *method.flags, method.config]
    parsed = parse(command, method.summary, [*tool_classes, *classes], arguments)
    _, run, model, script, *method_flags, args = parsed[len(tool_classes) :]
    require(model, "model_name_or_path")
    with verbosity(args.log_level):
        follow_launcher(args)  # The tools change copies of the settings, which must not be followed again.
    has_environment = any(getattr(flags, "environment_factory", None) for flags in method_flags)
    if (run.do_train and not has_environment) or (not run.do_train and script.eval_dataset_name is None):
        require(script, "datasets" if script.datasets else "dataset_name")
    if (script.test_split_size or 0) >= 1:
        raise InputError(f"test_split_size cannot be {script.test_split_size}: the command takes a fraction below 1.")
    args.eval_fraction = args.eval_fraction or script.test_split_size or None
    if init_kwargs := _model_init_kwargs(model):
        args.model_init_kwargs = init_kwargs | (args.model_init_kwargs or {})
    needs_test_split = (args.eval_strategy != "no" or args.eval_on_start or not run.do_train) and not args.eval_fraction
    kwargs: dict[str, object] = {"model": model.model_name_or_path, "peft_config": get_peft_config(model)}
    kwargs |= dataset_kwargs(script, needs_test_split)
    for flags in method_flags:
        if isinstance(flags, RewardArguments):
            kwargs |= reward_kwargs(flags, getattr(args, "eval_max_new_tokens", None) or args.max_completion_length)
        elif isinstance(flags, ToolArguments):
            kwargs |= tool_kwargs(flags)
        else:
            kwargs["ref_model"] = flags.ref_model_name_or_path
    return Recipe(getattr(burnish, f"{method.name}Trainer"), args, kwargs, run), parsed[: len(tool_classes)]


def train_and_save(recipe: Recipe) -> None:
    """Build the trainer, train, evaluate if training has not, and save the model."""
    from burnish.training.output_dir import OutputDir
    from burnish.training.progress import format_metrics

    args = recipe.args
    if "TORCHELASTIC_RUN_ID" not in os.environ:  # A restart by torchrun resumes by itself.
        OutputDir(args).check(args.resume_from_checkpoint)  # Fail before minutes are spent on loading.
    trainer = recipe.build()
    if recipe.run.do_eval and not trainer.eval_examples:
        logger.warning("do_eval has no effect without evaluation rows. Set eval_dataset_name or eval_fraction.")
    trainer.train()
    has_evaluated = args.eval_strategy != "no" or args.always_evaluates
    if trainer.eval_examples and not has_evaluated and recipe.run.do_eval is not False:
        logger.info(format_metrics(trainer.evaluate()))
    trainer.save_model()
    logger.info(f"Saved to {args.output_dir}.")


def _evaluate_only(recipe: Recipe) -> None:
    """Print the model's metrics as JSON, and write no file."""
    if recipe.args.resume_from_checkpoint:
        raise InputError("Without do_train nothing resumes. To evaluate a checkpoint, give it as model_name_or_path.")
    trainer = recipe.build() if recipe.args.eval_fraction else recipe.build(train_dataset=None)
    metrics = trainer.evaluate()
    del metrics["epoch"]
    show(json.dumps(metrics, indent=2))


def _model_init_kwargs(model: ModelConfig) -> dict[str, object]:
    kwargs: dict[str, object] = {"revision": model.model_revision, "attn_implementation": model.attn_implementation}
    kwargs["quantization_config"] = quantization_options(model) or None  # It computes in the run's precision.
    return {name: value for name, value in kwargs.items() if value is not None}
