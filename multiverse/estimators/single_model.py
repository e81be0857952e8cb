"""The adapter for estimators that fit one model at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Self

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, factorize_columns, group_indices_by_code, split_range
from multiverse.core.design import Design
from multiverse.core.estimator import BatchResult, BatchShape, Estimator, FitRequest
from multiverse.core.estimator_info import CovarianceSpec, EstimatorInfo
from multiverse.core.failures import FailureCode, FitError, SeparationError
from multiverse.core.notes import Note, NoteCode, make_dropped_rows_note
from multiverse.numerics.absorption import Absorber
from multiverse.numerics.effective_count import MIN_EFFECTIVE_COUNT, needs_correction
from multiverse.numerics.sandwich import (
    ZERO_VARIANCE_TOLERANCE,
    build_partition,
    compute_sandwich_variance,
    count_clusters,
    detect_degenerate_variance,
)
from multiverse.numerics.small_sample import CorrectedCovariance, WorkingRegression

_UNIDENTIFIED = (
    FailureCode.TOO_FEW_ROWS,
    FailureCode.CONSTANT_TREATMENT,
    FailureCode.COLLINEAR_TREATMENT,
    FailureCode.NOT_IDENTIFIED,
    FailureCode.NO_MATCHES,
    FailureCode.ONE_PERIOD,
)


@dataclass(frozen=True)
class ModelResult:
    """One estimand of one model."""

    estimate: float
    influence: Floats | None
    """One value for each row. Robust and clustered errors follow from these."""
    slope_count: int = 1
    """The coefficients other than the intercept and the fixed effects."""
    std_errors: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """By the text of an `se` option: a standard error and df that replace those of the influence values."""
    r_squared: float = np.nan
    notes: Sequence[Note] = ()
    build_working_regression: Callable[[], WorkingRegression] | None = None
    """For the small-sample formulas, where least squares on the model's design would not give its leverages."""
    design_weights: Floats | None = None
    """The a for which the estimate is about a·y, if the estimator has no `screening_estimator` to give it."""
    row_df: float = np.inf
    """A limit on the df of `robust` and `hc2_bm`, where the rows are independent only given estimated variances."""
    correct_variance: Callable[[CovarianceSpec], CorrectedCovariance | None] | None = None
    """The model's own small-sample variance under an `se` option, or None where that takes the conventional one."""
    sandwich_df: float = np.nan
    """If given, robust errors have these df, and clustered ones G − 1. They are otherwise referred to the normal."""
    failure_codes: Mapping[str, FailureCode] = field(default_factory=dict)
    """By the text of an `se` option: why this estimand has no result under it."""


@dataclass(frozen=True)
class StoredInfluence:
    """Every fit's influence values, of shape (F, rows)."""

    values: Floats

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self.values.nbytes

    def select_fits(self, fits: Ints) -> Self:
        """Return the influence values of `fits`."""
        return replace(self, values=self.values[fits])

    def compute_sums(self, coefficients: Floats) -> Floats:
        """Return the sums of influence values, of shape (J, rows)."""
        return np.asarray(coefficients @ self.values)

    def compute_products(self, get_vectors: Callable[[Ints | slice], Floats]) -> Floats:
        """Return the inner products of the influence values with J vectors, of shape (J, F)."""
        chunks = split_range(self.values.shape[1], 1_024)
        return np.asarray(sum(get_vectors(rows) @ self.values[:, rows].T for rows in chunks))


@dataclass(frozen=True)
class SharedWork:
    """In place of a function that fits one model: one that does what a batch's fits share, and returns a fitter.

    The fitter takes the index of a fit, which has the only estimand.
    """

    prepare_batch: Callable[[Design, FitRequest], Callable[[int], ModelResult]]


@dataclass(frozen=True)
class SingleModelAdapter:
    """An estimator made from a function that fits one model. Its robust errors refer to the normal distribution."""

    info: EstimatorInfo
    fit_model: Callable[[Design, FitRequest], Sequence[ModelResult]] | SharedWork
    """Given a design with only the model's covariates, returns a result for each of the request's estimands."""
    seconds_per_cell: float
    """The approximate seconds for one model, over its rows times its columns."""
    screening_estimator: Estimator | None = None
    """A linear estimator whose failures, redundant covariates and choice of formula hold for this one too."""

    def fit_batch(self, design: Design, request: FitRequest) -> BatchResult:
        """Fit each model of `request`."""
        result, influence = self.fit_models(design, request)
        return replace(result, influence=StoredInfluence(influence))

    def fit_models(self, design: Design, request: FitRequest) -> tuple[BatchResult, Floats]:
        """Return the results, and the influence values, of shape (F, rows)."""
        result = self._screen_models(design, request)
        influence, slope_counts = np.zeros((request.fit_count, design.row_count)), np.full(request.fit_count, np.nan)
        sandwich_df = np.full(request.fit_count, np.nan)
        conventional = replace(request, covariance_specs=[spec.conventional for spec in request.covariance_specs])
        separations, corrections = [], []
        prepare_batch = cache(lambda work: work.prepare_batch(design, conventional))
        for _, fits in group_indices_by_code(factorize_columns(request.included)[1]):
            if result.failure_code[:, fits].all():
                continue
            model_design = design.select_covariates(request.included[:, fits[0]])
            try:
                if isinstance(self.fit_model, SharedWork):
                    models = [prepare_batch(self.fit_model)(fit) for fit in fits.tolist()]
                else:
                    models = list(self.fit_model(model_design, conventional.select_fits(fits)))
                corrections += self._correct_models(result, fits, models, model_design, request.covariance_specs)
            except SeparationError as error:
                separations.append((fits, error.is_separated))
            except FitError as error:
                result.failure_code[:, fits] = error.failure_code
                if error.note:
                    result.notes[error.note][fits] = True
            except np.linalg.LinAlgError:
                result.failure_code[:, fits] = FailureCode.NOT_CONVERGED
            else:
                for index, model in zip(fits, models, strict=True):
                    _store_model(result, index, model, conventional.covariance_specs)
                    slope_counts[index], sandwich_df[index] = model.slope_count, model.sandwich_df
                    if model.influence is not None:
                        influence[index] = (
                            model.influence
                            if np.isfinite(model.influence.sum())
                            else np.nan_to_num(model.influence, posinf=0, neginf=0)
                        )
        has_sandwich_df = np.isnan(result.df) & ~np.isnan(sandwich_df)
        fill_from_influence(result, slice(None), design, influence, slope_counts, conventional)
        for df, is_replaced, spec in zip(result.df, has_sandwich_df, request.covariance_specs, strict=True):
            np.copyto(df, count_clusters(design, spec) - 1.0 if spec.clusters else sandwich_df, where=is_replaced)
        for spec_index, fit, (variance, df, is_exact) in corrections:
            result.apply_correction(spec_index, np.array([fit]), np.sqrt(variance[0, 0]), df[0], is_exact)
        for fits, is_separated in separations:
            reduced, influence[fits] = self._fit_without_rows(is_separated, design, request.select_fits(fits))
            result.assign_fits(fits, reduced)
        return result, influence

    def estimate_runtime(self, shape: BatchShape) -> float:
        """Return the approximate seconds for one call of `fit_batch`."""
        model_seconds = self.seconds_per_cell * (shape.row_count + 2_000) * (shape.column_count + 3)
        return 0.004 + 8e-8 * shape.row_count * shape.column_count + shape.fit_count * (5e-4 + model_seconds)

    def _screen_models(self, design: Design, request: FitRequest) -> BatchResult:
        """Return the result to fill in, with what the screening estimator found."""
        result = BatchResult.allocate(request)
        if not self.screening_estimator:
            return result
        screened = self.screening_estimator.fit_batch(design, request)
        if self.info.outcome_type != "number":
            screened.failure_code[screened.failure_code == FailureCode.PERFECT_FIT] = FailureCode.SEPARATION
        return replace(
            result,
            is_corrected=screened.is_corrected,
            design_variance=screened.design_variance,
            failure_code=screened.failure_code,
            is_redundant=screened.is_redundant,
        )

    def _correct_models(
        self,
        result: BatchResult,
        fits: Ints,
        models: Sequence[ModelResult],
        design: Design,
        specs: Sequence[CovarianceSpec],
    ) -> list[tuple[int, int, CorrectedCovariance]]:
        """Return the `se` option, the fit and the small-sample variance of each that needs one."""
        builders = filter(None, (model.build_working_regression for model in models))
        build_working = cache(next(builders, partial(WorkingRegression.from_design, design)))
        if not self.screening_estimator:
            a = models[0].design_weights
            if a is not None:
                result.design_variance[fits] = a @ a
            elif any(spec.is_correctable for spec in specs):
                a = build_working().a * np.sqrt(1.0 if design.weights is None else design.weights)
            result.is_corrected[:, fits] = [[a is not None and needs_correction(design, spec, a)] for spec in specs]
        corrections = []
        for fit, model in zip(fits.tolist(), models, strict=True):
            for index, spec in enumerate(specs):
                max_df = np.inf if spec.clusters else model.row_df
                if model.correct_variance:
                    result.is_corrected[index, fit] = False
                    if corrected := model.correct_variance(spec):
                        corrections.append((index, fit, corrected))
                elif result.is_corrected[index, fit] or (spec.is_adaptive and max_df < MIN_EFFECTIVE_COUNT):
                    influence = (
                        np.zeros(design.row_count) if model.influence is None else np.nan_to_num(model.influence)
                    )
                    corrected = build_working().correct_influence(design, spec, influence)
                    corrections.append((index, fit, corrected._replace(df=np.minimum(corrected.df, max_df))))
        return corrections

    def _fit_without_rows(self, is_separated: Bools, design: Design, request: FitRequest) -> tuple[BatchResult, Floats]:
        """Fit one model without its separated rows. It fails if only those rows identify the effect."""
        rows, influence = np.flatnonzero(~is_separated), np.zeros((request.fit_count, design.row_count))
        try:
            if len(rows) < 3:
                raise FitError(FailureCode.SEPARATION)
            reduced = design.take_rows(rows)
            result, influence[:, rows] = self.fit_models(reduced, request)
        except FitError:
            result = BatchResult.allocate(request)
            result.failure_code[:] = FailureCode.SEPARATION
        result.failure_code[np.isin(result.failure_code, _UNIDENTIFIED)] = FailureCode.SEPARATION
        if result.failure_code.all():
            return result, influence

        result.dropped_rows[:] += is_separated.sum()
        for counts, spec in zip(result.dropped_clusters, request.covariance_specs, strict=True):
            if spec.clusters:
                counts += count_clusters(design, spec) - count_clusters(reduced, spec)
        # Dropping rows can separate others, and one note counts them all.
        notes = [make_dropped_rows_note(NoteCode.SEPARATED_ROWS, int(result.dropped_rows[0]))]
        treated_count = sum(int(note.arguments[0]) for note in result.notes if note.code is NoteCode.SEPARATED_TREATED)
        if self.info.treatment_type == "binary":
            treated_count += int(design.treatment[is_separated].sum())
        if treated_count:
            notes.append(Note(NoteCode.SEPARATED_TREATED, (treated_count,)))
        counted_codes = (NoteCode.SEPARATED_ROWS, NoteCode.SEPARATED_TREATED)
        other_notes = {note: applies for note, applies in result.notes.items() if note.code not in counted_codes}
        return replace(result, notes=dict.fromkeys(notes, np.ones(request.fit_count, bool)) | other_notes), influence


def _store_model(result: BatchResult, index: int, model: ModelResult, specs: Sequence[CovarianceSpec]) -> None:
    result.estimate[index], result.r_squared[index] = model.estimate, model.r_squared
    for note in model.notes:
        result.notes[note][index] = True
    for std_errors, df, spec in zip(result.std_error, result.df, specs, strict=True):
        std_errors[index], df[index] = model.std_errors.get(str(spec), (np.nan, np.nan))
    for failure_codes, spec in zip(result.failure_code, specs, strict=True):
        failure_codes[index] = model.failure_codes.get(str(spec), failure_codes[index])


def compute_sandwich_errors(
    design: Design, request: FitRequest, influence: Floats, slope_count: int, row_df: float
) -> dict[str, tuple[float, float]]:
    """Return the standard error and df of each robust or clustered option, with G − 1 df or else `row_df`."""
    request = replace(request.select_fits(np.arange(1)), partitions=())
    result = BatchResult.allocate(request)
    fill_from_influence(result, slice(None), design, influence[None], np.array([slope_count], float), request)
    return {
        str(spec): (float(std_error), float(count_clusters(design, spec)) - 1 if spec.clusters else row_df)
        for spec, (std_error,) in zip(request.covariance_specs, result.std_error, strict=True)
    }


def fill_from_influence(
    result: BatchResult,
    fits: slice | Ints,
    design: Design,
    influence: Floats,
    slope_counts: Floats,
    request: FitRequest,
) -> None:
    """Fill in the influence norms of `fits`, and each of their standard errors that has no df yet."""
    squares = np.vecdot(influence, influence)

    def compute_meat(partition: str) -> Floats:
        if not partition:
            return np.asarray(squares)
        chunks = build_partition(design, partition).iterate_sums(lambda rows: influence[:, rows], len(influence))
        total = np.asarray(sum(np.einsum("fg,fg->f", sums, sums) for sums in chunks))
        return np.where(total > ZERO_VARIANCE_TOLERANCE * squares, total, 0)

    for norms, partition in zip(result.influence_norms, request.partitions, strict=True):
        norms[fits] = np.sqrt(compute_meat(partition))
    absorber = Absorber(design.fixed_effects, None, design.row_count)
    for index, spec in enumerate(request.covariance_specs):
        std_errors, df, failure_codes = result.std_error[index], result.df[index], result.failure_code[index]
        is_missing = np.isnan(df[fits])
        if is_missing.any():
            absorbed_count = absorber.count_non_nested_parameters([design.clusters[name] for name in spec.clusters])
            variance = compute_sandwich_variance(
                design, spec, compute_meat, slope_counts + absorbed_count, design.masks
            )
            std_errors[fits] = np.where(is_missing, np.sqrt(variance.clip(min=0)), std_errors[fits])
            df[fits] = np.where(is_missing, np.inf, df[fits])
        is_ok = failure_codes[fits] == FailureCode.NONE
        failure_codes[fits] = np.where(is_ok, detect_degenerate_variance(design, spec), failure_codes[fits])
