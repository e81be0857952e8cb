"""Statistics of a whole curve, and their p-values from draws under no effect."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import special

from multiverse.core.arrays import Bools, Floats, Ints, compute_median, compute_quantiles
from multiverse.core.intervals import compute_critical_value
from multiverse.core.summary import DrawSummary, JointTest

STATISTICS = ("median", "share_significant", "mean_z", "max_t")
_GRID = np.linspace(0, 1, 51)
_TIE_TOLERANCE = 1e-9
"""A draw that repeats the data must count as equally extreme, whatever the rounding."""


@dataclass(frozen=True)
class NullDistribution:
    """The statistics retained from a set of draws under no effect."""

    statistics: Floats
    """(draws, STATISTICS, the most models that the draw leaves possibly null, and the largest |t|)"""
    curves: Floats
    """(draws, grid)"""
    exceedance_counts: Ints
    """For each model, how many draws' largest statistic among it and the weaker models reached its own."""
    marginal_counts: Ints
    """For each model, how many draws' absolute statistic for that model reached its own."""
    failed_fit_count: int
    incomplete_draw_count: int

    @property
    def marginal_p_values(self) -> Floats:
        """Each model's own two-sided p-value."""
        return (1 + self.marginal_counts) / (1 + len(self.statistics))


class CurveTest:
    """The tests of one curve. `sign` is the predicted direction: 1, -1, or 0 for none.

    `critical_ratios` scales each model's critical value of `t` to the results table's, whose formula may differ.
    `is_significant` gives the share that is reported. A `df` of None stands for normal statistics.
    """

    def __init__(
        self,
        estimates: Floats,
        t: Floats,
        df: Floats | None,
        sign: int,
        alpha: float,
        critical_ratios: Floats,
        is_significant: Bools,
        bounds_share: bool = False,
    ) -> None:
        self.sign, self.alpha, self.critical_ratios = sign, alpha, critical_ratios
        self.share_significant = float(np.mean(is_significant & (self._get_direction(float(np.median(t))) * t > 0)))
        self.median, self.bounds_share = float(np.median(estimates)), bounds_share
        self.observed = self._compute_statistics(t, df, critical_ratios)
        self.marginal_thresholds = np.abs(t) - _TIE_TOLERANCE
        self.ascending_order = np.argsort(self._compute_extremity(t), kind="stable")
        self.thresholds = self._compute_extremity(t)[self.ascending_order] - _TIE_TOLERANCE

    def summarize_draws(self, t: Floats, std_errors: Floats, df: Floats | None) -> NullDistribution:
        """Summarize `t`, of shape (draws, models), omitting from each draw the models that are NaN in it."""
        statistics, curves = np.full((len(t), len(STATISTICS) + 2), np.inf), np.full((len(t), len(_GRID)), np.nan)
        exceedance_counts, failed_counts = np.zeros(t.shape[1], np.int32), np.zeros(len(t), int)
        thresholds, critical_ratios = self.thresholds.astype(t.dtype), self.critical_ratios.astype(t.dtype)
        std_errors, df = np.broadcast_to(std_errors, t.shape), None if df is None else np.broadcast_to(df, t.shape)
        for i, row in enumerate(t):
            is_finite = np.isfinite(row)
            failed_counts[i] = len(row) - np.count_nonzero(is_finite)
            fitted = is_finite if failed_counts[i] else slice(None)
            extremity = self._compute_extremity(row.take(self.ascending_order))
            # Where nothing could be fitted, the draw counts against the finding.
            exceedance_counts += ~(np.fmax.accumulate(extremity) < thresholds)
            if failed_counts[i] == len(row):
                continue
            *values, largest = self._compute_statistics(
                row[fitted], None if df is None else df[i, fitted], critical_ratios[fitted]
            )
            statistics[i] = (
                *values,
                _count_possible_nulls(thresholds, extremity) if self.bounds_share else np.inf,
                largest,
            )
            curves[i] = compute_quantiles(row[fitted] * std_errors[i, fitted], _GRID)
        marginal_counts = len(t) - (np.abs(t) < self.marginal_thresholds.astype(t.dtype)).sum(axis=0, dtype=np.int32)
        return NullDistribution(
            statistics,
            curves,
            exceedance_counts,
            marginal_counts,
            int(failed_counts.sum()),
            int(np.count_nonzero(failed_counts)),
        )

    def compute_p_values(self, distribution: NullDistribution) -> tuple[dict[str, JointTest], DrawSummary, Floats]:
        """Return the joint tests, the summary of the draws, and Westfall and Young's step-down p-values."""
        draw_count = len(distribution.statistics)
        values = dict(zip(STATISTICS, self.observed, strict=False))
        tests: dict[str, JointTest] = {}
        for (name, value), null in zip(values.items(), distribution.statistics.T, strict=False):
            extremity = self._compute_extremity if name != "share_significant" else np.abs
            is_as_extreme = np.isinf(null) | (extremity(null) >= extremity(np.asarray(value)) - _TIE_TOLERANCE)
            tests[name] = {"value": value, "p_value": (1 + int(is_as_extreme.sum())) / (1 + draw_count)}
        tests["share_significant"]["value"] = self.share_significant
        tests["median"]["value"] = self.median
        tests["median"]["t"] = values["median"]
        adjusted = np.empty(len(distribution.exceedance_counts))
        adjusted[self.ascending_order] = np.maximum.accumulate(
            (1 + distribution.exceedance_counts[::-1]) / (1 + draw_count)
        )[::-1]
        rank = math.ceil((1 - self.alpha) * (draw_count + 1) - _TIE_TOLERANCE)
        critical = np.sort(distribution.statistics[:, -1])[rank - 1] if rank <= draw_count else np.inf
        curves = distribution.curves[~np.isnan(distribution.curves[:, 0])]
        quantiles = [self.alpha / 2, 0.5, 1 - self.alpha / 2]
        low, median, high = np.quantile(curves, quantiles, axis=0).tolist() if len(curves) else ([], [], [])
        details: DrawSummary = {
            "draws": draw_count,
            "models": len(adjusted),
            "unfitted": distribution.failed_fit_count,
            "incomplete_draws": distribution.incomplete_draw_count,
            "critical_t": critical,
            "null_band": {"share": _GRID[: len(low)].tolist(), "low": low, "median": median, "high": high},
        }
        if self.bounds_share:
            null_count = np.sort(distribution.statistics[:, -2])[rank - 1] if rank <= draw_count else np.inf
            details["min_share_with_effect"] = max(1 - float(null_count) / len(adjusted), 0.0)
        return tests, details, adjusted

    def _compute_extremity(self, values: Floats) -> Floats:
        return values * self.sign if self.sign else np.abs(values)

    def _get_direction(self, median: float) -> int:
        return self.sign or (1 if median >= 0 else -1)

    def _compute_statistics(self, t: Floats, df: Floats | None, critical_ratios: Floats) -> list[float]:
        median = compute_median(t)
        z = t if df is None else -np.sign(t) * special.ndtri(np.maximum(special.stdtr(df, -np.abs(t)), 1e-300))
        critical_values = compute_critical_value(np.inf if df is None else df, self.alpha).astype(t.dtype)
        share = np.count_nonzero(self._get_direction(median) * t > critical_ratios * critical_values) / len(t)
        low, high = float(t.min()), float(t.max())
        largest = max(-low, high)
        return [median, float(share), float(z.mean()), {1: high, -1: low, 0: largest}[self.sign], largest]


def _count_possible_nulls(observed: Floats, drawn: Floats) -> int:
    """Return the size of the largest set of models whose `drawn` statistics sum to at least the `observed` ones.

    Its upper quantile bounds the number of true nulls, by closed testing of sums (Vesely, Finos and Goeman 2023).
    """
    differences = np.sort(observed - drawn)
    return int(np.count_nonzero(~(differences.cumsum(dtype=float) > 0)))


def merge_distributions(distributions: Iterable[NullDistribution]) -> NullDistribution:
    """Concatenate `distributions`, holding only a running total of their counts, which are as long as the curve."""
    statistics, curves, exceedance_counts, failed_count, incomplete_count = [], [], np.zeros(1, np.intp), 0, 0
    marginal_counts = np.zeros(1, np.intp)
    for distribution in distributions:
        statistics.append(distribution.statistics)
        curves.append(distribution.curves)
        exceedance_counts = exceedance_counts + distribution.exceedance_counts
        marginal_counts = marginal_counts + distribution.marginal_counts
        failed_count += distribution.failed_fit_count
        incomplete_count += distribution.incomplete_draw_count
    return NullDistribution(
        np.vstack(statistics), np.vstack(curves), exceedance_counts, marginal_counts, failed_count, incomplete_count
    )
