"""The test that several weighted sums of estimates are equal, or are all zero."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy import special

from multiverse.core.arrays import Floats
from multiverse.core.summary import EstimatorTest
from multiverse.meta_analysis.weighted_sums import SumCovariance, WeightedSums

_MIN_RELATIVE_VARIANCE = 1e-4
"""A contrast with less variance than this fraction of the most precise sum's is singular, or second-order noise."""
_MIN_DENOMINATOR_DF = 3


def run_equality_test(sums: WeightedSums, sum_indices: Sequence[int], uses_hotelling: bool = True) -> EstimatorTest:
    """Test that the sums at `sum_indices` are equal, under the `se` option and weights that give the largest p."""
    vectors = [sums.list_vectors({index: 1}) for index in sum_indices]
    weightings = np.array([[vector[0] for vector in vectors], [vector[-1] for vector in vectors]])
    tests = []
    for selectors in weightings[: 1 + bool(sums.design_indices)]:
        pairs = [b - a for a, b in combinations(selectors, 2)]
        # Orthonormal contrasts make the result independent of the order of the sums.
        contrasts = np.linalg.qr((selectors[1:] - selectors[0]).T)[0].T * np.sqrt(2)
        tests += [
            _run_test(sums.estimates, covariance, selectors, contrasts, pairs, uses_hotelling)
            for covariance in sums.covariances.values()
        ]
    return max(tests, key=lambda test: test["p_value"])


def run_zero_test(sums: WeightedSums, uses_hotelling: bool) -> EstimatorTest:
    """Test that all of `sums` are zero, under the `se` option that gives the largest p."""
    tests = []
    for covariance in sums.covariances.values():
        # The sums may be in different units.
        selectors = np.diag(1 / covariance.weighted_std_error)
        tests.append(_run_test(sums.estimates, covariance, selectors, selectors, list(selectors), uses_hotelling))
    return max(tests, key=lambda test: test["p_value"])


def _run_test(
    estimates: Floats,
    covariance: SumCovariance,
    selectors: Floats,
    contrasts: Floats,
    single_contrasts: Sequence[Floats],
    uses_hotelling: bool,
) -> EstimatorTest:
    """Test `contrasts` of the sums that `selectors` picks out, or else `single_contrasts` by Bonferroni's rule."""
    std_errors = np.array([covariance.compute_std_error(selector)[0] for selector in selectors])
    min_variance = max(_MIN_RELATIVE_VARIANCE * std_errors.min() ** 2, np.finfo(float).tiny)
    df = covariance.compute_std_error(selectors.sum(axis=0))[1]
    if covariance.is_bound(selectors.sum(axis=0)) or df - len(contrasts) + 1 < _MIN_DENOMINATOR_DF:
        tests = []
        for contrast in single_contrasts:
            std_error, single_df = covariance.compute_std_error(contrast)
            tests.append(_build_f_test((contrast @ estimates) ** 2 / max(std_error**2, min_variance), 1, single_df))
        test = min(tests, key=lambda test: test["p_value"])
        return test | {"method": "bonferroni", "p_value": min(test["p_value"] * len(tests), 1.0)}
    tests = []
    for matrix in covariance.covariances:
        variances, directions = np.linalg.eigh(contrasts @ matrix @ contrasts.T)
        wald = np.sum((contrasts @ estimates @ directions) ** 2 / np.maximum(variances, min_variance))
        rank = max(int(np.sum(variances > min_variance)), 1)
        # Hotelling's correction, for a covariance that is estimated with `df` degrees of freedom.
        lost_df = rank - 1 if uses_hotelling else 0
        tests.append(_build_f_test(wald * (1 - lost_df / df) / rank, rank, df - lost_df))
    return max(tests, key=lambda test: test["p_value"])


def _build_f_test(statistic: float, df_numerator: int, df_denominator: float) -> EstimatorTest:
    p_value = (
        special.chdtrc(df_numerator, statistic * df_numerator)
        if np.isinf(df_denominator)
        else special.fdtrc(df_numerator, df_denominator, statistic)
    )
    return {
        "method": "wald",
        "statistic": float(statistic),
        "df_numerator": df_numerator,
        "df_denominator": float(df_denominator),
        "p_value": float(p_value),
    }
