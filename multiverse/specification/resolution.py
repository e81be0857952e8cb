"""Resolution of one option of each decision to a model, with its variables substituted."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from multiverse.core.errors import join_names
from multiverse.core.estimator_info import EstimatorInfo
from multiverse.core.settings import ColumnRole
from multiverse.core.validation import SpecValidationError
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.contrasts import apply_contrasts
from multiverse.specification.model import AVERAGE, CovarianceOption, EstimatorOption, Model, map_terms
from multiverse.specification.space import Choice, Contrast, Option


class VariableResolver:
    """A callable that substitutes definitions for variable names."""

    def __init__(self, definitions: Mapping[str, Node]) -> None:
        self.definitions = definitions
        self.resolved: dict[str, Node] = {}
        self.stack: list[str] = []

    def __call__(self, node: Node) -> Node:
        return node.rewrite_nodes(self._substitute_variable) if self.definitions else node

    def _substitute_variable(self, node: Node) -> Node:
        name = str(node.value)
        if node.op != "column" or name not in self.definitions or self.stack[-1:] == [name]:
            return node
        if name not in self.resolved:
            if name in self.stack or len(self.stack) > 20:
                cycle = join_names(self.stack)
                self.stack = []
                raise SpecValidationError(
                    f"the variables {cycle} define one another, or nest too deep. Define one from the data.",
                    node.key_path,
                )
            self.stack.append(name)
            self.resolved[name] = self(self.definitions[name])
            self.stack.pop()
        return self.resolved[name]


@dataclass(frozen=True)
class ResolvedModel:
    """The model shared by specifications that differ only in their covariates."""

    model: Model
    se_option: CovarianceOption
    choices: Mapping[str, Choice]
    variables: VariableResolver
    terms: frozenset[Term]
    removed: frozenset[Term]
    """Terms that cannot be covariates, because they are dropped or have another role in the model."""

    def get_option_name(self, decision: str) -> str:
        """Return the name of this model's option for `decision`."""
        if decision in self.choices:
            return self.choices[decision].name
        return str(self.se_option.spec) if decision == "se" else {"estimator": "ols"}.get(decision, "")

    def accepts_term(self, term: Term) -> bool:
        """Return whether `term` can be a covariate of this model."""
        estimator = self.model.estimator
        is_differenced = estimator.get_role_terms(ColumnRole.BASELINE) or estimator.get_role_terms(ColumnRole.ENTITY)
        return term not in self.removed and not (estimator.info.is_treated_only and is_differenced)

    @property
    def covariates(self) -> list[Term]:
        """The covariates that this model's options add."""
        return sorted(filter(self.accepts_term, self.terms))

    @property
    def subgroups(self) -> list[str]:
        """The names of the conditions that were expanded from `each(...)`."""
        return [choice.name for choice in self.choices.values() if choice.contrast and choice.contrast.kind == "each"]

    @property
    def contrasts(self) -> list[Contrast]:
        """Those of its choices, of which each gives the model an ensemble of its own."""
        return [choice.contrast for choice in self.choices.values() if choice.contrast]


class ModelResolver:
    """A factory of resolved models, which share their variable resolvers."""

    def __init__(self, always: tuple[Term, ...], default_method: EstimatorInfo) -> None:
        self.always = always
        self.default_estimator = EstimatorOption(default_method)
        self.variable_resolvers: dict[tuple[tuple[str, Node], ...], VariableResolver] = {}

    def resolve_model(self, options: Iterable[Option]) -> ResolvedModel:
        """Resolve `options` to a model, with later options overriding earlier ones."""
        options = list(options)
        choices = {key: choice for option in options for key, choice in option.choices.items()}
        values = {key: choice.value for key, choice in choices.items()}
        definitions = {key: choice.value for key, choice in choices.items() if choice.kind == "variable"}
        variables = self.variable_resolvers.setdefault(tuple(definitions.items()), VariableResolver(definitions))

        treatment = variables(values["treatment"])
        treatment_terms = {Term.from_factors([treatment]), Term.from_factors(_split_product(treatment))}
        effect = values["effect"].map_factors(variables) if isinstance(values.get("effect"), Term) else None
        estimator = values.get("estimator", self.default_estimator).map_expressions(variables)
        conditions = {
            variables(choice.value) for choice in choices.values() if choice.kind == "condition" and choice.value
        }
        if estimator.info.is_treated_only:
            conditions.add(Node("==", (treatment, Node("number", value=1.0))))
        model = Model(
            outcome=variables(values["outcome"]),
            treatment=treatment,
            effect=None if effect in treatment_terms else effect,
            estimator=estimator,
            conditions=tuple(sorted({*condition.flatten_operands("and") for condition in conditions}, key=str)),
            fixed_effects=map_terms(values.get("fixed_effects", ()), variables),
            weights=variables(values["weights"]) if values.get("weights") else None,
            uses_common_rows=values.get("missing", False),
            is_average=values.get("effect") == AVERAGE,
        )
        model, added_terms, removed_terms = apply_contrasts(model, choices, variables)
        se_option = values.get("se", CovarianceOption(estimator.info.default_covariance_kind))
        merged_option = Option("", (), choices, add=tuple(*option.add for option in options))
        dropped_terms = map_terms(tuple(*option.drop for option in options), variables)
        return ResolvedModel(
            model,
            CovarianceOption(se_option.kind, map_terms(se_option.clusters, variables)),
            choices,
            variables,
            added_terms.union(map_terms((*self.always, *merged_option.terms), variables)),
            frozenset(
                [
                    *treatment_terms,
                    *dropped_terms,
                    *removed_terms,
                    *model.estimator.get_role_terms(ColumnRole.ENDOGENOUS),
                    *filter(None, [effect, model.effect]),
                ]
            ),
        )


def _split_product(node: Node) -> list[Node]:
    """Return the factors of a product of two different expressions, which equals their interaction."""
    return list(node.args) if node.op == "*" and node.args[0] != node.args[1] else [node]
