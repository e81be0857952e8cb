"""The arrays that an estimator is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Self

from multiverse.core.arrays import Bools, Floats, Ints, renumber_codes
from multiverse.core.row_masks import RowMasks
from multiverse.core.settings import EstimatorSettings


@dataclass(frozen=True)
class FitStack:
    """The outcome, reported column and rows of each of F fits that share one design."""

    outcomes: Floats
    """(outcomes, rows)"""
    outcome_indices: Ints
    reported: Floats
    """(treatments, rows)"""
    reported_indices: Ints
    masks: RowMasks
    outcome_weights: Floats | None = None
    """(composites, outcomes). If given, `outcome_indices` refer to these weighted means of `outcomes`."""

    def take_rows(self, rows: Ints) -> Self:
        """Return the stack on `rows`, which may repeat."""
        outcomes, reported = self.outcomes.take(rows, axis=1), self.reported.take(rows, axis=1)
        return replace(self, outcomes=outcomes, reported=reported, masks=self.masks.take_rows(rows))

    def select_fits(self, fits: Ints) -> Self:
        """Return the stack of `fits`."""
        return replace(
            self,
            outcome_indices=self.outcome_indices[fits],
            reported_indices=self.reported_indices[fits],
            masks=self.masks.select_fits(fits),
        )


@dataclass(frozen=True)
class Design[SettingsT: EstimatorSettings = Any]:
    """The complete rows of models that differ only in their covariates, unless there is a `stack`.

    A block is one term's columns, of shape (columns, rows). Group codes are consecutive from 0.
    """

    outcome: Floats
    treatment: Floats
    covariates: Sequence[Floats]
    settings: SettingsT
    effect_term: Floats | None = None
    """The column whose coefficient is reported, where that is not the treatment."""
    is_effect_term_endogenous: bool = False
    weights: Floats | None = None
    fixed_effects: Sequence[Ints] = ()
    clusters: Mapping[str, Ints] = field(default_factory=dict)
    covariate_derivatives: Sequence[Floats] | None = None
    """For the average effect of a nonlinear model or a stack: the change in each covariate block with the treatment."""
    is_treatment_binary: bool = False
    stack: FitStack | None = None
    """Only for an estimator that declares `stacked_parts`. It may fail any fit, which then gets a design of its own."""

    @property
    def masks(self) -> RowMasks | None:
        """Each fit's rows, unless all have all."""
        return self.stack.masks if self.stack else None

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.outcome)

    @property
    def reported_column(self) -> Floats:
        """The column whose coefficient is reported."""
        return self.treatment if self.effect_term is None else self.effect_term

    def take_rows(self, rows: Ints) -> Self:
        """Return the design on `rows`, which may repeat."""

        def take_values(values: Floats) -> Floats:
            return values.take(rows, axis=-1)

        def take_codes(codes: Ints) -> Ints:
            return renumber_codes(codes[rows])

        derivatives = self.covariate_derivatives
        settings = self.settings.map_arrays(take_values, "terms", "column", "condition")
        return replace(
            self,
            outcome=self.outcome[rows],
            treatment=self.treatment[rows],
            covariates=list(map(take_values, self.covariates)),
            settings=settings.map_arrays(take_codes, "groups"),
            effect_term=None if self.effect_term is None else self.effect_term[rows],
            weights=None if self.weights is None else self.weights[rows],
            fixed_effects=list(map(take_codes, self.fixed_effects)),
            clusters={name: take_codes(codes) for name, codes in self.clusters.items()},
            covariate_derivatives=None if derivatives is None else list(map(take_values, derivatives)),
            stack=self.stack.take_rows(rows) if self.stack else None,
        )

    def select_fits(self, fits: Ints) -> Self:
        """Return the design for some of the fits that it was built for."""
        return replace(self, stack=self.stack.select_fits(fits)) if self.stack else self

    def select_covariates(self, is_selected: Bools) -> Self:
        """Return the design with the covariate blocks that `is_selected` marks."""
        derivatives = self.covariate_derivatives
        return replace(
            self,
            covariates=list(compress(self.covariates, is_selected)),
            covariate_derivatives=None if derivatives is None else list(compress(derivatives, is_selected)),
        )


def build_treatment_design(treatment: Floats) -> Design[EstimatorSettings]:
    """Return the design whose outcome is `treatment`, for a model of selection into it."""
    return Design(treatment, treatment, [], EstimatorSettings())
