"""Quantile regression."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pandas as pd
from scipy import special

from multiverse.core.arrays import Floats, Ints, compute_quantiles
from multiverse.core.design import Design
from multiverse.core.estimator import FitRequest
from multiverse.core.failures import FailureCode, FitError
from multiverse.core.notes import Note, NoteCode
from multiverse.core.settings import EstimatorSettings, declare_setting
from multiverse.estimators.iterative.standardized import ITERATIVE_INFO, StandardizedBatch, StandardizedModel
from multiverse.estimators.linear.estimator import SCREENING_OLS
from multiverse.estimators.single_model import ModelResult, SharedWork, SingleModelAdapter
from multiverse.numerics.quantile_programme import solve_programmes, solve_quantile

_MAX_SMALL_ROWS, _MAX_CHUNK_CELLS = 3_000, 16_000
_ZERO_RESIDUAL = 1e-9
"""As a share of the outcome's spread."""
_MAX_TIE_RATIO = 1.8
"""Tied rows at the fit, over √(n q (1 − q)). Beyond it the estimate moves in steps of about a standard error."""
_MAX_HEAP_SHARE, _MAX_DENSITY_RATIO = 0.25, 1.15
"""One outcome's share of the kernel density, and that density over the one between two nearby quantiles."""


def _compute_window(quantile: float, row_count: int) -> Floats:
    """Return the two quantiles, Hall and Sheather's bandwidth either side of q, that the density is taken between."""
    z = special.ndtri(quantile)
    shape = 1.5 * np.exp(-z * z) / (2 * np.pi) / (2 * z * z + 1)
    share = (special.ndtri(0.975) ** 2 * shape / row_count) ** (1 / 3)
    if not share < min(quantile, 1 - quantile):
        raise FitError(FailureCode.EXTREME_QUANTILE)
    return np.array([quantile - share, quantile + share])


def _is_density_inflated(heap_codes: Ints, heights: Floats, window_density: float) -> bool:
    """Return whether one heaped outcome, such as zero earnings, makes the kernel's density far too high."""
    heap_height = np.bincount(heap_codes, heights)[1:].max(initial=0)
    ratio = heights.mean() / window_density
    return bool(heap_height > _MAX_HEAP_SHARE * heights.sum() and ratio > _MAX_DENSITY_RATIO)


@dataclass(frozen=True, kw_only=True)
class QuantileSettings(EstimatorSettings):
    """The quantile."""

    q: float = declare_setting("number", default=0.5, bounds=(0, 1))


def _prepare_batch(design: Design[QuantileSettings], request: FitRequest) -> Callable[[int], ModelResult]:
    batch = StandardizedBatch(design, request.included)
    codes = pd.factorize(batch.outcome)[0]
    is_heap = np.bincount(codes) > 5
    heap_codes = (np.cumsum(is_heap) * is_heap)[codes]
    quantile, chunk_size = design.settings.q, max(_MAX_CHUNK_CELLS // design.row_count, 1)

    @lru_cache(1)
    def solve_chunk(chunk: int) -> list[tuple[StandardizedModel, Floats, Floats]]:
        fits = range(request.fit_count)[chunk * chunk_size : (chunk + 1) * chunk_size]
        models = list(map(batch.build_model, fits))
        if design.row_count > _MAX_SMALL_ROWS:
            return [(model, *solve_quantile(model.basis, model.outcome, quantile)) for model in models]
        # A small programme alone would spend its time in calls. Rows of 0 pad the bases to one size.
        bases = np.zeros((len(models), max(len(model.basis) for model in models), design.row_count))
        for basis, model in zip(bases, models, strict=True):
            basis[: len(model.basis)] = model.basis
        solutions = zip(models, *solve_programmes(bases, batch.outcome, quantile, bases @ batch.outcome), strict=True)
        return [(model, coefficients[: len(model.basis)], scores) for model, coefficients, scores in solutions]

    def fit_model(fit: int) -> ModelResult:
        chunk, index = divmod(fit, chunk_size)
        return _summarize_fit(design, *solve_chunk(chunk)[index], heap_codes)

    return fit_model


def _summarize_fit(
    design: Design[QuantileSettings], model: StandardizedModel, coefficients: Floats, scores: Floats, heap_codes: Ints
) -> ModelResult:
    """Return one fit. `heap_codes` numbers the outcomes that many rows share from 1, and is 0 in other rows."""
    quantile = design.settings.q
    basis, parameter_count = model.basis, len(model.basis)
    if np.isnan(coefficients).any():
        raise FitError(FailureCode.NOT_CONVERGED)
    residuals = model.outcome - coefficients @ basis
    is_zero = np.abs(residuals) < _ZERO_RESIDUAL
    window = _compute_window(quantile, design.row_count)
    low, high, window_low, window_high = compute_quantiles(residuals, [0.25, 0.75, *window])
    # In the units of the residuals, as Stata and statsmodels scale it.
    spread = min(model.outcome.std(), (high - low) / 1.34)
    bandwidth = float(spread * np.ptp(special.ndtri(window)))
    tie_count = is_zero.sum() - parameter_count
    if bandwidth < _ZERO_RESIDUAL or tie_count > _MAX_TIE_RATIO * np.sqrt(design.row_count * quantile * (1 - quantile)):
        raise FitError(FailureCode.TIED_QUANTILE)
    heights = 0.75 * np.maximum(1 - (residuals / bandwidth) ** 2, 0) / bandwidth
    if _is_density_inflated(heap_codes, heights, np.ptp(window) / (window_high - window_low)):
        raise FitError(FailureCode.TIED_QUANTILE)

    # Powell's sandwich, with a normal kernel as wide as the Epanechnikov kernel above.
    densities = np.exp(-2.5 * (residuals / bandwidth) ** 2) * np.sqrt(2.5 / np.pi) / bandwidth
    direction = np.linalg.solve((basis * densities) @ basis.T, model.contrast)
    influence = direction @ basis * np.where(is_zero, 0, quantile - (residuals < 0))
    df = float(design.row_count - parameter_count)
    score_norm = np.linalg.norm(model.contrast @ basis * np.where(scores > 1e-6, quantile, 1 - quantile))
    std_errors = {"classical": (float(score_norm / heights.mean()), df)}

    # The rows that the fit passes through determine the effect only if they span its contrast.
    spanning = basis[:, is_zero]
    remainder = model.contrast - spanning @ np.linalg.lstsq(spanning, model.contrast, 1e-9)[0]
    is_unique = np.linalg.norm(remainder) < 1e-7 * np.linalg.norm(model.contrast)
    notes = [] if is_unique else [Note(NoteCode.NON_UNIQUE_SOLUTION)]
    return ModelResult(
        float(model.contrast @ coefficients), influence, parameter_count - 1, std_errors, notes=notes, sandwich_df=df
    )


QUANTILE = SingleModelAdapter(
    replace(
        ITERATIVE_INFO,
        name="quantile",
        settings_type=QuantileSettings,
        supports_average=False,
        estimand_label="quantile {q}",
    ),
    SharedWork(_prepare_batch),
    2e-8,
    SCREENING_OLS,
)
