"""Two models of the same shape, and how their weights, activations and predictions differ on a sample of text."""

from collections.abc import Iterator, Sequence
from copy import deepcopy

import numpy as np
import torch
from peft import PeftModel
from pydantic import JsonValue
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.config.sae import CaptureConfig, DiffConfig
from burnish.config.training import LanguageModelConfig
from burnish.data.contexts import ContextPreprocessor
from burnish.data.loading import load_examples
from burnish.data.sequence import TokenSequence, first_occurrences, prefix_ids
from burnish.models import CausalLM, ModelSource, TokenBatch, TokenBudget, loading
from burnish.models.hooks import HookPoint, find_hook_point
from burnish.models.tokenizer import Tokenizer, check_same_vocabulary, eos_token_ids, token_name, token_texts
from burnish.rollout.sampler import LocalSampler, SamplingParams, SamplingRequest
from burnish.utils import InputError
from burnish.utils.hardware import find_device
from burnish.utils.seeds import permutation

MAX_HELD_OUT_TOKENS = 6000  # Features are evaluated on at most this many of the first tokens.
_LAYER_TOKENS, _LOGIT_ROWS = 4096, 128
_NUM_TOP_TOKENS, _NUM_PASSAGES, _PASSAGE_TOKENS, _MAX_NEW_TOKENS = 20, 8, 48, 40


class ModelPair:
    """A base and a tuned model. Only the tokenizers load at once, so that bad data is found before weights are read."""

    def __init__(self, base: ModelSource, tuned: ModelSource, tokenizer: Tokenizer | None, args: DiffConfig) -> None:
        self.args, self.device, self.sources = args, find_device(args.use_cpu), (base, tuned)
        self._kwargs = {"trust_remote_code": args.trust_remote_code}
        self.tokenizer = tokenizer or loading.load_tokenizer(tuned if loading.model_name(tuned) else base, self._kwargs)
        self._base_tokenizer = loading.try_load_tokenizer(base, self._kwargs)

    def sample_contexts(self, dataset: object, role: str, tokens: int, map_columns: bool = True) -> list[TokenSequence]:
        """Return about `tokens` tokens of distinct contexts in a random order, with a loss on every token."""
        names = (
            "context_size",
            "skip_bad_rows",
            "encoding",
            *(("dataset_text_field", "columns") if map_columns else ()),
        )
        adds_bos = self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]
        capture = CaptureConfig(prepend_bos=adds_bos, **{name: getattr(self.args, name) for name in names})
        preprocessor = ContextPreprocessor(self.tokenizer, capture)
        contexts = load_examples(dataset, role, preprocessor, False, "train", tokens).items
        distinct: dict[bytes, TokenSequence] = {}
        for context in (contexts[index] for index in permutation(len(contexts), self.args.seed, role).tolist()):
            if (key := context.ids.tobytes()) not in distinct:
                distinct[key] = context.with_loss_from(1)
                tokens -= len(context)
                if tokens <= 0:
                    break
        return list(distinct.values())

    def load(self, max_length: int) -> None:
        """Load both models, and check that they can be compared on contexts of `max_length` tokens."""
        dtype = torch.bfloat16 if self.args.bf16 else torch.float32
        base, tuned = (loading.freeze(self._load_merged(source), self.device, dtype) for source in self.sources)
        check_same_vocabulary("base model", tuned, base, self.tokenizer, self._base_tokenizer)
        shapes = [{name: [*tensor.shape] for name, tensor in model.state_dict().items()} for model in (base, tuned)]
        for name in sorted(shapes[0].keys() | shapes[1].keys()):
            old, new = (shape.get(name, "missing") for shape in shapes)
            if old != new:
                raise InputError(f"The base and tuned models have different shapes: {name} is {old} and {new}.")
        if (limit := loading.position_limit(base)) is not None and max_length > limit:
            raise InputError(f"A context has {max_length:,} tokens, but the models take {limit:,}. Lower context_size.")
        args = LanguageModelConfig(disabled_fast_paths=["shared_prefixes"])  # A batch must be its contexts end to end.
        tokens = 512 if self.device.type == "cpu" else 1024  # Evaluating features needs a backward pass in fp32.
        self.models = [CausalLM(model, dtype, args, budget=TokenBudget(tokens, tokens)) for model in (base, tuned)]
        self.base, self.tuned = self.models
        self._packs = self.base.runner.can_pack and max_length <= (self.base.runner.packed_limit or max_length)

    def batches(self, contexts: Sequence[TokenSequence]) -> Iterator[tuple[slice, TokenBatch]]:
        """Yield micro-batches that need no padding, with the span of the concatenated contexts that they cover."""
        start = 0
        for chunk in [contexts] if self._packs else [[context] for context in contexts]:
            for batch in self.base.make_micro_batches([[context] for context in chunk]):
                yield slice(start, start + len(batch)), batch
                start += len(batch)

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
        runners = [model.runner for model in self.models]
        sums = torch.zeros(len(layers))
        for span, batch in self.batches(contexts if layers else []):
            outputs = (run.read(batch, [HookPoint(layer, "output") for layer in run.layers]) for run in runners)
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
        loading.cast_weights(model.parameters(), torch.float32)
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


class Comparison:
    """One forward pass of both models. Its tensors have a row for every token of the concatenated contexts."""

    def __init__(self, pair: ModelPair, contexts: Sequence[TokenSequence], hook_name: str | None) -> None:
        self.pair, self.contexts, self.hook_name = pair, contexts, hook_name
        self.starts = np.cumsum([0, *map(len, contexts)]).tolist()
        self.prefix_ids = prefix_ids(contexts)
        self.kl = torch.zeros(self.starts[-1])  # KL(tuned || base) of the prediction at every position.
        self.log_ratios = torch.zeros(self.starts[-1])  # Every token's log-probability, tuned minus base.
        self.prob_changes = torch.zeros(())  # Becomes [vocab]: probabilities, tuned minus base, summed over positions.
        self.activations: list[Tensor] = []  # The base's and the tuned model's at the hook, [tokens, width].
        self.final_states: list[list[Tensor]] = []  # Both models' LM head inputs, for every held-out batch.
        for span, batch in pair.batches(contexts):
            base, tuned = (self._forward(model, batch) for model in pair.models)
            if hook_name is not None:
                if span.start < MAX_HELD_OUT_TOKENS + pair.args.context_size:
                    self.final_states.append([base[0], tuned[0]])
                self.activations = self.activations or [torch.empty(len(self.kl), base[1].shape[1]) for _ in range(2)]
                self.activations[0][span], self.activations[1][span] = base[1].cpu(), tuned[1].cpu()
            chunks = (tensor.split(_LOGIT_ROWS) for tensor in (base[0], tuned[0], batch.input_ids.roll(-1)))
            kl, log_ratios = map(torch.cat, zip(*map(self._compare_logits, *chunks), strict=True))
            self.kl[span] = kl.cpu()
            self.log_ratios[span] = (log_ratios.roll(1) * (batch.positions > 0)).cpu()

    def top_tokens(self, sign: int) -> list[JsonValue]:
        """Return the tokens whose mean probability rose most, or fell most if `sign` is -1."""
        tokenizer = self.pair.tokenizer
        means = self.prob_changes.cpu()[: len(tokenizer)] / len(self.kl)
        top = (sign * means).topk(min(_NUM_TOP_TOKENS, len(means)))
        ids = top.indices[top.values > 0].tolist()
        return [{"token": token_name(tokenizer, token), "id": token, "change": means[token].item()} for token in ids]

    def passages(self) -> list[JsonValue]:
        """Return the text around the largest KLs, with every token's change in log-probability."""
        passages: list[JsonValue] = []
        for index, position in self._kl_peaks():
            first, offset = max(position - _PASSAGE_TOKENS // 2, 0), self.starts[index]
            texts = token_texts(self.pair.tokenizer, self.contexts[index].ids.tolist())[first : first + _PASSAGE_TOKENS]
            changes = self.log_ratios[offset + first :][: len(texts)].tolist()
            tokens: JsonValue = [{"text": text, "change": change} for text, change in zip(texts, changes, strict=True)]
            passages.append({"text": "".join(texts), "largest_kl": self.kl[offset + position].item(), "tokens": tokens})
        return passages

    def greedy_completions(self, prompts: Sequence[np.ndarray]) -> list[dict[str, str]]:
        """Return both models' completions of `prompts`, and of the text before the three largest KLs."""
        tokenizer, models = self.pair.tokenizer, self.pair.models
        prompts = [*prompts, *(self.contexts[index].ids[: position + 1] for index, position in self._kl_peaks()[:3])]
        limit = loading.position_limit(self.pair.base.runner.model) or 10**9
        prompts = [ids for ids in prompts if len(ids) < limit]
        requests = [SamplingRequest(ids, [0], min(_MAX_NEW_TOKENS, limit - len(ids))) for ids in prompts]
        eos_ids = {token for model in models for token in eos_token_ids(model.runner.model, tokenizer)}
        outputs = (LocalSampler(model).sample(requests, SamplingParams(tuple(eos_ids), top_k=1)) for model in models)
        rows = zip(prompts, *([group[0].ids for group in groups] for groups in outputs), strict=True)
        return [dict(zip(("prompt", "base", "tuned"), map(tokenizer.decode, row), strict=True)) for row in rows]

    def _forward(self, model: CausalLM, batch: TokenBatch) -> list[Tensor]:
        hooks = [find_hook_point(model.runner.model, self.hook_name)] if self.hook_name else []
        return model.runner.read(batch, [model.hook_point, *hooks])

    def _compare_logits(self, base_hidden: Tensor, tuned_hidden: Tensor, next_ids: Tensor) -> tuple[Tensor, Tensor]:
        base = self.pair.base.head.logits(base_hidden).log_softmax(1)
        tuned = self.pair.tuned.head.logits(tuned_hidden).log_softmax(1)
        probs = tuned.exp()
        log_ratios = tuned.sub_(base)
        self.prob_changes = self.prob_changes + (probs.sum(0) - base.exp_().sum(0))
        return probs.mul_(log_ratios).sum(1).clamp_(min=0), log_ratios.gather(1, next_ids[:, None])[:, 0]

    def _kl_peaks(self) -> list[tuple[int, int]]:
        """Return (context, position) of the largest KLs. A repeated prefix, such as a system prompt, counts once."""
        kl = self.kl * torch.from_numpy(first_occurrences(self.prefix_ids))
        maxima = [context_kl.max(0) for context_kl in kl.split(list(map(len, self.contexts)))]
        peaks: dict[bytes, tuple[int, int]] = {}  # Keyed by the surrounding tokens, so that no passage repeats.
        for index in sorted(range(len(maxima)), key=lambda index: -maxima[index].values.item()):
            at = int(maxima[index].indices)
            if maxima[index].values > 0 and len(peaks) < _NUM_PASSAGES:
                peaks.setdefault(self.contexts[index].ids[max(at - 16, 0) : at + 2].tobytes(), (index, at))
        return list(peaks.values())
