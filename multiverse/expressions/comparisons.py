"""Comparisons between numbers, labelled numbers, text and dates."""

from typing import NamedTuple

import numpy as np

from multiverse.core.arrays import Floats
from multiverse.core.column_names import normalize_name
from multiverse.core.dataset import Column
from multiverse.core.dates import is_date, parse_dates
from multiverse.core.errors import suggest_name, truncate_text
from multiverse.core.validation import SpecValidationError
from multiverse.expressions.syntax_tree import Node

_UFUNCS: dict[str, np.ufunc] = {
    "==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal,
}  # fmt: skip


class Operand(NamedTuple):
    """An expression with its value."""

    node: Node
    column: Column


def compare_operands(op: str, left: Operand, right: Operand, day_first: bool | None) -> Floats:
    """Return 1 where `left op right` holds, 0 where it does not, and NaN where either operand is missing."""
    if "NA" in (left.node.op, right.node.op):
        raise SpecValidationError("a comparison with NA is never true or false. Write missing(x), or not missing(x).")
    if is_date_comparison(left.column, right.column, op):
        left_values, right_values = convert_to_days(left, day_first), convert_to_days(right, day_first)
        # Against a date constant, times are truncated to dates: `when <= "2020-01-31"` includes that afternoon.
        if any(not np.ndim(side) and side % 1 == 0 for side in (left_values, right_values)):
            left_values, right_values = np.floor(left_values), np.floor(right_values)
    elif "text" not in (left.column.kind, right.column.kind):
        left_values, right_values = left.column.values, right.column.values
    elif op not in ("==", "!="):
        text = left if left.column.kind == "text" else right
        raise SpecValidationError(
            text.column.parse_issue
            or f"{truncate_text(text.node)} is text, which has no order. Use ==, != or in [...]."
        )
    elif not left.node.find_columns() or not right.node.find_columns():
        variable, constant = (right, left) if right.node.find_columns() else (left, right)
        left_values = variable.column.values
        right_values = np.where(np.isin(left_values, find_matching_codes(variable, constant)), left_values, np.inf)
    elif left.column.kind == right.column.kind:
        left_values, right_values = (column.values for column in align_levels(left.column, right.column))
    else:
        parse_issue = left.column.parse_issue or right.column.parse_issue
        raise SpecValidationError(
            parse_issue
            or f"cannot compare {truncate_text(left.node)} ({left.column.kind}) with {truncate_text(right.node)} "
            f"({right.column.kind}). Both operands must be text, or both numbers."
        )
    result = np.asarray(_UFUNCS[op](left_values, right_values), float)
    for values in (left_values, right_values):
        if (is_missing := np.isnan(values)).any():
            np.copyto(result, np.nan, where=is_missing)
    return result


def align_levels(*columns: Column) -> list[Column]:
    """Return the text `columns` recoded so that equal text has equal codes."""
    levels = sorted({*column.labels.values() for column in columns})
    codes = {level: float(code) for code, level in enumerate(levels)}
    labels = {code: level for level, code in codes.items()}
    return [
        Column(_recode_column(column, [codes[level] for level in column.labels.values()]), "text", labels)
        for column in columns
    ]


def _recode_column(column: Column, values: list[float] | Floats) -> Floats:
    return np.asarray(np.append(values, np.nan)[np.nan_to_num(column.values, nan=-1).astype(int)])


def has_dates(column: Column) -> bool:
    """Return whether `column` holds dates or their text."""
    return column.kind == "date" or (column.kind == "text" and any(map(is_date, column.labels.values())))


def is_date_comparison(left: Column, right: Column, op: str) -> bool:
    """Return whether `left op right` compares dates."""
    flags = [has_dates(left), has_dates(right)]
    return "date" in (left.kind, right.kind) or all(flags) or (any(flags) and op not in ("==", "!="))


def convert_to_days(operand: Operand, day_first: bool | None) -> Floats:
    """Return `operand`, which holds dates or their text, in days since 1970."""
    node, column = operand
    if column.kind == "number":
        raise SpecValidationError(
            f'{truncate_text(node)} is a number, where a date is needed. Write dates as "2020-01-31".'
        )
    if column.kind == "date":
        return column.values
    date_labels = {
        code: text for code, text in column.labels.items() if text.upper() not in ("NA", "N/A", "NAT", "NULL")
    }
    name = truncate_text(node) if node.find_columns() else "the condition"
    days_by_code = dict(zip(date_labels, parse_dates(list(date_labels.values()), day_first, name), strict=True))
    return _recode_column(column, [days_by_code.get(code, np.nan) for code in column.labels])


def find_matching_codes(variable: Operand, constant: Operand) -> list[float]:
    """Return the values of `variable` that `constant` denotes."""
    column = variable.column
    if constant.column.kind == "number" and column.parse_issue:
        raise SpecValidationError(column.parse_issue)
    text = normalize_name(constant.column.labels[0] if constant.column.kind == "text" else constant.node)
    if codes := [code for code, label in column.labels.items() if normalize_name(label) == text]:
        return codes
    if codes := [code for code, label in column.aliases.items() if label == text]:
        return codes
    if column.kind == "number" and text.replace(".", "", 1).removeprefix("-").isdecimal():
        return [float(text)]
    if column.kind == "number" and text.lower() in ("true", "false") and column.is_binary:
        return [float(text.lower() == "true")]
    names = [*column.labels.values(), *column.aliases.values()]
    hint = suggest_name(text, names) if names else "It holds numbers."
    raise SpecValidationError(f"{truncate_text(variable.node)} is never '{truncate_text(text)}'. {hint}")
