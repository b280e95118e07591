"""`ModelRunner` runs a transformers model on a `TokenBatch`: packed where that is exact, and otherwise padded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from burnish.distributed import Mesh, ShardedModel
from burnish.kernels.flex import FlexAttention, Keep
from burnish.kernels.native.attention import NativeAttention
from burnish.memory import OffloadActivations, checkpointing
from burnish.memory.plan import ActivationPolicy
from burnish.models import attention
from burnish.models.attention import AttentionBackend, ContextParallelAttention, PackedAttention
from burnish.models.batch import TokenBatch
from burnish.models.hooks import HookPoint, run_with_hook_points
from burnish.models.layers import CompiledLayers, FusedLayers
from burnish.models.mixer_probes import MixerTraits
from burnish.models.mixers import find_mixers, mixing_with
from burnish.models.parts import Model, learns_prompt, split_model
from burnish.models.planner import MemoryPlan
from burnish.models.positions import find_position_readers, reading_positions
from burnish.models.recurrence import STRIDE, Recurrence
from burnish.models.sdpa import MaskedAttention
from burnish.models.virtual_tokens import VirtualTokens
from burnish.models.vision import VisionTower
from burnish.utils.grouping import MAX_PADDING, group_by_length
from burnish.utils.hardware import empty_mps_cache_above, trim_heap_above
from burnish.utils.modules import GradientBuffers, compute_in_fp32, override_attributes

HookPoints = Sequence[HookPoint]
_TILED_DEVICES = ("cpu",)  # Elsewhere, the calls for each segment would cost more than the masked scores do.


@dataclass(frozen=True)
class Capabilities:
    """The fast paths that the probes found to be exact for a model."""

    can_pack: bool = False
    can_share_prefixes: bool = False
    use_flex_attention: bool = False
    packed_limit: int | None = None  # a longer sequence runs alone, with the model's own attention
    can_pad: bool = True  # This and the rest are probed only if the model cannot pack.
    needs_eager: bool = False
    is_causal: bool = True
    backward_problem: str = ""


@dataclass(eq=False, repr=False)
class ModelRunner:
    """Runs a model as far as the requested hook points, and leaves it unchanged between calls."""

    model: Model  # with its adapter, if it has one
    sharded_model: ShardedModel | None = None
    capabilities: Capabilities = Capabilities()
    plan: MemoryPlan | None = None  # without one, nothing is recomputed or offloaded
    vision: VisionTower | None = None
    fused: FusedLayers | None = None
    compiled: CompiledLayers | None = None
    virtual_tokens: VirtualTokens | None = None
    gradient_buffers: GradientBuffers = field(default_factory=GradientBuffers)
    has_fp32_head: bool = False
    mixer_traits: MixerTraits = MixerTraits()

    def __post_init__(self) -> None:
        self.base_model, _, self.layers = split_model(self.model)
        self.config = self.base_model.config.get_text_config()
        self.sharded = self.sharded_model or ShardedModel(self.model, Mesh(), self.embeddings.weight.device)
        self.logits_hook_point = HookPoint(self.base_model, "output", lambda output: output.logits)
        self.can_pack = self.capabilities.can_pack
        self.can_share_prefixes = self.capabilities.can_share_prefixes
        self.packed_limit = self.capabilities.packed_limit
        self.mixers, self._position_readers = find_mixers(self.layers), find_position_readers(self.layers)
        self._in_mixers = {
            part for mixer in self.mixers for child in mixer.module.children() for part in child.modules()
        }
        self._eager = attention.eager_implementation(self.layers)
        self._offloading = OffloadActivations(directory=self.plan.offload_dir if self.plan else None, model=self.model)

    @property
    def embeddings(self) -> nn.Embedding:
        return self.base_model.get_input_embeddings()

    @property
    def device(self) -> torch.device:
        return self.sharded.device if self.sharded.is_sharded else self._table.device

    @property
    def _table(self) -> Tensor:
        """peft would copy it whole to give the `weight` of embeddings with trained rows."""
        return next(self.embeddings.parameters())

    @property
    def default_attention(self) -> str:
        """Return the model's own attention implementation. Only the eager one applies a soft cap."""
        name = self.config._attn_implementation
        needs_eager = self.capabilities.needs_eager or getattr(self.config, "attn_logit_softcapping", None)
        return self._eager if name == "eager" or needs_eager else name

    def can_pack_images(self, has_images: bool) -> bool:
        """Return False if there are images and the model cannot run them packed."""
        return not has_images or self.vision is None or self.vision.can_pack

    def read(self, batch: TokenBatch, hook_points: HookPoints) -> list[Tensor]:
        """Return the activations at each hook point, as [tokens, width]."""
        is_too_long = self.packed_limit is not None and batch.longest > self.packed_limit
        is_inside = any(point.module in self._in_mixers for point in hook_points)  # It would see the row in pieces.
        is_packed = self.can_pack and not (is_too_long or is_inside) and self.can_pack_images(any(batch.images))
        max_padding = 0 if is_too_long or not self.capabilities.can_pad else MAX_PADDING
        idle_passes = 0
        if not (self.can_pack and self.can_pack_images(True)) or self.packed_limit is not None or is_inside:
            # Under FSDP, every rank must make the same number of forward passes.
            passes = 1 if is_packed else len(_group_by_length(batch, max_padding))
            idle_passes = self.sharded.mesh.shards.all_reduce_max(passes)[0] - passes
        read = self._read_packed if is_packed else partial(self.read_padded, max_padding=max_padding)
        values = read(batch, hook_points)
        for _ in range(idle_passes):
            values[0] = values[0] + self.idle_pass(hook_points)[0][:0].sum()
        return values

    def idle_pass(self, hook_points: HookPoints) -> list[Tensor]:
        """Run two dummy tokens, so that this rank takes part in FSDP's collectives."""
        ids = torch.zeros(1, 2, dtype=torch.long, device=self.device)
        return self.call(self.default_attention, hook_points, {"input_ids": ids}, 2)

    def row(self, batch: TokenBatch, keeps_ends: bool = False) -> PackedAttention:
        """Return the backend for one packed pass over the batch. `keeps_ends` is that of `Recurrence`."""
        device = batch.input_ids.device
        flex = FlexAttention(batch.segments, device) if self.capabilities.use_flex_attention else None
        masked = None if device.type in _TILED_DEVICES else MaskedAttention(batch.segments, device)
        policy = self._activation_policy(len(batch))
        keep: Keep | None = None
        if policy.keeps_attention:
            keep = self._offloading.hold if policy.offloads else _keep_on_device
        stride = None if self.mixer_traits.fork_problem else STRIDE
        recurrence = Recurrence(batch.segments, device, stride, keeps_ends) if self.mixers else None
        images = self.vision.attention(batch) if self.vision else None
        native = NativeAttention(batch.segments) if self.fused or self.compiled else None
        return PackedAttention(batch, flex, masked, keep, recurrence, images, native)

    def _read_packed(self, batch: TokenBatch, hook_points: HookPoints) -> list[Tensor]:
        ranks = self.sharded.mesh.context
        if self.virtual_tokens:
            longer, places = self.virtual_tokens.prepend(batch, self.can_share_prefixes)
            with self.virtual_tokens.fill(self.row(longer), self.embeddings) as backend:
                return [values[places] for values in self.run_batch(longer, backend, hook_points)]
        if ranks.size == 1:
            return self.run_batch(batch, self.row(batch), hook_points)
        parts = self.run_batch(batch, ContextParallelAttention(self.row(batch), ranks), hook_points)
        return [ranks.all_gather(part, len(part) * ranks.size)[: len(batch)] for part in parts]

    def run_batch(self, batch: TokenBatch, backend: AttentionBackend, hook_points: HookPoints) -> list[Tensor]:
        """Run a packed batch with its images. Under context parallelism, run only this rank's tokens."""
        ids, positions, start = batch.input_ids, self.positions(batch), 0
        if isinstance(backend, ContextParallelAttention):
            ids, positions = backend.own(ids), backend.own(positions)
            start = len(ids) * backend.ranks.rank
        images = batch.lazy_images
        with self.vision.embed_images(batch.input_ids, images, start) if self.vision and images else nullcontext():
            return self.run(ids, positions, backend, hook_points, len(batch))

    def positions(self, batch: TokenBatch) -> Tensor:
        """Return the position ids as [tokens], or as [axes, tokens] if the model gives images several axes."""
        if self.vision is None or not any(batch.images):
            return batch.positions
        wholes = map(self.vision.positions, (part.sequence(batch.input_ids) for part in batch.segments), batch.images)
        parts = [whole[:, segment.context :] for whole, segment in zip(wholes, batch.segments, strict=True)]
        return torch.cat([part.expand(max(map(len, parts)), -1) for part in parts], dim=1).squeeze(0)

    def run(
        self, ids: Tensor, positions: Tensor, backend: AttentionBackend, hook_points: HookPoints, total: int = 0
    ) -> list[Tensor]:
        """Run `ids` [tokens], which may be this rank's part of `total` tokens. Return [tokens, width] for each hook."""
        inputs = {"input_ids": ids[None], "position_ids": positions.unsqueeze(-2), "burnish_layout": backend}
        values = self.call(attention.NAME, hook_points, inputs, total or len(ids))
        return [value.reshape(len(ids), -1) for value in values]

    def read_padded(
        self, batch: TokenBatch, hook_points: HookPoints, max_padding: float = MAX_PADDING, eager: bool = False
    ) -> list[Tensor]:
        """Return what `read` does, but with the model's own attention and one padded row for each sequence."""
        rows = [segment.sequence(batch.input_ids) for segment in batch.segments]
        by_row: dict[int, list[Tensor]] = {}
        for indices in _group_by_length(batch, max_padding):
            inputs = pad_rows([rows[index] for index in indices])
            ids = inputs["input_ids"]
            if self.vision is not None:
                inputs |= self.vision.padded_inputs(ids, [span.image for span in batch.images[indices[0]]])
            outputs = self.call(self._eager if eager else self.default_attention, hook_points, inputs, ids.numel())
            # Virtual tokens come first.
            outputs = [out.reshape(len(ids), -1, out.shape[-1])[:, -ids.shape[1] :] for out in outputs]
            for index, *values in zip(indices, *(out.unbind() for out in outputs), strict=True):
                by_row[index] = [value[batch.segments[index].context : len(rows[index])] for value in values]
        return [torch.cat(parts) for parts in zip(*(by_row[index] for index in range(len(rows))), strict=True)]

    def call(self, attn_name: str, hook_points: HookPoints, inputs: Mapping[str, Any], tokens: int) -> list[Tensor]:
        """Call the model with `inputs`, as the plan says for so many `tokens`, and return the hook points' values."""
        with self._forward_context(attn_name, tokens, inputs):
            model = self.model if self.virtual_tokens and attn_name != attention.NAME else self.base_model
            return run_with_hook_points(model, hook_points, use_cache=False, **inputs)

    @contextmanager
    def unpacked_forward(self, num_tokens: int) -> Iterator[None]:
        """Let the caller run `model(input_ids, attention_mask)` on padded rows, as the plan says for `num_tokens`.

        The block may call the model several times, and backward may run inside it or after it.
        """

        def disable_cache(module: nn.Module, args: object, kwargs: dict[str, object]) -> tuple[object, object] | None:
            return (args, kwargs | {"use_cache": False}) if torch.is_grad_enabled() else None

        with self._forward_context(self.default_attention, num_tokens, {}), ExitStack() as stack:
            # peft calls `forward` directly, which skips hooks such as FSDP's.
            if self.model is not self.base_model and not learns_prompt(self.model):
                stack.enter_context(override_attributes([self.model.base_model], forward=self.base_model))
            if self._activation_policy(num_tokens).recomputed:  # a recomputed layer would extend a KV cache twice
                for module in (self.base_model, self.base_model.base_model):
                    stack.enter_context(module.register_forward_pre_hook(disable_cache, with_kwargs=True))
            yield

    def head_precision(self) -> AbstractContextManager[None]:
        """Run the model's own output head in fp32 inside the block, if `cast_lm_head_to_fp32` asks for that."""
        return compute_in_fp32(self.base_model.get_output_embeddings()) if self.has_fp32_head else nullcontext()

    @contextmanager
    def _forward_context(self, attention_name: str, num_tokens: int, inputs: Mapping[str, Any]) -> Iterator[None]:
        policy = self._activation_policy(num_tokens)
        table = self._table
        if self.plan is not None and self.device.type == "mps":
            empty_mps_cache_above(self.plan.activations.budget - self.plan.activations.free_bytes / 2)
        with ExitStack() as stack:
            if self.virtual_tokens and self.virtual_tokens.are_cached and attention_name != attention.NAME:
                policy = policy._replace(recomputed=0)
            stack.enter_context(self._layer_context(attention_name, inputs))
            stack.enter_context(self.head_precision())
            # transformers' own checkpointing would recompute with the model's own attention.
            stack.enter_context(override_attributes(self.layers, gradient_checkpointing=False))
            if table.is_cpu and table.dtype != torch.float16 and self.gradient_buffers.get(table) is not None:
                # A dense gradient would be a whole table of zeros for each micro-batch.
                stack.enter_context(override_attributes([self.embeddings], sparse=True))
            if self.vision is not None:
                stack.enter_context(self.vision.active(self.sharded.mesh.shards.size > 1))
            if self.compiled is not None:
                stack.enter_context(self.compiled.active())
            # Packed attention keeps its own outputs, and those that torch would keep cannot be offloaded.
            keeps_attention = policy.keeps_attention and attention_name != attention.NAME and not policy.offloads
            context = partial(self._layer_context, attention_name, inputs, trim_heap=True)
            stack.enter_context(checkpointing(self.layers[: policy.recomputed], keeps_attention, context))
            if policy.offloads:
                stack.enter_context(self._offloading)
            yield

    @contextmanager
    def _layer_context(self, attention_name: str, inputs: Mapping[str, Any], trim_heap: bool = False) -> Iterator[None]:
        """Set what a layer needs in the forward pass, and again when backward recomputes it."""
        if trim_heap and self.plan is not None and self.device.type == "cpu":
            trim_heap_above(self.plan.activations.budget - self.plan.activations.free_bytes / 2)
        fused = self.fused.active() if self.fused else nullcontext()
        with attention.use_attn_implementation(self.config, attention_name), fused, ExitStack() as stack:
            if (backend := inputs.get("burnish_layout")) is not None:
                stack.enter_context(mixing_with(self.mixers, backend.mix))
                stack.enter_context(reading_positions(self._position_readers, inputs["position_ids"][0]))
            yield

    def _activation_policy(self, num_tokens: int) -> ActivationPolicy:
        plan = self.plan if torch.is_grad_enabled() else None
        return plan.activations.activation_policy(num_tokens) if plan else ActivationPolicy()


def pad_rows(rows: list[Tensor], pad_id: int = 0) -> dict[str, Tensor]:
    """Return `input_ids` and `attention_mask` as [rows, longest], padded on the right."""
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    return {"input_ids": pad_sequence(rows, batch_first=True, padding_value=pad_id), "attention_mask": mask}


def _keep_on_device(output: Tensor) -> Callable[[], Tensor]:
    return lambda: output


def _group_by_length(batch: TokenBatch, max_padding: float) -> list[list[int]]:
    """Return the indices of the sequences in each padded pass. If the batch has images, every sequence runs alone."""
    lengths = [segment.reach for segment in batch.segments]
    return [[index] for index in range(len(lengths))] if any(batch.images) else group_by_length(lengths, max_padding)
