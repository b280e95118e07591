"""`Decoder` is what the engine knows of a model from round to round: its attention layers, and its fastest forms."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from burnish.data.sequence import TokenSequence
from burnish.models import CausalLM, TokenBatch
from burnish.models.probes import AttentionRecorder
from burnish.rollout import weights
from burnish.rollout.kernels import DecodingKernels
from burnish.rollout.requests import SamplingParams
from burnish.utils import first_line, logger
from burnish.utils.modules import replace_modules

ComputeLogits = Callable[[Tensor], Tensor]
_GRAPH_DEVICES = ("cuda",)
_PROBE_TOKENS = 32
# Copies of the weights may move the probe's log-probabilities by this much on average.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}


class Decoder:
    """Probes a model at its first use. All ranks must get there inside `synchronized_passes`."""

    def __init__(self, model: CausalLM) -> None:
        self.model, runner = model, replace(model.runner, compiled=None)
        batch = TokenBatch.of([TokenSequence.from_ids([0, 0], 1)], runner.device)
        recorder = AttentionRecorder(runner.row(batch), states=None if runner.mixer_traits.step_problem else [])
        with weights.recording_inputs(runner.layers) as inputs:
            runner.run_batch(batch, recorder, [model.hook_point])
        self._placement = _placement(model)
        self.calls = dict(recorder.calls)
        self.states = dict(recorder.states or ())
        # The cache has one entry for each layer.
        runs_layers_once = (len(self.calls), len(self.states)) == (len(recorder.calls), len(recorder.states or ()))
        problem = runner.mixer_traits.step_problem or ("" if runs_layers_once else "it runs a layer several times")
        if problem:
            logger.info(f"{type(runner.base_model).__name__} samples through generate, which is slower: {problem}.")
        self.suits_engine = not problem
        self._groups = [] if runner.sharded.is_sharded else weights.group_by_input(runner.layers, inputs)
        self._are_copies_checked = self.has_copies_of_all = False
        self._notices: set[str] = set()
        self.kernels = DecodingKernels(model.runner, self.calls)
        self.can_capture = (
            self.kernels.is_triton and runner.device.type in _GRAPH_DEVICES and not runner.sharded.is_sharded
        )

    @property
    def is_stale(self) -> bool:
        """Return whether the model has been cast or moved since the probe."""
        return self._placement != _placement(self.model)

    @property
    def copied_bytes(self) -> int:
        """Return the size of the copies of the layers' weights."""
        return weights.copied_bytes(weights.select_groups(self._groups, folds=True))

    def can_be_invariant(self, spare_bytes: float) -> bool:
        """Return whether every operation of a step has a form whose result for a row does not depend on the others."""
        copied = [module for group in weights.select_groups(self._groups, folds=True) for module in group]
        has_copies = self._are_all_matrices(copied) and self.copied_bytes <= spare_bytes
        return has_copies and self.model.runner.vision is None and self.kernels.are_invariant

    def _are_all_matrices(self, modules: Iterable[nn.Module]) -> bool:
        matrices = {weight for layer in self.model.runner.layers for weight in layer.parameters() if weight.ndim > 1}
        return matrices <= {weight for module in modules for weight in module.parameters()}

    @contextmanager
    def fastest(
        self, rows: int | None, spare_bytes: float, probe: np.ndarray, params: SamplingParams
    ) -> Iterator[ComputeLogits]:
        """Use the copies of the weights that fit `spare_bytes`, and yield the function from hidden states to logits.

        Without `rows`, they are batch-invariant. `probe` has some tokens on which the copies are checked.
        """
        runner = self.model.runner
        may_copy = (runner.fused or runner.compiled) and not runner.sharded.is_sharded
        spare_bytes = spare_bytes - self.copied_bytes if may_copy else -1
        copies = self._checked_copies(rows, probe[-_PROBE_TOKENS:]) if spare_bytes >= 0 else {}
        self.has_copies_of_all = rows is None and self._are_all_matrices(copies)
        with replace_modules(runner.model, copies):
            if runner.sharded.is_sharded:  # The head's weight is whole only after a forward pass.
                yield lambda hidden: self._head(rows, -1, params)(hidden)
            else:
                yield self._head(rows, spare_bytes, params)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Prepare the model for a decoding step inside the block."""
        runner = self.model.runner
        # A quantized layer may keep tensors for later passes, and autograd cannot use those of inference mode.
        is_plain = not (
            getattr(runner.base_model, "is_quantized", False) or runner.sharded.is_sharded or runner.compiled
        )
        with torch.inference_mode() if is_plain and runner.device.type == "cpu" else nullcontext():
            yield

    def _head(self, rows: int | None, spare_bytes: float, params: SamplingParams) -> ComputeLogits:
        head = replace(self.model.head, **params.head_options)
        logits: ComputeLogits = head.logits
        if head.weight is not None and self.model.runner.has_fp32_head:
            upcast = replace(head, weight=head.weight.float())

            def logits(hidden: Tensor) -> Tensor:
                return upcast.logits(hidden.float())

        elif head.weight is not None and head.weight.is_cpu and head.weight.nbytes <= spare_bytes:
            project = weights.packed_head(head.weight, partial(weights.packed_linear, rows=rows))
            after_matmul = replace(head, weight=None)
            return lambda hidden: after_matmul.logits(project(hidden))
        return logits if rows else weights.in_blocks(logits)

    def _checked_copies(self, rows: int | None, probe: np.ndarray) -> weights.Copies:
        """Joining needs one check. An adapter changes, so folding it needs one in every round."""
        runner = self.model.runner
        pack = partial(weights.packed_linear, rows=rows) if runner.device.type == "cpu" else None
        for folds in (True, False):
            groups = weights.select_groups(self._groups, folds)
            copies = weights.make_copies(groups, pack)
            is_folded = weights.has_adapters(groups)
            if not groups or (self._are_copies_checked and not is_folded):
                return copies
            if not (problem := self._compare(copies, probe)):
                self._are_copies_checked |= not is_folded
                return copies
            del copies  # Two copies may not fit.
            what = "The adapter is not folded into" if is_folded else "Projections are not joined in"
            if what not in self._notices:
                self._notices.add(what)
                logger.info(f"{what} the sampler's weights, which is slower: {problem}.")
            if not is_folded:
                self._groups = []
        return {}

    def _compare(self, copies: weights.Copies, probe: np.ndarray) -> str:
        """Return what is wrong with the copies, if anything is."""
        runner = replace(self.model.runner, compiled=None)
        batch = TokenBatch.of([TokenSequence.from_ids(probe, 1)], runner.device)
        run = partial(runner.run_batch, batch, runner.row(batch), [self.model.hook_point])
        (expected,) = run()
        try:
            with replace_modules(runner.model, copies):
                (actual,) = run()
        except RuntimeError as error:  # The model may need a projection's output to be contiguous.
            return first_line(error)
        own, copied = self._head(0, -1, SamplingParams())(torch.cat([expected, actual])).log_softmax(1).chunk(2)
        gap = float((own.exp() * (own - copied).abs()).sum(1).mean())
        return f"log-probs would be {gap:.2g} off" if gap > _TOLERANCES[self.kernels.dtype] else ""


def _placement(model: CausalLM) -> tuple[torch.dtype, torch.device]:
    return next(model.runner.embeddings.parameters()).dtype, model.runner.device
