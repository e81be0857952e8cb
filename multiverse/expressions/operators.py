"""The definitions of the arithmetic, logical and comparison operators. NaN is missing."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from multiverse.core.arrays import Floats
from multiverse.core.dataset import Column
from multiverse.expressions.comparisons import Operand, compare_operands
from multiverse.expressions.definitions import Definition, EvaluationContext, MissingRule, Parameter, Templates
from multiverse.expressions.syntax_tree import COMPARISONS, Node

_NUMBERS = (Parameter("left"), Parameter("right"))
_CONDITIONS = (Parameter("left", "condition"), Parameter("right", "condition"))
_VALUES = (Parameter("left", "any"), Parameter("right", "any"))


def _define_arithmetic(symbol: str, kernel: Callable[..., Any], *, is_linear: bool = False) -> Definition:
    template = f"({{0}} {symbol} {{1}})"
    templates = Templates(template, template, template)
    return Definition(symbol, _NUMBERS, kernel=kernel, is_continuous=True, is_linear=is_linear, templates=templates)


def _compute_power(base: Floats, exponent: Floats) -> Any:
    return np.power(base, exponent) + base * 0 + exponent * 0  # NaN**0 and 1**NaN would be 1.


def _select_power_templates(call: Node, _result: Column) -> Templates:
    exponent = call.args[1]
    if exponent.op == "number" and exponent.value != 0:
        return Templates("({0} ** {1})", "({0}^{1})", "({0}^{1})")
    # A missing value to the power 0 is 1 in pandas and R, and so is 1 to a missing power.
    return Templates("({0} ** {1} + 0 * {0} * {1})", "({0}^{1} + 0 * {0} * {1})", "({0}^{1})")


def _evaluate_connective(context: EvaluationContext, call: Node, dominant: float) -> Column:
    """Apply three-valued logic: an operand equal to `dominant` determines the result even if the other is missing."""
    left, right = map(context.evaluate_condition, call.args)
    return Column(np.where((left == dominant) | (right == dominant), dominant, left * 0 + right * 0 + (1 - dominant)))


def _define_connective(name: str, symbol: str, dominant: int) -> Definition:
    template = f"({{0}} {symbol} {{1}})"
    stata_template = f"cond({{0}} == {dominant} | {{1}} == {dominant}, {dominant}, {{0}} * {{1}})"
    return Definition(
        name,
        _CONDITIONS,
        evaluate=partial(_evaluate_connective, dominant=float(dominant)),
        missing_rule=MissingRule.UNDETERMINED,
        returns_boolean=True,
        templates=Templates(template, template, stata_template),
    )


def _evaluate_not(context: EvaluationContext, call: Node) -> Column:
    return Column(np.asarray(1 - context.evaluate_condition(call.args[0])))


def _evaluate_comparison(context: EvaluationContext, call: Node) -> Column:
    left, *right_operands = (Operand(arg, context.evaluate_in_decimals(arg)) for arg in call.args)
    symbol = "==" if call.op == "in" else call.op
    results = (compare_operands(symbol, left, right, context.day_first) for right in right_operands)
    return Column(np.asarray(reduce(np.maximum, results)))


def _define_comparison(symbol: str) -> Definition:
    comparison = f"{{0}} {symbol} {{1}}"
    templates = Templates(
        f"({comparison})", f"({comparison})", f"cond(missing({{0}}) | missing({{1}}), ., {comparison})"
    )
    return Definition(symbol, _VALUES, evaluate=_evaluate_comparison, returns_boolean=True, templates=templates)


_DEFINITIONS = (
    _define_arithmetic("+", np.add, is_linear=True),
    _define_arithmetic("-", np.subtract, is_linear=True),
    _define_arithmetic("*", np.multiply),
    _define_arithmetic("/", np.divide),
    Definition("**", _NUMBERS, kernel=_compute_power, is_continuous=True, templates=_select_power_templates),
    Definition(
        "%",
        _NUMBERS,
        kernel=np.mod,
        templates=Templates("({0} % {1})", "({0} %% {1})", "cond({1} > 0, mod({0}, {1}), -mod(-{0}, -{1}))"),
    ),
    Definition(
        "neg",
        (Parameter("x"),),
        kernel=np.negative,
        is_continuous=True,
        is_linear=True,
        templates=Templates("(-{0})", "(-{0})", "(-{0})"),
    ),
    _define_connective("and", "&", dominant=0),
    _define_connective("or", "|", dominant=1),
    Definition(
        "not",
        (Parameter("x", "condition"),),
        evaluate=_evaluate_not,
        returns_boolean=True,
        templates=Templates("(~{0})", "(!{0})", "(1 - {0})"),
    ),
    *map(_define_comparison, COMPARISONS),
    *(Definition(name, ()) for name in ("keyword", "list")),
    # `in` has an argument for each member, and is translated as a disjunction of equalities.
    Definition("in", _VALUES, evaluate=_evaluate_comparison, returns_boolean=True),
)
OPERATORS = {definition.name: definition for definition in _DEFINITIONS}
