"""Validation of option combinations, before any model is fitted."""

from collections.abc import Iterator

import numpy as np

from multiverse.core.arrays import Ints, group_indices_by_code
from multiverse.core.settings import ColumnRole
from multiverse.core.snippets import format_setting, format_yaml
from multiverse.core.validation import ErrorCollector, KeyPath
from multiverse.expressions.syntax_tree import COMPARISONS
from multiverse.expressions.terms import Term
from multiverse.specification.contrasts import find_contrast_errors
from multiverse.specification.enumerated_space import EnumeratedSpace
from multiverse.specification.resolution import ResolvedModel
from multiverse.specification.rules import Rules
from multiverse.specification.space import Space

_STEP_OPERATORS = (*COMPARISONS, "in", "and", "or", "not", "%", "C", "where", "missing", "fill_missing")


def check_support(
    space: Space, rules: Rules, enumerated_space: EnumeratedSpace, error_collector: ErrorCollector
) -> None:
    """Record an error for each unsupported combination that `exclude` does not remove."""
    specifications = enumerated_space.specifications
    treatments = {resolved.model.treatment for resolved in specifications.models}
    treatment_term_indices = [
        i for i, term in enumerate(specifications.terms) if any(map(term.contains_node, treatments))
    ]
    has_supported_model = any(
        not any(find_unsupported_options(resolved, space.settings.standardize))
        for resolved in specifications.list_models()
    )
    for model_index, indices in group_indices_by_code(specifications.model_indices):
        resolved = specifications.models[model_index]
        terms = [specifications.terms[i] for i in treatment_term_indices if specifications.included[i, indices].any()]
        for key_path, message in find_model_errors(resolved, terms):
            error_collector.add_error(key_path, message)
        for key, message in find_unsupported_options(resolved, space.settings.standardize):
            remedy = f"Change `{key}` or the estimator."
            if has_supported_model and (
                rule := _build_exclusion(space, rules, enumerated_space.codes[:, indices[0]], key)
            ):
                remedy = f"Add this rule to `exclude`: {format_yaml(rule)}"
            error_collector.add_error((key,), f"{message} {remedy}")
    weights = space.settings.ensemble.weights
    estimator_infos = [resolved.model.estimator.info for resolved in specifications.list_models()]
    if "strength" in weights and not any(method.is_instrumented for method in estimator_infos):
        error_collector.add_error(
            ("ensemble", "weights"), f"{weights} needs an estimator with instruments. Add one, or remove this."
        )
    _check_known_effects(space, rules, enumerated_space, error_collector)


def _check_known_effects(
    space: Space, rules: Rules, enumerated_space: EnumeratedSpace, error_collector: ErrorCollector
) -> None:
    """Record an error if a prior or a benchmark applies to models on different scales."""
    specifications = enumerated_space.specifications
    if space.priors and (conflict := describe_scale_conflict(specifications.list_models())):
        error_collector.add_error(("prior",), f"{conflict} Use `effect: average`, or a spec file for each scale.")
    is_unassigned = np.ones(len(specifications), bool)
    for rule, _ in rules.benchmarks:
        is_match = is_unassigned & rule.matches(enumerated_space.codes)
        is_unassigned &= ~is_match
        if conflict := describe_scale_conflict(specifications.list_models(is_match)):
            error_collector.add_error(
                ("benchmark",), f"{conflict} Use `effect: average`, or give each its own with `when`."
            )


def describe_scale_conflict(resolved_models: list[ResolvedModel]) -> str:
    """Return an error message if `resolved_models` have different scales, or else an empty string."""
    scales = sorted({resolved.model.scale for resolved in resolved_models})
    return f"one value cannot hold on several scales ({', '.join(scales)})." if len(scales) > 1 else ""


def find_unsupported_options(resolved: ResolvedModel, standardize: bool) -> Iterator[tuple[str, str]]:
    """Yield the key and an error message for each option that the model's estimator does not support."""
    model, method = resolved.model, resolved.model.estimator.info
    if resolved.se_option.kind not in method.covariance_kinds:
        yield (
            "se",
            f"{method.name} does not support {resolved.se_option.kind}; it has {', '.join(method.covariance_kinds)}.",
        )
    if model.weights and not method.supports_weights:
        yield "weights", f"{method.name} does not support weights."
    if model.fixed_effects and not method.supports_fixed_effects:
        yield "fixed_effects", f"{method.name} does not support fixed effects."
    if model.effect and not method.has_coefficients:
        yield "effect", f"{method.name} estimates the effect on the treated, and has no other term to report."
    if model.is_average and not method.supports_average:
        yield "effect", f"{method.name} regression has no average effect."
    yield from find_contrast_errors(model, resolved.choices, standardize)
    if standardize and model.scale != "linear":
        yield (
            "standardize",
            f"{method.name}'s coefficients are not in the outcome's units, so they cannot be standardised. "
            "Use `effect: average`.",
        )


def find_model_errors(resolved: ResolvedModel, covariates: list[Term]) -> Iterator[tuple[KeyPath, str]]:
    """Yield the key path and the message of each error in `resolved` with `covariates`."""
    model = resolved.model
    if model.fixed_effects and "se" not in resolved.choices:
        yield (
            ("fixed_effects",),
            "with fixed effects the spec must say `se`, as the default is often far too small. "
            + describe_se_remedy(f"cluster({model.fixed_effects[0]})"),
        )
    treatment_terms = [term for term in covariates if term.contains_node(model.treatment)]
    if not model.estimator.info.has_coefficients:
        for term in treatment_terms:
            yield (
                term.factors[0].key_path,
                f"{term} involves the treatment, so it cannot be a covariate of {model.estimator.info.name}. "
                "Remove it, or `add` it under `choices` for the other estimators only.",
            )
    if model.is_average:
        for term in [*treatment_terms, *model.estimator.get_role_terms(ColumnRole.ENDOGENOUS)]:
            if any(
                node.op == "C" and model.treatment in node.iterate_nodes()
                for factor in term.factors
                for node in factor.iterate_nodes()
            ):
                yield (
                    term.factors[0].key_path,
                    f"{term} makes categories of the treatment, so it has no average effect. Remove C(...).",
                )
    if model.estimator.info.has_coefficients:
        for term in [*treatment_terms, *model.estimator.get_role_terms(ColumnRole.ENDOGENOUS)]:
            if (
                "effect" not in resolved.choices
                and term.contains_node(model.treatment)
                and term != Term.from_factors([model.treatment])
            ):
                yield (
                    term.factors[0].key_path,
                    f"{term} involves the treatment, whose coefficient is then no longer its whole effect. "
                    f"Say which you mean: {_describe_effect_options(resolved, term)}.",
                )
    if model.estimator.info.is_instrumented:
        for term in treatment_terms:
            yield (
                term.factors[0].key_path,
                f"{term} involves the treatment, so it is endogenous under {resolved.get_option_name('estimator')}. "
                "List it under that estimator's `endogenous`, with an instrument for it.",
            )


def describe_se_remedy(se_option: str) -> str:
    """Return the remedy for a panel with no `se`, given the `se_option` that clusters by its units."""
    return f"Add {format_setting('se', se_option)}, or `se: robust` if the rows are independent."


def _describe_effect_options(resolved: ResolvedModel, term: Term) -> str:
    """List the `effect` options that `resolved` accepts beside the covariate `term`."""
    nodes = [node for factor in term.factors for node in factor.iterate_nodes()]
    treatment = resolved.model.treatment
    has_step = any(
        node.op in _STEP_OPERATORS and node != treatment and treatment in node.iterate_nodes() for node in nodes
    )
    options = "`effect: coefficient`"
    if not has_step and resolved.model.estimator.info.supports_average:
        options = f"`effect: average` or {options}"
    if not any(node.op == "C" for node in nodes):
        options += f"; or, if the term is numeric, {format_setting('effect', f'term({term})')}"
    return options


def _build_exclusion(space: Space, rules: Rules, codes: Ints, key: str) -> dict[str, str]:
    """Return the rule that excludes the estimator and `key` of `codes`, or none if it would exclude an original."""
    indices = [
        index
        for index, decision in enumerate(space.decisions)
        if len(decision.options) > 1 and {"estimator", key} & set(decision.options[codes[index]].choices)
    ]
    if (rules.originals[indices] == codes[indices, None]).all(axis=0).any():
        return {}
    return {space.decisions[i].name: space.decisions[i].options[codes[i]].name for i in indices}
