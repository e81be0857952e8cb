"""Sums of squared influence values for many models at once.

A model's influence value in row i is (q·a)(q·e), where q is row i of the basis. That is linear in the products of
pairs of q's entries, so one pass over the rows serves every model.
"""

from functools import cached_property

import numpy as np

from multiverse.core.arrays import Floats, Ints, renumber_codes, split_range
from multiverse.core.row_masks import RowMasks
from multiverse.numerics.sandwich import ZERO_VARIANCE_TOLERANCE, Partition, RowIndexer
from multiverse.numerics.subsets import dot_by_model
from multiverse.numerics.within_masks import WithinMasks, WithinMeat

_MAX_PAIRS = 4_000
_MAX_BOUNDED_PAIRS = 300
_CANCELLATION_TOLERANCE = 1e-7
"""A quadratic form below this fraction of its terms' magnitude is inaccurate through cancellation."""
_ELEMENTWISE_COST = 30
"""The cost of one elementwise operation, relative to one operation in a matrix product."""
_MODELS_PER_CHUNK = 128


def compute_pair_products(q: Floats) -> Floats:
    """Return q_i q_j for i ≤ j, with the squares halved; the first axis of `q` indexes the m coordinates."""
    m = len(q)
    products = np.empty((m * (m + 1) // 2, *q.shape[1:]), q.dtype)
    start = 0
    for i in range(m):
        np.multiply(q[i], q[i:], out=products[start : start + m - i])
        products[start] *= 0.5
        start += m - i
    return products


def compute_pair_coefficients(a: Floats, e: Floats) -> Floats:
    """Return the coefficients of (q·a)(q·e) on the pair products of q, of shape (L, pairs, F)."""
    m = len(e)
    coefficients = np.empty((len(a), m * (m + 1) // 2, e.shape[1]))
    start = 0
    for i in range(m):
        block = np.multiply(a[:, i : i + 1], e[i:], out=coefficients[:, start : start + m - i])
        block += a[:, i:] * e[i]
        start += m - i
    return coefficients


def _build_pair_transform(span: Floats) -> Floats:
    """Return the matrix that maps pair coefficients from the coordinates of `span` to those of the full basis."""
    first, second = np.triu_indices(len(span))
    return np.asarray(compute_pair_coefficients(span[first].T[None], span[second].T)[0] / (1 + (first == second)))


def take_rows(basis: Floats, rows: RowIndexer) -> Floats:
    """Return the observations `rows` of `basis`, which has shape (m, rows)."""
    return basis[:, rows] if isinstance(rows, slice) else basis.take(rows, axis=1)


def unpack_pairs(pair_sums: Floats, dimension: int) -> Floats:
    """Return the symmetric matrices whose pair products sum to `pair_sums`, of shape (..., pairs)."""
    upper = np.zeros((*pair_sums.shape[:-1], dimension, dimension))
    upper[..., *np.triu_indices(dimension)] = pair_sums
    return upper + upper.mT


def sum_masked_products(basis: Floats, masks: RowMasks) -> Floats:
    """Return the Gram matrix of `basis` on each sample of `masks`, with shape (samples, m, m)."""
    common, varying = basis.compress(~masks.is_varying, axis=1), basis.compress(masks.is_varying, axis=1)
    pair_sums = np.zeros((len(masks.is_kept), len(basis) * (len(basis) + 1) // 2))
    if varying.size:
        cells, codes = np.unique(masks.cells[masks.is_varying], return_inverse=True)
        order = np.argsort(codes, kind="stable")
        ordered, start = varying.take(order, axis=1), 0
        for sums in Partition(codes[order], len(codes)).iterate_sums(
            lambda rows: compute_pair_products(take_rows(ordered, rows)), pair_sums.shape[1]
        ):
            pair_sums += masks.is_kept.take(cells[start : start + sums.shape[1]], axis=1).astype(float) @ sums.T
            start += sums.shape[1]
    grams: Floats = common @ common.T + unpack_pairs(pair_sums, len(basis))
    return grams - masks.sum_between_products(basis) if isinstance(masks, WithinMasks) else grams


class SandwichMeat:
    """The sandwich meat for one partition of the rows, by the cheapest algorithm for `model_count` models."""

    def __init__(self, basis: Floats, partition: Partition, model_count: int) -> None:
        self.basis = basis
        self.partition = partition
        m, row_count = basis.shape
        pair_count = m * (m + 1) // 2
        squaring_cost = partition.group_count * pair_count**2 if partition.group_count > pair_count else 0
        moments_cost = (
            row_count * pair_count * _ELEMENTWISE_COST
            + squaring_cost
            + model_count * pair_count * (2 * min(partition.group_count, pair_count) + 4 * _ELEMENTWISE_COST)
        )
        self.sums = self.moments = None
        if pair_count <= _MAX_PAIRS and moments_cost < model_count * row_count * (4 * m + 2 * _ELEMENTWISE_COST):
            sums = partition.iterate_sums(lambda rows: compute_pair_products(take_rows(basis, rows)), pair_count)
            if partition.group_count <= pair_count:
                self.sums = np.hstack(list(sums)).T
            else:
                self.moments = np.asarray(sum(chunk @ chunk.T for chunk in sums))

    @cached_property
    def max_fourth_moment(self) -> float:
        """An upper bound on the sum over groups of (Σ (q·a)²)², for any unit vector a; infinite if it is costly."""
        if self.moments is None or len(self.moments) > _MAX_BOUNDED_PAIRS:
            return np.inf
        first, second = np.triu_indices(len(self.basis))
        scale = np.where(first == second, 2, np.sqrt(2))
        return float(np.linalg.eigvalsh(self.moments * scale * scale[:, None])[-1])

    def __call__(self, a: Floats, e: Floats, span: Floats | None = None, masks: RowMasks | None = None) -> Floats:
        """Return the sums of products of influence values, of shape (L, L, F), for `a` (L, m, F) and `e` (m, F).

        `span`, orthonormal rows whose span contains `a` and `e`, reduces the cost. `masks` gives each model's rows.
        """
        reference_scale = np.einsum("lmf,lmf->lf", a, a) * dot_by_model(e, e)
        projected = (a, e) if span is None else (span @ a, span @ e)
        if masks:
            meat = self._compute_from_rows(a, e, masks)
        elif self.sums is not None:
            sums = self.sums if span is None else self.sums @ _build_pair_transform(span)
            group_influence = sums @ compute_pair_coefficients(*projected)
            meat = np.einsum("kgf,lgf->klf", group_influence, group_influence)
        elif self.moments is not None:
            moments = (
                self.moments
                if span is None
                else (transform := _build_pair_transform(span)).T @ self.moments @ transform
            )
            coefficients = compute_pair_coefficients(*projected)
            meat = np.einsum("kpf,lpf->klf", moments @ coefficients, coefficients)
            is_inaccurate = (
                np.einsum("llf->lf", meat) < _CANCELLATION_TOLERANCE * self.moments.diagonal().max() * reference_scale
            ).any(axis=0)
            if is_inaccurate.any():
                meat[..., is_inaccurate] = self._compute_from_rows(a[..., is_inaccurate], e[:, is_inaccurate])
        else:
            meat = self._compute_from_rows(a, e)
        is_zero = np.einsum("llf->lf", meat) < ZERO_VARIANCE_TOLERANCE * reference_scale / self.partition.row_count
        return np.asarray(meat * ~(is_zero[:, None] | is_zero))

    def _compute_from_rows(self, a: Floats, e: Floats, masks: RowMasks | None = None) -> Floats:
        chunks = split_range(e.shape[1], _MODELS_PER_CHUNK)
        return np.concatenate(
            [
                self._compute_chunk_from_rows(
                    a[..., chunk].transpose(2, 0, 1).copy(), e[:, chunk].T, masks and masks.select_fits(chunk)
                )
                for chunk in chunks
            ]
        ).T

    def _compute_chunk_from_rows(self, a: Floats, e: Floats, masks: RowMasks | None) -> Floats:
        model_count, coefficient_count, m = a.shape

        def compute_influence(rows: RowIndexer) -> Floats:
            q = take_rows(self.basis, rows)
            values: Floats = (a.reshape(-1, m) @ q).reshape(model_count, coefficient_count, -1)
            residuals = e @ q
            if masks:
                residuals *= masks.expand_rows(rows)
            values *= residuals[:, None]
            return values

        return np.asarray(
            sum(
                np.vecdot(sums[:, :, None], sums[:, None])
                for sums in self.partition.iterate_sums(compute_influence, model_count * coefficient_count)
            )
        )


class MaskedMeat:
    """The sandwich meat of a stack. Only the groups in which some fit drops a row are summed row by row."""

    max_fourth_moment = np.inf

    def __init__(self, basis: Floats, partition: Partition, masks: RowMasks) -> None:
        codes, is_varying = partition.codes, masks.is_varying
        if codes is not None:
            is_varying = (np.bincount(codes, is_varying) > 0)[codes]

        def build_part(rows: Ints, model_count: int) -> SandwichMeat | None:
            groups = Partition(None if codes is None or not len(rows) else renumber_codes(codes[rows]), len(rows))
            return SandwichMeat(basis.take(rows, axis=1), groups, model_count) if len(rows) else None

        varying_rows = np.flatnonzero(is_varying)
        self.varying_rows = (
            varying_rows if codes is None else varying_rows[np.argsort(codes[varying_rows], stable=True)]
        )
        self.common = build_part(np.flatnonzero(~is_varying), len(masks.sample_indices))
        self.varying = build_part(self.varying_rows, 0)

    def __call__(self, a: Floats, e: Floats, span: Floats | None = None, masks: RowMasks | None = None) -> Floats:
        """Return what `SandwichMeat` does, for the fits of the stack that have `masks`."""
        assert masks is not None
        common = self.common(a, e) if self.common else 0
        return np.asarray(
            common + (self.varying(a, e, None, masks.take_rows(self.varying_rows)) if self.varying else 0)
        )


type Meat = SandwichMeat | MaskedMeat | WithinMeat


def build_meat(basis: Floats, partition: Partition, model_count: int, masks: RowMasks | None) -> Meat:
    """Return the sandwich meat of `model_count` models, which have `masks` if they are a stack."""
    if isinstance(masks, WithinMasks):
        return WithinMeat(basis, partition)
    return MaskedMeat(basis, partition, masks) if masks else SandwichMeat(basis, partition, model_count)
