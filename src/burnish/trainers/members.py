"""The members of transformers' and TRL's trainers that only repeat a setting, and those that burnish leaves out."""

from collections.abc import Mapping

from burnish.config.training import TrainingConfig
from burnish.utils import logger

# TRL copies these fields of the config to its trainers, some under another name.
_SAME_NAMES = """
    chat_template_kwargs completion_only_loss entropy_coef f_alpha_divergence_coef f_divergence_type
    generate_during_eval generation_kwargs importance_sampling_level label_names ld_alpha log_completions log_multimodal
    log_unique_prompts loss_type mask_truncated_completions max_completion_length max_length
    max_tool_calling_iterations min_p multi_objective_aggregation neftune_noise_alpha normalize_advantages
    num_completions_to_print num_generations_eval num_iterations off_policy_mask_threshold padding_free
    repetition_penalty reward_clip_range scale_rewards shuffle_dataset top_entropy_quantile top_k top_p
    use_adaptive_entropy use_transformers_continuous_batching use_vllm use_weighting vllm_gpu_memory_utilization
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_correction
    vllm_importance_sampling_mode vllm_mode vllm_model_impl vllm_tensor_parallel_size
"""
_SETTINGS = {name: name for name in _SAME_NAMES.split()} | {"precompute_ref_logps": "precompute_ref_log_probs"}
_SETTINGS["_train_batch_size"] = "per_device_train_batch_size"  # Overrides of the data loader read it.

_BY_REASON = {
    "burnish has its own loop": """
        evaluation_loop prediction_step get_batch_samples get_resumed_dataloader set_initial_training_values
        create_accelerator_and_postprocess can_return_loss gather_function label_smoother place_model_on_device
        maybe_activation_offload_context stats store_metrics
    """,
    "Build the optimizer in `create_optimizer`": "get_optimizer_cls_and_kwargs",
    "Make one trainer for every trial": "hyperparameter_search hp_name hp_search_backend model_init call_model_init",
    "Runs count tokens, in `state.num_input_tokens_seen`": "current_flos floating_point_ops store_flos",
    "Models are split by `fsdp`, `tp_size` and `cp_size`": """
        deepspeed get_sp_size is_model_parallel is_distributed_loading_by_transformers is_fsdp_xla_enabled
        is_fsdp_xla_v1_enabled is_fsdp_xla_v2_enabled
    """,
    "A run or `push_to_hub` creates the repository": "init_hf_repo",
    "The formula is in `loss_terms`, and `compute_loss` can be overridden": """
        compute_ref_log_probs calculate_KL concatenated_forward concatenated_inputs get_batch_logps
        get_batch_loss_metrics odds_ratio_loss aux_loss_coef
    """,
    "Rows are tokenized and packed before training, with the template of `processing_class`": """
        tokenize_row build_tokenized_answer chat_template pad_to_multiple_of padding_value use_dpo_data_collator
        is_encoder_decoder is_vision_model image_token image_token_id vision_start_token_id vision_end_token_id
    """,
    "The sampler takes its settings from `args`": """
        generation_config continuous_batching_config eos_token_ids generate_from_model
    """,
}
LEFT_OUT = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}


def copied_setting(name: str, args: TrainingConfig | None) -> str | None:
    """Return the field of `args` that TRL's trainer has as the attribute `name`, if there is one."""
    field = _SETTINGS.get(name)
    return field if field and hasattr(args, field) else None


def warn_of_assigned_settings(attributes: Mapping[str, object], args: TrainingConfig) -> None:
    """Warn of each trainer attribute that TRL would read as a setting. A subclass may have its own use for it."""
    for name, value in attributes.items():
        if (field := copied_setting(name, args)) and repr(value) != repr(getattr(args, field)):
            logger.warning(f"burnish does not read trainer.{name}. To change the run, set {field} in the config.")
