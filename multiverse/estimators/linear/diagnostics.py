"""First-stage F statistics, Anderson–Rubin sets and over-identification tests for 2SLS."""

from functools import cached_property

import numpy as np
from scipy import special

from multiverse.core.arrays import Bools, Floats, Ints
from multiverse.core.estimator import BatchResult, FitRequest
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.estimators.linear.reduced_form import VARIANCE_RATIO_COLUMNS, compute_variance_ratio
from multiverse.estimators.linear.regressions import RegressionBatch
from multiverse.estimators.linear.solutions import Solution
from multiverse.numerics.anderson_rubin import compute_critical_value, compute_wald_p_value, invert_anderson_rubin
from multiverse.numerics.linear_covariance import CoefficientCovariance, compute_wald_f
from multiverse.numerics.sandwich import count_clusters, get_intersection_name
from multiverse.numerics.subsets import Residuals, dot_by_model

BOUND_COLUMNS = ("ar_low", "ar_high", "ar_gap_low", "ar_gap_high")
"""The columns that are in the units of the effect."""
_OVERIDENTIFICATION_COLUMNS = ("overid_statistic", "overid_df", "overid_p_value")
DIAGNOSTIC_COLUMNS = (*BOUND_COLUMNS, "ar_p_value", *_OVERIDENTIFICATION_COLUMNS)


class InstrumentDiagnostics:
    """The diagnostics of a chunk of 2SLS models, whose sandwiches are shared among the `se` options."""

    def __init__(self, regressions: RegressionBatch, models: Ints, residuals: Residuals, solution: Solution) -> None:
        assert solution.first_stage is not None
        self.regressions, self.models, self.residuals = regressions, models, residuals
        self.solution, self.stage = solution, solution.first_stage
        self.is_present = np.asarray(self.stage.directions.any(axis=1))
        self.instrument_count = self.is_present.sum(axis=0)
        self.first_stage_covariance = self._build_covariance(self.stage.residual)

    def store_results(self, result: BatchResult, request: FitRequest) -> None:
        """Store the first-stage F statistics, and the other tests if `request` asks for them."""
        stage, models, alpha = self.stage, self.models, request.diagnostics_alpha
        df_ratio = self.instrument_count / np.maximum(self.instrument_count - stage.other_count, 1)
        x = dot_by_model(stage.directions, stage.treatment)
        for index, spec in enumerate(request.covariance_specs):
            has_set = alpha is not None and len(stage.fits) == 1
            covariances, df = self.compute_reduced_form_covariances(spec, result.is_corrected[index, models], has_set)
            if spec.clusters:
                # G clusters inform about G − 1 moments, although the jackknife's covariance can have rank G.
                cluster_count = count_clusters(self.regressions.covariance_cache.design, spec, self.residuals.masks)
                covariances[..., self.instrument_count >= cluster_count] = 0
            result.first_stage_f[index, models] = compute_wald_f(x, covariances[2], self.is_present) * df_ratio
            if alpha is None:
                continue
            tests = self._test_overidentification(spec.conventional)
            values = dict(zip(_OVERIDENTIFICATION_COLUMNS, tests, strict=True))
            if has_set:
                values |= self._compute_anderson_rubin(covariances, df, result.is_corrected[index, models], alpha)
                values |= self._compute_pooling_corrections(spec, covariances, df)
            for name in (*DIAGNOSTIC_COLUMNS, "ar_df", *VARIANCE_RATIO_COLUMNS):
                result.diagnostics[name][index, models] = values.get(name, np.nan)

    def compute_reduced_form_covariances(
        self, spec: CovarianceSpec, is_corrected: Bools, needs_outcome: bool = True
    ) -> tuple[Floats, Floats]:
        """Return Var(y), Cov(y, x) + Cov(x, y) and Var(x) of the instruments' coefficients, (3, L, L, F), and df."""
        stage, count = self.stage, len(self.is_present)
        xx, df = self.first_stage_covariance.compute_covariance(spec.conventional)
        covariances = np.array([np.zeros_like(xx), np.zeros_like(xx), xx])
        if needs_outcome:
            yy, total = (part.compute_covariance(spec.conventional)[0] for part in self._outcome_covariances)
            covariances[:2] = yy, total - yy - xx
        if stage.hat is not None and len(selected := np.flatnonzero(is_corrected)):
            residuals = np.array([stage.outcome_residual, stage.residual])[..., selected]
            corrected = self.regressions.covariance_cache.correction.compute_covariance(
                spec,
                stage.directions[..., selected],
                residuals,
                stage.hat[..., selected],
                subsamples.select_fits(selected) if (subsamples := self.residuals.subsamples) else None,
            )
            (yy, yx), (xy, xx) = corrected.covariance.reshape(-1, 2, count, 2, count).transpose(1, 3, 2, 4, 0)
            # G clusters estimate a covariance of rank G − 1. The jackknife's further dimension is an artefact.
            has_full_rank = self.instrument_count[selected] <= df[selected] if spec.clusters else True
            covariances[..., selected] = np.array([yy, yx + xy, xx]) * has_full_rank
            inverse_df = np.where(self.is_present[:, selected].T, 1 / corrected.df[:, :count], 0)
            df[selected] = self.instrument_count[selected] / inverse_df.sum(axis=1)
        return covariances, df

    def _build_covariance(self, residual: Floats) -> CoefficientCovariance:
        cache, stage = self.regressions.covariance_cache, self.stage
        return CoefficientCovariance(cache, stage.directions, residual, stage.regressor_count, self.residuals)

    @cached_property
    def _outcome_covariances(self) -> list[CoefficientCovariance]:
        """Those of the outcome's reduced form, and of its sum with the treatment's."""
        outcome = self.stage.outcome_residual
        return [self._build_covariance(outcome), self._build_covariance(outcome + self.stage.residual)]

    def _compute_anderson_rubin(
        self, covariances: Floats, df: Floats, is_corrected: Bools, alpha: float
    ) -> dict[str, Floats]:
        """Return the set of β for which the instruments do not explain y − βx, and the p-value of β = 0."""
        stage, count = self.stage, np.maximum(self.instrument_count, 1)
        if is_corrected.any():
            # Hotelling's T², since a covariance matrix with few df is noisier than one variance.
            reduced_df = np.maximum(df - count + 1, np.minimum(df, 1))
            covariances = covariances * np.where(is_corrected, df / reduced_df, 1)
            df = np.where(is_corrected, reduced_df, df)
        y, x = dot_by_model(stage.directions, stage.outcome), dot_by_model(stage.directions, stage.treatment)
        critical_value = np.nan_to_num(compute_critical_value(count, df, alpha))
        sets = invert_anderson_rubin(y, x, np.nan_to_num(covariances), critical_value)
        p_value = compute_wald_p_value(compute_wald_f(y, covariances[0], self.is_present), count, df)
        bounds = np.where(np.isnan(p_value), np.nan, sets) * self.regressions.scale_factors[self.models]
        return {**dict(zip(BOUND_COLUMNS, bounds, strict=True)), "ar_p_value": p_value}

    def _compute_pooling_corrections(self, spec: CovarianceSpec, covariances: Floats, df: Floats) -> dict[str, Floats]:
        """Return the df of `covariances`, and their ratio to the uncorrected ones under each partition of `spec`."""
        values = {"ar_df": df}
        for name, partition in zip(VARIANCE_RATIO_COLUMNS, spec.partitions, strict=False):
            yy, total, xx = (
                part.compute_meat(partition) for part in (*self._outcome_covariances, self.first_stage_covariance)
            )
            values[name] = compute_variance_ratio(covariances, np.array([yy, total - yy - xx, xx]))
        return values

    @cached_property
    def _surplus_covariance(self) -> CoefficientCovariance:
        """That of the instruments' directions that the estimate does not use."""
        surplus = self.stage.directions
        for fit in self.stage.fits:
            surplus = surplus - dot_by_model(surplus, fit)[:, None] * fit
        cache, solution = self.regressions.covariance_cache, self.solution
        return CoefficientCovariance(cache, surplus, solution.e, solution.regressor_count, self.residuals)

    def _test_overidentification(self, spec: CovarianceSpec) -> Floats:
        """Return the statistic, df and p-value of Sargan's test under classical errors, and otherwise of Hansen's."""
        df = self.stage.regressor_count - self.solution.regressor_count
        if df.max() <= 0:
            return np.array([df * np.nan, df, df * np.nan])
        moments = self._surplus_covariance
        if spec.kind in ("classical", "ml"):
            covariance = moments.compute_covariance(CovarianceSpec("ml"))[0]
        else:
            covariance = np.asarray(sum(map(moments.compute_meat, spec.partitions)))
            if len(spec.clusters) == 2:
                covariance = covariance - moments.compute_meat(get_intersection_name(spec))
        values, vectors = np.linalg.eigh(covariance.T)
        is_tested = np.arange(len(moments.a))[::-1] < df[:, None]
        components = np.einsum("flk,lf->fk", vectors, dot_by_model(moments.a, self.solution.e))
        statistic = np.where(is_tested, components**2 / values, 0).sum(axis=1)
        is_defined = (df > 0) & (~is_tested | (values > 1e-11 * values[:, -1:])).all(axis=1)
        statistic = np.where(is_defined, statistic, np.nan)
        return np.array([statistic, df, special.chdtrc(df, statistic)])
