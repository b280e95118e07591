"""The flags that name the model, the data and the rewards. In Python, these are arguments of the trainer."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from burnish.config import trl_fields
from burnish.config.settings import Count, OneOrMore, PathStr, Positive, Ratio, Settings, option
from burnish.utils import InputError

Names = Annotated[list[str], OneOrMore]
Paths = Annotated[list[PathStr], OneOrMore]
Rank = Annotated[Count, Field(le=1 << 14)]
Weights = Annotated[list[Positive], OneOrMore]


@dataclass(kw_only=True)
class ModelConfig(Settings):
    trl_only_fields = trl_fields.MODEL
    model_name_or_path: PathStr | None = option(None, "The model to train, as a Hub name or a folder. Required.")
    model_revision: str | None = option(None, "The branch, tag or commit of the model.")
    attn_implementation: str | None = option(None, "The attention implementation for batches that cannot be packed.")
    use_peft: bool = option(False, "Train a LoRA adapter instead of the whole model.")
    lora_r: Rank = option(16, "The rank of the LoRA matrices.")
    lora_alpha: Positive = option(32, "The LoRA update is scaled by lora_alpha / lora_r.")
    lora_dropout: Ratio = option(0.05, "The dropout probability on the adapter's input.")
    lora_target_modules: Names | None = option(None, "The modules to adapt. Defaults to peft's choice, or all-linear.")
    lora_target_parameters: Names | None = option(None, "The parameters to adapt, such as the weights of experts.")
    lora_modules_to_save: Names | None = option(None, "The modules to train in full and save with the adapter.")
    use_rslora: bool = option(False, "Use rank-stabilized LoRA, which scales by lora_alpha / sqrt(lora_r).")
    use_dora: bool = option(False, "Use DoRA, which also trains the magnitude of each weight.")
    load_in_4bit: bool = option(False, "Quantize the adapter's base model to 4 bits (QLoRA), which changes results.")
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = option("nf4", "The 4-bit data type of bitsandbytes.")
    use_bnb_nested_quant: bool = option(False, "Also quantize the scales of the 4-bit blocks.")


class DatasetEntry(BaseModel, extra="forbid"):
    path: PathStr
    name: str | None = None
    data_dir: PathStr | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: Positive | None = None
    weight: Positive | None = None


@dataclass(kw_only=True)
class ScriptArguments(Settings):
    trl_only_fields = trl_fields.SCRIPT
    dataset_name: Paths | None = option(None, "The files, folders, globs or Hub datasets to train on.")
    dataset_weights: Weights | None = option(None, "Mix the datasets in these proportions, repeating the small ones.")
    datasets: list[DatasetEntry] | None = option(None, "In a YAML file, a dataset mixture in place of dataset_name.")
    dataset_streaming: bool = option(False, "Stream the data in order, and read only the rows that the run needs.")
    streaming: bool = option(False, "Another name for dataset_streaming.")
    test_split_size: Ratio | None = option(None, "Another name for eval_fraction.")
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_test_split: str = option("test", "The split to evaluate on.")
    eval_dataset_name: PathStr | None = option(None, "Evaluate on this dataset instead of dataset_name's test split.")
    eval_dataset_config: str | None = option(None, "The configuration of eval_dataset_name, if it is on the Hub.")


@dataclass(kw_only=True)
class RunArguments(Settings):
    do_train: bool = option(True, "Train and save the model. Set it to false, with --do_eval, to only evaluate.")
    do_eval: bool | None = option(None, "Evaluate at the end. If unset, do so whenever there are evaluation rows.")

    def check(self) -> None:
        if not (self.do_train or self.do_eval):
            raise InputError("do_train is false, so there is nothing to do. Leave it out, or add --do_eval.")


@dataclass(kw_only=True)
class ReferenceArguments(Settings):
    ref_model_name_or_path: PathStr | None = option(None, "The reference model. Defaults to the model before training.")


@dataclass(kw_only=True)
class RewardArguments(Settings):
    reward_funcs: Names = option([], "The reward functions, as built-in names, module.function or file.py:function.")
    reward_model_name_or_path: PathStr | None = option(None, "A reward model, which comes first in reward_weights.")
