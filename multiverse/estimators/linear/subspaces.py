"""Each model's regressors as a subspace of one orthonormal basis, for the estimators that iterate."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints
from multiverse.core.design import Design
from multiverse.estimators.linear.regressions import RegressionBatch


class Subspaces(NamedTuple):
    """Those of F models, in a basis of dimension m."""

    models: Ints
    projections: Floats
    """(F, m, m)"""
    contrasts: Floats
    """(F, m): the reported effect is this times a fit's coordinates."""
    slope_counts: Ints
    is_redundant: Bools
    """(covariate blocks, F)"""
    is_identified: Bools

    def build_null_projections(self) -> Floats:
        """Return the projections on the regressors other than the reported one."""
        directions = np.nan_to_num(self.contrasts / np.linalg.norm(self.contrasts, axis=1, keepdims=True))
        return np.asarray(self.projections - directions[:, :, None] * directions[:, None])

    def select_models(self, indices: Ints | slice) -> Subspaces:
        """Return those at `indices`."""
        return Subspaces(
            self.models[indices],
            self.projections[indices],
            self.contrasts[indices],
            self.slope_counts[indices],
            self.is_redundant[:, indices],
            self.is_identified[indices],
        )


class SubspaceBatch:
    """Iterates over the models of a design in chunks. It ignores weights, and holds fixed effects as dummies.

    A redundant column adds a vector to `basis` that no model uses, and that need not be orthogonal to the intercept.
    """

    def __init__(self, design: Design, included: Bools) -> None:
        self.regressions = RegressionBatch(replace(design, weights=None, stack=None), included, False, True)
        self.block_count, reduction = len(included), self.regressions.reduction
        effects = reduction.absorber.build_basis()
        self.level_count = len(effects)
        # The last vector of the linear basis belongs to the outcome alone.
        self.basis = np.vstack([effects, reduction.basis[:-1]])

    def __iter__(self) -> Iterator[Subspaces]:
        levels, row_count = np.arange(self.level_count), self.basis.shape[1]
        padding = self.level_count, 0
        for models, residuals, solution in self.regressions:
            assert solution.hat is not None
            projections = np.pad(solution.hat[:-1, :-1].T, ((0, 0), padding, padding))
            projections[:, levels, levels] = 1
            yield Subspaces(
                models,
                projections,
                np.pad(solution.a[:-1].T, ((0, 0), padding)) / self.regressions.reduction.scales[0, 0],
                solution.regressor_count,
                residuals.is_redundant[: self.block_count],
                ~solution.failures[0][0] & (solution.regressor_count + self.level_count < row_count),
            )
