"""Pooled Anderson–Rubin sets, which replace a family's Wald intervals where its first stages are weak."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from multiverse.analysis.instruments import build_anderson_rubin_columns, classify_interval
from multiverse.core.arrays import Bools, Floats, Ints
from multiverse.core.intervals import compute_critical_value
from multiverse.core.record import WEAK_FIRST_STAGE_F
from multiverse.core.settings import ColumnRole
from multiverse.core.summary import EstimatorSummary, IntervalMethod, IntervalShape, PooledSummary, UpdateSummary
from multiverse.engine.fit_results import FitResults
from multiverse.estimators.linear.reduced_form import VARIANCE_RATIO_COLUMNS
from multiverse.numerics.pooled_anderson_rubin import MomentSums, MomentTest

_SET_ONLY_F, _WALD_ONLY_F = 50, 100
"""The mean F below which the set stands alone, and from which the Wald interval does. Between them, their hull does.

F is correlated with the estimate's error, so a single threshold would pick whichever interval misses: 92% coverage.
"""
_BISECTION_STEPS = 40
_MIN_P_VALUE = 1e-15
_UNBOUNDED = np.array([-np.inf, np.inf])


class SetFields(TypedDict):
    """The keys of an interval that a set replaces. Both limits of an empty set are NaN."""

    conf_low: float
    conf_high: float
    p_value: float
    interval_method: IntervalMethod
    interval_shape: IntervalShape


class _OptionSums(NamedTuple):
    """The sums over all models and over the original, under one partition of one `se` option."""

    sums: MomentSums
    inverse_df: Floats
    """(2,)"""


def replace_weak_intervals(
    pooled: PooledSummary,
    fits: FitResults,
    spec_indices: Ints,
    weights: Floats,
    estimators: Mapping[str, Bools],
    is_original: Bools,
    alpha: float,
) -> PooledSummary:
    """Return the summary of an instrumented family, with Anderson–Rubin sets where its first stages are weak.

    `weights` and the masks of `estimators` have the shape of `spec_indices`; `is_original` covers the whole space.
    """

    originals = np.flatnonzero(is_original)

    def replace_entry(entry: EstimatorSummary, mask: Bools | slice) -> EstimatorSummary:
        return _PooledModels(fits, spec_indices[mask], weights[mask], originals, alpha).replace_intervals(entry)

    if len(estimators) == 1:
        [(name, entry)] = pooled["by_estimator"].items()
        total = replace_entry(entry, slice(None))
        return {**pooled, **total, "by_estimator": {name: total}}
    by_estimator = {name: replace_entry(pooled["by_estimator"][name], mask) for name, mask in estimators.items()}
    return {**pooled, **replace_entry(pooled, slice(None)), "by_estimator": by_estimator}


def copy_family_estimators(pooled: PooledSummary, families: Sequence[PooledSummary]) -> PooledSummary:
    """Return an ensemble's summary in which an estimator that lies in one family has the entry that it has there."""
    by_estimator = dict(pooled["by_estimator"])
    for name, entry in by_estimator.items():
        first, *others = (family["by_estimator"][name] for family in families if name in family["by_estimator"])
        if not others:
            update = entry["update"] and (first["update"] or entry["update"])
            by_estimator[name] = {**first, "weight_share": entry["weight_share"], "update": update}
    return {**pooled, "by_estimator": by_estimator}


def compute_weak_difference(fits: FitResults, pair: Ints, wald: Mapping[str, Any], alpha: float) -> SetFields | None:
    """Return a set for the second model of `pair` less the first, or None if their `wald` interval is valid.

    It spans that interval, and every difference between a point of each model's set or, if it is strong, interval.
    """
    columns = build_anderson_rubin_columns(fits, pair)
    if not columns:
        return None
    # The errors of models with the same instruments largely cancel, and with them the distortion of the Wald test.
    models = fits.specifications.list_models(pair)
    instruments = {resolved.model.estimator.get_role_terms(ColumnRole.INSTRUMENT) for resolved in models}
    threshold = WEAK_FIRST_STAGE_F if len(instruments) == 1 else _WALD_ONLY_F
    is_weak = ~np.isnan(columns["ar_p_value"]) & ~(fits.first_stage_f[pair] >= threshold)
    if not is_weak.any():
        return None

    def subtract_sets(sets: Floats, level: float) -> Floats:
        intervals = _compute_wald_limits(fits.estimate[pair], fits.std_error[pair], fits.df[pair], level)
        first, second = np.where(is_weak[:, None], sets, intervals)
        return np.asarray(second - first[::-1])

    limits = subtract_sets(np.array([columns["ar_low"], columns["ar_high"]]).T, alpha)
    # A model that has no set, or whose instruments contradict each other, says nothing of the difference.
    if np.isnan(limits).any() or np.isnan(fits.diagnostics["ar_p_value"][pair[is_weak]]).any():
        return _build_fields(_UNBOUNDED, 1)
    weak_models = [_PooledModels(fits, pair[[index]], np.ones(1), pair[:0], alpha) for index in np.flatnonzero(is_weak)]

    def compute_limits(level: float) -> Floats:
        return subtract_sets(np.array([model.compute_limits(level) for model in weak_models]), level)

    fields = _build_fields(limits, _find_p_value(compute_limits, limits, alpha))
    return _add_wald_interval(fields, wald)


class _PooledModels:
    """Instrumented models that target one quantity.

    Their moments have equal weights, since weights that depend on the outcome would invalidate the test.
    """

    def __init__(self, fits: FitResults, spec_indices: Ints, weights: Floats, originals: Ints, alpha: float) -> None:
        self.fits, self.alpha = fits, alpha
        self.spec_indices = spec_indices[~np.isnan(fits.diagnostics["ar_df"][spec_indices])]
        """The models with one endogenous regressor."""
        self.original_indices = originals[np.isin(originals, self.spec_indices)]
        # The bias of 2SLS is proportional to 1/F. An undefined F counts as 1.
        inverse_f = 1 / np.fmax(fits.first_stage_f[spec_indices], 1)
        self.inverse_f, self.mean_inverse_f = float(np.average(inverse_f, weights=weights)), float(inverse_f.mean())
        self.original_inverse_f = float(inverse_f[np.isin(spec_indices, originals)].max(initial=0))

    def replace_intervals(self, entry: EstimatorSummary) -> EstimatorSummary:
        """Return `entry` with a set in place of each interval in which weak first stages carry weight."""
        compute_set = cache(lambda: self._compute_set(0))
        if fields := self._choose_interval(self.inverse_f, compute_set, entry):
            entry = {**entry, **fields}
        mean = {
            "conf_low": entry["mean_conf_low"],
            "conf_high": entry["mean_conf_high"],
            "p_value": entry["mean_p_value"],
        }
        if fields := self._choose_interval(self.mean_inverse_f, compute_set, mean):
            entry = {
                **entry,
                "mean_conf_low": fields["conf_low"],
                "mean_conf_high": fields["conf_high"],
                "mean_p_value": fields["p_value"],
                "mean_interval_method": fields["interval_method"],
                "mean_interval_shape": fields["interval_shape"],
            }
        return {**entry, "update": entry["update"] and self._replace_update(entry["update"])}

    def compute_limits(self, alpha: float) -> Floats:
        """Return the hull of the pooled 1 − `alpha` sets under every `se` option, of shape (2,)."""
        return _compute_hull([test.compute_limits(alpha) for test in self._tests])

    def _choose_interval(
        self, inverse_f: float, compute_set: Callable[[], SetFields], wald: Mapping[str, Any]
    ) -> SetFields | None:
        """Return what replaces the `wald` interval when the weighted mean of 1/F is `inverse_f`, if anything does."""
        if not len(self.spec_indices):
            # With no set to replace it, the Wald interval is given up only at the conventional threshold.
            return _build_fields(_UNBOUNDED, 1) if inverse_f > 1 / WEAK_FIRST_STAGE_F else None
        if inverse_f <= 1 / _WALD_ONLY_F:
            return None
        return compute_set() if inverse_f > 1 / _SET_ONLY_F else _add_wald_interval(compute_set(), wald)

    def _replace_update(self, update: UpdateSummary) -> UpdateSummary:
        def choose_interval(weight: float, wald: Mapping[str, Any]) -> SetFields | None:
            inverse_f = max(self.inverse_f, (1 - weight) * self.inverse_f + weight * self.original_inverse_f)
            if not update["original_is_published"]:
                return self._choose_interval(inverse_f, lambda: self._compute_set(weight), wald)
            if weight == 1:
                return None
            return self._choose_interval(inverse_f, lambda: self._add_published(update, weight, wald is update), wald)

        path = update["path"]
        low, high, shapes = list(path["conf_low"]), list(path["conf_high"]), list(path["interval_shape"])
        for index, weight in enumerate(path["lambda"]):
            if fields := choose_interval(weight, {"conf_low": low[index], "conf_high": high[index], "p_value": None}):
                low[index], high[index] = fields["conf_low"], fields["conf_high"]
                shapes[index] = fields["interval_shape"]
        replaced: UpdateSummary = {
            **update,
            "path": {**path, "conf_low": low, "conf_high": high, "interval_shape": shapes},
        }
        fields = choose_interval(update["lambda"], update)
        return {**replaced, **fields} if fields else replaced

    def _compute_set(self, original_weight: float) -> SetFields:
        """Return the hull of the sets under every `se` option, with `original_weight` on the original's moments."""
        fit_ids, rows = self.fits.specifications.fit_ids, self.spec_indices
        if original_weight == 1 and len(self.original_indices):
            rows = rows[fit_ids[rows] == fit_ids[self.original_indices[0]]]
        if (fit_ids[rows] == fit_ids[rows[0]]).all():
            columns = build_anderson_rubin_columns(self.fits, rows)
            limits = _compute_hull(np.array([columns["ar_low"], columns["ar_high"]]).T)
            return _build_fields(limits, float(columns["ar_p_value"].max()))
        tests = self._build_tests(original_weight) if original_weight else self._tests
        limits = _compute_hull([test.compute_limits(self.alpha) for test in tests])
        return _build_fields(limits, max(test.compute_p_value() for test in tests))

    def _add_published(self, update: UpdateSummary, weight: float, needs_p_value: bool) -> SetFields:
        """Return the weighted sum of the set and the published interval, whose covariance with it is unknown."""

        def add_interval(limits: Floats, alpha: float) -> Floats:
            published = _compute_wald_limits(update["original"], update["original_std_error"], np.inf, alpha)
            return (1 - weight) * limits + weight * published

        fields = self._compute_set(0)
        limits, p_value = add_interval(np.array([fields["conf_low"], fields["conf_high"]]), self.alpha), np.nan
        if needs_p_value:
            p_value = _find_p_value(lambda alpha: add_interval(self.compute_limits(alpha), alpha), limits, self.alpha)
        return _build_fields(limits, p_value)

    @cached_property
    def _tests(self) -> list[MomentTest]:
        return self._build_tests(0)

    def _build_tests(self, original_weight: float) -> list[MomentTest]:
        weight = original_weight if len(self.original_indices) else 0
        coefficients = np.array([1 - weight, weight])
        with np.errstate(divide="ignore"):
            return [
                MomentTest.from_sums(option.sums, coefficients, float(1 / (coefficients @ option.inverse_df)))
                for option in self._option_sums
            ]

    @cached_property
    def _option_sums(self) -> list[_OptionSums]:
        fits, fit_ids = self.fits, self.fits.specifications.fit_ids
        models = self.spec_indices[np.unique(fit_ids[self.spec_indices], return_index=True)[1]]
        weights = np.array(
            [np.full(len(models), 1 / len(models)), np.isin(fit_ids[models], fit_ids[self.original_indices])]
        )
        option_sums = []
        for covariance_index in np.unique(fits.covariance_indices[self.spec_indices]).tolist():
            spec = fits.covariance_specs[covariance_index]
            ratios, df = _get_corrections(fits, models, covariance_index)
            for sums in fits.reduced_form_source.sum_moments(models, weights, np.sqrt(ratios), spec.partitions):
                option_sums.append(_OptionSums(sums, weights @ (1 / df)))
        return option_sums


def _get_corrections(fits: FitResults, spec_indices: Ints, covariance_index: int) -> tuple[Floats, Floats]:
    """Return the models' variance ratios, of shape (partitions, models), and df under one `se` option."""
    variant_indices = fits.find_covariance_variants(spec_indices, covariance_index)
    has_variant, names = variant_indices >= 0, fits.covariance_specs[covariance_index].partitions
    ratios = np.array([fits.diagnostics[name][variant_indices] for name in VARIANCE_RATIO_COLUMNS[: len(names)]])
    cluster_counts = fits.cluster_counts[covariance_index, spec_indices].astype(float)
    fallback_df = np.fmin(fits.diagnostics["ar_df"][spec_indices], np.maximum(cluster_counts - 1, 1))
    df = np.where(has_variant, fits.diagnostics["ar_df"][variant_indices], fallback_df)
    return np.where(has_variant & np.isfinite(ratios) & (ratios > 0), ratios, 1 + 1 / df), df


def _compute_wald_limits(estimate: ArrayLike, std_error: ArrayLike, df: ArrayLike, alpha: float) -> Floats:
    """Return the limits, along the last axis."""
    margin = compute_critical_value(df, alpha) * np.asarray(std_error)
    return np.stack([np.subtract(estimate, margin), np.add(estimate, margin)], axis=-1)


def _find_p_value(compute_limits: Callable[[float], Floats], limits: Floats, alpha: float) -> float:
    """Return the level at which `compute_limits` stops including 0, on the side of `alpha` that `limits` imply."""
    low, high = (alpha, 1.0) if limits[0] <= 0 <= limits[1] else (_MIN_P_VALUE, alpha)
    for _ in range(_BISECTION_STEPS):
        level = float(np.sqrt(low * high))
        lower, upper = compute_limits(level)
        low, high = (level, high) if lower <= 0 <= upper else (low, level)
    return low


def _compute_hull(limits: ArrayLike) -> Floats:
    """Return the hull of the sets with `limits` of shape (sets, 2), which are NaN for an empty set."""
    low, high = np.transpose(limits)
    return np.array([np.fmin.reduce(low), np.fmax.reduce(high)])


def _add_wald_interval(fields: SetFields, wald: Mapping[str, Any]) -> SetFields:
    """Widen a set to include the `wald` interval, unless it is empty, which must stay visible."""
    if fields["interval_shape"] == "empty":
        return fields
    limits = _compute_hull([[interval["conf_low"], interval["conf_high"]] for interval in (fields, wald)])
    return _build_fields(limits, max(fields["p_value"], wald["p_value"] or 0))


def _build_fields(limits: Floats, p_value: float) -> SetFields:
    low, high = limits.tolist()
    return {
        "conf_low": low,
        "conf_high": high,
        "p_value": float(p_value),
        "interval_method": "anderson_rubin",
        "interval_shape": classify_interval(low, high),
    }
