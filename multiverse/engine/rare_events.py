"""The floor under `robust` errors in OLS comparisons of two groups on a rare 0/1 outcome.

A group that has few events by chance has small residuals, and so too small a robust error.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from multiverse.core.arrays import Ints
from multiverse.engine.fit_results import FitResults
from multiverse.specification.model import CovarianceOption
from multiverse.specification.specifications import Specifications

MIN_EXPECTED_EVENTS = 10
_MAX_RARE_RATE = 0.15


def find_rare_event_models(fits: FitResults) -> Ints:
    """Return the indices of the fitted OLS comparisons that expect few events in their smaller group."""
    rates, evaluate = np.full(len(fits.specifications.models), np.nan), fits.samples.evaluator
    for index, resolved in enumerate(fits.specifications.models):
        model = resolved.model
        # A score over items is slow to evaluate and is not 0/1.
        is_candidate = model.estimator.info.name == "ols" and not (
            model.outcome.op == "row_mean" and model.outcome.args[1:]
        )
        if is_candidate and evaluate(model.treatment).is_binary and evaluate(model.outcome).is_binary:
            rates[index] = 0.5 - abs(np.nanmean(evaluate(model.outcome).values) - 0.5)
    if not (is_rare := rates < _MAX_RARE_RATE).any():
        return np.zeros(0, np.intp)
    candidates = np.flatnonzero(is_rare[fits.specifications.model_indices] & fits.is_ok)
    # For two groups, ‖a‖² is the sum of the reciprocals of their sizes.
    sizes = fits.scale_factor[candidates] ** 2 / fits.design_variance[candidates]
    return candidates.compress(sizes * rates[fits.specifications.model_indices[candidates]] < MIN_EXPECTED_EVENTS)


def apply_classical_floor(fits: FitResults, refit: Callable[[Specifications], FitResults]) -> FitResults:
    """Return `fits` with the classical error in each rare-event model under `robust` whose own error is smaller."""
    is_robust = np.array([spec.kind == "robust" for spec in fits.covariance_specs])
    if not is_robust.any():
        return fits
    indices = find_rare_event_models(fits)
    if not len(indices := indices[is_robust[fits.covariance_indices[indices]]]):
        return fits
    subset = fits.specifications.select_subset(indices)
    models = [replace(resolved, se_option=CovarianceOption("classical")) for resolved in subset.models]
    classical = refit(replace(subset, models=models))
    is_larger = classical.std_error > fits.std_error[indices]
    std_error, df, is_floored = fits.std_error.copy(), fits.df.copy(), fits.is_floored.copy()
    floored = indices[is_larger]
    std_error[floored], df[floored], is_floored[floored] = classical.std_error[is_larger], classical.df[is_larger], True
    return replace(fits, std_error=std_error, df=df, is_floored=is_floored)
