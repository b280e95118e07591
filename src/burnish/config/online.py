"""The settings of the methods that learn from completions that the model generates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from burnish.config import trl_fields
from burnish.config.language_model import LanguageModelConfig
from burnish.config.preference import SyncConfig
from burnish.config.settings import (
    Count,
    Floats,
    Index,
    Kwargs,
    NonNegative,
    OneOrMore,
    PathStr,
    Positive,
    Ratio,
    option,
)
from burnish.config.training import MAX_SECONDS
from burnish.utils import InputError

_GENERATION_KEYS = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "suppress_tokens", "eos_token_id", "stop_strings",
)  # fmt: skip
_HARMLESS_KEYS = ("pad_token_id", "bos_token_id", "use_cache", "cache_implementation")
_LOGGING_FIELDS = {"log_completions", "num_completions_to_print", "log_unique_prompts"}
_SERVER_FIELDS = {"vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout"}
_SCALES = {True: "group", "true": "group", False: "none", "false": "none"}
RewardScale = Annotated[Literal["group", "batch", "none"], BeforeValidator(lambda name: _SCALES.get(name, name))]
TokenIds = Annotated[list[Index], OneOrMore]
StopStrings = Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMore]
Draws = Annotated[Count, Field(le=1 << 16)]
GroupSize = Annotated[int, Field(ge=2, le=1 << 16)]
Port = Annotated[Count, Field(le=65_535)]
Seconds = Annotated[Positive, Field(le=MAX_SECONDS)]
TopP = Annotated[float, Field(gt=0, le=1)]
Range = Annotated[Floats, Field(min_length=2, max_length=2)]
Betas = Annotated[list[Positive], OneOrMore, Field(min_length=1)]
Correction = Literal["sequence_mask", "sequence_truncate", "token_mask", "token_truncate"]
GRPOLoss = Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]
Aggregation = Literal["sum_then_normalize", "normalize_then_sum"]


@dataclass(kw_only=True)
class SamplingConfig(LanguageModelConfig):
    """The settings of every method that samples completions as it trains."""

    trl_only_fields = trl_fields.TRAINING | trl_fields.SAMPLING
    resume_safe_fields = LanguageModelConfig.resume_safe_fields | _LOGGING_FIELDS | _SERVER_FIELDS
    learning_rate: NonNegative = option(1e-6, "The peak learning rate.")
    disable_dropout: bool = option(False, "Turn dropout off during training. It is always off during generation.")
    remove_unused_columns: bool | None = option(False, "It has no effect: reward functions get all columns.")
    shuffle_dataset: bool = option(True, "Shuffle the prompts in each epoch.")
    chat_template_kwargs: Kwargs | None = option(None, "Extra arguments for the chat template, as JSON.")

    max_completion_length: Count = option(512, "The most tokens to generate for a completion.")
    temperature: Positive = option(1.0, "The sampling temperature, which divides the logits.")
    top_p: TopP = option(1.0, "Sample from the likeliest tokens whose probabilities add up to this.")
    top_k: Index | None = option(0, "Sample from this many of the likeliest tokens; 0 means all, and 1 is greedy.")
    min_p: Ratio | None = option(None, "Skip tokens with less than this fraction of the top token's probability.")
    repetition_penalty: Positive = option(1.0, "Above 1, discourage tokens already in the prompt or the completion.")
    suppress_tokens: TokenIds | None = option(None, "The ids of tokens that are never sampled.")
    eos_token_id: TokenIds | None = option(None, "The ids that end a completion. Defaults to the model's end tokens.")
    stop_strings: StopStrings | None = option(None, "Texts that end a completion, and that stay in it.")
    generation_kwargs: Kwargs | None = option(None, "JSON that overrides the fields from temperature to stop_strings.")

    use_vllm: bool = option(False, "Generate with a running `vllm serve`. Without a server, burnish generates itself.")
    vllm_mode: Literal["colocate", "server"] = option(
        "colocate",
        "With server, use_vllm samples from a vLLM server; a base URL implies that. With colocate, burnish samples.",
    )
    vllm_server_base_url: str | None = option(None, "The vLLM server's URL, which overrides its host and port.")
    vllm_server_host: str = option("127.0.0.1", "The vLLM server's host.")
    vllm_server_port: Port = option(8000, "The vLLM server's port.")
    vllm_server_timeout: Seconds = option(240.0, "The seconds to wait for a server that is starting or is down.")
    vllm_importance_sampling_correction: bool = option(True, "Weight the loss by the policy-to-vLLM probability ratio.")
    vllm_importance_sampling_mode: Correction = option(
        "sequence_mask",
        "Take the policy-to-vLLM ratio per token or per sequence, and mask or truncate it outside its bounds.",
    )
    vllm_importance_sampling_clip_min: NonNegative | None = option(None, "The lower bound of the policy-to-vLLM ratio.")
    vllm_importance_sampling_clip_max: Positive | None = option(3.0, "The upper bound of the policy-to-vLLM ratio.")

    log_completions: bool = option(False, "Save every completion in output_dir, and print some with each log.")
    num_completions_to_print: Index | None = option(None, "The number of completions to print. Defaults to 4.")
    log_unique_prompts: bool = option(False, "Print only one completion per prompt.")

    @property
    def shuffles(self) -> bool:
        return super().shuffles and self.shuffle_dataset

    @property
    def server_url(self) -> str | None:
        """Return the vLLM server's URL, or None if the built-in sampler generates."""
        default = f"http://{self.vllm_server_host}:{self.vllm_server_port}" if self.vllm_mode == "server" else None
        return (self.vllm_server_base_url or default) if self.use_vllm else None

    def check(self) -> None:
        super().check()
        if (url := self.server_url) is not None and not url.startswith(("http://", "https://")):
            raise InputError(f"vllm_server_base_url must begin with http:// or https://, not {url!r}.")
        for name, value in (self.generation_kwargs or {}).items():
            if name in _GENERATION_KEYS:
                setattr(self, name, value)
            elif name == "stop":  # vLLM's name
                self.stop_strings = value
            elif name == "max_new_tokens":
                self.max_completion_length = value
            elif name not in _HARMLESS_KEYS and (name, value) not in (("do_sample", True), ("num_beams", 1)):
                raise InputError(f"generation_kwargs cannot hold {name!r}. It takes {', '.join(_GENERATION_KEYS)}.")


@dataclass(kw_only=True)
class RewardedConfig(SamplingConfig):
    """The settings of every method that scores its completions with reward functions."""

    reward_weights: Floats | None = option(None, "The weight of each reward function. Defaults to 1 for all.")


@dataclass(kw_only=True)
class GroupConfig(RewardedConfig, SyncConfig):
    """The settings that GRPO and RLOO share. The batch size counts completions, and one prompt's form a group."""

    resume_safe_fields = RewardedConfig.resume_safe_fields | {"tool_threads"}
    num_generations: GroupSize = option(8, "The number of completions to generate for each prompt.")
    num_generations_eval: Draws | None = option(None, "The completions per evaluation prompt, if not num_generations.")
    generation_batch_size: Count | None = option(None, "The completions to generate at once. Defaults to one step's.")
    steps_per_generation: Count | None = option(
        None,
        "Another way to set generation_batch_size: as a multiple of batch_size, "
        "or without that of per_device_train_batch_size times the number of processes.",
    )
    num_iterations: Count = option(1, "The number of training passes over each batch of generated completions.")
    beta: NonNegative = option(0.0, "The weight of the KL penalty. At 0, no reference model is loaded.")
    epsilon: NonNegative = option(0.2, "The probability ratio is clipped below 1 - epsilon.")
    epsilon_high: NonNegative | None = option(None, "The upper clipping range. Defaults to epsilon, or 5 for cispo.")
    mask_truncated_completions: bool = option(False, "Do not train on completions that reach max_completion_length.")
    dynamic_sampling: bool = option(False, "Replace groups whose rewards are all equal with groups of other prompts.")
    dynamic_sampling_attempts: Draws = option(4, "How many times a generation batch may draw replacement groups.")

    max_tool_calling_iterations: Index | None = option(None, "The most turns of an episode whose tool calls are made.")
    tool_timeout: Seconds = option(300.0, "The seconds after which a tool call counts as failed.")
    tool_threads: Index = option(256, "How many plain tools run at once. With 0 they run in turn, with no timeout.")
    max_tool_result_chars: Count = option(100_000, "A longer result of a tool counts as a failure.")

    @property
    def completions_per_round(self) -> int:
        """Return how many completions are generated at once: at least a step's, which share their weights anyway."""
        by_steps = (self.steps_per_generation or 0) * (self.batch_size or self.examples_per_micro_step)
        return max(self.generation_batch_size or by_steps, self.examples_per_step)

    @property
    def steps_per_round(self) -> int:
        """The number of optimizer steps that train on one generation batch."""
        return self.completions_per_round // self.examples_per_step * self.num_iterations

    @property
    def examples_needed(self) -> float | None:
        completions = super().examples_needed
        return completions and (completions + self.completions_per_round) / self.num_generations

    def check(self) -> None:
        super().check()
        if self.sync_ref_model and not self.beta:
            raise InputError("sync_ref_model needs a beta above 0. Without one, there is no reference model.")
        if self.generation_batch_size and self.steps_per_generation:
            raise InputError("generation_batch_size and steps_per_generation say the same thing. Set only one.")
        size, step, group = self.completions_per_round, self.examples_per_step, self.num_generations
        if size % step:
            raise InputError(f"{size} samples at once do not make whole steps of {step}. Draw {_nearest(size, step)}.")
        if size % group:
            divisors = ", ".join(str(count) for count in range(2, min(size, 64) + 1) if size % count == 0)
            alternative = f", or set num_generations to one of {divisors}" if divisors else ""
            problem = f"The batch size counts samples, and {size} do not make whole groups of num_generations={group}"
            raise InputError(f"{problem}. Use a batch size of {_nearest(size, group)}{alternative}.")


def _nearest(size: int, unit: int) -> str:
    return " or ".join(str(unit * multiple) for multiple in (size // unit, size // unit + 1) if multiple)


@dataclass(kw_only=True)
class GRPOConfig(GroupConfig):
    """The settings of group relative policy optimization."""

    trl_only_fields = trl_fields.TRAINING | trl_fields.SAMPLING | trl_fields.GRPO
    loss_type: GRPOLoss = option("dapo", "The loss, which also decides how token losses are averaged.")
    importance_sampling_level: Literal["token", "sequence"] = option("token", "Take ratios per token or per sequence.")
    delta: Positive | None = option(None, "An upper bound on the probability ratio, even for negative advantages.")
    scale_rewards: RewardScale = option("group", "Divide advantages by the reward deviation of the group or the batch.")
    use_bias_correction_kl: bool = option(True, "Weight the KL penalty by the ratio, so that its gradient is unbiased.")
    multi_objective_aggregation: Aggregation = option(
        "sum_then_normalize", "normalize_then_sum normalizes each reward function within its group before adding them."
    )
    off_policy_mask_threshold: NonNegative | None = option(
        None, "Skip a completion with a negative advantage once its mean KL divergence to the sampler exceeds this."
    )
    cast_lm_head_to_fp32: bool = option(False, "Compute the logits in fp32, in sampling and in training.")
    vllm_importance_sampling_cap: Positive | None = option(None, "The old name of vllm_importance_sampling_clip_max.")

    sapo_temperature_pos: Positive = option(1.0, "How sharply sapo's gate closes, for positive advantages.")
    sapo_temperature_neg: Positive = option(1.05, "How sharply sapo's gate closes, for the other advantages.")
    vespo_k_pos: float = option(2.0, "The power of the ratio in vespo's weight, for advantages of 0 or more.")
    vespo_lambda_pos: NonNegative = option(3.0, "The decay rate of vespo's weight, for advantages of 0 or more.")
    vespo_k_neg: float = option(3.0, "The power of the ratio in vespo's weight, for negative advantages.")
    vespo_lambda_neg: NonNegative = option(2.0, "The decay rate of vespo's weight, for negative advantages.")

    top_entropy_quantile: Ratio = option(1.0, "Train only this fraction of a step's tokens, those of highest entropy.")
    entropy_coef: float = option(0.0, "The weight of a bonus for the mean entropy of the trained tokens.")
    use_adaptive_entropy: bool = option(
        False, "Give the entropy bonus only while the entropy is below entropy_target, and adapt its weight."
    )
    entropy_target: NonNegative = option(0.2, "The adaptive weight rises while the entropy, in nats, is at most this.")
    entropy_coef_delta: NonNegative = option(0.005, "How far the adaptive entropy weight moves in a step.")
    entropy_coef_min: float = option(0.0, "The lowest value of the adaptive entropy weight.")
    entropy_coef_max: float = option(1.0, "The highest value of the adaptive entropy weight.")

    @property
    def is_stale(self) -> bool:
        """Return whether a round is sampled with older weights than those of its first step."""
        return False

    def check(self) -> None:
        super().check()
        if self.vllm_importance_sampling_cap is not None:
            self.vllm_importance_sampling_clip_max = self.vllm_importance_sampling_cap
        if self.entropy_coef_min > self.entropy_coef_max:
            raise InputError(f"entropy_coef_min={self.entropy_coef_min} lies above entropy_coef_max.")
        corrects_sequences = self.vllm_importance_sampling_correction and "seq" in self.vllm_importance_sampling_mode
        if self.loss_type == "vespo" and (self.server_url or self.is_stale) and corrects_sequences:
            raise InputError("With the vespo loss, vllm_importance_sampling_mode must be token_truncate or token_mask.")

    def notices(self) -> Iterator[str]:
        """Yield a warning for each combination of settings that works, but probably not as it was meant to."""
        loss, is_by_sequence = self.loss_type, self.importance_sampling_level == "sequence"
        if loss == "luspo" and not is_by_sequence:
            yield "LUSPO's paper takes one ratio for a completion. For that, set importance_sampling_level='sequence'."
        if loss == "vespo" and is_by_sequence:
            yield "importance_sampling_level has no effect on the vespo loss, which always weights whole completions."
        elif is_by_sequence and loss not in ("grpo", "sapo", "luspo"):
            yield f"The {loss} loss sums over tokens, so a longer completion counts more. GSPO is loss_type='grpo'."
        if self.multi_objective_aggregation == "normalize_then_sum" and self.scale_rewards == "none":
            yield "scale_rewards has no effect with normalize_then_sum, which always divides by the deviations."


@dataclass(kw_only=True)
class RLOOConfig(GroupConfig):
    """The settings of REINFORCE with a leave-one-out baseline."""

    num_generations: GroupSize = option(2, "The number of completions to generate for each prompt.")
    beta: NonNegative = option(0.05, "The weight of the KL penalty in the reward. At 0, no reference model is loaded.")
    normalize_advantages: bool = option(False, "Divide the advantages by their standard deviation.")
    reward_clip_range: Range | None = option(None, "Clip rewards to this minimum and maximum.")


@dataclass(kw_only=True)
class OnlineDPOConfig(RewardedConfig):
    """The settings of online DPO. The batch size counts prompts, and every prompt gives one pair."""

    trl_only_fields = trl_fields.TRAINING | trl_fields.SAMPLING | trl_fields.FIXED_REFERENCE
    learning_rate: NonNegative = option(5e-7, "The peak learning rate.")
    disable_dropout: bool = option(True, "Turn dropout off during training.")
    router_aux_loss_coef: NonNegative | None = option(0.0, "The weight of the MoE load-balancing loss.")
    temperature: Positive = option(0.9, "The sampling temperature, which divides the logits in generation only.")
    max_completion_length: Count = option(64, "The most tokens to generate for a completion.")
    max_new_tokens: Count | None = option(None, "Another name for max_completion_length.")
    max_length: Count | None = option(512, "The most tokens in prompt plus completion. A long prompt keeps its end.")
    beta: Betas = option([0.1], "Higher values keep the policy closer to the reference. A list gives one per epoch.")
    loss_type: Literal["sigmoid", "ipo"] = option("sigmoid", "The loss of a preference pair.")
    missing_eos_penalty: NonNegative | None = option(None, "Subtract this from the reward of unfinished completions.")
    reward_model_path: PathStr | None = option(None, "The reward model to use if no reward_funcs are given.")

    def check(self) -> None:
        self.max_completion_length = self.max_new_tokens or self.max_completion_length
        super().check()  # generation_kwargs may override it.
        if self.max_length is not None and self.max_length <= self.max_completion_length:
            raise InputError(f"max_length={self.max_length} leaves no room for a prompt beside the new tokens.")


@dataclass(kw_only=True)
class DistillationConfig(SamplingConfig):
    """The settings of distillation from a teacher model."""

    trl_only_fields = trl_fields.TRAINING | trl_fields.SAMPLING | trl_fields.FIXED_REFERENCE
    router_aux_loss_coef: NonNegative | None = option(0.0, "The weight of the MoE load-balancing loss.")
    teacher_model_name_or_path: PathStr | None = option(None, "The teacher model, as a Hub name or a folder.")
    teacher_model_revision: str | None = option(None, "The branch, tag or commit of the teacher model.")
    teacher_model_init_kwargs: Kwargs | None = option(None, "Arguments for the teacher's from_pretrained, as JSON.")
    beta: Ratio = option(1.0, "The loss is the forward KL at 0, the reverse KL at 1, and a generalized JSD between.")
    lmbda: Ratio = option(1.0, "The fraction of examples that use the student's completion instead of the dataset's.")
