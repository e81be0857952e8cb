"""Rules that select specifications by their choices: `exclude`, `original` and `ensemble.by`."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from multiverse.core.arrays import Bools, Ints
from multiverse.core.errors import join_names, suggest_name, truncate_text
from multiverse.core.estimator_info import EstimatorInfo
from multiverse.core.snippets import format_setting
from multiverse.core.validation import ErrorCollector, KeyPath, SpecValidationError
from multiverse.expressions.terms import read_terms
from multiverse.specification.options import read_option
from multiverse.specification.schema import Benchmark, PublishedResult, validate_section
from multiverse.specification.space import Decision, Space

# The option that a rule may name for a decision that the spec does not declare.
_DEFAULT_OPTIONS = {
    "estimator": "ols", "sample": "all", "effect": "coefficient", "fixed_effects": "none", "weights": "none",
    "se": "robust", "missing": "per_model",
}  # fmt: skip


@dataclass(frozen=True)
class Rule:
    """A mask of matching options for each constrained decision, by decision index."""

    allowed: Mapping[int, Bools]
    key_path: KeyPath

    def matches(self, codes: Ints) -> Bools:
        """Return which columns of `codes`, of shape (decisions, specifications), match every entry."""
        is_match = np.ones(codes.shape[1], bool)
        for index, is_allowed in self.allowed.items():
            is_match &= is_allowed.take(codes[index])
        return is_match


@dataclass(frozen=True)
class Rules:
    """All the rules of a spec."""

    exclude: tuple[Rule, ...]
    originals: Ints
    """(decisions, originals)"""
    published: tuple[tuple[Rule, PublishedResult], ...]
    by: tuple[str, ...] | None
    benchmarks: tuple[tuple[Rule, float], ...]


def read_rules(space: Space, estimator_infos: Mapping[str, EstimatorInfo], error_collector: ErrorCollector) -> Rules:
    """Parse the rules of a space whose `each(...)` options have been expanded."""
    reader = RuleReader(space, estimator_infos, error_collector)
    settings = space.settings
    exclude = [reader.read_rule(item, key_path) for item, key_path in _list_items(settings.exclude, ("exclude",))]
    originals: Ints = np.zeros((len(space.decisions), 0), np.intp)
    published = []
    raw_original = {} if settings.original is None and space.requests else settings.original
    for item, key_path in _list_items(raw_original, ("original",)):
        if isinstance(item, dict) and {"estimate", "std_error"} & set(item):
            if result := validate_section(PublishedResult, item, key_path, error_collector):
                published.append((reader.read_rule(result.when, (*key_path, "when")), result))
        elif isinstance(settings.original, list) and len(settings.original) > 1:
            error_collector.add_error(
                key_path, "a list of originals holds published results, each with estimate, std_error and when."
            )
        else:
            originals = _build_original_codes(space, reader.read_rule(item, key_path), error_collector)
    benchmarks = []
    for item, key_path in _list_items(settings.benchmark, ("benchmark",)):
        if benchmark := validate_section(
            Benchmark, item if isinstance(item, dict) else {"value": item}, key_path, error_collector
        ):
            benchmarks.append((reader.read_rule(benchmark.when, (*key_path, "when")), benchmark.value))
    if published and space.requests:
        error_collector.add_error(
            ("requests",), "a request changes the original's model. Give `original` as choices, not as an estimate."
        )
    for i, name in enumerate(settings.ensemble.by or ()):
        if name not in reader.decision_indices and name not in (*_DEFAULT_OPTIONS, "outcome", "treatment"):
            error_collector.add_error(
                ("ensemble", "by", i),
                f"'{truncate_text(name)}' is not a decision. {suggest_name(name, reader.decision_indices)}",
            )
    return Rules(tuple(exclude), originals, tuple(published), settings.ensemble.by, tuple(benchmarks))


class RuleReader:
    """A parser that resolves the decision and option names in rules."""

    def __init__(
        self, space: Space, estimator_infos: Mapping[str, EstimatorInfo], error_collector: ErrorCollector
    ) -> None:
        self.space = space
        self.estimator_infos = estimator_infos
        self.error_collector = error_collector
        self.decision_indices = {decision.name: index for index, decision in enumerate(space.decisions)}

    def read_rule(self, raw_value: Any, key_path: KeyPath) -> Rule:
        """Parse one rule, recording and skipping its invalid entries."""
        allowed: dict[int, Bools] = {}
        if not isinstance(raw_value, dict):
            self.error_collector.add_error(
                key_path, "a rule is a set of choices, such as {sample: urban, with: [black]}."
            )
            raw_value = {}
        for key, value in raw_value.items():
            with self.error_collector.collect_errors((*key_path, key)):
                for index, option_mask in self.read_entry(key, value if isinstance(value, list) else [value]):
                    allowed[index] = option_mask & allowed.get(index, True)
        return Rule(allowed, key_path)

    def read_entry(self, key: str, names: list[Any]) -> list[tuple[int, Bools]]:
        """Return the index and the option mask of each decision that one entry constrains."""
        if key in ("with", "without"):
            state = np.array([key == "without", key == "with"])
            return [(index, state) for name in names for index in self.find_optional_indices(name)]
        if key not in self.decision_indices:
            key = {"sets": "covariates"}.get(last_component := key.rpartition(".")[2], last_component)
        if key not in self.decision_indices:
            defaults = _DEFAULT_OPTIONS | ({"se": "hc1"} if self.space.is_format_1 else {})
            if key in defaults and [str(name).lower() for name in names] == [defaults[key]]:
                return []
            if key in _DEFAULT_OPTIONS:
                raise SpecValidationError(
                    f"the spec declares no `{key}`. Add it at the top level, with this among its options."
                )
            if f"with_{key}" in self.decision_indices:
                spellings = " or ".join(format_setting(state, [key]) for state in ("with", "without"))
                raise SpecValidationError(f"an optional covariate is named as {spellings}.")
            valid_names = [decision.name for decision in self.space.decisions if decision.kind != "optional"]
            raise SpecValidationError(
                f"'{truncate_text(key)}' is not a decision. {suggest_name(key, [*valid_names, 'with', 'without'])}"
            )
        decision = self.space.decisions[self.decision_indices[key]]
        if not names:
            raise SpecValidationError("the list is empty. Name at least one option.")
        return [
            (self.decision_indices[key], np.logical_or.reduce([self.match_options(decision, name) for name in names]))
        ]

    def match_options(self, decision: Decision, raw_value: Any) -> Bools:
        """Return a mask of the options that match `raw_value` by name, or else by parsed value."""
        name = "none" if raw_value is None else str(raw_value).strip()
        is_match = [name in (option.name, option.family) for option in decision.options]
        if not any(is_match):
            is_match = [option.name.casefold() == name.casefold() for option in decision.options]
        if not any(is_match) and decision.kind not in ("choices", "optional"):
            with suppress(SpecValidationError):
                value = read_option(decision.kind, raw_value, (), self.estimator_infos)
                is_match = [
                    any(choice.value == value for choice in option.choices.values()) for option in decision.options
                ]
        if not any(is_match):
            hint = suggest_name(name, [option.name for option in decision.options])
            raise SpecValidationError(f"'{truncate_text(name)}' is not an option of {decision.name}. {hint}")
        return np.array(is_match)

    def find_optional_indices(self, raw_value: Any) -> list[int]:
        """Return the indices of the optional covariates that `raw_value` selects: a name, terms, all or none."""
        optional_decisions = {index: self.space.decisions[index] for index in self.space.optional_indices}
        name = "none" if raw_value is None else str(raw_value).strip()
        if (index := self.decision_indices.get(f"with_{name}")) in optional_decisions:
            return [index]
        if name.lower() in ("all", "none"):
            return list(optional_decisions) if name.lower() == "all" else []
        with suppress(SpecValidationError):
            terms = set(read_terms(raw_value, ()))
            if matches := [
                index for index, decision in optional_decisions.items() if set(decision.options[1].add) == terms
            ]:
                return matches[:1]
        hint = suggest_name(name, [decision.name.removeprefix("with_") for decision in optional_decisions.values()])
        raise SpecValidationError(f"'{truncate_text(name)}' is not an entry of covariates.optional. {hint}")


def _list_items(raw_value: Any, key_path: KeyPath) -> list[tuple[Any, KeyPath]]:
    if isinstance(raw_value, list):
        return [(item, (*key_path, i)) for i, item in enumerate(raw_value)]
    return [] if raw_value is None else [(raw_value, key_path)]


def _build_original_codes(space: Space, rule: Rule, error_collector: ErrorCollector) -> Ints:
    codes_by_decision = []
    for index, decision in enumerate(space.decisions):
        first = decision.options[0]
        has_contrasts = any(
            choice.contrast and choice.contrast.kind in ("arms", "by") for choice in first.choices.values()
        )
        allows_several = decision.name in ("outcome", "treatment") or has_contrasts
        is_default = [
            (
                allows_several
                if decision.name in ("outcome", "treatment")
                else has_contrasts and option.family == first.family
            )
            and not any(choice.is_partial_scale for choice in option.choices.values())
            for option in decision.options
        ]
        default_codes = np.flatnonzero(is_default) if allows_several else np.arange(1)
        codes = np.flatnonzero(rule.allowed[index]) if index in rule.allowed else default_codes
        if len(codes) != 1 and not allows_several:
            option_names = join_names(decision.options[code].name for code in codes) or "both in and out"
            error_collector.add_error(
                (*rule.key_path, decision.name), f"the original is one model, so name one option, not {option_names}."
            )
            codes = default_codes
        codes_by_decision.append(codes)
    return np.array(list(itertools.product(*codes_by_decision)), np.intp).reshape(-1, max(len(codes_by_decision), 1)).T
