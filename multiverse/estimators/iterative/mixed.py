"""The linear mixed model by REML."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints
from multiverse.core.design import Design
from multiverse.core.estimator import FitRequest
from multiverse.core.failures import FailureCode, FitError
from multiverse.core.notes import Note, NoteCode
from multiverse.core.settings import EstimatorSettings, declare_setting
from multiverse.estimators.iterative.standardized import ITERATIVE_INFO, StandardizedBatch
from multiverse.estimators.linear.estimator import SCREENING_OLS
from multiverse.estimators.single_model import ModelResult, SharedWork, SingleModelAdapter
from multiverse.numerics.reduction import orthonormalize_columns
from multiverse.numerics.regressors import build_regressor_basis
from multiverse.numerics.reml import Profile, RemlCriterion
from multiverse.numerics.small_sample import WorkingRegression

_SINGULARITY_TOLERANCE = 1e-4
"""A relative standard deviation under this counts as 0, as in lme4."""
_MAX_CHUNK_CELLS = 100_000


@dataclass(frozen=True, kw_only=True)
class MixedSettings(EstimatorSettings):
    """The groups, and the terms whose slopes vary among them."""

    groups: Ints = declare_setting("groups", required=True)
    random_slopes: Floats | None = declare_setting("terms")


class _Solutions(NamedTuple):
    """The REML fits of F models. `directions` are the contrasts times the inverse information."""

    is_converged: Bools
    factors: Floats
    coefficients: Floats
    directions: Floats
    variances: Floats
    df: Floats


class _MixedBatch:
    """The mixed models of one design. Calling it returns one fit."""

    def __init__(self, design: Design[MixedSettings], request: FitRequest, use_satterthwaite: bool = True) -> None:
        self.groups, self.use_satterthwaite = design.settings.groups, use_satterthwaite
        if not 0 < self.groups.max() < design.row_count - 1:
            raise FitError(FailureCode.SINGLE_CLUSTER if self.groups.max() == 0 else FailureCode.TOO_FEW_ROWS)
        self.batch = batch = StandardizedBatch(design, request.included)
        # The covariance is unstructured, so any basis of the random columns gives the same model.
        slopes = design.settings.random_slopes
        slopes = np.empty((0, design.row_count)) if slopes is None else build_regressor_basis(design, slopes).basis
        self.random = np.vstack([np.ones(design.row_count), slopes * np.sqrt(design.row_count)])
        self.criterion = RemlCriterion(batch.basis, batch.outcome, batch.projections, self.random, self.groups)
        self.chunk_size = max(_MAX_CHUNK_CELLS // (len(self.criterion.squares) + len(batch.basis) ** 2), 1)
        self.solved_chunks: dict[int, _Solutions] = {}

    def _solve_models(self, models: Ints) -> _Solutions:
        criterion, contrasts = self.criterion, self.batch.contrasts[models]
        parameters, is_converged = criterion.find_minima(models)
        profile = criterion.compute_profile(models, parameters)

        def compute_variances(fits: Profile) -> Floats:
            return np.asarray(
                fits.residual_variance * np.vecdot(np.matvec(fits.inverse_information, contrasts), contrasts)
            )

        estimate_variance = partial(criterion.compute_statistic_variances, models, parameters)
        variances, df = compute_variances(profile), np.full(len(models), np.inf)
        if self.use_satterthwaite:
            # 2/df is the variance of the logarithm of the estimate's variance, from the residual variance and from Λ.
            df = 1 / (1 / criterion.df[models] + estimate_variance(lambda fits: np.log(compute_variances(fits))) / 2)
        else:
            # Format 1 has statsmodels' error, from the joint information of the coefficients and Λ.
            variances = variances + estimate_variance(lambda fits: np.vecdot(contrasts, fits.coefficients))
        coefficients = profile.coefficients + self.batch.projections[models] @ criterion.outcome_coordinates
        directions = np.matvec(profile.inverse_information, contrasts)
        return _Solutions(is_converged, criterion.unpack_factors(parameters), coefficients, directions, variances, df)

    def __call__(self, fit: int) -> ModelResult:
        batch, (chunk, index) = self.batch, divmod(fit, self.chunk_size)
        if chunk not in self.solved_chunks:
            models = np.arange(chunk * self.chunk_size, min((chunk + 1) * self.chunk_size, len(batch.contrasts)))
            self.solved_chunks[chunk] = self._solve_models(models)
        solutions = self.solved_chunks[chunk]
        if not solutions.is_converged[index]:
            raise FitError(FailureCode.NOT_CONVERGED)
        factor, coefficients, direction = (
            solutions.factors[index],
            solutions.coefficients[index],
            solutions.directions[index],
        )
        residual = np.append(self.criterion.outcome_coordinates - coefficients, 1)
        weights, residuals = self._whiten_columns(np.array([np.append(direction, 0), residual]), factor)
        deviations, notes = np.linalg.svd(factor, compute_uv=False), []
        if deviations[-1] < _SINGULARITY_TOLERANCE:
            is_zero = deviations[0] < _SINGULARITY_TOLERANCE
            notes.append(Note(NoteCode.ZERO_GROUP_VARIANCE if is_zero else NoteCode.SINGULAR_COVARIANCE))

        def build_working_regression() -> WorkingRegression:
            whitened = self._whiten_columns(np.pad(batch.build_frame(fit), ((0, 0), (0, 1))), factor)
            return WorkingRegression(weights, orthonormalize_columns(whitened)[0], None, None)

        return ModelResult(
            estimate=float(batch.contrasts[fit] @ coefficients),
            influence=weights * residuals,
            slope_count=round(float(batch.projections[fit].trace())) - 1,
            std_errors={"classical": (float(np.sqrt(solutions.variances[index])), float(solutions.df[index]))},
            notes=notes,
            build_working_regression=build_working_regression,
            row_df=float(solutions.df[index]),
            sandwich_df=np.inf,
        )

    def _whiten_columns(self, coordinates: Floats, factor: Floats) -> Floats:
        """Return V^(−1/2) times the columns with these `coordinates` in the criterion's, where `factor` is Λ."""
        criterion = self.criterion
        values, vectors = np.linalg.eigh(factor.T @ criterion.class_products @ factor)
        roots = np.sqrt(1 + values.clip(min=0))
        shrinkage = (factor @ (vectors / (roots * (1 + roots))[:, None] @ vectors.mT) @ factor.T)[criterion.classes]
        effects = (shrinkage @ (criterion.cross_products @ coordinates.T)).T
        columns: Floats = coordinates @ criterion.columns
        for index, random in enumerate(self.random):
            by_row = effects[:, index].take(self.groups, axis=1)
            columns -= by_row * random if index else by_row
        return columns


MIXED = SingleModelAdapter(
    replace(
        ITERATIVE_INFO,
        name="mixed",
        default_covariance_kind="classical",
        settings_type=MixedSettings,
        aliases=("multilevel",),
    ),
    SharedWork(_MixedBatch),
    3e-9,
    SCREENING_OLS,
)
MIXED_WITH_NORMAL_TESTS = replace(MIXED, fit_model=SharedWork(partial(_MixedBatch, use_satterthwaite=False)))
