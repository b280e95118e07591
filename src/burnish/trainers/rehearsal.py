"""Making a trainer only up to a stage, for the commands that look at a run without starting it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal

Stage = Literal["data", "plan"]
_last_stage: ContextVar[Stage | None] = ContextVar("last_stage", default=None)


class _Reached(Exception):
    pass


def rehearse(build: Callable[[], Any], stage: Stage) -> Any:
    """The unfinished trainer, whose models have no weights."""
    token = _last_stage.set(stage)
    try:
        return build()
    except _Reached as reached:
        return reached.args[0]
    finally:
        _last_stage.reset(token)


def is_rehearsal() -> bool:
    return _last_stage.get() is not None


def reach(stage: Stage, trainer: Any) -> None:
    if _last_stage.get() == stage:
        raise _Reached(trainer)
