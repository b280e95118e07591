"""Sparse autoencoders: a round captures and shuffles a buffer of activations, and every batch of it is a step."""

import json
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.trainer_utils import TrainOutput

from burnish.config.sae import SAEConfig
from burnish.config.scaling import ParallelLayout
from burnish.config.settings import as_list
from burnish.data.sequence import TokenSequence
from burnish.distributed import build_mesh, world_group
from burnish.models import ModelSource, model_name
from burnish.models.export import ExportError
from burnish.models.hooks import middle_hook_name
from burnish.sae.activations import ActivationSource, ActivationStream, TensorActivations, TextActivations
from burnish.sae.architectures import ARCHITECTURES
from burnish.sae.cache import CachedActivations
from burnish.sae.evaluation import evaluate_saes, profile_latents
from burnish.sae.extractor import WATCHED, ActivationExtractor
from burnish.sae.files import write_sae
from burnish.sae.model import SAE
from burnish.sae.plan import plan_saes
from burnish.sae.specs import make_specs
from burnish.sae.training_sae import Activations, SAESpec
from burnish.trainers import compat
from burnish.trainers.base import Callbacks, Dataset, OptimizerClass, Trainer
from burnish.trainers.scope import scoped
from burnish.training.data_order import DataOrder
from burnish.training.loop import Progress
from burnish.training.master_weights import MasterWeights
from burnish.training.stream_order import StreamOrder
from burnish.utils import InputError, io, is_main_process, logger
from burnish.utils.hardware import compute_dtype
from burnish.utils.modules import GradientBuffers
from burnish.utils.seeds import permutation
from burnish.utils.terms import Backward, BatchSchedule, Round, Step, Term, metric
from burnish.utils.transfers import to_device

Value = TypeVar("Value")
_INIT_TOKENS = 1 << 14  # from which the mean, the scale and the first directions are taken
_EVAL_TOKENS, _EVAL_FRACTION = 1 << 14, 0.05  # the default held-out set is the smaller of these
_PROFILED_TOKENS = 1 << 16
_TOLERATED_L0_ERROR = 0.2
_FIRST, _RANDOM = "the first tokens", "random tokens"  # Checkpoints store the second.


class SAETrainer(Trainer[SAEConfig, int, Activations]):
    """Trains sparse autoencoders or transcoders on a model's activations.

    The activations come from one of three sources: `model` reading `train_dataset`, the tensor `activations` of
    [tokens, width] or a dict of such tensors by hook name, or `cached_activations_path` in `args`, which is an
    `SAEConfig`. Without an `eval_dataset`, some tokens are held out. The result is in `sae`, or in `saes` if the run
    has several.
    """

    method_id = "Autoencoding"
    config_class = SAEConfig
    _unsupported_overrides = f"{compat.TRAINER_METHODS} {compat.LOADER_METHODS} compute_loss training_step"
    train_examples: Any  # an `ActivationSource`, of which the loop needs only the length
    eval_examples: dict[str, Any]
    _held_out = _RANDOM

    def __init__(
        self, model: ModelSource | None = None, args: SAEConfig | None = None, train_dataset: Dataset = None,
        eval_dataset: Dataset = None, processing_class: PreTrainedTokenizerBase | None = None, *,
        activations: Tensor | Mapping[str, Tensor] | None = None, callbacks: Callbacks = None,
        optimizer_cls_and_kwargs: OptimizerClass | None = None, interventions: object = None, lazy: bool = False,
    ) -> None:  # fmt: skip
        self._model_source, self._activations, self.processing_class = model, activations, processing_class
        self._given_interventions = interventions
        name, self.optimizer_cls_and_kwargs = "" if model is None else model_name(model), optimizer_cls_and_kwargs
        super().__init__(name, args, train_dataset, eval_dataset, callbacks, None, lazy)

    @property
    def saes(self) -> dict[str, SAE]:
        """The SAEs as they would be saved now, by the names of their folders."""
        return {sae.spec.name: sae.to_sae(self._metadata) for sae in self._training_saes}

    @property
    def sae(self) -> SAE:
        """The run's only SAE."""
        if len(self._training_saes) > 1:
            raise InputError("The run has several SAEs. Pick one from `saes`.")
        return self.saes[""]

    @scoped
    def setup_data(self) -> None:
        args, model, dataset = self.args, self._model_source, self.train_dataset
        num_sources = sum(source is not None for source in (dataset, self._activations, args.cached_activations_path))
        if num_sources != 1 or (model is None and dataset is not None):
            raise InputError("SAETrainer needs one of: a model with a dataset, activations, cached_activations_path.")
        if self.interventions and dataset is None:
            raise InputError("Interventions act while a model reads text, so they need a model and a dataset.")
        self._hooks: list[str] = as_list(args.hook_name or [])
        self._extractor = None if model is None else ActivationExtractor(model, self.processing_class, args)
        self._metadata: dict[str, object] = {}
        if self._extractor is not None:
            self.preprocessor, self.processing_class = self._extractor.preprocessor, self._extractor.tokenizer
        self._contexts: Any = None if dataset is None else self._load_contexts(dataset)

    @scoped
    def setup_models(self, meta: bool = False) -> None:
        args, extractor = self.args, self._extractor
        self._device = args.device
        self._matmul_dtype = compute_dtype(self._device, args.bf16, args.fp16)
        if extractor is not None:
            extractor.load(self._device, self._matmul_dtype, meta)
            self.model, self._metadata = extractor.model.runner.model, extractor.metadata([])
            self._place_interventions(extractor.model, meta)
            extractor.interventions = self._intervention_hooks
        source: ActivationSource
        if args.cached_activations_path is not None:
            source = cache = CachedActivations(Path(args.cached_activations_path), self._all_hooks)
            self._hooks = self._hooks or cache.hooks
            self._metadata |= cache.metadata
        elif self._contexts is None or extractor is None:
            source = self._from_tensors(self._activations)
        else:
            self._hooks = self._hooks or [middle_hook_name(extractor.model.runner.model)]
            source = TextActivations(extractor, self._contexts, self._all_hooks)
            self._metadata = extractor.metadata([*self._hooks, *as_list(args.hook_name_out or [])])
        self._split_off_eval_set(source)
        with self._intervening():
            specs = self._plan_memory(meta)
            if not meta:
                self._build_saes(specs)

    @scoped
    def setup_training(self) -> None:
        super().setup_training()
        for source in self.eval_examples.values():  # Try one token, so that no run is spent before a fault shows.
            self._evaluate_examples(source.split(1)[0])

    @scoped
    def train(
        self, resume_from_checkpoint: bool | str | PathLike[str] | None = None, trial: None = None,
        ignore_keys_for_eval: Sequence[str] | None = None,
    ) -> TrainOutput:  # fmt: skip
        """Train the SAEs, and write the profiles of their latents that `burnish report` shows."""
        if not self.eval_examples:
            raise InputError("An SAE is always evaluated, so eval_dataset cannot be None.")
        output = super().train(resume_from_checkpoint, trial)
        last_values = {name: value for entry in self.state.log_history for name, value in entry.items()}
        source, _ = self._sample(next(iter(self.eval_examples.values())), _PROFILED_TOKENS)
        folder = self._output_dir.path / "latents"
        for spec, sae in zip((sae.spec for sae in self._training_saes), self.saes.values(), strict=True):
            text = json.dumps(profile_latents(sae, source), separators=(",", ":"))
            if is_main_process():
                io.write_text(folder / f"{spec.name or 'sae'}.json", text)
            l0 = last_values.get(f"eval_{spec.name}/l0" if spec.name else "eval_l0", spec.k)
            if self.args.l1_coefficient is None and abs(l0 / spec.k - 1) > _TOLERATED_L0_ERROR:
                logger.warning(f"{spec.name or 'The SAE'} missed its target: held-out L0 is {l0:.3g}, not {spec.k}.")
        return output

    def iter_steps(self, examples: Sequence[Any], round: Round) -> Iterator[Step[Activations]]:
        if isinstance(examples, range):
            buffer, size = self._tokens.read(examples[0], examples[-1] + 1), len(examples)
        else:  # These are a stream's contexts. The end of the last one is left out.
            assert self._extractor is not None
            source, size = TextActivations(self._extractor, examples, self._all_hooks), self.batch_schedule.examples
            buffer = {hook: values[:size] for hook, values in source.read(source.chunks).items()}
        order = torch.from_numpy(permutation(size, self.args.order_seed, "buffer", round.index))
        for indices in order.split(self.args.train_batch_size_tokens):
            local, batch = world_group().local_slice(len(indices)), {}
            for hook, values in buffer.items():  # A buffer of one batch needs no shuffling.
                selected = values[local if self.batch_schedule.steps == 1 else to_device(indices[local], values.device)]
                batch[hook] = to_device(selected, self._device).float()
            yield Step([batch], {"tokens": len(indices), "steps": world_group().size})

    def run_batch(self, batch: Activations, backward: Backward | None) -> dict[str, Term]:
        terms = {name: metric(values, per="tokens") for name, values in batch.items() if name.startswith(WATCHED)}
        for sae in self._training_saes:
            sae.progress = 1.0 if self._held_out == _FIRST else self.state.global_step / self.args.steps
            terms |= _prefixed(sae.spec.name, sae.terms(batch))
        if backward is not None:
            backward(terms)
        return terms

    def derive_metrics(self, means: dict[str, float]) -> dict[str, float]:
        for prefix in [name.removesuffix("variance") for name in means if name.endswith("variance")]:
            variance = means.pop(f"{prefix}variance")
            means[f"{prefix}explained_variance"] = 1 - means[f"{prefix}mse_loss"] / variance if variance else 0.0
        return means

    def before_optimizer_step(self, gradients: dict[str, Tensor]) -> None:
        for index, sae in enumerate(self._training_saes):
            sae.remove_parallel_gradient(gradients[f"{index}.decoder"])

    def after_optimizer_step(self) -> None:
        for sae in self._training_saes:
            sae.normalize_decoder()

    def export(self, folder: Path, exact: bool = False) -> None:
        for training_sae in self._training_saes:
            sae = training_sae.to_sae(self._metadata)
            write_sae(folder / training_sae.spec.name, sae.form, sae.state_dict())

    def _check_export(self, folder: Path) -> None:
        for training_sae in self._training_saes:
            sae, saved = training_sae.to_sae(self._metadata).cpu(), SAE.from_pretrained(folder / training_sae.spec.name)
            inputs = torch.randn(8, sae.d_in, generator=torch.Generator().manual_seed(0))
            has_same_weights = all(torch.equal(weight, getattr(sae, name)) for name, weight in saved.named_parameters())
            if not (has_same_weights and torch.allclose(saved(inputs), sae(inputs), rtol=1e-3, atol=1e-3)):
                raise ExportError("The saved SAE is not the trained one when it is opened.")

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        return dict(self._module.named_buffers())

    def checkpoint_identity(self) -> dict[str, str]:
        specs = "; ".join(f"{sae.spec.hook} with {sae.spec.d_sae} latents" for sae in self._training_saes)
        data = f"{len(self.train_examples):,} tokens with the digest {self.train_examples.digest()}"
        saes = f"{self.args.architecture}, scaled by {self.args.normalize_activations}: {specs}"
        held_out = {} if self._held_out == _FIRST else {"held out": self._held_out}
        return super().checkpoint_identity() | {"data": data, "SAEs": saes} | held_out

    def evaluation_digest(self) -> str:
        return " ".join(f"{len(source)} {source.digest()}" for source in self.eval_examples.values())

    def checkpoint_layout(self) -> dict[str, int]:
        return {"bits in products": 8 * self._matmul_dtype.itemsize}

    def _load_contexts(self, dataset: Dataset) -> Sequence[Any]:
        """Of a stream, return enough to hold out and to start from. If the run needs no more, it is not streamed."""
        contexts = super()._load_dataset(dataset, "train_dataset", True)
        if (stream := self._stream) is None:
            return contexts
        args = self.args
        enough = max(_EVAL_TOKENS / _EVAL_FRACTION, (args.eval_tokens or _EVAL_TOKENS) + args.train_batch_size_tokens)
        stream.read_head(lambda head: sum(c.num_loss_tokens for window in head for c in window.examples) >= enough)
        if not stream.head[-1].ends_epoch:
            return [context for window in stream.head for context in window.examples]
        self._reads_streams_first = True
        return super()._load_dataset(stream.dataset, "train_dataset", True)

    def _make_order(self) -> DataOrder[Any]:
        if self._stream is None:
            return super()._make_order()
        sets = self.eval_examples.values() if self.eval_dataset is None else ()
        held_out = {context.ids.tobytes() for source in sets for context in source.contexts}

        def trained_tokens(context: TokenSequence) -> int:
            return 0 if context.ids.tobytes() in held_out else context.num_loss_tokens

        return StreamOrder(self._stream, self.batch_schedule, self.args, lambda contexts: None, trained_tokens)

    def _read_stream_first(self) -> None:
        assert self._stream is not None and self._extractor is not None
        self._reads_streams_first = True
        contexts = self._load_contexts(self._stream.dataset)
        self._split_off_eval_set(TextActivations(self._extractor, contexts, self._all_hooks))

    def _plan_memory(self, meta: bool) -> list[SAESpec]:
        args, source, extractor = self.args, self.train_examples, self._extractor
        if meta and isinstance(source, TextActivations):
            shapes = {hook: source.extractor.empty_activations(hook, args.d_in) for hook in self._all_hooks}
        else:
            shapes = source.read(source.chunks[:1])
        widths = {hook: values.shape[1] for hook, values in shapes.items()}
        specs = make_specs(args, self._hooks, widths, self._matmul_dtype)
        eval_tokens = max(map(len, self.eval_examples.values()), default=0)
        self.memory_plan = plan = plan_saes(specs, args, shapes, eval_tokens, extractor, source.is_mixed)
        self.batch_schedule = BatchSchedule(plan.batches * args.train_batch_size_tokens, plan.batches, is_endless=True)
        logger.info(str(plan))
        return specs

    def _build_saes(self, specs: Sequence[SAESpec]) -> None:
        args, source, batch_size = self.args, self.train_examples, self.args.train_batch_size_tokens
        first = self._tokens.read(0, min(len(source), _INIT_TOKENS))
        order = permutation(len(first[self._hooks[0]]), args.seed, "sample")
        sample = {hook: values.cpu().float()[order] for hook, values in first.items()}
        sae_class, self._gradient_buffers = ARCHITECTURES[args.architecture], GradientBuffers()
        self._training_saes = [sae_class(spec, args, sample, self._gradient_buffers) for spec in specs]
        if args.max_grad_norm and len(self._training_saes) > 1:
            raise InputError("max_grad_norm would tie a run's SAEs to each other. Leave it out, or train them apart.")
        if batch_size < world_group().size:
            raise InputError(f"train_batch_size_tokens={batch_size} is less than one token for each process.")
        self._module = nn.ModuleList(self._training_saes).to(self._device)
        for tensor in self._module.state_dict().values():
            tensor.copy_(world_group().broadcast(tensor.contiguous()))

    def _with_own_rates(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        saes = self._training_saes
        rates = {weight: self.args.learning_rate_for(len(sae.mean_in)) for sae in saes for weight in sae.parameters()}
        return [
            group | {"params": [weight for weight in group["params"] if rates[weight] == rate], "lr": rate}
            for group in groups
            for rate in dict.fromkeys(rates[weight] for weight in group["params"])
        ]

    def _make_master_weights(self) -> MasterWeights:
        mesh = build_mesh(ParallelLayout(), self._device)  # The weights stay in fp32, and an SAE casts for its matmuls.
        return MasterWeights(self._module, torch.float32, mesh, self._gradient_buffers, on_host=False)

    def _evaluate_examples(self, examples: Any, progress: Progress | None = None) -> dict[str, float]:
        by_sae = evaluate_saes(self.saes, examples)
        metrics = {"loss": sum(1 - results["explained_variance"] for results in by_sae.values()) / len(by_sae)}
        for name, results in by_sae.items():
            metrics |= _prefixed(name, results)
        return metrics

    @property
    def _all_hooks(self) -> list[str]:
        watched = [WATCHED + watch.name for watch in self._watches]
        return list(dict.fromkeys([*self._hooks, *as_list(self.args.hook_name_out or []), *watched]))

    def _split_off_eval_set(self, source: Any) -> None:
        args, batch_size, self._source = self.args, self.args.train_batch_size_tokens, source
        if self.eval_dataset is None:
            held_out = args.eval_tokens or max(min(_EVAL_TOKENS, int(_EVAL_FRACTION * len(source))), 1)
            self.eval_examples[""], source = self._sample(source, held_out)
        else:
            self.eval_examples = self._load_eval_sets(self.eval_dataset)
        if len(source) < batch_size:
            problem = f"There are {len(source):,} tokens beside the held-out ones, which is less than one batch"
            raise InputError(f"{problem}. Give more text, or lower train_batch_size_tokens={batch_size}.")
        self.train_examples, self._tokens = source, ActivationStream(source, args.order_seed, args.shuffles)
        tokens = args.steps * batch_size
        passes = f"{tokens:,} training tokens go {tokens / len(source):.2f} times over the data's {len(source):,}"
        passes = passes if self._stream is None else f"{tokens:,} training tokens come from the stream"
        self._data_notes["tokens"] = f"{passes}; {sum(map(len, self.eval_examples.values())):,} more are held out"
        logger.info(f"{self._data_notes['tokens']}.")

    def _sample(self, source: ActivationSource, tokens: int) -> tuple[ActivationSource, ActivationSource]:
        return source.split(tokens) if self._held_out == _FIRST else source.sample(tokens, self.args.order_seed)

    def _follow_checkpoint(self, record: Mapping[str, Any]) -> bool:
        """A run of release 0.1.0 has held out the start of its data, and has had other defaults."""
        if has_old_defaults := (saved := record["identity"].get("held out", _FIRST)) == _FIRST:
            self.args.follow_first_release(record["settings"])
            for name in ("learning_rate", "dead_after_tokens"):  # That they are now spelled out is no change.
                record["settings"][name] = record["settings"].get(name) or getattr(self.args, name)
        if differs := saved != self._held_out:
            self._held_out = saved
            self._split_off_eval_set(self._source)
        return super()._follow_checkpoint(record) or differs or has_old_defaults

    def _from_tensors(self, activations: Any) -> ActivationSource:
        if not isinstance(activations, Mapping):
            if len(self._all_hooks) > 1:
                raise InputError("For several hooks, give activations as a dict of tensors by hook name.")
            activations = {(self._hooks or ["activations"])[0]: activations}
        self._hooks = self._hooks or list(activations)
        if missing := set(self._all_hooks) - set(activations):
            raise InputError(f"activations has {', '.join(activations)}, but not {min(missing)}.")
        return TensorActivations({name: activations[name] for name in self._all_hooks})

    def _load_eval_sets(self, dataset: Dataset) -> dict[str, Sequence[int]]:
        is_by_hook = isinstance(dataset, Mapping) and set(self._hooks) <= set(dataset)
        return super()._load_eval_sets({"": dataset} if is_by_hook else dataset)

    def _load_dataset(self, dataset: Dataset, role: str, training: bool) -> Any:
        if isinstance(dataset, Tensor | Mapping):
            source = self._from_tensors(dataset)
        elif self._extractor is None:
            raise InputError(f"Without a model, {role} must be a tensor of activations.")
        else:
            contexts: Any = super()._load_dataset(dataset, role, training)
            source = TextActivations(self._extractor, contexts, self._all_hooks)
        return self._sample(source, self.args.eval_tokens)[0] if self.args.eval_tokens else source


def _prefixed(name: str, values: Mapping[str, Value]) -> dict[str, Value]:
    return {f"{name}/{key}" if name else key: value for key, value in values.items()}
