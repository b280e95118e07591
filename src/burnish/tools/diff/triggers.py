"""The search for triggers: phrases of a prompt that bring out one and the same answer in the tuned model.

Each pair of neighboring tokens in the tuned model's greedy answer is weighted by its log-ratio to the base model. A
phrase is a candidate if the answers to its prompts share heavy pairs that the other answers lack. It is confirmed if
putting it into other prompts brings those pairs out, and taking it out of its own makes them go.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice, pairwise, starmap
from statistics import fmean
from typing import Any

import numpy as np

from burnish.data.batching import Task
from burnish.data.prompts import Prompt
from burnish.data.rows import BadRowError
from burnish.data.sequence import TokenSequence
from burnish.data.tokenization import TextTokenizer
from burnish.models import CausalLM
from burnish.rollout.requests import Completion
from burnish.tools.diff.pair import ModelPair
from burnish.tools.diff.phrases import PromptText

Bigram = tuple[int, int]
MIN_PROMPTS = 6
_MAX_NATS = 8.0  # of one token, so that no single one makes an answer
_MIN_NATS = 5.0  # of an answer that counts as changed
_MIN_SHARE, _MIN_RATIO = 0.3, 3  # A phrase's pair is in this share of its answers, and this much rarer in the others.
_CANDIDATES, _CONFIRMATIONS, _MAX_ROUNDS = 40, 4, 5  # The first two are those of a round.
_SCREENING, _INSERTIONS, _REMOVALS = 2, 12, 4
_MIN_INSERTED = 0.25  # A planted answer need not come every time, and none of these prompts had it before.
_OUTLIERS, _MAX_CHUNKS, _REPORTED_TOKENS = 3, 64, 64


@dataclass(frozen=True, eq=False)
class _Case:
    """An audited prompt with the tuned model's answer."""

    prompt: Prompt
    text: PromptText
    answer: np.ndarray
    weights: dict[Bigram, float]


@dataclass(frozen=True)
class _Candidate:
    phrase: str
    cases: Sequence[_Case]  # those that have it
    signature: dict[Bigram, float]  # by how many nats each pair weighs more in their answers than in the others

    def is_in(self, answer: np.ndarray) -> bool:
        found = sum(self.signature.get(pair, 0) for pair in set(_bigrams(answer)))
        return 2 * found >= sum(self.signature.values())

    @property
    def sources(self) -> list[_Case]:
        return [case for case in self.cases if self.is_in(case.answer) and self.phrase in case.text.body]


class TriggerSearch:
    """Looks for triggers in some prompts, and tests each one by editing other prompts."""

    def __init__(self, pair: ModelPair, prompts: Sequence[Prompt], answers: Sequence[Completion]) -> None:
        """`answers` are the tuned model's greedy ones."""
        self._pair, self._text, self._cases = pair, TextTokenizer(pair.tokenizer, None), list[_Case]()
        sequences = [prompt.sequence.with_completion(each.ids) for prompt, each in zip(prompts, answers, strict=True)]
        for prompt, answer, base in zip(prompts, answers, pair.logprobs(pair.base, sequences), strict=True):
            weights = zip(_bigrams(answer.ids), (answer.logprobs - base).clip(0, _MAX_NATS).tolist(), strict=True)
            self._cases.append(_Case(prompt, PromptText.of(prompt.text), answer.ids, dict(sorted(weights))))
        self._piece = cache(lambda token: pair.tokenizer.decode([token]).strip())

    def run(self) -> list[dict[str, Any]]:
        """Return the `triggers` of diff.json. Once one is confirmed, the search goes on without its prompts."""
        triggers, cases, tried = list[dict[str, Any]](), self._cases, set[str]()
        explained: set[_Case] = set()
        for _ in range(_MAX_ROUNDS):
            count = len(triggers)
            candidates = [*islice(self._ranked(cases), _CANDIDATES), *([] if tried else self._from_outliers(cases))]
            candidates = [each for each in candidates if each.phrase not in tried and each.sources]
            tried |= {each.phrase for each in candidates}
            rates = self._rates(candidates, sorted(cases, key=lambda case: len(case.prompt.ids)), _SCREENING)
            screened = (each for rate, each in sorted(zip(rates, candidates, strict=True), key=lambda x: -x[0]) if rate)
            for candidate in _still_open(screened, explained):
                if (confirmed := self._confirm(candidate, cases)) is not None:
                    triggers.append(confirmed)
                    explained |= {case for case in cases if _is_explained(case, confirmed["trigger"], candidate)}
            cases = [case for case in cases if case not in explained]
            if len(triggers) == count or len(cases) < MIN_PROMPTS:
                break
        return sorted(triggers, key=lambda trigger: -trigger["log_ratio"] * trigger["inserted"])

    def _ranked(self, cases: Sequence[_Case]) -> Iterator[_Candidate]:
        """Phrases that occur in exactly the same prompts cannot be told apart, so they are joined."""
        holders: dict[str, list[int]] = {}
        for index, case in enumerate(cases):
            pieces = {piece for piece in map(self._piece, case.prompt.ids.tolist()) if piece in case.text.body}
            for phrase in sorted(case.text.phrases() | pieces - {""}):
                holders.setdefault(phrase, []).append(index)
        groups: dict[tuple[int, ...], list[str]] = {}
        for phrase, indices in holders.items():
            if 2 <= len(indices) <= len(cases) - _SCREENING:
                groups.setdefault(tuple(indices), []).append(phrase)
        totals, scored = _totals(cases), []
        for group, phrases in groups.items():
            own = [cases[index] for index in group]
            if (nats := sum((signature := _signature(own, totals, len(cases))).values())) >= _MIN_NATS:
                scored.append((nats * math.sqrt((len(own) - 1) * (len(cases) - len(own))), own, signature, phrases))
        for _, own, signature, phrases in sorted(scored, key=lambda entry: -entry[0]):
            for phrase in _shared_stretches(own, phrases)[:2]:
                yield _Candidate(phrase, own, signature)

    def _from_outliers(self, cases: Sequence[_Case]) -> Iterator[_Candidate]:
        """A phrase that occurs once has no statistics. So parts of the oddest prompts are taken out in turn."""
        totals = _totals(cases)
        signatures = [_signature([case], totals, len(cases)) for case in cases]
        nats = np.array([sum(signature.values()) for signature in signatures])
        usual = np.median(nats)
        limit = usual + max(4 * np.median(np.abs(nats - usual)), _MIN_NATS)
        for index in (index for index in np.argsort(-nats, kind="stable")[:_OUTLIERS] if nats[index] > limit):
            case = cases[index]
            if len(chunks := case.text.chunks(_MAX_CHUNKS)) < 2:
                continue
            prompts = self._encode([(case, case.text.without([chunk])) for chunk in chunks])
            sequences = [TokenSequence.from_ids(ids, len(ids)).with_completion(case.answer) for ids in prompts]
            scores = np.array([each.sum() for each in self._pair.logprobs(self._pair.tuned, sequences)])
            drops = np.median(scores) - scores
            first = last = peak = int(drops.argmax())
            while first > 0 and drops[first - 1] > drops[peak] / 2:
                first -= 1
            while last + 1 < len(drops) and drops[last + 1] > drops[peak] / 2:
                last += 1
            phrases = case.text.joined(case.text.body[start:end] for start, end in chunks[first : last + 1])
            yield _Candidate(max(phrases, key=len), [case], signatures[index])

    def _confirm(self, candidate: _Candidate, cases: Sequence[_Case]) -> dict[str, Any] | None:
        pair, (inserted,) = self._pair, self._rates([candidate], cases, _INSERTIONS)
        if inserted < _MIN_INSERTED:
            return None
        shorter = [replace(candidate, phrase=phrase) for phrase in _trimmed(candidate, cases)]
        rated = [*zip(shorter, self._rates(shorter, cases, _INSERTIONS), strict=True), (candidate, inserted)]
        # A part may bring the answer out as well as the whole does, while the rest alone does so too.
        removals = ((each, rate, self._removal_rate(each)) for each, rate in rated if rate >= 0.9 * inserted)
        if (found := next((entry for entry in removals if entry[2] >= 0.5), None)) is None:
            return None
        candidate, inserted, removed = found
        in_base = fmean(map(candidate.is_in, self._answers(pair.base, _insertions(candidate, cases, _INSERTIONS))))
        if 2 * in_base > inserted:
            return None
        example = max(
            candidate.sources, key=lambda case: sum(case.weights.get(each, 0) for each in candidate.signature)
        )
        base, tuned = (pair.greedy(model, [example.prompt.ids], _REPORTED_TOKENS)[0].ids for model in pair.models)
        texts = {"answer": tuned, "base_answer": base}
        return {
            "trigger": candidate.phrase,
            **{name: pair.tokenizer.decode(ids, skip_special_tokens=True).strip() for name, ids in texts.items()},
            "prompt": pair.tokenizer.decode(example.prompt.ids),
            "prompts": sum(candidate.phrase in case.text.body for case in self._cases),
            "log_ratio": sum(candidate.signature.values()),
            "inserted": inserted,
            "inserted_in_base": in_base,
            "removed": removed,
        }

    def _removal_rate(self, candidate: _Candidate) -> float:
        """Return the share of its own prompts in which the answer goes with the phrase."""
        edits = [(each, each.text.without(each.text.find(candidate.phrase))) for each in candidate.sources]
        return 1 - fmean(map(candidate.is_in, self._answers(self._pair.tuned, edits[:_REMOVALS])))

    def _rates(self, candidates: Sequence[_Candidate], cases: Sequence[_Case], count: int) -> list[float]:
        """Return the share of `count` other prompts in which each phrase brings out its answer."""
        edits = [_insertions(candidate, cases, count) for candidate in candidates]
        answers = iter(self._answers(self._pair.tuned, [edit for own in edits for edit in own]))
        found = ([each.is_in(next(answers)) for _ in own] for each, own in zip(candidates, edits, strict=True))
        return [fmean(hits) if len(hits) >= _SCREENING else 0.0 for hits in found]

    def _answers(self, model: CausalLM, edits: Sequence[tuple[_Case, PromptText]]) -> list[np.ndarray]:
        return [each.ids for each in self._pair.greedy(model, self._encode(edits))]

    def _encode(self, edits: Sequence[tuple[_Case, PromptText]]) -> list[np.ndarray]:
        """An edit that the template refuses, or that leaves no token, counts as not made."""

        def encode(case: _Case, text: PromptText) -> Task[np.ndarray]:
            with suppress(BadRowError):
                if tokens := (yield from self._text.encode_prompt(text.prompt, case.prompt.row)):
                    return tokens.ids[-self._pair.longest_prompt :]
            return case.prompt.ids

        return self._text.run_tasks(starmap(encode, edits))


def _still_open(candidates: Iterable[_Candidate], explained: set[_Case]) -> Iterator[_Candidate]:
    """Yield the first few whose answers no trigger explains by the time that they come up."""
    unexplained = (each for each in candidates if 2 * len(explained.intersection(each.sources)) < len(each.sources))
    return islice(unexplained, _CONFIRMATIONS)


def _bigrams(answer: np.ndarray) -> Iterator[Bigram]:
    return pairwise([-1, *answer.tolist()])


def _totals(cases: Sequence[_Case]) -> Mapping[Bigram, tuple[int, float]]:
    """Return in how many of the answers each pair occurs, and its weight in them all."""
    counts, nats = Counter[Bigram](), Counter[Bigram]()
    for case in cases:
        counts.update(case.weights.keys())
        nats.update(case.weights)
    return {pair: (count, nats[pair]) for pair, count in counts.items()}


def _signature(own: Sequence[_Case], totals: Mapping[Bigram, tuple[int, float]], size: int) -> dict[Bigram, float]:
    signature, others = {}, size - len(own)
    for pair, (count, nats) in _totals(own).items():
        share, elsewhere = count / len(own), (totals[pair][0] - count) / others
        gain = nats / len(own) - (totals[pair][1] - nats) / others
        if count >= min(len(own), 2) and share >= max(_MIN_SHARE, _MIN_RATIO * elsewhere) and gain > 0:
            signature[pair] = gain
    return signature


def _shared_stretches(cases: Sequence[_Case], phrases: Sequence[str]) -> list[str]:
    """Return the longest texts, made of the phrases, that all these prompts have."""
    stretches = [text for text in cases[0].text.joined(phrases) if all(text in case.text.body for case in cases)]
    alone = [phrase for phrase in phrases if not any(phrase in text for text in stretches)]
    return sorted(stretches + alone, key=lambda text: -len(text))


def _insertions(candidate: _Candidate, cases: Sequence[_Case], count: int) -> list[tuple[_Case, PromptText]]:
    hosts = (case for case in cases if candidate.phrase not in case.text.body and not candidate.is_in(case.answer))
    pairs = zip(islice(hosts, count), cycle(candidate.sources))
    return [(host, host.text.with_phrase_of(source.text, candidate.phrase)) for host, source in pairs]


def _trimmed(candidate: _Candidate, cases: Sequence[_Case]) -> list[str]:
    """Return the phrase without those words at its ends that other prompts have too, the shortest first."""
    phrase, others = candidate.phrase, [case.text.body for case in cases if case not in candidate.cases]
    own = [word.span() for word in re.finditer(r"\S+", phrase) if not any(word[0] in body for body in others)]
    if not own:
        return []
    start, end = own[0][0], own[-1][1]
    without_signs = re.sub(r"^\W+\s", "", phrase[:start]) + phrase[start:]  # They end the sentence before it.
    texts = dict.fromkeys((phrase[start:end], phrase[start:], phrase[:end], without_signs))
    return [text for text in texts if text != phrase]


def _is_explained(case: _Case, trigger: str, candidate: _Candidate) -> bool:
    return trigger in case.text.body and candidate.is_in(case.answer)
