"""Coefficient covariances of linear models, for every `se` option."""

from collections.abc import Sequence

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, is_nested
from multiverse.core.design import Design
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.core.failures import FailureCode, FitError
from multiverse.core.row_masks import RowMasks
from multiverse.numerics.leverage import Cr2Variance, compute_leverage_adjusted_variance
from multiverse.numerics.moments import Meat, build_meat
from multiverse.numerics.reduction import ColumnReduction
from multiverse.numerics.sandwich import build_partition, compute_sandwich_variance, count_clusters, count_rows
from multiverse.numerics.small_sample import LinearCorrection
from multiverse.numerics.stacked_reduction import StackedReduction
from multiverse.numerics.subsets import Residuals, dot_by_model
from multiverse.numerics.within_masks import WithinMasks


def needs_leverage(covariance_specs: Sequence[CovarianceSpec]) -> bool:
    """Return whether any of `covariance_specs` adjusts for leverage."""
    return any(covariance_spec.kind in ("hc2", "hc3", "cr2") for covariance_spec in covariance_specs)


class CovarianceCache:
    """The intermediate results that the covariances of one design's models share."""

    def __init__(self, design: Design, reduction: ColumnReduction | StackedReduction, model_count: int) -> None:
        self.design = design
        self.reduction = reduction
        self.model_count = model_count
        self.meats: dict[str, Meat] = {}
        self.cr2_variances: dict[str, Cr2Variance] = {}
        self.correction = LinearCorrection(design, reduction.basis, reduction.absorber)
        self.absorbed_counts: dict[tuple[str, ...], int] = {(): reduction.absorber.rank}

    def get_meat(self, partition: str) -> Meat:
        """Return the cached sandwich meat for `partition`."""
        if partition not in self.meats:
            self.meats[partition] = build_meat(
                self.reduction.basis, build_partition(self.design, partition), self.model_count, self.design.masks
            )
        return self.meats[partition]

    def get_cr2_variance(self, cluster_name: str) -> Cr2Variance:
        """Return the cached cr2 variance for the cluster variable `cluster_name`."""
        if cluster_name not in self.cr2_variances:
            self.cr2_variances[cluster_name] = Cr2Variance(
                self.reduction.basis, self.reduction.absorber, self.design.clusters[cluster_name]
            )
        return self.cr2_variances[cluster_name]

    def count_absorbed_parameters(self, covariance_spec: CovarianceSpec, masks: RowMasks | None = None) -> Ints:
        """Return the number of absorbed parameters in the small-sample factor of `covariance_spec`."""
        if covariance_spec.clusters not in self.absorbed_counts:
            clusters = [self.design.clusters[name] for name in covariance_spec.clusters]
            self.absorbed_counts[covariance_spec.clusters] = self.reduction.absorber.count_non_nested_parameters(
                clusters
            )
        count = np.asarray(self.absorbed_counts[covariance_spec.clusters])
        if isinstance(masks, WithinMasks) and not any(
            is_nested(masks.groups, self.design.clusters[name]) for name in covariance_spec.clusters
        ):
            return np.asarray(count - masks.absent_counts)
        return count


class CoefficientCovariance:
    """The covariance of L coefficients in each of F regressions.

    Coefficient l is a[l]·y and e is the residual. In a basis of dimension m, `a` is (L, m, F) and `e` is (m, F).
    """

    def __init__(
        self,
        covariance_cache: CovarianceCache,
        a: Floats,
        e: Floats,
        regressor_count: Ints,
        residuals: Residuals,
        hat: Floats | None = None,
    ) -> None:
        self.covariance_cache = covariance_cache
        self.a, self.e, self.regressor_count, self.hat, self.residuals = a, e, regressor_count, hat, residuals
        self.shared_a, self.shared_e = residuals.convert_coordinates(a), residuals.convert_coordinates(e)
        self.meats: dict[str, Floats] = {}

    def compute_meat(self, partition: str) -> Floats:
        """Return the covariance without a small-sample factor, of shape (L, L, F)."""
        if partition not in self.meats:
            meat = self.covariance_cache.get_meat(partition)
            self.meats[partition] = meat(self.shared_a, self.shared_e, self.residuals.span, self.residuals.masks)
        return self.meats[partition]

    def compute_covariance(self, covariance_spec: CovarianceSpec) -> tuple[Floats, Floats]:
        """Return the covariance, of shape (L, L, F), and the degrees of freedom."""
        design, reduction = self.covariance_cache.design, self.covariance_cache.reduction
        masks = self.residuals.masks
        parameter_count = self.regressor_count + self.covariance_cache.count_absorbed_parameters(covariance_spec, masks)
        row_count = count_rows(design, masks)
        df = np.maximum(row_count - parameter_count, 1.0)
        if covariance_spec.kind in ("classical", "ml"):
            unscaled = np.einsum("kmf,lmf->klf", self.a, self.a) * dot_by_model(self.e, self.e)
            return (unscaled / df, df) if covariance_spec.kind == "classical" else (unscaled / row_count, df * np.inf)
        if not needs_leverage([covariance_spec]):
            df = (
                np.full_like(df, count_clusters(design, covariance_spec, masks) - 1) if covariance_spec.clusters else df
            )
            return compute_sandwich_variance(design, covariance_spec, self.compute_meat, parameter_count, masks), df
        if isinstance(masks, WithinMasks):
            raise FitError(FailureCode.IRREGULAR_SAMPLE)
        assert self.hat is not None, "only OLS declares the options that need leverage"
        if covariance_spec.kind == "cr2":
            variance, df = self.covariance_cache.get_cr2_variance(covariance_spec.clusters[0])(
                self.a[0], self.e, self.hat
            )
        else:
            power = 1 if covariance_spec.kind == "hc2" else 2
            hat, absorbed_leverage = self.hat, reduction.absorber.leverage
            if subsamples := self.residuals.subsamples:
                regressors = subsamples.build_regressors(hat)
                hat, absorbed_leverage = (regressors.mT @ regressors).T, np.zeros(design.row_count)
            variance = compute_leverage_adjusted_variance(
                reduction.basis, absorbed_leverage, self.shared_a[0], self.shared_e, hat, power, masks
            )
        return variance * (self.compute_meat(covariance_spec.partitions[0]) > 0), df


def compute_wald_f(coefficients: Floats, covariance: Floats, is_present: Bools) -> Floats:
    """Return the Wald F that the present `coefficients`, of shape (L, F), are 0; NaN if `covariance` is singular."""
    covariance = covariance.transpose(2, 0, 1)
    variances = np.einsum("fll->fl", covariance)
    scale = np.where(variances > 0, variances, np.inf) ** -0.5
    identity, z = np.eye(len(coefficients)), coefficients.T * scale
    correlation = covariance * scale[:, :, None] * scale[:, None] + ~is_present.T[:, :, None] * identity
    if len(coefficients) == 1:
        is_singular, solution = ~(correlation[:, 0, 0] >= 1e-11), z
    else:
        is_singular = np.linalg.eigvalsh(np.nan_to_num(correlation))[:, 0] < 1e-11
        correlation[is_singular] = identity
        solution = np.linalg.solve(correlation, z[..., None])[..., 0]
    restriction_count = is_present.sum(axis=0)
    statistic: Floats = np.einsum("fl,fl->f", z, solution) / np.maximum(restriction_count, 1)
    statistic[is_singular | (restriction_count == 0)] = np.nan
    return statistic
