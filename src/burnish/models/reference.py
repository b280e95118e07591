"""`Reference` is a frozen model, such as a reference model or a teacher, held in as little memory as possible."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from burnish.distributed import to_local
from burnish.models.batch import TokenBatch
from burnish.models.causal_lm import CausalLM
from burnish.models.loading import LoadOptions, ModelSource, try_load_tokenizer
from burnish.models.parts import Model, split_model
from burnish.models.placement import can_cast, freeze
from burnish.models.policy import Policy
from burnish.models.sharding import load_for_mesh, shard_model
from burnish.models.tokenizer import check_same_vocabulary
from burnish.utils import InputError
from burnish.utils.fingerprint import weights_fingerprint
from burnish.utils.modules import eval_mode, swap_weights


@dataclass(frozen=True)
class Reference:
    """A separate model, or the policy itself with its adapter disabled or its initial weights swapped in."""

    model: CausalLM
    fingerprint: str
    swapped_weights: Sequence[tuple[nn.Parameter, Tensor]] = ()  # parameters, with the values to use for them
    disables_adapter: bool = False
    is_policy: bool = True  # whether it runs in the policy's own modules
    intervening_in: Callable[[nn.Module], AbstractContextManager[object]] = nullcontext  # if it has its own

    @classmethod
    def of(cls, policy: Policy, model: CausalLM, source: ModelSource | None, copy: bool = True) -> Self:
        """Return `source`, or else the policy as it is now. Without `copy`, that is valid only until it is updated."""
        setup = policy.setup
        if source is not None and source is not policy.model and source is not setup.source:
            separate = cls.separate(policy, source, "reference model", setup.options if source == setup.name else {})
            return replace(separate, intervening_in=policy.intervening_in)
        if policy.is_blank_adapter:
            return cls(model, policy.frozen_fingerprint, disables_adapter=True)
        policy.sharded.reshard()
        trained = [weight for weight in policy.model.parameters() if weight.requires_grad and copy]
        return cls(model, policy.trained_fingerprint, [(p, to_local(p).to(policy.dtype, copy=True)) for p in trained])

    @classmethod
    def separate(cls, policy: Policy, source: ModelSource, role: str, options: LoadOptions) -> Self:
        """Load `source` as a model of its own, sharded like the policy. `role` names it in errors."""
        options = {"trust_remote_code": policy.args.trust_remote_code, **options}
        model = load_for_mesh(policy.mesh, source, options, None, policy.meta, on_disk=True)
        check_same_vocabulary(role, policy.model, model, policy.tokenizer, try_load_tokenizer(source, options))
        fingerprint = weights_fingerprint(model.parameters())
        dtype = policy.dtype
        if policy.sharded.is_sharded:
            model.requires_grad_(False).eval()
        elif model is not source:
            freeze(model, policy.device, dtype)
        sharded = shard_model(model, policy.mesh, policy.device, dtype)
        wrapper = CausalLM(model, dtype, policy.args, sharded, policy.image_tokenizer)
        # A model that the user loaded keeps its precision, so it runs on cast copies.
        copies = [(p, p.detach().to(dtype)) for p in model.parameters() if can_cast(p) and p.dtype != dtype]
        return cls(wrapper, fingerprint, copies, is_policy=False)

    def extra_weights(self) -> list[Tensor]:
        """Return the tensors that this holds in addition to the policy's."""
        self.model.runner.sharded.reshard()
        weights = () if self.is_policy else map(to_local, self.model.runner.model.parameters())
        return [*weights, *(values for _, values in self.swapped_weights)]

    @contextmanager
    def active(self) -> Iterator[CausalLM]:
        """Yield the model with the reference's weights, in evaluation mode and without gradients."""
        runner = self.model.runner
        reshard = runner.sharded.reshard if self.is_policy else lambda: None
        reshard()
        with torch.no_grad(), eval_mode(runner.model), swap_weights(self.swapped_weights), ExitStack() as stack:
            stack.enter_context(self.intervening_in(runner.model))
            if self.disables_adapter:
                for weight in runner.model.parameters():  # peft makes the whole adapter trainable when it enables it
                    stack.callback(weight.requires_grad_, weight.requires_grad)
                stack.enter_context(runner.model.disable_adapter())
            yield self.model
            reshard()

    def logprobs(self, batch: TokenBatch, **head_options: Any) -> Tensor:
        """Return the log-probabilities of the batch's targets, as [targets]."""
        with self.active() as model:
            logprobs = model.score(batch, **head_options).logprobs
        self.model.runner.sharded.reshard()
        return logprobs


class ReferenceModule(nn.Module):
    """Lets user code call a `Reference` like a transformers model, as TRL's `trainer.ref_model` is called."""

    def __init__(self, reference: Reference) -> None:
        super().__init__()
        self._reference, self.training = reference, False

    config = property(lambda self: self._reference.model.runner.model.config)
    generation_config = property(lambda self: self._reference.model.runner.model.generation_config)
    name_or_path = property(lambda self: self._reference.model.runner.model.name_or_path)
    dtype = property(lambda self: next(weight.dtype for weight in self.parameters() if can_cast(weight)))

    @property
    def device(self) -> torch.device:
        return self._reference.model.runner.device

    def forward(self, *args: object, **kwargs: object) -> ModelOutput:
        with self._running() as model:
            return model(*args, **kwargs)

    def generate(self, *args: object, **kwargs: object) -> object:
        with self._running() as model:
            return model.generate(*args, **kwargs)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the reference's weights, for reading. Those of a sharded model are this rank's shards."""
        reference = self._reference
        swapped = {id(weight): values for weight, values in reference.swapped_weights if reference.is_policy}
        for name, weight in reference.model.runner.model.named_parameters(prefix, recurse, remove_duplicate):
            if not (reference.disables_adapter and weight.requires_grad):
                yield name, nn.Parameter(swapped.get(id(weight), to_local(weight)).detach(), requires_grad=False)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination |= {prefix + name: weight.data for name, weight in self.named_parameters(remove_duplicate=False)}

    def get_parameter(self, target: str) -> nn.Parameter:
        for name, weight in self.named_parameters(remove_duplicate=False):
            if name == target:
                return weight
        raise AttributeError(f"The reference has no parameter {target!r}.")

    @contextmanager
    def _running(self) -> Iterator[Model]:
        with self._reference.active() as wrapper, wrapper.runner.unpacked_forward(0):
            yield wrapper.runner.model
        wrapper.runner.sharded.reshard()


def create_reference_model(model: Model, num_shared_layers: int | None = None, pattern: str | None = None) -> Model:
    """Return a frozen copy of `model` in evaluation mode, for `ref_model`.

    With `num_shared_layers`, all weights before that layer are held once, and frozen in `model` too. `pattern`, such
    as "model.layers.{layer}", names the layers of a model in which they cannot be found.
    """
    names, weights = zip(*model.named_parameters(), strict=True)
    shared: Sequence[nn.Parameter] = ()
    if num_shared_layers is not None:
        if pattern is None:
            layers = split_model(model).layers if hasattr(model, "config") else []
            paths = [name for name, module in model.named_modules() if module in layers]
            first = f"{paths[num_shared_layers]}." if 0 <= num_shared_layers < len(paths) else None
        else:
            first = pattern.format(layer=num_shared_layers)
        if not (unshared := [index for index, name in enumerate(names) if first and first in name]):
            problem = f"{type(model).__name__} has no layer {(pattern and first) or num_shared_layers}"
            raise InputError(f"{problem}. Share fewer layers, or give a pattern such as 'model.layers.{{layer}}'.")
        shared = [weight.requires_grad_(False) for weight in weights[: unshared[0]]]
    views = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in shared}
    return deepcopy(model, views).requires_grad_(False).eval()
