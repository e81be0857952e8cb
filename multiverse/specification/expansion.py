"""The options that `each`, `each_but`, `arms`, `pairwise`, `by` and `item_subsets` stand for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple, Protocol

from multiverse.core.errors import join_names, truncate_text
from multiverse.core.validation import SpecValidationError
from multiverse.expressions.summaries import read_count
from multiverse.expressions.syntax_tree import Node
from multiverse.specification.placeholders import Placeholder
from multiverse.specification.space import Choice, Contrast, ItemScale, Option

MAX_ITEMS = 16
MAX_CONTRAST_LEVELS = 30


class Levels(NamedTuple):
    """An expression's distinct values as constants, with their display names."""

    values: list[Node]
    names: list[str]


class LevelSource(Protocol):
    """The data, as an expansion sees them."""

    def list_levels(self, expression: Node) -> Levels:
        """Return the distinct values of `expression`."""

    def find_level(self, expression: Node, constant: Node) -> int:
        """Return the index of the level that `constant` denotes."""

    def has_levels(self, expression: Node) -> bool:
        """Return whether `expression` is categories or has two values, and so is not a measurement."""


def expand_options(options: Sequence[Option], source: LevelSource, is_pairwise: bool = False) -> tuple[Option, ...]:
    """Return `options` with each placeholder replaced by one option for each of its choices."""
    expanded: list[Option] = []
    for option in options:
        key = next((key for key, choice in option.choices.items() if isinstance(choice.value, Placeholder)), None)
        if key is None:
            expanded.append(option)
            continue
        choice = option.choices[key]
        effect = option.choices.get("effect")
        for new in _expand_choice(choice, source, is_pairwise or bool(effect and effect.is_pairwise)):
            # A name that the user gave to the whole option stays in front.
            is_unnamed = option.name == choice.name
            replacement = replace(
                option,
                name=new.name if is_unnamed else f"{option.name}: {new.name}",
                choices={**option.choices, key: new},
                family=option.family or option.name,
                series=option.series or (option.name if choice.value.call.op == "each_but" else None),
            )
            expanded += expand_options([replacement], source, is_pairwise)
    return tuple(expanded)


def _expand_choice(choice: Choice, source: LevelSource, is_pairwise: bool) -> Iterator[Choice]:
    call: Node = choice.value.call
    if call.op == "item_subsets":
        return _expand_items(choice, call)
    if call.op == "arms":
        return _expand_arms(choice, call, source, is_pairwise)
    if call.op == "by":
        return _expand_moderator(choice, call, source)
    return _expand_each(choice, call, source)


def _build_conditions(call: Node, op: str, values: Sequence[Node]) -> list[Node]:
    return [Node(op, (call.args[0], value), key_path=call.key_path) for value in values]


def _expand_each(choice: Choice, call: Node, source: LevelSource) -> Iterator[Choice]:
    is_subgroup = call.op == "each"
    for condition in _build_conditions(call, "==" if is_subgroup else "!=", source.list_levels(call.args[0]).values):
        contrast = Contrast("each", call.args[0], condition.text) if is_subgroup else None
        yield Choice(choice.kind, condition.text, condition, contrast)


def _list_contrast_levels(call: Node, source: LevelSource) -> Levels:
    levels = source.list_levels(call.args[0])
    if not 2 <= len(levels.values) <= MAX_CONTRAST_LEVELS:
        raise SpecValidationError(
            f"{truncate_text(call.args[0])} has {len(levels.values):,} values, and {call.op}() takes 2 to "
            f"{MAX_CONTRAST_LEVELS}. Group them first, as with cut() or ntile().",
            call.key_path,
        )
    return levels


def _expand_arms(choice: Choice, call: Node, source: LevelSource, is_pairwise: bool) -> Iterator[Choice]:
    values, names = _list_contrast_levels(call, source)
    if (constant := call.get_keyword("reference")) is None and not is_pairwise:
        raise SpecValidationError(
            f"say which arm is the reference, as in arms({call.args[0]}, reference={values[0]}). Its values are "
            f"{join_names(values)}.",
            call.key_path,
        )
    reference = 0 if constant is None else source.find_level(call.args[0], constant)
    indicators = _build_conditions(call, "==", values)
    order = [reference, *(index for index in range(len(values)) if index != reference)]
    for base, arm in combinations(order, 2):
        if base == reference or is_pairwise:
            others = tuple(indicator for index, indicator in enumerate(indicators) if index not in (base, arm))
            label = f"{names[arm]} vs {names[base]}"
            contrast = Contrast("arms", call.args[0], label, others, is_tested=base == reference)
            yield Choice(choice.kind, label, indicators[arm], contrast)


def _expand_moderator(choice: Choice, call: Node, source: LevelSource) -> Iterator[Choice]:
    moderator = call.args[0]
    variable = moderator.args[0] if moderator.op == "C" and moderator.args[0].op != "relevel" else moderator
    if source.has_levels(moderator):
        values, names = _list_contrast_levels(call, source)
        indicators = [Node("==", (variable, value), key_path=call.key_path) for value in values]
        for indicator, name in zip(indicators, names, strict=True):
            label, others = f"{variable}: {name}", tuple(other for other in indicators if other != indicator)
            yield Choice(choice.kind, label, None, Contrast("by", variable, label, others))
        return
    mean, deviation = Node("mean", (variable,)), Node("sd", (variable,))
    points = {"mean - 1 SD": Node("-", (mean, deviation)), "mean": mean, "mean + 1 SD": Node("+", (mean, deviation))}
    for name, point in points.items():
        label, distance = f"{variable}: {name}", Node("-", (variable, point), key_path=call.key_path)
        # The three effects lie on a line, so the outer two carry the whole test.
        yield Choice(choice.kind, label, None, Contrast("by", variable, label, (distance,), is_tested=name != "mean"))


def _expand_items(choice: Choice, call: Node) -> Iterator[Choice]:
    items = call.positional_args
    if len(set(items)) < len(items) or not 2 <= len(items) <= MAX_ITEMS:
        raise SpecValidationError(
            f"item_subsets() takes 2 to {MAX_ITEMS} different items; got {len(items)}, of which {len(set(items))} "
            "differ. List each once, or average some beforehand with row_mean().",
            call.key_path,
        )
    minimum = call.get_keyword("min_items")
    scale = ItemScale(choice.name, items)
    for size in range(len(items), read_count(call, minimum, 1, len(items)) - 1 if minimum else 0, -1):
        for subset in combinations(items, size):
            score = Node("row_mean", subset, key_path=call.key_path)
            yield Choice(choice.kind, score.text, score, scale=scale)
