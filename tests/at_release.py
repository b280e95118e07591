"""Run with the source of the first release: it carries out commands, and records what its configs accept."""

import dataclasses
import json
import subprocess
import sys
import typing
from contextlib import redirect_stdout, suppress
from pathlib import Path

import burnish
from burnish.cli import main


def choices(hint):
    own = typing.get_args(hint)
    return (
        list(own) if typing.get_origin(hint) is typing.Literal else [value for part in own for value in choices(part)]
    )


def describe(config):
    """Each field's default, and those of its choices and of some plain values that it takes."""
    hints, fields = typing.get_type_hints(config), {}
    for field in dataclasses.fields(config):
        fields[field.name] = {"default": getattr(config(), field.name), "takes": []}
        for value in (*choices(hints[field.name]), None, True, False, 0, 1, 2, 16, 0.5):
            with suppress(burnish.BurnishError):
                config(**{field.name: value})
                fields[field.name]["takes"].append(value)
    return fields


if __name__ == "__main__":
    assert Path(burnish.__file__).is_relative_to(sys.argv[1])
    configs = {name: describe(getattr(burnish, name)) for name in burnish.__all__ if name.endswith("Config")}
    Path("configs.json").write_text(json.dumps(configs), encoding="utf-8")
    for name, command in json.load(sys.stdin).items():
        with Path(f"{name}.out").open("w", encoding="utf-8") as file, redirect_stdout(file):
            if "--num_processes" in command:  # The launcher ends the process that calls it.
                subprocess.run([sys.executable, "-m", "burnish", *command], check=True)
            else:
                assert main(command) == 0, name
