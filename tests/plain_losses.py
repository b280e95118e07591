"""Each method's loss, written from its formula on `plain`'s full logits, a sequence at a time."""

import math

import torch
from torch.nn.functional import softplus

import plain


def sums(model, sequences):
    scores, aux = plain.logprobs(model, sequences)
    return torch.stack([logps.sum() for logps in scores]), aux


def dpo(
    model,
    reference,
    rows,
    loss_type="sigmoid",
    loss_weights=None,
    label_smoothing=0.0,
    beta=0.1,
    ld_alpha=1.0,
    f_divergence_type="reverse_kl",
    discopop_tau=0.05,
    use_weighting=False,
):
    sequences = [plain.encode(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
    (ours, aux), (theirs, _) = plain.logprobs(model, sequences), plain.logprobs(reference, sequences)
    slope = {
        "reverse_kl": torch.log,
        "forward_kl": lambda t: 1 - 1 / t,
        "js_divergence": lambda t: (2 * t / (1 + t)).log(),
        "alpha_divergence": lambda t: (t**-0.5 - 1) / -0.5,
    }[f_divergence_type]
    total, e = 0, label_smoothing
    names = [loss_type] if isinstance(loss_type, str) else loss_type
    chances = [row.detach().exp() for row in plain.distributions(model, sequences)[0]]
    aligned = [(logps.detach() - p.square().sum(1).log()).mean().exp() for logps, p in zip(ours, chances, strict=True)]
    pair_weights = torch.stack(aligned).view(-1, 2).prod(1) if use_weighting else torch.ones(len(rows))
    for name, weight in zip(names, loss_weights or [1] * len(names), strict=True):
        if name == "sft":
            total += -weight * torch.cat(ours[::2]).mean() * pair_weights.mean()
            continue
        if name.startswith("aot"):
            new, old = (torch.stack([row.double().sum() for row in side]).view(-1, 2).T for side in (ours, theirs))
            first, second = (new[0] - new[1], old[0] - old[1]) if name == "aot" else new - old
            h = beta * (first.sort().values - second.sort().values)
            total += weight * ((1 - e) * softplus(-h) + e * softplus(h)).mean()
            continue
        for pair in range(0, len(sequences), 2):
            n, m = len(ours[pair]), len(ours[pair + 1])
            gaps = ((ours[side] - theirs[side]).double() for side in (pair, pair + 1))
            w, r = (slope((gap[: min(n, m)].sum() + ld_alpha * gap[min(n, m) :].sum()).exp()) for gap in gaps)
            h = beta * (w - r)
            p = h.sigmoid()
            odds = e / (1 - e)
            loss = {
                "sigmoid": lambda: -p.log(),
                "sigmoid_norm": lambda: softplus(-beta * (w / n - r / m)),
                "hinge": lambda: (1 - h).clamp(min=0),
                "ipo": lambda: (w / n - r / m - 1 / (2 * beta)) ** 2,
                "robust": lambda: ((1 - e) * softplus(-h) - e * softplus(h)) / (1 - 2 * e),
                "udpo": lambda: -(1 + math.sqrt(odds)) / (1 - math.sqrt(odds)) * (p + odds * (1 - p)).log(),
                "exo_pair": lambda: p * (p / (1 - e)).log() + (1 - p) * ((1 - p) / e).log(),
                "nca_pair": lambda: softplus(-beta * w) + 0.5 * softplus(beta * w) + 0.5 * softplus(beta * r),
                "bco_pair": lambda: softplus(-beta * w) + softplus(beta * r),
                "sppo_hard": lambda: (w - 0.5 / beta) ** 2 + (r + 0.5 / beta) ** 2,
                "apo_zero": lambda: 1 - (beta * w).sigmoid() + (beta * r).sigmoid(),
                "apo_down": lambda: (beta * w).sigmoid() + 1 - p,
                "discopop": lambda: torch.lerp(softplus(-h), (-h).exp(), (h / discopop_tau).sigmoid()),
            }[name]()
            total += weight * pair_weights[pair // 2] * loss / len(rows)
    return total + aux


def mismatched_logps(model, rows):
    """The mean log-probability of each prompt's answer from the row before."""
    mismatched = [plain.encode(row["prompt"], rows[index - 1]["completion"]) for index, row in enumerate(rows)]
    return sums(model, mismatched)[0].mean()


def kto(model, reference, rows, loss_type="kto", desirable_weight=1.0, undesirable_weight=1.0):
    """`rows` are in the order of the step."""
    own = [plain.encode(row["prompt"], row["completion"]) for row in rows]
    kl = (mismatched_logps(model, rows) - mismatched_logps(reference, rows)).detach()
    assert kl > 0.5, "The KL term is too small for the test to see."
    ours, aux = sums(model, own)
    gains = 0.1 * (ours - sums(reference, own)[0] - kl * (loss_type == "kto"))
    losses = [
        desirable_weight * (1 - gain.sigmoid()) if row["label"] else undesirable_weight * (1 - (-gain).sigmoid())
        for row, gain in zip(rows, gains, strict=True)
    ]
    return sum(losses) / len(rows) + aux


def reward(model, rows, center_rewards_coefficient=0.0):
    total = 0
    for row in rows:
        ids = (plain.encode(row["prompt"], row[side])[0] for side in ("chosen", "rejected"))
        chosen, rejected = (plain.forward(model, [(row, 0)]).logits[0, 0] for row in ids)
        total += softplus(rejected - chosen + row["margin"]) + center_rewards_coefficient * (chosen + rejected) ** 2
    return total / len(rows)


def _kept(sequences, limit, mask_truncated_completions):
    return [not (mask_truncated_completions and len(ids) - start == limit) for ids, start in sequences]


def grpo(
    model, reference, sequences, rewards, limit, old=None, part=slice(None), loss_type="dapo", beta=0.0, epsilon=0.2,
    epsilon_high=None, delta=None, importance_sampling_level="token", scale_rewards="group", temperature=1.0,
    use_bias_correction_kl=True, mask_truncated_completions=False, top_entropy_quantile=1.0, entropy_coef=0.0,
    off_policy_mask_threshold=math.inf, sapo_temperature_neg=1.05, vespo_k_neg=3.0,
):  # fmt: skip
    """`rewards` is [groups, samples]; `part` is the step's share of the round."""
    std = {"group": rewards.std(1, keepdim=True) + 1e-4, "batch": rewards.std() + 1e-4, "none": 1}[scale_rewards]
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / std).flatten()
    ours, aux = plain.logprobs(model, sequences, temperature)
    before, theirs = (plain.logprobs(net, sequences, temperature)[0] for net in (old or model, reference))
    kept, step = _kept(sequences, limit, mask_truncated_completions), range(len(sequences))[part]
    trained, total = [number for number in step if kept[number]], 0
    entropies = [-(row.exp() * row).sum(1) for row in plain.distributions(model, sequences, temperature)[0]]
    pooled = torch.cat([entropies[index] for index in trained])
    lowest = pooled.detach().quantile(1 - top_entropy_quantile)
    for index in trained:
        logprobs, advantage = ours[index], advantages[index]
        change = logprobs - before[index].detach()
        ratio = (change if importance_sampling_level == "token" else change.mean().expand_as(change)).exp()
        if loss_type == "cispo":
            losses = -ratio.clamp(max=epsilon_high or 5).detach() * advantage * logprobs
        elif loss_type == "sapo":
            tau = 1.0 if advantage > 0 else sapo_temperature_neg
            losses = -4 / tau * (tau * (ratio - 1)).sigmoid() * advantage
        elif loss_type == "vespo":
            (k, rate), whole = (2, 3) if advantage >= 0 else (vespo_k_neg, 2), change.sum().exp().detach()
            losses = -(whole**k) * (rate * (1 - whole)).exp() * advantage * logprobs
        else:
            bounded = ratio.clamp(1 - epsilon, 1 + (epsilon_high or epsilon))
            losses = -torch.min(ratio.clamp(max=delta or math.inf) * advantage, bounded * advantage)
        is_off_policy = advantage < 0 and -change.mean() > off_policy_mask_threshold
        losses = losses * (entropies[index] >= lowest) * (not is_off_policy)
        odds = (theirs[index] - logprobs).exp()
        losses = losses + beta * (odds - odds.log() - 1) * (change.exp() if use_bias_correction_kl else 1)
        total += losses.mean() if loss_type in ("grpo", "sapo") else losses.sum()
    lengths = [len(logps) * keep for logps, keep in zip(ours, kept, strict=True)]
    denominators = {"dr_grpo": len(step) * limit, "bnpo": sum(lengths[part])}
    denominators |= dict.fromkeys(("grpo", "sapo", "luspo"), len(step))
    bonus = entropy_coef * pooled[pooled >= lowest].mean()
    return total / denominators.get(loss_type, sum(lengths) * len(step) / len(sequences)) - bonus + aux


def rloo(
    model, reference, sequences, rewards, limit, old=None, part=slice(None), beta=0.05, epsilon=0.2,
    normalize_advantages=False, reward_clip_range=(-math.inf, math.inf), mask_truncated_completions=False,
):  # fmt: skip
    kept = torch.tensor(_kept(sequences, limit, mask_truncated_completions))
    ours, aux = sums(model, sequences)
    before = sums(old or model, sequences)[0].detach()
    rewards = rewards.clamp(*reward_clip_range) - beta * ((before - sums(reference, sequences)[0]) * kept).view_as(
        rewards
    )
    advantages = (rewards - (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)).flatten()
    if normalize_advantages:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-4)
    ratio = (ours - before).exp()
    losses = -torch.min(ratio * advantages, ratio.clamp(1 - epsilon, 1 + epsilon) * advantages) * kept
    return losses[part].mean() + aux


def online_dpo(model, reference, sequences, rewards, loss_type="sigmoid"):
    first, second = (sums(model, sequences)[0] - sums(reference, sequences)[0]).view(-1, 2).T
    order = (rewards[:, 0] - rewards[:, 1]).sign()
    gaps = ((first - second) * order)[order != 0]
    return (softplus(-0.1 * gaps) if loss_type == "sigmoid" else (gaps - 5) ** 2).mean()


def distillation(model, teacher, sequences, beta=1.0, temperature=1.0):
    p, q = (torch.cat(plain.distributions(net, sequences, temperature)[0]).exp() for net in (model, teacher))

    def kl(first, second):
        return (first * (first / second).log()).sum(1).mean()

    if beta in (0, 1):
        return kl(p, q) if beta else kl(q, p)
    mixture = beta * q + (1 - beta) * p
    return beta * kl(q, mixture) + (1 - beta) * kl(p, mixture)


def orpo(model, rows, beta=0.1):
    chosen, rejected = ([plain.encode(row["prompt"], row[side]) for row in rows] for side in ("chosen", "rejected"))
    scores, aux = plain.logprobs(model, chosen + rejected)
    chances = torch.stack([logps.mean() for logps in scores]).exp().view(2, -1)
    odds = chances / (1 - chances)
    whole, _ = plain.logprobs(model, [(ids, 1) for ids, _ in chosen])
    return -torch.cat(whole).mean() - beta * (odds[0] / odds[1]).log().sigmoid().log().mean() + aux
