"""The expression parser, with R's precedence. The grammar cannot refer to executable code."""

import difflib
import math
import re

from multiverse.core.errors import join_names, suggest_name, truncate_text
from multiverse.core.validation import KeyPath, SpecValidationError
from multiverse.expressions.definitions import Definition
from multiverse.expressions.functions import FUNCTION_ALIASES, FUNCTIONS
from multiverse.expressions.syntax_tree import (
    COMPARISONS,
    KEYWORDS,
    MAX_CHARACTERS,
    MAX_DEPTH,
    NAME_PATTERN,
    PRECEDENCE,
    Node,
)

_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<date>\d{{4}}-\d\d-\d\d\b | \d\d?/\d\d?/\d{{4}}\b)
      | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<name>{NAME_PATTERN})
      | (?P<column>`(?:[^`]|``)+`)
      | (?P<string>"(?:[^"]|"")*"|'(?:[^']|'')*')
      | (?P<symbol>\*\*|[=!<>~]=|<>|&&|\|\||%in%|%%|\S)
    )""",
    re.VERBOSE,
)
_OPERATOR_ALIASES = {
    "^": "**", "=": "==", "~=": "!=", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">=", "−": "-", "–": "-", "×": "*",
    "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "~": "not", "%in%": "in", "%%": "%",
}  # fmt: skip
_END = ("end", "")


def parse_tree(text: str, key_path: KeyPath = ()) -> Node:
    """Return the tree of an expression or a term, with `I(...)` still in it."""
    if len(text) > MAX_CHARACTERS:
        raise SpecValidationError(
            f"the expression is over {MAX_CHARACTERS:,} characters long. Write terms as a list.", key_path
        )
    parser = _Parser(text, key_path)
    tree = parser.parse_expression(0, 0)
    if parser.peek_token() != _END:
        raise parser.create_token_error()
    return tree


def _read_token(match: re.Match[str]) -> tuple[str, str]:
    kind = str(match.lastgroup)
    text = match[kind]
    if kind in ("column", "string"):
        return kind, text[1:-1].replace(text[0] * 2, text[0])
    if kind == "name" and text.lower() in KEYWORDS:
        return {"true": ("number", "1"), "false": ("number", "0")}.get(text.lower(), ("symbol", text.lower()))
    # An unquoted date would otherwise be read as arithmetic.
    return ("string", text) if kind == "date" else (kind, _OPERATOR_ALIASES.get(text, text))


def _has_equality(args: list[Node]) -> bool:
    """Return whether an argument after the first looks like a named one."""
    return any(arg.op == "==" and arg.args[0].op == "column" for arg in args[1:])


class _Parser:
    def __init__(self, text: str, key_path: KeyPath) -> None:
        self.text = text
        self.key_path = key_path
        self.tokens = [*map(_read_token, _TOKEN.finditer(text.strip())), _END]
        self.token_index = 0

    def peek_token(self) -> tuple[str, str]:
        return self.tokens[self.token_index]

    def accept_symbol(self, symbol: str) -> bool:
        if self.peek_token() != ("symbol", symbol):
            return False
        self.token_index += 1
        return True

    def create_node(self, op: str, *args: Node, value: str | float = "") -> Node:
        return Node(op, args, value, self.key_path)

    def create_error(self, message: str) -> SpecValidationError:
        return SpecValidationError(f"cannot read '{truncate_text(self.text)}': {message}", self.key_path)

    def create_token_error(self) -> SpecValidationError:
        kind, text = self.peek_token()
        if kind == "end":
            return self.create_error("the expression ends unexpectedly. Complete it, and close every bracket.")
        if text == ",":
            return self.create_error(
                "unexpected comma. Join the terms of one model with +, list alternatives as [a, b], and write "
                "decimals with a point."
            )
        if (kind, text) == ("symbol", "#"):
            return self.create_error(
                "write Stata's a#b as a:b, and a##b as a*b, with C(...) around categorical covariates."
            )
        if text in ("'", '"', "`"):
            return self.create_error(f"the {text} is never closed.")
        return self.create_error(
            f"unexpected '{truncate_text(text, 30)}'. A column name with spaces or symbols goes in backticks, "
            'as in "`hourly wage`"; separate terms with + or write them as a list.'
        )

    def parse_expression(self, min_precedence: int, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise self.create_error(f"it is over {MAX_DEPTH} levels deep. Compute the column in the data.")
        left = self.parse_operand(depth)
        previous_comparand: Node | None = None
        while True:
            kind, op = self.peek_token()
            is_negated = (kind, op) == ("symbol", "not") and self.tokens[self.token_index + 1] == ("symbol", "in")
            op = "in" if is_negated else op
            if kind != "symbol" or op == "not" or PRECEDENCE.get(op, -1) < min_precedence:
                return left
            self.token_index += 2 if is_negated else 1
            if op == "in":
                left = self.create_node("in", left, *self.parse_members(depth))
                left = self.create_node("not", left) if is_negated else left
                continue
            right = self.parse_expression(PRECEDENCE[op] + (op != "**"), depth + 1)
            if op in COMPARISONS and previous_comparand is not None:  # 18 <= age < 65
                left = self.create_node("and", left, self.create_node(op, previous_comparand, right))
            else:
                left = self.create_node(op, left, right)
            previous_comparand = right if op in COMPARISONS else None

    def parse_operand(self, depth: int) -> Node:
        if self.accept_symbol("not"):
            return self.create_node("not", self.parse_expression(PRECEDENCE["not"], depth + 1))
        if self.accept_symbol("+"):
            return self.parse_expression(PRECEDENCE["neg"], depth + 1)
        if self.accept_symbol("-"):
            inner = self.parse_expression(PRECEDENCE["neg"], depth + 1)
            return (
                self.create_node("number", value=0 - float(inner.value))
                if inner.op == "number"
                else self.create_node("neg", inner)
            )
        if self.accept_symbol("("):
            inner = self.parse_expression(0, depth + 1)
            if not self.accept_symbol(")"):
                raise self.create_token_error()
            return inner
        kind, text = self.peek_token()
        if kind in ("symbol", "end"):
            raise self.create_token_error()
        self.token_index += 1
        if kind == "number":
            if not math.isfinite(float(text)):
                raise self.create_error(f"{truncate_text(text, 30)} is too large a number.")
            return self.create_node("number", value=float(text))
        if kind == "name" and self.accept_symbol("("):
            return self.parse_call(text, depth)
        return self.create_node("string" if kind == "string" else "column", value=text)

    def parse_call(self, spelling: str, depth: int) -> Node:
        name = FUNCTION_ALIASES.get(spelling, spelling)
        if name not in FUNCTIONS:
            raise self.create_error(
                f"there is no function '{truncate_text(spelling, 30)}'. {suggest_name(spelling, FUNCTIONS)}"
            )
        definition = FUNCTIONS[name]
        args, keywords = self.parse_call_arguments(definition, depth)
        min_count, max_count = definition.required_count, len(definition.parameters)
        is_unlimited = definition.parameters[-1].is_repeated
        if len(args) < min_count or (len(args) > max_count and not is_unlimited and not _has_equality(args)):
            expected_count = str(max_count) if min_count == max_count else f"{min_count} to {max_count}"
            noun = "arguments" if max_count > 1 else "argument"
            hint = f" For the {name} in each row, use clip() or where()." if name in ("min", "max") else ""
            hint = f" For the {name} in each row, write row_{name}(...)." if name in ("mean", "sum") else hint
            raise self.create_error(f"{spelling}() takes {expected_count} {noun}, not {len(args)}.{hint}")
        is_refused = len(args) > max_count or not definition.allows_equality_arguments
        if _has_equality(args) and is_refused and not is_unlimited:
            names = f" Only {join_names(definition.keywords)} can be named." if definition.keywords else ""
            raise self.create_error(f"{spelling}() takes its arguments in order, without names.{names}")
        if name == "C" and keywords:
            return self.create_node("C", self.create_node("relevel", args[0], keywords["reference"]))
        named = (self.create_node("keyword", keywords[key], value=key) for key in sorted(keywords))
        return self.create_node(name, *args, *named)

    def parse_call_arguments(self, definition: Definition, depth: int) -> tuple[list[Node], dict[str, Node]]:
        args: list[Node] = []
        keywords: dict[str, Node] = {}
        while not self.accept_symbol(")"):
            kind, text = self.peek_token()
            is_named = kind == "name" and bool(args) and self.tokens[self.token_index + 1] == ("symbol", "==")
            if is_named and text in definition.keywords:
                if text in keywords:
                    raise self.create_error(f"{text} is given twice. Remove one.")
                self.token_index += 2
                keywords[text] = self.parse_groups(depth) if text == "by" else self.parse_expression(0, depth + 1)
            elif is_named and difflib.get_close_matches(text, definition.keywords):
                raise self.create_error(
                    f"{definition.name}() has no '{text}'. {suggest_name(text, definition.keywords)}"
                )
            elif definition.parameters[-1].kind == "list" and args:
                values = self.parse_list(depth)
                args.append(self.create_node("list", *values) if values else self.parse_expression(0, depth + 1))
            else:
                args.append(self.parse_expression(0, depth + 1))
            if not self.accept_symbol(",") and self.peek_token() != ("symbol", ")"):
                raise self.create_token_error()
        return args, keywords

    def parse_groups(self, depth: int) -> Node:
        """Parse one variable, or several that are listed or crossed."""
        variables = self.parse_list(depth) if self.peek_token() == ("symbol", "[") else []
        variables = variables or self.parse_expression(0, depth + 1).flatten_operands(":", "+", "*")
        return variables[0] if len(variables) == 1 else self.create_node("list", *sorted(variables, key=str))

    def parse_list(self, depth: int) -> list[Node]:
        if self.peek_token() == ("name", "c"):
            self.token_index += 1
        closing_bracket = "]" if self.accept_symbol("[") else ")" if self.accept_symbol("(") else None
        return self.parse_arguments(closing_bracket, depth) if closing_bracket else []

    def parse_members(self, depth: int) -> list[Node]:
        values = self.parse_list(depth)
        if not values or any(value.op not in ("number", "string") for value in values):
            raise self.create_error('`in` needs a list of numbers or quoted text, as in region in ["north", "east"].')
        return sorted(set(values), key=str)

    def parse_arguments(self, closing_bracket: str, depth: int) -> list[Node]:
        args: list[Node] = []
        while not self.accept_symbol(closing_bracket):
            args.append(self.parse_expression(0, depth + 1))
            if not self.accept_symbol(",") and self.peek_token() != ("symbol", closing_bracket):
                raise self.create_token_error()
        return args
