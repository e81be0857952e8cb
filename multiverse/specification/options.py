"""Parsers for one option of each kind of decision."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from multiverse.core.errors import suggest_name, truncate_text
from multiverse.core.estimator_info import CLUSTER_COVARIANCE_KINDS, ROW_COVARIANCE_KINDS, EstimatorInfo
from multiverse.core.snippets import format_setting, format_yaml
from multiverse.core.validation import KeyPath, SpecValidationError
from multiverse.expressions.ambiguity import combines_variables, refers_to_data
from multiverse.expressions.parser import parse_tree
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import (
    Term,
    convert_to_arithmetic,
    convert_to_terms,
    describe_column_syntax,
    is_interaction,
    is_none,
    parse_expression,
    read_categories,
    read_terms,
)
from multiverse.specification.estimator_options import read_estimator_option
from multiverse.specification.model import AVERAGE, CovarianceOption
from multiverse.specification.placeholders import PAIRWISE, Combination, Placeholder, read_combination

_COVARIANCE_ALIASES = {"hetero": "hc1", "iid": "classical", "nonrobust": "classical"}
_NESTED_LIST_REMEDIES = {"fixed_effects": "Join terms with +.", "condition": "Join conditions with `and`."}
_PLACEHOLDERS = {
    "outcome": ("item_subsets",), "treatment": ("item_subsets", "arms"), "variable": ("item_subsets",),
    "effect": ("by",),
}  # fmt: skip
_PLACEHOLDER_CALL = re.compile(r"(item_subsets|arms|by)\s*\(")
_CROSSING_OPERATORS = ("+", "*", "/", ":", "**")


def read_option(kind: str, raw_value: Any, key_path: KeyPath, estimator_infos: Mapping[str, EstimatorInfo]) -> Any:
    """Parse `raw_value` as one option of a decision of `kind`."""
    if kind == "estimator":
        return read_estimator_option(raw_value, key_path, estimator_infos)
    if kind == "terms":
        return read_terms(raw_value, key_path)
    text = _require_text(kind, raw_value)
    if _PLACEHOLDER_CALL.match(text) and (tree := parse_tree(text, key_path)).op in _PLACEHOLDERS.get(kind, ()):
        return Placeholder.from_tree(tree)
    value = _READERS[kind](text, key_path)
    if kind == "se" and has_format_1_errors(estimator_infos):
        return replace(value, kind=value.spec.conventional.kind)
    return value


def has_format_1_errors(estimator_infos: Mapping[str, EstimatorInfo]) -> bool:
    """Return whether these are the estimators of format 1, under which `robust` is `hc1` and `cluster` is `cr1`."""
    return estimator_infos["ols"].default_covariance_kind == "hc1"


def _require_text(kind: str, raw_value: Any) -> str:
    if isinstance(raw_value, list | dict):
        remedy = _NESTED_LIST_REMEDIES.get(kind, "Make each entry an option of its own.")
        raise SpecValidationError(f"one option is a line of text, not {truncate_text(raw_value, 40)}. {remedy}")
    return "none" if raw_value is None else str(raw_value).strip()


def _read_variable(text: str, key_path: KeyPath) -> Node:
    node = parse_expression(text, key_path)
    if not refers_to_data(node):
        raise SpecValidationError(f"{truncate_text(text)} names no column. {describe_column_syntax(node)}")
    return node


def _read_treatment(text: str, key_path: KeyPath) -> Node:
    tree = parse_tree(text, key_path)
    if is_interaction(tree):
        raise SpecValidationError(
            f"'{truncate_text(text)}' would enter without its main effects. {_describe_product(tree)}"
        )
    if any(combines_variables(node, "+") for node in _find_leading_sums(tree)):
        first_operand, *other_operands = (node for node in tree.flatten_operands("+", "-") if node.find_columns())
        remedy = (
            f"For the effect of {first_operand} given the rest, write {format_setting('treatment', first_operand)} "
            f"and add {format_setting('covariates', other_operands)}."
        )
        if not any(node.op == ":" for node in tree.iterate_nodes()):
            remedy += f" For the sum, write {format_setting('treatment', f'I({tree})')}."
        raise SpecValidationError(
            f"'{truncate_text(text)}' could be several terms or their sum, and a treatment is one. {remedy}"
        )
    return _read_variable(text, key_path)


def _find_leading_sums(tree: Node) -> list[Node]:
    """Return the top-level + and - nodes of `tree`, which a formula would split into terms."""
    return [tree, *_find_leading_sums(tree.args[0])] if tree.op in ("+", "-") else []


def _describe_product(tree: Node) -> str:
    factors = [Term.from_factors([convert_to_arithmetic(node)]) for node in tree.flatten_operands("*", ":")]
    product = "*".join(map(str, factors))
    product_remedy = f"{format_setting('treatment', f'I({product})')} for the product alone."
    if len(set(factors)) < len(factors) or not all(factor.factors[0].find_columns() for factor in factors):
        return f"Write {product_remedy}"
    interaction = f"term({':'.join(map(str, factors))})"
    remedy = (
        f"Write {format_setting('treatment', factors[0])}, {format_setting('covariates', [product])} and "
        f"{format_setting('effect', interaction)}"
    )
    if len(factors) == 2:
        did_setting = format_setting("estimator", {"method": "did", "post": factors[1]})
        remedy += f"; or, if both are 0 or 1, that treatment with {did_setting}"
    return f"{remedy}; or {product_remedy}"


def _read_effect(text: str, key_path: KeyPath) -> Term | Combination | str | None:
    if text.lower() in (AVERAGE, PAIRWISE):
        return text.lower()
    if text.lower() == "coefficient":
        return None
    if re.search(r"\bterm\s*\(", text) and parse_tree(text, key_path).op != "term":
        return read_combination(text, key_path)
    if not (match := re.fullmatch(r"term\s*\((.*)\)", text, re.DOTALL)):
        raise SpecValidationError(
            f"'{truncate_text(text)}' is not an effect. Write coefficient, average, pairwise, by(x), or "
            "term(a:b) for another term's."
        )
    tree = parse_tree(match[1], key_path)
    if combines_variables(tree, "+", "-", "/"):
        remedy = "Give each term a term(...) of its own"
        if not any(node.op == ":" for node in tree.iterate_nodes()):
            remedy += f", or write {format_setting('effect', f'term(I({tree}))')} for the coefficient of that column"
        raise SpecValidationError(
            f"term(...) reports one coefficient, and cannot compute '{truncate_text(tree)}' from several. {remedy}."
        )
    terms = convert_to_terms(tree)
    if len(terms) != 1:
        remedy = f" Write {format_setting('effect', f'term({terms[-1]})')}." if terms else ""
        raise SpecValidationError(f"term(...) takes one term, and '{truncate_text(match[1])}' is {len(terms)}.{remedy}")
    return terms[0]


def _read_condition(text: str, key_path: KeyPath) -> Node | Placeholder | None:
    if text.lower() in ("all", "none"):
        return None
    tree = parse_tree(text, key_path)
    if tree.op not in ("each", "each_but"):
        return _read_variable(text, key_path)
    (argument,) = tree.args
    if combines_variables(argument, *_CROSSING_OPERATORS):
        variables = [node for node in argument.flatten_operands(*_CROSSING_OPERATORS) if node.find_columns()]
        filters = {f"group_{number}": f"{tree.op}({node})" for number, node in enumerate(variables, 1)}
        remedy = f"To cross them, write {format_setting('filters', filters)} in its place."
        if not any(node.op == ":" for node in argument.iterate_nodes()):
            remedy += f" For each value of the result, write `{format_yaml(f'{tree.op}(I({argument}))')}`."
        raise SpecValidationError(
            f"'{truncate_text(text)}' would compute with the codes of several variables. {remedy}"
        )
    return Placeholder.from_tree(tree)


def _read_covariance_option(text: str, key_path: KeyPath) -> CovarianceOption:
    raw_kind, parenthesis, arguments = text.partition("(")
    kind = raw_kind.strip().lower()
    kind = _COVARIANCE_ALIASES.get(kind, kind)
    if kind in ROW_COVARIANCE_KINDS and not parenthesis:
        return CovarianceOption(kind)
    if kind not in CLUSTER_COVARIANCE_KINDS:
        valid_names = [*ROW_COVARIANCE_KINDS, *(f"{name}(...)" for name in CLUSTER_COVARIANCE_KINDS)]
        raise SpecValidationError(f"'{truncate_text(text)}' is not a standard error. {suggest_name(text, valid_names)}")
    clusters = read_categories(arguments[:-1], key_path) if arguments.endswith(")") and arguments[:-1].strip() else ()
    if not 1 <= len(clusters) <= (1 if kind == "cr2" else 2):
        usage = "cr2(state), with one variable" if kind == "cr2" else f"{kind}(state) or {kind}(state + year)"
        raise SpecValidationError(f"'{truncate_text(text)}' must say what to cluster by, as in {usage}.")
    return CovarianceOption(kind, clusters)


def _read_missing_rule(text: str, _: KeyPath) -> bool:
    if text.lower() not in ("per_model", "common"):
        raise SpecValidationError(
            f"'{truncate_text(text)}' is not a rule for missing values. {suggest_name(text, ['per_model', 'common'])}"
        )
    return text.lower() == "common"


_READERS: dict[str, Callable[[str, KeyPath], Any]] = {
    "outcome": _read_variable,
    "treatment": _read_treatment,
    "effect": _read_effect,
    "condition": _read_condition,
    "variable": parse_expression,
    "fixed_effects": read_categories,
    "weights": lambda text, key_path: None if is_none(text) else _read_variable(text, key_path),
    "se": _read_covariance_option,
    "missing": _read_missing_rule,
}
