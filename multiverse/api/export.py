"""Tables and text for a manuscript."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from multiverse.api.regression_tables import build_regression_tables
from multiverse.api.run_context import RunContext
from multiverse.core.errors import ResultsError, suggest_name, truncate_text
from multiverse.core.record import Record
from multiverse.io.output_directory import STATE_DIRECTORY, FileWriter, write_files
from multiverse.io.stored_results import write_csv
from multiverse.report.detail_tables import build_detail_tables
from multiverse.report.formats import markup
from multiverse.report.formats.spreadsheets import write_excel, write_stata, write_table_csv
from multiverse.report.formats.word import write_word
from multiverse.report.outcome_tables import build_cross_ensemble_tables
from multiverse.report.paragraph import build_manuscript_text
from multiverse.report.request_tables import build_request_instruments_table, build_requests_table
from multiverse.report.study_tables import STUDY_TABLES
from multiverse.report.tables import Table, build_ensemble_table, build_overview_table

_EXTENSIONS = {"latex": "tex", "word": "docx", "excel": "xlsx", "markdown": "md", "csv": "csv", "stata": "dta"}
EXPORT_DIRECTORY = "export"
FILTERED_EXPORT_DIRECTORY = "export_filtered"
_MAX_DETAILED_ENSEMBLES = 12
_DETAIL_TABLE_NAMES = ("tests", "influence", "instruments", "posteriors", "bias", "pre_programme", *STUDY_TABLES)
_TABLE_NAMES = (
    "ensemble",
    "ensembles",
    "contrast_tests",
    "outcomes",
    "requests",
    "request_instruments",
    "regressions",
    *_DETAIL_TABLE_NAMES,
)


def export_record(
    record: Record, context: RunContext, output_directory: Path, formats: Sequence[str], spec_ids: Sequence[str]
) -> list[Path]:
    """Write the tables and manuscript text in `formats`, or in every format if it is empty."""
    format_aliases = {
        **{extension: name for name, extension in _EXTENSIONS.items()},
        **{name: name for name in _EXTENSIONS},
    }
    for name in formats:
        if name.lower() not in format_aliases:
            raise ResultsError(f"There is no format '{truncate_text(name)}'. {suggest_name(name, _EXTENSIONS)}")
    selected_formats = {format_aliases[name.lower()] for name in formats} or set(_EXTENSIONS)
    tables = _build_tables(record, context, spec_ids) if selected_formats != {"stata"} else {}
    text = build_manuscript_text(record)

    def make_text_writer(content: str) -> FileWriter:
        return lambda path: path.write_text(content, "utf-8")

    writers: dict[str, FileWriter] = {}
    if "latex" in selected_formats:
        writers["robustness.tex"] = make_text_writer(markup.render_latex_document(*text, list(tables.values())))
        writers |= {f"{name}.tex": make_text_writer(markup.render_latex_table(table)) for name, table in tables.items()}
    if "markdown" in selected_formats:
        writers["robustness.md"] = make_text_writer(markup.render_markdown_document(*text, list(tables.values())))
    if "word" in selected_formats:
        writers["robustness.docx"] = partial(write_word, *text, list(tables.values()))
    if "excel" in selected_formats:
        writers["robustness.xlsx"] = partial(write_excel, tables)
    if "csv" in selected_formats:
        writers |= {f"{name}.csv": partial(write_table_csv, table) for name, table in tables.items()}
        writers["specifications.csv"] = partial(write_csv, record.table)
    if "stata" in selected_formats:
        writers["specifications.dta"] = partial(write_stata, record.table)
    extensions = "|".join(_EXTENSIONS[name] for name in selected_formats)
    table_file_pattern = re.compile(rf"({'|'.join(_TABLE_NAMES)})(_\d+)?\.({extensions})")
    return write_files(output_directory, writers, False, table_file_pattern.fullmatch)


def remove_exports(results_directory: Path) -> None:
    """Remove unmodified files that earlier results left in the default export directories."""
    for name in (EXPORT_DIRECTORY, FILTERED_EXPORT_DIRECTORY):
        if (results_directory / name / STATE_DIRECTORY).is_dir():
            write_files(results_directory / name, {}, is_run=True)


def _build_tables(record: Record, context: RunContext, spec_ids: Sequence[str]) -> dict[str, Table]:
    ensembles = record.summary["ensembles"]
    tables = {"ensembles": build_overview_table(record)} if len(ensembles) > 1 else {}
    for number, ensemble in enumerate(ensembles if len(ensembles) <= _MAX_DETAILED_ENSEMBLES else [], 1):
        suffix = f"_{number}" if len(ensembles) > 1 else ""
        tables[f"ensemble{suffix}"] = ensemble_table = build_ensemble_table(record, ensemble)
        for name, table in build_detail_tables(record, ensemble).items():
            if name in _DETAIL_TABLE_NAMES:
                title = f"{table.title} ({ensemble_table.title})" if suffix else table.title
                tables[f"{name}{suffix}"] = Table(title, table.header, table.rows, table.note)
    tables |= build_cross_ensemble_tables(record)
    if record.summary["requests"]:
        tables["requests"] = build_requests_table(record)
    if instruments := build_request_instruments_table(record):
        tables["request_instruments"] = instruments
    try:
        study = context.load_study(record)
    except ResultsError:
        if spec_ids:
            raise
        return tables
    return tables | build_regression_tables(record, study, spec_ids)
