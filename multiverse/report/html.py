"""report.html, and the summary that a notebook shows."""

from functools import cache
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from multiverse.core.record import WEAK_FIRST_STAGE_F, Record, is_optional_column, is_significant
from multiverse.core.summary import EnsembleSummary
from multiverse.core.text import sanitize_text
from multiverse.report.detail_tables import build_detail_tables
from multiverse.report.findings import describe_counts, list_findings
from multiverse.report.formatting import (
    format_heading,
    format_interval,
    format_limits,
    format_number,
    format_p_clause,
    make_ensemble_formatter,
)
from multiverse.report.headline import get_headline, list_families
from multiverse.report.intervals import get_limits, has_anderson_rubin_tests
from multiverse.report.outcome_tables import build_cross_ensemble_tables
from multiverse.report.request_tables import build_request_instruments_table, build_requests_table
from multiverse.report.tables import Table, build_ensemble_table, build_overview_table, make_count_cell

_MAX_POINTS = 30_000
_MAX_VALUES = 1_500_000
_MAX_DETAILED_ENSEMBLES = 30
_MAX_FAILED = 200


def render_report(record: Record) -> str:
    """Render a self-contained page that holds no row of the data."""
    summary = record.summary
    sections = [
        {
            "table": build_ensemble_table(record, ensemble),
            "findings": list_findings(record, ensemble),
            "details": list(build_detail_tables(record, ensemble).values()),
        }
        for ensemble in summary["ensembles"][:_MAX_DETAILED_ENSEMBLES]
    ]
    provenance = {**summary["provenance"], **summary["provenance"]["versions"]}
    del provenance["versions"], provenance["column_hashes"]
    return _render_template(
        "report.html",
        record,
        sections=sections,
        curve=_build_curve_data(record),
        failures=Table(
            "Failed models by reason",
            ["Reason", "Models"],
            [[reason, make_count_cell(count)] for reason, count in summary["failures"].items()],
        ),
        failed=_build_failed_models_table(record),
        provenance=Table(
            "",
            ["", ""],
            [[name.replace("_", " "), str(value)] for name, value in provenance.items() if value is not None],
        ),
    )


def render_summary(record: Record) -> str:
    """Render the findings as an HTML fragment."""
    ensembles = record.summary["ensembles"]
    sections = [
        {"table": build_ensemble_table(record, ensemble), "findings": list_findings(record, ensemble)}
        for ensemble in ensembles
        if len(ensembles) <= 2
    ]
    return _render_template("notebook.html", record, sections=sections)


def _render_template(template: str, record: Record, **context: Any) -> str:
    summary = record.summary
    return (
        _get_environment()
        .get_template(template)
        .render(
            record=record,
            summary=summary,
            counts=describe_counts(record),
            overview=build_overview_table(record) if len(summary["ensembles"]) > 1 else None,
            cross_ensemble_tables=build_cross_ensemble_tables(record).values(),
            requests=build_requests_table(record) if summary["requests"] else None,
            request_instruments=build_request_instruments_table(record),
            **context,
        )
    )


@cache
def _get_environment() -> jinja2.Environment:
    def finalize(value: object) -> object:
        return sanitize_text(value.replace("\r", "")) if type(value) is str else value

    loader = jinja2.PackageLoader("multiverse.report")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, finalize=finalize, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _build_failed_models_table(record: Record) -> Table:
    failed = record.table.iloc[np.flatnonzero(record.table["status"] == "failed")[:_MAX_FAILED]]
    rows = [list(map(str, row)) for row in failed[["spec_id", *record.decisions[:12], "note"]].itertuples(index=False)]
    return Table(
        f"The first {len(rows)} failed models", ["Id", *map(record.get_label, record.decisions[:12]), "Reason"], rows
    )


def _build_curve_data(record: Record) -> dict[str, Any]:
    """Return the interactive curve's data, sorted by estimate: every model, or a random sample and the originals."""
    table, ensembles = record.table, record.summary["ensembles"]
    ok_indices = np.flatnonzero(table["status"] == "ok")
    max_points = min(_MAX_POINTS, _MAX_VALUES // (len(record.decisions) + 20))
    indices = (
        ok_indices
        if len(ok_indices) <= max_points
        else np.union1d(
            np.random.default_rng(0).choice(ok_indices, max_points, replace=False),
            ok_indices[table["is_original"].to_numpy()[ok_indices]],
        )
    )
    rows = table.iloc[indices].sort_values("estimate", kind="stable")

    def round_column(column: str) -> list[float]:
        return [float(f"{value:.6g}") for value in rows[column].tolist()]

    def encode_column(column: str, options: list[str]) -> list[int]:
        if is_optional_column(rows[column]):
            return list(rows[column].astype(int).tolist())
        return list(rows[column].astype("category").cat.set_categories(options).cat.codes.tolist())

    families = list(dict.fromkeys(family["name"] for ensemble in ensembles for family in list_families(ensemble)))
    return {
        "families": list(map(sanitize_text, families)),
        "family": encode_column("family", families) if families else [],
        "anderson_rubin": _format_anderson_rubin_sets(rows),
        "ensembles": [_build_ensemble_data(record, ensemble) for ensemble in ensembles],
        "ensemble": encode_column("ensemble", [ensemble["group"] for ensemble in ensembles]),
        "decisions": [
            {
                "name": sanitize_text(record.get_label(name)),
                "optional": is_optional_column(rows[name]),
                "options": ["out", "in"]
                if is_optional_column(rows[name])
                else [sanitize_text(record.get_label(option)) for option in options],
                "codes": encode_column(name, options),
            }
            for name, options in record.summary["decisions"].items()
        ],
        **{column: round_column(column) for column in ("estimate", "conf_low", "conf_high")},
        "significant": is_significant(rows, record.summary["alpha"]).astype(int).tolist(),
        "weak": (rows["first_stage_f"] < WEAK_FIRST_STAGE_F).astype(int).tolist(),
        "n": rows["n"].tolist(),
        "id": rows["spec_id"].tolist(),
        "originals": np.flatnonzero(rows["is_original"]).tolist(),
    }


def _build_ensemble_data(record: Record, ensemble: EnsembleSummary) -> dict[str, Any]:
    """Return the lines to draw, the band of the headline with None at an infinite end, and their caption."""
    headline, families = get_headline(ensemble), list_families(ensemble)
    band, caption = None, "The orange lines are the ensemble estimates of the families."
    if headline:
        subject = f"the original's family, “{families[0]['name']}”" if families else "all the specifications"
        limits = format_interval(headline, make_ensemble_formatter(ensemble))
        caption = f"The orange line is the ensemble of {subject}, and the band is its interval: {limits}."
        if headline["interval_shape"] != "empty":
            band = [limit if np.isfinite(limit) else None for limit in get_limits(headline)]
    return {
        "name": sanitize_text(format_heading(record, ensemble)),
        "k": ensemble["k"],
        "lines": [headline["estimate"]] if headline else [family["estimate"] for family in families],
        "band": band,
        "caption": sanitize_text(caption),
    }


def _format_anderson_rubin_sets(rows: pd.DataFrame) -> list[str]:
    """Return each row's set and p-value as text, since JSON has no infinity. The list is empty without instruments."""
    if not has_anderson_rubin_tests(rows):
        return []
    return [
        "" if np.isnan(p_value) else f"{format_limits((low, high), format_number)}, {format_p_clause(p_value)}"
        for low, high, p_value in rows[["ar_low", "ar_high", "ar_p_value"]].to_numpy().tolist()
    ]
