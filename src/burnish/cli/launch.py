"""`--num_processes`: the same command in several processes of this machine, which talk over loopback."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from burnish.config.settings import Count, Settings, option
from burnish.utils.errors import InputError
from burnish.utils.process import process_info

_SECONDS_TO_FOLLOW = 10  # for the other ranks, once one has failed
_PASSED_ON = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@dataclass(kw_only=True)
class Launch(Settings):
    num_processes: Count | None = option(None, "Start this many ranks on this machine.")


def launch_if_asked(count: int | None, arguments: Sequence[str]) -> None:
    """Return in a process that is to do the work; else wait for those, and exit as they did."""
    if count in (None, process_info().size):
        return
    if process_info().size > 1:
        raise InputError(f"num_processes is {count}, but the launcher has started {process_info().size}. Leave it out.")
    assert count is not None
    with TemporaryDirectory(prefix="burnish-ranks-") as folder, ExitStack() as stack:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        usual = {"OMP_NUM_THREADS": str(max(_cores() // count, 1))}
        usual |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "BURNISH_STORE": str(Path(folder, "store"))}
        ranks = []
        for rank in map(str, range(count)):
            environment = usual | dict(os.environ) | shared | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(subprocess.Popen([sys.executable, "-m", "burnish", *arguments], env=environment))
            stack.callback(ranks[-1].wait)
            stack.callback(ranks[-1].kill)

        def pass_on(number: int, frame: object) -> None:
            # A terminal sends Ctrl-C to the ranks itself, and a second one would skip their checkpoint.
            for each in ranks if number != signal.SIGINT or not sys.stdin.isatty() else ():
                each.send_signal(signal.SIGTERM if number == signal.SIGINT else number)

        for number in (signal.SIGINT, *_PASSED_ON):
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        raise SystemExit(_wait(ranks))


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    status, deadline = 0, float("inf")
    while True:
        codes = [each.poll() for each in ranks]
        if not status and (status := next(filter(None, codes), 0)):
            deadline = time.monotonic() + _SECONDS_TO_FOLLOW
        if None not in codes or time.monotonic() > deadline:
            return status if status >= 0 else 128 - status
        time.sleep(0.1)


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
