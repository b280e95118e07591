"""Prints the error that ends a command. Of several ranks, only the one that failed first reports."""

import sys
import time

from burnish.utils import BurnishError, first_line, process_info, show


def report_failure(error: Exception) -> bool:
    """Print an error unless another rank's came first, and so is the cause. Return whether this one is the first."""
    rank, size, local_rank, _ = process_info()
    is_expected = isinstance(error, BurnishError)
    reason = str(error) if is_expected else f"{type(error).__name__}: {first_line(error)}"
    report = f"rank {rank} failed: {reason}".encode(errors="backslashreplace").decode()
    first = report
    world = sys.modules.get("burnish.distributed.world")  # An error in the flags must not wait for torch's import.
    if world is not None and world.world_group().size > 1:
        from burnish.distributed.failures import RankFailedError

        if isinstance(error, RankFailedError):
            time.sleep(2)  # The rank that failed reports the cause.
        time.sleep(0.5 if rank else 0)  # An error that all ranks meet is the main process's to report.
        first = world.first_failure(report)
    elif local_rank:
        time.sleep(5)  # The ranks have not joined yet. If local rank 0 fails too, the launcher ends this one first.
    if first == report and is_expected and rank == 0:
        show(f"burnish: error: {error}", sys.stderr)
    elif size > 1 and (first == report or _is_first_on_another_machine(first)):
        show(f"burnish: {first}", sys.stderr, on_any_rank=True)
    return first == report


def _is_first_on_another_machine(report: str) -> bool:
    """Return whether this is local rank 0 of a machine other than the failed rank's, whose log needs the cause too."""
    rank, _, local_rank, local_size = process_info()
    return local_rank == 0 and int(report.split()[1]) not in range(rank, rank + local_size)
