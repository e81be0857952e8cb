"""Designs that compare a period before the treatment with a period after it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, factorize_columns, is_nested, renumber_codes
from multiverse.core.design import Design
from multiverse.core.estimator import BatchResult, BatchShape, Estimator, FitRequest, InfluenceOperator
from multiverse.core.estimator_info import SANDWICH_KINDS, EstimatorInfo
from multiverse.core.failures import FailureCode, FitError
from multiverse.core.notes import NoteCode
from multiverse.core.row_selection import (
    RowFilter,
    RowSelection,
    Sample,
    apply_row_filters,
    find_constant_groups,
    find_singletons,
    list_weight_filters,
    select_regression_rows,
)
from multiverse.core.settings import ColumnRole, EstimatorSettings, declare_setting
from multiverse.estimators.linear.estimator import OLS
from multiverse.estimators.single_model import ModelResult, SingleModelAdapter, compute_sandwich_errors
from multiverse.numerics.small_sample import WorkingRegression


@dataclass(frozen=True, kw_only=True)
class TimingSettings(EstimatorSettings):
    """What came before the treatment: an earlier outcome, or the rows that are not `post`."""

    before: Floats | None = declare_setting("column", role=ColumnRole.BASELINE)
    post: Floats | None = declare_setting("condition")
    unit: Ints | None = declare_setting("groups", role=ColumnRole.ENTITY)


@dataclass(frozen=True, kw_only=True)
class DidSettings(TimingSettings):
    """The settings of difference-in-differences."""

    restricted: bool = declare_setting("flag", default=True)


def find_timing_conflict(settings: Mapping[str, Any]) -> str | None:
    """Return what is wrong with the combination of `before`, `post` and `unit`, if anything."""
    if "before" in settings and "post" in settings:
        return "give `before` (a column with the earlier outcome) or `post` (a condition on the rows), not both."
    if "unit" in settings and "post" not in settings:
        return "`unit` needs `post`, a condition that says which rows come after."
    return None


def _find_missing_timing(settings: Mapping[str, Any]) -> str | None:
    if not {"before", "post"} & set(settings):
        return "say what came before: `before: a_column`, or `post: a_condition` (with `unit` on a panel)."
    if settings.get("restricted") is False and not {"before", "unit"} & set(settings):
        return "`restricted: false` controls for a unit's earlier outcome, so it needs `before` or `unit`."
    return find_timing_conflict(settings)


def select_panel_rows(sample: Sample[TimingSettings]) -> RowSelection:
    """Select the rows of the entities that are observed alike before and after."""
    entity, post = sample.settings.unit, sample.settings.post
    if post is None:
        return select_regression_rows(sample)
    if entity is None:
        return select_regression_rows(sample)._replace(failure_if_empty=FailureCode.ONE_PERIOD)
    filters: list[RowFilter] = [
        *list_weight_filters(sample),
        (NoteCode.INCOMPLETE_UNITS, partial(find_constant_groups, entity, post, (0, 1))),
        (NoteCode.UNBALANCED_UNITS, partial(_find_unbalanced_entities, entity, post)),
        *(
            (NoteCode.SINGLETON_UNITS, partial(_find_singleton_entities, codes, entity))
            for codes in sample.fixed_effects
        ),
    ]
    return apply_row_filters(sample.rows, filters)._replace(failure_if_empty=FailureCode.ONE_PERIOD)


def _find_singleton_entities(codes: Ints, entity: Ints, rows: Ints) -> Bools:
    first_rows, pair_codes = factorize_columns(np.array([codes[rows], entity[rows]]))
    is_singleton = find_singletons(codes, rows[first_rows])[pair_codes]
    # If all are singletons, the model should fail as absorbed, and not for too few rows.
    return is_singleton & ~is_singleton.all()


def _find_unbalanced_entities(entity: Ints, post: Floats, rows: Ints) -> Bools:
    """Mark the entities that lack the majority's numbers of rows before and after, if there is a majority.

    Their means would cover other periods, so a common trend would appear as an effect.
    """
    codes = renumber_codes(entity[rows])
    patterns = factorize_columns(np.array([np.bincount(codes), np.bincount(codes, post[rows])]))[1]
    is_majority = 2 * np.bincount(patterns)[patterns] > len(patterns)
    return ~is_majority[codes] & is_majority.any()


def aggregate_panel_by_entity[SettingsT: TimingSettings](design: Design[SettingsT]) -> tuple[Design[SettingsT], Ints]:
    """Return a panel as one row for each entity, with the earlier outcome as `before`, and a row of each entity.

    The outcome and the treatment are an entity's means after, and its covariates and weight its means before.
    """
    entity, post = design.settings.unit, design.settings.post
    if entity is None or post is None:
        return design, np.arange(design.row_count)
    if not all(is_nested(entity, codes) for codes in design.fixed_effects):
        raise FitError(FailureCode.VARIES_WITHIN_UNIT)
    row_counts = [np.bincount(entity, period) for period in (post, 1 - post)]
    if not np.all(row_counts):
        raise FitError(FailureCode.ONE_PERIOD)
    if np.ptp(row_counts, axis=1).any():
        raise FitError(FailureCode.UNBALANCED)

    def compute_means(values: Floats, period: Floats) -> Floats:
        return np.asarray(np.bincount(entity, values * period) / np.bincount(entity, period))

    post_rows = np.flatnonzero(post)
    rows = post_rows[np.unique(entity[post_rows], return_index=True)[1]]
    aggregated = replace(
        design.take_rows(rows),
        outcome=compute_means(design.outcome, post),
        treatment=(compute_means(design.treatment, post) > 0).astype(float),
        covariates=[
            np.array([compute_means(column, 1 - post) for column in block]).reshape(-1, len(rows))
            for block in design.covariates
        ],
        settings=replace(design.settings, before=compute_means(design.outcome, 1 - post), post=None, unit=None),
        weights=None if design.weights is None else compute_means(design.weights, 1 - post),
    )
    return aggregated, rows


def difference_outcome[SettingsT: TimingSettings](design: Design[SettingsT]) -> Design[SettingsT]:
    """Return the design whose outcome is the change from `before`, if it has one."""
    before = design.settings.before
    if before is None:
        return design
    stack = replace(design.stack, outcomes=design.stack.outcomes - before) if design.stack else None
    return replace(design, outcome=design.outcome - before, stack=stack)


def build_did_design(design: Design[DidSettings]) -> Design[DidSettings]:
    """Return difference-in-differences as an OLS design, with any further covariates at the end."""
    before, post = design.settings.before, design.settings.post
    if before is not None:
        if design.settings.restricted:
            return difference_outcome(design)
        return replace(design, covariates=[*design.covariates, before[None]])
    assert post is not None
    if len(np.unique(2 * design.treatment + post)) < 4:
        raise FitError(FailureCode.ONE_PERIOD)
    covariates = [*design.covariates, design.treatment[None], post[None]]
    stack = replace(design.stack, reported=design.stack.reported * post) if design.stack else None
    return replace(design, treatment=design.treatment * post, covariates=covariates, stack=stack)


def build_before_after_design(design: Design[TimingSettings]) -> Design[TimingSettings]:
    """Return repeated cross-sections of the treated as a regression on `post`."""
    assert design.settings.post is not None
    return replace(design, treatment=design.settings.post)


@dataclass(frozen=True)
class _EntityInfluence:
    """The influence values of entities, placed on one row of each."""

    aggregated: InfluenceOperator
    rows: Ints
    row_count: int

    @property
    def nbytes(self) -> int:
        return self.aggregated.nbytes

    def compute_sums(self, coefficients: Floats) -> Floats:
        sums = np.zeros((len(coefficients), self.row_count))
        sums[:, self.rows] = self.aggregated.compute_sums(coefficients)
        return sums

    def select_fits(self, fits: Ints) -> Self:
        return replace(self, aggregated=self.aggregated.select_fits(fits))

    def compute_products(self, get_vectors: Callable[[Ints | slice], Floats]) -> Floats:
        return self.aggregated.compute_products(lambda rows: get_vectors(self.rows[rows]))


@dataclass(frozen=True)
class PanelAdapter:
    """An estimator that aggregates a panel to one row for each entity, and passes the design to another."""

    info: EstimatorInfo
    delegate: Callable[[Design], tuple[Estimator, Design]]
    """Returns the estimator to use and its design. Covariates added at the end are in every model."""
    runtime_model: Estimator

    def fit_batch(self, design: Design[TimingSettings], request: FitRequest) -> BatchResult:
        """Fit each model of `request`."""
        entity = design.settings.unit
        if entity is not None and design.stack:
            raise FitError(FailureCode.IRREGULAR_SAMPLE)
        clusters = [design.clusters[name] for spec in request.covariance_specs for name in spec.clusters]
        if entity is not None and not all(is_nested(entity, codes) for codes in clusters):
            raise FitError(FailureCode.VARIES_WITHIN_UNIT)
        aggregated, rows = aggregate_panel_by_entity(design)
        estimator, final_design = self.delegate(aggregated)
        added = np.ones((len(final_design.covariates) - len(design.covariates), request.fit_count), bool)
        result = estimator.fit_batch(final_design, replace(request, included=np.vstack([request.included, added])))
        result.dropped_rows[:] *= design.row_count // aggregated.row_count  # The panel is balanced.
        influence = result.influence
        if influence and aggregated is not design:
            influence = _EntityInfluence(influence, rows, design.row_count)
        # The statistics for sensitivity to confounding hold only for plain regressions.
        is_redundant = result.is_redundant[: len(request.included)]
        return replace(result, is_redundant=is_redundant, statistics={}, influence=influence)

    def estimate_runtime(self, shape: BatchShape) -> float:
        """Return the approximate seconds for one call of `fit_batch`."""
        return self.runtime_model.estimate_runtime(shape)


def _fit_mean_change(design: Design, request: FitRequest) -> list[ModelResult]:
    weights = np.ones(design.row_count) if design.weights is None else design.weights
    estimate, df = float(np.average(design.outcome, weights=weights)), design.row_count - 1.0
    influence = weights * (design.outcome - estimate) / weights.sum()
    std_errors = compute_sandwich_errors(design, request, influence, 0, row_df=df)
    std_errors["classical"] = float(np.sqrt(np.average((design.outcome - estimate) ** 2, weights=weights) / df)), df
    root = np.sqrt(weights / weights.sum())
    working = partial(WorkingRegression, root, root[None], None, design.weights)
    return [ModelResult(estimate, influence, 0, std_errors, build_working_regression=working, design_weights=root**2)]


def _delegate_did(design: Design[DidSettings]) -> tuple[Estimator, Design]:
    return OLS, build_did_design(design)


def _delegate_before_after(design: Design[TimingSettings]) -> tuple[Estimator, Design]:
    if design.settings.before is None:
        return OLS, build_before_after_design(design)
    return SingleModelAdapter(BEFORE_AFTER.info, _fit_mean_change, 1e-8), difference_outcome(design)


_DID_INFO = EstimatorInfo(
    "did",
    OLS.info.covariance_kinds,
    DidSettings,
    treatment_type="binary",
    estimand_label="effect on the treated",
    has_coefficients=False,
    select_rows=select_panel_rows,
    find_conflict=_find_missing_timing,
)
DID = PanelAdapter(
    replace(_DID_INFO, has_compact_influence=True, stacked_parts=("rows", "outcome", "fixed_effects")),
    _delegate_did,
    OLS,
)
BEFORE_AFTER = PanelAdapter(
    replace(
        _DID_INFO,
        name="before_after",
        covariance_kinds=("classical", *SANDWICH_KINDS),
        settings_type=TimingSettings,
        supports_fixed_effects=False,
        is_treated_only=True,
        joint_test_methods=("bootstrap",),
    ),
    _delegate_before_after,
    OLS,
)
