"""Contrasts as plain models. Recoding the regressors makes each contrast one coefficient of the same fit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.model import Model
from multiverse.specification.placeholders import Combination
from multiverse.specification.space import Choice, Contrast


class Recoding(NamedTuple):
    """A model, with the covariates that it gains and those that it must not have."""

    model: Model
    added: frozenset[Term] = frozenset()
    removed: frozenset[Term] = frozenset()


def apply_contrasts(model: Model, choices: Mapping[str, Choice], variables: Callable[[Node], Node]) -> Recoding:
    """Return `model` recoded for the `arms`, `by` or linear combination among `choices`."""
    recoding, arms = Recoding(model), [model.treatment]
    if contrast := choices["treatment"].contrast:
        arms += map(variables, contrast.others)
        recoding = _separate_arms(model, arms[1:])
    effect = choices.get("effect")
    if effect and effect.contrast and model.estimator.info.has_coefficients:
        if isinstance(effect.value, Combination):
            terms = [term.map_factors(variables) for term in effect.value.terms]
            recoded = _combine_coefficients(recoding.model, terms, effect.value.weights)
        else:
            recoded = _interact_with_moderator(recoding.model, arms, effect.contrast, variables)
        return Recoding(recoded.model, recoding.added | recoded.added, recoding.removed | recoded.removed)
    return recoding


def _separate_arms(model: Model, others: Sequence[Node]) -> Recoding:
    """Give each other arm its own intercept, or leave its rows out where the estimator has no coefficients."""
    if model.estimator.info.has_coefficients:
        return Recoding(model, frozenset(Term.from_factors([arm]) for arm in others))
    conditions = {*model.conditions, *(Node("!=", arm.args, key_path=arm.key_path) for arm in others)}
    return Recoding(replace(model, conditions=tuple(sorted(conditions, key=str))))


def _interact_with_moderator(
    model: Model, arms: Sequence[Node], contrast: Contrast, variables: Callable[[Node], Node]
) -> Recoding:
    """Add the interactions with variables that are 0 at the reported level, in place of the moderator's own."""
    distances, moderator = list(map(variables, contrast.others)), variables(contrast.variable)
    codings = (moderator, Node("C", (moderator,)))
    removed = frozenset(
        Term.from_factors([*arm, coding]) for arm in ([], *([arm] for arm in arms)) for coding in codings
    )
    interactions = [Term.from_factors([arm, distance]) for arm in arms for distance in distances]
    added = frozenset(Term.from_factors([distance]) for distance in distances)
    if not model.estimator.info.is_instrumented:
        return Recoding(model, added.union(interactions), removed)
    settings = dict(model.estimator.settings)
    crossed = (Term.from_factors([*term.factors, node]) for term in settings["instruments"] for node in distances)
    settings["instruments"] = tuple(sorted({*settings["instruments"], *crossed}))
    settings["endogenous"] = tuple(sorted({*settings.get("endogenous", ()), *interactions} - removed))
    estimator = replace(model.estimator, settings=tuple(sorted(settings.items())))
    return Recoding(replace(model, estimator=estimator), added, removed)


def multiply_factors(term: Term) -> Node:
    """Return the expression whose values are those of the numeric `term`."""
    return reduce(lambda left, right: Node("*", (left, right), key_path=left.key_path), term.factors)


def _combine_coefficients(model: Model, terms: Sequence[Term], weights: Sequence[float]) -> Recoding:
    """With a pivot p, the coefficient of x_p / w_p is Σ w·β once each other x_j becomes x_j − w_j x_p / w_p."""
    treatment = Term.from_factors([model.treatment])
    pivot_index = terms.index(treatment) if treatment in terms else 0
    pivot, weight = multiply_factors(terms[pivot_index]), weights[pivot_index]
    reported = _scale_node(pivot, 1 / weight)
    added = frozenset(
        Term.from_factors(
            [Node("-", (multiply_factors(term), _scale_node(pivot, other / weight)), key_path=pivot.key_path)]
        )
        for index, (term, other) in enumerate(zip(terms, weights, strict=True))
        if index != pivot_index
    )
    if treatment in terms:
        return Recoding(replace(model, treatment=reported), added, frozenset(terms))
    return Recoding(replace(model, effect=Term.from_factors([reported])), added, frozenset(terms))


def _scale_node(node: Node, factor: float) -> Node:
    return node if factor == 1 else Node("*", (Node("number", value=factor), node), key_path=node.key_path)


def find_contrast_errors(model: Model, choices: Mapping[str, Choice], standardize: bool) -> Iterator[tuple[str, str]]:
    """Yield the key and a message for each contrast among `choices` that the estimator of `model` cannot give."""
    info, effect, arms = model.estimator.info, choices.get("effect"), choices["treatment"].contrast
    if arms and arms.others and info.is_instrumented:
        yield "treatment", f"{info.name} would take the other arms as exogenous, so it does not support arms()."
    if arms and arms.others and model.is_average and info.scale != "linear":
        yield "effect", f"{info.name} has no average effect for arms(); ols gives differences in means."
    if effect and effect.is_pairwise and not arms:
        yield "effect", "pairwise compares the arms of `treatment: arms(...)`, and this treatment has none."
    if effect and effect.contrast and not info.has_coefficients:
        yield "effect", f"{info.name} has no interactions or coefficients; `sample: each(...)` gives subgroups."
    if effect and isinstance(effect.value, Combination):
        if info.is_instrumented:
            yield (
                "effect",
                f"{info.name} does not support a combination of coefficients; by(...) gives effects by level.",
            )
        if standardize:
            yield "standardize", "a combination of coefficients has no one standard deviation to divide by."
