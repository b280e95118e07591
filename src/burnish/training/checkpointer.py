"""What a checkpoint holds of a run, how a run resumes from it, and which checkpoint is the best."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from burnish.distributed import TensorShard, run_on_main, world_group
from burnish.training.callbacks import CallbackHandler
from burnish.training.checkpoint import WEIGHT_PREFIX, Checkpoint, Shards, prune_checkpoints
from burnish.training.checkpoint_writer import INTACT, CheckpointWriter
from burnish.training.data_order import DataOrder
from burnish.training.hub import HubRepo
from burnish.training.metrics import RunningMean
from burnish.training.optimizer import MixedPrecisionOptimizer
from burnish.utils import InputError, io, logger, plural, suggest
from burnish.utils.hardware import dtype_name
from burnish.utils.modules import override_attributes

_UNLESS_STORED = {"interventions": "none"}
_DATA_VERSION = 2  # of how rows become tokens. A checkpoint that has none is of version 1.
_REFERENCE_LOGPROBS = "method/reference_logprobs"  # They belong to the examples' tokens, and can be computed again.


class Checkpointable(Protocol):
    """All that checkpoints know of a trainer. The keys and values that it returns are stored, so they cannot change."""

    method_id: ClassVar[str]

    def export(self, folder: Path, exact: bool = False) -> None:
        """Write the result in the form that its users open. With `exact`, round no weight."""

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return the tensors to save beside the trained weights. Resuming fills them in place."""
        return {}

    def checkpoint_shards(self) -> dict[str, TensorShard]:
        """Return those tensors, and any of which each rank holds only a part."""
        return {name: TensorShard(values) for name, values in self.checkpoint_tensors().items()}

    def after_loading(self) -> None:
        """React to the values that a checkpoint has put into them."""
        return

    def checkpoint_identity(self) -> dict[str, str]:
        """Return the method's id, and fingerprints of what a resumed run needs unchanged."""
        return {"method": self.method_id}

    def evaluation_digest(self) -> str:
        """Return a fingerprint of the evaluation examples, on which the best model depends."""
        return ""

    def num_corrected_rows(self, training: bool) -> int:
        """Return how many rows may have had other tokens in a run with an earlier `data_version`."""
        return 0

    def checkpoint_layout(self) -> dict[str, int]:
        """Return the sizes that change only rounding and dropout, such as that of a micro-batch."""
        return {}

    def restore_layout(self, saved: Mapping[str, Any]) -> None:
        """Use a saved run's sizes if they still fit."""
        return


class Checkpointer:
    """Saves and resumes one run."""

    def __init__(
        self, method: Checkpointable, order: DataOrder, optimizer: MixedPrecisionOptimizer, callbacks: CallbackHandler,
        hub: HubRepo | None,
    ) -> None:  # fmt: skip
        self._method, self._order, self._optimizer, self._callbacks = method, order, optimizer, callbacks
        self._args, self._weights, self._state = callbacks.args, optimizer.weights, callbacks.state
        self.hub = hub
        self._writer: CheckpointWriter | None = None
        self._unannounced_step: int | None = None
        self.since_log, self.whole_run = RunningMean(), RunningMean()
        self.keeps_best = self._args.load_best_model_at_end or self._args.save_strategy == "best"

    def add_metrics(self, metrics: dict[str, float]) -> None:
        """Add a step's metrics to the running means, which a checkpoint holds too."""
        self.since_log.add(metrics)
        self.whole_run.add({"loss": metrics["loss"]})

    def save(self, only_model: bool = False, announces: bool = True) -> None:
        """Begin a checkpoint of the current step. All ranks must call this together, and later `finish`.

        If it `announces` the checkpoint, `on_save` is called once that is in place.
        """
        self.finish()
        state = self._state
        path = Path(self._args.output_dir, f"checkpoint-{state.global_step}")
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)
        averages = {"window": self.since_log.sums, "whole_run": self.whole_run.sums}
        record = {"step": state.global_step, "averages": averages}
        record |= {"only_model": True} if only_model else self._optimizer.state_dict()
        record |= self._callbacks.state_dict() | {"data_version": _DATA_VERSION}
        if position := self._order.position(state.global_step):
            record["stream"] = position
        if state.best_metric is not None:
            record["evaluation"] = self._method.evaluation_digest()
        record = json.loads(json.dumps(self._describe() | record))  # The run goes on changing what it refers to.
        moments = {} if only_model else self._optimizer.state_tensors()
        best = state.best_model_checkpoint

        def export(folder: Path) -> None:
            with io.report_write_errors(str(path), INTACT):
                self._method.export(folder, exact=True)
                text = json.dumps(vars(state), indent=2, default=str)  # Scripts read it, and resuming does not.
                (folder / "trainer_state.json").write_text(text + "\n", encoding="utf-8")

        def prune_and_push() -> None:
            prune_checkpoints(path, self._args.save_total_limit, best)
            if self.hub is not None:
                self.hub.push_checkpoint(path)

        if self._args.push_to_hub and self._args.hub_strategy != "end":
            self._callbacks.call_event("on_push_begin")
        writer = CheckpointWriter(path, self._model_tensors() | moments, moments.keys())
        writer.start(lambda folder: self._weights.run_on_main(lambda: export(folder)), record, prune_and_push)
        self._writer = writer
        self._unannounced_step = state.global_step if announces else None
        self._optimizer.before_update = writer.wait_until_read
        # A callback expects the checkpoint, and the model and the state of its step.
        self.finish(if_done=not any(world_group().all_reduce_max(self._callbacks.is_handled("on_save"))))

    def finish(self, if_done: bool = False) -> None:
        """Wait for the last checkpoint, and raise if it has failed. All ranks must ask `if_done` together."""
        if self._writer is None or (if_done and any(world_group().all_reduce_max(not self._writer.is_done))):
            return
        writer, self._writer = self._writer, None
        self._optimizer.before_update = None
        writer.wait()
        if self._unannounced_step is not None:
            with override_attributes([self._state], global_step=self._unannounced_step):  # Trackers find it by this.
                self._callbacks.call_event("on_save")

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restore the run from a checkpoint, and log what has changed since."""
        record, state = checkpoint.record, self._state
        if record.get("only_model"):
            problem = f"Cannot resume from {checkpoint.path}, because save_only_model left the optimizer out of it"
            raise InputError(f"{problem}. Start a new run with the checkpoint as its model.")
        if record["layout"]["device"] == self._weights.device.type:
            self._method.restore_layout(record["layout"])
        now = self._describe()
        corrected = self._num_corrected_rows(checkpoint, training=True)
        has_new_tokens = bool(corrected) and record["identity"].get("data") != now["identity"].get("data")
        if has_new_tokens:
            del now["identity"]["data"]
            record["tensors"].pop(_REFERENCE_LOGPROBS, None)
        changes = run_on_main(lambda: _compare_runs(checkpoint, now, self._args.resume_safe_fields))
        if has_new_tokens:
            changes["data"] = (
                f"An earlier burnish wrote this checkpoint, and up to {plural(corrected, 'row')} now tokenize "
                "differently. The run goes on with the corrected tokens, and cannot check that the rows are the same."
            )
        if "stream" in record:
            self._order.seek(record["step"], record["stream"])
        self._optimizer.load_state_dict(record)  # It creates the tensors of a user's optimizer.
        shards = self._model_tensors() | self._optimizer.state_tensors()
        if has_new_tokens:
            shards.pop(_REFERENCE_LOGPROBS, None)
        if new_rows := checkpoint.lacking_token_rows(shards):
            shards = {name: shard for name, shard in shards.items() if name not in new_rows}
            changes["rows"] = "The saved run left the rows of unlearned tokens frozen. They are trained from here on."
        self._load(checkpoint, shards, strict=True)
        self.since_log, self.whole_run = (RunningMean(record["averages"][name]) for name in ("window", "whole_run"))
        self._callbacks.load_state_dict(record)
        if state.best_model_checkpoint is not None:  # The run's folder may have moved.
            best = checkpoint.path.with_name(Path(state.best_model_checkpoint).name)
            state.best_model_checkpoint = str(best)
            if self.keeps_best and not run_on_main(best.is_dir):
                changes["best"] = f"{best} is gone, so the search for the best model starts again."
        if state.best_metric is not None and self._has_other_evaluation(checkpoint):
            changes["best"] = "The evaluation examples have changed, so the search for the best model starts again."
        if state.best_metric is not None and new_rows:
            changes["best"] = "Earlier checkpoints lack those rows, so the search for the best model starts again."
        if changes.keys() & {"best", "metric_for_best_model", "greater_is_better"}:
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        logger.info(f"Resuming from {checkpoint.path}, after step {state.global_step}.")
        for sentence in changes.values():
            logger.warning(sentence)

    def update_best(self, metrics: dict[str, float]) -> bool:
        """Record an evaluation, and return whether its weights must be saved as the best so far."""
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
        """Load the best checkpoint's weights, if `load_best_model_at_end` asks for them."""
        state = self._state
        if not self._args.load_best_model_at_end or state.best_model_checkpoint is None:
            return
        if state.best_global_step != state.global_step:
            checkpoint = run_on_main(lambda: Checkpoint.open(Path(state.best_model_checkpoint)))
            self._load(checkpoint, self._model_tensors(), strict=False)
        logger.info(f"The best model is that of step {state.best_global_step}, with {state.best_metric:.4g}.")

    def _num_corrected_rows(self, checkpoint: Checkpoint, training: bool) -> int:
        is_older = checkpoint.record.get("data_version", 1) < _DATA_VERSION
        return self._method.num_corrected_rows(training) if is_older else 0

    def _has_other_evaluation(self, checkpoint: Checkpoint) -> bool:
        if "evaluation" in checkpoint.record:
            return checkpoint.record["evaluation"] != self._method.evaluation_digest()
        return self._num_corrected_rows(checkpoint, training=False) > 0

    def _load(self, checkpoint: Checkpoint, shards: Shards, strict: bool) -> None:
        # A longer run reads more of a stream, so a method's values for every example grow with it.
        resizable = [name for name in shards if name.startswith("method/") and self._order.is_stream]
        checkpoint.load_into(shards, strict, resizable)
        self._weights.copy_to_model()
        self._method.after_loading()

    def _model_tensors(self) -> Shards:
        weights, others = self._weights, self._method.checkpoint_shards()
        masters = {WEIGHT_PREFIX + name: weights.as_shard(name, master) for name, master in weights.masters.items()}
        return masters | {f"method/{name}": shard for name, shard in others.items()}

    def _describe(self) -> dict[str, Any]:
        """Return what a resumed run is compared by. These keys and sentences are stored, so they cannot change."""
        mesh = self._weights.mesh
        return {
            "identity": self._order.identity | {"moments": self._optimizer.kind} | self._method.checkpoint_identity(),
            "settings": self._args.to_dict(),
            "layout": {
                "device": self._weights.device.type,
                "precision": dtype_name(self._weights.dtype),
                "threads": torch.get_num_threads(),
                "torch": str(torch.__version__),
                "processes": " x ".join(str(ranks.size) for ranks in (mesh.data, mesh.context, mesh.tensor)),
                "shards": mesh.shards.size,
                **self._method.checkpoint_layout(),
            },
        }


def _compare_runs(checkpoint: Checkpoint, now: dict[str, Any], resume_safe: Collection[str]) -> dict[str, str]:
    """Refuse a run that the saved position does not fit. For every other change, return a sentence by its name."""
    saved = checkpoint.record
    settings = [change for change in _differences(saved["settings"], now["settings"]) if change[0] not in resume_safe]
    if conflicts := list(_differences(_UNLESS_STORED | saved["identity"], _UNLESS_STORED | now["identity"])):
        lines = "".join(f"\n  {name}: was {old}, is {new}" for name, old, new in conflicts + settings)
        is_from_processes = saved["layout"].get("processes") != now["layout"]["processes"] and "batch size" in lines
        hint = " batch_size holds for any number of processes." if is_from_processes else ""
        advice = f"Undo the change, or start a new run with the checkpoint as its model.{hint}"
        raise InputError(f"Cannot resume from {checkpoint.path}, because the run is not the same:{lines}\n{advice}")
    changes = {name: f"{name} was {old!r}; from here on it is {new!r}." for name, old, new in settings}
    if moves := list(_differences(saved["layout"], now["layout"])):
        listed = ", ".join(f"{name} {old} to {new}" for name, old, new in moves)
        changes["layout"] = f"The run goes on as it would have, but not bit for bit: {listed}."
    return changes


def _differences(saved: Mapping[str, object], now: Mapping[str, object]) -> Iterator[tuple[str, object, object]]:
    """A name that only one side has comes from another release, and is no difference."""
    return ((name, saved[name], value) for name, value in now.items() if saved.get(name, value) != value)
