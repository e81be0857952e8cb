"""Options that stand for several, and expand once the data are read, and linear combinations of coefficients."""

from dataclasses import dataclass

from multiverse.core.errors import truncate_text
from multiverse.core.validation import KeyPath, SpecValidationError
from multiverse.expressions.parser import parse_tree
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term, convert_to_arithmetic, convert_to_terms

PAIRWISE = "pairwise"


@dataclass(frozen=True)
class Placeholder:
    """A call of `each`, `each_but`, `arms`, `by` or `item_subsets`, whose arguments are arithmetic."""

    call: Node

    @classmethod
    def from_tree(cls, tree: Node) -> Placeholder:
        """Return the placeholder for a parsed call."""
        return cls(Node(tree.op, tuple(map(convert_to_arithmetic, tree.args)), key_path=tree.key_path))


@dataclass(frozen=True)
class Combination:
    """The sum of the coefficients of `terms`, each times its entry of `weights`."""

    terms: tuple[Term, ...]
    weights: tuple[float, ...]


def read_combination(text: str, key_path: KeyPath) -> Combination:
    """Parse a sum such as `term(a) - 2 * term(b)`."""
    weights = {term: weight for term, weight in _collect_weights(parse_tree(text, key_path)).items() if weight}
    if not weights:
        raise SpecValidationError(f"the terms of '{truncate_text(text)}' cancel. Name different terms.")
    terms = tuple(sorted(weights))
    return Combination(terms, tuple(weights[term] for term in terms))


def _collect_weights(tree: Node) -> dict[Term, float]:
    def scale_weights(node: Node, factor: float) -> dict[Term, float]:
        return {term: weight * factor for term, weight in _collect_weights(node).items()}

    left, right = (*tree.args, tree, tree)[:2]
    if tree.op == "term" and len(terms := convert_to_terms(left)) == 1:
        return {terms[0]: 1.0}
    if tree.op == "neg":
        return scale_weights(left, -1)
    if tree.op in ("+", "-"):
        first, second = _collect_weights(left), scale_weights(right, 1 if tree.op == "+" else -1)
        return {term: first.get(term, 0) + second.get(term, 0) for term in first | second}
    if tree.op == "*" and "number" in (left.op, right.op):
        number, other = (left, right) if left.op == "number" else (right, left)
        return scale_weights(other, float(number.value))
    if tree.op == "/" and right.op == "number" and right.value:
        return scale_weights(left, 1 / float(right.value))
    raise SpecValidationError(
        f"'{truncate_text(tree)}' is not a sum of coefficients times numbers. Write it as term(a) - 2 * term(b), with "
        "one term in each term(...)."
    )
