"""The reduced-form state of 2SLS models, from which the Anderson–Rubin moments of several models are summed."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from multiverse.core.arrays import Floats, Ints
from multiverse.core.row_masks import RowMasks
from multiverse.estimators.linear.influence import LinearInfluence
from multiverse.estimators.linear.regressions import RegressionBatch
from multiverse.estimators.linear.solutions import FirstStage
from multiverse.numerics.subsets import Residuals, dot_by_model

VARIANCE_RATIO_COLUMNS = ("ar_variance_ratio_0", "ar_variance_ratio_1")
"""The diagnostics that hold `compute_variance_ratio` for each partition of an `se` option."""


@dataclass(frozen=True)
class LinearReducedForm:
    """The regressions of the outcome and of the treatment on L instruments, for F models in a basis of dimension m.

    Instruments and the treatment have unit variance, and the outcome is scaled so that β is in the data's units.
    """

    basis: Floats
    """(m, rows)"""
    instruments: Floats
    """(L, m, F): each instrument's residual on the covariates; 0 for a redundant one."""
    residuals: Floats
    """(2, m, F): those of the outcome and of the treatment, on the covariates and the instruments."""
    moments: Floats
    """(2, L, F): the inner products of `instruments` with the outcome and with the treatment."""
    masks: RowMasks | None = None

    @classmethod
    def allocate(cls, regressions: RegressionBatch, fit_count: int) -> Self | None:
        """Return the arrays for `store_models`, or None unless the treatment is the only endogenous regressor."""
        solver, basis = regressions.two_stage, regressions.reduction.basis
        if solver is None or len(solver.targets) != solver.instrument_count + 2:
            return None
        count, dimension = solver.instrument_count, len(basis)
        shapes = (count, dimension, fit_count), (2, dimension, fit_count), (2, count, fit_count)
        return cls(
            basis,
            np.zeros(shapes[0]),
            np.zeros(shapes[1]),
            np.zeros(shapes[2]),
            regressions.covariance_cache.design.masks,
        )

    def store_models(self, models: Ints, residuals: Residuals, stage: FirstStage, scale_factor: Floats) -> None:
        """Store the state of the fits at `models`, whose coefficients `scale_factor` converts to the data's units."""
        # The basis's columns have unit norm, so without the row count every sample would have the same weight.
        is_used = stage.directions.any(axis=1, keepdims=True)
        instruments = (
            residuals.state[: len(is_used)]
            * is_used
            * (self.basis.shape[1] if residuals.masks is None else residuals.masks.row_counts)
        )
        self.instruments[..., models] = residuals.convert_coordinates(instruments)
        self.residuals[..., models] = residuals.convert_coordinates(
            np.array([stage.outcome_residual * scale_factor, stage.residual])
        )
        self.moments[..., models] = [
            dot_by_model(instruments, column) for column in (stage.outcome * scale_factor, stage.treatment)
        ]

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self.basis.nbytes + self.instruments.nbytes + self.residuals.nbytes + self.moments.nbytes

    def compute_scores(self, coefficients: Floats) -> Floats:
        """Return the weighted sums of the moments' scores, of shape (2, L, rows), for `coefficients` (2, F)."""
        return np.array(
            [
                [self.build_influence(a, e).compute_sums(row[None])[0] for a in self.instruments]
                for e, row in zip(self.residuals, coefficients, strict=True)
            ]
        )

    def build_influence(self, instrument: Floats, residual: Floats) -> LinearInfluence:
        """Return the scores of one moment."""
        return LinearInfluence(self.basis, instrument, residual, self.masks)


def compute_variance_ratio(corrected: Floats, uncorrected: Floats) -> Floats:
    """Return the small-sample factor of the variance of the moments of y − βx, averaged over β, of shape (F,).

    Each argument has shape (3, L, L, F), as `invert_anderson_rubin` takes it. The factor is the mean generalised
    eigenvalue of their traces, so adding a multiple of x to y does not change it.
    """
    (yy, yx, xx), (raw_yy, raw_yx, raw_xx) = np.einsum("cvllf->cvf", np.array([corrected, uncorrected]))
    return np.asarray((yy * raw_xx + xx * raw_yy - yx * raw_yx / 2) / (2 * raw_yy * raw_xx - raw_yx**2 / 2))
