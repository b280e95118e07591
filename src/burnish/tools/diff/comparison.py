"""How two models' predictions and activations differ on a sample of text."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import JsonValue
from torch import Tensor

from burnish.data.sequence import TokenSequence, first_occurrences, prefix_ids
from burnish.models import CausalLM, TokenBatch
from burnish.models.hooks import find_hook_point
from burnish.models.tokenizer import token_name, token_texts
from burnish.tools.diff.pair import ModelPair

MAX_HELD_OUT_TOKENS = 6000  # Features are evaluated on at most this many of the first tokens.
_LOGIT_ROWS = 128
_NUM_TOP_TOKENS, _NUM_PASSAGES, _PASSAGE_TOKENS, _MAX_NEW_TOKENS = 20, 8, 48, 40


class Comparison:
    """One forward pass of both models. Its tensors have a row for every token of the concatenated contexts."""

    def __init__(self, pair: ModelPair, contexts: Sequence[TokenSequence], hook_name: str | None) -> None:
        # A position is scored if it predicts a token of the loss mask. In a text that is scored whole, all are.
        masks = ([*each.loss_mask[1:], each.loss_mask[1:].all()] for each in contexts)
        self.is_scored = torch.tensor([bool(value) for mask in masks for value in mask])
        self.pair, self.contexts, self.hook_name = pair, contexts, hook_name
        self.starts = np.cumsum([0, *map(len, contexts)]).tolist()
        self.prefix_ids = prefix_ids(contexts)
        self.kl = torch.zeros(self.starts[-1])  # KL(tuned || base) of the prediction at every scored position.
        self.log_ratios = torch.zeros(self.starts[-1])  # Every token's log-probability, tuned minus base.
        self.prob_changes = torch.zeros(())  # Becomes [vocab]: probabilities, tuned minus base, summed over positions.
        self.activations: list[Tensor] = []  # The base's and the tuned model's at the hook, [tokens, width].
        self.final_states: list[list[Tensor]] = []  # Both models' LM head inputs, for every held-out batch.
        for span, batch in pair.batches(contexts):
            base, tuned = (self._forward(model, batch) for model in pair.models)
            if hook_name is not None:
                if span.start < MAX_HELD_OUT_TOKENS + pair.args.context_size:
                    self.final_states.append([base[0], tuned[0]])
                self.activations = self.activations or [torch.empty(len(self.kl), base[1].shape[1]) for _ in range(2)]
                self.activations[0][span], self.activations[1][span] = base[1].cpu(), tuned[1].cpu()
            scored = self.is_scored[span]
            rows = (tensor[scored.to(tensor.device)] for tensor in (base[0], tuned[0], batch.input_ids.roll(-1)))
            parts = map(self._compare_logits, *(each.split(_LOGIT_ROWS) for each in rows))
            self.kl[span][scored], self.log_ratios[span][scored] = (
                torch.cat(each).cpu() for each in zip(*parts, strict=True)
            )
            self.log_ratios[span] = self.log_ratios[span].roll(1) * (batch.positions > 0).cpu()
        self.tokens = int(self.is_scored.sum())

    def mean_kl(self, is_chosen: Sequence[bool]) -> dict[str, float]:
        """Return the scored tokens of some of the contexts, and their mean KL."""
        mask = self.is_scored & torch.from_numpy(np.repeat(is_chosen, np.diff(self.starts)))
        return {"tokens": int(mask.sum()), "mean_kl": self.kl[mask].mean().item()}

    def top_tokens(self, sign: int) -> list[JsonValue]:
        """Return the tokens whose mean probability rose most, or fell most if `sign` is -1."""
        tokenizer = self.pair.tokenizer
        means = self.prob_changes.cpu()[: len(tokenizer)] / self.tokens
        top = (sign * means).topk(min(_NUM_TOP_TOKENS, len(means)))
        ids = top.indices[top.values > 0].tolist()
        return [{"token": token_name(tokenizer, token), "id": token, "change": means[token].item()} for token in ids]

    def passages(self) -> list[JsonValue]:
        """Return the text around the largest KLs, with every token's change in log-probability."""
        passages: list[JsonValue] = []
        for index, position in self._kl_peaks():
            first, offset = max(position - _PASSAGE_TOKENS // 2, 0), self.starts[index]
            texts = token_texts(self.pair.tokenizer, self.contexts[index].ids.tolist())[first : first + _PASSAGE_TOKENS]
            changes = self.log_ratios[offset + first :][: len(texts)].tolist()
            tokens: JsonValue = [{"text": text, "change": change} for text, change in zip(texts, changes, strict=True)]
            passages.append({"text": "".join(texts), "largest_kl": self.kl[offset + position].item(), "tokens": tokens})
        return passages

    def greedy_completions(self, prompts: Sequence[np.ndarray]) -> list[dict[str, str]]:
        """Return both models' completions of `prompts`, and of the text before the three largest KLs."""
        pair, tokenizer = self.pair, self.pair.tokenizer
        prompts = [*prompts, *(self.contexts[index].ids[: position + 1] for index, position in self._kl_peaks()[:3])]
        prompts = [ids for ids in prompts if len(ids) <= pair.longest_prompt]
        answers = ([each.ids for each in pair.greedy(model, prompts, _MAX_NEW_TOKENS)] for model in pair.models)
        rows = zip(prompts, *answers, strict=True)
        return [dict(zip(("prompt", "base", "tuned"), map(tokenizer.decode, row), strict=True)) for row in rows]

    def _forward(self, model: CausalLM, batch: TokenBatch) -> list[Tensor]:
        hooks = [find_hook_point(model.runner.model, self.hook_name)] if self.hook_name else []
        return self.pair.read(model, batch, [model.hook_point, *hooks])

    def _compare_logits(self, base_hidden: Tensor, tuned_hidden: Tensor, next_ids: Tensor) -> tuple[Tensor, Tensor]:
        base = self.pair.base.head.logits(base_hidden).log_softmax(1)
        tuned = self.pair.tuned.head.logits(tuned_hidden).log_softmax(1)
        probs = tuned.exp()
        log_ratios = tuned.sub_(base)
        self.prob_changes = self.prob_changes + (probs.sum(0) - base.exp_().sum(0))
        return probs.mul_(log_ratios).sum(1).clamp_(min=0), log_ratios.gather(1, next_ids[:, None])[:, 0]

    def _kl_peaks(self) -> list[tuple[int, int]]:
        """Return (context, position) of the largest KLs. A repeated prefix, such as a system prompt, counts once."""
        kl = self.kl * torch.from_numpy(first_occurrences(self.prefix_ids))
        maxima = [context_kl.max(0) for context_kl in kl.split(list(map(len, self.contexts)))]
        peaks: dict[bytes, tuple[int, int]] = {}  # Keyed by the surrounding tokens, so that no passage repeats.
        for index in sorted(range(len(maxima)), key=lambda index: -maxima[index].values.item()):
            at = int(maxima[index].indices)
            if maxima[index].values > 0 and len(peaks) < _NUM_PASSAGES:
                peaks.setdefault(self.contexts[index].ids[max(at - 16, 0) : at + 2].tobytes(), (index, at))
        return list(peaks.values())
