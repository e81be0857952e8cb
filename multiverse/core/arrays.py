"""Array types, and grouping by value."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]


def renumber_codes(codes: Ints) -> Ints:
    """Map small non-negative `codes` to consecutive integers from 0, preserving their order."""
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]


def factorize_columns(keys: Array) -> tuple[Ints, Ints]:
    """Return the first index of each distinct column of `keys`, in sorted order, and each column's code.

    `keys` has shape (key components, items).
    """
    column_count = keys.shape[1]
    if len(keys) == 0 or column_count == 0:
        return np.zeros(min(column_count, 1), np.intp), np.zeros(column_count, np.intp)
    if keys.dtype == np.bool_:
        keys = _pack_bits(keys)
    order = np.lexsort(keys[::-1])
    sorted_keys = keys.take(order, axis=1)
    is_first = np.concatenate([[True], (sorted_keys[:, 1:] != sorted_keys[:, :-1]).any(axis=0)])
    codes = np.empty(column_count, np.intp)
    codes[order] = np.cumsum(is_first) - 1
    return order[is_first], codes


def _pack_bits(flags: Bools) -> Array:
    # Several times faster than np.packbits along the first axis.
    words = np.zeros((-(-len(flags) // 16), flags.shape[1]), np.uint16)
    for index, row in enumerate(flags):
        word = words[index // 16]
        word += word
        word += row
    return words


def group_indices_by_code(codes: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each non-negative code that occurs, with its indices in ascending order."""
    if len(codes) and codes[0] == codes[-1] and (codes == codes[0]).all():
        yield int(codes[0]), np.arange(len(codes))
        return
    sizes = np.bincount(codes)
    order = np.argsort(codes, kind="stable")
    ends = np.cumsum(sizes)
    for code in np.flatnonzero(sizes):
        yield int(code), order[ends[code] - sizes[code] : ends[code]]


def list_distinct(codes: Ints) -> list[int]:
    """Return the distinct non-negative `codes` in ascending order, in time that depends little on their range."""
    return sorted(set(codes.tolist())) if len(codes) < 200 else list(np.flatnonzero(np.bincount(codes)).tolist())


def compute_median(values: Floats) -> float:
    """Return what `np.median` does, with one partition in place of three."""
    half = len(values) // 2
    ordered = np.partition(values, half)
    return float(ordered[half] if len(values) % 2 else (ordered[:half].max() + ordered[half]) / 2)


def compute_quantiles(values: Floats, shares: Sequence[float] | Floats) -> Floats:
    """Return what `np.quantile` does for finite `values`, at a tenth of its cost for a call."""
    positions, ordered = np.multiply(shares, len(values) - 1), np.sort(values)
    below = positions.astype(np.intp)
    return np.asarray(ordered[below] + (positions - below) * (ordered.take(below + 1, mode="clip") - ordered[below]))


def split_range(count: int, chunk_size: int) -> list[slice]:
    """Split `range(count)` into slices of at most `chunk_size` items."""
    return [slice(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size)]


def is_nested(codes: Ints, cluster: Ints) -> bool:
    """Return whether each group in `codes` lies within one cluster."""
    cluster_of_group = np.empty(int(codes.max()) + 1, cluster.dtype)
    cluster_of_group[codes] = cluster
    return bool((cluster_of_group[codes] == cluster).all())
