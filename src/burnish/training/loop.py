"""One call of `train`: rounds of rows become steps, and between them the run logs, evaluates and saves."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn

from burnish.config.training import TrainingConfig
from burnish.distributed.mesh import Mesh
from burnish.distributed.world import world_group
from burnish.training.callbacks import Journal, StopRequest
from burnish.training.checkpointer import Saver
from burnish.training.master_weights import MasterWeights
from burnish.training.metrics import Average, MetricAccumulator
from burnish.training.optimizer import Optimizer
from burnish.training.schedule import Cadence, Order
from burnish.utils.errors import RunError
from burnish.utils.hardware import peak_memory
from burnish.utils.logging import get_logger
from burnish.utils.seeds import seed_everything
from burnish.utils.terms import Method, Round, Step

logger = get_logger(__name__)


class Training:
    def __init__(
        self,
        method: Method[Any, Any],
        weights: MasterWeights,
        args: TrainingConfig,
        rows: Sequence[Any],
        evaluate: Callable[[], dict[str, float]],
        journal: Journal,
        is_stream: bool = False,
    ) -> None:
        self.method, self.weights, self.args = method, weights, args
        self.evaluate, self.journal, self.state = evaluate, journal, journal.state
        self.order = Order(rows, method.batch_schedule, args, args.shuffles and not is_stream)
        journal.restart(self.order.total_steps, self.order.steps_per_epoch)
        self.optimizer = Optimizer(method, weights, args, self.order.total_steps)
        self.cadence = Cadence(args, self.state, self.order.steps_per_epoch)
        self.window, self.whole_run = Average(), Average()  # since the last log, and since the start
        averages = {"window": self.window, "whole_run": self.whole_run}
        # A longer run reads more of a stream, so that is known by its first rows alone.
        self.saver = Saver(
            method,
            weights,
            self.optimizer,
            args,
            rows[: method.batch_schedule.examples] if is_stream and not method.batch_schedule.is_endless else rows,
            journal,
            averages,
        )
        self.last_norm = 0.0

    def run(self) -> dict[str, float]:
        state, journal = self.state, self.journal
        started, first_step = time.perf_counter(), state.global_step
        self._logged = started, state.num_input_tokens_seen
        try:
            with (
                self.weights.computing(),
                in_mode(self.method.module, self.method.uses_dropout),
                journal.open(self.optimizer.rule),
            ):
                journal.emit("on_train_begin")
                if self.args.eval_on_start and not first_step:
                    self.evaluate()
                with StopRequest() as request:
                    self._rounds(request)
                if state.global_step > first_step and not self.optimizer.counters.updates:
                    raise RunError("No step was applied, because no gradient was finite.")
                self.saver.load_best()
                runtime = time.perf_counter() - started
                summary = {
                    "train_runtime": round(runtime, 4),
                    "train_steps_per_second": round((state.global_step - first_step) / runtime, 4),
                    "train_loss": self.whole_run.means().get("loss", 0.0),
                }
                journal.log(summary)
                journal.emit("on_train_end")
        finally:
            self.weights.free_gradients()
        return summary | {"epoch": state.epoch}

    def _rounds(self, request: StopRequest) -> None:
        state, journal = self.state, self.journal
        if state.global_step >= state.max_steps:
            logger.info(
                f"The run already has its {state.max_steps} steps. Raise max_steps or num_train_epochs to extend it."
            )
            return
        first_step = state.global_step
        for round, rows in self.order.rounds(first_step):
            if journal.agreed_control().should_training_stop:
                return
            if state.global_step == first_step or state.global_step % self.order.steps_per_epoch == 0:
                journal.emit("on_epoch_begin")
            while not self._try_round(round, rows):
                if world_group().size > 1:  # the others are waiting in the middle of the step
                    raise RunError(
                        f"Step {state.global_step + 1} ran out of memory. Resume with a lower memory_budget."
                    )
                if not self.method.reduce_memory():
                    raise RunError(
                        f"Step {state.global_step + 1} ran out of memory even with the smallest plan. "
                        "Use shorter rows, a LoRA adapter or a smaller model."
                    )
            has_signal = request.is_made()
            if has_signal or journal.control.should_save:
                self._save()
            if has_signal and state.global_step < state.max_steps:
                request.leave(f"Stopped after step {state.global_step}. Go on with resume_from_checkpoint.")

    def _try_round(self, round: Round, rows: Any) -> bool:
        """Take the steps of a round that have not been taken. Return False if memory ran out in one."""
        state, batch_schedule = self.state, self.method.batch_schedule
        seed_everything(self.args.seed, "round", round.index)
        steps = islice(self.method.prepare(rows, round), state.global_step % batch_schedule.steps, None)
        while True:
            updates = self.optimizer.started_updates
            try:
                self._step(next(steps))
            except torch.OutOfMemoryError:
                if self.optimizer.started_updates > updates:  # the weights have moved, so it cannot be tried again
                    raise
                logger.info(f"Step {state.global_step + 1} ran out of memory, and is tried again.")
                return False
            if self._report(state.global_step % batch_schedule.steps == 0 or state.global_step >= state.max_steps):
                return True

    def _step(self, step: Step[Any]) -> None:
        state, journal = self.state, self.journal
        journal.emit("on_step_begin")
        metrics = self.optimizer.take(step, state.global_step)
        state.global_step += 1
        state.epoch = state.global_step / self.order.steps_per_epoch
        state.num_input_tokens_seen += int(step.counts.get("tokens", 0))
        if metrics is not None:
            self.last_norm = metrics.pop("grad_norm")
            self.window.add(metrics)
            self.whole_run.add({"loss": metrics["loss"]})
            journal.emit("on_optimizer_step")
        journal.advance(None if metrics is None else metrics["loss"])
        self.cadence.mark(journal.control)
        journal.emit("on_step_end")
        if journal.control.should_training_stop or state.global_step % self.order.steps_per_epoch == 0:
            journal.emit("on_epoch_end")

    def _report(self, is_between_rounds: bool) -> bool:
        """Log and evaluate as the flags ask. Return whether the round is over."""
        control = self.journal.agreed_control()
        if control.should_log or control.should_training_stop:
            self._log()
        # The best checkpoint must hold the weights that were evaluated, so both wait for the round's end.
        if control.should_evaluate and (is_between_rounds or not self.saver.keeps_best):
            control.should_evaluate = False
            try:
                control.should_save |= self.saver.rank(self.evaluate())
            except Exception:
                # So that the training is not lost with it. Other ranks may not have failed, and would never join in.
                if is_between_rounds and self.args.save_strategy != "no" and world_group().size == 1:
                    self._save()
                raise
        self.journal.agreed_control()
        is_waiting = control.should_save or control.should_evaluate
        if control.should_training_stop:
            self._log()
        return is_between_rounds or (control.should_training_stop and not is_waiting)

    def _log(self) -> None:
        self.journal.control.should_log = False
        if not self.window.sums:
            return
        state, means = self.state, self.window.means()
        self.window.sums.clear()
        rate = self.optimizer.learning_rate(state.global_step - 1)
        head = {"loss": means["loss"], "grad_norm": self.last_norm, "learning_rate": rate}
        (then, seen), self._logged = self._logged, (time.perf_counter(), state.num_input_tokens_seen)
        speed = (state.num_input_tokens_seen - seen) / (self._logged[0] - then)
        cost = {"tokens_per_second": round(speed, 1), "memory_gb": round(peak_memory(self.weights.device) / 1e9, 3)}
        self.journal.log(head | means | {"num_tokens": state.num_input_tokens_seen} | cost)

    def _save(self) -> None:
        self.journal.control.should_save = False
        self.saver.save()
        self.cadence.saved()
        self.journal.emit("on_save")


@contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    before = [(each, each.training) for each in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for each, was_training in before:
            each.training = was_training


def evaluate(method: Method[Any, Any], rows: Sequence[Any], seed: int, mesh: Mesh) -> dict[str, float]:
    started = time.perf_counter()
    with in_mode(method.module, training=False), torch.no_grad():
        metrics = method.measure(rows) or _mean_terms(method, rows, seed, mesh)
    runtime = time.perf_counter() - started
    return metrics | {"runtime": round(runtime, 4), "samples_per_second": round(len(rows) / runtime, 3)}


def _mean_terms(method: Method[Any, Any], rows: Sequence[Any], seed: int, mesh: Mesh) -> dict[str, float]:
    tally, size = MetricAccumulator(), method.batch_schedule.examples
    for index, start in enumerate(range(0, len(rows), size)):
        part = list(rows[start : start + size])
        seed_everything(seed, "evaluation", index)
        for step in method.prepare(part, Round(index, training=False)):
            tally.add_step(step, weight=len(part))
            for number, batch in enumerate(step.batches):
                terms = method.loss(batch)
                tally.add_terms(terms if number < len(step.batches) - step.dummy_batches else {})
    return method.summarise(tally.over_ranks(mesh).means())
