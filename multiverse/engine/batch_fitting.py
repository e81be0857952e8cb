"""Fits one batch. Whatever stops a model becomes its failure code."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from multiverse.core.arrays import Bools, Ints, factorize_columns
from multiverse.core.design import Design
from multiverse.core.estimator import BatchResult, FitRequest, InfluenceOperator, ReducedForm
from multiverse.core.failures import FailureCode, FitError, assign_first_failure
from multiverse.core.notes import Note, NoteCode
from multiverse.design.builder import DesignLayout
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.expressions.terms import Term

_MIN_ROWS = 3


@dataclass(frozen=True)
class FittedBatch:
    """A batch's results, with its rows and the text of its notes."""

    result: BatchResult
    influence: InfluenceOperator | None
    """Apart from `result`, so that it can be evicted."""
    rows: Ints
    cluster_counts: dict[str, Ints]
    """The number of clusters of each partition in each fit's rows."""
    notes: Sequence[str]
    note_indices: Ints
    """(F,): each fit's index in `notes`."""
    reduced_form: ReducedForm | None = None
    """Evicted with `influence`."""


@dataclass(frozen=True)
class BatchFitter:
    """What the batches of a run have in common."""

    samples: SampleSelector
    clusters: Sequence[Term]
    partitions: Sequence[str]
    """Those under which the norm of each fit's influence values is needed."""
    diagnostics_alpha: float | None
    imposes_null: bool = False

    def fit_batch(self, batch: Batch) -> FittedBatch:
        """Fit `batch` on its rows."""
        rows, row_notes, failure_if_empty = batch.select_rows(self.samples)
        if len(rows) < _MIN_ROWS:
            request = FitRequest(batch.included[:0], batch.estimands, batch.covariance_specs, self.partitions)
            result = _detach_result(_build_failed_result(request, failure_if_empty))
            return FittedBatch(result, None, rows, {}, [""], np.zeros(request.fit_count, np.intp))
        layout = batch.build_layout(self.samples, rows, self.clusters)
        included = layout.select_blocks(batch.included)
        result = fit_design(batch, layout.design, included, self.partitions, self.diagnostics_alpha, self.imposes_null)
        masks = layout.design.masks
        if masks:
            result.dropped_rows[:] = len(rows) - masks.row_counts
        cluster_counts = {
            name: masks.count_groups(codes) if masks else np.broadcast_to(codes.max() + 1, len(batch.estimands))
            for name, codes in layout.design.clusters.items()
        }
        notes, note_indices = _format_notes(result, row_notes, layout)
        return FittedBatch(
            _detach_result(result), result.influence, rows, cluster_counts, notes, note_indices, result.reduced_form
        )


def fit_design(
    batch: Batch,
    design: Design,
    included: Bools,
    partitions: Sequence[str] = (),
    diagnostics_alpha: float | None = None,
    imposes_null: bool = False,
) -> BatchResult:
    """Fit the models of `batch` on `design`, which may be a resample of its own."""
    request = FitRequest(
        included, batch.estimands, batch.covariance_specs, partitions, diagnostics_alpha, batch.cache, imposes_null
    )
    try:
        with np.errstate(all="ignore"):
            result = batch.estimator.fit_batch(design, request)
    except FitError as error:
        return _build_failed_result(request, error.failure_code)
    except np.linalg.LinAlgError:
        return _build_failed_result(request, FailureCode.NOT_CONVERGED)
    is_usable = (result.std_error > 0) & np.isfinite(result.std_error) & np.isfinite(result.estimate) & (result.df > 0)
    result.failure_code[:] = assign_first_failure(
        (~is_usable, FailureCode.VARIANCE_NOT_POSITIVE), earlier=result.failure_code
    )
    return result


def _build_failed_result(request: FitRequest, failure_code: FailureCode) -> BatchResult:
    result = BatchResult.allocate(request)
    result.failure_code[:] = failure_code
    return result


def _detach_result(result: BatchResult) -> BatchResult:
    """Return `result` without its influence values, and with plain dicts, which can be pickled."""
    return replace(
        result,
        notes=dict(result.notes),
        statistics=dict(result.statistics),
        diagnostics=dict(result.diagnostics),
        influence=None,
        reduced_form=None,
    )


def _format_notes(result: BatchResult, row_notes: Sequence[Note], layout: DesignLayout) -> tuple[list[str], Ints]:
    """Return the distinct texts of the fits' notes, and each fit's index among them."""
    fit_notes = {note: applies for note, applies in result.notes.items() if applies.any()}
    redundant_blocks = np.flatnonzero(result.is_redundant.any(axis=1)).tolist()
    first_fits, indices = factorize_columns(
        np.vstack([result.is_redundant[redundant_blocks], *fit_notes.values(), *layout.fit_notes.values()])
    )
    texts = []
    for fit in first_fits:
        notes = [*row_notes, *(note for note, applies in layout.fit_notes.items() if applies[fit])]
        names = [str(layout.blocks[block]) for block in redundant_blocks if result.is_redundant[block, fit]]
        if names:
            notes.append(Note(NoteCode.REDUNDANT_COVARIATES, (", ".join(names),)))
        notes += [note for note, applies in fit_notes.items() if applies[fit]]
        texts.append("; ".join(map(str, notes)))
    return texts, indices
