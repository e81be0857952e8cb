"""Plain text for a terminal."""

import textwrap
from itertools import islice

from rich.cells import cell_len

from multiverse.core.errors import truncate_text
from multiverse.core.record import Record
from multiverse.core.text import sanitize_text
from multiverse.report.findings import describe_counts, describe_original, find_estimator_p_value, list_findings
from multiverse.report.labels import shorten_labels
from multiverse.report.outcome_tables import build_cross_ensemble_tables
from multiverse.report.request_tables import build_request_instruments_table, build_requests_table
from multiverse.report.tables import Table, build_ensemble_table, build_overview_table

TERMINAL_WIDTH = 100
_MAX_DETAILED_ENSEMBLES = 2
_MAX_DESCRIBED_ORIGINALS = 4
_MAX_ROWS = 24


def format_summary(record: Record) -> str:
    """Format a run's summary to fit one screen."""
    summary = record.summary
    lines = [summary["title"]] if summary["title"] else []
    lines.append(describe_counts(record))
    lines += [f"  {count:,} failed: {reason}" for reason, count in summary["failures"].items()]
    ensembles = summary["ensembles"]
    if len(ensembles) > _MAX_DETAILED_ENSEMBLES:
        overview = build_overview_table(record)
        lines += ["", format_table(overview)]
        if overview.note:
            lines.append(wrap_paragraph(overview.note))
        lines += _describe_originals(record)
        p_values = map(find_estimator_p_value, ensembles)
        if differing_count := sum(p_value is not None and p_value < summary["alpha"] for p_value in p_values):
            lines.append(f"In {differing_count} of the ensembles, the estimators differ by more than chance.")
    else:
        for ensemble in ensembles:
            lines += [
                "",
                *_format_with_legend(build_ensemble_table(record, ensemble)),
                *(wrap_paragraph(f"- {finding}", "  ") for finding in list_findings(record, ensemble)),
            ]
    for table in build_cross_ensemble_tables(record).values():
        lines += ["", *_format_with_legend(table)]
    if summary["requests"]:
        table = build_requests_table(record, brief=True)
        lines += ["", *_format_with_legend(table, len(table.rows))]
        changed = dict.fromkeys(
            f"{request['name']} {request['changed_comparison']}."
            for request in summary["requests"][:_MAX_ROWS]
            if request["changed_comparison"]
        )
        lines += [wrap_paragraph(text, "  ") for text in changed]
        if instruments := build_request_instruments_table(record):
            lines += ["", format_table(instruments)]
    return sanitize_text("\n".join(lines))


def _describe_originals(record: Record) -> list[str]:
    """Describe the corrected errors and the instruments of the first few originals that have either."""
    descriptions = (
        wrap_paragraph(f"- {record.get_label(ensemble['group'])}: {text}", "  ")
        for ensemble in record.summary["ensembles"]
        if ensemble["update"] and (text := " ".join(describe_original(record, ensemble)))
    )
    lines = list(islice(descriptions, _MAX_DESCRIBED_ORIGINALS))
    return [*lines, "- The results table has the same for the other originals."] if next(descriptions, None) else lines


def _format_with_legend(table: Table, max_rows: int = _MAX_ROWS) -> list[str]:
    return [format_table(table, max_rows), *(wrap_paragraph(f"  {line}", "  ") for line in table.legend)]


def wrap_paragraph(text: str, indent: str = "") -> str:
    """Wrap `text` to `TERMINAL_WIDTH`, with `indent` before each continuation line."""
    return textwrap.fill(text, TERMINAL_WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def format_table(table: Table, max_rows: int = _MAX_ROWS, max_cell_width: int = 48) -> str:
    """Format `table` in aligned columns, truncating each cell to `max_cell_width`."""

    def truncate(text: str) -> str:
        return truncate_text(" ".join(sanitize_text(text).split()), max_cell_width)

    columns = [
        shorten_labels(map(str, column), truncate) for column in zip(table.header, *table.rows[:max_rows], strict=True)
    ]
    rows = list(zip(*columns, strict=True))
    widths = [max(map(cell_len, column)) for column in columns]
    lines = [table.title] if table.title else []
    for row in rows if any(table.header) else rows[1:]:
        pads = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (
            pad + cell if is_numeric else cell + pad
            for cell, pad, is_numeric in zip(row, pads, table.numeric_columns, strict=True)
        )
        lines.append(f"  {'  '.join(cells)}".rstrip())
    if len(table.rows) > max_rows:
        lines.append(f"  and {len(table.rows) - max_rows:,} more rows")
    return sanitize_text("\n".join(lines))
