"""Writing a trained model in the form that `from_pretrained` opens."""

import json
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from burnish.models.loading import without_progress_bars
from burnish.utils.fingerprint import sample_values
from burnish.utils.hardware import dtype_name
from burnish.utils.logging import get_logger

logger = get_logger(__name__)
_SHARD_SIZE = "2GB"  # what the host must hold of a model that lies on an accelerator
_TOLERATED_ROUNDING = 0.1  # of the size of the update


class Exporter:
    """Remembers how the model began, to tell whether its first precision would round the training away."""

    def __init__(self, model: Any, tokenizer: Any, source_dtype: torch.dtype, asked: str | None) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._source_dtype, self._asked = source_dtype, asked
        self._start = self._sample()

    def export(self, folder: Path, exact: bool) -> None:
        dtype = torch.float32 if exact else self._dtype()
        model = self._model
        is_adapter = isinstance(model, PeftModel)
        cast: dict[int, Tensor] = {}  # by parameter, so that tied weights stay tied
        for weight in model.parameters():
            if weight.is_floating_point() and (weight.requires_grad or not (exact or is_adapter)):
                cast[id(weight)] = weight.detach().to(dtype)
        state = {name: cast.get(id(each), each.detach()) for name, each in model.state_dict(keep_vars=True).items()}
        self._write(folder, state, dtype)
        if is_adapter and not exact and model.active_peft_config.task_type == "SEQ_CLS":
            logger.info(
                f"Open this adapter with num_labels=1 and pad_token_id={model.config.get_text_config().pad_token_id}."
            )

    @property
    def is_tied(self) -> bool:
        return self._model.get_output_embeddings().weight is self._model.get_input_embeddings().weight

    def export_for_serving(self, folder: Path, blank_head: bool) -> None:
        """The weights as they compute now, with a head of its own: vLLM cannot reload a tied one."""
        model, state = self._model, self._model.state_dict()
        dtype = model.get_input_embeddings().weight.dtype
        if isinstance(model, PeftModel) or not self.is_tied:
            self._write(folder, state, dtype)
            return
        head = next(f"{name}.weight" for name, each in model.named_modules() if each is model.get_output_embeddings())
        state[head] = torch.zeros_like(state[head]) if blank_head else state[head].clone()
        self._write(folder, state, dtype)
        _correct_config(folder, "tie_word_embeddings", False)

    def _write(self, folder: Path, state: dict[str, Tensor], dtype: torch.dtype) -> None:
        model = self._model
        with without_progress_bars():
            if isinstance(model, PeftModel):
                options = {"selected_adapters": [model.active_adapter], "save_embedding_layers": _is_resized(model)}
                model.save_pretrained(folder, state_dict=state, **options)
                (folder / "README.md").unlink(missing_ok=True)
            else:
                model.save_pretrained(folder, state_dict=state, max_shard_size=_SHARD_SIZE)
                _correct_config(folder, "dtype", dtype_name(dtype))
        self._tokenizer.save_pretrained(folder)

    def _dtype(self) -> torch.dtype:
        if self._asked is None and isinstance(self._model, PeftModel):
            return torch.float32
        dtype, now = self._source_dtype if self._asked is None else getattr(torch, self._asked), self._sample()
        if (now.to(dtype).float() - now).norm() <= _TOLERATED_ROUNDING * (now - self._start).norm():
            return dtype
        name = dtype_name(dtype)
        if self._asked is not None:
            logger.info(
                f"Saving in {name}, as dtype asks. That rounds away much of the training; float32 would keep it."
            )
            return dtype
        logger.info(f"Saving in float32, because {name} would round away much of the training. dtype overrides this.")
        return torch.float32

    def _sample(self) -> Tensor:
        return torch.cat([sample_values(each) for each in self._model.parameters() if each.requires_grad])


def _is_resized(model: Any) -> bool:
    """Whether frozen embeddings differ in size from the base's. peft's own check would ask the Hub."""
    table = model.get_input_embeddings().weight
    try:
        stored = type(model.config).from_pretrained(model.config._name_or_path, local_files_only=True)
    except (OSError, ValueError):  # it was built in memory
        return False
    return not table.requires_grad and len(table) != stored.get_text_config().vocab_size


def _correct_config(folder: Path, name: str, value: Any) -> None:
    """transformers describes the live model, not the weights that it was given."""
    path = folder / "config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    for part in (config, *config.values()):
        if part is config or (isinstance(part, dict) and name in part):
            part[name] = value
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
