"""What programs may rely on. Nothing in `public.json` may ever go or change; run this file to add what is new."""

import inspect
import json
from contextlib import redirect_stdout, suppress
from dataclasses import fields, is_dataclass
from importlib import import_module
from io import StringIO
from pathlib import Path
from re import findall

import burnish
from burnish.cli import _TOOLS, main

PINNED = Path(__file__).with_name("fixtures") / "public.json"


def parameters(function):
    """Those that can be positional come with their place."""
    found = inspect.signature(function).parameters.values()
    own = [each for each in found if each.name != "self" and each.kind != each.VAR_KEYWORD]
    return [each.name if each.kind == each.KEYWORD_ONLY else f"{at}:{each.name}" for at, each in enumerate(own)]


def surface():
    found = {}
    for module in map(import_module, ("burnish", "burnish.kernels", "burnish.memory", "burnish.rewards")):
        for name in module.__all__:
            value, key = getattr(module, name), f"{module.__name__}.{name}"
            if is_dataclass(value):
                found[key] = [each.name for each in fields(value)]
                continue
            found[key] = [] if value is burnish.BurnishError else parameters(value)
            for kind in (each for each in getattr(value, "__mro__", ()) if each.__module__.startswith("burnish")):
                for member, each in vars(kind).items():
                    if not member.startswith("_"):
                        arguments = parameters(each) if inspect.isfunction(each) else []
                        found[key] += [f".{member}", *(f".{member}({argument})" for argument in arguments)]
    for command in (*burnish._METHODS, *_TOOLS):
        job = ["sft"] * (command in ("data", "plan", "verify"))
        with redirect_stdout(StringIO()) as out, suppress(SystemExit):
            main([command, *job, "--help"])
        own, entry = set(findall(r"(?m)^  --(\w+)", out.getvalue())), burnish._METHODS.get("sft" if job else command)
        config = entry.name if entry else "SAE" * (command == "sae")
        inherited = set(found.get(f"burnish.{config}Config", ()))
        assert own >= inherited
        found[f"burnish {command}"] = own - inherited
    return {name: set(members) for name, members in found.items()}


def pinned():
    return {name: set(members.split()) for name, members in json.loads(PINNED.read_bytes()).items()}


def test_the_public_surface_is_the_pinned_one():
    assert surface() == pinned()


if __name__ == "__main__":
    old, new = pinned(), surface()
    both = {name: " ".join(sorted(old.get(name, set()) | new.get(name, set()))) for name in sorted(old | new)}
    PINNED.write_text(json.dumps(both, indent=1) + "\n", encoding="utf-8")
