"""Saving a trained model in the form that `from_pretrained` opens."""

import json
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig

from burnish.data.tokenization import ProcessingClass
from burnish.distributed import ShardedModel, TensorShard
from burnish.models.adapter_base import AdapterBase
from burnish.models.adapters import has_tied_head, subtracts_from_base, token_layers
from burnish.models.layers_on_disk import is_on_disk
from burnish.models.loading import without_progress_bars
from burnish.models.parts import Model, module_name
from burnish.models.placement import can_cast
from burnish.models.sharded_export import Entry, sample_weights, write_weights
from burnish.utils import RunError, logger
from burnish.utils.fingerprint import sample_values
from burnish.utils.hardware import dtype_name
from burnish.utils.modules import eval_mode, override_attributes, trainable_parameters

_SHARD_SIZE = "2GB"  # The host holds this much at once of a model that is on an accelerator.
_TOLERATED_ROUNDING = 0.1  # relative to the norm of the change that training made


class ExportError(RunError):
    """An export is not the model that was trained."""


class MergeError(RunError):
    """An adapter was exported, but could not be merged into its base."""


class Exporter:
    """Saves a model. It samples the initial weights, to tell whether their dtype would round the training away."""

    def __init__(
        self, model: Model, tokenizer: ProcessingClass, source_dtype: torch.dtype, dtype: str | None,
        base: AdapterBase | None = None, samples_before: Mapping[str, Tensor] | None = None,
    ) -> None:  # fmt: skip
        """`samples_before` stand for the initial weights of a model that has changed already."""
        self._model, self._tokenizer, self.base = model, tokenizer, base
        self._source_dtype, self._requested_dtype = source_dtype, dtype
        self.sharded: ShardedModel | None = None  # It is set if the main process lacks the whole weights.
        self.samples: dict[str, Tensor] = {}  # of those weights, from `sample_shards`
        self._initial_sample = self._sample_weights(samples_before)

    def export(self, folder: Path, exact: bool) -> None:
        """Save the model and its tokenizer. `exact` writes the trained weights in fp32, as a checkpoint needs them."""
        dtype = torch.float32 if exact else self._choose_dtype()
        model = self._model
        is_adapter = isinstance(model, PeftModel)
        # transformers opens these in fp32 whatever the model's dtype. Most are routers, which rounding would upset.
        in_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        dtypes = {
            name: torch.float32 if any(map(name.__contains__, in_fp32)) else dtype
            for name, weight in model.named_parameters()
            if can_cast(weight) and (weight.requires_grad or not (exact or is_adapter))
        }
        if self.sharded is not None or any(map(is_on_disk, model.parameters())):
            self._write_shards(folder, [Entry(name, name, dtypes.get(name)) for name in self._stored_names()], dtype)
        else:  # It is keyed by parameter, so that tied weights stay tied.
            cast = {
                id(weight): weight.detach().to(dtypes[name])
                for name, weight in model.named_parameters()
                if name in dtypes
            }
            state = {
                key: cast.get(id(value), value.detach()) for key, value in model.state_dict(keep_vars=True).items()
            }
            self._write(folder, state, dtype)
        if is_adapter and not exact and model.active_peft_config.task_type == "SEQ_CLS":
            pad_token_id = model.config.get_text_config().pad_token_id
            logger.info(f"Open this adapter with num_labels=1 and pad_token_id={pad_token_id}.")

    def sample_shards(self) -> str:
        """Renew `samples`, and return the name of a trained weight that is not finite, or ""."""
        assert self.sharded is not None
        self.samples, not_finite = self.sharded.call_on_all(sample_weights)
        return not_finite

    def write_trained_shards(self, file: Path) -> None:
        """Write the trained weights of a sharded model as they are."""
        assert self.sharded is not None
        entries = [Entry(name, name, None) for name in trainable_parameters(self._model)]
        self.sharded.call_on_all(write_weights, file.parent, entries, file.stem)

    def export_settings(self, folder: Path) -> None:
        """Save the tokenizer and the configs."""
        self._tokenizer.save_pretrained(folder)
        if (generation := getattr(self._model, "generation_config", None)) is not None:
            generation.to_json_file(folder / "generation_config.json")
        if self.base is None and not (folder / "config.json").exists():
            self._model.config.save_pretrained(folder)

    def export_for_serving(self, folder: Path, blank_head: bool) -> None:
        """Save the current weights, untied because vLLM cannot reload a tied head. `blank_head` zeroes that copy."""
        model, state = self._model, self._model.state_dict()
        dtype = model.get_input_embeddings().weight.dtype
        is_tied = not isinstance(model, PeftModel) and has_tied_head(model)
        embeddings, *heads = (f"{module_name(model, layer)}.weight" for layer in token_layers(model))
        if self.sharded is not None:
            copies = [Entry(head, embeddings, None, blank_head) for head in heads if is_tied]
            self._write_shards(folder, [*(Entry(name, name, None) for name in self._stored_names()), *copies], dtype)
        else:
            copy = torch.zeros_like if blank_head else torch.clone
            self._write(folder, state | {head: copy(state[head]) for head in heads if is_tied}, dtype)
        if is_tied:
            _patch_config(folder, "tie_word_embeddings", False)

    def _stored_names(self) -> list[str]:
        """Return the names in the state dict, without the further ones of a tied weight."""
        model, ignored = self._model, self._model._keys_to_ignore_on_save or ()
        first_names: dict[int, str] = {}
        for name, value in model.state_dict(keep_vars=True).items():
            first_names.setdefault(id(value), name)
        return [name for name in first_names.values() if name not in ignored]

    def _write_shards(self, folder: Path, entries: list[Entry], dtype: torch.dtype) -> None:
        self._write(folder, {}, dtype)
        (folder / "model.safetensors").unlink(missing_ok=True)
        if self.sharded is not None:
            self.sharded.call_on_all(write_weights, folder, entries, "model")
        else:
            weights = {name: TensorShard(weight) for name, weight in self._model.state_dict(keep_vars=True).items()}
            write_weights(self._model, weights, folder, entries, "model", is_alone=True)

    def _write(self, folder: Path, state: dict[str, Tensor], dtype: torch.dtype) -> None:
        model = self._model
        _move_generation_settings(model)
        if self.base is not None:
            _write_adapter(model, self.base, folder, state)
        else:
            # transformers refuses to save generation settings that it loads with a warning, so they go separately.
            plain = {"generation_config": GenerationConfig(), "_hf_peft_config_loaded": False}
            with without_progress_bars(), override_attributes([model], **plain):
                model.save_pretrained(folder, state_dict=state, max_shard_size=_SHARD_SIZE)
            _patch_config(folder, "dtype", dtype_name(dtype))
            if len(token_layers(model)) == 2 and not has_tied_head(model):
                _patch_config(folder, "tie_word_embeddings", False)
        self.export_settings(folder)

    def _choose_dtype(self) -> torch.dtype:
        requested = self._requested_dtype
        if requested is None and isinstance(self._model, PeftModel):
            return torch.float32
        dtype = self._source_dtype if requested is None else getattr(torch, requested)
        sample = self._sample_weights()
        if (sample.to(dtype).float() - sample).norm() <= _TOLERATED_ROUNDING * (sample - self._initial_sample).norm():
            return dtype
        name = dtype_name(dtype)
        if requested is not None:
            consequence = "That rounds away much of the training; float32 would keep it."
            logger.warning(f"Saving in {name}, as dtype asks. {consequence}")
            return dtype
        advice = f"To save in {name} all the same, set dtype={name!r}."
        logger.info(f"Saving in float32, because {name} would round away much of the training. {advice}")
        return torch.float32

    def _sample_weights(self, known: Mapping[str, Tensor] | None = None) -> Tensor:
        if self.sharded is not None and not self.samples:
            self.sample_shards()
        trained = trainable_parameters(self._model)
        known = known or (self.samples if self.sharded else {})
        samples = [known[name] if name in known else sample_values(weight) for name, weight in trained.items()]
        return torch.cat(samples or [torch.zeros(0)])


def adapter_folder(model: PeftModel, folder: Path) -> Path:
    """Return where peft saves the model's adapter inside `folder`."""
    return folder if model.active_adapter == "default" else folder / model.active_adapter


def _write_adapter(model: PeftModel, base: AdapterBase, folder: Path, state: dict[str, Tensor]) -> None:
    """Save an adapter that gives the live model on the stored base. peft also loads weights of the base from it."""
    name, config = model.active_adapter, deepcopy(model.active_peft_config)
    options = {"state_dict": state, "save_embedding_layers": False}
    with eval_mode(model):  # A prompt encoder may have dropout.
        model.save_pretrained(folder, selected_adapters=[name], **options)
    (folder / "README.md").unlink(missing_ok=True)
    saved = set(map(id, get_peft_model_state_dict(model, adapter_name=name, **options).values()))
    unfrozen = [key for key in trainable_parameters(model) if id(state[key]) not in saved]
    unfrozen = [key for key in unfrozen if not key.startswith("prompt_encoder.")]  # peft saves the encoder's output.
    if not (unfrozen or base.changed or base.subtracted):
        return
    file = adapter_folder(model, folder) / "adapter_model.safetensors"
    tensors = {key: values.clone() for key, values in load_file(file).items()}
    if base.subtracted:
        _add_subtracted(tensors, base.subtracted)
        factor = 2**0.5 if config.use_rslora else 2  # This keeps the scale at twice the rank.
        config.r, config.lora_alpha = 2 * config.r, factor * config.lora_alpha
        config.rank_pattern = {key: 2 * rank for key, rank in config.rank_pattern.items()}
        config.alpha_pattern = {key: factor * alpha for key, alpha in config.alpha_pattern.items()}
    if subtracts_from_base(config) and (base.subtracted or base.can_reopen):
        config.init_lora_weights, config.inference_mode = True, True  # Or peft would change the base again.
        config.save_pretrained(file.parent)
    tensors |= {key: state[key].cpu().contiguous() for key in (*unfrozen, *base.changed)}
    save_file(tensors, file, {"format": "pt"})


def _add_subtracted(tensors: dict[str, Tensor], subtracted: dict[str, tuple[Tensor, Tensor]]) -> None:
    """Turn B A into B A - B0 A0, which is a plain LoRA of twice the rank."""
    for layer in [key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")]:
        first, second = tensors[f"{layer}.lora_A.weight"], tensors[f"{layer}.lora_B.weight"]
        first_lost, second_lost = subtracted.get(layer, (torch.zeros_like(first), torch.zeros_like(second)))
        tensors[f"{layer}.lora_A.weight"] = torch.cat([first, first_lost.to(first)])
        tensors[f"{layer}.lora_B.weight"] = torch.cat([second, -second_lost.to(second)], dim=1)


def _move_generation_settings(model: Model) -> None:
    """Older scripts set these on `config`, which transformers then refuses to save."""
    for name, value in model.config._get_generation_parameters().items():
        vars(model.config).pop(name, None)
        if (generation := getattr(model, "generation_config", None)) is not None:
            setattr(generation, name, value)


def _patch_config(folder: Path, name: str, value: str | bool) -> None:
    """Correct a field of config.json, which describes the live model and not the state dict that was saved."""
    path = folder / "config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    for section in (config, *config.values()):
        if section is config or (isinstance(section, dict) and name in section):
            section[name] = value
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
