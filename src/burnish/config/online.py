"""Settings of the methods that learn from the model's own samples."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from burnish.config import trl_fields
from burnish.config.settings import Count, Keywords, Location, NonNegative, Positive, Share, as_list, option
from burnish.config.training import LanguageModelConfig
from burnish.utils.errors import InputError

TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(as_list)]
Numbers = Annotated[list[float], BeforeValidator(as_list)]
GroupSize = Annotated[int, Field(ge=2)]
_GENERATION_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "suppress_tokens", "eos_token_id")


def _scaling(value: Any) -> Any:
    return {True: "group", "true": "group", False: "none", "false": "none"}.get(value, value)


@dataclass(kw_only=True)
class SamplingConfig(LanguageModelConfig):
    trl_only_fields = trl_fields.TRAINING | trl_fields.SAMPLING
    resume_safe_fields = LanguageModelConfig.resume_safe_fields | {
        "log_completions",
        "num_completions_to_print",
        "log_unique_prompts",
    }
    resume_safe_fields |= {f"vllm_server_{each}" for each in ("base_url", "host", "port", "timeout")}

    learning_rate: NonNegative = option(1e-6, "Peak learning rate.")
    disable_dropout: bool = option(False, "Train with dropout off. Sampling never has it.")
    shuffle_dataset: bool = option(True, "Shuffle the prompts in each epoch.")
    chat_template_kwargs: Keywords | None = option(None, "Arguments for the chat template, as JSON.")

    max_completion_length: Count = option(512, "Most new tokens in a sample.")
    temperature: Positive = option(1.0, "Divides the logits.")
    top_p: Annotated[float, Field(gt=0, le=1)] = option(1.0, "Sample from the likeliest tokens up to this mass.")
    top_k: Annotated[int, Field(ge=0)] | None = option(0, "Sample from this many tokens; 0 is all, 1 is greedy.")
    min_p: Share | None = option(None, "Leave out tokens below this share of the likeliest one's probability.")
    repetition_penalty: Positive = option(1.0, "Above 1, discourages the tokens of the prompt and the sample.")
    suppress_tokens: TokenIds | None = option(None, "Ids that are never sampled.")
    eos_token_id: TokenIds | None = option(None, "Ids that end a sample. Unset: the model's and the template's.")
    generation_kwargs: Keywords | None = option(None, "The seven fields above, as JSON; these take precedence.")

    use_vllm: bool = option(
        False, "Sample from a running `vllm serve`. Without a server, the built-in sampler is used."
    )
    vllm_mode: Literal["colocate", "server"] = option("colocate", "server is implied by vllm_server_base_url.")
    vllm_server_base_url: str | None = option(None, "Such as http://127.0.0.1:8000. Unset: the next two.")
    vllm_server_host: str = option("127.0.0.1", "The server's host.")
    vllm_server_port: Count = option(8000, "The server's port.")
    vllm_server_timeout: Positive = option(240.0, "Seconds to wait for the server to come up, and for each answer.")
    vllm_importance_sampling_correction: bool = option(True, "Weight the loss by the ratio of trainer to server.")
    vllm_importance_sampling_mode: Literal["sequence_mask", "sequence_truncate", "token_mask", "token_truncate"] = (
        option("sequence_mask", "One ratio a sample or one a token; beyond the next two it becomes 0 or is clipped.")
    )
    vllm_importance_sampling_clip_min: NonNegative | None = option(None, "The lowest such ratio.")
    vllm_importance_sampling_clip_max: Positive | None = option(3.0, "The highest such ratio.")

    log_completions: bool = option(False, "Save every sample, and show some at each log.")
    num_completions_to_print: Annotated[int, Field(ge=0)] | None = option(None, "How many to show. Unset: 4.")
    log_unique_prompts: bool = option(False, "Show one sample a prompt.")

    @property
    def shuffles(self) -> bool:
        return super().shuffles and self.shuffle_dataset

    @property
    def server_url(self) -> str | None:
        if not self.use_vllm:
            return None
        by_parts = f"http://{self.vllm_server_host}:{self.vllm_server_port}"
        return self.vllm_server_base_url or (by_parts if self.vllm_mode == "server" else None)

    def check(self) -> None:
        super().check()
        if (url := self.server_url) is not None and not url.startswith(("http://", "https://")):
            raise InputError(f"vllm_server_base_url must begin with http:// or https://, not {url!r}.")
        for name, value in (self.generation_kwargs or {}).items():
            if name in _GENERATION_KEYS:
                setattr(self, name, value)
            elif (name, value) != ("do_sample", True):
                raise InputError(f"generation_kwargs cannot hold {name!r}. It takes {', '.join(_GENERATION_KEYS)}.")


@dataclass(kw_only=True)
class RewardedConfig(SamplingConfig):
    reward_weights: Numbers | None = option(None, "A weight for each reward function.")


@dataclass(kw_only=True)
class GroupConfig(RewardedConfig):
    """The batch size counts samples, and a group is one prompt's."""

    num_generations: GroupSize = option(8, "Samples of each prompt.")
    num_generations_eval: Count | None = option(None, "Samples of each evaluation prompt. Unset: as in training.")
    generation_batch_size: Count | None = option(None, "Samples drawn at once. Unset: one step's.")
    steps_per_generation: Count | None = option(
        None, "The same, in units of batch_size, or without it of per_device_train_batch_size."
    )
    num_iterations: Count = option(1, "Passes over each batch of samples.")
    beta: NonNegative = option(0.0, "Weight of the KL to the reference; 0 needs no reference.")
    epsilon: NonNegative = option(0.2, "How far a ratio may fall before it is clipped.")
    epsilon_high: NonNegative | None = option(None, "How far it may rise. Unset: epsilon, or 5 under cispo.")
    mask_truncated_completions: bool = option(False, "Do not train on samples that hit the length limit.")
    dynamic_sampling: bool = option(False, "Replace groups whose rewards tie with other prompts' groups.")
    dynamic_sampling_attempts: Count = option(4, "How often a round may draw replacements.")

    @property
    def completions_per_round(self) -> int:
        unit = self.batch_size or self.examples_per_micro_step
        asked = self.generation_batch_size or (self.steps_per_generation or 0) * unit
        return max(asked, self.examples_per_step)  # smaller draws within one step all come from the same weights

    @property
    def examples_needed(self) -> float | None:
        samples = super().examples_needed
        return samples and (samples + self.completions_per_round) / self.num_generations

    def check(self) -> None:
        super().check()
        step, group = self.examples_per_step, self.num_generations
        if self.generation_batch_size and self.steps_per_generation:
            raise InputError("generation_batch_size and steps_per_generation say the same thing. Set only one.")
        if (size := self.completions_per_round) % step:
            raise InputError(f"{size} samples at once do not make whole steps of {step}. Draw {_near(size, step)}.")
        if size % group:
            fitting = [str(each) for each in range(2, min(size, 64) + 1) if size % each == 0]
            other = f", or set num_generations to one of {', '.join(fitting)}" if fitting else ""
            raise InputError(
                f"The batch size counts samples, and {size} do not make whole groups of num_generations={group}. "
                f"Use a batch size of {_near(size, group)}{other}."
            )


def _near(size: int, unit: int) -> str:
    return " or ".join(str(unit * each) for each in (size // unit, size // unit + 1) if each)


@dataclass(kw_only=True)
class GRPOConfig(GroupConfig):
    """Settings of group relative policy optimization."""

    trl_only_fields = trl_fields.TRAINING | trl_fields.SAMPLING | trl_fields.GRPO

    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo"] = option("dapo", "The loss and its denominator.")
    importance_sampling_level: Literal["token", "sequence"] = option("token", "One ratio a token, or one a sample.")
    delta: Positive | None = option(None, "A cap on the ratio, also where the advantage is negative.")
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling)] = option(
        "group", "Whose standard deviation divides the advantages."
    )
    use_bias_correction_kl: bool = option(True, "Weight the KL by the ratio, which makes its gradient unbiased.")


@dataclass(kw_only=True)
class RLOOConfig(GroupConfig):
    """Settings of REINFORCE with a leave-one-out baseline."""

    num_generations: GroupSize = option(2, "Samples of each prompt.")
    beta: NonNegative = option(0.05, "Weight of the KL that is taken off each reward; 0 needs no reference.")
    normalize_advantages: bool = option(False, "Divide the advantages by their standard deviation.")
    reward_clip_range: Annotated[Numbers, Field(min_length=2, max_length=2)] | None = option(
        None, "The lowest and the highest reward."
    )


@dataclass(kw_only=True)
class OnlineDPOConfig(RewardedConfig):
    """Settings of online DPO. The batch size counts prompts, each of which gives one pair."""

    learning_rate: NonNegative = option(5e-7, "Peak learning rate.")
    disable_dropout: bool = option(True, "Train with dropout off.")
    router_aux_loss_coef: NonNegative | None = option(0.0, "Weight of the experts' balancing loss.")
    temperature: Positive = option(0.9, "Divides the logits in sampling.")
    max_completion_length: Count = option(64, "Most new tokens in a sample.")
    max_new_tokens: Count | None = option(None, "Another name for max_completion_length.")
    max_length: Count | None = option(512, "Longest prompt and sample; a longer prompt keeps its end.")
    beta: Annotated[list[Positive], BeforeValidator(as_list), Field(min_length=1)] = option(
        [0.1], "How firmly the model is held to the reference; several values go by epoch."
    )
    loss_type: Literal["sigmoid", "ipo"] = option("sigmoid", "The loss of a pair.")
    missing_eos_penalty: NonNegative | None = option(None, "Taken off the reward of a sample that does not end.")
    reward_model_path: Location | None = option(None, "The reward model, if no reward_funcs are given.")

    def check(self) -> None:
        super().check()
        self.max_completion_length = self.max_new_tokens or self.max_completion_length
        if self.max_length is not None and self.max_length <= self.max_completion_length:
            raise InputError(f"max_length={self.max_length} leaves no room for a prompt beside the new tokens.")


@dataclass(kw_only=True)
class DistillationConfig(SamplingConfig):
    """Settings of distillation."""

    router_aux_loss_coef: NonNegative | None = option(0.0, "Weight of the experts' balancing loss.")
    teacher_model_name_or_path: Location | None = option(None, "The teacher, unless teacher_model is passed.")
    teacher_model_revision: str | None = option(None, "A branch, tag or commit of the teacher.")
    teacher_model_init_kwargs: Keywords | None = option(None, "Arguments for the teacher's from_pretrained, as JSON.")
    beta: Share = option(1.0, "0 is the forward KL, 1 the reverse KL, and between them the generalised JSD.")
    lmbda: Share = option(1.0, "The share of rows on the student's samples; the rest use the dataset's completions.")
