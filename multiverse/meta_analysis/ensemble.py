"""One ensemble's summary: the pooled estimate, each estimator's own, and the updated effect."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints
from multiverse.core.intervals import build_interval
from multiverse.core.summary import (
    EnsembleSummary,
    EstimatorDifference,
    EstimatorSummary,
    FamilySummary,
    Interval,
    PooledSummary,
    Robustness,
    UpdateSummary,
)
from multiverse.meta_analysis.equality_test import run_equality_test
from multiverse.meta_analysis.update import update
from multiverse.meta_analysis.weighted_sums import WeightedSums
from multiverse.meta_analysis.weights import PoolingResult, pool_estimates

_MEAN, _ESTIMATE, _FIRST_PART, _ORIGINAL = 0, 1, 2, -1
"""Indices among the sums that `_compute_subset_sums` returns."""


@dataclass(frozen=True)
class PoolingConfig:
    """The pooling settings."""

    tau2: str
    weights: str
    update_weight: str | float
    alpha: float


@dataclass(frozen=True)
class OriginalEstimate:
    """The manuscript's estimate. `index` is its index among the members, or None if it is a published value."""

    estimate: float
    std_error: float
    index: int | None = None
    df: float = np.inf
    se_method: str | None = None
    conventional: Interval | None = None


@dataclass(frozen=True)
class EnsembleMembers:
    """The K estimates of an ensemble."""

    estimate: Floats
    std_error: Floats
    is_significant: Bools
    first_stage_f: Floats
    estimators: Mapping[str, Bools]
    compute_sums: Callable[[Ints, Floats, float], WeightedSums]
    """A function from the indices of k members, weights of shape (J, k) and τ² to the J weighted sums."""
    original: OriginalEstimate | None = None
    compute_design_weights: Callable[[Ints], Floats] | None = None
    """A function from the indices of members to weights that do not depend on the outcome, and sum to 1."""
    has_noisy_weights: Callable[[Ints], bool] | None = None
    """A function from the indices of members to whether their precision weights depend much on the outcome."""


@dataclass(frozen=True)
class _Subset:
    """The pooling of the members at `indices`. It has `design_weights` if its interval must be a union."""

    indices: Ints
    pooled: PoolingResult
    design_weights: Floats | None


def summarize_ensemble(members: EnsembleMembers, config: PoolingConfig) -> tuple[PooledSummary, Floats]:
    """Return the ensemble's summary and each member's weight, of shape (K,)."""
    ensemble = _pool_subset(members, np.arange(len(members.estimate)), config)
    names, weights = list(members.estimators), ensemble.pooled.weights
    masks = members.estimators.values() if len(names) > 1 else ()
    subsets = [_pool_subset(members, np.flatnonzero(mask), config) for mask in masks]
    entry, sums = _summarize_subset(members, ensemble, subsets, members.original, config)
    by_estimator = {names[0]: entry}
    # Each estimator is summarized alone, so that another's `se` options and groups do not widen its interval.
    for name, subset in zip(names, subsets, strict=False):
        has_original = members.original and members.original.index in subset.indices
        by_estimator[name] = _summarize_subset(members, subset, [], members.original if has_original else None, config)[
            0
        ]
        by_estimator[name]["weight_share"] = float(weights[subset.indices].sum())
    sum_indices = range(_FIRST_PART, _FIRST_PART + len(subsets))
    differences: list[EstimatorDifference] = [
        {"estimator": names[b], "minus": names[a], **sums.compute_interval({sum_indices[b]: 1, sum_indices[a]: -1})}
        for a, b in itertools.combinations(range(len(names)), 2)
    ]
    return {
        **entry,
        "by_estimator": by_estimator,
        "estimator_differences": differences,
        "estimator_test": run_equality_test(sums, sum_indices) if subsets else None,
    }, weights


def _pool_subset(members: EnsembleMembers, indices: Ints, config: PoolingConfig) -> _Subset:
    compute_design_weights = members.compute_design_weights
    pooled = pool_estimates(
        members.estimate[indices],
        members.std_error[indices],
        config.tau2,
        config.weights,
        members.first_stage_f[indices],
        compute_design_weights(indices) if compute_design_weights and config.weights == "design" else None,
    )
    # Precision weights are then correlated with the estimates, or favour errors that are too small by chance.
    is_union = (
        "precision" in pooled.statistics["weights"] and members.has_noisy_weights and members.has_noisy_weights(indices)
    )
    return _Subset(indices, pooled, compute_design_weights(indices) if compute_design_weights and is_union else None)


def _compute_subset_sums(
    members: EnsembleMembers, subset: _Subset, parts: Sequence[_Subset], original: OriginalEstimate | None
) -> WeightedSums:
    """Return the sums of `subset`: its mean, its estimate, those of its `parts`, the design sums, and the original."""
    terms = [(subset.indices, np.full(len(subset.indices), 1 / len(subset.indices)))]
    terms += [(part.indices, part.pooled.weights) for part in (subset, *parts)]
    design_indices = {}
    for sum_index, part in enumerate((subset, *parts), _ESTIMATE):
        if part.design_weights is not None:
            design_indices[sum_index] = len(terms)
            terms.append((part.indices, part.design_weights))
    if original and original.index is not None:
        terms.append((np.array([original.index]), np.ones(1)))
    weights = np.zeros((len(terms), len(members.estimate)))
    for row, (indices, values) in zip(weights, terms, strict=True):
        row[indices] = values
    sums = members.compute_sums(subset.indices, weights.take(subset.indices, axis=1), subset.pooled.statistics["tau2"])
    if original and original.index is None:
        sums = sums.append_published(original.estimate, original.std_error)
    return replace(sums, design_indices=design_indices)


def _summarize_subset(
    members: EnsembleMembers,
    subset: _Subset,
    parts: Sequence[_Subset],
    original: OriginalEstimate | None,
    config: PoolingConfig,
) -> tuple[EstimatorSummary, WeightedSums]:
    sums, indices = _compute_subset_sums(members, subset, parts, original), subset.indices
    mean = sums.compute_interval({_MEAN: 1})
    entry: EstimatorSummary = {
        **subset.pooled.statistics,
        **sums.compute_interval({_ESTIMATE: 1}),
        "mean_std_error": mean["std_error"],
        "mean_conf_low": mean["conf_low"],
        "mean_conf_high": mean["conf_high"],
        "mean_p_value": mean["p_value"],
        "mean_interval_method": mean["interval_method"],
        "mean_interval_shape": mean["interval_shape"],
        "weight_share": 1.0,
        "robustness": compute_robustness(
            members.estimate[indices], members.std_error[indices], members.is_significant[indices]
        ),
        "update": None,
    }
    if original:
        entry["update"] = _summarize_update(entry, original, subset, sums, config)
    return entry, sums


def build_family_entry(name: str, pooled: PooledSummary, weight_share: float = 1.0) -> FamilySummary:
    """Return the entry of a family that has `weight_share` of its ensemble's weight."""
    return cast("FamilySummary", {"name": name, **pooled, "weight_share": weight_share})


def start_ensemble_entry(group: str, pooled: PooledSummary, families: Sequence[FamilySummary]) -> EnsembleSummary:
    """Return the entry of an ensemble that has none of the optional keys yet."""
    headline = next((family for family in families if family["update"] or len(families) == 1), None)
    by_name = {family["name"]: family for family in families}
    return cast(
        "EnsembleSummary",
        {"group": group, **pooled, "families": by_name, "headline": headline, "tests": None, "comparison_groups": []},
    )


def compute_robustness(estimates: Floats, std_errors: Floats, is_significant: Bools) -> Robustness:
    """Return Young and Holsteen's robustness statistics."""
    count, is_positive, is_negative = len(estimates), estimates > 0, estimates < 0
    mean = float(estimates.sum()) / count
    sampling_se = math.sqrt((std_errors**2).sum() / count)
    modeling_se = math.sqrt(((estimates - mean) ** 2).sum() / (count - 1)) if count > 1 else 0.0
    total_se = math.hypot(sampling_se, modeling_se)

    def compute_share(flags: Bools) -> float:
        return int(np.count_nonzero(flags)) / count

    return {
        "sampling_se": sampling_se,
        "modelling_se": modeling_se,
        "total_se": total_se,
        "ratio": mean / total_se,
        "sign_stability": max(compute_share(is_positive), compute_share(is_negative)),
        "share_positive": compute_share(is_positive),
        "share_significant": compute_share(is_significant),
        "share_significant_positive": compute_share(is_significant & is_positive),
        "share_significant_negative": compute_share(is_significant & is_negative),
        "min": float(estimates.min()),
        "max": float(estimates.max()),
    }


def _summarize_update(
    entry: EstimatorSummary, original: OriginalEstimate, subset: _Subset, sums: WeightedSums, config: PoolingConfig
) -> UpdateSummary:
    published = update(original.estimate, original.std_error, entry["estimate"], entry["std_error_independent"])
    joint = update(original.estimate, original.std_error, entry["estimate"], entry["std_error"])
    if isinstance(config.update_weight, str):
        rule = config.update_weight
        weight = published.weight if rule == "published" else joint.weight
    else:
        rule, weight = "given", config.update_weight
    design_weight = weight
    if rule == "published" and subset.design_weights is not None and original.index is not None:
        # λ is a precision weight too. This is its formula with design variances.
        share = float(subset.design_weights[subset.indices == original.index].sum())
        design_weight = share / (1 + share)
    path_weights = [step / 20 for step in range(21)]
    path = [sums.compute_interval({_ESTIMATE: 1 - path_weight, _ORIGINAL: path_weight}) for path_weight in path_weights]
    return {
        "original": original.estimate,
        "original_std_error": original.std_error,
        "original_se_method": original.se_method,
        "original_std_error_conventional": original.conventional["std_error"] if original.conventional else None,
        "original_p_value_conventional": original.conventional["p_value"] if original.conventional else None,
        "original_is_published": original.index is None,
        "original_interval": build_interval(original.estimate, original.std_error, original.df, config.alpha),
        "rule": rule,
        "lambda": weight,
        **sums.compute_interval(
            {_ESTIMATE: 1 - weight, _ORIGINAL: weight}, {_ESTIMATE: 1 - design_weight, _ORIGINAL: design_weight}
        ),
        "lambda_published": published.weight,
        "lambda_joint": joint.weight,
        "estimate_published": published.estimate,
        "estimate_joint": joint.estimate,
        "path": {
            "lambda": path_weights,
            "estimate": [interval["estimate"] for interval in path],
            "conf_low": [interval["conf_low"] for interval in path],
            "conf_high": [interval["conf_high"] for interval in path],
            "interval_shape": [interval["interval_shape"] for interval in path],
        },
    }
