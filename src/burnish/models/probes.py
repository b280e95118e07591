"""The check at load: each fast path is compared with the model's own forward pass on a few tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.data.images import LazyImage
from burnish.data.sequence import ImageSpan, TokenSequence
from burnish.kernels.head import LMHead
from burnish.models.attention import UnpackableError
from burnish.models.batch import TokenBatch
from burnish.models.hooks import HookPoint, run_with_hook_points
from burnish.models.runner import ModelRunner
from burnish.utils.errors import first_line, require_package
from burnish.utils.logging import get_logger
from burnish.utils.modules import override_attributes

logger = get_logger(__name__)


def probe_packing(runner: ModelRunner, last: HookPoint) -> None:
    """Let the trunk pack rows if that gives the model's own values at `last`, and say so if not."""
    may_flex = runner.device.type == "cuda" and find_spec("triton") is not None
    for flex in (True, False) if may_flex else (False,):
        runner.flex = flex
        try:
            with eval_mode(runner.base_model), torch.enable_grad():
                windows = _compare_packed(runner, last)
        except Exception as error:  # a model can object to a packed row in any way
            reason = first_line(error)
            runner.sharded.recover()
            continue
        if may_flex and not flex:
            logger.info(f"FlexAttention is not usable here ({reason}), so attention goes segment by segment.")
        runner.can_pack, runner.packed_limit = True, _packed_limit(runner.config, windows)
        return
    logger.info(f"{type(runner.base_model).__name__} runs on separate rows, which is slower: {reason}.")


def _compare_packed(runner: ModelRunner, last: HookPoint) -> set[int | None]:
    """Raise unless packing is exact; return the attention windows that the layers asked for."""
    embeddings = runner.base_model.get_input_embeddings()
    other, prompt, first, second = _ordinary_tokens(embeddings.weight.shape[0], 4, 4)
    sequences = [TokenSequence.from_ids(ids, 1) for ids in (other, prompt + first, prompt + second)]
    batch = TokenBatch.of(sequences, runner.device)
    row = runner.row(batch)

    embedded: list[Tensor] = []

    def watch(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with embeddings.register_forward_hook(watch):
        (packed,) = runner.read_packed(row, [last])
    if not row.windows:
        raise UnpackableError("it has no attention that can be replaced")

    # In a new model, leaks and positions are too faint for a tolerance, so they have exact tests.
    weights = torch.arange(packed.shape[1], device=packed.device).sin()
    (influence,) = torch.autograd.grad((packed[-len(second) :] * weights).sum(), embedded[0])
    unseen = influence.reshape(len(batch), -1).abs().sum(1)[: -len(second)].view(3, -1)[[0, 2]]
    if unseen.any():
        raise UnpackableError("it has layers that carry state from one token to the next")
    with torch.no_grad():
        (stretched,) = runner.read_packed(runner.row(replace(batch, positions=batch.positions * 2)), [last])
        if torch.equal(stretched, packed):
            raise UnpackableError("it ignores position ids")
        (own,) = runner.read_rows(batch, [last], eager=True)
    if not _agree(packed.detach(), own):
        raise UnpackableError("packed rows differ from its own forward pass")
    return row.windows


def probe_images(runner: ModelRunner, last: HookPoint) -> None:
    """Likewise for rows with images."""
    if (vision := runner.vision) is None or not runner.can_pack:
        return
    processor, pixels = vision.image_tokenizer.processor.image_processor, np.random.default_rng(0).bytes(84 * 56 * 3)
    picture = LazyImage(
        "probe", (84, 56), require_package("PIL.Image", "An image", "pillow").frombytes("RGB", (84, 56), pixels)
    )
    before, first, second = _ordinary_tokens(runner.base_model.get_input_embeddings().weight.shape[0], 3, 4)
    whole = {"do_image_splitting": False} if hasattr(processor, "do_image_splitting") else {}  # one tile, not many
    try:
        with eval_mode(runner.base_model), torch.no_grad(), override_attributes([processor], **whole):
            prompt = before + vision.image_tokenizer.frame(picture.size).ids
            spans = [ImageSpan(len(before), len(prompt), picture)]
            batch = TokenBatch.of(
                [TokenSequence.from_ids(prompt + each, 1, spans) for each in (first, second)], runner.device
            )
            (packed,), (own,) = (
                runner.read_packed(runner.row(batch), [last]),
                runner.read_rows(batch, [last], eager=True),
            )
        vision.can_pack, reason = _agree(packed, own), "packed ones differ from its own forward pass"
    except Exception as error:
        reason = first_line(error)
        runner.sharded.recover()
    vision.image_tokenizer.frame.cache_clear()
    vision.clear_cache()
    if not vision.can_pack:
        logger.info(f"{type(runner.base_model).__name__} runs each row with images alone, which is slower: {reason}.")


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


def probe_lm_head(runner: ModelRunner, layer: nn.Linear, head: Callable[[], LMHead]) -> bool:
    """Whether `head` turns the input of the model's last layer into the model's logits."""
    loud: list[Tensor] = []

    def amplify(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        # Logits of about 20, at which a soft cap shows.
        loud.append(args[0] * (20 / layer.forward(args[0]).float().std()).to(args[0].dtype))
        return loud[-1]

    ids = torch.tensor(_ordinary_tokens(runner.base_model.get_input_embeddings().weight.shape[0], 1, 3))
    hook_points = [HookPoint(runner.base_model, "output", lambda output: output.logits)]
    with eval_mode(runner.base_model), torch.no_grad(), layer.register_forward_pre_hook(amplify):
        (own,) = run_with_hook_points(runner.base_model, hook_points, input_ids=ids.to(runner.device), use_cache=False)
        return len(loud) == 1 and _agree(head().logits(loud[0][0]), own[0], loud[0].dtype)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    with override_attributes(list(model.modules()), training=False):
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
