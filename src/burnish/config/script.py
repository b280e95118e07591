"""What the command needs beside a method's config: where the model and the data are."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator

from burnish.config import trl_fields
from burnish.config.settings import Count, Location, Positive, Settings, Share, as_list, option

Names = Annotated[list[str], BeforeValidator(as_list)]


@dataclass(kw_only=True)
class ModelConfig(Settings):
    trl_only_fields = trl_fields.MODEL

    model_name_or_path: Location | None = option(None, "A Hub name or a folder. Required.")
    model_revision: str | None = option(None, "A branch, tag or commit of the model.")
    attn_implementation: str | None = option(None, "The model's attention wherever rows cannot be packed.")
    use_peft: bool = option(False, "Train a LoRA adapter instead of the whole model.")
    lora_r: Count = option(16, "LoRA's rank.")
    lora_alpha: Positive = option(32, "LoRA's scale is lora_alpha / lora_r.")
    lora_dropout: Share = option(0.05, "Dropout on the adapter's input.")
    lora_target_modules: Names | None = option(None, "Layers to adapt. Unset: peft's choice, else all-linear.")
    lora_target_parameters: Names | None = option(None, "Parameters to adapt.")
    lora_modules_to_save: Names | None = option(None, "Modules to train in full beside the adapter.")
    use_rslora: bool = option(False, "Scale by lora_alpha / sqrt(lora_r).")
    use_dora: bool = option(False, "Also train each weight's magnitude (DoRA).")
    load_in_4bit: bool = option(
        False, "Hold the adapter's base in 4 bits, through bitsandbytes. It changes the result."
    )
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = option("nf4", "The 4-bit code.")
    use_bnb_nested_quant: bool = option(False, "Also quantize the 4-bit blocks' scales.")


class DatasetEntry(BaseModel, extra="forbid"):
    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: Positive | None = None
    weight: Positive | None = None


@dataclass(kw_only=True)
class ScriptArguments(Settings):
    trl_only_fields = trl_fields.SCRIPT

    dataset_name: Names | None = option(None, "Files, folders, globs or Hub names. Required, unless datasets is given.")
    dataset_weights: Annotated[list[Positive], BeforeValidator(as_list)] | None = option(
        None, "Each dataset's share of the rows; smaller ones repeat. Unset: each row once."
    )
    datasets: list[DatasetEntry] | None = option(None, "For a YAML file: a list with path, split, fraction and so on.")
    dataset_streaming: bool = option(False, "Read only the rows that max_steps needs, in their order.")
    streaming: bool = option(False, "Another name for the field above.")
    test_split_size: Share | None = option(None, "Another name for eval_fraction.")
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_test_split: str = option("test", "The split to evaluate on.")
    eval_dataset_name: Location | None = option(None, "Evaluate on this instead of dataset_name's test split.")
    eval_dataset_config: str | None = option(None, "The configuration of that dataset.")


@dataclass(kw_only=True)
class ReferenceArguments(Settings):
    ref_model_name_or_path: Location | None = option(None, "The reference. Unset: the model as it begins.")


@dataclass(kw_only=True)
class RewardArguments(Settings):
    reward_funcs: Names = option([], "Built-in names, module.function or file.py:function.")
    reward_model_name_or_path: Location | None = option(None, "A reward model, which comes first in reward_weights.")
