"""Means with 95% confidence intervals. The rows are the sample, so all answers to one row count as one observation."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

Observations = Mapping[int, tuple[float, float]]  # By row: a sum, and the count that divides it, such as of tokens.
Estimate = dict[str, Any]
_Z = 1.959964
_ROUNDING = 1e-5
MIN_CHANGED_ROWS = 6  # Fewer rows could all change in one direction by chance more often than once in 20 times.


def estimate(observations: Observations) -> Estimate:
    """Return the `mean` with its `interval`: Wilson's for values of 0 and 1, and else Student's."""
    values, size = np.array(list(observations.values())), len(observations)
    mean, residuals = _mean_and_residuals(values)
    if _is_binary(values):
        center = (mean + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
        radius = _Z * math.sqrt(mean * (1 - mean) / size + (_Z / (2 * size)) ** 2) / (1 + _Z**2 / size)
        interval: list[float] | None = [center - radius, center + radius]
    else:
        interval = _student_interval(mean, residuals)
    if interval and ((values[:, 0] >= 0) & (values[:, 0] <= 1) & (values[:, 1] == 1)).all():
        interval = np.clip(interval, 0, 1).tolist()
    return {"mean": mean, "interval": interval, "rows": size}


def difference(first: Observations, second: Observations, greater_is_better: bool) -> Estimate | None:
    """Return by how much `second` exceeds `first` on the rows that both have, and whether that is more than noise."""
    if not (rows := sorted(first.keys() & second.keys())):
        return None
    before, after = (np.array([side[row] for row in rows]) for side in (first, second))
    (old, old_residuals), (new, new_residuals) = map(_mean_and_residuals, (before, after))
    changes = np.array(list(map(change, before[:, 0] / before[:, 1], after[:, 0] / after[:, 1])))
    rose, fell, interval = int((changes > 0).sum()), int((changes < 0).sum()), None
    if not (_is_binary(before) and _is_binary(after)):
        interval = _student_interval(new - old, new_residuals - old_residuals)
    elif len(rows) > 1:  # Agresti and Min add half a row of each kind, so that it does not shrink to a point.
        size = len(rows) + 2
        radius = _t_quantile(len(rows) - 1) * math.sqrt(rose + fell + 1 - (rose - fell) ** 2 / size) / size
        interval = np.clip([(rose - fell) / size - radius, (rose - fell) / size + radius], -1, 1).tolist()
    is_clear = interval is not None and interval[0] * interval[1] > 0 and rose + fell >= MIN_CHANGED_ROWS
    verdict = ("better" if (new > old) == greater_is_better else "worse") if is_clear else "unclear"
    counts = {"better_rows": rose if greater_is_better else fell, "worse_rows": fell if greater_is_better else rose}
    return {"mean": new - old, "interval": interval, "rows": len(rows), "verdict": verdict, **counts}


def change(old: float, new: float) -> float:
    """Return by how much a row's value has risen, and 0 if rounding explains that."""
    return 0.0 if math.isclose(old, new, rel_tol=_ROUNDING, abs_tol=_ROUNDING) else new - old


def pass_at_k(answers: int, passed: int, k: int) -> float:
    """Return the chance that one of k of the answers has passed, which is the estimator of Chen et al. (2021)."""
    return 1 - math.comb(answers - passed, k) / math.comb(answers, k)


def _mean_and_residuals(values: np.ndarray) -> tuple[float, np.ndarray]:
    """The residuals are those of the delta method for a ratio of sums."""
    sums, counts = values.T
    mean = float(sums.sum() / counts.sum())
    return mean, (sums - mean * counts) / counts.mean()


def _is_binary(values: np.ndarray) -> bool:
    return bool(np.isin(values[:, 0], (0, 1)).all() and (values[:, 1] == 1).all())


def _student_interval(mean: float, residuals: np.ndarray) -> list[float] | None:
    if (size := len(residuals)) < 2:
        return None
    radius = _t_quantile(size - 1) * float(residuals.std(ddof=1)) / math.sqrt(size)
    return [mean - radius, mean + radius]


def _t_quantile(degrees: int) -> float:
    """Return the 97.5th percentile of Student's t. From three degrees on, Fisher's series is right to 0.2%."""
    if degrees < 3:
        return (12.706, 4.303)[degrees - 1]
    return _Z + 2.37227 / degrees + 2.82250 / degrees**2 + 2.55585 / degrees**3 + 1.58953 / degrees**4
