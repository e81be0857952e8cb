"""M-estimation by iteratively reweighted least squares, with the scale from the median absolute residual."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from multiverse.core.arrays import Floats, compute_median
from multiverse.core.design import Design
from multiverse.core.estimator import FitRequest
from multiverse.core.failures import FailureCode, FitError
from multiverse.core.settings import EstimatorSettings, declare_setting
from multiverse.estimators.iterative.standardized import ITERATIVE_INFO, StandardizedBatch, StandardizedModel
from multiverse.estimators.linear.estimator import SCREENING_OLS
from multiverse.estimators.single_model import ModelResult, SharedWork, SingleModelAdapter

_NORMAL_MAD = 0.6744897501960817
_MAX_ITERATIONS = 2_000
_TOLERANCE = 1e-11
"""The root-mean-square change in the residuals, as a share of their scale."""
_NEWTON_THRESHOLD, _MAX_NEWTON_ITERATIONS = 1e-3, 30
_MIN_CURVATURE = 0.5
"""Of the loss, in which that of least squares is 1. A smaller one would let a step leave the solution's basin."""
_MIN_SCALE = 1e-7
"""As a share of the outcome's spread. A scale that falls below it is on its way to 0."""


def _evaluate_huber(z: Floats) -> tuple[Floats, Floats]:
    return 1.345 / np.maximum(z, 1.345), 1.0 * (z <= 1.345)


def _evaluate_bisquare(z: Floats) -> tuple[Floats, Floats]:
    square = np.minimum(z / 4.685, 1) ** 2
    return (1 - square) ** 2, (1 - square) * (1 - 5 * square)


def _evaluate_hampel(z: Floats) -> tuple[Floats, Floats]:
    weights = 2 / np.maximum(z, 2) * np.clip((8 - z) / 4, 0, 1)
    return weights, np.select([z <= 2, z <= 4, z <= 8], [1.0, 0.0, -0.5], 0.0)


def _evaluate_andrews(z: Floats) -> tuple[Floats, Floats]:
    angle = z / 1.339
    return np.sinc(angle / np.pi) * (angle <= np.pi), np.cos(angle) * (angle <= np.pi)


NORMS: dict[str, Callable[[Floats], tuple[Floats, Floats]]] = {
    "huber": _evaluate_huber,
    "bisquare": _evaluate_bisquare,
    "hampel": _evaluate_hampel,
    "andrews": _evaluate_andrews,
}
"""For absolute standardised residuals z, each gives ψ(z)/z and ψ′(z)."""


@dataclass(frozen=True, kw_only=True)
class RobustSettings(EstimatorSettings):
    """The loss function."""

    norm: str = declare_setting("word", default="huber", choices=tuple(NORMS))


def _prepare_batch(design: Design[RobustSettings], request: FitRequest) -> Callable[[int], ModelResult]:
    batch = StandardizedBatch(design, request.included)
    return lambda fit: _fit_robust(design, batch.build_model(fit))


def _fit_robust(design: Design[RobustSettings], model: StandardizedModel) -> ModelResult:
    evaluate_norm = NORMS[design.settings.norm]
    basis, parameter_count = model.basis, len(model.basis)
    if 2 * np.count_nonzero(model.outcome == 0) > design.row_count:  # The outcome is centred on its median.
        raise FitError(FailureCode.ZERO_SCALE)
    coefficients = basis @ model.outcome
    inverse, size = None, np.inf
    for iteration in range(_MAX_ITERATIONS):
        residuals = model.outcome - coefficients @ basis
        distances = np.abs(residuals)
        scale = compute_median(distances) / _NORMAL_MAD
        if scale < _MIN_SCALE:
            raise FitError(FailureCode.ZERO_SCALE)
        weights, slopes = evaluate_norm(distances / scale)
        gradient = basis @ (weights * residuals)
        # Near the solution that reweighting approaches, Newton's steps reach it sooner.
        if size < _NEWTON_THRESHOLD * scale and iteration < _MAX_NEWTON_ITERATIONS:
            if inverse is None:
                values, vectors = np.linalg.eigh((basis * slopes) @ basis.T)
                inverse = vectors / values.clip(min=_MIN_CURVATURE) @ vectors.T
            step = inverse @ gradient
        else:
            step = np.linalg.solve((basis * weights) @ basis.T, gradient)
        coefficients = coefficients + step
        size = math.sqrt(step @ step / design.row_count)
        if size < _TOLERANCE * scale + 1e-15:
            break
    else:
        raise FitError(FailureCode.NOT_CONVERGED)

    scores = weights * residuals
    influence = np.linalg.solve((basis * slopes) @ basis.T, model.contrast) @ basis * scores
    # Huber's (1981) first covariance, which is statsmodels' default.
    correction = 1 + parameter_count / design.row_count * slopes.var() / slopes.mean() ** 2
    spread = correction * np.sqrt(scores @ scores / (design.row_count - parameter_count)) / slopes.mean()
    std_errors = {"classical": (float(spread * np.linalg.norm(model.contrast)), np.inf)}
    return ModelResult(
        float(model.contrast @ coefficients), influence, parameter_count - 1, std_errors, sandwich_df=np.inf
    )


ROBUST = SingleModelAdapter(
    replace(ITERATIVE_INFO, name="robust", settings_type=RobustSettings, estimand_label="outliers downweighted"),
    SharedWork(_prepare_batch),
    1.5e-8,
    SCREENING_OLS,
)
