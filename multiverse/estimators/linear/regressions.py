"""The OLS or 2SLS regressions of one design."""

from collections.abc import Iterator

import numpy as np

from multiverse.core.arrays import Bools, Ints
from multiverse.core.design import Design
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.core.failures import FailureCode, FitError
from multiverse.estimators.linear.solutions import Solution, TwoStageSolver, solve_ols
from multiverse.numerics.linear_covariance import CovarianceCache
from multiverse.numerics.reduction import ColumnReduction
from multiverse.numerics.stacked_reduction import StackedReduction, attach_within_masks
from multiverse.numerics.subsets import Residuals


class RegressionBatch:
    """Iterates over the models of a design in chunks, yielding their indices, residuals and solutions."""

    def __init__(
        self,
        design: Design,
        included: Bools,
        is_instrumented: bool,
        needs_projections: bool = False,
        keeps_intercept: bool = False,
    ) -> None:
        blocks = list(design.covariates)
        if design.effect_term is not None and not is_instrumented:
            blocks.append(design.treatment[None])
            included = np.vstack([included, np.ones(included.shape[1], bool)])
        self.two_stage = TwoStageSolver(design) if is_instrumented else None
        targets = self.two_stage.targets if self.two_stage else np.vstack([design.reported_column, design.outcome])
        design = attach_within_masks(design)
        reduction_type = StackedReduction if design.stack else ColumnReduction
        self.reduction = reduction = reduction_type(
            design, blocks, included, targets, needs_projections, keeps_intercept
        )
        self.covariance_cache = CovarianceCache(design, reduction, included.shape[1])
        if design.row_count <= reduction.absorber.rank + 1:
            raise FitError(FailureCode.TOO_FEW_ROWS)
        if not reduction.scales[0].any():
            raise FitError(FailureCode.CONSTANT_TREATMENT)
        if not reduction.scales[1].any():
            raise FitError(FailureCode.CONSTANT_OUTCOME)
        if (reduction.lengths[0] <= reduction.tolerances[-2]).all():
            raise FitError(FailureCode.ABSORBED_TREATMENT)
        self.scale_factors = reduction.scales[1] / reduction.scales[0]
        """(F,): each converts a coefficient on the scaled columns to the data's units."""

    def count_absorbed_parameters(self, residuals: Residuals) -> Ints:
        """Return the rank of the intercept and the fixed effects in the rows of each model of `residuals`."""
        return self.covariance_cache.count_absorbed_parameters(CovarianceSpec("classical"), residuals.masks)

    def __iter__(self) -> Iterator[tuple[Ints, Residuals, Solution]]:
        solve = self.two_stage.solve_models if self.two_stage else solve_ols
        for models, residuals in self.reduction.iterate_residuals():
            yield models, residuals, solve(residuals, self.reduction.tolerances)
