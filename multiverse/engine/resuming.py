"""Fits batches, reusing the checkpoints of an earlier run."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from multiverse.core.arrays import Floats, Ints
from multiverse.core.estimator import FIT_ARRAYS, BatchResult
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.engine.batch_fitting import BatchFitter, FittedBatch
from multiverse.engine.checkpoints import CheckpointEntry, CheckpointPlan, compute_key, resume_tasks
from multiverse.engine.executor import TaskExecutor
from multiverse.engine.planning import is_custom_estimator
from multiverse.estimators.registry import BUILT_IN_ESTIMATORS
from multiverse.estimators.single_model import StoredInfluence
from multiverse.expressions.terms import Term

_MIN_CHECKPOINTED_SECONDS = 1.0
"""The runtime of all batches below which refitting is quicker than storing."""
_MIN_MODEL_SECONDS, _STORAGE_SECONDS_PER_ROW = 1e-3, 1e-7
_MIN_BATCH_SECONDS, _STORAGE_SECONDS_PER_FIT = 0.1, 2e-5
_MAPPING_FIELDS = ("statistics", "diagnostics")


def describe_batch_inputs(
    batch: Batch, samples: SampleSelector, rows: Ints, terms: Sequence[Term]
) -> tuple[object, ...]:
    """Return all that the fits of `batch` with `terms` depend on, except each fit's terms and estimand."""
    nodes = [
        *(node for model in batch.models for node, _ in model.iterate_expressions()),
        *(*term.factors for term in terms),
    ]
    dataset = samples.evaluator.dataset
    columns = sorted({str(column.value) for node in nodes for column in node.find_columns()})
    labels = {name: [*dataset.columns[name].labels.items(), *dataset.columns[name].aliases.items()] for name in columns}
    values = [(name, dataset.digests[name], labels[name][:1_000]) for name in columns]
    return (
        [model.text for model in (batch.model, *batch.models[1:])],
        list(map(str, batch.covariance_specs)),
        list(map(str, terms)),
        values,
        samples.evaluator.day_first,
        compute_key(rows),
        # In a stack the rows of all fits do not show those of each.
        compute_key(samples.common_mask) if batch.is_stack else None,
    )


def fit_batches(batches: Sequence[Batch], fitter: BatchFitter, executor: TaskExecutor) -> Iterator[FittedBatch]:
    """Yield each batch's results, in order."""
    store, total_seconds = executor.checkpoints, sum(batch.seconds for batch in batches)
    is_stored = store is not None and (total_seconds > _MIN_CHECKPOINTED_SECONDS or store.path.exists())
    plans = [_plan_checkpoints(batch, fitter) if is_stored else None for batch in batches]

    def run_tasks(pending: Mapping[int, Sequence[int] | None]) -> Iterator[FittedBatch]:
        tasks = [batches[i] if fits is None else batches[i].select_fits(np.array(fits)) for i, fits in pending.items()]
        seconds = sum(batch.seconds for batch in tasks)
        holds_gil = sum(batch.seconds for batch in tasks if batch.holds_gil) > seconds / 2
        # A custom estimator may not be thread-safe.
        has_custom = any(is_custom_estimator(batch.estimator) for batch in tasks)
        sizes = [len(batch.estimands) * len(batch.se_options) for batch in tasks]
        return executor.map_tasks(
            fitter.fit_batch,
            tasks,
            seconds,
            "Fitting",
            sizes,
            holds_gil or has_custom,
            is_duration_known=not has_custom,
        )

    return resume_tasks(store, plans, run_tasks, lambda index: fitter.fit_batch(batches[index]))


def _plan_checkpoints(batch: Batch, fitter: BatchFitter) -> CheckpointPlan[FittedBatch] | None:
    """Store slow models one by one with their influence values, and a slow batch of quick ones whole."""
    fit_count, samples = len(batch.estimands), fitter.samples
    has_slow_models = batch.seconds / fit_count > _MIN_MODEL_SECONDS + _STORAGE_SECONDS_PER_ROW * batch.row_count
    is_slow = has_slow_models or batch.seconds > _MIN_BATCH_SECONDS + fit_count * _STORAGE_SECONDS_PER_FIT
    # A custom estimator's code may change between runs.
    if not is_slow or batch.estimator is not BUILT_IN_ESTIMATORS.get(batch.estimator.info.name):
        return None
    rows = batch.select_rows(samples).rows
    alpha = fitter.diagnostics_alpha if batch.estimator.info.is_instrumented else None
    shared = describe_batch_inputs(batch, samples, rows, fitter.clusters), fitter.partitions, alpha, fitter.imposes_null
    decode = partial(_decode_entries, rows=rows)
    if batch.is_stack or not has_slow_models:
        terms = describe_batch_inputs(batch, samples, rows[:0], batch.terms)
        key = compute_key(shared, terms, batch.included, batch.estimands, batch.model_indices)
        return CheckpointPlan([key], fit_count, lambda fitted: [_encode_fits(fitted, slice(None))], decode)
    term_keys = [compute_key(describe_batch_inputs(batch, samples, rows[:0], [term])) for term in batch.terms]
    keys = [
        compute_key(shared, list(compress(term_keys, included)), int(estimand))
        for included, estimand in zip(batch.included.T, batch.estimands, strict=True)
    ]
    return CheckpointPlan(keys, 1, _encode_each_fit, decode)


def _encode_fits(fitted: FittedBatch, fits: slice) -> CheckpointEntry:
    entry: dict[str, Any] = {name: getattr(fitted.result, name)[..., fits] for name in FIT_ARRAYS}
    for field in _MAPPING_FIELDS:
        entry |= {f"{field} {name}": values[..., fits] for name, values in getattr(fitted.result, field).items()}
    notes = [fitted.notes[index] for index in fitted.note_indices[fits]]
    clusters = {name: counts[fits].tolist() for name, counts in fitted.cluster_counts.items()}
    return {**entry, "plain": {"clusters": clusters, "notes": notes}}


def _encode_each_fit(fitted: FittedBatch) -> Iterator[CheckpointEntry]:
    for index, indicator in enumerate(np.eye(len(fitted.note_indices))):
        influence: Floats = np.zeros((1, len(fitted.rows)))
        if fitted.influence:
            influence = fitted.influence.compute_sums(indicator[None])
        yield {**_encode_fits(fitted, slice(index, index + 1)), "influence": influence}


def _decode_entries(entries: Sequence[CheckpointEntry], rows: Ints) -> FittedBatch:
    def join_mapping(field: str, template: str) -> dict[str, Floats]:
        keys = sorted({key for entry in entries for key in entry if key.startswith(f"{field} ")})
        return {
            key.removeprefix(f"{field} "): np.hstack([entry.get(key, entry[template] * np.nan) for entry in entries])
            for key in keys
        }

    arrays: dict[str, Any] = {name: np.concatenate([entry[name] for entry in entries], axis=-1) for name in FIT_ARRAYS}
    result = BatchResult(
        **arrays,
        is_redundant=np.empty((0, len(arrays["estimate"])), bool),
        notes={},
        statistics=join_mapping("statistics", "estimate"),
        diagnostics=join_mapping("diagnostics", "std_error"),
    )
    notes: dict[str, int] = {}
    note_indices = np.array(
        [notes.setdefault(text, len(notes)) for entry in entries for text in entry["plain"]["notes"]]
    )
    influence = None
    if "influence" in entries[0]:
        influence = StoredInfluence(np.vstack([entry["influence"] for entry in entries]))
    clusters = {
        name: np.concatenate([entry["plain"]["clusters"][name] for entry in entries])
        for name in entries[0]["plain"]["clusters"]
    }
    return FittedBatch(result, influence, rows, clusters, list(notes), note_indices)
