"""Leverage-adjusted variances: hc2, hc3, and Bell and McCaffrey's cr2."""

import numpy as np
import pandas as pd

from multiverse.core.arrays import Floats, Ints, is_nested, split_range
from multiverse.core.failures import FailureCode, FitError
from multiverse.core.row_masks import RowMasks
from multiverse.numerics.absorption import MAX_DUMMY_CELLS, MAX_SOLVED_LEVELS, Absorber
from multiverse.numerics.moments import compute_pair_products
from multiverse.numerics.sandwich import compress_clusters

_SINGULARITY_TOLERANCE = 1e-10
"""Below this value of 1 − leverage, a direction is fitted exactly: its residual is zero and it adds no variance."""


def compute_leverage_adjusted_variance(
    basis: Floats, absorbed_leverage: Floats, a: Floats, e: Floats, hat: Floats, power: int, masks: RowMasks | None
) -> Floats:
    """Return Σ ψ²/(1 − h)^power for each of F models, where h is a row's leverage and ψ its influence value.

    ψ = (q·a)(q·e), where q is the row in `basis`, of shape (m, rows), and `a` and `e` have shape (m, F).
    `hat` is each model's projection in the basis, of shape (m, m, F).
    """
    coefficients = -2 * hat[np.triu_indices(len(basis))].T
    variance = np.zeros(e.shape[1])
    for rows in split_range(basis.shape[1], 512):
        q = basis[:, rows]
        products = compute_pair_products(q)
        for models in split_range(e.shape[1], 64):
            leverage_complement = coefficients[models] @ products
            leverage_complement += 1 - absorbed_leverage[rows]
            if leverage_complement.min() < _SINGULARITY_TOLERANCE:
                leverage_complement[leverage_complement < _SINGULARITY_TOLERANCE] = np.inf
            influence = a[:, models].T @ q
            influence *= e[:, models].T @ q
            if masks:
                influence *= masks.expand_rows(rows, models)
            adjusted = np.divide(influence, leverage_complement, out=leverage_complement)
            variance[models] += np.vecdot(adjusted, adjusted if power == 2 else influence)
    return variance


class Cr2Variance:
    """The cr2 variance and its Satterthwaite degrees of freedom, under a working model of i.i.d. errors.

    With U an orthonormal basis of the weighted regressors, the hat matrix is L Rᵀ, where L = U/√w is `left` and
    R = U√w is `right`. A cluster's rows of L and R span a low-dimensional subspace, in which all products are computed.
    The dummies of an effect that is nested in the clusters are local: each cluster has its own in the first columns.
    """

    def __init__(self, basis: Floats, absorber: Absorber, cluster: Ints) -> None:
        is_primary_nested = is_nested(absorber.effects[0], cluster)
        local = _build_local_dummies(absorber, cluster) if is_primary_nested else basis[:0]
        full_basis = np.vstack(
            [local, absorber.secondary_basis if is_primary_nested else absorber.build_basis(), basis]
        )
        self.dimension, self.local_count, size = len(basis), len(local), len(full_basis)
        if absorber.weights is None:
            columns = right = full_basis
        else:
            sqrt_weights = np.sqrt(absorber.weights / absorber.weights.mean())
            columns = np.vstack([full_basis / sqrt_weights, right := full_basis * sqrt_weights])
        self.shared_gram = right[len(local) :] @ right[len(local) :].T
        self.blocks = [(rows[..., :size], rows[..., -size:]) for _, rows in compress_clusters(columns, cluster)]

    def __call__(self, a: Floats, e: Floats, hat: Floats) -> tuple[Floats, Floats]:
        """Return each model's variance and degrees of freedom; shapes as in `compute_leverage_adjusted_variance`."""
        variance, df = np.array(
            [self._compute_single_model(a[:, k], e[:, k], hat[..., k]) for k in range(e.shape[1])]
        ).T
        return variance, df

    def _compute_single_model(self, a: Floats, e: Floats, hat: Floats) -> tuple[float, float]:
        """Return one model's variance and degrees of freedom."""
        results = zip(*(self._adjust_block(left, right, a, e, hat) for left, right in self.blocks), strict=True)
        scores, diagonal, x, y = map(np.concatenate, results)
        # Satterthwaite needs the trace and squared norm of a G × G matrix that is X Yᵀ off its diagonal.
        low_rank_squared_norm = np.sum((x @ y.T) ** 2) if len(x) < x.shape[1] else np.sum((x.T @ x) * (y.T @ y))
        squared_norm = diagonal @ diagonal + low_rank_squared_norm - np.sum(np.vecdot(x, y) ** 2)
        return float(scores @ scores), float(diagonal.sum() ** 2 / squared_norm) if squared_norm > 0 else np.nan

    def _adjust_block(self, full_left: Floats, right: Floats, a: Floats, e: Floats, hat: Floats) -> tuple[Floats, ...]:
        """Return some clusters' adjusted scores, diagonal entries, and rows of X and Y."""
        m, local, shared = self.dimension, slice(self.local_count), slice(self.local_count, None)
        left = full_left.copy()
        left[..., -m:] = left[..., -m:] @ hat
        left_times_gram = left[..., local] @ right[..., local].mT @ right
        left_times_gram[..., local] += left[..., shared] @ right[..., shared].mT @ right[..., local]
        left_times_gram[..., shared] += left[..., shared] @ self.shared_gram
        residual_maker = np.eye(left.shape[1]) + (left_times_gram - right) @ left.mT - left @ right.mT
        eigenvalues, eigenvectors = np.linalg.eigh(residual_maker)
        inverse_root = np.where(eigenvalues > _SINGULARITY_TOLERANCE, eigenvalues, np.inf) ** -0.5
        t = np.matvec(eigenvectors, np.vecmat(right[..., -m:] @ a, eigenvectors) * inverse_root)
        t_left, t_right, t_gram = (np.vecmat(t, factor[..., shared]) for factor in (left, right, left_times_gram))
        return (
            np.vecdot(t, full_left[..., -m:] @ e),
            np.vecdot(np.matvec(residual_maker, t), t),
            np.hstack([t_gram - t_right, -t_left]),
            np.hstack([t_left, t_right - t_gram + t_left @ self.shared_gram]),
        )


def _build_local_dummies(absorber: Absorber, cluster: Ints) -> Floats:
    """Return the primary effect's orthonormal dummies, with each cluster's j-th level in row j.

    Without weights they do not change the variance (Pustejovsky and Tipton 2018), and are left out.
    """
    codes = absorber.effects[0]
    if absorber.weights is None:
        return np.empty((0, len(codes)))
    level_clusters = np.empty(absorber.level_counts[0], np.intp)
    level_clusters[codes] = cluster
    ranks = pd.Series(level_clusters).groupby(level_clusters).cumcount().to_numpy()
    if ranks.max() >= min(MAX_SOLVED_LEVELS, MAX_DUMMY_CELLS // len(codes)):
        raise FitError(FailureCode.TOO_MANY_LEVELS)
    return np.asarray(
        (np.arange(ranks.max() + 1)[:, None] == ranks[codes])
        * np.sqrt(absorber.weights / absorber.group_weights[codes])
    )
