"""Group relative policy optimization (Shao et al., 2024), with the losses of DAPO, Dr. GRPO, GSPO and CISPO."""

from burnish.config.online import GRPOConfig
from burnish.methods.groups import GroupMethod, Placed
from burnish.methods.online import Setting
from burnish.models.batch import TokenBatch
from burnish.models.policy import Policy
from burnish.rollout.advantages import RewardArray, group_relative_advantages
from burnish.utils.terms import Term, metric

_DENOMINATORS = {
    "dapo": "mean_trained_tokens",
    "cispo": "mean_trained_tokens",
    "bnpo": "trained_tokens",
    "dr_grpo": "possible_tokens",
    "grpo": "samples",
}
_CISPO_CAP = 5.0


class GRPO(GroupMethod):
    def __init__(self, policy: Policy, args: GRPOConfig, setting: Setting) -> None:
        super().__init__(policy, args, setting)
        self.args = args

    def advantages(self, rewards: RewardArray, placed: list[Placed]) -> RewardArray:
        return group_relative_advantages(rewards, self.args.scale_rewards)

    def loss(self, batch: TokenBatch) -> dict[str, Term]:
        args = self.args
        logprobs, log_ratios, weights, terms = self.log_ratios(batch)
        advantages, token_shares = batch.extras["advantages"][batch.sequence_ids], 1 / batch.lengths[batch.sequence_ids]
        if args.importance_sampling_level == "sequence":
            ratios = batch.sum_by_sequence(log_ratios * token_shares).exp()[batch.sequence_ids]
            counted = (token_shares, "samples")
        else:
            ratios, counted = log_ratios.exp(), (token_shares.new_ones(()), "trained_tokens")

        if args.loss_type == "cispo":
            cap = _CISPO_CAP if args.epsilon_high is None else args.epsilon_high
            losses = -ratios.detach().clamp(max=cap) * advantages * logprobs
            terms["cispo_clip_ratio"] = metric(((ratios > cap) & (advantages > 0)) * counted[0], counted[1])
        else:
            losses, clipping = self.clipped(ratios, advantages, *counted, cap=args.delta)
            terms |= clipping

        losses = losses * weights
        if args.beta:
            to_reference = batch.extras["ref_logprobs"] - logprobs
            kl = to_reference.expm1() - to_reference
            kl = kl * log_ratios.exp() if args.use_bias_correction_kl else kl
            losses = losses + args.beta * kl
            terms["kl"] = metric(kl, per="trained_tokens")

        losses = losses * token_shares if args.loss_type == "grpo" else losses
        return terms | {"loss": Term(losses.sum(), per=_DENOMINATORS[args.loss_type])}
