"""Checks for operators that are arithmetic here but formula syntax in R, lme4, fixest or Stata."""

from multiverse.core.errors import truncate_text
from multiverse.core.validation import SpecValidationError
from multiverse.expressions.syntax_tree import COMPARISONS, Node

_CONDITION_OPERATORS = (*COMPARISONS, "in", "and", "or", "not", "missing")


def refers_to_data(tree: Node) -> bool:
    """Return whether `tree` names a column, directly or by a pattern."""
    return any(node.op in ("column", "columns") for node in tree.iterate_nodes())


def combines_variables(tree: Node, *operators: str) -> bool:
    """Return whether `tree` applies one of `operators` to operands that all name a column."""
    return tree.op in operators and all(map(refers_to_data, tree.args))


def check_term_syntax(tree: Node) -> None:
    """Raise if a formula would read the term `tree` as several terms."""
    if tree.op == "-" and (tree.args[0].op == "+" or combines_variables(tree.args[0], "*", ":")):
        raise SpecValidationError(
            f"'{truncate_text(tree)}' is ambiguous, as formulas use - to remove a term. "
            "List only the terms you want, and write arithmetic as I(a - b). Every model has an intercept."
        )
    if tree.op == "-" and all(map(_is_variable, tree.args)):
        raise SpecValidationError(
            f"'{truncate_text(tree)}' is ambiguous: - removes a term in R, and is a range of columns in Stata. "
            f"List each term, or write `I({tree})` for the difference."
        )
    if tree.op == "/" and all(map(_is_variable, operands := tree.flatten_operands("/"))):
        outer, *inner = (_strip_category(operand) for operand in operands)
        nested = " + ".join(":".join(map(str, [f"C({outer})", *operands[1:end]])) for end in range(1, len(inner) + 2))
        raise SpecValidationError(
            f"'{truncate_text(tree)}' is ambiguous, as formulas use / for nesting. Write `{nested}` for terms within "
            f"each {outer}, or `I({'/'.join(map(str, [outer, *inner]))})` for the ratio."
        )
    if tree.op == "**" and tree.args[1].op == "number":
        summands = tree.args[0].flatten_operands("+")
        if len(summands) > 1 and all(summand.find_columns() for summand in summands):
            raise SpecValidationError(
                f"'{truncate_text(tree)}' is ambiguous, as formulas use ^ to cross terms. Write "
                f"`({tree.args[0]})*({tree.args[0]})` for all pairs, or `I({tree})` for the power of the sum."
            )


def check_category_syntax(tree: Node) -> None:
    """Raise if `tree`, which defines groups of rows, would compute with the groups' codes outside I(...)."""
    if tree.op == "+" or combines_variables(tree, "*", ":"):
        for arg in tree.args:
            check_category_syntax(arg)
    elif combines_variables(tree, "/"):
        levels = [_strip_category(operand) for operand in tree.flatten_operands("/")]
        names = [*map(str, levels)]
        quotient = (
            "" if any(level.op == ":" for level in levels) else f" For the quotient, write `I({'/'.join(names)})`."
        )
        raise SpecValidationError(
            f"'{truncate_text(tree)}' reads as nested groups, which are not supported. Write `{names[0]}` for the "
            f"outer groups, or `{':'.join(names)}` for the inner ones.{quotient}"
        )
    elif combines_variables(tree, "**"):
        raise SpecValidationError(
            f"'{truncate_text(tree)}' is a power. "
            f"Write crossed categories as `{':'.join(map(str, tree.flatten_operands('**')))}`."
        )
    elif tree.op == "**" and combines_variables(tree.args[0], "+"):
        check_term_syntax(tree)
    elif combines_variables(tree, "-") and tree.args[0].op not in ("+", "*", ":"):
        raise SpecValidationError(
            f"'{truncate_text(tree)}' is ambiguous: - removes a term in R, and is a range of columns in Stata. "
            f"Name each variable, or write `I({tree})` for a group for each value of the difference."
        )
    elif tree.op in ("not", "or", "and") and not any(arg.op in _CONDITION_OPERATORS for arg in tree.args):
        raise SpecValidationError(_describe_logical_operator(tree))


def _describe_logical_operator(tree: Node) -> str:
    first, last = tree.args[0], tree.args[-1]
    if tree.op == "not":
        return f"a leading ~ or ! negates {truncate_text(first)}. Write `{first}` alone."
    if tree.op == "and":
        return (
            f"& is a logical operator here. Write `{first}:{last}` for crossed categories, or `I({tree})` for the "
            "condition."
        )
    condition = f" For the condition, write `I({tree})`." if first.find_columns() else ""
    return (
        f"| is a logical operator here. Write the grouping variable alone, as `{last}`; a mixed model's slopes go "
        f"under `random_slopes`.{condition}"
    )


def _strip_category(node: Node) -> Node:
    return node.args[0] if node.op == "C" else node


def _is_variable(node: Node) -> bool:
    return _strip_category(node).op == "column"
