"""The contract between the engine and an estimator.

A batch has F fits. Each is a covariate set and an estimand, and fits that differ only in the estimand share their work.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints
from multiverse.core.design import Design
from multiverse.core.estimator_info import CovarianceSpec, EstimatorInfo
from multiverse.core.failures import FailureCode, assign_first_failure
from multiverse.core.notes import Note, NoteCode
from multiverse.core.run_cache import RunCache

FIT_ARRAYS = (
    "estimate", "r_squared", "std_error", "df", "first_stage_f", "failure_code", "influence_norms", "dropped_rows",
    "dropped_clusters", "is_corrected", "conventional_std_error", "conventional_df", "design_variance",
)  # fmt: skip
"""The fields of `BatchResult` that hold results. Their last axis is the fits."""


@dataclass(frozen=True)
class FitRequest:
    """The F fits to make on a design, under S `se` options."""

    included: Bools
    """(covariate blocks, F)"""
    estimands: Ints
    """(F,): values of `Estimand`."""
    covariance_specs: Sequence[CovarianceSpec]
    partitions: Sequence[str] = ()
    """The groupings of rows for which the norms of the influence values are needed."""
    diagnostics_alpha: float | None = None
    """The level of the estimator's diagnostic tests. None skips them."""
    cache: RunCache = field(default_factory=RunCache)
    imposes_null: bool = False
    """Whether the influence values are to be the scores at an effect of 0, for an estimator with the `score` test."""

    @property
    def fit_count(self) -> int:
        """F."""
        return len(self.estimands)

    def select_fits(self, indices: Ints) -> Self:
        """Return the request for the fits at `indices`."""
        return replace(self, included=self.included[:, indices], estimands=self.estimands[indices])


class BatchShape(NamedTuple):
    """The size of a batch, from which its runtime is estimated."""

    row_count: int
    column_count: int
    fit_count: int
    covariance_specs: Sequence[CovarianceSpec]
    is_stacked: bool = False
    min_cluster_count: int = 0
    level_count: int = 0
    """The levels of all fixed effects."""


class InfluenceOperator(Protocol):
    """The compact state from which a batch's influence values follow."""

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""

    def select_fits(self, fits: Ints) -> Self:
        """Return the influence values of `fits`."""

    def compute_sums(self, coefficients: Floats) -> Floats:
        """Return the sums of influence values, of shape (J, rows), for `coefficients` of shape (J, F)."""

    def compute_products(self, get_vectors: Callable[[Ints | slice], Floats]) -> Floats:
        """Return each fit's inner products with J vectors, (J, F). `get_vectors` gives those on some of the rows."""


class ReducedForm(Protocol):
    """The compact state from which the Anderson–Rubin moments of a batch's F fits on L instruments follow."""

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""

    @property
    def moments(self) -> Floats:
        """(2, L, F): the moments of the outcome and of the treatment."""

    def compute_scores(self, coefficients: Floats) -> Floats:
        """Return the weighted sums of the moments' scores, of shape (2, L, rows), for `coefficients` (2, F)."""


@dataclass(frozen=True)
class BatchResult:
    """The results of F fits under S `se` options."""

    estimate: Floats
    """(F,)"""
    r_squared: Floats
    """(F,)"""
    std_error: Floats
    """(S, F), as are the next three."""
    df: Floats
    first_stage_f: Floats
    failure_code: Ints
    is_corrected: Bools
    """(S, F): whether the small-sample formula was used. The next two then hold the conventional one's results."""
    conventional_std_error: Floats
    conventional_df: Floats
    design_variance: Floats
    """(F,): ‖a‖², where the estimate, or that of the linear model with the same design, is a·y."""
    influence_norms: Floats
    """(partitions, F): the length of the influence values after summing within groups; 0 where they vanish."""
    dropped_rows: Ints
    """(F,): how many rows of the design each fit leaves out."""
    dropped_clusters: Ints
    """(S, F): by how much that lowers the number of clusters."""
    is_redundant: Bools
    """(covariate blocks, F): which blocks lost a column."""
    notes: Mapping[Note, Bools]
    """Each note, with the fits that it applies to."""
    statistics: Mapping[str, Floats]
    """Further statistics of the fits, each of shape (F,)."""
    diagnostics: Mapping[str, Floats]
    """Diagnostic tests, each of shape (S, F)."""
    influence: InfluenceOperator | None = None
    reduced_form: ReducedForm | None = None
    """Present if the treatment is instrumented and is the only endogenous regressor."""

    @classmethod
    def allocate(cls, request: FitRequest) -> Self:
        """Return the arrays for `request`, for an estimator to fill in."""
        fit_count = request.fit_count
        shape = len(request.covariance_specs), fit_count
        return cls(
            estimate=np.full(fit_count, np.nan),
            r_squared=np.full(fit_count, np.nan),
            std_error=np.full(shape, np.nan),
            df=np.full(shape, np.nan),
            first_stage_f=np.full(shape, np.nan),
            failure_code=np.zeros(shape, np.int8),
            is_corrected=np.zeros(shape, bool),
            conventional_std_error=np.full(shape, np.nan),
            conventional_df=np.full(shape, np.nan),
            design_variance=np.full(fit_count, np.nan),
            influence_norms=np.zeros((len(request.partitions), fit_count)),
            dropped_rows=np.zeros(fit_count, np.int32),
            dropped_clusters=np.zeros(shape, np.int32),
            is_redundant=np.zeros(request.included.shape, bool),
            notes=defaultdict(lambda: np.zeros(fit_count, bool)),
            statistics=defaultdict(lambda: np.full(fit_count, np.nan)),
            diagnostics=defaultdict(lambda: np.full(shape, np.nan)),
        )

    def assign_fits(self, indices: Ints, other: BatchResult) -> None:
        """Overwrite the fits at `indices` with those of `other`."""
        for name in (*FIT_ARRAYS, "is_redundant"):
            getattr(self, name)[..., indices] = getattr(other, name)
        for note, applies in other.notes.items():
            self.notes[note][indices] = applies
        for name, values in other.diagnostics.items():
            self.diagnostics[name][:, indices] = values

    def apply_correction(self, spec_index: int, fits: Ints, std_error: Floats, df: Floats, is_exact: bool) -> None:
        """Replace the conventional errors of `fits` by small-sample ones. A `df` of NaN fails the fit."""
        if not is_exact:
            self.notes[Note(NoteCode.APPROXIMATE_LEVERAGE)][fits] = True
        cells = spec_index, fits
        self.is_corrected[cells] = True
        self.conventional_std_error[cells], self.conventional_df[cells] = self.std_error[cells], self.df[cells]
        self.std_error[cells], self.df[cells] = std_error, df
        self.failure_code[cells] = assign_first_failure(
            (np.isnan(df) & (std_error > 0), FailureCode.FULL_LEVERAGE), earlier=self.failure_code[cells]
        )


class Estimator(Protocol):
    """Fits many covariate sets on one design, whose settings are of the type that `info` declares."""

    @property
    def info(self) -> EstimatorInfo:
        """The declaration that specs are checked against."""

    def fit_batch(self, design: Design, request: FitRequest) -> BatchResult:
        """Fit each model of `request`, raising `FitError` if none can be fitted."""

    def estimate_runtime(self, shape: BatchShape) -> float:
        """Return the approximate seconds for one call of `fit_batch`."""
