"""The rows that each fit of a stack uses."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
lazy from scipy import sparse

from multiverse.core.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class RowMasks:
    """The samples of F fits. A cell is a set of rows that every sample keeps or drops whole."""

    cells: Ints
    """(rows,)"""
    is_kept: Bools
    """(samples, cells)"""
    sample_indices: Ints
    """(F,)"""

    def select_fits(self, fits: Ints | slice) -> Self:
        """Return the masks of `fits`, without the samples that none of them uses."""
        if len(self.is_kept) == 1:
            return replace(self, sample_indices=self.sample_indices[fits])
        samples, sample_indices = np.unique(self.sample_indices[fits], return_inverse=True)
        return replace(self, is_kept=self.is_kept[samples], sample_indices=sample_indices)

    def take_rows(self, rows: Ints) -> Self:
        """Return the masks on `rows`, which may repeat."""
        return replace(self, cells=self.cells[rows])

    def expand_rows(self, rows: Ints | slice = slice(None), fits: Ints | slice = slice(None)) -> Bools:
        """Return whether each of `fits` uses each of `rows`, with shape (fits, rows)."""
        return self.is_kept[self.sample_indices[fits]].take(self.cells[rows], axis=1)

    @cached_property
    def drops_rows(self) -> bool:
        """Whether any fit lacks a row."""
        return not self.is_kept.all()

    @cached_property
    def is_varying(self) -> Bools:
        """(rows,): whether any fit drops the row."""
        return np.asarray(~self.is_kept.all(axis=0))[self.cells]

    @cached_property
    def row_counts(self) -> Ints:
        """(F,)"""
        cell_sizes = np.bincount(self.cells, minlength=self.is_kept.shape[1])
        return np.asarray((self.is_kept @ cell_sizes)[self.sample_indices])

    def sum_by_group(self, values: Floats | None, codes: Ints) -> Floats:
        """Return each fit's sums of `values`, or its row counts, in the groups `codes`, with shape (F, groups)."""
        shape = int(codes.max()) + 1, self.is_kept.shape[1]
        weights = np.ones(len(codes)) if values is None else values
        if shape[0] * shape[1] <= 4 * len(codes):
            sums = np.bincount(codes * shape[1] + self.cells, weights, shape[0] * shape[1]).reshape(shape)
        else:
            sums = sparse.csr_array((weights, (codes, self.cells)), shape)
        return np.asarray(sums @ self.is_kept.T.astype(float, order="C")).T[self.sample_indices]

    def sum_values(self, values: Floats) -> Floats:
        """Return each fit's sum of `values`."""
        return self.sum_by_group(values, np.zeros(len(values), np.intp))[:, 0]

    def count_groups(self, codes: Ints) -> Ints:
        """Return how many of the groups `codes` each fit has."""
        return np.asarray(np.count_nonzero(self.sum_by_group(None, codes), axis=1))
