"""`burnish.find_latents`, which lists the latents of an SAE that a text or some rows turn on, with their examples."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from burnish.config.sae import CaptureConfig, LatentsConfig
from burnish.data.loading import load_examples
from burnish.models import ModelSource
from burnish.sae.activations import TextActivations
from burnish.sae.evaluation import PROFILE_FORMAT, capture_settings, hooks_of, profile_latents
from burnish.sae.extractor import ActivationExtractor
from burnish.sae.model import SAE
from burnish.utils import InputError, logger
from burnish.utils.hardware import compute_dtype, find_device
from burnish.utils.text import check_format, read_json_file

Profile = Mapping[str, Any]  # what `profile_latents` returns
_MAX_PROFILE_MEGABYTES, _TOKENS_BEFORE, _TOKENS_AFTER = 500, 12, 4


def find_latents(
    sae: SAE | str | PathLike[str], find: object = None, dataset: object = None, *, model: ModelSource | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:  # fmt: skip
    """Return the latents that `find` turns on, which is a text, a file or any other dataset.

    Their top examples come from `dataset`, or else from the run that trained the SAE. Without `find`, the latents are
    those of `dataset`. `settings` are the flags of `burnish latents`.
    """
    args = LatentsConfig(**settings)
    if find is None and dataset is None:
        raise InputError("Give a text or a file to look for with --find.")
    folder, sae = (None, sae) if isinstance(sae, SAE) else (Path(sae).expanduser(), SAE.from_pretrained(sae))
    saved = capture_settings(sae, takes_model=model is None)
    saved["exclude_special_tokens"] = True
    is_as_trained = model in (None, sae.form.metadata.get("model_name")) and args.hook_name in (None, sae.hook_name)
    if (model := model or saved.pop("model_name_or_path", None)) is None:
        raise InputError("The SAE does not record its model, so give it as model_name_or_path.")
    names = set(CaptureConfig.names())
    given = {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}
    capture = CaptureConfig(**{name: value for name, value in saved.items() if name in names} | given)
    hooks = [args.hook_name] if args.hook_name else hooks_of(sae)[:1]
    extractor = ActivationExtractor(model, None, capture)
    queries = {"find": _as_dataset(find, capture, extractor.tokenizer.bos_token_id is not None), "dataset": dataset}
    contexts = {
        role: load_examples(rows, role, extractor.preprocessor, False, "train", args.max_tokens).items
        for role, rows in queries.items()
        if rows is not None
    }
    device = find_device(args.use_cpu)
    extractor.load(device, compute_dtype(device, args.bf16, False))
    sae = SAE(sae.form, sae.state_dict()).to(device)
    sources = (
        TextActivations(extractor, each, hooks).sample(args.max_tokens, args.seed)[0] for each in contexts.values()
    )
    query, *others = (profile_latents(sae, source, hooks[0]) for source in sources)
    corpus = others[0] if others else _stored_profile(folder if is_as_trained else None, sae)
    if corpus is None and find is not None:
        logger.info(
            "The SAE has no stored examples for this model and hook. To find some, give a text corpus as dataset_name."
        )
    return list(_describe(query, corpus, args.num_latents))


def _as_dataset(find: object, capture: CaptureConfig, has_bos: bool) -> object:
    if not isinstance(find, str):
        return find
    if os.path.isfile(find):  # noqa: PTH113 (unlike Path's, it never raises)
        logger.info(f"{find} is a file, so its rows are read.")
        return find
    if not find.strip():
        raise InputError("The text to find is empty.")
    if re.fullmatch(r"\S+\.(jsonl?|csv|tsv|txt|parquet|xlsx)", find):
        logger.warning(f"There is no file {find}, so it is taken as a text.")
    find = find if has_bos and capture.prepend_bos else f"\n{find}"  # A context's first position is left out.
    return [dict.fromkeys((capture.dataset_text_field, *(capture.columns or {}).values()), find)]


def _stored_profile(folder: Path | None, sae: SAE) -> Profile | None:
    """A run with several SAEs has their folders beside `latents`."""
    if folder is None:
        return None
    own = folder.resolve()
    for path in (folder / "latents" / "sae.json", own.parent / "latents" / f"{own.name}.json"):
        if path.is_file():
            profile = read_json_file(path, _MAX_PROFILE_MEGABYTES)
            check_format(profile.get("format"), PROFILE_FORMAT, path)
            if len(profile.get("firings", ())) == sae.d_sae and profile.get("tokens"):
                return profile
    return None


def _describe(query: Profile, corpus: Profile | None, count: int) -> Iterator[dict[str, Any]]:
    """As in tf-idf, a latent counts for less the more tokens of the corpus it fires on."""
    means = torch.tensor(query["means"])
    firings = None if corpus is None else torch.tensor(corpus["firings"])
    rarity = 1.0 if corpus is None or firings is None else math.log(corpus["tokens"] + 2) - (firings + 1).log()
    top = (means * rarity).topk(min(count, len(means)))
    for latent in top.indices[top.values > 0].tolist():
        yield {
            "latent": latent,
            "mean_activation": means[latent].item(),
            "share": query["firings"][latent] / query["tokens"],
            "density": None if corpus is None else corpus["firings"][latent] / corpus["tokens"],
            "found": _examples(query, latent),
            "examples": _examples(corpus or {}, latent),
        }


def _examples(profile: Profile, latent: int) -> list[dict[str, Any]]:
    if "top" not in profile:
        return []
    examples = []
    for context, at, activation in profile["top"][latent]:
        texts = profile["contexts"][context]
        before, after = "".join(texts[:at][-_TOKENS_BEFORE:]), "".join(texts[at + 1 :][:_TOKENS_AFTER])
        examples.append({"before": before, "token": texts[at], "after": after, "activation": activation})
    return examples
