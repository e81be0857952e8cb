"""The conversion of models and terms to the arrays that estimators take."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, renumber_codes
from multiverse.core.design import Design
from multiverse.core.notes import Note
from multiverse.core.settings import ColumnRole, EstimatorSettings
from multiverse.design.marginal_effects import differentiate_product
from multiverse.design.polynomials import CenteredPower, center_power
from multiverse.design.samples import SampleSelector
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.model import Model


@dataclass(frozen=True)
class BlockSelection:
    """Which covariate blocks follow from which of the spec's terms."""

    source_terms: Mapping[Term, list[int]]
    """For each block as written, the indices of the terms that bring it."""
    centered: Mapping[Term, CenteredPower]
    """The blocks that a centred power replaces, in the models that have its lower powers."""

    def select_blocks(self, blocks: Sequence[Term], terms: Bools) -> Bools:
        """Return which `blocks` each model has, given `terms` of shape (terms, models)."""
        is_declared = {block: terms[indices].any(axis=0) for block, indices in self.source_terms.items()}
        selected = dict(is_declared)
        for block, power in self.centered.items():
            is_replaced = np.all([is_declared[term] for term in (block, *power.required)], axis=0)
            selected[block] = is_declared[block] & ~is_replaced
            selected[power.term] = is_replaced | is_declared.get(power.term, False)
        return np.array([selected[block] for block in blocks], bool).reshape(len(blocks), terms.shape[1])

    def list_blocks(self, terms: Bools) -> list[Term]:
        """Return the blocks that any of the models in `terms` has."""
        blocks = list(dict.fromkeys([*self.source_terms, *(power.term for power in self.centered.values())]))
        if not self.centered:
            return blocks
        return list(itertools.compress(blocks, self.select_blocks(blocks, terms).any(axis=1)))


@dataclass(frozen=True)
class DesignLayout:
    """A design, and how its covariate blocks relate to the spec's terms."""

    design: Design
    blocks: Sequence[Term]
    selection: BlockSelection
    fit_notes: Mapping[Note, Bools] = field(default_factory=dict)
    """In a stack, each note on dropped rows, with the fits that it applies to."""

    def select_blocks(self, terms: Bools) -> Bools:
        """Return which blocks each model has, given `terms` of shape (terms, models)."""
        return self.selection.select_blocks(self.blocks, terms)


class DesignBuilder:
    """Builds the designs of one model on some of the rows."""

    def __init__(self, samples: SampleSelector, model: Model, rows: Ints) -> None:
        self.samples = samples
        self.evaluator = samples.evaluator
        self.model = model
        self.rows = rows
        self.has_all_rows = len(rows) == self.evaluator.dataset.row_count and bool((rows[1:] > rows[:-1]).all())
        self.reported_terms = {Term.from_factors([model.treatment]), *([model.effect] if model.effect else [])}

    def build_layout(
        self, terms: Sequence[Term], clusters: Sequence[Term], included: Bools | None = None
    ) -> DesignLayout:
        """Return the design with the covariates `terms`, for the models in `included` or else the one with all."""
        model, effect = self.model, self.model.effect
        selection = self._plan_blocks(terms)
        blocks = selection.list_blocks(np.ones((len(terms), 1), bool) if included is None else included)
        needs_derivatives = model.is_average and model.estimator.info.scale != "linear"
        endogenous = model.estimator.get_role_terms(ColumnRole.ENDOGENOUS)
        design = Design(
            outcome=self.get_values(model.outcome),
            treatment=self.get_values(model.treatment),
            covariates=[self.build_regressors(block) for block in blocks],
            settings=self._build_settings(),
            effect_term=self.build_columns(effect)[0] if effect else None,
            is_effect_term_endogenous=bool(effect and (effect.contains_node(model.treatment) or effect in endogenous)),
            covariate_derivatives=[self.compute_derivative(block) for block in blocks] if needs_derivatives else None,
            is_treatment_binary=model.is_average and self.evaluator(model.treatment).is_binary,
            weights=self.get_values(model.weights) if model.weights else None,
            fixed_effects=[self.get_group_codes(term) for term in model.fixed_effects],
            clusters={str(term): self.get_group_codes(term) for term in clusters},
        )
        return DesignLayout(design, blocks, selection)

    def _build_settings(self) -> EstimatorSettings:
        estimator = self.model.estimator
        return estimator.build_settings(
            {key: self._build_setting_columns(key) for key in estimator.list_keys("terms")}
            | {key: self.get_values(estimator.get_node(key)) for key in estimator.list_keys("column", "condition")}
            | {key: self.get_group_codes(estimator.get_terms(key)[0]) for key in estimator.list_keys("groups")}
        )

    def get_values(self, node: Node) -> Floats:
        """Return the values of `node` in the rows."""
        values = self.evaluator(node).values
        return values if self.has_all_rows else values[self.rows]

    def get_group_codes(self, term: Term) -> Ints:
        """Return the groups of `term` in the rows, coded from 0."""
        return renumber_codes(self.samples.get_group_codes(term)[self.rows])

    def expand_terms(self, terms: Sequence[Term], keep_reported: bool = False) -> list[Term]:
        """Return `terms` as disjoint blocks: the numbers times the contrasts of each subset of the categories.

        So `x:C(g)` spans what it does in R, with or without `x` beside it.
        """
        blocks = []
        for term in terms:
            categories = [factor for factor in term.factors if self.evaluator(factor).is_categorical]
            numbers = [factor for factor in term.factors if factor not in categories]
            for size in range(0 if numbers else 1, len(categories) + 1):
                blocks += [
                    Term.from_factors([*numbers, *subset]) for subset in itertools.combinations(categories, size)
                ]
        return [block for block in dict.fromkeys(blocks) if keep_reported or block not in self.reported_terms]

    def list_covariate_blocks(self, terms: Sequence[Term]) -> list[Term]:
        """Return the blocks of the covariates `terms`, except those that are endogenous."""
        return self._plan_blocks(terms).list_blocks(np.ones((len(terms), 1), bool))

    def _plan_blocks(self, terms: Sequence[Term]) -> BlockSelection:
        endogenous = self.expand_terms(self.model.estimator.get_role_terms(ColumnRole.ENDOGENOUS))
        source_terms: dict[Term, list[int]] = {}
        for index, term in enumerate(terms):
            for block in set(self.expand_terms([term])).difference(endogenous):
                source_terms.setdefault(block, []).append(index)
        implied = set(self.model.fixed_effects)
        # Centring changes the coefficients of the lower powers, but not the average effect.
        if self.model.is_average and self.model.estimator.info.scale == "linear":
            implied.add(Term.from_factors([self.model.treatment]))
        powers = {block: center_power(block, self.evaluator, implied) for block in sorted(source_terms)}
        centered = {
            block: power for block, power in powers.items() if power and source_terms.keys() >= set(power.required)
        }
        return BlockSelection(dict(sorted(source_terms.items())), centered)

    def _build_setting_columns(self, key: str) -> Floats:
        is_endogenous = self.model.estimator.info.settings[key].role is ColumnRole.ENDOGENOUS
        build_block = self.build_regressors if is_endogenous else self.build_columns
        return np.vstack([np.empty((0, len(self.rows))), *map(build_block, self.list_setting_blocks(key))])

    def list_setting_blocks(self, key: str) -> list[Term]:
        """Return the blocks of the setting `key`. Endogenous ones exclude the reported terms, which a design holds."""
        spec = self.model.estimator.info.settings.get(key)
        is_endogenous = spec is not None and spec.role is ColumnRole.ENDOGENOUS
        return self.expand_terms(self.model.estimator.get_terms(key), keep_reported=not is_endogenous)

    def list_column_names(self, block: Term) -> list[str]:
        """Return the names of the columns of `block`."""
        numbers, categories, cells, coded_cells = self._split_factors(block)
        if not categories:
            return [str(block)]
        distinct_cells, first_indices = np.unique(cells, return_index=True)
        return [
            ":".join([*map(str, numbers), *(f"{factor}[{self._format_level(factor, row)}]" for factor in categories)])
            for row in self.rows[first_indices][np.isin(distinct_cells, coded_cells)]
        ]

    def _format_level(self, factor: Node, row: int) -> str:
        column = self.evaluator(factor)
        return column.labels.get(column.values[row], repr(float(column.decimal_values[row])).removesuffix(".0"))

    def build_columns(self, block: Term) -> Floats:
        """Return the columns of `block`, of shape (columns, rows)."""
        numbers, categories, cells, coded_cells = self._split_factors(block)
        product = (
            self.get_values(numbers[0])
            if len(numbers) == 1
            else np.prod([self.get_values(node) for node in numbers], axis=0)
        )
        return np.asarray((coded_cells[:, None] == cells) * product, float) if categories else np.asarray(product)[None]

    def build_regressors(self, block: Term) -> Floats:
        """Return the columns of `block` as regressors.

        Subtracting their mean slope times the treatment makes the treatment's coefficient the average effect.
        """
        model = self.model
        if not (model.is_average and model.estimator.info.scale == "linear" and block.contains_node(model.treatment)):
            return self.build_columns(block)
        mean = np.average(
            self.compute_derivative(block), axis=1, weights=self.get_values(model.weights) if model.weights else None
        )
        return np.asarray(self.build_columns(block) - mean[:, None] * self.get_values(model.treatment))

    def compute_derivative(self, block: Term) -> Floats:
        """Return the change in `block` with the treatment: from 0 to 1 if it is binary, or else the derivative."""
        numbers, categories, cells, coded_cells = self._split_factors(block)
        change = differentiate_product(self.evaluator, numbers, self.model.treatment)[self.rows]
        return np.asarray((coded_cells[:, None] == cells) * change if categories else change[None])

    def _split_factors(self, block: Term) -> tuple[list[Node], list[Node], Ints, Ints]:
        """Return the numeric and categorical factors, each row's cell of the categories, and the cells with columns."""
        numeric = {*(self.model.effect.factors if self.model.effect else ()), self.model.treatment}
        categories = [
            factor for factor in block.factors if self.evaluator(factor).is_categorical and factor not in numeric
        ]
        numbers = [factor for factor in block.factors if factor not in categories]
        if not categories:
            return numbers, categories, self.rows, self.rows[:0]
        # The reference level gives the reported coefficient its meaning, so there it may not vary with the sample.
        is_fixed = Term.from_factors(numbers) in self.reported_terms
        is_contrast = np.ones(len(self.rows), bool)
        for factor in categories:
            codes = self.evaluator(factor).levels[0][self.rows]
            is_contrast &= codes != (0 if is_fixed else codes.min())
        cells = self.samples.get_group_codes(Term.from_factors(categories))[self.rows]
        return numbers, categories, cells, np.flatnonzero(np.bincount(cells[is_contrast]))
