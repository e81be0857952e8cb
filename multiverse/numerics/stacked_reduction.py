"""Reduction of a stack's columns to coordinates in each fit's own orthonormal basis."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, factorize_columns, is_nested, split_range
from multiverse.core.design import Design
from multiverse.core.row_masks import RowMasks
from multiverse.numerics.absorption import Absorber
from multiverse.numerics.moments import sum_masked_products
from multiverse.numerics.reduction import orthonormalize_columns, raise_reported_tolerance, scale_columns
from multiverse.numerics.subsamples import Subsamples, factorize_grams
from multiverse.numerics.subsets import Residuals, compute_subset_residuals
from multiverse.numerics.within_masks import WithinMasks

MAX_DUMMY_LEVELS = 64
_MAX_STATE_SIZE = 1 << 18


def attach_within_masks(design: Design) -> Design:
    """Return `design`, with `WithinMasks` if it is a stack with too many fixed-effect levels for dummies."""
    stack, level_counts = design.stack, [int(codes.max()) + 1 for codes in design.fixed_effects]
    if stack is None or sum(level_counts) <= MAX_DUMMY_LEVELS:
        return design
    groups, masks = design.fixed_effects[level_counts.index(max(level_counts))], stack.masks
    root_weights = np.ones(design.row_count) if design.weights is None else np.sqrt(design.weights)
    within_masks = WithinMasks(masks.cells, masks.is_kept, masks.sample_indices, groups, root_weights)
    return replace(design, stack=replace(stack, masks=within_masks))


class StackedReduction:
    """The counterpart of `ColumnReduction` for a design with a `stack`, in whose basis the fixed effects come first."""

    def __init__(
        self,
        design: Design,
        blocks: Sequence[Floats],
        included: Bools,
        targets: Floats,
        needs_projections: bool,
        keeps_intercept: bool,
    ) -> None:
        stack = design.stack
        assert stack is not None
        self.masks, self.included, self.needs_projections = stack.masks, included, needs_projections
        self.used_blocks: list[int] = np.flatnonzero(included.any(axis=1)).tolist()
        self.widths = [len(blocks[index]) for index in self.used_blocks]
        self.absorber = Absorber(design.fixed_effects, design.weights, design.row_count)
        shared_blocks = [*(blocks[index] for index in self.used_blocks), targets[:-2]]
        scaled = scale_columns(replace(design, fixed_effects=()), [*shared_blocks, stack.reported, stack.outcomes])
        root_weights = np.ones(design.row_count) if design.weights is None else np.sqrt(design.weights)
        sample_norms = _compute_centered_norms(scaled.columns, root_weights, stack.masks)
        scales, tolerances, mixing = scaled.scales, scaled.tolerances, None
        if stack.outcome_weights is not None:
            # A composite is appended to the columns, in the data's units, as its coordinates alone.
            items = slice(len(scales) - len(stack.outcomes), None)
            mixing = stack.outcome_weights * scales[items]
            composite_norms = _compute_composite_norms(scaled.columns[items], mixing, root_weights, stack.masks)
            sample_norms = np.hstack([sample_norms, composite_norms])
            scales, tolerances = (
                np.append(scales, np.ones(len(mixing))),
                np.append(tolerances, np.full(len(mixing), tolerances[items].max())),
            )
        if isinstance(stack.masks, WithinMasks):
            effects = self.absorber.secondary_basis
            demeaned = scaled.columns / root_weights
            Absorber([stack.masks.groups], design.weights, design.row_count).absorb_columns(demeaned)
            np.multiply(demeaned, root_weights, out=scaled.columns)
        else:
            effects = self.absorber.build_basis()
        self.level_count, self.first_coordinate = len(effects), 0 if keeps_intercept else len(effects)
        self.basis, coordinates = orthonormalize_columns(np.vstack([effects, scaled.columns]))
        factors, self.inverses, is_singular = factorize_grams(sum_masked_products(self.basis, stack.masks))
        self.is_irregular = is_singular[stack.masks.sample_indices] | _find_changed_effects(design, stack.masks)
        """(F,): the fits that need a design of their own."""

        # A root of the subset tree is a sample with a reported column and an outcome.
        keys = np.array([stack.masks.sample_indices, stack.reported_indices, stack.outcome_indices])
        first_fits, self.root_indices = factorize_columns(keys)
        samples, reported, outcomes = keys[:, first_fits]
        shared_count = sum(map(len, shared_blocks))
        column_indices = np.column_stack(
            [
                np.tile(np.arange(shared_count), (len(samples), 1)),
                shared_count + reported,
                shared_count + len(stack.reported) + (0 if mixing is None else len(stack.outcomes)) + outcomes,
            ]
        )
        if mixing is not None:
            coordinates = np.vstack([coordinates, mixing @ coordinates[-len(stack.outcomes) :]])
        roots = coordinates[len(effects) :][column_indices] @ factors[samples]
        if design.covariate_derivatives:
            # The covariates were recoded about the mean derivative in all rows, and each sample has its own.
            derivatives = np.vstack(
                [design.covariate_derivatives[index] for index in self.used_blocks] or [targets[:0]]
            )
            for index in np.flatnonzero(derivatives.any(axis=1) & (scaled.scales[: len(derivatives)] > 0)):
                weights, masks = root_weights**2, stack.masks
                shifts = masks.sum_values(derivatives[index] * weights) / masks.sum_values(weights)
                shifts = (shifts[first_fits] - np.average(derivatives[index], weights=weights)) * scaled.scales[
                    shared_count
                ]
                roots[:, index] -= shifts[:, None] / scaled.scales[index] * roots[:, -2]
        norms = sample_norms[samples[:, None], column_indices]
        roots *= np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)[..., None]
        roots[..., : len(effects)] = 0
        self.roots = np.ascontiguousarray(roots[..., self.first_coordinate :].transpose(1, 2, 0))
        self.column_tolerances = tolerances[column_indices].max(axis=0)
        self.tolerances = raise_reported_tolerance(self.column_tolerances[-len(targets) :], stack.reported)
        self.scales = (scales[column_indices] * norms).T[-2:, self.root_indices]
        self.lengths = np.linalg.norm(self.roots[-2:], axis=1)[:, self.root_indices]
        self.cross_products = np.vecdot(roots[:, -2], roots[:, -1])[self.root_indices]

    def iterate_residuals(self) -> Iterator[tuple[Ints, Residuals]]:
        """Yield fit indices and their residuals, in chunks."""
        dimension = self.roots.shape[1]
        order = np.argsort(self.root_indices, kind="stable")
        for chunk in split_range(len(order), max(_MAX_STATE_SIZE // dimension**2, 64)):
            models = order[chunk]
            roots, root_indices = np.unique(self.root_indices[models], return_inverse=True)
            state = self.roots.take(roots, axis=2)
            if self.needs_projections:
                state = np.vstack([state, np.eye(dimension)[:, :, None].repeat(len(roots), axis=2)])
            included = self.included[self.used_blocks].take(models, axis=1)
            residuals = compute_subset_residuals(state, self.column_tolerances, self.widths, included, root_indices)
            is_redundant = np.zeros((len(self.included), len(models)), bool)
            is_redundant[self.used_blocks] = residuals.is_redundant
            inverses = self.inverses[self.masks.sample_indices[models]]
            subsamples = Subsamples(
                self.masks.select_fits(models), inverses[:, self.first_coordinate :], inverses[:, : self.level_count]
            )
            yield models, Residuals(residuals.state, residuals.rank, is_redundant, subsamples=subsamples)


def _compute_centered_norms(columns: Floats, root_weights: Floats, masks: RowMasks) -> Floats:
    """Return the norms of `columns` about their means in each sample, with shape (samples, columns)."""
    if not masks.drops_rows:
        return np.tile(columns.any(axis=1), (len(masks.is_kept), 1)).astype(float)
    cell_sums = (
        np.bincount(masks.cells, values, masks.is_kept.shape[1])
        for values in (root_weights**2, *(columns * root_weights), *columns**2)
    )
    totals, sums, squares = np.split(
        masks.is_kept.astype(float) @ np.column_stack(list(cell_sums)), [1, len(columns) + 1], axis=1
    )
    return np.asarray(np.sqrt((squares - sums**2 / totals).clip(min=0)))


def _compute_composite_norms(items: Floats, mixing: Floats, root_weights: Floats, masks: RowMasks) -> Floats:
    """Return the centred norms of `mixing` times `items` in each sample, with 0 where the items cancel."""
    grams = sum_masked_products(
        np.vstack([root_weights, items]), RowMasks(masks.cells, masks.is_kept, masks.sample_indices)
    )
    centered = grams[:, 1:, 1:] - grams[:, 1:, :1] * grams[:, :1, 1:] / grams[:, :1, :1]
    squares = np.vecdot(mixing @ centered, mixing)
    return np.asarray(np.sqrt(np.where(squares > 1e-6 * np.vecdot(mixing, mixing), squares, 0)))


def _find_changed_effects(design: Design, masks: RowMasks) -> Bools:
    """Return which fits have a singleton, or a fixed effect that is nested in the clusters only in their rows."""
    is_changed = np.zeros(len(masks.sample_indices), bool)
    for codes in design.fixed_effects:
        sizes = masks.sum_by_group(None, codes)
        is_changed |= (sizes == 1).any(axis=1)
        for cluster in design.clusters.values():
            if not is_nested(codes, cluster):
                is_changed |= masks.count_groups(factorize_columns(np.array([codes, cluster]))[1]) <= np.count_nonzero(
                    sizes, axis=1
                )
    return is_changed
