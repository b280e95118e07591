"""The built-in sampler."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain, groupby, islice

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from burnish.core.attributes import overriding
from burnish.core.tokens import TokenSequence
from burnish.kernels.products import linear
from burnish.lm.attention import using_attention
from burnish.lm.batch import TokenBatch
from burnish.lm.check import without_dropout
from burnish.lm.model import LanguageModel
from burnish.parallel.world import everyone
from burnish.rollout.cache import Cache, Prefill
from burnish.rollout.drawing import Drawing
from burnish.rollout.sampling import Request, Sample, Sampling

Logits = Callable[[Tensor], Tensor]
_MOST_SAMPLES = 256  # at once; each has a row of logits
_STEPS_TO_LAY_OUT = 16  # from here, laying out the weights for decoding pays
_STEPS_BETWEEN_CHECKS = 16  # with fixed shapes; asking whether all have ended waits for the device


class LocalSampler:
    """Samples from the model that is being trained, in its own process."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._trunk = model, model.trunk
        self.fixed_shapes = self._trunk.device.type == "cuda"

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """Each rank draws its share of all the samples."""
        trunk, mesh = self._trunk, self._model.mesh
        seeds = [(index, seed) for index, request in enumerate(requests) for seed in request.seeds]
        by_request = groupby(seeds[mesh.peers.share(len(seeds))], key=lambda each: each[0])
        own = [replace(requests[index], seeds=[seed for _, seed in some]) for index, some in by_request]
        with (
            torch.no_grad(),
            without_dropout(trunk.model),
            trunk.spread.in_step(lambda: trunk.idle_pass([self._model.tap])),
        ):
            drawn = [each for wave in self._waves(own) for group in self._wave(wave, sampling) for each in group]
        remaining = chain.from_iterable(everyone().objects(drawn if mesh.tensor.rank == 0 else []))
        return [list(islice(remaining, len(request.seeds))) for request in requests]

    def _waves(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """As many requests at a time as the cache has room for."""
        wave: list[Request] = []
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

    def _wave(self, requests: list[Request], sampling: Sampling) -> list[list[Sample]]:
        trunk, longest = self._trunk, max(len(each.prompt) + each.max_tokens for each in requests)
        packs = trunk.packs and trunk.packs_images(any(each.images for each in requests))
        if packs and longest <= (trunk.packed_limit or longest):
            drawing = Drawing(requests, sampling, trunk.device, self._model.mesh.tensor)
            lengths, sizes = [len(each.prompt) for each in requests], [len(each.seeds) for each in requests]
            cache = Cache(lengths, sizes, drawing.steps - 1, trunk.device, self.fixed_shapes)
            if (found := self._prefill(requests, cache)) is not None:
                hidden, shifts = (each.repeat_interleave(torch.tensor(sizes, device=trunk.device), 0) for each in found)
                with self._decoding(len(hidden), drawing.steps) as logits_of:
                    self._decode(logits_of, hidden, shifts, cache, drawing, longest)
                return drawing.samples()
        return [self._with_own_cache(request, sampling) for request in requests]

    def _prefill(self, requests: list[Request], cache: Cache) -> tuple[Tensor, Tensor] | None:
        """Each prompt's last hidden state, and by how much its images shift the positions that follow.

        None if the model runs a layer twice, which the cache cannot hold.
        """
        found, shifts, trunk = [], [], self._trunk
        for run, batch in self._model.cut([[TokenSequence.trained_from(r.prompt, 0, r.images)] for r in requests]):
            layout = Prefill(trunk.row(batch), cache, run.start)
            (hidden,) = trunk.run_batch(batch, layout, [self._model.tap])
            if len(set(layout.layers)) < len(layout.layers):
                return None
            found.append(hidden[[segment.stop - 1 for segment in batch.segments]])
            shifts.append(self._shifts(batch))
        return torch.cat(found), torch.cat(shifts)

    def _shifts(self, batch: TokenBatch) -> Tensor:
        if not any(batch.images):
            return torch.zeros_like(batch.lengths)
        furthest = self._trunk.positions(batch).view(-1, len(batch)).amax(0)
        return torch.stack([each.sequence(furthest).max() + 1 - each.reach for each in batch.segments])

    @contextmanager
    def _decoding(self, rows: int, steps: int) -> Iterator[Logits]:
        """Makes each step cheap on a CPU, and gives the function from hidden states to logits."""
        trunk, head = self._trunk, self._model.head
        if trunk.fused is None or trunk.spread.is_sharded or steps < _STEPS_TO_LAY_OUT:
            yield head.logits
            return
        # A quantized layer may keep tensors for later passes, which autograd could then not use.
        mode = nullcontext() if getattr(trunk.network, "is_quantized", False) else torch.inference_mode()
        with mode, trunk.fused.decoding(rows, trunk.spare_bytes, head.weight) as weight:
            rest = replace(head, weight=None)
            yield head.logits if weight is None else lambda hidden: rest.logits(linear(hidden, weight))

    def _decode(
        self, logits_of: Logits, hidden: Tensor, shifts: Tensor, cache: Cache, drawing: Drawing, longest: int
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
            (hidden,) = self._trunk.run(tokens, positions + shifts[rows], cache, [self._model.tap])

    def _with_own_cache(self, request: Request, sampling: Sampling) -> list[Sample]:
        """Through `generate`, which is made to take the tokens that `Drawing` draws."""
        network, device = self._trunk.network, self._trunk.device
        drawing = Drawing([request], sampling, device, self._model.mesh.tensor)
        rows = torch.arange(len(request.seeds), device=device)
        ids = torch.tensor(request.prompt, dtype=torch.long, device=device).repeat(len(rows), 1)

        def force(so_far: Tensor, logits: Tensor) -> Tensor:
            tokens, _ = drawing.draw(logits.float(), rows, so_far.shape[1] - ids.shape[1])
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        ends = list(sampling.end_ids) or None
        config = GenerationConfig(max_new_tokens=request.max_tokens, eos_token_id=ends, pad_token_id=0, use_cache=True)
        # `generate` fills what is unset from the settings that the checkpoint came with.
        with (
            overriding([network], generation_config=config),
            using_attention(self._trunk.config, self._trunk.own_attention),
        ):
            forcing = LogitsProcessorList([force])
            vision = self._trunk.vision
            inputs = vision.own_inputs(ids, request.images) if vision is not None and request.images else {}
            network.generate(
                ids, attention_mask=torch.ones_like(ids), logits_processor=forcing, synced_gpus=False, **inputs
            )
        return drawing.samples()[0]
