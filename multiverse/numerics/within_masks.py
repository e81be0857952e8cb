"""The samples of a stack whose largest fixed effect is too large for dummies, and is removed from each by demeaning."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from multiverse.core.arrays import Floats, Ints, renumber_codes, split_range
from multiverse.core.row_masks import RowMasks
from multiverse.numerics.sandwich import CACHED_VALUES, ZERO_VARIANCE_TOLERANCE, Partition

_MAX_GROUP_SUMS = 1 << 21


@dataclass(frozen=True)
class WithinMasks(RowMasks):
    """Masks under which a column, which is multiplied by `root_weights`, also loses its mean in each of `groups`."""

    groups: Ints
    root_weights: Floats

    def take_rows(self, rows: Ints) -> Self:
        """Return the masks on `rows`, which must hold whole groups."""
        groups, root_weights = renumber_codes(self.groups[rows]), self.root_weights[rows]
        return replace(self, cells=self.cells[rows], groups=groups, root_weights=root_weights)

    @cached_property
    def absent_counts(self) -> Ints:
        """(F,): how many of the groups each fit lacks."""
        return np.asarray(self.groups.max() + 1 - self.count_groups(self.groups))

    def sum_between_products(self, basis: Floats) -> Floats:
        """Return the part of each sample's Gram matrix that the group means explain, with shape (samples, m, m)."""
        by_sample = replace(self, sample_indices=np.arange(len(self.is_kept)))
        products = np.empty((len(self.is_kept), len(basis), len(basis)))
        for samples in split_range(len(products), max(_MAX_GROUP_SUMS // (len(basis) * (self.groups.max() + 1)), 1)):
            masks = by_sample.select_fits(samples)
            sums = np.stack([masks.sum_by_group(row * self.root_weights, self.groups) for row in basis], axis=1)
            products[samples] = sums * masks._invert_group_weights()[:, None] @ sums.mT
        return products

    def iterate_columns(self, basis: Floats, coordinates: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield some fits and their columns, of shape (L, fits, rows), for `coordinates` of shape (L, m, F)."""
        inverse_weights = self._invert_group_weights()
        for fits in split_range(coordinates.shape[2], max(CACHED_VALUES // len(self.groups), 1)):
            multipliers = self.expand_rows(fits=fits) * self.root_weights
            columns = coordinates[..., fits].mT @ basis
            columns *= multipliers > 0
            for block in columns:
                for column, weights, inverse in zip(block, multipliers, inverse_weights[fits], strict=True):
                    column -= (np.bincount(self.groups, column * weights) * inverse).take(self.groups) * weights
            yield fits, columns

    def _invert_group_weights(self) -> Floats:
        totals = self.sum_by_group(self.root_weights**2, self.groups)
        return np.asarray(np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0))


def sum_by_partition(values: Floats, partition: Partition) -> Floats:
    """Return the sums of `values`, of shape (..., rows), in each group."""
    if partition.codes is None:
        return values
    sums = [np.bincount(partition.codes, row) for row in values.reshape(-1, values.shape[-1])]
    return np.reshape(sums, (*values.shape[:-1], -1))


class WithinMeat:
    """The counterpart of `SandwichMeat` for `WithinMasks`."""

    max_fourth_moment = np.inf

    def __init__(self, basis: Floats, partition: Partition) -> None:
        self.basis, self.partition = basis, partition

    def __call__(self, a: Floats, e: Floats, span: Floats | None = None, masks: RowMasks | None = None) -> Floats:
        """Return the sums of products of influence values, of shape (L, L, F)."""
        assert isinstance(masks, WithinMasks)
        meat = np.empty((len(a), len(a), e.shape[1]))
        for fits, columns in masks.iterate_columns(self.basis, np.concatenate([a, e[None]])):
            sums = sum_by_partition(columns[:-1] * columns[-1], self.partition)
            meat[..., fits] = np.vecdot(sums[:, None], sums)
        reference_scale = (a**2).sum(axis=1) * (e**2).sum(axis=0) / self.partition.row_count
        is_zero = np.einsum("llf->lf", meat) < ZERO_VARIANCE_TOLERANCE * reference_scale
        return np.asarray(meat * ~(is_zero[:, None] | is_zero))
