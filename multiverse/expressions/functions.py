"""The registry of expression functions. A new function is one entry of `_DEFINITIONS`. NaN is missing."""

from dataclasses import replace

import numpy as np

from multiverse.core.arrays import Floats
from multiverse.core.dataset import Column
from multiverse.core.errors import truncate_text
from multiverse.core.validation import SpecValidationError
from multiverse.expressions.comparisons import align_levels
from multiverse.expressions.definitions import Definition, EvaluationContext, MissingRule, Parameter, Templates
from multiverse.expressions.operators import OPERATORS
from multiverse.expressions.recodings import RECODING_DEFINITIONS
from multiverse.expressions.summaries import SUMMARY_DEFINITIONS
from multiverse.expressions.syntax_tree import Node

_NUMBER = Parameter("x")
_VALUE = Parameter("x", "any")
_PYTHON_WHERE = """\
def where(test, a, b):
    a, b = (pd.Series(x, test.index, dtype=object) for x in (a, b))
    chosen = a.where(test.fillna(False), b).where(test.notna()).convert_dtypes()
    return chosen.astype('Float64') if chosen.dtype.kind == 'i' else chosen"""


def get_definition(node: Node) -> Definition:
    """Return the definition of the function or operator that `node` applies. `node` must not be a leaf."""
    return FUNCTIONS.get(node.op) or OPERATORS[node.op]


def is_summary(node: Node) -> bool:
    """Return whether `node` is a call of a function that aggregates rows."""
    return node.op in FUNCTIONS and FUNCTIONS[node.op].is_summary


def _evaluate_missing(context: EvaluationContext, call: Node) -> Column:
    column = context.evaluate_column(call.args[0])
    if column.parse_issue:
        raise SpecValidationError(column.parse_issue)
    return Column(np.asarray(np.isnan(column.values), float))


def _evaluate_category(context: EvaluationContext, call: Node) -> Column:
    context.check_category_labels(call.args[0])
    return replace(context.evaluate_column(call.args[0]), is_factor=True, parse_issue=None)


def _evaluate_branches(context: EvaluationContext, call: Node) -> list[Column]:
    """Return the last two arguments of `call`, which must be of one kind, with text in common codes."""
    first, second = map(context.evaluate_column, call.args[-2:])
    if parse_issue := first.parse_issue or second.parse_issue:
        raise SpecValidationError(parse_issue)
    if "NA" in (arg.op for arg in call.args[-2:]):
        kind = second if call.args[-2].op == "NA" else first
        return [replace(kind, values=column.values) for column in (first, second)]
    if first.kind != second.kind:
        raise SpecValidationError(
            f"{truncate_text(call)} mixes {first.kind} with {second.kind}. Make both the same kind."
        )
    return align_levels(first, second) if first.kind == "text" else [first, second]


def _select_branch(condition: Floats, if_true: Column, if_false: Column) -> Column:
    values = np.where(np.isnan(condition), np.nan, np.where(condition == 1, if_true.values, if_false.values))
    labels = if_true.labels if if_true.kind == "text" else {}
    return Column(values, if_true.kind, labels, if_true.is_factor or if_false.is_factor)


def _evaluate_where(context: EvaluationContext, call: Node) -> Column:
    if_true, if_false = _evaluate_branches(context, call)
    return _select_branch(context.evaluate_condition(call.args[0]), if_true, if_false)


def _select_where_templates(_call: Node, result: Column) -> Templates:
    stata_missing = "." if result.kind == "number" else '""'
    return Templates("where({0}, {1}, {2})", "ifelse({0}, {1}, {2})", f"cond({{0}}, {{1}}, {{2}}, {stata_missing})")


def _evaluate_fill_missing(context: EvaluationContext, call: Node) -> Column:
    column, fill_value = _evaluate_branches(context, call)
    return _select_branch(np.asarray(~np.isnan(column.values), float), column, fill_value)


def _define_ufunc(name: str, ufunc_name: str | None = None, aliases: tuple[str, ...] = ()) -> Definition:
    """Define a continuous NumPy function of one number, which R and Stata call `name`."""
    ufunc_name = ufunc_name or name
    templates = Templates(f"np.{ufunc_name}({{0}})", f"{name}({{0}})", f"{name}({{0}})")
    kernel = getattr(np, ufunc_name)
    return Definition(name, (_NUMBER,), aliases=aliases, kernel=kernel, is_continuous=True, templates=templates)


_DEFINITIONS = (
    _define_ufunc("log", aliases=("ln",)),
    _define_ufunc("log1p"),
    _define_ufunc("log10"),
    _define_ufunc("exp"),
    _define_ufunc("sqrt"),
    _define_ufunc("abs"),
    _define_ufunc("asinh", "arcsinh"),
    *SUMMARY_DEFINITIONS,
    *RECODING_DEFINITIONS,
    Definition(
        "missing",
        (_VALUE,),
        aliases=("is.na",),
        evaluate=_evaluate_missing,
        missing_rule=MissingRule.NEVER,
        returns_boolean=True,
        templates=Templates("{0}.isna()", "is.na({0})", "missing({0})"),
    ),
    Definition("I", (_VALUE,)),
    # A script marks categories in its formula, so C(x) is translated as x.
    Definition("C", (_VALUE,), aliases=("factor", "as.factor"), keywords=("reference",), evaluate=_evaluate_category),
    Definition("each", (_VALUE,)),
    Definition("each_but", (_VALUE,)),
    Definition("columns", (Parameter("pattern", "any"),)),
    Definition("item_subsets", (Parameter("item", is_repeated=True),), keywords=("min_items",)),
    Definition("by", (_VALUE,)),
    Definition("term", (_VALUE,)),
    Definition("arms", (_VALUE,), keywords=("reference",)),
    *(Definition(name, (_NUMBER, Parameter("degree", "count"))) for name in ("poly", "spline")),
    Definition(
        "clip",
        (_NUMBER, Parameter("low"), Parameter("high")),
        kernel=np.clip,
        is_continuous=True,
        templates=Templates(
            "np.minimum(np.maximum({0}, {1}), {2})", "pmin(pmax({0}, {1}), {2})", "clip({0}, {1}, {2})"
        ),
    ),
    Definition(
        "where",
        (Parameter("condition", "condition"), Parameter("if_true", "any"), Parameter("if_false", "any")),
        aliases=("ifelse",),
        allows_equality_arguments=True,
        evaluate=_evaluate_where,
        missing_rule=MissingRule.SELECTED,
        templates=_select_where_templates,
        python_helper=_PYTHON_WHERE,
    ),
    Definition(
        "fill_missing",
        (_VALUE, Parameter("fill_value", "any")),
        evaluate=_evaluate_fill_missing,
        missing_rule=MissingRule.ALL,
        templates=Templates("{0}.fillna({1})", "ifelse(is.na({0}), {1}, {0})", "cond(missing({0}), {1}, {0})"),
    ),
)
FUNCTIONS = {definition.name: definition for definition in _DEFINITIONS}
FUNCTION_ALIASES = {alias: definition.name for definition in _DEFINITIONS for alias in definition.aliases}
