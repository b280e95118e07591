"""What the methods that train a transformers model share."""

from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from burnish.core.console import say
from burnish.core.method import Method, Pace, Row, Step, Term
from burnish.core.tokens import TokenSequence
from burnish.data.encoder import Encoder
from burnish.kernels.scores import TokenScores
from burnish.lm.adapters import adapter_settings
from burnish.lm.batch import TokenBatch
from burnish.lm.budget import Load, Planner
from burnish.lm.experts import Balancing
from burnish.lm.model import Backbone, LanguageModel
from burnish.lm.policy import Policy

Model = TypeVar("Model", bound=Backbone)
_LAYOUT = ("micro-batch tokens", "token limit", "cached tokens")


class ModelMethod(Method[Row, TokenBatch], Generic[Row, Model]):
    encoder: ClassVar[type[Encoder[Any]]]
    task = "CAUSAL_LM"  # peft's name for the kind of model

    def __init__(self, policy: Policy, model: Model) -> None:
        args = policy.args
        self.policy, self.model, self.module, self.dtype = policy, model, policy.model, policy.dtype
        self.pace = Pace(args.rows_per_step, drop_last=args.dataloader_drop_last)
        self.balancing = Balancing.of(model.trunk, args.router_aux_loss_coef)

    def step(
        self, batches: list[TokenBatch], counts: dict[str, float], metrics: dict[str, float] | None = None
    ) -> Step[TokenBatch]:
        """A step to be taken at once, with the weights as they are now."""
        if self.balancing is not None:
            counts = counts | self.balancing.survey(batches)
        return Step(batches, counts, metrics or {}, sum(each.is_filler for each in batches))

    def column(self, parts: Sequence[np.ndarray]) -> Tensor:
        """Values for a batch's `columns`, end to end."""
        return torch.from_numpy(np.concatenate(parts).astype(np.float32)).to(self.policy.device)

    def forward(self, batch: TokenBatch) -> tuple[Tensor, dict[str, Term]]:
        """What the model reads from a batch, and the terms that it adds to any loss."""
        if self.balancing is None:
            return self.model.read(batch)[0], {}
        output, router_logits = self.model.read(batch, self.balancing.tap)
        return output, {"aux_loss": self.balancing.term(batch, router_logits)}

    def after_update(self) -> None:
        if self.model.trunk.vision is not None:
            self.model.trunk.vision.forget()

    def export(self, folder: Path, exact: bool = False) -> None:
        self.policy.exporter.export(folder, exact)

    def identity(self) -> dict[str, str]:
        return {"frozen weights": self.policy.frozen_fingerprint} | adapter_settings(self.module)

    def load(self, largest: int) -> Load:
        """From the tokens of the largest row."""
        return Load(largest, largest * self.pace.rows)

    def other_weights(self) -> list[Tensor]:
        """Of the models that are held beside the trained one."""
        return []

    def plan(self, largest: int) -> None:
        policy = self.policy
        self.planner = Planner(
            self.model, policy.device, policy.dtype, policy.args, self.load(largest), self.other_weights()
        )
        say(str(self.planner))

    def tighten(self) -> bool:
        if is_tighter := self.planner.tighten():
            say(str(self.planner))
        return is_tighter

    def layout(self) -> dict[str, int]:
        return dict(zip(_LAYOUT, astuple(self.model.budget), strict=True))

    def keep_layout(self, saved: dict[str, Any]) -> None:
        self.planner.keep(*(saved.get(name, now) for name, now in self.layout().items()))


class PolicyMethod(ModelMethod[Row, LanguageModel]):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy, LanguageModel(policy.model, policy.dtype, policy.args, policy.spread, policy.framing))

    def score(self, batch: TokenBatch, **head_options: Any) -> tuple[TokenScores, dict[str, Term]]:
        hidden, terms = self.forward(batch)
        return self.model.score_hidden(batch, hidden, **head_options), terms

    @torch.no_grad()
    def logprobs_now(self, batch: TokenBatch, **head_options: Any) -> Tensor:
        return self.model.score(batch, **head_options).logprobs


def token_counts(sequences: Sequence[TokenSequence]) -> dict[str, float]:
    return {"tokens": sum(map(len, sequences)), "trained_tokens": sum(each.trained_count for each in sequences)}
