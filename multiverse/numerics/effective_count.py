"""The rule by which `robust` and `cluster` choose their formula, which reads the design and never the outcome.

For an estimate a·y, let s_g be the sum of a_i² over unit g. The effective count of units is (Σ s_g)² / Σ s_g².
"""

from functools import cached_property

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, is_nested
from multiverse.core.design import Design
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.core.settings import ColumnRole
from multiverse.numerics.absorption import Absorber
from multiverse.numerics.linear_covariance import CovarianceCache
from multiverse.numerics.moments import Meat, build_meat, sum_masked_products
from multiverse.numerics.sandwich import build_partition, count_rows, get_partition_codes
from multiverse.numerics.subsets import Residuals, dot_by_model
from multiverse.numerics.within_masks import WithinMasks, sum_by_partition

MIN_EFFECTIVE_COUNT = 100 * (1 - 1e-9)
"""Just under 100, so that rounding does not decide for 100 equal clusters."""
MAX_CLUSTER_LEVEL_SHARE = 0.04
"""Regressors that are constant within clusters, over the clusters. cr1's variance is too small by about this share."""


def has_few_units(design: Design, spec: CovarianceSpec) -> bool:
    """Return whether there are too few rows or clusters for any model of `design` to reach the effective count."""
    return any(build_partition(design, name).group_count < MIN_EFFECTIVE_COUNT for name in spec.partitions)


def needs_correction(design: Design, spec: CovarianceSpec, a: Floats) -> bool:
    """Return whether the estimate `a`·y, of the one model of `design`, needs the small-sample formula."""
    if not spec.is_adaptive:
        return spec.is_correctable
    for partition in spec.partitions:
        codes = get_partition_codes(design, partition)
        squares = a**2 if codes is None else np.bincount(codes, a**2)
        if squares.sum() ** 2 < MIN_EFFECTIVE_COUNT * (squares @ squares):
            return True
        if (
            codes is not None
            and _has_many_cluster_level_regressors(design, codes, np.ones((len(design.covariates), 1), bool))[0]
        ):
            return True
    return False


class FormulaSelector:
    """The rule for a batch of linear models, whose estimates `a` are coordinates of shape (m, F)."""

    def __init__(self, covariance_cache: CovarianceCache, included: Bools) -> None:
        self.covariance_cache, self.design, self.included = covariance_cache, covariance_cache.design, included
        self.basis = covariance_cache.reduction.basis
        self.row_variances = _get_row_variances(self.design)
        self.scaled_basis = self.basis if self.row_variances is None else self.basis * np.sqrt(self.row_variances)
        self._meats: dict[str, Meat] = {}
        self._bounds: dict[tuple[str, int], float] = {}
        self._has_many_regressors: dict[str, Bools] = {}

    def compute_design_variance(self, models: Ints, a: Floats, residuals: Residuals) -> Floats:
        """Return the variance of each estimate, in scaled units, if the outcome's errors had variance 1."""
        if self.design.weights is None:
            return dot_by_model(a, a)
        if isinstance(masks := residuals.masks, WithinMasks):
            chunks = masks.iterate_columns(self.basis, residuals.convert_coordinates(a[None]))
            return np.concatenate([columns[0] ** 2 @ self.design.weights for _, columns in chunks])
        return self._compute_forms(self._weighted_grams, models, residuals.convert_coordinates(a))

    def find_corrected(self, spec: CovarianceSpec, models: Ints, a: Floats, residuals: Residuals) -> Bools:
        """Return which of `models` take the small-sample formula under `spec`."""
        if not spec.is_adaptive or has_few_units(self.design, spec):
            return np.full(len(models), spec.is_correctable)
        is_corrected = np.zeros(len(models), bool)
        for partition in spec.partitions:
            is_corrected |= self._has_low_count(partition, models, a, residuals)
            if partition:
                if partition not in self._has_many_regressors:
                    codes = self.design.clusters[partition]
                    self._has_many_regressors[partition] = _has_many_cluster_level_regressors(
                        self.design, codes, self.included
                    )
                is_corrected |= self._has_many_regressors[partition][models]
        return is_corrected

    @cached_property
    def _weighted_grams(self) -> Floats:
        assert self.design.weights is not None
        return self._compute_grams(self.basis * np.sqrt(self.design.weights))

    @cached_property
    def _scaled_grams(self) -> Floats:
        return self._compute_grams(self.scaled_basis)

    def _compute_grams(self, basis: Floats) -> Floats:
        return sum_masked_products(basis, masks) if (masks := self.design.masks) else np.asarray(basis @ basis.T)

    def _compute_forms(self, grams: Floats, models: Ints, a: Floats) -> Floats:
        masks = self.design.masks
        return dot_by_model(np.matvec(grams[masks.sample_indices[models]], a.T).T if masks else grams @ a, a)

    def _has_low_count(self, partition: str, models: Ints, own_a: Floats, residuals: Residuals) -> Bools:
        a = residuals.convert_coordinates(own_a)
        if isinstance(masks := residuals.masks, WithinMasks):
            groups, variances = (
                build_partition(self.design, partition),
                1 if self.row_variances is None else self.row_variances,
            )
            chunks = (
                sum_by_partition(columns[0] ** 2 * variances, groups)
                for _, columns in masks.iterate_columns(self.basis, a[None])
            )
            return np.concatenate(
                [sums.sum(axis=1) ** 2 < MIN_EFFECTIVE_COUNT * np.vecdot(sums, sums) for sums in chunks]
            )
        squared_norms = dot_by_model(a, a)
        if self.row_variances is not None:
            totals = self._compute_forms(self._scaled_grams, models, a)
        else:
            totals = squared_norms if a is own_a else dot_by_model(own_a, own_a)
        # The last coordinate is usually the outcome's alone, and its outliers would loosen the bound.
        dimension = len(a) if a[-1].any() else len(a) - 1
        if (partition, dimension) not in self._bounds:
            leverage = np.einsum("mi,mi->i", self.scaled_basis[:dimension], self.scaled_basis[:dimension])
            codes = get_partition_codes(self.design, partition)
            self._bounds[partition, dimension] = float(
                (leverage if codes is None else np.bincount(codes, leverage)).max()
            )
        if (totals >= MIN_EFFECTIVE_COUNT * self._bounds[partition, dimension] * squared_norms).all():
            return np.zeros(len(totals), bool)
        meat = self._get_scaled_meat(partition)
        if (totals**2 >= MIN_EFFECTIVE_COUNT * meat.max_fourth_moment * squared_norms**2).all():
            return np.zeros(len(totals), bool)
        return np.asarray(totals**2 < MIN_EFFECTIVE_COUNT * meat(a[None], a, residuals.span, residuals.masks)[0, 0])

    def _get_scaled_meat(self, partition: str) -> Meat:
        if self.row_variances is None:
            return self.covariance_cache.get_meat(partition)
        if partition not in self._meats:
            groups = build_partition(self.design, partition)
            self._meats[partition] = build_meat(self.scaled_basis, groups, self.included.shape[1], self.design.masks)
        return self._meats[partition]


def _get_row_variances(design: Design) -> Floats | None:
    """Return the relative variance of each weighted row: its weight, times its exposure in a count model."""
    variances, offset = design.weights, design.settings.get_columns(ColumnRole.OFFSET)
    if offset is not None and any(spec.role is ColumnRole.EXPOSURE for spec in design.settings.get_specs().values()):
        variances = np.exp(offset - offset.max()) * (1.0 if variances is None else variances)
    return None if variances is None else np.asarray(variances / variances.mean())


def _has_many_cluster_level_regressors(design: Design, cluster: Ints, included: Bools) -> Bools:
    """Count each column by the share of its variance, beyond chance, that lies between clusters."""
    masks = design.masks

    def sum_by_cluster(values: Floats | None) -> Floats:
        return np.asarray(masks.sum_by_group(values, cluster) if masks else np.bincount(cluster, values)[None], float)

    sizes, row_count = sum_by_cluster(None), count_rows(design, masks)
    cluster_count = np.count_nonzero(sizes, axis=1)
    limit, chance = MAX_CLUSTER_LEVEL_SHARE * cluster_count, cluster_count / row_count
    if (chance == 1).all() or any(is_nested(codes, cluster) for codes in design.fixed_effects):
        return np.zeros(included.shape[1], bool)
    coarser_effects = [codes for codes in design.fixed_effects if is_nested(cluster, codes)]
    effect_count = Absorber(coarser_effects, None, design.row_count).rank - 1
    if effect_count + sum(map(len, design.covariates)) <= limit.min():
        return np.zeros(included.shape[1], bool)
    inverse_sizes = np.divide(1, sizes, out=np.zeros(sizes.shape), where=sizes > 0)

    def compute_between_share(column: Floats) -> Floats:
        centered = column - column.mean()
        sums = sum_by_cluster(centered)
        squares = masks.sum_values(centered**2) if masks else centered @ centered
        from_mean = sums.sum(axis=1) ** 2 / row_count
        share = (np.vecdot(sums**2, inverse_sizes) - from_mean) / np.maximum(squares - from_mean, np.finfo(float).tiny)
        return np.asarray((share - chance).clip(min=0) / (1 - chance))

    counts = np.zeros(included.shape[1])
    for block, is_included in zip(design.covariates, included, strict=True):
        counts += is_included * sum(map(compute_between_share, block))
    return np.asarray((effect_count + counts > limit + 1e-6) & (chance < 1))
