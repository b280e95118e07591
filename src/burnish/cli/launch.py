"""`--num_processes`, which runs a command in several local processes."""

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

from burnish.cli.accelerate_config import PRESETS, export_accelerate_config
from burnish.config.settings import Count, PathStr, Settings, option
from burnish.utils import InputError, process_info, show

BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE, as a shell reports it.
_SECONDS_AFTER_ERROR = 1  # How long the other ranks get to end by themselves. They may be stuck in a collective.
_SECONDS_AFTER_SIGNAL = 10  # All ranks stop together on a signal, and the main process may still be closing its logs.


@dataclass(kw_only=True)
class Launch(Settings):
    """The flags that start several processes on this machine."""

    num_processes: Count | None = option(None, "The number of processes to start on this machine.")
    nproc_per_node: Count | None = option(None, "Another name for num_processes.")
    accelerate_config: PathStr | None = option(None, f"A file of `accelerate config`, or one of {', '.join(PRESETS)}.")

    def prepare(self) -> int | None:
        """Export the variables of `accelerate_config`, and return the number of processes that are asked for."""
        if len({self.num_processes, self.nproc_per_node} - {None}) > 1:
            raise InputError("num_processes and nproc_per_node disagree. Set only one.")
        count = self.num_processes or self.nproc_per_node
        if self.accelerate_config is not None:
            in_file = export_accelerate_config(self.accelerate_config)
            if count is None and process_info().size == 1:  # Otherwise a launcher has chosen the number.
                count = Launch(num_processes=in_file).num_processes or _count_devices()  # type: ignore[arg-type]
        return count


def _count_devices() -> int:
    import torch

    return torch.accelerator.device_count() if torch.accelerator.is_available() else 1


def launch_if_asked(count: int | None, arguments: Sequence[str]) -> None:
    """Start `count` ranks, wait for them and exit with their status. Return if this process is to do the work."""
    if count is None or count == process_info().size:
        return
    if process_info().size > 1:
        raise InputError(f"num_processes is {count}, but the launcher has started {process_info().size}. Leave it out.")
    with TemporaryDirectory(prefix="burnish-ranks-") as folder, ExitStack() as stack:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = max(min(cores, psutil.cpu_count(logical=False) or cores) // count, 1)
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        defaults = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "BURNISH_STORE": str(Path(folder, "store"))}
        ranks = []
        for rank in map(str, range(count)):
            environment = defaults | dict(os.environ) | shared | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(subprocess.Popen([sys.executable, "-m", "burnish", *arguments], env=environment))
            stack.callback(ranks[-1].wait)
            stack.callback(ranks[-1].kill)

        def forward_signal(number: int, frame: object) -> None:
            if number == signal.SIGINT and sys.stdin.isatty():
                return  # A terminal sends Ctrl-C to the ranks itself, and a second one would skip their checkpoint.
            for process in ranks:
                process.send_signal(signal.SIGTERM if number == signal.SIGINT else number)

        for number in (getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)):
            stack.callback(signal.signal, number, signal.signal(number, forward_signal))
        raise SystemExit(_wait(ranks))


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    """Return the status of the first rank that fails, once the others have ended or have had time to."""
    while None in (codes := [process.poll() for process in ranks]) and not any(codes):
        time.sleep(0.1)
    status = next(filter(None, codes), 0)
    deadline = time.monotonic() + (_SECONDS_AFTER_SIGNAL if status > 128 else _SECONDS_AFTER_ERROR)
    while any(process.poll() is None for process in ranks) and time.monotonic() < deadline:
        time.sleep(0.1)
    if status < 0:
        show(f"burnish: rank {codes.index(status)} was ended by signal {-status}.", sys.stderr)
        return 128 - status
    return BROKEN_PIPE_STATUS if ranks[0].poll() == BROKEN_PIPE_STATUS else status
