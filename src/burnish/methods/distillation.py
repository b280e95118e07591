"""Distillation (Agarwal et al., 2024): match a teacher's distribution, on the student's samples or on given text."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from burnish.config.online import DistillationConfig
from burnish.data.prompts import Prompt
from burnish.kernels.head import LMHead
from burnish.methods.base import token_counts
from burnish.methods.online import OnlineMethod, Setting
from burnish.models.batch import TokenBatch
from burnish.models.policy import Policy
from burnish.models.reference import Reference
from burnish.rollout.generator import join_completion
from burnish.utils.seeds import derive_seed
from burnish.utils.terms import Round, Step, Term, metric


class Distillation(OnlineMethod):
    reference: Reference

    def __init__(self, policy: Policy, args: DistillationConfig, setting: Setting) -> None:
        super().__init__(policy, args, setting)
        assert setting.reference is not None
        revision = {} if args.teacher_model_revision is None else {"revision": args.teacher_model_revision}
        options = revision | (args.teacher_model_init_kwargs or {})
        self.args, self.reference = args, Reference.separate(policy, setting.reference, "teacher", options)

    def prepare(self, rows: list[Prompt], round: Round) -> Iterator[Step[TokenBatch]]:
        to_sample, sequences = [], []
        metrics: dict[str, float] = {}
        for number, row in enumerate(rows):
            if (
                row.with_answer is None
                or derive_seed(self.args.seed, "source", round.index, number) < self.args.lmbda * 2**63
            ):
                to_sample.append(row)
            else:
                sequences.append(row.with_answer)
        drawn = [np.full(each.num_loss_tokens, np.nan, np.float32) for each in sequences]
        if to_sample:
            groups, metrics = self.generator.generate(to_sample, round, 1)
            self.generator.report(groups, round)
            sequences += [join_completion(group.prompt, group.completions[0]) for group in groups]
            drawn += [group.completions[0].logprobs for group in groups]
        parts, counts = self.model.local_micro_batches([[each] for each in sequences]), token_counts(sequences)
        for run, batch in parts:
            batch.extras["sampler_logprobs"] = self.column(drawn[run])
        yield self.step([batch for _, batch in parts], counts | {"computed_tokens": counts["trained_tokens"]}, metrics)

    def loss(self, batch: TokenBatch) -> dict[str, Term]:
        with self.reference.active() as teacher:
            (teacher_hidden,), teacher_head = teacher.read(batch), _detached(teacher.head)
        hidden, terms = self.forward(batch)
        divergences, entropy = self.model.divergence(
            hidden, teacher_hidden, teacher_head, self.args.beta, **self.head_options
        )
        weights, gaps = self.weights(batch, hidden)
        return (
            terms
            | gaps
            | {
                "loss": Term((weights * divergences).sum(), per="trained_tokens"),
                "entropy": metric(entropy, per="trained_tokens"),
            }
        )


def _detached(head: LMHead) -> LMHead:
    """With the values that its weights have now, which it keeps when the teacher's own come back."""
    weight, bias = (None if each is None else each.data for each in (head.weight, head.bias))
    return replace(head, weight=weight, bias=bias)
