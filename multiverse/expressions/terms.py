"""Formula terms: what `+`, `:` and `*` mean at the top level of a covariate."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from multiverse.core.errors import truncate_text
from multiverse.core.snippets import format_yaml
from multiverse.core.validation import KeyPath, SpecValidationError
from multiverse.expressions.ambiguity import (
    check_category_syntax,
    check_term_syntax,
    combines_variables,
    refers_to_data,
)
from multiverse.expressions.parser import parse_tree
from multiverse.expressions.recodings import list_basis_functions
from multiverse.expressions.syntax_tree import PRECEDENCE, Node, quote_name

MAX_TERMS = 1_000
MAX_FACTORS = 8
_MISPLACED_USES = {
    **dict.fromkeys(("each", "each_but"), "a whole option of `sample` or of a filter"),
    **dict.fromkeys(("poly", "spline"), "a term among the covariates or instruments, since it is several columns"),
    "item_subsets": "a whole option of `outcome`, `treatment` or one of `variables`",
    "arms": "a whole option of `treatment`",
    **dict.fromkeys(("by", "term"), "part of an option of `effect`"),
}


@dataclass(frozen=True, order=True)
class Term:
    """A product of factors, in canonical order. Terms compare by their text."""

    factors: tuple[Node, ...] = field(compare=False)
    text: str

    @classmethod
    def from_factors(cls, factors: Iterable[Node]) -> Term:
        """Return the product of `factors`. As in R, a repeated factor counts once."""
        ordered = tuple(sorted(set(factors), key=str))
        if len(ordered) > MAX_FACTORS:
            raise SpecValidationError(f"an interaction has over {MAX_FACTORS} factors. For a product, write I(a*b*c).")
        factor_texts = (f"I({node})" if node.op in PRECEDENCE and node.op != "**" else node.text for node in ordered)
        return cls(ordered, ":".join(factor_texts))

    def __str__(self) -> str:
        return self.text

    def map_factors(self, transform: Callable[[Node], Node]) -> Term:
        """Return the term with `transform` applied to each factor."""
        return Term.from_factors(map(transform, self.factors))

    def contains_node(self, target: Node) -> bool:
        """Return whether `target` occurs anywhere in the term."""
        return any(node == target for factor in self.factors for node in factor.iterate_nodes())


def parse_expression(text: str, key_path: KeyPath) -> Node:
    """Parse an expression in which every operator is arithmetic."""
    return convert_to_arithmetic(parse_tree(text, key_path))


def convert_to_arithmetic(tree: Node) -> Node:
    """Return `tree` without `I(...)`, raising on formula syntax."""

    def unwrap_node(node: Node) -> Node:
        if node.op == ":":
            raise SpecValidationError(
                f"'{truncate_text(node)}' is an interaction, which only a whole term can be. Use * to multiply "
                "numbers. Cross categories outside any function, as in C(a):C(b)."
            )
        if node.op in _MISPLACED_USES:
            raise SpecValidationError(f"{node.op}(...) must be {_MISPLACED_USES[node.op]}.")
        return node.args[0] if node.op == "I" else node

    return tree.rewrite_nodes(unwrap_node)


def convert_to_terms(tree: Node) -> tuple[Term, ...]:
    """Return the tree's terms, in the order written."""
    return tuple(dict.fromkeys(_expand_terms(tree)))


def is_interaction(tree: Node) -> bool:
    """Return whether a formula would read the tree as crossing two variables."""
    return combines_variables(tree, "*", ":")


def _expand_terms(tree: Node) -> list[Term]:
    if tree.op == "+":
        return _expand_terms(tree.args[0]) + _expand_terms(tree.args[1])
    if is_interaction(tree):
        left, right = map(convert_to_terms, tree.args)
        if left == right and len(left) == 1:
            raise SpecValidationError(
                f"in a formula '{truncate_text(tree)}' is just {left[0]}. For the square, write {left[0]}**2."
            )
        if len(left) * len(right) > MAX_TERMS:
            raise SpecValidationError(
                f"'{truncate_text(tree)}' expands to over {MAX_TERMS:,} terms. Cross fewer variables."
            )
        crossed = [Term.from_factors(a.factors + b.factors) for a in left for b in right]
        return crossed if tree.op == ":" else [*left, *right, *crossed]
    if tree.op in ("poly", "spline"):
        return [*_expand_terms(Node("I", (node,), key_path=tree.key_path)) for node in list_basis_functions(tree)]
    check_term_syntax(tree)
    if tree.text == "1":
        return []
    if not refers_to_data(tree):
        hint = "Remove it: every model has an intercept." if tree.text in ("0", "-1") else describe_column_syntax(tree)
        raise SpecValidationError(f"the term {truncate_text(tree)} names no column. {hint}")
    return [Term.from_factors([convert_to_arithmetic(tree)])]


def describe_column_syntax(constant: Node) -> str:
    """Return the advice for a `constant` that was written where a column is needed."""
    name = str(constant.value) if constant.op == "string" else constant.text
    return f"For a column of that name, write {format_yaml(quote_name(name))}."


def read_terms(value: Any, key_path: KeyPath, check_syntax: Callable[[Node], None] | None = None) -> tuple[Term, ...]:
    """Read a term, a list of terms, or none, passing each unexpanded tree to `check_syntax`."""
    if isinstance(value, list):
        terms = (
            term for index, item in enumerate(value) for term in read_terms(item, (*key_path, index), check_syntax)
        )
        return tuple(dict.fromkeys(terms))
    if isinstance(value, dict):
        raise SpecValidationError(
            "expected a term or a list of terms. Write an interaction as a:b, with no space.", key_path
        )
    if is_none(value):
        return ()
    tree = parse_tree(value, key_path)
    if check_syntax:
        check_syntax(tree)
    return convert_to_terms(tree)


def read_categories(value: Any, key_path: KeyPath) -> tuple[Term, ...]:
    """Read fixed effects, clusters or groups, which are categories whether or not they say C(...)."""
    terms = read_terms(value, key_path, check_category_syntax)
    return tuple(sorted({term.map_factors(lambda node: node.args[0] if node.op == "C" else node) for term in terms}))


def is_none(value: Any) -> bool:
    """Return whether the option `value` is null or `none`."""
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")
