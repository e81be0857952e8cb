"""OLS and 2SLS for many covariate sets at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from multiverse.core.arrays import Floats, Ints
from multiverse.core.design import Design
from multiverse.core.estimator import BatchResult, BatchShape, FitRequest
from multiverse.core.estimator_info import (
    CLUSTER_COVARIANCE_KINDS,
    ROW_COVARIANCE_KINDS,
    SANDWICH_KINDS,
    CovarianceSpec,
    EstimatorInfo,
)
from multiverse.core.failures import FailureCode, FitError, assign_first_failure
from multiverse.core.notes import Note, NoteCode
from multiverse.core.settings import InstrumentSettings
from multiverse.estimators.linear.diagnostics import InstrumentDiagnostics
from multiverse.estimators.linear.influence import LinearInfluence
from multiverse.estimators.linear.overidentified import solve_gmm, solve_liml
from multiverse.estimators.linear.reduced_form import LinearReducedForm
from multiverse.estimators.linear.regressions import RegressionBatch
from multiverse.estimators.linear.runtime import estimate_linear_runtime
from multiverse.estimators.linear.solutions import Solution
from multiverse.numerics.effective_count import FormulaSelector, has_few_units
from multiverse.numerics.linear_covariance import CoefficientCovariance, needs_leverage
from multiverse.numerics.sandwich import count_rows, detect_degenerate_variance
from multiverse.numerics.subsets import Residuals, dot_by_model


@dataclass(frozen=True)
class LinearEstimator:
    """Least squares, with or without instruments."""

    info: EstimatorInfo
    is_screening: bool = field(default=False, kw_only=True)
    """Whether it finds only the failures and each fit's formula, for another estimator, and no standard errors."""
    refine_solution: Callable[[RegressionBatch, Residuals, Solution], Solution] | None = field(
        default=None, kw_only=True
    )
    """Turns 2SLS into LIML or GMM, which keep its first stage, its diagnostics and its small-sample factor."""
    reweights_covariates: bool = field(default=False, kw_only=True)
    """Whether `refine_solution` changes the covariates' coefficients, and so needs their projection."""

    def fit_batch(self, design: Design, request: FitRequest) -> BatchResult:
        """Fit each model of `request`."""
        specs = request.covariance_specs
        is_correction_certain = any(
            spec.is_correctable and (not spec.is_adaptive or has_few_units(design, spec)) for spec in specs
        )
        needs_projections = not self.is_screening and (
            needs_leverage(specs) or is_correction_certain or self.reweights_covariates
        )
        result = self._fit_models(design, request, needs_projections)
        # Projections are slow, so they are otherwise computed only for the fits that turn out to need them.
        if not (needs_projections or self.is_screening) and len(
            fits := np.flatnonzero((result.is_corrected & (result.failure_code == FailureCode.NONE)).any(axis=0))
        ):
            result.assign_fits(fits, self._fit_models(design.select_fits(fits), request.select_fits(fits), True))
        return result

    def _fit_models(self, design: Design, request: FitRequest, needs_projections: bool) -> BatchResult:
        specs, keeps_intercept = request.covariance_specs, self.reweights_covariates and not design.fixed_effects
        regressions = RegressionBatch(
            design, request.included, self.info.is_instrumented, needs_projections, keeps_intercept
        )
        design = regressions.covariance_cache.design
        selector = FormulaSelector(regressions.covariance_cache, request.included)
        result = BatchResult.allocate(request)
        for failure_codes, spec in zip(result.failure_code, specs, strict=True):
            failure_codes[:] = detect_degenerate_variance(design, spec)
        a, e = np.empty((2, len(regressions.reduction.basis), request.fit_count))
        reduced_form = LinearReducedForm.allocate(regressions, request.fit_count)
        for models, residuals, base_solution in regressions:
            solution, scale_factors = base_solution, regressions.scale_factors[models]
            if reduced_form and solution.first_stage:
                reduced_form.store_models(models, residuals, solution.first_stage, scale_factors)
            design_variance = selector.compute_design_variance(models, solution.a, residuals)
            result.design_variance[models] = design_variance / regressions.reduction.scales[0][models] ** 2
            for index, spec in enumerate(specs):
                result.is_corrected[index, models] = selector.find_corrected(spec, models, solution.a, residuals)
            if self.refine_solution:
                solution = self.refine_solution(regressions, residuals, solution)
            _store_estimates(result, models, regressions, residuals, solution)
            if request.imposes_null:
                solution = replace(solution, e=residuals.state[1])
            # GMM's residual has a part along the covariates, which is outside the span.
            covariance = _build_covariance(
                regressions, residuals._replace(span=None) if self.reweights_covariates else residuals, solution
            )
            a[:, models], e[:, models] = covariance.shared_a[0] * scale_factors, covariance.shared_e
            if self.is_screening:
                continue
            _store_std_errors(result, models, scale_factors, covariance, solution, request)
            if needs_projections:
                base = _build_covariance(regressions, residuals, base_solution) if self.refine_solution else covariance
                _store_corrections(result, models, scale_factors, covariance, base, specs)
            if self.info.is_instrumented:
                InstrumentDiagnostics(regressions, models, residuals, base_solution).store_results(result, request)
            else:
                _store_fit_statistics(result, models, regressions, residuals, solution)
        if self.refine_solution:
            result.r_squared[:] = np.nan
        influence = LinearInfluence(regressions.reduction.basis, a, e, design.masks)
        return replace(result, influence=influence, reduced_form=reduced_form)

    def estimate_runtime(self, shape: BatchShape) -> float:
        """Return the approximate seconds for one call of `fit_batch`."""
        return estimate_linear_runtime(shape, self.info.is_instrumented)


def _store_estimates(
    result: BatchResult, models: Ints, regressions: RegressionBatch, residuals: Residuals, solution: Solution
) -> None:
    reduction, squares = regressions.reduction, dot_by_model(solution.e, solution.e)
    result.estimate[models], result.r_squared[models] = (
        solution.estimate * regressions.scale_factors[models],
        1 - squares,
    )
    first_stage_count = solution.first_stage.regressor_count if solution.first_stage else 0
    parameter_count = np.maximum(solution.regressor_count, first_stage_count) + regressions.count_absorbed_parameters(
        residuals
    )
    failure_codes = assign_first_failure(
        (reduction.is_irregular[models], FailureCode.IRREGULAR_SAMPLE),
        (parameter_count >= count_rows(regressions.covariance_cache.design, residuals.masks), FailureCode.TOO_FEW_ROWS),
        *solution.failures,
        (squares <= reduction.tolerances[-1] ** 2, FailureCode.PERFECT_FIT),
        earlier=np.zeros(len(models), np.int8),
    )
    failed = np.flatnonzero(failure_codes)
    result.failure_code[:, models[failed]] = failure_codes[failed]
    if residuals.is_redundant.any():
        block_count = len(result.is_redundant)
        result.is_redundant[:, models] = residuals.is_redundant[:block_count]
        result.notes[Note(NoteCode.REDUNDANT_TREATMENT)][models] = residuals.is_redundant[block_count:].any(axis=0)
    for note, applies in solution.notes.items():
        result.notes[note][models] = applies


def _build_covariance(regressions: RegressionBatch, residuals: Residuals, solution: Solution) -> CoefficientCovariance:
    return CoefficientCovariance(
        regressions.covariance_cache, solution.a[None], solution.e, solution.regressor_count, residuals, solution.hat
    )


def _store_std_errors(
    result: BatchResult,
    models: Ints,
    scale_factors: Floats,
    covariance: CoefficientCovariance,
    solution: Solution,
    request: FitRequest,
) -> None:
    for norms, partition in zip(result.influence_norms, request.partitions, strict=True):
        norms[models] = np.sqrt(covariance.compute_meat(partition)[0, 0]) * scale_factors
    for index, spec in enumerate(request.covariance_specs):
        try:
            variance, result.df[index, models] = covariance.compute_covariance(spec.conventional)
        except FitError as error:
            result.failure_code[index, models] = error.failure_code
        else:
            factor = solution.variance_factor if spec.kind in ("classical", "ml") else 1
            result.std_error[index, models] = np.sqrt(variance[0, 0].clip(min=0) * factor) * scale_factors


def _store_corrections(
    result: BatchResult,
    models: Ints,
    scale_factors: Floats,
    covariance: CoefficientCovariance,
    base: CoefficientCovariance,
    specs: Sequence[CovarianceSpec],
) -> None:
    """Store the small-sample errors of `base`, times the ratio of the conventional ones of `covariance` to its own."""
    assert base.hat is not None
    for index, spec in enumerate(specs):
        if not len(selected := np.flatnonzero(result.is_corrected[index, models])):
            continue
        subsamples = base.residuals.subsamples
        corrected = base.covariance_cache.correction.compute_covariance(
            spec,
            base.a[..., selected],
            base.e[None, :, selected],
            base.hat[..., selected],
            subsamples.select_fits(selected) if subsamples else None,
        )
        # Where the scores cancel exactly, the jackknife would give their rounding error.
        factors = np.any([base.compute_meat(name)[0, 0] > 0 for name in spec.partitions], axis=0) * scale_factors
        if covariance is not base:
            # The ratio is one-way, since a conventional two-way variance can be near 0.
            factors *= np.sqrt(covariance.compute_meat(spec.partitions[0]) / base.compute_meat(spec.partitions[0]))[
                0, 0
            ]
        std_error = np.sqrt(corrected.covariance[:, 0, 0]) * factors[selected]
        result.apply_correction(index, models[selected], std_error, corrected.df[:, 0], corrected.is_exact)


def _store_fit_statistics(
    result: BatchResult, models: Ints, regressions: RegressionBatch, residuals: Residuals, solution: Solution
) -> None:
    """Store what sensitivity analyses need, with the treatment and the outcome standardised within fixed effects."""
    reduction, statistics = regressions.reduction, result.statistics
    treatment_norm, outcome_norm = (lengths[models] for lengths in reduction.lengths)
    row_count = count_rows(regressions.covariance_cache.design, residuals.masks)
    statistics["residual_df"][models] = (
        row_count - solution.regressor_count - regressions.count_absorbed_parameters(residuals)
    )
    statistics["scaled_estimate"][models] = solution.estimate * treatment_norm / outcome_norm
    statistics["unexplained_treatment"][models] = 1 / dot_by_model(solution.a, solution.a) / treatment_norm**2
    statistics["within_correlation"][models] = reduction.cross_products[models] / (treatment_norm * outcome_norm)
    statistics["within_r_squared"][models] = 1 - dot_by_model(solution.e, solution.e) / outcome_norm**2


OLS = LinearEstimator(
    EstimatorInfo(
        "ols",
        (*ROW_COVARIANCE_KINDS, *CLUSTER_COVARIANCE_KINDS),
        aliases=("lm", "wls", "regress"),
        supports_moments=True,
        joint_test_methods=("bootstrap", "permutation", "wild", "score"),
        has_compact_influence=True,
        stacked_parts=("rows", "outcome", "treatment", "fixed_effects"),
    )
)
SCREENING_OLS = replace(OLS, is_screening=True)
TWO_STAGE = LinearEstimator(
    EstimatorInfo(
        "2sls",
        ("classical", "ml", *SANDWICH_KINDS),
        InstrumentSettings,
        aliases=("iv", "tsls"),
        supports_moments=True,
        is_instrumented=True,
        joint_test_methods=("bootstrap",),
        has_compact_influence=True,
        stacked_parts=("rows", "outcome", "fixed_effects"),
    )
)
_OVERIDENTIFIED_INFO = replace(TWO_STAGE.info, aliases=(), supports_moments=False)
LIML = LinearEstimator(replace(_OVERIDENTIFIED_INFO, name="liml"), refine_solution=solve_liml)
GMM = LinearEstimator(
    replace(_OVERIDENTIFIED_INFO, name="gmm", covariance_kinds=SANDWICH_KINDS),
    refine_solution=solve_gmm,
    reweights_covariates=True,
)
