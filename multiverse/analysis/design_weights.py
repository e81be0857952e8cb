"""Weights that do not depend on the outcome, and the ensembles that need them."""

import numpy as np

from multiverse.core.arrays import Floats, Ints
from multiverse.engine.fit_results import FitResults

_MIN_DF = 15
_MIN_SHARED_FRACTION = 0.9
"""Models that each have this fraction of the rows that any of them uses count as one sample."""


def compute_design_weights(fits: FitResults, spec_indices: Ints) -> Floats:
    """Return weights that sum to 1: 1/‖a‖² for estimates a′y, or the numbers of rows if any estimate is not linear."""
    variances = fits.design_variance[spec_indices]
    weights = 1 / variances if (variances > 0).all() else fits.n[spec_indices]
    return np.asarray(weights / weights.sum())


def has_noisy_weights(fits: FitResults, spec_indices: Ints) -> bool:
    """Return whether the models' standard errors have few degrees of freedom, or come from different samples."""
    has_few_df = len(spec_indices) > 1 and (fits.is_corrected[spec_indices] & (fits.df[spec_indices] < _MIN_DF)).any()
    return bool(has_few_df) or _spans_samples(fits, spec_indices)


def _spans_samples(fits: FitResults, spec_indices: Ints) -> bool:
    """Return whether the models' rows differ materially, whether by their conditions or by missing values."""
    max_row_count = fits.n[spec_indices].min() / _MIN_SHARED_FRACTION
    is_used = np.zeros(fits.samples.evaluator.dataset.row_count, bool)
    if max_row_count >= len(is_used):
        return False
    seen_models: set[tuple[object, ...]] = set()
    for batch in fits.iterate_batches(spec_indices):
        if (key := (batch.model, *batch.required_terms)) not in seen_models:
            seen_models.add(key)
            is_used[batch.select_rows(fits.samples).rows] = True
            if len(seen_models) > 1 and np.count_nonzero(is_used) > max_row_count:
                return True
    return False
