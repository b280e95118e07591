"""Metrics of trained SAEs on held-out activations, and the tokens on which their latents fire most."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from burnish.data.sequence import first_occurrences, prefix_ids
from burnish.models.tokenizer import token_texts
from burnish.sae.activations import ActivationSource, TextActivations
from burnish.sae.files import JsonObject
from burnish.sae.model import SAE
from burnish.utils import InputError

PIECE_TOKENS = 2048
_DENSE_FRACTION = 0.1  # A dense latent fires on more than this fraction of the tokens.
_TOP_EXAMPLES = 4
PROFILE_FORMAT = 1


def hooks_of(sae: SAE) -> list[str]:
    """Return the hook that the SAE reads and, for a transcoder, the one that it predicts."""
    metadata = sae.form.metadata
    hooks = [metadata.get("hook_name"), *([metadata.get("hook_name_out")] if sae.form.is_transcoder else [])]
    if None in hooks:
        raise InputError("The SAE does not record its hooks. Give hook_name, and for a transcoder hook_name_out.")
    return list(map(str, hooks))


def capture_settings(sae: SAE, takes_model: bool) -> JsonObject:
    """Return the flags with which its activations were captured. With `takes_model`, they include the model's."""
    metadata = sae.form.metadata
    if metadata.get("input") == "difference":
        raise InputError("This SAE describes the difference between two models. Give it to `burnish diff` as --sae.")
    keys = ("hook_name", "hook_name_out", "context_size", "prepend_bos")
    settings = {key: metadata[key] for key in keys if metadata.get(key) is not None}
    excluded = metadata.get("exclude_special_tokens", True)  # SAELens may list the tokens.
    settings["exclude_special_tokens"] = excluded if isinstance(excluded, str) else bool(excluded)
    if takes_model:  # The file may be a stranger's, so trust only arguments that pick a version.
        saved = metadata.get("model_from_pretrained_kwargs")
        saved = saved if isinstance(saved, dict) else {}
        settings["model_name_or_path"] = metadata.get("model_name") or None
        settings["model_init_kwargs"] = {key: saved[key] for key in ("revision", "subfolder") if key in saved}
    return settings


class Scores:
    """Accumulates an SAE's metrics in float64 on the CPU, so that explained variance is pooled over all batches."""

    def __init__(self, sae: SAE) -> None:
        self._sae = sae
        self._tokens, self._squared_error, self._sum_of_squares = 0, 0.0, 0.0
        self._origin: Tensor | None = None  # It is near the mean, so that a large offset costs no digits.
        self._sums = torch.zeros(sae.d_out, dtype=torch.float64)
        self._fire_counts = torch.zeros(sae.d_sae, dtype=torch.long)

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        """Add a batch of `inputs` [tokens, d_in] and `targets` [tokens, d_out]."""
        sae = self._sae
        d_in, d_out = inputs.shape[1], targets.shape[1]
        if (d_in, d_out) != (sae.d_in, sae.d_out):
            raise InputError(f"The SAE maps width {sae.d_in} to {sae.d_out}, not {d_in} to {d_out}.")
        inputs, targets = inputs.to(sae.W_enc.device, torch.float32), targets.to(sae.W_enc.device, torch.float32)
        latents = sae.encode(inputs)
        self._origin = targets.mean(0) if self._origin is None else self._origin
        centred = (targets - self._origin).cpu().double()
        self._squared_error += (targets - sae.decode(latents) - sae.skip(inputs)).cpu().double().square().sum().item()
        self._tokens += len(inputs)
        self._sum_of_squares += centred.square().sum().item()
        self._sums += centred.sum(0)
        self._fire_counts += latents.count_nonzero(0).cpu()

    def metrics(self) -> dict[str, float]:
        """Return the metrics of all batches so far."""
        variance = self._sum_of_squares - self._sums.square().sum().item() / self._tokens
        return {
            "explained_variance": 1 - self._squared_error / variance if variance > 0 else 0.0,
            "l0": self._fire_counts.sum().item() / self._tokens,
            "mse": self._squared_error / self._tokens / self._sae.d_out,
            "dead_latents": int((self._fire_counts == 0).sum()),
            "dense_latents": int((self._fire_counts > _DENSE_FRACTION * self._tokens).sum()),
        }


@torch.no_grad()
def evaluate_saes(saes: Mapping[str, SAE], source: ActivationSource) -> dict[str, dict[str, float]]:
    """Return every SAE's metrics. On text, they include the model's cross-entropy with that SAE spliced in."""
    scores = {name: Scores(sae) for name, sae in saes.items()}
    for piece in source.pieces(PIECE_TOKENS):
        activations = piece.read(piece.chunks)
        for name, sae in saes.items():
            scores[name].add(activations[hooks_of(sae)[0]], activations[hooks_of(sae)[-1]])
    metrics = {name: scores[name].metrics() for name in saes}
    if not isinstance(source, TextActivations):
        return metrics
    extractor, contexts = source.extractor, source.contexts
    clean = extractor.cross_entropy(contexts)
    ablated = cache(lambda hook: extractor.cross_entropy(contexts, [hook], torch.zeros_like))
    for name, sae in saes.items():
        spliced, zeroed = extractor.cross_entropy(contexts, hooks_of(sae), sae), ablated(hooks_of(sae)[-1])
        score = (zeroed - spliced) / (zeroed - clean) if zeroed != clean else 0.0
        metrics[name].update(ce_loss_without_sae=clean, ce_loss_with_sae=spliced, ce_loss_with_ablation=zeroed)
        metrics[name].update(ce_loss_increase=spliced - clean, ce_loss_score=score)
    return metrics


class TopActivations:
    """Tracks every latent's few largest activations, with the indices of their tokens."""

    def __init__(self, latents: int, candidates: np.ndarray | None = None) -> None:
        """List only the tokens that the mask `candidates` marks, but count all of them."""
        self._candidates = None if candidates is None else torch.from_numpy(candidates)
        self.firings, self.tokens = torch.zeros(latents, dtype=torch.long), 0
        self._values, self._indices = torch.zeros(0, latents), torch.zeros(0, latents, dtype=torch.long)

    def add(self, values: Tensor) -> None:
        """Add the next tokens' latent activations, [tokens, latents]."""
        magnitudes = values.abs()
        if self._candidates is not None:
            magnitudes *= self._candidates[self.tokens : self.tokens + len(values), None].to(magnitudes.device)
        top = magnitudes.topk(min(_TOP_EXAMPLES, len(values)), dim=0)
        merged = torch.cat([self._values, top.values.cpu()]).topk(min(_TOP_EXAMPLES, self.tokens + len(values)), dim=0)
        indices = torch.cat([self._indices, top.indices.cpu() + self.tokens])
        self._values, self._indices = merged.values, indices.gather(0, merged.indices)
        self.firings += values.count_nonzero(0).cpu()
        self.tokens += len(values)

    def of(self, latent: int) -> list[tuple[int, float]]:
        """Return a latent's largest magnitudes as (token index, value), rounded to three digits."""
        pairs = zip(self._indices[:, latent].tolist(), self._values[:, latent].tolist(), strict=True)
        return [(index, float(f"{value:.3g}")) for index, value in pairs if value]


@torch.no_grad()
def profile_latents(sae: SAE, source: ActivationSource, hook: str | None = None) -> JsonObject:
    """Return the latents' firings, their means and, on text, their top activations as [context, position, value]."""
    contexts = source.contexts if isinstance(source, TextActivations) else []
    candidates = None
    if contexts:  # A shared system prompt would otherwise fill a latent's list with copies.
        candidates = first_occurrences(prefix_ids(contexts))[np.concatenate([row.loss_mask for row in contexts])]
    top_activations, sums = TopActivations(sae.d_sae, candidates), torch.zeros(sae.d_sae)
    for piece in source.pieces(1024):
        latents = sae.encode(piece.read(piece.chunks)[hook or hooks_of(sae)[0]].to(sae.W_enc.device))
        top_activations.add(latents)
        sums += latents.sum(0).cpu()
    profile = {"format": PROFILE_FORMAT, "tokens": top_activations.tokens, "firings": top_activations.firings.tolist()}
    profile["means"] = [float(f"{mean:.4g}") for mean in (sums / top_activations.tokens).tolist()]
    if not isinstance(source, TextActivations):
        return profile
    locations = [(i, position) for i, row in enumerate(contexts) for position in row.loss_mask.nonzero()[0].tolist()]
    texts = [token_texts(source.extractor.tokenizer, row.ids.tolist()) for row in contexts]
    top = [[[*locations[index], value] for index, value in top_activations.of(latent)] for latent in range(sae.d_sae)]
    return profile | {"contexts": texts, "top": top}
