"""Selection of a joint test's resampling units, and rejection of designs that have no valid ones."""

from collections.abc import Callable, Sequence

import numpy as np

from multiverse.core.arrays import Bools, Ints, factorize_columns, is_nested, renumber_codes
from multiverse.core.snippets import format_setting
from multiverse.core.validation import SpecValidationError
from multiverse.design.builder import DesignBuilder
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.engine.resampling import ResamplingScheme, get_assigned_variable
from multiverse.engine.resampling_method import count_effective_units, iterate_fullest_fits
from multiverse.estimators.likelihood.small_groups import find_small_groupings
from multiverse.estimators.linear.wild_bootstrap import can_flip_signs
from multiverse.expressions.terms import Term
from multiverse.specification.space import Space

_MIN_UNITS_PER_STRATUM = 10
"""Resampling a stratum of m units loses 1/m of the variance."""

type GroupCoder = Callable[[Term], Ints]


def build_schemes(
    samples: SampleSelector, space: Space, batches: Sequence[Batch], clusters: Sequence[Term], method: str
) -> tuple[list[ResamplingScheme], list[Term]]:
    """Return a scheme for each clustering that is drawn whole, or one for the rows, and those clusterings."""
    clusters = clusters or sorted({*batch.model.grouping_terms for batch in batches})
    is_used = np.zeros(samples.evaluator.dataset.row_count, bool)
    for batch in batches:
        is_used[batch.select_rows(samples)[0]] = True

    def get_codes(term: Term) -> Ints:
        return renumber_codes(samples.get_group_codes(term)[is_used])

    for term in (*space.strata, *space.inference_clusters):
        if samples.has_missing_values(term, is_used):
            raise SpecValidationError(
                f"{term} is missing in rows that the models use. Fill it in, or leave those rows out."
            )
    if method == "permutation":
        shuffled = [get_assigned_variable(model.treatment) for batch in batches for model in batch.models]
        if samples.has_missing_values(Term(tuple(shuffled), ""), is_used):
            raise SpecValidationError(
                "the treatments are missing in different rows, so they cannot be shuffled together. "
                "Use `missing: common`."
            )
        unit_terms = _select_assignment_units(
            space, clusters, {Term.from_factors([node]) for node in shuffled}, get_codes
        )
    else:
        unit_terms = _select_resampling_units(space, clusters, get_codes)
    if method == "multiplier":
        # The first clustering gives the models' correlations, and `cluster` takes at most two.
        first = next(iterate_fullest_fits(samples, batches))
        unit_terms = sorted(unit_terms, key=lambda term: count_effective_units(samples, first, [term]))[:2]
    elif method != "bootstrap" and len(unit_terms) > 1:
        raise SpecValidationError(
            f"the {method} test cannot allow for both {unit_terms[0]} and {unit_terms[1]}. Use `method: bootstrap`."
        )
    stratum_codes = get_codes(space.strata[0]) if space.strata else np.zeros(is_used.sum(), np.intp)
    units = {str(term): get_codes(term) for term in unit_terms} or {"rows": np.arange(len(stratum_codes))}
    can_permute = all("permutation" in batch.model.estimator.info.joint_test_methods for batch in batches)
    schemes = [
        ResamplingScheme(
            *_number_units_by_stratum(name, unit_codes, stratum_codes, is_used, method, can_permute),
            space.settings.seed,
            dimension,
        )
        for dimension, (name, unit_codes) in enumerate(units.items())
    ]
    if method == "wild":
        _check_fixed_effects(samples, batches, schemes[0].unit_codes)
    if method == "score":
        _check_score_models(samples, batches)
    return schemes, unit_terms


def _check_score_models(samples: SampleSelector, batches: Sequence[Batch]) -> None:
    for batch in iterate_fullest_fits(samples, [batch for batch in batches if batch.estimator.info.scale != "linear"]):
        if batch.estimands.any() and any(term.contains_node(batch.model.treatment) for term in batch.terms):
            raise SpecValidationError(
                "the score test cannot impose an average effect of 0 where a covariate contains the treatment. "
                "Use `method: bootstrap`."
            )
        rows = batch.select_rows(samples).rows
        is_binary = batch.estimator.info.outcome_type == "binary" and len(rows) > 2
        if is_binary and find_small_groupings(batch.build_layout(samples, rows).design):
            raise SpecValidationError(
                f"the score test is not valid for {batch.estimator.info.name} with an intercept for each of many "
                "small groups. Use `method: bootstrap`."
            )


def _check_fixed_effects(samples: SampleSelector, batches: Sequence[Batch], unit_codes: Ints) -> None:
    for batch in (batch for batch in batches if batch.model.fixed_effects):
        rows = batch.select_rows(samples)[0]
        effects = map(DesignBuilder(samples, batch.model, rows).get_group_codes, batch.model.fixed_effects)
        if not can_flip_signs(list(effects), unit_codes[rows]):
            raise SpecValidationError(
                "there are too many fixed-effect levels for the wild bootstrap. Use `method: bootstrap`."
            )


def _select_assignment_units(
    space: Space, clusters: Sequence[Term], treatments: set[Term], get_codes: GroupCoder
) -> list[Term]:
    def list_varying_treatments(term: Term) -> list[Term]:
        return [treatment for treatment in treatments if not is_nested(get_codes(term), get_codes(treatment))]

    if space.inference_clusters and (varying_treatments := list_varying_treatments(space.inference_clusters[0])):
        cluster = space.inference_clusters[0]
        raise SpecValidationError(
            f"{varying_treatments[0]} varies within {cluster}, so those units were not assigned whole. If it was "
            f"randomised row by row within them, replace `cluster` with {format_setting('strata', cluster)}. "
            "If it was not randomised, replace the section with `inference: bootstrap`."
        )
    unit_terms = list(space.inference_clusters) or _select_coarsest(
        [term for term in clusters if not list_varying_treatments(term)], get_codes
    )
    if clusters and not unit_terms and not space.strata:
        raise SpecValidationError(
            f"{list_varying_treatments(clusters[0])[0]} varies within {clusters[0]}, so say how it was assigned: add "
            f"{format_setting('strata', clusters[0])} under `inference` if row by row, or there name as `cluster` the "
            f"smaller units that were assigned whole, within which it is constant. If it was not randomised, use "
            "`method: bootstrap`."
        )
    return unit_terms


def _select_resampling_units(space: Space, clusters: Sequence[Term], get_codes: GroupCoder) -> list[Term]:
    unit_terms = _select_coarsest([*space.inference_clusters, *clusters], get_codes)
    if space.inference_clusters and space.inference_clusters[0] not in unit_terms:
        raise SpecValidationError(
            f"the errors are clustered by {unit_terms[0]}, so drawing the smaller units "
            f"{space.inference_clusters[0]} would reject too often. Remove `cluster`."
        )
    return unit_terms


def _select_coarsest(terms: Sequence[Term], get_codes: GroupCoder) -> list[Term]:
    """Return the terms that are not nested in another."""
    coarsest: list[Term] = []
    for term in sorted(terms, key=lambda term: get_codes(term).max()):
        if not any(is_nested(get_codes(term), get_codes(other)) for other in coarsest):
            coarsest.append(term)
    return coarsest


def _number_units_by_stratum(
    name: str, unit_codes: Ints, stratum_codes: Ints, is_used: Bools, method: str, can_permute: bool
) -> tuple[Ints, Ints]:
    """Return each row's unit, numbered stratum by stratum, and each unit's stratum."""
    if not is_nested(unit_codes, stratum_codes):
        raise SpecValidationError(
            f"some values of {name} span several strata. Remove `strata`, or name strata that hold each cluster whole."
        )
    first, unit_codes = factorize_columns(np.array([stratum_codes, unit_codes]))
    stratum_count = int(stratum_codes.max()) + 1
    if len(first) == stratum_count:
        raise SpecValidationError(
            "each stratum holds a single unit, so there is nothing to draw. Remove `strata`, or name larger ones."
        )
    if method == "bootstrap" and stratum_count > 1 and len(first) < _MIN_UNITS_PER_STRATUM * stratum_count:
        remedy = "Draw them whole, as `cluster` in place of `strata`"
        if can_permute:
            remedy += "; or use `method: permutation` for a treatment that was randomised within them"
        raise SpecValidationError(
            f"the strata hold {len(first) / stratum_count:.3g} units on average, and with under "
            f"{_MIN_UNITS_PER_STRATUM} the bootstrap rejects too often. {remedy}."
        )
    row_units = np.full(len(is_used), -1)
    row_units[is_used] = unit_codes
    return row_units, stratum_codes[first]
