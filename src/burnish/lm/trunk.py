"""Running a transformers model on a `TokenBatch`: packed where that is exact, else row by row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.core.attributes import overriding
from burnish.core.heap import trim_above
from burnish.kernels.flex import FlexRow
from burnish.lm import attention
from burnish.lm.attention import Layout, PackedRow, SplitRow, using_attention
from burnish.lm.batch import TokenBatch
from burnish.lm.compiling import CompiledLayers
from burnish.lm.fusing import FusedLayers
from burnish.lm.loading import parts_of
from burnish.lm.taps import Tap, run_to_taps
from burnish.lm.vision import Vision
from burnish.memory import OffloadActivations, checkpointing
from burnish.memory.plan import Treatment
from burnish.parallel.group import Group
from burnish.parallel.mesh import Mesh
from burnish.parallel.spread import Spread

_MOST_PADDING = 0.25  # of the longest row, when rows that cannot be packed run side by side


class Trunk:
    """A model up to whichever tensors are tapped. Between calls the model is as its owner left it."""

    def __init__(self, model: Any, spread: Spread | None = None) -> None:
        self.model = model  # as the user knows it, adapter and all
        self.network, _, self.layers = parts_of(model)
        self.config = self.network.config.get_text_config()
        self.spread = spread or Spread(model, Mesh(), self.network.get_input_embeddings().weight.device)
        self.context = Group()  # the ranks that split each packed row
        self.packs = False  # until the check at load shows that it may
        self.shares = False  # prefixes
        self.flex = False
        self.fused: FusedLayers | None = None
        self.spare_bytes = 0.0  # that the plan has for activations, and a sampler may use
        self.vision: Vision | None = None
        self.compiled: CompiledLayers | None = None
        self.packed_limit: int | None = None  # sequences beyond this length run alone
        self.treatment: Callable[[int], Treatment] = lambda tokens: Treatment()  # of a pass over so many tokens
        self.trims_above = float("inf")  # bytes of the process
        self.offloading: OffloadActivations | None = None

    @property
    def device(self) -> torch.device:
        return self.spread.device if self.spread.is_sharded else self.network.get_input_embeddings().weight.device

    @property
    def own_attention(self) -> str:
        """transformers' implementations other than the eager one leave out a soft cap."""
        return "eager" if getattr(self.config, "attn_logit_softcapping", None) else self.config._attn_implementation

    def read(self, batch: TokenBatch, taps: Sequence[Tap]) -> list[Tensor]:
        """For each tap, its values along the batch's row, as [tokens, width]."""
        is_too_long = self.packed_limit is not None and batch.longest > self.packed_limit
        is_packed = self.packs and not is_too_long and self.packs_images(any(batch.images))
        most_padding, idle = 0 if is_too_long else _MOST_PADDING, 0
        if not (self.packs and self.packs_images(True)) or self.packed_limit is not None:
            passes = 1 if is_packed else len(_passes(batch, most_padding))  # ranks that share weights may differ
            idle = self.spread.mesh.shards.highest(passes)[0] - passes
        values = self.read_packed(self.row(batch), taps) if is_packed else self.read_rows(batch, taps, most_padding)
        for _ in range(idle):
            values[0] = values[0] + self.idle_pass(taps)[0][:0].sum()
        return values

    def idle_pass(self, taps: Sequence[Tap]) -> list[Tensor]:
        ids = torch.zeros(1, 2, dtype=torch.long, device=self.device)
        return self.call(self.own_attention, taps, {"input_ids": ids}, 2)

    def row(self, batch: TokenBatch) -> PackedRow:
        row = PackedRow(batch, FlexRow(batch.segments, batch.positions) if self.flex else None)
        if (treatment := self._treatment(len(batch))).keeps_attention:
            row.keep = self.offloading.hold if treatment.offloads and self.offloading else lambda kept: lambda: kept
        return row

    def read_packed(self, row: PackedRow, taps: Sequence[Tap]) -> list[Tensor]:
        if self.context.size == 1:
            return self.run_batch(row.batch, row, taps)
        found = self.run_batch(row.batch, SplitRow(row, self.context), taps)
        return [self.context.gather(each, len(each) * self.context.size)[: len(row.batch)] for each in found]

    def run_batch(self, batch: TokenBatch, layout: Layout, taps: Sequence[Tap]) -> list[Tensor]:
        """With its images. Under a `SplitRow`, only this rank's stretch of it."""
        tokens, positions, first = batch.tokens, self.positions(batch), 0
        if isinstance(layout, SplitRow):
            tokens, positions = layout.own(tokens), layout.own(positions)
            first = len(tokens) * self.context.rank
        pictures = batch.pictures
        with self.vision.embedding(batch.tokens, pictures, first) if self.vision and pictures else nullcontext():
            return self.run(tokens, positions, layout, taps, len(batch))

    def positions(self, batch: TokenBatch) -> Tensor:
        """[tokens], or [axes, tokens] where images have positions in several."""
        if self.vision is None or not any(batch.images):
            return batch.positions
        pairs = zip(batch.segments, batch.images, strict=True)
        found = [self.vision.positions(own.sequence(batch.tokens), spans)[:, own.context :] for own, spans in pairs]
        return torch.cat([each.expand(max(map(len, found)), -1) for each in found], dim=1).squeeze(0)

    def packs_images(self, has_any: bool) -> bool:
        return not has_any or self.vision is None or self.vision.packs

    def run(
        self, tokens: Tensor, positions: Tensor, layout: Layout, taps: Sequence[Tap], whole: int = 0
    ) -> list[Tensor]:
        """One flat row through the model, with attention left to `layout`. It may be a part of `whole` tokens."""
        inputs = {"input_ids": tokens[None], "position_ids": positions.unsqueeze(-2), "burnish_layout": layout}
        return [each.reshape(len(tokens), -1) for each in self.call(attention.NAME, taps, inputs, whole or len(tokens))]

    def read_rows(
        self, batch: TokenBatch, taps: Sequence[Tap], most_padding: float = _MOST_PADDING, eager: bool = False
    ) -> list[Tensor]:
        """The same values from the model's own attention, with each sequence in a row of its own."""
        rows = [segment.sequence(batch.tokens) for segment in batch.segments]
        parts: dict[int, list[Tensor]] = {}
        for indices in _passes(batch, most_padding):
            ids = pad_sequence([rows[index] for index in indices], batch_first=True)
            mask = pad_sequence([torch.ones_like(rows[index]) for index in indices], batch_first=True)
            name = "eager" if eager else self.own_attention
            inputs = {"input_ids": ids, "attention_mask": mask}
            if self.vision is not None and (spans := batch.images[indices[0]]):
                inputs |= self.vision.own_inputs(ids, spans)
            found = self.call(name, taps, inputs, ids.numel())
            by_row = zip(*(each.reshape(*ids.shape, -1).unbind() for each in found), strict=True)
            for index, values in zip(indices, by_row, strict=True):
                parts[index] = [each[batch.segments[index].context : len(rows[index])] for each in values]
        return [torch.cat(each) for each in zip(*(parts[index] for index in range(len(rows))), strict=True)]

    def call(self, attention_name: str, taps: Sequence[Tap], inputs: dict[str, Any], tokens: int) -> list[Tensor]:
        """One forward pass, compiled, recomputed and offloaded as a pass over so many tokens should be."""
        with ExitStack() as stack:
            stack.enter_context(using_attention(self.config, attention_name))
            # transformers' own checkpointing would recompute with the model's own attention.
            stack.enter_context(overriding(self.layers, gradient_checkpointing=False))
            embeddings = self.network.get_input_embeddings()
            table = embeddings.weight
            if table.is_cpu and table.dtype != torch.float16 and hasattr(table, "gradient_sum"):
                # A dense gradient would be a whole table of zeros for each micro-batch.
                stack.enter_context(overriding([embeddings], sparse=True))
            if self.vision is not None:
                stack.enter_context(self.vision.running(self.spread.mesh.shards.size > 1))
            stack.enter_context(self._fusing())
            if self.compiled is not None:
                stack.enter_context(self.compiled.active())
            treatment = self._treatment(tokens)
            # Ours keeps them in the row, and torch's cannot be offloaded.
            keeps = treatment.keeps_attention and attention_name != attention.NAME and not treatment.offloads
            context = partial(self._in_layer, attention_name)
            stack.enter_context(checkpointing(self.layers[: treatment.recomputed], keeps, context))
            if treatment.offloads and self.offloading is not None:
                stack.enter_context(self.offloading)
            return run_to_taps(self.network, taps, use_cache=False, **inputs)

    @contextmanager
    def _in_layer(self, attention_name: str) -> Iterator[None]:
        """Around both passes of a recomputed layer."""
        if self.device.type == "cpu":
            trim_above(self.trims_above)
        with using_attention(self.config, attention_name), self._fusing():
            yield

    def _fusing(self) -> AbstractContextManager[None]:
        return nullcontext() if self.fused is None else self.fused.active()

    def _treatment(self, tokens: int) -> Treatment:
        return self.treatment(tokens) if torch.is_grad_enabled() else Treatment()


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
