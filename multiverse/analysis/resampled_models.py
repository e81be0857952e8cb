"""Resampling of one set of models under no effect in any of them."""

import math
from typing import NamedTuple

import numpy as np

from multiverse.analysis.instruments import find_significant_models
from multiverse.analysis.null_draws import DrawJob, draw_null_distribution
from multiverse.core.arrays import Floats, Ints
from multiverse.core.errors import SpecError
from multiverse.core.intervals import compute_critical_value
from multiverse.core.summary import InferenceSummary, JointTest
from multiverse.core.validation import SpecValidationError
from multiverse.engine.executor import TaskExecutor
from multiverse.engine.fit_results import FitResults
from multiverse.engine.influence_draws import INFLUENCE_METHODS, InfluenceSampler
from multiverse.engine.planning import plan_batches
from multiverse.engine.resampling import Resampler, select_draw_formula
from multiverse.engine.resampling_method import plan_tested_batches, select_method
from multiverse.engine.resampling_schemes import build_schemes
from multiverse.engine.study import Study
from multiverse.meta_analysis.curve_tests import CurveTest


class ResampledModels(NamedTuple):
    """The joint tests, with each model's own and adjusted p-value and the half-width of its simultaneous band."""

    tests: dict[str, JointTest]
    inference: InferenceSummary
    p_values: Floats
    p_adjusted: Floats
    margins: Floats


def resample_models(
    study: Study, fits: FitResults, spec_indices: Ints, covariance_index: int, executor: TaskExecutor
) -> ResampledModels:
    """Test the models at `spec_indices` together, under the `se` option at `covariance_index` where they have it."""
    variant_indices = fits.find_covariance_variants(spec_indices, covariance_index)
    tested_indices, inverse = np.unique(
        np.where(variant_indices >= 0, variant_indices, spec_indices), return_inverse=True
    )
    space = study.space
    settings, alpha = space.settings.inference, space.settings.alpha
    assert settings is not None
    terms = {str(term): term for resolved in fits.specifications.models for term in resolved.se_option.clusters}
    clusters = [terms[name] for name in fits.covariance_specs[covariance_index].clusters]
    tested = fits.specifications.select_subset(tested_indices)
    batches = plan_tested_batches(tested, study.samples, study.estimators, settings.method)
    method = select_method(study.samples, space, batches, clusters)
    try:
        schemes, units = build_schemes(study.samples, space, batches, clusters, method)
    except SpecValidationError as error:  # The whole space passed, but failures or a filter have left other rows.
        raise SpecError(f"inference: {error}") from None
    if method in INFLUENCE_METHODS:
        batches = plan_batches(tested, study.samples, study.estimators)
    resampler = Resampler([select_draw_formula(batch, method, units) for batch in batches], study.samples, schemes)
    sampler = InfluenceSampler(resampler.batches, study.samples, units, schemes[0].unit_codes, method == "score")
    estimates, std_errors, df, scale_factor = (
        fits.estimate[tested_indices],
        (fits.std_error / fits.scale_error_ratio)[tested_indices],  # The draws hold the scale factor fixed.
        fits.df[tested_indices],
        fits.scale_factor[tested_indices],
    )
    table_margin, unit_count = compute_critical_value(df, alpha) * std_errors, len(schemes[0].stratum_codes)
    is_significant = find_significant_models(fits, tested_indices, alpha)
    sign = {"positive": 1, "negative": -1, None: 0}[settings.direction]
    if method == "score":
        observed = sampler.compute_sums(np.ones((1, unit_count)), executor.jobs)
        # The conventional small-sample factor allows for the estimated nuisance parameters, which no draw has.
        z = np.nan_to_num(observed.z[0] * observed.norms / observed.std_errors)
        critical_t = float(compute_critical_value(unit_count - 1, alpha))
        ratio = (
            critical_t * np.sqrt(unit_count / (unit_count - 1 + critical_t**2)) / compute_critical_value(np.inf, alpha)
        )
        test = CurveTest(estimates, z, None, sign, alpha, np.full(len(z), ratio), is_significant, bounds_share=True)
        band_errors = table_margin / critical_t
    else:
        if method == "wild" or any(
            a.se_options != b.se_options for a, b in zip(batches, resampler.batches, strict=True)
        ):
            _, refitted_std_errors, refitted_df = resampler.fit_observed(method)
            # A model that lacks the draws' formula keeps its own.
            is_refitted = refitted_std_errors > 0
            std_errors = np.where(is_refitted, refitted_std_errors * scale_factor, std_errors)
            df = np.where(is_refitted, refitted_df, df)
        critical_ratios = table_margin / (compute_critical_value(df, alpha) * std_errors)
        if fits.is_format_1:
            critical_ratios = np.ones(len(tested_indices))
            is_significant = np.abs(estimates) > compute_critical_value(df, alpha) * std_errors
        test, band_errors = (
            CurveTest(estimates, estimates / std_errors, df, sign, alpha, critical_ratios, is_significant),
            std_errors,
        )
    center = estimates if method == "bootstrap" else np.zeros_like(estimates)
    job = DrawJob(resampler, sampler, method, center, scale_factor, std_errors, test, executor.jobs)
    distribution = draw_null_distribution(job, settings.draws, executor)
    tests, details, p_adjusted = test.compute_p_values(distribution)
    if method == "score":
        # A simultaneous band is never narrower than one interval.
        details["critical_t"] = max(_convert_score_to_t(details["critical_t"] or np.inf, unit_count), critical_t)
    inference: InferenceSummary = {
        "se": str(fits.covariance_specs[covariance_index]),
        "method": method,
        "direction": settings.direction,
        "units": " and ".join(map(str, units)) or "rows",
        "adjusted_across": 1,
        **details,
    }
    margins = np.float64(details["critical_t"]) * band_errors
    return ResampledModels(
        tests, inference, distribution.marginal_p_values[inverse], p_adjusted[inverse], margins[inverse]
    )


def _convert_score_to_t(z: float, unit_count: int) -> float:
    """Return the t statistic of `unit_count` scores whose sum is `z` times their norm."""
    return z * math.sqrt((unit_count - 1) / (unit_count - z * z)) if z * z < unit_count else math.inf
