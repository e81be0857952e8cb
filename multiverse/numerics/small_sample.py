"""The small-sample covariances `hc2_bm` and `jackknife`, for a batch of linear models or for one model of any kind."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from multiverse.core.arrays import Floats, Ints, is_nested, split_range
from multiverse.core.design import Design
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.core.failures import FailureCode, FitError
from multiverse.core.row_masks import RowMasks
from multiverse.numerics.absorption import Absorber
from multiverse.numerics.bell_mccaffrey import FULL_LEVERAGE_TOLERANCE, RowCorrection
from multiverse.numerics.effect_leverage import EffectLeverage
from multiverse.numerics.jackknife import ClusterJackknife, StackedJackknife
from multiverse.numerics.reduction import scale_columns
from multiverse.numerics.regressors import orthonormalize_independent, stack_regressors
from multiverse.numerics.sandwich import ZERO_VARIANCE_TOLERANCE, get_intersection_name, get_partition_codes
from multiverse.numerics.satterthwaite import compute_satterthwaite_df, compute_unit_variances
from multiverse.numerics.subsamples import Subsamples
from multiverse.numerics.within_masks import WithinMasks

_CELLS_PER_CHUNK = 100_000


class CorrectedCovariance(NamedTuple):
    """The covariance, (F, D, D), of D coefficients, and their df, (F, D), which is NaN if one unit determines them."""

    covariance: Floats
    df: Floats
    is_exact: bool
    """Whether the leverage of every fixed effect was computed."""


class LinearCorrection:
    """The corrections for the models in one orthonormal `basis`, of shape (m, rows)."""

    def __init__(self, design: Design, basis: Floats, absorber: Absorber) -> None:
        self.design, self.basis, self.absorber = design, basis, absorber
        self.kernels: dict[str, RowCorrection | ClusterJackknife | StackedJackknife] = {}

    def compute_covariance(
        self, spec: CovarianceSpec, a: Floats, e: Floats, hat: Floats, subsamples: Subsamples | None
    ) -> CorrectedCovariance:
        """Return that of the L coefficients `a` (L, m, F) in the regressions with residuals `e` (E, m, F).

        `hat` has shape (m, m, F). Coefficient l of regression k has index kL + l.
        """
        if subsamples:
            a, e = subsamples.convert_coordinates(a), subsamples.convert_coordinates(e)
        a, e, hat = map(np.ascontiguousarray, (a.mT, e.mT, subsamples.build_regressors(hat) if subsamples else hat.T))
        masks = subsamples.masks if subsamples else None
        return _combine_partitions(spec, lambda partition: self._compute_one_way(partition, a, e, hat, masks))

    def _build_kernel(self, partition: str) -> RowCorrection | ClusterJackknife | StackedJackknife:
        codes, weights = get_partition_codes(self.design, partition), self.design.weights
        if isinstance(masks := self.design.masks, WithinMasks) and (
            codes is None or not is_nested(masks.groups, codes)
        ):
            raise FitError(FailureCode.IRREGULAR_SAMPLE)
        if codes is None:
            return RowCorrection(self.basis, None if self.design.stack else self.absorber, weights)
        if self.design.stack:
            return StackedJackknife(self.basis, codes, weights, isinstance(masks, WithinMasks))
        return ClusterJackknife(self.basis, self.absorber, codes, weights)

    def _compute_one_way(
        self, partition: str, a: Floats, e: Floats, hat: Floats, masks: RowMasks | None
    ) -> CorrectedCovariance:
        if partition not in self.kernels:
            self.kernels[partition] = self._build_kernel(partition)
        kernel, size = self.kernels[partition], len(a) * len(e)
        covariance, df = np.empty((len(hat), size, size)), np.empty((len(hat), len(a)))
        for models in split_range(len(hat), max(_CELLS_PER_CHUNK // kernel.cells_per_model, 1)):
            chunk_masks = masks.select_fits(models) if masks else None
            results = [kernel.compute_scores(row[models], e[:, models], hat[models], chunk_masks) for row in a]
            scores = np.nan_to_num(np.array([direction_scores for direction_scores, _ in results]), copy=False)
            stacked = scores.transpose(2, 1, 0, 3).reshape(scores.shape[2], size, -1)
            covariance[models], df[models] = stacked @ stacked.mT, np.transpose([values for _, values in results])
        return CorrectedCovariance(covariance, np.tile(df, len(e)), kernel.effects.is_exact)


@dataclass(frozen=True)
class WorkingRegression:
    """The weighted least-squares problem that approximates a model, and so gives its leverages.

    Rows are multiplied by the roots of its weights. Its estimate is proportional to `a`·y.
    """

    a: Floats
    basis: Floats
    """(parameters, rows): orthonormal, without the effects of `absorber`."""
    absorber: Absorber | None
    sampling_weights: Floats | None
    influence: Floats | None = None
    """Replaces the influence values of a model whose conventional variance does not follow from its own."""

    @classmethod
    def from_design(cls, design: Design, weights: Floats | None = None) -> WorkingRegression:
        """Return the regression on the columns of `design`, with `weights` in place of its own if they are given."""
        scaled = scale_columns(
            design if weights is None else replace(design, weights=weights), [stack_regressors(design)]
        )
        basis = orthonormalize_independent(scaled.columns, scaled.tolerances)[0]
        return cls(basis[-1], basis, scaled.absorber, design.weights)

    def correct_influence(self, design: Design, spec: CovarianceSpec, influence: Floats) -> CorrectedCovariance:
        """Return the variance from `influence`, with each unit's sum adjusted for its leverage along `a`."""
        values = influence if self.influence is None else self.influence

        def compute_one_way(partition: str) -> CorrectedCovariance:
            codes = get_partition_codes(design, partition)
            if codes is None:
                kernel = RowCorrection(self.basis, self.absorber, self.sampling_weights)
                multipliers, df = kernel.compute_multipliers(self.a[None], self.basis[None])
                scores, is_exact = values * multipliers[0], kernel.effects.is_exact
            else:
                multipliers, df, is_exact = self._compute_cluster_multipliers(codes)
                sums = np.bincount(codes, values)
                scores = sums * multipliers * (sums @ sums > ZERO_VARIANCE_TOLERANCE * (values @ values))
            return CorrectedCovariance(np.full((1, 1, 1), scores @ scores), df[:, None], is_exact)

        return _combine_partitions(spec, compute_one_way)

    def _compute_cluster_multipliers(self, cluster: Ints) -> tuple[Floats, Floats, bool]:
        """Return the one-step jackknife's multipliers 1/(1 − leverage), scaled to be unbiased, and its df."""
        effects = (
            EffectLeverage.from_absorber(self.absorber, cluster) if self.absorber else EffectLeverage(self.basis[:0])
        )
        squares = np.bincount(cluster, self.a**2)
        projections = np.array([np.bincount(cluster, self.a * column) for column in (*self.basis, *effects.basis)])
        remainders = squares - np.einsum("pg,pg->g", projections, projections)
        is_free = remainders > FULL_LEVERAGE_TOLERANCE * squares + 1e-20 * squares.sum()
        multipliers = np.divide(squares, remainders, out=np.zeros_like(squares), where=is_free)
        diagonal, variances = (
            multipliers * squares,
            compute_unit_variances(self.sampling_weights, cluster, len(cluster)),
        )
        df = compute_satterthwaite_df(
            (diagonal * variances)[None], (projections * multipliers * np.sqrt(variances))[None]
        )
        if squares[~is_free].sum() > 1e-7 * squares.sum():
            df[:] = np.nan
        return multipliers * np.sqrt(effects.variance_factor * squares.sum() / diagonal.sum()), df, effects.is_exact


def _combine_partitions(spec: CovarianceSpec, compute: Callable[[str], CorrectedCovariance]) -> CorrectedCovariance:
    """Return the one-way covariance, or the two-way one, which is never less than either one-way covariance."""
    if len(spec.clusters) < 2:
        return compute(spec.partitions[0])
    first, second, both = map(compute, (*spec.clusters, get_intersection_name(spec)))
    covariance = first.covariance + second.covariance - both.covariance
    for floor in (first.covariance, second.covariance):
        values, vectors = np.linalg.eigh(np.nan_to_num(covariance - floor))
        covariance = floor + vectors * values.clip(min=0)[:, None] @ vectors.mT
    spread = sum(np.einsum("fii->fi", way.covariance) ** 2 / way.df for way in (first, second))
    df = np.einsum("fii->fi", covariance) ** 2 / spread
    return CorrectedCovariance(covariance, df, first.is_exact and second.is_exact and both.is_exact)
