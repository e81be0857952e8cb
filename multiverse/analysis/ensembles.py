"""Pooling of fitted specifications into ensembles."""

from collections.abc import Iterator, Sequence

import numpy as np

from multiverse.analysis.covariance import compute_weighted_sums
from multiverse.analysis.design_weights import compute_design_weights, has_noisy_weights
from multiverse.analysis.instruments import find_significant_models
from multiverse.analysis.pooled_anderson_rubin import copy_family_estimators, replace_weak_intervals
from multiverse.core.arrays import Bools, Floats, Ints, group_indices_by_code
from multiverse.core.record import WEAK_FIRST_STAGE_F
from multiverse.core.summary import EnsembleSummary, FirstStages, MonteCarloError, PooledSummary
from multiverse.engine.fit_results import FitResults
from multiverse.meta_analysis.ensemble import (
    EnsembleMembers,
    OriginalEstimate,
    PoolingConfig,
    build_family_entry,
    start_ensemble_entry,
    summarize_ensemble,
)
from multiverse.meta_analysis.weighted_sums import WeightedSums
from multiverse.specification.grouping import EnsembleGrouping
from multiverse.specification.resolution import ResolvedModel
from multiverse.specification.schema import PublishedResult


def pool_ensembles(
    fits: FitResults, ok_indices: Ints, grouping: EnsembleGrouping, is_original: Bools, config: PoolingConfig
) -> Iterator[tuple[EnsembleSummary, Ints, Floats]]:
    """Yield the summary, specification indices and weights of each ensemble among `ok_indices`."""
    for group, members in group_indices_by_code(grouping.ensemble_indices[ok_indices]):
        spec_indices = ok_indices[members]
        entry, weights = _pool_ensemble(fits, spec_indices, grouping, group, is_original, config)
        yield entry, spec_indices, weights


def compute_monte_carlo_errors(
    estimates: Floats, weights: Floats, entry: PooledSummary, share_drawn: float
) -> MonteCarloError:
    """Return the standard errors of a random draw's statistics about those of the whole space."""
    count, population_correction = len(estimates), np.sqrt(1 - share_drawn)
    quantile_offset = min(0.5 / np.sqrt(count), 0.5)
    median_range = np.ptp(np.quantile(estimates, [0.5 - quantile_offset, 0.5 + quantile_offset]))
    share_significant = entry["robustness"]["share_significant"]
    return {
        "estimate": population_correction * np.linalg.norm(weights * (estimates - entry["estimate"])),
        "mean": population_correction * entry["robustness"]["modelling_se"] / np.sqrt(count),
        "median": population_correction * median_range / 2,
        "share_significant": population_correction * np.sqrt(share_significant * (1 - share_significant) / count),
    }


def _pool_ensemble(
    fits: FitResults,
    spec_indices: Ints,
    grouping: EnsembleGrouping,
    group: int,
    is_original: Bools,
    config: PoolingConfig,
) -> tuple[EnsembleSummary, Floats]:
    family_members = {} if fits.is_format_1 else dict(group_indices_by_code(grouping.family_indices[spec_indices]))
    published = grouping.published.get(group)
    published_result = published.result if published else None
    published_families = published.family_indices & family_members.keys() if published else set()
    pooled_families = {
        family: _pool_family(
            fits,
            spec_indices[members],
            is_original,
            published_result if published_families == {family} else None,
            config,
        )
        for family, members in family_members.items()
    }
    if len(pooled_families) == 1 and (published is None or published_families):
        [(pooled, weights)] = pooled_families.values()
    else:
        pooled, weights = _pool_specifications(fits, spec_indices, is_original, published_result, config)
        if pooled_families:
            pooled = copy_family_estimators(pooled, [family for family, _ in pooled_families.values()])
    families = [
        build_family_entry(
            grouping.family_names[family],
            pooled_families[family][0],
            float(weights[members].sum()),
        )
        for family, members in family_members.items()
    ]
    entry = start_ensemble_entry(grouping.names[group], pooled, families)
    if fits.is_format_1:
        entry["estimator_test"] = None
    if len(instrumented := fits.select_instrumented_models(spec_indices)):
        entry["first_stages"] = _count_first_stages(fits.first_stage_f[instrumented])
    entry["n_min"], entry["n_max"] = int(fits.n[spec_indices].min()), int(fits.n[spec_indices].max())
    models = fits.specifications.list_models(spec_indices)
    entry["outcome"], entry["treatment"] = _join_role_names(models, "outcome"), _join_role_names(models, "treatment")
    return entry, weights


def _join_role_names(models: Sequence[ResolvedModel], role: str) -> str:
    choices = (resolved.choices[role] for resolved in models)
    return ", ".join(dict.fromkeys(choice.scale.name if choice.scale else choice.name for choice in choices))


def _pool_family(
    fits: FitResults, spec_indices: Ints, is_original: Bools, published: PublishedResult | None, config: PoolingConfig
) -> tuple[PooledSummary, Floats]:
    """Return a family's summary and its members' weights, which also serve an ensemble that has no other family.

    An interval that is valid only for a common estimand replaces the pooled one here.
    """
    pooled, weights = _pool_specifications(fits, spec_indices, is_original, published, config)
    if len(fits.select_instrumented_models(spec_indices[:1])):
        estimators = fits.specifications.build_estimator_masks(spec_indices)
        pooled = replace_weak_intervals(pooled, fits, spec_indices, weights, estimators, is_original, config.alpha)
    return pooled, weights


def _pool_specifications(
    fits: FitResults, spec_indices: Ints, is_original: Bools, published: PublishedResult | None, config: PoolingConfig
) -> tuple[PooledSummary, Floats]:
    estimate, std_error, first_stage_f = (
        fits.estimate[spec_indices],
        fits.std_error[spec_indices],
        fits.first_stage_f[spec_indices],
    )
    original = OriginalEstimate(published.estimate, published.std_error) if published else None
    if len(originals := np.flatnonzero(is_original[spec_indices])):
        index = originals[-1]
        original = OriginalEstimate(
            float(estimate[index]),
            float(std_error[index]),
            int(index),
            float(fits.df[spec_indices[index]]),
            fits.get_se_method(spec_indices[index]),
            fits.build_conventional_interval(spec_indices[index], config.alpha),
        )
    estimators = fits.specifications.build_estimator_masks(spec_indices)

    def compute_sums(indices: Ints, weights: Floats, tau2: float) -> WeightedSums:
        if fits.is_format_1:
            # In format 1, each estimator's interval took the `se` options and groups of the whole ensemble.
            all_weights = np.zeros((len(weights), len(spec_indices)))
            all_weights[:, indices] = weights
            return compute_weighted_sums(fits, spec_indices, config.alpha, all_weights)
        return compute_weighted_sums(fits, spec_indices[indices], config.alpha, weights)

    members = EnsembleMembers(
        estimate,
        std_error,
        find_significant_models(fits, spec_indices, config.alpha),
        first_stage_f,
        estimators,
        compute_sums,
        original,
        lambda indices: compute_design_weights(fits, spec_indices[indices]),
        lambda indices: not fits.is_format_1 and has_noisy_weights(fits, spec_indices[indices]),
    )
    return summarize_ensemble(members, config)


def _count_first_stages(first_stage_f: Floats) -> FirstStages:
    weak_count = int((first_stage_f < WEAK_FIRST_STAGE_F).sum())
    return {
        "k": len(first_stage_f),
        "weak": weak_count,
        "undefined": int(np.isnan(first_stage_f).sum()),
        "share_weak": weak_count / len(first_stage_f),
    }
