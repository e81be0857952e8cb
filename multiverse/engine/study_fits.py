"""Every fit that the summary of a study needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from multiverse.core.arrays import Ints
from multiverse.engine.executor import TaskExecutor
from multiverse.engine.fit_results import FitResults
from multiverse.engine.fitting import fit_specifications
from multiverse.engine.study import Study
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.model import Model
from multiverse.specification.resolution import ResolvedModel
from multiverse.specification.specifications import Specifications, build_from_models


@dataclass(frozen=True, eq=False)
class RequestFits:
    """The fits of every request's models."""

    fits: FitResults
    spec_indices: Sequence[Ints]
    """For each request: its original and its alternative, then, if their rows differ, both on their shared rows.

    For a request with `tested` models, these follow the original.
    """


@dataclass(frozen=True, eq=False)
class StudyFits:
    """The immutable input of `summarize_study`."""

    space: FitResults
    requests: RequestFits | None
    pre_programme: FitResults | None
    """The specifications of `space` with the pre-programme outcome."""


def fit_study(study: Study, executor: TaskExecutor, selection: Ints | None = None) -> StudyFits:
    """Fit all that is needed to summarize the specifications at the indices in `selection`, or the whole space."""
    specifications = study.enumerated.specifications
    if selection is not None:
        # Pooling reads each model's standard error under the other `se` options too.
        selection = np.flatnonzero(np.isin(specifications.fit_ids, specifications.fit_ids[selection]))
    space = study.fit_specifications(executor, selection, study.space.settings.alpha)
    pre_programme = None
    if study.space.earlier_outcome:
        pre_programme = fit_specifications(
            _replace_outcome(specifications, study.space.earlier_outcome),
            study.samples,
            study.estimators,
            executor,
            study.space.settings.standardize,
            selection,
            is_format_1=study.space.is_format_1,
        )
    return StudyFits(
        space=space,
        requests=_fit_requests(study, executor) if study.requests else None,
        pre_programme=pre_programme,
    )


def _replace_outcome(specifications: Specifications, outcome: Node) -> Specifications:
    """Return the same models for `outcome`, without the covariates derived from it, which would predict it exactly."""
    models = [
        replace(resolved, model=replace(resolved.model, outcome=resolved.variables(outcome)))
        for resolved in specifications.models
    ]
    included = specifications.included.copy()
    for model_index, resolved in enumerate(models):
        columns = set(resolved.model.outcome.find_columns())
        derived = [i for i, term in enumerate(specifications.terms) if any(map(term.contains_node, columns))]
        included[np.ix_(derived, specifications.model_indices == model_index)] = False
    return Specifications(models, specifications.model_indices, specifications.terms, included)


def _fit_requests(study: Study, executor: TaskExecutor) -> RequestFits:
    models: list[ResolvedModel] = []
    indices: dict[object, int] = {}

    def register_model(resolved: ResolvedModel) -> int:
        index = indices.setdefault((resolved.model, resolved.se_option, *resolved.covariates), len(models))
        if index == len(models):
            models.append(resolved)
        return index

    @lru_cache(2)
    def select_rows(model: Model, *terms: Term) -> Ints:
        return study.samples.select_rows(model, study.samples.find_eligible_rows(model, terms)).rows

    spec_indices = []
    for request in study.requests:
        if request.tested:
            spec_indices.append(np.array(list(map(register_model, [request.original, *request.tested]))))
            continue
        pair = [request.original, request.alternative]
        if _is_only_restricted(*pair):
            # On the shared rows, both are the alternative.
            shared = [pair[1], pair[1]]
        else:
            shared = [_restrict_to_shared_rows(*pair), _restrict_to_shared_rows(*reversed(pair))]
        first_rows, second_rows = (select_rows(each.model, *_list_required_terms(each)) for each in pair)
        has_same_rows = np.array_equal(first_rows, second_rows)
        spec_indices.append(np.array(list(map(register_model, pair if has_same_rows else [*pair, *shared]))))
    settings = study.space.settings
    fits = fit_specifications(
        build_from_models(models),
        study.samples,
        study.estimators,
        executor,
        settings.standardize,
        None,
        settings.alpha,
        study.space.is_format_1,
    )
    return RequestFits(fits, tuple(spec_indices))


def _list_required_terms(resolved: ResolvedModel) -> list[Term]:
    return [*resolved.covariates, *resolved.se_option.clusters]


def _is_only_restricted(original: ResolvedModel, alternative: ResolvedModel) -> bool:
    """Return whether `alternative` is `original` with further conditions."""
    return (
        set(original.model.conditions) <= set(alternative.model.conditions)
        and replace(original.model, conditions=alternative.model.conditions) == alternative.model
        and (original.se_option, original.covariates) == (alternative.se_option, alternative.covariates)
    )


def _restrict_to_shared_rows(resolved: ResolvedModel, other: ResolvedModel) -> ResolvedModel:
    model, other_model = resolved.model, other.model
    conditions = {*model.conditions, *other_model.conditions}
    if other_model.weights:
        conditions.add(Node(">", (other_model.weights, Node("number", value=0.0))))
    required = {node for node, _ in other_model.iterate_expressions()}
    required |= {*term.factors for term in _list_required_terms(other)}
    restricted = replace(
        model,
        conditions=tuple(sorted(conditions, key=str)),
        uses_common_rows=model.uses_common_rows or other_model.uses_common_rows,
        required=tuple(sorted(required, key=str)),
    )
    return replace(resolved, model=restricted)
