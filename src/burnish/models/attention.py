"""The attention function that burnish registers with transformers, and the backends that it dispatches to."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig
from transformers.masking_utils import eager_mask

from burnish.distributed import RankGroup
from burnish.kernels.attention import AttentionParams, Window, segment_attention
from burnish.kernels.flex import FlexAttention, Keep
from burnish.kernels.native.attention import NativeAttention
from burnish.models.batch import TokenBatch
from burnish.models.image_attention import ImageAttention
from burnish.models.mixers import Mixer, UnpackableError
from burnish.models.recurrence import Recurrence
from burnish.models.sdpa import MaskedAttention
from burnish.utils.modules import forward_uses, override_attributes

NAME = "burnish"
TRACED_NAME = "burnish_traced"  # the same, for a backend that torch.compile can take into a layer's graph
_FP32_EAGER = "burnish_eager"
# Any other tensor that reaches attention, such as a bias or a choice of keys, would be ignored.
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")


class AttentionBackend(Protocol):
    """Knows which tokens of a forward pass attend to which. The model is given it as `burnish_layout`."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return the layer's attention output. All tensors are [tokens, heads, width]."""

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Return a recurrent or convolutional module's output for `hidden` [tokens, width]."""


@dataclass
class PackedAttention:
    """Attention over a packed batch. `keep` saves an output, so that activation checkpointing need not redo it."""

    batch: TokenBatch
    flex: FlexAttention | None = None
    masked: MaskedAttention | None = None
    keep: Keep | None = None
    recurrence: Recurrence | None = None
    images: ImageAttention | None = None
    native: NativeAttention | None = None
    outputs: dict[nn.Module, Callable[[], Tensor]] = field(default_factory=dict)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        output = self._attend_causally(layer, query, key, value, params)
        return output if self.images is None else self.images.correct(layer, output, query, key, value, params)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        assert self.recurrence is not None
        return self.recurrence.run(mixer, hidden)[0]

    def _attend_causally(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        flex, keep = (None, None) if params.dropout else (self.flex, self.keep)
        if flex is None and self.masked is not None and params.softcap is None and params.sinks is None:
            return self.masked.attend(query, key, value, params)
        is_recomputation = torch._C._current_graph_task_id() != -1
        saved = self.outputs.pop(layer)() if is_recomputation and layer in self.outputs else None
        if flex is not None:
            output = flex.attend(query, key, value, params, keep, saved)
        elif self.native is not None and self.native.suits(query, params):
            output = self.native.attend(query, key, value, params, None if keep is None else layer, saved)
        else:
            output = segment_attention(query, key, value, self.batch.segments, params, saved)
        if keep is not None and not is_recomputation:
            self.outputs[layer] = keep(output.detach())
        return output


@dataclass
class ContextParallelAttention:
    """Ulysses-style context parallelism: a rank trades its tokens of all heads for all tokens of some heads."""

    row: PackedAttention
    ranks: RankGroup

    def own(self, values: Tensor) -> Tensor:
        """Return this rank's chunk of `values` [..., tokens], padded so that all ranks' chunks are equally long."""
        padded = F.pad(values, (0, -values.shape[-1] % self.ranks.size))
        return padded.chunk(self.ranks.size, dim=-1)[self.ranks.rank]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        size = self.ranks.size
        tokens, heads = len(self.row.batch), query.shape[1]
        inputs = [query, key, value]
        if key.shape[1] % size:
            inputs = [states.repeat_interleave(heads // states.shape[1], 1) for states in inputs]
            inputs = [F.pad(states, (0, 0, 0, -heads % size)) for states in inputs]
        inputs = [self.ranks.all_to_all(states.unflatten(1, (size, -1)).transpose(0, 1)) for states in inputs]
        query, key, value = (states.flatten(0, 1)[:tokens] for states in inputs)
        if params.sinks is not None:
            params = replace(params, sinks=self.own(params.sinks))
        output = F.pad(self.row.attend(layer, query, key, value, params), (0, 0, 0, 0, 0, -tokens % size))
        return self.ranks.all_to_all(output.unflatten(0, (size, -1))).transpose(0, 1).flatten(1, 2)[:, :heads]

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """A state runs through all tokens, so every rank computes the whole row."""
        whole = self.ranks.all_gather(hidden, len(hidden) * self.ranks.size)[: len(self.row.batch)]
        return self.own(self.row.mix(mixer, whole).T).T


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor,
    attention_mask: Tensor | None = None, dropout: float = 0.0, scaling: float | None = None, **kwargs: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    backend: AttentionBackend | None = kwargs.get("burnish_layout")
    if backend is None:
        raise UnpackableError("it does not pass keyword arguments on to its attention")
    if attention_mask is not None:
        raise UnpackableError("its attention has a mask of its own")
    for name, argument in kwargs.items():
        if isinstance(argument, Tensor) and name not in _KNOWN_TENSORS:
            raise UnpackableError(f"its attention takes {name}")
    if not getattr(module, "is_causal", True):
        raise UnpackableError("its attention is not causal")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = Window(size) if (size := kwargs.get("sliding_window")) else _chunks(module)
    params = AttentionParams(scale, window, kwargs.get("softcap"), dropout, kwargs.get("s_aux"))
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    return backend.attend(module, query, key, value, params)[None], None


def _chunks(module: Any) -> Window | None:
    """transformers applies chunks only through the mask, so they are read from the config."""
    size = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    return Window(size, True) if size and module.config.layer_types[module.layer_idx] == "chunked_attention" else None


def _own_eager_function(module: nn.Module) -> Callable[..., tuple[Tensor, Tensor | None]] | None:
    """Return the eager attention function that the module calls through transformers' registry, if it does."""
    name = "eager_attention_forward"
    return inspect.unwrap(type(module).forward).__globals__.get(name) if forward_uses(module, name) else None


@torch.compiler.disable
def _fp32_eager_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    eager = _own_eager_function(module)
    assert eager is not None
    kind = query.device.type
    with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
        output, weights = eager(module, query.float(), key.float(), value.float(), *args, **kwargs)
    return output.to(value.dtype), weights


AttentionInterface.register(NAME, torch.compiler.disable(_attention))  # Every batch has other segments.
AttentionInterface.register(TRACED_NAME, _attention)
AttentionInterface.register(_FP32_EAGER, _fp32_eager_attention)
AttentionMaskInterface.register(_FP32_EAGER, eager_mask)


def eager_implementation(layers: Iterable[nn.Module]) -> str:
    """Return the name of the model's own eager attention: with fp32 scores, if the layers let it be replaced."""
    is_replaceable = any(_own_eager_function(module) for layer in layers for module in layer.modules())
    return _FP32_EAGER if is_replaceable else "eager"


def use_attn_implementation(config: PretrainedConfig, name: str) -> AbstractContextManager[None]:
    """Switch a model's attention implementation inside the block only, so that `generate` still works outside it."""
    return override_attributes([config], _attn_implementation_internal=name)
