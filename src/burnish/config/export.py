"""The settings of `burnish export`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator

from burnish.config.inference import StoredModelConfig
from burnish.config.settings import Kwargs, option

_AnyCase = BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)
Quantization = Literal[
    "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0",
    "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
]  # fmt: skip


@dataclass(kw_only=True)
class ExportConfig(StoredModelConfig):
    """The settings of `burnish export` and `burnish.export`."""

    format: Annotated[Literal["gguf"], _AnyCase] = option("gguf", "The file format.")
    quantization: Annotated[Quantization, _AnyCase] = option(
        "q8_0", "How the weights are stored. The K-quants, such as q4_k_m, need llama.cpp's llama-quantize."
    )
    chat_template_kwargs: Kwargs | None = option(
        None, "The chat template's arguments in training, as JSON. They are written into the file's template."
    )
    verify: bool = option(
        True, "Run the file in llama.cpp, if that is installed, and fail if it behaves differently from the model."
    )
