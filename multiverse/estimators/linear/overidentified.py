"""LIML and two-step GMM, which differ from 2SLS only where there are more instruments than endogenous terms.

Arrays here have the F models first. A redundant regressor or instrument is a row of 0.
"""

from dataclasses import replace

import numpy as np

from multiverse.core.arrays import Bools, Floats
from multiverse.core.failures import FailureCode
from multiverse.estimators.linear.regressions import RegressionBatch
from multiverse.estimators.linear.solutions import Solution, normalize_column
from multiverse.numerics.linear_covariance import CoefficientCovariance
from multiverse.numerics.subsets import Residuals, dot_by_model, sweep_column

_MAX_CONDITION_NUMBER = 1e12


class _System:
    """Orthonormal bases of the endogenous regressors and of the instruments, both orthogonal to the covariates."""

    def __init__(self, regressions: RegressionBatch, solution: Solution) -> None:
        stage = solution.first_stage
        assert stage is not None
        columns, directions = np.vstack([stage.regressors, stage.outcome[None]]), []
        for tolerance in regressions.reduction.tolerances[-len(columns) :]:
            directions.append(normalize_column(columns[0], tolerance))
            columns = sweep_column(columns, tolerance)[0]
        self.joint = np.transpose(directions, (2, 0, 1))
        self.x, self.y, self.z = self.joint[:, :-1], stage.outcome.T, stage.instruments.transpose(2, 0, 1)
        self.reported_norm = dot_by_model(directions[-2], stage.regressors[-1])
        """The reported effect is the last coefficient on `x` over this."""
        self.is_failed = np.any([is_failed for is_failed, _ in solution.failures], axis=0)

    def invert_matrices(self, matrices: Floats, basis: Floats, is_singular: Bools | bool = False) -> Floats:
        """Return the inverses of `matrices` over the rows of `basis` that are not 0."""
        identity = np.eye(basis.shape[1])
        padded = matrices + ~basis.any(axis=2, keepdims=True) * identity
        is_replaced = self.is_failed | is_singular | ~np.isfinite(padded).all(axis=(1, 2))
        return np.linalg.inv(np.where(is_replaced[:, None, None], identity, padded))


def solve_liml(regressions: RegressionBatch, residuals: Residuals, two_stage: Solution) -> Solution:
    """Return limited-information maximum likelihood."""
    system = _System(regressions, two_stage)
    x, z, y = system.x, system.z, system.y
    explained = system.joint @ z.mT
    padding = ~system.joint.any(axis=2, keepdims=True) * np.eye(explained.shape[1])
    kappa = 1 / (1 - np.linalg.eigvalsh(np.nan_to_num(explained @ explained.mT + padding))[:, :1, None])
    fitted = explained[:, :-1] @ z
    weighted = kappa * fitted + (1 - kappa) * x
    inverse = system.invert_matrices(weighted @ x.mT, x)
    coefficients = np.matvec(inverse, np.matvec(weighted, y))
    a = (np.vecmat(inverse[:, -1], fitted) / system.reported_norm[:, None]).T
    return replace(
        two_stage,
        estimate=coefficients[:, -1] / system.reported_norm,
        a=a,
        e=(y - np.vecmat(coefficients, x)).T,
        variance_factor=inverse[:, -1, -1] / system.reported_norm**2 / dot_by_model(a, a),
    )


def solve_gmm(regressions: RegressionBatch, residuals: Residuals, two_stage: Solution) -> Solution:
    """Return GMM with the weights that the 2SLS residuals give. The state must end with the residual maker."""
    system, cache = _System(regressions, two_stage), regressions.covariance_cache
    x, z, y = system.x, system.z, system.y
    dimension = y.shape[1]
    identity = np.eye(dimension)[:, :, None]
    # Σ e²qqᵀ over the rows q of the basis.
    moments = (
        CoefficientCovariance(
            cache,
            identity.repeat(len(y), axis=2),
            two_stage.e,
            two_stage.regressor_count,
            residuals._replace(span=None),
        )
        .compute_meat("")
        .T
    )
    moment_covariance = z @ moments @ z.mT
    padding = ~z.any(axis=2, keepdims=True) * np.eye(z.shape[1]) * moment_covariance.max(axis=(1, 2), keepdims=True)
    eigenvalues = np.linalg.eigvalsh(np.nan_to_num(moment_covariance + padding))
    is_singular = ~(eigenvalues[:, 0] * _MAX_CONDITION_NUMBER > eigenvalues[:, -1])
    weighted_z = system.invert_matrices(moment_covariance, z, is_singular) @ z
    weighted_x = x @ z.mT @ weighted_z
    solver = system.invert_matrices(weighted_x @ x.mT, x, is_singular) @ weighted_x
    coefficients = np.matvec(solver, y)
    e = y - np.vecmat(coefficients, x)
    # The covariates' moments are weighted too, so their coefficients are not those of least squares.
    projection = (identity - residuals.state[-dimension:]).T.copy()
    if not cache.design.fixed_effects:
        projection[:, 0, 0] = 1
    e += np.matvec(projection, np.matvec(moments, np.vecmat(np.matvec(z, e), weighted_z)))
    return replace(
        two_stage,
        estimate=coefficients[:, -1] / system.reported_norm,
        a=(solver[:, -1] / system.reported_norm[:, None]).T,
        e=e.T,
        failures=[*two_stage.failures, (is_singular, FailureCode.VARIANCE_NOT_POSITIVE)],
    )
