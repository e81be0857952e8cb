"""The names in a spec whose meaning depends on the data's header: `NA`, and the patterns of `columns(...)`."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from itertools import product
from typing import Any

from multiverse.core.errors import suggest_name, truncate_text
from multiverse.core.validation import SpecValidationError
from multiverse.expressions.functions import FUNCTIONS
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import MAX_TERMS, Term
from multiverse.specification.space import Decision, Option, Space

_UNCHANGED_FIELDS = ("settings", "info", "priors")


def has_data_names(space: Space, source_names: Sequence[str]) -> bool:
    """Return whether `resolve_data_names` would change `space`."""
    is_na_constant = "NA" not in [*source_names, *(decision.name for decision in space.decisions)]
    nodes = (*node.iterate_nodes() for node in space.iterate_expressions())
    return any(
        node.op == "columns" or (is_na_constant and node.op == "column" and node.value == "NA") for node in nodes
    )


def resolve_data_names(space: Space, source_names: Sequence[str]) -> Space:
    """Return `space` with each pattern replaced by its columns, and `NA` as missing unless it is a column."""
    resolver = _NameResolver(source_names, [decision.name for decision in space.decisions])
    decisions = tuple(*resolver.split_optional(decision) for decision in space.decisions)
    if len({decision.name for decision in decisions}) < len(decisions):
        raise SpecValidationError(
            "a column that matches columns(...) is listed again. Remove that entry, or narrow the pattern.",
            ("covariates", "optional"),
        )
    resolved = resolver.rewrite_value(replace(space, decisions=decisions))
    assert isinstance(resolved, Space)
    return resolved


class _NameResolver:
    def __init__(self, source_names: Sequence[str], decision_names: Sequence[str]) -> None:
        self.source_names = source_names
        self.is_na_constant = "NA" not in [*source_names, *decision_names]

    def split_optional(self, decision: Decision) -> Iterator[Decision]:
        """Yield a decision for each column of an unnamed optional entry that is only a pattern."""
        terms = decision.options[-1].add if decision.kind == "optional" else ()
        is_unnamed = decision.name.startswith("with_columns(")
        if not (is_unnamed and len(terms) == 1 and [factor.op for factor in terms[0].factors] == ["columns"]):
            yield decision
            return
        for column in self.match_pattern(terms[0].factors[0]):
            included = Option("True", decision.key_path, add=(Term.from_factors([column]),))
            yield replace(decision, name=f"with_{column}", options=(decision.options[0], included))

    def match_pattern(self, call: Node) -> list[Node]:
        (pattern,) = call.args
        if pattern.op != "string":
            raise SpecValidationError('columns() takes a pattern in quotes, as in columns("trend_*").', call.key_path)
        # Only * and ? are special, since names often hold brackets.
        expression = re.compile(fnmatch.translate(str(pattern.value).replace("[", "[[]")))
        if not (names := [name for name in dict.fromkeys(self.source_names) if expression.match(name)]):
            hint = suggest_name(str(pattern.value).strip("*"), self.source_names)
            raise SpecValidationError(f"no column matches {truncate_text(pattern)}. {hint}", call.key_path)
        return [Node("column", value=name, key_path=call.key_path) for name in names]

    def rewrite_value(self, value: Any) -> Any:
        """Return `value`, a part of a space, with its expressions resolved."""
        if isinstance(value, Node):
            return self.rewrite_node(value)
        if isinstance(value, Term):
            return value.map_factors(self.rewrite_node)
        if isinstance(value, tuple):
            return tuple(
                *(self.expand_term(item) if isinstance(item, Term) else [self.rewrite_value(item)]) for item in value
            )
        if isinstance(value, dict):
            return {key: self.rewrite_value(item) for key, item in value.items()}
        if is_dataclass(value) and not isinstance(value, type):
            names = (
                field.name
                for field in fields(value)
                if field.name not in _UNCHANGED_FIELDS or isinstance(getattr(value, field.name), tuple)
            )
            return replace(value, **{name: self.rewrite_value(getattr(value, name)) for name in names})
        return value

    def expand_term(self, term: Term) -> list[Term]:
        choices = [self.expand_factor(factor) for factor in term.factors]
        terms = []
        for factors in product(*choices):
            terms.append(Term.from_factors(factors))
            if len(terms) > MAX_TERMS:
                raise SpecValidationError(
                    f"{truncate_text(term)} expands to over {MAX_TERMS:,} terms. Narrow the pattern.",
                    factors[0].key_path,
                )
        return terms

    def expand_factor(self, factor: Node) -> list[Node]:
        if factor.op == "C" and factor.args[0].op == "columns":
            return [Node("C", (column,), key_path=factor.key_path) for column in self.match_pattern(factor.args[0])]
        return self.match_pattern(factor) if factor.op == "columns" else [self.rewrite_node(factor)]

    def rewrite_node(self, node: Node) -> Node:
        if node.op == "column":
            return Node("NA", key_path=node.key_path) if self.is_na_constant and node.value == "NA" else node
        if node.op == "columns":
            raise SpecValidationError(
                f"{truncate_text(node)} is several columns. Use it as terms, or within row_mean(), row_sum() or "
                "item_subsets().",
                node.key_path,
            )
        is_variadic = node.op in FUNCTIONS and FUNCTIONS[node.op].parameters[-1].is_repeated
        args = (
            self.match_pattern(arg) if is_variadic and arg.op == "columns" else [self.rewrite_node(arg)]
            for arg in node.args
        )
        return Node(node.op, tuple(*each for each in args), node.value, node.key_path)
