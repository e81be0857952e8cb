"""The translation of expressions to Python, R and Stata, with the evaluator's handling of missing values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from multiverse.codegen.precomputed import is_precomputed, needs_rounding, round_inputs, strip_category
from multiverse.design.evaluation import Evaluator
from multiverse.expressions.comparisons import Operand, find_matching_codes
from multiverse.expressions.definitions import Templates
from multiverse.expressions.functions import get_definition
from multiverse.expressions.operators import OPERATORS
from multiverse.expressions.syntax_tree import COMPARISONS, Node

_ROUND_SINGLE = Templates("round_single({0})", "round_single({0})", 'real(strofreal({0}, "%16.6e"))')


def quote_string(text: str, language: str) -> str:
    """Return a string literal that nothing in `text` can break out of, and that holds no control character."""
    if language == "stata":
        # `//` and `/*` could start a comment, and the others a macro or the end of the string.
        tokens = re.split(r'(["$`\\]|(?<=/)[/*]|[^ -~])', text)
        segments = [""]
        for index, token in enumerate(tokens):
            if index % 2 and (token.isascii() or not token.isprintable()):
                segments[-1] = f'"{segments[-1]}"'
                segments += [f"uchar({ord(token)})", ""]
            else:
                segments[-1] += token
        segments[-1] = f'"{segments[-1]}"'
        return segments[0] if len(segments) == 1 else f"({' + '.join(segments)})"

    def escape_character(character: str) -> str:
        if character in '"\\':
            return f"\\{character}"
        # R reads other characters in the locale's encoding.
        if character.isprintable() and (character.isascii() or language == "python"):
            return character
        return f"\\u{ord(character):04x}" if ord(character) <= 0xFFFF else f"\\U{ord(character):08x}"

    return f'"{"".join(map(escape_character, text))}"'


@dataclass(frozen=True)
class Translator:
    """A translator of expressions to code on the data frame `df`."""

    evaluator: Evaluator
    language: str
    columns: Mapping[str, str]
    """The identifier of each column."""
    rounding_evaluator: Evaluator | None = None
    """Within a comparison of single-precision values, the evaluator that overrides the columns to round."""

    def translate_value(self, node: Node) -> str:
        """Return code for `node` as a number or text."""
        text = self._translate_node(node)
        return f'{text}.astype("Float64")' if self.language == "python" and self._is_boolean(node) else text

    def translate_condition(self, node: Node) -> str:
        """Return code for `node` as a Boolean."""
        return (
            self._translate_node(node)
            if self._is_boolean(node) or self.language == "stata"
            else f"({self._translate_node(node)} == 1)"
        )

    def translate_column(self, name: str) -> str:
        """Return code for the data column `name`."""
        alias = self.columns[name]
        return {"python": f'df["{alias}"]', "r": f"df${alias}", "stata": alias}[self.language]

    def _is_boolean(self, node: Node) -> bool:
        node = strip_category(node)
        return bool(node.args) and get_definition(node).returns_boolean and not is_precomputed(node, self.evaluator)

    def _fill_template(self, op: str, *operands: str) -> str:
        return str(getattr(OPERATORS[op].templates, self.language)).format(*operands)

    def _translate_node(self, node: Node) -> str:
        op, args = node.op, node.args
        if op == "column":
            column = self.translate_column(str(node.value))
            is_rounded = self.rounding_evaluator is not None and node in self.rounding_evaluator.overrides
            return str(getattr(_ROUND_SINGLE, self.language)).format(column) if is_rounded else column
        if op in ("number", "string"):
            literal = quote_string(str(node.value), self.language) if op == "string" else repr(float(node.value))
            return f"({literal})" if literal.startswith("-") else literal
        if op == "NA":
            return {"python": "np.nan", "r": "NA", "stata": "."}[self.language]
        if op == "C":
            return self._translate_node(args[0])
        if is_precomputed(node, self.evaluator):
            return self.translate_column(node.text)
        if op in COMPARISONS or op == "in":
            rounding_evaluator = (
                round_inputs(node, self.evaluator) if needs_rounding(node, self.evaluator) else self.rounding_evaluator
            )
            return replace(self, rounding_evaluator=rounding_evaluator)._translate_comparison(node)
        return self._translate_call(node)

    def _translate_call(self, node: Node) -> str:
        definition = get_definition(node)
        if definition.expand:
            return self._translate_node(definition.expand(node))
        templates = definition.templates
        if callable(templates):
            templates = templates(node, self.evaluator(node))
        template: str | None = getattr(templates, self.language)
        if template is None:
            return f"({float((self.rounding_evaluator or self.evaluator)(node).values[0])!r})"
        arguments = [
            self.translate_condition(arg) if parameter.kind == "condition" else self.translate_value(arg)
            for arg, parameter in zip(node.args, definition.parameters, strict=False)
        ]
        if self.language == "stata" and self.evaluator(node).kind == "text":
            arguments = ['""' if argument == "." else argument for argument in arguments]
        code = template.format(*arguments)
        # Stata already converts results that are not finite to missing values.
        if definition.kernel and self.language != "stata" and self._has_nonfinite_results(node):
            return f"finite({code})"
        return code

    def _has_nonfinite_results(self, node: Node) -> bool:
        """Return whether `node` is missing in a row in which none of its arguments is."""
        has_missing_argument = np.isnan(sum(self.evaluator(arg).values for arg in node.args))
        return bool((np.isnan(self.evaluator(node).values) & ~has_missing_argument).any())

    def _translate_comparison(self, node: Node) -> str:
        left, *right_operands = node.args
        if node.op not in ("==", "!=", "in"):
            return self._fill_template(node.op, self.translate_value(left), self.translate_value(right_operands[0]))
        pairs = [*self._resolve_constant(left, right) for right in right_operands]
        if len(pairs) == 1:
            return self._fill_template("!=" if node.op == "!=" else "==", *map(self.translate_value, pairs[0]))
        equalities = [self._fill_template("==", *map(self.translate_value, pair)) for pair in pairs]
        text = f"({' | '.join(equalities)})"
        if self.language == "stata":
            text = f"cond(missing({self.translate_value(pairs[0][0])}), ., {text})"
        return self._fill_template("not", text) if node.op == "!=" else text

    def _resolve_constant(self, left: Node, right: Node) -> list[tuple[Node, Node]]:
        """Return the pairs to test for equality, with a label or an inexact spelling resolved to its values."""
        variable, constant = (left, right) if left.find_columns() else (right, left)
        column = self.evaluator(variable)
        if constant.op not in ("string", "number") or (column.kind != "text" and constant.op == "number"):
            return [(left, right)]
        codes = find_matching_codes(Operand(variable, column), Operand(constant, self.evaluator(constant)))
        if column.kind == "text":
            return [(variable, Node("string", value=column.labels[code])) for code in codes]
        return [(variable, Node("number", value=code)) for code in codes]
