"""The check at load: each fast path is compared with the model's own forward pass on a few tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.core.attributes import overriding
from burnish.core.console import say
from burnish.core.errors import first_line, require_package
from burnish.core.pictures import Picture
from burnish.core.tokens import Span, TokenSequence
from burnish.kernels.head import Head
from burnish.lm.attention import Unpackable
from burnish.lm.batch import TokenBatch
from burnish.lm.taps import Tap, run_to_taps
from burnish.lm.trunk import Trunk


def settle_packing(trunk: Trunk, last: Tap) -> None:
    """Let the trunk pack rows if that gives the model's own values at `last`, and say so if not."""
    may_flex = trunk.device.type == "cuda" and find_spec("triton") is not None
    for flex in (True, False) if may_flex else (False,):
        trunk.flex = flex
        try:
            with without_dropout(trunk.network), torch.enable_grad():
                windows = _compare_packed(trunk, last)
        except Exception as error:  # a model can object to a packed row in any way
            reason = first_line(error)
            trunk.spread.recover()
            continue
        if may_flex and not flex:
            say(f"FlexAttention is not usable here ({reason}), so attention goes segment by segment.")
        trunk.packs, trunk.packed_limit = True, _packed_limit(trunk.config, windows)
        return
    say(f"{type(trunk.network).__name__} runs on separate rows, which is slower: {reason}.")


def _compare_packed(trunk: Trunk, last: Tap) -> set[int | None]:
    """Raise unless packing is exact; return the attention windows that the layers asked for."""
    embeddings = trunk.network.get_input_embeddings()
    other, prompt, first, second = _ordinary_tokens(embeddings.weight.shape[0], 4, 4)
    sequences = [TokenSequence.trained_from(ids, 1) for ids in (other, prompt + first, prompt + second)]
    batch = TokenBatch.of(sequences, trunk.device)
    row = trunk.row(batch)

    embedded: list[Tensor] = []

    def watch(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with embeddings.register_forward_hook(watch):
        (packed,) = trunk.read_packed(row, [last])
    if not row.windows:
        raise Unpackable("it has no attention that can be replaced")

    # In a new model, leaks and positions are too faint for a tolerance, so they have exact tests.
    weights = torch.arange(packed.shape[1], device=packed.device).sin()
    (influence,) = torch.autograd.grad((packed[-len(second) :] * weights).sum(), embedded[0])
    unseen = influence.reshape(len(batch), -1).abs().sum(1)[: -len(second)].view(3, -1)[[0, 2]]
    if unseen.any():
        raise Unpackable("it has layers that carry state from one token to the next")
    with torch.no_grad():
        (stretched,) = trunk.read_packed(trunk.row(replace(batch, positions=batch.positions * 2)), [last])
        if torch.equal(stretched, packed):
            raise Unpackable("it ignores position ids")
        (own,) = trunk.read_rows(batch, [last], eager=True)
    if not _agree(packed.detach(), own):
        raise Unpackable("packed rows differ from its own forward pass")
    return row.windows


def settle_images(trunk: Trunk, last: Tap) -> None:
    """Likewise for rows with images."""
    if (vision := trunk.vision) is None or not trunk.packs:
        return
    processor, pixels = vision.framing.processor.image_processor, np.random.default_rng(0).bytes(84 * 56 * 3)
    picture = Picture(
        "probe", (84, 56), require_package("PIL.Image", "An image", "pillow").frombytes("RGB", (84, 56), pixels)
    )
    before, first, second = _ordinary_tokens(trunk.network.get_input_embeddings().weight.shape[0], 3, 4)
    whole = {"do_image_splitting": False} if hasattr(processor, "do_image_splitting") else {}  # one tile, not many
    try:
        with without_dropout(trunk.network), torch.no_grad(), overriding([processor], **whole):
            prompt = before + vision.framing.frame(picture.size).ids
            spans = [Span(len(before), len(prompt), picture)]
            batch = TokenBatch.of(
                [TokenSequence.trained_from(prompt + each, 1, spans) for each in (first, second)], trunk.device
            )
            (packed,), (own,) = trunk.read_packed(trunk.row(batch), [last]), trunk.read_rows(batch, [last], eager=True)
        vision.packs, reason = _agree(packed, own), "packed ones differ from its own forward pass"
    except Exception as error:
        reason = first_line(error)
        trunk.spread.recover()
    vision.framing.frame.cache_clear()
    vision.forget()
    if not vision.packs:
        say(f"{type(trunk.network).__name__} runs each row with images alone, which is slower: {reason}.")


def _packed_limit(config: Any, windows: set[int | None]) -> int | None:
    """The length from which the model does something that a few tokens cannot show."""
    limits = [getattr(config, "attention_chunk_size", None)]
    kinds = getattr(config, "layer_types", None)
    if windows == {None} and (kinds is None or "sliding_attention" in kinds):
        limits.append(getattr(config, "sliding_window", None))  # applied by its mask alone
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):  # rescaled by the longest row in a batch
        limits.append(rope.get("original_max_position_embeddings", config.max_position_embeddings))
    return min(filter(None, limits), default=None)


def is_own_head(trunk: Trunk, layer: nn.Linear, head: Callable[[], Head]) -> bool:
    """Whether `head` turns the input of the model's last layer into the model's logits."""
    loud: list[Tensor] = []

    def amplify(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        # Logits of about 20, at which a soft cap shows.
        loud.append(args[0] * (20 / layer.forward(args[0]).float().std()).to(args[0].dtype))
        return loud[-1]

    ids = torch.tensor(_ordinary_tokens(trunk.network.get_input_embeddings().weight.shape[0], 1, 3))
    taps = [Tap(trunk.network, "output", lambda output: output.logits)]
    with without_dropout(trunk.network), torch.no_grad(), layer.register_forward_pre_hook(amplify):
        (own,) = run_to_taps(trunk.network, taps, input_ids=ids.to(trunk.device), use_cache=False)
        return len(loud) == 1 and _agree(head().logits(loud[0][0]), own[0], loud[0].dtype)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    with overriding(list(model.modules()), training=False):
        yield


def _ordinary_tokens(vocabulary: int, rows: int, length: int) -> list[list[int]]:
    """Distinct ids from the middle of the vocabulary, away from special tokens."""
    return ((vocabulary // 3 + torch.arange(rows * length)) % vocabulary).view(rows, length).tolist()


def _agree(found: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> bool:
    tolerance = 1e-3 if (dtype or expected.dtype) == torch.float32 else 0.08
    if found.shape != expected.shape:
        return False
    errors = (found.float() - expected.float()).norm(dim=-1)
    return bool(errors.mean() <= tolerance * expected.float().norm(dim=-1).mean())
