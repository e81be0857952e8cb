"""Sensitivity to unobserved confounding, for the OLS models of a space."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, compute_quantiles
from multiverse.core.summary import Sensitivity, SensitivityIndices
from multiverse.engine.fit_results import FitResults
from multiverse.meta_analysis import confounding

_MAX_SUMMARIZED = 10_000


def select_ols_models(fits: FitResults, spec_indices: Ints) -> Ints:
    """Return those of `spec_indices` that were fitted by OLS."""
    if "residual_df" not in fits.statistics:
        return spec_indices[:0]
    return spec_indices.compress(fits.is_ok[spec_indices] & (fits.statistics["residual_df"][spec_indices] > 0))


def compute_sensitivity(fits: FitResults, spec_indices: Ints, alpha: float) -> dict[str, Floats]:
    """Return every sensitivity index of specifications fitted by OLS."""
    residual_df, scaled, unexplained, correlation, r_squared = (
        fits.statistics[name][spec_indices]
        for name in (
            "residual_df",
            "scaled_estimate",
            "unexplained_treatment",
            "within_correlation",
            "within_r_squared",
        )
    )
    estimate, df = fits.estimate[spec_indices], fits.df[spec_indices]
    with np.errstate(all="ignore"):
        t, classical_t = (
            estimate / fits.std_error[spec_indices] * fits.scale_error_ratio[spec_indices],
            scaled * np.sqrt(unexplained * residual_df / (1 - r_squared)),
        )
        delta, adjusted = confounding.compute_oster_bounds(scaled, r_squared, correlation, unexplained)
        return {
            **confounding.compute_frank_indices(t, df, residual_df, fits.n[spec_indices] * 1.0, alpha),
            **confounding.compute_robustness_values(classical_t, t, df, residual_df, alpha),
            "oster_delta": delta,
            "oster_estimate": adjusted * estimate / scaled,
        }


def summarize_sensitivities(
    fits: FitResults, ensembles: Sequence[Ints], is_original: Bools, alpha: float
) -> Iterator[Sensitivity | None]:
    """Yield each ensemble's original's indices, and quartiles over its OLS models (a sample, if they are many)."""
    members = [select_ols_models(fits, spec_indices) for spec_indices in ensembles]
    samples = [fits.specifications.sample_indices(indices, _MAX_SUMMARIZED) for indices in members]
    originals = [select_ols_models(fits, indices[is_original[indices]][:1]) for indices in ensembles]
    if not any(map(len, members)):
        yield from [None] * len(ensembles)
        return
    # One call serves every ensemble, since there may be thousands.
    computed = np.concatenate([*pair for pair in zip(samples, originals, strict=True)])
    columns, start = compute_sensitivity(fits, computed, alpha), 0
    # The percent bias of a result that is not significant answers another question.
    percent_bias = np.where(columns["impact_threshold"] * fits.estimate[computed] > 0, columns["percent_bias"], np.nan)
    for indices, sample, original in zip(members, samples, originals, strict=True):
        rows, start = slice(start, start + len(sample)), start + len(sample) + len(original)
        if not len(indices):
            yield None
            continue
        original_row = {name: values[rows.stop] for name, values in columns.items()} if len(original) else None
        yield {
            "k": len(indices),
            "sampled": len(sample),
            "original": cast(SensitivityIndices | None, original_row),
            "quartiles": {
                "percent_bias": _compute_quartiles(percent_bias[rows]),
                "robustness_value": _compute_quartiles(columns["robustness_value"][rows]),
                "oster_delta": _compute_quartiles(columns["oster_delta"][rows]),
            },
        }


def _compute_quartiles(values: Floats) -> list[float] | None:
    finite = values[np.isfinite(values)]
    return list(compute_quantiles(finite, (0.25, 0.5, 0.75)).tolist()) if len(finite) else None
