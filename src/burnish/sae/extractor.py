"""`ActivationExtractor`, which runs a language model for its activations, or with an SAE spliced in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from burnish.config.sae import CaptureConfig
from burnish.data.contexts import ContextPreprocessor
from burnish.data.sequence import TokenSequence
from burnish.distributed import world_group
from burnish.models import CausalLM, ModelSource, TokenBatch, TokenBudget, loading
from burnish.models.hooks import find_hook_point, hooks_by_model_class, patch_activations
from burnish.models.parts import position_limit
from burnish.models.placement import freeze, move_to_device
from burnish.models.sizes import LayerWidths, hidden_size
from burnish.sae.files import JsonObject
from burnish.sae.intervening import InterventionHooks
from burnish.utils import InputError, first_line
from burnish.utils.fingerprint import weights_fingerprint
from burnish.utils.modules import eval_mode
from burnish.utils.transfers import to_device

Contexts = Sequence[TokenSequence]
Patch = Callable[[Tensor], Tensor]
WATCHED = "watch/"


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
        if (limit := position_limit(model)) is not None and self._args.context_size > limit:
            raise InputError(f"context_size={self._args.context_size} is more than the model's {limit:,} positions.")
        self.fingerprint = weights_fingerprint(model.parameters())
        model = move_to_device(model, device) if model is self._source else freeze(model, device, dtype)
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
