"""Which rows a model uses."""

import math
from collections.abc import Iterable

import numpy as np

from multiverse.core.arrays import Bools, Ints, factorize_columns
from multiverse.core.row_selection import RowSelection, Sample
from multiverse.design.evaluation import Evaluator
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.model import Model


class SampleSelector:
    """A selector of rows. `common_nodes` are what `missing: common` must be complete on."""

    def __init__(self, evaluator: Evaluator, common_nodes: Iterable[Node]) -> None:
        self.evaluator = evaluator
        self.common_mask = self.find_complete_rows(common_nodes)
        self.group_cache: dict[Term, Ints] = {}

    def replace_evaluator(self, evaluator: Evaluator) -> SampleSelector:
        """Return the selector for data in which values have been permuted, with the same missing values."""
        selector = SampleSelector(evaluator, ())
        selector.common_mask = self.common_mask
        selector.group_cache = {
            term: codes
            for term, codes in list(self.group_cache.items())
            if all(evaluator(node) is self.evaluator(node) for node in term.factors)
        }
        return selector

    def find_complete_rows(self, nodes: Iterable[Node]) -> Bools:
        """Return the rows in which none of the expressions is missing."""
        is_complete = np.ones(self.evaluator.dataset.row_count, bool)
        for node in set(nodes):
            if (missing_mask := self.evaluator.get_missing_mask(node)) is not None:
                is_complete &= ~missing_mask
        return is_complete

    def has_missing_values(self, term: Term, rows: Bools) -> bool:
        """Return whether `term` is missing in any of `rows`."""
        masks = (self.evaluator(factor).missing_mask for factor in term.factors)
        return any((is_missing & rows).any() for is_missing in masks if is_missing is not None)

    def estimate_column_count(self, term: Term) -> int:
        """Return the approximate number of columns of `term`."""
        columns = (self.evaluator(factor) for factor in term.factors)
        return max(math.prod(len(column.levels[1]) for column in columns if column.is_categorical) - 1, 1)

    def find_eligible_rows(self, model: Model, terms: Iterable[Term] = ()) -> Bools:
        """Return the rows that meet the conditions of `model` and are complete on it and on `terms`."""
        rows = self.find_complete_rows(
            [*(node for node, _ in model.iterate_expressions()), *(*term.factors for term in terms)]
        )
        for condition in model.conditions:
            rows &= self.evaluator(condition).is_true
        return rows & self.common_mask if model.uses_common_rows else rows

    def list_eligible_rows(self, models: Iterable[Model]) -> tuple[list[Bools], Ints]:
        """Return the eligible rows under each distinct set of requirements among `models`, and each model's index."""
        indices: dict[object, int] = {}
        masks: list[Bools] = []
        mask_indices = []
        for model in models:
            nodes = (node for node, _ in model.iterate_expressions())
            incomplete = frozenset(node for node in nodes if self.evaluator.get_missing_mask(node) is not None)
            mask_indices.append(indices.setdefault((incomplete, model.conditions, model.uses_common_rows), len(masks)))
            if mask_indices[-1] == len(masks):
                masks.append(self.find_eligible_rows(model))
        return masks, np.array(mask_indices)

    def select_rows(self, model: Model, is_eligible: Bools) -> RowSelection:
        """Return the eligible rows that the estimator of `model` keeps, with notes on the others."""
        estimator = model.estimator
        columns = estimator.list_keys("column", "condition")
        settings = estimator.build_settings(
            {key: self.evaluator(estimator.get_node(key)).values for key in columns}
            | {key: self.get_group_codes(estimator.get_terms(key)[0]) for key in estimator.list_keys("groups")}
        )
        sample = Sample(
            rows=np.flatnonzero(is_eligible),
            outcome=self.evaluator(model.outcome).values,
            weights=self.evaluator(model.weights).values if model.weights else None,
            fixed_effects=[self.get_group_codes(term) for term in model.fixed_effects],
            settings=settings,
        )
        return estimator.info.select_rows(sample)

    def count_groups(self, term: Term) -> int:
        """Return the number of groups of `term` in the whole data."""
        is_complete = self.find_complete_rows(term.factors)
        return int(self.get_group_codes(term).max(where=is_complete, initial=0)) + 1

    def get_group_codes(self, term: Term) -> Ints:
        """Return each row's group under `term`. A row in which it is missing is a group of its own."""
        if term not in self.group_cache:
            factor_codes = np.array([self.evaluator(factor).levels[0] for factor in term.factors])
            codes = factor_codes[0] if len(factor_codes) == 1 else factorize_columns(factor_codes)[1]
            is_missing = (factor_codes < 0).any(axis=0)
            self.group_cache[term] = np.where(is_missing, codes.max() + np.cumsum(is_missing), codes)
        return self.group_cache[term]
