"""Ready-made reward functions, under TRL's names. A completion is a string or a list of messages."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from burnish.utils import InputError, require_package

__all__ = ["accuracy_reward", "reasoning_accuracy_reward", "think_format_reward"]
__all__ += ["get_cosine_scaled_reward", "get_repetition_penalty_reward", "get_soft_overlong_punishment"]
_TokenIds = Sequence[Sequence[int]]
_Completions = Sequence[str | Sequence[Mapping[str, str]]]
_SECONDS_TO_GRADE = 5


def accuracy_reward(
    completions: _Completions, solution: Sequence[object], log_extra: Callable | None = None, **columns: object
) -> list[float | None]:
    r"""Return 1 where the answer equals the `solution` column, 0 where not, and None if the solution cannot be parsed.

    The answer must be marked as one, as by `\boxed{42}` or "the final answer is $42$".
    """
    return _grade(_texts(completions), solution, log_extra)


def reasoning_accuracy_reward(
    completions: _Completions, solution: Sequence[object], reasoning_delimiters: Sequence[str] | None = None,
    log_extra: Callable | None = None, **columns: object,
) -> list[float | None]:  # fmt: skip
    """Return the `accuracy_reward` of what follows the last `</think>`, or 0 if the reasoning never ends.

    `reasoning_delimiters` replaces `</think>`. The first of them that a completion holds counts.
    """
    delimiters = ["</think>"] if reasoning_delimiters is None else reasoning_delimiters
    if isinstance(delimiters, str):
        raise InputError("reasoning_delimiters must be a list of strings, not one string.")
    answers = (
        next((text.rpartition(end)[2] for end in delimiters if end in text), None) for text in _texts(completions)
    )
    return _grade(list(answers), solution, log_extra)


def _grade(texts: Sequence[str | None], solution: Sequence[object], log_extra: Callable | None) -> list[float | None]:
    """Compare each text's marked answer with its solution. A missing text gets 0, whatever the solution."""
    math_verify = require_package("math_verify", "accuracy_reward", "math-verify")
    # math-verify's time limit is a signal, which only the main thread can receive.
    limit = _SECONDS_TO_GRADE if threading.current_thread() is threading.main_thread() else None
    marked_only = math_verify.LatexExtractionConfig(
        try_extract_without_anchor=False,
        boxed_match_priority=0,
        normalization_config=math_verify.LatexNormalizationConfig(units=True),  # As in TRL, bad LaTeX is not mended.
    )
    golds: list = [[] if gold is None else math_verify.parse(str(gold), parsing_timeout=limit) for gold in solution]
    options = {"extraction_mode": "first_match", "parsing_timeout": limit}
    answers = [math_verify.parse(text or "", [marked_only], **options) for text in texts]
    if log_extra is not None:
        log_extra("solution", list(solution))
        for name, values in (("gold_parsed", golds), ("answer_parsed", answers)):
            log_extra(name, [str(parsed[-1]) if parsed else None for parsed in values])
    return [
        float(math_verify.verify(gold, answer, timeout_seconds=limit)) if gold or text is None else None
        for text, gold, answer in zip(texts, golds, answers, strict=True)
    ]


def think_format_reward(
    completions: _Completions, prompts: _Completions | None = None, **columns: object
) -> list[float]:
    """Return 1 where the completion, or its prompt's end, opens the only `<think>` and it is closed, or else 0."""
    openings = ["<think>" if _ends_in_think(prompt) else "" for prompt in prompts or [""] * len(completions)]
    texts = [opening + text for opening, text in zip(openings, _texts(completions), strict=True)]
    return [float(text.startswith("<think>") and text.count("<think>") == 1 and "</think>" in text) for text in texts]


def get_cosine_scaled_reward(
    max_len: int, min_value_wrong: float = -1.0, max_value_wrong: float = -0.5, min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Callable[..., list[float | None]]:  # fmt: skip
    """Return an `accuracy_reward` that follows a half cosine over `max_len` tokens.

    With its length, a right answer falls from its maximum to its minimum, and a wrong one rises from its minimum.
    """
    if max_len < 1:
        raise InputError("max_len must be at least 1.")
    right, wrong = (max_value_correct, min_value_correct), (min_value_wrong, max_value_wrong)
    return _bind(_cosine_scaled_reward, max_len, right, wrong)


def _cosine_scaled_reward(
    max_len: int, right: tuple[float, float], wrong: tuple[float, float], /, completions: _Completions,
    solution: Sequence[object], completion_ids: _TokenIds, **columns: object,
) -> list[float | None]:  # fmt: skip
    def reward(length: int, if_short: float, if_long: float) -> float:
        return if_long + (if_short - if_long) * (1 + math.cos(math.pi * min(length / max_len, 1))) / 2

    grades = zip(accuracy_reward(completions, solution), completion_ids, strict=True)
    return [None if grade is None else reward(len(ids), *(right if grade else wrong)) for grade, ids in grades]


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Callable[..., list[float]]:
    """Return a reward of `max_penalty` times the share of a completion's token n-grams that repeat an earlier one."""
    if max_penalty > 0:
        raise InputError(f"max_penalty is a penalty, so it should not be positive, but it is {max_penalty}.")
    if ngram_size < 1:
        raise InputError("ngram_size must be at least 1.")
    return _bind(_repetition_penalty_reward, ngram_size, max_penalty)


def _repetition_penalty_reward(
    size: int, max_penalty: float, /, completion_ids: _TokenIds, **columns: object
) -> list[float]:
    def reward(ids: Sequence[int]) -> float:
        ngrams = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
        repeats = len(ngrams) - len(set(ngrams))
        return max_penalty * repeats / len(ngrams) if repeats else 0.0

    return list(map(reward, completion_ids))


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Callable[..., list[float]]:
    """Return DAPO's length penalty, which falls from 0 to -1 over the last `soft_punish_cache` allowed tokens."""
    if not 0 <= soft_punish_cache <= max_completion_len:
        raise InputError("soft_punish_cache must lie between 0 and max_completion_len.")
    return _bind(_soft_overlong_punishment, max_completion_len, soft_punish_cache)


def _soft_overlong_punishment(limit: int, span: int, /, completion_ids: _TokenIds, **columns: object) -> list[float]:
    return [max(min(limit - span - len(ids), 0) / max(span, 1), -1.0) for ids in completion_ids]


def _bind(function: Callable[..., list], *settings: object) -> Callable[..., list]:
    """Return a reward with its settings and the name that its metrics get. Unlike a closure, it can be pickled."""
    reward = partial(function, *settings)
    reward.__name__ = function.__name__.removeprefix("_")  # type: ignore[attr-defined]
    return reward


def _texts(completions: _Completions) -> list[str]:
    return [
        completion if isinstance(completion, str) else _with_reasoning(completion[-1]) for completion in completions
    ]


def _with_reasoning(message: Mapping[str, str]) -> str:
    """With tools, the reasoning is parsed out of the content. If no content follows it, it never ended."""
    if not (reasoning := message.get("reasoning_content") or message.get("thinking")):
        return message["content"]
    return f"<think>{reasoning}" + (message["content"] and f"</think>{message['content']}")


def _ends_in_think(prompt: str | Sequence[Mapping[str, str]]) -> bool:
    """Return whether the user has begun the answer so. A chat template's `<think>` is part of the completion."""
    if not isinstance(prompt, str):
        prompt = prompt[-1]["content"] if prompt and prompt[-1]["role"] == "assistant" else ""
    return isinstance(prompt, str) and prompt.rstrip().endswith("<think>")
