"""Newton's method for a block of likelihood models, each confined to a subspace of one basis of m vectors."""

from typing import NamedTuple

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, split_range
from multiverse.core.design import Design
from multiverse.core.row_masks import RowMasks
from multiverse.numerics.families import Family
from multiverse.numerics.moments import compute_pair_products, unpack_pairs
from multiverse.numerics.newton import get_offset, normalize_weights

_ROWS_PER_CHUNK = 500
_MAX_CACHED_PRODUCTS = 10_000_000
_MAX_ITERATIONS = 15
_TOLERANCES = {np.float32: 2e-4, np.float64: 1e-8}
"""The root-mean-square change in the linear index at which the steps in each precision stop."""


class Maxima(NamedTuple):
    """F models at their maxima. One that did not converge has the identity for its information."""

    theta: Floats
    information: Floats
    scores: Floats
    """(F, rows)"""
    is_converged: Bools

    def select_models(self, indices: Ints | slice) -> Maxima:
        """Return those at `indices`."""
        return Maxima._make(values[indices] for values in self)


class BatchedNewton:
    """The rows of a design in chunks, in single and double precision."""

    def __init__(self, design: Design, basis: Floats, family: Family) -> None:
        self.design, self.basis, self.family = design, basis, family
        self.weights, self.offset = normalize_weights(design), get_offset(design)
        self.dimension, self.has_offset = len(basis), bool(self.offset.any())
        is_cached = basis.size * len(basis) < 2 * _MAX_CACHED_PRODUCTS
        self.row_chunks = split_range(design.row_count, _ROWS_PER_CHUNK if is_cached else 4 * _ROWS_PER_CHUNK)
        self.chunks: dict[tuple[int, type], list[Floats]] | None = {} if is_cached else None

    def _get_chunk(self, rows: slice, dtype: type) -> list[Floats]:
        if self.chunks is not None and (rows.start, dtype) in self.chunks:
            return self.chunks[rows.start, dtype]
        sources = self.basis, self.design.outcome, self.offset, self.weights
        arrays: list[Floats] = [np.ascontiguousarray(values[..., rows], dtype) for values in sources]
        q, outcome, offset, weights = arrays
        products = compute_pair_products(q)
        if self.design.weights is not None:
            products *= weights
        # Gradients are always summed in double precision, which brings the first steps within the tolerance.
        chunk = [q, outcome, offset, products.T, (self.basis[:, rows] * self.weights[rows]).T]
        if self.chunks is not None:
            self.chunks[rows.start, dtype] = chunk
        return chunk

    def compute_derivatives(
        self, theta: Floats, masks: RowMasks | None = None, scores: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Return the gradients, (F, m), and the information matrices, and put each row's score in `scores`."""
        size = self.dimension
        gradient, pairs = np.zeros(theta.shape), np.zeros((len(theta), size * (size + 1) // 2))
        for rows in self.row_chunks:
            q, outcome, offset, products, weighted_q = self._get_chunk(rows, theta.dtype.type)
            eta = theta @ q
            score, information = self.family.compute_derivatives(outcome, eta + offset if self.has_offset else eta)
            if masks and masks.is_varying[rows].any():
                is_kept = masks.expand_rows(rows).astype(theta.dtype)
                score *= is_kept
                information *= is_kept
            gradient += score @ weighted_q
            pairs += information @ products
            if scores is not None:
                scores[:, rows] = score
        return gradient, unpack_pairs(pairs, size)

    def maximize_block(self, projections: Floats, theta: Floats, masks: RowMasks | None) -> Maxima:
        """Move `theta` to the maxima, and return them."""
        scores = np.empty((len(theta), self.row_chunks[-1].stop))
        information = np.empty(projections.shape)
        for dtype, tolerance in _TOLERANCES.items():
            active = np.arange(len(projections))
            for _ in range(_MAX_ITERATIONS):
                point: Floats = np.asarray(theta[active], dtype)
                active_masks = masks.select_fits(active) if masks else None
                if dtype is np.float32:
                    gradient, information[active] = self.compute_derivatives(point, active_masks)
                elif len(active) == len(projections):
                    gradient, information[active] = self.compute_derivatives(point, active_masks, scores)
                else:
                    active_scores = scores[active]
                    gradient, information[active] = self.compute_derivatives(point, active_masks, active_scores)
                    scores[active] = active_scores
                # The gradient is at the rounded point, and is carried back to the exact one.
                gradient += (information[active] @ (point - theta[active])[..., None])[..., 0]
                step = solve_in_subspaces(projections[active], information[active], gradient)
                theta[active] += step
                active = active[np.linalg.norm(step, axis=1) > tolerance]
                if not len(active):
                    break
        is_converged = np.isfinite(theta.sum(axis=1) + information.sum(axis=(1, 2)))
        is_converged[active] = False
        # Near separation, the single-model fit decides.
        restricted = np.where(is_converged[:, None, None], _restrict_information(projections, information), 0)
        eigenvalues = np.linalg.eigvalsh(restricted)
        is_converged &= eigenvalues[:, 0] > 1e-7 * eigenvalues[:, -1]
        information[~is_converged] = np.eye(self.dimension)
        return Maxima(theta, information, scores, is_converged)


def solve_in_subspaces(projections: Floats, information: Floats, vectors: Floats) -> Floats:
    """Return each model's inverse `information` times its row of `vectors`, within its subspace."""
    system = _restrict_information(projections, information)
    try:
        return np.asarray(np.linalg.solve(system, projections @ vectors[..., None])[..., 0])
    except np.linalg.LinAlgError:
        return np.full(vectors.shape, np.nan)


def _restrict_information(projections: Floats, information: Floats) -> Floats:
    """Return the information within each model's subspace, and a multiple of the identity outside it."""
    complement = np.eye(projections.shape[1]) - projections
    return np.asarray(projections @ information @ projections + complement * information[:, :1, :1])
