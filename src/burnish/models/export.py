"""Saving a trained model in the form that `from_pretrained` opens."""

import json
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor

from burnish.data.tokenization import ProcessingClass
from burnish.models.loading import Model, without_progress_bars
from burnish.utils import logger
from burnish.utils.fingerprint import sample_values
from burnish.utils.hardware import dtype_name

_SHARD_SIZE = "2GB"  # The host holds this much at once of a model that is on an accelerator.
_TOLERATED_ROUNDING = 0.1  # relative to the norm of the change that training made


class Exporter:
    """Saves a model. It samples the initial weights, to tell whether their dtype would round the training away."""

    def __init__(self, model: Model, tokenizer: ProcessingClass, source_dtype: torch.dtype, dtype: str | None) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._source_dtype, self._requested_dtype = source_dtype, dtype
        self._initial_sample = self._sample_weights()

    def export(self, folder: Path, exact: bool) -> None:
        """Save the model and its tokenizer. `exact` writes the trained weights in fp32, as a checkpoint needs them."""
        dtype = torch.float32 if exact else self._choose_dtype()
        model = self._model
        is_adapter = isinstance(model, PeftModel)
        cast: dict[int, Tensor] = {}  # It is keyed by parameter, so that tied weights stay tied.
        for weight in model.parameters():
            if weight.is_floating_point() and (weight.requires_grad or not (exact or is_adapter)):
                cast[id(weight)] = weight.detach().to(dtype)
        state = {name: cast.get(id(value), value.detach()) for name, value in model.state_dict(keep_vars=True).items()}
        self._write(folder, state, dtype)
        if is_adapter and not exact and model.active_peft_config.task_type == "SEQ_CLS":
            pad_token_id = model.config.get_text_config().pad_token_id
            logger.info(f"Open this adapter with num_labels=1 and pad_token_id={pad_token_id}.")

    @property
    def is_tied(self) -> bool:
        """Return whether the LM head and the input embeddings share their weight."""
        return self._model.get_output_embeddings().weight is self._model.get_input_embeddings().weight

    def export_for_serving(self, folder: Path, blank_head: bool) -> None:
        """Save the current weights, untied because vLLM cannot reload a tied head. `blank_head` zeroes that copy."""
        model, state = self._model, self._model.state_dict()
        dtype = model.get_input_embeddings().weight.dtype
        if isinstance(model, PeftModel) or not self.is_tied:
            self._write(folder, state, dtype)
            return
        head = next(f"{name}.weight" for name, layer in model.named_modules() if layer is model.get_output_embeddings())
        state[head] = torch.zeros_like(state[head]) if blank_head else state[head].clone()
        self._write(folder, state, dtype)
        _patch_config(folder, "tie_word_embeddings", False)

    def _write(self, folder: Path, state: dict[str, Tensor], dtype: torch.dtype) -> None:
        model = self._model
        with without_progress_bars():
            if isinstance(model, PeftModel):
                options = {"selected_adapters": [model.active_adapter], "save_embedding_layers": _is_resized(model)}
                model.save_pretrained(folder, state_dict=state, **options)
                (folder / "README.md").unlink(missing_ok=True)
            else:
                model.save_pretrained(folder, state_dict=state, max_shard_size=_SHARD_SIZE)
                _patch_config(folder, "dtype", dtype_name(dtype))
        self._tokenizer.save_pretrained(folder)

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
        logger.info(f"Saving in float32, because {name} would round away much of the training. dtype overrides this.")
        return torch.float32

    def _sample_weights(self) -> Tensor:
        return torch.cat([sample_values(weight) for weight in self._model.parameters() if weight.requires_grad])


def _is_resized(model: PeftModel) -> bool:
    """Return whether frozen embeddings differ in size from the base model's. peft's own check would ask the Hub."""
    embeddings = model.get_input_embeddings().weight
    try:
        stored = type(model.config).from_pretrained(model.config._name_or_path, local_files_only=True)
    except (OSError, ValueError):  # The model was built in memory.
        return False
    return not embeddings.requires_grad and len(embeddings) != stored.get_text_config().vocab_size


def _patch_config(folder: Path, name: str, value: str | bool) -> None:
    """Correct a field of config.json, which describes the live model and not the state dict that was saved."""
    path = folder / "config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    for section in (config, *config.values()):
        if section is config or (isinstance(section, dict) and name in section):
            section[name] = value
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
