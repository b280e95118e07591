"""`sync_ref_model`: a reference that follows the policy as a moving average (TR-DPO, Gorbatovski et al., 2024)."""

from typing import Any, TypeVar

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState

from burnish.config.language_model import LanguageModelConfig
from burnish.distributed import TensorShard, to_local
from burnish.models import Reference, ReferenceModule
from burnish.trainers import compat
from burnish.trainers.base import Example
from burnish.trainers.model_trainer import ModelTrainer, Scores
from burnish.training.master_weights import MasterWeights
from burnish.utils import InputError

Config = TypeVar("Config", bound=LanguageModelConfig)


class MovingAverage:
    """A reference's weights in fp32, because a small move would vanish in the compute precision."""

    def __init__(self, reference: Reference, policy: MasterWeights) -> None:
        runner = reference.model.runner
        runner.sharded.reshard()
        if not reference.is_policy:
            _check_same_weights(policy.module, runner.model)
        self._reference, self._policy = reference, policy
        self._sources = dict(policy.module.named_parameters())
        self._swapped = {id(weight): values for weight, values in reference.swapped_weights}
        self._parameters = {name: weight for name, weight in runner.model.named_parameters() if self._copies(weight)}
        self._upcast = {
            name: self._copies(weight)[0].to(policy.master_device, torch.float32)
            for name, weight in self._parameters.items()
            if all(values.dtype != torch.float32 for values in self._copies(weight))
        }

    def shards(self) -> dict[str, TensorShard]:
        """Return this rank's part of every fp32 weight."""
        shards = {}
        for name, weight in self._parameters.items():
            own = (values for values in self._copies(weight) if values.dtype == torch.float32)
            values = next(own, self._upcast.get(name, weight))
            shards[name] = TensorShard.of(values, weight)
        return shards

    def update(self, alpha: float) -> None:
        """Move the share `alpha` of the way to the policy."""
        for name, shard in self.shards().items():
            source = self._policy.masters.get(name, self._sources[name])
            shard.values.lerp_(to_local(source).to(shard.values), alpha)
        self.copy_to_reference()

    def copy_to_reference(self) -> None:
        """Round as the policy's weights are rounded, so that an `alpha` of 1 makes the two equal."""
        self._reference.model.runner.sharded.reshard()
        for name, shard in self.shards().items():
            for values in self._copies(self._parameters[name]):
                if values.dtype != torch.float32:
                    self._policy.round_into(name, values, shard.values)

    def _copies(self, weight: nn.Parameter) -> list[Tensor]:
        """Return where the reference holds a weight. FSDP may move a shard, so these cannot be kept."""
        own = [] if self._reference.is_policy else [to_local(weight)]
        return own + ([self._swapped[id(weight)]] if id(weight) in self._swapped else [])


class SyncRefModelCallback(TrainerCallback):
    """Moves `ref_model` toward the trained model every `ref_model_sync_steps`, by `ref_model_mixup_alpha`."""

    _average: MovingAverage | None = None  # A trainer sets it if `ref_model` is its own reference.

    def __init__(self, ref_model: nn.Module | None, accelerator: object = None) -> None:
        self.ref_model, self.accelerator = ref_model, accelerator

    @staticmethod
    def sync_target_model(model: nn.Module, target_model: nn.Module, alpha: float) -> None:
        """Set every weight of `target_model` to (1 - alpha) times itself plus alpha times that of `model`."""
        if isinstance(target_model, ReferenceModule):  # The trainer would go on with what the old reference scored.
            raise InputError("To move a trainer's reference, set sync_ref_model or give the trainer this callback.")
        _check_same_weights(model, target_model)
        for target, source in zip(target_model.parameters(), model.parameters(), strict=True):
            target.detach().lerp_(TensorShard(to_local(source), source).full_tensor().to(target), alpha)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.ref_model is None or state.global_step % args.ref_model_sync_steps:
            return
        if self._average is None:
            self.sync_target_model(kwargs["model"], self.ref_model, args.ref_model_mixup_alpha)
        else:
            self._average.update(args.ref_model_mixup_alpha)


class SyncingTrainer(ModelTrainer[Config, Example, Scores]):
    """Moves the reference if `sync_ref_model` or a `SyncRefModelCallback` asks for that, and checkpoints it then."""

    _average: MovingAverage | None = None

    def setup_data(self) -> None:
        if self.args.sync_ref_model and (self._peft_config is not None or isinstance(self._model_source, PeftModel)):
            raise _adapter_error()
        super().setup_data()

    def setup_training(self) -> None:
        super().setup_training()
        self._prepare_syncing()

    def _check_ready(self) -> None:
        super()._check_ready()
        self._prepare_syncing()  # A callback may have been added since.

    def _prepare_syncing(self) -> None:
        reference = self._reference
        own = (getattr(self, "ref_model", None), reference and reference.model.runner.model)
        callbacks = [each for each in self.callback_handler.callbacks if isinstance(each, SyncRefModelCallback)]
        callbacks = [each for each in callbacks if each.ref_model is not None and each.ref_model in own]
        if self._average is None and (callbacks or self.args.sync_ref_model):
            if isinstance(self.model, PeftModel):
                raise _adapter_error()
            if reference is None or getattr(self.args, "precompute_ref_log_probs", False):
                raise InputError("The reference cannot be synced, because this trainer does not go on using one.")
            self._average = MovingAverage(reference, self._weights)
        for callback in callbacks:
            if compat.is_overridden(callback, "sync_target_model"):
                raise InputError("The trainer syncs its own reference, and so would not call your sync_target_model.")
            callback._average = self._average

    def after_optimizer_step(self) -> None:
        args = self.args
        if self._average and args.sync_ref_model and (self.state.global_step + 1) % args.ref_model_sync_steps == 0:
            self._average.update(args.ref_model_mixup_alpha)
        super().after_optimizer_step()

    def checkpoint_shards(self) -> dict[str, TensorShard]:
        shards = {} if self._average is None else self._average.shards()
        return super().checkpoint_shards() | {f"sync_ref_model/{name}": shard for name, shard in shards.items()}

    def after_loading(self) -> None:
        if self._average is not None:
            self._average.copy_to_reference()

    def _other_weights(self) -> list[Tensor]:
        held = self._reference.extra_weights() if self._reference and self.args.sync_ref_model else []
        upcast = [torch.empty(weight.shape, device="meta") for weight in held if weight.dtype != torch.float32]
        return super()._other_weights() + upcast


def _adapter_error() -> InputError:
    problem = "sync_ref_model averages whole weights, so it does not work with an adapter, as in TRL"
    return InputError(f"{problem}. Train the full model, or leave the reference fixed.")


def _check_same_weights(model: nn.Module, reference: nn.Module) -> None:
    ours, theirs = ({name: weight.shape for name, weight in net.named_parameters()} for net in (model, reference))
    if different := ours.items() ^ theirs.items():
        raise InputError(f"A synced reference needs the model's own architecture, but {min(different)[0]} differs.")
