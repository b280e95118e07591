"""Two models of one shape, and a sample of text on which to compare them."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn

from burnish.config.sae import CaptureConfig, DiffConfig
from burnish.data.contexts import ContextPreprocessor
from burnish.data.loading import load_examples
from burnish.data.sequence import TokenSequence, first_occurrences, prefix_ids
from burnish.models.batch import TokenBatch, TokenBudget
from burnish.models.causal_lm import CausalLM
from burnish.models.hooks import HookPoint
from burnish.models.loading import (
    ModelSource,
    cast_weights,
    freeze,
    load_model,
    load_tokenizer,
    model_name,
    position_limit,
    try_load_tokenizer,
)
from burnish.models.tokenizer import check_same_vocabulary
from burnish.utils.errors import InputError
from burnish.utils.hardware import find_device
from burnish.utils.seeds import permutation

_PROBE_TOKENS = 4096


class ModelPair:
    """The tokenizers open at once, so that bad data is found before `load` spends time on weights."""

    base: CausalLM
    tuned: CausalLM

    def __init__(self, base: ModelSource, tuned: ModelSource, tokenizer: Any, args: DiffConfig) -> None:
        self._sources, self.args, self.device = (base, tuned), args, find_device(args.use_cpu)
        self._options = {"trust_remote_code": args.trust_remote_code}
        self.tokenizer = tokenizer or load_tokenizer(tuned if model_name(tuned) else base, self._options)
        self._base_tokenizer = try_load_tokenizer(base, self._options)

    def sample(self, dataset: Any, role: str, tokens: int, has_own_columns: bool = False) -> list[TokenSequence]:
        """Distinct contexts in a random order, each with all its tokens as targets."""
        names = ("context_size", "skip_bad_rows", *(() if has_own_columns else ("dataset_text_field", "columns")))
        adds_start = self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]
        capture = CaptureConfig(prepend_bos=adds_start, **{name: getattr(self.args, name) for name in names})
        contexts = load_examples(
            dataset, role, ContextPreprocessor(self.tokenizer, capture), False, "train", tokens
        ).items
        found: dict[bytes, TokenSequence] = {}
        for context in (contexts[each] for each in permutation(len(contexts), self.args.seed, role).tolist()):
            if (key := context.ids.tobytes()) not in found:
                found[key] = context.with_loss_from(1)
                if (tokens := tokens - len(context)) <= 0:
                    break
        return list(found.values())

    def load(self, longest: int) -> None:
        dtype = torch.bfloat16 if self.args.bf16 else torch.float32
        base, tuned = (freeze(self._whole(each), self.device, dtype) for each in self._sources)
        check_same_vocabulary("base model", tuned, base, self.tokenizer, self._base_tokenizer)
        shapes = [{name: [*each.shape] for name, each in model.state_dict().items()} for model in (base, tuned)]
        for name in sorted(shapes[0].keys() | shapes[1].keys()):
            if (own := shapes[0].get(name, "missing")) != (other := shapes[1].get(name, "missing")):
                raise InputError(
                    f"The models have different shapes: {name} is {own} in the base and {other} in the other."
                )
        if (limit := position_limit(base)) is not None and longest > limit:
            raise InputError(
                f"A context has {longest:,} tokens, but the models have {limit:,} positions. Lower context_size."
            )
        self.base, self.tuned = CausalLM(base, dtype), CausalLM(tuned, dtype)
        tokens = 512 if self.device.type == "cpu" else 1024  # features are judged with a backward pass, in fp32
        if not self.base.runner.can_pack or longest > (self.base.runner.packed_limit or longest):
            tokens = 1  # a context at a time, so that a batch is still one pass without padding
        for model in (self.base, self.tuned):
            model.budget, model.runner.can_share_prefixes = (
                TokenBudget(tokens, tokens),
                False,
            )  # so a row is its contexts end to end

    def batches(self, contexts: Sequence[TokenSequence]) -> Iterator[tuple[slice, TokenBatch]]:
        """Each with its place among the contexts' tokens."""
        start = 0
        for _, batch in self.base.make_micro_batches([[each] for each in contexts]):
            yield slice(start, start := start + len(batch)), batch

    def loss(self, contexts: Sequence[TokenSequence]) -> tuple[float, float]:
        """The base's and the tuned model's, a token."""
        batches, count = [batch for _, batch in self.batches(contexts)], sum(each.num_loss_tokens for each in contexts)
        base, tuned = (
            -sum(model.score(each).logprobs.sum().item() for each in batches) for model in (self.base, self.tuned)
        )
        return base / count, tuned / count

    def layers(self, contexts: Sequence[TokenSequence]) -> list[dict[str, Any]]:
        """Each layer's change in weights, and in its output on the first contexts, relative to the base's size.

        For the output that is a mean over tokens, since the norm of a few is often far above all others.
        """
        pairs = list(zip(self.base.runner.layers, self.tuned.runner.layers, strict=True))
        contexts = contexts[: int(np.searchsorted(np.cumsum(list(map(len, contexts))), _PROBE_TOKENS)) + 1]
        sums, is_new = torch.zeros(len(pairs)), torch.from_numpy(first_occurrences(prefix_ids(contexts)))
        for place, batch in self.batches(contexts if pairs else []):
            base, tuned = (
                m.runner.read(batch, [HookPoint(each, "output") for each in m.runner.layers])
                for m in (self.base, self.tuned)
            )
            sums += torch.stack(list(map(_change_by_token, base, tuned))).cpu()[:, is_new[place]].sum(1)
        means = (sums / is_new.sum()).tolist()
        return [
            {"layer": index, "weights": _relative(_weight_squares(*pair)), "stream": means[index]}
            for index, pair in enumerate(pairs)
        ]

    def changes_outside_layers(self) -> dict[str, float]:
        """Of the embeddings, and of the rest, such as the last norm and a head of its own."""
        runner = self.base.runner
        embeddings = set(map(id, runner.base_model.get_input_embeddings().parameters()))
        in_layers = {id(each) for layer in runner.layers for each in layer.parameters()}
        sums = {"embedding_change": torch.zeros(2), "other_change": torch.zeros(2)}
        tuned = dict(self.tuned.runner.base_model.named_parameters(remove_duplicate=False))
        for name, weight in runner.base_model.named_parameters():
            if id(weight) not in in_layers:
                sums["embedding_change" if id(weight) in embeddings else "other_change"] += _squares(
                    weight, tuned[name]
                )
        return {name: _relative(each) for name, each in sums.items()}

    def _whole(self, source: ModelSource) -> Any:
        """A model of our own, with any adapter merged in."""
        model = deepcopy(source) if isinstance(source, nn.Module) else load_model(source, self._options)
        if not isinstance(model, PeftModel):
            return model
        cast_weights(model.parameters(), torch.float32)
        return model.merge_and_unload()


def _change_by_token(base: Tensor, tuned: Tensor) -> Tensor:
    return (tuned.float() - base).norm(dim=1) / base.float().norm(dim=1).clamp(min=1e-30)


def _squares(base: Tensor, tuned: Tensor) -> Tensor:
    """Of the difference, and of the base."""
    parts = zip(base.flatten().split(1 << 20), tuned.flatten().split(1 << 20), strict=True)
    squares = [torch.stack([(b.float() - a).square().sum(), a.float().square().sum()]) for a, b in parts]
    return torch.stack(squares).sum(0).cpu()


def _weight_squares(base: nn.Module, tuned: nn.Module) -> Tensor:
    return torch.stack([_squares(*each) for each in zip(base.parameters(), tuned.parameters(), strict=True)]).sum(0)


def _relative(squares: Tensor) -> float:
    return (squares[0] / squares[1].clamp(min=1e-30)).sqrt().item()
