"""Models that do not learn: a reference or a teacher, at the least cost in memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from burnish.distributed.sharding import to_local
from burnish.models.batch import TokenBatch
from burnish.models.causal_lm import CausalLM
from burnish.models.loading import ModelSource, freeze, try_load_tokenizer
from burnish.models.policy import Policy
from burnish.models.probes import eval_mode
from burnish.models.sharding import load_for_mesh, shard_model
from burnish.models.tokenizer import check_same_vocabulary
from burnish.utils.fingerprint import weights_fingerprint
from burnish.utils.modules import swap_weights


@dataclass(frozen=True)
class Reference:
    model: CausalLM
    fingerprint: str
    swapped_weights: list[tuple[nn.Parameter, Tensor]] = field(default_factory=list)  # weights to use for the model's
    switch: Callable[[], AbstractContextManager[Any]] = nullcontext
    is_policy: bool = True  # whether it runs in the policy's own modules

    @classmethod
    def of(cls, policy: Policy, model: CausalLM, source: ModelSource | None, copy: bool = True) -> Self:
        """`source`, or else the policy as it is now. Without `copy`, that holds only until it learns."""
        if source is not None and source is not policy.model and source is not policy.source:
            return cls.separate(policy, source, "reference model", policy.options if source == policy.name else {})
        if policy.is_blank_adapter:
            return cls(model, policy.frozen_fingerprint, switch=lambda: _without_adapter(policy.model))
        policy.sharded.reshard()
        trained = [each for each in policy.model.parameters() if each.requires_grad]
        copies = [(each, to_local(each).to(policy.dtype, copy=True)) for each in trained] if copy else []
        return cls(model, policy.trained_fingerprint, copies)

    @classmethod
    def separate(cls, policy: Policy, source: ModelSource, role: str, options: dict[str, Any]) -> Self:
        options, dtype = {"trust_remote_code": policy.args.trust_remote_code, **options}, policy.dtype
        network = load_for_mesh(policy.mesh, source, options, None)
        check_same_vocabulary(role, policy.model, network, policy.tokenizer, try_load_tokenizer(source, options))
        fingerprint = weights_fingerprint(network.parameters())
        if policy.sharded.is_sharded:
            network.requires_grad_(False).eval()
        elif network is not source:
            freeze(network, policy.device, dtype)
        model = CausalLM(
            network, dtype, policy.args, shard_model(network, policy.mesh, policy.device, dtype), policy.image_tokenizer
        )
        # A user's own model keeps its precision.
        others = (each for each in network.parameters() if each.is_floating_point() and each.dtype != dtype)
        return cls(model, fingerprint, [(each, each.detach().to(dtype)) for each in others], is_policy=False)

    def extra_weights(self) -> list[Tensor]:
        """What it holds beyond the policy's."""
        self.model.runner.sharded.reshard()
        own = () if self.is_policy else map(to_local, self.model.runner.model.parameters())
        return [*own, *(each for _, each in self.swapped_weights)]

    @contextmanager
    def active(self) -> Iterator[CausalLM]:
        runner = self.model.runner
        reshard = runner.sharded.reshard if self.is_policy else lambda: None
        reshard()
        with torch.no_grad(), eval_mode(runner.model), swap_weights(self.swapped_weights), self.switch():
            yield self.model
            reshard()

    def logprobs(self, batch: TokenBatch, **head_options: Any) -> Tensor:
        with self.active() as model:
            logprobs = model.score(batch, **head_options).logprobs
        self.model.runner.sharded.reshard()
        return logprobs


@contextmanager
def _without_adapter(model: Any) -> Iterator[None]:
    flags = [(each, each.requires_grad) for each in model.parameters()]
    try:
        with model.disable_adapter():
            yield
    finally:  # peft makes the whole adapter trainable when it switches it on again
        for weight, flag in flags:
            weight.requires_grad_(flag)
