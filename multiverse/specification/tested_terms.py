"""The models behind a request's `test` or `show`: one regression, reported once for each tested coefficient."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import product

from multiverse.core.settings import ColumnRole
from multiverse.core.validation import SpecValidationError
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.contrasts import multiply_factors
from multiverse.specification.model import EstimatorOption
from multiverse.specification.resolution import ResolvedModel
from multiverse.specification.space import Choice

MAX_TESTED_TERMS = 200

type IndicatorLister = Callable[[Node], list[Node]]
"""Returns an indicator for each level of a categorical factor, the reference first, and none for a number."""


def build_test_models(
    resolved: ResolvedModel, terms: Sequence[Term], list_indicators: IndicatorLister
) -> tuple[ResolvedModel, ...]:
    """Return `resolved` with `terms` among its regressors, reporting each of their coefficients."""
    model, treatment = resolved.model, Term.from_factors([resolved.model.treatment])
    endogenous = model.estimator.get_role_terms(ColumnRole.ENDOGENOUS)
    regressors = {*resolved.covariates, *filter(None, [model.effect]), *terms}
    columns = _split_categories(terms, {*regressors, treatment}, list_indicators)
    covariates = frozenset(regressors.difference(terms).union(columns).difference([treatment], endogenous))
    return tuple(
        replace(
            resolved,
            model=replace(model, effect=None if column == treatment else column, is_average=False),
            choices={**resolved.choices, "effect": Choice("effect", str(column), column)},
            terms=covariates,
            removed=frozenset([column]),
        )
        for column in columns
    )


def build_stage_models(
    resolved: ResolvedModel, stage: str, ols: EstimatorOption, list_indicators: IndicatorLister
) -> tuple[ResolvedModel, ...]:
    """Return the first stage or reduced form of `resolved`, on its rows, reporting each instrument's coefficient."""
    model = resolved.model
    if not model.estimator.info.is_instrumented:
        raise SpecValidationError(
            f"{model.estimator.info.name} has no instruments, so there is no {stage.replace('_', ' ')}. "
            "Name an estimator with instruments in this request, as `estimator`."
        )
    instruments, role = model.estimator.get_terms("instruments"), "treatment" if stage == "first_stage" else "outcome"
    columns = _split_categories(instruments, {*resolved.covariates, *instruments}, list_indicators)
    shared_choices = {key: choice for key, choice in resolved.choices.items() if key != "effect"} | {
        "outcome": Choice("outcome", resolved.get_option_name(role), getattr(model, role)),
        "estimator": Choice("estimator", "ols", ols),
    }
    endogenous = (*term.factors for term in model.estimator.get_role_terms(ColumnRole.ENDOGENOUS))
    required = sorted({model.outcome, model.treatment, *endogenous} - {getattr(model, role)}, key=str)
    stage_model = replace(
        model, outcome=getattr(model, role), effect=None, is_average=False, estimator=ols, required=tuple(required)
    )
    return tuple(
        replace(
            resolved,
            model=replace(stage_model, treatment=multiply_factors(column)),
            choices=shared_choices | {"treatment": Choice("treatment", str(column), multiply_factors(column))},
            terms=frozenset([*resolved.covariates, *columns]),
            removed=frozenset([column]),
        )
        for column in columns
    )


def _split_categories(
    terms: Sequence[Term], model_terms: Collection[Term], list_indicators: IndicatorLister
) -> list[Term]:
    """Return the numeric columns of `terms`. A factor loses its reference level if the model has its margin."""
    columns: list[Term] = []
    for term in terms:
        codings = []
        for factor in term.factors:
            others = [other for other in term.factors if other != factor]
            has_margin = not others or Term.from_factors(others) in model_terms
            codings.append(list_indicators(factor)[has_margin:] or [factor])
        for factors in product(*codings):
            columns.append(Term.from_factors(factors))
            if len(columns) > MAX_TESTED_TERMS:
                raise SpecValidationError(
                    f"this comes to over {MAX_TESTED_TERMS} coefficients. Test fewer, or group the categories."
                )
    return list(dict.fromkeys(columns))
