"""The groups in which `--help` lists a command's flags."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from burnish.config.language_model import LanguageModelConfig
from burnish.config.settings import field_types

_FIRST = """
    model_name_or_path teacher_model_name_or_path dataset_name reward_funcs output_dir config use_peft learning_rate
    num_train_epochs max_steps batch_size max_length max_completion_length eval_fraction resume_from_checkpoint
"""
_METHOD, _OTHER = "The method", "Other"
# A flag joins the first group with a pattern that fits. One that fits none is the method's, unless all methods have it.
_GROUPS = {
    "Start here": _FIRST,
    _METHOD: "",
    "The reference model": "ref_model_* sync_ref_model precompute_ref_*",
    "Data": """
        dataset* eval_dataset_* streaming test_split_size columns encoding skip_bad_rows fetch_image_urls chat_template*
        *packing packing_strategy truncation_mode shuffle_* train_sampling_strategy data_seed dataloader_*
        remove_unused_columns
    """,
    "Model": "model_* attn_implementation trust_remote_code eos_token pad_token freeze_vision_tower disable_dropout",
    "Interventions": "interventions steer ablate latents strength",
    "LoRA and quantization": "lora_* use_rslora use_dora merge_adapter load_in_* *bnb_*",
    "Sampling": """
        temperature top_p top_k min_p repetition_penalty suppress_tokens eos_token_id stop_strings generation_kwargs
        max_new_tokens
        num_generations_eval generation_batch_size steps_per_generation dynamic_sampling*
    """,
    "Tools, environments and a judge": "tools tool_* max_tool_* mcp_servers environment_factory judge_*",
    "Sampling ahead": """
        max_staleness weight_sync_steps max_concurrent_rollouts rollout_worker_timeout score_centering
        num_sampler_logprobs
    """,
    "vLLM server": "use_vllm vllm_*",
    "Optimization": """
        per_device_train_batch_size gradient_accumulation_steps lr_* warmup_steps optim optim_* weight_decay adam_*
        max_grad_norm seed neftune_* label_smoothing_factor router_aux_loss_coef
    """,
    "Evaluation": "do_train do_eval eval_* per_device_eval_batch_size *best_model* greater_is_better",
    "Saving": "overwrite_output_dir save_* dtype",
    "Logging": "log_* logging_* num_completions_to_print disable_tqdm report_to run_name project trackio_*",
    "Memory and speed": """
        use_cpu bf16 fp16 tf32 memory_budget micro_batch_tokens token_budget *_checkpointing *_offloading
        torch_compile* torch_empty_cache_steps disabled_fast_paths tune_cpu_allocator
    """,
    "Several processes": "num_processes accelerate_config nproc_per_node fsdp* deepspeed tp_size cp_size ddp_*",
    "The Hub": "push_to_hub hub_*",
    _OTHER: "",
}
_MAX_UNGROUPED = 30


def group_flags(names: Sequence[str]) -> dict[str, list[str]]:
    """Return the names of the flags under each title. A short list stays whole."""
    if len(names) <= _MAX_UNGROUPED:
        return {"Flags": list(names)}
    groups: dict[str, list[str]] = {title: [] for title in _GROUPS}
    for name in names:
        titles = (title for title, text in _GROUPS.items() if any(fnmatchcase(name, word) for word in text.split()))
        groups[next(titles, _OTHER if name in field_types(LanguageModelConfig) else _METHOD)].append(name)
    groups["Start here"].sort(key=_FIRST.split().index)
    return groups
