"""Where an SAE's activations come from: a language model reading text, ready tensors, or a cache on disk."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from burnish.config.sae import CaptureConfig
from burnish.data.contexts import ContextPreprocessor
from burnish.data.sequence import TokenSequence
from burnish.distributed import world_group
from burnish.models import CausalLM, ModelSource, TokenBatch, TokenBudget, loading
from burnish.models.hooks import find_hook_point, hooks_by_model_class, patch_activations
from burnish.models.sizes import LayerWidths, hidden_size
from burnish.sae.files import JsonObject
from burnish.sae.intervening import InterventionHooks
from burnish.utils import InputError, first_line, logger, suggest
from burnish.utils.fingerprint import fingerprint, weights_fingerprint
from burnish.utils.modules import eval_mode
from burnish.utils.seeds import permutation
from burnish.utils.text import check_format, read_json_file
from burnish.utils.transfers import to_device

Contexts = Sequence[TokenSequence]
Indices = NDArray[np.int64]
Patch = Callable[[Tensor], Tensor]
FORMAT = 1
WATCHED = "watch/"
_MANIFEST = "activations.json"
_MAX_MANIFEST_MEGABYTES = 100
_SHARD_TOKENS = 1 << 16
_CHUNK_TOKENS = 64  # These tokens are read together, as those of a context would be.


class ActivationExtractor:
    """Runs a language model for its activations. Weights wait for `load`, so that bad data is found first."""

    model: CausalLM
    fingerprint: str
    interventions: InterventionHooks | None = None  # Each Watch among them is read as the hook `watch/NAME`.

    def __init__(self, source: ModelSource, tokenizer: PreTrainedTokenizerBase | None, args: CaptureConfig) -> None:
        self._source, self._args, self.name = source, args, loading.model_name(source)
        self._options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
        self.tokenizer = loading.load_tokenizer(source, self._options) if tokenizer is None else tokenizer
        self.preprocessor = ContextPreprocessor(self.tokenizer, args)

    def load(self, device: torch.device, dtype: torch.dtype, meta: bool = False) -> None:
        """Load the model onto `device`, or with `meta` its config. One that the user passed in keeps its precision."""
        model = loading.load_model(self._source, self._options, meta=meta)
        if (limit := loading.position_limit(model)) is not None and self._args.context_size > limit:
            raise InputError(f"context_size={self._args.context_size} is more than the model's {limit:,} positions.")
        self.fingerprint = weights_fingerprint(model.parameters())
        model = loading.move_to_device(model, device) if model is self._source else loading.freeze(model, device, dtype)
        tokens = 1024 if device.type == "cpu" else 16_384
        self.model = CausalLM(model, dtype, budget=TokenBudget(tokens, tokens))

    def metadata(self, hooks: Sequence[str]) -> JsonObject:
        """Return what a saved SAE or a cache records of how the activations of these hooks were captured."""
        version = {key: value for key, value in self._options.items() if key in ("revision", "subfolder")}
        model = {"model_name": self.name, "model_class_name": "AutoModelForCausalLM"}
        names = ("context_size", "prepend_bos", "exclude_special_tokens")
        spellings = {"hooks_by_model_class": hooks_by_model_class(self.model.runner.model, hooks)} if hooks else {}
        settings = {name: getattr(self._args, name) for name in names}
        return {**model, "model_from_pretrained_kwargs": version, **settings, **spellings}

    def needs(self) -> tuple[int, int]:
        """Return the bytes of the model's weights, and of the tensors that a layer holds in a pass."""
        runner, tokens = self.model.runner, max(self.model.budget.limit, self._args.context_size)
        layers = LayerWidths.of(runner.config, runner.layers)
        widest = max(2 * queries + 2 * keys + 3 * inner for queries, keys, inner in layers)
        itemsize = runner.base_model.get_input_embeddings().weight.itemsize
        weights = sum(weight.nbytes for weight in runner.model.parameters())
        return weights, tokens * (itemsize * widest + 16 * hidden_size(runner.config))

    def empty_activations(self, hook: str, d_in: int | None) -> Tensor:
        """Return no tokens of a hook's activations, as [0, width]. The model needs no weights for this."""
        if hook.startswith(WATCHED):
            return torch.empty(0, 1)
        runner = self.model.runner
        point, width = find_hook_point(runner.model, hook), hidden_size(runner.config)
        if isinstance(point.module, nn.Linear | Conv1D):
            is_first = (point.side == "input") == isinstance(point.module, Conv1D)  # That one's weight is transposed.
            width = point.module.weight.shape[0 if is_first else 1]
        elif next(point.module.parameters(), None) is None:
            if d_in is None:
                raise InputError(f"The width of {hook} is not known without the model's weights. Set d_in.")
            width = d_in
        return torch.empty(0, width, dtype=runner.base_model.get_input_embeddings().weight.dtype)

    def activations(self, contexts: Contexts, hooks: Sequence[str]) -> dict[str, Tensor]:
        """Return [tokens, width] by hook for the tokens in the contexts' loss masks. The ranks share the work."""
        ranks = world_group()
        if len(contexts) < ranks.size:
            return self._extract(contexts, hooks)
        local = self._extract(contexts[ranks.local_slice(len(contexts))], hooks)
        return {hook: ranks.all_gather(values) for hook, values in local.items()}

    @torch.no_grad()
    def _extract(self, contexts: Contexts, hooks: Sequence[str]) -> dict[str, Tensor]:
        hook_points = [find_hook_point(self.model.runner.model, name) for name in hooks if not name.startswith(WATCHED)]
        activations: dict[str, Tensor] = {}
        filled = 0
        with eval_mode(self.model.runner.model):
            for batch in self._micro_batches(contexts):
                kept = np.flatnonzero(np.concatenate([context.loss_mask for context in contexts[batch.groups]]))
                indices = batch.unshared(torch.arange(len(batch), device=batch.input_ids.device))
                indices = indices[to_device(kept, indices.device)]
                try:
                    if self.interventions is not None and len(hook_points) < len(hooks):
                        (_, *outputs), watched = self.interventions.read(self.model, batch, *hook_points)
                        outputs += watched
                    else:
                        outputs = self.model.runner.read(batch, hook_points)
                except (LookupError, TypeError) as error:
                    raise InputError(f"Cannot read {', '.join(hooks)}: {first_line(error)}.") from error
                for hook, values in zip(hooks, outputs, strict=True):
                    if hook not in activations:
                        total = sum(context.num_loss_tokens for context in contexts)
                        activations[hook] = values.new_empty(total, values.shape[1])
                    activations[hook][filled : filled + len(indices)] = values[indices]
                filled += len(indices)
        return activations

    @torch.no_grad()
    def cross_entropy(self, contexts: Contexts, hooks: Sequence[str] = (), sae: Patch | None = None) -> float:
        """Return the model's mean loss, with `sae` of the first hook's activations spliced in at the last hook."""
        total, count = 0.0, 0
        with eval_mode(self.model.runner.model), self._splice(hooks[0], hooks[-1], sae) if sae else nullcontext():
            for batch in self._micro_batches(contexts):
                total -= self.model.score(batch).logprobs.sum().item()
                count += len(batch.targets)
        return total / max(count, 1)

    @contextmanager
    def _splice(self, hook_in: str, hook_out: str, sae: Patch) -> Iterator[None]:
        """Splice `sae` in, except at the kinds of token that it was not trained on."""
        current: dict[str, Tensor] = {}  # the tensors of the running forward pass

        def record_mask(module: nn.Module, args: object, inputs: dict[str, Tensor]) -> None:
            ids = inputs["input_ids"]
            positions = inputs.get("position_ids", torch.arange(ids.shape[1], device=ids.device))
            is_first = (positions == 0) & self._args.exclude_special_tokens
            current["mask"] = ~(is_first | torch.isin(ids, ids.new_tensor(self.preprocessor.excluded))).flatten()

        def record_input(values: Tensor) -> Tensor:
            current["input"] = values
            return values

        def splice(values: Tensor) -> Tensor:
            mask = current["mask"][:, None]
            reconstruction = sae(current["input"].reshape(len(mask), -1)).to(values.dtype)
            return torch.where(mask, reconstruction, values.reshape(len(mask), -1)).view(values.shape)

        with (
            self.model.runner.base_model.register_forward_pre_hook(record_mask, with_kwargs=True),
            patch_activations(find_hook_point(self.model.runner.model, hook_in), record_input),
            patch_activations(find_hook_point(self.model.runner.model, hook_out), splice),
        ):
            yield

    def _micro_batches(self, contexts: Contexts) -> list[TokenBatch]:
        return self.model.make_micro_batches([[TokenSequence.from_ids(context.ids, 1)] for context in contexts])


class ActivationSource(ABC):
    """Activations that are read in chunks, such as the tokens of one context. Its length is its number of tokens."""

    is_mixed = False  # It is true if every chunk is one token, so that shuffling the chunks shuffles the tokens.

    def __init__(self, lengths: Indices) -> None:
        self.lengths = lengths  # the number of tokens in every chunk
        self.chunks = np.arange(len(lengths))  # the chunks that are left after a `split`

    @abstractmethod
    def _read(self, chunks: Indices) -> dict[str, Tensor]: ...

    @abstractmethod
    def digest(self) -> str:
        """Return a fingerprint of the activations, by which a resumed run recognises its data."""

    def __len__(self) -> int:
        return int(self.lengths[self.chunks].sum())

    def read(self, chunks: Indices) -> dict[str, Tensor]:
        """Return the chunks' activations by hook, as [tokens, width]."""
        activations = self._read(chunks)
        for hook, values in activations.items():
            if not torch.stack(values.aminmax()).isfinite().all():
                count = int((~values.isfinite()).any(1).sum())
                raise InputError(f"{count:,} of {len(values):,} activations at {hook} are not finite.")
        return activations

    def split(self, tokens: int) -> tuple[Self, Self]:
        """Return a source of the fewest leading chunks that hold `tokens`, and a source of the rest."""
        count = int(np.searchsorted(self.lengths[self.chunks[:tokens]].cumsum(), tokens)) + 1
        first, rest = copy(self), copy(self)
        first.chunks, rest.chunks = np.split(self.chunks, [count])
        return first, rest

    def sample(self, tokens: int, seed: int) -> tuple[Self, Self]:
        """Return what `split` does, but of random chunks. Both sources keep the order of the data."""
        shuffled = copy(self)
        shuffled.chunks = self.chunks[permutation(len(self.chunks), seed, "held out")]
        first, rest = shuffled.split(tokens)
        first.chunks, rest.chunks = np.sort(first.chunks), np.sort(rest.chunks)
        return first, rest

    def pieces(self, tokens: int) -> Iterator[Self]:
        """Yield consecutive sources of about `tokens` tokens."""
        rest = self
        while len(rest.chunks):
            first, rest = rest.split(tokens)
            yield first


class TextActivations(ActivationSource):
    """Activations that a model computes whenever they are read. A chunk is one context."""

    def __init__(self, extractor: ActivationExtractor, contexts: Contexts, hooks: Sequence[str]) -> None:
        super().__init__(np.array([context.num_loss_tokens for context in contexts]))
        self.extractor, self._contexts, self.hooks = extractor, contexts, hooks

    @property
    def contexts(self) -> list[TokenSequence]:
        return [self._contexts[chunk] for chunk in self.chunks.tolist()]

    def _read(self, chunks: Indices) -> dict[str, Tensor]:
        return self.extractor.activations([self._contexts[chunk] for chunk in chunks], self.hooks)

    def digest(self) -> str:
        return fingerprint([self.contexts, self.extractor.fingerprint])


class TensorActivations(ActivationSource):
    """Activations that the user passed in, as one tensor of [..., width] for every hook."""

    is_mixed = True

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        for tensor in tensors.values():
            if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dim() >= 2 and tensor.numel()):
                raise InputError("activations must be a tensor of floats with the shape [tokens, width].")
        self._tensors = {name: tensor.detach().flatten(0, -2) for name, tensor in tensors.items()}
        count, *others = set(map(len, self._tensors.values()))
        if others:
            raise InputError("The activations of all hooks must have the same number of tokens.")
        super().__init__(np.ones(count, np.int64))
        for piece in self.pieces(1 << 14):  # Reading finds a bad value before training starts.
            piece.read(piece.chunks)

    def _read(self, chunks: Indices) -> dict[str, Tensor]:
        return {
            name: tensor.index_select(0, to_device(chunks, tensor.device)) for name, tensor in self._tensors.items()
        }

    def digest(self) -> str:
        return weights_fingerprint(self._tensors.values())


class ActivationStream:
    """Repeats a source's tokens without end. If it shuffles, the chunks have a new order in every epoch."""

    def __init__(self, source: ActivationSource, seed: int, shuffles: bool) -> None:
        self._source, self._seed, self._shuffles = source, seed, shuffles
        self._tokens = len(source)
        self._epoch = lru_cache(maxsize=2)(self._epoch_order)

    def read(self, start: int, stop: int) -> dict[str, Tensor]:
        """Return the tokens `start:stop` of the stream by hook, as [tokens, width]."""
        parts, skipped = [], 0
        for epoch in range(start // self._tokens, (stop - 1) // self._tokens + 1):
            chunks, ends = self._epoch(epoch)
            low, high = start - epoch * self._tokens, stop - epoch * self._tokens
            first = int(np.searchsorted(ends, low, side="right"))
            skipped += max(low - (int(ends[first - 1]) if first else 0), 0)
            parts.append(chunks[first : np.searchsorted(ends, high) + 1])
        activations = self._source.read(np.concatenate(parts))
        return {hook: values[skipped : skipped + stop - start] for hook, values in activations.items()}

    def _epoch_order(self, epoch: int) -> tuple[Indices, Indices]:
        chunks = self._source.chunks
        chunks = chunks[permutation(len(chunks), self._seed, "order", epoch)] if self._shuffles else chunks
        return chunks, self._source.lengths[chunks].cumsum()


def write_cache(folder: Path, source: ActivationSource, metadata: JsonObject) -> None:
    """Write all of a source's activations to `folder`."""
    shards: list[JsonObject] = []
    total = len(source)
    for number, piece in enumerate(source.pieces(_SHARD_TOKENS)):
        activations = piece.read(piece.chunks)
        shards.append({"file": f"shard-{number:05}.safetensors", "tokens": len(piece)})
        save_file({hook: values.cpu() for hook, values in activations.items()}, folder / shards[-1]["file"])
        logger.info(f"Stored {sum(shard['tokens'] for shard in shards):,} of {total:,} tokens.")
    manifest = {"format": FORMAT, "hooks": list(activations), "digest": source.digest(), "metadata": metadata}
    (folder / _MANIFEST).write_text(json.dumps(manifest | {"shards": shards}, indent=2) + "\n", encoding="utf-8")


class CachedActivations(ActivationSource):
    def __init__(self, folder: Path, hooks: list[str] | None) -> None:
        """Open the cache in `folder` for `hooks`, or by default for all hooks that it has."""
        self._locations: list[tuple[Path, slice]] = []
        manifest = read_json_file(folder / _MANIFEST, _MAX_MANIFEST_MEGABYTES)
        check_format(manifest.get("format"), FORMAT, folder / _MANIFEST)
        try:
            self.hooks: list[str] = hooks or list(manifest["hooks"])
            self.metadata, self._digest = dict(manifest["metadata"]), str(manifest["digest"])
            stored = manifest["hooks"]
            if missing := set(self.hooks) - set(stored):
                raise ValueError(f"it has {', '.join(stored)}, not {min(missing)}.{suggest(min(missing), stored)}")
            widths = {
                self._add_shard(folder / Path(shard["file"]).name, shard["tokens"]) for shard in manifest["shards"]
            }
            if not self.hooks or not self._locations:
                raise ValueError("it holds none.")
            if len(widths) > 1:
                raise ValueError("its shards differ in width, so they are not of one cache.")
        except KeyError as error:
            raise InputError(f"Cannot read the activations in {folder}: {_MANIFEST} lacks {error}.") from None
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Cannot read the activations in {folder}: {first_line(error)}") from None
        super().__init__(np.array([rows.stop - rows.start for _, rows in self._locations], np.int64))

    def _add_shard(self, file: Path, tokens: int) -> tuple[int, ...]:
        """Add a shard's chunks, and return its width for each hook."""
        try:
            with safe_open(file, framework="pt") as shard:
                shapes = [shard.get_slice(hook).get_shape() for hook in self.hooks]
        except SafetensorError as error:
            raise ValueError(f"{file.name} is damaged or cut short ({error}).") from None
        if any(len(shape) != 2 or shape[0] != tokens or not shape[1] for shape in shapes):
            raise ValueError(f"{file.name} does not hold {tokens!r} tokens as [tokens, width].")
        starts = range(0, tokens, _CHUNK_TOKENS)
        self._locations += [(file, slice(start, min(start + _CHUNK_TOKENS, tokens))) for start in starts]
        return tuple(width for _, width in shapes)

    def _read(self, chunks: Indices) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = {hook: [] for hook in self.hooks}
        for file, rows in (self._locations[chunk] for chunk in chunks):
            with safe_open(file, framework="pt") as shard:
                for hook, tensors in parts.items():
                    tensors.append(shard.get_slice(hook)[rows].clone())
        return {hook: torch.cat(tensors) for hook, tensors in parts.items()}

    def digest(self) -> str:
        return self._digest
