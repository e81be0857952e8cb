"""Joint tests of no effect in any specification, adjusted p-values, and each request's resampled p-value."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy

import numpy as np

from multiverse.analysis.resampled_models import resample_models
from multiverse.analysis.summary import convert_to_json
from multiverse.core.arrays import Ints, group_indices_by_code, list_distinct
from multiverse.core.errors import SpecError
from multiverse.core.record import Record, get_deciding_p_values
from multiverse.core.summary import RequestSummary
from multiverse.engine.executor import TaskExecutor
from multiverse.engine.fit_results import FitResults
from multiverse.engine.inference_checks import can_resample
from multiverse.engine.study import Study
from multiverse.engine.study_fits import RequestFits, StudyFits
from multiverse.meta_analysis.multiple_testing import compute_q_values

_COLUMNS = ("p_value_resampled", "p_adjusted", "q_value", "band_low", "band_high")


def add_joint_tests(
    record: Record, study: Study, study_fits: StudyFits, executor: TaskExecutor, selection: Ints | None = None
) -> Record:
    """Return `record` with each ensemble tested by resampling, under the `se` option that gave its widest interval.

    `selection` holds the specification indices of the record's rows, unless it has the whole space.
    """
    fits = study_fits.space
    rows = np.arange(len(fits.is_ok)) if selection is None else selection
    ok_indices = rows[fits.is_ok[rows]]
    if not len(ok_indices):
        return record
    columns = {name: np.full(len(fits.is_ok), np.nan) for name in _COLUMNS}
    p_values = np.full(len(fits.is_ok), np.nan)
    p_values[rows] = get_deciding_p_values(record.table)
    entries, covariance_names = [], list(map(str, fits.covariance_specs))
    members = [ok_indices[group] for _, group in group_indices_by_code(study.grouping.ensemble_indices[ok_indices])]
    for entry, spec_indices in zip(record.summary["ensembles"], members, strict=True):
        result = resample_models(study, fits, spec_indices, covariance_names.index(entry["se"]), executor)
        columns["p_value_resampled"][spec_indices] = result.p_values
        columns["p_adjusted"][spec_indices] = result.p_adjusted
        columns["band_low"][spec_indices] = fits.estimate[spec_indices] - result.margins
        columns["band_high"][spec_indices] = fits.estimate[spec_indices] + result.margins
        entries.append(entry | {"tests": convert_to_json(result.tests), "inference": convert_to_json(result.inference)})
    for family in _list_test_families(study, members):
        spec_indices = np.concatenate([members[index] for index in family])
        columns["q_value"][spec_indices] = compute_q_values(p_values[spec_indices])
        if len(family) > 1:
            options = {covariance_names.index(entries[index]["se"]) for index in family}
            results = [resample_models(study, fits, spec_indices, option, executor) for option in options]
            columns["p_adjusted"][spec_indices] = np.max([result.p_adjusted for result in results], axis=0)
            for index in family:
                entries[index]["inference"]["adjusted_across"] = len(family)
    table = record.table.copy(deep=False)
    for name, values in columns.items():
        if not (fits.is_format_1 and name in ("p_value_resampled", "q_value")):
            table.insert(list(table).index("status"), name, values[rows])
    requests = record.summary["requests"]
    if study_fits.requests and not fits.is_format_1:
        requests = _add_request_p_values(requests, study, study_fits.requests, executor)
    return Record(table, {**record.summary, "ensembles": entries, "requests": requests}, record.spec_text)


def _list_test_families(study: Study, members: Sequence[Ints]) -> list[list[int]]:
    """Group the ensembles, whose specifications are `members`, that differ only in `inference.family`."""
    settings = study.space.settings
    assert settings.inference is not None
    if not (names := settings.inference.family):
        return [[index] for index in range(len(members))]
    # Only these decisions divide a space into ensembles.
    dividing = [
        index
        for index, decision in enumerate(study.space.decisions)
        if decision.name not in names
        and not any(option.choices.keys() & set(names) for option in decision.options)
        and (decision.name in (settings.ensemble.by or ()) or decision.sets_estimand)
    ]
    families = defaultdict(list)
    for index, spec_indices in enumerate(members):
        families[tuple(frozenset(list_distinct(study.enumerated.codes[row, spec_indices])) for row in dividing)].append(
            index
        )
    return list(families.values())


def _add_request_p_values(
    requests: Sequence[RequestSummary], study: Study, request_fits: RequestFits, executor: TaskExecutor
) -> list[RequestSummary]:
    """Return `requests` with a p-value for each and for its original, or None where the method does not apply."""
    fits, entries = request_fits.fits, deepcopy(list(requests))
    single_indices = np.unique([indices[:2] for indices in request_fits.spec_indices])
    groups = defaultdict(list)
    for index in single_indices[fits.is_ok[single_indices]].tolist():
        model = fits.specifications.models[index].model
        # Models that share their draws must share their units too.
        groups[fits.covariance_indices[index], model.treatment, model.effect, model.estimator.info].append(index)
    p_values: dict[int, float | None] = {}
    for group in groups.values():
        p_values |= zip(group, _compute_p_values(study, fits, np.array(group), executor), strict=True)
    for entry, indices in zip(entries, request_fits.spec_indices, strict=True):
        entry["original"]["p_value_resampled"] = p_values.get(indices[0])
        entry["p_value_resampled"] = p_values.get(indices[1]) if entry["status"] == "ok" else None
        if entry["test"]:
            adjusted = _compute_p_values(study, fits, indices[1:], executor, is_adjusted=True)
            entry["p_value_resampled"] = min(filter(None, adjusted), default=None)
    return entries


def _compute_p_values(
    study: Study, fits: FitResults, spec_indices: Ints, executor: TaskExecutor, is_adjusted: bool = False
) -> list[float | None]:
    assert study.space.settings.inference is not None
    method = study.space.settings.inference.method
    if all(can_resample(resolved.model, method) for resolved in fits.specifications.list_models(spec_indices)):
        with suppress(SpecError):
            result = resample_models(study, fits, spec_indices, fits.covariance_indices[spec_indices[0]], executor)
            return list((result.p_adjusted if is_adjusted else result.p_values).tolist())
    return [None] * len(spec_indices)
