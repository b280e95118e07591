"""SAE latents that explain the difference between two models' activations.

An approximation of the difference is added to the base model's activations on held-out text. It is scored by the
fraction of the KL to the tuned model that this closes.
"""

import math
from bisect import bisect_left, bisect_right
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from tempfile import TemporaryDirectory

import numpy as np
import torch
from pydantic import JsonValue
from torch import Tensor

from burnish.config.sae import SAEConfig
from burnish.models.hooks import find_hook_point, patch_activations
from burnish.models.tokenizer import token_name, token_texts
from burnish.sae.evaluation import Strongest
from burnish.sae.model import SAE
from burnish.tools.diff.comparison import MAX_HELD_OUT_TOKENS, Comparison
from burnish.trainers.sae import SAETrainer
from burnish.utils.seeds import derive_seed

_D_SAE, _K, _BATCH_TOKENS, _STEPS = 512, 8, 512, 800
_NUM_LISTED, _NUM_PROMOTED, _TOKENS_BEFORE, _TOKENS_AFTER = 12, 8, 14, 5
_SINK_NORM = 8  # A token is an attention sink if its norm is this many times the median.
_QUADRATURE = (0.21, 0.79)  # The Gauss-Legendre points on [0, 1], for integrated gradients.


def split_tokens(comparison: Comparison) -> tuple[int, Tensor]:
    """Return how many of the first contexts are held out, and a mask [tokens] of the tokens to explain."""
    starts, prefixes = comparison.starts, comparison.prefix_ids
    num_held_out = min(max(bisect_left(starts, min(0.2 * starts[-1], MAX_HELD_OUT_TOKENS)), 1), len(starts) - 2)
    mask = torch.from_numpy(np.bincount(prefixes)[prefixes] == 1)  # The SAE could memorize a repeated prefix.
    mask[starts[:-1]] = False
    for norms in (activations.norm(dim=1) for activations in comparison.activations):
        mask &= norms <= _SINK_NORM * norms.median()  # Attention sinks would outweigh all other tokens.
    return num_held_out, mask


class FeatureSearch:
    """Explains a comparison with `sae`, or with an SAE that it trains. It overwrites the tuned model's activations."""

    def __init__(self, comparison: Comparison, sae: SAE | None) -> None:
        self._comparison, self._pair = comparison, comparison.pair
        num_held_out, self._mask = split_tokens(comparison)
        self._base, tuned = comparison.activations
        self._difference = tuned.sub_(self._base)
        self._held_out = slice(0, comparison.starts[num_held_out])
        self._batches = list(self._pair.batches(comparison.contexts[:num_held_out]))
        self._base_states, self._tuned_states = map(torch.cat, zip(*comparison.final_states, strict=True))
        self._total_kl = (comparison.kl * self._mask)[self._held_out].sum().item()
        train_set = self._difference[self._held_out.stop :][self._mask[self._held_out.stop :]]
        self._mean = train_set.mean(0)
        self._pca_axes = torch.linalg.eigh(train_set.sub_(self._mean).T @ train_set).eigenvectors.flip(1)
        self._sae_was_given = sae is not None
        self.sae = sae or self._train_sae(train_set.add_(self._mean))
        self._encodes_difference = self.sae.form.metadata.get("input") == "difference"

    def explain(self) -> dict[str, JsonValue]:
        """Return the `features` entry of diff.json."""
        sae, difference = self.sae, self._difference[self._held_out]
        width, num_tokens = difference.shape[1], int(self._mask[self._held_out].sum())
        latents = torch.cat([self._encode(span).to_sparse() for span, _ in self._batches]).coalesce()
        bias = sae.b_dec if self._encodes_difference else torch.zeros(width)
        decoded = latents @ sae.W_dec
        shares = self._attribute_kl(latents, bias, decoded)
        top = shares.topk(min(_NUM_LISTED, len(shares)))
        listed = top.indices[top.values > 0]
        k = min(max(round(len(latents.values()) / num_tokens), 1), width)  # The baselines get L0 directions.
        generator = torch.Generator().manual_seed(derive_seed(self._pair.args.seed, "axes"))

        def project(axes: Tensor) -> Tensor:
            return self._mean + (difference - self._mean) @ axes @ axes.T

        approximations = {
            "mean_difference": self._mean.expand_as(difference),
            "random_directions": project(torch.linalg.qr(torch.randn(width, k, generator=generator)).Q),
            "pca": project(self._pca_axes[:, :k]),
            "shown_latents": bias + latents @ (sae.W_dec * torch.zeros(sae.d_sae, 1).index_fill_(0, listed, 1)),
            "latents": bias + decoded,
            "whole_difference": difference,
        }
        strongest = Strongest(sae.d_sae)
        for start in range(0, len(self._difference), 1024):
            strongest.add(self._encode(slice(start, start + 1024)))
        return {
            "site": self._comparison.hook_name,
            "d_sae": sae.d_sae,
            "directions": k,
            "held_out_tokens": num_tokens,
            "sae_was_given": self._sae_was_given,
            "kl_closed": {name: 1 - self._patched_kl(added) / self._total_kl for name, added in approximations.items()},
            "latents": [self._describe(index, shares[index].item(), strongest, latents) for index in listed.tolist()],
        }

    def _train_sae(self, differences: Tensor) -> SAE:
        args, count = self._pair.args, len(differences)
        with TemporaryDirectory(prefix="burnish-diff-") as folder, redirect_stderr(StringIO()), torch.enable_grad():
            config = SAEConfig(
                folder, architecture="batchtopk", hook_name=self._comparison.hook_name, k=_K, max_steps=_STEPS,
                d_sae=min(_D_SAE, max(count // 64, 4 * _K)), train_batch_size_tokens=min(_BATCH_TOKENS, count // 2),
                seed=args.seed, use_cpu=args.use_cpu, save_strategy="no", disable_tqdm=True,
                tune_cpu_allocator=args.tune_cpu_allocator, log_level="error",
            )  # fmt: skip
            trainer = SAETrainer(args=config, activations=differences)
            trainer.train()
        sae = trainer.sae.cpu()
        return SAE(replace(sae.form, metadata=sae.form.metadata | {"input": "difference"}), sae.state_dict())

    def _encode(self, span: slice) -> Tensor:
        """Return latents [tokens, d_sae]. For an ordinary SAE of the activations, return the change in its latents."""
        base, difference, encode = self._base[span], self._difference[span], self.sae.encode
        latents = encode(difference) if self._encodes_difference else encode(base + difference) - encode(base)
        return latents * self._mask[span, None]

    def _patched_kl(self, approximation: Tensor, backward: bool = False) -> float:
        """Return the held-out KL that remains after adding `approximation` [tokens, width] to the base model."""
        assert self._comparison.hook_name is not None
        base, total = self._pair.base, 0.0
        hook_point = find_hook_point(base.runner.model, self._comparison.hook_name)
        for span, batch in self._batches:
            added = (approximation[span] * self._mask[span, None]).to(self._pair.device)
            with patch_activations(hook_point, lambda values: values + added.view_as(values).to(values.dtype)):  # noqa: B023
                (hidden,) = base.runner.read(batch, [base.hook_point])
            mask = self._mask[span].to(hidden.device)
            kl = base.divergence(hidden[mask], self._tuned_states[span][mask], self._pair.tuned.head, beta=0.0)[0].sum()
            if backward:
                kl.backward()
            total += kl.item()
        return total

    def _attribute_kl(self, latents: Tensor, bias: Tensor, decoded: Tensor) -> Tensor:
        """Return every latent's share of the closed KL, [d_sae], by integrated gradients."""
        gradient = torch.zeros_like(decoded)
        for point in _QUADRATURE:
            approximation = (bias + point * decoded).requires_grad_()
            with torch.enable_grad():
                self._patched_kl(approximation, backward=True)
            assert approximation.grad is not None
            gradient += approximation.grad / len(_QUADRATURE)
        return -((latents.t() @ gradient) * self.sae.W_dec).sum(1) / self._total_kl

    def _describe(self, latent: int, share: float, strongest: Strongest, latents: Tensor) -> JsonValue:
        comparison = self._comparison
        contexts: list[JsonValue] = []
        for token, magnitude in strongest.of(latent):
            activation = math.copysign(magnitude, self._encode(slice(token, token + 1))[0, latent].item())
            index = bisect_right(comparison.starts, token) - 1
            texts = token_texts(self._pair.tokenizer, comparison.contexts[index].ids.tolist())
            at = token - comparison.starts[index]
            before, after = "".join(texts[:at][-_TOKENS_BEFORE:]), "".join(texts[at + 1 :][:_TOKENS_AFTER])
            contexts.append({"before": before, "token": texts[at], "after": after, "activation": activation})
        density = strongest.firings[latent].item() / self._mask.sum().item()
        promotes = self._promoted_tokens(latents.index_select(1, torch.tensor([latent])).to_dense()[:, 0])
        return {"latent": latent, "kl_share": share, "density": density, "promotes": promotes, "contexts": contexts}

    def _promoted_tokens(self, activations: Tensor) -> JsonValue:
        """Return the tokens that the tuned model raises most where a latent's `activations` [tokens] are largest."""
        pair = self._pair
        weights, positions = activations.abs().topk(min(32, len(activations)))
        base = pair.base.head.logits(self._base_states[positions]).softmax(1)
        tuned = pair.tuned.head.logits(self._tuned_states[positions]).softmax(1)
        top = (weights.square() @ (tuned - base).cpu())[: len(pair.tokenizer)].topk(_NUM_PROMOTED)
        threshold = max(0.01 * top.values[0].item(), 0)
        return [token_name(pair.tokenizer, token) for token in top.indices[top.values > threshold].tolist()]
