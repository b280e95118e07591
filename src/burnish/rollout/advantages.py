"""Advantages from rewards of [groups, samples], in float64 on the host. NaN marks a sample without a reward."""

import numpy as np
from numpy.typing import NDArray

RewardArray = NDArray[np.float64]
_STD_FLOOR = 1e-4


def deviations(rewards: RewardArray) -> RewardArray:
    """From each group's mean. Measured from one of its rewards first, so that a tie gives exactly 0."""
    is_scored = ~np.isnan(rewards)
    shifted = rewards - np.take_along_axis(rewards, is_scored.argmax(1)[:, None], axis=1)
    return shifted - np.nansum(shifted, axis=1, keepdims=True) / _scored(rewards).clip(min=1)


def reward_std(rewards: RewardArray) -> RewardArray:
    """Each group's sample standard deviation, as a column; 0 with fewer than two rewards."""
    return np.sqrt(np.nansum(deviations(rewards) ** 2, axis=1, keepdims=True) / (_scored(rewards) - 1).clip(min=1))


def group_relative_advantages(rewards: RewardArray, scale: str) -> RewardArray:
    advantages = np.nan_to_num(deviations(rewards))
    if scale == "none":
        return advantages
    return advantages / (reward_std(rewards if scale == "group" else rewards.reshape(1, -1)) + _STD_FLOOR)


def leave_one_out_advantages(rewards: RewardArray, normalise: bool) -> RewardArray:
    """Each reward minus the mean of the others in its group."""
    count = _scored(rewards)
    advantages = deviations(rewards) * count / np.where(count > 1, count - 1, np.nan)
    if normalise:  # their mean is 0 already
        advantages /= reward_std(advantages.reshape(1, -1)) + _STD_FLOOR
    return np.nan_to_num(advantages)


def _scored(rewards: RewardArray) -> NDArray[np.int64]:
    return (~np.isnan(rewards)).sum(axis=1, keepdims=True)
