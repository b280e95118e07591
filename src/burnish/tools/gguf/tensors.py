"""Gives a model's weights llama.cpp's names and layout. Each is read only when it is written."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.models.parts import split_model
from burnish.tools.gguf.architecture import Architecture
from burnish.utils import InputError
from burnish.utils.fingerprint import values_of

_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj": "attn_qkv",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "gate_up_proj": "ffn_up",
    "down_proj": "ffn_down",
}
_GEMMA_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class LazyTensor(NamedTuple):
    """A tensor's shape, and the function that reads its values."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def convert_tensors(model: PreTrainedModel, architecture: Architecture) -> dict[str, LazyTensor]:
    """Return the tensors of the file by name, for a model that has no adapter."""
    weights = dict(split_model(model).decoder.named_parameters(remove_duplicate=False))
    weights = {key.removeprefix("model."): weight for key, weight in weights.items()}
    weights |= dict(model.get_output_embeddings().named_parameters("lm_head"))
    if torch.equal(weights["lm_head.weight"], weights["embed_tokens.weight"]):
        del weights["lm_head.weight"]
    elif architecture.name == "gemma2":
        problem = "llama.cpp's Gemma 2 has no lm_head apart from the embeddings, but this model's differs from them"
        advice = "Train with both tied: in full, or with trainable_token_indices in place of modules_to_save"
        raise InputError(f"{problem} (tie_word_embeddings). {advice}.")

    tensors = {
        name: LazyTensor(tuple(values.shape), values.clone) for name, values in architecture.rope_tensors.items()
    }
    for key, weight in weights.items():
        *path, module, kind = key.split(".")
        if (part := (_GEMMA_NAMES if architecture.is_gemma else _NAMES).get(module)) is None:
            architecture.refuse(f"the weight {key}")
        name = f"blk.{path[1]}.{part}.{kind}" if path else f"{part}.{kind}"
        tensors[name] = LazyTensor(tuple(weight.shape), partial(_convert, key, part, weight, architecture))
    if architecture.has_empty_layer:
        last = architecture.metadata["block_count"] - 1
        for name, (shape, _) in list(tensors.items()):
            if name.startswith("blk.0."):
                tensors[name.replace("0", str(last), 1)] = LazyTensor(shape, partial(torch.zeros, shape))
    return tensors


def _convert(key: str, part: str, weight: Tensor, architecture: Architecture) -> Tensor:
    values = values_of(weight).float()
    if not values.sum().isfinite():
        raise InputError(f"The weight {key} holds NaN or infinity. Export a checkpoint from before it diverged.")
    if architecture.name == "llama" and part in ("attn_q", "attn_k"):
        values = _pair_rotated_rows(values, architecture.head_dim)
    if architecture.is_gemma and part.endswith("norm"):
        values = _norm_scale(values)
    if part == ("attn_q_norm" if architecture.name == "gemma3" else "attn_q"):  # Gemma 3's norm would undo a scale.
        values = values * architecture.query_scale
    return values.contiguous()


def _pair_rotated_rows(values: Tensor, head_dim: int) -> Tensor:
    """transformers rotates a head's first half with its second, and llama.cpp's Llama each row with the next."""
    return values.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _norm_scale(values: Tensor) -> Tensor:
    """Gemma stores the scale of a norm less one."""
    return values + 1
