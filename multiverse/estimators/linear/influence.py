"""The influence values of linear models, held as coordinates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from multiverse.core.arrays import Floats, Ints, split_range
from multiverse.core.row_masks import RowMasks
from multiverse.numerics.moments import compute_pair_coefficients, compute_pair_products, take_rows
from multiverse.numerics.sandwich import CACHED_VALUES, RowIndexer
from multiverse.numerics.subsets import dot_by_model
from multiverse.numerics.within_masks import WithinMasks

_ROWS_PER_CHUNK = 4_096
_FITS_PER_CHUNK = 4_096


@dataclass(frozen=True)
class LinearInfluence:
    """The influence values (a·basis)(e·basis) of F models, with `a` and `e` of shape (m, F), and 0 outside `masks`."""

    basis: Floats
    a: Floats
    e: Floats
    masks: RowMasks | None = None

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        mask_bytes = self.masks.cells.nbytes + self.masks.is_kept.nbytes if self.masks else 0
        return self.basis.nbytes + self.a.nbytes + self.e.nbytes + mask_bytes

    def select_fits(self, fits: Ints) -> Self:
        """Return the influence values of `fits`."""
        masks = self.masks.select_fits(fits) if self.masks else None
        return replace(self, a=self.a.take(fits, axis=1), e=self.e.take(fits, axis=1), masks=masks)

    def compute_sums(self, coefficients: Floats) -> Floats:
        """Return the sums of influence values. With many fits, each is a quadratic form in the rows of the basis."""
        fits = np.flatnonzero(coefficients.any(axis=0))
        selected = self if len(fits) == self.a.shape[1] else self.select_fits(fits)
        return selected._sum_values(coefficients.take(fits, axis=1))

    def _sum_values(self, coefficients: Floats) -> Floats:
        dimension, row_count = self.basis.shape
        sums, remaining_rows = np.zeros((len(coefficients), row_count)), None
        if isinstance(self.masks, WithinMasks):
            for fits, (weights, residuals) in self.masks.iterate_columns(self.basis, np.array([self.a, self.e])):
                sums += coefficients[:, fits] @ (weights * residuals)
            return sums
        if 2 * self.a.shape[1] > len(coefficients) * dimension:
            for total, row in zip(sums, coefficients, strict=True):
                form = (self.a * row) @ self.e.T
                for rows in split_range(row_count, _ROWS_PER_CHUNK):
                    total[rows] = dot_by_model(form @ self.basis[:, rows], self.basis[:, rows])
            remaining_rows = self._list_varying_rows()
        for indexer, values in self._iterate_values(remaining_rows):
            sums[:, indexer] = coefficients @ values
        return sums

    def compute_products(self, get_vectors: Callable[[RowIndexer], Floats]) -> Floats:
        """Return the inner products of the influence values with J vectors, of shape (J, F)."""
        (dimension, row_count), fit_count = self.basis.shape, self.a.shape[1]
        products, remaining_rows = np.zeros((len(get_vectors(slice(0))), fit_count)), None
        if isinstance(self.masks, WithinMasks):
            vectors = get_vectors(slice(None))
            for fits, (weights, residuals) in self.masks.iterate_columns(self.basis, np.array([self.a, self.e])):
                products[:, fits] = vectors @ (weights * residuals).T
            return products
        if 2 * fit_count > dimension**2:
            remaining_rows, pair_sums = self._list_varying_rows(), 0.0
            for rows in split_range(row_count, 512):
                q = self.basis[:, rows] * ~self.masks.is_varying[rows] if self.masks else self.basis[:, rows]
                pair_sums += get_vectors(rows) @ compute_pair_products(q).T
            for fits in split_range(fit_count, _FITS_PER_CHUNK):
                products[:, fits] = pair_sums @ compute_pair_coefficients(self.a[None, :, fits], self.e[:, fits])[0]
        for indexer, values in self._iterate_values(remaining_rows):
            products += get_vectors(indexer) @ values.T
        return products

    def _list_varying_rows(self) -> Ints:
        return np.flatnonzero(self.masks.is_varying) if self.masks else np.empty(0, np.intp)

    def _iterate_values(self, rows: Ints | None) -> Iterator[tuple[RowIndexer, Floats]]:
        """Yield chunks of `rows`, or of all rows, with their influence values, of shape (F, chunk)."""
        row_count = self.basis.shape[1] if rows is None else len(rows)
        fit_count, coordinates = self.a.shape[1], np.concatenate([self.a.T, self.e.T])
        for chunk in split_range(row_count, max(CACHED_VALUES // (2 * fit_count + 8), 128)):
            indexer = chunk if rows is None else rows[chunk]
            q = take_rows(self.basis, indexer)
            factors = coordinates @ q
            values = np.multiply(factors[:fit_count], factors[fit_count:], out=factors[:fit_count])
            if self.masks and self.masks.drops_rows:
                values *= self.masks.expand_rows(indexer)
            yield indexer, values
