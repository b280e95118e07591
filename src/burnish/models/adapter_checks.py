"""Refusing the adapters that a run could not train as peft runs them, or that a server could not load."""

from peft import PeftConfig, PeftModel, PeftType
from peft.utils.other import AuxiliaryTrainingWrapper, TrainableTokensWrapper

from burnish.config.language_model import LanguageModelConfig
from burnish.utils import InputError, logger

_UNSERVABLE_SETTINGS = (
    "use_dora", "modules_to_save", "trainable_token_indices", "lora_bias", "layer_replication", "use_bdlora",
    "use_qalora",
)  # fmt: skip


def check_prompt_learning(config: PeftConfig, args: LanguageModelConfig, has_new_tokens: bool) -> None:
    """Refuse what cannot go with virtual tokens."""
    if config.peft_type not in (PeftType.PROMPT_TUNING, PeftType.P_TUNING, PeftType.PREFIX_TUNING):
        raise InputError(f"{type(config).__name__} is not supported. Use prompt tuning, p-tuning or prefix tuning.")
    if not config.num_virtual_tokens or config.num_virtual_tokens < 1:
        raise InputError(f"num_virtual_tokens cannot be {config.num_virtual_tokens}: it should be at least 1.")
    conflicts = {
        "merge_adapter": args.merge_adapter,
        "use_vllm": getattr(args, "server_url", None),
        "fsdp, tp_size or cp_size": args.fsdp or args.tp_size > 1 or args.cp_size > 1,
        "a chat template that adds tokens": has_new_tokens,
    }
    for name in filter(conflicts.get, conflicts):
        raise InputError(f"Prompt learning does not work with {name}. Leave that out, or use LoRA.")


def check_servable(config: PeftConfig, has_new_tokens: bool) -> None:
    """Refuse an adapter that a vLLM server cannot load."""
    advice = "Leave that out, train the full model, or sample without use_vllm."
    if config.peft_type != PeftType.LORA:
        raise InputError(f"vLLM serves only LoRA adapters, not {type(config).__name__}. {advice}")
    conflicts = {name: getattr(config, name, None) for name in _UNSERVABLE_SETTINGS} | {
        f"bias={config.bias!r}": config.bias != "none",
        "init_lora_weights='loftq'": config.init_lora_weights == "loftq",
        "new tokens, for which it would hold the embeddings": has_new_tokens,
    }
    for name in filter(conflicts.get, conflicts):
        raise InputError(f"vLLM cannot serve an adapter with {name}. {advice}")


def check_adapter(model: PeftModel, keeps_storage: bool) -> None:
    """Refuse an adapter that would not be trained as peft runs it. `keeps_storage` if no weight is cast or moved."""
    config = model.active_peft_config
    if getattr(config, "alora_invocation_tokens", None):  # It needs offsets in padded rows.
        raise InputError("alora_invocation_tokens is not supported. Leave it out to train a plain LoRA.")
    for name in filter(vars(config).get, ("kasa_config", "monteclora_config")):
        logger.warning(f"The regularizers of {name} are not part of the loss, unless compute_loss adds them.")
    if getattr(config, "target_modules_to_tie", None) and not keeps_storage:
        problem = "ensure_weight_tying ties LoRA on the embeddings and the head only in fp32 in one process on a CPU"
        raise InputError(f"{problem}. Leave it out and target both, or put the embeddings in modules_to_save.")
    for layer in model.modules():
        if isinstance(layer, TrainableTokensWrapper) and isinstance(layer.original_module, AuxiliaryTrainingWrapper):
            raise InputError("trainable_token_indices also covers a tied head, so leave that out of modules_to_save.")
    text = model.config.get_text_config()
    if (
        getattr(config, "layer_replication", None)
        and 0 < len(getattr(text, "layer_types", ())) < text.num_hidden_layers
    ):
        raise InputError("layer_replication cannot add layers to a model whose config has layer_types.")
