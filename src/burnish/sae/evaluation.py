"""How good saved SAEs are on held-out activations."""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from burnish.core.errors import InputError
from burnish.sae.autoencoder import SAE
from burnish.sae.sources import Source, TextSource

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
def evaluate_saes(saes: Mapping[str, SAE], source: Source) -> dict[str, dict[str, float]]:
    """Metrics by name. On text they include the model's loss with each SAE spliced in."""
    scores = {name: Scores(sae) for name, sae in saes.items()}
    for piece in source.pieces(_PIECE_TOKENS):
        found = piece.read(piece.chunks)
        for name, sae in saes.items():
            scores[name].add(found[hooks_of(sae)[0]], found[hooks_of(sae)[-1]])
    metrics = {name: each.metrics() for name, each in scores.items()}
    if not isinstance(source, TextSource):
        return metrics

    subject, contexts = source.subject, source.contexts
    clean = subject.cross_entropy(contexts)
    ablated = cache(lambda hook: subject.cross_entropy(contexts, [hook], torch.zeros_like))
    for name, sae in saes.items():
        spliced, worst = subject.cross_entropy(contexts, hooks_of(sae), sae), ablated(hooks_of(sae)[-1])
        metrics[name] |= {
            "ce_loss_without_sae": clean,
            "ce_loss_with_sae": spliced,
            "ce_loss_with_ablation": worst,
            "ce_loss_increase": spliced - clean,
            "ce_loss_score": (worst - spliced) / (worst - clean) if worst != clean else 0.0,
        }
    return metrics
