"""The settings of sparse autoencoders, with SAELens's field names, and of `burnish diff`, which trains one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypeAliasType

from burnish.config.settings import (
    AtLeastTwo,
    Count,
    Index,
    Kwargs,
    NonNegative,
    OneOrMore,
    PathStr,
    Positive,
    Size,
    as_list,
    option,
)
from burnish.config.training import Beta, DataConfig, Schedule, TrainingConfig
from burnish.utils import InputError

Architecture = Literal["topk", "batchtopk", "matryoshka_batchtopk", "jumprelu", "gated", "standard"]
Tokens = Annotated[Count, Field(le=10**18)]
Batches = Annotated[Count, Field(le=10**6)]
Width = Annotated[Count, Field(le=1 << 28)]
Counts = TypeAliasType("Counts", Width | Annotated[list[Width], Field(min_length=1, max_length=100)])
Widths = Annotated[list[Count], OneOrMore]
Hooks = TypeAliasType("Hooks", str | Annotated[list[str], Field(min_length=1)])


@dataclass(kw_only=True)
class CaptureConfig(DataConfig):
    """The settings that turn text into a model's activations."""

    hook_name: Hooks | None = option(
        None, "The module paths or names such as blocks.6.hook_resid_post to read. Defaults to the middle block."
    )
    context_size: AtLeastTwo = option(128, "The most tokens in a context. Longer rows are split.")
    prepend_bos: bool = option(True, "Begin each context with the BOS token, if the tokenizer has one.")
    exclude_special_tokens: bool = option(True, "Skip activations at a context's first position, BOS and padding.")
    dataset_text_field: str = option("text", "The dataset column that holds plain text.")
    model_init_kwargs: Kwargs | None = option(None, "Extra arguments for the model's from_pretrained, as JSON.")
    trust_remote_code: bool = option(False, "Allow the model's repository to run its own code.")


@dataclass(kw_only=True)
class SAEConfig(CaptureConfig, TrainingConfig):
    """The settings of SAE training. Several hooks, widths or values of k give one SAE for every combination."""

    resume_safe_fields = TrainingConfig.resume_safe_fields | {"eval_tokens", "cached_activations_path"}
    always_evaluates = True

    architecture: Architecture = option("topk", "The SAE architecture, which decides how latents are made sparse.")
    d_sae: Counts | None = option(None, "The number of latents. Defaults to expansion_factor times the input width.")
    expansion_factor: Counts | None = option(None, "The number of latents per input dimension. Defaults to 16.")
    d_in: Count | None = option(None, "If set, check that the activations have this width.")
    k: Counts = option(32, "The active latents per token: exact for topk, and a target for the other architectures.")
    l1_coefficient: Positive | None = option(None, "The L1 weight of standard and gated. If unset, it adapts to k.")
    matryoshka_widths: Widths | None = option(None, "The nested sizes. Defaults to 1/16, 1/4 and all of d_sae.")
    hook_name_out: Hooks | None = option(None, "Train transcoders that predict these hooks, one for each hook_name.")
    memory_budget: Size | None = option(None, "Refuse a run whose estimated peak memory is above this, such as 4GB.")
    skip_connection: bool = option(False, "Give a transcoder a linear path from its input to its output.")
    normalize_activations: Literal["expected_average_only_in", "none"] = option(
        "expected_average_only_in", "Scale inputs to unit variance in training. The saved SAE takes raw activations."
    )
    aux_loss_coefficient: NonNegative = option(1 / 32, "The weight of the auxiliary loss that revives dead latents.")
    dead_after_tokens: Tokens | None = option(
        None, "A latent is dead after this many tokens without firing. Defaults to a fiftieth of the run, up to 10M."
    )
    training_tokens: Tokens = option(2_000_000, "The number of tokens to train on. The data repeats if it has fewer.")
    train_batch_size_tokens: Count = option(4096, "The number of tokens in an optimizer step.")
    n_batches_in_buffer: Batches = option(16, "The number of batches to shuffle together, up to 2 GB of activations.")
    cached_activations_path: PathStr | None = option(None, "Train on a folder from `burnish cache-activations`.")
    eval_tokens: Count | None = option(None, "The most tokens to evaluate on. Defaults to all, or 16,384 held out.")

    learning_rate: NonNegative | None = option(
        None, "The peak learning rate. If unset, it fits the steps and the width."
    )  # type: ignore[assignment]
    lr: NonNegative | None = option(None, "Another name for learning_rate.")
    warmup_steps: NonNegative = option(0.02, "The number of warmup steps, or a fraction of the run if below 1.")
    lr_scheduler_type: Schedule = option("warmup_stable_decay", "By default, the last three tenths decay linearly.")
    adam_beta1: Beta = option(0.8, "The decay rate of AdamW's first moment.")
    adam_beta2: Beta = option(0.95, "The decay rate of AdamW's second moment. A low one lets dead latents come back.")
    max_grad_norm: NonNegative | None = option(None, "Clip the gradient to this norm.")

    @property
    def steps(self) -> int:
        """The number of optimizer steps in the whole run."""
        return self.max_steps if self.max_steps > 0 else math.ceil(self.training_tokens / self.train_batch_size_tokens)

    @property
    def examples_needed(self) -> float:
        """Return how many tokens of a streamed dataset the run needs, including those that are held out."""
        return self.steps * self.train_batch_size_tokens + (self.eval_tokens or 1 << 14)

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps

    @property
    def peak_learning_rate(self) -> float:
        """Return the rate that was set, or else one that falls with the length of the run."""
        rate = self.lr if self.learning_rate is None else self.learning_rate
        return min(max(0.04 / math.sqrt(self.steps), 2e-4), 4e-3) if rate is None else rate

    def learning_rate_for(self, width: int) -> float:
        """Return the peak learning rate of an SAE whose input has this width.

        A step turns a unit row by about the rate times the root of its width, so narrow rows get a higher default.
        """
        is_default = self.lr is None and self.learning_rate is None
        return self.peak_learning_rate * (min(max(768 / width, 1), 16) ** 0.5 if is_default else 1)

    @property
    def schedule_kwargs(self) -> dict[str, Any] | None:
        if self.lr_scheduler_type != "warmup_stable_decay" or self.lr_scheduler_kwargs:
            return self.lr_scheduler_kwargs
        steps = min(math.ceil(0.3 * self.steps), max(self.steps - self.get_warmup_steps(self.steps), 0))
        return {"num_decay_steps": steps, "decay_type": "linear"}

    @property
    def tokens_until_dead(self) -> int:
        """The number of tokens without firing after which a latent counts as dead."""
        return self.dead_after_tokens or self._tokens_in(self.steps // 50)

    def follow_first_release(self, saved: Mapping[str, Any]) -> None:
        """Put back the defaults that have changed since, for a run of release 0.1.0 with these `saved` settings."""
        for name in ("lr_scheduler_type", "adam_beta1", "adam_beta2"):
            if getattr(self, name) == getattr(SAEConfig, name):
                setattr(self, name, saved.get(name, getattr(TrainingConfig, name)))
        self.learning_rate = self.peak_learning_rate
        self.dead_after_tokens = self.dead_after_tokens or self._tokens_in(self.steps // 20)

    def _tokens_in(self, steps: int) -> int:
        return min(max(steps, 4) * self.train_batch_size_tokens, 10_000_000)

    def check(self) -> None:
        super().check()
        hooks = as_list(self.hook_name or [])
        if self.d_sae and self.expansion_factor:
            raise InputError("d_sae and expansion_factor say the same thing. Set only one.")
        if None not in (self.lr, self.learning_rate) and self.lr != self.learning_rate:
            raise InputError("lr and learning_rate disagree.")
        if self.num_train_epochs != 3:
            raise InputError("An SAE's run is as long as training_tokens; leave out num_train_epochs.")
        if self.fp16:
            raise InputError("Activations overflow fp16. Use bf16 or fp32.")
        if self.skip_connection and not self.hook_name_out:
            raise InputError("skip_connection is for a transcoder, which needs hook_name_out.")
        if self.hook_name_out and self.architecture not in ("topk", "batchtopk", "jumprelu"):
            raise InputError("A transcoder's architecture is topk, batchtopk or jumprelu.")
        if self.hook_name_out and len(as_list(self.hook_name_out)) != len(hooks):
            raise InputError("hook_name_out needs one name for each hook_name.")
        if len(set(hooks)) < len(hooks):
            raise InputError("hook_name holds a name twice.")
        if self.l1_coefficient and self.architecture not in ("standard", "gated"):
            raise InputError("l1_coefficient is for the standard and gated architectures.")
        if self.matryoshka_widths and self.architecture != "matryoshka_batchtopk":
            raise InputError("matryoshka_widths is for the matryoshka_batchtopk architecture.")
        if self.d_sae is not None:
            check_sparsity(max(as_list(self.k)), min(as_list(self.d_sae)))


def check_sparsity(k: int, d_sae: int) -> None:
    """Raise if an SAE has fewer latents than are to be active."""
    if k > d_sae:
        raise InputError(f"k={k} is more than the SAE's d_sae={d_sae} latents. Lower k or widen the SAE.")


@dataclass(kw_only=True)
class LatentsConfig(DataConfig):
    """The settings of `burnish latents` and `burnish.find_latents`."""

    num_latents: Count = option(10, "How many latents to list.")
    max_tokens: Count = option(20_000, "Read a random sample of about this many tokens of a dataset.")
    hook_name: str | None = option(None, "The hook to read. Defaults to the SAE's.")
    context_size: AtLeastTwo | None = option(None, "The most tokens in a context. Defaults to the SAE's.")
    dataset_text_field: str = option("text", "The dataset column that holds plain text.")
    seed: int = option(42, "The seed for the sample.")
    use_cpu: bool = option(False, "Use the CPU even if there is an accelerator.")
    bf16: bool = option(False, "Run the model in bf16.")
    trust_remote_code: bool = option(False, "Allow the model's repository to run its own code.")


@dataclass(kw_only=True)
class DiffConfig(DataConfig):
    """The settings of `burnish diff` and `burnish.diff`."""

    control: PathStr | Any = option(None, "A dataset of unrelated text, on which a rise in loss shows forgetting.")
    control_config: str | None = option(None, "The configuration of the control dataset, if it is on the Hub.")
    control_split: str = option("train", "The split of the control dataset.")
    sae: PathStr | None = option(None, "Explain the change with this saved SAE instead of training one.")
    layer: Index | None = option(None, "The layer in which to look for features. Defaults to the most changed.")
    on: Literal["completions", "all"] | None = option(
        None, "The tokens to score. Rows with a prompt default to completions, which include both models' own samples."
    )
    max_tokens: Count = option(20_000, "Compare the models on a random sample of about this many tokens.")
    max_prompts: Index = option(200, "Search the answers to this many prompts for triggers. 0 turns the search off.")
    context_size: AtLeastTwo = option(512, "The most tokens in a context. Longer rows are split.")
    dataset_text_field: str = option("text", "The dataset column that holds plain text.")
    seed: int = option(42, "The seed for the sample, the SAE and the random baseline.")
    use_cpu: bool = option(False, "Use the CPU even if there is an accelerator.")
    bf16: bool = option(False, "Run in bf16, which halves the memory but can hide or inflate a small change.")
    trust_remote_code: bool = option(False, "Allow the models' repositories to run their own code.")
    tune_cpu_allocator: bool = option(True, "On a CPU, make glibc keep freed memory and limit oneDNN's kernel cache.")

    def check(self) -> None:
        if self.sae is not None and self.layer is not None:
            raise InputError("An SAE has its own layer, so give only one of sae and layer.")
