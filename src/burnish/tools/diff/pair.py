"""Two models of the same shape: running them, and how their weights and their layers' outputs differ."""

import sys
from collections.abc import Iterator, Sequence
from copy import deepcopy

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.config.sae import DiffConfig
from burnish.data.sequence import TokenSequence, first_occurrences, prefix_ids
from burnish.models import CausalLM, ModelSource, TokenBatch, TokenBudget, loading
from burnish.models.batch import split_into_micro_batches
from burnish.models.hooks import HookPoint
from burnish.models.parts import position_limit
from burnish.models.placement import cast_weights, freeze
from burnish.models.tokenizer import Tokenizer, check_same_vocabulary, eos_token_ids
from burnish.rollout.requests import Completion, SamplingParams, SamplingRequest
from burnish.rollout.sampler import LocalSampler
from burnish.utils import InputError
from burnish.utils.hardware import find_device

ANSWER_TOKENS = 24
_LAYER_TOKENS, _CACHED_TOKENS = 4096, 8192


class ModelPair:
    """A base and a tuned model. Only the tokenizers load at once, so that bad data is found before weights are read."""

    def __init__(self, base: ModelSource, tuned: ModelSource, tokenizer: Tokenizer | None, args: DiffConfig) -> None:
        self.args, self.device, self.sources = args, find_device(args.use_cpu), (base, tuned)
        self._kwargs = {"trust_remote_code": args.trust_remote_code}
        self.tokenizer = tokenizer or loading.load_tokenizer(tuned if loading.model_name(tuned) else base, self._kwargs)
        self._base_tokenizer = loading.try_load_tokenizer(base, self._kwargs)

    def load(self, max_length: int) -> None:
        """Load both models, and check that they can be compared on contexts of `max_length` tokens."""
        dtype = torch.bfloat16 if self.args.bf16 else torch.float32
        base, tuned = (freeze(self._load_merged(source), self.device, dtype) for source in self.sources)
        check_same_vocabulary("base model", tuned, base, self.tokenizer, self._base_tokenizer)
        shapes = [{name: [*tensor.shape] for name, tensor in model.state_dict().items()} for model in (base, tuned)]
        for name in sorted(shapes[0].keys() | shapes[1].keys()):
            old, new = (shape.get(name, "missing") for shape in shapes)
            if old != new:
                raise InputError(f"The base and tuned models have different shapes: {name} is {old} and {new}.")
        if (limit := position_limit(base)) is not None and max_length > limit:
            raise InputError(f"A context has {max_length:,} tokens, but the models take {limit:,}. Lower context_size.")
        self._positions = limit or sys.maxsize
        self.longest_prompt = self._positions - 1
        tokens = 1024  # Evaluating features needs a backward pass in fp32.
        budget = TokenBudget(tokens, tokens, max(_CACHED_TOKENS, 2 * max_length))
        self.models = [CausalLM(model, dtype, budget=budget) for model in (base, tuned)]
        self._samplers = {model: LocalSampler(model) for model in self.models}
        self._eos_ids = tuple({token for model in (base, tuned) for token in eos_token_ids(model, self.tokenizer)})
        self.base, self.tuned = self.models
        packed_limit = self.base.runner.packed_limit or sys.maxsize
        self._packs = self.base.runner.can_pack and max_length + ANSWER_TOKENS <= packed_limit

    def batches(self, contexts: Sequence[TokenSequence]) -> Iterator[tuple[slice, TokenBatch]]:
        """Yield micro-batches that need no padding, with the span of the concatenated contexts that they cover."""
        start = 0
        for chunk in [contexts] if self._packs else [[context] for context in contexts]:
            groups = [[context] for context in chunk]
            for part in split_into_micro_batches(groups, self.base.budget, share=False):
                batch = TokenBatch.from_groups(groups, part, self.device, share=False)
                yield slice(start, start + len(batch)), batch
                start += len(batch)

    def read(self, model: CausalLM, batch: TokenBatch, hook_points: Sequence[HookPoint]) -> list[Tensor]:
        """Return the activations [tokens, width] of such a batch. A prefix that its contexts share is computed once."""
        shared = TokenBatch.of(batch.sequences, self.device, model.runner.can_share_prefixes)
        return list(map(shared.unshared, model.runner.read(shared, hook_points)))

    def greedy(self, model: CausalLM, prompts: Sequence[np.ndarray], tokens: int = ANSWER_TOKENS) -> list[Completion]:
        """Return a model's likeliest answer to each prompt, as far as so many tokens."""
        requests = [SamplingRequest(ids, [0], min(tokens, self._positions - len(ids))) for ids in prompts]
        return [each for (each,) in self._samplers[model].sample(requests, SamplingParams(self._eos_ids, top_k=1))]

    def logprobs(self, model: CausalLM, sequences: Sequence[TokenSequence]) -> list[np.ndarray]:
        """Return the log-probabilities of each sequence's trained tokens."""
        batches = model.make_micro_batches([[sequence] for sequence in sequences])
        scores = torch.cat([model.score(batch).logprobs for batch in batches]).cpu()
        return [part.numpy() for part in scores.split([sequence.num_loss_tokens for sequence in sequences])]

    def compare_losses(self, contexts: Sequence[TokenSequence]) -> dict[str, float]:
        """Return the `control` entry of diff.json: both models' loss per token."""
        batches = [batch for _, batch in self.batches(contexts)]
        count = sum(context.num_loss_tokens for context in contexts)
        base, tuned = (-sum(lm.score(batch).logprobs.sum().item() for batch in batches) / count for lm in self.models)
        return {"tokens": sum(map(len, contexts)), "base_loss": base, "tuned_loss": tuned, "change": tuned - base}

    def layer_changes(self, contexts: Sequence[TokenSequence]) -> list[dict[str, float]]:
        """Return the relative change in every layer's weights, and in its output on the first contexts."""
        layers = list(zip(self.base.runner.layers, self.tuned.runner.layers, strict=True))
        contexts = contexts[: int(np.searchsorted(np.cumsum(list(map(len, contexts))), _LAYER_TOKENS)) + 1]
        is_new = torch.from_numpy(first_occurrences(prefix_ids(contexts)))
        points = [[HookPoint(layer, "output") for layer in model.runner.layers] for model in self.models]
        sums = torch.zeros(len(layers))
        for span, batch in self.batches(contexts if layers else []):
            outputs = (self.read(model, batch, own) for model, own in zip(self.models, points, strict=True))
            sums += torch.stack(list(map(_change_per_token, *outputs))).cpu()[:, is_new[span]].sum(1)
        means = (sums / is_new.sum()).tolist()  # A mean of ratios, because a few tokens have very large norms.
        squares = [list(map(_squared_norms, base.parameters(), tuned.parameters())) for base, tuned in layers]
        weights = [_relative_change(torch.stack(layer).sum(0)) for layer in squares]
        return [{"layer": index, "weights": weights[index], "stream": means[index]} for index in range(len(layers))]

    def changes_outside_layers(self) -> dict[str, float]:
        """Return the relative change in the embeddings, and in the rest, such as the last norm and an untied head."""
        runner = self.base.runner
        embeddings = set(map(id, runner.base_model.get_input_embeddings().parameters()))
        in_layers = {id(weight) for layer in runner.layers for weight in layer.parameters()}
        sums = {"embedding_change": torch.zeros(2), "other_change": torch.zeros(2)}
        tuned = dict(self.tuned.runner.base_model.named_parameters(remove_duplicate=False))
        for name, weight in runner.base_model.named_parameters():
            if id(weight) not in in_layers:
                key = "embedding_change" if id(weight) in embeddings else "other_change"
                sums[key] += _squared_norms(weight, tuned[name])
        return {key: _relative_change(squares) for key, squares in sums.items()}

    def _load_merged(self, source: ModelSource) -> PreTrainedModel:
        model = deepcopy(source) if isinstance(source, nn.Module) else loading.load_model(source, self._kwargs)
        if not isinstance(model, PeftModel):
            return model
        cast_weights(model.parameters(), torch.float32)
        return model.merge_and_unload()


def _change_per_token(base: Tensor, tuned: Tensor) -> Tensor:
    return (tuned.float() - base).norm(dim=1) / base.float().norm(dim=1).clamp(min=1e-30)


def _squared_norms(base: Tensor, tuned: Tensor) -> Tensor:
    """Return the squared norms of `tuned - base` and of `base`, in chunks that bound the memory."""
    chunks = zip(base.flatten().split(1 << 20), tuned.flatten().split(1 << 20), strict=True)
    squares = [torch.stack([(new.float() - old).square().sum(), old.float().square().sum()]) for old, new in chunks]
    return torch.stack(squares).sum(0).cpu()


def _relative_change(squared_norms: Tensor) -> float:
    return (squared_norms[0] / squared_norms[1].clamp(min=1e-30)).sqrt().item()
