"""`burnish sae`, `sae-eval` and `cache-activations`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import burnish
from burnish.cli.launch import Launch
from burnish.cli.parser import parse, require
from burnish.cli.train import Recipe, datasets_of, run
from burnish.config.sae import CaptureConfig, SAEConfig
from burnish.config.script import ScriptArguments
from burnish.config.settings import Count, PathStr, Settings, as_list, option
from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger, show

logger = get_logger(__name__)
if TYPE_CHECKING:
    from burnish.sae.activations import TextActivations


@dataclass(kw_only=True)
class ModelName(Settings):
    model_name_or_path: PathStr | None = option(None, "A Hub name, or the folder of a model or an adapter.")


@dataclass(kw_only=True)
class Reading(ModelName):
    dataset_name: PathStr | None = option(None, "A file, a folder or a Hub name. Required.")
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    dataset_split: str = option("train", "The split to read.")
    max_tokens: Count | None = option(None, "Stop after about this many tokens.")
    use_cpu: bool = option(False, "Use the CPU even if there is an accelerator.")
    bf16: bool | None = option(None, "Run the model in bf16. Unset: where the hardware is fast at it.")


@dataclass(kw_only=True)
class Caching(Reading):
    output_dir: PathStr | None = option(None, "A new folder for the shards. Required.")


@dataclass(kw_only=True)
class Evaluating(Reading):
    sae: PathStr | None = option(None, "The SAE's folder. Required. What it records is the default of other flags.")
    hook_name_out: str | None = option(None, "The hook that a transcoder predicts.")


def train(name: str, summary: str, arguments: Sequence[str]) -> None:
    _, model, script, args = parse(name, summary, [Launch, ModelName, ScriptArguments, SAEConfig], arguments)
    if args.cached_activations_path is None:
        require(model, "model_name_or_path")
        require(script, "datasets" if script.datasets else "dataset_name")
    if script.test_split_size:
        raise InputError("An SAE run holds tokens out by itself. Use eval_tokens, not test_split_size.")
    run(Recipe("SAETrainer", args, {"model": model.model_name_or_path} | datasets_of(script, False)))


def cache(name: str, summary: str, arguments: Sequence[str]) -> None:
    flags, capture = parse(name, summary, [Caching, CaptureConfig], arguments)
    require(flags, "model_name_or_path", "dataset_name", "output_dir")
    folder = Path(flags.output_dir)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Choose a new output_dir.")

    from burnish.sae.cache import write_cache
    from burnish.trainers.sae import capture_metadata
    from burnish.utils import io

    source = _text_source(flags, capture, as_list(capture.hook_name or []))
    with io.report_write_errors(str(folder)), io.staging_dir(folder.resolve()) as staged:
        write_cache(staged, source, capture_metadata(source.extractor, capture))
        io.commit_dir(staged, folder.resolve())
    logger.info(f"Saved to {folder}.")


def evaluate(name: str, summary: str, arguments: Sequence[str]) -> None:
    kinds: list[type[Settings]] = [Evaluating, CaptureConfig]
    flags, _ = parse(name, summary, kinds, arguments)
    require(flags, "sae", "dataset_name")

    from burnish.sae.evaluation import evaluate_saes, hooks_of

    sae = burnish.SAE.from_pretrained(flags.sae)
    if sae.form.metadata.get("input") == "difference":
        raise InputError("This SAE describes the difference between two models. Give it to `burnish diff` as --sae.")
    recorded: dict[str, Any] = sae.form.metadata | {"model_name_or_path": sae.form.metadata.get("model_name") or None}
    if flags.model_name_or_path is None:  # of a file's own options, only those that name a version are trusted
        options = recorded.get("model_from_pretrained_kwargs") or {}
        recorded["model_init_kwargs"] = {key: options[key] for key in ("revision", "subfolder") if key in options}
    else:
        recorded["model_init_kwargs"] = None
    recorded["exclude_special_tokens"] = bool(recorded.get("exclude_special_tokens", True))
    names = (
        "model_name_or_path",
        "model_init_kwargs",
        "hook_name",
        "hook_name_out",
        "context_size",
        "prepend_bos",
        "exclude_special_tokens",
    )
    flags, capture = parse(
        name, summary, kinds, arguments, {each: recorded[each] for each in names if recorded.get(each) is not None}
    )
    require(flags, "model_name_or_path")
    hook, *others = as_list(capture.hook_name or [None])
    if others:
        raise InputError("An SAE reads one hook, so hook_name takes one name here.")
    sae.form = replace(sae.form, metadata={"hook_name": hook, "hook_name_out": flags.hook_name_out})
    source = _text_source(flags, capture, hooks_of(sae))
    metrics = evaluate_saes({"": sae.to(source.extractor.model.runner.device)}, source)[""]
    show(json.dumps({"tokens": len(source)} | metrics, indent=2))


def _text_source(flags: Reading, capture: CaptureConfig, hooks: list[str]) -> "TextActivations":
    from burnish.data.loading import load_examples
    from burnish.data.sources import Split
    from burnish.models.hooks import middle_hook_name
    from burnish.sae.activations import ActivationExtractor, TextActivations
    from burnish.utils.hardware import compute_dtype, find_device

    assert flags.model_name_or_path is not None and flags.dataset_name is not None
    extractor, device = ActivationExtractor(flags.model_name_or_path, None, capture), find_device(flags.use_cpu)
    dataset = Split(flags.dataset_name, flags.dataset_split, flags.dataset_config)
    contexts = load_examples(dataset, "dataset", extractor.preprocessor, training=False, enough=flags.max_tokens).items
    extractor.load(device, compute_dtype(device, flags.bf16, False))
    source = TextActivations(extractor, contexts, hooks or [middle_hook_name(extractor.model.runner)])
    return source.split(flags.max_tokens)[0] if flags.max_tokens else source
