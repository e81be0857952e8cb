"""Covariances of estimates, computed from their influence values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from multiverse.core.arrays import Floats, Ints, group_indices_by_code
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.engine.batch_fitting import FittedBatch
from multiverse.engine.executor import TaskExecutor, limit_blas_threads
from multiverse.expressions.terms import Term
from multiverse.specification.model import Model


@dataclass(frozen=True, eq=False)
class InfluenceCovariance:
    """A `CovarianceSource` that refits a batch whose influence values were evicted or absent from its checkpoint."""

    samples: SampleSelector
    clusters: Mapping[str, Term]
    partitions: Sequence[str]
    norms: Floats
    """(partitions, K)"""
    scale_factor: Floats
    batch_indices: Ints
    fit_indices: Ints
    batches: Sequence[Batch]
    retained_batches: Mapping[int, FittedBatch]
    """The batches whose influence values are in memory, by index."""
    refit_batch: Callable[[Batch], FittedBatch]
    jobs: int | None
    scale_coefficients: Floats | None = None
    """(K,): the multiple of `compute_scale_influence` that each estimate's influence values include."""
    compute_scale_influence: Callable[[Model], Floats] | None = None

    def get_fitted_batch(self, batch_index: int) -> FittedBatch:
        """Return a batch with its influence values, refitting it if they are not in memory."""
        return self.retained_batches.get(batch_index) or self.refit_batch(self.batches[batch_index])

    def get_norms(self, spec_indices: Ints, partitions: Sequence[str]) -> Floats:
        """Return the norms of the influence values after summing within each partition's clusters."""
        return self.norms[[self.partitions.index(name) for name in partitions]].take(spec_indices, axis=1)

    @limit_blas_threads()
    def compute_covariance(self, spec_indices: Ints, coefficients: Floats, partitions: Sequence[str]) -> Floats:
        """Return the inner products of weighted sums of influence values, for each partition."""
        sums = self._sum_influence(spec_indices, coefficients.reshape(-1, len(spec_indices)))
        covariances = []
        for name, vectors in zip(partitions, sums.reshape(len(partitions), -1, sums.shape[1]), strict=True):
            if name:
                codes = self.samples.get_group_codes(self.clusters[name])
                vectors = np.array([np.bincount(codes, vector) for vector in vectors])
            covariances.append(np.vecdot(vectors[:, None], vectors))
        return np.array(covariances)

    def _sum_influence(self, spec_indices: Ints, coefficients: Floats) -> Floats:
        """Return the sums for `coefficients` of shape (sums, specifications), with shape (sums, data rows)."""

        def sum_batch(task: tuple[int, Ints]) -> tuple[Ints, Ints, Floats]:
            batch_index, members = task
            batch = self.batches[batch_index]
            fitted_batch = self.get_fitted_batch(batch_index)
            assert fitted_batch.influence is not None, "only successful fits are summed"
            indices, fit_count = spec_indices[members], batch.included.shape[1]
            scaled = coefficients.take(members, axis=1) * self.scale_factor[indices]
            nonzero, fits = np.flatnonzero(scaled.any(axis=1)), self.fit_indices[indices]
            by_fit = np.array([np.bincount(fits, scaled[j], fit_count) for j in nonzero])
            return nonzero, fitted_batch.rows, fitted_batch.influence.compute_sums(by_fit.reshape(-1, fit_count))

        tasks = list(group_indices_by_code(self.batch_indices[spec_indices]))
        seconds = sum(
            self.batches[index].seconds
            * (0.3 * len(members) / len(self.batches[index].spec_indices) if index in self.retained_batches else 1)
            for index, members in tasks
        )
        dataset = self.samples.evaluator.dataset
        length = (len(dataset.columns) + 1) ** 2 if dataset.has_only_moments else dataset.row_count
        sums = np.zeros((len(coefficients), length))
        results = (
            TaskExecutor(self.jobs).map_tasks(sum_batch, tasks, seconds, "", [0] * len(tasks))
            if len(tasks) > 1
            else map(sum_batch, tasks)
        )
        for nonzero, rows, batch_sums in results:
            for j, batch_sum in zip(nonzero, batch_sums, strict=True):
                if len(batch_sum) < length:
                    np.add.at(sums[j], rows, batch_sum)
                else:
                    sums[j] += batch_sum
        if self.scale_coefficients is not None and self.compute_scale_influence:
            for batch_index, members in tasks:
                batch = self.batches[batch_index]
                for model_index, group in group_indices_by_code(
                    batch.model_indices[self.fit_indices[spec_indices[members]]]
                ):
                    multiples = (
                        coefficients.take(members[group], axis=1)
                        @ self.scale_coefficients[spec_indices[members[group]]]
                    )
                    if multiples.any():
                        sums += np.outer(multiples, self.compute_scale_influence(batch.models[model_index]))
        return sums
