"""`--reward_funcs`: a built-in name, `module.function` or `file.py:function`."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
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
