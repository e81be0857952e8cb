"""Sums of the Anderson–Rubin moments of several models, with their covariances."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from multiverse.core.arrays import Floats, Ints, group_indices_by_code
from multiverse.design.builder import DesignBuilder
from multiverse.engine.batch import Batch
from multiverse.engine.batch_fitting import FittedBatch
from multiverse.engine.executor import limit_blas_threads
from multiverse.engine.influence_covariance import InfluenceCovariance
from multiverse.numerics.pooled_anderson_rubin import MomentSums


@dataclass(frozen=True, eq=False)
class ReducedFormSource:
    """Sums reduced forms by instrument, refitting a batch whose state was evicted or absent from its checkpoint."""

    influence: InfluenceCovariance
    """The source of influence values, whose retained batches hold the reduced forms too."""

    def sum_moments(
        self, spec_indices: Ints, weights: Floats, corrections: Floats, partitions: Sequence[str]
    ) -> list[MomentSums]:
        """Return, for each of P partitions, the J sums for `weights` of shape (J, specifications).

        `corrections`, of shape (P, specifications), multiplies each model's scores. Every model must have one
        endogenous regressor.
        """
        moments: dict[str, Floats] = {}
        scores: dict[str, Floats] = {}
        with limit_blas_threads():
            for batch_index, members in group_indices_by_code(self.influence.batch_indices[spec_indices]):
                rows, batch_moments, batch_scores = self._sum_batch(
                    batch_index, spec_indices[members], weights[:, members], corrections[:, members]
                )
                for index, name in enumerate(self._list_instrument_names(self.influence.batches[batch_index], rows)):
                    moments[name] = moments.get(name, 0) + batch_moments[..., index]
                    scores[name] = self._add_scores(scores.get(name), batch_scores[..., index, :], rows)
            total = np.stack(list(moments.values()), axis=-1)
            return [
                self._build_sums(total, np.stack([values[index] for values in scores.values()], axis=-2), partition)
                for index, partition in enumerate(partitions)
            ]

    def _sum_batch(
        self, batch_index: int, spec_indices: Ints, weights: Floats, corrections: Floats
    ) -> tuple[Ints, Floats, Floats]:
        """Return a batch's rows, its moments, of shape (J, 2, L), and their scores, of shape (P, J, 2, L, rows)."""
        fitted_batch = self._get_fitted_batch(batch_index)
        reduced_form = fitted_batch.reduced_form
        assert reduced_form is not None, "only models with one endogenous regressor are summed"
        # Scaling the outcome puts β in the reported units.
        scales = self.influence.scale_factor[spec_indices], 1
        fits, fit_count = self.influence.fit_indices[spec_indices], reduced_form.moments.shape[2]

        def sum_by_fit(values: Floats) -> Floats:
            return np.array([np.bincount(fits, values * scale, fit_count) for scale in scales])

        moments = [np.einsum("vlf,vf->vl", reduced_form.moments, sum_by_fit(row)) for row in weights]
        scores = [
            [reduced_form.compute_scores(sum_by_fit(row * factors)) for row in weights] for factors in corrections
        ]
        return fitted_batch.rows, np.array(moments), np.array(scores)

    def _get_fitted_batch(self, batch_index: int) -> FittedBatch:
        retained, batch = self.influence.retained_batches.get(batch_index), self.influence.batches[batch_index]
        if retained and retained.reduced_form:
            return retained
        return self.influence.refit_batch(batch)

    def _list_instrument_names(self, batch: Batch, rows: Ints) -> list[str]:
        builder = DesignBuilder(self.influence.samples, batch.model, rows)
        return [*builder.list_column_names(block) for block in builder.list_setting_blocks("instruments")]

    def _add_scores(self, total: Floats | None, scores: Floats, rows: Ints) -> Floats:
        """Add the `scores` of `rows` to `total`, whose last axis is all rows of the data."""
        dataset = self.influence.samples.evaluator.dataset
        if dataset.has_only_moments:
            return scores if total is None else total + scores
        total = np.zeros((*scores.shape[:-1], dataset.row_count)) if total is None else total
        total[..., rows] += scores
        return total

    def _build_sums(self, moments: Floats, scores: Floats, partition: str) -> MomentSums:
        vectors = scores.reshape(moments.size, -1)
        row_covariance = covariance = vectors @ vectors.T
        if partition:
            codes = self.influence.samples.get_group_codes(self.influence.clusters[partition])
            vectors = np.array([np.bincount(codes, vector) for vector in vectors])
            covariance = vectors @ vectors.T
        return MomentSums(moments, covariance.reshape(moments.shape * 2), row_covariance.reshape(moments.shape * 2))
