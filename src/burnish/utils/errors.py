"""Errors that a user can cause. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class BurnishError(Exception):
    """The base of the errors that burnish raises for bad input and for a run that cannot go on.

    The message says what is wrong, where, and what to do about it. An error in the input is also a `ValueError`, and
    one during a run is also a `RuntimeError`.
    """


class InputError(BurnishError, ValueError):
    """A setting, dataset, model or folder that cannot be used."""


class RunError(BurnishError, RuntimeError):
    """A run that started and cannot go on."""


def suggest(name: str, known: Iterable[str], limit: int = 1) -> str:
    """Return a sentence that offers the closest known names, to append to a message, or nothing if none is close."""
    matches = get_close_matches(name, list(known), n=limit)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def require_package(name: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or raise an error that says how to install it."""
    try:
        return import_module(name)
    except ImportError:
        raise InputError(f"{purpose} needs another package. Run `pip install {package or name}`.") from None


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, which is short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
