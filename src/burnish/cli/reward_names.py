"""`--reward_funcs`: a built-in name, `module.function` or `file.py:function`."""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from runpy import run_path
from typing import Any

from burnish import rewards
from burnish.core.errors import InputError, suggest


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
    is_file = source.endswith(".py")
    sys.path.append(str(Path(source).resolve().parent if is_file else Path.cwd()))  # as for a script of the user's
    try:
        names = run_path(source, run_name=Path(source).stem) if is_file else vars(import_module(source))
    except Exception as error:  # the user's own code
        raise InputError(f"Cannot load the reward {name}: {type(error).__name__}: {error}") from error
    if not callable(names.get(attribute)):
        raise InputError(f"{source} has no function {attribute!r}.{suggest(attribute, names)}")
    return names[attribute]
