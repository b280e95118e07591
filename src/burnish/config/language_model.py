"""The settings of every trainer of a language model."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, Field
from typing_extensions import TypeAliasType

from burnish.config.scaling import ScalingConfig
from burnish.config.settings import (
    Count,
    Index,
    Kwargs,
    NonNegative,
    OneOrMore,
    PathStr,
    Size,
    option,
)
from burnish.config.training import Dtype, TrainingConfig
from burnish.utils import InputError

EvalSize = Annotated[int, AfterValidator(lambda size: max(size, 1))]  # transformers accepts 0 if nothing is evaluated.
HeldOut = Annotated[float, Field(gt=0, lt=1)]
CompileMode = Literal["default", "max-autotune-no-cudagraphs"]  # CUDA graphs cannot follow varying lengths.
Truncation = Literal["keep_start", "keep_end"]
FastPath = Literal["packing", "shared_prefixes", "kernels", "fused_layers"]
FastPaths = Annotated[list[FastPath], OneOrMore]
# HfArgumentParser refuses most unions, but does not look inside a named alias.
Checkpointing = TypeAliasType("Checkpointing", bool | Literal["auto", "selective"] | None)


@dataclass(kw_only=True)
class LanguageModelConfig(ScalingConfig, TrainingConfig):
    """The settings of every method that trains a language model."""

    batch_size: Count | None = option(None, "If set, the examples per optimizer step on any number of processes.")
    per_device_train_batch_size: Count = option(
        8, "The examples per process and accumulation step. It affects memory only with a custom loss or collator."
    )
    gradient_accumulation_steps: Count = option(
        1, "Multiplied by per_device_train_batch_size and the data-parallel size to give examples per optimizer step."
    )
    per_device_eval_batch_size: EvalSize = option(8, "The evaluation batch size if a custom trainer pads its batches.")
    remove_unused_columns: bool | None = option(True, "If false, a custom collator or loss also gets other columns.")
    dataloader_drop_last: bool = option(False, "Drop the last step of an epoch if its batch is incomplete.")
    eval_fraction: HeldOut | None = option(None, "Hold out this fraction of the training rows for evaluation.")
    fetch_image_urls: bool = option(False, "Download the images that the dataset gives as URLs.")
    neftune_noise_alpha: NonNegative | None = option(None, "Add NEFTune's noise of this scale to the embeddings.")
    freeze_vision_tower: bool = option(False, "Do not train the vision tower and its projector.")

    memory_budget: Size | None = option(None, "The peak memory to plan for, such as 4GB. Defaults to most of it.")
    micro_batch_tokens: Count | None = option(None, "The most tokens in a forward pass. Defaults to what fits memory.")
    activation_checkpointing: Checkpointing = option(
        "auto", "Recompute layers in backward: true, false, selective (all but attention) or auto (only if needed)."
    )
    gradient_checkpointing: Checkpointing = option(None, "Another name for activation_checkpointing.")
    activation_offloading: bool | None = option(None, "Move activations to RAM or disk. If unset, only when needed.")
    optimizer_offloading: bool | None = option(None, "Keep the optimizer state in RAM. If unset, only when needed.")
    torch_compile: bool = option(False, "Compile the decoder layers with torch.compile.")
    torch_compile_backend: str | None = option(None, "The backend for torch.compile. It turns torch_compile on.")
    torch_compile_mode: CompileMode | None = option(None, "The mode for torch.compile. It turns torch_compile on.")
    torch_empty_cache_steps: Index | None = option(None, "Free the device's cached memory after every so many steps.")
    disabled_fast_paths: FastPaths = option(
        [], "The fast paths to turn off, such as one that `burnish verify` finds at fault."
    )

    dtype: Dtype = option(  # In a script, --dtype is ModelConfig's, as in TRL.
        None, "The saved model's dtype. Defaults to the original's, unless that rounds updates away.", flag=False
    )
    merge_adapter: bool = option(False, "Also save the full model with the adapter merged in, under output_dir/merged.")
    model_init_kwargs: Kwargs | None = option(None, "Extra arguments for the model's from_pretrained, as JSON.")
    trust_remote_code: bool = option(False, "Allow the model's repository to run its own code.")
    router_aux_loss_coef: NonNegative | None = option(None, "The weight of the MoE load-balancing loss.")
    chat_template_path: PathStr | None = option(None, "A Jinja file, or a tokenizer, to take the chat template from.")
    eos_token: str | None = option(None, "The end-of-sequence token. Defaults to the tokenizer's.")
    pad_token: str | None = option(None, "The padding token of the saved tokenizer.")

    train_batch_size = property(lambda self: self.per_device_train_batch_size)  # Overrides read these two.
    eval_batch_size = property(lambda self: self.per_device_eval_batch_size)

    @property
    def examples_per_micro_step(self) -> int:
        """The examples that transformers would take in one forward pass, over all processes."""
        return self.per_device_train_batch_size * self.data_parallel_size

    @property
    def examples_per_step(self) -> int:
        """Return the batch size of an optimizer step, over all processes."""
        return self.batch_size or self.examples_per_micro_step * self.gradient_accumulation_steps

    @property
    def examples_needed(self) -> float | None:
        """Return how many examples of a streamed dataset the whole run needs."""
        return self.max_steps * self.examples_per_step if self.max_steps > 0 else None

    @property
    def compiles(self) -> bool:
        """Whether any setting turns `torch.compile` on."""
        return self.torch_compile or bool(self.torch_compile_backend or self.torch_compile_mode)

    @property
    def checkpoints_activations(self) -> bool | str | None:
        """Return what the user set under either name, or None to let the memory planner decide."""
        values = (self.activation_checkpointing, self.gradient_checkpointing)
        value = next((value for value in values if value not in (None, "auto")), None)
        options = self.gradient_checkpointing_kwargs or self.activation_checkpointing_kwargs or {}
        return "selective" if value and options.get("selective") else value

    def check(self) -> None:
        super().check()
        if len({self.activation_checkpointing, self.gradient_checkpointing} - {None, "auto"}) > 1:
            raise InputError("activation_checkpointing and gradient_checkpointing disagree. Set only one.")


_ANSWER_FIELDS = {"log_completions", "eval_num_prompts", "eval_max_new_tokens", "eval_temperature"}


@dataclass(kw_only=True)
class AnswersConfig(LanguageModelConfig):
    """The settings with which a method that trains on fixed rows samples answers whenever it evaluates."""

    resume_safe_fields = LanguageModelConfig.resume_safe_fields | _ANSWER_FIELDS
    log_completions: bool = option(False, "At each evaluation, save answers to the first prompts, and print some.")
    eval_num_prompts: Count = option(
        16, "How many evaluation prompts are answered for log_completions and reward_funcs."
    )
    eval_max_new_tokens: Count = option(256, "The most tokens in an answer to an evaluation prompt.")
    eval_temperature: NonNegative = option(
        0.0, "The temperature of the answers to evaluation prompts. 0 takes the likeliest token."
    )
