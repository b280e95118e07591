"""How good saved SAEs are on held-out activations."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.sequence import first_occurrences, prefix_ids
from burnish.models.tokenizer import token_texts
from burnish.sae.activations import ActivationSource, TextActivations
from burnish.sae.model import SAE
from burnish.utils.errors import InputError

_PIECE_TOKENS = 2048
_DENSE_SHARE = 0.1  # of the tokens, on which a dense latent fires


def hooks_of(sae: SAE) -> list[str]:
    """The hook that it reads, and for a transcoder the one that it predicts."""
    metadata = sae.form.metadata
    hooks = [metadata.get("hook_name"), *([metadata.get("hook_name_out")] if sae.form.is_transcoder else [])]
    if None in hooks:
        raise InputError("The SAE does not record its hooks. Give hook_name, and for a transcoder hook_name_out.")
    return [str(each) for each in hooks]


class Scores:
    """Sums in float64 on the host, so that explained variance is that of all batches together."""

    def __init__(self, sae: SAE) -> None:
        self._sae, self._tokens, self._errors, self._squares = sae, 0, 0.0, 0.0
        self._origin: Tensor | None = None  # near the mean, so that a large offset costs no digits
        self._sums = torch.zeros(sae.d_out, dtype=torch.float64)
        self._firings = torch.zeros(sae.d_sae, dtype=torch.long)

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        sae = self._sae
        if (inputs.shape[1], targets.shape[1]) != (sae.d_in, sae.d_out):
            raise InputError(
                f"The SAE maps width {sae.d_in} to {sae.d_out}, not {inputs.shape[1]} to {targets.shape[1]}."
            )
        inputs, targets = (each.to(sae.W_enc.device, torch.float32) for each in (inputs, targets))
        latents = sae.encode(inputs)
        self._origin = targets.mean(0) if self._origin is None else self._origin
        centred = (targets - self._origin).cpu().double()
        self._errors += (targets - sae.decode(latents) - sae.skip(inputs)).cpu().double().square().sum().item()
        self._tokens, self._squares = self._tokens + len(inputs), self._squares + centred.square().sum().item()
        self._sums += centred.sum(0)
        self._firings += latents.count_nonzero(0).cpu()

    def metrics(self) -> dict[str, float]:
        variance = self._squares - self._sums.square().sum().item() / self._tokens
        return {
            "explained_variance": 1 - self._errors / variance if variance > 0 else 0.0,
            "l0": self._firings.sum().item() / self._tokens,
            "mse": self._errors / self._tokens / self._sae.d_out,
            "dead_latents": int((self._firings == 0).sum()),
            "dense_latents": int((self._firings > _DENSE_SHARE * self._tokens).sum()),
        }


@torch.no_grad()
def evaluate_saes(saes: Mapping[str, SAE], source: ActivationSource) -> dict[str, dict[str, float]]:
    """Metrics by name. On text they include the model's loss with each SAE spliced in."""
    scores = {name: Scores(sae) for name, sae in saes.items()}
    for piece in source.pieces(_PIECE_TOKENS):
        found = piece.read(piece.chunks)
        for name, sae in saes.items():
            scores[name].add(found[hooks_of(sae)[0]], found[hooks_of(sae)[-1]])
    metrics = {name: each.metrics() for name, each in scores.items()}
    if not isinstance(source, TextActivations):
        return metrics

    extractor, contexts = source.extractor, source.contexts
    clean = extractor.cross_entropy(contexts)
    ablated = cache(lambda hook: extractor.cross_entropy(contexts, [hook], torch.zeros_like))
    for name, sae in saes.items():
        spliced, worst = extractor.cross_entropy(contexts, hooks_of(sae), sae), ablated(hooks_of(sae)[-1])
        metrics[name] |= {
            "ce_loss_without_sae": clean,
            "ce_loss_with_sae": spliced,
            "ce_loss_with_ablation": worst,
            "ce_loss_increase": spliced - clean,
            "ce_loss_score": (worst - spliced) / (worst - clean) if worst != clean else 0.0,
        }
    return metrics


FORMAT = 1
_CONTEXTS = 4


class Strongest:
    """For each latent, the few largest values that it has had, and the numbers of their tokens."""

    def __init__(self, latents: int, candidates: np.ndarray | None = None) -> None:
        """Only the tokens that `candidates` marks are listed, but all are counted."""
        self._candidates = None if candidates is None else torch.from_numpy(candidates)
        self.firings, self.tokens = torch.zeros(latents, dtype=torch.long), 0
        self._values, self._places = torch.zeros(0, latents), torch.zeros(0, latents, dtype=torch.long)

    def add(self, values: Tensor) -> None:
        """The next tokens' latents, as [tokens, latents]."""
        sizes = values.abs()
        if self._candidates is not None:
            sizes *= self._candidates[self.tokens : self.tokens + len(values), None].to(sizes.device)
        top = sizes.topk(min(_CONTEXTS, len(values)), dim=0)
        both = torch.cat([self._values, top.values.cpu()]).topk(min(_CONTEXTS, self.tokens + len(values)), dim=0)
        places = torch.cat([self._places, top.indices.cpu() + self.tokens])
        self._values, self._places = both.values, places.gather(0, both.indices)
        self.firings += values.count_nonzero(0).cpu()
        self.tokens += len(values)

    def of(self, latent: int) -> list[tuple[int, float]]:
        pairs = zip(self._places[:, latent].tolist(), self._values[:, latent].tolist(), strict=True)
        return [(place, float(f"{value:.3g}")) for place, value in pairs if value]


@torch.no_grad()
def profile_latents(sae: SAE, source: ActivationSource) -> dict[str, Any]:
    """As plain values. On text, a latent's `top` holds [context, token, value]."""
    contexts, candidates = source.contexts if isinstance(source, TextActivations) else [], None
    if contexts:  # a system prompt would fill a latent's list with copies
        candidates = first_occurrences(prefix_ids(contexts))[np.concatenate([each.loss_mask for each in contexts])]
    strongest = Strongest(sae.d_sae, candidates)
    for piece in source.pieces(1024):
        strongest.add(sae.encode(piece.read(piece.chunks)[hooks_of(sae)[0]].to(sae.W_enc.device)))
    found = {"format": FORMAT, "tokens": strongest.tokens, "firings": strongest.firings.tolist()}
    if not isinstance(source, TextActivations):
        return found
    places = [(number, at) for number, each in enumerate(contexts) for at in each.loss_mask.nonzero()[0].tolist()]
    return found | {
        "contexts": [token_texts(source.extractor.tokenizer, each.ids.tolist()) for each in contexts],
        "top": [[[*places[place], value] for place, value in strongest.of(each)] for each in range(sae.d_sae)],
    }
