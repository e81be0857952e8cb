"""Checks of a spec's expressions that need the data."""

from itertools import compress

import numpy as np

from multiverse.core.errors import truncate_text
from multiverse.core.settings import ColumnRole
from multiverse.core.validation import ErrorCollector
from multiverse.design.evaluation import Evaluator
from multiverse.design.marginal_effects import has_recoded_treatment
from multiverse.expressions.recodings import list_mean_items
from multiverse.expressions.syntax_tree import Node
from multiverse.specification.space import Space
from multiverse.specification.specifications import Specifications


def _uses_only_data_columns(node: Node, space: Space, evaluator: Evaluator) -> bool:
    """Return whether the expression can be evaluated as it is written."""
    variables = {decision.name for decision in space.decisions if decision.kind == "variable"}
    return all(
        column.value in evaluator.dataset.columns and column.value not in variables for column in node.find_columns()
    )


def check_raw_expressions(space: Space, evaluator: Evaluator, errors: ErrorCollector) -> None:
    """Check the expressions that use no spec variable, so that their errors are reported with the spec's others."""
    nodes = (*option.iterate_expressions() for option in space.iterate_options())
    items = (*(list_mean_items(node) or [node]) for node in nodes)
    for node, key_path in dict.fromkeys((item, item.key_path) for item in items):
        with errors.collect_errors(key_path):
            if _uses_only_data_columns(node, space, evaluator):
                evaluator(node)


def check_expressions(specifications: Specifications, evaluator: Evaluator, errors: ErrorCollector) -> None:
    """Record an error for each expression whose values are invalid for its role."""
    for node, role in dict.fromkeys(specifications.iterate_expressions()):
        with errors.collect_errors(node.key_path):
            evaluator.check_role(node, role)
    if not errors.messages:
        _check_recoded_treatments(specifications, evaluator, errors)


def _check_recoded_treatments(specifications: Specifications, evaluator: Evaluator, errors: ErrorCollector) -> None:
    resolved_models = specifications.models
    for treatment in {resolved.model.treatment for resolved in resolved_models}:
        reports_total_effect = np.array(
            [
                resolved.model.treatment == treatment
                and (resolved.model.is_average or "effect" not in resolved.choices)
                for resolved in resolved_models
            ]
        )
        endogenous = {
            *resolved.model.estimator.get_role_terms(ColumnRole.ENDOGENOUS)
            for resolved in compress(resolved_models, reports_total_effect)
        }
        for term_index, term in enumerate([*specifications.terms, *endogenous]):
            if has_recoded_treatment(evaluator, term, treatment) and (
                term in endogenous
                or reports_total_effect[specifications.model_indices[specifications.included[term_index]]].any()
            ):
                errors.add_error(
                    term.factors[0].key_path,
                    f"{truncate_text(term)} changes with the treatment {truncate_text(treatment)} under another name, "
                    "so the treatment's coefficient is not its whole effect. Name the treatment under `variables`, "
                    "use that name in the term, and say `effect: average`; or say `effect: coefficient`.",
                )
