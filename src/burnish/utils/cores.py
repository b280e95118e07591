"""Sharing a CPU between threads whose operations each use all its cores."""

import ctypes
import os
import threading
import time
from collections import deque
from collections.abc import Callable

_SOFT_PAUSE = 1
_POLL_SECONDS = 0.05


def release_openmp_threads() -> None:
    """End this thread's OpenMP workers before a long wait. Its next operation starts new ones.

    While there are more workers than cores, even idle ones, GCC's runtime lets them all sleep between operations. That
    can double the time of another thread's work.
    """
    if os.name == "posix" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_SOFT_PAUSE)


class SharedCores:
    """A queue in which threads take turns at the CPU's cores. It is only for speed, and does not work as a lock."""

    def __init__(self, is_needed: bool) -> None:
        self._is_needed, self._changed = is_needed, threading.Condition()
        self._queue: deque[int] = deque()

    def take(self, while_waiting: Callable[[], None] = lambda: None) -> None:
        """Wait for this thread's turn, but not while the cores are idle."""
        with self._changed:
            if not self._is_needed or (thread := threading.get_ident()) in self._queue:
                return
            self._queue.append(thread)
            while self._queue[0] != thread:
                release_openmp_threads()
                while_waiting()
                used = time.process_time()
                if not self._changed.wait(_POLL_SECONDS) and time.process_time() - used < _POLL_SECONDS / 5:
                    return

    def give_back(self) -> None:
        """End this thread's turn."""
        with self._changed:
            if threading.get_ident() in self._queue:
                self._queue.remove(threading.get_ident())
                self._changed.notify_all()
