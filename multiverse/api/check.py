"""The `check` report: a spec's size, samples and runtime, without fitting."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from joblib import cpu_count

from multiverse.analysis.comparison_groups import find_comparison_groups
from multiverse.core.errors import join_names, truncate_text
from multiverse.core.text import sanitize_text
from multiverse.engine.batch import Batch
from multiverse.engine.planning import plan_batches
from multiverse.engine.resampling import estimate_draw_seconds
from multiverse.engine.resampling_method import plan_tested_batches
from multiverse.engine.stored_model import format_formula
from multiverse.engine.study import Study
from multiverse.expressions.recodings import list_mean_items
from multiverse.expressions.syntax_tree import Node
from multiverse.report.formatting import describe_comparison_groups, format_count, format_range
from multiverse.report.labels import shorten_labels
from multiverse.report.tables import NumericCell, Table, TableCell, make_count_cell
from multiverse.report.terminal import format_table, wrap_paragraph
from multiverse.specification.space import Decision
from multiverse.specification.specifications import build_from_models

_START_SECONDS, _SECONDS_PER_SPECIFICATION, _SECONDS_PER_MODEL = 0.03, 2e-6, 3e-4
_SECONDS_PER_SUMMARY, _SECONDS_PER_ROW, _SERIAL_SECONDS_PER_BATCH = 8e-4, 3e-8, 4e-3
_MAX_ORIGINALS = 6


def format_check_report(study: Study) -> str:
    """Format the decisions, counts, dropped rows, original formula and estimated runtime."""
    space, counts, specifications = study.space, study.enumerated.counts, study.enumerated.specifications
    decisions: list[list[TableCell]] = [
        [decision.name, make_count_cell(len(decision.options)), _format_options(decision)]
        for decision in space.decisions
    ]
    if counts["declared"] is None:
        declared = "A space too large to count"
    else:
        declared = f"{format_count(counts['declared'], 'specification')} declared"
    omitted_counts = {
        "excluded": counts["excluded"],
        "duplicate": counts["duplicate"],
        "not drawn": counts["not_drawn"],
    }
    omitted = ", ".join(f"{count:,} {reason}" for reason, count in omitted_counts.items() if count)
    lines = [
        f"The spec is valid. The data have {format_count(study.dataset.row_count, 'row')}.",
        "",
        format_table(Table("Decisions", ["", "Options", ""], decisions), 200, 70),
        "",
        f"{declared}{f' ({omitted})' if omitted else ''}: {len(specifications):,} to fit, in "
        f"{format_count(len(study.grouping.names), 'ensemble')}, and {format_count(len(study.requests), 'request')}.",
    ]
    for spec_index in np.flatnonzero(study.enumerated.is_original)[:_MAX_ORIGINALS]:
        resolved = specifications.models[specifications.model_indices[spec_index]]
        lines.append(
            wrap_paragraph(f"Original: {format_formula(resolved, specifications.list_terms(int(spec_index)))}", "  ")
        )
    batches = study.plan_batches(stack=False)
    groups = find_comparison_groups(batches, study.samples, np.ones(len(specifications), bool))
    lines += [wrap_paragraph(sentence, "  ") for sentence in describe_comparison_groups(groups)]
    samples_table, duplicate_notes = _build_samples_table(study, batches)
    for table in (samples_table, _build_missing_values_table(study)):
        if table.rows:
            lines += ["", format_table(table, 60)]
    lines += [*duplicate_notes, "", f"Expected time to fit: {_format_duration(estimate_runtime(study))}."]
    return sanitize_text("\n".join(lines))


def _format_options(decision: Decision) -> str:
    if decision.kind == "optional":
        return "out, in"
    names = (option.name for option in decision.options)
    return join_names(shorten_labels(names, partial(truncate_text, limit=32)), 6)


def _build_samples_table(study: Study, batches: Sequence[Batch]) -> tuple[Table, list[str]]:
    """Return the row counts of each sample, and notes on samples that select identical rows.

    Rows dropped for missing values and rows used are ranges over the sample's models.
    """
    samples, row_count = study.samples, study.dataset.row_count
    counts: dict[tuple[Node, ...], list[tuple[int, int]]] = defaultdict(list)
    for model, required_terms in dict.fromkeys((batch.model, tuple(batch.required_terms)) for batch in batches):
        is_eligible = samples.find_eligible_rows(model, required_terms)
        counts[model.conditions].append((int(is_eligible.sum()), len(samples.select_rows(model, is_eligible)[0])))
    rows: list[list[TableCell]] = []
    names_by_row_hash: dict[bytes, list[str]] = {}
    for conditions, model_counts in counts.items():
        is_selected = np.ones(row_count, bool)
        for condition in conditions:
            is_selected &= samples.evaluator(condition).values == 1
        name, selected_count = " and ".join(map(str, conditions)) or "all", int(is_selected.sum())
        ranges = (
            [selected_count - eligible_count for eligible_count, _ in model_counts],
            [used_count for _, used_count in model_counts],
        )
        range_cells = [NumericCell(format_range(min(values), max(values)), max(values)) for values in ranges]
        rows.append([name, make_count_cell(selected_count), make_count_cell(row_count - selected_count), *range_cells])
        names_by_row_hash.setdefault(hashlib.sha256(np.packbits(is_selected).tobytes()).digest(), []).append(name)
    duplicate_notes = [
        "  These keep the same rows, but count as different samples: "
        + "; ".join(shorten_labels(names[:6], truncate_text))
        for names in names_by_row_hash.values()
        if len(names) > 1
    ]
    return Table(
        "Samples", ["", "Rows in", "Rows out", "Then lost to missing values", "Rows used"], rows
    ), duplicate_notes[:10]


def _build_missing_values_table(study: Study) -> Table:
    expressions = study.enumerated.specifications.iterate_expressions()
    nodes = dict.fromkeys(*(list_mean_items(node) or [node]) for node, _ in expressions)
    missing_masks = {node: study.samples.evaluator.get_missing_mask(node) for node in nodes}
    rows: list[list[TableCell]] = [
        [str(node), make_count_cell(int(mask.sum()))] for node, mask in missing_masks.items() if mask is not None
    ]
    if len(rows) > 1:
        rows.append(["any of these", make_count_cell(int((~study.samples.find_complete_rows(missing_masks)).sum()))])
    return Table("Gaps in the whole data", ["", "Rows missing"], rows)


def estimate_runtime(study: Study) -> float:
    """Return the approximate seconds that `study` takes to fit and summarize on this machine's cores."""
    batches, specifications = study.plan_batches(), study.enumerated.specifications
    row_count, core_count = study.dataset.row_count, cpu_count()
    seconds = _START_SECONDS + _SECONDS_PER_SPECIFICATION * len(specifications)
    seconds += (_SECONDS_PER_MODEL + _SECONDS_PER_ROW * row_count / 10) * len(specifications.models)
    seconds += (_SECONDS_PER_SUMMARY + _SECONDS_PER_ROW * row_count) * (len(study.grouping.names) + len(study.requests))
    requested = build_from_models([*request.models for request in study.requests])
    fitted = [*batches, *plan_batches(requested, study.samples, study.estimators)]
    seconds += sum(batch.seconds for batch in fitted) / min(core_count, len(fitted))
    seconds += _SERIAL_SECONDS_PER_BATCH * len(fitted)
    if inference := study.space.settings.inference:
        method = inference.method or "bootstrap"
        drawn = plan_tested_batches(specifications, study.samples, study.estimators, method)
        seconds += estimate_draw_seconds(drawn, method, inference.draws) / core_count
    return seconds


def _format_duration(seconds: float) -> str:
    if seconds < 1:
        return "under a second"
    if seconds >= 1.5 * 3_600:
        return f"about {format_count(round(seconds / 3_600), 'hour')}"
    if seconds >= 1.5 * 60:
        return f"about {format_count(round(seconds / 60), 'minute')}"
    return f"about {format_count(round(seconds), 'second')}"
