"""NEFTune: uniform noise on the embeddings during training (Jain et al., 2023)."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.models.attention import ContextParallelAttention, PackedAttention
from burnish.models.runner import ModelRunner
from burnish.utils.fingerprint import fingerprint
from burnish.utils.seeds import derive_seed
from burnish.utils.transfers import to_device


@contextmanager
def noisy_embeddings(runner: ModelRunner, alpha: float, seed: int, step: int) -> Iterator[None]:
    """Add noise in the block's passes that have a gradient, which leaves references and teachers without any.

    A sequence's noise follows from the step and its tokens, so it is the same in any micro-batch and on any rank.
    """
    inputs: dict[str, object] = {}
    num_virtual = len(runner.virtual_tokens or ())

    def record(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        inputs.clear()
        inputs.update(zip(("input_ids", "attention_mask"), args, strict=False), **kwargs)

    def add_noise(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not torch.is_grad_enabled() or output.ndim != 3:  # A model may also look up single tokens.
            return output
        noise = _batch_noise(args[0], inputs, output.shape[-1], derive_seed(seed, "neftune", step), num_virtual)
        return output + (alpha * noise).to(output.dtype)

    with ExitStack() as stack:
        # Prompt learning embeds the tokens before it calls the base, which then gets no ids.
        for model in {runner.model, runner.base_model}:
            stack.enter_context(model.register_forward_pre_hook(record, with_kwargs=True))
        stack.enter_context(runner.embeddings.register_forward_hook(add_noise))
        yield


def sequence_noise(ids: Tensor, width: int, seed: int, device: torch.device | None = None) -> Tensor:
    """Return one sequence's noise for an alpha of 1, as [tokens, width] on `device`, by default that of `ids`."""
    device = device or ids.device
    generator = torch.Generator(device if device.type == "cuda" else "cpu")
    generator.manual_seed(derive_seed(seed, fingerprint(ids.long().cpu().numpy())))
    bound = max(len(ids) * width, 1) ** -0.5
    noise = torch.empty(len(ids), width, device=generator.device)
    return to_device(noise.uniform_(-bound, bound, generator=generator), device)


def _batch_noise(ids: Tensor, inputs: Mapping[str, object], width: int, seed: int, num_virtual: int) -> Tensor:
    """Return the noise for `ids` [rows, length], which are one packed row or padded rows."""
    layout, mask = inputs.get("burnish_layout"), inputs.get("attention_mask")
    if isinstance(row := getattr(layout, "row", layout), PackedAttention):
        sequences = (torch.tensor(tokens.ids[num_virtual:], device="cpu") for tokens in row.batch.sequences)
        noises = (sequence_noise(tokens, width, seed, ids.device) for tokens in sequences)
        noise = torch.cat([F.pad(part, (0, 0, num_virtual, 0)) for part in noises])
        return layout.own(noise.T).T[None] if isinstance(layout, ContextParallelAttention) else noise[None]
    is_token = (
        mask[:, -ids.shape[1] :] if isinstance(mask, Tensor) and mask.ndim == 2 else torch.ones_like(ids)
    ).bool()
    noise = torch.zeros(*ids.shape, width, device=ids.device)
    noise[is_token] = torch.cat(
        [sequence_noise(row[kept], width, seed) for row, kept in zip(ids, is_token, strict=True)]
    )
    return noise
