"""Regression tables with one column for each model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from multiverse.core.arrays import split_range
from multiverse.core.record import Record
from multiverse.engine.stored_model import RefitError, StoredModel, find_model
from multiverse.engine.study import Study
from multiverse.expressions.terms import Term
from multiverse.report.formatting import (
    format_limits,
    format_number,
    format_p_clause,
    format_p_value,
    make_effect_formatter,
)
from multiverse.report.intervals import decode_limits
from multiverse.report.standard_errors import CORRECTIONS
from multiverse.report.tables import NumericCell, Table, TableCell, make_count_cell, make_numeric_cell

_MAX_COLUMNS = 7
_MAX_DEFAULT_MODELS = 28


def build_regression_tables(record: Record, study: Study, requested_ids: Sequence[str]) -> dict[str, Table]:
    """Build one table of `requested_ids`, or paginated tables of the default models if it is empty."""
    spec_ids = requested_ids or _select_default_models(record)
    pages = (
        [slice(0, len(spec_ids))]
        if requested_ids
        else split_range(min(len(spec_ids), _MAX_DEFAULT_MODELS), _MAX_COLUMNS)
    )
    tables = {}
    for page_number, page in enumerate(pages, 1):
        table = _build_table(record, [find_model(record, study, spec_id) for spec_id in spec_ids[page]], page.start + 1)
        if page_number == len(pages) and page.stop < len(spec_ids):
            table = replace(table, note=f"{table.note} A further {len(spec_ids) - page.stop:,} models are not shown.")
        tables["regressions" if page_number == 1 else f"regressions_{page_number}"] = table
    return tables


def _select_default_models(record: Record) -> list[str]:
    """Return the IDs of the originals and requests.

    Without requests, add the models with the smallest, median and largest estimates.
    """
    ok_rows = record.table[record.table["status"] == "ok"]
    spec_ids = [
        *ok_rows["spec_id"][ok_rows["is_original"]],
        *(
            request["spec_id"]
            for request in record.summary["requests"]
            if request["status"] == "ok" and not request["series"]
        ),
    ]
    if len(ok_rows) and not record.summary["requests"]:
        spec_ids += list(
            ok_rows["spec_id"].iloc[np.argsort(ok_rows["estimate"].to_numpy())[[0, len(ok_rows) // 2, -1]]]
        )
    return list(dict.fromkeys(spec_ids))


def _build_table(record: Record, models: Sequence[StoredModel], first_number: int) -> Table:
    refits = list(map(_refit_coefficients, models))
    rows: list[list[TableCell]] = []
    for name in sorted(dict.fromkeys(*table.index for table, _ in refits), key=lambda name: name == "Intercept"):
        pairs = [table.loc[name].tolist() if name in table.index else None for table, _ in refits]
        rows += _build_estimate_rows(_get_term_label(record, name), pairs)
    averages = [_get_stored_pair(model) if model.resolved.model.is_average else None for model in models]
    if any(averages):
        rows += _build_estimate_rows("Average effect", averages)
    attributes: dict[str, Sequence[TableCell]] = {
        "Outcome": [record.get_label(model.resolved.get_option_name("outcome")) for model in models],
        "Estimator": [record.get_label(model.resolved.get_option_name("estimator")) for model in models],
        "Sample": [" and ".join(map(str, model.resolved.model.conditions)) for model in models],
        "Fixed effects": [", ".join(map(record.get_label, model.resolved.model.fixed_effects)) for model in models],
        "Weights": [record.get_label(model.resolved.model.weights or "") for model in models],
        "Standard errors": [_format_se_option(model) for model in models],
        "First-stage F": [_format_first_stage(model) for model in models],
        "Anderson–Rubin set": [_format_anderson_rubin_set(model) for model in models],
        "Anderson–Rubin p": [_make_p_value_cell(model, "ar_p_value") for model in models],
        "Over-identification p": [_make_p_value_cell(model, "overidentification_p_value") for model in models],
    }
    rows += [[name, *values] for name, values in attributes.items() if any(values)]
    rows.append(["n", *(make_count_cell(model.stored["n"]) for model in models)])
    header = [f"({number})" for number in range(first_number, first_number + len(models))]
    request_names = {request["spec_id"]: request["name"] for request in record.summary["requests"]}
    titles = [
        "the original"
        if model.stored.get("is_original")
        else request_names.get(model.stored["spec_id"], f"model {model.stored['spec_id']}")
        for model in models
    ]
    columns = "; ".join(f"{column} {title}" for column, title in zip(header, titles, strict=True))
    notes = [f"Standard errors are in parentheses. Columns: {columns}."]
    if record.summary["standardize"]:
        notes.append("Coefficients are in the data's units, not standardised.")
    notes += _describe_corrections(models, header)
    notes += [f"In {column}, {remark}." for column, (_, remark) in zip(header, refits, strict=True) if remark]
    return Table("Regressions" if first_number == 1 else "Regressions, continued", ["", *header], rows, " ".join(notes))


def _refit_coefficients(model: StoredModel) -> tuple[pd.DataFrame, str]:
    """Return the model's coefficients and standard errors, and a remark if the library cannot give them all."""
    resolved = model.resolved.model
    reported_term = str(resolved.effect or Term.from_factors([resolved.treatment]))
    stored = _get_stored_pair(model)
    try:
        # An average effect has its own row, so that every coefficient is the plain regression's.
        fit = replace(
            model, resolved=replace(model.resolved, model=replace(resolved, is_average=False))
        ).fit_reference()
    except RefitError as error:
        table = pd.DataFrame([] if resolved.is_average else [stored], [] if resolved.is_average else [reported_term])
        return table, f"the other coefficients are left out, as {error.reason}"
    if (fit.imprecision or fit.uncorrected_reason) and not resolved.is_average:
        fit.coefficients.loc[reported_term] = stored
    return fit.coefficients, "the other coefficients have conventional errors" if fit.uncorrected_reason else ""


def _is_corrected(model: StoredModel) -> bool:
    return model.stored.get("se_method") in CORRECTIONS


def _get_stored_pair(model: StoredModel) -> list[float]:
    """Return the stored estimate and standard error, in the data's units."""
    # Under `standardize`, only the conventional error leaves out the sampling error of the standard deviations.
    key = (
        "std_error"
        if _is_corrected(model) or "std_error_conventional" not in model.stored
        else "std_error_conventional"
    )
    return [model.stored["estimate"] / model.scale_factor, model.stored[key] / model.scale_factor]


def _format_se_option(model: StoredModel) -> str:
    """Name the formula that the model used, which `robust` and `cluster` leave open."""
    spec = model.resolved.se_option.spec
    return str(spec.corrected if _is_corrected(model) else spec.conventional)


def _describe_corrections(models: Sequence[StoredModel], header: Sequence[str]) -> list[str]:
    """Name each small-sample formula in use, and give the conventional results of its columns."""
    sentences = []
    for se_method, correction in CORRECTIONS.items():
        results = {}
        for column, model in zip(header, models, strict=True):
            if model.stored.get("se_method") == se_method:
                std_error = model.stored["std_error_conventional"] / model.scale_factor
                p_value = format_p_clause(model.stored["p_value_conventional"])
                results[column] = f"{make_effect_formatter(std_error)(std_error)} ({p_value}) in {column}"
        if results:
            sentences.append(
                f"In {', '.join(results)}, standard errors are from {correction}; for the effect, "
                f"{correction.conventional_name} gives {', '.join(results.values())}."
            )
    return sentences


def _make_p_value_cell(model: StoredModel, key: str) -> TableCell:
    return "" if pd.isna(p_value := model.stored.get(key, np.nan)) else make_numeric_cell(p_value, format_p_value)


def _format_anderson_rubin_set(model: StoredModel) -> str:
    if pd.isna(model.stored.get("ar_p_value", np.nan)):
        return ""
    low, high = decode_limits(model.stored["ar_low"], model.stored["ar_high"], model.stored.get("ar_shape"))
    formatter = make_effect_formatter(model.stored["std_error"] / model.scale_factor)
    return format_limits((low / model.scale_factor, high / model.scale_factor), formatter)


def _format_first_stage(model: StoredModel) -> TableCell:
    if not model.resolved.model.estimator.info.is_instrumented:
        return ""
    first_stage_f = model.stored.get("first_stage_f")
    return (
        "undefined"
        if first_stage_f is None or np.isnan(first_stage_f)
        else make_numeric_cell(first_stage_f, format_number)
    )


def _build_estimate_rows(label: str, pairs: Sequence[Sequence[float] | None]) -> list[list[TableCell]]:
    formatter = make_effect_formatter(*(pair[1] for pair in pairs if pair))
    return [
        [label, *(make_numeric_cell(pair[0], formatter) if pair else "" for pair in pairs)],
        ["", *(NumericCell(f"({formatter(pair[1])})", pair[1]) if pair else "" for pair in pairs)],
    ]


def _get_term_label(record: Record, name: str) -> str:
    """Return the label of a term, without the I(...) that wraps arithmetic in a formula."""
    is_wrapped = name.startswith("I(") and name.endswith(")") and ":" not in name
    return record.get_label(name[2:-1] if is_wrapped and name not in record.summary["labels"] else name)
