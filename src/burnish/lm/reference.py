"""Models that do not learn: a reference or a teacher, at the least cost in memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from burnish.core.fingerprint import weights_fingerprint
from burnish.core.precision import substituting
from burnish.lm.batch import TokenBatch
from burnish.lm.check import without_dropout
from burnish.lm.loading import ModelSource, freeze, tokenizer_if_any
from burnish.lm.model import LanguageModel
from burnish.lm.policy import Policy
from burnish.lm.splitting import load_for, spread
from burnish.lm.vocabulary import check_same_vocabulary
from burnish.parallel.parts import local


@dataclass(frozen=True)
class Reference:
    model: LanguageModel
    fingerprint: str
    stand_ins: list[tuple[nn.Parameter, Tensor]] = field(default_factory=list)  # weights to use for the model's
    switch: Callable[[], AbstractContextManager[Any]] = nullcontext
    is_policy: bool = True  # whether it runs in the policy's own modules

    @classmethod
    def of(cls, policy: Policy, model: LanguageModel, source: ModelSource | None, copy: bool = True) -> Self:
        """`source`, or else the policy as it is now. Without `copy`, that holds only until it learns."""
        if source is not None and source is not policy.model and source is not policy.source:
            return cls.separate(policy, source, "reference model", policy.options if source == policy.name else {})
        if policy.is_blank_adapter:
            return cls(model, policy.frozen_fingerprint, switch=lambda: _without_adapter(policy.model))
        policy.spread.reshard()
        trained = [each for each in policy.model.parameters() if each.requires_grad]
        copies = [(each, local(each).to(policy.dtype, copy=True)) for each in trained] if copy else []
        return cls(model, policy.trained_fingerprint, copies)

    @classmethod
    def separate(cls, policy: Policy, source: ModelSource, role: str, options: dict[str, Any]) -> Self:
        options, dtype = {"trust_remote_code": policy.args.trust_remote_code, **options}, policy.dtype
        network = load_for(policy.mesh, source, options, None)
        check_same_vocabulary(role, policy.model, network, policy.tokenizer, tokenizer_if_any(source, options))
        fingerprint = weights_fingerprint(network.parameters())
        if policy.spread.is_sharded:
            network.requires_grad_(False).eval()
        elif network is not source:
            freeze(network, policy.device, dtype)
        model = LanguageModel(
            network, dtype, policy.args, spread(network, policy.mesh, policy.device, dtype), policy.framing
        )
        # A user's own model keeps its precision.
        others = (each for each in network.parameters() if each.is_floating_point() and each.dtype != dtype)
        return cls(model, fingerprint, [(each, each.detach().to(dtype)) for each in others], is_policy=False)

    def own_weights(self) -> list[Tensor]:
        """What it holds beyond the policy's."""
        self.model.trunk.spread.reshard()
        own = () if self.is_policy else map(local, self.model.trunk.model.parameters())
        return [*own, *(each for _, each in self.stand_ins)]

    @contextmanager
    def active(self) -> Iterator[LanguageModel]:
        trunk = self.model.trunk
        reshard = trunk.spread.reshard if self.is_policy else lambda: None
        reshard()
        with torch.no_grad(), without_dropout(trunk.model), substituting(self.stand_ins), self.switch():
            yield self.model
            reshard()

    def logprobs(self, batch: TokenBatch, **head_options: Any) -> Tensor:
        with self.active() as model:
            logprobs = model.score(batch, **head_options).logprobs
        self.model.trunk.spread.reshard()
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
