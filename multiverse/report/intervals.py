"""Limits and descriptions of intervals, which may be unbounded or empty."""

import math
from collections.abc import Iterable

import numpy as np
import pandas as pd

from multiverse.core.record import Record, is_decided_by_anderson_rubin
from multiverse.core.summary import (
    EnsembleSummary,
    Interval,
    IntervalMethod,
    IntervalShape,
    ModelEstimate,
    NullableInterval,
)

type Limits = tuple[float, float]
"""The ends of an interval: infinite where it is unbounded, and both NaN if it is empty or missing."""

METHOD_LABELS: dict[IntervalMethod, str] = {"wald": "", "union": "union", "anderson_rubin": "AR", "bound": "bound"}
_METHOD_LEGENDS: dict[IntervalMethod, str] = {
    "union": "union: spans the intervals under precision and design weights, as the samples differ or are small.",
    "anderson_rubin": "AR: the limits of an Anderson–Rubin set, which allows for weak instruments and may have a gap.",
    "bound": "bound: the errors are added, as their covariance is unknown, so the interval may be too wide.",
}


def decode_limits(low: float | None, high: float | None, shape: IntervalShape | None) -> Limits:
    """Convert the ends that a summary stores, in which None is infinite only if `shape` is unbounded."""
    default = math.inf if shape == "unbounded" else math.nan
    return -default if low is None else low, default if high is None else high


def get_limits(interval: NullableInterval) -> Limits:
    """Return the ends of `interval`."""
    return decode_limits(interval["conf_low"], interval["conf_high"], interval["interval_shape"])


def describe_interval_methods(methods: Iterable[IntervalMethod]) -> list[str]:
    """Return the legend for the labels of `methods`."""
    used_methods = set(methods)
    return [legend for method, legend in _METHOD_LEGENDS.items() if method in used_methods]


def get_original_interval(ensemble: EnsembleSummary) -> Interval:
    """Return the Wald interval of the original, which `ensemble` must have."""
    assert ensemble["update"] is not None
    return ensemble["update"]["original_interval"]


def find_original_row(record: Record, ensemble: EnsembleSummary) -> pd.DataFrame:
    """Return the original's row as a table, which is empty if `ensemble` has no fitted original."""
    originals = record.table.iloc[record.table["is_original"].to_numpy().nonzero()[0]]
    return originals[(originals["ensemble"] == str(ensemble["group"])) & (originals["status"] == "ok")]


def has_anderson_rubin_tests(table: pd.DataFrame) -> bool:
    """Return whether any row has the test. Results migrated from format 1 have the column, but no values."""
    return "ar_p_value" in table and bool(table["ar_p_value"].notna().any())


def find_weak_original_set(record: Record, ensemble: EnsembleSummary) -> NullableInterval | None:
    """Return the original's Anderson–Rubin set if that, and not its Wald interval, decides its significance."""
    if "ar_p_value" not in record.table or (rows := find_original_row(record, ensemble)).empty:
        return None
    row = rows.iloc[0]
    if not is_decided_by_anderson_rubin(row["first_stage_f"], row["ar_p_value"]):
        return None
    low, high = row["ar_low"], row["ar_high"]
    shape: IntervalShape = "empty" if math.isnan(low) else "bounded" if math.isfinite(high - low) else "unbounded"
    return _build_anderson_rubin_set(row["estimate"], low, high, row["ar_p_value"], shape)


def get_anderson_rubin_set(model: ModelEstimate) -> NullableInterval | None:
    """Return the Anderson–Rubin set of a request or its original, or None if it has none."""
    if not (shape := model["ar_shape"]):
        return None
    return _build_anderson_rubin_set(model["estimate"], model["ar_low"], model["ar_high"], model["ar_p_value"], shape)


def has_weak_first_stage(model: ModelEstimate) -> bool:
    """Return whether the Anderson–Rubin test decides the significance of a request or its original."""
    values = np.array([model["first_stage_f"], model["ar_p_value"]], float)
    return bool(is_decided_by_anderson_rubin(*values))


def _build_anderson_rubin_set(
    estimate: float | None, low: float | None, high: float | None, p_value: float | None, shape: IntervalShape
) -> NullableInterval:
    return {
        "estimate": estimate,
        "std_error": None,
        "conf_low": low,
        "conf_high": high,
        "p_value": p_value,
        "df": None,
        "interval_method": "anderson_rubin",
        "interval_shape": shape,
    }
