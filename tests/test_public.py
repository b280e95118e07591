"""What programs may rely on. Nothing in `public.json` may ever go or change; run this file to add what is new."""

import inspect
import json
from contextlib import redirect_stdout, suppress
from dataclasses import is_dataclass
from importlib import import_module
from io import StringIO
from pathlib import Path
from re import findall

import burnish
from burnish.cli import _TOOLS, main
from burnish.config.settings import field_types
from burnish.training.checkpointer import Checkpointable
from burnish.utils.terms import TrainingMethod

PINNED = Path(__file__).with_name("fixtures") / "public.json"
# What the loop calls and what a method defines, as docs/architecture.md describes them. These are no promise to users.
INTERNAL = {*vars(TrainingMethod), *vars(Checkpointable)} - {"evaluate", "log"}
INTERNAL |= {"prepare_steps", "loss_terms", "count_items", "compute_scores", "make_micro_batches", "packed_terms"}
INTERNAL |= {"padded_terms", "batches_with_ref_logps", "logps_and_logratios", "compute_advantages", "clipped_loss"}
INTERNAL |= {"method_id", "preprocessor_class", "collator_class", "is_paired", "create_sampler", "setup_training"}


def parameters(function):
    """Those that can be positional also come with their place."""
    found = inspect.signature(function).parameters.values()
    own = [parameter for parameter in found if parameter.name != "self" and parameter.kind != parameter.VAR_KEYWORD]
    places = [f"{at}:{parameter.name}" for at, parameter in enumerate(own) if parameter.kind != parameter.KEYWORD_ONLY]
    return places + [parameter.name for parameter in own if parameter.kind != parameter.VAR_POSITIONAL]


def members(cls):
    for owner in (owner for owner in cls.__mro__ if owner.__module__.startswith("burnish")):
        for name, value in vars(owner).items():
            if not name.startswith("_") and name not in INTERNAL:
                arguments = parameters(value) if inspect.isfunction(value) else ()
                yield from (f".{name}", *(f".{name}({argument})" for argument in arguments))


def surface():
    found = {}
    for module in (
        import_module(f"burnish{name}") for name in ("", ".environments", ".kernels", ".memory", ".rewards")
    ):
        for name in module.__all__:
            value, key = getattr(module, name), f"{module.__name__}.{name}"
            if is_dataclass(value):
                found[key] = list(field_types(value))
            elif value is burnish.BurnishError:
                found[key] = []
            else:
                found[key] = [*parameters(value), *(members(value) if inspect.isclass(value) else ())]
    for command in (*burnish._METHODS, *_TOOLS):
        job = ["sft"] * (command in ("data", "plan", "verify"))
        with redirect_stdout(StringIO()) as out, suppress(SystemExit):
            main([command, *job, "--help"])
        own, entry = set(findall(r"(?m)^  --(\w+)", out.getvalue())), burnish._METHODS.get("sft" if job else command)
        config = entry.name if entry else "SAE" * (command == "sae")
        inherited = set(found.get(f"burnish.{config}Config", ()))
        assert own >= inherited
        found[f"burnish {command}"] = own - inherited
    return {name: set(names) for name, names in found.items()}


def pinned():
    return {name: set(names.split()) for name, names in json.loads(PINNED.read_bytes()).items()}


def test_the_public_surface_is_the_pinned_one():
    assert surface() == pinned()


if __name__ == "__main__":
    old, new = pinned(), surface()
    both = {name: " ".join(sorted(old.get(name, set()) | new.get(name, set()))) for name in sorted(old | new)}
    PINNED.write_text(json.dumps(both, indent=1) + "\n", encoding="utf-8")
