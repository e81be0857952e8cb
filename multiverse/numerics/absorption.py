"""Absorption of the intercept or of fixed effects from columns."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
lazy import within
lazy from scipy import sparse
lazy from scipy.sparse import csgraph, linalg

from multiverse.core.arrays import Array, Floats, Ints, is_nested
from multiverse.core.failures import FailureCode, FitError

MAX_SOLVED_LEVELS = 1_000
"""The maximum number of secondary levels for the direct solver; above it, the iterative solver is used."""
_MAX_DIRECT_LEVELS, _MAX_CG_ITERATIONS = 150, 60
"""Above this many secondary levels, conjugate gradients are tried before either."""
FULL_TOLERANCE = 1e-12
MAX_DUMMY_CELLS = 100_000_000


class Absorber:
    """The weighted least-squares projection on a set of fixed effects.

    The primary effect, which has the most levels, is removed by demeaning. The secondary effects are solved for.
    """

    def __init__(self, fixed_effects: Sequence[Ints], weights: Floats | None, row_count: int) -> None:
        self.effects = sorted(fixed_effects, key=lambda codes: -int(codes.max())) or [np.zeros(row_count, np.intp)]
        self.level_counts = [int(codes.max()) + 1 for codes in self.effects] if fixed_effects else [1]
        self.weights = weights
        self.group_weights = (
            np.array([row_count]) if weights is None and not fixed_effects else self._sum_by_group(weights)
        )

    def absorb_columns(self, columns: Floats, tolerance: float | None = None) -> None:
        """Replace each of `columns`, of shape (columns, rows), by its residual, in place.

        With several effects, a `tolerance` is the relative error allowed. Without one, a second pass removes the
        rounding error of the first.
        """
        if self.level_counts == [1] and self.weights is not None:
            columns -= (columns @ self.weights / self.group_weights)[:, None]
        elif len(self.effects) == 1:
            for column in columns:
                self._demean_column(column)
        elif len(columns):
            for _ in range(1 if tolerance else 2):
                weighted = self._apply_weights(columns)
                effects = self._solve_levels(
                    weighted, (tolerance or FULL_TOLERANCE) * np.sqrt(np.vecdot(weighted, columns))
                )
                if effects is None:
                    columns[:] = self._absorb_iteratively(columns)
                    return
                for codes, values in zip(self.effects, effects, strict=True):
                    columns -= values.take(codes, axis=1)

    def solve_effects(self, totals: Floats) -> Floats:
        """Return each row's sum of the effects whose weighted sums within groups equal those of `totals`."""
        if len(self.effects) == 1:
            return self._expand_to_rows(self._sum_by_group(totals) / self.group_weights)
        column = totals if self.weights is None else totals / self.weights
        residual = column[None].copy()
        self.absorb_columns(residual, FULL_TOLERANCE)
        return np.asarray(column - residual[0])

    def _solve_levels(self, weighted: Floats, tolerances: Floats) -> list[Floats] | None:
        """Return each effect's values, of shape (columns, levels), or None if that needs the iterative solver.

        `weighted` is the columns times the weights, and `tolerances` are the errors allowed in their weighted norms.
        """
        primary, *others = (np.array([np.bincount(codes, row) for row in weighted]) for codes in self.effects)
        primary /= self.group_weights
        totals, secondary = np.hstack(others) - primary @ self._cross_weights, None
        if totals.shape[1] > _MAX_DIRECT_LEVELS:
            secondary = self._solve_conjugate_gradients(totals, tolerances)
        if secondary is None:
            if totals.shape[1] > MAX_SOLVED_LEVELS:
                return None
            secondary = totals @ self._inverse_gram_root @ self._inverse_gram_root.T
        primary -= (self._cross_weights @ secondary.T).T / self.group_weights
        return [primary, *np.split(secondary, np.cumsum(self.level_counts[1:-1], dtype=int), axis=1)]

    def _solve_conjugate_gradients(self, totals: Floats, tolerances: Floats) -> Floats | None:
        """Return the secondary effects, or None unless the levels are connected well enough to converge quickly."""
        cross, gram = self._cross_weights, self._secondary_gram
        scale, transposed = gram.diagonal() ** -0.5, cross.T

        def multiply_gram(vector: Floats) -> Floats:
            values = vector * scale
            return np.asarray((gram @ values - transposed @ (cross @ values / self.group_weights)) * scale)

        operator, solutions = linalg.LinearOperator(gram.shape, multiply_gram, dtype=float), []
        for total, tolerance in zip(totals, tolerances, strict=True):
            solution, failure = linalg.cg(operator, total * scale, rtol=0, atol=tolerance, maxiter=_MAX_CG_ITERATIONS)
            if failure:
                return None
            solutions.append(solution * scale)
        return np.array(solutions)

    @cached_property
    def _cross_weights(self) -> Any:
        """The weight in each pair of a primary and a secondary level."""
        return self._sum_pairs([0], range(1, len(self.effects)))

    @cached_property
    def _secondary_gram(self) -> Any:
        if len(self.effects) == 2:
            diagonal = np.bincount(self.effects[1], self.weights).astype(float)
            return np.diag(diagonal) if len(diagonal) <= _MAX_DIRECT_LEVELS else sparse.diags_array(diagonal)
        return self._sum_pairs(range(1, len(self.effects)), range(1, len(self.effects)))

    def _sum_pairs(self, row_effects: Sequence[int], column_effects: Sequence[int]) -> Any:
        """Return the weighted cross-products of two sets of dummies, as a sparse matrix unless a dense one is small."""
        row_starts, column_starts = (
            np.cumsum([0, *(self.level_counts[index] for index in indices)])
            for indices in (row_effects, column_effects)
        )
        pairs = list(itertools.product(enumerate(row_effects), enumerate(column_effects)))
        rows = np.concatenate([self.effects[effect] + row_starts[index] for (index, effect), _ in pairs])
        columns = np.concatenate([self.effects[effect] + column_starts[index] for _, (index, effect) in pairs])
        weights = np.ones(len(rows)) if self.weights is None else np.tile(self.weights, len(pairs))
        shape = int(row_starts[-1]), int(column_starts[-1])
        if shape[0] * shape[1] <= 4 * len(rows):
            return np.bincount(rows * shape[1] + columns, weights, shape[0] * shape[1]).reshape(shape)
        return sparse.coo_array((weights, (rows, columns)), shape)

    @cached_property
    def rank(self) -> int:
        """The number of absorbed parameters."""
        if len(self.effects) == 1:
            return self.level_counts[0]
        if sum(self.level_counts[1:]) <= (MAX_SOLVED_LEVELS if len(self.effects) > 2 else _MAX_DIRECT_LEVELS):
            return self.level_counts[0] + len(self._inverse_gram_root.T)

        # Exact for two fixed effects. Each effect loses one level per connected component of its graph with an
        # earlier effect, taking the earlier effect that gives the most components.
        def count_components(first_index: int, second_index: int) -> int:
            first, second = self.effects[first_index], self.effects[second_index] + self.level_counts[first_index]
            edges = sparse.coo_array((np.ones(len(first), bool), (first, second)), (second.max() + 1,) * 2)
            return int(csgraph.connected_components(edges, directed=False)[0])

        return sum(
            level_count
            - max((count_components(first_index, second_index) for first_index in range(second_index)), default=0)
            for second_index, level_count in enumerate(self.level_counts)
        )

    def count_non_nested_parameters(self, clusters: Sequence[Ints]) -> int:
        """Return the number of parameters, excluding fixed effects that are nested in one of `clusters`."""
        non_nested_effects = [
            codes for codes in self.effects if not any(is_nested(codes, cluster) for cluster in clusters)
        ]
        if len(non_nested_effects) == len(self.effects):
            return self.rank
        return Absorber(non_nested_effects, self.weights, len(self.effects[0])).rank

    @cached_property
    def leverage(self) -> Floats:
        """Each row's leverage in a regression on the fixed effects."""
        return np.asarray(
            self._apply_weights(1 / self.group_weights[self.effects[0]]) + (self.secondary_basis**2).sum(axis=0)
        )

    def build_basis(self) -> Floats:
        """Return an orthonormal basis of the dummies times the square root of the weights, of shape (rank, rows)."""
        codes = self.effects[0]
        self._check_basis_size(sum(self.level_counts))
        primary_basis = (np.arange(self.level_counts[0])[:, None] == codes) * np.sqrt(
            self._apply_weights(1 / self.group_weights[codes])
        )
        return np.vstack([primary_basis, self.secondary_basis])

    @cached_property
    def secondary_basis(self) -> Floats:
        """An orthonormal basis of the weighted secondary dummies, orthogonal to the primary effect."""
        if len(self.effects) == 1:
            return np.empty((0, len(self.effects[0])))
        self._check_basis_size(sum(self.level_counts[1:]))
        columns = np.ascontiguousarray((_build_dummies(self.effects[1:]) @ self._inverse_gram_root).T)
        for column in columns:
            self._demean_column(column)
        return columns if self.weights is None else np.asarray(columns * np.sqrt(self.weights))

    @cached_property
    def _inverse_gram_root(self) -> Floats:
        """A square root of the generalised inverse of the Gram matrix of the demeaned secondary dummies."""
        cross, gram = self._cross_weights, _densify_matrix(self._secondary_gram)
        scale = 1 / np.sqrt(gram.diagonal())
        gram = gram - _densify_matrix(cross.T @ (cross * (1 / self.group_weights)[:, None]))
        eigenvalues, eigenvectors = np.linalg.eigh(gram * np.outer(scale, scale))
        is_nonzero = eigenvalues > 1e-11
        return np.asarray(scale[:, None] * eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero]))

    def _absorb_iteratively(self, columns: Floats) -> Floats:
        codes = np.asfortranarray(np.array(self.effects, np.uint32).T)
        weights = None if self.weights is None else np.asarray(self.weights, np.float64)
        options = within.LsmrOptions(tol=1e-13, maxiter=20_000)
        solution = within.solve_batch(codes, np.asarray(columns.T, np.float64), weights, options)
        if not all(solution.converged):
            raise FitError(FailureCode.NOT_CONVERGED)
        return np.asarray(solution.demeaned).T

    def can_build_basis(self, level_count: int) -> bool:
        """Return whether a dense basis for `level_count` levels is within the size limits."""
        return sum(self.level_counts[1:]) <= MAX_SOLVED_LEVELS and level_count * len(self.effects[0]) <= MAX_DUMMY_CELLS

    def _check_basis_size(self, level_count: int) -> None:
        if not self.can_build_basis(level_count):
            raise FitError(FailureCode.TOO_MANY_LEVELS)

    def _apply_weights(self, column: Floats) -> Floats:
        return column if self.weights is None else column * self.weights

    def _demean_column(self, column: Floats) -> None:
        column -= self._expand_to_rows(self._sum_by_group(self._apply_weights(column)) / self.group_weights)

    def _sum_by_group(self, values: Floats | None) -> Array:
        """Return the sum of `values` in each group of the primary effect, or the row counts if `values` is None."""
        if self.level_counts[0] == 1 and values is not None:
            return values.sum(keepdims=True)
        return np.bincount(self.effects[0], values)

    def _expand_to_rows(self, values: Floats) -> Floats:
        return np.broadcast_to(values, len(self.effects[0])) if len(values) == 1 else values[self.effects[0]]


def _densify_matrix(matrix: Any) -> Floats:
    return matrix if isinstance(matrix, np.ndarray) else np.asarray(matrix.toarray())


def _build_dummies(effects: Sequence[Ints]) -> Any:
    """Return the sparse indicator matrix of `effects`, of shape (rows, levels)."""
    column_offsets = np.cumsum([0, *(int(codes.max()) + 1 for codes in effects)])
    column_indices = (np.array(effects) + column_offsets[:-1, None]).T.ravel()
    row_pointers = np.arange(0, len(column_indices) + 1, len(effects))
    return sparse.csr_array(
        (np.ones(len(column_indices)), column_indices, row_pointers), (len(effects[0]), column_offsets[-1])
    )
