from dataclasses import dataclass
from typing import Literal

from burnish.config import trl_fields
from burnish.config.settings import Count, option
from burnish.config.training import LanguageModelConfig
from burnish.utils.errors import InputError


@dataclass(kw_only=True)
class SFTConfig(LanguageModelConfig):
    """Settings of supervised fine-tuning."""

    trl_only_fields = trl_fields.TRAINING | trl_fields.SFT

    dataset_text_field: str = option("text", "The column that holds plain text.")
    max_length: Count | None = option(1024, "Longest sequence in tokens; none keeps every token.")
    truncation_mode: Literal["keep_start", "keep_end"] = option("keep_start", "Which end of a long row stays.")
    completion_only_loss: bool | None = option(None, "Train on completions only. Unset: where a row has one.")
    assistant_only_loss: bool = option(False, "Train on the assistant's turns only.")
    loss_type: Literal["nll", "chunked_nll", "dft"] = option("nll", "dft weights each token's loss by its probability.")
    packing: bool = option(False, "Count the batch size in sequences filled to max_length.")
    packing_strategy: Literal["bfd", "bfd_split", "wrapped"] = option(
        "bfd", "bfd truncates long rows, bfd_split splits them, wrapped cuts one stream of tokens."
    )
    eval_packing: bool | None = option(None, "Packing for evaluation. Unset: as in training.")
    shuffle_dataset: bool = option(False, "Shuffle the rows before packing them.")

    def check(self) -> None:
        super().check()
        if (self.packing or self.eval_packing) and self.max_length is None:
            raise InputError("packing fills sequences to max_length, so max_length cannot be none.")
