"""Estimators of τ², the variance between estimates, in linear time.

In the formulas, b holds the estimates, v their sampling variances and w the weights.
"""

from collections.abc import Callable

import numpy as np
lazy from scipy.optimize import brentq

from multiverse.core.arrays import Floats


def compute_cochran_q(estimates: Floats, variances: Floats) -> float:
    """Return Cochran's Q, the precision-weighted sum of squares about the precision-weighted mean."""
    weights = 1 / variances
    return float((weights * (estimates - (weights * estimates).sum() / weights.sum()) ** 2).sum())


def compute_typical_variance(variances: Floats) -> float:
    """Return Higgins and Thompson's typical sampling variance of two or more estimates."""
    weights = 1 / variances
    # Σa − Σa²/Σa, written so that one dominant weight cannot cancel it away.
    return float((len(weights) - 1) * weights.sum() / (2 * (weights[1:] * weights.cumsum()[:-1]).sum()))


def estimate_tau2(estimates: Floats, variances: Floats, method: str) -> float:
    """Estimate τ² by `method`, named as in metafor."""
    if len(estimates) < 2 or method == "EE" or estimates.min() == estimates.max():
        return 0.0
    return max(float(TAU2_METHODS[method](estimates, variances)), 0.0)


def _estimate_dersimonian_laird(b: Floats, v: Floats) -> float:
    return (compute_cochran_q(b, v) / (len(b) - 1) - 1) * compute_typical_variance(v)


def _estimate_sidik_jonkman(b: Floats, v: Floats) -> float:
    initial_tau2 = float(np.var(b))
    return initial_tau2 * compute_cochran_q(b, v + initial_tau2) / (len(b) - 1)


def find_root(function: Callable[[float], float], low: float, high: float) -> float:
    """Return a root of `function` between `low` and `high`."""
    return float(brentq(function, low, high, xtol=1e-15 * high, rtol=1e-14))


def _estimate_paule_mandel(b: Floats, v: Floats) -> float:
    def compute_excess_q(tau2: float) -> float:
        return compute_cochran_q(b, v + tau2) - (len(b) - 1)

    return find_root(compute_excess_q, 0, 2 * float(np.var(b, ddof=1))) if compute_excess_q(0) > 0 else 0.0


def _maximize_likelihood(b: Floats, v: Floats, restricted: bool) -> float:
    def compute_score(tau2: float) -> float:
        w = 1 / (v + tau2)
        correction = np.sum(w * w) / w.sum() if restricted else 0.0
        return float(np.sum((w * (b - np.average(b, weights=w))) ** 2) - w.sum() + correction)

    def compute_deviance(tau2: float) -> float:
        correction = np.log(np.sum(1 / (v + tau2))) if restricted else 0.0
        return float(np.log(v + tau2).sum() + compute_cochran_q(b, v + tau2) + correction)

    # The likelihood can have several local maxima, so find each and take the highest.
    upper_bound = 2 * float(np.ptp(b)) ** 2 + float(v.max())
    grid = [0.0, *np.geomspace(float(v.min()) / 10, upper_bound, 24)]
    is_increasing = [compute_score(tau2) > 0 for tau2 in grid]
    local_maxima = [
        find_root(compute_score, grid[i], grid[i + 1])
        for i in range(len(grid) - 1)
        if is_increasing[i] and not is_increasing[i + 1]
    ]
    return min([0.0, *local_maxima], key=compute_deviance)


TAU2_METHODS: dict[str, Callable[[Floats, Floats], float]] = {
    "DL": _estimate_dersimonian_laird,
    "HE": lambda b, v: float(np.var(b, ddof=1) - v.mean()),
    "HS": lambda b, v: (compute_cochran_q(b, v) - len(b)) / float(np.sum(1 / v)),
    "SJ": _estimate_sidik_jonkman,
    "ML": lambda b, v: _maximize_likelihood(b, v, restricted=False),
    "REML": lambda b, v: _maximize_likelihood(b, v, restricted=True),
    "EB": _estimate_paule_mandel,  # The two solve the same equation.
    "PM": _estimate_paule_mandel,
}
