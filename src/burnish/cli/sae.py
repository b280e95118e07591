"""The SAE commands: `burnish sae`, `burnish sae-eval`, `burnish latents` and `burnish cache-activations`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import burnish
from burnish.cli.dataset_flags import SplitArguments, dataset_kwargs
from burnish.cli.launch import Launch
from burnish.cli.parser import parse, positional, require
from burnish.cli.train import Recipe, train_and_save
from burnish.config.sae import CaptureConfig, LatentsConfig, SAEConfig
from burnish.config.script import DatasetArguments, RunArguments
from burnish.config.settings import Count, PathStr, Settings, as_list, option
from burnish.utils import InputError, logger, pause_gc, show

if TYPE_CHECKING:
    from burnish.sae.activations import TextActivations


@dataclass(kw_only=True)
class ModelArguments(Settings):
    """The flag that names the model whose activations are read."""

    model_name_or_path: PathStr | None = option(None, "The model or adapter to read, as a Hub name or a folder.")


@dataclass(kw_only=True)
class TextArguments(SplitArguments, ModelArguments):
    """The flags of a command in which a model reads a dataset."""

    max_tokens: Count | None = option(None, "Stop after about this many tokens.")
    use_cpu: bool = option(False, "Use the CPU even if there is an accelerator.")
    bf16: bool | None = option(None, "Run the model in bf16. If unset, use bf16 where it is fast, and fp32 elsewhere.")


@dataclass(kw_only=True)
class CacheArguments(TextArguments):
    """The flags of `burnish cache-activations`."""

    output_dir: PathStr | None = option(None, "A new or empty folder for the activations. Required.")


@dataclass(kw_only=True)
class EvalArguments(TextArguments):
    """The flags of `burnish sae-eval`."""

    sae: PathStr | None = option(None, "The SAE, here or on the Hub. Required. Other flags default to its values.")
    max_tokens: Count | None = option(None, "Evaluate on a random sample of about this many tokens.")
    seed: int = option(42, "The seed for the sample of max_tokens.")
    hook_name_out: str | None = option(None, "The hook that a transcoder predicts.")


@dataclass(kw_only=True)
class LatentsArguments(SplitArguments, ModelArguments):
    """The flags that name what `burnish latents` reads, and how it prints."""

    find: str = option("", "A text, or a file of rows. The latents that it turns on are listed.")
    dataset_name: PathStr | None = option(
        None, "The dataset to take top examples from. Without find, the latents that it turns on are listed."
    )
    json: bool = option(False, "Print JSON instead of text.")


def train(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Train SAEs on a model's activations, or on a cache of them."""
    train_and_save(parse_recipe(name, summary, arguments))


def parse_recipe(name: str, summary: str, arguments: Sequence[str]) -> Recipe:
    """Parse the flags of `burnish sae`."""
    classes: list[type[Settings]] = [Launch, RunArguments, ModelArguments, DatasetArguments, SAEConfig]
    launch, run, model, script, args = parse(name, summary, classes, arguments)
    if launch.accelerate_config is not None:
        logger.warning("SAEs are not sharded, so of accelerate_config only the processes and their devices count.")
    if not run.do_train:
        raise InputError("Without do_train there is no SAE to evaluate. For a saved one, use `burnish sae-eval`.")
    if args.cached_activations_path is None:
        require(model, "model_name_or_path")
        require(script, "datasets" if script.datasets else "dataset_name")
    if script.test_split_size:
        raise InputError("An SAE run holds tokens out by itself. Use eval_tokens, not test_split_size.")
    with pause_gc():
        kwargs = {"model": model.model_name_or_path} | dataset_kwargs(script, False)
        return Recipe(burnish.SAETrainer, args, kwargs, run)


def cache(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Write a model's activations to a folder."""
    flags, capture = parse(name, summary, [CacheArguments, CaptureConfig], arguments)
    require(flags, "model_name_or_path", "dataset_name", "output_dir")
    folder = Path(flags.output_dir)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Choose a new output_dir.")

    from burnish.sae.cache import write_cache
    from burnish.utils import io

    source = _load_activations(flags, capture, as_list(capture.hook_name or []))
    with io.report_write_errors(str(folder)), io.staging_dir(folder.resolve()) as staged:
        kept = source.split(flags.max_tokens)[0] if flags.max_tokens else source
        write_cache(staged, kept, source.extractor.metadata(source.hooks))
        io.commit_dir(staged, folder.resolve())
    logger.info(f"Saved to {folder}.")


def evaluate(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Print a saved SAE's metrics. The flags are parsed twice, because the SAE supplies their defaults."""
    flags, _ = parse(name, summary, [EvalArguments, CaptureConfig], arguments)
    require(flags, "sae", "dataset_name")

    from burnish.sae.evaluation import capture_settings, evaluate_saes, hooks_of

    sae = burnish.SAE.from_pretrained(flags.sae)
    defaults = capture_settings(sae, takes_model=flags.model_name_or_path is None)
    flags, capture = parse(name, summary, [EvalArguments, CaptureConfig], arguments, **defaults)
    require(flags, "model_name_or_path")
    hook, *other_hooks = as_list(capture.hook_name or [None])
    if other_hooks:
        raise InputError("An SAE reads one hook, so hook_name takes one name here.")
    hooks = {"hook_name": hook, "hook_name_out": flags.hook_name_out}
    sae = burnish.SAE(replace(sae.form, metadata=hooks), sae.state_dict())
    source = _load_activations(flags, capture, hooks_of(sae))
    source = source.sample(flags.max_tokens, flags.seed)[0] if flags.max_tokens else source
    metrics = evaluate_saes({"": sae.to(source.extractor.model.runner.device)}, source)[""]
    show(json.dumps({"tokens": len(source)} | metrics, indent=2))


def latents(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Print the latents that a text or some rows turn on."""
    saes = positional(arguments)
    flags, args = parse(f"{name} SAE", summary, [LatentsArguments, LatentsConfig], arguments[len(saes) :])
    if len(saes) != 1:
        raise InputError("Name one SAE first: burnish latents SAE --find TEXT.")
    dataset = flags.dataset_name and flags.to_split()
    found = burnish.find_latents(saes[0], flags.find or None, dataset, model=flags.model_name_or_path, **vars(args))
    show(json.dumps(found, indent=2) if flags.json else "\n".join(_format_latents(found)) or "No latent fires on it.")


def _format_latents(found: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for latent in found:
        usual = "" if latent["density"] is None else f", and on {latent['density']:.2%} elsewhere"
        yield f"Latent {latent['latent']} fires on {latent['share']:.1%} of the tokens{usual}."
        for label, examples in (("here", latent["found"][:2]), ("top", latent["examples"])):
            for each in examples:
                text = f"{each['before']}[[{each['token']}]]{each['after']}".replace("\n", "\\n")
                yield f"  {label:4} {each['activation']:>7.3g}  {text}"


def _load_activations(flags: TextArguments, capture: CaptureConfig, hooks: list[str]) -> "TextActivations":
    from burnish.data.loading import load_examples
    from burnish.models.hooks import middle_hook_name
    from burnish.sae.activations import TextActivations
    from burnish.sae.extractor import ActivationExtractor
    from burnish.utils.hardware import compute_dtype, find_device

    assert flags.model_name_or_path is not None
    extractor = ActivationExtractor(flags.model_name_or_path, None, capture)
    device = find_device(flags.use_cpu)
    dataset = flags.to_split()
    contexts = load_examples(dataset, "dataset", extractor.preprocessor, training=False, enough=flags.max_tokens).items
    extractor.load(device, compute_dtype(device, flags.bf16, False))
    return TextActivations(extractor, contexts, hooks or [middle_hook_name(extractor.model.runner.model)])
