"""Functions of a column's observed values, overall or within groups: summaries, ranks and quantile groups."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from multiverse.core.arrays import Floats, Ints, factorize_columns
from multiverse.core.dataset import Column
from multiverse.core.errors import truncate_text
from multiverse.core.validation import SpecValidationError
from multiverse.expressions.definitions import Definition, EvaluationContext, MissingRule, Parameter, Templates
from multiverse.expressions.syntax_tree import Node

GROUP_KEYWORDS = ("among", "by")
MAX_QUANTILE_GROUPS = 100
_NORMAL_MAD_FACTOR = 1.4826
_DEFAULT_TAIL_PROBABILITY = 0.01
_NUMBER = Parameter("x")


def _drop_missing(x: Floats) -> Floats:
    """Return the observed values of `x`, or one NaN if there are none."""
    observed = x[~np.isnan(x)]
    return observed if observed.size else np.array([np.nan])


def compute_standard_deviation(x: Floats) -> Any:
    """Return the sample standard deviation of the observed values of `x`."""
    observed = _drop_missing(x)
    return observed.std(ddof=1) if observed.size > 1 else np.float64(np.nan)


def _check_probability(probability: Floats) -> float:
    if np.ndim(probability) or not 0 <= probability <= 1:
        received = "a column" if np.ndim(probability) else f"{probability:g}"
        raise SpecValidationError(
            f"a quantile's probability must be a number from 0 to 1, such as 0.99; got {received}."
        )
    return float(probability)


def _compute_mad(x: Floats) -> Any:
    observed = _drop_missing(x)
    return _NORMAL_MAD_FACTOR * np.median(np.abs(observed - np.median(observed)))


def _find_groups(context: EvaluationContext, call: Node) -> Ints | None:
    """Return each row's group under the `by` of `call`, or -1 where that is missing."""
    if not (by := call.get_keyword("by")):
        return None
    variables = by.args if by.op == "list" else (by,)
    if not all(variable.find_columns() for variable in variables):
        raise SpecValidationError(f"by={truncate_text(by)} names no column. Write the column without quotes.")
    levels = np.array([context.evaluate_column(variable).levels[0] for variable in variables])
    return np.where((levels < 0).any(axis=0), -1, factorize_columns(levels)[1])


def _select_values(context: EvaluationContext, call: Node, values: Floats) -> Floats:
    """Return `values`, missing in the rows that do not meet the `among` of `call`."""
    among = call.get_keyword("among")
    return values if among is None else np.where(context.evaluate_condition(among) == 1, values, np.nan)


def _evaluate_summary(
    summarize: Callable[..., Any], transform: Callable[..., Any], context: EvaluationContext, call: Node
) -> Column:
    """Apply `summarize` to an array, or `transform` to pandas' groups of it."""
    x, *others = call.positional_args
    values = context.evaluate_column(x).values if call.op == "count" else context.evaluate_numbers(x)
    values = _select_values(context, call, values)
    probabilities = [_check_probability(context.evaluate_numbers(other)) for other in others]
    if (groups := _find_groups(context, call)) is None:
        return Column(np.asarray(summarize(np.atleast_1d(values), *probabilities), float))
    by_group = transform(pd.Series(np.broadcast_to(values, groups.shape)).groupby(groups), *probabilities)
    return Column(np.where(groups < 0, np.nan, by_group.to_numpy(float)))


def _define_summary(
    name: str,
    summarize: Callable[..., Any],
    templates: Templates,
    transform: Callable[..., Any] | None = None,
    parameters: tuple[Parameter, ...] = (_NUMBER,),
) -> Definition:
    """Define a function that aggregates the observed values. Within groups it is by default pandas' of that `name`."""
    transform = transform or (lambda groups, *arguments: groups.transform(name, *arguments))
    return Definition(
        name,
        parameters,
        keywords=GROUP_KEYWORDS,
        evaluate=partial(_evaluate_summary, summarize, transform),
        missing_rule=MissingRule.NEVER,
        is_summary=True,
        templates=templates,
    )


def _transform_mad(groups: Any) -> Any:
    distances = (groups.obj - groups.transform("median")).abs()
    return _NORMAL_MAD_FACTOR * distances.groupby(groups.ngroup()).transform("median")


def _summarize_like(call: Node, name: str, *arguments: Node) -> Node:
    """Return the summary `name` of the first argument of `call`, over the same rows and groups."""
    return Node(name, (call.args[0], *arguments, *call.keyword_args), key_path=call.key_path)


def _expand_center(call: Node) -> Node:
    return Node("-", (call.args[0], _summarize_like(call, "mean")))


def _expand_zscore(call: Node) -> Node:
    return Node("/", (_expand_center(call), _summarize_like(call, "sd")))


def _list_tail_probabilities(call: Node) -> tuple[Node, Node]:
    _, *given = call.positional_args
    low = given[0] if given else Node("number", value=_DEFAULT_TAIL_PROBABILITY)
    return low, given[1] if len(given) > 1 else Node("-", (Node("number", value=1.0), low))


def _expand_winsorize(call: Node) -> Node:
    bounds = (_summarize_like(call, "quantile", probability) for probability in _list_tail_probabilities(call))
    return Node("clip", (call.args[0], *bounds))


def _evaluate_winsorize(context: EvaluationContext, call: Node) -> Column:
    low, high = (_check_probability(context.evaluate_numbers(node)) for node in _list_tail_probabilities(call))
    if low >= high:
        raise SpecValidationError(
            f"winsorize() needs low < high; got low={low:g}, high={high:g}. Give the proportion to clip in each tail, "
            "as in winsorize(x, 0.01), or both probabilities, as in winsorize(x, 0.01, 0.99)."
        )
    return context.evaluate_column(_expand_winsorize(call))


def _evaluate_rank(context: EvaluationContext, call: Node) -> Column:
    values = pd.Series(np.atleast_1d(_select_values(context, call, context.evaluate_numbers(call.args[0]))))
    if (groups := _find_groups(context, call)) is None:
        return Column(values.rank().to_numpy(float))
    return Column(np.where(groups < 0, np.nan, values.groupby(groups).rank().to_numpy(float)))


def read_count(call: Node, argument: Node, low: int, high: int) -> int:
    """Return the value of `argument`, raising unless it is a whole number from `low` to `high`."""
    if argument.op != "number" or argument.value not in range(low, high + 1):
        raise SpecValidationError(
            f"{call.op}() needs a whole number from {low} to {high}; got {truncate_text(argument)}.", call.key_path
        )
    return int(argument.value)


def _evaluate_ntile(context: EvaluationContext, call: Node) -> Column:
    count, values = read_count(call, call.args[1], 2, MAX_QUANTILE_GROUPS), context.evaluate_numbers(call.args[0])
    groups = 1 + 0 * values
    for index in range(1, count):
        quantile = context.evaluate_numbers(_summarize_like(call, "quantile", Node("number", value=index / count)))
        # A quantile that falls on a value may differ from it by the rounding of index / count.
        groups = groups + (values > quantile + 1e-12 * np.abs(quantile)) + 0 * quantile
    return replace(Column(np.asarray(groups)), is_factor=True)


def _define_centering(name: str, expand: Callable[[Node], Node]) -> Definition:
    return Definition(name, (_NUMBER,), keywords=GROUP_KEYWORDS, expand=expand, is_continuous=True, is_linear=True)


SUMMARY_DEFINITIONS = (
    _define_summary("mean", lambda x: _drop_missing(x).mean(), Templates("{0}.mean()", "mean({0}, na.rm = TRUE)")),
    _define_summary(
        "sd",
        compute_standard_deviation,
        Templates("{0}.std()", "sd({0}, na.rm = TRUE)"),
        lambda groups: groups.transform("std"),
    ),
    _define_summary(
        "quantile",
        lambda x, probability: np.quantile(_drop_missing(x), probability),
        Templates("{0}.quantile({1})", "quantile({0}, {1}, na.rm = TRUE, names = FALSE)"),
        parameters=(_NUMBER, Parameter("probability", "probability")),
    ),
    _define_summary(
        "median", lambda x: np.median(_drop_missing(x)), Templates("{0}.median()", "median({0}, na.rm = TRUE)")
    ),
    _define_summary(
        "mad",
        _compute_mad,
        Templates(f"({_NORMAL_MAD_FACTOR} * ({{0}} - {{0}}.median()).abs().median())", "mad({0}, na.rm = TRUE)"),
        _transform_mad,
    ),
    _define_summary(
        "iqr",
        lambda x: np.ptp(np.quantile(_drop_missing(x), [0.25, 0.75])),
        Templates("({0}.quantile(0.75) - {0}.quantile(0.25))", "IQR({0}, na.rm = TRUE)"),
        lambda groups: groups.transform("quantile", 0.75) - groups.transform("quantile", 0.25),
    ),
    _define_summary(
        "sum",
        lambda x: _drop_missing(x).sum(),
        Templates("{0}.sum()", "sum({0}, na.rm = TRUE)"),
        lambda groups: groups.transform("sum", min_count=1),
    ),
    _define_summary(
        "count",
        lambda x: np.count_nonzero(~np.isnan(x)),
        Templates("{0}.count()", "sum(!is.na({0}))"),
        parameters=(Parameter("x", "any"),),
    ),
    _define_summary("min", lambda x: _drop_missing(x).min(), Templates("{0}.min()", "min({0}, na.rm = TRUE)")),
    _define_summary("max", lambda x: _drop_missing(x).max(), Templates("{0}.max()", "max({0}, na.rm = TRUE)")),
    _define_centering("center", _expand_center),
    _define_centering("zscore", _expand_zscore),
    Definition(
        "winsorize",
        (
            _NUMBER,
            Parameter("low", "probability", is_required=False),
            Parameter("high", "probability", is_required=False),
        ),
        keywords=GROUP_KEYWORDS,
        evaluate=_evaluate_winsorize,
        expand=_expand_winsorize,
        is_continuous=True,
    ),
    Definition("rank", (_NUMBER,), keywords=GROUP_KEYWORDS, evaluate=_evaluate_rank),
    Definition("ntile", (_NUMBER, Parameter("groups", "count")), keywords=GROUP_KEYWORDS, evaluate=_evaluate_ntile),
)
