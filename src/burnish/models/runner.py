"""Running a transformers model on a `TokenBatch`: packed where that is exact, else row by row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.distributed.mesh import Mesh
from burnish.distributed.sharding import ShardedModel
from burnish.distributed.world import RankGroup
from burnish.kernels.attention import FlexAttention
from burnish.memory import OffloadActivations, checkpointing
from burnish.memory.plan import ActivationPolicy
from burnish.models import attention
from burnish.models.attention import (
    AttentionBackend,
    ContextParallelAttention,
    PackedAttention,
    use_attn_implementation,
)
from burnish.models.batch import TokenBatch
from burnish.models.hooks import HookPoint, run_with_hook_points
from burnish.models.layers import CompiledLayers, FusedLayers
from burnish.models.loading import split_model
from burnish.models.vision import VisionTower
from burnish.utils.hardware import trim_heap_above
from burnish.utils.modules import override_attributes

_MOST_PADDING = 0.25  # of the longest row, when rows that cannot be packed run side by side


class ModelRunner:
    """A model up to whichever tensors are tapped. Between calls the model is as its owner left it."""

    def __init__(self, model: Any, sharded: ShardedModel | None = None) -> None:
        self.model = model  # as the user knows it, adapter and all
        self.base_model, _, self.layers = split_model(model)
        self.config = self.base_model.config.get_text_config()
        self.sharded = sharded or ShardedModel(model, Mesh(), self.base_model.get_input_embeddings().weight.device)
        self.context = RankGroup()  # the ranks that split each packed row
        self.can_pack = False  # until the check at load shows that it may
        self.can_share_prefixes = False  # prefixes
        self.flex = False
        self.fused: FusedLayers | None = None
        self.spare_bytes = 0.0  # that the plan has for activations, and a sampler may use
        self.vision: VisionTower | None = None
        self.compiled: CompiledLayers | None = None
        self.packed_limit: int | None = None  # sequences beyond this length run alone
        self.activation_policy: Callable[[int], ActivationPolicy] = lambda tokens: (
            ActivationPolicy()
        )  # of a pass over so many tokens
        self.trims_above = float("inf")  # bytes of the process
        self.offloading: OffloadActivations | None = None

    @property
    def device(self) -> torch.device:
        return self.sharded.device if self.sharded.is_sharded else self.base_model.get_input_embeddings().weight.device

    @property
    def default_attention(self) -> str:
        """transformers' implementations other than the eager one leave out a soft cap."""
        return "eager" if getattr(self.config, "attn_logit_softcapping", None) else self.config._attn_implementation

    def read(self, batch: TokenBatch, hook_points: Sequence[HookPoint]) -> list[Tensor]:
        """For each tap, its values along the batch's row, as [tokens, width]."""
        is_too_long = self.packed_limit is not None and batch.longest > self.packed_limit
        is_packed = self.can_pack and not is_too_long and self.can_pack_images(any(batch.images))
        most_padding, idle = 0 if is_too_long else _MOST_PADDING, 0
        if not (self.can_pack and self.can_pack_images(True)) or self.packed_limit is not None:
            passes = 1 if is_packed else len(_passes(batch, most_padding))  # ranks that share weights may differ
            idle = self.sharded.mesh.shards.all_reduce_max(passes)[0] - passes
        values = (
            self.read_packed(self.row(batch), hook_points)
            if is_packed
            else self.read_rows(batch, hook_points, most_padding)
        )
        for _ in range(idle):
            values[0] = values[0] + self.idle_pass(hook_points)[0][:0].sum()
        return values

    def idle_pass(self, hook_points: Sequence[HookPoint]) -> list[Tensor]:
        ids = torch.zeros(1, 2, dtype=torch.long, device=self.device)
        return self.call(self.default_attention, hook_points, {"input_ids": ids}, 2)

    def row(self, batch: TokenBatch) -> PackedAttention:
        row = PackedAttention(batch, FlexAttention(batch.segments, batch.positions) if self.flex else None)
        if (activation_policy := self._activation_policy(len(batch))).keeps_attention:
            row.keep = (
                self.offloading.hold if activation_policy.offloads and self.offloading else lambda kept: lambda: kept
            )
        return row

    def read_packed(self, row: PackedAttention, hook_points: Sequence[HookPoint]) -> list[Tensor]:
        if self.context.size == 1:
            return self.run_batch(row.batch, row, hook_points)
        found = self.run_batch(row.batch, ContextParallelAttention(row, self.context), hook_points)
        return [self.context.all_gather(each, len(each) * self.context.size)[: len(row.batch)] for each in found]

    def run_batch(self, batch: TokenBatch, layout: AttentionBackend, hook_points: Sequence[HookPoint]) -> list[Tensor]:
        """With its images. Under a `SplitRow`, only this rank's stretch of it."""
        tokens, positions, first = batch.input_ids, self.positions(batch), 0
        if isinstance(layout, ContextParallelAttention):
            tokens, positions = layout.own(tokens), layout.own(positions)
            first = len(tokens) * self.context.rank
        pictures = batch.lazy_images
        with self.vision.embedding(batch.input_ids, pictures, first) if self.vision and pictures else nullcontext():
            return self.run(tokens, positions, layout, hook_points, len(batch))

    def positions(self, batch: TokenBatch) -> Tensor:
        """[tokens], or [axes, tokens] where images have positions in several."""
        if self.vision is None or not any(batch.images):
            return batch.positions
        pairs = zip(batch.segments, batch.images, strict=True)
        found = [self.vision.positions(own.sequence(batch.input_ids), spans)[:, own.context :] for own, spans in pairs]
        return torch.cat([each.expand(max(map(len, found)), -1) for each in found], dim=1).squeeze(0)

    def can_pack_images(self, has_any: bool) -> bool:
        return not has_any or self.vision is None or self.vision.can_pack

    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: AttentionBackend,
        hook_points: Sequence[HookPoint],
        whole: int = 0,
    ) -> list[Tensor]:
        """One flat row through the model, with attention left to `layout`. It may be a part of `whole` tokens."""
        inputs = {"input_ids": tokens[None], "position_ids": positions.unsqueeze(-2), "burnish_layout": layout}
        return [
            each.reshape(len(tokens), -1)
            for each in self.call(attention.NAME, hook_points, inputs, whole or len(tokens))
        ]

    def read_rows(
        self,
        batch: TokenBatch,
        hook_points: Sequence[HookPoint],
        most_padding: float = _MOST_PADDING,
        eager: bool = False,
    ) -> list[Tensor]:
        """The same values from the model's own attention, with each sequence in a row of its own."""
        rows = [segment.sequence(batch.input_ids) for segment in batch.segments]
        parts: dict[int, list[Tensor]] = {}
        for indices in _passes(batch, most_padding):
            ids = pad_sequence([rows[index] for index in indices], batch_first=True)
            mask = pad_sequence([torch.ones_like(rows[index]) for index in indices], batch_first=True)
            name = "eager" if eager else self.default_attention
            inputs = {"input_ids": ids, "attention_mask": mask}
            if self.vision is not None and (spans := batch.images[indices[0]]):
                inputs |= self.vision.model_inputs(ids, spans)
            found = self.call(name, hook_points, inputs, ids.numel())
            by_row = zip(*(each.reshape(*ids.shape, -1).unbind() for each in found), strict=True)
            for index, values in zip(indices, by_row, strict=True):
                parts[index] = [each[batch.segments[index].context : len(rows[index])] for each in values]
        return [torch.cat(each) for each in zip(*(parts[index] for index in range(len(rows))), strict=True)]

    def call(
        self, attention_name: str, hook_points: Sequence[HookPoint], inputs: dict[str, Any], tokens: int
    ) -> list[Tensor]:
        """One forward pass, compiled, recomputed and offloaded as a pass over so many tokens should be."""
        with ExitStack() as stack:
            stack.enter_context(use_attn_implementation(self.config, attention_name))
            # transformers' own checkpointing would recompute with the model's own attention.
            stack.enter_context(override_attributes(self.layers, gradient_checkpointing=False))
            embeddings = self.base_model.get_input_embeddings()
            table = embeddings.weight
            if table.is_cpu and table.dtype != torch.float16 and hasattr(table, "gradient_sum"):
                # A dense gradient would be a whole table of zeros for each micro-batch.
                stack.enter_context(override_attributes([embeddings], sparse=True))
            if self.vision is not None:
                stack.enter_context(self.vision.running(self.sharded.mesh.shards.size > 1))
            stack.enter_context(self._fusing())
            if self.compiled is not None:
                stack.enter_context(self.compiled.active())
            activation_policy = self._activation_policy(tokens)
            # Ours keeps them in the row, and torch's cannot be offloaded.
            keeps = (
                activation_policy.keeps_attention
                and attention_name != attention.NAME
                and not activation_policy.offloads
            )
            context = partial(self._in_layer, attention_name)
            stack.enter_context(checkpointing(self.layers[: activation_policy.recomputed], keeps, context))
            if activation_policy.offloads and self.offloading is not None:
                stack.enter_context(self.offloading)
            return run_with_hook_points(self.base_model, hook_points, use_cache=False, **inputs)

    @contextmanager
    def _in_layer(self, attention_name: str) -> Iterator[None]:
        """Around both passes of a recomputed layer."""
        if self.device.type == "cpu":
            trim_heap_above(self.trims_above)
        with use_attn_implementation(self.config, attention_name), self._fusing():
            yield

    def _fusing(self) -> AbstractContextManager[None]:
        return nullcontext() if self.fused is None else self.fused.active()

    def _activation_policy(self, tokens: int) -> ActivationPolicy:
        return self.activation_policy(tokens) if torch.is_grad_enabled() else ActivationPolicy()


def _passes(batch: TokenBatch, most_padding: float) -> list[list[int]]:
    """The sequences that run side by side: those of similar lengths, and none that has images."""
    lengths = [each.reach for each in batch.segments]
    if any(batch.images):
        return [[index] for index in range(len(lengths))]
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if groups and lengths[index] >= (1 - most_padding) * lengths[groups[-1][0]]:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
