"""The columns that a script reads from `Results.data`, because its language would compute them differently."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from multiverse.core.arrays import Floats
from multiverse.core.precision import round_to_digits
from multiverse.design.evaluation import Evaluator
from multiverse.engine.stored_model import StoredModel
from multiverse.expressions.comparisons import Operand, compare_operands, has_dates, is_date_comparison
from multiverse.expressions.functions import FUNCTIONS
from multiverse.expressions.syntax_tree import COMPARISONS, Node

SEPARATED_COLUMN = "(separated)"
SINGLE_PRECISION_DIGITS = 7


def list_model_nodes(model: StoredModel) -> list[Node]:
    """Return every expression that selects the rows of `model` or enters it, without an enclosing C(...)."""
    nodes = [node for node, _ in model.resolved.model.iterate_expressions()]
    nodes += [*term.factors for term in (*model.terms, *model.resolved.se_option.clusters)]
    if model.resolved.model.uses_common_rows:
        nodes += [
            node
            for node, _ in model.study.enumerated.specifications.iterate_expressions()
            if model.study.samples.evaluator(node).missing_mask is not None
        ]
    return list(dict.fromkeys(map(strip_category, nodes)))


def strip_category(node: Node) -> Node:
    """Return `node` without an enclosing C(...)."""
    return node.args[0] if node.op == "C" else node


def list_category_nodes(model: StoredModel) -> list[Node]:
    """Return the expressions whose values `model` uses as levels."""
    evaluator, estimator = model.study.samples.evaluator, model.resolved.model.estimator
    groupings = [
        *model.resolved.model.fixed_effects,
        *model.resolved.model.grouping_terms,
        *model.resolved.se_option.clusters,
    ]
    regressors = [*model.terms, *(*estimator.get_terms(key) for key in estimator.list_keys("terms"))]
    nodes = [*term.factors for term in groupings]
    nodes += [node for term in regressors for node in term.factors if evaluator(node).is_categorical]
    return list(dict.fromkeys(map(strip_category, nodes)))


def compute_extra_columns(model: StoredModel) -> dict[str, Floats]:
    """Return the precomputed columns of `model`, by name."""
    evaluator = model.study.samples.evaluator
    columns = {
        node.text: evaluator(node).values
        for root in list_model_nodes(model)
        for node in _find_precomputed(root, evaluator)
    }
    for node in list_category_nodes(model):
        column = evaluator(node)
        # One level may be stored in both single and double precision.
        if len(column.levels[1]) < len(np.unique(column.values[~np.isnan(column.values)])):
            columns[Node("C", (node,)).text] = column.decimal_values
    if len(separated_rows := model.separated_rows):
        columns[SEPARATED_COLUMN] = np.isin(np.arange(evaluator.dataset.row_count), separated_rows).astype(float)
    return columns


def is_precomputed(node: Node, evaluator: Evaluator) -> bool:
    """Return whether `node` has no translation, or is a comparison that rounding its inputs does not reproduce."""
    if node.op in FUNCTIONS and node.op != "C":
        definition = FUNCTIONS[node.op]
        return bool(node.keyword_args) or not (definition.templates or definition.expand)
    if not _is_comparison(node):
        return node.op in ("+", "-") and any(has_dates(evaluator(arg)) for arg in node.args)
    if is_date_comparison(evaluator(node.args[0]), evaluator(node.args[1]), "==" if node.op == "in" else node.op):
        return True
    return needs_rounding(node, evaluator) and not _reproduces_comparison(
        node, round_inputs(node, evaluator), evaluator
    )


def needs_rounding(node: Node, evaluator: Evaluator) -> bool:
    """Return whether `node` is a comparison whose result on the stored values differs from the run's."""
    return (
        _is_comparison(node)
        and evaluator.depends_on_single_precision(node)
        and not _reproduces_comparison(node, evaluator, evaluator)
    )


def round_inputs(node: Node, evaluator: Evaluator) -> Evaluator:
    """Return an evaluator that overrides the single-precision columns of `node` with their rounded values."""
    rounded = {
        column: replace(evaluator(column), values=round_to_digits(evaluator(column).values, SINGLE_PRECISION_DIGITS))
        for column in node.find_columns()
        if evaluator.depends_on_single_precision(column)
    }
    return Evaluator(evaluator.dataset, evaluator.day_first, rounded)


def _is_comparison(node: Node) -> bool:
    return node.op in COMPARISONS or node.op == "in"


def _reproduces_comparison(comparison: Node, candidate: Evaluator, evaluator: Evaluator) -> bool:
    left, *right_operands = (Operand(arg, candidate(arg)) for arg in comparison.args)
    operator = "==" if comparison.op == "in" else comparison.op
    results = [compare_operands(operator, left, right, evaluator.day_first) for right in right_operands]
    return np.array_equal(np.max(results, axis=0), evaluator(comparison).values, equal_nan=True)


def _find_precomputed(node: Node, evaluator: Evaluator) -> Iterator[Node]:
    if is_precomputed(node, evaluator):
        yield node
    else:
        yield from (*_find_precomputed(arg, evaluator) for arg in node.args)
