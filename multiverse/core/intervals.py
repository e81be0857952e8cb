"""Tests and intervals from the t distribution. Infinite degrees of freedom give the normal."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from multiverse.core.arrays import Floats
from multiverse.core.summary import Interval


def compute_p_value(statistic: ArrayLike, df: ArrayLike) -> Floats:
    """Return the two-sided p-value of a t statistic."""
    return np.asarray(2 * special.stdtr(np.asarray(df, float), -np.abs(np.asarray(statistic, float))))


def compute_critical_value(df: ArrayLike, alpha: float) -> Floats:
    """Return the half-width of a 1 - `alpha` confidence interval, in standard errors."""
    if np.size(df) < 8:
        return np.asarray(-special.stdtrit(np.asarray(df, float), alpha / 2))
    # The quantile is slow and a large space has few distinct degrees of freedom.
    codes, values = pd.factorize(np.ravel(df).astype(float), use_na_sentinel=False)
    return np.asarray(-special.stdtrit(values, alpha / 2))[codes].reshape(np.shape(df))


def build_interval(estimate: float, std_error: float, df: float, alpha: float) -> Interval:
    """Return an estimate with its confidence interval and p-value, in the summary's format."""
    margin = float(compute_critical_value(df, alpha)) * std_error
    return {
        "estimate": float(estimate),
        "std_error": float(std_error),
        "conf_low": float(estimate - margin),
        "conf_high": float(estimate + margin),
        "p_value": float(compute_p_value(estimate / std_error, df)) if std_error > 0 else float("nan"),
        "df": float(df),
        "interval_method": "wald",
        "interval_shape": "bounded",
    }
