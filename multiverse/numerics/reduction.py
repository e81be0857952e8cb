"""Reduction of columns to coordinates in an orthonormal basis, in one pass over the rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.linalg import lapack

from multiverse.core.arrays import Bools, Floats, Ints, factorize_columns, split_range
from multiverse.core.design import Design
from multiverse.core.precision import has_single_precision_error
from multiverse.numerics.absorption import Absorber
from multiverse.numerics.subsets import Residuals, compute_subset_residuals

RANK_TOLERANCE = 1e-9
"""A column is redundant if its residual norm is below this fraction of its centred norm."""
_DOUBLE_PRECISION_ERROR = 1e-14
_SINGLE_PRECISION_ERROR = 1e-6
_MAX_SINGLE_PRECISION_TOLERANCE = 1e-4
_SAMPLE_ROW_COUNT = 64
_MAX_STATE_SIZE = 1 << 21
_MAX_MODELS_PER_CHUNK = 4_096
_MIN_MODELS_FOR_SUBSPACE = 512


@dataclass(frozen=True)
class ScaledColumns:
    """Columns with the fixed effects absorbed, times the square root of the weights, over their centred norms."""

    columns: Floats
    scales: Floats
    """The centred norms; 0 for a constant."""
    tolerances: Floats
    """The norm below which a column's residual is rounding error."""
    absorber: Absorber
    cross_product: float
    """The inner product of the last two columns."""


def sample_rows(columns: Floats) -> Floats:
    """Return a copy of some evenly spaced rows of `columns`, of shape (columns, rows)."""
    return columns[:, :: max(columns.shape[1] // _SAMPLE_ROW_COUNT, 1)].copy()


def compute_rank_tolerances(row_sample: Floats, offset_ratios: Floats) -> Floats:
    """Return the fraction of each column's centred norm below which its residual is rounding error.

    `row_sample` is a subset of the rows, and `offset_ratios` is each column's |mean| over its standard deviation.
    """
    # Integers far from 0, such as powers of a year, are exact and can be nearly collinear without being redundant.
    is_exact = (np.rint(row_sample) == row_sample).all(axis=1) & (offset_ratios > 30)
    tolerances = np.where(is_exact, RANK_TOLERANCE / 100, RANK_TOLERANCE)
    # A column inherits the error of those that determine it, so the largest applies to all.
    is_single_precision = has_single_precision_error(row_sample)
    tolerances[is_single_precision] = min(
        _SINGLE_PRECISION_ERROR * (1 + float(offset_ratios.max(where=is_single_precision, initial=0))),
        _MAX_SINGLE_PRECISION_TOLERANCE,
    )
    return np.maximum(tolerances, _DOUBLE_PRECISION_ERROR * offset_ratios)


def scale_columns(design: Design, blocks: Sequence[Floats]) -> ScaledColumns:
    """Return the columns of `blocks`, centred, scaled and with the fixed effects absorbed."""
    columns = np.vstack(blocks)
    weights = design.weights
    total_weight = design.row_count if weights is None else weights.sum()
    # Shifting first makes a constant exactly zero.
    offsets, row_sample = columns[:, 0].copy(), sample_rows(columns)
    columns -= offsets[:, None]
    means = (columns.sum(axis=1) if weights is None else columns @ weights) / total_weight
    columns -= means[:, None]
    scales = np.sqrt([column @ (column if weights is None else column * weights) for column in columns])
    rounding_error = _DOUBLE_PRECISION_ERROR * np.abs(offsets + means) * np.sqrt(total_weight)
    scales[scales <= rounding_error] = 0
    inverse_scales = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)
    columns *= inverse_scales[:, None]
    absorber = Absorber(design.fixed_effects, weights, design.row_count)
    if design.fixed_effects:
        absorber.absorb_columns(columns)
    if weights is not None:
        columns *= np.sqrt(weights)
    cross_product = float(columns[max(len(columns) - 2, 0)] @ columns[-1])
    tolerances = compute_rank_tolerances(row_sample, np.abs(offsets + means) * np.sqrt(total_weight) * inverse_scales)
    return ScaledColumns(columns, scales, tolerances, absorber, cross_product)


def raise_reported_tolerance(tolerances: Floats, reported: Floats) -> Floats:
    """Return the targets' `tolerances`, with a floor for the reported column unless `reported` holds only integers.

    That column may be computed from single-precision ones, and would then be fitted to their error.
    """
    raised = tolerances.copy()
    if (sample_rows(reported) % 1).any():
        raised[-2] = max(raised[-2], _SINGLE_PRECISION_ERROR)
    return raised


class ColumnReduction:
    """Covariate blocks and target columns, factorised to give the targets' residuals on any covariate set.

    The last two targets are the reported column and the outcome. For each fit, `scales` has their centred norms, and
    `lengths` and `cross_products` their norms and inner product once scaled and with the fixed effects absorbed.
    """

    def __init__(
        self,
        design: Design,
        blocks: Sequence[Floats],
        included: Bools,
        targets: Floats,
        needs_projections: bool,
        keeps_intercept: bool,
    ) -> None:
        """Factorise the columns.

        `needs_projections` appends the residual maker to each state, for leverages. `keeps_intercept` starts the basis
        with the intercept, on which every column has the coordinate 0.
        """
        fit_count = included.shape[1]
        self.is_irregular = np.zeros(fit_count, bool)
        inclusion_counts = included.sum(axis=1)
        # Blocks near the root of the tree are swept least often.
        used_blocks: list[int] = np.flatnonzero(inclusion_counts).tolist()
        self.block_order = sorted(
            used_blocks, key=lambda index: (inclusion_counts[index] < included.shape[1], -len(blocks[index]))
        )
        self.included = included
        self.widths = [len(blocks[index]) for index in self.block_order]
        scaled = scale_columns(design, [*(blocks[index] for index in self.block_order), targets])
        self.absorber, self.cross_products = scaled.absorber, np.broadcast_to(scaled.cross_product, fit_count)
        self.scales = np.broadcast_to(scaled.scales[-2:, None], (2, fit_count))
        self.tolerances = raise_reported_tolerance(scaled.tolerances[-len(targets) :], targets[-2:-1])
        self.basis, coordinates = orthonormalize_columns(scaled.columns)
        self.lengths = np.broadcast_to(np.linalg.norm(coordinates[-2:], axis=1, keepdims=True), (2, fit_count))

        self.common_block_count = 0 if needs_projections else int((inclusion_counts == included.shape[1]).sum())
        common_widths = self.widths[: self.common_block_count]
        self.common_residuals = compute_subset_residuals(
            coordinates, scaled.tolerances, common_widths, np.ones((self.common_block_count, 1), bool)
        )
        self.column_tolerances = scaled.tolerances[sum(common_widths) :]
        self.coordinates = self.common_residuals.state[:, :, 0]
        if sum(common_widths):
            rotation, self.coordinates = orthonormalize_columns(self.coordinates.copy())
            self.basis = rotation @ self.basis
        if keeps_intercept:
            self.basis = np.vstack([self.absorber.build_basis(), self.basis])
            self.coordinates = np.pad(self.coordinates, ((0, 0), (1, 0)))
        if needs_projections:
            self.coordinates = np.vstack([self.coordinates, np.eye(len(self.basis))])

    def iterate_residuals(self) -> Iterator[tuple[Ints, Residuals]]:
        """Yield model indices and their residuals in chunks of models that are adjacent in the subset tree."""
        varying = self.included[self.block_order[self.common_block_count :]]
        tree_order = np.argsort(factorize_columns(varying)[1], kind="stable")
        chunk_size = int(np.clip(_MAX_STATE_SIZE // self.coordinates.size, 8, _MAX_MODELS_PER_CHUNK))
        for chunk in split_range(len(tree_order), chunk_size):
            models = tree_order[chunk]
            subtree = self._compute_subtree_residuals(varying.take(models, axis=1))
            is_redundant = np.zeros((len(self.included), len(models)), bool)
            is_redundant[self.block_order[: self.common_block_count]] = self.common_residuals.is_redundant
            is_redundant[self.block_order[self.common_block_count :]] = subtree.is_redundant
            yield (
                models,
                Residuals(subtree.state, subtree.rank + self.common_residuals.rank, is_redundant, subtree.span),
            )

    def _compute_subtree_residuals(self, included: Bools) -> Residuals:
        """Return the residuals of adjacent models, sweeping their common prefix once to reduce the dimension."""
        widths = self.widths[self.common_block_count :]
        prefix_length = int(np.cumprod(included.all(axis=1) | ~included.any(axis=1)).sum())
        prefix_width = sum(widths[:prefix_length])
        if included.shape[1] < _MIN_MODELS_FOR_SUBSPACE or len(self.coordinates) - prefix_width > len(self.basis) - 2:
            return compute_subset_residuals(self.coordinates, self.column_tolerances, widths, included)
        prefix = compute_subset_residuals(
            self.coordinates, self.column_tolerances, widths[:prefix_length], included[:prefix_length, :1]
        )
        span, coordinates = orthonormalize_columns(prefix.state[:, :, 0].copy())
        suffix = compute_subset_residuals(
            coordinates, self.column_tolerances[prefix_width:], widths[prefix_length:], included[prefix_length:]
        )
        is_redundant = np.vstack([prefix.is_redundant.repeat(included.shape[1], axis=1), suffix.is_redundant])
        return Residuals(span.T @ suffix.state, prefix.rank + suffix.rank, is_redundant, span)


def orthonormalize_columns(columns: Floats) -> tuple[Floats, Floats]:
    """Return an orthonormal basis, of shape (m, rows), and the coordinates of `columns`, which is overwritten."""
    # scipy.linalg.qr holds the GIL, which blocks other threads, and numpy.linalg.qr copies the columns twice.
    dimension, workspace_size = min(columns.shape), 64 * len(columns)
    packed, reflector_scales, _, _ = lapack.dgeqrf(columns.T, workspace_size, overwrite_a=True)
    coordinates = np.triu(packed[:dimension]).T
    return lapack.dorgqr(packed[:, :dimension], reflector_scales, workspace_size, overwrite_a=True)[0].T, coordinates
