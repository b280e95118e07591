"""Refusing, before any weights load, the settings that a model's config already rules out."""

from contextlib import suppress

from torch import nn
from transformers import AutoConfig, PretrainedConfig
from transformers.utils import find_adapter_config_file

from burnish.models.loading import LOADING_ERRORS, hub_options
from burnish.models.policy_setup import PolicySetup
from burnish.utils import InputError

# A loaded model is refused in the same words.
NO_ROUTER_LOSS = "router_aux_loss_coef is set, but this is not a Mixture-of-Experts model with that loss."
QUANTIZED_NEEDS_ADAPTER = "A quantized model cannot be trained in full. Give a peft_config (--use_peft)."
MERGE_NEEDS_ADAPTER = "merge_adapter needs an adapter. Give a peft_config (--use_peft)."
_STAY_QUANTIZED = ("bitsandbytes", "gptq", "awq")  # transformers may load other kinds as plain weights.


def check_model_config(setup: PolicySetup, adds_adapter: bool) -> None:
    """What only the loaded model can tell is checked once it is there."""
    args = setup.args
    if (adds_adapter and not args.router_aux_loss_coef) or (config := _read_config(setup)) is None:
        return
    if args.router_aux_loss_coef and not hasattr(config.get_text_config(), "output_router_logits"):
        raise InputError(NO_ROUTER_LOSS)
    if adds_adapter:
        return
    quantization = setup.options.get("quantization_config") or getattr(config, "quantization_config", None) or {}
    settings = quantization if isinstance(quantization, dict) else vars(quantization)
    if settings.get("quant_method") in _STAY_QUANTIZED:
        raise InputError(QUANTIZED_NEEDS_ADAPTER)
    if args.merge_adapter:
        raise InputError(MERGE_NEEDS_ADAPTER)


def _read_config(setup: PolicySetup) -> PretrainedConfig | None:
    """Return None for a loaded model, an adapter's folder, or a name that loading will refuse with its reason."""
    options, trusts = hub_options(setup.options), setup.options["trust_remote_code"]
    with suppress(*LOADING_ERRORS):
        if not isinstance(setup.source, nn.Module) and find_adapter_config_file(setup.name, **options) is None:
            return AutoConfig.from_pretrained(setup.name, trust_remote_code=trusts, **options)
    return None
