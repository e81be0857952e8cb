"""Each request's estimate, and its difference from the original."""

from typing import Any, cast

import numpy as np

from multiverse.analysis.comparison_groups import describe_comparisons
from multiverse.analysis.covariance import compute_weighted_sums, needs_hotelling
from multiverse.analysis.instruments import (
    add_first_stage_notes,
    find_significant_models,
    summarize_anderson_rubin,
)
from multiverse.analysis.pooled_anderson_rubin import compute_weak_difference
from multiverse.analysis.verdicts import decide_verdict
from multiverse.core.arrays import Ints
from multiverse.core.errors import join_names
from multiverse.core.intervals import build_interval
from multiverse.core.record import WEAK_FIRST_STAGE_F
from multiverse.core.summary import ModelEstimate, RequestSummary, SumInterval, TestedTerm
from multiverse.engine.fit_results import FitResults
from multiverse.engine.study import Study
from multiverse.engine.study_fits import RequestFits
from multiverse.meta_analysis.equality_test import run_zero_test
from multiverse.specification.requests import Request

_ZERO_DIFFERENCE: SumInterval = {
    "estimate": 0.0, "std_error": 0.0, "conf_low": 0.0, "conf_high": 0.0, "p_value": None, "df": None,
    "interval_method": "wald", "interval_shape": "bounded", "se": "",
}  # fmt: skip
_NO_ESTIMATE: Any = {"is_significant": False} | dict.fromkeys((
    "estimate", "std_error", "conf_low", "conf_high", "p_value", "df", "std_error_conventional", "p_value_conventional",
    "ar_low", "ar_high", "ar_p_value", "ar_shape",
))  # fmt: skip


def answer_requests(study: Study, request_fits: RequestFits | None) -> list[RequestSummary]:
    """Return an entry for each request against each original."""
    if request_fits is None:
        return []
    return [
        _summarize_request(request, request_fits.fits, spec_indices, study.space.settings.alpha)
        for request, spec_indices in zip(study.requests, request_fits.spec_indices, strict=True)
    ]


def _summarize_model(fits: FitResults, spec_index: int, alpha: float) -> ModelEstimate:
    interval = build_interval(fits.estimate[spec_index], fits.std_error[spec_index], fits.df[spec_index], alpha)
    conventional = fits.build_conventional_interval(spec_index, alpha)
    fields = {
        "spec_id": f"{fits.specifications.ids[spec_index]:016x}",
        **interval,
        "n": int(fits.n[spec_index]),
        "se_method": fits.get_se_method(spec_index),
        "std_error_conventional": conventional["std_error"],
        "p_value_conventional": conventional["p_value"],
        **summarize_anderson_rubin(fits, spec_index),
        "is_significant": bool(find_significant_models(fits, np.array([spec_index]), alpha)[0]),
    }
    if fits.scale_error_ratio[spec_index] != 1:
        fields["scale_error_ratio"] = float(fits.scale_error_ratio[spec_index])
    return cast("ModelEstimate", fields)


def _summarize_request(request: Request, fits: FitResults, spec_indices: Ints, alpha: float) -> RequestSummary:
    original, alternative = (_summarize_model(fits, spec_index, alpha) for spec_index in spec_indices[:2])
    original_model, alternative_model = request.original.model, request.alternative.model
    note_codes, note_texts = add_first_stage_notes(fits)
    notes = [note_texts[note_codes[spec_indices[1]]]]
    first_stage_f = fits.first_stage_f[spec_indices[1]]
    entry: RequestSummary = {
        "name": request.name,
        "group": request.group,
        **alternative,
        "verdict": "not_comparable",
        "expect": request.settings.expect,
        "show": request.settings.show,
        "test": None,
        "series": request.series,
        "original": original,
        "difference": None,
        "difference_std_error": None,
        "difference_conf_low": None,
        "difference_conf_high": None,
        "difference_p_value": None,
        "difference_interval_method": None,
        "difference_interval_shape": None,
        "difference_from_sample": None,
        "difference_from_sample_std_error": None,
        "difference_from_model": None,
        "difference_from_model_std_error": None,
        "other_units": request.changes_units,
        "changed_comparison": None,
        "sign_holds": None,
        "significance_holds": None,
        "status": "ok" if fits.is_ok[spec_indices[1]] else "failed",
        "note": "",
    }
    if request.omitted:
        notes.append(f"without {join_names(request.omitted)}, computed from this outcome")
    if original["spec_id"] == alternative["spec_id"] and len(request.tested) < 2:
        notes.append("the same model as the original")
    if first_stage_f < WEAK_FIRST_STAGE_F:
        notes.append(f"a weak first stage (F = {min(first_stage_f, WEAK_FIRST_STAGE_F - 0.1):.1f})")
    original_groups, alternative_groups = (_describe_comparison(fits, spec_index) for spec_index in spec_indices[:2])
    if alternative_groups and alternative_groups != original_groups and not request.settings.show:
        entry["changed_comparison"] = alternative_groups
        notes.append(alternative_groups)
    if len(request.tested) > 1:
        notes += _add_joint_test(entry, request, fits, spec_indices[1:], alpha)
    elif fits.is_ok[pair := spec_indices[:2]].all() and not (request.tested and request.changes_units):
        estimates = fits.estimate[pair]
        entry["sign_holds"] = bool(np.sign(estimates[0]) == np.sign(estimates[1]))
        was_significant, is_significant = original["is_significant"], alternative["is_significant"]
        entry["significance_holds"] = was_significant == is_significant and (entry["sign_holds"] or not was_significant)
        if original_model.scale == alternative_model.scale:
            _add_differences(entry, fits, spec_indices if fits.is_ok[spec_indices].all() else pair, alpha)
        else:
            notes.append(f"on the {alternative_model.scale} scale, so not comparable in size")
        if not fits.is_ok[spec_indices].all():
            notes.append("the two cannot both be fitted on the rows that they share")
    entry["note"] = "; ".join(dict.fromkeys(filter(None, notes)))
    entry["verdict"] = decide_verdict(entry, alpha)
    return entry


def _add_joint_test(
    entry: RequestSummary, request: Request, fits: FitResults, spec_indices: Ints, alpha: float
) -> list[str]:
    """Replace the estimate in `entry` with the test of all the request's coefficients, and return notes on it."""
    entry.update(_NO_ESTIMATE)
    if len(failed := spec_indices[~fits.is_ok[spec_indices]]):
        entry["status"] = "failed"
        return [fits.notes[fits.note_indices[index]] for index in failed]
    sums = compute_weighted_sums(fits, spec_indices, alpha, np.eye(len(spec_indices)))
    test = run_zero_test(sums, needs_hotelling(fits, spec_indices, len(spec_indices)))
    terms: list[TestedTerm] = [
        {"term": str(resolved.model.effect or resolved.model.treatment), **_summarize_model(fits, index, alpha)}
        for resolved, index in zip(request.tested, spec_indices, strict=True)
    ]
    fields: Any = {
        "test": {**test, "terms": terms},
        "p_value": test["p_value"],
        "is_significant": test["p_value"] < alpha,
    }
    entry.update(fields)
    return []


def _describe_comparison(fits: FitResults, spec_index: int) -> str:
    groups = describe_comparisons(fits, np.array([spec_index])) if fits.is_ok[spec_index] else []
    return f"compares {groups[0]['treated']} with {groups[0]['comparison']}" if groups else ""


def _add_differences(entry: RequestSummary, fits: FitResults, spec_indices: Ints, alpha: float) -> None:
    """Fill in the request less the original, whose model component is that difference on their shared rows."""
    weights = np.array([[-1.0, 1, 0, 0], [0, 0, -1, 1], [-1, 1, 1, -1]])[: len(spec_indices) - 1, : len(spec_indices)]
    sums = compute_weighted_sums(fits, spec_indices, alpha, weights)
    intervals = [sums.compute_interval({row: 1}) for row in range(len(weights))]
    # A difference within rounding error comes from one fit reached in two ways.
    tolerance = 1e-9 * fits.std_error[spec_indices[0]]
    total, *components = (
        _ZERO_DIFFERENCE if abs(interval["estimate"]) < tolerance else interval for interval in intervals
    )
    if total is not _ZERO_DIFFERENCE and (fields := compute_weak_difference(fits, spec_indices[:2], total, alpha)):
        total = {**total, **fields}
    entry["difference"], entry["difference_std_error"] = total["estimate"], total["std_error"]
    entry["difference_conf_low"], entry["difference_conf_high"] = total["conf_low"], total["conf_high"]
    entry["difference_p_value"], entry["difference_interval_method"] = total["p_value"], total["interval_method"]
    entry["difference_interval_shape"] = total["interval_shape"]
    if components:
        model, sample = components
        entry["difference_from_model"] = model["estimate"]
        entry["difference_from_model_std_error"] = model["std_error"]
        entry["difference_from_sample"] = sample["estimate"]
        entry["difference_from_sample_std_error"] = sample["std_error"]
