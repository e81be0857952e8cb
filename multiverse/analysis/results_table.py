"""Construction of the results table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from multiverse.analysis.instruments import add_first_stage_notes, build_anderson_rubin_columns
from multiverse.core.arrays import Array, Floats, Ints
from multiverse.core.intervals import compute_critical_value, compute_p_value
from multiverse.engine.fit_results import FitResults
from multiverse.engine.study import Study

_REQUIRED_DECISIONS = ("outcome", "treatment", "estimator")


def build_table_columns(study: Study, fits: FitResults) -> dict[str, Any]:
    """Return the table's columns in order, with zero weights."""
    enumerated, specifications = study.enumerated, study.enumerated.specifications
    columns: dict[str, Any] = {"spec_id": format_spec_ids(specifications.ids)}
    for name in _REQUIRED_DECISIONS:
        columns[name] = build_categorical(
            specifications.model_indices, [resolved.get_option_name(name) for resolved in specifications.models]
        )
    for decision, codes in zip(study.space.decisions, enumerated.codes, strict=True):
        if decision.kind == "optional":
            columns[decision.name] = codes.astype(bool)
        elif len(decision.options) > 1:
            columns[decision.name] = build_categorical(codes, [option.name for option in decision.options])
        columns |= {name: flags[codes] for name, flags in study.space.item_flags.get(decision.name, {}).items()}
    note_codes, note_texts = add_first_stage_notes(fits)
    # The arrays are copied because those of `fits` are read-only, and users may edit the table.
    estimate, std_error, df = fits.estimate.copy(), fits.std_error.copy(), fits.df.copy()
    statistics = compute_statistic_columns(estimate, std_error, df, study.space.settings.alpha)
    result_columns = {
        **statistics,
        **_build_conventional_columns(fits, statistics["p_value"]),
        **(
            {"scale_error_ratio": fits.scale_error_ratio.copy()}
            if study.space.settings.standardize and not fits.is_format_1
            else {}
        ),
        "n": fits.n.astype(np.int64),
        "n_clusters": fits.n_clusters.copy(),
        "r_squared": fits.r_squared.copy(),
        "first_stage_f": fits.first_stage_f.copy(),
        **build_anderson_rubin_columns(fits, np.arange(len(specifications))),
        "ensemble": build_categorical(study.grouping.ensemble_indices, study.grouping.names),
        "family": build_categorical(study.grouping.family_indices, study.grouping.family_names),
        "weight": np.zeros(len(specifications)),
        "is_original": enumerated.is_original.copy(),
        "status": build_categorical((~fits.is_ok).view(np.int8), ["ok", "failed"]),
        "note": build_categorical(note_codes, note_texts),
    }
    # Format 1 allowed a decision to have the name of a column that was added since.
    return columns | {name: values for name, values in result_columns.items() if name not in columns}


def _build_conventional_columns(fits: FitResults, p_value: Floats) -> dict[str, Any]:
    """Return each row's formula, and its results under the conventional one."""
    methods = [*(spec.conventional.kind, spec.corrected.kind) for spec in fits.covariance_specs]
    p_conventional, corrected = (
        p_value.copy(),
        np.flatnonzero(fits.is_corrected | fits.is_floored | (fits.scale_error_ratio != 1)),
    )
    statistic = fits.estimate[corrected] / fits.conventional_std_error[corrected]
    p_conventional[corrected] = compute_p_value(statistic, fits.conventional_df[corrected])
    return {
        "se_method": build_categorical(
            np.where(fits.is_floored, len(methods), 2 * fits.covariance_indices + fits.is_corrected),
            [*methods, "classical"],
        ).remove_unused_categories(),
        "std_error_conventional": fits.conventional_std_error.copy(),
        "p_value_conventional": p_conventional,
    }


def compute_statistic_columns(estimate: Floats, std_error: Floats, df: Floats, alpha: float) -> dict[str, Floats]:
    """Return the columns derived from estimates and their standard errors."""
    statistic, margin = estimate / std_error, compute_critical_value(df, alpha) * std_error
    return {
        "estimate": estimate,
        "std_error": std_error,
        "statistic": statistic,
        "p_value": compute_p_value(statistic, df),
        "conf_low": estimate - margin,
        "conf_high": estimate + margin,
        "df": df,
    }


def format_spec_ids(ids: Array) -> Any:
    """Format 64-bit ids as 16 hexadecimal digits, without creating a Python object for each."""
    digits = ids.astype(">u8").tobytes().hex().encode()
    offsets = np.arange(0, len(digits) + 1, 16)
    texts = pa.Array.from_buffers(pa.large_string(), len(ids), [None, pa.py_buffer(offsets), pa.py_buffer(digits)])
    return texts.to_pandas()


def build_categorical(codes: Ints, names: Sequence[str]) -> pd.Categorical[Any]:
    """Return `names[codes]` as a categorical, where `names` may repeat."""
    category_codes, categories = pd.factorize(np.array(names, object))
    return pd.Categorical.from_codes(
        category_codes.astype(np.min_scalar_type(-len(names)))[codes], pd.Index(list(categories)), validate=False
    )
