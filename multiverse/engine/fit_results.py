"""The immutable results of fitting a set of specifications."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, group_indices_by_code
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.core.intervals import build_interval
from multiverse.core.summary import Interval
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.engine.planning import separate_fits
from multiverse.engine.reduced_form_sums import ReducedFormSource
from multiverse.specification.specifications import Specifications


class CovarianceSource(Protocol):
    """The joint sampling variation of the estimates, in their reported units.

    A partition names the cluster variable within which rows are dependent; "" stands for independent rows.
    """

    def get_norms(self, spec_indices: Ints, partitions: Sequence[str]) -> Floats:
        """Return each estimate's uncorrected standard deviation, or 0 if unknown, with shape (P, specifications)."""

    def compute_covariance(self, spec_indices: Ints, coefficients: Floats, partitions: Sequence[str]) -> Floats:
        """Return the uncorrected covariance of J weighted sums of the estimates under each of P partitions.

        `coefficients` has shape (P, J, specifications), and the result (P, J, J).
        """


@dataclass(frozen=True, eq=False)
class FitResults:
    """Read-only arrays of shape (K,) for K specifications, with NaN for those that failed or were not selected."""

    specifications: Specifications
    is_selected: Bools
    """Whether a fit was attempted."""
    is_ok: Bools
    estimate: Floats
    std_error: Floats
    df: Floats
    is_corrected: Bools
    """Whether the small-sample formula was used. Unless it or a floor was, the next two repeat `std_error` and `df`."""
    conventional_std_error: Floats
    conventional_df: Floats
    is_floored: Bools
    """Whether the classical error replaced a smaller `robust` one, because few events are expected."""
    design_variance: Floats
    """‖a‖² in the reported units, where the estimate is a·y; NaN for an estimator that has no a."""
    r_squared: Floats
    first_stage_f: Floats
    n: Ints
    n_clusters: Floats
    scale_factor: Floats
    """The multiplier from the data's units to the reported units."""
    scale_error_ratio: Floats
    """`std_error` over what it would be if `scale_factor` were known. `conventional_std_error` takes it as known."""
    statistics: Mapping[str, Floats]
    """Further statistics that some estimators return."""
    diagnostics: Mapping[str, Floats]
    """Anderson–Rubin sets and over-identification tests; empty if no model has instruments."""
    notes: Sequence[str]
    note_indices: Ints
    covariance_specs: Sequence[CovarianceSpec]
    covariance_indices: Ints
    batches: Sequence[Batch]
    batch_indices: Ints
    fit_indices: Ints
    """Each specification's column in the `included` matrix of its batch."""
    cluster_counts: Floats
    """(covariance_specs, K): the number of clusters that each `se` option has, or would have, in each one's rows."""
    covariance_source: CovarianceSource
    is_format_1: bool
    """Whether they refit results of format 1, in which every interval and test of significance was Wald's."""
    samples: SampleSelector
    reduced_form_source: ReducedFormSource

    def __post_init__(self) -> None:
        for value in (*vars(self).values(), *self.statistics.values(), *self.diagnostics.values()):
            if isinstance(value, np.ndarray):
                value.setflags(write=False)

    def get_se_method(self, spec_index: int) -> str:
        """Return the name of the formula behind a specification's standard error."""
        if self.is_floored[spec_index]:
            return "classical"
        spec = self.covariance_specs[int(self.covariance_indices[spec_index])]
        return (spec.corrected if self.is_corrected[spec_index] else spec.conventional).kind

    def build_conventional_interval(self, spec_index: int, alpha: float) -> Interval:
        """Return a specification's interval under the conventional formula."""
        std_error, df = self.conventional_std_error[spec_index], self.conventional_df[spec_index]
        return build_interval(self.estimate[spec_index], std_error, df, alpha)

    def find_covariance_variants(self, spec_indices: Ints, covariance_index: int) -> Ints:
        """Return the index of each specification's model under another `se` option, or -1 if it has no result."""
        is_candidate = (self.covariance_indices == covariance_index) & self.is_ok
        return self.specifications.find_covariance_variants(spec_indices, is_candidate)

    def iterate_batches(self, spec_indices: Ints) -> Iterator[Batch]:
        """Yield batches with the fits of `spec_indices`, each with one model and one set of rows."""
        for batch_index, members in group_indices_by_code(self.batch_indices[spec_indices]):
            batch = self.batches[batch_index]
            if batch.is_stack:
                fits = self.fit_indices[spec_indices[members]]
                yield from separate_fits(batch, self.samples, np.bincount(fits, minlength=len(batch.estimands)) > 0)
            else:
                yield batch

    def select_instrumented_models(self, spec_indices: Ints) -> Ints:
        """Return those of `spec_indices` that were fitted with instruments."""
        return spec_indices.compress(self.specifications.is_instrumented[spec_indices] & self.is_ok[spec_indices])
