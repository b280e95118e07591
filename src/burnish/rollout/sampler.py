"""The interface of a sampler, and the built-in one, which decodes with the model that is being trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from burnish.data.prompts import Prompt
from burnish.data.sequence import ImageSpan, TokenSequence
from burnish.distributed import RankGroup, world_group
from burnish.kernels.layers import linear
from burnish.models import CausalLM, TokenBatch
from burnish.models.attention import use_attn_implementation
from burnish.rollout.kv_cache import KVCache, Prefill
from burnish.utils.modules import eval_mode, override_attributes
from burnish.utils.terms import DivergenceError


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are drawn, with the meanings that these names have in vLLM."""

    eos_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    suppressed: tuple[int, ...] = ()
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def truncates_distribution(self) -> bool:
        """Return whether tokens are drawn from another distribution than the one that scores them."""
        return bool(self.top_k or self.top_p < 1 or self.min_p or self.repetition_penalty != 1)

    @property
    def head_options(self) -> dict[str, Any]:
        """Return the keyword arguments that define the policy, and so also apply when a completion is scored."""
        return {"temperature": self.temperature, "suppressed": self.suppressed}


_MAX_BATCH_SIZE = 256  # Each completion of a batch needs a row of logits.
_MIN_STEPS_TO_PREPACK = 16  # With fewer steps, prepacking the weights for decoding costs more than it saves.
_STEPS_BETWEEN_SYNCS = 16  # With fixed shapes. Asking whether all completions have ended waits for the device.


@dataclass(frozen=True)
class SamplingRequest:
    prompt: NDArray[np.int32]
    seeds: Sequence[int]  # One for each completion.
    max_tokens: int
    images: Sequence[ImageSpan] = ()
    source: Prompt | None = None  # A server needs it, because it takes images only inside a chat.


@dataclass(frozen=True)
class Completion:
    """The tokens that were sampled after one prompt. Its arrays are [tokens]."""

    ids: NDArray[np.int32]  # These include the EOS token, if there is one.
    logprobs: NDArray[np.float32]  # Computed with `SamplingParams.head_options`.
    entropies: NDArray[np.float32]  # NaN if a server sampled.
    is_truncated: bool


class Sampler(Protocol):
    def sample(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        """Return each request's completions under the current weights. All ranks call this together."""


class TokenSampler:
    """Draws tokens. A completion's seed fixes its random numbers in advance, whatever the batch and the device."""

    def __init__(
        self, requests: Sequence[SamplingRequest], params: SamplingParams, device: torch.device, tp_group: RankGroup
    ) -> None:
        self._params, self._tp_group = params, tp_group
        self._row_requests = [request for request in requests for _ in request.seeds]
        self.steps = max(request.max_tokens for request in requests)
        bits = [np.random.PCG64(seed).random_raw(self.steps) for request in requests for seed in request.seeds]
        self._uniforms = torch.from_numpy((np.stack(bits) >> 40).astype(np.float32) / 2**24).to(device)
        self._tokens = torch.zeros_like(self._uniforms, dtype=torch.long)
        self._logprobs, self._entropies = torch.zeros_like(self._uniforms), torch.zeros_like(self._uniforms)
        self._lengths = torch.tensor([request.max_tokens for request in self._row_requests], device=device)
        self._eos_ids = torch.tensor(params.eos_token_ids, dtype=torch.long, device=device)
        self._suppressed = torch.tensor(params.suppressed, dtype=torch.long, device=device)
        self._seen: Tensor | None = None

    def draw(self, logits: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Return the next token of each row and whether it is unfinished. Overwrite `logits`, fp32 [rows, vocab]."""
        logits /= self._params.temperature
        if self._params.suppressed:
            logits.index_fill_(1, self._suppressed, torch.finfo(logits.dtype).min / 1e4)
        logprobs = logits.log_softmax(1)
        probs = logprobs.exp()
        self._entropies[rows, step] = -(probs * logprobs).nan_to_num_(nan=0.0).sum(1)
        if self._params.repetition_penalty != 1:
            probs = self._penalize_repetition(logits, rows).softmax(1)
        probs = _truncate(probs, self._params)

        cumulative = probs.cumsum(1)
        quantiles = self._uniforms[rows, step, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, quantiles, right=True).clamp_(max=probs.shape[1] - 1)
        if probs.device.type != "cpu":  # A parallel cumsum can rise, by rounding, at a token of probability 0.
            tokens = torch.where(probs.gather(1, tokens) > 0, tokens, probs.argmax(1, keepdim=True))
        tokens = self._tp_group.broadcast(tokens)  # Tensor-parallel ranks must agree, whatever their rounding.
        self._logprobs[rows, step] = logprobs.gather(1, tokens)[:, 0]
        self._tokens[rows, step] = tokens = tokens[:, 0]
        if self._seen is not None:
            self._seen[rows, tokens] = True
        lengths = self._lengths[rows]
        is_eos = (tokens[:, None] == self._eos_ids).any(1)
        self._lengths[rows] = lengths = torch.where(is_eos, lengths.clamp(max=step + 1), lengths)
        return tokens, lengths > step + 1

    def completions(self) -> list[Completion]:
        """Return what was drawn: one completion for each seed of each request, in order."""
        tokens, logprobs, entropies = (table.cpu().numpy() for table in (self._tokens, self._logprobs, self._entropies))
        completions = []
        for row, length in enumerate(self._lengths.tolist()):
            if np.isnan(logprobs[row, :length]).any():
                problem = "The model's logits are not finite, so it cannot be sampled"
                raise DivergenceError(f"{problem}. Try a lower learning_rate, or bf16 or fp32.")
            ids = tokens[row, :length].astype(np.int32)
            is_truncated = ids[-1] not in self._params.eos_token_ids
            completions.append(Completion(ids, logprobs[row, :length], entropies[row, :length], is_truncated))
        return completions

    def _penalize_repetition(self, logits: Tensor, rows: Tensor) -> Tensor:
        if self._seen is None:
            self._seen = logits.new_zeros(len(self._row_requests), logits.shape[1], dtype=torch.bool)
            for row, request in enumerate(self._row_requests):
                self._seen[row, request.prompt.tolist()] = True
        penalty = self._params.repetition_penalty
        return torch.where(self._seen[rows], torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def _truncate(probs: Tensor, params: SamplingParams) -> Tensor:
    """Apply top-k, top-p and min-p in transformers' order. Together they set one threshold for each row."""
    if not (params.top_k or params.top_p < 1 or params.min_p):
        return probs
    if params.top_k == 1:  # Greedy decoding takes the first of equally likely tokens.
        return torch.zeros_like(probs).scatter_(1, probs.argmax(1, keepdim=True), 1.0)
    threshold = params.min_p * probs.amax(1, keepdim=True)
    if params.top_k or params.top_p < 1:
        ranked = probs.topk(min(params.top_k or probs.shape[1], probs.shape[1])).values
        cumulative = ranked.cumsum(1)
        last_kept = (cumulative < params.top_p * cumulative[:, -1:]).sum(1, keepdim=True)
        threshold = threshold.maximum(ranked.gather(1, last_kept.clamp_(max=ranked.shape[1] - 1)))
    return probs.masked_fill_(probs < threshold, 0)


class LocalSampler:
    """Samples in the training process. With `fixed_shapes`, the default on CUDA, finished rows stay in the batch."""

    def __init__(self, model: CausalLM, fixed_shapes: bool | None = None) -> None:
        self._model = model
        self._fixed_shapes = model.runner.device.type == "cuda" if fixed_shapes is None else fixed_shapes

    def sample(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        """Return each request's completions. Every rank decodes its share and gets them all."""
        model, mesh = self._model, self._model.mesh
        seeds = [(index, seed) for index, request in enumerate(requests) for seed in request.seeds]
        by_request = groupby(seeds[mesh.peers.local_slice(len(seeds))], key=lambda pair: pair[0])
        local_requests = [replace(requests[index], seeds=[seed for _, seed in pairs]) for index, pairs in by_request]
        with (
            torch.no_grad(),
            eval_mode(model.runner.model),
            model.runner.sharded.synchronized_passes(lambda: model.runner.idle_pass([model.hook_point])),
        ):
            local = list(chain.from_iterable(self._generate(batch, sampling) for batch in self._batch(local_requests)))
        completions = chain.from_iterable(world_group().all_gather_object(local if mesh.tensor.rank == 0 else []))
        return [list(islice(completions, len(request.seeds))) for request in requests]

    def _batch(self, requests: Sequence[SamplingRequest]) -> list[list[SamplingRequest]]:
        """Split the requests into batches that fit the KV cache's budget."""
        batches: list[list[SamplingRequest]] = []
        for request in requests:
            extended = [*batches[-1], request] if batches else [request]
            size = sum(len(member.seeds) for member in extended)
            tokens = len(extended) * max(len(member.prompt) for member in extended) + size * request.max_tokens
            if batches and size <= _MAX_BATCH_SIZE and tokens <= self._model.budget.cached:
                batches[-1] = extended
            else:
                batches.append([request])
        return batches

    def _generate(self, requests: list[SamplingRequest], params: SamplingParams) -> list[Completion]:
        runner = self._model.runner
        max_length = max(len(request.prompt) + request.max_tokens for request in requests)
        can_pack = runner.can_pack and runner.can_pack_images(any(request.images for request in requests))
        if can_pack and not runner.virtual_tokens and max_length <= (runner.packed_limit or max_length):
            sampler = TokenSampler(requests, params, runner.device, self._model.mesh.tensor)
            sizes = [len(request.seeds) for request in requests]
            lengths = [len(request.prompt) for request in requests]
            cache = KVCache(lengths, sizes, sampler.steps - 1, runner.device, self._fixed_shapes)
            if (prefilled := self._prefill(requests, cache)) is not None:
                repeats = torch.tensor(sizes, device=runner.device)
                hidden, offsets = (per_prompt.repeat_interleave(repeats, 0) for per_prompt in prefilled)
                self._decode(hidden, offsets, cache, sampler, max_length)
                return sampler.completions()
        return [completion for request in requests for completion in self._generate_with_transformers(request, params)]

    def _prefill(self, requests: list[SamplingRequest], cache: KVCache) -> tuple[Tensor, Tensor] | None:
        """Return the prompts' last hidden states and position offsets, or None if the model runs a layer twice."""
        runner = self._model.runner
        last_hidden, offsets = [], []
        prompts = [[TokenSequence.from_ids(request.prompt, 0, request.images)] for request in requests]
        for batch in self._model.make_micro_batches(prompts):
            layout = Prefill(runner.row(batch), cache, batch.groups.start)
            (hidden,) = runner.run_batch(batch, layout, [self._model.hook_point])
            if len(set(layout.layers)) < len(layout.layers):  # The cache has one entry for each layer.
                return None
            last_hidden.append(hidden[[segment.stop - 1 for segment in batch.segments]])
            offsets.append(self._position_offsets(batch))
        return torch.cat(last_hidden), torch.cat(offsets)

    def _position_offsets(self, batch: TokenBatch) -> Tensor:
        """Return how far each prompt's images shift the positions after it (Qwen-VL's `rope_deltas`), [prompts]."""
        if not any(batch.images):
            return torch.zeros_like(batch.lengths)
        positions = self._model.runner.positions(batch).view(-1, len(batch)).amax(0)
        return torch.stack([segment.sequence(positions).max() + 1 - segment.reach for segment in batch.segments])

    @contextmanager
    def _prepacked_weights(self, rows: int, steps: int) -> Iterator[Callable[[Tensor], Tensor]]:
        """Lay out the weights for fast decoding on a CPU, and yield the function from hidden states to logits."""
        runner, head = self._model.runner, self._model.head
        if runner.has_fp32_head and head.weight is not None and head.weight.dtype != torch.float32:
            upcast = replace(head, weight=head.weight.float())
            yield lambda hidden: upcast.logits(hidden.float())
            return
        if runner.fused is None or runner.sharded.is_sharded or steps < _MIN_STEPS_TO_PREPACK:
            yield head.logits
            return
        # A quantized layer may keep tensors for later passes, and autograd cannot use those of inference mode.
        mode = nullcontext() if getattr(runner.base_model, "is_quantized", False) else torch.inference_mode()
        with mode, runner.fused.decoding(rows, runner.plan.spare_bytes if runner.plan else 0, head.weight) as weight:
            after_matmul = replace(head, weight=None)
            yield head.logits if weight is None else lambda hidden: after_matmul.logits(linear(hidden, weight))

    def _decode(self, hidden: Tensor, offsets: Tensor, cache: KVCache, sampler: TokenSampler, max_length: int) -> None:
        with self._prepacked_weights(len(hidden), sampler.steps) as compute_logits:
            rows = torch.arange(len(hidden), device=hidden.device)
            for step in range(sampler.steps):
                tokens, unfinished = sampler.draw(compute_logits(hidden), rows, step)
                may_sync = not self._fixed_shapes or step % _STEPS_BETWEEN_SYNCS == 0
                if step == sampler.steps - 1 or (may_sync and not unfinished.any()):
                    return
                if not self._fixed_shapes and not unfinished.all():
                    order = cache.drop_finished(unfinished)
                    rows, tokens = rows[order], tokens[order]
                positions = cache.advance(step).clamp_(max=max_length - 1)  # A finished row that stays may run past it.
                (hidden,) = self._model.runner.run(tokens, positions + offsets[rows], cache, [self._model.hook_point])

    def _generate_with_transformers(self, request: SamplingRequest, params: SamplingParams) -> list[Completion]:
        """Decode with the model's own `generate` and cache, forcing it to take the tokens that `TokenSampler` draws."""
        runner = self._model.runner
        sampler = TokenSampler([request], params, runner.device, self._model.mesh.tensor)
        rows = torch.arange(len(request.seeds), device=runner.device)
        virtual = runner.virtual_tokens
        prompt = [0] * len(virtual or ()) + list(request.prompt)  # Placeholders stand for the virtual tokens.
        ids = torch.tensor(prompt, dtype=torch.long, device=runner.device).repeat(len(rows), 1)

        def force_tokens(input_ids: Tensor, logits: Tensor) -> Tensor:
            tokens, _ = sampler.draw(logits.float(), rows, input_ids.shape[1] - ids.shape[1])
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        eos = list(params.eos_token_ids) or None
        config = GenerationConfig(max_new_tokens=request.max_tokens, eos_token_id=eos, pad_token_id=0, use_cache=True)
        # The model's config is replaced, because `generate` would fill the unset fields of ours from it.
        with (
            override_attributes([runner.base_model], generation_config=config),
            use_attn_implementation(runner.config, runner.default_attention),
            runner.head_precision(),
            ExitStack() as stack,
        ):
            cache = stack.enter_context(virtual.fill_for_generate(len(ids), runner.embeddings)) if virtual else {}
            images = [span.image for span in request.images] * len(ids)
            inputs = {"attention_mask": torch.ones_like(ids), "logits_processor": LogitsProcessorList([force_tokens])}
            inputs |= runner.vision.padded_inputs(ids, images) if runner.vision else {}
            runner.base_model.generate(ids, synced_gpus=False, **inputs, **cache)
        return sampler.completions()
