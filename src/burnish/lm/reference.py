"""Models that do not learn: a reference or a teacher, at the least cost in memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from peft import LoraConfig, PeftModel
from torch import Tensor, nn

from burnish.core.errors import InputError
from burnish.core.fingerprint import weights_fingerprint
from burnish.core.precision import substituting
from burnish.lm.batch import TokenBatch
from burnish.lm.check import without_dropout
from burnish.lm.loading import ModelSource, freeze, load_model, load_tokenizer, place
from burnish.lm.model import LanguageModel
from burnish.lm.policy import Policy
from burnish.lm.vocabulary import check_same_vocabulary


@dataclass(frozen=True)
class Reference:
    model: LanguageModel
    fingerprint: str
    stand_ins: list[tuple[nn.Parameter, Tensor]] = field(default_factory=list)  # weights to use for the model's
    switch: Callable[[], AbstractContextManager[Any]] = nullcontext

    @classmethod
    def of(cls, policy: Policy, model: LanguageModel, source: ModelSource | None, copy: bool = True) -> Self:
        """`source`, or else the policy as it is now. Without `copy`, that holds only until it learns."""
        if source is not None and source is not policy.model and source is not policy.source:
            return cls.separate(policy, source, "reference model", policy.options if source == policy.name else {})
        if _is_blank_adapter(policy.model):
            return cls(model, policy.frozen_fingerprint, switch=lambda: _without_adapter(policy.model))
        trained = [each for each in policy.model.parameters() if each.requires_grad]
        copies = [(each, each.detach().to(policy.dtype, copy=True)) for each in trained] if copy else []
        return cls(model, weights_fingerprint(trained), copies)

    @classmethod
    def separate(cls, policy: Policy, source: ModelSource, role: str, options: dict[str, Any]) -> Self:
        options = {"trust_remote_code": policy.args.trust_remote_code, **options}
        network = load_model(source, options)
        check_same_vocabulary(role, policy.model, network, policy.tokenizer, _tokenizer_if_any(source, options))
        fingerprint = weights_fingerprint(network.parameters())
        if network is not source:
            return cls(
                LanguageModel(freeze(network, policy.device, policy.dtype), policy.dtype, policy.args), fingerprint
            )
        # A user's own model keeps its precision.
        others = (each for each in place(network, policy.device).parameters() if each.is_floating_point())
        copies = [(each, each.detach().to(policy.dtype)) for each in others if each.dtype != policy.dtype]
        return cls(LanguageModel(network, policy.dtype, policy.args), fingerprint, copies)

    def own_weights(self, policy: Policy) -> list[Tensor]:
        """What it holds beyond the policy's."""
        network = self.model.trunk.model
        return [*(() if network is policy.model else network.parameters()), *(each for _, each in self.stand_ins)]

    @contextmanager
    def active(self) -> Iterator[LanguageModel]:
        with torch.no_grad(), without_dropout(self.model.trunk.model), substituting(self.stand_ins), self.switch():
            yield self.model

    def logprobs(self, batch: TokenBatch, **head_options: Any) -> Tensor:
        with self.active() as model:
            return model.score(batch, **head_options).logprobs


def _is_blank_adapter(model: Any) -> bool:
    """Whether switching the adapter off gives the model as it is now, for the whole run."""
    if not isinstance(model, PeftModel) or not isinstance(model.active_peft_config, LoraConfig):
        return False
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return all(
        ".lora_A." in name or (".lora_B." in name and (each.is_meta or not each.any()))
        for name, each in trained.items()
    )


@contextmanager
def _without_adapter(model: Any) -> Iterator[None]:
    flags = [(each, each.requires_grad) for each in model.parameters()]
    try:
        with model.disable_adapter():
            yield
    finally:  # peft makes the whole adapter trainable when it switches it on again
        for weight, flag in flags:
            weight.requires_grad_(flag)


def _tokenizer_if_any(source: ModelSource, options: dict[str, Any]) -> Any:
    try:
        return load_tokenizer(source, options)
    except InputError:
        return None
