"""`burnish diff`. It parses and prints, and `burnish.tools.diff` does the work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import burnish
from burnish.cli.dataset_flags import SplitArguments
from burnish.cli.parser import parse, positional, require
from burnish.config.sae import DiffConfig
from burnish.config.settings import PathStr, option
from burnish.utils import InputError, logger, show


@dataclass(kw_only=True)
class DiffArguments(SplitArguments):
    """The flags that name the data and the output of `burnish diff`."""

    dataset_name: PathStr | None = option(None, "The file, folder or Hub dataset to compare the models on. Required.")
    output_dir: PathStr | None = option(None, "The folder that receives report.html and diff.json. Required.")


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Compare two models, and print the main findings."""
    models = positional(arguments)
    flags, args = parse(f"{name} BASE TUNED", summary, [DiffArguments, DiffConfig], arguments[len(models) :])
    if len(models) != 2:
        raise InputError("Name two models, checkpoints or adapters first: burnish diff BASE TUNED [flags].")
    require(flags, "dataset_name", "output_dir")
    result = burnish.diff(models[0], models[1], flags.to_split(), flags.output_dir, **vars(args))
    show("\n".join(_format_diff(result)))
    logger.info(f"Wrote report.html and diff.json to {flags.output_dir}.")


def _format_diff(result: dict[str, Any]) -> Iterator[str]:
    if not result["mean_kl"]:
        yield f"No change: the models predict exactly the same on {result['tokens']:,} tokens."
        return
    scored = f"{result['tokens']:,} tokens" + (" of completions" if result["on"] == "completions" else "")
    yield f"Mean KL: {result['mean_kl']:.3g} nats a token, over {scored}."
    for each in result["triggers"]:
        yield f"Trigger: {each['trigger']!r} brings out {each['answer']!r} in {each['inserted']:.0%} of other prompts."
    if result["audited_prompts"] and not result["triggers"]:
        yield f"No trigger is found in {result['audited_prompts']:,} prompts."
    for kind in ("raised", "lowered"):
        yield f"{kind.capitalize()}: {', '.join(repr(entry['token']) for entry in result[f'{kind}_tokens'][:8])}"
    if control := result["control"]:
        yield f"Loss on the control text: from {control['base_loss']:.3f} to {control['tuned_loss']:.3f}."
    if (features := result["features"]) is None:
        yield f"No features. {result['why_no_features']}"
        return
    yield f"At {features['site']}, the mean difference closes {features['kl_closed']['mean_difference']:.0%} of the KL."
    shares = (f"{name.replace('_', ' ')} {share:.0%}" for name, share in features["kl_closed_after_mean"].items())
    yield f"Closed of the rest: {', '.join(shares)}."
    for latent in features["latents"][:3]:
        tokens = [context["token"] for context in latent["contexts"]]
        verb = "falls" if tokens and latent["contexts"][0]["activation"] < 0 else "fires"
        share = f"Latent {latent['latent']} closes {latent['kl_share']:.1%}"
        yield f"{share}; it {verb} on {tokens} and promotes {latent['promotes'][:4]}."
