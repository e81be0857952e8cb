"""A model of the time that a batch of linear models takes, in floating-point operations."""

from multiverse.core.estimator import BatchShape
from multiverse.numerics.stacked_reduction import MAX_DUMMY_LEVELS

_OPERATIONS_PER_SECOND = 1.8e10
_BATCH_SECONDS = 0.003
_TYPICAL_CORRECTED_UNITS = 300
"""With fewer rows or clusters, most designs have an effective count under 100."""


def estimate_linear_runtime(shape: BatchShape, is_instrumented: bool) -> float:
    """Return the approximate seconds for one batch."""
    rows, columns, fits, specs = shape[:4]
    is_demeaned = shape.is_stacked and shape.level_count > MAX_DUMMY_LEVELS
    columns += shape.level_count * (shape.is_stacked and not is_demeaned) + 2 * is_instrumented
    pairs, passes = columns * (columns + 1) / 2, 4 if is_instrumented else 1
    factorization = rows * columns * (8.0 * columns + 250 * (1 + 2 * bool(shape.level_count)))
    variances = fits * rows * (4.0 * columns + (1_200 if is_demeaned else 60)) * passes
    if shape.is_stacked:
        factorization += 30 * rows * pairs + 400 * fits * columns**3
    else:
        variances = min(variances, rows * pairs * (pairs + 60) + fits * pairs * (pairs + 100) * passes)
    corrections = 0.0
    for spec in specs:
        if spec.kind in ("hc2", "hc3"):
            corrections += rows * (2 * pairs + 100)
        elif spec.kind == "cr2":
            corrections += rows * 20_000
        elif spec.kind == "hc2_bm" or (spec.kind == "robust" and rows < _TYPICAL_CORRECTED_UNITS):
            corrections += rows * 30 * pairs * passes
        elif spec.kind == "jackknife" or (
            spec.kind == "cluster" and shape.min_cluster_count < _TYPICAL_CORRECTED_UNITS
        ):
            corrections += shape.min_cluster_count * pairs * (2_000 if shape.is_stacked else 300) * passes
            corrections += rows * 100 * columns * (len(spec.clusters) - 1)
    return (
        _BATCH_SECONDS
        + (factorization + variances + fits * (corrections + 15 * columns**3 * (columns > 25))) / _OPERATIONS_PER_SECOND
    )
