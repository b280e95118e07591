"""Settings of sparse autoencoders, under SAELens's names."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from burnish.config.data import DataConfig
from burnish.config.settings import Count, Keywords, Location, NonNegative, Positive, as_list, option
from burnish.config.training import TrainingConfig
from burnish.utils.errors import InputError

Architecture = Literal["topk", "batchtopk", "matryoshka_batchtopk", "jumprelu", "gated", "standard"]
Counts = Count | Annotated[list[Count], Field(min_length=1)]
Hooks = str | Annotated[list[str], Field(min_length=1)]


@dataclass(kw_only=True)
class CaptureConfig(DataConfig):
    """How text becomes activations."""

    hook_name: Hooks | None = option(
        None, "Module paths, or names such as blocks.6.hook_resid_post. Unset: the middle block's output."
    )
    context_size: Annotated[int, Field(ge=2)] = option(128, "Most tokens in a context; longer rows are split.")
    prepend_bos: bool = option(True, "Begin each context with the start token, if the tokenizer has one.")
    exclude_special_tokens: bool = option(True, "Leave out a context's first position, start tokens and padding.")
    dataset_text_field: str = option("text", "The column that holds plain text.")
    model_init_kwargs: Keywords | None = option(None, "Arguments for from_pretrained, as JSON.")
    trust_remote_code: bool = option(False, "Let the model's repository run its own code.")


@dataclass(kw_only=True)
class SAEConfig(CaptureConfig, TrainingConfig):
    """Settings of SAE training. Several hooks, widths or values of k give one SAE for each combination."""

    resume_safe_fields = TrainingConfig.resume_safe_fields | {"eval_tokens", "cached_activations_path"}
    always_evaluates = True

    architecture: Architecture = option("topk", "How latents are made sparse.")
    d_sae: Counts | None = option(None, "Latents. Unset: expansion_factor times the width of the hook.")
    expansion_factor: Counts | None = option(None, "Latents for each input dimension. Unset: 16.")
    d_in: Count | None = option(None, "The hook's width, if it is to be checked.")
    k: Counts = option(32, "Active latents a token: exact for topk, and the target of the other architectures.")
    l1_coefficient: Positive | None = option(None, "For standard and gated. Unset: steered so that L0 is k.")
    matryoshka_widths: Annotated[list[Count], BeforeValidator(as_list)] | None = option(
        None, "The nested widths. Unset: a sixteenth, a quarter and the whole."
    )
    hook_name_out: Hooks | None = option(None, "Train a transcoder: for each hook, the one to predict.")
    skip_connection: bool = option(False, "Give a transcoder a linear path from its input to its output.")
    normalize_activations: Literal["expected_average_only_in", "none"] = option(
        "expected_average_only_in", "Train on inputs of unit variance. The saved SAE takes raw ones."
    )
    aux_loss_coefficient: NonNegative = option(1 / 32, "Weight of the loss that revives dead latents.")
    dead_after_tokens: Count | None = option(None, "Silence that makes a latent dead. Unset: 5% of the run, up to 10M.")

    training_tokens: Count = option(2_000_000, "Tokens to train on; the data repeats as needed.")
    train_batch_size_tokens: Count = option(4096, "Tokens in an optimizer step.")
    n_batches_in_buffer: Count = option(16, "Batches that are shuffled together; fewer if they exceed 2 GB.")
    cached_activations_path: Location | None = option(None, "Train on a folder from `burnish cache-activations`.")
    eval_tokens: Count | None = option(None, "Most tokens to evaluate on. Unset: all given, or 16,384 held out.")

    learning_rate: NonNegative | None = option(None, "Peak learning rate. Unset: lower for a longer run.")  # type: ignore[assignment]
    lr: NonNegative | None = option(None, "Another name for learning_rate.")
    warmup_steps: NonNegative = option(0.02, "Steps of warm-up; below 1, a share of the run.")
    max_grad_norm: NonNegative | None = option(None, "Clip the gradient to this norm.")

    @property
    def steps(self) -> int:
        return self.max_steps if self.max_steps > 0 else math.ceil(self.training_tokens / self.train_batch_size_tokens)

    @property
    def examples_needed(self) -> float:
        """Of a stream, in tokens, with enough to hold some out."""
        return self.steps * self.train_batch_size_tokens + (self.eval_tokens or 1 << 14)

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps

    @property
    def peak_learning_rate(self) -> float:
        given = self.lr if self.learning_rate is None else self.learning_rate
        return min(max(0.04 / math.sqrt(self.steps), 2e-4), 4e-3) if given is None else given

    @property
    def tokens_until_dead(self) -> int:
        batch = self.train_batch_size_tokens
        return self.dead_after_tokens or min(max(self.steps // 20, 4) * batch, 10_000_000)

    def check(self) -> None:
        super().check()
        conflicts = {
            "d_sae and expansion_factor say the same thing. Set only one": self.d_sae and self.expansion_factor,
            "lr and learning_rate disagree": None not in (self.lr, self.learning_rate)
            and self.lr != self.learning_rate,
            "An SAE's run is as long as training_tokens; leave out num_train_epochs": self.num_train_epochs != 3,
            "Activations overflow fp16. Use bf16 or fp32": self.fp16,
            "skip_connection is for a transcoder, which needs hook_name_out": self.skip_connection
            and not self.hook_name_out,
            "A transcoder's architecture is topk, batchtopk or jumprelu": self.hook_name_out
            and self.architecture not in ("topk", "batchtopk", "jumprelu"),
            "hook_name_out needs one name for each hook_name": self.hook_name_out
            and len(as_list(self.hook_name_out)) != len(as_list(self.hook_name or [])),
            "hook_name holds a name twice": len(set(as_list(self.hook_name or [])))
            < len(as_list(self.hook_name or [])),
            "l1_coefficient is for the standard and gated architectures": self.l1_coefficient
            and self.architecture not in ("standard", "gated"),
            "matryoshka_widths is for the matryoshka_batchtopk architecture": self.matryoshka_widths
            and self.architecture != "matryoshka_batchtopk",
        }
        for message, is_wrong in conflicts.items():
            if is_wrong:
                raise InputError(f"{message}.")
        if self.d_sae is not None:
            check_sparsity(max(as_list(self.k)), min(as_list(self.d_sae)))


def check_sparsity(k: int, d_sae: int) -> None:
    if k > d_sae:
        raise InputError(f"k={k} is more than the SAE's d_sae={d_sae} latents. Lower k or widen the SAE.")
