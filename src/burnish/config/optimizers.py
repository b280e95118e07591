"""The values of `optim`, and the `optim_args` that each of them takes."""

from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from burnish.config.settings import NonNegative, Positive
from burnish.utils import InputError

Optimizer = Literal[
    "adamw_torch_fused", "adamw_torch", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit",
    "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adafactor", "sgd", "rmsprop", "adagrad", "muon",
]  # fmt: skip
Beta = Annotated[float, Field(ge=0, lt=1)]
_OPTIONS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": Beta, "dampening": NonNegative, "nesterov": bool},
    "rmsprop": {"momentum": Beta, "alpha": Beta, "eps": Positive, "centered": bool},
    "adagrad": {"lr_decay": NonNegative, "eps": Positive},
    "muon": {
        "momentum": Beta,
        "nesterov": bool,
        "eps": Positive,
        "ns_steps": Annotated[int, Field(ge=1, lt=100)],
        "adjust_lr_fn": Literal["original", "match_rms_adamw"],
    },
}


def parse_optim_args(optim: str, text: str | None) -> dict[str, object]:
    """Return the optimizer's keyword arguments, from text such as "momentum=0.9, nesterov=true"."""
    if not text:
        return {}
    known = _OPTIONS.get(optim, {})
    options: dict[str, object] = {}
    for pair in text.replace(" ", "").split(","):
        name, _, value = pair.partition("=")
        if name not in known:
            takes = f"It takes {', '.join(known)}, as name=value" if known else "Use the adam_* fields"
            raise InputError(f"optim={optim!r} has no {name!r} in optim_args. {takes}.")
        try:
            options[name] = TypeAdapter(known[name]).validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].replace("Input should", "it should")
            raise InputError(f"In optim_args, {name} cannot be {value!r}: {reason}.") from None
    if optim == "sgd" and options.get("nesterov") and (not options.get("momentum") or options.get("dampening")):
        raise InputError("In optim_args, SGD's nesterov needs a momentum and no dampening.")
    return options
