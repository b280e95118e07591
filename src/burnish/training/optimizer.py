"""One optimizer step: gradient accumulation, loss scaling, clipping, the learning rate and the update."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from burnish.config.training import TrainingConfig
from burnish.distributed import Mesh, TensorShard, world_group
from burnish.distributed.failures import check_ranks
from burnish.kernels.devices import has_triton
from burnish.kernels.native import optimizer as native
from burnish.training import optimizer_state
from burnish.training.events import StepEvents
from burnish.training.master_weights import MasterWeights
from burnish.training.metrics import MetricAccumulator
from burnish.utils import InputError, RunError, logger
from burnish.utils.modules import override_attributes
from burnish.utils.seeds import derive_seed, seed_torch
from burnish.utils.terms import MAX, Backward, Batch, DivergenceError, Example, Step, TrainingMethod, metric
from burnish.utils.transfers import to_device

_STEPS_TO_DOUBLE_SCALE = 2000
_MAX_SKIPPED_STEPS = 3
_MAX_WEIGHT = math.sqrt(torch.finfo(torch.float32).max)  # The product of two larger ones is not finite.
_ADVICE_ON_DIVERGENCE = "Try a lower learning_rate or bf16=False, or other weights."
# Entries of a default optimizer's state that are constant or follow from the step, and so are not saved.
_UNSAVED_STATE = ("step", "qmap", "RMS")
QueueUpdate = Callable[[Tensor, list[Tensor]], None]  # It gets the gradient's norm and the parts of the loss.


@dataclass
class Counters:
    """Checkpoints store these under their field names."""

    updates: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float = 2.0**16  # used under fp16 only
    steps_at_scale: int = 0


class MixedPrecisionOptimizer:
    """Steps a torch optimizer that was built on the model's parameters, but on their fp32 masters."""

    def __init__(
        self, optimizer: Optimizer, scheduler: LRScheduler, weights: MasterWeights, args: TrainingConfig, custom: bool
    ) -> None:
        self.optimizer, self.scheduler, self.weights, self._args = optimizer, scheduler, weights, args
        self._is_custom = custom
        self.kind = type(optimizer).__name__ if custom else args.optimizer_kind
        self.counters = Counters()
        self.started_updates = 0
        self.before_update: Callable[[], None] | None = None  # It waits for whatever still reads the state.
        self.learning_rate = 0.0  # of the last step
        self._scheduler_step = getattr(scheduler, "last_epoch", 0)
        self._initial_groups = optimizer_state.group_values(optimizer)
        self._last_applied: tuple[Step, int] | None = None

    @contextmanager
    def bind_to_masters(self) -> Iterator[None]:
        """Put the masters in place of the optimizer's parameters inside the block."""
        self._rebind(self.weights.parameters, self.weights.masters)
        try:
            if self._is_custom and self.optimizer.state:  # Loading casts the state to the masters' dtype and device.
                self.optimizer.load_state_dict(self.optimizer.state_dict())
            if self.weights.device.type != "cpu":  # A card that is too small should fail where a step can be retried.
                self._allocate_state()
            yield
        finally:
            self._rebind(self.weights.masters, self.weights.parameters)
            self.weights.free_gradients()
            if not self._is_custom:  # Saving the model needs the memory, and the next run starts afresh.
                self.optimizer.state.clear()

    def step(
        self,
        method: TrainingMethod[Example, Batch],
        step: Step[Batch],
        index: int,
        events: StepEvents,
        is_watched: bool,
    ) -> dict[str, float] | None:
        """Take step number `index` and return its metrics, or skip it and return None if it is not finite.

        `is_watched` says whether a callback gets the gradient before the update.
        """
        counters, started = self.counters, self.started_updates
        uses_scaling = self.weights.dtype == torch.float16
        on_device = not is_watched and self._can_decide_on_device(method, step)
        while True:
            scale = counters.loss_scale if uses_scaling else 1.0
            queue_update = partial(self._queue_update, index, scale, events) if on_device else None
            metrics, norm = self._accumulate(method, step, index, scale, events, queue_update)
            if not (is_finite := math.isfinite(norm + metrics["loss"])):
                self.started_updates = started  # The device has left out an update that was queued.
            if math.isfinite(norm) or scale <= 1 or not math.isfinite(metrics["loss"]):
                break
            # The gradient overflowed. Unlike GradScaler, repeat the step, so that no examples are lost.
            counters.loss_scale, counters.steps_at_scale = scale / 2, 0
        if not on_device:
            self._prepare_update(index, events)
        if not is_finite:
            self._skip(index, "gradient" if math.isfinite(metrics["loss"]) else "loss")
            return None
        if not on_device:
            self._update(method, norm, scale, events)
        method.after_optimizer_step()
        self._last_applied = (step, index)
        counters.updates += 1
        counters.skipped_in_a_row = 0
        if uses_scaling:
            counters.steps_at_scale += 1
        if counters.steps_at_scale == _STEPS_TO_DOUBLE_SCALE:
            counters.loss_scale, counters.steps_at_scale = scale * 2, 0
        if counters.updates == 1 and self._args.save_strategy != "no" and not self._args.save_only_model:
            self.state_dict()  # State that cannot be saved is refused now, and not at the first checkpoint.
        return metrics | {"grad_norm": norm}

    def check_not_diverged(self, method: TrainingMethod[Example, Batch], steps: int) -> None:
        """Raise if the weights after so many `steps` are not worth saving. All ranks must call this together."""
        limit = min(torch.finfo(self.weights.dtype).max, _MAX_WEIGHT)
        extremes = [value for master in self.weights.masters.values() if master.numel() for value in master.aminmax()]
        is_finite = not extremes or bool((torch.stack(extremes).abs() <= limit).all())
        problem = "its weights overflow or are not finite" if world_group().all_reduce_max(not is_finite)[0] else ""
        if not problem and self.counters.skipped_in_a_row and self._last_applied is not None:
            # If a step that once was finite no longer is, the fault is in the weights and not in the skipped rows.
            method.set_train_mode()
            metrics, norm = self._accumulate(method, *self._last_applied, scale=1.0)
            problem = "" if math.isfinite(norm + metrics["loss"]) else "its loss or gradient is no longer finite"
        if problem:
            raise DivergenceError(f"The run has diverged: after step {steps}, {problem}. {_ADVICE_ON_DIVERGENCE}")

    def state_dict(self) -> dict[str, object]:
        """Return the optimizer's entries in `checkpoint.json`."""
        record: dict[str, object] = {"optimizer": asdict(self.counters)}
        if self._is_custom:
            groups = zip(optimizer_state.group_values(self.optimizer), self._initial_groups, strict=True)
            record["optimizer_groups"] = [dict(now.items() - initial.items()) for now, initial in groups]
            record["optimizer_state"] = optimizer_state.describe_state(self.optimizer, self.weights.masters)
        return record

    def load_state_dict(self, record: Mapping[str, Any]) -> None:
        """Restore those entries, and create the tensors that the checkpoint then fills."""
        self.counters = Counters(**record["optimizer"])
        if not self._is_custom:
            optimizer_state.allocate_default_state(self.optimizer, self.counters.updates)
            return
        optimizer_state.allocate_state(self.optimizer, self.weights.masters, record["optimizer_state"])
        for group, saved in zip(self.optimizer.param_groups, record["optimizer_groups"], strict=False):
            group.update(saved)

    def state_tensors(self) -> dict[str, TensorShard]:
        """Return the tensors of the optimizer's state by their names in a checkpoint."""
        self._allocate_state()
        tensors = {}
        for name, master in self.weights.masters.items():
            for key, value in self.optimizer.state.get(master, {}).items():
                if isinstance(value, Tensor) and (self._is_custom or not key.startswith(_UNSAVED_STATE)):
                    tensors[f"{key}/{name}"] = self.weights.as_shard(name, value) if value.ndim else TensorShard(value)
        return tensors

    def _allocate_state(self) -> None:
        """As in torch, a CPU gets the moments with its first update, so that the first step begins sooner."""
        if not self._is_custom and not any(self.optimizer.state.values()):
            optimizer_state.allocate_default_state(self.optimizer, self.counters.updates)

    def _accumulate(
        self, method: TrainingMethod[Example, Batch], step: Step[Batch], index: int, scale: float,
        events: StepEvents | None = None, queue_update: QueueUpdate | None = None,
    ) -> tuple[dict[str, float], float]:  # fmt: skip
        """Compute the gradient of step number `index`, and return the step's metrics and the gradient's norm."""
        dropout_seed = partial(derive_seed, self._args.seed, "dropout", index)
        with self._lend_to_overrides() if step.exposes_grads else nullcontext():
            metrics = accumulate_gradients(method, self.weights, step, scale, dropout_seed, events, queue_update)
        return metrics, metrics.pop("grad_norm") / scale

    @contextmanager
    def _lend_to_overrides(self) -> Iterator[None]:
        """An override of `training_step` expects the optimizer to hold the parameters whose `.grad` it sees."""
        self._rebind(self.weights.masters, self.weights.parameters)
        try:
            with self.optimizer.register_step_pre_hook(_refuse_step):
                yield
        finally:
            self._rebind(self.weights.parameters, self.weights.masters)

    def _rebind(self, old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> None:
        replacements, state = {id(weight): new[name] for name, weight in old.items()}, self.optimizer.state
        for group in self.optimizer.param_groups:
            group["params"][:] = [replacements.get(id(weight), weight) for weight in group["params"]]
        for weight in [weight for weight in state if id(weight) in replacements]:
            state[replacements[id(weight)]] = state.pop(weight)

    def _can_decide_on_device(self, method: TrainingMethod, step: Step) -> bool:
        """Return whether the update can be queued before the host knows the norm, which keeps a GPU busy."""
        is_fused = not self._is_custom and self.optimizer.defaults.get("fused")
        needs_host = _has_hook(method) or step.exposes_grads or world_group().size > 1
        return bool(is_fused) and has_triton(self.weights.master_device) and not needs_host

    def _prepare_update(self, index: int, events: StepEvents) -> None:
        events.after_batches(1, 1)  # This rank may have had none.
        self._allocate_state()
        if self.before_update is not None:
            self.before_update()
        self.advance_scheduler(index)
        self.learning_rate = float(self.optimizer.param_groups[0]["lr"])

    def _queue_update(self, index: int, scale: float, events: StepEvents, norm: Tensor, losses: list[Tensor]) -> None:
        """Update as GradScaler does: the fused kernel divides the gradient, or skips a step that is not finite."""
        self._prepare_update(index, events)
        divisor = None if scale == 1 else torch.full_like(norm, scale)
        if self._args.max_grad_norm:
            divisor = ((norm + 1e-6 * scale) / self._args.max_grad_norm).clamp(min=scale)
        found_inf = torch.stack([norm, *losses]).isfinite().all().logical_not().float()
        self.started_updates += 1
        with override_attributes([self.optimizer], grad_scale=divisor, found_inf=found_inf):
            self.optimizer.step()
        self.weights.copy_to_model()

    def _update(self, method: TrainingMethod[Example, Batch], norm: float, scale: float, events: StepEvents) -> None:
        max_norm = self._args.max_grad_norm or math.inf
        factor = min(max_norm / (norm + 1e-6), 1.0) / scale
        gradients = self.weights.gradients
        if factor != 1 and (events.shows_gradients or _has_hook(method) or not self._is_native()):
            torch._foreach_mul_(gradients, factor)
            factor = 1.0
        events.with_gradients("on_pre_optimizer_step")
        self.started_updates += 1
        method.before_optimizer_step(dict(zip(self.weights.masters, gradients, strict=True)))
        copies = None
        if self._is_native():
            copies = self.weights.bf16_copies()
            native.adamw_step(self.optimizer, factor, copies or {})
        else:
            self.optimizer.step()
        if copies is None:
            self.weights.copy_to_model()

    def _is_native(self) -> bool:
        """Return whether the update can be one pass of the kernel in C."""
        is_allowed = not self._is_custom and "kernels" not in getattr(self._args, "disabled_fast_paths", ())
        return is_allowed and native.suits(self.optimizer)

    def advance_scheduler(self, step: int) -> None:
        """The learning rate is a function of the step, so a resumed run replays the schedule instead of loading it."""
        if isinstance(self.scheduler, LambdaLR):  # This one can jump.
            self._scheduler_step = self.scheduler.last_epoch = step - 1
        elif self._scheduler_step > step:
            raise InputError(f"The scheduler is at step {self._scheduler_step}, but the run at {step}. Make a new one.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # torch expects an update before every call.
            for _ in range(self._scheduler_step, step):
                self.scheduler.step()
        self._scheduler_step = step

    def _skip(self, index: int, culprit: str) -> None:
        self.counters.skipped_in_a_row += 1
        if self.counters.skipped_in_a_row == _MAX_SKIPPED_STEPS:
            problem = f"The {culprit} was not finite in {_MAX_SKIPPED_STEPS} steps in a row, up to step {index + 1}"
            raise DivergenceError(f"{problem}. None was applied. {_ADVICE_ON_DIVERGENCE}")
        logger.warning(f"Step {index + 1} is skipped: its {culprit} is not finite.")


def accumulate_gradients(
    method: TrainingMethod, weights: MasterWeights, step: Step, loss_scale: float, dropout_seed: Callable[[int], int],
    events: StepEvents | None = None, queue_update: QueueUpdate | None = None,
) -> dict[str, float]:  # fmt: skip
    """Leave the gradient of the step's loss, times `loss_scale`, on the masters. Return its norm and the metrics.

    They come to the host in one read, before which `queue_update` is called.
    """
    accumulator, mesh = MetricAccumulator(), weights.mesh
    accumulator.add_step(step)
    with weights.accumulate(step.exposes_grads):
        for number, batch in enumerate(step.batches):
            seed_torch(dropout_seed(number * mesh.peers.size + mesh.peers.rank), weights.device)
            is_real = number < len(step.batches) - step.dummy_batches
            # Under context parallelism, every rank that holds a part of a sequence computes its whole loss.
            weight = loss_scale / mesh.context.size if is_real else 0.0
            terms = method.run_batch(batch, Backward(step.counts, weight))
            weights.collect_grads()
            if is_real:
                accumulator.add_terms(terms)
            del terms  # They hold parts of the graph that backward did not free.
            if events is not None:
                events.after_batches(number + 1, len(step.batches))
        check_ranks_after_passes(mesh)
    norm = to_device(weights.grad_norm().float(), weights.device)
    accumulator.add_terms({"grad_norm": metric(norm, per=MAX)})  # It is the same on all ranks.
    means = accumulator.all_reduce(mesh, queue_update and partial(queue_update, norm, accumulator.loss_parts())).means()
    return {"grad_norm": means.pop("grad_norm")} | method.derive_metrics(means)


def check_ranks_after_passes(mesh: Mesh) -> None:
    """Raise if another rank has failed in its micro-batches, unless this one's may still wait for it on the device."""
    if mesh.devices is None and mesh.context.size == 1:
        check_ranks()


def _has_hook(method: TrainingMethod) -> bool:
    return type(method).before_optimizer_step is not TrainingMethod.before_optimizer_step


def _refuse_step(*arguments: object) -> None:
    raise RunError("training_step cannot call optimizer.step(). The trainer does that after the last micro-batch.")
