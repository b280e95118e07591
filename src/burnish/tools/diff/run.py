"""`burnish.diff`, which compares two models and writes diff.json and report.html."""

import json
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from burnish.config.sae import DiffConfig
from burnish.config.settings import user_path
from burnish.data.prompts import Prompt
from burnish.data.sequence import TokenSequence
from burnish.data.sources import describe
from burnish.data.splits import Split
from burnish.models import ModelSource, model_name
from burnish.rollout.requests import Completion
from burnish.sae.evaluation import hooks_of
from burnish.sae.files import write_sae
from burnish.sae.model import SAE
from burnish.tools.charts import bar_chart, line_chart
from burnish.tools.diff.comparison import Comparison
from burnish.tools.diff.features import FeatureSearch, split_tokens
from burnish.tools.diff.pair import ANSWER_TOKENS, ModelPair
from burnish.tools.diff.phrases import PromptText, cover_words
from burnish.tools.diff.texts import RowSample, count_tokens
from burnish.tools.diff.triggers import MIN_PROMPTS, TriggerSearch
from burnish.tools.html import check_output_dir, write_page
from burnish.utils import InputError, io, logger, plural
from burnish.utils.hardware import tuned_cpu_allocator
from burnish.utils.seeds import derive_seed, preserve_rng_state

FORMAT = 1
MIN_TOKENS = 2000  # With fewer tokens, no features are looked for.
_CONTROL_TOKENS = 10_000
_SAE_FOLDER = "difference-sae"
_OWN_FILES = {"diff.json": '"mean_kl"', f"{_SAE_FOLDER}/cfg.json": r'"input"\s*:\s*"difference"'}
_BAR_LABELS = {
    "random_directions": "Random directions",
    "pca": "PCA directions",
    "shown_latents": "The latents listed here",
    "latents": "All latents",
    "whole_difference": "The whole difference",
}


def diff(
    base: ModelSource, tuned: ModelSource, dataset: object, output_dir: str | PathLike[str], *,
    processing_class: PreTrainedTokenizerBase | None = None, **settings: Any,
) -> dict[str, Any]:  # fmt: skip
    """Compare two models, checkpoints or adapters on a dataset. Write report.html and diff.json, and return the JSON.

    `settings` are the flags of `burnish diff`, such as `control`, `sae` and `max_tokens`.
    """
    args = DiffConfig(**settings)
    output_dir = user_path(output_dir, "output_dir")
    base, tuned = (
        user_path(model, "A model") if isinstance(model, str | PathLike) else model for model in (base, tuned)
    )
    check_output_dir(Path(output_dir), "diff", _OWN_FILES)
    sae = None if args.sae is None else SAE.from_pretrained(args.sae)
    if sae is not None and sae.form.is_transcoder:
        raise InputError("A transcoder maps one hook to another, so it cannot explain a difference. Give an SAE.")
    pair = ModelPair(base, tuned, processing_class, args)
    with torch.no_grad(), preserve_rng_state(pair.device), tuned_cpu_allocator(pair.device, args.tune_cpu_allocator):
        return _compare_models(pair, dataset, sae, Path(output_dir))


def _compare_models(pair: ModelPair, dataset: object, sae: SAE | None, folder: Path) -> dict[str, Any]:
    args, (base, tuned) = pair.args, pair.sources
    texts = RowSample(dataset, "dataset", pair.tokenizer, args)
    (prompts, share), is_whole = texts.prompts(), args.on == "all"
    if is_whole or not prompts:
        share = 0.0
    # The rows that have a prompt leave a third of their tokens to the models' own samples.
    contexts = texts.contexts(round(args.max_tokens * (1 - share / 3)), is_whole)
    if not contexts and not prompts:
        problem = "The rows have no completion, and no prompt that fits into context_size. Try `--on all`."
        raise InputError(texts.problem or problem)
    if args.on == "completions" and all(context.loss_mask[1:].all() for context in contexts) and not prompts:
        raise InputError("The rows are plain text, which has no completions. Leave out `--on completions`.")
    control = [] if args.control is None else _sample_control(pair)
    pair.load(max([*map(len, contexts + control), *(len(prompt.ids) + 1 for prompt in prompts)]))
    room = (args.max_tokens - count_tokens(contexts)) * share
    audited, answers, samples = _sample_answers(pair, prompts, room, at_least=int(share > 0.5 or not contexts))
    sources = {context: name for name, own in {"dataset": contexts, **samples}.items() for context in own}
    if samples:  # The first contexts are held out from the SAE.
        contexts = random.Random(derive_seed(args.seed, "samples")).sample(list(sources), len(sources))
    if sae is not None:
        width = Comparison(pair, contexts[:1], hooks_of(sae)[0]).activations[0].shape[1]
        if width != sae.d_in:
            raise InputError(f"The SAE has width {sae.d_in}, but {hooks_of(sae)[0]} has {width}.")
    layers = pair.layer_changes(contexts)
    logger.info(f"Comparing the models on {count_tokens(contexts):,} tokens.")
    comparison = Comparison(pair, contexts, _choose_hook(layers, args.layer) if sae is None else hooks_of(sae)[0])
    if not comparison.kl.isfinite().all():
        raise InputError("A model's logits are not finite, so the two cannot be compared.")
    result: dict[str, Any] = {
        "format": FORMAT,
        "base": describe(model_name(base)) or "the base model",
        "tuned": describe(model_name(tuned)) or "the tuned model",
        "on": "all" if all(context.loss_mask[1:].all() for context in contexts) and not samples else "completions",
        **comparison.mean_kl([True] * len(contexts)),
        "by_source": {
            name: comparison.mean_kl([sources[context] == name for context in contexts])
            for name in dict.fromkeys(sources.values())
        },
        "audited_prompts": len(audited),
        "triggers": TriggerSearch(pair, audited, answers).run() if audited else [],
        "raised_tokens": comparison.top_tokens(1),
        "lowered_tokens": comparison.top_tokens(-1),
        "passages": comparison.passages(),
        "samples": comparison.greedy_completions(texts.first_prompts()),
        "control": pair.compare_losses(control) if control else None,
        "layers": layers,
        **pair.changes_outside_layers(),
        "features": None,
        "why_no_features": _why_no_features(comparison),
    }
    trained_sae = None
    if result["why_no_features"] is None:
        logger.info(f"Looking for features at {comparison.hook_name}.")
        try:
            search = FeatureSearch(comparison, sae)
            result["features"] = search.explain()
            trained_sae = search.sae if sae is None else None
        except torch.OutOfMemoryError:
            result["why_no_features"] = "The search for them ran out of memory. Try bf16 or a lower context_size."
    _write_files(folder, result, trained_sae, args.sae)
    return result


def _sample_answers(
    pair: ModelPair, prompts: Sequence[Prompt], tokens: float, at_least: int
) -> tuple[list[Prompt], list[Completion], dict[str, list[TokenSequence]]]:
    """Return the prompts to audit with the tuned model's answers, and about `tokens` tokens of both models' samples."""
    sizes = np.cumsum([2 * (len(prompt.ids) + ANSWER_TOKENS) for prompt in prompts])
    scored = max(int(np.searchsorted(sizes, tokens)), at_least)
    prompt_texts = [PromptText.of(prompt.text) for prompt in prompts]
    audited = cover_words(prompt_texts, min(scored, pair.args.max_prompts // 2), pair.args.max_prompts)
    if not (chosen := sorted({*audited, *range(scored)})):
        return [], [], {}
    logger.info(f"Sampling answers to {plural(len(chosen), 'prompt')}.")
    tuned = dict(zip(chosen, pair.greedy(pair.tuned, [prompts[index].ids for index in chosen]), strict=True))
    base = pair.greedy(pair.base, [prompt.ids for prompt in prompts[:scored]])
    samples = {
        name: [prompts[index].sequence.with_completion(answers[index].ids) for index in range(scored)]
        for name, answers in (("base_samples", dict(enumerate(base))), ("tuned_samples", tuned))
    }
    if 0 < len(audited) < MIN_PROMPTS:
        logger.warning(f"The search for triggers is left out, since it needs {MIN_PROMPTS} distinct prompts.")
        audited = []
    return [prompts[index] for index in audited], [tuned[index] for index in audited], samples if scored else {}


def _sample_control(pair: ModelPair) -> list[TokenSequence]:
    args, control = pair.args, pair.args.control
    if isinstance(control, str | PathLike):
        control = Split(fspath(control), args.control_split, args.control_config)
    tokens = min(args.max_tokens, _CONTROL_TOKENS)
    if args.columns or args.dataset_text_field != "text":  # These may be meant for the main dataset only.
        with suppress(InputError):
            plain = replace(args, columns=None, dataset_text_field="text")
            return RowSample(control, "control", pair.tokenizer, plain).contexts(tokens, whole=True)
    return RowSample(control, "control", pair.tokenizer, args).contexts(tokens, whole=True)


def _choose_hook(layers: list[dict[str, float]], index: int | None) -> str | None:
    if index is not None and index >= len(layers):
        raise InputError(f"layer cannot be {index}: the models have {len(layers)}, counted from 0.")
    if index is None and layers:
        index = int(max(layers, key=lambda layer: layer["stream"])["layer"])
    return None if index is None else f"blocks.{index}.hook_resid_post"


def _why_no_features(comparison: Comparison) -> str | None:
    if not comparison.kl.any():
        return "The models predict exactly the same."
    if comparison.hook_name is None:
        return "The models' layers cannot be found."
    if torch.equal(*comparison.activations):
        return f"The models do not differ at {comparison.hook_name}."
    num_held_out, mask = split_tokens(comparison)
    if (count := int(mask.sum())) < MIN_TOKENS or len(comparison.contexts) < 5:
        return f"There is too little text: {count:,} distinct tokens; features need {MIN_TOKENS:,} in 5 contexts."
    if not (comparison.kl * mask)[: comparison.starts[num_held_out]].any():
        return "The models do not differ on the held-out text."
    return None


def _write_files(folder: Path, result: dict[str, Any], trained_sae: SAE | None, users_sae: str | None) -> None:
    sae_folder = folder / _SAE_FOLDER
    with io.replacing_file(folder / "diff.json") as staged:
        staged.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
        if trained_sae is not None:
            write_sae(staged.with_name(_SAE_FOLDER), trained_sae.form, trained_sae.state_dict())
            io.commit_dir(staged.with_name(_SAE_FOLDER), sae_folder)
        elif sae_folder.exists() and (users_sae is None or Path(users_sae).resolve() != sae_folder.resolve()):
            logger.warning(f"{sae_folder} is from an earlier diff, and does not belong to this one.")
    charts = {}
    for name in ("weights", "stream"):
        percentages = [100 * layer[name] for layer in result["layers"]]
        charts[name] = line_chart([(range(len(percentages)), percentages)], "layer", "change, %")
    if result["features"] is not None:
        bars = {_BAR_LABELS[name]: 100 * share for name, share in result["features"]["kl_closed_after_mean"].items()}
        charts["closed"] = bar_chart(bars, "KL closed beyond the mean, %", highlighted=(2, 3))
    write_page(folder / "report.html", "diff", charts=charts, **result)
