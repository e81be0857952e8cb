"""The choice of a joint test's method from the design."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from multiverse.core.estimator import Estimator
from multiverse.core.estimator_info import EstimatorInfo
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.engine.planning import plan_batches, separate_fits
from multiverse.expressions.terms import Term
from multiverse.numerics.reduction import RANK_TOLERANCE, scale_columns
from multiverse.specification.space import Space
from multiverse.specification.specifications import Specifications

MIN_BOOTSTRAP_COUNT = 20
"""The effective count of units below which resampling them loses power, and then cannot reject at all."""


def list_test_methods(info: EstimatorInfo) -> tuple[str, ...]:
    """Return the values of `inference.method` that are valid for an estimator."""
    has_multiplier = "bootstrap" in info.joint_test_methods and "jackknife" in info.covariance_kinds
    return (*info.joint_test_methods, "multiplier") if has_multiplier else info.joint_test_methods


def plan_tested_batches(
    tested: Specifications, samples: SampleSelector, estimators: Mapping[str, Estimator], method: str | None
) -> list[Batch]:
    """Return the batches that each draw of `method` refits."""
    return plan_batches(tested, samples, estimators, split=False, stack=method != "wild")


def select_method(samples: SampleSelector, space: Space, batches: Sequence[Batch], clusters: Sequence[Term]) -> str:
    """Return the method that the spec names, or else the bootstrap unless a model has too few effective units."""
    assert space.settings.inference is not None
    if method := space.settings.inference.method:
        return method
    if space.strata or not all("multiplier" in list_test_methods(batch.estimator.info) for batch in batches):
        return "bootstrap"
    units = [*space.inference_clusters, *(clusters or (*batch.model.grouping_terms for batch in batches))]
    counts = (count_effective_units(samples, batch, units) for batch in iterate_fullest_fits(samples, batches))
    has_few_units = any(count < MIN_BOOTSTRAP_COUNT for count in counts)
    return "multiplier" if has_few_units else "bootstrap"


def iterate_fullest_fits(samples: SampleSelector, batches: Sequence[Batch]) -> Iterator[Batch]:
    """Yield `batches`, with a stack replaced by a batch for the fit of each of its models that has the most terms."""
    for batch in batches:
        if not batch.is_stack:
            yield batch
            continue
        order = np.argsort(batch.included.sum(axis=0), stable=True)
        fullest = dict(zip(batch.model_indices[order].tolist(), order.tolist(), strict=True))
        yield from separate_fits(batch, samples, np.isin(np.arange(len(order)), list(fullest.values())))


def count_effective_units(samples: SampleSelector, batch: Batch, units: Sequence[Term]) -> float:
    """Return the smallest effective count of `units`, or of rows, in the linear models with all and no covariates.

    It reads the instruments, or else the reported term, and never the outcome.
    """
    rows = batch.select_rows(samples).rows
    design = batch.build_layout(samples, rows, units).design
    is_instrumented = batch.estimator.info.is_instrumented
    targets = design.settings.instruments if is_instrumented else design.reported_column[None]
    controls = list(design.covariates)
    if design.effect_term is not None and not is_instrumented:
        controls.append(design.treatment[None])
    columns = scale_columns(design, [*controls, targets]).columns
    covariates, targets = columns[: -len(targets)], columns[-len(targets) :]
    residuals = targets - np.linalg.lstsq(covariates.T, targets.T, rcond=RANK_TOLERANCE)[0].T @ covariates
    # The constant stands in for a treatment that does not vary, as in a comparison of before and after.
    weights = [np.ones(len(rows)), *(a**2 for a in (*targets, *residuals) if np.linalg.norm(a) > RANK_TOLERANCE)]
    partitions = [design.clusters[str(term)] for term in units] or [np.arange(len(rows))]
    sums = [np.bincount(codes, values) for codes in partitions for values in weights]
    return min(float(values.sum() ** 2 / (values @ values)) for values in sums)
