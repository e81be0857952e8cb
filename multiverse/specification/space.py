"""The frozen space of decisions that a spec declares."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from multiverse.core.arrays import Array, Bools, Ints
from multiverse.core.record import ITEM_SEPARATOR
from multiverse.core.validation import KeyPath
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.model import CovarianceOption, EstimatorOption
from multiverse.specification.placeholders import PAIRWISE, Combination, Placeholder
from multiverse.specification.schema import Prior, Settings

_CHILD_ATTRIBUTES = {
    Term: "factors",
    Placeholder: "call",
    Combination: "terms",
    CovarianceOption: "clusters",
    EstimatorOption: "settings",
}


@dataclass(frozen=True)
class Contrast:
    """A quantity with its own ensemble: one that `arms`, `by` or `each` gives, or a combination of coefficients."""

    kind: Literal["arms", "by", "each", "combination"]
    variable: Node
    label: str
    others: tuple[Node, ...] = ()
    """For `arms`, the indicators of the arms that are not compared. For `by`, what the treatment interacts with."""
    is_tested: bool = True
    """Whether it enters the test across the quantities, in which it would otherwise be redundant."""


@dataclass(frozen=True)
class ItemScale:
    """The name and items of an `item_subsets` option."""

    name: str
    items: tuple[Node, ...]


@dataclass(frozen=True)
class RequestSettings:
    """What a request asks, beyond its changes to the model."""

    expect: Literal["zero", "nonzero"] | None = None
    test: tuple[Term, ...] = ()
    show: Literal["first_stage", "reduced_form"] | None = None


@dataclass(frozen=True)
class Choice:
    """The value that an option assigns to a decision."""

    kind: str
    name: str
    value: Any
    contrast: Contrast | None = None
    scale: ItemScale | None = None

    @property
    def is_pairwise(self) -> bool:
        """Whether this is `effect: pairwise`."""
        return isinstance(self.value, str) and self.value == PAIRWISE

    @property
    def is_partial_scale(self) -> bool:
        """Whether this is a score that lacks some of its scale's items."""
        return self.scale is not None and len(self.value.args) < len(self.scale.items)


@dataclass(frozen=True)
class Option:
    """A named set of changes to a model, usually one choice for its own decision."""

    name: str
    key_path: KeyPath
    choices: Mapping[str, Choice] = field(default_factory=dict)
    add: tuple[Term, ...] = ()
    drop: tuple[Term, ...] = ()
    family: str | None = None
    """The name of the option that this was expanded from."""
    series: str | None = None
    """That name, if this leaves one value out."""
    request: RequestSettings = RequestSettings()
    replacements: Mapping[str, Option] = field(default_factory=dict)
    """In a request: options that replace the original's, by decision."""

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The covariates that this option adds."""
        return (
            *(term for choice in self.choices.values() if choice.kind == "terms" for term in choice.value),
            *self.add,
        )

    def iterate_expressions(self) -> Iterator[Node]:
        """Yield every expression in the option, before variables are substituted."""
        yield from _iterate_nodes(
            [*(choice.value for choice in self.choices.values()), self.add, self.drop, self.request.test]
        )


@dataclass(frozen=True)
class Decision:
    """One dimension of the space. Its name is that of its results column."""

    name: str
    kind: str
    options: tuple[Option, ...]
    key_path: KeyPath

    @property
    def sets_estimand(self) -> bool:
        """Whether some option sets the outcome, the treatment, the effect or a subgroup."""
        choices = (*option.choices.values() for option in self.options)
        return any(choice.contrast or choice.kind in ("outcome", "treatment", "effect") for choice in choices)

    @property
    def affects_only_covariates(self) -> bool:
        """Whether the options differ only in the covariates that they add."""
        if self.kind == "choices":
            return not any(option.choices or option.drop for option in self.options)
        return self.kind in ("terms", "optional") and len(self.options) > 1


@dataclass(frozen=True)
class Space:
    """The decisions, in the order of the results columns, and the spec's other settings."""

    settings: Settings
    always: tuple[Term, ...]
    decisions: tuple[Decision, ...]
    update_weight: str | float
    requests: tuple[Option, ...] = ()
    strata: tuple[Term, ...] = ()
    inference_clusters: tuple[Term, ...] = ()
    """The clusters that `inference` names."""
    priors: Mapping[str, Prior] = field(default_factory=dict)
    earlier_outcome: Node | None = None
    is_format_1: bool = False

    @cached_property
    def item_flags(self) -> dict[str, dict[str, Bools]]:
        """For each decision that has only `item_subsets`: by its items' column names, which options have the item."""
        flags = {}
        for decision in self.decisions:
            choices = [option.choices.get(decision.name) for option in decision.options]
            if len(choices) > 1 and all(choice and choice.scale for choice in choices):
                scores = [set(choice.value.args) for choice in choices if choice]
                items = dict.fromkeys(*choice.scale.items for choice in choices if choice and choice.scale)
                flags[decision.name] = {
                    f"{decision.name}{ITEM_SEPARATOR}{item}": np.array([item in score for score in scores])
                    for item in items
                }
        return flags

    @cached_property
    def option_names(self) -> dict[str, list[str]]:
        """The names of each decision's options, with the subsets of a scale as a decision on each item."""
        names: dict[str, list[str]] = {}
        for decision in self.decisions:
            items = self.item_flags.get(decision.name)
            names |= (
                {name: ["False", "True"] for name in items}
                if items
                else {decision.name: [option.name for option in decision.options]}
            )
        return names

    def split_item_codes(self, codes: Ints) -> Ints:
        """Return `codes`, of shape (decisions, K), with a row for each entry of `option_names`."""
        if not self.item_flags:
            return codes
        rows: list[Array] = []
        for decision, row in zip(self.decisions, codes, strict=True):
            rows += [flags[row] for flags in self.item_flags.get(decision.name, {}).values()] or [row]
        return np.array(rows, codes.dtype)

    @property
    def optional_indices(self) -> list[int]:
        """The indices of the decisions on optional covariates."""
        return [index for index, decision in enumerate(self.decisions) if decision.kind == "optional"]

    @property
    def optional_count_range(self) -> range:
        """The allowed numbers of optional covariates in a model."""
        covariates, count = self.settings.covariates, len(self.optional_indices)
        max_count = count if covariates.max_optional is None else min(count, covariates.max_optional)
        return range(covariates.min_optional, max_count + 1)

    def iterate_options(self) -> Iterator[Option]:
        """Yield every option of every decision, and every request."""
        yield from (*decision.options for decision in self.decisions)
        yield from self.requests

    def iterate_expressions(self) -> Iterator[Node]:
        """Yield every expression of the spec, before variables are substituted."""
        yield from _iterate_nodes([self.always, self.strata, self.inference_clusters, self.earlier_outcome])
        yield from (*option.iterate_expressions() for option in self.iterate_options())

    def find_columns(self) -> list[Node]:
        """Return every reference to a data column; in a variable's own definition, its name refers to the column."""
        variables = {decision.name for decision in self.decisions if decision.kind == "variable"}
        references = [
            column
            for node in _iterate_nodes([self.always, self.strata, self.inference_clusters, self.earlier_outcome])
            for column in node.find_columns()
            if column.value not in variables
        ]
        for option in self.iterate_options():
            other_variables = variables - set(option.choices)
            references += [
                column
                for node in option.iterate_expressions()
                for column in node.find_columns()
                if column.value not in other_variables
            ]
        return references

    def find_category_columns(self) -> set[str]:
        """Return the columns used as categories or compared with a quoted code, directly or through variables."""
        expressions = [
            *_iterate_nodes(self.always),
            *(*option.iterate_expressions() for option in self.iterate_options()),
        ]
        categorical_values: list[object] = [
            self.strata,
            self.inference_clusters,
            *(
                subtree.args
                for node in expressions
                for subtree in node.iterate_nodes()
                if subtree.op in ("C", "relevel") or (subtree.op, subtree.value) == ("keyword", "by")
            ),
        ]
        for subtree in (*node.iterate_nodes() for node in expressions):
            has_code = any(arg.op == "string" and str(arg.value).lstrip("-")[:1].isdigit() for arg in subtree.args)
            if subtree.op in ("==", "!=", "in") and has_code:
                categorical_values.append(subtree.args)
        definitions: dict[str, list[object]] = {}
        for key, choice in (*option.choices.items() for option in self.iterate_options()):
            if choice.kind == "variable":
                definitions.setdefault(key, []).append(choice.value)
            elif choice.kind in ("fixed_effects", "se") or _lists_levels(choice.value):
                categorical_values.append(
                    choice.value.call.args if isinstance(choice.value, Placeholder) else choice.value
                )
            elif choice.kind == "estimator":
                categorical_values += map(choice.value.get_terms, choice.value.list_keys("groups"))
        names, pending = set(), list(_iterate_nodes(categorical_values))
        while pending:
            node = pending.pop()
            if node.op == "column":
                names.add(str(node.value))
                pending += _iterate_nodes(definitions.pop(str(node.value), []))
            elif node.op in ("where", "fill_missing"):
                pending += node.args[-2:]
        return names


def _lists_levels(value: object) -> bool:
    return isinstance(value, Placeholder) and value.call.op in ("each", "each_but", "arms")


def _iterate_nodes(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _iterate_nodes(item)
    elif attribute := _CHILD_ATTRIBUTES.get(type(value)):
        yield from _iterate_nodes(getattr(value, attribute))
