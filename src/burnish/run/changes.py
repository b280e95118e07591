"""What differs between a saved run and the run that resumes it."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from burnish.core.errors import InputError


def compare_runs(path: Path, saved: dict[str, Any], now: dict[str, Any], neutral: Collection[str]) -> dict[str, str]:
    """Refuse what the saved position would not fit; for each other change, return a sentence by its name."""
    settings = [each for each in _differences(saved["settings"], now["settings"]) if each[0] not in neutral]
    if conflicts := list(_differences(saved["identity"], now["identity"])):
        lines = "".join(f"\n  {name}: was {old}, is {new}" for name, old, new in conflicts + settings)
        is_by_processes = saved["layout"].get("processes") != now["layout"]["processes"] and "batch size" in lines
        hint = " batch_size holds for any number of processes." if is_by_processes else ""
        raise InputError(
            f"Cannot resume from {path}, because the run is not the same:{lines}\n"
            f"Undo the change, or start a new run with the checkpoint as its model.{hint}"
        )
    changes = {name: f"{name} was {old!r}; from here on it is {new!r}." for name, old, new in settings}
    if moves := list(_differences(saved["layout"], now["layout"])):
        listed = ", ".join(f"{name} {old} to {new}" for name, old, new in moves)
        changes["layout"] = f"The run goes on as it would have, but not bit for bit: {listed}."
    return changes


def _differences(saved: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """A name that only one side has comes from another release, and is no difference."""
    return ((name, saved[name], value) for name, value in now.items() if saved.get(name, value) != value)
