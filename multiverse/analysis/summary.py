"""Construction of the record of a run from its fits."""

import hashlib
import math
import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from multiverse.analysis.choice_effects import summarize_choices
from multiverse.analysis.comparison_groups import describe_comparisons
from multiverse.analysis.contrast_tests import run_contrast_tests
from multiverse.analysis.ensembles import compute_monte_carlo_errors, pool_ensembles
from multiverse.analysis.external_evidence import compute_evidence_columns, summarize_evidence
from multiverse.analysis.instruments import summarize_instruments
from multiverse.analysis.requests import answer_requests
from multiverse.analysis.result_warnings import list_instrument_warnings, list_model_warnings
from multiverse.analysis.results_table import build_table_columns
from multiverse.analysis.sensitivity import summarize_sensitivities
from multiverse.core.arrays import Ints
from multiverse.core.record import FORMAT_VERSION, Record
from multiverse.core.summary import ContrastTest, EnsembleSummary, RequestSummary, Sensitivity, Summary
from multiverse.engine.study import Study
from multiverse.engine.study_fits import StudyFits

_PACKAGES = ("multiverse", "numpy", "scipy", "pandas", "statsmodels", "linearmodels", "joblib")
_PLAIN_TYPES, _SEQUENCE_TYPES = frozenset([str, int, bool, type(None)]), (list, tuple, np.ndarray)
_COUNT_KEYS = ("declared", "ok", "failed", "excluded", "duplicate", "not_drawn")


def summarize_study(
    study: Study, study_fits: StudyFits, selection: Ints | None = None, space_ok_count: int = 0
) -> Record:
    """Return the record of the whole space, or of the specification indices in `selection`, without joint tests.

    `space_ok_count` is the number of successful fits in the whole space, which a filtered record reports.
    """
    fits = study_fits.space
    settings, enumerated = study.space.settings, study.enumerated
    columns = build_table_columns(study, fits)
    selected_indices = np.arange(len(fits.is_ok)) if selection is None else selection
    ok_indices = selected_indices[fits.is_ok[selected_indices]]
    evidence_columns = compute_evidence_columns(study, study_fits)
    columns |= evidence_columns
    ensembles = []
    pooled = list(pool_ensembles(fits, ok_indices, study.grouping, enumerated.is_original, study.pooling_config))
    sensitivities = summarize_sensitivities(fits, [each[1] for each in pooled], enumerated.is_original, settings.alpha)
    for (entry, spec_indices, weights), sensitivity in zip(pooled, sensitivities, strict=True):
        columns["weight"][spec_indices] = weights
        if (not_drawn := enumerated.counts["not_drawn"]) != 0:
            share_drawn = 0 if not_drawn is None else len(fits.is_ok) / (len(fits.is_ok) + not_drawn)
            entry["monte_carlo_error"] = compute_monte_carlo_errors(
                fits.estimate[spec_indices], weights, entry, share_drawn
            )
        evidence = summarize_evidence(entry, evidence_columns, fits, spec_indices, study.space)
        ensembles.append(
            _add_diagnostics({**entry, **evidence}, study, study_fits, spec_indices, sensitivity, selection is not None)
        )
    columns |= {name: columns.pop(name) for name in ("status", "note")}
    table = pd.DataFrame(columns, copy=False)
    table = table if selection is None else table.iloc[selection].reset_index(drop=True)

    counts = {**enumerated.counts, "ok": len(ok_indices), "failed": len(selected_indices) - len(ok_indices)}
    if selection is not None and counts["excluded"] is not None:
        counts["excluded"] += len(fits.is_ok) - len(selection)
    failures = table["note"][table["status"] == "failed"].value_counts()
    contrast_tests, contrast_warnings = run_contrast_tests(study, fits, ok_indices)
    summary = build_summary(
        title=f"{settings.title} (simulated data)".strip() if study.is_simulated else settings.title,
        counts=counts,
        failures=failures[failures > 0].to_dict(),
        ensembles=ensembles,
        requests=answer_requests(study, study_fits.requests),
        contrast_tests=contrast_tests,
        warnings=[
            *study.warnings,
            *list_instrument_warnings(ensembles, settings.ensemble.weights),
            *list_model_warnings(study, study_fits, selected_indices),
            *contrast_warnings,
        ],
        filtered=None if selection is None else space_ok_count,
        alpha=settings.alpha,
        standardize=settings.standardize,
        decisions={name: options for name, options in study.space.option_names.items() if len(options) > 1},
        labels=_collect_labels(study),
        provenance=_build_provenance(study),
        conventions=1 if study.space.is_format_1 else FORMAT_VERSION,
    )
    return Record(table, summary, study.source.text)


def build_summary(
    *,
    counts: Mapping[str, int | None],
    failures: Mapping[Any, int],
    ensembles: Sequence[EnsembleSummary],
    warnings: Sequence[str],
    alpha: float,
    decisions: Mapping[str, Sequence[str]],
    provenance: Mapping[str, object],
    title: str = "",
    requests: Sequence[RequestSummary] = (),
    contrast_tests: Sequence[ContrastTest] = (),
    filtered: int | None = None,
    standardize: bool = False,
    labels: Mapping[str, str] | None = None,
    conventions: int = FORMAT_VERSION,
) -> Summary:
    """Return the summary of a run or of pooled estimates, as plain JSON values in the stored key order.

    Categories absent from `counts` are 0. The package versions are added to `provenance`.
    """
    summary: Summary = convert_to_json(
        {
            "format": FORMAT_VERSION,
            "conventions": conventions,
            "title": title,
            "counts": {key: counts.get(key, 0) for key in _COUNT_KEYS},
            "failures": dict(failures),
            "ensembles": list(ensembles),
            "requests": list(requests),
            "contrast_tests": list(contrast_tests),
            "warnings": list(warnings),
            "filtered": filtered,
            "alpha": alpha,
            "standardize": standardize,
            "decisions": dict(decisions),
            "labels": dict(labels or {}),
            "provenance": {"versions": get_versions(), **provenance},
        }
    )
    return summary


def _add_diagnostics(
    entry: EnsembleSummary,
    study: Study,
    study_fits: StudyFits,
    spec_indices: Ints,
    sensitivity: Sensitivity | None,
    is_filtered: bool,
) -> EnsembleSummary:
    """Return `entry` with the effects of the ensemble's choices, and its diagnostics."""
    fits, alpha = study_fits.space, study.space.settings.alpha
    original_index = next(iter(np.flatnonzero(study.enumerated.is_original[spec_indices]).tolist()), None)
    effects, overturn = summarize_choices(
        fits, study.space, study.enumerated, spec_indices, original_index, is_filtered
    )
    return {
        **entry,
        "comparison_groups": describe_comparisons(fits, spec_indices),
        **effects,
        "overturn": overturn,
        "sensitivity": sensitivity,
        "instruments": summarize_instruments(study_fits, spec_indices, original_index, alpha),
    }


def _collect_labels(study: Study) -> dict[str, str]:
    """Return the display labels, adding the name to any label that its alternatives share."""
    declared = {**study.dataset.descriptions, **study.space.settings.labels}
    decisions = study.space.decisions
    names = [
        decision.name.removeprefix("with_")
        if decision.kind == "optional" and decision.name not in declared
        else decision.name
        for decision in decisions
    ]
    names += map(str, study.enumerated.specifications.terms)
    labels = dict(declared)
    for alternatives in (set(names), *({option.name for option in decision.options} for decision in decisions)):
        counts = Counter(declared.get(name, name) for name in alternatives)
        for name in alternatives & declared.keys():
            if counts[declared[name]] > 1 and declared[name] != name:
                labels[name] = f"{declared[name]} ({name})"
    return labels


def convert_to_json(value: Any) -> Any:
    """Convert `value` to JSON types, with None for non-finite numbers, so that storing it changes nothing."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(key): item if type(item) in _PLAIN_TYPES else convert_to_json(item) for key, item in value.items()}
    if isinstance(value, _SEQUENCE_TYPES):
        return list(map(convert_to_json, value))
    return convert_to_json(value.item()) if isinstance(value, np.generic) else value


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that the numbers depend on."""
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}


def _build_provenance(study: Study) -> dict[str, object]:
    if study.path:
        data_source = "file"
    elif study.is_simulated or study.dataset.has_only_moments:
        data_source = "spec"
    else:
        data_source = "DataFrame"
    return {
        "data_file": study.path.name if study.path else None,
        "data_source": data_source,
        "data_rows": study.dataset.row_count,
        "data_hash": study.dataset.compute_digest(),
        "column_hashes": study.dataset.digests,
        "spec_hash": hashlib.sha256(study.source.text.encode(errors="replace")).hexdigest(),
        "seed": study.space.settings.seed,
    }
