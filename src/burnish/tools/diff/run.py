"""What a fine-tune changed: in behaviour, in place, and as features."""

import json
from contextlib import suppress
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import torch

from burnish.config.online import SamplingConfig
from burnish.config.sae import DiffConfig
from burnish.data.prompts import PromptPreprocessor
from burnish.data.sequence import TokenSequence
from burnish.data.sources import Split, as_mixture, describe, open_source
from burnish.data.stats import DatasetStats
from burnish.models.loading import ModelSource, model_name
from burnish.sae.evaluation import hooks_of
from burnish.sae.model import SAE, write_sae
from burnish.tools import html as charts
from burnish.tools.diff.behaviour import Comparison
from burnish.tools.diff.features import FEWEST_TOKENS, Features, divided
from burnish.tools.diff.model_pair import ModelPair
from burnish.tools.html import check_page, write_page
from burnish.utils import io
from burnish.utils.errors import InputError
from burnish.utils.hardware import limit_kernel_caches
from burnish.utils.logging import get_logger

logger = get_logger(__name__)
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
_SAE_FOLDER = "difference-sae"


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
    _check_folder(folder)
    sae = None if args.sae is None else SAE.from_pretrained(args.sae)
    if sae is not None and sae.form.is_transcoder:
        raise InputError("A transcoder does not describe one stream. Give an SAE.")
    pair = ModelPair(base, tuned, processing_class, args)
    contexts = pair.sample(dataset, "dataset", args.max_tokens)
    control = _control(pair)
    pair.load(max(map(len, contexts + control)))

    if sae is not None and (width := Comparison(pair, contexts[:1], hooks_of(sae)[0]).streams[0].shape[1]) != sae.d_in:
        raise InputError(f"The SAE has width {sae.d_in}, but {hooks_of(sae)[0]} has {width}.")
    layers = pair.layers(contexts)
    logger.info(f"Comparing the models on {sum(map(len, contexts)):,} tokens.")
    comparison = Comparison(pair, contexts, _site(layers, sae, args.layer))
    if not comparison.kl.isfinite().all():
        raise InputError("A model's logits are not finite, so the two cannot be compared.")
    found: dict[str, Any] = {
        "format": FORMAT,
        "base": describe(model_name(base)) or "the base model",
        "tuned": describe(model_name(tuned)) or "the tuned model",
        "tokens": len(comparison.kl),
        "mean_kl": comparison.kl.mean().item(),
        "raised_tokens": comparison.tokens(1),
        "lowered_tokens": comparison.tokens(-1),
        "passages": comparison.passages(),
        "samples": comparison.samples(_prompts(dataset, pair)),
        "control": None,
        "layers": layers,
        **pair.changes_outside_layers(),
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
    trained = None
    if found["why_no_features"] is None:
        logger.info(f"Looking for features at {comparison.site}.")
        try:
            features = Features(comparison, sae)
            found["features"], trained = features.explain(), features.sae if sae is None else None
        except torch.OutOfMemoryError:
            found["why_no_features"] = "The search for them ran out of memory. Try bf16 or a lower context_size."
    _write_results(folder, found, trained, args.sae)
    _write_report(folder / "report.html", found)
    return found


def _check_folder(folder: Path) -> None:
    """Only an earlier diff's files are replaced."""
    check_page(folder / "report.html", "diff")
    for name, marked, mark in (("diff.json", "", b'"mean_kl"'), (_SAE_FOLDER, "cfg.json", b'"input": "difference"')):
        path = folder / name
        if path.exists() and not ((path / marked).is_file() and mark in (path / marked).read_bytes()):
            raise InputError(f"{path} was not written by `burnish diff`, so it stays. Choose another output_dir.")


def _write_results(folder: Path, found: dict[str, Any], trained: SAE | None, given: str | None) -> None:
    sae_folder = folder / _SAE_FOLDER
    with io.report_write_errors(str(folder)), io.staging_dir(folder / "diff") as staged:
        (staged / "diff.json").write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")
        if trained is not None:
            write_sae(staged / _SAE_FOLDER, trained.form, trained.state_dict())
            io.commit_dir(staged / _SAE_FOLDER, sae_folder)
        elif sae_folder.exists() and (given is None or Path(given).resolve() != sae_folder.resolve()):
            logger.info(f"{sae_folder} is from an earlier diff, and does not belong to this one.")
        (staged / "diff.json").replace(folder / "diff.json")


def _control(pair: ModelPair) -> list[TokenSequence]:
    args, control = pair.args, pair.args.control
    if control is None:
        return []
    if isinstance(control, str | PathLike):
        control = Split(fspath(control), args.control_split, args.control_config)
    tokens = min(args.max_tokens, _CONTROL_TOKENS)
    if args.columns or args.dataset_text_field != "text":  # which may be meant for the dataset alone
        with suppress(InputError):
            return pair.sample(control, "control", tokens, has_own_columns=True)
    return pair.sample(control, "control", tokens)


def _site(layers: list[dict[str, Any]], sae: SAE | None, asked: int | None) -> str | None:
    if sae is not None:
        return hooks_of(sae)[0]
    if asked is not None and asked >= len(layers):
        raise InputError(f"layer cannot be {asked}: the models have {len(layers)}, counted from 0.")
    if not layers:
        return None
    return f"blocks.{max(layers, key=lambda each: each['stream'])['layer'] if asked is None else asked}.hook_resid_post"


def _why_no_features(comparison: Comparison) -> str | None:
    if not comparison.kl.any():
        return "The models predict exactly the same."
    if comparison.site is None:
        return "The models' layers cannot be found."
    if torch.equal(*comparison.streams):
        return f"The models do not differ at {comparison.site}."
    count, is_described = divided(comparison)
    if (tokens := int(is_described.sum())) < FEWEST_TOKENS or len(comparison.contexts) < 5:
        return f"There is too little text: {tokens:,} distinct tokens; features need {FEWEST_TOKENS:,} in 5 contexts."
    if not (comparison.kl * is_described)[: comparison.starts[count]].any():
        return "The models do not differ on the held-out text."
    return None


def _prompts(dataset: Any, pair: ModelPair) -> list[np.ndarray]:
    """Of the first rows, if they have any."""
    encoder = PromptPreprocessor(pair.tokenizer, SamplingConfig(columns=pair.args.columns, skip_bad_rows=True))
    with suppress(InputError):
        source = open_source(as_mixture(dataset).datasets[0], "dataset", "train", encoder.layouts.names)
        found = encoder.entries(islice(source.rows, _PROMPTS), DatasetStats("prompts"), False)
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
