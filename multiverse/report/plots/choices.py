"""The rows of choices that go under a curve."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from multiverse.core.arrays import Bools
from multiverse.core.record import WEAK_FIRST_STAGE_F, Record, is_optional_column
from multiverse.core.summary import EnsembleSummary
from multiverse.report.headline import list_families

OPTIONAL_SECTION = "Optional covariates"


@dataclass(frozen=True)
class ChoiceRow:
    """One option, or the inclusion of one optional covariate."""

    section: str
    label: str
    column: str
    value: object

    def match_rows(self, rows: pd.DataFrame) -> Bools:
        """Return a mask of the `rows` that make this choice."""
        if self.column == "first_stage_f":
            return np.asarray(rows[self.column] < WEAK_FIRST_STAGE_F)
        return np.asarray(rows[self.column] == self.value)


def list_choice_rows(record: Record, tables: list[pd.DataFrame]) -> list[ChoiceRow]:
    """Return the choices that vary within any of `tables`."""
    rows = []
    for name, options in record.summary["decisions"].items():
        if is_optional_column(record.table[name]):
            if any(0 < table[name].sum() < len(table) for table in tables):
                decision = record.get_item_decision(name)
                section = f"Items in the {record.get_label(decision)}" if decision else OPTIONAL_SECTION
                rows.append(ChoiceRow(section, record.get_label(name), name, True))
        elif any(table[name].nunique() > 1 for table in tables):
            present = {option for table in tables for option in table[name].unique()}
            rows += [
                ChoiceRow(record.get_label(name), record.get_label(option), name, option)
                for option in options
                if option in present
            ]
    return rows


def list_family_rows(ensembles: list[EnsembleSummary]) -> list[ChoiceRow]:
    """Return a row for each family of the `ensembles` that have several."""
    names = dict.fromkeys(family["name"] for ensemble in ensembles for family in list_families(ensemble))
    return [ChoiceRow("Family", name, "family", name) for name in names]


def list_weak_stage_rows(tables: list[pd.DataFrame]) -> list[ChoiceRow]:
    """Return a row that flags weak first stages, if `tables` have any."""
    row = ChoiceRow("First stage", f"weak (F < {WEAK_FIRST_STAGE_F})", "first_stage_f", None)
    return [row] if any(row.match_rows(table).any() for table in tables) else []
