"""The settings of the loop, which every method shares, and those of any run on a language model."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from burnish.config import trl_fields
from burnish.config.data import DataConfig
from burnish.config.scaling import ScalingConfig
from burnish.config.settings import Count, Keywords, Location, NonNegative, Positive, Size, as_list, option
from burnish.utils.errors import InputError
from burnish.utils.process import is_main_process, process_info

Strategy = Literal["no", "steps", "epoch"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]
Optimizer = Literal[
    "adamw_torch_fused", "adamw_torch", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit",
    "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adafactor", "sgd",
]  # fmt: skip


def _trackers(value: Any) -> Any:
    return [name for name in as_list(value or []) if name != "none"]


def _strategy(value: Any) -> Any:
    return "no" if value is False else getattr(value, "value", value)  # YAML reads a bare `no` as false


def _dtype_name(value: Any) -> Any:
    return None if value in (None, "auto") else str(value).removeprefix("torch.")


FastPath = Literal["packing", "shared_prefixes", "kernels", "fused_layers"]
Checkpointing = bool | Literal["auto", "selective"] | None
When = Annotated[Strategy, BeforeValidator(_strategy)]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error", "critical", "passive"],
    BeforeValidator(lambda level: "debug" if level == "detail" else level),  # transformers' alias
]
Trackers = Annotated[list[Literal["tensorboard", "wandb", "trackio"]], BeforeValidator(_trackers)]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"] | None, BeforeValidator(_dtype_name)]

# The three batch sizes are here because their product is compared instead.
_NEUTRAL = """
    output_dir overwrite_output_dir optim use_cpu bf16 fp16 dtype trust_remote_code pad_token
    logging_strategy logging_steps logging_first_step disable_tqdm report_to run_name project
    eval_strategy eval_steps eval_delay eval_on_start load_best_model_at_end
    save_strategy save_steps save_minutes save_total_limit resume_from_checkpoint
    batch_size per_device_train_batch_size gradient_accumulation_steps
    memory_budget micro_batch_tokens activation_checkpointing gradient_checkpointing activation_offloading
    optimizer_offloading torch_compile torch_compile_backend torch_compile_mode disabled_fast_paths
    fsdp fsdp_cpu_offload fsdp_config tp_size cp_size ddp_timeout merge_adapter
    push_to_hub hub_model_id hub_strategy hub_private_repo hub_revision hub_token
    log_level tune_cpu_allocator per_device_eval_batch_size remove_unused_columns encoding
"""


@dataclass
class TrainingConfig(DataConfig):
    trl_only_fields = trl_fields.TRAINING
    resume_safe_fields = frozenset(_NEUTRAL.split())
    always_evaluates: ClassVar[bool] = False  # after the last step, whatever eval_strategy says
    # For callbacks.
    world_size, process_index = property(lambda _: process_info().size), property(lambda _: process_info().rank)
    local_process_index = property(lambda _: process_info().local_rank)
    should_save = should_log = property(lambda _: is_main_process())

    output_dir: Location = option("trainer_output", "Folder for the model, metrics and checkpoints.")
    _: KW_ONLY
    overwrite_output_dir: bool = option(False, "Replace another run's model and checkpoints in output_dir.")

    num_train_epochs: Positive = option(3.0, "Passes over the data.")
    max_steps: Annotated[int, Field(ge=-1)] = option(-1, "Optimizer steps; if positive, overrides the epochs.")
    seed: int = option(42, "Seeds new weights, dropout, sampling and the data order.")
    data_seed: int | None = option(None, "Seeds the data order instead of seed.")
    train_sampling_strategy: Literal["random", "sequential"] = option("random", "Order of the rows.")

    learning_rate: NonNegative = option(2e-5, "Peak learning rate.")
    lr_scheduler_type: Schedule = option("linear", "Shape of the learning rate over the run.")
    lr_scheduler_kwargs: Keywords | None = option(None, "Arguments of that schedule, as JSON.")
    warmup_steps: NonNegative = option(0, "Steps of warm-up; below 1, a share of the run.")
    optim: Optimizer = option("adamw_torch_fused", "The names of AdamW are all one, except those with 8-bit moments.")
    weight_decay: NonNegative = option(0.0, "AdamW's decay, on matrices only.")
    adam_beta1: Beta = option(0.9, "AdamW's first moment decay.")
    adam_beta2: Beta = option(0.999, "AdamW's second moment decay.")
    adam_epsilon: Positive = option(1e-8, "AdamW's epsilon.")
    max_grad_norm: NonNegative | None = option(1.0, "Clip the gradient to this norm; 0 does not clip.")

    use_cpu: bool = option(False, "Train on the CPU even if there is an accelerator.")
    bf16: bool | None = option(None, "Compute in bf16. Unset: where the hardware is fast at it, else fp32.")
    fp16: bool = option(False, "Compute in fp16, with loss scaling.")

    tune_cpu_allocator: bool = option(True, "On a CPU, keep freed memory in glibc and limit oneDNN's kernel cache.")
    ddp_timeout: Count = option(1800, "Seconds that a process waits for the others.")

    log_level: LogLevel = option("passive", "The lowest level that burnish logs; passive keeps the current level.")
    logging_strategy: When = option("steps", "When to log. The last step is always logged.")
    logging_steps: Positive = option(10, "Steps between logs; below 1, a share of the run.")
    logging_first_step: bool = option(False, "Also log the first step.")
    disable_tqdm: bool | None = option(None, "Print plain lines instead of a progress bar.")
    report_to: Trackers = option([], "Trackers that also receive the metrics.")
    run_name: str | None = option(None, "The run's name in a tracker.")
    project: str = option("huggingface", "The project's name in a tracker.")

    eval_strategy: When = option("no", "When to evaluate during training.")
    eval_steps: Positive | None = option(None, "Steps between evaluations. Unset: logging_steps.")
    eval_delay: NonNegative = option(0, "Steps or epochs before the first evaluation.")
    eval_on_start: bool = option(False, "Evaluate before the first step.")

    save_strategy: Annotated[Literal[Strategy, "best"], BeforeValidator(_strategy)] = option(
        "steps", "When to write a checkpoint."
    )
    save_steps: Positive = option(500, "Steps between checkpoints; below 1, a share of the run.")
    save_minutes: Positive | None = option(None, "Also write a checkpoint after this many minutes without one.")
    save_total_limit: Count | None = option(None, "Keep only this many checkpoints, and the best.")
    resume_from_checkpoint: bool | Location | None = option(None, "true for the newest checkpoint, or a folder.")
    load_best_model_at_end: bool = option(False, "End with the weights of the best evaluation.")
    metric_for_best_model: str | None = option(None, "The metric that says which is best. Unset: the loss.")
    greater_is_better: bool | None = option(None, "Unset: true, unless the metric's name ends in `loss`.")

    push_to_hub: bool = option(False, "Upload the saved model, and checkpoints as hub_strategy says.")
    hub_model_id: str | None = option(None, "The repository. Unset: the name of output_dir.")
    hub_strategy: Annotated[
        Literal["end", "every_save", "checkpoint", "all_checkpoints"], BeforeValidator(_strategy)
    ] = option("every_save", "Also upload each checkpoint's model, the last checkpoint, or all of them.")
    hub_private_repo: bool | None = option(None, "Make a new repository private.")
    hub_revision: str | None = option(None, "The branch to upload to.")
    hub_token: str | None = field(default=None, repr=False, metadata={"help": "Unset: that of `hf auth login`."})

    def __post_init__(self) -> None:
        if self.metric_for_best_model is None and (self.load_best_model_at_end or self.save_strategy == "best"):
            self.metric_for_best_model = "loss"
        if self.greater_is_better is None and self.metric_for_best_model is not None:
            self.greater_is_better = not self.metric_for_best_model.endswith("loss")
        super().__post_init__()

    @property
    def device(self) -> Any:
        from burnish.utils.hardware import find_device  # which imports torch

        return find_device(self.use_cpu)

    @property
    def shuffles(self) -> bool:
        return self.train_sampling_strategy == "random"

    @property
    def has_8bit_moments(self) -> bool:
        return self.optim.endswith("8bit")

    @property
    def optimizer_kind(self) -> str:
        return self.optim if self.optim in ("adafactor", "sgd") else "8-bit" if self.has_8bit_moments else "32-bit"

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.max_steps if self.max_steps > 0 else math.ceil(self.num_train_epochs * steps_per_epoch)

    def check(self) -> None:
        if self.bf16 and self.fp16:
            raise InputError("bf16 and fp16 are both set. Choose one.")
        if self.max_steps == 0:
            raise InputError("max_steps cannot be 0: give a number of steps, or -1 to count epochs.")
        for name in ("logging_steps", "eval_steps", "save_steps", "warmup_steps"):
            value = getattr(self, name) or 0
            if value > 1 and value != int(value):
                raise InputError(f"{name} cannot be {value}: give whole steps, or a share of the run below 1.")
        if (self.load_best_model_at_end or self.save_strategy == "best") and self.eval_strategy == "no":
            raise InputError("Finding the best model needs evaluations. Set eval_strategy to steps or epoch.")
        if self.load_best_model_at_end and self.save_strategy == "no":
            raise InputError("load_best_model_at_end needs checkpoints, but save_strategy is 'no'.")


@dataclass(kw_only=True)
class LanguageModelConfig(ScalingConfig, TrainingConfig):
    batch_size: Count | None = option(None, "Rows in an optimizer step. Unset: the next two times the processes.")
    per_device_train_batch_size: Count = option(8, "One factor of the batch size; it does not affect memory.")
    gradient_accumulation_steps: Count = option(1, "The other factor of the batch size.")
    per_device_eval_batch_size: Count = option(8, "Examples in an evaluation batch, on the padded path only.")
    remove_unused_columns: bool | None = option(True, "If false, the padded path gives the collator every column.")
    dataloader_drop_last: bool = option(False, "Leave out an epoch's last step if it is short of rows.")

    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = option(None, "Hold this share of the rows out.")
    fetch_image_urls: bool = option(False, "Download the images that rows give as URLs.")
    freeze_vision_tower: bool = option(False, "Do not train the vision tower and its projector.")

    memory_budget: Size | None = option(None, "Peak memory to plan for, such as 4GB. Unset: most of what there is.")
    micro_batch_tokens: Count | None = option(None, "Most tokens in a forward pass. Unset: chosen to fit.")
    activation_checkpointing: Checkpointing = option(
        "auto",
        "Recompute layers in backward: true, false, selective (all but attention) or auto (rows too long to fit).",
    )
    gradient_checkpointing: Checkpointing = option(None, "Another name for the field above.")
    activation_offloading: bool | None = option(
        None, "Keep activations in host memory or a file. Unset: if nothing else fits."
    )

    optimizer_offloading: bool | None = option(
        None, "Keep masters and AdamW in host memory. Unset: if nothing else fits."
    )

    torch_compile: bool = option(False, "Compile the decoder layers.")
    torch_compile_backend: str | None = option(None, "The compiler's backend; it implies torch_compile.")
    torch_compile_mode: Literal["default", "max-autotune-no-cudagraphs"] | None = option(
        None, "The compiler's mode; it implies torch_compile. CUDA graphs would need rows of one length."
    )
    disabled_fast_paths: Annotated[list[FastPath], BeforeValidator(as_list)] = option(
        [], "Fast paths to do without, should `burnish verify` find one at fault."
    )

    dtype: Dtype = option(None, "Precision of the saved model. Unset: the source's, unless that loses training.")
    merge_adapter: bool = option(
        False, "Beside an adapter, also save the whole model with it merged in, under merged/."
    )
    model_init_kwargs: Keywords | None = option(None, "Arguments for from_pretrained, as JSON.")
    trust_remote_code: bool = option(False, "Let the model's repository run its own code.")
    router_aux_loss_coef: NonNegative | None = option(None, "Weight of the experts' balancing loss.")
    chat_template_path: Location | None = option(None, "A Jinja file, or a tokenizer to take the template from.")
    eos_token: str | None = option(None, "The token that ends a text. Unset: the tokenizer's.")
    pad_token: str | None = option(None, "The saved tokenizer's padding token. Training pads nothing.")

    @property
    def examples_per_step(self) -> int:
        return self.batch_size or self.examples_per_micro_step * self.gradient_accumulation_steps

    @property
    def examples_needed(self) -> float | None:
        """Of a stream, for the whole run."""
        return self.max_steps * self.examples_per_step if self.max_steps > 0 else None

    @property
    def examples_per_micro_step(self) -> int:
        """As TRL counts them, over all processes."""
        return self.per_device_train_batch_size * self.data_parallel_size

    @property
    def compiles(self) -> bool:
        return self.torch_compile or bool(self.torch_compile_backend or self.torch_compile_mode)

    @property
    def checkpoints_activations(self) -> bool | str | None:
        """What the user asked for under either name, or None to let burnish decide."""
        asked = (self.activation_checkpointing, self.gradient_checkpointing)
        return next((value for value in asked if value not in (None, "auto")), None)

    def check(self) -> None:
        super().check()
        if len({self.activation_checkpointing, self.gradient_checkpointing} - {None, "auto"}) > 1:
            raise InputError("activation_checkpointing and gradient_checkpointing disagree. Set only one.")
