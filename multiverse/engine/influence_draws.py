"""Draws that refit nothing: each unit's influence values, or its scores under the null, times a shared multiplier."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from multiverse.core.arrays import Floats, Ints
from multiverse.core.failures import FailureCode
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.engine.batch_fitting import BatchFitter
from multiverse.engine.executor import TaskExecutor
from multiverse.engine.planning import separate_fits
from multiverse.expressions.terms import Term

INFLUENCE_METHODS = ("multiplier", "score")


class InfluenceSums(NamedTuple):
    """Results for some specifications, which are NaN for one that could not be fitted."""

    z: Floats
    """(draws, specifications): the multiplied sums, over the norm of the units' values."""
    norms: Floats
    std_errors: Floats
    df: Floats


@dataclass(frozen=True)
class InfluenceSampler:
    """Fits `batches` once for any number of draws. The first of `units` is multiplied, or else the rows."""

    batches: Sequence[Batch]
    samples: SampleSelector
    units: Sequence[Term]
    unit_codes: Ints
    imposes_null: bool

    def compute_sums(self, multipliers: Floats, jobs: int | None) -> InfluenceSums:
        """Return the sums for `multipliers` of shape (draws, units), stored in the precision of those."""
        count = sum(len(batch.spec_indices) for batch in self.batches)
        sums = InfluenceSums(np.empty((len(multipliers), count), multipliers.dtype), *np.empty((3, count)))

        def store_batch(batch: Batch) -> None:
            for indices, batch_sums in self._sum_batch(multipliers, batch):
                is_contiguous = indices[-1] - indices[0] + 1 == len(indices)
                columns = slice(indices[0], indices[-1] + 1) if is_contiguous else indices
                for values, batch_values in zip(sums, batch_sums, strict=True):
                    values[..., columns] = batch_values

        seconds = sum(batch.seconds for batch in self.batches) * (1 + len(multipliers) / 100)
        list(TaskExecutor(jobs).map_tasks(store_batch, self.batches, seconds, "", [0] * len(self.batches)))
        return sums

    def _sum_batch(self, multipliers: Floats, batch: Batch) -> Iterator[tuple[Ints, InfluenceSums]]:
        partition = str(self.units[0]) if self.units else ""
        fitted = BatchFitter(self.samples, self.units, [partition], None, self.imposes_null).fit_batch(batch)
        result, fits = fitted.result, batch.fit_indices
        is_ok = (result.failure_code[0] == FailureCode.NONE) & (result.influence_norms[0] > 0)
        norms, std_errors, df = np.where(is_ok, [result.influence_norms[0], result.std_error[0], result.df[0]], np.nan)
        z = np.broadcast_to(np.nan, (len(multipliers), len(fits)))
        if fitted.influence:
            select = partial(_select_multipliers, multipliers, self.unit_codes[fitted.rows])
            is_ordered = np.array_equal(fits, np.arange(len(is_ok)))
            z = (fitted.influence if is_ordered else fitted.influence.select_fits(fits)).compute_products(select)
            z /= norms[fits]
        yield batch.spec_indices, InfluenceSums(z, norms[fits], std_errors[fits], df[fits])
        if batch.is_stack:
            for separate in separate_fits(batch, self.samples, ~is_ok):
                yield from self._sum_batch(multipliers, separate)


def _select_multipliers(multipliers: Floats, unit_codes: Ints, rows: Ints | slice) -> Floats:
    return np.asarray(multipliers.take(unit_codes[rows], axis=1), float)
