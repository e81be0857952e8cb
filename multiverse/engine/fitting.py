"""Fitting of a set of specifications, batch by batch, into `FitResults`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from multiverse.core.arrays import Floats, Ints
from multiverse.core.estimator import Estimator
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.core.failures import FAILURE_MESSAGES, FailureCode
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.engine.batch_fitting import BatchFitter, FittedBatch
from multiverse.engine.executor import TaskExecutor
from multiverse.engine.fit_results import FitResults
from multiverse.engine.influence_covariance import InfluenceCovariance
from multiverse.engine.planning import plan_batches, replan_fits
from multiverse.engine.rare_events import apply_classical_floor
from multiverse.engine.reduced_form_sums import ReducedFormSource
from multiverse.engine.resuming import fit_batches
from multiverse.engine.standardization import add_scale_error, compute_scale_factor
from multiverse.estimators.linear.diagnostics import BOUND_COLUMNS
from multiverse.specification.specifications import Specifications

MAX_INFLUENCE_BYTES = 500_000_000
"""The memory limit beyond which a batch's influence values are evicted, to be recomputed on demand."""


def fit_specifications(
    specifications: Specifications,
    samples: SampleSelector,
    estimators: Mapping[str, Estimator],
    executor: TaskExecutor,
    standardize: bool = False,
    selection: Ints | None = None,
    diagnostics_alpha: float | None = None,
    is_format_1: bool = False,
) -> FitResults:
    """Fit the specifications at the indices in `selection`, or all of them, with diagnostics at `diagnostics_alpha`."""
    models, model_indices = specifications.models, specifications.model_indices
    covariance_specs = sorted({resolved.se_option.spec for resolved in models}, key=str)
    covariance_indices = np.array([covariance_specs.index(resolved.se_option.spec) for resolved in models])
    clusters = {
        str(term): term
        for resolved in models
        for term in (*resolved.se_option.clusters, *resolved.model.grouping_terms)
    }
    partitions = sorted({*clusters, *(*spec.partitions for spec in covariance_specs)})
    scale_factors = [compute_scale_factor(samples, resolved.model) if standardize else 1.0 for resolved in models]

    batches = plan_selection(specifications, samples, estimators, selection)
    fitter = BatchFitter(samples, list(clusters.values()), partitions, diagnostics_alpha)
    collector = _ResultCollector(np.array(scale_factors)[model_indices], covariance_specs, len(partitions))
    fitted_batches = fit_with_fallback(batches, fitter, executor)
    batches = []
    for batch, fitted_batch in fitted_batches:
        collector.add_batch(len(batches), batch, fitted_batch)
        batches.append(batch)
    collector.mask_failures()
    batches[0].cache.clear()

    covariance_source = InfluenceCovariance(
        samples=samples,
        clusters=clusters,
        partitions=partitions,
        norms=collector.influence_norms,
        scale_factor=collector.scale_factor,
        batch_indices=collector.batch_indices,
        fit_indices=collector.fit_indices,
        batches=batches,
        retained_batches=collector.retained_batches,
        refit_batch=replace(fitter, diagnostics_alpha=None).fit_batch,
        jobs=executor.jobs,
    )
    fits = FitResults(
        specifications=specifications,
        is_selected=collector.is_selected,
        is_ok=collector.is_selected & (collector.failure_code == FailureCode.NONE),
        estimate=collector.estimate,
        std_error=collector.std_error,
        df=collector.df,
        is_corrected=collector.is_corrected,
        conventional_std_error=collector.select_conventional(collector.conventional_std_error, collector.std_error),
        conventional_df=collector.select_conventional(collector.conventional_df, collector.df),
        is_floored=np.zeros(len(specifications), bool),
        design_variance=collector.design_variance,
        r_squared=collector.r_squared,
        first_stage_f=collector.first_stage_f,
        n=collector.n,
        n_clusters=collector.n_clusters,
        scale_factor=collector.scale_factor,
        scale_error_ratio=np.ones(len(specifications)),
        statistics=dict(collector.statistics),
        diagnostics=dict(collector.diagnostics),
        notes=tuple(collector.notes),
        note_indices=collector.note_indices,
        covariance_specs=tuple(covariance_specs),
        covariance_indices=covariance_indices[model_indices],
        batches=tuple(batches),
        batch_indices=collector.batch_indices,
        fit_indices=collector.fit_indices,
        cluster_counts=collector.cluster_counts,
        covariance_source=covariance_source,
        is_format_1=is_format_1,
        samples=samples,
        reduced_form_source=ReducedFormSource(covariance_source),
    )
    if is_format_1:
        return fits
    # The refit takes no checkpoints, which it would count as further fits.
    refit = partial(
        fit_specifications,
        samples=samples,
        estimators=estimators,
        executor=TaskExecutor(executor.jobs),
        standardize=standardize,
    )
    fits = apply_classical_floor(fits, refit)
    return add_scale_error(fits, covariance_source) if standardize else fits


def fit_with_fallback(
    batches: Sequence[Batch], fitter: BatchFitter, executor: TaskExecutor
) -> Iterator[tuple[Batch, FittedBatch]]:
    """Yield each batch with its results, and then further batches whose results replace those that a stack failed."""
    retries: list[Batch] = []
    for fitted_batch, batch in zip(fit_batches(batches, fitter, executor), batches, strict=True):
        yield batch, fitted_batch
        if batch.is_stack:
            is_failed = fitted_batch.result.failure_code[batch.covariance_indices, batch.fit_indices] > 0
            retries += replan_fits(batch, fitter.samples, np.bincount(batch.fit_indices, is_failed) > 0)
    if retries:
        yield from fit_with_fallback(retries, fitter, executor)


def plan_selection(
    specifications: Specifications, samples: SampleSelector, estimators: Mapping[str, Estimator], selection: Ints | None
) -> list[Batch]:
    """Return the batches that fit `selection`, whose `spec_indices` refer to all of `specifications`."""
    if selection is None:
        return plan_batches(specifications, samples, estimators)
    batches = plan_batches(specifications.select_subset(selection), samples, estimators)
    return [replace(batch, spec_indices=selection[batch.spec_indices]) for batch in batches]


class _ResultCollector:
    """The arrays of `FitResults` while they are being filled."""

    def __init__(self, scale_factor: Floats, covariance_specs: Sequence[CovarianceSpec], partition_count: int) -> None:
        count = len(scale_factor)
        self.scale_factor, self.covariance_specs = scale_factor, covariance_specs
        self.estimate, self.std_error, self.df = np.full((3, count), np.nan)
        self.r_squared, self.first_stage_f, self.n_clusters = np.full((3, count), np.nan)
        self.n, self.note_indices, self.batch_indices, self.fit_indices = np.zeros((4, count), np.int32)
        self.influence_norms = np.zeros((partition_count, count))
        self.failure_code = np.zeros(count, np.int8)
        self.conventional_std_error, self.conventional_df, self.design_variance = np.full((3, count), np.nan)
        self.is_selected = np.zeros(count, bool)
        self.is_corrected = np.zeros(count, bool)
        self.notes = {"": 0}
        self.statistics: dict[str, Floats] = defaultdict(lambda: np.full(count, np.nan))
        self.diagnostics: dict[str, Floats] = defaultdict(lambda: np.full(count, np.nan))
        self.cluster_counts = np.full((len(covariance_specs), count), np.nan, np.float32)
        self.retained_batches: dict[int, FittedBatch] = {}
        self._influence_bytes = 0

    def add_batch(self, batch_index: int, batch: Batch, fitted_batch: FittedBatch) -> None:
        """Copy the results of one batch to the specifications that it serves."""
        result, indices = fitted_batch.result, batch.spec_indices
        fits, covariances = batch.fit_indices, batch.covariance_indices
        scale_factor = self.scale_factor[indices]
        self.is_selected[indices] = True
        self.batch_indices[indices], self.fit_indices[indices] = batch_index, fits
        self.estimate[indices] = result.estimate[fits] * scale_factor
        self.std_error[indices] = result.std_error[covariances, fits] * scale_factor
        self.df[indices] = result.df[covariances, fits]
        self.design_variance[indices] = result.design_variance[fits] * scale_factor**2
        if result.is_corrected.any() or self.is_corrected[indices].any():
            conventional = result.conventional_std_error[covariances, fits]
            self.is_corrected[indices] = result.is_corrected[covariances, fits]
            self.conventional_std_error[indices] = np.where(conventional > 0, conventional * scale_factor, np.nan)
            self.conventional_df[indices] = result.conventional_df[covariances, fits]
        self.first_stage_f[indices] = result.first_stage_f[covariances, fits]
        self.r_squared[indices] = result.r_squared[fits]
        self.failure_code[indices] = result.failure_code[covariances, fits]
        self.influence_norms[:, indices] = result.influence_norms[:, fits] * scale_factor
        for name, values in result.statistics.items():
            self.statistics[name][indices] = values[fits]
        for name, values in result.diagnostics.items():
            self.diagnostics[name][indices] = values[covariances, fits] * (scale_factor if name in BOUND_COLUMNS else 1)
        self.n[indices] = len(fitted_batch.rows) - result.dropped_rows[fits]
        if any(spec.clusters for spec in self.covariance_specs):
            for counts, spec in zip(self.cluster_counts, self.covariance_specs, strict=True):
                if spec.clusters and fitted_batch.cluster_counts:
                    counts[indices] = np.min(
                        [fitted_batch.cluster_counts[name][fits] for name in spec.clusters], axis=0
                    )
                elif spec.clusters:
                    counts[indices] = 0
            options = np.array(list(map(self.covariance_specs.index, batch.covariance_specs)))[covariances]
            self.n_clusters[indices] = (
                self.cluster_counts[options, indices] - result.dropped_clusters[covariances, fits]
            )
        note_indices = np.array([self._register_note(note) for note in fitted_batch.notes])
        self.note_indices[indices] = note_indices[fitted_batch.note_indices[fits]]
        if fitted_batch.influence:
            self._influence_bytes += fitted_batch.influence.nbytes + fitted_batch.rows.nbytes
            self._influence_bytes += fitted_batch.reduced_form.nbytes if fitted_batch.reduced_form else 0
            if self._influence_bytes <= MAX_INFLUENCE_BYTES or batch_index == 0:
                self.retained_batches[batch_index] = fitted_batch

    def mask_failures(self) -> None:
        """Replace the numbers of each failed specification by NaN, and its note by the reason."""
        is_failed = self.failure_code != FailureCode.NONE
        self.is_corrected &= ~is_failed
        for values in (
            self.estimate,
            self.std_error,
            self.df,
            self.r_squared,
            self.first_stage_f,
            *self.diagnostics.values(),
        ):
            values[is_failed] = np.nan
        # The note of a RAISED failure already holds the exception's message.
        for code in set(np.unique(self.failure_code[is_failed]).tolist()) - {FailureCode.RAISED}:
            self.note_indices[self.failure_code == code] = self._register_note(FAILURE_MESSAGES[FailureCode(code)])

    def select_conventional(self, conventional: Floats, reported: Floats) -> Floats:
        """Return `conventional` for the specifications that were corrected, and `reported` for the others."""
        return np.where(self.is_corrected, conventional, reported)

    def _register_note(self, note: str) -> int:
        return self.notes.setdefault(note, len(self.notes))
