"""Weighted sums of estimates, with the covariances that arise from shared rows."""

import numpy as np

from multiverse.core.arrays import Floats, Ints, list_distinct
from multiverse.engine.fit_results import FitResults
from multiverse.meta_analysis.weighted_sums import SumCovariance, WeightedSums


def compute_weighted_sums(fits: FitResults, spec_indices: Ints, alpha: float, weights: Floats) -> WeightedSums:
    """Return the sums for `weights` of shape (J, specifications), under each `se` option among `spec_indices`."""
    covariances = {}
    grouping_names = sorted(
        {*map(str, resolved.model.grouping_terms) for resolved in fits.specifications.list_models(spec_indices)}
    )
    for covariance_index in list_distinct(fits.covariance_indices[spec_indices]):
        covariance_spec = fits.covariance_specs[covariance_index]
        partitions = covariance_spec.clusters or grouping_names or covariance_spec.partitions
        norms = fits.covariance_source.get_norms(spec_indices, partitions)
        std_errors, df = _get_errors_under_option(fits, spec_indices, covariance_index, norms.max(axis=0))
        has_norm = (norms > 0).all(axis=0)
        corrections = np.divide(std_errors, norms, out=np.zeros_like(norms), where=has_norm)
        if len(spec_indices) == 1:
            # One model's errors give this without its influence values, which matters with thousands of outcomes.
            gram_matrices = weights @ weights.T * (corrections * norms)[:, None] ** 2
        else:
            coefficients = weights * corrections[:, None]
            gram_matrices = fits.covariance_source.compute_covariance(spec_indices, coefficients, partitions)
        covariances[str(covariance_spec)] = SumCovariance.from_weights(
            weights, std_errors, df, gram_matrices, np.where(has_norm, 0.0, 1.0)
        )
    return WeightedSums((weights * fits.estimate[spec_indices]).sum(axis=1), covariances, alpha)


def _get_errors_under_option(
    fits: FitResults, spec_indices: Ints, covariance_index: int, norms: Floats
) -> tuple[Floats, Floats]:
    """Return each model's standard error and degrees of freedom under the `se` option at `covariance_index`."""
    if len(fits.covariance_specs) == 1:
        return fits.std_error[spec_indices], fits.df[spec_indices]
    variant_indices = fits.find_covariance_variants(spec_indices, covariance_index)
    if (variant_indices >= 0).all():
        return fits.std_error[variant_indices], fits.df[variant_indices]
    cluster_counts = fits.cluster_counts[covariance_index, spec_indices].astype(float)
    fallback_df = np.fmin(fits.df[spec_indices], np.maximum(cluster_counts - 1, 1))
    fallback_std_errors = np.fmax(fits.std_error[spec_indices], norms)
    return np.where(variant_indices >= 0, fits.std_error[variant_indices], fallback_std_errors), np.where(
        variant_indices >= 0, fits.df[variant_indices], fallback_df
    )


def needs_hotelling(fits: FitResults, spec_indices: Ints, restriction_count: int) -> bool:
    """Return whether a Wald test allows for its covariance's error, which a conventional `se` option never does."""
    specs = [fits.covariance_specs[index] for index in list_distinct(fits.covariance_indices[spec_indices])]
    is_small = fits.is_corrected[spec_indices].any() or restriction_count - 1 > 0.01 * fits.df[spec_indices].min()
    return bool(is_small) and any(spec.is_correctable or spec.kind == "cr2" for spec in specs)
