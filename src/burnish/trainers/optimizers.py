"""The methods with which a trainer makes its optimizer and scheduler, under transformers' names."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from burnish.config.training import TrainingConfig
from burnish.training import optimizer_state
from burnish.training.master_weights import MasterWeights
from burnish.training.optimizer import MixedPrecisionOptimizer
from burnish.training.optimizer_setup import (
    check_custom_optimizer,
    default_optimizer,
    default_scheduler,
    parameter_groups,
)
from burnish.utils import InputError

Optimizers = tuple[Optimizer | None, LRScheduler | None]
OptimizerClass = tuple[Callable[..., Any], dict[str, Any]]


class OptimizerMixin:
    """Makes a trainer's optimizer and scheduler, in methods that a subclass can override."""

    args: TrainingConfig
    optimizer: Optimizer | None
    lr_scheduler: LRScheduler | None
    optimizer_cls_and_kwargs: OptimizerClass | None = None
    _weights: MasterWeights
    _default_optimizer: Optimizer | None = None
    _created: Sequence[object] = ()  # the optimizer and scheduler that the last run made for itself

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        """Set `self.optimizer` if it is None, and return it. The trainer points it at the fp32 master weights."""
        if self.optimizer is None:
            model = self._weights.module if model is None else model
            decayed = set(self.get_decay_parameter_names(model))
            groups = parameter_groups(model, decayed, self.args.weight_decay)
            if self.optimizer_cls_and_kwargs is not None:
                make, options = self.optimizer_cls_and_kwargs
                # As in transformers, a class that is no optimizer is a factory, which groups the parameters itself.
                is_factory = isinstance(make, type) and not issubclass(make, Optimizer)
                self.optimizer = make()(model, **options) if is_factory else make(groups, **options)
            else:
                groups, device = self._with_own_rates(groups), self._weights.master_device
                self.optimizer = default_optimizer(groups, model, self.args, device)
                self._default_optimizer = self.optimizer if optimizer_state.has_default_state(self.args) else None
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> LRScheduler:
        """Set `self.lr_scheduler` if it is None, and return it."""
        if self.lr_scheduler is None:
            optimizer = optimizer or self.optimizer or self.create_optimizer()
            self.lr_scheduler = default_scheduler(optimizer, self.args, num_training_steps)
        return self.lr_scheduler

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        """Set both. An override of either may return its result or assign it."""
        self.optimizer = self.create_optimizer() or self.optimizer
        scheduler = self.create_scheduler(num_training_steps=num_training_steps, optimizer=self.optimizer)
        self.lr_scheduler = scheduler or self.lr_scheduler

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """Return the names of the parameters that weight decay applies to: the matrices."""
        return [name for name, weight in model.named_parameters() if weight.ndim >= 2]

    def get_num_trainable_parameters(self) -> int:
        """Return how many values are trained."""
        return sum(weight.numel() for weight in self._weights.parameters.values())

    def get_learning_rates(self) -> list[float]:
        """Return the current learning rate of each of the optimizer's groups."""
        return [group["lr"] for group in self._parameter_groups()]

    def get_optimizer_group(self, param: Tensor | None = None) -> object:
        """Return the optimizer's group that holds a parameter of the model, or else the parameters of all groups."""
        weights = self._weights  # In a run, the optimizer holds the masters in their place.
        wanted = {id(param), *(id(weights.masters[name]) for name, held in weights.parameters.items() if held is param)}
        found = (group for group in self._parameter_groups() if wanted & set(map(id, group["params"])))
        return next(found, [group["params"] for group in self._parameter_groups()])

    def _with_own_rates(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the default optimizer's groups, split where some parameters have another learning rate."""
        return groups

    def _parameter_groups(self) -> list[dict[str, Any]]:
        if self.optimizer is None:
            raise InputError("There is no optimizer yet. train() and create_optimizer() make it.")
        return self.optimizer.param_groups

    def _make_optimizer(self, total_steps: int) -> MixedPrecisionOptimizer:
        # Every run starts afresh, unless the user supplied the optimizer or the scheduler.
        self.optimizer = None if self.optimizer in self._created else self.optimizer
        self.lr_scheduler = None if self.lr_scheduler in self._created else self.lr_scheduler
        supplied = (self.optimizer, self.lr_scheduler)
        self._created, self._default_optimizer = [], self._default_optimizer if self.optimizer else None
        self.create_optimizer_and_scheduler(num_training_steps=total_steps)
        self._created = [made for made in (self.optimizer, self.lr_scheduler) if made not in supplied]
        is_custom = self.optimizer is not self._default_optimizer
        check_custom_optimizer(self.optimizer, self.lr_scheduler, self._weights)
        if self.optimizer is None or self.lr_scheduler is None:
            raise InputError("create_scheduler must return a scheduler, or set self.lr_scheduler.")
        return MixedPrecisionOptimizer(self.optimizer, self.lr_scheduler, self._weights, self.args, is_custom)
