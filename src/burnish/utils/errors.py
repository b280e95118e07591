"""Errors that a user can cause. The command prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class BurnishError(Exception):
    """Says what is wrong, where, and what to do about it."""


class InputError(BurnishError, ValueError):
    """A setting, dataset, model or folder that cannot be used."""


class RunError(BurnishError, RuntimeError):
    """A run that started and cannot go on."""


def suggest(name: str, known: Iterable[str], limit: int = 1) -> str:
    """A sentence offering the nearest known names, to append to a message; empty if none is near."""
    near = get_close_matches(name, list(known), n=limit)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def require_package(name: str, purpose: str, package: str | None = None) -> Any:
    """Import an optional dependency."""
    try:
        return import_module(name)
    except ImportError:
        raise InputError(f"{purpose} needs another package. Run `pip install {package or name}`.") from None


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
