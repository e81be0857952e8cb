"""Families: the specifications of an ensemble that target the same quantity."""

from collections.abc import Sequence
from typing import NamedTuple

from multiverse.expressions.functions import is_summary
from multiverse.expressions.syntax_tree import Node
from multiverse.specification.model import Model

SINGLE_FAMILY_NAME = "all"
CLIPPING_FUNCTIONS = ("winsorize", "clip")


class Family(NamedTuple):
    """A label for each way in which a model departs from the mean effect in its sample, or "" if it does not."""

    instrumentation: str
    estimand: str
    row_selection: str
    outcome_alteration: str


_DEFAULT_LABELS = Family("not instrumented", "mean effect", "not trimmed", "not winsorised")


def classify_model(model: Model) -> Family:
    """Return the family of `model`, whose variables are already substituted."""
    info, outcome_columns = model.estimator.info, find_measured_columns(model.outcome)
    is_trimmed = any(outcome_columns & _find_row_columns(condition) for condition in model.conditions)
    return Family(
        "instrumented" if info.is_instrumented else "",
        info.estimand_label.format_map(model.estimator.values) if info.estimand_label else "",
        "trimmed on the outcome" if is_trimmed else "",
        "winsorised outcome" if _is_clipped(model.outcome, outcome_columns) else "",
    )


def format_family_name(family: Family, ensemble_families: Sequence[Family]) -> str:
    """Name `family` by its departures or, if it has none, by those of `ensemble_families` that it lacks."""
    labels = [label for label in family if label] or [
        default for default, *others in zip(_DEFAULT_LABELS, *ensemble_families, strict=True) if any(others)
    ]
    return ", ".join(labels) or SINGLE_FAMILY_NAME


def find_measured_columns(node: Node) -> set[Node]:
    """Return the columns whose values `node` reports, without its denominators, baselines, bounds and conditions."""
    if node.op == "column":
        return {node}
    if node.op in ("missing", "keyword") or is_summary(node):
        return set()
    columns = [find_measured_columns(argument) for argument in node.args]
    if node.op in ("/", "-", "fill_missing", *CLIPPING_FUNCTIONS):
        return columns[0] or set().union(*columns)
    if node.op == "where":
        return columns[1] | columns[2] or columns[0]
    return set().union(*columns)


def get_clipped_operand(node: Node) -> Node | None:
    """Return x if `node` replaces some values of x according to x itself, as `where(x > 9, 9, x)` does."""
    if node.op in CLIPPING_FUNCTIONS:
        return node.args[0]
    if node.op == "where":
        condition, *branches = node.args
        varying = [branch for branch in branches if _find_row_columns(branch)]
        if len(varying) == 1 and find_measured_columns(varying[0]) & _find_row_columns(condition):
            return varying[0]
    return None


def _is_clipped(outcome: Node, outcome_columns: set[Node]) -> bool:
    operands = filter(None, map(get_clipped_operand, outcome.iterate_nodes()))
    return any(outcome_columns & find_measured_columns(operand) for operand in operands)


def _find_row_columns(node: Node) -> set[Node]:
    """Return the columns whose value in a row affects `node` in that row, other than by being missing."""
    if node.op in ("missing", "keyword") or is_summary(node):
        return set()
    return {node} if node.op == "column" else set().union(*map(_find_row_columns, node.args))
