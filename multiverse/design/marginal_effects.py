"""Derivatives of expressions with respect to the treatment, for average marginal effects."""

from collections.abc import Sequence

import numpy as np

from multiverse.core.arrays import Floats
from multiverse.core.errors import SpecError, truncate_text
from multiverse.design.evaluation import Evaluator
from multiverse.expressions.functions import get_definition, is_summary
from multiverse.expressions.summaries import compute_standard_deviation
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term

_PRODUCT_OPERATORS = ("*", "and")
_RELATIVE_STEP = 1e-5


def differentiate_product(evaluator: Evaluator, factors: Sequence[Node], treatment: Node) -> Floats:
    """Return the product's change from 0 to 1 in a binary treatment, and otherwise its derivative, in every row."""
    column = evaluator(treatment)
    if not any(treatment in factor.iterate_nodes() for factor in factors):
        return np.zeros(len(column.values))
    if column.is_binary:
        endpoints, width = [Node("number", value=0.0), Node("number", value=1.0)], 1.0
    else:
        step = Node("number", value=float(_RELATIVE_STEP * compute_standard_deviation(column.values)))
        endpoints, width = [Node(op, (treatment, step)) for op in "-+"], 2 * float(step.value)
    # A separate evaluator, so that values which no model uses raise no warning.
    scratch_evaluator = evaluator.copy_with_overrides({})
    low, high = (
        np.prod(
            [
                scratch_evaluator(_substitute_treatment(node, treatment, endpoint, column.is_binary)).values
                for node in factors
            ],
            axis=0,
        )
        for endpoint in endpoints
    )
    return np.asarray((high - low) / width)


def has_recoded_treatment(evaluator: Evaluator, term: Term, treatment: Node) -> bool:
    """Return whether a term changes with the treatment in a way that its text does not show.

    A threshold's running variable does not, nor does another arm's indicator, nor one component of a product.
    """
    components = treatment.flatten_operands(*_PRODUCT_OPERATORS)
    term_factors = [*factor.flatten_operands(*_PRODUCT_OPERATORS, atom=treatment) for factor in term.factors]
    if 1 < len(components) < len(term_factors) and all(
        any(_is_equivalent(evaluator, component, factor) for factor in term_factors) for component in components
    ):
        return True
    if len(columns := set(treatment.find_columns())) != 1:
        return False
    (column,) = columns
    if not any(_uses_column(factor, column, treatment) for factor in term.factors):
        return False
    is_categorical = any(
        factor.text in (column.text, f"C({column})") and evaluator(factor).is_categorical for factor in term.factors
    )
    return is_categorical or not evaluator(treatment).is_binary or len(evaluator(column).levels[1]) <= 2


def _is_equivalent(evaluator: Evaluator, component: Node, factor: Node) -> bool:
    """Return whether `factor` has the values of `component`, or is a categorical coding of the same columns."""
    if set(component.find_columns()) != set(factor.find_columns()):
        return False
    return evaluator(factor).is_categorical or np.array_equal(
        evaluator(component).values, evaluator(factor).values, True
    )


def _uses_column(node: Node, column: Node, treatment: Node) -> bool:
    """Return whether the column occurs outside the treatment and outside any summary."""
    if node == treatment or is_summary(node):
        return False
    return node == column or any(_uses_column(arg, column, treatment) for arg in node.args)


def _substitute_treatment(node: Node, treatment: Node, value: Node, is_binary: bool) -> Node:
    """Return `node` with `value` in place of `treatment`, holding summaries fixed."""
    if node == treatment:
        return value
    if is_summary(node) or treatment not in node.iterate_nodes():
        return node
    definition = get_definition(node)
    if not is_binary and not definition.is_continuous:
        raise SpecError(
            f"{truncate_text(node)} jumps with {treatment}, so it has no average marginal effect. Use `effect: "
            f"coefficient` or `term(...)`."
        )
    expanded = definition.expand(node) if definition.expand else node
    return Node(
        expanded.op,
        tuple(_substitute_treatment(arg, treatment, value, is_binary) for arg in expanded.args),
        expanded.value,
        node.key_path,
    )
