"""What a fine-tune changed: in behaviour, in place, and as features."""

import json
from contextlib import suppress
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from burnish.config.diff import DiffConfig
from burnish.config.online import SamplingConfig
from burnish.core import storage
from burnish.core.console import say
from burnish.core.errors import InputError
from burnish.core.heap import limit_kernel_caches
from burnish.data.census import Census
from burnish.data.prompts import PromptEncoder
from burnish.data.sources import as_mixture, describe, open_source
from burnish.inspect import charts
from burnish.inspect.behaviour import Comparison
from burnish.inspect.features import FEWEST_TOKENS, Features
from burnish.inspect.pages import check_page, write_page
from burnish.inspect.pair import ModelPair
from burnish.lm.loading import ModelSource, name_of
from burnish.sae.autoencoder import SAE
from burnish.sae.evaluation import hooks_of
from burnish.sae.formats import write_sae

FORMAT = 1
DESCRIPTIONS = {
    "mean_difference": "The mean difference alone",
    "random_directions": "Random directions",
    "pca": "PCA directions",
    "shown_latents": "The latents listed here",
    "latents": "All latents",
    "whole_difference": "The whole difference",
}
_CONTROL_TOKENS, _PROMPTS = 10_000, 3


@torch.no_grad()
def diff(
    base: ModelSource,
    tuned: ModelSource,
    dataset: Any,
    output_dir: str | PathLike[str],
    *,
    processing_class: Any = None,
    **settings: Any,
) -> dict[str, Any]:
    """Compare two models, checkpoints or adapters on a dataset. Write `report.html` and `diff.json`, and return that.

    `settings` are the flags of `burnish diff`, such as `control`, `sae` and `max_tokens`.
    """
    limit_kernel_caches()
    args, folder = DiffConfig(**settings), Path(output_dir)
    check_page(folder / "report.html", "diff")
    sae = None if args.sae is None else SAE.from_pretrained(args.sae)
    if sae is not None and sae.form.is_transcoder:
        raise InputError("A transcoder does not describe one stream. Give an SAE.")
    pair = ModelPair(base, tuned, processing_class, args)
    contexts = pair.sample(dataset, "dataset", args.max_tokens)
    control = (
        [] if args.control is None else pair.sample(args.control, "control", min(args.max_tokens, _CONTROL_TOKENS))
    )
    pair.load(max(map(len, contexts + control)))

    layers = pair.layers(contexts)
    say(f"Comparing the models on {sum(map(len, contexts)):,} tokens.")
    comparison = Comparison(pair, contexts, _site(layers, sae, args.layer))
    if not comparison.kl.isfinite().all():
        raise InputError("A model's logits are not finite, so the two cannot be compared.")
    found = {
        "format": FORMAT,
        "base": describe(name_of(base)) or "the base model",
        "tuned": describe(name_of(tuned)) or "the tuned model",
        "tokens": len(comparison.kl),
        "mean_kl": comparison.kl.mean().item(),
        "raised_tokens": comparison.tokens(1),
        "lowered_tokens": comparison.tokens(-1),
        "passages": comparison.passages(),
        "samples": comparison.samples(_prompts(dataset, pair)),
        "control": None,
        "layers": layers,
        "embedding_change": pair.embedding_change(),
        "features": None,
        "why_no_features": _why_no_features(comparison),
    }
    if control:
        before, after = pair.loss(control)
        found["control"] = {
            "tokens": sum(map(len, control)),
            "base_loss": before,
            "tuned_loss": after,
            "change": after - before,
        }
    with storage.writing(str(folder)):
        folder.mkdir(parents=True, exist_ok=True)
        if found["why_no_features"] is None:
            say(f"Looking for features at {comparison.site}.")
            features = Features(comparison, sae)
            found["features"] = features.explain()
            if sae is None:
                write_sae(folder / "difference-sae", features.sae.form, features.sae.state_dict())
        (folder / "diff.json").write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")
    _write_report(folder / "report.html", found)
    return found


def _site(layers: list[dict[str, Any]], sae: SAE | None, asked: int | None) -> str | None:
    if sae is not None:
        return hooks_of(sae)[0]
    if asked is not None and asked >= len(layers):
        raise InputError(f"layer cannot be {asked}: the models have {len(layers)}, counted from 0.")
    if not layers:
        return None
    return f"blocks.{max(layers, key=lambda each: each['stream'])['layer'] if asked is None else asked}.hook_resid_post"


def _why_no_features(comparison: Comparison) -> str | None:
    inner = len(comparison.kl) - len(comparison.contexts)
    if not comparison.kl.any():
        return "The models predict exactly the same."
    if comparison.site is None:
        return "The models' layers cannot be found."
    if torch.equal(*comparison.streams):
        return f"The models do not differ at {comparison.site}."
    if inner < FEWEST_TOKENS or len(comparison.contexts) < 5:
        return f"There is too little text: {inner:,} tokens, and features need {FEWEST_TOKENS:,} in 5 contexts."
    return None


def _prompts(dataset: Any, pair: ModelPair) -> list[np.ndarray]:
    """Of the first rows, if they have any."""
    encoder = PromptEncoder(pair.tokenizer, SamplingConfig(columns=pair.args.columns, skip_bad_rows=True))
    with suppress(InputError):
        source = open_source(as_mixture(dataset).datasets[0], "dataset", "test", encoder.layouts.names)
        found = encoder.entries(islice(source.rows, _PROMPTS), Census("prompts"), False)
        return [each.ids for each in found if len(each.ids) <= pair.args.context_size]
    return []


def _write_report(path: Path, found: dict[str, Any]) -> None:
    numbers, features = [each["layer"] for each in found["layers"]], found["features"]
    pictures = {
        name: charts.lines([(numbers, [100 * each[name] for each in found["layers"]])], "layer", "change, %")
        for name in ("weights", "stream")
    }
    if features is not None:
        shares = {DESCRIPTIONS[name]: 100 * each for name, each in features["kl_closed"].items()}
        pictures["closed"] = charts.bars(shares, "KL closed on held-out text, %", marked=(3, 4))
    write_page(path, "diff", charts=pictures, **found)
