"""Tables across ensembles: the tests of arms and moderators, and p-values adjusted for several outcomes."""

from typing import NamedTuple

import numpy as np

from multiverse.core.record import Record
from multiverse.core.summary import EnsembleSummary, PooledSummary
from multiverse.meta_analysis.multiple_testing import compute_holm_p_values, compute_q_values
from multiverse.report.formatting import format_f_test, format_p_value
from multiverse.report.headline import get_headline, list_families
from multiverse.report.tables import Table, TableCell, make_count_cell, make_numeric_cell


class Headline(NamedTuple):
    """An ensemble's headline, or one of its families if it has none, with p-values adjusted across all of them."""

    label: str
    ensemble: EnsembleSummary
    pooled: PooledSummary
    p_value: float
    holm_p_value: float
    q_value: float


def list_headlines(record: Record) -> list[Headline]:
    """Return the headlines of all ensembles."""
    entries: list[tuple[str, EnsembleSummary, PooledSummary]] = []
    for ensemble in record.summary["ensembles"]:
        label = record.get_label(ensemble["group"])
        if headline := get_headline(ensemble):
            entries.append((label, ensemble, headline))
        else:
            entries += [(f"{label}, {family['name']}", ensemble, family) for family in list_families(ensemble)]
    # An empty set rejects every value, so its p-value is no evidence of an effect.
    p_values = np.array(
        [
            1.0 if pooled["p_value"] is None or pooled["interval_shape"] == "empty" else pooled["p_value"]
            for _, _, pooled in entries
        ]
    )
    columns = np.array([p_values, compute_holm_p_values(p_values), compute_q_values(p_values)])
    return [Headline(*entry, *values) for entry, values in zip(entries, columns.T.tolist(), strict=True)]


def build_outcomes_table(record: Record) -> Table | None:
    """Build the table of each headline's adjusted p-values and joint tests, or return None for a single ensemble."""
    if len(record.summary["ensembles"]) < 2:
        return None
    headlines = list_headlines(record)
    header = ["", "p", "Holm p", "q"]
    legend = [
        f"Holm p controls the family-wise error over the {len(headlines):,} estimates, and q the false discovery rate."
    ]
    values = [[headline.p_value, headline.holm_p_value, headline.q_value] for headline in headlines]
    if all(headline.ensemble.get("tests") for headline in headlines):
        header += ["Median", "Share significant", "Mean z", "Largest t"]
        legend.append("The other columns are the p-values of each ensemble's joint tests.")
        for row, headline in zip(values, headlines, strict=True):
            row += [test["p_value"] for test in (headline.ensemble["tests"] or {}).values()]
        if any(headline.ensemble["inference"]["adjusted_across"] > 1 for headline in headlines):
            header.append("Adjusted")
            legend.append("Adjusted is the largest t's, allowing for every ensemble of `inference.family`.")
            smallest = record.table.groupby("ensemble", observed=True)["p_adjusted"].min()
            for row, headline in zip(values, headlines, strict=True):
                row.append(float(smallest[headline.ensemble["group"]]))
    rows: list[list[TableCell]] = [
        [headline.label, *(make_numeric_cell(value, format_p_value) for value in row)]
        for headline, row in zip(headlines, values, strict=True)
    ]
    return Table("Tests across ensembles", header, rows, " ".join(legend), legend)


def build_contrast_tests_table(record: Record) -> Table | None:
    """Build the table of the tests of arms, moderators and subgroups, or return None if there are none."""
    if not (tests := record.summary["contrast_tests"]):
        return None
    has_families = len({test["family"] for test in tests}) > 1
    has_original = any(test["original"] for test in tests)
    rows: list[list[TableCell]] = [
        [
            ", ".join([record.get_label(test["group"]), *[test["family"]][:has_families]]),
            "no arm has an effect" if test["kind"] == "arms" else f"equal across {record.get_label(test['variable'])}",
            make_count_cell(test["k"]),
            format_f_test(test),
            make_numeric_cell(test["p_value"], format_p_value),
            make_numeric_cell(test["original"]["p_value"] if test["original"] else None, format_p_value),
        ]
        for test in tests
    ]
    header = ["", "Hypothesis", "Models", "Statistic", "p", "Original's p"][: 5 + has_original]
    rows = [row[: len(header)] for row in rows]
    note = "Each test is for the plain mean of the specifications that every level has."
    return Table("Tests of arms and moderators", header, rows, note)


def build_cross_ensemble_tables(record: Record) -> dict[str, Table]:
    """Build each table of this module that `record` has the results for, by its file name."""
    tables = {"contrast_tests": build_contrast_tests_table(record), "outcomes": build_outcomes_table(record)}
    return {name: table for name, table in tables.items() if table}
