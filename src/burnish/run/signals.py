"""A signal asks the run to save and leave; a second Ctrl-C does not wait."""

import os
import signal
import threading
from types import FrameType
from typing import Any, NoReturn, Self

from burnish.core.console import say
from burnish.core.process import is_first
from burnish.parallel.world import everyone

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            self._handlers = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def is_made(self) -> bool:
        """Whether any rank has had a signal."""
        (number,) = everyone().highest(self.signal or 0)
        if number:
            self.signal = number
        return bool(number)

    def leave(self, message: str) -> NoReturn:
        """End as the signal would have, so that no script takes the model for finished."""
        assert self.signal is not None
        say(message)
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.signal is not None:
            raise KeyboardInterrupt
        self.signal = number
        # `print` cannot be entered again from a handler.
        if is_first():
            os.write(2, b"\nburnish: Finishing this round and saving. Ctrl-C now stops without a checkpoint.\n")
