"""An error that ends one rank ends them all, with that error, even those that are waiting in a collective."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from burnish.utils.errors import BurnishError, first_line
from burnish.utils.logging import show
from burnish.utils.process import process_info

_SECONDS_BETWEEN_LOOKS = 0.25
_KEY = "error"
_stores: list[dist.Store] = []
_is_leaving = threading.Event()


def listen(run: str) -> None:
    _stores.append(dist.PrefixStore(f"burnish/alarm/{run}", dist.distributed_c10d._get_default_store()))
    threading.Thread(target=_watch, name="burnish-alarm", daemon=True).start()
    usual = sys.excepthook

    def on_error(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if isinstance(error, KeyboardInterrupt) or sound(error):
            usual(kind, error, trace)

    sys.excepthook = on_error


def is_listening() -> bool:
    return bool(_stores)


def sound(error: BaseException) -> bool:
    """For an error that ends this process. Return whether it is the first, and so this rank's to show."""
    if not _stores:
        return True
    _is_leaving.set()
    reason = str(error) if isinstance(error, BurnishError) else f"{type(error).__name__}: {first_line(error)}"
    own = f"rank {process_info().rank} failed: {reason}".encode(errors="backslashreplace")
    try:
        first = _stores[0].compare_set(_KEY, "", own)  # type: ignore[arg-type]
    except RuntimeError:  # the store went with its host
        return True
    _stores.clear()
    if first == own:
        time.sleep(4 * _SECONDS_BETWEEN_LOOKS)  # the store may live in this process
    elif not first.endswith(own.partition(b":")[2]):
        _show(first)
    return first == own


def leave() -> None:
    """At exit. After an error the others may never come, so there is no orderly end to wait for."""
    _is_leaving.set()
    if _stores and dist.is_initialized():
        dist.destroy_process_group()


def _watch() -> None:
    store = _stores[0]
    with suppress(RuntimeError):
        while not _is_leaving.wait(_SECONDS_BETWEEN_LOOKS):
            # After a pause, because ranks often meet the same error a moment apart.
            if store.check([_KEY]) and (first := store.get(_KEY)) and not _is_leaving.wait(_SECONDS_BETWEEN_LOOKS):
                _show(first)
                os._exit(1)


def _show(message: bytes) -> None:
    if process_info().local_rank == 0:
        show(f"burnish: {message.decode()}", sys.stderr, on_any_rank=True)
