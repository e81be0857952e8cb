"""The extended ensemble estimate's weights, and the statistics that need no covariances."""

from dataclasses import dataclass

import numpy as np

from multiverse.core.arrays import Floats, compute_median
from multiverse.core.summary import PoolingStatistics
from multiverse.meta_analysis.tau2 import compute_cochran_q, compute_typical_variance, estimate_tau2


@dataclass(frozen=True)
class PoolingResult:
    """Weights that sum to 1, and the pooled statistics that follow from them."""

    weights: Floats
    statistics: PoolingStatistics


def pool_estimates(
    estimates: Floats,
    std_errors: Floats,
    tau2: str,
    scheme: str,
    first_stage_f: Floats | None = None,
    design_weights: Floats | None = None,
) -> PoolingResult:
    """Pool under a weighting `scheme`, falling back to precision if it needs a missing `first_stage_f`."""
    variances, k = std_errors**2, len(estimates)
    between_variance = estimate_tau2(estimates, variances, tau2)
    if "strength" in scheme and (first_stage_f is None or not (first_stage_f > 0).all()):
        scheme = "precision"
    weights = 1 / (variances + between_variance) if "precision" in scheme else np.ones(k)
    if scheme == "design" and design_weights is not None:
        weights = design_weights
    if "strength" in scheme and first_stage_f is not None:
        weights = weights * first_stage_f
    weights = weights / weights.sum()
    q = compute_cochran_q(estimates, variances)
    if k < 2 or q == 0:
        i2 = 0.0
    else:
        i2 = (
            max(0.0, 1 - (k - 1) / q)
            if tau2 == "EE"
            else between_variance / (between_variance + compute_typical_variance(variances))
        )
    statistics: PoolingStatistics = {
        "k": k,
        "mean": float(estimates.sum() / k),
        "median": compute_median(estimates),
        "estimate": float((weights * estimates).sum()),
        "std_error_independent": float(np.sqrt((weights**2 * (variances + between_variance)).sum())),
        "tau2": between_variance,
        "tau2_method": tau2,
        "weights": scheme,
        "q": q,
        "i2": 100 * i2,
    }
    return PoolingResult(weights, statistics)
