"""What an estimator declares of itself, so that a spec can be checked without fitting anything."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

from multiverse.core.row_selection import RowSelection, Sample, select_regression_rows
from multiverse.core.settings import EstimatorSettings, SettingSpec

ROW_COVARIANCE_KINDS = ("classical", "ml", "robust", "hc0", "hc1", "hc2", "hc2_bm", "hc3")
CLUSTER_COVARIANCE_KINDS = ("cluster", "cr1", "cr2", "jackknife")
ROBUST_KINDS = ("robust", "hc1", "hc2_bm")
"""An option that chooses its formula for each model, its conventional formula, and its small-sample one."""
CLUSTERED_KINDS = ("cluster", "cr1", "jackknife")
SANDWICH_KINDS = ("hc0", *ROBUST_KINDS, *CLUSTERED_KINDS)
"""Those that follow from influence values."""


@dataclass(frozen=True)
class CovarianceSpec:
    """An `se` option: its kind and the names of its cluster variables."""

    kind: str
    clusters: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}({' + '.join(self.clusters)})" if self.clusters else self.kind

    @property
    def partitions(self) -> tuple[str, ...]:
        """The names of the groupings of rows that are independent. The empty name stands for single rows."""
        return self.clusters or ("",)

    @property
    def is_adaptive(self) -> bool:
        """Whether each model's design decides its formula."""
        return self.kind in ("robust", "cluster")

    @property
    def is_correctable(self) -> bool:
        """Whether it takes the small-sample formula, always or for some models."""
        return self.is_adaptive or self.kind in ("hc2_bm", "jackknife")

    @property
    def conventional(self) -> CovarianceSpec:
        """The option without the small-sample formula."""
        return CovarianceSpec("cr1" if self.clusters else "hc1", self.clusters) if self.is_correctable else self

    @property
    def corrected(self) -> CovarianceSpec:
        """The small-sample formula for the same units."""
        return CovarianceSpec("jackknife" if self.clusters else "hc2_bm", self.clusters)

    def group_rows(self, partition: str) -> CovarianceSpec:
        """Return the clustered counterpart, by `partition`, of one of `ROBUST_KINDS`, and any other option as it is."""
        if self.kind not in ROBUST_KINDS:
            return self
        return CovarianceSpec(CLUSTERED_KINDS[ROBUST_KINDS.index(self.kind)], (partition,))


class Estimand(IntEnum):
    """A quantity that a fit can report."""

    COEFFICIENT = 0
    AVERAGE_EFFECT = 1


@dataclass(frozen=True)
class EstimatorInfo:
    """An estimator's settings, its rule for rows, and the options of other decisions that it supports."""

    name: str
    covariance_kinds: tuple[str, ...]
    settings_type: type[EstimatorSettings] = EstimatorSettings
    aliases: tuple[str, ...] = ()
    default_covariance_kind: str = "robust"
    unhashed_covariance_kind: str = "hc1"
    """The `se` option that adds nothing to an ID, and the default in results format 1. It must never change."""
    scale: str = "linear"
    estimands: tuple[Estimand, ...] = (Estimand.COEFFICIENT,)
    """Those that it computes from one fit. A linear model's average effect is the coefficient of a recoded design."""
    supports_average: bool = True
    supports_weights: bool = True
    supports_fixed_effects: bool = True
    supports_moments: bool = False
    """Whether it can be fitted to a covariance matrix."""
    is_instrumented: bool = False
    estimand_label: str = ""
    """The quantity that it targets, unless that is the mean effect. It names a family, and may hold a `{setting}`."""
    joint_test_methods: tuple[str, ...] = ("bootstrap", "permutation")
    outcome_type: Literal["number", "binary", "count"] = "number"
    treatment_type: Literal["number", "binary"] = "number"
    has_coefficients: bool = True
    """Whether covariates are regressors, so that they may contain the treatment and `effect` may name one."""
    is_treated_only: bool = False
    """Whether it compares the treated with themselves. Covariates then count only across repeated cross-sections."""
    stacked_parts: tuple[Literal["rows", "outcome", "treatment", "fixed_effects"], ...] = ()
    """What may differ among the fits of a design with a `stack`, and whether that may have fixed effects."""
    has_compact_influence: bool = False
    """Whether a batch holds its influence values in memory that does not grow as fits times rows."""
    holds_gil: bool = False
    """Whether its time is spent in Python, so that it needs processes and not threads."""
    select_rows: Callable[[Sample], RowSelection] = field(default=select_regression_rows, compare=False)
    find_conflict: Callable[[Mapping[str, Any]], str | None] | None = field(default=None, compare=False)
    """Returns what is wrong with the combination of settings that a spec gives, if anything."""

    @property
    def settings(self) -> Mapping[str, SettingSpec]:
        """The declaration of each setting, by its key."""
        return self.settings_type.get_specs()
