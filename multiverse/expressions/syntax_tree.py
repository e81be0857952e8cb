"""The expression tree and its canonical text."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from multiverse.core.validation import KeyPath, SpecValidationError

MAX_DEPTH = 100
MAX_CHARACTERS = 10_000

NAME_PATTERN = r"[^\W\d][\w.]*"
KEYWORDS = ("and", "or", "not", "in", "true", "false")

# R's precedence, lowest first.
PRECEDENCE = {
    "or": 1, "and": 2, "not": 3,
    "==": 4, "!=": 4, "<": 4, "<=": 4, ">": 4, ">=": 4, "in": 4,
    "+": 5, "-": 5, "*": 6, "/": 6, "%": 6, ":": 7, "neg": 8, "**": 9,
}  # fmt: skip
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


@dataclass(frozen=True)
class Node:
    """An operator or function with its arguments, or a leaf: `column`, `number`, `string` or `NA`.

    A function's last arguments may be of op `keyword`, whose `value` is the name. A `list` is in square brackets.

    Two nodes are equal when their canonical texts are. Specification ids are made from that text.
    """

    op: str = field(compare=False)
    args: tuple[Node, ...] = field(default=(), compare=False)
    value: str | float = field(default="", compare=False)
    key_path: KeyPath = field(default=(), compare=False)
    text: str = field(init=False)
    depth: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", _format_node(self))
        object.__setattr__(self, "depth", 1 + max((arg.depth for arg in self.args), default=0))
        if self.depth > MAX_DEPTH or len(self.text) > MAX_CHARACTERS:
            raise SpecValidationError(
                f"the expression is over {MAX_DEPTH} levels deep or {MAX_CHARACTERS:,} characters long. "
                "Write terms as a list, or compute the column in the data.",
                self.key_path,
            )

    def __hash__(self) -> int:
        return hash(self.text)

    def __str__(self) -> str:
        return self.text

    @property
    def positional_args(self) -> tuple[Node, ...]:
        """The arguments without a name."""
        return tuple(arg for arg in self.args if arg.op != "keyword")

    @property
    def keyword_args(self) -> tuple[Node, ...]:
        """The arguments with a name."""
        return tuple(arg for arg in self.args if arg.op == "keyword")

    def get_keyword(self, name: str) -> Node | None:
        """Return the value of the argument `name`, if it is given."""
        return next((arg.args[0] for arg in self.keyword_args if arg.value == name), None)

    def iterate_nodes(self) -> Iterator[Node]:
        """Yield this node and its descendants."""
        yield self
        for arg in self.args:
            yield from arg.iterate_nodes()

    def find_columns(self) -> list[Node]:
        """Return the leaves that name a column or a variable."""
        return [self] if self.op == "column" else [*arg.find_columns() for arg in self.args]

    def flatten_operands(self, *ops: str, atom: Node | None = None) -> list[Node]:
        """Return the operands of a chain of `ops`, without splitting `atom`."""
        if self == atom or self.op not in ops:
            return [self]
        return [*arg.flatten_operands(*ops, atom=atom) for arg in self.args]

    def rewrite_nodes(self, transform: Callable[[Node], Node]) -> Node:
        """Return the tree with `transform` applied to each node, from the leaves up."""
        args = tuple(arg.rewrite_nodes(transform) for arg in self.args)
        is_unchanged = all(new is old for new, old in zip(args, self.args, strict=True))
        return transform(self if is_unchanged else Node(self.op, args, self.value, self.key_path))


def quote_name(name: str) -> str:
    """Return the column `name` as an expression, in backticks if necessary."""
    return name if re.fullmatch(NAME_PATTERN, name) and name.lower() not in KEYWORDS else f"`{name.replace('`', '``')}`"


def _format_node(node: Node) -> str:
    if node.op == "column":
        return quote_name(str(node.value))
    if node.op == "number":
        return repr(node.value).removesuffix(".0")
    if node.op == "string":
        return '"' + str(node.value).replace('"', '""') + '"'
    if node.op == "NA":
        return "NA"
    if node.op == "keyword":
        return f"{node.value}={node.args[0]}"
    if node.op == "list":
        return f"[{', '.join(arg.text for arg in node.args)}]"
    if node.op not in PRECEDENCE:
        return f"{node.op}({', '.join(arg.text for arg in node.args)})"
    precedence = PRECEDENCE[node.op]
    if node.op in ("neg", "not"):
        return ("-" if node.op == "neg" else "not ") + _format_operand(node.args[0], precedence)
    left = _format_operand(node.args[0], precedence + (node.op in ("**", "in", *COMPARISONS)))
    if node.op == "in":
        return f"{left} in [{', '.join(arg.text for arg in node.args[1:])}]"
    right = _format_operand(node.args[1], precedence + (node.op != "**"))
    return f"{left}{node.op}{right}" if node.op in ("**", ":") else f"{left} {node.op} {right}"


def _format_operand(node: Node, precedence: int) -> str:
    operand_precedence = (
        PRECEDENCE["neg"] if node.op == "number" and node.text.startswith("-") else PRECEDENCE.get(node.op, 10)
    )
    return f"({node.text})" if operand_precedence < precedence else node.text
