"""Reward modeling: the Bradley-Terry likelihood that the chosen text wins."""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.nn.functional import logsigmoid

from burnish.config import RewardConfig
from burnish.data.preference import Pair, RewardPreprocessor
from burnish.models import Policy, RewardModel, TokenBatch
from burnish.trainers.collators import RewardCollator, Unpadded
from burnish.trainers.model_trainer import ModelTrainer
from burnish.utils.terms import MAX, MIN, Round, Step, Term, metric


class RewardTrainer(ModelTrainer[RewardConfig, Pair, Tensor]):
    """Trains a reward model, which scores `chosen` above `rejected`.

    A row may also have a `prompt`, and a `margin` by which `chosen` is to win. A model that is given by its name is
    loaded as a sequence classifier with one output. `args` is a `RewardConfig`, and the other arguments are as for
    `SFTTrainer`.
    """

    method_id = "RewardModelling"
    config_class = RewardConfig
    preprocessor_class = RewardPreprocessor
    collator_class = RewardCollator
    is_paired = True
    model_wrapper: RewardModel  # type: ignore[assignment]
    _peft_task = "SEQ_CLS"

    def prepare_steps(self, examples: Sequence[Pair], round: Round) -> Iterator[Step[TokenBatch]]:
        pairs = [self.model_wrapper.trim_padding(pair.sequences) for pair in examples]
        batches = self.make_micro_batches(pairs, round, margin=[pair.value for pair in examples])
        counts = self.count_items([tokens for pair in examples for tokens in pair.sequences])
        counts["trained_tokens"] = sum(tokens.num_loss_tokens for pair in pairs for tokens in pair)
        yield Step(batches, counts)

    def compute_scores(self, batch: TokenBatch, hidden: Tensor, **head_options: object) -> Tensor:
        """Return the rewards [sequences], which are the model's output already."""
        return hidden

    def loss_terms(self, batch: TokenBatch, scores: Tensor) -> dict[str, Term]:
        chosen, rejected = scores.view(-1, 2).unbind(1)
        losses = -logsigmoid(chosen - rejected - batch.extras["margin"])
        losses = losses + (self.args.center_rewards_coefficient or 0) * (chosen + rejected) ** 2
        return {
            "loss": Term(losses.sum(), per="pairs"),
            "accuracy": metric(chosen > rejected, per="pairs"),
            "margin": metric(chosen - rejected, per="pairs"),
            "min_reward": metric(scores.min(), per=MIN),
            "mean_reward": metric(scores / 2, per="pairs"),
            "max_reward": metric(scores.max(), per=MAX),
        }

    def _wrap_policy(self, policy: Policy) -> RewardModel:  # type: ignore[override]
        pad_id = policy.tokenizer.pad_token_id
        return RewardModel(policy.model, policy.dtype, pad_id, args=self.args, sharded=policy.sharded)

    def _scores_from_logits(self, rows: Unpadded, logits: Tensor, **score_options: object) -> Tensor:
        return logits[rows.row_order, 0].float()
