"""What subclasses and scripts written for transformers and TRL expect: no ignored override."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any, TypeVar

from burnish.utils import InputError, suggest

Function = TypeVar("Function", bound=Callable[..., Any])

# Methods that transformers and TRL call during a run and burnish does not, so that an override would be ignored.
TRAINER_METHODS = """
    get_resumed_dataloader _get_dataloader _get_train_sampler _get_eval_sampler
    get_batch_samples _get_num_items_in_batch _prepare_dataset _prepare_input _prepare_inputs _remove_unused_columns
    _set_signature_columns_if_needed _get_collator_with_removed_columns _compute_loss prediction_step evaluation_loop
    _evaluate _maybe_log_save_evaluate _inner_training_loop _run_epoch _prepare_for_training _finalize_training
    _init_training_state set_initial_training_values get_total_train_batch_size autocast_smart_context_manager
    get_optimizer_cls_and_kwargs _get_learning_rate _clip_grad_norm _get_grad_norm _wrap_model _move_model_to_device
    create_accelerator_and_postprocess _build_accelerator_args _determine_best_metric _get_output_dir _save
    _save_checkpoint _save_optimizer_and_scheduler _save_rng_state _load_from_checkpoint _load_best_model
    _load_optimizer_and_scheduler _load_rng_state _load_callback_state _push_from_checkpoint create_model_card
    _reject_skip_prepare_without_labels floating_point_ops num_examples _save_scaler _load_scaler store_flos
"""
LOADER_METHODS = " get_train_dataloader get_eval_dataloader get_test_dataloader "
PREFERENCE_METHODS = """
    _precompute_ref_logps compute_ref_log_probs _compute_kl_logps dpo_loss kto_loss odds_ratio_loss get_batch_logps
    concatenated_forward concatenated_inputs get_batch_loss_metrics tokenize_row build_tokenized_answer store_metrics
    generate_from_model _shift_right
"""
ONLINE_METHODS = """
    _generate _generate_single_turn _generate_and_score_completions _generate_vllm _tokenize_prompts _tool_call_loop
    _calculate_rewards _calculate_rewards_from_functions _get_per_token_logps_and_entropies _get_last_hidden_state
    _log_completion_extra _log_metric _forward
    _move_model_to_vllm _move_model_to_vllm_inner _generate_vllm_server _generate_vllm_colocate _fix_param_name_to_vllm
    _sync_fsdp1_params_to_vllm _sync_fsdp2_params_to_vllm _enable_gradient_checkpointing _get_tool_suffix_ids
    tokenize_row
"""
ASYNC_METHODS = """
    loop_cls _log_step_metrics _streaming_iter _sync_weight _sync_weight_merged _sync_weight_lora _init_lora_sync
"""
# How the trainer calls the methods that it does honor.
_CALLS: dict[str, tuple[int, dict[str, None]]] = {
    "compute_loss": (2, {"num_items_in_batch": None}),
    "training_step": (3, {}),
    "create_optimizer": (0, {}),
    "create_scheduler": (0, {"num_training_steps": None, "optimizer": None}),
    "get_train_dataloader": (0, {}),
    "get_eval_dataloader": (1, {}),
    "evaluate": (0, {}),
    "log": (1, {}),
}
_NEAREST = {
    "_prepare_dataset": "Map the rows first. SFT's skip_prepare_dataset gives them to a data_collator as they are.",
    "_compute_loss": "Override compute_loss.",
    "prediction_step": "Use compute_metrics with preprocess_logits_for_metrics, or override evaluate.",
}
_UNSUPPORTED_ARGUMENTS = {
    "data_collator": "An online trainer builds its own batches.",
    "compute_loss_func": "Only SFTTrainer takes it; override compute_loss.",
    "compute_metrics": "Compute metrics in a callback's on_evaluate.",
    "preprocess_logits_for_metrics": "An online trainer has no compute_metrics.",
    "trial": "Make one trainer for every trial.",
    "model_init": "Pass the model, or its name.",
    "tokenizer": "As in TRL, its name is now processing_class.",
    **dict.fromkeys(("tools", "environment_factory"), "GRPOTrainer, AsyncGRPOTrainer and RLOOTrainer take it."),
    "rollout_func": "GRPOTrainer and RLOOTrainer take it, since it samples with the weights that are being trained.",
}


def is_overridden(trainer: object, name: str) -> bool:
    """Return whether a method comes from outside burnish: from a subclass, a mixin, or an assignment."""
    method = inspect.getattr_static(trainer, name, None)
    if method is None:
        return False
    code = getattr(getattr(method, "__func__", method), "__globals__", {})  # `functools.wraps` copies `__module__`.
    module = code.get("__name__", "")
    return not module.startswith("burnish.") or module == "burnish.extras.profiling"  # It wraps only users' methods.


def check_overrides(trainer: object, unsupported: Collection[str]) -> None:
    """Refuse an override that would never be called, or that cannot take the arguments it would get."""
    owner, honored = type(trainer).__name__, [name for name in _CALLS if name not in unsupported]
    for name in unsupported:
        if callable(getattr(trainer, name, None)) and is_overridden(trainer, name):
            problem = f"{owner} overrides {name}, which this burnish trainer never calls"
            advice = _NEAREST.get(name, f"Overrides that can take effect are {', '.join(honored)}.")
            raise InputError(f"{problem}. {advice}")
    for name, (positional, keywords) in _CALLS.items():
        if is_overridden(trainer, name):
            try:
                inspect.signature(getattr(trainer, name)).bind(*range(positional), **keywords)
            except TypeError as error:
                problem = f"{owner}.{name} must have the signature that it has in transformers"
                raise InputError(f"{problem}: {error}.") from None


def check_arguments(trainer: object, arguments: Mapping[str, object]) -> None:
    """Refuse constructor arguments that are unknown, or that TRL has and burnish does not support."""
    for name, value in arguments.items():
        if name not in _UNSUPPORTED_ARGUMENTS:
            known = (name for cls in type(trainer).__mro__ for name in inspect.signature(cls.__init__).parameters)  # type: ignore[misc]
            raise InputError(f"{type(trainer).__name__} has no argument {name!r}.{suggest(name, set(known))}")
        if value is not None:
            raise InputError(f"burnish does not support {name} here. {_UNSUPPORTED_ARGUMENTS[name]}")


def setting(field: str, is_fixed: bool = False, default: Callable[[Any], object] = lambda args: None) -> Any:
    """Return a property for a field of `args` that TRL copies to its trainer, where subclasses read and set it."""

    def read(trainer: Any) -> object:
        return default(trainer.args) if (value := getattr(trainer.args, field)) is None else value

    def assign(trainer: Any, value: object) -> None:
        if hasattr(trainer, "args"):  # TRL's constructor would overwrite an earlier value too.
            if is_fixed and value != read(trainer):
                raise InputError(f"{field} cannot change once the trainer is made. Set it in the config.")
            setattr(trainer.args, field, value)

    return property(read, assign)


def accept_ignore_keys(evaluate: Function) -> Function:
    """Let `evaluate` also take transformers' `ignore_keys` as its second argument. Only logits are ever gathered."""

    @wraps(evaluate)
    def wrapper(*args: Any, ignore_keys: object = None, **kwargs: Any) -> Any:
        if len(args) > 2 and not isinstance(args[2], str):
            args = args[:2] + args[3:]
        return evaluate(*args, **kwargs)

    return wrapper  # type: ignore[return-value]
