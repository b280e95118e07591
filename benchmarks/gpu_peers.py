"""How the peers are set up on a GPU, and what they fall back to."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tuning:
    """TRL's settings for one attempt. Unless `is_best`, they are its defaults, with a split step if that must be."""

    rows: int  # in a micro-batch
    is_best: bool = False
    liger: bool = False
    padding_free: bool = False
    checkpointing: bool = True
    was_padding_free: bool = False  # in an attempt that failed, perhaps because of Liger

    def after(self, status):
        """Return what to try after an attempt that ended so, or None."""
        if status == "out of memory" and self.rows > 1:
            return replace(self, rows=self.rows // 2)
        if status == "out of memory" and not self.checkpointing:
            return replace(self, checkpointing=True)
        if status == "failed" and self.padding_free:
            return replace(self, padding_free=False, was_padding_free=True)
        if status == "failed" and self.liger:
            return replace(self, liger=False, padding_free=self.was_padding_free)
        return None

    def settings(self, step_rows):
        settings = {"per_device_train_batch_size": self.rows, "gradient_accumulation_steps": step_rows // self.rows}
        if not self.is_best:
            return settings
        loading = {"dtype": "bfloat16", "attn_implementation": _attention(self.padding_free)}
        settings |= {"use_liger_kernel": self.liger, "activation_checkpointing": self.checkpointing}
        return settings | {"model_init_kwargs": loading} | ({"padding_free": True} if self.padding_free else {})


def _attention(padding_free):
    import transformers
    from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

    if is_flash_attn_3_available() or is_flash_attn_2_available():
        return f"flash_attention_{3 if is_flash_attn_3_available() else 2}"
    transformers.AttentionInterface.register("torch_varlen", _varlen_attention)
    return "torch_varlen" if padding_free else "sdpa"


def _varlen_attention(module, query, key, value, attention_mask, *, cu_seq_lens_q, max_length_q, scaling, **others):
    """Stands in for the flash-attn package with torch's copy of FlashAttention 2.

    Over rows without padding, SDPA would take a dense mask and attend across the whole micro-batch.
    """
    import torch

    inputs = (each.squeeze(0).transpose(0, 1).to(value.dtype).contiguous() for each in (query, key, value))
    bounds = (cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q)
    options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False, "scale": scaling}
    # The public `varlen_attn` calls this operator too, but its arguments differ from release to release.
    return torch.ops.aten._flash_attention_forward(*inputs, *bounds, **options)[0][None], None


def sample_with_vllm(workload, folder, tick):
    """Draw the samples of a GRPO workload's steps, with their log-probabilities, as TRL asks its server to."""
    import vllm

    size, tokens = (workload.settings[name] for name in ("num_generations", "max_completion_length"))
    engine = vllm.LLM(workload.model, max_model_len=workload.longest + tokens, enable_prefix_caching=True)
    sampling = vllm.SamplingParams(n=size, max_tokens=tokens, logprobs=0, detokenize=False)
    steps = [[row["prompt"] for row in workload.step_rows(step)] for step in range(workload.steps)]
    tick()
    for prompts in steps:
        engine.generate(prompts, sampling, use_tqdm=False)
        tick()
    return {}
