"""Each decision's Shapley share of the variance of the estimates, and the shares of pairs."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.linalg import helmert

from multiverse.core.arrays import Floats, Ints

_MAX_EXACT_COST = 2e7
"""Steps times specifications, beyond which orders of the decisions are sampled."""
_STEP_OVERHEAD = 3_000

type Step = Callable[[Any, int], tuple[Any, float]]
"""A function from a state and one more decision to the new state and its explained share of variance."""


@dataclass(frozen=True)
class VarianceShares:
    """The shares, how they were found, and the pure interactions of pairs of decisions."""

    shares: Floats
    method: str
    pairs: dict[tuple[int, int], float]


def decompose_cell_variance(codes: Sequence[Ints], sizes: Sequence[int], values: Floats) -> VarianceShares:
    """Decompose the variance of `values`, which have mean 0 and norm 1.

    A set of decisions explains the variance of the conditional mean given those decisions.
    """
    if math.prod(sizes) == len(values):
        grid = np.full(len(values), np.nan)
        cell_indices = np.zeros(len(values), np.intp)
        for row, size in zip(codes, sizes, strict=True):
            cell_indices *= size
            cell_indices += row
        grid[cell_indices] = values
        if not np.isnan(grid).any():
            return _decompose_full_grid(grid, sizes)

    def refine_cells(cells: Ints, decision: int) -> tuple[Ints, float]:
        refined = cells * sizes[decision] + codes[decision]
        refined = pd.factorize(refined)[0] if refined.max() > 2 * len(refined) else refined
        return refined, float(np.sum(np.bincount(refined, values) ** 2 / np.maximum(np.bincount(refined), 1)))

    start = np.zeros(len(values), np.intp)
    shares, method = compute_shapley_shares(len(sizes), start, refine_cells, len(values))
    main_effects = [refine_cells(start, decision) for decision in range(len(sizes))]
    leading = sorted(np.argsort(-shares)[:6].tolist())
    pairs = {
        (a, b): refine_cells(main_effects[a][0], b)[1] - main_effects[a][1] - main_effects[b][1]
        for a, b in itertools.combinations(leading, 2)
    }
    return VarianceShares(shares, method, pairs)


def compute_shapley_shares(decision_count: int, start: Any, step: Step, cost: int) -> tuple[Floats, str]:
    """Return each decision's mean marginal gain over orderings of the decisions, and the method used."""
    max_steps = _MAX_EXACT_COST / (cost + _STEP_OVERHEAD)
    shares = np.zeros(decision_count)
    if 2**decision_count > max_steps:
        rng = np.random.default_rng(0)
        orders = [
            rng.permutation(decision_count).tolist()
            for _ in range(int(np.clip(max_steps / decision_count / 2, 4, 200)))
        ]
        for order in [*orders, *(order[::-1] for order in orders)]:
            state, previous = start, 0.0
            for decision in order:
                state, explained = step(state, decision)
                shares[decision] += (explained - previous) / (2 * len(orders))
                previous = explained
        return shares, f"{2 * len(orders)} sampled orders"
    explained_by = np.zeros(2**decision_count)

    def visit_supersets(state: Any, subset: int) -> None:
        for decision in range(subset.bit_length(), decision_count):
            refined, explained_by[subset | 1 << decision] = step(state, decision)
            visit_supersets(refined, subset | 1 << decision)

    visit_supersets(start, 0)
    subsets = np.arange(2**decision_count)
    subset_weights = np.array(
        [1 / (decision_count * math.comb(decision_count - 1, size)) for size in range(decision_count)]
    )
    for decision in range(decision_count):
        excluded = subsets[subsets >> decision & 1 == 0]
        shares[decision] = subset_weights[np.bitwise_count(excluded)] @ (
            explained_by[excluded | 1 << decision] - explained_by[excluded]
        )
    return shares, "exact"


@lru_cache(8)
def _build_contrasts(size: int) -> Floats:
    """Return an orthogonal matrix whose first column is constant."""
    return np.asarray(helmert(size, full=True).T)


def _decompose_full_grid(grid: Floats, sizes: Sequence[int]) -> VarianceShares:
    """Decompose a full factorial grid, splitting each orthogonal interaction equally among its decisions."""
    for size in sizes:
        grid = (grid.reshape(size, -1).T @ _build_contrasts(size)).ravel()
    sums_of_squares = grid**2
    for size in sizes:
        rows = sums_of_squares.reshape(size, -1)
        sums_of_squares = np.array([rows[0], rows[1:].sum(axis=0)]).T.ravel()
    bits = [1 << bit for bit in reversed(range(len(sizes)))]
    split_shares = sums_of_squares / np.maximum(np.bitwise_count(np.arange(len(sums_of_squares))), 1)
    shares = []
    for _ in sizes:
        excluded, included = split_shares.reshape(2, -1)
        shares.append(included.sum())
        split_shares = excluded + included
    pairs = {(a, b): float(sums_of_squares[bits[a] | bits[b]]) for a, b in itertools.combinations(range(len(sizes)), 2)}
    return VarianceShares(np.array(shares), "exact", pairs)
