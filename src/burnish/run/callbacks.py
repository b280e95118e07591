"""Calling transformers' `TrainerCallback`s."""

from collections.abc import Iterable
from typing import Any

from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerControl

from burnish.core.errors import InputError


class Callbacks:
    def __init__(self, callbacks: Iterable[Any] | None, **context: Any) -> None:
        self.all: list[Any] = []
        self.control = TrainerControl()
        self.context = dict.fromkeys(("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")) | context
        for callback in callbacks or ():
            self.add(callback)

    def add(self, callback: Any) -> None:
        callback = callback() if isinstance(callback, type) else callback
        if not isinstance(callback, TrainerCallback):
            raise InputError(f"A callback must be a transformers.TrainerCallback, not {type(callback).__name__}.")
        self.all.append(callback)

    def remove(self, callback: Any) -> None:
        is_kind = isinstance(callback, type)
        self.all = [each for each in self.all if not (isinstance(each, callback) if is_kind else each is callback)]

    def emit(self, event: str, args: Any, state: Any, **values: Any) -> None:
        for callback in self.all:
            control = getattr(callback, event)(args, state, self.control, **self.context, **values)
            if control is not None and control is not self.control:
                vars(self.control).update(vars(control))

    def saved(self) -> dict[str, dict[str, Any]]:
        """What callbacks such as early stopping have counted."""
        stateful = (each for each in self.all if isinstance(each, ExportableState))
        return {type(each).__name__: each.state()["attributes"] for each in stateful}

    def restore(self, saved: dict[str, dict[str, Any]]) -> None:
        for callback in self.all:
            vars(callback).update(saved.get(type(callback).__name__, {}))
