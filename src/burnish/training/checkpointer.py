"""What a checkpoint holds of the loop, and how it is put back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.config.training import TrainingConfig
from burnish.distributed.sharding import TensorShard
from burnish.distributed.world import run_on_main, run_on_main_with_peers
from burnish.training.callbacks import Journal
from burnish.training.checkpoint import WEIGHTS, Checkpoint, compare_runs, prune, write_checkpoint
from burnish.training.master_weights import MasterWeights
from burnish.training.metrics import Average
from burnish.training.optimizer import Counters, Optimizer
from burnish.utils.errors import InputError, suggest
from burnish.utils.fingerprint import fingerprint
from burnish.utils.hardware import dtype_name
from burnish.utils.logging import get_logger, plural
from burnish.utils.terms import Method

logger = get_logger(__name__)


class Saver:
    def __init__(
        self,
        method: Method[Any, Any],
        weights: MasterWeights,
        optimizer: Optimizer,
        args: TrainingConfig,
        rows: Sequence[Any],
        journal: Journal,
        averages: dict[str, Average],
    ) -> None:
        self._method, self._weights, self._optimizer, self._args = method, weights, optimizer, args
        self._rows, self._journal, self._state, self._averages = rows, journal, journal.state, averages
        self._folder = Path(args.output_dir)
        self.on_saved: Callable[[Path], None] = lambda path: None  # on the first rank
        self.keeps_best = args.load_best_model_at_end or args.save_strategy == "best"

    def save(self) -> None:
        state = self._state
        path = self._folder / f"checkpoint-{state.global_step}"
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)
        record = {
            "step": state.global_step,
            "optimizer": asdict(self._optimizer.counters),
            "averages": {name: each.sums for name, each in self._averages.items()},
            **self._journal.saved(),
        }
        parts, export = self._tensors(), partial(self._method.export, exact=True)

        def write(gather: Callable[[str], Tensor]) -> None:
            def whole(name: str) -> Tensor:
                return parts[name].full_tensor() if parts[name].like is None else gather(name)

            write_checkpoint(path, export, parts, whole, self._description() | record)
            prune(path, self._args.save_total_limit, state.best_model_checkpoint)
            self.on_saved(path)

        with self._weights.exact():
            run_on_main_with_peers(write, lambda name: parts[name].full_tensor())

    def resume(self, checkpoint: Checkpoint) -> None:
        record = checkpoint.record
        if record["layout"]["device"] == self._weights.device.type:
            self._method.keep_layout(record["layout"])
        changes = run_on_main(
            lambda: compare_runs(checkpoint.path, record, self._description(), self._args.resume_safe_fields)
        )
        checkpoint.fill(self._tensors())
        self._weights.copy_to_model()
        self._optimizer.restore(Counters(**record["optimizer"]))
        for name, average in self._averages.items():
            average.sums = record["averages"][name]
        self._journal.restore(record)
        state = self._state
        if state.best_model_checkpoint is not None:  # the run's folder may have moved
            best = checkpoint.path.with_name(Path(state.best_model_checkpoint).name)
            state.best_model_checkpoint = str(best)
            if self.keeps_best and not run_on_main(best.is_dir):
                changes["best"] = f"{best} is gone, so the search for the best model starts again."
        if changes.keys() & {"best", "metric_for_best_model", "greater_is_better"}:
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        logger.info(f"Resuming from {checkpoint.path}, after step {state.global_step}.")
        for sentence in changes.values():
            logger.info(sentence)

    def rank(self, metrics: dict[str, float]) -> bool:
        """Note an evaluation, and return whether its weights must be saved as the best so far."""
        args, state = self._args, self._state
        if args.metric_for_best_model is None:
            return False
        name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        if name not in metrics:
            raise InputError(f"metric_for_best_model is {name!r}, which is not evaluated.{suggest(name, metrics)}")
        sign = 1 if args.greater_is_better else -1
        best = -math.inf if state.best_metric is None else sign * state.best_metric
        if not sign * metrics[name] > best:
            return False
        state.best_metric, state.best_global_step = metrics[name], state.global_step
        return self.keeps_best

    def load_best(self) -> None:
        state = self._state
        if not self._args.load_best_model_at_end or state.best_model_checkpoint is None:
            return
        if state.best_global_step != state.global_step:
            run_on_main(lambda: Checkpoint.open(Path(state.best_model_checkpoint))).fill(
                self._model_tensors(), whole=False
            )
            self._weights.copy_to_model()
        logger.info(f"The best model is that of step {state.best_global_step}, with {state.best_metric:.4g}.")

    def _model_tensors(self) -> dict[str, TensorShard]:
        masters = {WEIGHTS + name: self._weights.part(name, each) for name, each in self._weights.masters.items()}
        return masters | {f"method/{name}": TensorShard(each) for name, each in self._method.state().items()}

    def _tensors(self) -> dict[str, TensorShard]:
        return self._model_tensors() | self._optimizer.tensors()

    @cached_property
    def _data(self) -> dict[str, str]:
        rows = self._rows
        return (
            {}
            if self._method.batch_schedule.is_endless
            else {"data": f"{plural(len(rows), 'row')} with the digest {fingerprint(rows)}"}
        )

    def _description(self) -> dict[str, Any]:
        """What a resumed run is compared by."""
        method, batch_schedule, mesh = self._method, self._method.batch_schedule, self._weights.mesh
        return {
            "identity": {
                "method": type(method).__name__,
                "batch size": f"{plural(batch_schedule.examples, 'row')} for {plural(batch_schedule.steps, 'step')}",
                "moments": self._args.optimizer_kind,
                **self._data,
                **method.identity(),
            },
            "settings": self._args.to_dict(),
            "layout": {
                "device": self._weights.device.type,
                "precision": dtype_name(method.dtype),
                "threads": torch.get_num_threads(),
                "torch": str(torch.__version__),
                "processes": " x ".join(str(each.size) for each in (mesh.data, mesh.context, mesh.tensor)),
                "shards": mesh.shards.size,
                **method.layout(),
            },
        }
