"""Stopping a run on a signal, with a checkpoint."""

import os
import signal
import threading
from contextlib import ExitStack
from types import FrameType
from typing import Any, NoReturn, Self

from burnish.distributed import world_group
from burnish.utils import is_main_process, logger

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_replaced_handlers: dict[int, Any] = {}  # while a `StopSignal` is active
_forking = threading.local()


class StopSignal(ExitStack):
    """Inside its block, a signal asks the run to save and exit. A second Ctrl-C does not wait."""

    _number = 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread may handle signals.
            for number in _SIGNALS:
                previous = signal.signal(number, self._handle)
                previous = signal.SIG_DFL if previous is None else previous
                self.callback(signal.signal, number, previous)
                if number not in _replaced_handlers:  # A callback may train another model.
                    _replaced_handlers[number] = previous
                    self.callback(_replaced_handlers.pop, number, None)
        return self

    def received(self) -> bool:
        """Return whether any rank has had a signal."""
        (number,) = world_group().all_reduce_max(self._number)
        if number:
            self._number = number
        return bool(number)

    def exit(self, message: str) -> NoReturn:
        """End as the signal would have, so that no script takes the model for finished."""
        logger.warning(message)
        raise KeyboardInterrupt if self._number == signal.SIGINT else SystemExit(128 + self._number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._number:
            raise KeyboardInterrupt
        self._number = number
        if is_main_process():  # The signal may have interrupted a `print`, which cannot be entered again.
            os.write(2, b"\nburnish: Finishing this round and saving. Ctrl-C now stops without a checkpoint.\n")


def _block_signals() -> None:
    """Hold signals back during a fork. One that reached the child before its handlers were restored would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced_handlers))


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_handlers() -> None:
    """A forked child has no run to save, so a signal must do to it what it would have without burnish."""
    while _replaced_handlers:
        signal.signal(*_replaced_handlers.popitem())
    _unblock_signals()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_restore_handlers)
