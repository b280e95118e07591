"""The language model whose activations an SAE learns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.config.sae import CaptureConfig
from burnish.core.errors import InputError, first_line
from burnish.core.fingerprint import weights_fingerprint
from burnish.core.tokens import TokenSequence
from burnish.data.contexts import ContextEncoder
from burnish.lm.batch import TokenBatch
from burnish.lm.check import without_dropout
from burnish.lm.cutting import TokenBudget
from burnish.lm.loading import ModelSource, freeze, load_model, load_tokenizer, name_of, place, position_limit
from burnish.lm.model import LanguageModel
from burnish.lm.sites import find_site, rewriting
from burnish.parallel.world import everyone


class Subject:
    """The tokenizer opens at once, so that bad data is found before `load` spends time on weights."""

    model: LanguageModel
    fingerprint: str

    def __init__(self, source: ModelSource, tokenizer: Any, args: CaptureConfig) -> None:
        self._source, self._args, self.name = source, args, name_of(source)
        self._options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
        self.tokenizer = load_tokenizer(source, self._options) if tokenizer is None else tokenizer
        self.encoder = ContextEncoder(self.tokenizer, args)

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        """A model that the user loaded keeps its precision."""
        network = load_model(self._source, self._options)
        if (limit := position_limit(network)) is not None and self._args.context_size > limit:
            raise InputError(f"context_size={self._args.context_size} is more than the model's {limit:,} positions.")
        self.fingerprint = weights_fingerprint(network.parameters())
        network = place(network, device) if network is self._source else freeze(network, device, dtype)
        self.model = LanguageModel(network, dtype)
        tokens = 1024 if device.type == "cpu" else 16_384
        self.model.budget = TokenBudget(tokens, tokens)

    def activations(self, contexts: Sequence[TokenSequence], hooks: Sequence[str]) -> dict[str, Tensor]:
        """For each hook, [kept tokens, width]. The forward pass ends at the last of them."""
        ranks = everyone()
        if len(contexts) < ranks.size:
            return self._activations(contexts, hooks)
        found = self._activations(contexts[ranks.share(len(contexts))], hooks)
        return {name: ranks.gather(values) for name, values in found.items()}

    def _activations(self, contexts: Sequence[TokenSequence], hooks: Sequence[str]) -> dict[str, Tensor]:
        taps = [find_site(self.model.trunk, name) for name in hooks]
        count, filled = sum(each.trained_count for each in contexts), 0
        found: dict[str, Tensor] = {}
        with self._running():
            for run, batch in self._batches(contexts):
                kept = np.flatnonzero(np.concatenate([each.trained for each in contexts[run]]))
                places = batch.unshared(torch.arange(len(batch), device=batch.tokens.device))
                places = places[torch.from_numpy(kept).to(places.device)]
                try:
                    read = self.model.trunk.read(batch, taps)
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
        trunk, seen = self.model.trunk, {}

        def note_kept(module: nn.Module, args: Any, inputs: dict[str, Any]) -> None:
            ids = inputs["input_ids"]
            positions = inputs.get("position_ids", torch.arange(ids.shape[1], device=ids.device))
            is_first = (positions == 0) & self._args.exclude_special_tokens
            seen["kept"] = ~(is_first | torch.isin(ids, ids.new_tensor(self.encoder.excluded))).flatten()

        def note_input(values: Tensor) -> Tensor:
            seen["input"] = values
            return values

        def splice(values: Tensor) -> Tensor:
            kept = seen["kept"][:, None]
            changed = change(seen["input"].reshape(len(kept), -1)).to(values.dtype)
            return torch.where(kept, changed, values.reshape(len(kept), -1)).view(values.shape)

        with (
            trunk.network.register_forward_pre_hook(note_kept, with_kwargs=True),
            rewriting(find_site(trunk, source), note_input),
            rewriting(find_site(trunk, target), splice),
        ):
            yield

    def _batches(self, contexts: Sequence[TokenSequence]) -> list[tuple[slice, TokenBatch]]:
        return self.model.cut([[TokenSequence.trained_from(each.ids, 1)] for each in contexts])

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.no_grad(), without_dropout(self.model.trunk.model):
            yield
