"""Parsing of a spec's decisions into a `Space`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from multiverse.core.errors import suggest_name, truncate_text
from multiverse.core.estimator_info import EstimatorInfo
from multiverse.core.record import RESULT_COLUMNS
from multiverse.core.snippets import format_setting
from multiverse.core.validation import ErrorCollector, KeyPath, SpecValidationError
from multiverse.expressions.terms import Term, is_none, read_categories, read_terms
from multiverse.specification.estimator_options import expand_setting_lists
from multiverse.specification.options import read_option
from multiverse.specification.placeholders import Combination
from multiverse.specification.schema import Prior, Settings, validate_section
from multiverse.specification.source import SpecSource
from multiverse.specification.space import Choice, Contrast, Decision, Option, Space

DECISION_KINDS = {
    "outcome": "outcome", "treatment": "treatment", "effect": "effect", "estimator": "estimator",
    "sample": "condition", "fixed_effects": "fixed_effects", "weights": "weights", "se": "se", "missing": "missing",
}  # fmt: skip
REQUEST_KEYS = {"expect": ("zero", "nonzero"), "show": ("first_stage", "reduced_form"), "test": ()}
"""The keys of a request that change no decision, with the words that each takes."""
_CHANGE_KEYS = ("add", "drop", "restrict")
_RESERVED_NAMES = {*DECISION_KINDS, *RESULT_COLUMNS, *_CHANGE_KEYS, "covariates", "with", "without", "when"}


def read_space(source: SpecSource, estimator_infos: Mapping[str, EstimatorInfo]) -> Space:
    """Parse the valid decisions of `source`, and record the errors in `source.error_collector`."""
    error_collector = source.error_collector
    settings = validate_section(Settings, source.content, (), error_collector)
    assert settings is not None, "no top-level key is required"
    reader = OptionReader(estimator_infos, error_collector)
    if source.is_format_1:
        reader.reserved_names = set()
        if settings.inference and not settings.inference.method:
            inference = settings.inference.model_copy(update={"method": "bootstrap"})
            settings = settings.model_copy(update={"inference": inference})
    for name, kind, raw_value, key_path in _iterate_declarations(settings):
        reader.add_decision(reader.read_decision(name, kind, raw_value, key_path))
    for name, raw_value in settings.choices.items():
        reader.add_decision(reader.read_choices(name, raw_value, ("choices", name)))
    for decision in _read_optional_decisions(settings.covariates.optional, error_collector):
        reader.add_decision(decision)
    always: tuple[Term, ...] = ()
    raw_terms, key_path = settings.covariates.always, ("covariates", "always")
    items = (
        [(item, (*key_path, i)) for i, item in enumerate(raw_terms)]
        if isinstance(raw_terms, list)
        else [(raw_terms, key_path)]
    )
    for item, item_path in items:
        with error_collector.collect_errors(item_path):
            always += read_terms(item, item_path)
    space = Space(settings, always, tuple(reader.decisions.values()), _read_update_weight(settings, error_collector))
    _validate_space(space, error_collector)
    earlier_outcome = None
    with error_collector.collect_errors(("pre_programme",)):
        if settings.pre_programme:
            earlier_outcome = read_option("outcome", settings.pre_programme, ("pre_programme",), estimator_infos)
    return replace(
        space,
        **_read_inference_terms(settings, error_collector),
        priors=_read_priors(settings, error_collector),
        earlier_outcome=earlier_outcome,
        is_format_1=source.is_format_1,
    )


def _read_priors(settings: Settings, error_collector: ErrorCollector) -> dict[str, Prior]:
    """Return the priors by name, with an empty name for a single prior."""
    is_single = not all(isinstance(item, dict) for item in settings.prior.values())
    raw_priors = {"": settings.prior} if is_single else settings.prior
    priors = {
        name: validate_section(Prior, item, ("prior", name) if name else ("prior",), error_collector)
        for name, item in raw_priors.items()
    }
    return {name: prior for name, prior in priors.items() if prior}


def _read_inference_terms(settings: Settings, error_collector: ErrorCollector) -> dict[str, Any]:
    """Read `inference.strata`, whose variables are crossed, and `inference.cluster`, which is one term."""
    terms_by_field = {}
    for field, key in (("strata", "strata"), ("inference_clusters", "cluster")):
        with error_collector.collect_errors(key_path := ("inference", key)):
            terms = read_categories(getattr(settings.inference, key, None), key_path)
            interaction = Term.from_factors(*term.factors for term in terms)
            terms_by_field[field] = (interaction,) if terms else ()
            if key == "cluster" and len(terms) > 1:
                raise SpecValidationError(
                    f"`cluster` takes one variable. Write {format_setting('cluster', interaction)} for the "
                    "combinations. For two-way clusters, remove it and write "
                    f"{format_setting('se', f'cluster({terms[0]} + {terms[1]})')} at the top level."
                )
    return terms_by_field


def _iterate_declarations(settings: Settings) -> Iterator[tuple[str, str, Any, KeyPath]]:
    for name, kind in DECISION_KINDS.items():
        if (raw_value := getattr(settings, name)) is not None:
            yield name, kind, raw_value, (name,)
    yield from ((name, "condition", raw_value, ("filters", name)) for name, raw_value in settings.filters.items())
    yield from ((name, "variable", raw_value, ("variables", name)) for name, raw_value in settings.variables.items())
    if settings.covariates.sets is not None:
        yield "covariates", "terms", settings.covariates.sets, ("covariates", "sets")
    for name, raw_value in settings.covariates.one_of.items():
        yield name, "terms", raw_value, ("covariates", "one_of", name)


class OptionReader:
    """A parser for decisions, and for the change sets that refer to them."""

    def __init__(
        self,
        estimator_infos: Mapping[str, EstimatorInfo],
        error_collector: ErrorCollector,
        decisions: tuple[Decision, ...] = (),
    ) -> None:
        self.estimator_infos = estimator_infos
        self.reserved_names = _RESERVED_NAMES
        self.error_collector = error_collector
        self.decisions = {decision.name: decision for decision in decisions}

    def add_decision(self, decision: Decision) -> None:
        """Add `decision`, or record an error if its name is taken or it has no options."""
        name, key_path = decision.name, decision.key_path
        is_user_named = len(key_path) > 1 and key_path != ("covariates", "sets")
        has_no_column = len(decision.options) == 1 and name in RESULT_COLUMNS
        if is_user_named and name in self.reserved_names and not has_no_column:
            existing_use = "a column of the results" if name in RESULT_COLUMNS else "a key of the spec"
            self.error_collector.add_error(
                key_path, f"'{name}' is already {existing_use}. Rename this decision, say to {name}_choice."
            )
        elif name in self.decisions:
            self.error_collector.add_error(
                key_path, f"'{truncate_text(name)}' is declared twice. Rename or remove one of the two."
            )
        elif not decision.options:
            self.error_collector.add_error(key_path, "there are no options. Give at least one, or remove the key.")
        else:
            self.decisions[name] = decision
        seen_names = set()
        for option in decision.options:
            if option.name in seen_names:
                self.error_collector.add_error(
                    option.key_path, f"'{truncate_text(option.name)}' is listed twice. Remove one."
                )
            seen_names.add(option.name)

    def read_decision(self, name: str, kind: str, raw_value: Any, key_path: KeyPath) -> Decision:
        """Parse a decision from one option, a list of options, or a mapping from names to options."""
        options = []
        for label, raw_option, item_path in _list_entries(raw_value, key_path, kind):
            variants = (
                expand_setting_lists(raw_option, self.estimator_infos) if kind == "estimator" else [("", raw_option)]
            )
            for suffix, item in variants:
                # An invalid option keeps its name, so that rules that refer to it report no further error.
                option = Option(label or _format_default_name(item), item_path)
                with self.error_collector.collect_errors(item_path):
                    choice = self.read_choice(kind, item, item_path, label and label + suffix)
                    option = Option(choice.name, item_path, {name: choice}, family=label if suffix else None)
                options.append(option)
        return Decision(name, kind, tuple(options), key_path)

    def read_choice(self, kind: str, raw_value: Any, key_path: KeyPath, label: str | None = None) -> Choice:
        """Parse one value of a decision, named by `label` or else by its source text."""
        value = read_option(kind, raw_value, key_path, self.estimator_infos)
        name = label or (str(value) if isinstance(raw_value, dict) else _format_default_name(raw_value))
        is_combination = isinstance(value, Combination)
        return Choice(
            kind, name, value, Contrast("combination", value.terms[0].factors[0], name) if is_combination else None
        )

    def read_choices(self, name: str, raw_value: Any, key_path: KeyPath) -> Decision:
        """Parse a decision whose options are change sets."""
        options = []
        for label, item, item_path in _list_entries(raw_value, key_path, "choices"):
            option = Option(label or _format_default_name(item), item_path)
            with self.error_collector.collect_errors(item_path):
                option = self.read_changes(option.name, item, item_path)
            options.append(option)
        return Decision(name, "choices", tuple(options), key_path)

    def read_changes(self, name: str, raw_value: Any, key_path: KeyPath) -> Option:
        """Parse a set of changes that apply together."""
        option = Option(name, key_path)
        if not isinstance(raw_value, dict):
            if is_none(raw_value):
                return option
            raise SpecValidationError("expected a set of changes, such as {outcome: deaths, add: [wind]}, or none.")
        for key, item in raw_value.items():
            with self.error_collector.collect_errors(item_path := (*key_path, key)):
                if key == "add":
                    option = replace(option, add=read_terms(item, item_path))
                elif key == "drop":
                    option = replace(option, drop=read_terms(item, item_path))
                elif key == "restrict":
                    condition = self.read_choice("condition", item, item_path)
                    option = replace(option, choices={**option.choices, f"restrict {key_path}": condition})
                else:
                    option = replace(option, choices={**option.choices, key: self.resolve_choice(key, item, item_path)})
        return option

    def resolve_choice(self, key: str, raw_value: Any, key_path: KeyPath) -> Choice:
        """Return the option of decision `key` that `raw_value` names, or else parse it as a new one."""
        settable_kinds = {
            name: decision.kind
            for name, decision in self.decisions.items()
            if decision.kind not in ("choices", "optional")
        }
        kinds = DECISION_KINDS | {"covariates": "terms"} | settable_kinds
        if key not in kinds:
            keys = [*kinds, *_CHANGE_KEYS, *(REQUEST_KEYS if key_path[0] == "requests" else ())]
            raise SpecValidationError(f"unknown key. {suggest_name(key, keys)}")
        options = self.decisions[key].options if key in self.decisions else ()
        choices_by_name = {option.name: option.choices[key] for option in options if option.choices}
        if isinstance(raw_value, str) and raw_value in choices_by_name:
            return choices_by_name[raw_value]
        try:
            return self.read_choice(kinds[key], raw_value, key_path)
        except SpecValidationError as error:
            hint = (
                f" Or name one of its options. {suggest_name(str(raw_value), choices_by_name)}"
                if len(choices_by_name) > 1
                else ""
            )
            raise type(error)(f"{error}{hint}", error.key_path) from None


def _list_entries(raw_value: Any, key_path: KeyPath, kind: str) -> list[tuple[str | None, Any, KeyPath]]:
    """Return the label (or None), raw value and key path of each option."""
    if isinstance(raw_value, list):
        return [entry for i, item in enumerate(raw_value) for entry in _expand_list_item(item, (*key_path, i), kind)]
    if isinstance(raw_value, dict) and not (kind == "estimator" and "method" in raw_value):
        return [(str(name), item, (*key_path, name)) for name, item in raw_value.items()]
    return [(None, raw_value, key_path)]


def _expand_list_item(item: Any, key_path: KeyPath, kind: str) -> list[tuple[str | None, Any, KeyPath]]:
    is_named = isinstance(item, dict) and kind != "choices" and not (kind == "estimator" and len(item) > 1)
    return _list_entries(item, key_path, kind) if is_named else [(None, item, key_path)]


def _format_default_name(raw_value: Any) -> str:
    if isinstance(raw_value, dict):
        return ", ".join(f"{key}: {_format_default_name(item)}" for key, item in raw_value.items()) or "none"
    if isinstance(raw_value, list):
        return " + ".join(map(_format_default_name, raw_value)) or "none"
    return "none" if raw_value is None else str(raw_value).strip()


def _read_optional_decisions(raw_value: Any, error_collector: ErrorCollector) -> Iterator[Decision]:
    entries = [] if is_none(raw_value) else _list_entries(raw_value, ("covariates", "optional"), "terms")
    for label, item, key_path in entries:
        terms: tuple[Term, ...] = ()
        with error_collector.collect_errors(key_path):
            terms = read_terms(item, key_path)
            if not terms:
                raise SpecValidationError(
                    "this entry has no terms. Remove it: every entry is already tried both in and out."
                )
        options = (Option("False", key_path), Option("True", key_path, add=terms))
        yield Decision(f"with_{label or _format_default_name(item)}", "optional", options, key_path)


def _read_update_weight(settings: Settings, error_collector: ErrorCollector) -> str | float:
    text = str(settings.ensemble.update_weight).lower()
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    if text not in ("published", "joint"):
        error_collector.add_error(
            ("ensemble", "lambda"), f"'{truncate_text(text)}' is not allowed. Write published, joint, or 0 to 1."
        )
    return text


def _validate_space(space: Space, error_collector: ErrorCollector) -> None:
    """Record the errors that involve several decisions, or a missing one."""
    decisions_by_key = {decision.name: decision for decision in space.decisions if len(decision.options) > 1}
    for decision in space.decisions:
        if decision.kind != "choices":
            continue
        for key in dict.fromkeys(*option.choices for option in decision.options):
            if decisions_by_key.setdefault(key, decision) is not decision:
                message = (
                    f"this decision and '{decisions_by_key[key].name}' both set {key}. Set it in just one of them."
                )
                error_collector.add_error(decision.key_path, message)
    for key in ("outcome", "treatment"):
        is_set_by_choices = key in decisions_by_key and all(
            key in option.choices for option in decisions_by_key[key].options
        )
        if getattr(space.settings, key) is None and not is_set_by_choices:
            error_collector.add_error((), f"`{key}` is missing. Add a line such as `{key}: column_name`.")
    if not space.optional_count_range:
        error_collector.add_error(
            ("covariates", "min_optional"),
            f"it must not exceed max_optional or the number of optional covariates ({len(space.optional_indices)}).",
        )
