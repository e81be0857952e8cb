"""Functions that build a variable from others: scores over items, categories, splines and parts of dates."""

from functools import partial, reduce
from itertools import pairwise

import numpy as np

from multiverse.core.dataset import Column
from multiverse.core.errors import truncate_text
from multiverse.core.validation import SpecValidationError
from multiverse.expressions.comparisons import Operand, convert_to_days, find_matching_codes, has_dates
from multiverse.expressions.definitions import Definition, EvaluationContext, Parameter, Templates
from multiverse.expressions.summaries import read_count
from multiverse.expressions.syntax_tree import Node

MAX_DEGREE = 12
"""Of a polynomial, and the degrees of freedom of a spline."""
_NUMBER, _ITEM = Parameter("x"), Parameter("item", is_repeated=True)


def list_mean_items(node: Node) -> tuple[Node, ...]:
    """Return the items of `node` if it is a `row_mean` that needs them all, and so is linear in them."""
    return node.args if node.op == "row_mean" and node.args[-1].op != "keyword" else ()


def _evaluate_score(context: EvaluationContext, call: Node) -> Column:
    items = [context.evaluate_numbers(item) for item in call.positional_args]
    if not (minimum := call.get_keyword("min_answered")):
        return Column(np.asarray(sum(items) / (len(items) if call.op == "row_mean" else 1)))
    counts = sum(~np.isnan(item) for item in items)
    scores = sum(map(np.nan_to_num, items)) / (counts if call.op == "row_mean" else 1)
    return Column(np.where(np.asarray(counts) >= read_count(call, minimum, 1, len(items)), scores, np.nan))


def _add_nodes(nodes: tuple[Node, ...]) -> Node:
    """Return the sum as a balanced tree, which stays within the limit on depth."""
    half = (len(nodes) + 1) // 2
    return nodes[0] if len(nodes) == 1 else Node("+", (_add_nodes(nodes[:half]), _add_nodes(nodes[half:])))


def _expand_score(call: Node) -> Node:
    items = call.positional_args
    count = Node("number", value=float(len(items)))
    if not (minimum := call.get_keyword("min_answered")):
        return _add_nodes(items) if call.op == "row_sum" else Node("/", (_add_nodes(items), count))
    total = _add_nodes(tuple(Node("fill_missing", (item, Node("number", value=0.0))) for item in items))
    count = Node("-", (count, _add_nodes(tuple(Node("missing", (item,)) for item in items))))
    score = total if call.op == "row_sum" else Node("/", (total, count))
    return Node("where", (Node(">=", (count, minimum)), score, Node("NA")))


def _evaluate_cut(context: EvaluationContext, call: Node) -> Column:
    x, breaks = call.args
    points = [float(point.value) for point in breaks.args if point.op == "number"] if breaks.op == "list" else []
    if not points or len(points) < len(breaks.args) or any(low >= high for low, high in pairwise(points)):
        raise SpecValidationError("cut() needs a list of increasing numbers, as in cut(age, [18, 30, 65]).")
    context.evaluate_numbers(x)
    values, texts = context.evaluate_in_decimals(x).values, list(map(str, breaks.args))
    labels = [f"<= {texts[0]}", *(f"({low}, {high}]" for low, high in pairwise(texts)), f"> {texts[-1]}"]
    codes = 1 + np.searchsorted(points, values) + 0 * values
    return Column(codes, labels={float(code): label for code, label in enumerate(labels, 1)}, is_factor=True)


def _evaluate_relevel(context: EvaluationContext, call: Node) -> Column:
    """Return the categories numbered from 1, with the reference as 0."""
    variable, reference = (Operand(arg, context.evaluate_column(arg)) for arg in call.args)
    if reference.node.op not in ("string", "number"):
        raise SpecValidationError(f'the reference must be a value, as in reference="{reference.node}".')
    codes, levels = variable.column.levels
    is_reference = np.isin(levels, find_matching_codes(variable, reference))
    if not is_reference.any():
        raise SpecValidationError(f"{truncate_text(variable.node)} is never {reference.node}. Name one of its values.")
    new_levels = np.where(is_reference, 0.0, np.arange(1, len(levels) + 1))
    labels = {
        float(new): variable.column.labels.get(old, f"{old:.15g}") for new, old in zip(new_levels, levels, strict=True)
    }
    return Column(np.append(new_levels, np.nan)[codes], labels=labels, is_factor=True)


def compute_date_arithmetic(context: EvaluationContext, call: Node) -> Column | None:
    """Return a date plus or minus days, or the days between two dates; or None if `call` is neither."""
    operands = [Operand(arg, context.evaluate_column(arg)) for arg in call.args]
    kinds = ["date" if has_dates(operand.column) else operand.column.kind for operand in operands]
    if kinds not in (["date", "number"], ["number", "date"] if call.op == "+" else ["date", "date"]):
        return None
    first, second = (
        convert_to_days(operand, context.day_first) if kind == "date" else operand.column.values
        for operand, kind in zip(operands, kinds, strict=True)
    )
    return Column(
        np.asarray(first + second if call.op == "+" else first - second), "date" if "number" in kinds else "number"
    )


def _evaluate_days(context: EvaluationContext, call: Node) -> Column:
    (difference,) = call.args
    if difference.op != "-":
        raise SpecValidationError("days() takes one date less another, as in days(end - start).")
    end, start = (
        convert_to_days(Operand(arg, context.evaluate_column(arg)), context.day_first) for arg in difference.args
    )
    return Column(np.asarray(end - start))


def _evaluate_date_part(context: EvaluationContext, call: Node) -> Column:
    days = convert_to_days(Operand(call.args[0], context.evaluate_column(call.args[0])), context.day_first)
    months = np.floor(np.nan_to_num(days)).astype("datetime64[D]").astype("datetime64[M]").astype(int)
    return Column(np.asarray((1970 + months // 12 if call.op == "year" else 1 + months % 12) + 0 * days))


def list_basis_functions(call: Node) -> list[Node]:
    """Return the columns of `poly(x, degree)` or `spline(x, df)`, of which the first is x."""
    x, degree = call.args[0], read_count(call, call.args[1], 1, MAX_DEGREE)
    numbers = [Node("number", value=float(number)) for number in range(2, degree + 1)]
    if call.op == "poly":
        return [x, *(Node("**", (x, number), key_path=call.key_path) for number in numbers)]
    return [x, *(Node("spline_term", (*call.args, number), key_path=call.key_path) for number in numbers)]


def _expand_spline_term(call: Node) -> Node:
    """Return a truncated cubic that is linear beyond the outer knots. The knots are at quantiles, as in R's `ns`."""
    df = read_count(call, call.args[1], 2, MAX_DEGREE)
    x, index = call.args[0], read_count(call, call.args[2], 2, df) - 2
    first, knot, penultimate, last = (
        Node("quantile", (x, Node("number", value=position / df))) for position in (0, index, df - 1, df)
    )

    def subtract(left: Node, right: Node) -> Node:
        return Node("-", (left, right))

    def build_cube(start: Node) -> Node:
        distance = Node("/", (subtract(x, start), subtract(last, first)))
        # Twice the positive part.
        return Node("**", (Node("+", (distance, Node("abs", (distance,)))), Node("number", value=3.0)))

    pairs = ((knot, penultimate), (penultimate, knot))
    return reduce(
        subtract, (Node("*", (subtract(build_cube(a), build_cube(last)), subtract(last, b))) for a, b in pairs)
    )


_define_score = partial(
    Definition,
    parameters=(_ITEM,),
    keywords=("min_answered",),
    evaluate=_evaluate_score,
    expand=_expand_score,
    is_continuous=True,
    is_linear=True,
)
RECODING_DEFINITIONS = (
    _define_score("row_mean"),
    _define_score("row_sum"),
    Definition("floor", (_NUMBER,), kernel=np.floor, templates=Templates("np.floor({0})", "floor({0})", "floor({0})")),
    Definition(
        "round",
        (_NUMBER, Parameter("digits", "count", is_required=False)),
        evaluate=lambda context, call: Column(
            np.round(
                context.evaluate_numbers(call.args[0]), read_count(call, call.args[1], -15, 15) if call.args[1:] else 0
            )
        ),
    ),
    Definition("cut", (_NUMBER, Parameter("breaks", "list")), evaluate=_evaluate_cut),
    Definition("relevel", (Parameter("x", "any"), Parameter("reference", "any")), evaluate=_evaluate_relevel),
    Definition("days", (Parameter("difference", "any"),), evaluate=_evaluate_days),
    *(Definition(name, (Parameter("date", "any"),), evaluate=_evaluate_date_part) for name in ("year", "month")),
    Definition(
        "spline_term",
        (_NUMBER, Parameter("df", "count"), Parameter("index", "count")),
        expand=_expand_spline_term,
        is_continuous=True,
    ),
)
