"""Likelihood models for many covariate sets at once.

Each model is a subspace of one orthonormal basis. Its information matrix is linear in the products of pairs of the
basis's entries, so a Newton step for a block of models is three matrix products.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, factorize_columns, split_range
from multiverse.core.design import Design
from multiverse.core.estimator import BatchResult, BatchShape, FitRequest
from multiverse.core.estimator_info import SANDWICH_KINDS, Estimand, EstimatorInfo
from multiverse.core.failures import FailureCode, FitError
from multiverse.core.row_selection import select_regression_rows
from multiverse.core.settings import ColumnRole, EstimatorSettings, declare_setting
from multiverse.estimators.likelihood.incidental_parameters import fit_binary_model, fit_negative_binomial
from multiverse.estimators.likelihood.single_model import compute_average_effect, fit_likelihood
from multiverse.estimators.likelihood.small_groups import find_small_groupings
from multiverse.estimators.linear.estimator import SCREENING_OLS
from multiverse.estimators.linear.subspaces import SubspaceBatch, Subspaces
from multiverse.estimators.single_model import SingleModelAdapter, StoredInfluence, fill_from_influence
from multiverse.numerics import families
from multiverse.numerics.batched_newton import BatchedNewton, Maxima, solve_in_subspaces
from multiverse.numerics.bell_mccaffrey import RowCorrection
from multiverse.numerics.families import Family
from multiverse.numerics.newton import get_offset, maximize_likelihood, normalize_weights
from multiverse.numerics.sandwich import count_rows
from multiverse.numerics.small_sample import WorkingRegression

_MAX_BATCHED_COLUMNS = 110
_MAX_CORRECTED_CELLS = 200_000
_MIN_BATCHED_MODELS = 4
_MAX_DUMMY_LEVELS = 40
_MODELS_PER_BLOCK = 128


@dataclass(frozen=True, kw_only=True)
class BinarySettings(EstimatorSettings):
    """The settings of logit and probit."""

    offset: Floats | None = declare_setting("column", role=ColumnRole.OFFSET)


@dataclass(frozen=True, kw_only=True)
class CountSettings(BinarySettings):
    """The settings of count models. A spec's `exposure` reaches the design as `offset`."""

    exposure: None = declare_setting("column", role=ColumnRole.EXPOSURE)


class _FittedBlock(NamedTuple):
    """Some fits of a batch at their maxima, in a `basis` whose vectors have a mean square of 1."""

    fits: Ints
    design: Design
    basis: Floats
    subspaces: Subspaces
    maxima: Maxima


@dataclass(frozen=True)
class LikelihoodEstimator:
    """The batched estimator. Models that it cannot fit, or that do not converge quickly, are fitted one at a time."""

    info: EstimatorInfo
    family: Family
    corrects_small_groups: bool = False
    """Whether it removes the bias that fixed effects or categories with small groups give a binary model."""

    def fit_batch(self, design: Design, request: FitRequest) -> BatchResult:
        """Fit each model of `request`."""
        fit_model = fit_binary_model if self.corrects_small_groups else fit_likelihood
        adapter = SingleModelAdapter(self.info, partial(fit_model, self.family), 6e-8, SCREENING_OLS)
        if not self._can_fit_together(design, request):
            if design.stack:
                raise FitError(FailureCode.IRREGULAR_SAMPLE)
            return adapter.fit_batch(design, request)
        result, influence = BatchResult.allocate(request), np.zeros((request.fit_count, design.row_count))
        remaining = np.flatnonzero(~self._fit_together(design, request, result, influence))
        if design.stack:
            result.failure_code[:, remaining], influence[remaining] = FailureCode.IRREGULAR_SAMPLE, 0
        elif len(remaining):
            remaining_result, influence[remaining] = adapter.fit_models(design, request.select_fits(remaining))
            result.assign_fits(remaining, remaining_result)
        return replace(result, influence=StoredInfluence(influence))

    def _can_fit_together(self, design: Design, request: FitRequest) -> bool:
        level_count = sum(int(codes.max()) + 1 for codes in design.fixed_effects)
        column_count = 4 + level_count + sum(map(len, design.covariates))
        if (
            level_count > _MAX_DUMMY_LEVELS
            or any(block.any() for block in design.covariate_derivatives or ())
            or request.fit_count < _MIN_BATCHED_MODELS
            or not column_count < min(design.row_count, _MAX_BATCHED_COLUMNS)
        ):
            return False
        min_row_count = int(count_rows(design, design.masks).min())
        return not (self.corrects_small_groups and find_small_groupings(design, min_row_count))

    def estimate_runtime(self, shape: BatchShape) -> float:
        """Return the approximate seconds for one call of `fit_batch`."""
        rows, pairs = shape.row_count, (shape.column_count + shape.level_count) ** 2
        if (
            shape.level_count > _MAX_DUMMY_LEVELS
            or shape.fit_count < _MIN_BATCHED_MODELS
            or pairs > _MAX_BATCHED_COLUMNS**2
        ):
            return shape.fit_count * (0.003 + rows * (shape.column_count + 3) * (1.5e-7 if shape.level_count else 4e-8))
        return 0.008 + 1e-8 * rows * pairs + shape.fit_count * (5e-5 + rows * (2.5e-8 + 1.2e-10 * pairs))

    def _fit_together(self, design: Design, request: FitRequest, result: BatchResult, influence: Floats) -> Bools:
        """Fill in `result` and `influence`, and return which fits converged."""
        screened = SCREENING_OLS.fit_batch(design, request)
        result.design_variance[:] = screened.design_variance
        first_fits, model_of_fit = factorize_columns(request.included)
        if design.masks:
            first_fits, model_of_fit = factorize_columns(np.array([model_of_fit, design.masks.sample_indices]))
        fit_table = np.full((len(Estimand), len(first_fits)), -1)
        fit_table[request.estimands, model_of_fit] = np.arange(request.fit_count)
        batch, is_converged = SubspaceBatch(design, request.included[:, first_fits]), np.zeros(request.fit_count, bool)
        basis = batch.basis * np.sqrt(design.row_count)
        newton = BatchedNewton(design, basis, self.family)
        for subspaces in batch:
            is_screened = ~screened.failure_code[:, first_fits[subspaces.models]].all(axis=0)
            usable = np.flatnonzero(subspaces.is_identified & is_screened)
            projections = subspaces.build_null_projections() if request.imposes_null else subspaces.projections
            starts = self._compute_starts(design, basis, batch.level_count, projections, newton)
            for members in (usable[chunk] for chunk in split_range(len(usable), _MODELS_PER_BLOCK)):
                block = subspaces.select_models(members)
                masks = design.masks.select_fits(first_fits[block.models]) if design.masks else None
                maxima = newton.maximize_block(projections[members], starts[members], masks)
                for estimand in map(Estimand, np.unique(request.estimands).tolist()):
                    fits = fit_table[estimand, block.models]
                    selected = slice(None) if fits.min() >= 0 else np.flatnonzero(fits >= 0)
                    if len(fits := fits[selected]):
                        is_converged[fits] = maxima.is_converged[selected]
                        fitted = _FittedBlock(
                            fits,
                            design.select_fits(fits),
                            basis,
                            block.select_models(selected),
                            maxima.select_models(selected),
                        )
                        influence[fits] = values = self._store_effects(result, request, estimand, fitted)
                        self._store_corrections(result, request, screened.is_corrected[:, fits], fitted, values)
        return is_converged

    def _store_effects(
        self, result: BatchResult, request: FitRequest, estimand: Estimand, block: _FittedBlock
    ) -> Floats:
        """Store the estimates and conventional errors, and return the influence values."""
        fits, design, basis, subspaces, maxima = block
        result.is_redundant[:, fits] = subspaces.is_redundant
        contrasts = subspaces.contrasts * np.sqrt(design.row_count)
        result.estimate[fits], gradient = self._compute_effects(design, estimand, basis, contrasts, maxima.theta)
        direction = solve_in_subspaces(subspaces.projections, maxima.information, gradient)
        values: Floats = direction @ (basis * normalize_weights(design))
        values *= maxima.scores
        for index, spec in enumerate(request.covariance_specs):
            if spec.kind in ("classical", "ml"):
                variance = np.vecdot(direction, gradient) * _compute_mean_weights(design)
                result.std_error[index, fits], result.df[index, fits] = np.sqrt(variance), np.inf
        conventional = replace(request, covariance_specs=[spec.conventional for spec in request.covariance_specs])
        fill_from_influence(result, fits, design, values, subspaces.slope_counts.astype(float), conventional)
        return values

    def _store_corrections(
        self, result: BatchResult, request: FitRequest, is_corrected: Bools, block: _FittedBlock, influence: Floats
    ) -> None:
        fits, design, basis, subspaces, maxima = block
        selected = np.flatnonzero(is_corrected.any(axis=0) & maxima.is_converged)
        if not any(spec.clusters for spec in request.covariance_specs):
            for chunk in split_range(len(selected), max(_MAX_CORRECTED_CELLS // basis.size, 1)):
                self._correct_rows(result, is_corrected, block, influence, selected[chunk])
            return
        bare_design = replace(design, covariates=[], covariate_derivatives=None, stack=None)
        for k in selected.tolist():
            own_design, own_basis, values = bare_design, basis, influence[k]
            if design.masks:
                rows = np.flatnonzero(design.masks.expand_rows(fits=slice(k, k + 1)))
                own_design, own_basis, values = bare_design.take_rows(rows), basis.take(rows, axis=1), values[rows]
            (a,), (orthonormal,) = self._whiten_regressors(
                own_design, own_basis, subspaces.select_models(slice(k, k + 1)), maxima.theta[k : k + 1]
            )
            working = WorkingRegression(a, orthonormal, None, own_design.weights)
            for index in np.flatnonzero(is_corrected[:, k]).tolist():
                variance, df, _ = working.correct_influence(own_design, request.covariance_specs[index], values)
                result.apply_correction(index, fits[[k]], np.sqrt(variance[0, 0]), df[0], True)

    def _correct_rows(
        self, result: BatchResult, is_corrected: Bools, block: _FittedBlock, influence: Floats, selected: Ints
    ) -> None:
        """Store hc2_bm for several fits at once, since with few rows each alone would spend its time in calls."""
        design, subspaces = block.design.select_fits(selected), block.subspaces.select_models(selected)
        a, orthonormal = self._whiten_regressors(design, block.basis, subspaces, block.maxima.theta[selected])
        multipliers, df = RowCorrection(block.basis, None, design.weights).compute_multipliers(a, orthonormal)
        std_errors = np.linalg.norm(influence[selected] * multipliers, axis=1)
        for index, flags in enumerate(is_corrected[:, selected]):
            result.apply_correction(index, block.fits[selected[flags]], std_errors[flags], df[flags], True)

    def _whiten_regressors(
        self, design: Design, basis: Floats, subspaces: Subspaces, theta: Floats
    ) -> tuple[Floats, Floats]:
        """Return each model's a, (F, rows), and orthonormal basis, padded to (F, m, rows), under its information."""
        information = self.family.compute_derivatives(design.outcome, theta @ basis + get_offset(design))[1]
        information *= normalize_weights(design) * (design.masks.expand_rows() if design.masks else 1)
        weighted, projections = basis * np.sqrt(information)[:, None], subspaces.projections
        values, vectors = np.linalg.eigh(projections @ (weighted @ weighted.mT) @ projections)
        is_used = np.arange(len(basis))[::-1] < np.einsum("fii->f", projections).round()[:, None]
        whiteners = vectors.mT * np.where(is_used, values, np.inf)[..., None] ** -0.5
        orthonormal = whiteners @ weighted
        return np.vecmat(np.matvec(whiteners, subspaces.contrasts), orthonormal), orthonormal

    def _compute_starts(
        self, design: Design, basis: Floats, level_count: int, projections: Floats, newton: BatchedNewton
    ) -> Floats:
        """Return the fit of the middle model, moved into each model's subspace."""
        values, vectors = np.linalg.eigh(projections[len(projections) // 2, level_count:, level_count:])
        try:
            middle_basis = vectors[:, values > 0.5].T @ basis[level_count:] / np.sqrt(design.row_count)
            eta = maximize_likelihood(design, middle_basis, self.family).eta
        except FitError:
            eta = maximize_likelihood(design, basis[:0], self.family).eta
        center = basis @ (eta - get_offset(design)) / design.row_count
        gradient, information = newton.compute_derivatives(center[None])
        return solve_in_subspaces(projections, information, gradient + information[0] @ center)

    def _compute_effects(
        self, design: Design, estimand: Estimand, basis: Floats, contrasts: Floats, theta: Floats
    ) -> tuple[Floats, Floats]:
        """Return the models' values of `estimand`, and the gradients of those in `theta`."""
        coefficient = np.einsum("fm,fm->f", contrasts, theta)
        if estimand is Estimand.COEFFICIENT:
            return coefficient, contrasts
        eta = theta @ basis + get_offset(design)
        average, by_eta, by_slope = compute_average_effect(self.family, design, eta, coefficient[:, None])
        return average, by_eta @ basis.T + by_slope.sum(axis=1, keepdims=True) * contrasts


def _compute_mean_weights(design: Design) -> Floats | float:
    """Return each fit's mean of the normalised weights, which is 1 unless it drops rows."""
    if design.masks is None or design.weights is None:
        return 1.0
    return np.asarray(design.masks.sum_values(normalize_weights(design)) / design.masks.row_counts)


def _find_offset_conflict(settings: Mapping[str, Any]) -> str | None:
    if "offset" in settings and "exposure" in settings:
        return "`exposure: x` means `offset: log(x)`. Remove one of the two."
    return None


_BINARY_INFO = EstimatorInfo(
    "",
    ("classical", "ml", *SANDWICH_KINDS),
    BinarySettings,
    estimands=tuple(Estimand),
    joint_test_methods=("bootstrap", "permutation", "score"),
    outcome_type="binary",
    stacked_parts=("rows", "fixed_effects"),
    select_rows=partial(select_regression_rows, outcome_bounds=(0, 1)),
)
_COUNT_INFO = replace(
    _BINARY_INFO,
    settings_type=CountSettings,
    scale="log-rate",
    outcome_type="count",
    select_rows=partial(select_regression_rows, outcome_bounds=(0,)),
    find_conflict=_find_offset_conflict,
)
LOGIT = LikelihoodEstimator(
    replace(_BINARY_INFO, name="logit", aliases=("logistic",), scale="log-odds"),
    families.LOGIT,
    corrects_small_groups=True,
)
PROBIT = LikelihoodEstimator(
    replace(_BINARY_INFO, name="probit", scale="probit"), families.PROBIT, corrects_small_groups=True
)
POISSON = LikelihoodEstimator(replace(_COUNT_INFO, name="poisson", aliases=("ppml",)), families.POISSON)
NEGATIVE_BINOMIAL = SingleModelAdapter(
    replace(_COUNT_INFO, name="negbin", aliases=("nbreg", "negative_binomial"), stacked_parts=()),
    fit_negative_binomial,
    1.5e-7,
    SCREENING_OLS,
)
UNCORRECTED_LOGIT = replace(LOGIT, corrects_small_groups=False)
UNCORRECTED_PROBIT = replace(PROBIT, corrects_small_groups=False)
UNCORRECTED_NEGATIVE_BINOMIAL = replace(NEGATIVE_BINOMIAL, fit_model=partial(fit_likelihood, None))
