"""Getting all ranks out of their work when one has failed, so that they can save, or try a step again, together.

A collective cannot be cancelled. So before one, its ranks tell each other on the host that they are still there. An
accelerator's errors are raised on the host, which runs ahead of it, so this does not wait for the device.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from threading import Event, Thread

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.distributed.distributed_c10d import all_reduce

from burnish.distributed.world import background_group, check_group, host_groups
from burnish.utils import RunError
from burnish.utils.modules import override_attributes

_SECONDS_TO_WAIT = 30  # The other ranks may be slower, or be stuck in a collective that the failed one has left out.
# FSDP calls torch.distributed's, and DTensor the functional ones. Some have had several names.
_COLLECTIVES = """all_reduce all_gather all_gather_object all_gather_into_tensor all_gather_single all_gather_tensor
    reduce_scatter_tensor reduce_scatter_single all_to_all_single broadcast"""


class RankFailedError(RunError):
    """Another rank has raised an error, which is that rank's to report."""


class RankOutOfMemoryError(torch.OutOfMemoryError):
    """Another rank of `group` has run out of memory."""

    group: dist.ProcessGroup


def check_ranks(group: dist.ProcessGroup | None = None) -> None:
    """Raise if another rank has failed. All ranks call this between a user's code and the collective that follows."""
    if (group := group or check_group().handle) is None:
        return
    answers = _answer()
    all_reduce(answers, dist.ReduceOp.MAX, group)
    failed, is_out_of_memory = answers.tolist()
    if failed >= 0:
        raise RankFailedError(f"Rank {failed} has failed, so this one stops too.")
    if is_out_of_memory:
        error = RankOutOfMemoryError("Another rank has run out of memory.")
        error.group = group
        raise error


def announce_failure() -> bool:
    """Make the other ranks' next `check_ranks` raise. Return whether all have reached one in time, or failed too."""
    ranks, have_met = check_group(), Event()

    def meet() -> None:
        with suppress(RuntimeError):  # A rank has died.
            if ranks.size > 1:
                all_reduce(_answer(failed=ranks.rank), dist.ReduceOp.MAX, ranks.handle)
            have_met.set()

    # A daemon thread does not keep the process from ending.
    thread = Thread(target=meet, name="burnish-failure", daemon=True)
    thread.start()
    thread.join(_SECONDS_TO_WAIT)
    return have_met.is_set()


@contextmanager
def checking_before_collectives() -> Iterator[None]:
    """Call `check_ranks` for the ranks of each collective inside the block. All ranks must enter it."""
    with ExitStack() as stack:
        for module in (dist, functional) if host_groups() else ():
            names = filter(partial(hasattr, module), _COLLECTIVES.split())
            checked = {name: partial(_call_checked, getattr(module, name)) for name in names}
            stack.enter_context(override_attributes([module], **checked))
        yield


def announce_out_of_memory(error: torch.OutOfMemoryError) -> None:
    """Answer the next check in each of this rank's groups, but for the one in which it has heard of the error.

    Every rank that hears does the same, so all leave the step, and each group has had one such check.
    """
    groups = [group for group in host_groups().values() if group is not getattr(error, "group", None)]
    answers = [_answer(is_out_of_memory=True) for _ in groups]
    for work in [all_reduce(each, dist.ReduceOp.MAX, group, True) for each, group in zip(answers, groups, strict=True)]:
        work.wait()
    if (failed := max((int(each[0]) for each in answers), default=-1)) >= 0:
        raise RankFailedError(f"Rank {failed} has failed, so this one stops too.")


def _answer(failed: int = -1, is_out_of_memory: bool = False) -> Tensor:
    return torch.tensor([failed, is_out_of_memory], dtype=torch.long, device="cpu")


def _call_checked(collective: Callable[..., object], *args: object, **kwargs: object) -> object:
    for argument in (*args, *kwargs.values()):
        is_mesh_axis = isinstance(argument, tuple) and argument and isinstance(argument[0], dist.DeviceMesh)
        group = argument[0].get_group(argument[1]) if is_mesh_axis else argument  # type: ignore[index]
        if isinstance(group, dist.ProcessGroup) and group is not background_group().handle:
            if on_host := host_groups().get(tuple(dist.get_process_group_ranks(group))):
                check_ranks(on_host)
            break
    return collective(*args, **kwargs)
