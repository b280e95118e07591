"""The settings of the commands that use a finished model: `chat`, `eval` and `merge`."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from burnish.config.online import Draws, GRPOConfig, Seconds, StopStrings, TopP
from burnish.config.script import Paths
from burnish.config.settings import (
    Count,
    Entries,
    Floats,
    Index,
    Kwargs,
    NonNegative,
    OneOrMore,
    PathStr,
    Positive,
    Ratio,
    Settings,
    Size,
    field_types,
    option,
)
from burnish.config.training import Dtype, RowsConfig
from burnish.utils import InputError

_GREEDY: dict[str, Any] = {"temperature": 1.0, "top_k": 1}


@dataclass(kw_only=True)
class StoredModelConfig(Settings):
    """The settings with which a saved model, adapter or checkpoint is opened."""

    base_model_name_or_path: PathStr | None = option(None, "The base of an adapter, if it is not where that says.")
    model_init_kwargs: Kwargs | None = option(None, "Extra arguments for the model's from_pretrained, as JSON.")
    trust_remote_code: bool = option(False, "Allow the model's repository to run its own code.")

    @property
    def load_options(self) -> dict[str, Any]:
        """The arguments for the model's `from_pretrained`."""
        return {"trust_remote_code": self.trust_remote_code, **(self.model_init_kwargs or {})}


@dataclass(kw_only=True)
class MergeConfig(StoredModelConfig):
    """The settings of `burnish merge` and `burnish.merge`."""

    dtype: Dtype = option(None, "The merged model's dtype. Defaults to the base's, unless that rounds updates away.")


@dataclass(kw_only=True)
class InferenceConfig(StoredModelConfig):
    """What `chat` and `eval` share. A sampling setting that is unset has the default that the command documents."""

    temperature: NonNegative | None = option(None, "The sampling temperature. 0 always takes the likeliest token.")
    top_p: TopP | None = option(None, "Sample from the likeliest tokens whose probabilities add up to this.")
    top_k: Index | None = option(None, "Sample from this many of the likeliest tokens; 0 means all.")
    min_p: Ratio | None = option(None, "Skip tokens with less than this fraction of the top token's probability.")
    repetition_penalty: Positive | None = option(
        None, "Above 1, discourage tokens already in the prompt or the answer."
    )
    max_completion_length: Count = option(512, "The most tokens in an answer, with the results of its tools.")
    max_new_tokens: Count | None = option(None, "Another name for max_completion_length.")
    stop_strings: StopStrings | None = option(None, "Texts that end an answer, and that stay in it.")
    seed: int = option(42, "The seed for sampling.")
    chat_template_path: PathStr | None = option(None, "A Jinja file, or a tokenizer, to take the chat template from.")
    chat_template_kwargs: Kwargs | None = option(None, "Extra arguments for the chat template, as JSON.")
    fetch_image_urls: bool = option(False, "Download the images that are given as URLs.")

    max_tool_calling_iterations: Index | None = option(None, "The most turns of an answer whose tool calls are made.")
    tool_timeout: Seconds = option(300.0, "The seconds after which a tool call counts as failed.")
    tool_threads: Index = option(256, "How many plain tools run at once. With 0 they run in turn, with no timeout.")

    use_cpu: bool = option(False, "Use the CPU even if there is an accelerator.")
    bf16: bool | None = option(None, "Compute in bf16. If unset, a CPU computes in fp32 where that fits its memory.")
    load_in_4bit: bool = option(False, "Quantize the model to 4 bits, as QLoRA does, which changes results.")
    memory_budget: Size | None = option(None, "The peak memory to plan for, such as 4GB. Defaults to most of it.")

    @property
    def filters_tokens(self) -> bool:
        """Whether a setting is given that makes sense only with sampling."""
        return any(value is not None for value in (self.top_p, self.top_k, self.min_p))

    def sampling_args(self, **defaults: Any) -> GRPOConfig:
        """Return these settings as the samplers take them. Those that are unset get the `defaults`."""
        names = field_types(type(self)).keys() & field_types(GRPOConfig).keys() - {"num_generations"}
        values = defaults | {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        values["max_completion_length"] = self.max_new_tokens or self.max_completion_length
        return GRPOConfig(**values | (_GREEDY if values.get("temperature") == 0 else {}))


@dataclass(kw_only=True)
class ChatConfig(InferenceConfig):
    """The settings of `burnish chat` and `burnish.chat`."""

    max_completion_length: Count = option(1024, "The most tokens in an answer, with the results of its tools.")
    system: str | None = option(None, "The system message.")
    images: Paths = option([], "The image files that go with the first message.")
    interventions: Entries | None = option(None, "Directions to ablate or steer, as JSON, as in training.")


@dataclass(kw_only=True)
class EvalConfig(RowsConfig, InferenceConfig):
    """The settings of `burnish eval` and `burnish.evaluate`."""

    max_rows: Count | None = option(None, "Use only the first rows. An environment without a dataset plays 100.")
    max_length: Count | None = option(None, "Truncate a prompt with its reference answer to this many tokens.")
    dataset_text_field: str = option("text", "The dataset column that holds plain text.")
    num_generations: Annotated[Index, Field(le=1 << 16)] | None = option(
        None, "The answers to sample for each row; 0 samples none. Defaults to 1, or to the largest pass_at_k."
    )
    pass_at_k: Annotated[list[Draws], OneOrMore] | None = option(
        None, "The values of k for pass@k. With several answers a row, it defaults to 1 and their number."
    )
    pass_threshold: float = option(1.0, "An answer passes if its reward is at least this.")
    reward_weights: Floats | None = option(None, "The weight of each reward function in their sum. Defaults to 1.")

    @property
    def answers_per_row(self) -> int:
        """The number of answers that are sampled for each row."""
        return max(self.pass_at_k or [1]) if self.num_generations is None else self.num_generations

    @property
    def sampling_temperature(self) -> float:
        """The temperature.

        Unless it is set, it is 1 with several answers a row or a filter such as `top_p`, and else 0.
        """
        return float(self.answers_per_row > 1 or self.filters_tokens) if self.temperature is None else self.temperature

    @property
    def k_values(self) -> list[int]:
        """The values of k for which pass@k is reported."""
        return sorted({*(self.pass_at_k or ((1, self.answers_per_row) if self.answers_per_row > 1 else ()))})

    def check(self) -> None:
        if self.pass_at_k and max(self.pass_at_k) > self.answers_per_row:
            raise InputError(f"pass@{max(self.pass_at_k)} needs a num_generations of at least {max(self.pass_at_k)}.")
