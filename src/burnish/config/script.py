"""The flags that name the model, the data and the rewards, for the command and for scripts."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field
from typing_extensions import TypeAliasType

from burnish.config import trl_fields
from burnish.config.settings import Count, OneOrMore, PathStr, Positive, Ratio, Settings, option
from burnish.utils import InputError


def _names_or_pattern(names: list[str]) -> list[str] | str:
    """peft reads a string as a regular expression or as all-linear, and a list as the names of modules."""
    return names[0] if len(names) == 1 and not re.fullmatch(r"[\w.]+", names[0]) else names


Names = Annotated[list[str], OneOrMore]
Paths = Annotated[list[PathStr], OneOrMore]
MAX_RANK = 1 << 14
Rank = Annotated[Count, Field(le=MAX_RANK)]
Weights = Annotated[list[Positive], OneOrMore]
Targets = Annotated[Names, AfterValidator(_names_or_pattern)]
_DtypeName = BeforeValidator(lambda dtype: None if dtype is None else str(dtype).removeprefix("torch."))
LoadDtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"] | None, _DtypeName]
SplitSize = TypeAliasType("SplitSize", Ratio | Count | None)  # HfArgumentParser does not look inside a named alias.


@dataclass
class ModelConfig(Settings):
    """The model that a script loads, with the settings of `get_peft_config` and `get_quantization_config`."""

    trl_only_fields = trl_fields.MODEL
    model_name_or_path: PathStr | None = option(None, "The model to train, as a Hub name or a folder. Required.")
    model_revision: str | None = option(None, "The branch, tag or commit of the model.")
    dtype: LoadDtype = option("float32", "The dtype that the model is loaded in; auto is the stored one.")
    attn_implementation: str | None = option(None, "The attention implementation for batches that cannot be packed.")
    use_peft: bool = option(False, "Train a LoRA adapter instead of the whole model.")
    lora_r: Rank = option(16, "The rank of the LoRA matrices.")
    lora_alpha: Positive = option(32, "The LoRA update is scaled by lora_alpha / lora_r.")
    lora_dropout: Ratio = option(0.05, "The dropout probability on the adapter's input.")
    lora_target_modules: Targets | None = option(
        None, "The modules to adapt, as names, a regular expression or all-linear. Defaults to peft's choice."
    )
    lora_target_parameters: Names | None = option(None, "The parameters to adapt, such as the weights of experts.")
    lora_modules_to_save: Names | None = option(None, "The modules to train in full and save with the adapter.")
    use_rslora: bool = option(False, "Use rank-stabilized LoRA, which scales by lora_alpha / sqrt(lora_r).")
    use_dora: bool = option(False, "Use DoRA, which also trains the magnitude of each weight.")
    load_in_8bit: bool = option(False, "Quantize the adapter's base model to 8 bits, which changes results.")
    load_in_4bit: bool = option(False, "Quantize the adapter's base model to 4 bits (QLoRA), which changes results.")
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = option("nf4", "The 4-bit data type of bitsandbytes.")
    use_bnb_nested_quant: bool = option(False, "Also quantize the scales of the 4-bit blocks.")

    def check(self) -> None:
        if self.load_in_4bit and self.load_in_8bit:
            raise InputError("load_in_4bit and load_in_8bit are both set. Choose one.")


@pydantic.dataclasses.dataclass(config={"extra": "forbid"})
class DatasetConfig:
    """One dataset of a mixture. The fields up to `split` are arguments of `datasets.load_dataset`."""

    path: PathStr
    name: str | None = None
    data_dir: PathStr | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: Positive | None = None
    weight: Positive | None = None


Entries = Annotated[list[DatasetConfig], BeforeValidator(lambda entries: [] if entries is None else entries)]


@dataclass
class DatasetMixtureConfig(Settings):
    """The datasets that `get_dataset` loads and joins."""

    datasets: Entries = option([], "In a YAML file, a dataset mixture in place of dataset_name.")
    streaming: bool = option(False, "Stream the mixture, as dataset_streaming does.")
    test_split_size: SplitSize = option(None, "Hold out this fraction of the rows for evaluation.")


@dataclass
class ScriptArguments(Settings):
    """The dataset that a script loads."""

    trl_only_fields = trl_fields.SCRIPT
    dataset_name: PathStr | None = option(None, "The dataset to train on, as a Hub name or a folder.")
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_test_split: str = option("test", "The split to evaluate on.")
    dataset_streaming: bool = option(False, "Read the data as training goes. It needs max_steps.")


@dataclass(kw_only=True)
class DatasetArguments(DatasetMixtureConfig, ScriptArguments):
    """The command reads the data itself, so it also takes files, and several of them."""

    dataset_name: Paths | None = option(None, "The files, folders, globs or Hub datasets to train on.")  # type: ignore[assignment]
    dataset_weights: Weights | None = option(None, "Mix the datasets in these proportions, repeating the small ones.")
    eval_dataset_name: PathStr | None = option(None, "Evaluate on this dataset instead of dataset_name's test split.")
    eval_dataset_config: str | None = option(None, "The configuration of eval_dataset_name, if it is on the Hub.")


@dataclass(kw_only=True)
class RunArguments(Settings):
    """The flags that say whether a training command trains, evaluates, or does both."""

    do_train: bool = option(True, "Train and save the model. Set it to false, with --do_eval, to only evaluate.")
    do_eval: bool | None = option(None, "Evaluate at the end. If unset, do so whenever there are evaluation rows.")

    def check(self) -> None:
        if not (self.do_train or self.do_eval):
            raise InputError("do_train is false, so there is nothing to do. Leave it out, or add --do_eval.")


@dataclass(kw_only=True)
class ReferenceArguments(Settings):
    """The flag that becomes a trainer's `ref_model`."""

    ref_model_name_or_path: PathStr | None = option(None, "The reference model. Defaults to the model before training.")


@dataclass(kw_only=True)
class RewardArguments(Settings):
    """The flags that become a trainer's `reward_funcs`."""

    reward_funcs: Names = option([], "The reward functions, as built-in names, module.function or file.py:function.")
    reward_model_name_or_path: PathStr | None = option(None, "A reward model, which comes first in reward_weights.")
    judge_model: str | None = option(None, "A model that grades each completion, and comes last in reward_weights.")
    judge_base_url: str | None = option(
        None, "The OpenAI-compatible server of judge_model. Without one, the judge is loaded locally."
    )
    judge_rubric: str | None = option(None, "What the judge is to look for.")


@dataclass(kw_only=True)
class ToolArguments(Settings):
    """The flags that become a trainer's `tools` and `environment_factory`."""

    tools: Names = option([], "The tools, as module.function or file.py:function. A name may also be a list of them.")
    mcp_servers: Names = option([], "The commands that start MCP servers, or their URLs. All their tools are used.")
    environment_factory: Names = option(
        [],
        "The environment, as file.py:Class, reasoning_gym:TASK or textarena:GAME. "
        "Give several as NAME=..., and each row's column `environment` picks one.",
    )
