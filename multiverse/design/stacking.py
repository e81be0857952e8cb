"""One design for fits that differ in their rows, outcome or treatment."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, factorize_columns, list_distinct
from multiverse.core.design import FitStack
from multiverse.core.notes import Note, NoteCode, make_dropped_rows_note
from multiverse.core.row_masks import RowMasks
from multiverse.core.row_selection import apply_row_filters, find_singletons
from multiverse.design.builder import DesignBuilder, DesignLayout
from multiverse.design.samples import SampleSelector
from multiverse.expressions.recodings import list_mean_items
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.model import Model


class StackBuilder(DesignBuilder):
    """Builds the design of several `models` on the union of their rows.

    A missing value is replaced by another row's, which keeps a column's levels and precision. No fit uses it.
    """

    def __init__(
        self, samples: SampleSelector, model: Model, rows: Ints, models: Sequence[Model], required_terms: Sequence[Term]
    ) -> None:
        super().__init__(samples, model, rows)
        self.required_terms = required_terms
        self.models, self.plain_builder = models, DesignBuilder(samples, model, rows)

    def build_stack(
        self, terms: Sequence[Term], clusters: Sequence[Term], included: Bools, model_indices: Ints
    ) -> DesignLayout:
        """Return the design of F fits, each with the terms in `included` and the model at `model_indices`."""
        layout = self.build_layout(terms, clusters, included)
        outcomes, outcome_indices, outcome_weights = self._stack_outcomes()
        reported, reported_indices = self._stack_columns([model.treatment for model in self.models])
        masks, notes = self._drop_singletons(
            self._build_masks(terms, included, model_indices), layout.design.fixed_effects
        )
        if self.model.is_average and self.model.estimator.info.scale == "linear":
            derivatives = [self.compute_derivative(block) for block in layout.blocks]
            layout = replace(layout, design=replace(layout.design, covariate_derivatives=derivatives))
        notes = self._count_zero_weights(terms, included, model_indices) | notes
        stack = FitStack(
            outcomes=outcomes,
            outcome_indices=outcome_indices[model_indices],
            reported=reported if layout.design.effect_term is None else layout.design.effect_term[None],
            reported_indices=reported_indices[model_indices],
            masks=masks,
            outcome_weights=outcome_weights,
        )
        return replace(layout, design=replace(layout.design, stack=stack), fit_notes=notes)

    def get_values(self, node: Node) -> Floats:
        """Return the values of `node` in the rows, with none missing."""
        return self._build_complete([node]).get_values(node)

    def build_columns(self, block: Term) -> Floats:
        """Return the columns of `block`, with no value missing."""
        return self._build_complete(block.factors).build_columns(block)

    def compute_derivative(self, block: Term) -> Floats:
        """Return the change in `block` with the treatment, with no value missing."""
        return self._build_complete(block.factors).compute_derivative(block)

    def _build_complete(self, nodes: Sequence[Node]) -> DesignBuilder:
        if all(self.evaluator.get_missing_mask(node) is None for node in nodes):
            return self.plain_builder
        is_complete = self.samples.find_complete_rows(nodes)[self.rows]
        return DesignBuilder(
            self.samples, self.model, np.where(is_complete, self.rows, self.rows[is_complete.argmax()])
        )

    def _stack_outcomes(self) -> tuple[Floats, Ints, Floats | None]:
        """Return the outcomes and each model's index, or their items with weights if those are fewer."""
        indices: dict[Node, int] = {}
        model_indices = np.array([indices.setdefault(model.outcome, len(indices)) for model in self.models])
        item_lists = [list_mean_items(outcome) or (outcome,) for outcome in indices]
        if len({*items for items in item_lists}) >= len(indices):
            return np.array([self.get_values(outcome) for outcome in indices]), model_indices, None
        columns, item_indices = self._stack_columns([*items for items in item_lists])
        sizes, weights = np.array(list(map(len, item_lists))), np.zeros((len(indices), len(columns)))
        np.add.at(weights, (np.arange(len(sizes)).repeat(sizes), item_indices), 1 / sizes.repeat(sizes))
        return columns, model_indices, weights

    def _stack_columns(self, nodes: Iterable[Node]) -> tuple[Floats, Ints]:
        indices: dict[Node, int] = {}
        node_indices = np.array([indices.setdefault(node, len(indices)) for node in nodes])
        return np.array([self.get_values(node) for node in indices]), node_indices

    def _count_zero_weights(self, terms: Sequence[Term], included: Bools, model_indices: Ints) -> dict[Note, Bools]:
        """Return the notes on rows of zero weight, which the stack's rows leave out, with the fits of each."""
        rows = np.flatnonzero(self.evaluator(self.model.weights).values == 0) if self.model.weights else self.rows[:0]
        if not len(rows):
            return {}
        rows = rows[self.samples.find_complete_rows([*term.factors for term in self.required_terms])[rows]]
        builder = StackBuilder(self.samples, self.model, rows, self.models, self.required_terms)
        counts = builder._build_masks(terms, included, model_indices).row_counts
        return {
            make_dropped_rows_note(NoteCode.ZERO_WEIGHT, count): counts == count
            for count in list_distinct(counts)
            if count
        }

    def _drop_singletons(self, masks: RowMasks, fixed_effects: Sequence[Ints]) -> tuple[RowMasks, dict[Note, Bools]]:
        """Return `masks` without the rows that are alone in a fixed effect, and the fits that each note applies to."""
        by_sample = replace(masks, sample_indices=np.arange(len(masks.is_kept)))
        has_singletons = np.any(
            [(by_sample.sum_by_group(None, codes) == 1).any(axis=1) for codes in fixed_effects], axis=0
        )
        if not has_singletons.any():
            return masks, {}
        is_kept = by_sample.expand_rows()
        notes: dict[Note, Bools] = defaultdict(lambda: np.zeros(len(masks.sample_indices), bool))
        filters = [(NoteCode.SINGLETONS, partial(find_singletons, codes)) for codes in fixed_effects]
        for sample in np.flatnonzero(has_singletons):
            rows, (note,), _ = apply_row_filters(np.flatnonzero(is_kept[sample]), filters)
            is_kept[sample] = np.bincount(rows, minlength=len(self.rows))
            notes[note] |= masks.sample_indices == sample
        first_rows, cells = factorize_columns(is_kept)
        return RowMasks(cells, is_kept.take(first_rows, axis=1), masks.sample_indices), dict(notes)

    def _build_masks(self, terms: Sequence[Term], included: Bools, model_indices: Ints) -> RowMasks:
        eligible_rows, mask_indices = self.samples.list_eligible_rows(self.models)
        complete_rows = [self.samples.find_complete_rows(term.factors) for term in terms]
        filters = np.array([*eligible_rows, *complete_rows])
        filters = filters if self.has_all_rows else filters.take(self.rows, axis=1)
        incomplete = np.flatnonzero(~filters[len(eligible_rows) :].all(axis=1))
        patterns = factorize_columns(included[incomplete])[1]
        first_fits, sample_indices = factorize_columns(np.array([mask_indices[model_indices], patterns]))
        first_rows, cells = factorize_columns(filters[~filters.all(axis=1)])
        by_cell = filters.take(first_rows, axis=1)
        is_missing = (~by_cell[len(eligible_rows) + incomplete]).astype(np.float32)
        is_complete = included[np.ix_(incomplete, first_fits)].T.astype(np.float32) @ is_missing == 0
        return RowMasks(cells, by_cell[mask_indices[model_indices[first_fits]]] & is_complete, sample_indices)
