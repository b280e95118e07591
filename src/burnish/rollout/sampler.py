"""The built-in sampler, which decodes with the model that is being trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain, groupby, islice

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from burnish.data.sequence import TokenSequence
from burnish.distributed.world import world_group
from burnish.kernels.layers import linear
from burnish.models.attention import use_attn_implementation
from burnish.models.batch import TokenBatch
from burnish.models.causal_lm import CausalLM
from burnish.models.probes import eval_mode
from burnish.rollout.kv_cache import KVCache, Prefill
from burnish.rollout.sampling import Completion, SamplingParams, SamplingRequest, TokenSampler
from burnish.utils.modules import override_attributes

_MAX_BATCH_SIZE = 256  # Each completion of a batch needs a row of logits.
_MIN_STEPS_TO_PREPACK = 16  # With fewer steps, prepacking the weights for decoding costs more than it saves.
_STEPS_BETWEEN_SYNCS = 16  # With fixed shapes. Asking whether all completions have ended waits for the device.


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
        if can_pack and max_length <= (runner.packed_limit or max_length):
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
        for span, batch in self._model.make_micro_batches(prompts):
            layout = Prefill(runner.row(batch), cache, span.start)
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
        if runner.fused is None or runner.sharded.is_sharded or steps < _MIN_STEPS_TO_PREPACK:
            yield head.logits
            return
        # A quantized layer may keep tensors for later passes, and autograd cannot use those of inference mode.
        mode = nullcontext() if getattr(runner.base_model, "is_quantized", False) else torch.inference_mode()
        with mode, runner.fused.decoding(rows, runner.spare_bytes, head.weight) as weight:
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
        ids = torch.tensor(request.prompt, dtype=torch.long, device=runner.device).repeat(len(rows), 1)

        def force_tokens(input_ids: Tensor, logits: Tensor) -> Tensor:
            tokens, _ = sampler.draw(logits.float(), rows, input_ids.shape[1] - ids.shape[1])
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        eos = list(params.eos_token_ids) or None
        config = GenerationConfig(max_new_tokens=request.max_tokens, eos_token_id=eos, pad_token_id=0, use_cache=True)
        # The model's config is replaced, because `generate` would fill the unset fields of ours from it.
        with (
            override_attributes([runner.base_model], generation_config=config),
            use_attn_implementation(runner.config, runner.default_attention),
        ):
            inputs = runner.vision.model_inputs(ids, request.images) if runner.vision and request.images else {}
            processors = LogitsProcessorList([force_tokens])
            runner.base_model.generate(
                ids, attention_mask=torch.ones_like(ids), logits_processor=processors, synced_gpus=False, **inputs
            )
        return sampler.completions()
