"""The draws under no effect behind one ensemble's joint tests, as tasks that workers run and checkpoints store."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np
from scipy import special

from multiverse.core.arrays import Floats, split_range
from multiverse.engine.checkpoints import CheckpointEntry, CheckpointPlan, compute_key, resume_tasks
from multiverse.engine.executor import TaskExecutor
from multiverse.engine.influence_draws import INFLUENCE_METHODS, InfluenceSampler
from multiverse.engine.planning import is_custom_estimator
from multiverse.engine.resampling import Resampler, estimate_draw_seconds
from multiverse.engine.resuming import describe_batch_inputs
from multiverse.estimators.registry import BUILT_IN_ESTIMATORS
from multiverse.meta_analysis.curve_tests import CurveTest, NullDistribution, merge_distributions

_MAX_TASK_CELLS, _MAX_INFLUENCE_CELLS = 2_000_000, 35_000_000
"""Draws times specifications, or times units, in one task."""
_MAX_DRAWS_PER_TASK = {"bootstrap": 25, "permutation": 25, "wild": 500, "multiplier": 2_000, "score": 2_000}
_CELLS_PER_SUMMARY = 2_000_000
_MIN_CHECKPOINT_SECONDS = 1.0


@dataclass(frozen=True)
class DrawJob:
    """A picklable callable that makes draws and returns only their null distribution."""

    resampler: Resampler
    sampler: InfluenceSampler
    method: str
    center: Floats
    scale_factor: Floats
    std_errors: Floats
    test: CurveTest
    jobs: int | None

    def __call__(self, draws: range) -> NullDistribution:
        """Make the numbered `draws`."""
        if self.method in INFLUENCE_METHODS:
            return self._draw_influence(draws)
        estimates, std_errors, df = self.resampler.run_draws(self.method, draws)
        std_errors = std_errors * self.scale_factor
        with np.errstate(all="ignore"):
            return self.test.summarize_draws((estimates * self.scale_factor - self.center) / std_errors, std_errors, df)

    def _draw_influence(self, draws: range) -> NullDistribution:
        scheme, is_score = self.resampler.schemes[0], self.method == "score"
        # Single precision halves the largest array of a run, and is far finer than the draws' own error.
        multipliers = np.empty((len(draws), len(scheme.stratum_codes)), np.float32 if is_score else float)
        for row, draw in zip(multipliers, draws, strict=True):
            row[:] = scheme.draw_signs(draw) if is_score else scheme.create_generator(draw).standard_normal(len(row))
        z, _, std_errors, df = self.sampler.compute_sums(multipliers, self.jobs)

        def summarize_chunk(rows: slice) -> NullDistribution:
            if is_score:
                return self.test.summarize_draws(z[rows], self.std_errors.astype(z.dtype), None)
            # Each model's draws take its own t distribution.
            t = -np.sign(z[rows]) * special.stdtrit(df, special.ndtr(-np.abs(z[rows])))
            return self.test.summarize_draws(t, std_errors * self.scale_factor, df)

        chunks = split_range(len(z), max(_CELLS_PER_SUMMARY // z.shape[1], 1))
        executor = TaskExecutor(self.jobs)
        return merge_distributions(executor.map_tasks(summarize_chunk, chunks, 3e-8 * z.size, "", [0] * len(chunks)))


def draw_null_distribution(job: DrawJob, draw_count: int, executor: TaskExecutor) -> NullDistribution:
    """Return the null distribution, taking from the checkpoints each task that an earlier run finished."""
    resampler, method = job.resampler, job.method
    cells_per_draw = len(job.center)
    if method not in ("bootstrap", "permutation"):
        cells_per_draw = max(cells_per_draw, len(resampler.schemes[0].stratum_codes))
    max_cells = _MAX_INFLUENCE_CELLS if method in INFLUENCE_METHODS else _MAX_TASK_CELLS
    draws_per_task = int(np.clip(max_cells // cells_per_draw, 1, _MAX_DRAWS_PER_TASK[method]))
    tasks = [range(draws.start, draws.stop) for draws in split_range(draw_count, draws_per_task)]
    seconds = estimate_draw_seconds(resampler.batches, method, draw_count)
    estimators = [batch.estimator for batch in resampler.batches]

    def run_tasks(pending: Mapping[int, object]) -> Iterator[NullDistribution]:
        pending_tasks, uses_threads = [tasks[index] for index in pending], method in INFLUENCE_METHODS
        return executor.map_tasks(
            job,
            pending_tasks,
            0 if uses_threads else seconds * len(pending) / len(tasks),
            "Joint tests",
            list(map(len, pending_tasks)),
            processes=not uses_threads,
            is_duration_known=not any(map(is_custom_estimator, estimators)),
        )

    plans: Sequence[CheckpointPlan[NullDistribution] | None] = [None] * len(tasks)
    is_built_in = all(estimator is BUILT_IN_ESTIMATORS.get(estimator.info.name) for estimator in estimators)
    if executor.checkpoints and is_built_in and seconds > _MIN_CHECKPOINT_SECONDS:
        job_key = _compute_job_key(job)
        plans = [
            CheckpointPlan([compute_key(job_key, task)], len(task) * len(job.center), _encode_draws, _decode_draws)
            for task in tasks
        ]
    return merge_distributions(resume_tasks(executor.checkpoints, plans, run_tasks, lambda index: job(tasks[index])))


def _compute_job_key(job: DrawJob) -> bytes:
    samples, batch_keys = job.resampler.samples, []
    for batch in job.resampler.batches:
        terms = [*batch.terms, *(*se_option.clusters for se_option in batch.se_options)]
        inputs = describe_batch_inputs(batch, samples, batch.select_rows(samples)[0], terms)
        batch_keys.append(
            compute_key(
                inputs,
                batch.included,
                batch.spec_indices,
                batch.fit_indices,
                batch.covariance_indices,
                batch.model_indices,
            )
        )
    scheme_keys = [
        compute_key(scheme.unit_codes, scheme.stratum_codes, scheme.seed) for scheme in job.resampler.schemes
    ]
    return compute_key(
        batch_keys,
        job.method,
        job.scale_factor,
        scheme_keys,
        job.test.sign,
        job.test.alpha,
        job.test.critical_ratios,
        list(map(str, job.sampler.units)),
    )


def _encode_draws(distribution: NullDistribution) -> list[CheckpointEntry]:
    return [asdict(distribution)]


def _decode_draws(entries: Sequence[CheckpointEntry]) -> NullDistribution:
    (entry,) = entries
    return NullDistribution(
        entry["statistics"],
        entry["curves"],
        entry["exceedance_counts"],
        entry["marginal_counts"],
        int(entry["failed_fit_count"]),
        int(entry["incomplete_draw_count"]),
    )
