"""Advantages, in float64 on the host. `rewards` is [groups, generations], with NaN for an unscored completion."""

import numpy as np
from numpy.typing import NDArray

RewardArray = NDArray[np.float64]
_STD_EPSILON = 1e-4


def reward_std(rewards: RewardArray) -> RewardArray:
    """Return each group's sample standard deviation, [groups, 1]. It is 0 with fewer than two rewards."""
    return np.sqrt(np.nansum(_centered(rewards) ** 2, axis=1, keepdims=True) / (_num_scored(rewards) - 1).clip(min=1))


def group_relative_advantages(rewards: RewardArray, scale: str) -> RewardArray:
    """Return GRPO's advantages, divided by the standard deviation that `scale` names: "group", "batch" or "none"."""
    advantages = np.nan_to_num(_centered(rewards))
    if scale == "none":
        return advantages
    return advantages / (reward_std(rewards if scale == "group" else rewards.reshape(1, -1)) + _STD_EPSILON)


def leave_one_out_advantages(rewards: RewardArray, normalise: bool) -> RewardArray:
    """Return RLOO's advantages: each reward minus the mean of the others in its group."""
    count = _num_scored(rewards)
    advantages = _centered(rewards) * count / np.where(count > 1, count - 1, np.nan)
    if normalise:  # Their mean is already 0.
        advantages /= reward_std(advantages.reshape(1, -1)) + _STD_EPSILON
    return np.nan_to_num(advantages)


def _centered(rewards: RewardArray) -> RewardArray:
    """Subtract each group's mean. One of its rewards is subtracted first, so that equal rewards give exactly 0."""
    shifted = rewards - np.take_along_axis(rewards, np.isnan(rewards).argmin(1)[:, None], axis=1)
    return shifted - np.nansum(shifted, axis=1, keepdims=True) / _num_scored(rewards).clip(min=1)


def _num_scored(rewards: RewardArray) -> NDArray[np.int64]:
    return (~np.isnan(rewards)).sum(axis=1, keepdims=True)
