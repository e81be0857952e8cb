"""Restricted maximum likelihood for many linear mixed models that share their groups and random columns.

The covariance of the random effects, relative to the residual variance, is ΛΛ′ for a lower-triangular Λ. Each model's
fixed part is a subspace of one orthonormal basis, and only each group's cross-products are used.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, factorize_columns, group_indices_by_code

_STARTS = (0.9, 0.09)
"""Multiples of the identity for Λ. The criterion can have a second minimum near 0."""
_MAX_ITERATIONS = 150
_MAX_HALVINGS = 60
_MAX_REMAINING_DEVIANCE = 1e-8
_DIFFERENCE_STEP = 1e-5


class Profile(NamedTuple):
    """The generalised least-squares fits of F models, each at its own Λ."""

    deviance: Floats
    gradient: Floats
    coefficients: Floats
    """(F, m): less those of least squares."""
    inverse_information: Floats
    residual_variance: Floats


class RemlCriterion:
    """The profiled deviance of regressions of `outcome` on subspaces of `basis`, given the `random` columns."""

    def __init__(self, basis: Floats, outcome: Floats, projections: Floats, random: Floats, groups: Ints) -> None:
        def sum_products(factors: Floats) -> Floats:
            sums = [[np.bincount(groups, left * right) for right in factors] for left in random]
            return np.ascontiguousarray(np.transpose(sums, (2, 0, 1)))

        self.outcome_coordinates = basis @ outcome
        remainder = outcome - self.outcome_coordinates @ basis
        self.columns = np.vstack([basis, remainder])
        # Beside a redundant column, the basis is orthonormal only within each model's subspace.
        self.gram = self.columns @ self.columns.T
        group_products, self.cross_products = sum_products(random), sum_products(self.columns)
        # Groups with equal products of the random columns, such as equal sizes, enter every sum alike.
        first_groups, classes = factorize_columns(group_products.reshape(len(group_products), -1).T)
        self.class_products, self.class_sizes = group_products[first_groups], np.bincount(classes)
        self.classes = classes
        flat = self.cross_products.reshape(len(classes), -1)
        if len(first_groups) == len(classes):
            squares = flat[first_groups, :, None] * flat[first_groups, None]
        else:
            squares = np.array([flat[members].T @ flat[members] for _, members in group_indices_by_code(classes)])
        q, size = self.cross_products.shape[1:]
        self.squares = squares.reshape(-1, q, size, q, size).transpose(0, 1, 3, 2, 4).reshape(-1, size * size)
        self.projections = projections
        self.df = len(outcome) - np.einsum("fii->f", projections).round()
        self.identity, self.triangle = np.eye(q), np.tril_indices(q)

    def unpack_factors(self, parameters: Floats) -> Floats:
        """Return Λ, of shape (F, q, q)."""
        factors = np.zeros((len(parameters), *self.identity.shape))
        factors[:, *self.triangle] = parameters
        return factors

    def compute_profile(self, models: Ints, parameters: Floats) -> Profile:
        """Return the fits of `models`, which may repeat."""
        factors, projections, df = self.unpack_factors(parameters)[:, None], self.projections[models], self.df[models]
        size, count = projections.shape[1], len(models)
        inner = self.identity + factors.mT @ self.class_products @ factors
        is_scalar = len(self.identity) == 1
        shrinkage = factors @ (1 / inner if is_scalar else np.linalg.inv(inner)) @ factors.mT
        log_determinants = np.log(inner[..., 0, 0]) if is_scalar else np.linalg.slogdet(inner)[1]
        products = -(shrinkage.reshape(count, -1) @ self.squares).reshape(count, size + 1, size + 1)
        products += self.gram
        complements = np.eye(size) - projections
        information = projections @ products[:, :-1, :-1] @ projections + complements
        inverse = np.linalg.inv(information) - complements
        # Starting from the least-squares residual keeps the digits that a well-explained outcome would lose.
        residual = np.column_stack([complements @ self.outcome_coordinates, np.ones(count)])
        coefficients = np.matvec(inverse, np.matvec(products[:, :-1], residual))
        residual[:, :-1] -= coefficients
        squares = np.vecdot(np.matvec(products, residual), residual)
        deviance = log_determinants @ self.class_sizes + np.linalg.slogdet(information)[1] + df * np.log(squares)

        # With V⁻¹ between them, the products of the random columns with themselves, the regressors and the residual.
        forms = residual[:, :, None] * residual[:, None] * (df / squares)[:, None, None]
        forms[:, :-1, :-1] += inverse
        remainders = self.identity - self.class_products @ shrinkage
        with_columns = (forms.reshape(count, -1) @ self.squares.T).reshape(shrinkage.shape)
        by_covariance = remainders @ (
            self.class_products * self.class_sizes[:, None, None] - with_columns @ remainders.mT
        )
        gradient = (2 * by_covariance.sum(axis=1) @ factors[:, 0])[:, *self.triangle]
        return Profile(np.where(np.isfinite(deviance), deviance, np.inf), gradient, coefficients, inverse, squares / df)

    def find_minima(self, models: Ints) -> tuple[Floats, Bools]:
        """Return the entries of each model's Λ, by Newton steps from each start, and whether they converged."""
        problems = np.tile(models, len(_STARTS))
        parameters = np.repeat(np.outer(_STARTS, self.identity[self.triangle]), len(models), axis=0)
        deviances, gradients = self.compute_profile(problems, parameters)[:2]
        remaining, active = np.full(len(problems), np.inf), np.arange(len(problems))
        for _ in range(_MAX_ITERATIONS):
            steps = self._compute_steps(problems[active], parameters[active], gradients[active])
            remaining[active], pending = -np.vecdot(gradients[active], steps), active
            for _ in range(_MAX_HALVINGS):
                trial = self.compute_profile(problems[pending], parameters[pending] + steps)
                slack = 1e-12 * (np.abs(deviances[pending]) + self.df[problems[pending]])
                is_better = trial.deviance <= deviances[pending] + slack
                improved = pending[is_better]
                parameters[improved] += steps[is_better]
                deviances[improved], gradients[improved] = trial.deviance[is_better], trial.gradient[is_better]
                pending, steps = pending[~is_better], steps[~is_better] / 2
                if not len(pending):
                    break
            active = np.setdiff1d(active[remaining[active] >= 1e-16], pending, assume_unique=True)
            if not len(active):
                break
        best = deviances.reshape(len(_STARTS), -1).argmin(axis=0) * len(models) + np.arange(len(models))
        return parameters[best], remaining[best] < _MAX_REMAINING_DEVIANCE

    def _compute_steps(self, models: Ints, parameters: Floats, gradients: Floats) -> Floats:
        """Return Newton steps, downhill where the curvature is negative, and at most a few times Λ in length."""
        count, largest = parameters.shape[1], np.abs(parameters).max(axis=1)
        sizes = 1e-6 * largest.clip(min=1e-2)[:, None, None]
        shifted = (parameters[:, None] + sizes * np.eye(count)).reshape(-1, count)
        shifted_gradients = self.compute_profile(models.repeat(count), shifted).gradient.reshape(-1, count, count)
        hessians = np.nan_to_num((shifted_gradients - gradients[:, None]) / sizes)
        values, vectors = np.linalg.eigh(hessians + hessians.mT)
        curvatures = np.maximum(np.abs(values), 1e-9 * np.abs(values).max(axis=1, keepdims=True) + 1e-12)
        steps = -2 * np.matvec(vectors, np.vecmat(gradients, vectors) / curvatures)
        return np.asarray(steps / np.maximum(np.abs(steps).max(axis=1) / (3 * largest + 0.1), 1)[:, None])

    def compute_statistic_variances(
        self, models: Ints, parameters: Floats, compute_statistics: Callable[[Profile], Floats]
    ) -> Floats:
        """Return g′(2H⁻¹)g, the variance that estimating Λ gives a statistic whose gradient is g.

        H is the Hessian of the deviance at the minima, `parameters`.
        """

        def evaluate_at(entries: Floats) -> Floats:
            profile = self.compute_profile(models, entries)
            return np.column_stack([profile.gradient, compute_statistics(profile)])

        # Each entry is measured against its row of Λ, since the random effects' variances can differ widely.
        units = np.linalg.norm(self.unpack_factors(parameters), axis=2).clip(min=1e-2)[:, self.triangle[0]]
        shifts = (_DIFFERENCE_STEP * units * direction for direction in np.eye(parameters.shape[1]))
        differences = np.stack(
            [evaluate_at(parameters + shift) - evaluate_at(parameters - shift) for shift in shifts], 1
        )
        differences = np.nan_to_num(differences) / (2 * _DIFFERENCE_STEP)
        hessians, gradients = differences[..., :-1] * units[:, None], differences[..., -1]
        values, vectors = np.linalg.eigh((hessians + hessians.mT) / 2)
        # A singular Λ can be rotated without changing the model.
        return np.asarray(
            2 * np.sum(np.vecmat(gradients, vectors) ** 2 / np.where(values > 1e-8, values, np.inf), axis=1)
        )
