"""Assignment of specifications to ensembles."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from multiverse.core.arrays import Bools, Ints, factorize_columns, group_indices_by_code, list_distinct
from multiverse.core.errors import truncate_text
from multiverse.core.settings import ColumnRole
from multiverse.core.snippets import format_setting
from multiverse.core.validation import ErrorCollector
from multiverse.specification.codings import ColumnEvaluator, compute_coding_keys
from multiverse.specification.enumerated_space import EnumeratedSpace
from multiverse.specification.families import classify_model, format_family_name
from multiverse.specification.resolution import ResolvedModel
from multiverse.specification.rules import Rules
from multiverse.specification.schema import PublishedResult
from multiverse.specification.space import Space
from multiverse.specification.specifications import Specifications


@dataclass(frozen=True)
class PublishedOriginal:
    """A published result, and the indices of the families that its `when` rule matches."""

    result: PublishedResult
    family_indices: frozenset[int]


@dataclass(frozen=True)
class ContrastSet:
    """The `ensembles` of the arms of `variable`, or of its levels as a moderator or as subgroups."""

    kind: str
    variable: str
    name: str
    ensembles: list[int]


@dataclass(frozen=True)
class EnsembleGrouping:
    """The names of the ensembles and of their families, and each specification's index among both."""

    names: Sequence[str]
    ensemble_indices: Ints
    family_names: Sequence[str]
    """Unique within an ensemble."""
    family_indices: Ints
    published: dict[int, PublishedOriginal]
    warnings: Sequence[str]
    contrast_sets: Sequence[ContrastSet]


def group_specifications(
    space: Space,
    rules: Rules,
    enumerated_space: EnumeratedSpace,
    evaluate: ColumnEvaluator,
    error_collector: ErrorCollector,
) -> EnsembleGrouping:
    """Group specifications by estimand, or by `ensemble.by`, never pooling effects on different scales."""
    specifications = enumerated_space.specifications
    resolved_models = specifications.models
    by_decisions = [(i, decision) for i, decision in enumerate(space.decisions) if decision.name in (rules.by or ())]
    undeclared_names = [name for name in rules.by or () if name not in [decision.name for _, decision in by_decisions]]

    # A linear coefficient is its own average effect, unless a covariate contains the treatment.
    treatments = {resolved.model.treatment for resolved in resolved_models}
    other_terms = [
        *specifications.terms,
        *(*resolved.model.estimator.get_role_terms(ColumnRole.ENDOGENOUS) for resolved in resolved_models),
    ]
    linear_effects = {
        (resolved.model.estimator, resolved.model.is_average)
        for resolved in resolved_models
        if resolved.model.scale == "linear"
    }
    has_both_effects = len(linear_effects) > len(dict(linear_effects))
    averages_differ = has_both_effects or any(term.contains_node(node) for term in other_terms for node in treatments)

    original_models = [
        *(specifications.list_models(index[None]) for index in np.flatnonzero(enumerated_space.is_original)),
        *(specifications.list_models(rule.matches(enumerated_space.codes)) for rule, _ in rules.published),
    ]
    coding_keys: Sequence[object] = (
        [(resolved.model.outcome, resolved.model.treatment, resolved.model.effect) for resolved in resolved_models]
        if space.is_format_1
        else compute_coding_keys(resolved_models, original_models, evaluate, space.settings.standardize)
    )
    estimands = [
        (coding_key, resolved.model.is_average and averages_differ)
        for coding_key, resolved in zip(coding_keys, resolved_models, strict=True)
    ]

    def build_group_key(resolved: ResolvedModel, estimand: object) -> tuple[object, ...]:
        components = (
            (estimand, *(contrast.label for contrast in resolved.contrasts))
            if rules.by is None
            else tuple(map(resolved.get_option_name, undeclared_names))
        )
        return resolved.model.scale, *components

    codes_by_key: dict[tuple[object, ...], int] = {}
    key_codes = np.array(
        [
            codes_by_key.setdefault(key, len(codes_by_key))
            for key in map(build_group_key, resolved_models, estimands, strict=True)
        ]
    )[specifications.model_indices]
    first_indices, ensemble_indices = factorize_columns(
        np.array([key_codes, *(enumerated_space.codes[i] for i, _ in by_decisions)])
    )

    members = [indices for _, indices in group_indices_by_code(ensemble_indices)]

    def format_name(ensemble_index: int, use_expressions: bool) -> str:
        index, models = first_indices[ensemble_index], specifications.list_models(members[ensemble_index])
        resolved = resolved_models[specifications.model_indices[index]]
        model = resolved.model
        components = [
            f"{decision.name}: {decision.options[enumerated_space.codes[i, index]].name}"
            for i, decision in by_decisions
        ]
        components += [
            f"{name}: {resolved.get_option_name(name)}" for name in undeclared_names if resolved.get_option_name(name)
        ]
        if rules.by is None:
            components = [" ~ ".join(_format_role(models, role, use_expressions) for role in ("outcome", "treatment"))]
            if (effect := resolved.choices.get("effect")) and effect.contrast:
                components.append(effect.contrast.label)
            elif model.effect:
                has_codings = len({other.model.effect for other in models}) > 1
                components.append(f"term({resolved.choices['effect'].value if has_codings else model.effect})")
            elif model.is_average and averages_differ:
                components.append("average")
            components += resolved.subgroups
        if model.scale != "linear":
            components.append(model.scale)
        return ", ".join(components) or "all"

    short_names = [format_name(index, False) for index in range(len(members))]
    counts = Counter(short_names)
    names = [text if counts[text] == 1 else format_name(i, True) for i, text in enumerate(short_names)]
    counts = Counter(names)
    names = [text if counts[text] == 1 else f"{text} ({i + 1})" for i, text in enumerate(names)]

    family_names, family_indices = (
        ([""], np.zeros_like(ensemble_indices))
        if space.is_format_1
        else _assign_families(specifications, ensemble_indices)
    )
    warnings, published = [], {}
    for ensemble_index, indices in enumerate(members):
        label = truncate_text(names[ensemble_index])
        if enumerated_space.is_original[indices].sum() > 1:
            error_collector.add_error(
                ("original",),
                f"ensemble '{label}' would hold several originals. Name the original's outcome and treatment.",
            )
        matching_results = [
            PublishedOriginal(result, frozenset(np.unique(family_indices[indices[is_match]]).tolist()))
            for rule, result in rules.published
            if (is_match := rule.matches(enumerated_space.codes[:, indices])).any()
        ]
        if len(matching_results) > 1:
            error_collector.add_error(
                ("original",), f"several published results apply to ensemble '{label}'. Narrow their `when` rules."
            )
        if matching_results:
            published[ensemble_index] = matching_results[0]
        model_indices = list_distinct(specifications.model_indices[indices])
        if (
            len({(estimands[index], *_list_contrast_labels(resolved_models[index])) for index in model_indices}) > 1
            and not space.settings.standardize
        ):
            warnings.append(
                f"ensemble.by pools different outcomes, treatments or effects in '{label}'. They must share "
                "their units."
            )
    if len(names) > 1 and any(not rule.allowed for rule, _ in rules.published):
        example = format_setting("when", _build_selector(space, enumerated_space.codes, ensemble_indices == 0))
        error_collector.add_error(
            ("original",), f"there are {len(names)} ensembles, so say which one this is for, as in {example}."
        )
    leading = specifications.model_indices[first_indices].tolist()
    contrast_sets = (
        _collect_contrast_sets([(resolved_models[i], estimands[i]) for i in leading], names) if rules.by is None else []
    )
    return EnsembleGrouping(names, ensemble_indices, family_names, family_indices, published, warnings, contrast_sets)


def _list_contrast_labels(resolved: ResolvedModel) -> list[str]:
    return [contrast.label for contrast in resolved.contrasts if contrast.kind != "each"]


def _collect_contrast_sets(
    ensembles: Sequence[tuple[ResolvedModel, tuple[Any, bool]]], names: Sequence[str]
) -> list[ContrastSet]:
    """Return each set of ensembles that differ only in one contrast's level, given a model and estimand of each."""
    sets: dict[object, ContrastSet] = {}
    for index, (resolved, (coding_key, is_average)) in enumerate(ensembles):
        for contrast in resolved.contrasts:
            if contrast.is_tested and contrast.kind != "combination":
                codings = (coding_key[0], *coding_key[2:]) if contrast.kind == "arms" else coding_key
                others = [other.label for other in resolved.contrasts if other is not contrast]
                key = (contrast.kind, contrast.variable, resolved.model.scale, is_average, codings, *others)
                name = names[index].replace(f", {contrast.label}", "")
                if contrast.kind == "arms":
                    name = names[index].replace(f"~ {contrast.label}", f"~ {contrast.variable}")
                sets.setdefault(key, ContrastSet(contrast.kind, str(contrast.variable), name, [])).ensembles.append(
                    index
                )
    return [contrast_set for contrast_set in sets.values() if len(contrast_set.ensembles) > 1]


def _format_role(models: Sequence[ResolvedModel], role: str, use_expressions: bool) -> str:
    """Name the outcome or the treatment of `models` by its first coding, with their count if the names differ."""
    scales = {scale.name if scale else None for scale in (resolved.choices[role].scale for resolved in models)}
    if len(scales) == 1 and (scale_name := scales.pop()) and not use_expressions:
        return scale_name
    expressions = dict.fromkeys(str(getattr(resolved.model, role)) for resolved in models)
    first, *others = expressions if use_expressions else dict.fromkeys(other.get_option_name(role) for other in models)
    return f"{first} ({len(expressions)} codings)" if others and len(expressions) > 1 else first


def _assign_families(specifications: Specifications, ensemble_indices: Ints) -> tuple[list[str], Ints]:
    """Return the names of every ensemble's families, and the index of each specification among them."""
    model_families = [classify_model(resolved.model) for resolved in specifications.models]
    codes_by_family = {family: code for code, family in enumerate(dict.fromkeys(model_families))}
    codes = np.array([codes_by_family[family] for family in model_families])[specifications.model_indices]
    first_indices, family_indices = factorize_columns(np.array([ensemble_indices, codes]))
    families = [model_families[index] for index in specifications.model_indices[first_indices]]
    names = [""] * len(families)
    for _, members in group_indices_by_code(ensemble_indices[first_indices]):
        for index in members:
            names[index] = format_family_name(families[index], [families[member] for member in members])
    return names, family_indices


def _build_selector(space: Space, codes: Ints, is_member: Bools) -> dict[str, object]:
    """Return a rule that names the options of the `is_member` specifications, where others have different ones."""
    rule: dict[str, object] = {}
    for decision, row in zip(space.decisions, codes, strict=True):
        member_codes = np.unique(row[is_member])
        if not np.isin(row, member_codes).all():
            names = [decision.options[code].name for code in member_codes]
            rule[decision.name] = names[0] if len(names) == 1 else names
    return rule
