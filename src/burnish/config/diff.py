"""Settings of `burnish diff`."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from burnish.config.data import DataConfig
from burnish.config.settings import Count, Location, option
from burnish.utils.errors import InputError


@dataclass(kw_only=True)
class DiffConfig(DataConfig):
    control: Location | Any = option(None, "Unrelated text, on which a rise in loss shows forgetting.")
    control_config: str | None = option(None, "The configuration of a control from the Hub.")
    control_split: str = option("train", "The control's split.")
    sae: Location | None = option(None, "Explain the change with this SAE, and train none.")
    layer: Annotated[int, Field(ge=0)] | None = option(
        None, "Look for features here. Unset: where the change is largest."
    )
    max_tokens: Count = option(50_000, "Compare on a random sample of about this many tokens.")
    context_size: Annotated[int, Field(ge=2)] = option(512, "Most tokens in a context; longer rows are split.")
    dataset_text_field: str = option("text", "The column that holds plain text.")
    seed: int = option(42, "Seeds the sample, the SAE and the random directions.")
    use_cpu: bool = option(False, "Use the CPU even if there is an accelerator.")
    bf16: bool = option(False, "Halve the memory. Its rounding hides or inflates a small change.")
    trust_remote_code: bool = option(False, "Let the models' repositories run their own code.")

    def check(self) -> None:
        if self.sae is not None and self.layer is not None:
            raise InputError("An SAE has its own layer, so give only one of sae and layer.")
