"""What the methods that train a language model share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnish.core.method import Batch, Method, Pace, Row, Term
from burnish.core.tokens import TokenSequence
from burnish.kernels.head import TokenScores
from burnish.lm.batch import TokenBatch
from burnish.lm.budget import plan_tokens
from burnish.lm.experts import Balancing
from burnish.lm.model import LanguageModel
from burnish.lm.policy import Policy


class PolicyMethod(Method[Row, Batch]):
    def __init__(self, policy: Policy, model: LanguageModel | None = None) -> None:
        args = policy.args
        self.policy, self.module, self.dtype = policy, policy.model, policy.dtype
        self.pace = Pace(args.rows_per_step, drop_last=args.dataloader_drop_last)
        self.model = model or LanguageModel(policy.model, policy.dtype)
        self.model.budget, self.model.trunk.kept_tokens = plan_tokens(self.model.trunk, policy.dtype, args)
        self.balancing = Balancing.of(self.model.trunk, args.router_aux_loss_coef)

    def cut(self, groups: Sequence[Sequence[TokenSequence]]) -> list[tuple[slice, TokenBatch]]:
        """A step's micro-batches, each with the run of groups that it holds."""
        parts = self.model.cut(groups)
        if self.balancing is not None:
            self.balancing.survey([batch for _, batch in parts])
        return parts

    def forward(self, batch: TokenBatch) -> tuple[Any, dict[str, Term]]:
        """The last hidden states, and the terms that the model adds to any loss."""
        if self.balancing is None:
            return self.model.trunk.read(batch, [self.model.tap])[0], {}
        hidden, router_logits = self.model.trunk.read(batch, [self.model.tap, self.balancing.tap])
        return hidden, {"aux_loss": self.balancing.term(batch, router_logits)}

    def score(self, batch: TokenBatch, **head_options: Any) -> tuple[TokenScores, dict[str, Term]]:
        hidden, terms = self.forward(batch)
        return self.model.score_hidden(batch, hidden, **head_options), terms

    def export(self, folder: Path, exact: bool = False) -> None:
        self.policy.exporter.export(folder, exact)

    def identity(self) -> dict[str, str]:
        return {"frozen weights": self.policy.frozen_fingerprint}

    def layout(self) -> dict[str, int]:
        return {"micro-batch tokens": self.model.budget.preferred, "token limit": self.model.budget.limit}


def token_counts(sequences: Sequence[TokenSequence]) -> dict[str, int]:
    return {"tokens": sum(map(len, sequences)), "trained_tokens": sum(each.trained_count for each in sequences)}
