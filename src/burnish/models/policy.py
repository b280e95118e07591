"""`Policy`, the model that a run trains: its weights, its adapter and its exports."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig, set_seed

from burnish.distributed import run_on_main, world_group
from burnish.models import loading
from burnish.models.adapter_base import AdapterBase
from burnish.models.adapter_checks import check_adapter, check_prompt_learning, check_servable
from burnish.models.adapters import (
    AdapterSummary,
    add_adapter,
    describe_adapter,
    is_blank_adapter,
    subtracts_from_base,
    tuner_layers,
    unify_wrappers,
)
from burnish.models.config_checks import MERGE_NEEDS_ADAPTER, QUANTIZED_NEEDS_ADAPTER
from burnish.models.experts import report_unquantized_experts
from burnish.models.export import Exporter
from burnish.models.export_check import check_adapter_export, check_adapter_loads, check_full_export
from burnish.models.layers_on_disk import load_in_fp32, needs_no_layers, reading_layers, reading_targets
from burnish.models.merging import check_can_merge, export_merged
from burnish.models.parts import Model, embedding_rows, learns_prompt, split_model
from burnish.models.placement import cast_weights, keep_quantized_layout
from burnish.models.policy_setup import PolicySetup
from burnish.models.precision import FP16_MAX, largest_activation
from burnish.models.reopening import quietly
from burnish.models.sharding import load_for_mesh, shard_model
from burnish.models.token_rows import TokenUsage, report_unlearned, twin_tokens, unlearned_tokens
from burnish.models.tokenizer import align_model, has_row, probe_ids
from burnish.models.vision import vision_parameters
from burnish.utils import InputError, first_line, is_main_process, logger
from burnish.utils.fingerprint import weights_fingerprint
from burnish.utils.hardware import total_memory
from burnish.utils.modules import trainable_parameters


class Policy:
    """The loaded model, with its adapter and on its device. With `meta`, it has a config but no weights."""

    intervening_in: Callable[[nn.Module], AbstractContextManager[object]] = nullcontext  # for a reference of its own

    def __init__(
        self, setup: PolicySetup, peft_config: PeftConfig | None, task: str, meta: bool, data: TokenUsage | None = None
    ) -> None:
        self.setup, self.args, self.meta, self._peft_config = setup, setup.args, meta, peft_config
        self.device, self.dtype, self.mesh = setup.device, setup.dtype, setup.mesh
        self.processing_class, self.tokenizer = setup.processing_class, setup.tokenizer
        self.image_tokenizer = setup.image_tokenizer
        self._auto_class = AutoModelForSequenceClassification if task == "SEQ_CLS" else None
        # A model that the user loaded keeps its precision, and sharding casts a model itself.
        self._may_cast = not isinstance(setup.source, nn.Module) and self.mesh.devices is None
        adapter = setup.source.active_peft_config if isinstance(setup.source, PeftModel) else peft_config
        is_prompt_learning = getattr(adapter, "is_prompt_learning", False)
        if is_prompt_learning:
            check_prompt_learning(adapter, self.args, bool(setup.new_tokens))
        self._check_servable(adapter, bool(setup.new_tokens))
        set_seed(self.args.seed % 2**32)
        model = self._load()
        if setup.tries_fp16 and not run_on_main(lambda: self._suits_fp16(model)):
            setup.fall_back_to_fp32()
            self.dtype = setup.dtype
            if setup.options.get("quantization_config") is not None:  # Its layers were made to compute in fp16.
                del model  # Two copies may not fit.
                model = self._load()
        is_requested = isinstance(setup.options.get("quantization_config"), BitsAndBytesConfig)  # even without weights
        if is_requested or getattr(model, "quantization_method", None) == "bitsandbytes":
            report_unquantized_experts(model, self.dtype.itemsize)
        source_dtype = model.get_input_embeddings().weight.dtype
        data = data or TokenUsage()
        self._unseen_tokens = set(self.tokenizer.added_tokens_decoder) if data.is_partial else set()
        self._unseen_tokens.difference_update(data.trained_among(self._unseen_tokens))
        base = AdapterBase.of(model, self._options) if peft_config is not None or isinstance(model, PeftModel) else None
        added = self._fit_embeddings(model, data)
        if base is not None:
            model = self._adapt(model, base, peft_config, task, data, added)
            self._check_servable(model.active_peft_config, bool(added))
        self.model = model
        self._can_unload = base is not None and bool(tuner_layers(model))
        self.pad_token_id = self.tokenizer.pad_token_id if has_row(model, self.tokenizer.pad_token_id) else 0
        self._prepare_for_training()
        self.adapter_summary = None if base is None else self._summarize_adapter(base)
        self.frozen_fingerprint = weights_fingerprint(p for p in model.parameters() if not p.requires_grad)
        trained = trainable_parameters(model)
        if peft_config is not None and not getattr(peft_config, "trainable_token_indices", None):
            # Rows that were added here start as the base's, so they do not change what the reference is.
            trained = {name: weight for name, weight in trained.items() if ".trainable_tokens_delta." not in name}
        self.trained_fingerprint = weights_fingerprint(trained.values())
        self.is_blank_adapter = run_on_main(lambda: is_blank_adapter(model, trained))
        if is_prompt_learning:
            self.is_blank_adapter = peft_config is not None  # As in TRL, a new prompt's reference is the bare base.
        room = min(total_memory(self.device), self.args.memory_budget or math.inf)
        if self._may_cast and isinstance(model, PeftModel):
            others = (p for name, p in model.named_parameters() if "lora_" not in name and "prompt_encoder" not in name)
            cast_weights(others, self.dtype)
        elif self._may_cast and (self.device.type == "cpu" or 16 * model.num_parameters() < room):
            # There is room for fp32 weights, gradients and moments, so the weights are their own master weights.
            cast_weights(model.parameters(), torch.float32)
        self.exporter = Exporter(model, self.processing_class, source_dtype, self.args.dtype, base)
        self.sharded = shard_model(model, self.mesh, self.device, self.dtype, base.changed if base else ())
        self.exporter.sharded = self.sharded if self.sharded.exports_shards else None

    @property
    def _options(self) -> loading.LoadOptions:
        return self.setup.options | ({} if self._auto_class is None else {"num_labels": 1})

    def _load(self) -> Model:
        source, on_disk = self.setup.source, needs_no_layers(self._peft_config)
        return unify_wrappers(load_for_mesh(self.mesh, source, self._options, self._auto_class, self.meta, on_disk))

    def _suits_fp16(self, model: Model) -> bool:
        """Return whether the model's activations leave room in fp16's range for other texts and for training."""
        problem = ""
        if not next(model.parameters()).is_meta:
            try:
                with reading_layers(model):
                    peak = largest_activation(model, probe_ids(model, self.tokenizer))
                if peak > FP16_MAX / 2:
                    problem = f"the model's activations reach {peak:,.0f}, which is too large for fp16"
            except Exception as error:  # A model can refuse to run as it was loaded in any way.
                problem = f"the model cannot be checked for fp16 ({first_line(error)})"
        if problem:
            logger.info(f"This card has no bf16, and {problem}, so the run computes in fp32.")
        else:
            logger.info("This card has no bf16, so the run computes in fp16. For fp32, set bf16=False.")
        return not problem

    def _check_servable(self, adapter: PeftConfig | None, has_new_tokens: bool) -> None:
        if getattr(self.args, "server_url", None) is None:
            return
        if adapter is None and not isinstance(self.setup.source, nn.Module):
            adapter = loading.adapter_config(self.setup.name, self._options)
        if adapter is not None:
            check_servable(adapter, has_new_tokens)

    def _fit_embeddings(self, model: Model, data: TokenUsage) -> range:
        """Give the model a row for every token that the run uses, and return the rows that this adds."""
        tokenizer, rows = self.tokenizer, embedding_rows(model)
        if isinstance(model, PeftModel):
            data.check_fits(model, tokenizer)
        # Some tokenizers have spare tokens without a row, so their size alone is no reason. A reward model pads.
        lacks_pad = self._auto_class is not None and not has_row(model, tokenizer.pad_token_id or 0)
        resizes = bool(self.setup.new_tokens) or lacks_pad or data.first_without_row(model, tokenizer) is not None
        if data.is_partial and len(tokenizer) > rows and not isinstance(model, PeftModel):
            resizes |= len(tokenizer) > self._stored_tokens(loading.model_name(self.setup.source), self._options)
        align_model(model, tokenizer, resizes, sets_eos=self.args.eos_token is not None)
        added = range(rows, embedding_rows(model))
        if added:
            logger.info(f"The embeddings grow from {rows:,} to {added.stop:,} rows, for the tokenizer's new tokens.")
        return added

    def _adapt(
        self, model: Model, base: AdapterBase, config: PeftConfig | None, task: str, data: TokenUsage, added: range
    ) -> PeftModel:
        """Add the adapter unless the model has one, and find what it must train and save beyond its own weights."""
        setup = self.setup
        has_weights = run_on_main(lambda: not next(model.parameters()).is_meta)
        is_pristine = not isinstance(setup.source, nn.Module) and not isinstance(model, PeftModel)
        samples = base.sample(model, is_pristine) if has_weights and is_main_process() else {}
        rows = run_on_main(lambda: self._unlearned_tokens(model, base, data, added)) if has_weights else []
        if config is not None:
            # vLLM cannot serve an adapter that has rows of the embeddings.
            trained_rows = [] if getattr(self.args, "use_vllm", False) else rows
            with reading_targets(config):
                model = add_adapter(model, config, task, bool(setup.new_tokens), trained_rows)
            if samples:
                base.note_subtracted(model)
        check_adapter(model, self.dtype == torch.float32 and self.device.type == "cpu" and world_group().size == 1)
        if has_weights and not learns_prompt(model):  # Loading would overwrite a prompt encoder's input.
            run_on_main(lambda: check_adapter_loads(model))
        base.changed = run_on_main(lambda: base.find_changes(model, samples))
        report_unlearned(model, self.tokenizer, rows)
        return model

    def _unlearned_tokens(self, model: Model, base: AdapterBase, data: TokenUsage, added: range) -> list[int]:
        tokenizer, first_new = self.tokenizer, min(added.start, base.stored_rows or added.start)
        if base.name:  # New tokens may have taken spare rows.
            first_new = min(first_new, self._stored_tokens(base.name, base.options) or len(tokenizer))
        return unlearned_tokens(model, tokenizer, data, range(first_new, len(tokenizer)))

    def _stored_tokens(self, name: str, options: loading.LoadOptions) -> int:
        """Return the size of the tokenizer that came with the model, or 0 if none did."""
        if not self.setup.is_tokenizer_given:
            return len(self.tokenizer)
        with quietly():
            return len((name and loading.try_load_tokenizer(name, options)) or ())

    def report_late_tokens(self, data: TokenUsage) -> None:
        """Warn of tokens that a stream is late to show, if they need rows that the adapter leaves frozen."""
        if self.exporter.base is not None and (tokens := data.trained_among(self._unseen_tokens)):
            self._unseen_tokens.difference_update(tokens)
            self.sharded.reshard()
            report_unlearned(self.model, self.tokenizer, twin_tokens(self.model, tokens))

    def _summarize_adapter(self, base: AdapterBase) -> AdapterSummary:
        settings, config = describe_adapter(self.model), self.model.config
        rank = f" of rank {settings['r']}" if "r" in settings else ""
        others = f", and {settings['also trained']}" if "also trained" in settings else ""
        trained = f"{settings['trainable parameters']} parameters are trainable"
        logger.info(f"Training an adapter{rank} on {settings['targets']}{others}: {trained}.")
        generates = self._auto_class is None
        options = {} if generates else {"num_labels": 1, "pad_token_id": self.tokenizer.pad_token_id}
        if changes := base.config_changes(self.args.model_init_kwargs or {}):
            advice = "Pass the same when you open the base, as the model card does."
            logger.warning(f"An adapter cannot hold the {', '.join(changes)} of model_init_kwargs. {advice}")
            options |= changes
        auto_class = (self._auto_class or loading.auto_class(config)).__name__
        rows = config.get_text_config().vocab_size
        resized_to = None if base.stored_rows in (None, rows) else rows
        return AdapterSummary(base.name, settings, auto_class, options, resized_to, generates)

    def _prepare_for_training(self) -> None:
        model = self.model
        keep_quantized_layout(model)
        if self.args.merge_adapter and not isinstance(model, PeftModel):
            raise InputError(MERGE_NEEDS_ADAPTER)
        if self.args.merge_adapter:
            run_on_main(lambda: check_can_merge(model, "merge_adapter"))
        if self.args.freeze_vision_tower:
            if not (tower := vision_parameters(model)):
                raise InputError("freeze_vision_tower is set, but the model has none.")
            for weight in tower:
                weight.requires_grad_(False)
        if getattr(model, "is_quantized", False) and not isinstance(model, PeftModel):
            raise InputError(QUANTIZED_NEEDS_ADAPTER)
        if not any(weight.requires_grad for weight in model.parameters()):
            raise InputError("The model has no trainable weights. Set is_trainable=True or inference_mode=False.")
        if next(model.parameters()).is_meta and not self.meta and self.mesh.devices is None:
            raise InputError("The model is on the meta device, so it has no weights. Load them, or pass its name.")

    def follow_unloading(self) -> None:
        """If a script has called peft's `merge_and_unload`, save the full model from now on: no adapter is left."""
        if self._can_unload and not tuner_layers(self.model):
            logger.info("The adapter has been unloaded, so the full model is saved.")
            self.model, self.adapter_summary, self._can_unload = self.model.get_base_model(), None, False
            dtype = self.model.get_input_embeddings().weight.dtype
            self.exporter = Exporter(self.model, self.processing_class, dtype, self.args.dtype)

    @property
    def probe_ids(self) -> Tensor:
        """The tokens on which an export is compared with the live model, as [1, tokens]."""
        return probe_ids(self.model, self.tokenizer)

    def check_export(self, folder: Path, sharded_logits: Tensor | None) -> None:
        """Raise an `ExportError` unless the export is the live model. A sharded one gives its logits beforehand."""
        if (base := self.exporter.base) is None:
            check_full_export(
                self.model, folder, self.probe_ids, self.device, sharded_logits, self.dtype, self.exporter.samples
            )
        else:
            check_adapter_export(self.model, base, folder, self.probe_ids, self.device, sharded_logits, self.dtype)

    def export_merged(self, adapter: Path, folder: Path) -> None:
        """Merge the saved adapter into the base as it is stored, not as the run rounded or quantized it."""
        base, config = self.exporter.base, self.model.active_peft_config
        assert base is not None

        def load_base() -> tuple[Model, bool]:
            is_requantized = getattr(self.model, "is_quantized", False) and subtracts_from_base(config)
            if isinstance(self.setup.source, nn.Module) or is_requantized:
                return base.copy(self.model), False
            options = loading.without(loading.base_options(self._options), "quantization_config", "device_map")
            options |= base.options | {"dtype": torch.float32}
            changed = set(map(self.model.get_parameter, base.changed))  # The adapter's file holds these too.
            in_layers = (weight for layer in split_model(self.model).layers for weight in layer.parameters())
            stays_on_disk = needs_no_layers(config) and changed.isdisjoint(in_layers)
            read = load_in_fp32 if stays_on_disk else loading.from_pretrained
            return loading.load_model(base.name, options, self._auto_class, read=read), True

        export_merged(self.model, load_base, adapter, folder, self.processing_class, self.args.dtype, self.probe_ids)

    def cast_to_compute_dtype(self) -> None:
        """Drop the fp32 weights from the device, once the master weights have been copied to host memory."""
        if self._may_cast:
            cast_weights(self.model.parameters(), self.dtype)
