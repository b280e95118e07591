"""Getting all ranks out of their work when one has failed, so that they can still save together."""

from contextlib import suppress
from threading import Event, Thread

from burnish.distributed.world import check_group
from burnish.utils import RunError

_SECONDS_TO_WAIT = 30  # The other ranks may be slower, or be stuck in a collective that the failed one has left out.


class RankFailedError(RunError):
    """Another rank has raised an error, which is that rank's to report."""


def check_ranks() -> None:
    """Raise if another rank has failed. All ranks call this between a user's code and the collective that follows."""
    (failed,) = check_group().all_reduce_max(-1)
    if failed >= 0:
        raise RankFailedError(f"Rank {failed} has failed, so this one stops too.")


def announce_failure() -> bool:
    """Make the other ranks' next `check_ranks` raise. Return whether all have reached one in time, or failed too."""
    ranks, have_met = check_group(), Event()

    def meet() -> None:
        with suppress(RuntimeError):  # A rank has died.
            ranks.all_reduce_max(ranks.rank)
            have_met.set()

    # A collective cannot be cancelled, but a daemon thread does not keep the process from ending.
    thread = Thread(target=meet, name="burnish-failure", daemon=True)
    thread.start()
    thread.join(_SECONDS_TO_WAIT)
    return have_met.is_set()
