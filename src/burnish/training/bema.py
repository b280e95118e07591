"""`BEMACallback`: a bias-corrected exponential moving average of the weights (Block and Zhang, 2025)."""

from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState

from burnish.distributed import is_sharded
from burnish.utils import InputError, io, logger
from burnish.utils.modules import swap_weights, trainable_parameters

_KINDS = ("initial", "ema", "bema")
_FILE = "bema.safetensors"


class BEMACallback(TrainerCallback):
    """Saves EMA + alpha x (weights - initial weights) in `output_dir/bema` when training ends.

    From step `update_after` on, it is updated every `update_freq` steps. With age = `lag` + `multiplier` x step, alpha
    is age^-`bias_power`, and the EMA moves by age^-`ema_power` or at least `min_ema_multiplier`. Three fp32 copies of
    the trained weights are kept on `device`, and in every checkpoint.
    """

    def __init__(
        self, update_freq: int = 400, ema_power: float = 0.5, bias_power: float = 0.2, lag: int = 10,
        update_after: int = 0, multiplier: float = 1.0, min_ema_multiplier: float = 0.0, device: str = "cpu",
    ) -> None:  # fmt: skip
        if update_freq < 1 or min(lag, multiplier) < 0 or not lag + multiplier:
            raise InputError("BEMACallback needs an update_freq of at least 1, and a lag or a multiplier above 0.")
        self.update_freq, self.update_after, self.device = update_freq, update_after, device
        self.ema_power, self.bias_power, self.min_ema_multiplier = ema_power, bias_power, min_ema_multiplier
        self.lag, self.multiplier = lag, multiplier
        self._weights: dict[str, nn.Parameter] = {}  # Only the main process has any.
        self._tensors: dict[str, Tensor] = {}

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        weights = trainable_parameters(kwargs["model"])
        if any(map(is_sharded, weights.values())) or getattr(args, "fsdp", None):
            raise InputError("BEMACallback needs whole weights. Leave out fsdp and tp_size.")
        self._weights = weights if state.is_world_process_zero else {}
        self._start_from_weights(*_KINDS)
        if state.global_step and self._weights:
            if (path := _state_path(args, state)).is_file():
                self._tensors = load_file(path, self.device)
            else:
                logger.warning(f"There is no {path}, so BEMACallback starts again from the present weights.")

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        steps = state.global_step - self.update_after
        if steps == 0:
            self._start_from_weights("initial", "ema")
        elif steps > 0 and steps % self.update_freq == 0:
            self._update_bema_weights(state.global_step)

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._weights:
            with io.replacing_file(_state_path(args, state)) as staged:
                save_file(self._tensors, staged)

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._weights:
            folder = Path(args.output_dir, "bema")
            averaged = [(weight, self._tensors[f"bema/{name}"].to(weight)) for name, weight in self._weights.items()]
            with io.report_write_errors(str(folder)), swap_weights(averaged):
                for part in filter(None, (kwargs["model"], kwargs.get("processing_class"))):
                    part.save_pretrained(folder)

    def _start_from_weights(self, *kinds: str) -> None:
        for kind, (name, weight) in product(kinds, self._weights.items()):
            self._tensors[f"{kind}/{name}"] = weight.detach().to(self.device, torch.float32, copy=True).contiguous()

    def _update_bema_weights(self, step: int) -> None:
        age = self.lag + self.multiplier * step
        for name, weight in self._weights.items():
            initial, ema, bema = (self._tensors[f"{kind}/{name}"] for kind in _KINDS)
            current = weight.detach().to(ema)
            ema.lerp_(current, max(age**-self.ema_power, self.min_ema_multiplier))
            torch.add(ema, current - initial, alpha=age**-self.bias_power, out=bema)


def _state_path(args: Any, state: TrainerState) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}", _FILE)
