"""Latents that describe the difference in activations, judged by how much of the KL they close on held-out text.

To judge a description of the difference, it is added to the base model's stream at the site, and the KL from the
tuned model is measured again.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.config.sae import SAEConfig
from burnish.models.hooks import find_hook_point, patch_activations
from burnish.models.tokenizer import token_name, token_texts
from burnish.sae.evaluation import Strongest
from burnish.sae.model import SAE
from burnish.tools.diff.behaviour import MOST_HELD_OUT, Comparison
from burnish.trainers.sae import SAETrainer
from burnish.utils.logging import verbosity
from burnish.utils.seeds import derive_seed

FEWEST_TOKENS = 2000
_HELD_OUT_SHARE, _STRONGEST = 0.2, 32
_LATENTS, _K, _BATCH, _STEPS = 512, 8, 512, 800
_SHOWN, _PROMOTED, _BEFORE, _AFTER = 12, 8, 14, 5
_LEAST_RISE = 0.01  # of a promoted token, beside the largest
_SINK = 8  # times the median norm
_PATH = (0.21, 0.79)  # Gauss-Legendre points, from no latents to all of them


def divided(comparison: Comparison) -> tuple[int, Tensor]:
    """How many of the first contexts are held out, and which tokens of all contexts are described.

    Tokens that repeat, as in a system prompt, could be learnt by heart. Attention sinks would dwarf all others.
    """
    starts, prefixes = comparison.starts, comparison.prefixes
    count = min(max(bisect_left(starts, min(_HELD_OUT_SHARE * starts[-1], MOST_HELD_OUT)), 1), len(starts) - 2)
    is_described = torch.from_numpy(np.bincount(prefixes)[prefixes] == 1)
    is_described[starts[:-1]] = False
    for lengths in (each.norm(dim=1) for each in comparison.streams):
        is_described &= lengths <= _SINK * lengths.median()
    return count, is_described


class Features:
    def __init__(self, comparison: Comparison, sae: SAE | None) -> None:
        self._comparison, self._pair, starts = comparison, comparison.pair, comparison.starts
        count, self._is_described = divided(comparison)
        self._base, tuned = comparison.streams
        self._change = tuned.sub_(self._base)
        self._held_out, self._batches = slice(0, starts[count]), list(self._pair.batches(comparison.contexts[:count]))
        self._heads_inputs = [torch.cat(each) for each in zip(*comparison.heads_inputs, strict=True)]
        self._total = (comparison.kl * self._is_described)[self._held_out].sum().item()
        fitted = self._change[starts[count] :][self._is_described[starts[count] :]]
        self._mean = fitted.mean(0)
        self._axes = torch.linalg.eigh(fitted.sub_(self._mean).T @ fitted).eigenvectors.flip(1)
        self.sae, self._was_given = sae or self._train(fitted.add_(self._mean)), sae is not None
        self._reads_change = self.sae.form.metadata.get("input") == "difference"

    def explain(self) -> dict[str, Any]:
        sae, change, width = self.sae, self._change[self._held_out], self._change.shape[1]
        latents = torch.cat([self._latents(place).to_sparse() for place, _ in self._batches]).coalesce()
        offset = sae.b_dec if self._reads_change else torch.zeros(width)
        judged = int(self._is_described[self._held_out].sum())
        decoded, k = latents @ sae.W_dec, min(max(round(len(latents.values()) / judged), 1), width)
        shares = self._shares(latents, offset, decoded)
        shown = [each for each in shares.topk(min(_SHOWN, len(shares))).indices.tolist() if shares[each] > 0]
        random = torch.randn(
            width, k, generator=torch.Generator().manual_seed(derive_seed(self._pair.args.seed, "axes"))
        )

        def along(axes: Tensor) -> Tensor:
            return self._mean + (change - self._mean) @ axes @ axes.T

        only_shown = torch.zeros(sae.d_sae, 1).index_fill_(0, torch.tensor(shown, dtype=torch.long), 1)
        descriptions = {
            "mean_difference": self._mean.expand_as(change),
            "random_directions": along(torch.linalg.qr(random).Q),
            "pca": along(self._axes[:, :k]),
            "shown_latents": offset + latents @ (sae.W_dec * only_shown),
            "latents": offset + decoded,
            "whole_difference": change,
        }
        strongest = Strongest(sae.d_sae)
        for start in range(0, len(self._change), 1024):
            strongest.add(self._latents(slice(start, start + 1024)))
        return {
            "site": self._comparison.site,
            "d_sae": sae.d_sae,
            "directions": k,
            "held_out_tokens": judged,
            "sae_was_given": self._was_given,
            "kl_closed": {name: 1 - self._kl(each) / self._total for name, each in descriptions.items()},
            "latents": [self._described(each, shares[each].item(), strongest, latents) for each in shown],
        }

    def _train(self, change: Tensor) -> SAE:
        args = self._pair.args
        sizes: dict[str, Any] = {
            "d_sae": min(_LATENTS, max(len(change) // 64, 4 * _K)),
            "train_batch_size_tokens": min(_BATCH, len(change) // 2),
        }
        with TemporaryDirectory(prefix="burnish-diff-") as folder, verbosity("error"), torch.enable_grad():
            config = SAEConfig(folder, architecture="batchtopk", hook_name=self._comparison.site, k=_K, **sizes)
            config = replace(
                config, max_steps=_STEPS, seed=args.seed, use_cpu=args.use_cpu, save_strategy="no", disable_tqdm=True
            )
            trainer = SAETrainer(args=config, activations=change)
            trainer.train()
        sae = trainer.sae.cpu()
        sae.form = replace(sae.form, metadata=sae.form.metadata | {"input": "difference"})
        return sae

    def _latents(self, place: slice) -> Tensor:
        """For an SAE of the stream itself, how each latent changes."""
        base, change, encode = self._base[place], self._change[place], self.sae.encode
        latents = encode(change) if self._reads_change else encode(base + change) - encode(base)
        return latents * self._is_described[place, None]

    def _kl(self, description: Tensor, then: Callable[[Tensor], None] = lambda kl: None) -> float:
        base, total = self._pair.base, 0.0
        assert self._comparison.site is not None
        site = find_hook_point(base.runner, self._comparison.site)
        for place, batch in self._batches:
            added = (description[place] * self._is_described[place, None]).to(self._pair.device)
            with patch_activations(site, partial(_plus, added)):
                (hidden,) = base.runner.read(batch, [base.hook_point])
            judged, tuned = self._is_described[place].to(hidden.device), self._heads_inputs[1][place]
            kl = base.divergence(hidden[judged], tuned[judged], self._pair.tuned.head, beta=0.0)[0].sum()
            then(kl)
            total += kl.item()
        return total

    def _shares(self, latents: Tensor, offset: Tensor, decoded: Tensor) -> Tensor:
        """Integrated gradients: each latent's part of the fall in KL as all of them are turned up together."""
        slopes = torch.zeros_like(decoded)
        for point in _PATH:
            with torch.enable_grad():
                self._kl(description := (offset + point * decoded).requires_grad_(), Tensor.backward)
            assert description.grad is not None
            slopes += description.grad / len(_PATH)
        return -((latents.t() @ slopes) * self.sae.W_dec).sum(1) / self._total

    def _described(self, latent: int, share: float, strongest: Strongest, latents: Tensor) -> dict[str, Any]:
        comparison, tokenizer, contexts = self._comparison, self._pair.tokenizer, []
        for place, size in strongest.of(latent):
            value = math.copysign(size, self._latents(slice(place, place + 1))[0, latent].item())
            index = bisect_right(comparison.starts, place) - 1
            texts, at = (
                token_texts(tokenizer, comparison.contexts[index].ids.tolist()),
                place - comparison.starts[index],
            )
            before, after = "".join(texts[max(at - _BEFORE, 0) : at]), "".join(texts[at + 1 : at + 1 + _AFTER])
            contexts.append({"before": before, "token": texts[at], "after": after, "activation": value})
        return {
            "latent": latent,
            "kl_share": share,
            "density": strongest.firings[latent].item() / self._is_described.sum().item(),
            "promotes": self._promoted(latents.index_select(1, torch.tensor([latent])).to_dense()[:, 0]),
            "contexts": contexts,
        }

    def _promoted(self, values: Tensor) -> list[str]:
        """The tokens that the tuned model raises most where a latent has its largest held-out values."""
        weights, places = values.abs().topk(min(_STRONGEST, len(values)))
        models, tokenizer = (self._pair.base, self._pair.tuned), self._pair.tokenizer
        base, tuned = (m.head.logits(own[places]).softmax(1) for m, own in zip(models, self._heads_inputs, strict=True))
        rises = (weights.square() @ (tuned - base).cpu())[: len(tokenizer)]
        floor = max(_LEAST_RISE * rises.max().item(), 0)
        return [token_name(tokenizer, each) for each in rises.topk(_PROMOTED).indices.tolist() if rises[each] > floor]


def _plus(added: Tensor, values: Tensor) -> Tensor:
    return values + added.view(values.shape).to(values.dtype)
