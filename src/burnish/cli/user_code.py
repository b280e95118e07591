"""Finding the reward functions, tools and environments that the command line or a YAML file names."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import parse_qsl

import burnish
from burnish import rewards
from burnish.config.script import RewardArguments, ToolArguments
from burnish.utils import InputError, suggest

_SUITES = {"reasoning_gym": "ReasoningGym", "textarena": "TextArena"}


def reward_kwargs(flags: RewardArguments, max_completion_length: int) -> dict[str, Any]:
    """Return the trainer's `reward_funcs`."""
    functions: list[object] = [find_reward(name, max_completion_length) for name in flags.reward_funcs]
    if flags.judge_model is not None:
        functions.append(burnish.JudgeReward(flags.judge_model, flags.judge_rubric, flags.judge_base_url))
    elif flags.judge_base_url or flags.judge_rubric:
        raise InputError("judge_base_url and judge_rubric need a judge_model.")
    return {"reward_funcs": [*filter(None, [flags.reward_model_name_or_path]), *functions]}


def tool_kwargs(flags: ToolArguments) -> dict[str, Any]:
    """Return the trainer's `tools` and `environment_factory`."""
    found = [_find(name, "tool") for name in flags.tools]
    if flags.mcp_servers:
        found += map(import_module("burnish.environments").MCPTools, flags.mcp_servers)
    tools = [tool for each in found for tool in (each if isinstance(each, Iterable) else [each])]
    return {"tools": tools or None, "environment_factory": _find_environments(flags.environment_factory)}


def _find_environments(entries: Sequence[str]) -> object:
    parts = (entry.partition("=") for entry in entries)
    named = {name: source for name, _, source in parts if source and ":" not in name}
    if len(entries) == 1 and not named:
        return _find_environment(entries[0])
    if len(named) != len(entries):
        raise InputError("Give each of several environments a name of its own, as in maze=file.py:Maze.")
    return {name: _find_environment(source) for name, source in named.items()} or None


def _find_environment(entry: str) -> object:
    """An entry may end in arguments, as `reasoning_gym:chain_sum?max_terms=3&max_digits=2` does."""
    source, _, query = entry.partition("?")
    suite, _, task = source.partition(":")
    arguments = {name: _literal(value) for name, value in parse_qsl(query.replace("+", "%2B"), keep_blank_values=True)}
    if suite in _SUITES:
        return partial(getattr(import_module("burnish.environments"), _SUITES[suite]), task, **arguments)
    factory = _find(source, "environment")
    try:
        if arguments or callable(factory):
            with suppress(ValueError):  # A class that is written in C may have no signature.
                inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise InputError(f"The environment {source} refuses its arguments: {error}.") from None
    return partial(factory, **arguments) if arguments else factory


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return text


def find_reward(name: str, max_completion_length: int) -> Callable[..., object]:
    """Return the reward function for a built-in name, `module.function` or `file.py:function`."""
    if name == "get_soft_overlong_punishment":
        return rewards.get_soft_overlong_punishment(max_completion_length, max_completion_length // 5)
    if name == "get_cosine_scaled_reward":
        return rewards.get_cosine_scaled_reward(max_completion_length)
    if name == "get_repetition_penalty_reward":
        return rewards.get_repetition_penalty_reward()
    if name in rewards.__all__:
        return getattr(rewards, name)
    if "." not in name and ":" not in name:
        problem = f"There is no built-in reward {name!r}.{suggest(name, rewards.__all__)}"
        raise InputError(f"{problem} Name your own as module.function or file.py:function.")
    return _find(name, "reward")


def _find(name: str, role: str) -> Any:
    """Return what `module.name` or `file.py:name` is: a function, a class, or several tools or environments."""
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not source or attribute == "py":
        raise InputError(f"Name the {role} {name!r} as module.name or file.py:name.")
    try:
        if source.endswith(".py"):
            module = _import_file(Path(source).resolve())
        else:
            sys.path.append(str(Path.cwd()))  # A script in this folder would find the module too.
            module = import_module(source)
        function = getattr(module, attribute, None)
    except (Exception, SystemExit) as error:  # The user's code can raise anything.
        raise InputError(f"Cannot load the {role} {name}: {type(error).__name__}: {error}") from error
    is_several = role != "reward" and isinstance(function, Iterable) and not isinstance(function, str)
    if not (callable(function) or is_several):
        raise InputError(f"{source} has no function {attribute!r}.{suggest(attribute, dir(module))}")
    return function


@cache
def _import_file(path: Path) -> ModuleType:
    """Import a file once, under a module name by which pickle can find its functions."""
    name = f"burnish_reward_{path.stem}" if "." in path.stem or find_spec(path.stem) else path.stem
    spec = spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(path.parent))
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
