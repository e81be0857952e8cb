"""The tables of a reviewer's requests."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from multiverse.core.errors import join_names
from multiverse.core.record import WEAK_FIRST_STAGE_F, Record
from multiverse.core.summary import ModelEstimate, RequestSummary
from multiverse.report.formatting import (
    Formatter,
    format_f_test,
    format_limits,
    format_number,
    format_p_value,
    make_effect_formatter,
)
from multiverse.report.intervals import decode_limits, get_anderson_rubin_set, get_limits
from multiverse.report.tables import (
    NumericCell,
    Table,
    TableCell,
    build_interval_cells,
    build_interval_header,
    build_limit_cells,
    make_count_cell,
    make_numeric_cell,
)
from multiverse.report.verdicts import count_verdicts, describe_verdict

_MAX_NAMED_UNITS = 6
_STAGE_NAMES = {"first_stage": "the first stage", "reduced_form": "the reduced form"}


def group_requests(record: Record) -> Iterator[tuple[str, ModelEstimate, list[RequestSummary]]]:
    """Yield each original's label, its estimate and its requests."""
    groups: dict[str, list[RequestSummary]] = {}
    for request in record.summary["requests"]:
        groups.setdefault(request["group"], []).append(request)
    for group, requests in groups.items():
        yield (
            "Original" if len(groups) == 1 else f"Original: {record.get_label(group)}",
            requests[0]["original"],
            requests,
        )


def list_units_notes(requests: list[RequestSummary]) -> list[str]:
    """Return the footnote for the mark of `format_request_name`, if any of `requests` has it."""
    if any(request["other_units"] for request in requests):
        return ["† Another outcome, treatment, term or scale: its units may differ."]
    return []


def format_request_name(request: RequestSummary) -> str:
    """Return the name of `request`, marked if its units may differ from the original's."""
    return f"† {request['name']}" if request["other_units"] else request["name"]


def merge_series(requests: Sequence[RequestSummary]) -> list[list[RequestSummary]]:
    """Return the requests of each displayed row: one, or all of a leave-one-out request. Placebos come last."""
    rows: dict[tuple[bool, str], list[RequestSummary]] = {}
    for request in sorted(requests, key=lambda request: bool(request["expect"])):
        rows.setdefault((bool(request["series"]), request["series"] or request["name"]), []).append(request)
    return list(rows.values())


def format_row_name(members: Sequence[RequestSummary]) -> str:
    """Return the name of a row of `merge_series`."""
    first = members[0]
    if not first["series"]:
        return format_request_name(first)
    return f"{format_request_name({**first, 'name': first['series']})} ({len(members):,} models)"


def build_requests_table(record: Record, brief: bool = False) -> Table:
    """Build the table for a response letter, with only the columns that fit a terminal if `brief`."""
    all_requests = record.summary["requests"]
    rows: list[list[TableCell]] = []
    notes, legend = [], list_units_notes(all_requests)
    names_by_limits: defaultdict[str, list[str]] = defaultdict(list)
    has_bound = any(request["difference_interval_method"] == "bound" for request in all_requests)
    if has_bound:
        legend.append("≤ Only a bound: the two models' errors are added, as their covariance is unknown.")
    for name, original, requests in group_requests(record):
        errors = (request["std_error"] for request in requests if not request["other_units"])
        formatter = make_effect_formatter(original["std_error"], *errors)
        rows.append([name, *_build_model_cells(original, formatter)])
        for members in merge_series(requests):
            request = members[0]
            own_formatter = make_effect_formatter(request["std_error"]) if request["other_units"] else formatter
            if request["series"]:
                rows.append([format_row_name(members), *_build_series_cells(members, own_formatter)])
                legend.append(_describe_series(members, own_formatter))
                continue
            change_formatter = make_effect_formatter(
                original["std_error"], request["std_error"], request["difference_std_error"]
            )
            rows.append(
                [
                    format_request_name(request),
                    *_build_model_cells(request, own_formatter),
                    *_build_change_cells(request, change_formatter),
                    describe_verdict(request),
                    "bound" if request["difference_interval_method"] == "bound" else "",
                ]
            )
            if request["difference_interval_method"] == "anderson_rubin":
                limits = decode_limits(
                    request["difference_conf_low"],
                    request["difference_conf_high"],
                    request["difference_interval_shape"],
                )
                names_by_limits[format_limits(limits, change_formatter)].append(request["name"])
            legend += _describe_question(record, request)
            if request["note"] and request["status"] == "ok":
                notes.append(f"{request['name']}: {request['note']}.")
    legend += [
        f"Allowing for a weak first stage, the change lies in {limits} for {join_names(names, 4)}."
        for limits, names in names_by_limits.items()
    ]
    legend = list(dict.fromkeys([*legend, *_describe_expectations(all_requests), *_describe_failures(all_requests)]))
    header = [
        "", *build_interval_header(record), "Resampled p", "n", "Change", "Its s.e.", "Its p", "From rows",
        "From model", "Conclusion", "Method of change",
    ]  # fmt: skip
    # A spreadsheet holds the numbers without their marks, so a bound needs a column too.
    column_indices = [0, 1, 3, 4, 5, 6, 7, 8, 10, 13] if brief else list(range(len(header) - 1 + has_bound))
    if "p_value_resampled" not in all_requests[0]:
        column_indices.remove(6)
    note = (
        "Change is the request's estimate less the original's; its standard error"
        f"{', unless it is a bound,' if has_bound else ''} allows for the rows that they share. "
        "Where their rows differ, the model's part is the change with both fitted on the shared rows. "
        "A change that is not significant, or is under a tenth of the original, counts as similar."
    )
    return Table(
        "Requests",
        [header[i] for i in column_indices],
        [[row[i] if i < len(row) else "" for i in column_indices] for row in rows],
        " ".join([note, *legend, *dict.fromkeys(notes)]),
        legend,
    )


def _build_model_cells(model: ModelEstimate, formatter: Formatter) -> list[TableCell]:
    resampled = make_numeric_cell(model.get("p_value_resampled"), format_p_value)
    return [*build_interval_cells(model, formatter), resampled, make_count_cell(model["n"])]


def _build_change_cells(request: RequestSummary, formatter: Formatter) -> list[TableCell]:
    if request["expect"] or request["show"] or request["test"]:
        return [""] * 5
    return [
        make_numeric_cell(request["difference"], formatter),
        _mark_bound(request, make_numeric_cell(request["difference_std_error"], formatter)),
        _mark_bound(request, make_numeric_cell(request["difference_p_value"], format_p_value)),
        make_numeric_cell(request["difference_from_sample"], formatter),
        make_numeric_cell(request["difference_from_model"], formatter),
    ]


def _build_series_cells(members: Sequence[RequestSummary], formatter: Formatter) -> list[TableCell]:
    """Return the median estimate, the outermost limits, the largest p-values and the smallest n."""
    fitted = [request for request in members if request["status"] == "ok"]
    estimates = [request["estimate"] for request in fitted if request["estimate"] is not None]
    limits = [get_limits(request) for request in fitted if request["estimate"] is not None]
    p_values = [request["p_value"] for request in fitted if request["p_value"] is not None]
    resampled = filter(None, (request.get("p_value_resampled") for request in fitted))
    return [
        make_numeric_cell(statistics.median(estimates) if estimates else None, formatter),
        "",
        make_numeric_cell(min((low for low, _ in limits), default=None), formatter),
        make_numeric_cell(max((high for _, high in limits), default=None), formatter),
        make_numeric_cell(max(p_values, default=None), format_p_value),
        make_numeric_cell(max(resampled, default=None), format_p_value),
        make_count_cell(min((request["n"] for request in fitted), default=None)),
        *[""] * 5,
        count_verdicts(members),
    ]


def _describe_series(members: Sequence[RequestSummary], formatter: Formatter) -> str:
    """Give the range of a leave-one-out request, and the units whose removal changes the conclusion."""
    series = members[0]["series"]

    def format_unit(request: RequestSummary) -> str:
        return "without " + request["name"].removeprefix(f"{series}: ").replace(" != ", " ", 1)

    fitted = sorted((each for each in members if each["estimate"] is not None), key=lambda each: each["estimate"] or 0)
    text = f"{series}: the row has the median, the outermost limits and the largest p."
    if fitted:
        low, high = (
            f"{formatter(request['estimate'])} ({format_unit(request)})" for request in (fitted[0], fitted[-1])
        )
        text += f" Estimates run from {low} to {high}."
    influential = [
        request
        for request in sorted(fitted, key=lambda request: -abs(request["difference"] or 0))
        if request["verdict"] in ("smaller", "larger", "reversed", "fails")
        or (request["verdict"] == "similar" and not request["significance_holds"])
    ]
    phrases = [f"{format_unit(request)}, {describe_verdict(request)}" for request in influential[:_MAX_NAMED_UNITS]]
    if len(influential) > _MAX_NAMED_UNITS:
        phrases.append(f"and {len(influential) - _MAX_NAMED_UNITS:,} more")
    return f"{text} What matters: {'; '.join(phrases)}." if phrases else text


def _describe_question(record: Record, request: RequestSummary) -> Iterator[str]:
    if test := request["test"]:
        terms = join_names((record.get_label(term["term"]) for term in test["terms"]), 6)
        stage = f" in {_STAGE_NAMES[request['show']]}" if request["show"] else ""
        yield f"{request['name']}: p is for {terms} all being zero{stage}; {format_f_test(test)}."


def _describe_expectations(requests: Sequence[RequestSummary]) -> Iterator[str]:
    for expect, phrase in (("zero", "no effect"), ("nonzero", "an effect")):
        if names := dict.fromkeys(each["series"] or each["name"] for each in requests if each["expect"] == expect):
            yield f"Expected to show {phrase}: {join_names(names, 8)}."


def _describe_failures(requests: Sequence[RequestSummary]) -> Iterator[str]:
    names_by_reason: defaultdict[str, list[str]] = defaultdict(list)
    for request in requests:
        if request["status"] == "failed":
            names_by_reason[request["note"]].append(request["name"])
    for reason, names in names_by_reason.items():
        yield f"{join_names(dict.fromkeys(names), 8)} failed: {reason}."


def _mark_bound(request: RequestSummary, cell: NumericCell) -> NumericCell:
    """Return `cell` marked as an upper bound if the standard error of the change in `request` is one."""
    if request["difference_interval_method"] != "bound" or cell.value is None:
        return cell
    return NumericCell(f"≤{cell.text.removeprefix('<')}", cell.value)


def build_request_instruments_table(record: Record) -> Table | None:
    """Build the table of the instrumented requests and their originals, or return None if there are none."""
    rows: list[list[TableCell]] = []
    for name, original, requests in group_requests(record):
        formatter = make_effect_formatter(original["std_error"], *(request["std_error"] for request in requests))
        for label, model in [(name, original), *((request["name"], request) for request in requests)]:
            if interval := get_anderson_rubin_set(model):
                rows.append(
                    [
                        label,
                        make_numeric_cell(model["first_stage_f"], format_number),
                        *build_limit_cells(interval, formatter),
                        make_numeric_cell(interval["p_value"], format_p_value),
                        make_numeric_cell(model["overidentification_p_value"], format_p_value),
                    ]
                )
    note = (
        f"Where F is under {WEAK_FIRST_STAGE_F} or undefined, this set decides the request's conclusion. "
        "A set may have a gap between its limits; p is for an effect of zero."
    )
    header = ["", "First-stage F", *build_interval_header(record)[2:], "Over-identification p"]
    return Table("Anderson–Rubin sets of the requests", header, rows, note) if rows else None
