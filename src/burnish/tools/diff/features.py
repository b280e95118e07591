"""SAE latents that explain the difference between two models' activations.

An approximation of the difference is added to the base model's activations on held-out text. It is scored by the
fraction of the KL to the tuned model that this closes.
"""

import math
from bisect import bisect_left, bisect_right
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from io import StringIO
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import JsonValue
from torch import Tensor

from burnish.config.sae import SAEConfig
from burnish.data.sequence import first_occurrences
from burnish.models import TokenBatch
from burnish.models.hooks import find_hook_point, patch_activations
from burnish.models.tokenizer import token_name, token_texts
from burnish.sae.evaluation import TopActivations
from burnish.sae.model import SAE
from burnish.tools.diff.comparison import MAX_HELD_OUT_TOKENS, Comparison
from burnish.trainers.sae import SAETrainer
from burnish.utils.modules import replace_forwards
from burnish.utils.seeds import derive_seed

_D_SAE, _K, _BATCH_TOKENS, _STEPS = 512, 8, 512, 800
_NUM_LISTED, _NUM_PROMOTED, _TOKENS_BEFORE, _TOKENS_AFTER = 12, 8, 14, 5
_ANSWERS_TO_A_PROMPT = 3
_FITTED_TOKENS = 64
_SINK_NORM = 8  # A token is an attention sink if its norm is this many times the median.
_QUADRATURE = (0.21, 0.79)  # The Gauss-Legendre points on [0, 1], for integrated gradients.


def split_tokens(comparison: Comparison) -> tuple[int, Tensor]:
    """Return how many of the first contexts are held out, and a mask [tokens] of the tokens to explain."""
    starts, prefixes = comparison.starts, comparison.prefix_ids
    num_held_out = min(max(bisect_left(starts, min(0.2 * starts[-1], MAX_HELD_OUT_TOKENS)), 1), len(starts) - 2)
    # The SAE could memorize a repeated prefix. That of a prompt with its several answers counts once.
    is_rare = np.bincount(prefixes)[prefixes] <= _ANSWERS_TO_A_PROMPT
    mask = torch.from_numpy(is_rare & first_occurrences(prefixes)) & comparison.is_scored
    mask[starts[:-1]] = False
    for norms in (activations.norm(dim=1) for activations in comparison.activations):
        mask &= norms <= _SINK_NORM * norms.median()  # Attention sinks would outweigh all other tokens.
    return num_held_out, mask


def sparse_fit(values: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
    """Return the least-squares fit of each of `values` [tokens, width] by its `counts` nearest unit `rows`."""
    fits = []
    for part, own in zip(values.split(_FITTED_TOKENS), counts.split(_FITTED_TOKENS), strict=True):
        nearest = (part @ rows.T).abs().topk(max(min(int(own.max()), len(rows)), 1)).indices
        chosen = rows[nearest] * (torch.arange(nearest.shape[1]) < own[:, None])[..., None]
        gram = chosen @ chosen.mT + 1e-5 * torch.eye(nearest.shape[1])
        fits.append((chosen.mT @ torch.linalg.solve(gram, chosen @ part[..., None]))[..., 0])
    return torch.cat(fits)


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
        assert comparison.hook_name is not None
        self._hook_point = find_hook_point(self._pair.base.runner.model, comparison.hook_name)
        self._find_skipped_layers()

    def explain(self) -> dict[str, JsonValue]:
        """Return the `features` entry of diff.json. All approximations start from the mean difference."""
        sae, difference, top_activations = self.sae, self._difference[self._held_out], TopActivations(self.sae.d_sae)
        width, num_tokens, usual = difference.shape[1], int(self._mask[self._held_out].sum()), torch.zeros(sae.d_sae)
        for start in range(0, len(self._difference), 1024):
            top_activations.add(values := self._encode(slice(start, start + 1024)))
            usual += values[max(self._held_out.stop - start, 0) :].sum(0) / self._mask[self._held_out.stop :].sum()
        latents = torch.cat([self._encode(span).to_sparse() for span, _ in self._batches]).coalesce()

        def decode(rows: Tensor) -> Tensor:
            return latents @ rows - usual @ rows

        shares = self._attribute_kl(latents, usual, decode(sae.W_dec))
        top = shares.topk(min(_NUM_LISTED, len(shares)))
        listed = top.indices[top.values > 0]
        counts = torch.bincount(latents.indices()[0], minlength=len(difference)).clamp(max=width)
        generator = torch.Generator().manual_seed(derive_seed(self._pair.args.seed, "axes"))
        random_rows = F.normalize(torch.randn(sae.d_sae, width, generator=generator))
        deviations = {
            "mean_difference": torch.zeros_like(difference),
            "random_directions": sparse_fit(difference - self._mean, random_rows, counts),
            "pca": sparse_fit(difference - self._mean, self._pca_axes.T[: sae.d_sae], counts),
            "shown_latents": decode(sae.W_dec * torch.zeros(sae.d_sae, 1).index_fill_(0, listed, 1)),
            "latents": decode(sae.W_dec),
            "whole_difference": difference - self._mean,
        }
        left = {name: self._patched_kl(self._mean + deviation) for name, deviation in deviations.items()}
        after_mean = max(left["mean_difference"], 1e-6 * self._total_kl)
        return {
            "site": self._comparison.hook_name,
            "d_sae": sae.d_sae,
            "directions": min(max(round(len(latents.values()) / num_tokens), 1), width),
            "held_out_tokens": num_tokens,
            "sae_was_given": self._sae_was_given,
            "kl_closed": {name: 1 - kl / self._total_kl for name, kl in left.items()},
            "kl_closed_after_mean": {
                name: 1 - kl / after_mean for name, kl in left.items() if name != "mean_difference"
            },
            "latents": [
                self._describe(index, shares[index].item(), top_activations, latents) for index in listed.tolist()
            ],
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
        base, total = self._pair.base, 0.0
        for span, batch in self._batches:
            hidden = self._run_from_hook(batch, self._base[span] + approximation[span] * self._mask[span, None])
            mask = self._mask[span].to(hidden.device)
            kl = base.divergence(hidden[mask], self._tuned_states[span][mask], self._pair.tuned.head, beta=0.0)[0].sum()
            if backward:
                kl.backward()
            total += kl.item()
        return total

    def _run_from_hook(self, batch: TokenBatch, activations: Tensor) -> Tensor:
        """Return the base model's last hidden states, given its `activations` [tokens, width] at the hook."""
        base = self._pair.base
        with (
            replace_forwards(dict.fromkeys(self._skipped, lambda hidden_states, *args, **kwargs: hidden_states)),
            patch_activations(self._hook_point, lambda own: activations.to(own).view_as(own)),
        ):
            return base.runner.read(batch, [base.hook_point])[0]

    def _find_skipped_layers(self) -> None:
        """The layers up to the hook need not run, unless later ones read more of them than the residual stream."""
        point, layers, (span, batch) = self._hook_point, self._pair.base.runner.layers, self._batches[0]
        self._skipped = []
        if point.module in layers:
            self._skipped = layers[: layers.index(point.module) + (point.side == "output")]
        with suppress(Exception):  # A model can miss them in any way.
            if torch.allclose(self._run_from_hook(batch, self._base[span]), self._base_states[span], 1e-4, 1e-4):
                return
        self._skipped = []

    def _attribute_kl(self, latents: Tensor, usual: Tensor, decoded: Tensor) -> Tensor:
        """Return every latent's share of the closed KL, [d_sae], by integrated gradients from its `usual` value."""
        gradient = torch.zeros_like(decoded)
        for point in _QUADRATURE:
            approximation = (self._mean + point * decoded).requires_grad_()
            with torch.enable_grad():
                self._patched_kl(approximation, backward=True)
            assert approximation.grad is not None
            gradient += approximation.grad / len(_QUADRATURE)
        by_latent = latents.t() @ gradient - usual[:, None] * gradient.sum(0)
        return -(by_latent * self.sae.W_dec).sum(1) / self._total_kl

    def _describe(self, latent: int, share: float, top_activations: TopActivations, latents: Tensor) -> JsonValue:
        comparison = self._comparison
        contexts: list[JsonValue] = []
        for token, magnitude in top_activations.of(latent):
            activation = math.copysign(magnitude, self._encode(slice(token, token + 1))[0, latent].item())
            index = bisect_right(comparison.starts, token) - 1
            texts = token_texts(self._pair.tokenizer, comparison.contexts[index].ids.tolist())
            at = token - comparison.starts[index]
            before, after = "".join(texts[:at][-_TOKENS_BEFORE:]), "".join(texts[at + 1 :][:_TOKENS_AFTER])
            contexts.append({"before": before, "token": texts[at], "after": after, "activation": activation})
        density = top_activations.firings[latent].item() / self._mask.sum().item()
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
