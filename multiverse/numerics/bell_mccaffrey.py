"""hc2_bm: HC2 with Bell and McCaffrey's degrees of freedom."""

import numpy as np
lazy from scipy import sparse

from multiverse.core.arrays import Floats
from multiverse.core.row_masks import RowMasks
from multiverse.numerics.absorption import Absorber
from multiverse.numerics.effect_leverage import EffectLeverage
from multiverse.numerics.satterthwaite import compute_satterthwaite_df, compute_unit_variances

FULL_LEVERAGE_TOLERANCE = 1e-9


class RowCorrection:
    """The correction for models in one orthonormal `basis`, of shape (m, rows), with `absorber`'s effects removed."""

    def __init__(self, basis: Floats, absorber: Absorber | None, sampling_weights: Floats | None) -> None:
        row_count = basis.shape[1]
        self.basis = basis
        self.effects = EffectLeverage.from_absorber(absorber, None) if absorber else EffectLeverage(basis[:0])
        self.row_variances = compute_unit_variances(sampling_weights, None, row_count)
        self.cells_per_model = row_count * (len(basis) + len(self.effects.basis))
        self.primary_leverage, self.primary_dummies = np.zeros(row_count), None
        if absorber and absorber.level_counts[0] > 1:
            codes, weights = absorber.effects[0], 1.0 if absorber.weights is None else absorber.weights
            self.primary_leverage = weights / absorber.group_weights[codes]
            self.primary_dummies = sparse.csr_array((np.sqrt(self.primary_leverage), (np.arange(row_count), codes)))

    def compute_scores(self, a: Floats, e: Floats, hat: Floats, masks: RowMasks | None) -> tuple[Floats, Floats]:
        """Return the adjusted scores, (E, F, rows), and the df, for `a` (F, m), `e` (E, F, m) and `hat` (F, p, m)."""
        weights, regressors = a @ self.basis, (hat.reshape(-1, hat.shape[2]) @ self.basis).reshape(*hat.shape[:2], -1)
        if masks:
            is_kept = masks.expand_rows().astype(float)
            weights *= is_kept
            regressors *= is_kept[:, None]
        multipliers, df = self.compute_multipliers(weights, regressors)
        return e @ self.basis * (weights * multipliers), df

    def compute_multipliers(self, weights: Floats, regressors: Floats) -> tuple[Floats, Floats]:
        """Return 1/√(1 − leverage) and the df, for the estimates `weights`·y of shape (F, rows).

        `regressors`, of shape (F, p, rows), has each model's hat matrix as its cross-product. The df is NaN where a
        row that is fitted exactly bears on the estimate.
        """
        effects = np.broadcast_to(self.effects.basis, (len(weights), *self.effects.basis.shape))
        projections = np.concatenate([regressors, effects], axis=1)
        dense_leverage = np.einsum("fpi,fpi->fi", projections, projections)
        complement, squares = 1 - dense_leverage - self.primary_leverage, weights**2
        is_fitted_exactly = complement < FULL_LEVERAGE_TOLERANCE
        multipliers = np.where(is_fitted_exactly, np.inf, complement) ** -0.5
        t = weights * multipliers * np.sqrt(self.row_variances)
        projections *= t[:, None]
        further_products: Floats | float = 0.0
        if self.primary_dummies is not None:
            t_squared, primary = t**2, t**2 * self.primary_leverage
            by_level = (t_squared * np.sqrt(self.primary_leverage)) @ self.primary_dummies
            crossed = ((projections * t[:, None]).reshape(-1, t.shape[1]) @ self.primary_dummies).reshape(len(t), -1)
            on_diagonal = np.vecdot(primary, primary + 2 * t_squared * dense_leverage)
            further_products = np.vecdot(by_level, by_level) + 2 * np.vecdot(crossed, crossed) - on_diagonal
        df = compute_satterthwaite_df(squares * self.row_variances, projections, further_products)
        df[np.vecdot(squares, is_fitted_exactly) > 1e-7 * squares.sum(axis=1)] = np.nan
        return multipliers * np.sqrt(self.effects.variance_factor), df
