"""One likelihood model by Newton's method, with any fixed effects absorbed at each step."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from multiverse.core.arrays import Bools, Floats
from multiverse.core.design import Design
from multiverse.core.failures import FailureCode, FitError, SeparationError
from multiverse.core.settings import ColumnRole
from multiverse.numerics.absorption import FULL_TOLERANCE, Absorber
from multiverse.numerics.families import POISSON, Family

_MAX_ITERATIONS = 100
_CONVERGENCE_TOLERANCE = 1e-7
"""The last change in any row's index, whose square is about the error left.

Under separation the likelihood converges, but the index does not.
"""
_DIVERGENCE_THRESHOLD = 1e-4
"""A step in a row's index that is still this large when the other rows have converged."""
_SATURATION_TOLERANCE = 1e-6
"""The distance of a fitted mean from an outcome of 0 or 1, as a share of the mean outcome."""
_MIN_SINGULAR_VALUE = 1e-9
"""The rank tolerance for an orthonormal basis on some of its rows."""
_MIN_INFORMATION = 1e-200
_STEP_TOLERANCE = 1e-4
"""The relative error of a step that an iterative solver may leave, since the next step corrects it."""


def normalize_weights(design: Design) -> Floats:
    """Return the weights with mean 1, so that their scale does not change a classical error."""
    return np.ones(design.row_count) if design.weights is None else np.asarray(design.weights / design.weights.mean())


def get_offset(design: Design) -> Floats:
    """Return the offset in each row."""
    offset: Floats | None = design.settings.get_columns(ColumnRole.OFFSET)
    return np.zeros(design.row_count) if offset is None else offset


@dataclass(frozen=True)
class NewtonState:
    """A model at one value of its index."""

    design: Design
    basis: Floats
    family: Family
    eta: Floats
    start_basis: Floats | None = None
    """`basis` less any fixed effects, such as those of an earlier step, which leaves an iterative solver less to do."""
    tolerance: float = FULL_TOLERANCE

    @cached_property
    def derivatives(self) -> tuple[Floats, Floats]:
        """Each row's weighted score and information."""
        score, information = self.family.compute_derivatives(self.design.outcome, self.eta)
        weights = normalize_weights(self.design)
        return score * weights, np.maximum(information, _MIN_INFORMATION) * weights

    @cached_property
    def system(self) -> tuple[Absorber, Floats, Floats]:
        """The fixed effects, the basis with those taken out, and the inverse of its information."""
        information = self.derivatives[1]
        absorber, within = (
            Absorber(self.design.fixed_effects, information, self.design.row_count),
            (self.basis if self.start_basis is None else self.start_basis).copy(),
        )
        absorber.absorb_columns(within, self.tolerance)
        return absorber, within, np.linalg.inv((within * information) @ within.T)

    def solve_information(self, by_row: Floats, by_coefficient: Floats | float = 0.0) -> tuple[Floats, Floats]:
        """Return H⁻¹(Xᵀ by_row + by_coefficient) by row and in the basis, where X includes the fixed effects."""
        absorber, within, inverse = self.system
        coefficients = inverse @ (within @ by_row + by_coefficient)
        return absorber.solve_effects(by_row) + coefficients @ within, coefficients

    @cached_property
    def likelihood(self) -> float:
        """The log likelihood, up to a constant."""
        return float(normalize_weights(self.design) @ self.family.compute_log_likelihood(self.design.outcome, self.eta))

    @cached_property
    def coefficients(self) -> Floats:
        """The coefficients of the basis, which is orthogonal to the fixed effects."""
        return np.asarray(self.basis @ (self.eta - get_offset(self.design)))


def maximize_likelihood(design: Design, basis: Floats, family: Family, start: Floats | None = None) -> NewtonState:
    """Return the state at the maximum of the likelihood, starting from the linear index `start`."""
    if start is None:
        offset, mean = get_offset(design), np.average(design.outcome, weights=design.weights)
        center = np.log(np.average(np.exp(offset), weights=design.weights)) if family.link is np.log else offset.mean()
        start = offset - center + family.link(np.asarray(mean))
    state = _maximize_primary_effect(NewtonState(design, basis, family, start, None, _STEP_TOLERANCE))
    for _ in range(_MAX_ITERATIONS):
        try:
            step = state.solve_information(state.derivatives[0])[0]
        except np.linalg.LinAlgError:
            break
        size = np.abs(step).max()
        advance = partial(replace, state, start_basis=state.system[1])
        next_state = advance(eta=state.eta + step)
        if size > _DIVERGENCE_THRESHOLD or len(design.fixed_effects) > 1:
            _check_separation(state, step)
        if size < _CONVERGENCE_TOLERANCE:
            if _has_full_information(state):
                return replace(next_state, tolerance=FULL_TOLERANCE)
            break
        while size > 0.1 and not next_state.likelihood >= state.likelihood and np.isfinite(size):
            step, size = step / 2, size / 2
            next_state = advance(eta=state.eta + step)
        state = _maximize_primary_effect(next_state) if size > 1e-2 else next_state
    is_extreme = not state.derivatives[1].min() > 1e-12 * np.median(normalize_weights(design))
    raise FitError(FailureCode.SEPARATION if is_extreme else FailureCode.NOT_CONVERGED)


def _maximize_primary_effect(state: NewtonState) -> NewtonState:
    """Return a Poisson `state` with its largest fixed effect at the maximum given the rest, which has a closed form."""
    if state.family is not POISSON or not state.design.fixed_effects:
        return state
    design = state.design
    codes, weights = max(design.fixed_effects, key=np.max), normalize_weights(design)
    observed, expected = (np.bincount(codes, weights * values) for values in (design.outcome, np.exp(state.eta)))
    shifts = np.nan_to_num(np.log(observed / expected), posinf=0, neginf=0)
    return replace(state, eta=state.eta + shifts[codes])


def _check_separation(state: NewtonState, step: Floats) -> None:
    """Raise if only perfectly fitted rows still move, towards their outcomes, and a parameter is lost with them."""
    design = state.design
    is_moving = np.abs(step) > _DIVERGENCE_THRESHOLD
    outcomes = design.outcome[is_moving]
    is_count = state.family.link is np.log
    # A row that moves away from its outcome will stop the others in the end.
    if (is_count and outcomes.any()) or ((step[is_moving] > 0) != (outcomes > 0)).any():
        return
    limit = _SATURATION_TOLERANCE * min(design.outcome.mean(), np.inf if is_count else 1 - design.outcome.mean())
    distances = np.abs(state.derivatives[0]) / normalize_weights(design)
    if is_moving.any():
        if (distances[is_moving] < limit).all() and _is_rank_lost(state, is_moving):
            raise SeparationError(is_moving)
        return
    # The absorber takes a direction of several fixed effects as redundant once its rows have no weight.
    is_weightless = state.derivatives[1] < 1e-11 * state.derivatives[1].mean()
    if is_weightless.any() and _is_rank_lost(state, is_weightless):
        raise FitError(FailureCode.SEPARATION)


def _is_rank_lost(state: NewtonState, is_dropped: Bools) -> bool:
    kept_rows = np.flatnonzero(~is_dropped)
    if len(kept_rows) < 3:
        return True
    design, basis = state.design, state.basis.take(kept_rows, axis=1)
    reduced = design.take_rows(kept_rows)
    if (
        Absorber(reduced.fixed_effects, None, reduced.row_count).rank
        < Absorber(design.fixed_effects, None, design.row_count).rank
    ):
        return True
    if not len(basis):
        return False
    Absorber(reduced.fixed_effects, None, reduced.row_count).absorb_columns(basis)
    return len(kept_rows) <= len(basis) or bool(np.linalg.svd(basis, compute_uv=False)[-1] < _MIN_SINGULAR_VALUE)


def _has_full_information(state: NewtonState) -> bool:
    """Return whether every direction has information; one without has diverged until its scores underflow."""
    information = state.derivatives[1]
    min_information = 1e-11 * information.mean()
    return not len(state.basis) or bool(np.linalg.eigvalsh(state.system[2])[-1] * min_information < 1)
