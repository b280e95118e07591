"""Stopping a run on a signal, with a checkpoint."""

import os
import signal
import threading
from contextlib import ExitStack
from types import FrameType
from typing import NoReturn, Self

from burnish.distributed import world_group
from burnish.utils import is_main_process, logger

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class StopSignal(ExitStack):
    """Inside its block, a signal asks the run to save and exit. A second Ctrl-C does not wait."""

    _number = 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread may handle signals.
            for number in _SIGNALS:
                previous = signal.signal(number, self._handle)
                self.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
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
