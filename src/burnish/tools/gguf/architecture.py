"""Describes a model's config in llama.cpp's terms, and refuses what llama.cpp would run as another model."""

import math
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from burnish.utils import InputError

_FAMILIES = {  # llama.cpp's architecture for each model_type
    "llama": "llama",
    "mistral": "llama",
    "ministral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma2": "gemma2",
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
}
_WINDOW_PERIOD = {"gemma2": 2, "gemma3": 6}  # By default, the last of this many layers has no sliding window.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
_NO_SOFT_CAP = 1e4  # Gemma 2 always has soft caps in llama.cpp. This one changes a logit of 30 by 0.0001.


@dataclass
class Architecture:
    """A model's config as llama.cpp reads it, with the changes that its weights need for that."""

    name: str
    head_dim: int
    metadata: dict[str, Any]  # The keys lack the architecture's name as their prefix.
    rope_tensors: dict[str, Tensor] = field(default_factory=dict)
    query_scale: float = 1.0  # It makes up for an attention scale that llama.cpp does not read from the file.
    has_empty_layer: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def is_gemma(self) -> bool:
        """Whether this is Gemma 2 or Gemma 3."""
        return self.name.startswith("gemma")

    def refuse(self, what: str) -> NoReturn:
        """Raise the error for a model that has `what`, which llama.cpp lacks."""
        raise InputError(f"llama.cpp cannot run a {self.name} model with {what}, so there can be no GGUF file of it.")


def describe(whole: PretrainedConfig) -> Architecture:
    """Return how llama.cpp is to run a model, from its config alone."""
    if (name := _FAMILIES.get(whole.model_type)) is None:
        raise InputError(
            f"burnish exports Llama, Mistral, Qwen 2 and 3, Gemma 2 and 3 and Phi-3, but not {whole.model_type}. "
            "Convert it with llama.cpp's `python convert_hf_to_gguf.py FOLDER`. "
            "For an adapter, `burnish merge` writes that folder."
        )
    config = whole.get_text_config()
    width, heads = config.hidden_size, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or width // heads
    if name == "qwen2" and head_dim * heads != width:
        name = "llama"  # It is the same network, and llama.cpp reads head_dim for it.
    metadata = {
        "context_length": config.max_position_embeddings,
        "embedding_length": width,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": heads,
        "attention.head_count_kv": config.num_key_value_heads or heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    result = Architecture(name, head_dim, metadata)
    _check_layers(result, config)
    if config is not whole:
        result.notes.append("The vision tower is left out, so the file takes only text.")
    if result.is_gemma:
        _describe_gemma(result, config, caps_logits=config is whole)
    else:
        _describe_rope(result, config, config.rope_parameters)
        _limit_to_window(result, config)
    return result


def _check_layers(result: Architecture, config: PretrainedConfig) -> None:
    key = "hidden_activation" if result.is_gemma else "hidden_act"
    if getattr(config, key) not in (("gelu_pytorch_tanh", "gelu_new") if result.is_gemma else ("silu", "swish")):
        result.refuse(f"{key}={getattr(config, key)}")
    if result.name in ("qwen3", "gemma2", "gemma3") and config.attention_bias:
        result.refuse("attention_bias")
    if getattr(config, "use_bidirectional_attention", False):
        result.refuse("use_bidirectional_attention")
    if result.name == "phi3" and result.head_dim * config.num_attention_heads != config.hidden_size:
        result.refuse(f"head_dim={result.head_dim}")


def _limit_to_window(result: Architecture, config: PretrainedConfig) -> None:
    """Only Gemma has sliding windows in llama.cpp. Any other model is the same up to the length of its window."""
    window = getattr(config, "sliding_window", None) if config.model_type != "llama" else None
    is_used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and is_used and window < result.metadata["context_length"]:
        result.metadata["context_length"] = window
        result.notes.append(
            f"llama.cpp has no sliding_window for this family, so the file's context ends at {window:,} tokens."
        )


def _describe_gemma(result: Architecture, config: PretrainedConfig, caps_logits: bool) -> None:
    """transformers applies no soft cap to Gemma 3's attention, nor to the logits of its vision model."""
    _describe_windows(result, config)
    metadata = result.metadata
    is_27b = metadata["block_count"] == _LAYERS_OF_27B[result.name]
    assumed = config.hidden_size // config.num_attention_heads if is_27b else result.head_dim
    result.query_scale = (assumed / config.query_pre_attn_scalar) ** 0.5
    if result.name == "gemma2":
        for key in ("attn_logit_softcapping", "final_logit_softcapping"):
            metadata[key] = float(getattr(config, key) or _NO_SOFT_CAP)
        _describe_rope(result, config, config.rope_parameters)
        return
    if caps_logits and config.final_logit_softcapping:
        metadata["final_logit_softcapping"] = float(config.final_logit_softcapping)
    local = config.rope_parameters["sliding_attention"]
    if "sliding_attention" in config.layer_types and local["rope_type"] != "default":
        result.refuse(f"rope_type={local['rope_type']} in its sliding layers")
    metadata["rope.freq_base_swa"] = metadata["rope.local.freq_base"] = float(local["rope_theta"])  # One is Ollama's.
    _describe_rope(result, config, config.rope_parameters["full_attention"])


def _describe_windows(result: Architecture, config: PretrainedConfig) -> None:
    metadata, slides = result.metadata, [kind == "sliding_attention" for kind in config.layer_types]
    if not any(slides):  # Gemma 2 must have windows in llama.cpp, so they get the length of the context.
        metadata["attention.sliding_window"] = metadata["context_length"] if result.name == "gemma2" else 0
        return
    if all(slides):
        slides.append(False)
        metadata["block_count"], result.has_empty_layer = len(slides), True
        result.notes.append("llama.cpp needs a layer without a window, so the file ends in one that does nothing.")
    period = slides.index(False) + 1
    if slides != [(index + 1) % period > 0 for index in range(len(slides))]:
        result.refuse("layer_types other than a layer of full attention after every few sliding ones")
    metadata["attention.sliding_window"] = config.sliding_window
    if period != _WINDOW_PERIOD[result.name]:
        metadata["attention.sliding_window_pattern"] = period
        if not result.has_empty_layer or period > _WINDOW_PERIOD[result.name]:
            result.notes.append("Ollama and older versions of llama.cpp may not read these unusual layer_types.")


def _describe_rope(result: Architecture, config: PretrainedConfig, rope: dict[str, Any]) -> None:
    metadata, kind, share = result.metadata, rope["rope_type"], rope.get("partial_rotary_factor") or 1.0
    if share != 1 and result.name != "phi3":
        result.refuse(f"partial_rotary_factor={share}")
    size, original = int(result.head_dim * share), rope.get("original_max_position_embeddings", 0)
    metadata |= {"rope.dimension_count": size, "rope.freq_base": float(rope["rope_theta"])}
    if kind in ("default", "dynamic"):  # Dynamic scaling starts only where the file's context ends.
        return
    if kind == "linear":
        metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
        return
    if result.is_gemma or kind not in ("yarn", "llama3", "longrope"):
        result.refuse(f"rope_type={kind}")

    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[kind](config, None)
    ramp = (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1, rope.get("truncate", True))
    if kind == "yarn" and ramp == (32, 1, True):
        factor = float(rope.get("factor") or config.max_position_embeddings / original)
        metadata |= {"rope.scaling.type": "yarn", "rope.scaling.factor": factor}
        metadata["rope.scaling.original_context_length"] = original
        metadata["context_length"] = max(metadata["context_length"], int(factor * original))
        attention_factor /= 1 + 0.1 * math.log(factor)  # llama.cpp multiplies by this itself.
    elif kind == "longrope" and result.name in ("llama", "phi3"):
        metadata |= {"rope.scaling.type": "longrope", "rope.scaling.original_context_length": original}
        for length in ("long", "short"):
            result.rope_tensors[f"rope_factors_{length}.weight"] = torch.tensor(rope[f"{length}_factor"]).float()
        result.notes.append(
            f"llama.cpp uses longrope's long factors even for short prompts if its context is over {original:,} tokens."
        )
    elif result.name == "llama":  # Its file can hold a divisor for each frequency.
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        result.rope_tensors["rope_freqs.weight"] = plain / frequencies
    else:
        result.refuse(f"rope_type={kind}" + " and its own beta_fast, beta_slow or truncate" * (kind == "yarn"))
    if not math.isclose(attention_factor, 1):
        metadata["rope.scaling.attn_factor"] = float(attention_factor)
