"""fp32 master weights and gradients for a module that computes in a lower precision."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from itertools import compress
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from burnish.distributed import (
    Mesh,
    RankGroup,
    ShardedModel,
    TensorShard,
    run_on_main,
    to_local,
    world_group,
)
from burnish.kernels.devices import has_triton
from burnish.kernels.native.library import is_plain
from burnish.kernels.native.optimizer import Copies
from burnish.kernels.rounding import Rounding, select_rounding
from burnish.training.host_gradients import PIECE, HostGradientBuffer, HostGradients
from burnish.utils import InputError, first_line, logger, modules
from burnish.utils.modules import GradientBuffer, GradientBuffers
from burnish.utils.transfers import has_streams, pinned_like, to_device

Result = TypeVar("Result")


class MasterWeights:
    """Holds an fp32 master of every trained parameter. Outside `compute_precision`, the module keeps its own dtypes.

    With `on_host`, the masters, their gradients and the optimizer's state stay in host memory.
    """

    def __init__(self, net: nn.Module, dtype: torch.dtype, mesh: Mesh, buffers: GradientBuffers, on_host: bool) -> None:
        self.module, self.dtype, self.mesh, self._buffers = net, dtype, mesh, buffers
        self.parameters = modules.trainable_parameters(net)
        self.device = next(iter(self.parameters.values())).device
        self.master_device = torch.device("cpu") if on_host else self.device
        self.masters = {name: self._make_master(name) for name in self.parameters}
        self._in_compute_precision = False
        self._gradients: list[Tensor] = []
        self._gradient_buffers: dict[str, GradientBuffer] = {}
        # Weights that begin on bf16's grid would hide small updates if they were rounded to the nearest value.
        contiguous = {name: master for name, master in self.masters.items() if master.is_contiguous()}
        self._dithered = set(compress(contiguous, _are_on_grid(contiguous.values())))

    @cached_property
    def _host(self) -> HostGradients | None:
        """What carries gradients to masters in host memory, if the device can queue its copies."""
        is_contiguous = all(master.is_contiguous() for master in self.masters.values())
        is_apart = self.master_device != self.device
        return HostGradients(self.device) if is_apart and has_streams(self.device) and is_contiguous else None

    @property
    def gradients(self) -> list[Tensor]:
        """The masters' gradients. They are kept from step to step, because fresh memory is slow."""
        self._gradients = self._gradients or self._allocate_gradients()
        for master, gradient in zip(self.masters.values(), self._gradients, strict=True):
            master.grad = gradient  # A user's `optimizer.zero_grad()` may have taken it away.
        return self._gradients

    @contextmanager
    def compute_precision(self) -> Iterator[None]:
        """Cast the module to the compute dtype inside the block."""
        if self._in_compute_precision:
            yield
            return
        self._adopt_outside_changes()
        originals = {name: weight.data for name, weight in self.parameters.items()}
        frozen = (weight for weight in self.module.parameters() if not weight.requires_grad)
        uses_masters = self.dtype == torch.float32 and self.master_device == self.device
        try:
            self._in_compute_precision = True
            for name, weight in self.parameters.items():
                weight.grad = None
                if weight.dtype != self.dtype:
                    weight.data = self.masters[name] if uses_masters else self._rounded(name, self.dtype)
            with modules.cast_temporarily(frozen, self.dtype):
                yield
        finally:
            self._in_compute_precision = False
            for name, weight in self.parameters.items():
                weight.grad, weight.data = None, originals[name]
            self.copy_to_model()

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        """Put the masters themselves into the module inside the block, so that they can be saved."""
        if not self._in_compute_precision:
            self._adopt_outside_changes()
        masters = {id(weight): nn.Parameter(self.masters[name]) for name, weight in self.parameters.items()}
        with modules.replace_parameters(self.module, masters):
            yield

    def run_on_main(self, action: Callable[[], Result]) -> Result:
        """Run an export of the masters in the main process. All ranks call this together."""
        with self.full_precision():
            return run_on_main(action)

    @contextmanager
    def accumulate(self, expose_grads: bool = False) -> Iterator[None]:
        """Sum the gradients of the block's backward passes, over all ranks, into the masters' gradients.

        A gradient leaves `.grad` as soon as it is computed. With `expose_grads`, it stays until `collect_grads`.
        """
        gradients, host = self.gradients, self._host
        buffers = [HostGradientBuffer(total, host) if host else GradientBuffer(total) for total in gradients]
        pairs = list(zip(self.parameters.values(), buffers, strict=True))
        with host or nullcontext(), ExitStack() as stack:
            if expose_grads:
                self._gradient_buffers = dict(zip(self.parameters, buffers, strict=True))
                stack.callback(self._gradient_buffers.clear)
            else:
                stack.enter_context(self._buffers.offer(pairs if self.master_device == self.device else ()))
                for weight, buffer in pairs:
                    stack.enter_context(weight.register_post_accumulate_grad_hook(buffer.collect))
            yield
            for buffer in buffers:
                buffer.total()  # This zeroes the gradient of a weight that got none.
            self._all_reduce(self.mesh.peers, gradients)

    def collect_grads(self) -> None:
        """Move what a micro-batch left in `.grad` to the masters."""
        for name, buffer in self._gradient_buffers.items():
            buffer.collect(self.parameters[name])

    def grad_norm(self) -> Tensor:
        """Return the L2 norm of all gradients together, on the masters' device."""
        return _norm(self.gradients)

    def as_shard(self, name: str, values: Tensor) -> TensorShard:
        """Wrap `values` as this rank's shard of parameter `name`."""
        return TensorShard.of(values, self.parameters[name])

    def check_trainable_unchanged(self) -> None:
        """Refuse a module whose trainable parameters are no longer those that have masters."""
        if modules.trainable_parameters(self.module).keys() != self.parameters.keys():
            raise InputError("Weights were frozen or unfrozen after the trainer was made. Do that before making it.")

    def copy_to_model(self) -> None:
        """Round the masters into the module's weights."""
        self._round((name, weight.data, self.masters[name]) for name, weight in self._copies().items())

    def bf16_copies(self) -> Copies | None:
        """Return the weights that `copy_to_model` writes, if the optimizer's kernel in C can write them all instead."""
        copies = self._copies()
        if not all(is_plain(p) and p.dtype == torch.bfloat16 and p.is_contiguous() for p in copies.values()):
            return None
        return {id(self.masters[name]): (weight.data, name in self._dithered) for name, weight in copies.items()}

    def free_gradients(self) -> None:
        """Release the gradients' memory."""
        self._gradients = []
        for master in self.masters.values():
            master.grad = None

    def _allocate_gradients(self) -> list[Tensor]:
        if self._host is not None:
            try:
                return pinned_like(list(self.masters.values()))
            except RuntimeError as error:  # Some systems allow little pinned memory.
                logger.warning(f"The host's gradients cannot be pinned, so copies will be slower: {first_line(error)}")
        return list(map(torch.empty_like, self.masters.values()))

    def _all_reduce(self, ranks: RankGroup, gradients: list[Tensor]) -> None:
        if self._host is None:
            ranks.all_reduce(gradients)
        else:
            self._host.all_reduce(ranks, gradients)

    def _make_master(self, name: str) -> Tensor:
        return self.parameters[name].detach().to(self.master_device).float()

    def _copies(self) -> dict[str, nn.Parameter]:
        """Return the module's trained weights that are not their own masters."""
        master_kind = (torch.float32, self.master_device)
        return {name: p for name, p in self.parameters.items() if (p.dtype, p.device) != master_kind}

    def _rounded(self, name: str, dtype: torch.dtype) -> Tensor:
        return self.round_into(name, torch.empty_like(self.parameters[name], dtype=dtype))

    def round_into(self, name: str, target: Tensor, master: Tensor | None = None) -> Tensor:
        """Round the master of parameter `name`, or other fp32 values in the same way, into `target`."""
        self._round([(name, target, self.masters[name] if master is None else master)])
        return target

    def _round(self, work: Iterable[tuple[str, Tensor, Tensor]]) -> None:
        """Round each (parameter's name, target, fp32 source), with one call for all of a kind."""
        by_kind: dict[tuple[torch.device, torch.dtype, bool], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, target, source in work:
            dithers = target.dtype == torch.bfloat16 and name in self._dithered
            is_flat = target.is_contiguous() and source.is_contiguous()
            if is_flat and target.device == source.device:
                by_kind[target.device, target.dtype, dithers].append((target, source))
            elif is_flat:  # The device rounds much faster than the host.
                for out, piece in zip(target.view(-1).split(PIECE), source.view(-1).split(PIECE), strict=True):
                    _rounding(out.device, dithers)([out], [to_device(piece, out.device)])
            elif dithers:
                target.copy_(self.round_into(name, target.new_empty(target.shape), source.contiguous()))
            else:
                target.copy_(source)
        for (device, _, dithers), pairs in by_kind.items():
            _rounding(device, dithers)(*zip(*pairs, strict=True))

    def _adopt_outside_changes(self) -> None:
        """The user may have loaded other weights into the model since the masters were made."""
        copies = self._copies()
        are_unchanged = _are_equal((self._rounded(name, weight.dtype), weight) for name, weight in copies.items())
        changed = {name for name, is_unchanged in zip(copies, are_unchanged, strict=True) if not is_unchanged}
        for name, weight in self.parameters.items():
            if name in changed or name not in copies:
                self.masters[name].data = weight.data.to(self.master_device).float()


class ShardedMasterWeights(MasterWeights):
    """Masters for this rank's shards under FSDP or tensor parallelism. The module stays in the compute dtype."""

    def __init__(self, sharded: ShardedModel, dtype: torch.dtype, on_host: bool) -> None:
        sharded.reshard()
        self._sharded = sharded
        super().__init__(sharded.model, dtype, sharded.mesh, GradientBuffers(), on_host or sharded.mesh.offloads)
        self.device = sharded.device
        self.copy_to_model()

    @contextmanager
    def compute_precision(self) -> Iterator[None]:
        yield
        self._sharded.reshard()

    def run_on_main(self, action: Callable[[], Result]) -> Result:
        return self._sharded.run_on_main(self.masters, action)

    @contextmanager
    def accumulate(self, expose_grads: bool = False) -> Iterator[None]:
        torch._foreach_zero_(self.gradients)
        with self._host or nullcontext():
            yield
            self._all_reduce(self.mesh.replicas, self.gradients)
            if self.mesh.tensor.size > 1:
                self._reduce_replicated(self.mesh.tensor)

    def collect_grads(self) -> None:
        for weight, total in zip(self.parameters.values(), self.gradients, strict=True):
            if weight.grad is None:
                continue
            gradient, weight.grad = to_local(weight.grad), None
            alpha = self.mesh.shards.size  # FSDP leaves the mean over its ranks, and we need the sum.
            if self._host is None or gradient.is_cpu:
                total.add_(gradient.to(total.device), alpha=alpha)
            else:
                self._host.add(total, gradient, alpha)

    def grad_norm(self) -> Tensor:
        by_replicas = defaultdict(list)
        for weight, gradient in zip(self.parameters.values(), self.gradients, strict=True):
            by_replicas[world_group().size // math.prod(_split_axes(weight).values())].append(gradient)
        squares = [_norm(gradients).square() / replicas for replicas, gradients in by_replicas.items()]
        return world_group().all_sum(torch.stack(squares).sum()).sqrt()

    def bf16_copies(self) -> None:
        return None

    def copy_to_model(self) -> None:
        self._sharded.reshard()
        self._round((name, to_local(weight), self.masters[name]) for name, weight in self.parameters.items())

    def _reduce_replicated(self, ranks: RankGroup) -> None:
        """Partial gradients must be summed. The others are averaged, or rounding would let the copies drift apart."""
        pairs = zip(self.parameters.items(), self.gradients, strict=True)
        replicated = {name: gradient for (name, weight), gradient in pairs if "tensor" not in _split_axes(weight)}
        if whole := [gradient for name, gradient in replicated.items() if name not in self._sharded.partial]:
            torch._foreach_div_(whole, ranks.size)
        self._all_reduce(ranks, list(replicated.values()))

    def _make_master(self, name: str) -> Tensor:
        return self._sharded.masters.pop(name).to(self.master_device)


def _rounding(device: torch.device, dithers: bool) -> Rounding:
    return select_rounding(device) if dithers else torch._foreach_copy_  # type: ignore[return-value]


def _are_on_grid(masters: Collection[Tensor]) -> list[bool]:
    """Return whether bf16 holds each master exactly. On a CPU, that takes one pass and no fresh memory."""
    if not all(map(is_plain, masters)):
        return _are_equal((master.bfloat16().float(), master) for master in masters)
    return [not np.bitwise_or.reduce(master.numpy().view(np.uint32), axis=None) & 0xFFFF for master in masters]


def _are_equal(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[bool]:
    """Compare each pair, and wait for the device once."""
    results = [torch.tensor(torch.equal(a, b)) if a.is_cpu else (a == b).all() for a, b in pairs]
    return torch.stack(results).tolist() if results else []


def _norm(gradients: list[Tensor]) -> Tensor:
    """Return the L2 norm of all values together."""
    if not gradients[0].is_cpu or has_triton(gradients[0].device):
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    # On a CPU, `norm` runs on one thread and loses digits over millions of values.
    chunks = (chunk for gradient in gradients for chunk in gradient.reshape(-1).split(1 << 20))
    return torch.tensor(sum(torch.dot(chunk, chunk).item() for chunk in chunks), dtype=torch.float64).sqrt()


def _split_axes(weight: Tensor) -> dict[str, int]:
    """The size of every mesh axis along which a DTensor is split."""
    mesh, placements = getattr(weight, "device_mesh", None), getattr(weight, "placements", ())
    if mesh is None:
        return {}
    return {mesh.mesh_dim_names[axis]: mesh.size(axis) for axis, kind in enumerate(placements) if hasattr(kind, "dim")}
