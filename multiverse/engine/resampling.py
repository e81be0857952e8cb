"""Draws of the estimates under the null: permutation, and the pairs and wild bootstraps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, is_nested, renumber_codes
from multiverse.core.design import Design
from multiverse.core.failures import FailureCode
from multiverse.design.evaluation import Evaluator
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.engine.batch_fitting import fit_design
from multiverse.engine.planning import separate_fits
from multiverse.estimators.linear.wild_bootstrap import compute_wild_draws
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.model import CovarianceOption

_MIN_RADEMACHER_UNITS = 12
_WEBB_WEIGHTS = np.sqrt([0.5, 1, 1.5, 0.5, 1, 1.5]) * [1, 1, 1, -1, -1, -1]


@dataclass(frozen=True)
class ResamplingScheme:
    """The resampling units and the seed. A draw does not depend on the worker that makes it."""

    unit_codes: Ints
    """Each row's unit, or -1 where no tested model uses the row."""
    stratum_codes: Ints
    """Each unit's stratum, in ascending order."""
    seed: int
    dimension: int = 0
    """Which of several crossed clusterings this is. They are drawn independently."""

    def create_generator(self, draw: int) -> np.random.Generator:
        """Return the random generator of one draw."""
        return np.random.default_rng([self.seed, draw, self.dimension])

    def draw_counts(self, draw: int) -> Ints:
        """Return how often each unit is drawn, with replacement and within its stratum."""
        sizes = np.bincount(self.stratum_codes)
        stratum_starts = (np.cumsum(sizes) - sizes)[self.stratum_codes]
        chosen = stratum_starts + (
            self.create_generator(draw).random(len(stratum_starts)) * sizes[self.stratum_codes]
        ).astype(np.intp)
        return np.bincount(chosen, minlength=len(stratum_starts))

    def draw_donor_rows(self, draw: int) -> Ints:
        """Return, for each row, a row of the unit whose treatment it takes."""
        used_rows = np.flatnonzero(self.unit_codes >= 0)
        representative_rows = np.empty(len(self.stratum_codes), np.intp)
        representative_rows[self.unit_codes[used_rows]] = used_rows
        donors = np.arange(len(self.unit_codes))
        donors[used_rows] = representative_rows[
            np.argsort(self.stratum_codes + self.create_generator(draw).random(len(representative_rows)))
        ][self.unit_codes[used_rows]]
        return donors

    def draw_signs(self, draw: int) -> Floats:
        """Return each unit's multiplier: ±1, or Webb's six values where ±1 would give too few distinct draws."""
        values = _WEBB_WEIGHTS if len(self.stratum_codes) < _MIN_RADEMACHER_UNITS else np.array([-1.0, 1.0])
        return np.asarray(self.create_generator(draw).choice(values, len(self.stratum_codes)))


@dataclass(frozen=True)
class Resampler:
    """Refits of batches. Each method returns estimates, standard errors and df, of shape (3, draws, specifications)."""

    batches: Sequence[Batch]
    samples: SampleSelector
    schemes: Sequence[ResamplingScheme]
    """Only the bootstrap takes more than one."""

    def run_draws(self, method: str, draws: Sequence[int]) -> Floats:
        """Fit `draws` by the `inference.method` named `method`."""
        return {
            "bootstrap": self.run_bootstrap,
            "permutation": self.run_permutation,
            "wild": self.run_wild,
        }[method](draws)

    def fit_observed(self, method: str) -> Floats:
        """Return the results of shape (3, specifications) on the data, with the formula of the draws of `method`."""
        if method == "wild":
            return np.asarray(self.run_wild([-1])[:, 0])
        return self._refit_batches(partial(_refit_batch, self.samples), self.samples, 1)[:, 0]

    def allocate_results(self, draw_count: int) -> Floats:
        """Return an array of NaN, which marks a model that could not be fitted in a draw."""
        return np.full((3, draw_count, sum(len(batch.spec_indices) for batch in self.batches)), np.nan)

    def _refit_batches(self, refit: Callable[[Batch], Floats], samples: SampleSelector, draw_count: int) -> Floats:
        """Collect `refit` of every batch, and again of each fit that fails in a stack, in a batch of its own."""
        results = self.allocate_results(draw_count)
        for batch in self.batches:
            results[..., batch.spec_indices] = batch_results = refit(batch)
            if batch.is_stack:
                is_failed = np.bincount(batch.fit_indices, np.isnan(batch_results[0]).any(axis=0)) > 0
                for separate in separate_fits(batch, samples, is_failed):
                    results[..., separate.spec_indices] = refit(separate)
        return results

    def run_bootstrap(self, draws: Sequence[int]) -> Floats:
        """Fit on resampled units, resampling crossed clusterings in turn (the pigeonhole bootstrap)."""

        def refit(batch: Batch) -> Floats:
            results, rows = (
                np.full((3, len(draws), len(batch.spec_indices)), np.nan),
                batch.select_rows(self.samples)[0],
            )
            layout = batch.build_layout(self.samples, rows)
            included = layout.select_blocks(batch.included)
            for i, draw in enumerate(draws):
                design, drawn_rows = layout.design, rows
                for scheme in self.schemes:
                    unit_codes = scheme.unit_codes[drawn_rows]
                    if (counts := scheme.draw_counts(draw)[unit_codes]).sum() <= 2:
                        break
                    design, drawn_rows = _resample_design(design, unit_codes, counts), np.repeat(drawn_rows, counts)
                else:
                    results[:, i] = _refit_design(batch, design, included)
            return results

        return self._refit_batches(refit, self.samples, len(draws))

    def run_permutation(self, draws: Sequence[int]) -> Floats:
        """Fit with the treatment shuffled and every expression derived from it recomputed."""
        shuffled = {get_assigned_variable(model.treatment) for batch in self.batches for model in batch.models}
        results = []
        for draw in draws:
            donors = self.schemes[0].draw_donor_rows(draw)
            samples = self.samples.replace_evaluator(_shuffle_columns(self.samples.evaluator, shuffled, donors))
            results.append(self._refit_batches(partial(_refit_batch, samples), samples, 1))
        return np.concatenate(results, axis=1)

    def run_wild(self, draws: Sequence[int]) -> Floats:
        """Fit with each unit's residuals flipped; draw -1 flips none, and so gives the observed statistics."""
        results, (scheme,) = self.allocate_results(len(draws)), self.schemes
        signs = np.array(
            [scheme.draw_signs(draw) if draw >= 0 else np.ones(len(scheme.stratum_codes)) for draw in draws]
        )
        for batch in self.batches:
            rows = batch.select_rows(self.samples)[0]
            layout, unit_codes = batch.build_layout(self.samples, rows), scheme.unit_codes[rows]
            with np.errstate(all="ignore"):
                batch_results = compute_wild_draws(
                    layout.design,
                    layout.select_blocks(batch.included),
                    renumber_codes(unit_codes),
                    signs[:, np.unique(unit_codes)],
                )
            results[..., batch.spec_indices] = batch_results[..., batch.fit_indices]
        return results


def select_draw_formula(batch: Batch, method: str, units: Sequence[Term]) -> Batch:
    """Return `batch` with the `se` options that studentize the draws of `method`.

    A refit takes the conventional formula, since one chosen for each model is slow and could change between draws.
    The multiplier refits nothing, and is only as valid as its formula, so it takes the self-correcting one.
    """
    if method in ("multiplier", "score"):
        kinds = ("robust", "cluster") if method == "multiplier" else ("hc1", "cr1")
        option = CovarianceOption(kinds[bool(units)], tuple(sorted(units)))
        return replace(batch, se_options=[option], covariance_indices=np.zeros_like(batch.covariance_indices))
    return replace(
        batch, se_options=[replace(option, kind=option.spec.conventional.kind) for option in batch.se_options]
    )


def estimate_draw_seconds(batches: Sequence[Batch], method: str, draw_count: int) -> float:
    """Return the approximate seconds that `draw_count` draws take on one core."""
    seconds, fit_count = sum(batch.seconds for batch in batches), sum(len(batch.estimands) for batch in batches)
    if method in ("bootstrap", "permutation"):
        return draw_count * seconds
    row_count = max((batch.row_count for batch in batches), default=0)
    per_fit = {"wild": 2e-7 + 1e-8 * row_count, "multiplier": 1e-6, "score": 4e-8}[method]
    return 2 * seconds + draw_count * (1e-4 + 2e-8 * row_count * len(batches) + fit_count * per_fit)


def get_assigned_variable(treatment: Node) -> Node:
    """Return the variable that a permutation shuffles: the treatment's only column, or else the treatment."""
    columns = set(treatment.find_columns())
    return columns.pop() if len(columns) == 1 else treatment


def _refit_batch(samples: SampleSelector, batch: Batch) -> Floats:
    """Return the results of shape (3, 1, specifications) on data in which a shuffle may have made a term missing."""
    complete = batch if batch.is_stack else replace(batch, required_terms=[*batch.required_terms, *batch.terms])
    rows = complete.select_rows(samples)[0]
    if len(rows) <= 2:
        return np.full((3, 1, len(batch.spec_indices)), np.nan)
    layout = batch.build_layout(samples, rows)
    return _refit_design(batch, layout.design, layout.select_blocks(batch.included))[:, None]


def _refit_design(batch: Batch, design: Design, included: Bools) -> Floats:
    fits = fit_design(batch, design, included)
    cells = batch.covariance_indices, batch.fit_indices
    return np.where(
        fits.failure_code[cells] == FailureCode.NONE,
        [fits.estimate[batch.fit_indices], fits.std_error[cells], fits.df[cells]],
        np.nan,
    )


def _resample_design(design: Design, unit_codes: Ints, counts: Ints) -> Design:
    """Repeat each row `counts` times, treating each copy of a unit, and of a group nested in it, as new."""
    rows = np.repeat(np.arange(design.row_count), counts)
    resampled = design.take_rows(rows)
    groups = design.settings.list_arrays("groups")
    if not (design.fixed_effects or design.clusters or groups):
        return resampled
    copy_indices = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]

    def relabel_groups(original_codes: Ints, resampled_codes: Ints) -> Ints:
        return (
            renumber_codes(resampled_codes * counts.max() + copy_indices)
            if is_nested(original_codes, unit_codes)
            else resampled_codes
        )

    return replace(
        resampled,
        fixed_effects=list(map(relabel_groups, design.fixed_effects, resampled.fixed_effects, strict=True)),
        clusters={name: relabel_groups(codes, resampled.clusters[name]) for name, codes in design.clusters.items()},
        settings=replace(
            resampled.settings,
            **{key: relabel_groups(codes, getattr(resampled.settings, key)) for key, codes in groups.items()},
        ),
    )


def _shuffle_columns(evaluator: Evaluator, nodes: set[Node], donors: Ints) -> Evaluator:
    shuffled = {node: replace(evaluator(node), values=evaluator(node).values[donors]) for node in nodes}
    return evaluator.copy_with_overrides(shuffled)
