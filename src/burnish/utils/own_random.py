"""Giving code that runs beside other code its own generator behind the functions of the module `random`."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from burnish.utils.modules import override_attributes

_OWN: ContextVar[random.Random | None] = ContextVar("own_random", default=None)
_GLOBAL: random.Random = random.seed.__self__  # type: ignore[attr-defined]
_SOURCES = ("random", "getrandbits")  # The global generator's other methods draw from these, however they are imported.
_STATEFUL = ("seed", "getstate", "setstate", "gauss")


class _Overrides:
    """They stand while any thread or task has a generator of its own."""

    def __init__(self) -> None:
        self._lock, self._users, self._stack = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._stack.enter_context(override_attributes([random], **_dispatchers(*_SOURCES, *_STATEFUL)))
                self._stack.enter_context(override_attributes([_GLOBAL], **_dispatchers(*_SOURCES)))

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


_OVERRIDES = _Overrides()


def _dispatchers(*names: str) -> dict[str, Callable[..., Any]]:
    def dispatcher(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: method(_OWN.get() or _GLOBAL, *args, **kwargs)

    return {name: dispatcher(getattr(random.Random, name)) for name in names}


@contextmanager
def own_random(generator: random.Random) -> Iterator[None]:
    """Let `random.randint` and its kin draw from `generator` inside the block, in this thread or task alone.

    Tools and environments usually draw from the global generator, whose order would then depend on their timing.
    """
    token = _OWN.set(generator)
    try:
        with _OVERRIDES:
            yield
    finally:
        _OWN.reset(token)
