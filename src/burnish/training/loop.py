"""The training loop: rounds of examples become optimizer steps, and between them the run logs, evaluates and saves."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Generic

import torch
from transformers import TrainerControl

from burnish.distributed import world_group
from burnish.distributed.failures import (
    RankFailedError,
    announce_failure,
    announce_out_of_memory,
    check_ranks,
    checking_before_collectives,
)
from burnish.training.callbacks import CallbackHandler
from burnish.training.checkpointer import Checkpointer
from burnish.training.data_order import DataOrder
from burnish.training.events import StepEvents
from burnish.training.flow import DefaultFlow
from burnish.training.master_weights import MasterWeights
from burnish.training.metrics import MetricAccumulator
from burnish.training.optimizer import MixedPrecisionOptimizer, check_ranks_after_passes
from burnish.training.signals import StopSignal
from burnish.utils import RunError, first_line, logger
from burnish.utils.hardware import peak_memory
from burnish.utils.seeds import seed_everything
from burnish.utils.terms import Batch, DivergenceError, Example, Round, Step, TrainingMethod

Progress = Callable[[int, int], None]  # It gets how many examples are done, and how many there are.


class TrainingLoop(Generic[Example, Batch]):
    """One call of `Trainer.train`. It knows nothing of tokens, rewards or latents."""

    def __init__(
        self, trainer: TrainingMethod[Example, Batch], order: DataOrder[Example], optimizer: MixedPrecisionOptimizer,
        checkpointer: Checkpointer, callbacks: CallbackHandler,
    ) -> None:  # fmt: skip
        self._trainer, self._order, self._optimizer, self._checkpointer = trainer, order, optimizer, checkpointer
        self._callbacks, self._args, self._state = callbacks, callbacks.args, callbacks.state
        self._flow = DefaultFlow(self._args, self._state)
        self._grad_norm = 0.0
        self._unscheduled_means: dict[str, float] = {}  # TRL logs these with the summary, and scripts read them there.
        self._saved_step = self._state.global_step
        self._finished_updates = 0
        self._epoch_end_is_due = False
        self._evaluates_between_rounds = checkpointer.keeps_best  # The best checkpoint must hold what was evaluated.
        self._last_log = (time.perf_counter(), self._state.num_input_tokens_seen)

    def run(self) -> dict[str, float]:
        """Train from `state.global_step` to the end, and return the run's summary."""
        state, started = self._state, time.perf_counter()
        first_step = state.global_step
        with _refusing_quiet_exit():
            self._begin()
            if first_step >= state.max_steps:
                logger.warning(f"The run already has its {state.max_steps} steps. Raise max_steps or num_train_epochs.")
            else:
                with StopSignal() as stop_signal, self._saving_on_error():
                    self._run_rounds(stop_signal)
                    self._checkpointer.finish()
        if state.global_step > first_step and not self._finished_updates:
            raise DivergenceError("No step was applied, because no gradient was finite.")
        if state.global_step > self._saved_step:
            self._optimizer.check_not_diverged(self._trainer, state.global_step)
        self._checkpointer.load_best()
        runtime = time.perf_counter() - started
        schedule, steps = self._trainer.batch_schedule, state.global_step - first_step
        summary = {
            "train_runtime": round(runtime, 4),
            "train_samples_per_second": round(steps * schedule.examples / schedule.steps / runtime, 3),
            "train_steps_per_second": round(steps / runtime, 4),
            "train_loss": self._checkpointer.whole_run.means().get("loss", 0.0),
        }
        self._trainer.log(self._unscheduled_means | summary)
        self._callbacks.call_event("on_train_end")
        return summary | {"epoch": state.epoch}

    def _begin(self) -> None:
        self._callbacks.call_event("on_train_begin")
        if not self._state.global_step:
            if self._args.eval_on_start:
                self._trainer.evaluate()
        elif self._callbacks.control.should_evaluate:  # The run that saved this step failed before its evaluation.
            self._evaluate()
            if self._callbacks.sync_control().should_save:
                self._save()
                self._checkpointer.finish()

    def _run_rounds(self, stop_signal: StopSignal) -> None:
        state, first_step = self._state, self._state.global_step
        for round, examples in self._order.rounds(first_step):
            if self._callbacks.sync_control().should_training_stop:
                return
            if state.global_step == first_step or state.epoch % 1 == 0:
                self._callbacks.call_event("on_epoch_begin")
                check_ranks()
            while not self._try_round(round, examples):
                self._reduce_memory()
            # Save only between rounds, so that the step number alone locates the data.
            must_stop = stop_signal.received()
            if must_stop or self._callbacks.control.should_save:
                self._save(is_resumable=must_stop)
            self._checkpointer.finish(if_done=not must_stop)
            if must_stop and state.global_step < state.max_steps:
                stop_signal.exit(f"Stopped after step {state.global_step}. Resume with resume_from_checkpoint.")

    def _try_round(self, round: Round, examples: Sequence[Example]) -> bool:
        """Take the round's remaining steps. Return False if memory ran out in one that can be tried again."""
        state, steps_per_round = self._state, self._trainer.batch_schedule.steps
        seed_everything(self._args.seed, "round", round.index, device=self._optimizer.weights.device)
        steps = islice(self._trainer.iter_steps(examples, round), state.global_step % steps_per_round, None)
        while True:
            self._trainer.set_train_mode()
            step = state.global_step
            try:
                with checking_before_collectives() if self._can_retry else nullcontext():
                    self._take_step(next(steps))
            except torch.OutOfMemoryError as error:
                if self._is_inside_update or (state.global_step > step and world_group().size > 1):
                    raise
                if not self._can_retry:
                    raise RunError(f"Step {step + 1} ran out of memory. Resume with a lower memory_budget.") from error
                announce_out_of_memory(error)
                logger.warning(f"Step {state.global_step + 1} ran out of memory, and is tried again.")
                return False
            round_is_over = state.global_step % steps_per_round == 0 or state.global_step >= state.max_steps
            control = self._log_and_evaluate(round_is_over)
            ends_here = round_is_over or not (control.should_save or control.should_evaluate)
            if (control.should_training_stop and ends_here) or self._epoch_end_is_due:
                self._flow.update(control, "epoch")
                self._epoch_end_is_due = False
                self._callbacks.call_event("on_epoch_end")
                self._log_and_evaluate(round_is_over)
            if control.should_training_stop:
                self._log()
            stops_early = control.should_training_stop and not (control.should_save or control.should_evaluate)
            if round_is_over or stops_early:
                return True

    def _reduce_memory(self) -> None:
        failure = f"Step {self._state.global_step + 1} ran out of memory"
        self._trainer.recover()
        if not self._trainer.reduce_memory():
            raise RunError(f"{failure} even with the smallest plan. Use shorter rows, LoRA or a smaller model.")

    def _take_step(self, step: Step[Batch]) -> None:
        state, callbacks = self._state, self._callbacks
        callbacks.call_event("on_step_begin")
        check_ranks()
        self._trainer.set_train_mode()
        events = StepEvents(callbacks, self._optimizer.weights, step.substeps)
        is_watched = callbacks.is_handled("on_pre_optimizer_step")
        metrics = self._optimizer.step(self._trainer, step, state.global_step, events, is_watched)
        try:
            if metrics is not None:
                events.with_gradients("on_optimizer_step")
        finally:  # The step is whole even if a callback fails, so that it can be saved.
            self._count_step(step, metrics)
        callbacks.show_progress(None if metrics is None else metrics["loss"])
        callbacks.call_event("on_step_end")
        if callbacks.control.should_epoch_stop:
            callbacks.control.should_epoch_stop = False
            logger.warning("An epoch cannot end early, so should_epoch_stop has no effect. Set should_training_stop.")

    def _count_step(self, step: Step[Batch], metrics: dict[str, float] | None) -> None:
        state = self._state
        state.global_step += 1
        state.epoch = self._order.epoch_after(state.global_step)
        state.num_input_tokens_seen += int(step.counts.get("tokens", 0))
        if metrics is not None:
            self._optimizer.advance_scheduler(state.global_step)
            self._grad_norm = metrics.pop("grad_norm")
            self._checkpointer.add_metrics(metrics)
        self._finished_updates = self._optimizer.started_updates
        self._flow.update(self._callbacks.control, "steps")
        self._epoch_end_is_due = state.epoch.is_integer() or state.global_step >= state.max_steps

    def _log_and_evaluate(self, round_is_over: bool) -> TrainerControl:
        """Do what the control flags ask, and return them as they then are on all ranks."""
        control = self._callbacks.sync_control()
        if control.should_log or (control.should_training_stop and control.should_evaluate):
            self._log()
        if control.should_evaluate and (round_is_over or not self._evaluates_between_rounds):
            try:
                self._evaluate()
            except Exception as error:
                if self._can_resume_here or world_group().size > 1:
                    raise
                logger.warning(f"The evaluation failed, and is tried again at the round's end: {first_line(error)}")
                self._evaluates_between_rounds = True
        return self._callbacks.sync_control()

    def _evaluate(self) -> None:
        control = self._callbacks.control
        check_ranks()
        control.should_save |= self._checkpointer.update_best(self._trainer.evaluate())
        control.should_evaluate = False

    def _log(self) -> None:
        self._callbacks.control.should_log = False
        means = self._checkpointer.since_log.pop_means()
        if not means:
            return
        step, interval = self._state.global_step, self._state.logging_steps
        is_scheduled = self._args.logging_strategy != "steps" or step % interval == 0
        self._unscheduled_means = {} if is_scheduled else {name: means[name] for name in means if name != "loss"}
        now, num_tokens = time.perf_counter(), self._state.num_input_tokens_seen
        last_time, last_tokens = self._last_log
        self._last_log = (now, num_tokens)
        logs = {"loss": means["loss"], "grad_norm": self._grad_norm, "learning_rate": self._optimizer.learning_rate}
        logs |= means
        logs["num_tokens"] = num_tokens
        logs["tokens_per_second"] = round((num_tokens - last_tokens) / (now - last_time), 1)
        logs["memory_gb"] = round(peak_memory(self._optimizer.weights.device) / 1e9, 3)
        self._trainer.log(logs)

    def _save(self, is_resumable: bool = False) -> None:
        self._callbacks.control.should_save = False
        self._write_checkpoint(self._args.save_only_model and not is_resumable)
        self._flow.restart_save_timer()

    def _write_checkpoint(self, only_model: bool = False, announces: bool = True) -> None:
        self._saved_step = self._state.global_step  # A save that fails is not tried again.
        self._optimizer.check_not_diverged(self._trainer, self._saved_step)  # It would push out a good checkpoint.
        self._checkpointer.save(only_model, announces)

    @property
    def _can_retry(self) -> bool:
        """A compiled graph holds the collectives of tensor parallelism, where no rank can leave them."""
        return not (getattr(self._args, "compiles", False) and self._optimizer.weights.mesh.tensor.size > 1)

    @property
    def _is_inside_update(self) -> bool:
        """Whether some weights may have moved in a step that has not ended."""
        return self._optimizer.started_updates > self._finished_updates

    @property
    def _can_resume_here(self) -> bool:
        """Whether a run that went on from a checkpoint of this moment would equal an unbroken one."""
        schedule, step = self._trainer.batch_schedule, self._state.global_step
        is_inside_round = schedule.is_on_policy and step % schedule.steps and step < self._state.max_steps
        return not (is_inside_round or self._is_inside_update)

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """If the block raises, save the finished steps first, unless the run writes no checkpoints."""
        args, process = self._args, os.getpid()
        try:
            yield
        except (Exception, SystemExit) as error:
            if self._epoch_end_is_due:  # The resumed run has to evaluate the epoch.
                self._flow.update(self._callbacks.control, "epoch")
            if os.getpid() == process:
                try:
                    self._checkpointer.finish()
                except RunError as reason:
                    logger.warning(str(reason))
            is_wanted = args.save_strategy != "no" or args.save_minutes
            is_worth_it = self._state.global_step > self._saved_step and not isinstance(error, DivergenceError)
            if is_wanted and is_worth_it and os.getpid() == process:  # A forked child may leave through here too.
                try:
                    self._save_after(error)
                except Exception as reason:
                    logger.warning(f"Step {self._state.global_step} is not saved. {first_line(reason)}")
            raise

    def _save_after(self, error: BaseException) -> None:
        if not isinstance(error, RankFailedError) and not announce_failure():
            raise RunError("Another rank has died or is still inside its work.")
        step = self._state.global_step
        self._trainer.recover()
        if set(world_group().all_gather_object(step if self._can_resume_here else None)) != {step}:
            raise RunError("The error came inside an update or an on-policy round, where no run can resume exactly.")
        self._write_checkpoint(announces=False)
        self._checkpointer.finish()
        logger.warning(f"Step {step} is saved. Once the error is mended, go on with resume_from_checkpoint.")


@contextmanager
def _refusing_quiet_exit() -> Iterator[None]:
    """Turn `exit(0)` into an error, because a script or a scheduler would take the run for finished."""
    process = os.getpid()
    try:
        yield
    except SystemExit as error:
        if error.code not in (0, None) or os.getpid() != process:  # A forked child is free to end so.
            raise
        problem = f"A callback or other code of yours raised {error!r} before training had ended"
        raise RunError(f"{problem}. To stop early, set control.should_training_stop in a callback.") from error


def evaluation_loop(
    trainer: TrainingMethod[Example, Batch], examples: Sequence[Example], seed: int, weights: MasterWeights,
    progress: Progress | None = None,
) -> dict[str, float]:  # fmt: skip
    """Return the means of a method's terms, pooled over all the examples."""
    accumulator, size = MetricAccumulator(), trainer.batch_schedule.examples
    for index, start in enumerate(range(0, len(examples), size)):
        chunk = list(examples[start : start + size])
        seed_everything(seed, "evaluation", index, device=weights.device)
        for step in trainer.iter_steps(chunk, Round(index, training=False)):
            accumulator.add_step(step, weight=len(chunk))
            for number, batch in enumerate(step.batches):
                terms = trainer.run_batch(batch, None)
                if number < len(step.batches) - step.dummy_batches:
                    accumulator.add_terms(terms)
            check_ranks_after_passes(weights.mesh)
        if progress is not None:
            progress(start + len(chunk), len(examples))
    return trainer.derive_metrics(accumulator.all_reduce(weights.mesh).means())
