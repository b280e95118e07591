"""The settings of supervised fine-tuning."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator

from burnish.config.language_model import AnswersConfig, Truncation
from burnish.config.settings import Count, Kwargs, Ratio, option
from burnish.utils import InputError

TextField = Annotated[str, BeforeValidator(lambda name: "text" if name is None else name)]  # Chats need none.


@dataclass(kw_only=True)
class SFTConfig(AnswersConfig):
    """The settings of supervised fine-tuning."""

    dataset_text_field: TextField = option("text", "The dataset column that holds plain text.")
    max_length: Count | None = option(1024, "Truncate sequences to this many tokens; none keeps every token.")
    truncation_mode: Truncation = option("keep_start", "Which end of a sequence to keep when it is truncated.")
    completion_only_loss: bool | None = option(None, "Train on completions only. Defaults to true for rows with one.")
    assistant_only_loss: bool = option(False, "Train on the assistant's turns only.")
    loss_type: Literal["nll", "chunked_nll", "dft"] = option("nll", "The loss; dft weights tokens by probability.")
    label_smoothing_factor: Ratio = option(0.0, "The share of each target that is spread over the whole vocabulary.")
    packing: bool = option(False, "Pack examples into sequences of max_length, which the batch size then counts.")
    packing_strategy: Literal["bfd", "bfd_split", "wrapped"] = option(
        "bfd", "bfd truncates long examples, bfd_split splits them, and wrapped cuts one stream of all tokens."
    )
    eval_packing: bool | None = option(None, "Pack the evaluation set. Defaults to the value of packing.")
    shuffle_dataset: bool = option(False, "Shuffle the examples before packing them.")
    dataset_kwargs: Kwargs | None = option(None, 'With {"skip_prepare_dataset": true}, rows are used as they are.')

    @property
    def skips_preparation(self) -> bool:
        """Whether `dataset_kwargs` asks for the rows to be used as they are."""
        return bool((self.dataset_kwargs or {}).get("skip_prepare_dataset"))

    def check(self) -> None:
        super().check()
        if self.label_smoothing_factor and self.loss_type == "dft":
            raise InputError("label_smoothing_factor does not apply to loss_type='dft'. Leave one out.")
        if (self.packing or self.eval_packing) and self.max_length is None:
            raise InputError("packing fills sequences to max_length, so max_length cannot be none.")
