"""Sampling with a model that the engine cannot run: through its own `generate` and cache, or else with no cache."""

from collections import deque
from contextlib import ExitStack

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from burnish.kernels.head import LMHead
from burnish.models import CausalLM
from burnish.models.attention import use_attn_implementation
from burnish.models.tolerances import is_close, rounding
from burnish.rollout.draw import TokenSampler
from burnish.rollout.requests import SamplingParams, SamplingRequest
from burnish.rollout.sequence import SequenceState
from burnish.utils import BurnishError, first_line, logger
from burnish.utils.modules import override_attributes

_CHECKED_STEPS = 16


class _Samples:
    """The samples of one request, which draw the tokens that the engine would."""

    def __init__(self, model: CausalLM, request: SamplingRequest, params: SamplingParams) -> None:
        runner, self.request, self._params = model.runner, request, params
        self.sequences = [SequenceState(request, seed) for seed in request.seeds]
        self._rows = torch.arange(len(self.sequences), device=runner.device)
        vocab_size = len(runner.embeddings.weight)
        self._sampler = TokenSampler(params, len(self._rows), vocab_size, runner.device, model.mesh.tensor)
        for slot, sequence in enumerate(self.sequences):
            self._sampler.begin(slot, sequence.tokens)
        self.ids = torch.tensor(request.prompt, dtype=torch.long, device=runner.device).repeat(len(self._rows), 1)
        self.last_logits: deque[Tensor] = deque(maxlen=_CHECKED_STEPS)  # of the first row

    @property
    def have_ended(self) -> list[bool]:
        return [sequence.completion is not None for sequence in self.sequences]

    def draw(self, logits: Tensor) -> Tensor:
        """Draw from `logits` [rows, vocabulary], and return the tokens as [rows, 1]."""
        self.last_logits.append(logits[0].clone())
        for sequence in self.sequences:
            sequence.cached_tokens = self.ids.shape[1] - 1
        bits = torch.tensor([sequence.next_bits for sequence in self.sequences], device=logits.device)
        results = self._sampler.draw(LMHead(**self._params.head_options).logits(logits), self._rows, bits)
        for sequence, drawn in zip(self.sequences, results.T.tolist(), strict=True):
            if sequence.completion is None:
                sequence.record(drawn, self._params)
        self.ids = torch.cat([self.ids, results[0, :, None].long()], dim=1)
        return self.ids[:, -1:]


class TransformersSampler:
    """Samples with the model's own `generate`, or else with a whole forward pass for each token.

    In some models, `generate` does not compute what training does. So it is checked at every new length.
    """

    def __init__(self, model: CausalLM) -> None:
        self._model, self._has_cache, self._checked_length = model, True, 0

    def sample(self, request: SamplingRequest, params: SamplingParams) -> list[SequenceState]:
        """Return a finished sequence for each of the request's seeds."""
        if self._has_cache:
            samples = _Samples(self._model, request, params)
            if not (problem := self._try_generate(samples)):
                return samples.sequences
            self._has_cache = False
            name = type(self._model.runner.base_model).__name__
            logger.info(f"{name} samples without a cache, which is much slower: {problem}.")
        samples = _Samples(self._model, request, params)
        while not all(samples.have_ended):
            samples.draw(self._logits(samples.ids, request)[:, -1].float())
        return samples.sequences

    def _try_generate(self, samples: _Samples) -> str:
        """Sample with the cache, and return what is wrong with that, if anything is."""
        runner = self._model.runner
        try:
            self._generate(samples)
        except (BurnishError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A model can reject its own cache in any way.
            if self._checked_length or runner.sharded.is_sharded:
                raise
            return first_line(error)
        if samples.ids.shape[1] <= self._checked_length:
            return ""
        self._checked_length = samples.ids.shape[1]
        expected = self._logits(samples.ids[:1, :-1], samples.request)[0, -len(samples.last_logits) :]
        # An accelerator may round fp32 products to TF32.
        dtype = rounding(runner.base_model) or (
            next(runner.embeddings.parameters()).dtype if expected.is_cpu else torch.half
        )
        is_exact = is_close(torch.stack(list(samples.last_logits)), expected, dtype)
        return "" if is_exact else "its generate differs from its forward pass"

    def _logits(self, ids: Tensor, request: SamplingRequest) -> Tensor:
        runner = self._model.runner
        inputs = self._inputs(ids, request) | {"input_ids": ids}
        return runner.call(runner.default_attention, [runner.logits_hook_point], inputs, ids.numel())[0]

    def _inputs(self, ids: Tensor, request: SamplingRequest) -> dict[str, Tensor]:
        vision, images = self._model.runner.vision, [span.image for span in request.images] * len(ids)
        return {"attention_mask": torch.ones_like(ids)} | (vision.padded_inputs(ids, images) if vision else {})

    def _generate(self, samples: _Samples) -> None:
        """`generate` is forced to take the tokens that `samples` draws."""
        runner, request = self._model.runner, samples.request
        virtual = runner.virtual_tokens
        ids = torch.nn.functional.pad(samples.ids, (len(virtual or ()), 0))  # Placeholders stand for virtual tokens.

        def force_tokens(input_ids: Tensor, logits: Tensor) -> Tensor:
            return torch.full_like(logits, -torch.inf).scatter_(1, samples.draw(logits), 0)

        def have_ended(input_ids: Tensor, scores: object) -> Tensor:
            return torch.tensor(samples.have_ended, device=runner.device)

        config = GenerationConfig(max_new_tokens=request.max_tokens, pad_token_id=0, use_cache=True)
        # The model's config is replaced, because `generate` would fill the unset fields of ours from it.
        with (
            override_attributes([runner.base_model], generation_config=config),
            use_attn_implementation(runner.config, runner.default_attention),
            runner.head_precision(),
            ExitStack() as stack,
        ):
            cache = stack.enter_context(virtual.fill_for_generate(len(ids), runner.embeddings)) if virtual else {}
            hooks = {"logits_processor": LogitsProcessorList([force_tokens])}
            hooks |= {"stopping_criteria": StoppingCriteriaList([have_ended])}
            runner.base_model.generate(ids, synced_gpus=False, **self._inputs(ids, request), **hooks, **cache)
