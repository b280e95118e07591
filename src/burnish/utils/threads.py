"""Running users' code beside the main thread, and keeping one thread's changes from the others."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import update_wrapper
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")
_LOCK = threading.RLock()
_LOOPS: dict[str, asyncio.AbstractEventLoop] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_LOOPS.clear)  # A forked process does not have their threads.


def run_coroutine(call: Callable[[], Awaitable[Result]], loop: str = "users") -> Future[Result]:
    """Await `call()` on the event loop of this name, which has a thread of its own.

    All of the users' code shares one loop, since async clients bind to theirs, and a notebook's is already running.
    """

    async def run() -> Result:
        return await call()

    with _LOCK:
        if loop not in _LOOPS:
            _LOOPS[loop] = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[_LOOPS[loop]], name=f"burnish-{loop}", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(run(), _LOOPS[loop])


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # These stop the loop, but its task still has to report them.
            loop.run_forever()


class Worker:
    """A thread that makes calls in turn. Unlike an executor's, one that hangs does not keep the process alive."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """Queue a call, and return the future of its result."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((future, call))
        return future

    def close(self, timeout: float = 0) -> None:
        """Let the thread end after the calls that it has, and wait so many seconds for that."""
        self._jobs.put(None)
        self._thread.join(timeout)

    def _work(self) -> None:
        for future, call in iter(self._jobs.get, None):
            try:
                future.set_result(call())
            except BaseException as error:  # The thread that waits raises it.
                future.set_exception(error)


def run_in_thread(call: Callable[[], Result]) -> Future[Result]:
    """Run `call` in a new thread."""
    with closing(Worker()) as worker:
        return worker.submit(call)


class _ByThread:
    """Stands in for a function, and calls the one that the calling thread has put in its place."""

    def __init__(self, original: Callable[..., Any]) -> None:
        update_wrapper(self, original, updated=())
        self.original = original
        self.overrides: dict[int, Callable[..., Any]] = {}

    @property
    def current(self) -> Callable[..., Any]:
        return self.overrides.get(threading.get_ident(), self.original)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.current(*args, **kwargs)


def in_this_thread(owner: object, name: str) -> Callable[..., Any]:
    """Return the function that this thread gets as `owner.name`."""
    function = getattr(owner, name)
    return function.current if isinstance(function, _ByThread) else function


@contextmanager
def override_in_thread(owner: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replace a Python module's function inside the block. Other threads, which may run the same code, keep theirs."""
    thread = threading.get_ident()
    with _LOCK:
        found = getattr(owner, name)
        stand_in = found if isinstance(found, _ByThread) else _ByThread(found)
        previous, stand_in.overrides[thread] = stand_in.overrides.get(thread), function
        setattr(owner, name, stand_in)
    try:
        yield
    finally:
        with _LOCK:
            del stand_in.overrides[thread]
            stand_in.overrides |= {thread: previous} if previous else {}
            if not stand_in.overrides:
                setattr(owner, name, stand_in.original)
