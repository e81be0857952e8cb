"""A reviewer's requests, each a set of changes to the original specification."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from multiverse.core.arrays import Ints
from multiverse.core.errors import join_names, suggest_name, truncate_text
from multiverse.core.estimator_info import EstimatorInfo
from multiverse.core.validation import ErrorCollector, KeyPath, SpecValidationError
from multiverse.expressions.terms import Term, read_terms
from multiverse.specification.compatibility import find_model_errors, find_unsupported_options
from multiverse.specification.decisions import REQUEST_KEYS, OptionReader
from multiverse.specification.model import map_terms
from multiverse.specification.resolution import ModelResolver, ResolvedModel
from multiverse.specification.space import Option, RequestSettings, Space
from multiverse.specification.tested_terms import IndicatorLister, build_stage_models, build_test_models

MAX_REQUESTS = 5_000
_TERM_KEYS = {"add": "add", "with": "add", "drop": "drop", "without": "drop"}


@dataclass(frozen=True)
class Request:
    """A request resolved against one original."""

    name: str
    original: ResolvedModel
    alternative: ResolvedModel
    settings: RequestSettings
    series: str | None
    tested: tuple[ResolvedModel, ...] = ()
    """With `test` or `show`, a model for each coefficient. The first is `alternative`."""
    omitted: tuple[Term, ...] = ()
    """The covariates that were left out because they are computed from a placebo outcome."""

    @property
    def models(self) -> tuple[ResolvedModel, ...]:
        """The models that answer this request."""
        return self.tested or (self.alternative,)

    @property
    def group(self) -> str:
        """The name of the original."""
        original = self.original
        levels = [contrast.label for contrast in original.contrasts if contrast.kind != "arms"]
        return ", ".join([f"{original.get_option_name('outcome')} ~ {original.get_option_name('treatment')}", *levels])

    @property
    def changes_units(self) -> bool:
        """Whether the alternative has another outcome, treatment, reported term or scale."""
        original, alternative = self.original.model, self.alternative.model
        labels = [
            [contrast.label for contrast in resolved.contrasts if contrast.kind in ("arms", "combination")]
            for resolved in (self.original, self.alternative)
        ]
        return (
            len(self.tested) > 1
            or labels[0] != labels[1]
            or any(
                getattr(original, key) != getattr(alternative, key)
                for key in ("outcome", "treatment", "effect", "scale")
            )
        )


def read_requests(
    space: Space, estimator_infos: Mapping[str, EstimatorInfo], error_collector: ErrorCollector
) -> tuple[Option, ...]:
    """Parse the requests as change sets, expanding a list of values into one request for each."""
    reader = OptionReader(estimator_infos, error_collector, space.decisions)
    requests = []
    for name, raw_value in space.settings.requests.items():
        with error_collector.collect_errors(key_path := ("requests", name)):
            if not isinstance(raw_value, dict) or not raw_value:
                raise SpecValidationError("a request is a set of changes, such as {add: [IQ]} or {sample: south == 0}.")
            # A decision that the user named `test`, `show` or `expect` keeps that key.
            setting_keys = [key for key in raw_value if key in REQUEST_KEYS and key not in reader.decisions]
            settings = _read_settings({key: raw_value[key] for key in setting_keys}, key_path)
            if (
                "covariates" in raw_value
                and space.always
                and not any(decision.name == "covariates" and len(decision.options) > 1 for decision in space.decisions)
            ):
                raise SpecValidationError("`covariates` would leave the original's in. Use `add` and `drop`.")
            kinds = {decision.name: decision.kind for decision in space.decisions} | dict.fromkeys(
                [*_TERM_KEYS, "covariates"], "terms"
            )
            list_values = {
                key: items
                for key, items in raw_value.items()
                if key not in setting_keys and isinstance(items, list) and kinds.get(key) != "terms"
            }
            if not all(list_values.values()):
                raise SpecValidationError("a list is empty. Give at least one value, or remove the key.")
            for values in itertools.product(*list_values.values()):
                suffix = ", ".join(
                    truncate_text(value)
                    for value, items in zip(values, list_values.values(), strict=True)
                    if len(items) > 1
                )
                changes = {key: value for key, value in raw_value.items() if key not in setting_keys}
                changes |= dict(zip(list_values, values, strict=True))
                option = _read_request(reader, f"{name}: {suffix}" if suffix else name, changes, key_path)
                requests.append(replace(option, request=settings))
                _check_request_count(len(requests))
    return tuple(requests)


def resolve_requests(
    space: Space,
    originals: Ints,
    resolver: ModelResolver,
    error_collector: ErrorCollector,
    list_indicators: IndicatorLister = lambda factor: [],
) -> list[Request]:
    """Resolve each request against each column of `originals`."""
    requests = []
    with error_collector.collect_errors(("requests",)):
        _check_request_count(len(space.requests) * originals.shape[1])
        for codes, option in itertools.product(originals.T, space.requests):
            original_options = {
                decision.name: decision.options[code] for decision, code in zip(space.decisions, codes, strict=True)
            }
            original = resolver.resolve_model(original_options.values())
            alternative = resolver.resolve_model([*(original_options | dict(option.replacements)).values(), option])
            for term in set(map_terms(option.drop, alternative.variables)) - original.terms - alternative.terms:
                hint = f"It has: {join_names(sorted(original.terms))}." if original.terms else "It has no covariates."
                error_collector.add_error(
                    (*option.key_path, "drop"),
                    f"{truncate_text(term)} is not in the original, so it cannot be dropped. {hint}",
                )
            with error_collector.collect_errors(option.key_path):
                request = _build_request(option, original, alternative, resolver, list_indicators)
                for resolved in request.models:
                    for _, message in [
                        *find_unsupported_options(resolved, space.settings.standardize),
                        *find_model_errors(resolved, resolved.covariates),
                    ]:
                        error_collector.add_error(option.key_path, message)
                requests.append(request)
    return requests


def _build_request(
    option: Option,
    original: ResolvedModel,
    alternative: ResolvedModel,
    resolver: ModelResolver,
    list_indicators: IndicatorLister,
) -> Request:
    settings, outcome = option.request, alternative.model.outcome
    omitted: tuple[Term, ...] = ()
    if settings.expect and outcome != original.model.outcome:
        columns = set(outcome.find_columns())
        omitted = tuple(term for term in alternative.covariates if any(map(term.contains_node, columns)))
        alternative = replace(alternative, removed=alternative.removed.union(omitted))
    tested: tuple[ResolvedModel, ...] = ()
    if settings.show:
        tested = build_stage_models(alternative, settings.show, resolver.default_estimator, list_indicators)
    elif settings.test:
        tested = build_test_models(alternative, map_terms(settings.test, alternative.variables), list_indicators)
    return Request(
        option.name, original, tested[0] if tested else alternative, settings, option.series, tested, omitted
    )


def _read_settings(raw_value: Mapping[str, Any], key_path: KeyPath) -> RequestSettings:
    values: dict[str, Any] = {}
    for key, value in raw_value.items():
        if key == "test":
            values[key] = read_terms(value, (*key_path, key))
            if not values[key]:
                raise SpecValidationError("name the terms to test, as in [lead2, lead3].", (*key_path, key))
            continue
        values[key] = str(value).strip().lower().replace(" ", "_").replace("-", "_").replace("non_", "non")
        if values[key] not in (words := REQUEST_KEYS[key]):
            raise SpecValidationError(
                f"'{truncate_text(value)}' is not allowed. Write {' or '.join(words)}.", (*key_path, key)
            )
    if {"test", "show"} <= values.keys():
        raise SpecValidationError("`show` already tests the instruments. Move `test` to a request of its own.")
    return RequestSettings(**values)


def _check_request_count(request_count: int) -> None:
    if request_count > MAX_REQUESTS:
        raise SpecValidationError(
            f"the requests come to over {MAX_REQUESTS:,} models. Make the longest list a decision of the space."
        )


def _read_request(reader: OptionReader, name: str, raw_value: dict[str, Any], key_path: KeyPath) -> Option:
    """Parse one request, which may also name an option of `choices` or a block of optional covariates."""
    replacements: dict[str, Option] = {}
    block_terms: dict[str, list[Any]] = {"add": [], "drop": []}
    changes: dict[str, Any] = {}
    for key, value in raw_value.items():
        if key in _TERM_KEYS:
            for item in value if isinstance(value, list) else [value]:
                if block := reader.decisions.get(f"with_{item}"):
                    block_terms[_TERM_KEYS[key]] += block.options[1].add
                else:
                    changes.setdefault(_TERM_KEYS[key], []).append(item)
        elif key in reader.decisions and reader.decisions[key].kind == "choices":
            options = {option.name: option for option in reader.decisions[key].options}
            if str(value) not in options:
                raise SpecValidationError(
                    f"'{truncate_text(value)}' is not an option of {key}. {suggest_name(str(value), options)}",
                    (*key_path, key),
                )
            replacements[key] = options[str(value)]
        else:
            changes[key] = value
    option = reader.read_changes(name, changes, key_path)
    return replace(
        option,
        add=(*option.add, *block_terms["add"]),
        drop=(*option.drop, *block_terms["drop"]),
        replacements=replacements,
    )
