"""peft's prompt learning on packed rows, where the virtual tokens are one more prefix that all sequences share."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from peft import PeftModel, PeftType
from torch import Tensor, nn
from transformers import Cache

from burnish.data.sequence import TokenSequence
from burnish.kernels.attention import AttentionParams
from burnish.models.attention import AttentionBackend, PackedAttention
from burnish.models.batch import TokenBatch
from burnish.models.mixers import Mixer, UnpackableError


@dataclass(frozen=True)
class VirtualTokens:
    """Prompt tuning and p-tuning learn their embeddings, and prefix tuning their keys and values in every layer."""

    model: PeftModel

    def __len__(self) -> int:
        """Return how many there are now: none while the adapter is disabled."""
        return self.model.active_peft_config.num_virtual_tokens if self.model.has_active_enabled_adapter else 0

    @property
    def are_cached(self) -> bool:
        """Whether peft gives them to the model as a KV cache, which a recomputed layer would extend twice."""
        return self.model.active_peft_config.peft_type == PeftType.PREFIX_TUNING

    def prepend(self, batch: TokenBatch, share: bool) -> tuple[TokenBatch, Tensor]:
        """Return the batch with placeholders before each sequence, and where each of its own tokens has gone."""
        count, device = len(self), batch.input_ids.device
        padded = (np.pad(tokens.ids, (count, 0)) for tokens in batch.sequences)
        longer = TokenBatch.of([TokenSequence.from_ids(ids, len(ids)) for ids in padded], device, share)
        places, pairs = torch.arange(len(longer), device=device), zip(batch.segments, longer.segments, strict=True)
        return longer, torch.cat([new.sequence(places)[count + old.context :] for old, new in pairs])

    @contextmanager
    def fill(self, row: PackedAttention, embeddings: nn.Module) -> Iterator[AttentionBackend]:
        """Put what the adapter has learned in the placeholders' place, in a pass with the backend that this yields."""
        prompt, positions = self.model.get_prompt(1), row.batch.positions
        is_virtual, index = (positions < len(self))[:, None], positions.clamp(max=len(self) - 1)
        if self.are_cached:
            yield _PrefixAttention(row, prompt, is_virtual[..., None], index)
            return
        with embeddings.register_forward_hook(lambda _, args, out: prompt[:, index].to(out).where(is_virtual, out)):
            yield row

    @contextmanager
    def fill_for_generate(self, rows: int, embeddings: nn.Module) -> Iterator[dict[str, Cache]]:
        """Do the same for the base's `generate`, and yield its arguments. Older peft's own misplaces a prefix."""
        prompt, count = self.model.get_prompt(rows), len(self)

        def fill(module: nn.Module, args: object, output: Tensor) -> Tensor:
            is_whole = output.ndim == 3 and output.shape[1] > count  # A decoding step has one token.
            return torch.cat([prompt.to(output), output[:, count:]], dim=1) if is_whole else output

        with nullcontext() if self.are_cached else embeddings.register_forward_hook(fill):
            yield {"past_key_values": prompt} if self.are_cached else {}


@dataclass
class _PrefixAttention:
    row: PackedAttention
    cache: Cache
    is_virtual: Tensor  # [tokens, 1, 1]
    index: Tensor  # [tokens]: which virtual token each is, if it is one

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        cached = self.cache.layers[layer.layer_idx]
        key, value = (
            learned[0].transpose(0, 1)[self.index].to(own).where(self.is_virtual, own)
            for learned, own in ((cached.keys, key), (cached.values, value))
        )
        return self.row.attend(layer, query, key, value, params)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        raise UnpackableError("a prefix of keys and values has no state for its recurrent layers")
