"""The immutable record of a run, from which plots, tables and files are built."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from multiverse.core.arrays import Bools, Floats
from multiverse.core.summary import EnsembleSummary, Summary

FORMAT_VERSION = 2
STATISTIC_COLUMNS = (
    "estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high", "df", "n", "n_clusters", "r_squared",
    "first_stage_f",
)  # fmt: skip
INSTRUMENT_COLUMNS = ("ar_low", "ar_high", "ar_p_value", "overidentification_p_value")
"""The columns that a table has only if some model has instruments."""
RESULT_COLUMNS = (
    "spec_id",
    *STATISTIC_COLUMNS,
    *INSTRUMENT_COLUMNS,
    "se_method",
    "std_error_conventional",
    "p_value_conventional",
    "scale_error_ratio",
    "ensemble",
    "family",
    "weight",
    "is_original",
    "p_value_resampled",
    "p_adjusted",
    "q_value",
    "band_low",
    "band_high",
    "bias",
    "pre_programme_estimate",
    "pre_programme_p_value",
    "status",
    "note",
)
WEAK_FIRST_STAGE_F = 10
ITEM_SEPARATOR = "_has_"
"""Between a decision and an item, in the name of the column that flags the subsets with that item."""
_DEFAULT_LABELS = {"fixed_effects": "fixed effects", "se": "standard errors"}


class OverturnAim(StrEnum):
    """A way to overturn the original's conclusion. The summary stores the value."""

    LOSES_SIGNIFICANCE = "loses significance"
    FLIPS_SIGN = "flips sign"
    GAINS_SIGNIFICANCE = "gains significance"
    GAINS_OPPOSITE_SIGNIFICANCE = "significant with the opposite sign"


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """A row for each specification, their summary, and the spec as run."""

    table: pd.DataFrame
    summary: Summary
    spec_text: str

    @property
    def decisions(self) -> list[str]:
        """The table's columns of choices."""
        return list(self.summary["decisions"])

    @property
    def confidence_level(self) -> str:
        """The confidence level, such as 95%."""
        return f"{100 * (1 - self.summary['alpha']):g}%"

    def get_label(self, name: object) -> str:
        """Return the display name of a variable, decision or option."""
        labels = self.summary["labels"]
        text = str(name)
        unprefixed = text.removeprefix("with_") if text in self.summary["decisions"] else text
        if item_decision := self.get_item_decision(text):
            unprefixed = text.removeprefix(item_decision + ITEM_SEPARATOR)
        return labels.get(text, labels.get(unprefixed, _DEFAULT_LABELS.get(text, unprefixed)))

    def get_item_decision(self, name: str) -> str | None:
        """Return the decision whose item the column `name` flags, if it flags one."""
        decision, separator, _ = name.partition(ITEM_SEPARATOR)
        is_item = separator and name in self.summary["decisions"] and decision not in self.summary["decisions"]
        return decision if is_item and decision in self.table and is_optional_column(self.table[name]) else None

    def get_ensemble_rows(self, ensemble: EnsembleSummary) -> pd.DataFrame:
        """Return the rows of `ensemble` that have an estimate."""
        is_member = ((self.table["ensemble"] == str(ensemble["group"])) & (self.table["status"] == "ok")).to_numpy()
        return self.table if is_member.all() else self.table.iloc[is_member.nonzero()[0]]


def is_optional_column(column: pd.Series[Any]) -> bool:
    """Return whether `column` flags the inclusion of an optional covariate."""
    return bool(column.dtype == bool)


def is_decided_by_anderson_rubin(first_stage_f: Floats, ar_p_value: Floats) -> Bools:
    """Return which models have an Anderson–Rubin test and a first-stage F that is weak or undefined."""
    return ~np.isnan(ar_p_value) & ~(first_stage_f >= WEAK_FIRST_STAGE_F)


def is_significant(table: pd.DataFrame, alpha: float) -> Bools:
    """Return which rows of `table` are significant."""
    return get_deciding_p_values(table) < alpha


def get_deciding_p_values(table: pd.DataFrame) -> Floats:
    """Return each row's `ar_p_value` if its first stage is weak, and otherwise its `p_value`."""
    p_value = table["p_value"].to_numpy(float)
    if "ar_p_value" in table:
        ar_p_value = table["ar_p_value"].to_numpy(float)
        is_weak = is_decided_by_anderson_rubin(table["first_stage_f"].to_numpy(float), ar_p_value)
        p_value = np.where(is_weak, ar_p_value, p_value)
    return p_value
