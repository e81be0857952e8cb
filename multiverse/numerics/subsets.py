"""Residuals on many subsets of covariates.

The subsets form a tree, in which including a column is one Gram–Schmidt step.
A state has shape (columns, coordinates, models), and F is the number of models.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import lapack

from multiverse.core.arrays import Bools, Floats, Ints
from multiverse.core.row_masks import RowMasks
from multiverse.numerics.subsamples import Subsamples

_MIN_SPARSE_BLOCKS = 26
"""With this many blocks, the models are a small share of the subsets, and have few steps in common."""


class Residuals(NamedTuple):
    """The residuals of the columns that follow the covariates, on each model's covariates."""

    state: Floats
    rank: Ints
    """The rank of each model's covariates, of shape (F,)."""
    is_redundant: Bools
    """Whether an included block is rank-deficient, of shape (blocks, F)."""
    span: Floats | None = None
    """Orthonormal rows that span the state, if the span has fewer dimensions than the state has coordinates."""
    subsamples: Subsamples | None = None
    """In a stack, each fit's rows and the basis of its state."""

    @property
    def masks(self) -> RowMasks | None:
        """Each fit's rows, unless all have all."""
        return self.subsamples.masks if self.subsamples else None

    def convert_coordinates(self, coordinates: Floats) -> Floats:
        """Return `coordinates` in the basis that the fits share."""
        return self.subsamples.convert_coordinates(coordinates) if self.subsamples else coordinates


def dot_by_model(a: Floats, b: Floats) -> Floats:
    """Return each model's inner product of `a`, of shape (..., m, F), and `b`, of shape (m, F)."""
    return np.asarray(np.einsum("...mf,mf->...f", a, b))


def invert_squares(squares: Floats, tolerance: float) -> Floats:
    """Return the reciprocal of each squared norm, or 0 where the norm is at most `tolerance`."""
    return np.asarray(np.divide(1, squares, out=np.zeros_like(squares), where=squares > tolerance**2))


def sweep_column(state: Floats, tolerance: float, inner_coordinates: slice = slice(None)) -> tuple[Floats, Bools]:
    """Return the later columns' residuals on the first, and whether the first column's norm exceeds `tolerance`.

    Only `inner_coordinates` enter the inner product.
    """
    pivot, remaining = state[0], state[1:]
    inverse = invert_squares(dot_by_model(pivot[inner_coordinates], pivot[inner_coordinates]), tolerance)
    projection = (dot_by_model(remaining[:, inner_coordinates], pivot[inner_coordinates]) * inverse)[:, None] * pivot
    return np.subtract(remaining, projection, out=projection), inverse > 0


def compute_subset_residuals(
    columns: Floats, tolerances: Floats, widths: Sequence[int], included: Bools, root_indices: Ints | None = None
) -> Residuals:
    """Return the residuals of the trailing columns on each subset of blocks in `included`, of shape (blocks, F).

    `columns` has shape (columns, coordinates) and starts with the covariate blocks, whose sizes are `widths`. With
    `root_indices`, it has a third axis, along which each model takes its own columns.
    """
    state = columns[:, :, None] if root_indices is None else columns
    node_indices = np.zeros(included.shape[1], np.intp) if root_indices is None else root_indices
    if len(widths) >= _MIN_SPARSE_BLOCKS and included.shape[1] > 1:
        return _factorize_each(state, tolerances, widths, included, node_indices)
    return _sweep_tree(state, tolerances, widths, included, node_indices)


def _factorize_each(
    state: Floats, tolerances: Floats, widths: Sequence[int], included: Bools, roots: Ints
) -> Residuals:
    """Return the residuals by a Householder factorisation of each model, or by sweeps if it has a redundant column."""
    covariate_count, model_count = sum(widths), included.shape[1]
    is_used = included.repeat(widths, axis=0).T
    residuals = np.empty((model_count, len(state) - covariate_count, state.shape[1]))
    rank = is_used.sum(axis=1)
    is_regular = (rank > 0) & (rank < state.shape[1]) & ~included[np.equal(widths, 0)].any(axis=0)
    workspace_size = 64 * max(state.shape[:2])
    for model in np.flatnonzero(is_regular).tolist():
        columns, used = state[..., roots[model]], np.flatnonzero(is_used[model])
        packed, scales, _, _ = lapack.dgeqrf(columns[used].T, workspace_size, overwrite_a=True)
        is_regular[model] = (np.abs(packed.diagonal()) > tolerances[used]).all()
        rotated = lapack.dormqr("L", "T", packed, scales, columns[covariate_count:].T, workspace_size)[0]
        rotated[: len(used)] = 0
        residuals[model] = lapack.dormqr("L", "N", packed, scales, rotated, workspace_size, overwrite_c=True)[0].T
    result = Residuals(residuals.transpose(1, 2, 0).copy(), rank, np.zeros(included.shape, bool))
    if len(others := np.flatnonzero(~is_regular)):
        swept = _sweep_tree(state, tolerances, widths, included[:, others], roots[others])
        result.state[..., others], result.rank[others], result.is_redundant[:, others] = swept[:3]
    return result


def _sweep_tree(
    state: Floats, tolerances: Floats, widths: Sequence[int], included: Bools, node_indices: Ints
) -> Residuals:
    rank = np.zeros(state.shape[2], np.intp)
    is_redundant = np.zeros(included.shape, bool)
    start = 0
    for block_index, (width, is_included) in enumerate(zip(widths, included, strict=True)):
        parent_count = len(rank)
        child_indices = node_indices + is_included * parent_count
        is_reached = np.bincount(child_indices, minlength=2 * parent_count) > 0
        node_indices = (np.cumsum(is_reached) - 1)[child_indices]
        excluding_nodes, including_nodes = (
            np.flatnonzero(is_reached[:parent_count]),
            np.flatnonzero(is_reached[parent_count:]),
        )
        swept, rank_increase = _select_nodes(state, including_nodes), np.zeros(len(including_nodes), np.intp)
        for tolerance in tolerances[start : start + width]:
            swept, is_independent = sweep_column(swept, tolerance)
            rank_increase += is_independent
        start += width
        if (is_deficient := rank_increase < max(width, 1)).any():
            is_redundant[block_index] = np.concatenate([np.zeros(len(excluding_nodes), bool), is_deficient])[
                node_indices
            ]
        state = np.concatenate([_select_nodes(state[width:], excluding_nodes), swept], axis=2)
        rank = np.concatenate([rank[excluding_nodes], rank[including_nodes] + rank_increase])
    return Residuals(state.take(node_indices, axis=2), rank[node_indices], is_redundant)


def _select_nodes(state: Floats, nodes: Ints) -> Floats:
    return state if len(nodes) == state.shape[2] else state.take(nodes, axis=2)
