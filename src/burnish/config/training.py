"""The settings that every trainer shares."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from typing_extensions import TypeAliasType

from burnish.config import trl_fields
from burnish.config.members import ArgumentsMixin
from burnish.config.optimizers import Beta, Optimizer, parse_optim_args
from burnish.config.settings import (
    Count,
    Entries,
    Index,
    Kwargs,
    NonNegative,
    PathStr,
    Positive,
    Settings,
    Whole,
    as_list,
    option,
)
from burnish.utils import InputError
from burnish.utils.imports import torch_version


def _parse_trackers(names: Any) -> list[object]:
    names = names if isinstance(names, Iterable) and not isinstance(names, str) else as_list(names or None)
    return [name for name in names if name != "none"]


def _parse_columns(value: object) -> object:
    if not isinstance(value, str):
        return value
    pairs = [pair.partition("=") for pair in value.split(",")]
    if not all(name.strip() and source.strip() for name, _, source in pairs):
        raise ValueError("it should read like prompt=question,completion=answer")
    return {name.strip(): source.strip() for name, _, source in pairs}


# YAML reads a bare `no` as false, and transformers' strategies are enums.
_StrategyName = BeforeValidator(lambda name: "no" if name is False else getattr(name, "value", name))
_DtypeName = BeforeValidator(lambda dtype: None if dtype in (None, "auto") else str(dtype).removeprefix("torch."))
_LevelName = BeforeValidator(lambda level: "debug" if level == "detail" else level)

Strategy = Annotated[Literal["no", "steps", "epoch"], _StrategyName]
SaveStrategy = Annotated[Literal["no", "steps", "epoch", "best"], _StrategyName]
HubStrategy = Annotated[Literal["end", "every_save", "checkpoint", "all_checkpoints"], _StrategyName]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"] | None, _DtypeName]
Tracker = Literal[
    "tensorboard", "wandb", "trackio", "mlflow", "azure_ml", "clearml", "codecarbon", "comet_ml", "dagshub", "dvclive",
    "flyte", "kubeflow", "neptune", "swanlab", "all",
]  # fmt: skip
Trackers = Annotated[list[Tracker], BeforeValidator(_parse_trackers)]
# HfArgumentParser refuses most unions, but does not look inside a named alias.
StaticSpace = TypeAliasType("StaticSpace", Literal[False] | str | None)
LogLevel = Annotated[Literal["debug", "info", "warning", "error", "critical", "passive"], _LevelName]
MAX_SECONDS = 10**9  # of a timeout, which the system counts in nanoseconds
Timeout = Annotated[Count, Field(le=MAX_SECONDS)]
StepLimit = Annotated[int, Field(ge=-1, le=10**19), Whole]  # sys.maxsize is allowed, as a way to say no limit.
Epochs = Annotated[Positive, Field(le=1e19)]
OutputPath = Annotated[PathStr, BeforeValidator(lambda path: "trainer_output" if path is None else path)]
KeepLimit = Annotated[Index, AfterValidator(lambda limit: limit or None)]  # As in transformers, 0 keeps all.
Order = Literal["random", "sequential", "group_by_length"]
Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "cosine_with_min_lr", "cosine_warmup_with_min_lr", "polynomial",
    "constant", "constant_with_warmup", "inverse_sqrt", "warmup_stable_decay",
]  # fmt: skip

# Resuming compares the product of the three batch sizes instead, and the vectors of the interventions.
_RESUME_SAFE_FIELDS = """
    dataset_num_proc interventions
    output_dir overwrite_output_dir optim use_cpu bf16 fp16 tf32 dtype trust_remote_code pad_token tune_cpu_allocator
    log_level logging_strategy logging_steps logging_first_step disable_tqdm report_to run_name project
    eval_strategy eval_steps eval_delay eval_on_start load_best_model_at_end per_device_eval_batch_size
    save_strategy save_steps save_minutes save_total_limit save_only_model resume_from_checkpoint merge_adapter
    batch_size per_device_train_batch_size gradient_accumulation_steps remove_unused_columns encoding
    memory_budget micro_batch_tokens activation_checkpointing gradient_checkpointing activation_offloading
    optimizer_offloading torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps
    disabled_fast_paths fsdp fsdp_cpu_offload fsdp_config deepspeed tp_size cp_size ddp_timeout
    push_to_hub hub_model_id hub_strategy hub_private_repo hub_revision hub_token
    trackio_space_id trackio_bucket_id trackio_static_space_id
"""


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("it should name a text encoding, such as utf-8, cp1252, gbk or shift_jis") from None
    return name


@dataclass(kw_only=True)
class RowsConfig(Settings):
    """The settings with which rows are read."""

    columns: Annotated[dict[str, str], BeforeValidator(_parse_columns)] | None = option(
        None, "Maps the column names that burnish expects to yours, as in prompt=question,completion=answer."
    )
    skip_bad_rows: bool = option(False, "Count and list the rows that cannot be used, instead of stopping.")
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = option(
        None, "The encoding of text data files, such as gbk. By default Unicode and Windows-1252 are detected."
    )


@dataclass(kw_only=True)
class DataConfig(RowsConfig):
    """The settings with which rows are read and tokenized."""

    dataset_num_proc: Index | None = option(None, "The processes that prepare the rows. Defaults to one a core.")


@dataclass
class TrainingConfig(ArgumentsMixin, DataConfig):
    """The settings of the training loop: burnish's counterpart of transformers' TrainingArguments."""

    trl_only_fields = trl_fields.TRAINING
    resume_safe_fields = frozenset(_RESUME_SAFE_FIELDS.split())
    always_evaluates: ClassVar[bool] = False  # If true, the last step is evaluated whatever eval_strategy says.

    output_dir: OutputPath = option("trainer_output", "The folder that receives the model, metrics and checkpoints.")
    _: KW_ONLY
    overwrite_output_dir: bool = option(False, "Replace the model and checkpoints of an earlier run in output_dir.")
    num_train_epochs: Epochs = option(3.0, "The number of passes over the training data.")
    max_steps: StepLimit = option(-1, "If positive, train this many steps instead of by epochs.")
    seed: int = option(42, "The seed for new weights, dropout, sampling and the data order.")
    data_seed: int | None = option(None, "The seed for the data order. If unset, seed is used.")
    interventions: Entries | None = option(None, "Directions to ablate, steer or watch during training, as JSON.")
    shuffle_buffer_size: Index = option(1000, "The number of a stream's rows that are shuffled together.")
    train_sampling_strategy: Order = option("random", "The order in which training examples are read.")

    learning_rate: NonNegative = option(2e-5, "The peak learning rate.")
    lr_scheduler_type: Schedule = option("linear", "The learning rate schedule.")
    lr_scheduler_kwargs: Kwargs | None = option(None, "Extra arguments for the learning rate schedule, as JSON.")
    warmup_steps: NonNegative = option(0, "The number of warmup steps, or a fraction of the run if below 1.")
    optim: Optimizer = option("adamw_torch_fused", "The optimizer. AdamW names differ only in 8-bit or 32-bit state.")
    optim_args: str | None = option(None, "Arguments for sgd, rmsprop, adagrad or muon, as in momentum=0.9,nesterov=1.")
    weight_decay: NonNegative = option(0.0, "AdamW's weight decay, which applies to matrices but not biases or norms.")
    adam_beta1: Beta = option(0.9, "The decay rate of AdamW's first moment.")
    adam_beta2: Beta = option(0.999, "The decay rate of AdamW's second moment.")
    adam_epsilon: Positive = option(1e-8, "The epsilon in AdamW's denominator.")
    max_grad_norm: NonNegative | None = option(1.0, "Clip the gradient to this norm; 0 turns clipping off.")

    use_cpu: bool = option(False, "Train on the CPU even if there is an accelerator.")
    bf16: bool | None = option(None, "Compute in bf16. If unset, use bf16 where it is fast, else fp16 or fp32.")
    fp16: bool = option(False, "Compute in fp16, with loss scaling.")
    tf32: bool | None = option(None, "Allow TF32 in fp32 products on a GPU. If unset, torch's own setting holds.")
    tune_cpu_allocator: bool = option(True, "On a CPU, make glibc keep freed memory and limit oneDNN's kernel cache.")
    ddp_timeout: Timeout = option(1800, "The number of seconds that a process waits for the other processes.")

    log_level: LogLevel = option("passive", "The lowest level that burnish logs; passive keeps the current level.")
    logging_strategy: Strategy = option("steps", "When to log metrics. The last step is always logged.")
    logging_steps: Positive = option(10, "The number of steps between logs, or a fraction of the run if below 1.")
    logging_first_step: bool = option(False, "Also log the first step.")
    disable_tqdm: bool | None = option(None, "Print plain lines instead of a progress bar.")
    report_to: Trackers = option([], "The experiment trackers that also receive the metrics.")
    run_name: str | None = option(None, "The name of the run in the experiment tracker.")
    project: str = option("huggingface", "The name of the project in the experiment tracker.")
    trackio_space_id: str | None = option(None, "The Hub Space that trackio logs to. If unset, it logs locally.")
    trackio_bucket_id: str | None = option(None, "The Hub bucket that holds the logs of trackio's Space.")
    trackio_static_space_id: StaticSpace = option(None, "The Space for a lasting copy of trackio's logs, or false.")

    eval_strategy: Strategy = option("no", "When to evaluate during training.")
    eval_steps: NonNegative | None = option(None, "The number of steps between evaluations. Defaults to logging_steps.")
    eval_delay: NonNegative = option(0, "The number of steps or epochs to wait before the first evaluation.")
    eval_on_start: bool = option(False, "Evaluate before the first step.")

    save_strategy: SaveStrategy = option("steps", "When to save a checkpoint.")
    save_steps: NonNegative = option(500, "The steps between checkpoints, or a fraction of the run. 0 saves the last.")
    save_minutes: Positive | None = option(None, "Also save a checkpoint after this many minutes without one.")
    save_total_limit: KeepLimit | None = option(None, "Keep only this many recent checkpoints, and the best one.")
    save_only_model: bool = option(False, "Leave the optimizer out of checkpoints, which then cannot be resumed from.")
    resume_from_checkpoint: bool | PathStr | None = option(None, "Resume from this folder, or the newest if true.")
    load_best_model_at_end: bool = option(False, "Load the checkpoint with the best evaluation when training ends.")
    metric_for_best_model: str | None = option(None, "The metric that picks the best model. Defaults to the loss.")
    greater_is_better: bool | None = option(None, "Prefer a higher metric. Defaults to true, except for a loss.")

    push_to_hub: bool = option(False, "Upload the saved model to the Hub, and checkpoints as hub_strategy says.")
    hub_model_id: str | None = option(None, "The Hub repository to upload to. Defaults to the name of output_dir.")
    hub_strategy: HubStrategy = option("every_save", "When to upload the model, and with which checkpoints.")
    hub_private_repo: bool | None = option(None, "Make the repository private if it has to be created.")
    hub_revision: str | None = option(None, "The branch to upload to.")
    hub_token: str | None = option(None, "The Hub access token. Defaults to that of `hf auth login`.", repr=False)

    def __post_init__(self) -> None:
        if self.metric_for_best_model is None and (self.load_best_model_at_end or self.save_strategy == "best"):
            self.metric_for_best_model = "loss"
        if self.greater_is_better is None and self.metric_for_best_model is not None:
            self.greater_is_better = not self.metric_for_best_model.endswith("loss")
        super().__post_init__()

    @property
    def shuffles(self) -> bool:
        """Whether each epoch takes the examples in a new random order."""
        return self.train_sampling_strategy != "sequential"

    @property
    def stream_buffer_size(self) -> int:
        """The number of rows in a stream's shuffle buffer, which is 0 if the run does not shuffle."""
        return self.shuffle_buffer_size if self.shuffles else 0

    @property
    def optimizer_kind(self) -> str:
        """Return the form of the optimizer's state, which checkpoints record."""
        return self.optim if "adamw" not in self.optim else "8-bit" if "8bit" in self.optim else "32-bit"

    @property
    def optimizer_options(self) -> dict[str, object]:
        """Return `optim_args` as keyword arguments."""
        return parse_optim_args(self.optim, self.optim_args)

    @property
    def moment_bytes(self) -> int:
        """Return about how many bytes the optimizer keeps for each trained value."""
        extras = sum(bool(self.optimizer_options.get(name)) for name in ("momentum", "centered"))
        sizes = {"32-bit": 8, "8-bit": 2, "muon": 6, "adagrad": 4, "rmsprop": 4 + 4 * extras, "sgd": 4 * extras}
        return sizes.get(self.optimizer_kind, 0)

    @property
    def order_seed(self) -> int:
        """Return the seed of the data order."""
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def peak_learning_rate(self) -> float:
        """The learning rate that the schedule multiplies."""
        return self.learning_rate

    @property
    def schedule_kwargs(self) -> dict[str, Any] | None:
        """The extra arguments of the learning rate schedule."""
        return self.lr_scheduler_kwargs

    def to_sanitized_dict(self) -> dict[str, object]:
        """Return the fields as numbers and text, for transformers' callbacks."""
        return {name: value if isinstance(value, int | float) else str(value) for name, value in self.to_dict().items()}

    def total_steps(self, steps_per_epoch: int) -> int:
        """Return the number of optimizer steps in the whole run."""
        return self.max_steps if self.max_steps > 0 else math.ceil(self.num_train_epochs * steps_per_epoch)

    def check(self) -> None:
        if self.bf16 and self.fp16:
            raise InputError("bf16 and fp16 are both set. Choose one.")
        parse_optim_args(self.optim, self.optim_args)
        if self.optim == "muon" and torch_version() < (2, 9):
            raise InputError("optim='muon' needs torch 2.9 or later. Run `pip install -U torch`.")
        if self.max_steps == 0:
            raise InputError("max_steps cannot be 0: give a number of steps, or -1 to count epochs.")
        for name in ("logging_steps", "eval_steps", "save_steps", "warmup_steps"):
            value = getattr(self, name) or 0
            if value > 1 and value != int(value):
                raise InputError(f"{name} cannot be {value}: give whole steps, or a fraction of the run below 1.")
        if (self.load_best_model_at_end or self.save_strategy == "best") and self.eval_strategy == "no":
            raise InputError("Finding the best model needs evaluations. Set eval_strategy to steps or epoch.")
        if self.load_best_model_at_end and self.save_strategy == "no":
            raise InputError("load_best_model_at_end needs checkpoints, but save_strategy is 'no'.")
