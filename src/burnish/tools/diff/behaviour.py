"""How two models' predictions differ: by token, by passage, and in what they write."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.sequence import TokenSequence, first_occurrences, prefix_ids
from burnish.models.hooks import find_hook_point
from burnish.models.loading import position_limit
from burnish.models.tokenizer import eos_token_ids, token_name, token_texts
from burnish.rollout.sampler import LocalSampler
from burnish.rollout.sampling import SamplingParams, SamplingRequest
from burnish.tools.diff.model_pair import ModelPair

MOST_HELD_OUT = 6000  # of the first tokens, on which features are judged
_ROWS_OF_LOGITS = 128
_TOKENS, _PASSAGES, _PASSAGE_TOKENS, _NEW_TOKENS = 20, 8, 48, 40


class Comparison:
    """One pass of both models. Tensors run along all tokens of the contexts, and are on the host."""

    def __init__(self, pair: ModelPair, contexts: Sequence[TokenSequence], site: str | None) -> None:
        self.pair, self.contexts, self.site = pair, contexts, site
        self.starts = np.cumsum([0, *map(len, contexts)]).tolist()
        self.prefixes, count = prefix_ids(contexts), self.starts[-1]
        self.is_new = first_occurrences(self.prefixes)  # and not, say, a system prompt once more
        self.kl, self.gains = torch.zeros(count), torch.zeros(count)  # at a position; in its own token's log-prob
        self.shifts: Tensor | float = 0.0  # each token's probability, tuned minus base, summed over positions
        self.streams: list[Tensor] = []  # the base's and the tuned model's, at the site
        self.heads_inputs: list[list[Tensor]] = []  # both models', for the first batches, on the device
        for place, batch in pair.batches(contexts):
            found = [
                m.runner.read(batch, [m.hook_point, *([find_hook_point(m.runner, site)] if site else [])])
                for m in (pair.base, pair.tuned)
            ]
            if site is not None:
                if place.start < MOST_HELD_OUT + pair.args.context_size:
                    self.heads_inputs.append([each[0] for each in found])
                self.streams = self.streams or [torch.empty(count, each[1].shape[1]) for each in found]
                for stream, (_, values) in zip(self.streams, found, strict=True):
                    stream[place] = values.cpu()
            parts = (each.split(_ROWS_OF_LOGITS) for each in (found[0][0], found[1][0], batch.input_ids.roll(-1)))
            kl, gains = map(torch.cat, zip(*map(self._compare, *parts), strict=True))
            self.kl[place], self.gains[place] = kl.cpu(), (gains.roll(1) * (batch.positions > 0)).cpu()

    def tokens(self, sign: int) -> list[dict[str, Any]]:
        """Those whose mean probability rose most, or with a sign of -1 fell most."""
        means = torch.as_tensor(self.shifts).cpu()[: len(self.pair.tokenizer)] / len(self.kl)
        ids = (sign * means).topk(min(_TOKENS, len(means))).indices.tolist()
        entries = (
            {"token": token_name(self.pair.tokenizer, each), "id": each, "change": means[each].item()} for each in ids
        )
        return [each for each in entries if sign * each["change"] > 0]

    def peaks(self) -> list[tuple[int, int]]:
        """The contexts with the largest KL at one position, and that position. One that repeats is left out."""
        new = self.kl * torch.from_numpy(self.is_new)
        tops = [each.max(0) for each in new.split(list(map(len, self.contexts)))]
        found: dict[bytes, tuple[int, int]] = {}
        for index in sorted(range(len(tops)), key=lambda index: -tops[index].values.item()):
            at = int(tops[index].indices)
            if tops[index].values > 0 and len(found) < _PASSAGES:
                found.setdefault(self.contexts[index].ids[max(at - 16, 0) : at + 2].tobytes(), (index, at))
        return list(found.values())

    def passages(self) -> list[dict[str, Any]]:
        found = []
        for index, at in self.peaks():
            first, ids, start = max(at - _PASSAGE_TOKENS // 2, 0), self.contexts[index].ids.tolist(), self.starts[index]
            texts = token_texts(self.pair.tokenizer, ids)[first : first + _PASSAGE_TOKENS]
            tokens = [{"text": text, "change": self.gains[start + first + n].item()} for n, text in enumerate(texts)]
            found.append({"text": "".join(texts), "largest_kl": self.kl[start + at].item(), "tokens": tokens})
        return found

    def samples(self, prompts: Sequence[np.ndarray]) -> list[dict[str, str]]:
        """Both models' likeliest continuations of these, and of the text up to each of the largest changes."""
        pair = self.pair
        prompts = [*prompts, *(self.contexts[index].ids[: at + 1] for index, at in self.peaks()[:3])]
        limit = position_limit(pair.base.runner.model) or 10**9
        requests = [
            SamplingRequest(each, [0], min(_NEW_TOKENS, limit - len(each))) for each in prompts if len(each) < limit
        ]
        ends = {each for model in (pair.base, pair.tuned) for each in eos_token_ids(model.runner.model, pair.tokenizer)}
        base, tuned = (
            LocalSampler(m).sample(requests, SamplingParams(tuple(ends), top_k=1)) for m in (pair.base, pair.tuned)
        )
        texts = (
            map(pair.tokenizer.decode, (r.prompt, b[0].ids, t[0].ids))
            for r, b, t in zip(requests, base, tuned, strict=True)
        )
        return [dict(zip(("prompt", "base", "tuned"), each, strict=True)) for each in texts]

    def _compare(self, base_hidden: Tensor, tuned_hidden: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        base = self.pair.base.head.logits(base_hidden).log_softmax(1)
        tuned = self.pair.tuned.head.logits(tuned_hidden).log_softmax(1)
        chances = tuned.exp()
        gains = tuned.sub_(base)
        self.shifts = self.shifts + (chances.sum(0) - base.exp_().sum(0))
        return (chances.mul_(gains)).sum(1).clamp_(min=0), gains.gather(1, following[:, None])[:, 0]
