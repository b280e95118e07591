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


def think_format_reward(completions: _Completions, **columns: object) -> list[float]:
    """Return 1 where the completion opens with its only `<think>` and closes it, and 0 elsewhere."""
    texts = _texts(completions)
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
