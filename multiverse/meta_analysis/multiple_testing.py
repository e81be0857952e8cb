"""Adjusted p-values that need no resampling. SciPy's and statsmodels' would add a second to every command's start."""

import numpy as np

from multiverse.core.arrays import Floats


def compute_q_values(p_values: Floats) -> Floats:
    """Return Benjamini and Hochberg's adjusted p-values, which control the false discovery rate."""
    order, adjusted = np.argsort(p_values)[::-1], np.empty(len(p_values))
    adjusted[order] = np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))
    return adjusted


def compute_holm_p_values(p_values: Floats) -> Floats:
    """Return Holm's adjusted p-values, which control the family-wise error rate under any dependence."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
