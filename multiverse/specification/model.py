"""A model without its covariates, with every variable resolved."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from multiverse.core.arrays import Array
from multiverse.core.estimator_info import CovarianceSpec, Estimand, EstimatorInfo
from multiverse.core.settings import ColumnRole, EstimatorSettings
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term

type Role = Literal["number", "binary", "count", "weight", "condition", "category", "factor", "single"]
"""What an expression must evaluate to. A `factor` is a number or a category; a `single` one is a number."""
AVERAGE = "average"
_SETTING_ROLES: dict[str, Role] = {
    "terms": "factor",
    "column": "number",
    "condition": "condition",
    "groups": "category",
}


@dataclass(frozen=True)
class EstimatorOption:
    """A method with its non-default settings; a setting that refers to data holds a tuple of terms."""

    info: EstimatorInfo
    settings: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        def format_value(value: Any) -> str:
            return " + ".join(map(str, value)) if isinstance(value, tuple) else str(value).lower().removesuffix(".0")

        arguments = ", ".join(f"{key}={format_value(value)}" for key, value in self.settings)
        return f"{self.info.name}({arguments})" if arguments else self.info.name

    def get_terms(self, key: str) -> tuple[Term, ...]:
        """Return the terms of the setting `key`."""
        return tuple(dict(self.settings).get(key, ()))

    def list_keys(self, *kinds: str) -> list[str]:
        """Return the keys of the settings whose kind is in `kinds`."""
        return [key for key, _ in self.settings if self.info.settings[key].kind in kinds]

    def get_node(self, key: str) -> Node:
        """Return the expression of the `column` or `condition` setting `key`."""
        return self.get_terms(key)[0].factors[0]

    def get_role_terms(self, role: ColumnRole) -> tuple[Term, ...]:
        """Return the terms of the setting that has `role`."""
        return next((value for key, value in self.settings if self.info.settings[key].role is role), ())

    def build_settings(self, arrays: Mapping[str, Array]) -> EstimatorSettings:
        """Return the typed settings, with `arrays` for those that refer to data."""
        literals = {key: value for key, value in self.settings if not self.info.settings[key].refers_to_data}
        return self.info.settings_type(**literals, **arrays)

    @property
    def values(self) -> dict[str, Any]:
        """The settings that do not refer to data, including defaults."""
        settings = self.build_settings({})
        return {key: getattr(settings, key) for key, spec in self.info.settings.items() if not spec.refers_to_data}

    def map_expressions(self, transform: Callable[[Node], Node]) -> EstimatorOption:
        """Return a copy with `transform` applied to each expression."""
        settings = (
            (key, map_terms(value, transform) if isinstance(value, tuple) else value) for key, value in self.settings
        )
        return replace(self, settings=tuple(settings))


@dataclass(frozen=True)
class CovarianceOption:
    """An `se` option with the expressions that it clusters by."""

    kind: str
    clusters: tuple[Term, ...] = ()

    @property
    def spec(self) -> CovarianceSpec:
        """The `CovarianceSpec` that is passed to the estimator."""
        return CovarianceSpec(self.kind, tuple(map(str, self.clusters)))


@dataclass(frozen=True)
class Model:
    """Everything that determines a fit, except the covariates and the standard error."""

    outcome: Node
    treatment: Node
    effect: Term | None
    """The term whose coefficient is reported, unless it is the treatment."""
    estimator: EstimatorOption
    conditions: tuple[Node, ...]
    fixed_effects: tuple[Term, ...]
    weights: Node | None
    uses_common_rows: bool
    is_average: bool = False
    """Whether the average marginal effect is reported."""
    required: tuple[Node, ...] = ()
    """Expressions that a row must have although the model does not use them."""

    @cached_property
    def text(self) -> str:
        """The canonical text without defaults, which is hashed into `spec_id` and so must never change."""
        components = {
            "outcome": self.outcome,
            "treatment": self.treatment,
            "effect": "(average)" if self.is_average else self.effect,
            "estimator": self.estimator if self.estimator.info.name != "ols" else None,
            "sample": "; ".join(map(str, self.conditions)),
            "fixed_effects": " + ".join(map(str, self.fixed_effects)),
            "weights": self.weights,
            "missing": "common" if self.uses_common_rows else None,
            "required": "; ".join(map(str, self.required)),
        }
        return "\n".join(f"{key}: {value}" for key, value in components.items() if value)

    @property
    def scale(self) -> str:
        """The scale of the reported effect."""
        return "linear" if self.is_average else self.estimator.info.scale

    @cached_property
    def grouping_terms(self) -> tuple[Term, ...]:
        """A panel's units or a mixed model's groups, whose rows are not independent under any `se` option."""
        return tuple(*self.estimator.get_terms(key) for key in self.estimator.list_keys("groups"))

    def split_estimand(self) -> tuple[Model, Estimand]:
        """Return the model that is fitted and the estimand reported, so that models can share a fit."""
        if self.is_average and Estimand.AVERAGE_EFFECT in self.estimator.info.estimands:
            return replace(self, is_average=False), Estimand.AVERAGE_EFFECT
        return self, Estimand.COEFFICIENT

    def iterate_expressions(self) -> Iterator[tuple[Node, Role]]:
        """Yield every expression that must be non-missing in a row, with its role."""
        return iter(self._expressions)

    @cached_property
    def _expressions(self) -> list[tuple[Node, Role]]:
        return list(self._generate_expressions())

    def _generate_expressions(self) -> Iterator[tuple[Node, Role]]:
        yield self.outcome, self.estimator.info.outcome_type
        yield self.treatment, self.estimator.info.treatment_type
        if self.weights:
            yield self.weights, "weight"
        yield from ((condition, "condition") for condition in self.conditions)
        yield from ((factor, "category") for term in self.fixed_effects for factor in term.factors)
        yield from ((factor, "single") for factor in (self.effect.factors if self.effect else ()))
        yield from ((node, "category") for node in self.required)
        for key in self.estimator.list_keys(*_SETTING_ROLES):
            role = _SETTING_ROLES[self.estimator.info.settings[key].kind]
            yield from ((factor, role) for term in self.estimator.get_terms(key) for factor in term.factors)


def map_terms(terms: tuple[Term, ...], transform: Callable[[Node], Node]) -> tuple[Term, ...]:
    """Apply `transform` to each factor, and return the distinct terms in canonical order."""
    return tuple(sorted({term.map_factors(transform) for term in terms}))
