"""Expansion of a space's placeholders with the values in its data."""

from dataclasses import replace

import numpy as np

from multiverse.core.errors import suggest_name, truncate_text
from multiverse.core.validation import ErrorCollector, SpecValidationError
from multiverse.design.evaluation import Evaluator
from multiverse.expressions.syntax_tree import Node
from multiverse.specification.expansion import Levels, expand_options
from multiverse.specification.resolution import VariableResolver
from multiverse.specification.space import Option, Space


def expand_space(space: Space, evaluator: Evaluator, error_collector: ErrorCollector) -> Space:
    """Return `space` with an option for each value, arm, level or subset of its placeholders."""
    source = _DataLevels(space, evaluator, error_collector)
    effects = [*decision.options for decision in space.decisions if decision.name == "effect"]
    is_pairwise = any(choice.is_pairwise for option in effects for choice in option.choices.values())
    if is_pairwise and len(effects) > 1:
        error_collector.add_error(("effect",), "pairwise includes each arm against the reference. Give it alone.")

    def expand(options: tuple[Option, ...]) -> tuple[Option, ...]:
        with error_collector.collect_errors(options[0].key_path if options else ()):
            return expand_options(options, source, is_pairwise)
        raise error_collector.build_exception()

    decisions = tuple(replace(decision, options=expand(decision.options)) for decision in space.decisions)
    return replace(space, decisions=decisions, requests=expand(space.requests))


def list_indicators(evaluator: Evaluator, factor: Node) -> list[Node]:
    """Return an indicator for each level of the categorical `factor`, the reference first, and none for a number."""
    if not evaluator(factor).is_categorical:
        return []
    variable = next(node for node in factor.iterate_nodes() if node.op not in ("C", "relevel"))
    return [Node("==", (variable, value), key_path=factor.key_path) for value in evaluator.list_distinct_values(factor)]


class _DataLevels:
    """A `LevelSource` that substitutes the variables that have one coding."""

    def __init__(self, space: Space, evaluator: Evaluator, error_collector: ErrorCollector) -> None:
        self.evaluator, self.error_collector = evaluator, error_collector
        self.codings = {decision.name: decision.options for decision in space.decisions if decision.kind == "variable"}
        definitions = {
            name: options[0].choices[name].value
            for name, options in self.codings.items()
            if len(options) == 1 and options[0].choices and isinstance(options[0].choices[name].value, Node)
        }
        self.resolver = VariableResolver(definitions)

    def list_levels(self, expression: Node) -> Levels:
        codings = self._list_codings(expression)
        values = self.evaluator.list_distinct_values(codings[0])
        if any(self.evaluator.list_distinct_values(coding) != values for coding in codings[1:]):
            raise SpecValidationError(
                f"{truncate_text(expression)} has several codings with different values, so they cannot be listed. "
                "Write out one of them.",
                expression.key_path,
            )
        return Levels(values, [str(value.value) if value.op == "string" else value.text for value in values])

    def find_level(self, expression: Node, constant: Node) -> int:
        (values, names), node = self.list_levels(expression), self._list_codings(expression)[0]
        if constant.op in ("string", "number"):
            is_match = self.evaluator(Node("==", (node, constant), key_path=expression.key_path)).is_true
            if is_match.any():
                return int(self.evaluator(node).levels[0][np.argmax(is_match)])
        raise SpecValidationError(
            f"the reference {truncate_text(constant)} is not a value of {truncate_text(expression)}. Write it as in "
            f"reference={values[0]}. {suggest_name(str(constant.value), names)}",
            expression.key_path,
        )

    def has_levels(self, expression: Node) -> bool:
        columns = map(self.evaluator, self._list_codings(expression))
        return all(column.is_categorical or len(column.levels[1]) <= 2 for column in columns)

    def _list_codings(self, expression: Node) -> list[Node]:
        """Return `expression` under each coding of the variable that it is, or else under the only one."""
        name = str(expression.value) if expression.op == "column" else ""
        nodes = [expression]
        if len(self.codings.get(name, ())) > 1:
            nodes = [choice.value for option in self.codings[name] for choice in option.choices.values()]
        resolved = []
        for node in nodes:
            columns = self.resolver(node).find_columns() if isinstance(node, Node) else [expression]
            for column in columns:
                is_own_column = column.value == name and node is not expression and isinstance(node, Node)
                if column.value in self.codings and column.value not in self.resolver.definitions and not is_own_column:
                    raise SpecValidationError(
                        f"{column} has several codings, so its values cannot be listed. Write out one of them.",
                        expression.key_path,
                    )
                if column.value not in self.evaluator.dataset.columns:
                    if self.error_collector.messages:
                        raise self.error_collector.build_exception()
                    raise SpecValidationError("the values of this variable cannot be listed.", expression.key_path)
            resolved.append(self.resolver(node))
        return resolved
