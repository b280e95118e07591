"""The built-in sampler."""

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

Logits = Callable[[Tensor], Tensor]
_MOST_SAMPLES = 256  # at once; each has a row of logits
_STEPS_TO_LAY_OUT = 16  # from here, laying out the weights for decoding pays
_STEPS_BETWEEN_CHECKS = 16  # with fixed shapes; asking whether all have ended waits for the device


class LocalSampler:
    """Samples from the model that is being trained, in its own process."""

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self.fixed_shapes = self._model.runner.device.type == "cuda"

    def sample(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        """Each rank draws its share of all the samples."""
        runner, mesh = self._model.runner, self._model.mesh
        seeds = [(index, seed) for index, request in enumerate(requests) for seed in request.seeds]
        by_request = groupby(seeds[mesh.peers.local_slice(len(seeds))], key=lambda each: each[0])
        own = [replace(requests[index], seeds=[seed for _, seed in some]) for index, some in by_request]
        with (
            torch.no_grad(),
            eval_mode(runner.model),
            runner.sharded.synchronized_passes(lambda: runner.idle_pass([self._model.hook_point])),
        ):
            drawn = [each for wave in self._waves(own) for group in self._wave(wave, sampling) for each in group]
        remaining = chain.from_iterable(world_group().all_gather_object(drawn if mesh.tensor.rank == 0 else []))
        return [list(islice(remaining, len(request.seeds))) for request in requests]

    def _waves(self, requests: Sequence[SamplingRequest]) -> Iterator[list[SamplingRequest]]:
        """As many requests at a time as the cache has room for."""
        wave: list[SamplingRequest] = []
        for request in requests:
            grown = [*wave, request]
            samples = sum(len(each.seeds) for each in grown)
            tokens = len(grown) * max(len(each.prompt) for each in grown) + samples * request.max_tokens
            if wave and (samples > _MOST_SAMPLES or tokens > self._model.budget.cached):
                yield wave
                grown = [request]
            wave = grown
        if wave:
            yield wave

    def _wave(self, requests: list[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        runner, longest = self._model.runner, max(len(each.prompt) + each.max_tokens for each in requests)
        packs = runner.can_pack and runner.can_pack_images(any(each.images for each in requests))
        if packs and longest <= (runner.packed_limit or longest):
            drawing = TokenSampler(requests, sampling, runner.device, self._model.mesh.tensor)
            lengths, sizes = [len(each.prompt) for each in requests], [len(each.seeds) for each in requests]
            cache = KVCache(lengths, sizes, drawing.steps - 1, runner.device, self.fixed_shapes)
            if (found := self._prefill(requests, cache)) is not None:
                hidden, shifts = (
                    each.repeat_interleave(torch.tensor(sizes, device=runner.device), 0) for each in found
                )
                with self._decoding(len(hidden), drawing.steps) as logits_of:
                    self._decode(logits_of, hidden, shifts, cache, drawing, longest)
                return drawing.samples()
        return [self._with_own_cache(request, sampling) for request in requests]

    def _prefill(self, requests: list[SamplingRequest], cache: KVCache) -> tuple[Tensor, Tensor] | None:
        """Each prompt's last hidden state, and by how much its images shift the positions that follow.

        None if the model runs a layer twice, which the cache cannot hold.
        """
        found, shifts, runner = [], [], self._model.runner
        for run, batch in self._model.make_micro_batches(
            [[TokenSequence.from_ids(r.prompt, 0, r.images)] for r in requests]
        ):
            layout = Prefill(runner.row(batch), cache, run.start)
            (hidden,) = runner.run_batch(batch, layout, [self._model.hook_point])
            if len(set(layout.layers)) < len(layout.layers):
                return None
            found.append(hidden[[segment.stop - 1 for segment in batch.segments]])
            shifts.append(self._shifts(batch))
        return torch.cat(found), torch.cat(shifts)

    def _shifts(self, batch: TokenBatch) -> Tensor:
        if not any(batch.images):
            return torch.zeros_like(batch.lengths)
        furthest = self._model.runner.positions(batch).view(-1, len(batch)).amax(0)
        return torch.stack([each.sequence(furthest).max() + 1 - each.reach for each in batch.segments])

    @contextmanager
    def _decoding(self, rows: int, steps: int) -> Iterator[Logits]:
        """Makes each step cheap on a CPU, and gives the function from hidden states to logits."""
        runner, head = self._model.runner, self._model.head
        if runner.fused is None or runner.sharded.is_sharded or steps < _STEPS_TO_LAY_OUT:
            yield head.logits
            return
        # A quantized layer may keep tensors for later passes, which autograd could then not use.
        mode = nullcontext() if getattr(runner.base_model, "is_quantized", False) else torch.inference_mode()
        with mode, runner.fused.decoding(rows, runner.spare_bytes, head.weight) as weight:
            rest = replace(head, weight=None)
            yield head.logits if weight is None else lambda hidden: rest.logits(linear(hidden, weight))

    def _decode(
        self, logits_of: Logits, hidden: Tensor, shifts: Tensor, cache: KVCache, drawing: TokenSampler, longest: int
    ) -> None:
        rows = torch.arange(len(hidden), device=hidden.device)
        for step in range(drawing.steps):
            tokens, goes_on = drawing.draw(logits_of(hidden), rows, step)
            is_checked = not self.fixed_shapes or step % _STEPS_BETWEEN_CHECKS == 0
            if step == drawing.steps - 1 or (is_checked and not goes_on.any()):
                return
            if not self.fixed_shapes and not goes_on.all():
                order = cache.keep(goes_on)
                rows, tokens = rows[order], tokens[order]
            positions = cache.advance(step).clamp_(max=longest - 1)  # a finished row that stays may run past
            (hidden,) = self._model.runner.run(tokens, positions + shifts[rows], cache, [self._model.hook_point])

    def _with_own_cache(self, request: SamplingRequest, sampling: SamplingParams) -> list[Completion]:
        """Through `generate`, which is made to take the tokens that `Drawing` draws."""
        network, device = self._model.runner.base_model, self._model.runner.device
        drawing = TokenSampler([request], sampling, device, self._model.mesh.tensor)
        rows = torch.arange(len(request.seeds), device=device)
        ids = torch.tensor(request.prompt, dtype=torch.long, device=device).repeat(len(rows), 1)

        def force(so_far: Tensor, logits: Tensor) -> Tensor:
            tokens, _ = drawing.draw(logits.float(), rows, so_far.shape[1] - ids.shape[1])
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        ends = list(sampling.eos_token_ids) or None
        config = GenerationConfig(max_new_tokens=request.max_tokens, eos_token_id=ends, pad_token_id=0, use_cache=True)
        # `generate` fills what is unset from the settings that the checkpoint came with.
        with (
            override_attributes([network], generation_config=config),
            use_attn_implementation(self._model.runner.config, self._model.runner.default_attention),
        ):
            forcing = LogitsProcessorList([force])
            vision = self._model.runner.vision
            inputs = vision.model_inputs(ids, request.images) if vision is not None and request.images else {}
            network.generate(
                ids, attention_mask=torch.ones_like(ids), logits_processor=forcing, synced_gpus=False, **inputs
            )
        return drawing.samples()[0]
