"""Checking an export against the live model, opened as a user would open it: with plain transformers or peft."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor
from transformers import PreTrainedModel

from burnish.distributed import is_sharded
from burnish.models.adapter_base import AdapterBase
from burnish.models.adapters import merged_layers
from burnish.models.export import ExportError, adapter_folder
from burnish.models.layers_on_disk import reading_targets
from burnish.models.loading import fit_embeddings
from burnish.models.parts import Model
from burnish.models.reopening import StoredWeights, equal_when_rounded, fp32_logits, open_on_disk, quietly
from burnish.utils import InputError, first_line, logger
from burnish.utils.fingerprint import sample_values, values_of
from burnish.utils.hardware import HeapTrimmer
from burnish.utils.modules import override_attributes

# These are relative to the spread of the logits. The second is for models that half precision has rounded differently.
_EXACT, _ROUGH = 1e-3, 0.2


def check_adapter_loads(model: PeftModel) -> None:
    """Refuse, before any training, an adapter with weights that peft would save but not put back in their place."""
    live, loaded, name = model.state_dict(), {}, model.active_adapter
    with quietly(), override_attributes([model], load_state_dict=lambda state, **_: loaded.update(state)):
        saved = get_peft_model_state_dict(model, live, name, save_embedding_layers=False)
        try:
            set_peft_model_state_dict(model, saved, name)
        except TypeError as error:
            problem = f"This peft cannot load an adapter for {model.config.model_type} with this transformers"
            raise InputError(f"{problem}, so upgrade it: {first_line(error)}") from error
    for key, values in live.items():
        is_factor = f".lora_A.{name}." in key or f".lora_B.{name}." in key
        if is_factor and not (key in loaded and torch.equal(values, loaded[key])):
            layer = key.removeprefix("base_model.model.").partition(".lora_")[0]
            raise InputError(f"peft cannot load an adapter on {layer} again. Leave that out of target_modules.")


def check_full_export(
    model: PreTrainedModel, folder: Path, ids: Tensor, device: torch.device, expected: Tensor | None,
    dtype: torch.dtype, samples: Mapping[str, Tensor] | None = None,
) -> None:  # fmt: skip
    """Raise unless the folder opens as `model`. `expected` are its logits if they were computed earlier, in `dtype`.

    `samples` stand for the weights of a sharded model.
    """
    if getattr(model, "is_quantized", False):
        logger.warning("The saved model is not checked, because quantized weights cannot be opened on disk.")
        return
    with ExitStack() as stack:
        try:
            opened, stored = stack.enter_context(open_on_disk(type(model), folder, {"dtype": "auto"}, folder))
        except TypeError as error:
            if type(model).__module__.startswith("transformers"):
                raise
            problem = f"{type(model).__name__} needs more than its folder to open, so the saved model is not checked"
            logger.warning(f"{problem}: {first_line(error)}")
            return
        if not samples:
            _compare(model, opened, stored, ids, device, expected, expected is None or _is_fp32(device, dtype))
            return
        for name, weight in opened.named_parameters():
            if not equal_when_rounded(sample_values(stored(weight)), samples[name]):
                raise ExportError(f"The saved model is not the trained one: when it is opened, {name} differs.")
        # The live model has no whole master weights, so it cannot stand in for those that saving has rounded.
        is_exact = _is_fp32(device, dtype, *(weight.dtype for weight in opened.parameters()))
        assert expected is not None
        check_logits(fp32_logits(opened, ids, device, stored), expected, is_exact)


def check_adapter_export(
    model: PeftModel, base: AdapterBase, folder: Path, ids: Tensor, device: torch.device, expected: Tensor | None,
    dtype: torch.dtype,
) -> None:  # fmt: skip
    """Raise unless the adapter in the folder gives `model` on the stored base."""
    if expected is not None and not base.can_reopen:
        logger.warning("The adapter is not checked, because its base is sharded and not stored anywhere.")
        return
    check = partial(_check_adapter, model, base, folder, ids, device, expected, dtype)
    try:
        check(reads_targets=False)
    except ExportError:
        if isinstance(model.active_peft_config, LoraConfig) or model.active_peft_config.is_prompt_learning:
            raise
        check(reads_targets=True)  # Some other methods decompose the base's weights whenever they are opened.


def _check_adapter(
    model: PeftModel, base: AdapterBase, folder: Path, ids: Tensor, device: torch.device, expected: Tensor | None,
    dtype: torch.dtype, reads_targets: bool,
) -> None:  # fmt: skip
    with ExitStack() as stack:
        try:
            opened, stored, is_stored = stack.enter_context(base.opened(model, folder))
        except Exception as error:  # A script's hooks can hold anything, and not every adapter can be unloaded.
            logger.warning(f"The adapter is not checked, because its base cannot be copied: {first_line(error)}")
            return
        for name in model.base_model.targeted_module_names if reads_targets else ():
            for weight in opened.get_submodule(name).parameters():
                weight.data = stored(weight)
        adapted = open_adapter(opened, model, folder, is_stored)
        merged = merged_layers(model)
        is_exact = (expected is None and not base.subtracted) or _is_fp32(device, dtype, base.dtype)
        converted = [f"{layer}." for layer in base.subtracted]
        if base.subtracted:
            converted += [name for name, _ in model.named_parameters() if ".lora_" in name]
        converted += ["prompt_encoder."]  # What is saved of it is its output.
        _compare(model, adapted, stored, ids, device, expected, is_exact and not merged, [*converted, *merged])


def open_adapter(base: PreTrainedModel, live: PeftModel, folder: Path, is_stored: bool) -> PeftModel:
    """Load the export of `live` onto its stored base, or onto a copy of the live base."""
    folder = adapter_folder(live, folder)
    with quietly():
        config = PeftConfig.from_pretrained(str(folder))
        if not is_stored and hasattr(config, "layer_replication"):  # peft has made these changes to the copy already.
            config.layer_replication, config.init_lora_weights = None, True
        fit_embeddings(base, str(folder), {})
        base.config.get_text_config().pad_token_id = live.config.get_text_config().pad_token_id
        with reading_targets(config):
            return PeftModel.from_pretrained(base, folder, live.active_adapter, config=config, torch_device="cpu")


def check_logits(actual: Tensor, expected: Tensor, is_exact: bool = True) -> None:
    """Raise unless two models give the same logits [1, tokens, vocabulary], or the same reward [1, 1]."""
    if not (actual.isfinite().all() and expected.isfinite().all()):
        raise ExportError("The model cannot be saved, because its output is not finite.")
    if actual.shape != expected.shape:
        raise ExportError(f"The saved model gives {[*actual.shape]} logits, and the trained one {[*expected.shape]}.")
    spread = expected.std(-1).mean() if expected.shape[-1] > 1 else expected.abs().max().clamp(min=1)
    # The median ignores the few tokens that rounding sends to another expert.
    error = (actual - expected).square().mean(-1).sqrt().median()
    if error > (_EXACT if is_exact else _ROUGH) * spread:
        raise ExportError(f"The saved model is not the trained one: when it is opened, its logits are {error:.2g} off.")


def _is_fp32(device: torch.device, *dtypes: torch.dtype) -> bool:
    """An accelerator may compute fp32 products in TF32."""
    return device.type == "cpu" and set(dtypes) == {torch.float32}


def _compare(
    live: Model, opened: Model, stored: StoredWeights, ids: Tensor, device: torch.device, expected: Tensor | None,
    is_exact: bool, converted: Collection[str] = (),
) -> None:  # fmt: skip
    """Compare every weight, and then the logits. Weights that differ only by rounding run with the live values."""
    live_tensors = dict([*live.named_parameters(remove_duplicate=False), *live.named_buffers(remove_duplicate=False)])
    twins, trim_heap = {}, HeapTrimmer()
    for name, tensor in (*opened.named_parameters(remove_duplicate=False), *opened.named_buffers()):
        twin = live_tensors.get(name)
        if twin is None or is_sharded(twin) or ".original_module." in name or name.startswith(tuple(converted)):
            continue
        trim_heap()
        values, is_weight = stored(tensor), isinstance(tensor, torch.nn.Parameter)
        if tensor is twin or equal_when_rounded(values, values_of(twin)):
            twins[tensor] = twin
        elif is_weight:
            raise ExportError(f"The saved model is not the trained one: when it is opened, {name} differs.")
        if is_weight and values.dtype != twin.dtype and not values.isfinite().all():
            raise ExportError(f"The model cannot be saved in {values.dtype}, where {name} is not finite.")
    try:
        expected = fp32_logits(live, ids, device, values_of) if expected is None else expected
    except Exception as error:  # This says nothing about the export: the model may need other inputs, or more memory.
        logger.warning(f"The saved weights are the trained ones, but the logits are not compared: {first_line(error)}")
        return
    actual = fp32_logits(opened, ids, device, lambda each: values_of(twins[each]) if each in twins else stored(each))
    check_logits(actual, expected, is_exact)
