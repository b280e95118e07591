"""One call of `train`: rounds of rows become steps, and between them the run logs, evaluates and saves."""

import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch

from burnish.config.training import LoopConfig
from burnish.core.console import say
from burnish.core.errors import RunError
from burnish.core.method import Method, Round, Step
from burnish.core.peak import peak_memory
from burnish.core.seeds import seed_everything
from burnish.loop.cadence import Cadence
from burnish.loop.evaluation import in_mode
from burnish.loop.optimizer import Optimizer
from burnish.loop.order import Order
from burnish.loop.saving import Saver
from burnish.loop.tally import Average
from burnish.loop.weights import Weights
from burnish.parallel.world import everyone
from burnish.run.journal import Journal
from burnish.run.signals import StopRequest


class Training:
    def __init__(
        self,
        method: Method[Any, Any],
        weights: Weights,
        args: LoopConfig,
        rows: Sequence[Any],
        evaluate: Callable[[], dict[str, float]],
        journal: Journal,
        is_stream: bool = False,
    ) -> None:
        self.method, self.weights, self.args = method, weights, args
        self.evaluate, self.journal, self.state = evaluate, journal, journal.state
        self.order = Order(rows, method.pace, args, args.shuffles and not is_stream)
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
            rows[: method.pace.rows] if is_stream and not method.pace.is_endless else rows,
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
            say(f"The run already has its {state.max_steps} steps. Raise max_steps or num_train_epochs to extend it.")
            return
        first_step = state.global_step
        for round, rows in self.order.rounds(first_step):
            if journal.agreed_control().should_training_stop:
                return
            if state.global_step == first_step or state.global_step % self.order.steps_per_epoch == 0:
                journal.emit("on_epoch_begin")
            while not self._try_round(round, rows):
                if everyone().size > 1:  # the others are waiting in the middle of the step
                    raise RunError(
                        f"Step {state.global_step + 1} ran out of memory. Resume with a lower memory_budget."
                    )
                if not self.method.tighten():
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
        state, pace = self.state, self.method.pace
        seed_everything(self.args.seed, "round", round.index)
        steps = islice(self.method.prepare(rows, round), state.global_step % pace.steps, None)
        while True:
            updates = self.optimizer.started_updates
            try:
                self._step(next(steps))
            except torch.OutOfMemoryError:
                if self.optimizer.started_updates > updates:  # the weights have moved, so it cannot be tried again
                    raise
                say(f"Step {state.global_step + 1} ran out of memory, and is tried again.")
                return False
            if self._report(state.global_step % pace.steps == 0 or state.global_step >= state.max_steps):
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
                if is_between_rounds and self.args.save_strategy != "no" and everyone().size == 1:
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
