"""Supervised fine-tuning: the likelihood of the trained tokens."""

from collections.abc import Iterator

from burnish.config.sft import SFTConfig
from burnish.data.sft import SFTExample, SFTPreprocessor
from burnish.methods.base import PolicyMethod, token_counts
from burnish.models.batch import TokenBatch
from burnish.models.policy import Policy
from burnish.utils.terms import Round, Step, Term, metric


class SFT(PolicyMethod[SFTExample]):
    preprocessor = SFTPreprocessor

    def __init__(self, policy: Policy, args: SFTConfig) -> None:
        super().__init__(policy)
        self.args = args

    def prepare(self, rows: list[SFTExample], round: Round) -> Iterator[Step[TokenBatch]]:
        # In this order, neighbours share the longest prefixes.
        sequences = sorted((each for row in rows for each in row), key=lambda each: each.ids.tobytes())
        yield self.step(
            [batch for _, batch in self.model.local_micro_batches([[each] for each in sequences])],
            token_counts(sequences),
        )

    def loss(self, batch: TokenBatch) -> dict[str, Term]:
        scores, terms = self.score(batch)
        losses = -scores.logprobs
        if self.args.loss_type == "dft":
            losses = losses * scores.logprobs.detach().exp()
        return terms | {
            "loss": Term(losses.sum(), per="trained_tokens"),
            "entropy": metric(scores.entropy, per="trained_tokens"),
            "mean_token_accuracy": metric(scores.correct, per="trained_tokens"),
        }
