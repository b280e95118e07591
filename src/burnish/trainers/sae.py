import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from burnish.config.sae import CaptureConfig, SAEConfig
from burnish.config.settings import as_list
from burnish.methods.sae import Autoencoding
from burnish.models.hooks import middle_hook_name
from burnish.models.loading import ModelSource, model_name
from burnish.sae.activations import ActivationExtractor, ActivationSource, TensorActivations, TextActivations
from burnish.sae.cache import CachedActivations
from burnish.sae.evaluation import profile_latents
from burnish.sae.model import SAE
from burnish.trainers.base import Trainer, TrainOutput
from burnish.utils import io
from burnish.utils.errors import InputError
from burnish.utils.hardware import compute_dtype, find_device
from burnish.utils.logging import get_logger
from burnish.utils.process import is_main_process

logger = get_logger(__name__)
_HELD_OUT_TOKENS = 1 << 14
_PROFILED_TOKENS = 1 << 16
_HELD_OUT_SHARE = 0.05
_TOLERATED_L0_ERROR = 0.2


class SAETrainer(Trainer):
    """Trains sparse autoencoders on a model's activations over text, or on ready `activations`."""

    _method: Autoencoding

    def __init__(
        self,
        model: ModelSource | None = None,
        args: SAEConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        activations: Tensor | Mapping[str, Tensor] | None = None,
        callbacks: Iterable[Any] | None = None,
    ) -> None:
        args = self._configure(SAEConfig, args, "" if model is None else model_name(model))
        given = [train_dataset, activations, args.cached_activations_path]
        if sum(each is not None for each in given) != 1 or (model is None and train_dataset is not None):
            raise InputError(
                "SAETrainer needs one of: a model with a train_dataset, activations, cached_activations_path."
            )
        device = find_device(args.use_cpu)
        dtype = compute_dtype(device, args.bf16, args.fp16)
        self._hooks: list[str] = as_list(args.hook_name or [])
        self._extractor = extractor = None if model is None else ActivationExtractor(model, processing_class, args)
        self.train_dataset, self.eval_dataset, metadata = train_dataset, eval_dataset, {}
        if extractor is not None:
            self._preprocessor, metadata = extractor.preprocessor, capture_metadata(extractor, args)
        contexts = None if train_dataset is None else super()._encoded(train_dataset, "train_dataset", True)
        if extractor is not None:
            extractor.load(device, dtype)
            self.model, self.processing_class = extractor.model.runner.model, extractor.tokenizer

        source: ActivationSource
        if args.cached_activations_path is not None:
            source = cache = CachedActivations(Path(args.cached_activations_path), self._all_hooks)
            self._hooks, metadata = self._hooks or cache.hooks, metadata | cache.metadata
        elif contexts is None or extractor is None:
            source = self._ready(activations)
        else:
            self._hooks = self._hooks or [middle_hook_name(extractor.model.runner)]
            source = TextActivations(extractor, contexts, self._all_hooks)
        self._divide(source)
        self._start(Autoencoding(args, self._rows, self._hooks, device, dtype, metadata), callbacks)
        for held_out in self._eval_sets.values():  # a trial, so that no run is spent before a fault shows
            self._method.measure(held_out.split(1)[0])

    @property
    def saes(self) -> dict[str, SAE]:
        """The SAEs as they would be saved now, by the names of their folders."""
        return self._method.saes()

    @property
    def sae(self) -> SAE:
        """The run's only SAE."""
        if len(self._method.training_saes) > 1:
            raise InputError("The run has several SAEs. Pick one from `saes`.")
        return self.saes[""]

    def train(self, resume_from_checkpoint: Any = None) -> TrainOutput:
        output = super().train(resume_from_checkpoint)
        self._write_profiles()
        last = {name: value for entry in self.state.log_history for name, value in entry.items()}
        for spec in (each.spec for each in self._method.training_saes if self.args.l1_coefficient is None):
            l0 = last.get(f"eval_{spec.name}/l0" if spec.name else "eval_l0", spec.k)
            if abs(l0 / spec.k - 1) > _TOLERATED_L0_ERROR:
                logger.info(f"{spec.name or 'The SAE'} missed its target: held-out L0 is {l0:.3g}, not {spec.k}.")
        return output

    def _write_profiles(self) -> None:
        """For `burnish report`."""
        source, folder = next(iter(self._eval_sets.values())).split(_PROFILED_TOKENS)[0], self._folder.path / "latents"
        for name, sae in self.saes.items():
            text = json.dumps(profile_latents(sae, source), separators=(",", ":"))
            if is_main_process():
                with io.report_write_errors(str(folder)):
                    folder.mkdir(exist_ok=True)
                    (folder / f"{name or 'sae'}.json").write_text(text, encoding="utf-8")

    @property
    def _all_hooks(self) -> list[str]:
        return list(dict.fromkeys([*self._hooks, *as_list(self.args.hook_name_out or [])]))

    def _divide(self, source: ActivationSource) -> None:
        """Into tokens to train on and tokens to evaluate on."""
        args, size = self.args, self.args.train_batch_size_tokens
        if self.eval_dataset is None:
            held_out = args.eval_tokens or max(min(_HELD_OUT_TOKENS, int(_HELD_OUT_SHARE * len(source))), 1)
            self._eval_sets[""], source = source.split(held_out)
        else:
            self._eval_sets = self._encoded_sets(self.eval_dataset)
        if len(source) < size:
            raise InputError(
                f"There are {len(source):,} tokens to train on beside the held-out ones, which is less than one batch. "
                f"Give more text, or lower train_batch_size_tokens={size}."
            )
        self._rows = source
        self._data_notes["tokens"] = note = (
            f"{args.steps * size:,} training tokens go {args.steps * size / len(source):.2f} times over the data's "
            f"{len(source):,}; {sum(map(len, self._eval_sets.values())):,} more are held out"
        )
        logger.info(f"{note}.")

    def _ready(self, activations: Any) -> ActivationSource:
        if not isinstance(activations, Mapping):
            if len(self._all_hooks) > 1:
                raise InputError("For several hooks, give activations as a dict of tensors by hook name.")
            activations = {(self._hooks or ["activations"])[0]: activations}
        self._hooks = self._hooks or list(activations)
        if missing := set(self._all_hooks) - set(activations):
            raise InputError(f"activations has {', '.join(activations)}, but not {min(missing)}.")
        return TensorActivations({name: activations[name] for name in self._all_hooks})

    def _encoded_sets(self, dataset: Any) -> dict[str, Any]:
        is_by_hook = isinstance(dataset, Mapping) and set(self._hooks) <= set(dataset)
        return super()._encoded_sets({"": dataset} if is_by_hook else dataset)

    def _encoded(self, dataset: Any, role: str, training: bool) -> ActivationSource:
        if isinstance(dataset, Tensor | Mapping):
            source = self._ready(dataset)
        elif self._extractor is None:
            raise InputError(f"Without a model, {role} must be a tensor of activations.")
        else:
            source = TextActivations(self._extractor, super()._encoded(dataset, role, training), self._all_hooks)
        return source.split(self.args.eval_tokens)[0] if self.args.eval_tokens else source


def capture_metadata(extractor: ActivationExtractor, args: CaptureConfig) -> dict[str, Any]:
    """What a saved SAE or a cache records of how its activations were taken."""
    version = {key: value for key, value in (args.model_init_kwargs or {}).items() if key in ("revision", "subfolder")}
    names = ("context_size", "prepend_bos", "exclude_special_tokens")
    return {
        "model_name": extractor.name,
        "model_class_name": "AutoModelForCausalLM",
        "model_from_pretrained_kwargs": version,
    } | {each: getattr(args, each) for each in names}
