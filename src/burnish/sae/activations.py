"""The language model whose activations an SAE learns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from burnish.config.sae import CaptureConfig
from burnish.data.contexts import ContextPreprocessor
from burnish.data.sequence import TokenSequence
from burnish.distributed.world import world_group
from burnish.models.batch import TokenBatch, TokenBudget
from burnish.models.causal_lm import CausalLM
from burnish.models.hooks import find_hook_point, patch_activations
from burnish.models.loading import (
    ModelSource,
    freeze,
    load_model,
    load_tokenizer,
    model_name,
    move_to_device,
    position_limit,
)
from burnish.models.probes import eval_mode
from burnish.utils.errors import InputError, first_line
from burnish.utils.fingerprint import fingerprint, weights_fingerprint
from burnish.utils.seeds import permutation


class ActivationExtractor:
    """The tokenizer opens at once, so that bad data is found before `load` spends time on weights."""

    model: CausalLM
    fingerprint: str

    def __init__(self, source: ModelSource, tokenizer: Any, args: CaptureConfig) -> None:
        self._source, self._args, self.name = source, args, model_name(source)
        self._options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
        self.tokenizer = load_tokenizer(source, self._options) if tokenizer is None else tokenizer
        self.preprocessor = ContextPreprocessor(self.tokenizer, args)

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        """A model that the user loaded keeps its precision."""
        network = load_model(self._source, self._options)
        if (limit := position_limit(network)) is not None and self._args.context_size > limit:
            raise InputError(f"context_size={self._args.context_size} is more than the model's {limit:,} positions.")
        self.fingerprint = weights_fingerprint(network.parameters())
        network = move_to_device(network, device) if network is self._source else freeze(network, device, dtype)
        self.model = CausalLM(network, dtype)
        tokens = 1024 if device.type == "cpu" else 16_384
        self.model.budget = TokenBudget(tokens, tokens)

    def activations(self, contexts: Sequence[TokenSequence], hooks: Sequence[str]) -> dict[str, Tensor]:
        """For each hook, [kept tokens, width]. The forward pass ends at the last of them."""
        ranks = world_group()
        if len(contexts) < ranks.size:
            return self._activations(contexts, hooks)
        found = self._activations(contexts[ranks.local_slice(len(contexts))], hooks)
        return {name: ranks.all_gather(values) for name, values in found.items()}

    def _activations(self, contexts: Sequence[TokenSequence], hooks: Sequence[str]) -> dict[str, Tensor]:
        hook_points = [find_hook_point(self.model.runner, name) for name in hooks]
        count, filled = sum(each.num_loss_tokens for each in contexts), 0
        found: dict[str, Tensor] = {}
        with self._running():
            for run, batch in self._batches(contexts):
                kept = np.flatnonzero(np.concatenate([each.loss_mask for each in contexts[run]]))
                places = batch.unshared(torch.arange(len(batch), device=batch.input_ids.device))
                places = places[torch.from_numpy(kept).to(places.device)]
                try:
                    read = self.model.runner.read(batch, hook_points)
                except (LookupError, TypeError) as error:
                    raise InputError(f"Cannot read {', '.join(hooks)}: {first_line(error)}.") from error
                for name, values in zip(hooks, read, strict=True):
                    if name not in found:
                        found[name] = values.new_empty(count, values.shape[1])
                    found[name][filled : filled + len(places)] = values[places]
                filled += len(places)
        return found

    def cross_entropy(
        self,
        contexts: Sequence[TokenSequence],
        hooks: Sequence[str] = (),
        change: Callable[[Tensor], Tensor] | None = None,
    ) -> float:
        """The mean loss, with the last hook's kept positions set to `change` of the first hook's."""
        total, count = 0.0, 0
        with self._running(), ExitStack() as stack:
            if change is not None:
                stack.enter_context(self._spliced(hooks[0], hooks[-1], change))
            for _, batch in self._batches(contexts):
                total, count = total - self.model.score(batch).logprobs.sum().item(), count + len(batch.targets)
        return total / max(count, 1)

    @contextmanager
    def _spliced(self, source: str, target: str, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        runner, seen = self.model.runner, {}

        def note_kept(module: nn.Module, args: Any, inputs: dict[str, Any]) -> None:
            ids = inputs["input_ids"]
            positions = inputs.get("position_ids", torch.arange(ids.shape[1], device=ids.device))
            is_main_process = (positions == 0) & self._args.exclude_special_tokens
            seen["kept"] = ~(is_main_process | torch.isin(ids, ids.new_tensor(self.preprocessor.excluded))).flatten()

        def note_input(values: Tensor) -> Tensor:
            seen["input"] = values
            return values

        def splice(values: Tensor) -> Tensor:
            kept = seen["kept"][:, None]
            changed = change(seen["input"].reshape(len(kept), -1)).to(values.dtype)
            return torch.where(kept, changed, values.reshape(len(kept), -1)).view(values.shape)

        with (
            runner.base_model.register_forward_pre_hook(note_kept, with_kwargs=True),
            patch_activations(find_hook_point(runner, source), note_input),
            patch_activations(find_hook_point(runner, target), splice),
        ):
            yield

    def _batches(self, contexts: Sequence[TokenSequence]) -> list[tuple[slice, TokenBatch]]:
        return self.model.make_micro_batches([[TokenSequence.from_ids(each.ids, 1)] for each in contexts])

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.no_grad(), eval_mode(self.model.runner.model):
            yield


Indices = NDArray[np.int64]


class ActivationSource(ABC):
    is_mixed = False  # whether a shuffle of the chunks is a shuffle of the tokens

    def __init__(self, lengths: Indices) -> None:
        self.lengths = lengths
        self.chunks = np.arange(len(lengths))  # those that belong to this source

    @abstractmethod
    def _read(self, chunks: Indices) -> dict[str, Tensor]: ...

    @abstractmethod
    def digest(self) -> str: ...

    def __len__(self) -> int:
        return int(self.lengths[self.chunks].sum())

    def read(self, chunks: Indices) -> dict[str, Tensor]:
        """By hook, [tokens, width]."""
        found = self._read(chunks)
        for hook, values in found.items():
            if not all(each.isfinite() for each in values.aminmax()):
                count = int((~values.isfinite()).any(1).sum())
                raise InputError(f"{count:,} of {len(values):,} activations at {hook} are not finite.")
        return found

    def split(self, tokens: int) -> tuple[Self, Self]:
        """The fewest leading chunks that have `tokens`, and the rest."""
        first, rest = copy(self), copy(self)
        first.chunks, rest.chunks = np.split(self.chunks, [self._count(self.chunks, tokens)])
        return first, rest

    def pieces(self, tokens: int) -> Iterator[Self]:
        rest = self
        while len(rest.chunks):
            first, rest = rest.split(tokens)
            yield first

    def _count(self, chunks: Indices, tokens: int) -> int:
        return int(np.searchsorted(self.lengths[chunks[:tokens]].cumsum(), tokens)) + 1


class TextActivations(ActivationSource):
    def __init__(self, extractor: ActivationExtractor, contexts: Sequence[TokenSequence], hooks: Sequence[str]) -> None:
        super().__init__(np.array([each.num_loss_tokens for each in contexts]))
        self.extractor, self._contexts, self._hooks = extractor, contexts, hooks

    @property
    def contexts(self) -> list[TokenSequence]:
        return [self._contexts[each] for each in self.chunks.tolist()]

    def _read(self, chunks: Indices) -> dict[str, Tensor]:
        return self.extractor.activations([self._contexts[each] for each in chunks], self._hooks)

    def digest(self) -> str:
        return fingerprint([self.contexts, self.extractor.fingerprint])


class TensorActivations(ActivationSource):
    is_mixed = True

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        for each in tensors.values():
            if not (isinstance(each, Tensor) and each.is_floating_point() and each.dim() >= 2 and each.numel()):
                raise InputError("activations must be a tensor of floats with the shape [tokens, width].")
        self._tensors = {name: each.detach().flatten(0, -2) for name, each in tensors.items()}
        count, *others = {len(each) for each in self._tensors.values()}
        if others:
            raise InputError("The activations of all hooks must have the same number of tokens.")
        super().__init__(np.ones(count, np.int64))
        for piece in self.pieces(1 << 14):  # so that a bad value is found before training
            piece.read(piece.chunks)

    def _read(self, chunks: Indices) -> dict[str, Tensor]:
        return {
            name: each.index_select(0, torch.from_numpy(chunks).to(each.device)) for name, each in self._tensors.items()
        }

    def digest(self) -> str:
        return weights_fingerprint(self._tensors.values())


class ActivationStream:
    """A source's tokens without end, its chunks in a new order in each epoch."""

    def __init__(self, source: ActivationSource, seed: int, shuffles: bool) -> None:
        self._source, self._seed, self._shuffles, self._tokens = source, seed, shuffles, len(source)
        self._epoch = lru_cache(maxsize=2)(self._order)

    def read(self, start: int, stop: int) -> dict[str, Tensor]:
        parts, skipped = [], 0
        for epoch in range(start // self._tokens, (stop - 1) // self._tokens + 1):
            chunks, ends = self._epoch(epoch)
            low, high = start - epoch * self._tokens, stop - epoch * self._tokens
            first = int(np.searchsorted(ends, low, side="right"))
            skipped += max(low - (int(ends[first - 1]) if first else 0), 0)
            parts.append(chunks[first : np.searchsorted(ends, high) + 1])
        found = self._source.read(np.concatenate(parts))
        return {hook: values[skipped : skipped + stop - start] for hook, values in found.items()}

    def _order(self, epoch: int) -> tuple[Indices, Indices]:
        chunks = self._source.chunks
        chunks = chunks[permutation(len(chunks), self._seed, "order", epoch)] if self._shuffles else chunks
        return chunks, self._source.lengths[chunks].cumsum()
