"""The reasons why a model can fail, and the exceptions that carry them."""

from enum import IntEnum

import numpy as np

from multiverse.core.arrays import Bools, Ints
from multiverse.core.notes import Note


class FailureCode(IntEnum):
    """The reason why a model has no result."""

    NONE = 0
    TOO_FEW_ROWS = 1
    CONSTANT_TREATMENT = 2
    ABSORBED_TREATMENT = 3
    COLLINEAR_TREATMENT = 4
    CONSTANT_OUTCOME = 5
    PERFECT_FIT = 6
    NOT_IDENTIFIED = 7
    PERFECT_FIRST_STAGE = 8
    SINGLE_CLUSTER = 9
    SINGLE_TREATED_CLUSTER = 10
    SINGLE_TREATED_ROW = 11
    VARIANCE_NOT_POSITIVE = 12
    NOT_CONVERGED = 13
    TOO_MANY_LEVELS = 14
    SEPARATION = 15
    NO_MATCHES = 16
    ONE_PERIOD = 17
    VARIES_WITHIN_UNIT = 18
    RAISED = 19
    UNBALANCED = 20
    ZERO_SCALE = 21
    TIED_QUANTILE = 22
    EXTREME_QUANTILE = 23
    IRREGULAR_SAMPLE = 24
    FULL_LEVERAGE = 40
    SMALL_GROUPS = 41
    SMALL_GROUPS_AVERAGE = 42
    SMALL_GROUPS_DISPERSION = 43
    WEIGHTS_VARY_WITHIN_GROUP = 44


FAILURE_MESSAGES = {
    FailureCode.IRREGULAR_SAMPLE: "the sample needs a design of its own",
    FailureCode.TOO_FEW_ROWS: "too few rows for the number of parameters",
    FailureCode.CONSTANT_TREATMENT: "the treatment is constant in this sample",
    FailureCode.ABSORBED_TREATMENT: "the treatment is absorbed by the fixed effects",
    FailureCode.COLLINEAR_TREATMENT: "the treatment is collinear with the covariates",
    FailureCode.CONSTANT_OUTCOME: "perfect fit: the outcome is constant in this sample",
    FailureCode.PERFECT_FIT: "perfect fit: the regressors determine the outcome exactly",
    FailureCode.NOT_IDENTIFIED: "not identified: too few instruments vary apart from the covariates",
    FailureCode.PERFECT_FIRST_STAGE: (
        "perfect first stage: the instruments determine the treatment, so this would be OLS"
    ),
    FailureCode.SINGLE_CLUSTER: "the sample has a single cluster",
    FailureCode.SINGLE_TREATED_CLUSTER: "a single treated or control cluster, so the clustered variance collapses",
    FailureCode.SINGLE_TREATED_ROW: "a single treated or control row, so the robust variance collapses",
    FailureCode.VARIANCE_NOT_POSITIVE: "the variance is not positive",
    FailureCode.NOT_CONVERGED: "the fit did not converge",
    FailureCode.TOO_MANY_LEVELS: "too many fixed-effect levels for hc2, hc3 or cr2; use robust or cluster",
    FailureCode.SEPARATION: "separation: the effect is identified only by rows that are predicted perfectly",
    FailureCode.NO_MATCHES: "too few treated units have a match or lie in the common support",
    FailureCode.ONE_PERIOD: "the treated or the controls have no complete rows before, or none after",
    FailureCode.VARIES_WITHIN_UNIT: "a cluster or fixed effect varies within a unit, which is differenced to one row",
    FailureCode.UNBALANCED: "units differ in their numbers of rows, so their means may cover different times; "
    "keep one period on each side, or use ols with unit and time effects",
    FailureCode.ZERO_SCALE: "the residual scale is zero, as most rows have one outcome or fit exactly; use ols",
    FailureCode.TIED_QUANTILE: (
        "too many rows are tied at or near the quantile for it to have a standard error; use ols"
    ),
    FailureCode.EXTREME_QUANTILE: "too few rows lie beyond the quantile for a standard error; use a q nearer to 0.5",
    FailureCode.FULL_LEVERAGE: "the effect is identified by a single row or cluster, so its variance is unknown",
    FailureCode.SMALL_GROUPS: "a fixed effect or category has groups too small for their bias to be corrected; "
    "use ols, or logit with one such effect and weights that are constant within its groups",
    FailureCode.SMALL_GROUPS_AVERAGE: "a fixed effect or category has groups too small for an unbiased average effect; "
    "use ols, which estimates it",
    FailureCode.SMALL_GROUPS_DISPERSION: "a fixed effect or category has groups too small to estimate the dispersion; "
    "use poisson, with errors clustered by those groups",
    FailureCode.WEIGHTS_VARY_WITHIN_GROUP: "the weights vary within a group, whose rows have one likelihood; "
    "use a weight for each group, or none",
    FailureCode.RAISED: "the estimator raised an error",
}


class FitError(Exception):
    """A model, or every model of a design, cannot be fitted. The engine turns this into failed rows."""

    def __init__(self, failure_code: FailureCode, note: Note | None = None) -> None:
        super().__init__(failure_code)
        self.failure_code, self.note = failure_code, note


class SeparationError(FitError):
    """The regressors predict the rows in `is_separated` perfectly. The model may be fitted on the others."""

    def __init__(self, is_separated: Bools) -> None:
        super().__init__(FailureCode.SEPARATION)
        self.is_separated = is_separated


def assign_first_failure(*conditions: tuple[Bools | bool, FailureCode], earlier: Ints) -> Ints:
    """Return each model's `earlier` failure, or else that of the first of `conditions` that holds."""
    failure_codes = earlier.copy()
    for is_failed, failure_code in conditions:
        if np.any(is_failed):
            failure_codes[(failure_codes == FailureCode.NONE) & is_failed] = failure_code
    return failure_codes
