"""Checks for treatments that are arms of one column and include one another among their controls."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from multiverse.core.arrays import Bools, group_indices_by_code
from multiverse.core.errors import truncate_text
from multiverse.core.snippets import format_setting
from multiverse.core.validation import ErrorCollector
from multiverse.design.evaluation import Evaluator
from multiverse.design.samples import SampleSelector
from multiverse.expressions.recodings import list_mean_items
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.requests import Request
from multiverse.specification.resolution import ResolvedModel
from multiverse.specification.specifications import Specifications, build_from_models


def check_rival_treatments(
    specifications: Specifications, requests: Sequence[Request], samples: SampleSelector, errors: ErrorCollector
) -> None:
    """Record each treatment whose controls mix another treatment's rows with a third group."""
    resolved_models = specifications.list_models()
    treatments = list(dict.fromkeys(resolved.model.treatment for resolved in resolved_models))
    conditions = [treatment for treatment in treatments if not list_mean_items(treatment)]
    rivals = {treatment: _find_rivals(treatment, conditions, samples.evaluator) for treatment in treatments}
    reported_arms: set[Node] = set()
    model_groups = group_indices_by_code(specifications.model_indices) if any(rivals.values()) else ()
    for model_index, spec_indices in model_groups:
        resolved = specifications.models[model_index]
        treatment = resolved.model.treatment
        if treatment in reported_arms or resolved.choices["treatment"].contrast:
            continue
        included = specifications.included[:, spec_indices]
        if rival := _find_pooled_rival(resolved, rivals[treatment], specifications.terms, included, samples):
            arms = _select_disjoint_arms([treatment, rival, *rivals[treatment]], samples.evaluator)
            reported_arms.update(arms)
            remedy = _describe_remedy(arms, resolved, resolved_models, samples)
            errors.add_error(("treatment",), f"{_describe_cause(treatment, rival)} {remedy}")
    requests = [request for request in requests if not request.settings.show]
    # A request must not invalidate the space, so only its own controls are checked.
    treatments = list(dict.fromkeys([*treatments, *(request.alternative.model.treatment for request in requests)]))
    for request in requests:
        treatment = request.alternative.model.treatment
        if treatment == request.original.model.treatment or request.alternative.choices["treatment"].contrast:
            continue
        candidates = _find_rivals(treatment, treatments, samples.evaluator)
        requested = build_from_models([request.alternative])
        if rival := _find_pooled_rival(request.alternative, candidates, requested.terms, requested.included, samples):
            errors.add_error(
                ("requests", request.name),
                f"{_describe_cause(treatment, rival)} Add {format_setting('restrict', _negate_all([rival]))} to the "
                "request.",
            )


def _find_rivals(treatment: Node, treatments: Sequence[Node], evaluator: Evaluator) -> list[Node]:
    """Return the other conditions on the one column of `treatment` that share no row with it."""
    columns = set(treatment.find_columns())
    candidates = [other for other in treatments if other != treatment and set(other.find_columns()) == columns]
    if len(columns) != 1 or not candidates or not evaluator(treatment).is_binary:
        return []
    return [other for other in candidates if evaluator(other).is_binary and _are_disjoint(treatment, other, evaluator)]


def _are_disjoint(first: Node, second: Node, evaluator: Evaluator) -> bool:
    return not (evaluator(first).values + evaluator(second).values == 2).any()


def _select_disjoint_arms(candidates: Sequence[Node], evaluator: Evaluator) -> list[Node]:
    arms: list[Node] = []
    for candidate in candidates:
        if candidate not in arms and all(_are_disjoint(candidate, arm, evaluator) for arm in arms):
            arms.append(candidate)
    return arms


def _find_pooled_rival(
    resolved: ResolvedModel, rivals: Sequence[Node], terms: Sequence[Term], included: Bools, samples: SampleSelector
) -> Node | None:
    """Return a rival that some covariate set in `included`, of shape (terms, sets), leaves among the controls."""
    if not rivals:
        return None
    evaluator = samples.evaluator
    is_eligible = samples.find_eligible_rows(resolved.model)
    is_control = is_eligible & (evaluator(resolved.model.treatment).values == 0)
    if not (is_eligible & ~is_control).any():
        return None
    for rival in rivals:
        is_rival = is_control & (evaluator(rival).values == 1)
        is_other_control = is_control & ~is_rival
        if not is_rival.any() or not is_other_control.any():
            continue
        is_separating = np.array([_separates_rows(term, is_rival, is_other_control, evaluator) for term in terms], bool)
        if not (resolved.model.estimator.info.has_coefficients and included[is_separating].any(axis=0).all()):
            return rival
    return None


def _separates_rows(term: Term, is_rival: Bools, is_other_control: Bools, evaluator: Evaluator) -> bool:
    """Return whether `term` gives the rival's rows an intercept that no other control row has."""
    column = evaluator(term.factors[0])
    if len(term.factors) > 1 or not (column.is_binary or column.is_categorical):
        return False
    return not np.isin(column.values[is_rival], column.values[is_other_control]).any()


def _negate_all(conditions: Sequence[Node]) -> Node:
    return Node("not", (reduce(lambda left, right: Node("or", (left, right)), conditions),))


def _describe_cause(treatment: Node, rival: Node) -> str:
    return (
        f"the controls of {truncate_text(treatment)} would include the rows where {truncate_text(rival)}, which is a "
        "treatment too."
    )


def _describe_remedy(
    arms: Sequence[Node], resolved: ResolvedModel, resolved_models: Sequence[ResolvedModel], samples: SampleSelector
) -> str:
    is_in_arm = np.any([samples.evaluator(arm).values == 1 for arm in arms], axis=0)
    if (samples.find_eligible_rows(resolved.model) & ~is_in_arm).any():
        prefix, compared_arms = "To compare each with the rows in no arm,", arms
    else:
        prefix = f"Every row is in an arm, so one must be the reference. If that is {arms[-1]}, remove it and"
        compared_arms = arms[:-1]
    options = {
        f"arm_{number}": {"treatment": arm, "restrict": _negate_all([other for other in compared_arms if other != arm])}
        for number, arm in enumerate(compared_arms, 1)
    }
    remedy = f"replace `treatment` with {format_setting('choices', {'arm': options})}"
    if all(other.model.estimator.info.has_coefficients for other in resolved_models):
        remedy = f"add {format_setting('covariates', list(compared_arms))} to every model, or {remedy}"
    return f"{prefix} {remedy}. To compare each with all other rows, use a spec file for each."
