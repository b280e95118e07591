"""How often each latent fires, and where it fires most."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.core.tokens import is_first_of_its_kind, prefix_numbers
from burnish.lm.vocabulary import token_texts
from burnish.sae.autoencoder import SAE
from burnish.sae.evaluation import hooks_of
from burnish.sae.sources import Source, TextSource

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
def profile(sae: SAE, source: Source) -> dict[str, Any]:
    """As plain values. On text, a latent's `top` holds [context, token, value]."""
    contexts, candidates = source.contexts if isinstance(source, TextSource) else [], None
    if contexts:  # a system prompt would fill a latent's list with copies
        candidates = is_first_of_its_kind(prefix_numbers(contexts))[np.concatenate([each.trained for each in contexts])]
    strongest = Strongest(sae.d_sae, candidates)
    for piece in source.pieces(1024):
        strongest.add(sae.encode(piece.read(piece.chunks)[hooks_of(sae)[0]].to(sae.W_enc.device)))
    found = {"format": FORMAT, "tokens": strongest.tokens, "firings": strongest.firings.tolist()}
    if not isinstance(source, TextSource):
        return found
    places = [(number, at) for number, each in enumerate(contexts) for at in each.trained.nonzero()[0].tolist()]
    return found | {
        "contexts": [token_texts(source.subject.tokenizer, each.ids.tolist()) for each in contexts],
        "top": [[[*places[place], value] for place, value in strongest.of(each)] for each in range(sae.d_sae)],
    }
