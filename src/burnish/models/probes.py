"""Probes that compare each fast path with the model's own forward pass on a few tokens, when the model loads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PretrainedConfig

from burnish.data.images import LazyImage
from burnish.data.sequence import ImageSpan, TokenSequence
from burnish.kernels.attention import AttentionParams, Window, segment_attention
from burnish.kernels.flex import FlexAttention, has_flex_attention
from burnish.kernels.head import LMHead
from burnish.models.attention import AttentionBackend
from burnish.models.batch import TokenBatch
from burnish.models.hooks import HookPoint, run_with_hook_points
from burnish.models.image_attention import recording_bidirectional
from burnish.models.mixers import Mixer, States, UnpackableError
from burnish.models.runner import Capabilities, ModelRunner
from burnish.models.sizes import layer_configs
from burnish.models.tolerances import is_close, rounding
from burnish.models.vision import VisionTower
from burnish.utils import InputError, first_line, logger
from burnish.utils.modules import eval_mode, override_attributes
from burnish.utils.seeds import random_tensors


class AttentionCall(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]  # the heads and the width of the query, the key and the value
    dtype: torch.dtype
    params: AttentionParams
    has_sinks: bool = False  # `params` that differ only in their sinks are equal.


@dataclass
class AttentionRecorder:
    """Notes what each layer asks of the backend."""

    backend: AttentionBackend
    calls: list[tuple[nn.Module, AttentionCall]] = field(default_factory=list)
    keys: list[Tensor] = field(default_factory=list)
    states: list[tuple[nn.Module, States]] | None = None  # If this is a list, it gets each mixer's states.

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        shapes = tuple(states.shape[1:] for states in (query, key, value))
        sinks = None if params.sinks is None else params.sinks.detach().clone()  # FSDP will free the weight.
        self.calls.append((layer, AttentionCall(shapes, value.dtype, replace(params, sinks=sinks), sinks is not None)))
        self.keys.append(key.detach())
        return self.backend.attend(layer, query, key, value, params)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        if self.states is not None:
            self.states.append((mixer.module, {}))
            mixer(hidden[None], self.states[-1][1])
        return self.backend.mix(mixer, hidden)


def probe_packing(runner: ModelRunner, last: HookPoint, share_prefixes: bool) -> Capabilities:
    """Return capabilities that allow packing if it gives the model's own values at `last`. Otherwise log why not."""
    may_use_flex = has_flex_attention(runner.device)
    for use_flex in (True, False) if may_use_flex else (False,):
        candidate = Capabilities(can_pack=True, can_share_prefixes=share_prefixes, use_flex_attention=use_flex)
        try:
            with eval_mode(runner.base_model), torch.enable_grad():
                calls = _check_packing(replace(runner, capabilities=candidate), last)
                for call in calls if use_flex else ():
                    _check_flex(call, runner.device)
        except Exception as error:  # a model can reject a packed row in any way
            reason = first_line(error)
            runner.sharded.recover()
            continue
        if may_use_flex and not use_flex:
            logger.info(f"FlexAttention is not usable here ({reason}), so attention is slower.")
        windows = {call.params.window for call in calls}
        if share_prefixes and (problem := runner.mixer_traits.fork_problem):
            name = type(runner.base_model).__name__
            logger.info(f"{name} repeats shared prefixes in its recurrent layers, which is slower: {problem}.")
        if (limit := _packed_limit(runner.config, windows)) is not None:
            logger.info(f"A sequence of more than {limit:,} tokens runs alone with this model, which is slower.")
        return replace(candidate, packed_limit=limit)
    logger.info(f"{type(runner.base_model).__name__} runs on separate rows, which is slower: {reason}.")
    return Capabilities()


def _check_packing(runner: ModelRunner, last: HookPoint) -> set[AttentionCall]:
    """Raise unless packing is exact, and return the kinds of attention that the layers asked for."""
    other, prompt, first, second = _probe_tokens(runner, 4, 4)
    sequences = [TokenSequence.from_ids(ids, 1) for ids in (other, prompt + first, prompt + second)]
    batch = TokenBatch.of(sequences, runner.device)
    backend = AttentionRecorder(runner.row(batch))
    with _recording_embeddings(runner) as embedded:
        (packed,) = runner.run_batch(batch, backend, [last])
    if not (backend.calls or runner.mixers):
        raise UnpackableError("it has no attention that can be replaced")

    # In a randomly initialised model, leaks and positions are too faint for a tolerance, so these tests are exact.
    of_other, _, of_first = _influence(packed[-len(second) :], embedded[0])[: -len(second)].view(3, -1)
    if of_other.any() or of_first.any():
        raise UnpackableError("it has layers that carry state from one token to the next")
    with torch.no_grad():
        twice = TokenBatch.of([sequences[0]] * 2, runner.device, share=False)
        repeated = AttentionRecorder(runner.row(twice))
        runner.run_batch(twice, repeated, [last])
        copies = (keys.flatten(1).chunk(2) for keys in repeated.keys)
        if not all(is_close(here, there, rounding(runner.base_model)) for here, there in copies):
            raise UnpackableError("it ignores position ids")
        if not is_close(packed, runner.read_padded(batch, [last], eager=True)[0], rounding(runner.base_model)):
            raise UnpackableError("packed rows differ from its own forward pass")
    return {call for _, call in backend.calls}


def probe_separate_rows(runner: ModelRunner, last: HookPoint) -> Capabilities:
    """Return what a model that cannot pack needs, to give each row what its eager attention gives that row alone."""
    long, short = _probe_tokens(runner, 2, 8)
    batch = TokenBatch.of([TokenSequence.from_ids(ids, 1) for ids in (long, short[:5])], runner.device, share=False)
    dtype = rounding(runner.base_model)
    with eval_mode(runner.base_model):
        with torch.enable_grad(), _recording_embeddings(runner) as embedded:
            (alone,) = runner.read_padded(batch, [last], max_padding=0, eager=True)
            is_causal, problem = True, ""
            try:
                is_causal = not embedded or not _influence(alone[:4], embedded[0])[4:].any()
            except (AssertionError, RuntimeError) as error:
                problem = first_line(error)
        with torch.no_grad():
            needs_eager = not is_close(runner.read_padded(batch, [last], max_padding=0)[0], alone, dtype)
            padded = runner.read_padded(batch, [last], max_padding=1, eager=needs_eager)[0]
    can_pad = is_causal and is_close(padded[8:], alone[8:], dtype)
    return Capabilities(can_pad=can_pad, needs_eager=needs_eager, is_causal=is_causal, backward_problem=problem)


@contextmanager
def _recording_embeddings(runner: ModelRunner) -> Iterator[list[Tensor]]:
    """Yield a list that gets each pass's input embeddings, as tensors that have a gradient."""
    embedded: list[Tensor] = []

    def record(module: nn.Module, args: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with runner.embeddings.register_forward_hook(record):
        yield embedded


def _influence(outputs: Tensor, embedded: Tensor) -> Tensor:
    """Return the size of each token's effect on `outputs` [tokens, width]."""
    weights = torch.arange(outputs.shape[1], device=outputs.device).sin()
    return torch.autograd.grad((outputs * weights).sum(), embedded)[0].flatten(0, -2).abs().sum(1)


def _check_flex(call: AttentionCall, device: torch.device) -> None:
    """Raise unless FlexAttention gives the tiles' output and gradients on a row with full, partial and empty blocks."""
    lists = ([0] * 300, [0] * 140 + [1] * 30, [2] * 70)
    batch = TokenBatch.of([TokenSequence.from_ids(ids, 1) for ids in lists], device)
    (heads, _), _, (_, value_width) = call.shapes
    shapes = [(len(batch), *shape) for shape in (*call.shapes, (heads, value_width))]
    *inputs, upstream = (values.to(device, call.dtype) for values in random_tensors(*shapes))
    query, key, value = (tensor.requires_grad_() for tensor in inputs)
    outputs = (
        FlexAttention(batch.segments, device).attend(query, key, value, call.params),
        segment_attention(query, key, value, batch.segments, call.params),
    )
    actual, expected = ((output, *torch.autograd.grad(output, inputs, upstream)) for output in outputs)
    if not all(map(is_close, actual, expected)):
        raise UnpackableError("it differs from plain attention")


def probe_virtual_tokens(runner: ModelRunner, last: HookPoint) -> Capabilities:
    """Return the runner's capabilities if packed virtual tokens give peft's own values at `last`. Else log why not."""
    assert runner.virtual_tokens is not None
    batch = TokenBatch.of([TokenSequence.from_ids(ids, 1) for ids in _probe_tokens(runner, 2, 4)], runner.device)
    with eval_mode(runner.model), torch.no_grad():
        try:
            (expected,) = runner.read_padded(batch, [last], eager=True)
        except Exception as error:  # A model can reject a cache or embeddings in any way.
            raise InputError(f"peft cannot run this adapter on this model: {first_line(error)}") from error
        with suppress(Exception):
            if not runner.can_pack or is_close(runner.read(batch, [last])[0], expected, rounding(runner.base_model)):
                limit = runner.packed_limit and max(runner.packed_limit - len(runner.virtual_tokens), 1)
                return replace(runner.capabilities, packed_limit=limit)
    logger.info(f"{type(runner.base_model).__name__} runs on separate rows, which is slower: it has virtual tokens.")
    return Capabilities()


def probe_images(runner: ModelRunner, vision: VisionTower, last: HookPoint) -> VisionTower:
    """Return a tower that can pack if that gives the model's own values at `last`. If not, log why."""
    processor = vision.image_tokenizer.processor.image_processor
    size = (84, 56)
    pixels = np.random.default_rng(0).bytes(size[0] * size[1] * 3)
    image = LazyImage("probe", size, Image.frombytes("RGB", size, pixels))
    text, *completions = _probe_tokens(runner, 3, 4)
    one_tile = {"do_image_splitting": False} if hasattr(processor, "do_image_splitting") else {}
    try:
        with eval_mode(runner.base_model), torch.no_grad(), override_attributes([processor], **one_tile):
            prompt = text + vision.image_tokenizer.frame(size).ids
            spans = [ImageSpan(len(text), len(prompt), image)]
            sequences = [TokenSequence.from_ids(prompt + ids, 1, spans) for ids in completions]
            batch = TokenBatch.of(sequences, runner.device)
            with recording_bidirectional([part for layer in runner.layers for part in layer.children()]) as layers:
                (expected,) = runner.read_padded(batch, [last], eager=True)
            packing = replace(vision, can_pack=True, bidirectional_layers=frozenset(layers))
            runner = replace(runner, vision=packing)
            if is_close(runner.run_batch(batch, runner.row(batch), [last])[0], expected, rounding(runner.base_model)):
                return packing
        reason = "packed ones differ from its own forward pass"
    except Exception as error:
        reason = first_line(error)
        runner.sharded.recover()
    finally:
        vision.image_tokenizer.frame.cache_clear()
    logger.info(f"{type(runner.base_model).__name__} runs each row with images alone, which is slower: {reason}.")
    return vision


def _packed_limit(config: PretrainedConfig, windows: set[Window | None]) -> int | None:
    """Return the length beyond which the model does something that a probe of a few tokens cannot show."""
    has_chunks = any(window and window.is_chunked for window in windows)
    limits = []
    for layer in layer_configs(config):
        limits.append(None if has_chunks else getattr(layer, "attention_chunk_size", None))
        layer_types = getattr(layer, "layer_types", None)
        if windows == {None} and (layer_types is None or "sliding_attention" in layer_types):
            limits.append(getattr(layer, "sliding_window", None))  # only the model's own mask applies it
        rope = getattr(layer, "rope_parameters", None) or {}
        for scaling in (rope, *(rope.get(kind) or {} for kind in set(layer_types or ()))):
            if scaling.get("rope_type") in ("dynamic", "longrope"):  # these rescale by the longest row in a batch
                limits.append(scaling.get("original_max_position_embeddings", layer.max_position_embeddings))
    return min(filter(None, limits), default=None)


def probe_lm_head(runner: ModelRunner, layer: nn.Linear, get_head: Callable[[], LMHead]) -> bool:
    """Return whether burnish's head turns the input of the output `layer` into the model's own logits."""
    inputs: list[Tensor] = []

    def amplify(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        # A soft cap shows only on large logits, so scale them to about 20.
        inputs.append(args[0] * (20 / layer.forward(args[0]).float().std()).to(args[0].dtype))
        return inputs[-1]

    ids = torch.tensor(_probe_tokens(runner, 1, 3)).to(runner.device)
    with eval_mode(runner.base_model), torch.no_grad(), layer.register_forward_pre_hook(amplify):
        try:
            (logits,) = run_with_hook_points(
                runner.base_model, [runner.logits_hook_point], input_ids=ids, use_cache=False
            )
        except (ValueError, TypeError) as error:
            name = type(runner.base_model).__name__
            raise InputError(f"{name} does not run on token ids alone: {first_line(error)}") from error
        return len(inputs) == 1 and is_close(get_head().logits(inputs[0][0]), logits[0], inputs[0].dtype)


def _probe_tokens(runner: ModelRunner, rows: int, length: int) -> list[list[int]]:
    """Return distinct ids from the middle of the vocabulary, away from special tokens."""
    vocab_size = runner.embeddings.weight.shape[0]
    return ((vocab_size // 3 + torch.arange(rows * length)) % vocab_size).view(rows, length).tolist()
