"""The effects of choices on the estimate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.linalg import lapack

from multiverse.core.arrays import Array, Bools, Floats, Ints, split_range
from multiverse.core.record import OverturnAim
from multiverse.core.summary import ChoiceEffects, Overturn
from multiverse.meta_analysis import shapley

_MAX_OPTIONS = 1_500
_MAX_INTERACTIONS = 5
_MIN_PIVOT = 1e-6


@dataclass(frozen=True)
class ChoiceMatrix:
    """Each decision's options, and those of K specifications, of shape (decisions, K)."""

    options: Mapping[str, Sequence[str]]
    codes: Ints


def compute_choice_effects(choices: ChoiceMatrix, estimates: Floats, is_sample: bool) -> ChoiceEffects:
    """Return the influence regression, the variance shares and the largest interactions."""
    names = list(choices.options)
    observed_codes = {
        row: np.arange(2) if len(choices.options[names[row]]) == 2 else np.flatnonzero(np.bincount(choices.codes[row]))
        for row in np.flatnonzero(choices.codes.min(axis=1) < choices.codes.max(axis=1)).tolist()
    }
    dummies = [(row, int(code)) for row, codes in observed_codes.items() for code in codes[1:]]
    mean = estimates.sum() / len(estimates)
    values = estimates - mean
    norm = math.sqrt(values @ values)
    if not 0 < len(dummies) <= _MAX_OPTIONS or norm <= 1e-12 * np.abs(estimates).max():
        return {"influence": None, "variance_shares": [], "interactions": []}
    values /= norm
    moments, means = _compute_moments(choices.codes, dummies, values)
    dummy_decisions = np.array([row for row, _ in dummies])
    varying = list(observed_codes)

    def add_decision(swept: Floats, decision: int) -> tuple[Floats, float]:
        swept = _sweep_columns(swept, np.flatnonzero(dummy_decisions == varying[decision]))[0]
        return swept, 1 - float(swept[-1, -1])

    swept, pivots = _sweep_columns(moments, np.arange(len(dummies)))
    effects = np.full(len(dummies), np.nan)
    effects[pivots] = np.linalg.solve(moments[pivots][:, pivots], moments[pivots, -1]) * norm
    if is_sample:
        # In a sample from a huge space most cells hold one estimate, which they would seem to explain.
        shares, method = shapley.compute_shapley_shares(len(varying), moments, add_decision, moments.size)
        decomposition = shapley.VarianceShares(shares, f"main effects, {method}", {})
    else:
        codes = [
            choices.codes[row] if levels[-1] < len(levels) else np.searchsorted(levels, choices.codes[row])
            for row, levels in observed_codes.items()
        ]
        decomposition = shapley.decompose_cell_variance(
            codes, [len(levels) for levels in observed_codes.values()], values
        )

    def get_option_name(row: int, code: int) -> str:
        return choices.options[names[row]][code]

    largest = sorted(decomposition.pairs.items(), key=lambda pair: -pair[1])[:_MAX_INTERACTIONS]
    return {
        "influence": {
            "intercept": float(mean - effects[pivots] @ means[pivots]),
            "r_squared": 1 - float(swept[-1, -1]),
            "effects": [
                {
                    "decision": names[row],
                    "option": get_option_name(row, code),
                    "reference": get_option_name(row, int(observed_codes[row][0])),
                    "effect": effect,
                }
                for (row, code), effect in zip(dummies, effects, strict=True)
            ],
        },
        "variance_shares": [
            {"decision": names[varying[i]], "share": decomposition.shares[i], "method": decomposition.method}
            for i in np.argsort(-decomposition.shares)
        ],
        "interactions": [
            {"first": names[varying[a]], "second": names[varying[b]], "share": share}
            for (a, b), share in largest
            if share > 1e-12
        ],
    }


def find_minimal_changes(
    choices: ChoiceMatrix, estimates: Floats, is_significant: Bools, ids: Array, original_index: int
) -> list[Overturn]:
    """Find the nearest specifications that overturn the original's conclusion, in each of two ways."""
    distance = np.zeros(len(estimates), np.int16)
    for codes in choices.codes:
        distance += codes != codes[original_index]
    is_opposite = np.sign(estimates) * np.sign(estimates[original_index]) < 0
    if is_significant[original_index]:
        aims = {OverturnAim.LOSES_SIGNIFICANCE: ~is_significant, OverturnAim.FLIPS_SIGN: is_opposite}
    else:
        # The sign of a null result is no finding, so only a significant estimate overturns it.
        aims = {
            OverturnAim.GAINS_SIGNIFICANCE: is_significant & ~is_opposite,
            OverturnAim.GAINS_OPPOSITE_SIGNIFICANCE: is_significant & is_opposite,
        }
    entries: list[Overturn] = []
    for aim, is_achieved in aims.items():
        entry: Overturn = {
            "aim": aim.value,
            "changes": None,
            "ways": 0,
            "spec_id": None,
            "estimate": None,
            "choices": {},
        }
        if is_achieved.any():
            nearest = np.flatnonzero(is_achieved & (distance == distance[is_achieved].min()))
            example = nearest[np.argmin(ids[nearest])]
            changed_choices = {
                name: options[codes[example]]
                for (name, options), codes in zip(choices.options.items(), choices.codes, strict=True)
                if codes[example] != codes[original_index]
            }
            entry |= {
                "changes": len(changed_choices),
                "ways": len(set(ids[nearest])),
                "spec_id": f"{ids[example]:016x}",
            }
            entry |= {"estimate": estimates[example], "choices": changed_choices}
        entries.append(entry)
    return entries


def _compute_moments(codes: Ints, dummies: Sequence[tuple[int, int]], values: Floats) -> tuple[Floats, Floats]:
    """Return the centered cross-products of the dummies and `values`, and the dummies' means."""
    rows, dummy_codes = np.array(dummies).T
    total = np.zeros((len(dummies) + 1, len(dummies) + 1))
    for chunk in split_range(len(values), 4_096):
        columns = np.concatenate([codes[rows, chunk] == dummy_codes.astype(codes.dtype)[:, None], values[None, chunk]])
        total += columns @ columns.T
    means = total.diagonal() / len(values)
    means[-1] = 0
    return total - len(values) * means[:, None] * means, means[:-1]


def _sweep_columns(moments: Floats, columns: Ints) -> tuple[Floats, list[int]]:
    """Return the cross-products of residuals on `columns`, and the columns not collinear with earlier ones."""
    block = moments[columns]
    factor, failure = lapack.dpotrf(block[:, columns], lower=True)
    if not failure and factor.diagonal().min() ** 2 > _MIN_PIVOT:
        whitened = lapack.dtrtrs(factor, block, lower=True)[0]
        return moments - whitened.T @ whitened, columns.tolist()
    pivots = []
    for column in columns:
        if moments[column, column] > _MIN_PIVOT:
            moments = moments - np.outer(moments[column], moments[column] / moments[column, column])
            pivots.append(int(column))
    return moments, pivots
