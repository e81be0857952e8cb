"""The cluster jackknife of a linear model, scaled to be unbiased and with Satterthwaite's df (Hansen 2025).

In an orthonormal basis, deleting cluster g turns the identity Gram matrix into I − V_gᵀV_g, once the fixed effects are
estimated again. For a model with projection H and estimate a·y, the estimate then falls by y_g·(V_g e), where
(I − V_g H V_gᵀ) y_g = V_g a.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from multiverse.core.arrays import Floats, Ints, group_indices_by_code
from multiverse.core.failures import FailureCode, FitError
from multiverse.core.row_masks import RowMasks
from multiverse.numerics.absorption import Absorber
from multiverse.numerics.bell_mccaffrey import FULL_LEVERAGE_TOLERANCE
from multiverse.numerics.effect_leverage import EffectLeverage
from multiverse.numerics.moments import sum_masked_products
from multiverse.numerics.sandwich import compress_clusters, pad_clusters
from multiverse.numerics.satterthwaite import compute_satterthwaite_df, compute_unit_variances

_MAX_ITERATED_LEVERAGE = 0.5
_ITERATION_TOLERANCE = 1e-13
_MAX_SOLVED_CLUSTERS = 600
_MAX_SMALL_SIZE, _MAX_SMALL_LEVERAGE = 64, 0.1
_RIDGE = 1e-12
"""Keeps the system solvable when a covariate varies in one cluster only."""


class _ClusterBlock(NamedTuple):
    """Some clusters, whose factors V have shape (G, k, m)."""

    clusters: Ints
    factors: Floats
    effect_factors: Floats
    """(G, k, levels): maps y to its projection on the fixed effects."""
    max_leverage: float


class ClusterJackknife:
    """The jackknife of models in one orthonormal `basis`, of shape (m, rows), with `absorber`'s effects removed."""

    def __init__(self, basis: Floats, absorber: Absorber, cluster: Ints, sampling_weights: Floats | None) -> None:
        self.effects = EffectLeverage.from_absorber(absorber, cluster)
        self.blocks = list(_factorize_clusters(basis, self.effects.basis, cluster))
        order = np.concatenate([block.clusters for block in self.blocks])
        self.variances = compute_unit_variances(sampling_weights, cluster, len(cluster))[order]
        self.cells_per_model = len(order) * (len(basis) + len(self.effects.basis)) + sum(
            block.factors.size for block in self.blocks if block.max_leverage > _MAX_ITERATED_LEVERAGE
        )

    def compute_scores(self, a: Floats, e: Floats, hat: Floats, masks: RowMasks | None) -> tuple[Floats, Floats]:
        """Return the scaled scores, (E, F, G), and the df, for `a` (F, m), `e` (E, F, m) and `hat` (F, m, m).

        The df is NaN where deleting some cluster leaves the estimate unidentified.
        """
        scores, diagonals, projections = [], [], []
        for block in self.blocks:
            right_side = a @ block.factors.mT
            y = _solve_deletions(block, right_side, hat)
            shifts = y @ block.factors
            scores.append(np.vecdot(shifts, e[:, None]))
            diagonals.append(np.vecdot(y, right_side))
            projections.append(np.concatenate([_project(shifts, hat), y @ block.effect_factors], axis=2))
        return _scale_scores(
            np.concatenate(scores, axis=1).mT,
            np.concatenate(diagonals).T,
            np.concatenate(projections).transpose(1, 0, 2),
            self.variances,
            np.vecdot(a, a) * self.effects.variance_factor,
        )


class StackedJackknife:
    """The jackknife of a stack, in which each fit has a Gram matrix A_g of its own in each cluster.

    With s_g = V_gᵀ y_g, the system becomes (I − A_g H) s_g = A_g a.
    """

    def __init__(self, basis: Floats, cluster: Ints, sampling_weights: Floats | None, is_demeaned: bool) -> None:
        self.basis, self.cluster, self.sampling_weights = basis, cluster, sampling_weights
        self.effects, self.cluster_count = EffectLeverage(basis[:0]), int(cluster.max()) + 1
        self.cells_per_model = self.cluster_count * len(basis) // 4 + 1
        # Many small clusters are quicker by their rows, as in `ClusterJackknife`.
        self.small_blocks: list[tuple[_ClusterBlock, Ints]] = []
        is_solved = np.ones(self.cluster_count, bool)
        for members, rows, is_padding in pad_clusters(cluster):
            if rows.shape[1] <= _MAX_SMALL_SIZE and not is_demeaned:
                factors = basis.T[rows] * ~is_padding[..., None]
                leverage = np.einsum("gkm,gkm->g", factors, factors)
                if (is_small := leverage < _MAX_SMALL_LEVERAGE).any():
                    block = _ClusterBlock(members[is_small], factors[is_small], factors[:0], leverage[is_small].max())
                    self.small_blocks.append((block, rows[is_small]))
                    is_solved[block.clusters] = False
        if np.count_nonzero(is_solved) > _MAX_SOLVED_CLUSTERS:
            raise FitError(FailureCode.IRREGULAR_SAMPLE)
        self.solved_clusters = {code: rows for code, rows in group_indices_by_code(cluster) if is_solved[code]}

    def compute_scores(self, a: Floats, e: Floats, hat: Floats, masks: RowMasks | None) -> tuple[Floats, Floats]:
        """Return what `ClusterJackknife` does, where `hat`, of shape (F, p, m), is `Subsamples.build_regressors`."""
        assert masks is not None
        projection, identity = hat.mT @ hat, (1 + _RIDGE) * np.eye(a.shape[1])
        shifts, squared_norms = np.empty((len(a), self.cluster_count, a.shape[1])), np.zeros(len(a))
        amplification = float(np.linalg.eigvalsh(np.nan_to_num(projection))[:, -1].max()) if self.small_blocks else 1.0
        for block, rows in self.small_blocks:
            if (leverage := block.max_leverage * amplification) > _MAX_ITERATED_LEVERAGE:
                raise FitError(FailureCode.IRREGULAR_SAMPLE)
            is_kept = (
                masks.expand_rows(rows.ravel()).reshape(-1, *rows.shape).transpose(1, 0, 2).astype(float, order="C")
            )
            right_side = a @ block.factors.mT * is_kept
            squared_norms += np.einsum("gfk,gfk->f", right_side, right_side)
            y = _solve_deletions(block._replace(max_leverage=leverage), right_side, projection, is_kept)
            shifts[:, block.clusters] = (y @ block.factors).transpose(1, 0, 2)
        for index, rows in self.solved_clusters.items():
            grams = sum_masked_products(self.basis.take(rows, axis=1), masks.take_rows(rows))[masks.sample_indices]
            right_side = np.matvec(grams, a)
            squared_norms += np.vecdot(right_side, a)
            shifts[:, index] = np.linalg.solve(identity - grams @ projection, right_side[..., None])[..., 0]
        variances = np.ones(self.cluster_count)
        if self.sampling_weights is not None:
            sizes = masks.sum_by_group(None, self.cluster).clip(min=1)
            variances = np.sqrt(masks.sum_by_group(self.sampling_weights, self.cluster) / sizes)
        return _scale_scores(np.matvec(shifts, e), np.matvec(shifts, a), shifts @ hat.mT, variances, squared_norms)


def _scale_scores(
    scores: Floats, diagonal: Floats, projections: Floats, variances: Floats, expected: Floats
) -> tuple[Floats, Floats]:
    """Return `scores` (E, F, G) scaled to have the `expected` sum of squares under unit errors, and the df."""
    df = compute_satterthwaite_df(diagonal * variances, (projections * np.sqrt(variances)[..., None]).mT)
    df[diagonal.max(axis=1) > 1e5 * expected] = np.nan
    return scores * np.sqrt(expected / diagonal.sum(axis=1))[:, None], df


def _project(vectors: Floats, hat: Floats) -> Floats:
    """Project `vectors`, of shape (G, F, m), on each model's regressors."""
    return np.asarray(vectors.transpose(1, 0, 2) @ hat).transpose(1, 0, 2)


def _solve_deletions(block: _ClusterBlock, right_side: Floats, hat: Floats, is_kept: Floats | None = None) -> Floats:
    """Return y, of shape (G, F, k), for fits that have only the rows `is_kept`, of the same shape."""
    factors = block.factors
    if block.max_leverage > _MAX_ITERATED_LEVERAGE:
        system = (1 + _RIDGE) * np.eye(factors.shape[1]) - factors[:, None] @ hat @ factors.mT[:, None]
        return np.asarray(np.linalg.solve(system, right_side[..., None])[..., 0])
    # The Neumann series needs only large matrix products, which are far quicker than many small solves.
    y, transposed = right_side, np.ascontiguousarray(factors.mT)
    for _ in range(int(math.log(_ITERATION_TOLERANCE, max(block.max_leverage, _ITERATION_TOLERANCE)))):
        y = _project(y @ factors, hat) @ transposed
        if is_kept is not None:
            y *= is_kept
        y += right_side
    return y


def _factorize_clusters(basis: Floats, effect_basis: Floats, cluster: Ints) -> Iterator[_ClusterBlock]:
    """Yield blocks of clusters that have factors of one shape and a like leverage."""
    level_count, m = len(effect_basis), len(basis)
    for members, rows in compress_clusters(np.vstack([effect_basis, basis]), cluster):
        effect_factors, factors = rows[..., :level_count], rows[..., level_count:]
        if level_count:
            left, values, right = np.linalg.svd(effect_factors, full_matrices=False)
            # A level that occurs in one cluster only is deleted with it.
            inverse_roots = np.where(1 - values**2 > FULL_LEVERAGE_TOLERANCE, 1 - values**2, np.inf)[..., None] ** -0.5
            factors = factors + left @ ((inverse_roots - 1) * (left.mT @ factors))
            effect_factors = left @ (inverse_roots * values[..., None] * right)
        if factors.shape[1] > m:
            rotation, factors = np.linalg.qr(factors)
            effect_factors = rotation.mT @ effect_factors
        leverage = np.linalg.eigvalsh(factors @ factors.mT)[:, -1]
        for is_member in (leverage <= _MAX_ITERATED_LEVERAGE, leverage > _MAX_ITERATED_LEVERAGE):
            if is_member.any():
                max_leverage = float(leverage[is_member].max())
                yield _ClusterBlock(members[is_member], factors[is_member], effect_factors[is_member], max_leverage)
