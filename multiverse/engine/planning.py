"""Groups the specifications that share work into batches, which never depend on the number of workers."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from multiverse.core.arrays import Bools, Ints, factorize_columns, group_indices_by_code
from multiverse.core.estimator import BatchShape, Estimator
from multiverse.core.run_cache import RunCache
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.estimators.registry import BUILT_IN_ESTIMATORS
from multiverse.expressions.recodings import list_mean_items
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.numerics.stacked_reduction import MAX_DUMMY_LEVELS
from multiverse.specification.model import CovarianceOption, Model
from multiverse.specification.specifications import Specifications

_MIN_BATCH_SECONDS = 0.04
"""Shorter batches would spend their time in scheduling."""
_MIN_CUSTOM_BATCH_COUNT = 64
_MIN_STACKED_GROUPS = 4
_MAX_STACKED_COLUMNS = 100
_MAX_STACKED_OUTCOMES, _MAX_STACKED_TREATMENTS = 16, 5
_MAX_INFLUENCE_CELLS = 30_000_000
"""Fits times rows in a batch that stores each of its influence values."""


def is_custom_estimator(estimator: Estimator) -> bool:
    """Return whether `estimator` is the user's own, whose duration cannot be predicted."""
    return estimator.info.name not in BUILT_IN_ESTIMATORS


def plan_batches(
    specifications: Specifications,
    samples: SampleSelector,
    estimators: Mapping[str, Estimator],
    split: bool = True,
    stack: bool = True,
) -> list[Batch]:
    """Return the batches that fit every specification.

    Without `split`, all that share their rows stay together. Without `stack`, only those do.
    """
    groups = _group_specifications(specifications, samples, estimators)
    return [*_plan_group(group, samples, split, stack) for group in groups]


def _plan_group(group: Batch, samples: SampleSelector, split: bool, stack: bool) -> Iterator[Batch]:
    codes, row_counts = _find_shared_rows(group, samples)
    is_stacked = np.zeros(len(codes), bool)
    total_rows = min(int(row_counts.sum()), samples.evaluator.dataset.row_count)
    if stack and codes.any() and _can_stack(group, samples):
        is_stacked = _is_stack_quicker(group, samples, np.bincount(codes)[codes], row_counts, total_rows)
        is_stacked &= np.count_nonzero(np.bincount(codes[is_stacked])) >= _MIN_STACKED_GROUPS
    for batch in _separate_groups(group, samples, np.where(is_stacked, -1, codes)):
        yield from _split_batch(batch, samples, split)
    if is_stacked.any():
        all_rows = np.ones(samples.evaluator.dataset.row_count, bool)
        has_masks = int(row_counts.min()) < len(all_rows) or any(
            samples.has_missing_values(term, all_rows) for term in group.terms
        )
        for batch in group.partition_fits(np.where(is_stacked, _assign_stacks(group), -1)):
            yield from _split_batch(replace(batch, row_count=total_rows), samples, True, has_masks)


def replan_fits(batch: Batch, samples: SampleSelector, is_failed: Bools) -> Iterator[Batch]:
    """Yield new batches for the failed fits of a stack, stacking them again if they share fewer rows than it did.

    A covariate that is constant wherever another is observed is then simply redundant.
    """
    for failed in batch.partition_fits(np.where(is_failed, 0, -1)):
        has_fewer_rows = len(failed.select_rows(samples).rows) < len(batch.select_rows(samples).rows)
        yield from _plan_group(failed, samples, True, has_fewer_rows)


def separate_fits(batch: Batch, samples: SampleSelector, is_selected: Bools) -> Iterator[Batch]:
    """Yield the fits of a stack that `is_selected` marks, in batches that each have one model and one set of rows."""
    for selected in batch.partition_fits(np.where(is_selected, 0, -1)):
        for separate in _separate_groups(selected, samples, _find_shared_rows(selected, samples)[0]):
            yield from _split_batch(separate, samples, False)


def _group_specifications(
    specifications: Specifications, samples: SampleSelector, estimators: Mapping[str, Estimator]
) -> Iterator[Batch]:
    """Yield, as a stack, each set of specifications that differ only in what their estimator can stack."""
    all_rows, terms = np.ones(samples.evaluator.dataset.row_count, bool), specifications.terms
    is_incomplete = cache(lambda term: samples.has_missing_values(term, all_rows))
    covariate_nodes = {*factor.iterate_nodes() for term in terms for factor in term.factors}
    groups: dict[tuple[Hashable, tuple[Term, ...]], int] = {}
    models: dict[Model, int] = {}
    options: dict[CovarianceOption, int] = {}
    group_of, model_of, option_of, estimand_of = np.zeros((4, len(specifications.models)), np.intp)
    for index in np.flatnonzero(np.bincount(specifications.model_indices)).tolist():
        resolved = specifications.models[index]
        model, estimand_of[index] = resolved.model.split_estimand()
        key = _get_stack_key(model, model.treatment in covariate_nodes)
        group_of[index] = groups.setdefault(
            (key, tuple(filter(is_incomplete, resolved.se_option.clusters))), len(groups)
        )
        model_of[index] = models.setdefault(model, len(models))
        option_of[index] = options.setdefault(resolved.se_option, len(options))

    model_list, option_list, keys, run_cache = list(models), list(options), list(groups), RunCache()
    for group, members in group_indices_by_code(group_of[specifications.model_indices]):
        resolved_indices, included = (
            specifications.model_indices[members],
            specifications.included.take(members, axis=1),
        )
        used_terms = np.flatnonzero(included.any(axis=1))
        estimands, model_indices = estimand_of[resolved_indices], model_of[resolved_indices]
        flags = np.vstack([included[used_terms], estimands > 0]) if estimands.any() else included[used_terms]
        first_specs, fit_indices = factorize_columns(flags)
        used_models, used_options = (np.flatnonzero(np.bincount(of[resolved_indices])) for of in (model_of, option_of))
        if len(used_models) > 1:
            first_specs, fit_indices = factorize_columns(np.array([model_indices, fit_indices]))
        yield Batch(
            estimator=estimators[model_list[used_models[0]].estimator.info.name],
            models=[model_list[index] for index in used_models.tolist()],
            model_indices=np.searchsorted(used_models, model_indices[first_specs]),
            se_options=[option_list[index] for index in used_options],
            required_terms=keys[group][1],
            terms=[terms[index] for index in used_terms.tolist()],
            included=included[used_terms].take(first_specs, axis=1),
            estimands=estimands[first_specs],
            spec_indices=members,
            fit_indices=fit_indices,
            covariance_indices=np.searchsorted(used_options, option_of[resolved_indices]),
            cache=run_cache,
            is_stack=True,
        )


def _get_stack_key(model: Model, is_treatment_in_covariates: bool) -> Hashable:
    """Return the parts of `model` that the others in its stack must share."""
    parts = model.estimator.info.stacked_parts
    if not parts:
        return model
    # A covariate that contains the treatment is coded for that treatment.
    has_free_treatment = "treatment" in parts and not is_treatment_in_covariates and model.effect is None
    return (
        None if "outcome" in parts else model.outcome,
        None if has_free_treatment else model.treatment,
        (model.effect, model.estimator, model.fixed_effects, model.weights, model.is_average),
    )


def _can_stack(group: Batch, samples: SampleSelector) -> bool:
    model = group.models[0]
    parts, level_count = model.estimator.info.stacked_parts, _count_dummies(model, samples)
    return (
        bool(parts)
        # An average effect recodes terms about each sample's means, which a stack does only for covariates.
        and not (model.is_average and model.estimator.info.name != "ols")
        and (not model.fixed_effects or ("fixed_effects" in parts and level_count <= MAX_DUMMY_LEVELS))
        and level_count + sum(map(samples.estimate_column_count, group.terms)) <= _MAX_STACKED_COLUMNS
        and all(option.kind != "cr2" for option in group.se_options)
    )


def _is_stack_quicker(group: Batch, samples: SampleSelector, sizes: Ints, row_counts: Ints, total_rows: int) -> Bools:
    """Return which fits cost less in a stack on `total_rows` than in a batch of `sizes` with their own."""
    shape, estimate = _describe_shape(group, samples, target_count=2), group.estimator.estimate_runtime
    stacked = shape._replace(row_count=total_rows, fit_count=1_000)
    keys = np.array([sizes, row_counts[group.model_indices]])
    first_fits, key_indices = factorize_columns(keys)
    is_quicker = [
        size * estimate(stacked)
        < 1_000 * estimate(shape._replace(row_count=row_count, fit_count=size, is_stacked=False))
        for size, row_count in keys[:, first_fits].T.tolist()
    ]
    return np.asarray(is_quicker)[key_indices]


def _describe_shape(batch: Batch, samples: SampleSelector, target_count: int) -> BatchShape:
    clusters = [*option.clusters for option in batch.se_options]
    return BatchShape(
        batch.row_count,
        target_count + sum(map(samples.estimate_column_count, batch.terms)),
        len(batch.estimands),
        batch.covariance_specs,
        batch.is_stack,
        min(map(samples.count_groups, clusters), default=0),
        sum(map(samples.count_groups, batch.models[0].fixed_effects)),
    )


def _count_dummies(model: Model, samples: SampleSelector) -> int:
    """Return the number of fixed-effect levels that a stack holds as dummies."""
    counts = sorted(map(samples.count_groups, model.fixed_effects))
    return sum(counts) if sum(counts) <= MAX_DUMMY_LEVELS else sum(counts[:-1])


def _find_shared_rows(group: Batch, samples: SampleSelector) -> tuple[Ints, Ints]:
    """Return a code for each fit's model and rows, and each model's number of eligible rows."""
    masks, mask_indices = samples.list_eligible_rows(group.models)
    is_complete = samples.find_complete_rows([*term.factors for term in group.required_terms])
    flags, fit_masks = [], mask_indices[group.model_indices]
    for term, is_included in zip(group.terms, group.included, strict=True):
        if samples.has_missing_values(term, is_complete):
            is_missing = is_complete & ~samples.find_complete_rows(term.factors)
            flags.append(is_included & np.array([(mask & is_missing).any() for mask in masks])[fit_masks])
    codes = factorize_columns(np.array(flags, bool).reshape(len(flags), len(fit_masks)))[1]
    if len(group.models) > 1:
        codes = factorize_columns(np.array([group.model_indices, codes]))[1]
    return codes, np.array([np.count_nonzero(mask & is_complete) for mask in masks])[mask_indices]


def _separate_groups(group: Batch, samples: SampleSelector, codes: Ints) -> Iterator[Batch]:
    for batch in group.partition_fits(codes):
        is_eligible = samples.find_eligible_rows(batch.models[0], group.required_terms)
        deciding = [term for term in batch.terms if samples.has_missing_values(term, is_eligible)]
        row_count = np.count_nonzero(is_eligible & samples.find_complete_rows([*term.factors for term in deciding]))
        yield replace(
            batch, required_terms=[*group.required_terms, *deciding], is_stack=False, row_count=int(row_count)
        )


def _list_columns(outcomes: Sequence[Node]) -> set[Node]:
    """Return the columns that a stack holds for `outcomes`: they themselves, or their items if those are fewer."""
    distinct = set(outcomes)
    return min(distinct, {*(list_mean_items(outcome) or [outcome]) for outcome in distinct}, key=len)


def _assign_stacks(group: Batch) -> Ints:
    """Return each fit's stack, so that none has many outcomes or treatments."""
    blocks = []
    outcomes = [model.outcome for model in group.models]
    if len(_list_columns(outcomes)) <= _MAX_STACKED_OUTCOMES:
        outcomes = outcomes[:1] * len(outcomes)
    for nodes, limit in (
        (outcomes, _MAX_STACKED_OUTCOMES),
        ([model.treatment for model in group.models], _MAX_STACKED_TREATMENTS),
    ):
        indices = {node: index for index, node in enumerate(dict.fromkeys(nodes))}
        blocks.append([indices[node] // limit for node in nodes])
    return factorize_columns(np.array(blocks))[1][group.model_indices]


def _split_batch(batch: Batch, samples: SampleSelector, split: bool, has_masks: bool = False) -> Iterator[Batch]:
    """Yield the pieces of `batch`, each with its estimated runtime."""
    outcomes = {model.outcome for model in batch.models}
    column_count = len(_list_columns(list(outcomes)))
    shape = _describe_shape(batch, samples, column_count + len({model.treatment for model in batch.models}))
    if column_count < len(outcomes) and not has_masks:
        # Scores over items that have every row share one set of moments, as the fits of a plain batch do.
        shape = shape._replace(is_stacked=False)
    fit_count = shape.fit_count

    def estimate_seconds(count: int) -> float:
        return batch.estimator.estimate_runtime(shape._replace(fit_count=count))

    piece_count = _count_pieces(fit_count, estimate_seconds) if split else 1
    if split and not batch.estimator.info.has_compact_influence:
        piece_count = max(piece_count, min(fit_count, -(-fit_count * batch.row_count // _MAX_INFLUENCE_CELLS)))
    if split and is_custom_estimator(batch.estimator):
        piece_count = max(piece_count, min(fit_count, _MIN_CUSTOM_BATCH_COUNT))
    for piece in batch.partition_fits(np.arange(fit_count) // -(-fit_count // piece_count)):
        yield replace(piece, seconds=estimate_seconds(len(piece.estimands)))


def _count_pieces(fit_count: int, estimate_seconds: Callable[[int], float]) -> int:
    """Return the most pieces that are each worth scheduling and together add at most a quarter to the runtime."""
    total_seconds, piece_count = estimate_seconds(fit_count), 1
    while total_seconds > 2 * _MIN_BATCH_SECONDS * piece_count and 2 * piece_count <= fit_count:
        if 2 * piece_count * estimate_seconds(fit_count // (2 * piece_count)) > 1.25 * total_seconds:
            break
        piece_count *= 2
    return piece_count
