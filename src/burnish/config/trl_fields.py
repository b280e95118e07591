"""TRL's fields that burnish does not act on. Those that would change the result are refused unless at their default."""

from typing import NamedTuple

from burnish.utils import InputError


class TRLOnlyField(NamedTuple):
    """A field of TRL's that burnish does not act on: its default, and what happens if it is set."""

    default: object
    advice: str | None = None  # What to do instead, or None if any value is harmless.
    harmless_keys: tuple[str, ...] = ()  # Of a value that holds settings itself.
    note: str | None = None  # What a run says if the field is set, because a user may count on its effect.

    def changed_part(self, value: object) -> object:
        """Return the value without its harmless keys, or None if what is left is the default."""
        if self.harmless_keys and isinstance(settings := getattr(value, "__dict__", value), dict):
            return {key: item for key, item in settings.items() if item and key not in self.harmless_keys} or None
        return None if value == self.default or not (value or self.default) else value

    def check(self, name: str, value: object) -> None:
        """Raise if this value would change the result in TRL."""
        if self.advice is not None and (value := self.changed_part(value)) is not None:
            raise InputError(f"burnish does not support {name}={value!r}. {self.advice}")


def harmless(**defaults: object) -> dict[str, TRLOnlyField]:
    """Declare fields that accept any value, because they cannot change the result."""
    return {name: TRLOnlyField(default) for name, default in defaults.items()}


def noted(note: str, *harmless_keys: str, **defaults: object) -> dict[str, TRLOnlyField]:
    """Declare harmless fields that would change time, memory or precision in TRL."""
    return {name: TRLOnlyField(default, None, harmless_keys, note) for name, default in defaults.items()}


def refused(advice: str, **defaults: object) -> dict[str, TRLOnlyField]:
    """Declare fields that accept only their default."""
    return {name: TRLOnlyField(default, advice) for name, default in defaults.items()}


_NOT_FOR_SAES = "It is for the methods that train a language model."
_RECOMPUTING = "Use activation_offloading and memory_budget."
_RECOMPUTING_KEYS = ("use_reentrant", "preserve_rng_state", "selective")
_LOADER_KEYS = ("dispatch_batches", "even_batches", "use_seedable_sampler", "non_blocking")
TRAINING = {
    # Batches are packed, examples are tokenized before training, and the LM head is always chunked.
    **harmless(padding_free=False, pad_to_multiple_of="auto", liger_kernel_config=None),
    **noted("burnish has its own fused kernels.", use_liger_kernel=False),
    **noted("Each training process prepares its own batches.", dataloader_num_workers=0),
    **harmless(dataloader_pin_memory=True, dataloader_persistent_workers=False),
    **harmless(dataloader_prefetch_factor=None, dataloader_multiprocessing_context=None),
    **harmless(dataloader_in_order=True, remove_unused_columns=True),
    **harmless(label_names=None, length_column_name="length", use_cache=False),
    # Micro-batches are sized by token count, and evaluation accumulates sums.
    **harmless(auto_find_batch_size=False, torch_empty_cache_steps=None, average_tokens_across_devices=True),
    **harmless(per_device_eval_batch_size=8, prediction_loss_only=False, eval_do_concat_batches=True),
    **harmless(eval_use_gather_object=False, eval_accumulation_steps=None, batch_eval_metrics=False),
    **harmless(include_for_metrics=()),
    **noted("Evaluation has the precision of training.", bf16_full_eval=False, fp16_full_eval=False),
    **noted(_RECOMPUTING, *_RECOMPUTING_KEYS, activation_checkpointing_kwargs=None, gradient_checkpointing_kwargs=None),
    # A signal always saves a checkpoint, and a callback's state is always restored.
    **harmless(enable_jit_checkpoint=False, restore_callback_states_from_checkpoint=False),
    **harmless(log_on_each_node=True, log_level_replica="warning"),
    **harmless(logging_nan_inf_filter=True, include_num_input_tokens_seen="no"),
    **noted("The logs have the peak as memory_gb.", skip_memory_metrics=True),
    **harmless(do_train=False, do_eval=False),  # They are for a script to read. The commands have flags of these names.
    **harmless(do_predict=False, local_rank=-1),
    **noted("Only the main process saves.", save_on_each_node=False),
    **harmless(ddp_find_unused_parameters=None, ddp_bucket_cap_mb=None, ddp_broadcast_buffers=None),
    **harmless(ddp_static_graph=None),
    **noted("The backend follows from the device.", ddp_backend=None),
    **harmless(hub_always_push=False),  # An upload always ends before the next one begins.
    **refused("It is for GaLore and APOLLO. Pass one as optimizers, or use LoRA.", optim_target_modules=None),
    **refused("Call torch.use_deterministic_algorithms(True) yourself.", full_determinism=False),
    **refused("Resuming skips to the saved position at no cost.", ignore_data_skip=False),
    **refused("Use fsdp, tp_size and cp_size.", parallelism_config=None),
    "accelerator_config": TRLOnlyField(None, "Use batch_size and gradient_accumulation_steps.", _LOADER_KEYS),
    **refused(_NOT_FOR_SAES, activation_offloading=False, fsdp=None, fsdp_config=None, deepspeed=None),
    **refused(_NOT_FOR_SAES, torch_compile=False, torch_compile_backend=None, torch_compile_mode=None),
    **refused(_NOT_FOR_SAES, neftune_noise_alpha=None),
    **refused("Only SFT's loss reads it. DPO has label_smoothing.", label_smoothing_factor=0.0),
    **refused("Use `burnish verify`.", debug=""),
}

FIXED_REFERENCE = refused("It is for DPO, KTO, GRPO and RLOO.", sync_ref_model=False)
FIXED_REFERENCE |= harmless(ref_model_mixup_alpha=0.6, ref_model_sync_steps=512)
PREFERENCE = harmless(precompute_ref_batch_size=None)
ORPO = harmless(padding_value=None, max_completion_length=None)
ORPO |= refused("Set log_completions instead.", generate_during_eval=False)
ORPO |= refused("Use a causal language model.", is_encoder_decoder=None)

# These harmless fields configure a feature that is refused, or a vLLM engine that burnish does not start.
SAMPLING = {
    **noted("The sampler has its own cache, which memory_budget limits.", cache_implementation=None),
    **harmless(ds3_gather_for_generation=True, log_multimodal=True),
    **harmless(use_transformers_continuous_batching=False, transformers_continuous_batching_config=None),
    **harmless(use_transformers_paged=False, max_tool_calling_iterations=None),
    **harmless(vllm_model_impl="vllm", vllm_enable_sleep_mode=False, vllm_gpu_memory_utilization=0.3),
    **harmless(vllm_max_model_length=None, vllm_tensor_parallel_size=1, vllm_group_port=51216),
    **refused("Reward the format instead.", vllm_structured_outputs_regex=None),
}

GRPO = refused("log_completions saves them in output_dir.", log_completions_hub_repo=None)

MODEL = harmless(bnb_4bit_quant_storage=None, lora_task_type="CAUSAL_LM")  # The method decides the task type.
SCRIPT = harmless(ignore_bias_buffers=False)
