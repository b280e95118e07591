"""Ready-made reward functions, under TRL's names. A completion is a string or a list of messages."""

import threading
from collections.abc import Callable, Mapping, Sequence

from burnish.utils import InputError, require_package

__all__ = ["accuracy_reward", "get_soft_overlong_punishment", "think_format_reward"]
_Completions = Sequence[str | Sequence[Mapping[str, str]]]
_SECONDS_TO_GRADE = 5


def accuracy_reward(
    completions: _Completions, solution: Sequence[object], log_extra: Callable | None = None, **columns: object
) -> list[float | None]:
    r"""Return 1 where the answer equals the `solution` column, 0 where not, and None if the solution cannot be parsed.

    The answer must be marked as one, as by `\boxed{42}` or "the final answer is $42$".
    """
    math_verify = require_package("math_verify", "accuracy_reward", "math-verify")
    # math-verify's time limit is a signal, which only the main thread can receive.
    limit = _SECONDS_TO_GRADE if threading.current_thread() is threading.main_thread() else None
    marked_only = [math_verify.LatexExtractionConfig(boxed_match_priority=0, try_extract_without_anchor=False)]
    golds: list = [[] if gold is None else math_verify.parse(str(gold), parsing_timeout=limit) for gold in solution]
    options = {"extraction_mode": "first_match", "parsing_timeout": limit}
    answers = [math_verify.parse(text, marked_only, **options) for text in _texts(completions)]
    if log_extra is not None:
        log_extra("solution", list(solution))
        log_extra("answer_parsed", [str(answer[-1]) if answer else None for answer in answers])
    pairs = zip(golds, answers, strict=True)
    return [float(math_verify.verify(gold, answer, timeout_seconds=limit)) if gold else None for gold, answer in pairs]


def think_format_reward(
    completions: _Completions, prompts: _Completions | None = None, **columns: object
) -> list[float]:
    """Return 1 where the completion, or its prompt's end, opens the only `<think>` and it is closed, or else 0."""
    openings = ["<think>" * _ends_in_think(prompt) for prompt in prompts or [""] * len(completions)]
    texts = [opening + text for opening, text in zip(openings, _texts(completions), strict=True)]
    return [float(text.startswith("<think>") and text.count("<think>") == 1 and "</think>" in text) for text in texts]


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Callable[..., list[float]]:
    """Return DAPO's length penalty, which falls from 0 to -1 over the last `soft_punish_cache` allowed tokens."""
    if not 0 <= soft_punish_cache <= max_completion_len:
        raise InputError("soft_punish_cache must lie between 0 and max_completion_len.")

    def soft_overlong_punishment(completion_ids: Sequence[Sequence[int]], **columns: object) -> list[float]:
        margins = (max_completion_len - soft_punish_cache - len(ids) for ids in completion_ids)
        return [max(min(margin, 0) / max(soft_punish_cache, 1), -1.0) for margin in margins]

    return soft_overlong_punishment


def _texts(completions: _Completions) -> list[str]:
    return [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]


def _ends_in_think(prompt: str | Sequence[Mapping[str, str]]) -> bool:
    """Return whether the user has begun the answer so. A chat template's `<think>` is part of the completion."""
    if not isinstance(prompt, str):
        prompt = prompt[-1]["content"] if prompt and prompt[-1]["role"] == "assistant" else ""
    return isinstance(prompt, str) and prompt.rstrip().endswith("<think>")
