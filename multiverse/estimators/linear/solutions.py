"""The reported coefficient of OLS or 2SLS, from residuals on the covariates."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints
from multiverse.core.design import Design
from multiverse.core.failures import FailureCode
from multiverse.core.notes import Note, NoteCode
from multiverse.core.settings import InstrumentSettings
from multiverse.numerics.subsets import Residuals, dot_by_model, invert_squares, sweep_column


@dataclass(frozen=True)
class FirstStage:
    """The regression of the treatment on the instruments, in an orthonormal basis of the excluded ones."""

    directions: Floats
    """(L, m, F); 0 for a redundant instrument."""
    treatment: Floats
    residual: Floats
    regressor_count: Ints
    outcome: Floats
    outcome_residual: Floats
    instruments: Floats
    """`directions`, after that of a reported term that is exogenous."""
    regressors: Floats
    """(E, m, F): the endogenous regressors, of which the reported one is last."""
    fits: list[Floats]
    """An orthonormal basis of the regressors' first-stage fits."""
    other_count: Ints
    """The other endogenous regressors. `treatment` is less its 2SLS fit on those (Sanderson and Windmeijer)."""
    hat: Floats | None


@dataclass(frozen=True)
class Solution:
    """The coefficients of F models, in scaled units. The estimate is a·y, and e is the residual."""

    estimate: Floats
    a: Floats
    e: Floats
    regressor_count: Ints
    failures: list[tuple[Bools, FailureCode]]
    hat: Floats | None = None
    first_stage: FirstStage | None = None
    notes: dict[Note, Bools] = field(default_factory=dict)
    variance_factor: Floats | float = 1.0
    """The classical variance over ‖a‖² times that of the errors."""


def solve_ols(residuals: Residuals, tolerances: Floats) -> Solution:
    """Solve OLS from a state of the reported column, the outcome, and optionally the residual-maker matrix."""
    x, y = residuals.state[:2]
    inverse = invert_squares(dot_by_model(x, x), tolerances[0])
    a = x * inverse
    estimate = dot_by_model(a, y)
    hat = _build_hat(residuals.state[2:], [x * np.sqrt(inverse)])
    failures = [(inverse == 0, FailureCode.COLLINEAR_TREATMENT)]
    return Solution(estimate, a, y - estimate * x, residuals.rank + 1, failures, hat)


class TwoStageSolver:
    """2SLS. A reported term that is exogenous is its own instrument, and the first."""

    def __init__(self, design: Design[InstrumentSettings]) -> None:
        instruments, endogenous = list(design.settings.instruments), design.settings.list_endogenous()
        self.exogenous_count = 0
        if design.effect_term is not None:
            endogenous.insert(0, design.treatment)
            if not design.is_effect_term_endogenous:
                instruments.insert(0, design.effect_term)
                self.exogenous_count = 1
        self.instrument_count = len(instruments)
        self.targets = np.vstack([*instruments, *endogenous, design.reported_column, design.outcome])

    def solve_models(self, residuals: Residuals, tolerances: Floats) -> Solution:
        """Solve 2SLS from the residuals of `targets`."""
        count = self.instrument_count
        unexplained, residual_maker = np.split(residuals.state, [len(self.targets)])
        regressors = unexplained[count:]
        m, model_count = regressors.shape[1:]
        directions = np.empty((count, m, model_count))
        for index, tolerance in enumerate(tolerances[:count]):
            directions[index] = normalize_column(unexplained[0], tolerance)
            unexplained = sweep_column(unexplained, tolerance)[0]
        is_used = directions.any(axis=1)

        # Each regressor is stacked under its first-stage fit, so a sweep of the fits applies to the regressors too.
        stacked = np.concatenate([regressors - unexplained, regressors], axis=1)
        is_unidentified, rank = np.zeros(model_count, bool), np.zeros(model_count, np.intp)
        fits = []
        for tolerance in tolerances[count:-2]:
            fits.append(normalize_column(stacked[0, :m], tolerance))
            has_variance = dot_by_model(stacked[0, m:], stacked[0, m:]) > tolerance**2
            stacked, is_independent = sweep_column(stacked, tolerance, slice(m))
            is_unidentified |= has_variance & ~is_independent
            rank += is_independent
        (fitted_x, x), (fitted_y, y) = (np.split(column, 2) for column in stacked)
        inverse = invert_squares(dot_by_model(fitted_x, fitted_x), tolerances[-2])
        a = fitted_x * inverse
        estimate = dot_by_model(a, fitted_y)

        tested_index = 0 if self.exogenous_count else len(regressors) - 2
        unexplained_squares = dot_by_model(unexplained[tested_index], unexplained[tested_index])
        conditional, conditional_residual, other_count = self._condition_on_others(
            directions, regressors, unexplained, tolerances[count:], tested_index
        )
        failures = [
            (dot_by_model(x, x) <= tolerances[-2] ** 2, FailureCode.COLLINEAR_TREATMENT),
            (is_unidentified | (inverse == 0), FailureCode.NOT_IDENTIFIED),
            (unexplained_squares <= tolerances[count + tested_index] ** 2, FailureCode.PERFECT_FIRST_STAGE),
        ]
        first_stage = FirstStage(
            directions=directions[self.exogenous_count :],
            treatment=conditional,
            residual=conditional_residual,
            regressor_count=residuals.rank + is_used.sum(axis=0),
            outcome=regressors[-1],
            outcome_residual=unexplained[-1],
            instruments=directions,
            regressors=regressors[:-1],
            fits=[*fits, fitted_x * np.sqrt(inverse)],
            other_count=other_count,
            hat=_build_hat(residual_maker, directions),
        )
        notes = {
            Note(NoteCode.REDUNDANT_INSTRUMENT): np.asarray(~is_used.all(axis=0)),
            Note(NoteCode.REDUNDANT_ENDOGENOUS): rank < len(regressors) - 2,
        }
        hat = _build_hat(residual_maker, first_stage.fits)
        return Solution(estimate, a, y - estimate * x, residuals.rank + rank + 1, failures, hat, first_stage, notes)

    def _condition_on_others(
        self, directions: Floats, regressors: Floats, unexplained: Floats, tolerances: Floats, tested_index: int
    ) -> tuple[Floats, Floats, Ints]:
        """Return a regressor less its 2SLS fit on the other endogenous ones, its residual, and their count."""
        other_indices = [index for index in range(len(regressors) - 1 - self.exogenous_count) if index != tested_index]
        other_count = np.zeros(regressors.shape[2], np.intp)
        if not other_indices:
            return regressors[tested_index], unexplained[tested_index], other_count
        order, size = [*other_indices, tested_index], regressors.shape[1]
        fitted = regressors[order] - unexplained[order]
        if self.exogenous_count:
            fitted -= dot_by_model(fitted, directions[0])[:, None] * directions[0]
        stacked = np.concatenate([fitted, unexplained[order]], axis=1)
        for index in other_indices:
            stacked, is_independent = sweep_column(stacked, tolerances[index], slice(size))
            other_count += is_independent
        return stacked[0, :size] + stacked[0, size:], stacked[0, size:], other_count


def _build_hat(residual_maker: Floats, directions: Iterable[Floats]) -> Floats | None:
    """Return the projection on the covariates and the orthonormal `directions`, if there is a `residual_maker`."""
    if not len(residual_maker):
        return None
    hat = np.eye(len(residual_maker))[:, :, None] - residual_maker
    for direction in directions:
        hat += direction[:, None] * direction
    return hat


def normalize_column(column: Floats, tolerance: float) -> Floats:
    """Return each model's `column` with norm 1, or 0 where its norm is at most `tolerance`."""
    return np.asarray(column * np.sqrt(invert_squares(dot_by_model(column, column), tolerance)))
