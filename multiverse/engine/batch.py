"""A batch: the fits that share one design."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from multiverse.core.arrays import Bools, Ints, group_indices_by_code
from multiverse.core.estimator import Estimator
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.core.row_selection import RowSelection
from multiverse.core.run_cache import RunCache
from multiverse.design.builder import DesignBuilder, DesignLayout
from multiverse.design.samples import SampleSelector
from multiverse.design.stacking import StackBuilder
from multiverse.expressions.terms import Term
from multiverse.specification.model import CovarianceOption, Model

_MIN_SLOW_FIT_SECONDS, _MAX_SHORT_ROWS = 2e-3, 30_000


@dataclass(frozen=True)
class Batch:
    """F fits, and the specifications that they serve.

    They have one model and one set of rows, unless the batch is a stack.
    """

    estimator: Estimator
    models: Sequence[Model]
    """Without an average effect that is only an estimand. A stack's differ in their rows, outcome or treatment."""
    model_indices: Ints
    """(F,)"""
    se_options: Sequence[CovarianceOption]
    required_terms: Sequence[Term]
    """The terms with missing values that all of the fits need, which decide the rows."""
    terms: Sequence[Term]
    included: Bools
    """(terms, F)"""
    estimands: Ints
    """(F,)"""
    spec_indices: Ints
    """The specifications served. The next two give each one's fit and `se` option."""
    fit_indices: Ints
    covariance_indices: Ints
    cache: RunCache
    is_stack: bool = False
    seconds: float = 0.0
    row_count: int = 0
    """The approximate number of rows."""

    @property
    def model(self) -> Model:
        """The first model, with the average effect if any fit reports it, since that design serves both estimands."""
        return replace(self.models[0], is_average=True) if self.estimands.any() else self.models[0]

    @property
    def covariance_specs(self) -> list[CovarianceSpec]:
        """The `se` options, as estimators take them."""
        return [option.spec for option in self.se_options]

    @property
    def holds_gil(self) -> bool:
        """Whether its time is spent in Python, as where each fit takes many short array operations."""
        is_slow = self.seconds > _MIN_SLOW_FIT_SECONDS * len(self.estimands)
        return self.estimator.info.holds_gil or (is_slow and self.row_count < _MAX_SHORT_ROWS)

    def select_rows(self, samples: SampleSelector) -> RowSelection:
        """Return the rows used, with notes on any dropped. A stack's are those that any of its models can use."""
        if not self.is_stack:
            return samples.select_rows(self.model, samples.find_eligible_rows(self.model, self.required_terms))
        required = [*self.required_terms, *compress(self.terms, self.included.all(axis=1))]
        is_used = samples.find_complete_rows([*term.factors for term in required])
        if self.model.weights:
            is_used &= samples.evaluator(self.model.weights).values != 0
        return RowSelection(np.flatnonzero(is_used & np.any(samples.list_eligible_rows(self.models)[0], axis=0)), [])

    def build_layout(self, samples: SampleSelector, rows: Ints, clusters: Sequence[Term] = ()) -> DesignLayout:
        """Return the design on `rows`, with the batch's cluster variables and `clusters`."""
        all_clusters = sorted({*clusters, *(*option.clusters for option in self.se_options)})
        if self.is_stack:
            builder = StackBuilder(samples, self.model, rows, self.models, self.required_terms)
            return builder.build_stack(self.terms, all_clusters, self.included, self.model_indices)
        return DesignBuilder(samples, self.model, rows).build_layout(self.terms, all_clusters, self.included)

    def select_fits(self, fits: Ints) -> Batch:
        """Return the batch that makes only `fits`. Its indices of specifications no longer apply."""
        if len(fits) == len(self.estimands):
            return self
        return replace(
            self,
            model_indices=self.model_indices[fits],
            included=self.included[:, fits],
            estimands=self.estimands[fits],
            seconds=self.seconds * len(fits) / len(self.estimands),
        )

    def partition_fits(self, codes: Ints) -> Iterator[Batch]:
        """Yield a batch for each of the fits' `codes` except -1, with only the models, terms and options it uses."""
        if not codes.any():
            yield self
            return
        fit_groups, new_indices = dict(group_indices_by_code(codes + 1)), np.empty(len(codes), np.intp)
        for code, members in group_indices_by_code(codes[self.fit_indices] + 1):
            if not code:
                continue
            fits = fit_groups[code]
            new_indices[fits] = np.arange(len(fits))
            included = self.included.take(fits, axis=1)
            is_used = included.any(axis=1)
            models, model_indices = _select_used(self.models, self.model_indices[fits])
            se_options, covariance_indices = _select_used(self.se_options, self.covariance_indices[members])
            yield replace(
                self,
                models=models,
                model_indices=model_indices,
                se_options=se_options,
                terms=list(compress(self.terms, is_used)),
                included=included[is_used],
                estimands=self.estimands[fits],
                spec_indices=self.spec_indices[members],
                fit_indices=new_indices[self.fit_indices[members]],
                covariance_indices=covariance_indices,
                seconds=self.seconds * len(fits) / len(codes),
            )


def _select_used[Item](items: Sequence[Item], indices: Ints) -> tuple[Sequence[Item], Ints]:
    if len(items) == 1:
        return items, indices
    used = np.flatnonzero(np.bincount(indices))
    return [items[index] for index in used.tolist()], np.searchsorted(used, indices)
