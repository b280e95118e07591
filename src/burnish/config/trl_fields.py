"""TRL's fields that burnish does not act on.

Each either cannot change the result here and is accepted, or could and is refused by name unless it
has TRL's default.
"""

from dataclasses import dataclass
from typing import Any

from burnish.core.errors import InputError


@dataclass(frozen=True)
class Foreign:
    default: Any
    advice: str | None = None  # what to do instead; None if any value is harmless

    def admit(self, name: str, value: Any) -> None:
        is_default = value == self.default or not (value or self.default)
        if self.advice is not None and not is_default:
            raise InputError(f"burnish does not support {name}={value!r}. {self.advice}")


def harmless(**defaults: Any) -> dict[str, Foreign]:
    return {name: Foreign(default) for name, default in defaults.items()}


def refused(advice: str, **defaults: Any) -> dict[str, Foreign]:
    return {name: Foreign(default, advice) for name, default in defaults.items()}


LEAVE_OUT = "Leave it out."

TRAINING = {
    # Nothing is padded, rows are tokenized before training, and the head is always chunked.
    **harmless(padding_free=False, pad_to_multiple_of="auto", use_liger_kernel=False, liger_kernel_config=None),
    **harmless(dataloader_num_workers=0, dataloader_pin_memory=True, dataloader_persistent_workers=False),
    **harmless(dataloader_prefetch_factor=None, dataloader_multiprocessing_context=None),
    **harmless(dataloader_in_order=True, dataset_num_proc=None, remove_unused_columns=True),
    **harmless(label_names=None, length_column_name="length", use_cache=False),
    # Steps are cut by token count, and evaluation keeps sums, not predictions.
    **harmless(auto_find_batch_size=False, torch_empty_cache_steps=None, average_tokens_across_devices=True),
    **harmless(per_device_eval_batch_size=8, prediction_loss_only=False, eval_do_concat_batches=True),
    **harmless(eval_use_gather_object=False, eval_accumulation_steps=None, batch_eval_metrics=False),
    **harmless(include_for_metrics=(), bf16_full_eval=False, fp16_full_eval=False),
    **harmless(activation_checkpointing_kwargs=None, gradient_checkpointing_kwargs=None),
    # A signal always saves, and a callback's state is always restored.
    **harmless(enable_jit_checkpoint=False, restore_callback_states_from_checkpoint=False),
    **harmless(log_on_each_node=True, log_level="passive", log_level_replica="warning"),
    **harmless(logging_nan_inf_filter=True, include_num_input_tokens_seen="no", skip_memory_metrics=True),
    **harmless(do_train=False, do_eval=False, do_predict=False, local_rank=-1, save_on_each_node=False),
    **harmless(ddp_find_unused_parameters=None, ddp_bucket_cap_mb=None, ddp_broadcast_buffers=None),
    **harmless(ddp_static_graph=None, ddp_backend=None, ddp_timeout=1800),
    **harmless(hub_token=None, hub_private_repo=None, hub_model_id=None, hub_strategy="every_save"),
    **harmless(hub_always_push=False, hub_revision=None),
    **refused("Upload the saved folder with `hf upload`.", push_to_hub=False),
    **refused("Use the adam_* fields.", optim_args=None, optim_target_modules=None),
    **refused("Set torch.backends.cuda.matmul.allow_tf32 yourself.", tf32=None),
    **refused("Call torch.use_deterministic_algorithms(True) yourself.", full_determinism=False),
    **refused("A checkpoint always holds the optimizer; use save_total_limit.", save_only_model=False),
    **refused("Resuming skips to the saved position at no cost.", ignore_data_skip=False),
    **refused("trackio logs locally.", trackio_space_id=None, trackio_bucket_id=None),
    **refused("trackio logs locally.", trackio_static_space_id=None),
    **refused("It trains on one device.", fsdp=None, fsdp_config=None, deepspeed=None),
    **refused("It trains on one device.", accelerator_config=None, parallelism_config=None),
    **refused("Use activation_checkpointing.", activation_offloading=False),
    **refused(LEAVE_OUT, torch_compile=False, torch_compile_backend=None, torch_compile_mode=None),
    **refused(LEAVE_OUT, label_smoothing_factor=0.0, neftune_noise_alpha=None, debug=""),
}

SFT = refused("Rows that hold input_ids are used as they are.", dataset_kwargs=None)

MODEL = {
    **harmless(bnb_4bit_quant_type="nf4", use_bnb_nested_quant=False, bnb_4bit_quant_storage=None),
    **harmless(lora_task_type="CAUSAL_LM"),  # follows from the method
    **refused("Train a LoRA adapter on the unquantized model.", load_in_4bit=False, load_in_8bit=False),
}

SCRIPT = {**harmless(ignore_bias_buffers=False), **refused("Download the dataset instead.", dataset_streaming=False)}
