"""`burnish diff` and `burnish report`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import takewhile
from typing import Any

import burnish
from burnish.cli.parser import parse, require
from burnish.config.sae import DiffConfig
from burnish.config.settings import PathStr, Settings, option
from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger, show

logger = get_logger(__name__)


@dataclass(kw_only=True)
class Places(Settings):
    dataset_name: PathStr | None = option(None, "The text to compare on: a file, a folder or a Hub name. Required.")
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    dataset_split: str = option("train", "The split to read.")
    output_dir: PathStr | None = option(None, "The folder for report.html and diff.json. Required.")


@dataclass(kw_only=True)
class Page(Settings):
    output: PathStr | None = option(None, "The file to write. Unset: report.html in the only run's folder, or here.")


def diff(name: str, summary: str, arguments: Sequence[str]) -> None:
    models = _leading(arguments)
    places, args = parse(f"{name} BASE TUNED", summary, [Places, DiffConfig], arguments[len(models) :])
    if len(models) != 2:
        raise InputError("Name two models, checkpoints or adapters first: burnish diff BASE TUNED [flags].")
    require(places, "dataset_name", "output_dir")

    from burnish.data.sources import Split

    dataset = Split(places.dataset_name, places.dataset_split, places.dataset_config)
    found = burnish.diff(
        models[0], models[1], dataset, places.output_dir, **{f.name: getattr(args, f.name) for f in fields(args)}
    )
    show("\n".join(_summary(found)))
    logger.info(f"Wrote report.html and diff.json to {places.output_dir}.")


def report(name: str, summary: str, arguments: Sequence[str]) -> None:
    runs = _leading(arguments)
    (page,) = parse(f"{name} RUN...", summary, [Page], arguments[len(runs) :])
    logger.info(f"Wrote {burnish.report(*runs, output=page.output)}.")


def _leading(arguments: Sequence[str]) -> list[str]:
    return list(takewhile(lambda each: not each.startswith("-"), arguments))


def _summary(found: dict[str, Any]) -> Iterator[str]:
    if not found["mean_kl"]:
        yield f"No change: the models predict exactly the same on {found['tokens']:,} tokens."
        return
    yield f"Mean KL: {found['mean_kl']:.3g} nats a token, over {found['tokens']:,} tokens."
    for kind in ("raised", "lowered"):
        yield f"{kind.capitalize()}: {', '.join(repr(each['token']) for each in found[f'{kind}_tokens'][:8])}"
    if control := found["control"]:
        yield f"Loss on the control text: from {control['base_loss']:.3f} to {control['tuned_loss']:.3f}."
    if (features := found["features"]) is None:
        yield f"No features. {found['why_no_features']}"
        return
    closed = ", ".join(f"{name.replace('_', ' ')} {share:.0%}" for name, share in features["kl_closed"].items())
    yield f"KL closed at {features['site']}: {closed}."
    for each in features["latents"][:3]:
        fires, promotes = [c["token"] for c in each["contexts"]], each["promotes"][:4]
        verb = "falls" if fires and each["contexts"][0]["activation"] < 0 else "fires"
        yield f"Latent {each['latent']} closes {each['kl_share']:.1%}; it {verb} on {fires} and promotes {promotes}."
