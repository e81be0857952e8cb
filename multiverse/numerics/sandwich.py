"""Rows grouped into independent units, and the small-sample conventions that follow from those."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from multiverse.core.arrays import Bools, Floats, Ints, factorize_columns, split_range
from multiverse.core.design import Design
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.core.failures import FailureCode
from multiverse.core.row_masks import RowMasks
from multiverse.core.settings import ColumnRole

CACHED_VALUES = 1 << 16
"""How many numbers a working array holds, so that it stays in the processor's cache."""

_BUCKET_COUNT = 11

type RowIndexer = slice | Ints
ZERO_VARIANCE_TOLERANCE = 1e-16
"""Sums of squares under this share of their usual size are rounding error."""


class Partition:
    """Clusters, or single rows where there are no codes."""

    def __init__(self, codes: Ints | None, row_count: int) -> None:
        self.row_count = row_count
        self.group_count = row_count if codes is None else int(codes.max()) + 1
        self.codes = None if self.group_count == row_count else codes

    @cached_property
    def _sorted_rows(self) -> tuple[Ints | None, Ints]:
        """The order of the rows by group, unless they are in it already, and their codes followed by -1."""
        assert self.codes is not None
        if (self.codes[1:] >= self.codes[:-1]).all():
            return None, np.append(self.codes, -1)
        order = np.argsort(self.codes.astype(np.min_scalar_type(self.group_count)), kind="stable")
        return order, np.append(self.codes[order], -1)

    def iterate_sums(self, get_values: Callable[[RowIndexer], Floats], width: int) -> Iterator[Floats]:
        """Yield sums within groups, in chunks. `get_values` gives `width` numbers for each row, rows last."""
        chunks = split_range(self.row_count, max(512, CACHED_VALUES // width))
        if self.codes is None:
            yield from map(get_values, chunks)
            return
        order, sorted_codes = self._sorted_rows
        carry: Floats | float = 0.0
        for chunk in chunks:
            sums = np.add.reduceat(
                get_values(chunk if order is None else order[chunk]),
                np.flatnonzero(np.diff(sorted_codes[chunk], prepend=-1)),
                axis=-1,
            )
            sums[..., 0] += carry
            is_continued = sorted_codes[chunk.stop] == sorted_codes[chunk.stop - 1]
            carry = sums[..., -1] if is_continued else 0.0
            yield sums[..., :-1] if is_continued else sums


def pad_clusters(cluster: Ints) -> Iterator[tuple[Ints, Ints, Bools]]:
    """Yield clusters within a factor of two in size, their rows, (clusters, largest size), and which are padding."""
    sizes, order = np.bincount(cluster), np.argsort(cluster, kind="stable")
    starts, classes = np.cumsum(sizes) - sizes, np.ceil(np.log2(sizes))
    for size_class in np.unique(classes):
        members = np.flatnonzero(classes == size_class)
        positions = np.arange(sizes[members].max())
        yield members, order.take(starts[members, None] + positions, mode="clip"), positions >= sizes[members, None]


def compress_clusters(columns: Floats, cluster: Ints) -> Iterator[tuple[Ints, Floats]]:
    """Yield clusters and their rows of `columns`, (clusters, k, columns), rotated so that k ≤ columns."""
    pieces: dict[int, list[tuple[Ints, Floats]]] = {}
    for members, indices, is_padding in pad_clusters(cluster):
        rows = columns.T[indices]
        rows[is_padding] = 0
        rows = np.linalg.qr(rows, mode="r") if rows.shape[1] > len(columns) else rows
        pieces.setdefault(rows.shape[1], []).append((members, rows))
    for group in pieces.values():
        yield np.concatenate([members for members, _ in group]), np.concatenate([rows for _, rows in group])


def get_intersection_name(spec: CovarianceSpec) -> str:
    """Return the name of the partition that two cluster variables form together."""
    return "\n".join(spec.clusters)


def get_partition_codes(design: Design, partition: str) -> Ints | None:
    """Return each row's group in the partition named `partition`, or None for single rows."""
    codes = [design.clusters[name] for name in partition.split("\n") if name]
    if len(codes) > 1:
        return factorize_columns(np.array(codes))[1]
    return codes[0] if codes else None


def build_partition(design: Design, partition: str) -> Partition:
    """Return the partition named `partition`."""
    return Partition(get_partition_codes(design, partition), design.row_count)


def count_rows(design: Design, masks: RowMasks | None) -> Ints:
    """Return n, for each fit if there are `masks`."""
    return masks.row_counts if masks else np.asarray(design.row_count)


def count_clusters(design: Design, spec: CovarianceSpec, masks: RowMasks | None = None) -> Ints:
    """Return G, the number of clusters or the smaller of two, for each fit if there are `masks`."""
    clusters = [design.clusters[name] for name in spec.clusters]
    return np.asarray(np.min([masks.count_groups(codes) if masks else codes.max() + 1 for codes in clusters], axis=0))


def compute_sandwich_variance(
    design: Design,
    spec: CovarianceSpec,
    meat: Callable[[str], Floats],
    parameter_count: ArrayLike,
    masks: RowMasks | None = None,
) -> Floats:
    """Return a robust or clustered variance from `meat`, the squared influence summed over a partition's groups."""
    n = count_rows(design, masks)
    residual_df = np.maximum(n - np.asarray(parameter_count), 1)
    if not spec.clusters:
        return meat("") * (n / residual_df if spec.kind == "hc1" else 1)
    total = meat(spec.clusters[0])
    if len(spec.clusters) == 2:
        total = total + meat(spec.clusters[1]) - meat(get_intersection_name(spec))
    cluster_count = count_clusters(design, spec, masks)
    return np.asarray(total * (cluster_count / np.maximum(cluster_count - 1, 1) * (n - 1) / residual_df))


def detect_degenerate_variance(design: Design, spec: CovarianceSpec) -> FailureCode | Ints:
    """Return the reason, if any, why `spec` would give far too small a variance, for each fit of a stack."""
    if spec.kind in ("classical", "ml"):
        return FailureCode.NONE
    instruments = design.settings.get_columns(ColumnRole.INSTRUMENT)
    only_instrument = [instruments[0]] if instruments is not None and len(instruments) == 1 else []
    if stack := design.stack:
        fits = np.arange(len(stack.reported_indices))
        is_suspect = _find_concentrated(design, spec, stack.reported, stack.masks)[stack.reported_indices, fits]
        for column in only_instrument:
            is_suspect |= _find_concentrated(design, spec, column[None], stack.masks)[0]
        return np.where(is_suspect, FailureCode.IRREGULAR_SAMPLE, FailureCode.NONE)
    if spec.clusters and count_clusters(design, spec) < 2:
        return FailureCode.SINGLE_CLUSTER
    for column in (design.reported_column, *only_instrument):
        for is_distinct in (column != column.min(), column != column.max()):
            if not spec.clusters and is_distinct.sum() == 1:
                return FailureCode.SINGLE_TREATED_ROW
            if is_distinct.any() and any(np.ptp(design.clusters[name][is_distinct]) == 0 for name in spec.clusters):
                return FailureCode.SINGLE_TREATED_CLUSTER
    return FailureCode.NONE


def _find_concentrated(design: Design, spec: CovarianceSpec, columns: Floats, masks: RowMasks) -> Bools:
    """Return, with shape (columns, F), where a column may be constant outside one unit of `spec`.

    It is then constant outside one of a few buckets of units, which is far quicker to test.
    """
    is_concentrated = np.zeros((len(columns), len(masks.sample_indices)), bool)
    for partition in spec.partitions:
        buckets = (design.clusters[partition] if partition else np.arange(design.row_count)) % _BUCKET_COUNT
        others = 1 - np.eye(buckets.max() + 1)
        counts = masks.sum_by_group(None, buckets) @ others
        for flags, column in zip(is_concentrated, columns - columns.mean(axis=1, keepdims=True), strict=True):
            sums, squares = (masks.sum_by_group(values, buckets) @ others for values in (column, column**2))
            flags |= (sums**2 >= (1 - 1e-9) * counts * squares).any(axis=1)
    return is_concentrated
