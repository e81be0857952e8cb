"""One likelihood model: its effects, their influence values, and the negative binomial's dispersion."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from multiverse.core.arrays import Floats
from multiverse.core.design import Design
from multiverse.core.estimator import FitRequest
from multiverse.core.estimator_info import Estimand
from multiverse.core.failures import FailureCode, FitError
from multiverse.core.notes import Note, NoteCode
from multiverse.estimators.single_model import ModelResult
from multiverse.numerics.families import POISSON, Family, build_negative_binomial, compute_dispersion_derivatives
from multiverse.numerics.newton import NewtonState, maximize_likelihood, normalize_weights
from multiverse.numerics.regressors import RegressorBasis, build_regressor_basis, stack_regressors
from multiverse.numerics.small_sample import WorkingRegression

_MAX_ITERATIONS = 100
_MAX_THETA = 1e5
"""As a multiple of the mean outcome. Beyond it, the negative binomial is the Poisson."""


def fit_likelihood(family: Family | None, design: Design, request: FitRequest) -> list[ModelResult]:
    """Fit one model. Without a `family` it is the negative binomial, whose dispersion is estimated too."""
    regressors = build_regressor_basis(design, stack_regressors(design))
    # Only the last vector of the basis involves the reported column.
    basis = regressors.basis[:-1] if request.imposes_null else regressors.basis
    state, theta = maximize_likelihood(design, basis, family or POISSON), None
    notes = []
    if family is None:
        state, theta = _estimate_dispersion(state)
        if theta is None:
            notes.append(Note(NoteCode.NO_OVERDISPERSION))
    if request.imposes_null:
        state = NewtonState(design, regressors.basis, state.family, state.eta)
    return summarize_likelihood(state, regressors, request, theta, notes)


def summarize_likelihood(
    state: NewtonState,
    regressors: RegressorBasis,
    request: FitRequest,
    theta: float | None = None,
    notes: Sequence[Note] = (),
) -> list[ModelResult]:
    """Return each estimand of `request` at the maximum `state`, where `theta` is an estimated dispersion."""
    results, build_working = [], partial(WorkingRegression.from_design, state.design, state.derivatives[1])
    for estimand in request.estimands:
        estimate, direction = _compute_effect(state, regressors, Estimand(estimand))
        influence, variance = _compute_influence(state, theta, direction)
        std_errors = dict.fromkeys(["classical", "ml"], (float(np.sqrt(variance)), np.inf))
        slope_count = len(regressors.basis)
        results.append(ModelResult(estimate, influence, slope_count, std_errors, np.nan, notes, build_working))
    return results


def _compute_effect(state: NewtonState, regressors: RegressorBasis, estimand: Estimand) -> tuple[float, Floats]:
    """Return the value of `estimand`, and its change with each row's score."""
    design = state.design
    if estimand is Estimand.COEFFICIENT:
        contrast = regressors.transform[:, -1]
        return float(contrast @ state.coefficients), state.solve_information(np.zeros(design.row_count), contrast)[0]
    assert design.covariate_derivatives is not None
    derivatives = regressors.transform @ np.vstack([*design.covariate_derivatives, np.ones(design.row_count)])
    average, by_eta, by_slope = compute_average_effect(
        state.family, design, state.eta, state.coefficients @ derivatives
    )
    return float(average), state.solve_information(by_eta, derivatives @ by_slope)[0]


def _compute_influence(state: NewtonState, theta: float | None, direction: Floats) -> tuple[Floats, float]:
    """Return an effect's influence values and classical variance, allowing for an estimated `theta`."""
    score, information = state.derivatives
    influence, variance = direction * score, direction**2 @ information
    if theta is None:
        return influence, variance
    theta_score, theta_information, cross_information = _weight_dispersion_derivatives(state, theta)
    eta_response, coupling = state.solve_information(cross_information)[0], direction @ cross_information
    profile_information = theta_information.sum() - eta_response @ cross_information
    influence = influence - coupling / profile_information * (theta_score - eta_response * score)
    return influence, variance + coupling**2 / profile_information


def compute_average_effect(family: Family, design: Design, eta: Floats, slope: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the average marginal effect, and its derivatives in each row's `eta` and in that index's `slope`."""
    shares = normalize_weights(design) * (design.masks.expand_rows() if design.masks else 1)
    shares /= shares.sum(axis=-1, keepdims=True)
    if not design.is_treatment_binary:
        _, first, second = family.compute_mean(eta)
        return np.vecdot(first * slope, shares), second * slope * shares, first * shares
    treatment = design.treatment
    treated_mean, treated_derivative, _ = family.compute_mean(eta + (1 - treatment) * slope)
    control_mean, control_derivative, _ = family.compute_mean(eta - treatment * slope)
    return (
        np.vecdot(treated_mean - control_mean, shares),
        (treated_derivative - control_derivative) * shares,
        (treated_derivative * (1 - treatment) + control_derivative * treatment) * shares,
    )


def _weight_dispersion_derivatives(state: NewtonState, theta: float) -> list[Floats]:
    weights = normalize_weights(state.design)
    return [values * weights for values in compute_dispersion_derivatives(state.design.outcome, state.eta, theta)]


def _estimate_dispersion(poisson: NewtonState) -> tuple[NewtonState, float | None]:
    """Maximise the profile likelihood by Newton steps in log θ within a bracket. θ is None for the Poisson."""
    design, weights = poisson.design, normalize_weights(poisson.design)
    outcome, mean = design.outcome, np.exp(poisson.eta)
    excess_variance = weights @ ((outcome - mean) ** 2 - outcome)
    max_theta = _MAX_THETA * max(float(outcome.mean()), 1)
    low, high = -30.0, float(np.log(max_theta))
    # The maximum can be interior although the likelihood first falls from the Poisson, so the search starts inside.
    log_theta = float(np.clip(np.log(weights @ mean**2 / excess_variance), -2, 5)) if excess_variance > 0 else 0.0
    eta = poisson.eta
    for _ in range(_MAX_ITERATIONS):
        theta = float(np.exp(log_theta))
        state = maximize_likelihood(design, poisson.basis, build_negative_binomial(theta), eta)
        score, information, cross = _weight_dispersion_derivatives(state, theta)
        slope = theta * score.sum()
        response = state.solve_information(cross)[0]
        curvature = theta**2 * (information.sum() - response @ cross) - slope
        if curvature > 0 and (abs(slope) < 1e-10 * curvature or high - low < 1e-9):
            return state, theta
        low, high = (log_theta, high) if slope > 0 else (low, log_theta)
        if theta > max_theta / 3:
            return poisson, None
        proposal = log_theta + float(np.clip(slope / curvature, -2, 2) if curvature > 0 else np.sign(slope))
        step = (proposal if low < proposal < high else (low + high) / 2) - log_theta
        # The index follows θ to first order, which saves a step of its own.
        log_theta, eta = log_theta + step, state.eta - (response * theta * step if abs(step) < 0.5 else 0)
    raise FitError(FailureCode.NOT_CONVERGED)
