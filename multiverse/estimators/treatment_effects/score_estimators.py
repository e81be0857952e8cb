"""Matching and weighting on the propensity score."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from multiverse.core.arrays import Floats, Ints
from multiverse.core.design import Design
from multiverse.core.estimator import Estimator, FitRequest
from multiverse.core.estimator_info import ROBUST_KINDS, SANDWICH_KINDS, EstimatorInfo
from multiverse.core.failures import FailureCode, FitError, SeparationError
from multiverse.core.notes import Note, NoteCode
from multiverse.core.run_cache import RunCache
from multiverse.estimators.single_model import ModelResult, SingleModelAdapter
from multiverse.estimators.treatment_effects.matchers import MATCHERS, MatchingProblem
from multiverse.estimators.treatment_effects.panels import (
    PanelAdapter,
    difference_outcome,
    find_timing_conflict,
    select_panel_rows,
)
from multiverse.estimators.treatment_effects.propensity import (
    PropensityScore,
    find_common_support,
    fit_propensity_score,
)
from multiverse.estimators.treatment_effects.score_settings import (
    SCALES,
    KernelSettings,
    MatchingSettings,
    NeighborSettings,
    RadiusSettings,
    ScoreSettings,
    StrataSettings,
)
from multiverse.numerics.small_sample import WorkingRegression


@dataclass(frozen=True)
class TreatmentComparison:
    """The effect on the treated in one period. Each group's `weights` sum to 1."""

    estimate: float
    influence: Floats
    variances: Mapping[str, float]
    """By the kind of `se` option, where they do not follow from `influence`."""
    weights: Floats
    score: PropensityScore
    slope_count: int = 1


def compare_groups(name: str, design: Design, cache: RunCache) -> TreatmentComparison:
    """Compare the treated with the controls by the estimator `name`."""
    score = fit_propensity_score(design, cache)
    if name in MATCHERS:
        return _compare_by_matching(MATCHERS[name], design, score)
    return _compare_by_weighting(design, score, is_adjusted=name == "doubly_robust")


def _compare_by_matching(
    match_controls: Callable[[MatchingProblem], Any], design: Design[MatchingSettings], score: PropensityScore
) -> TreatmentComparison:
    scores, controls = SCALES[design.settings.scale](score.state.eta), score.controls
    treated = np.flatnonzero(find_common_support(design, scores))
    outcome = design.outcome - design.outcome.mean()
    if design.settings.adjust:
        regressors = np.vstack([np.ones(design.row_count), score.state.basis])
        outcome = outcome - np.linalg.lstsq(regressors[:, controls].T, outcome[controls])[0] @ regressors
    control_scores, neighborhoods = score.find_neighborhoods(design.settings.scale)
    problem = MatchingProblem(scores[treated], control_scores, outcome[controls], design.settings)
    matches = match_controls(problem)
    treated, imputed = treated[matches.matched], matches.imputed[matches.matched]
    count = len(treated)
    if count < 2:
        raise FitError(FailureCode.NO_MATCHES)
    estimate = float(np.mean(outcome[treated] - imputed))

    # Abadie and Imbens: the variance of the matched differences, plus the covariance from reused controls.
    used = np.flatnonzero(matches.total != 0)
    deviations, reuse = (outcome[treated] - imputed - estimate) ** 2, matches.total[used] ** 2 - matches.squares[used]
    low, high = neighborhoods.take(used, axis=1)
    local_means, local_squares = problem.compute_range_means(low, high)
    local_variances = (local_squares - local_means**2) * (high - low) / (high - low - 1)
    common_variance = np.mean(deviations + matches.imputed_squares[matches.matched] - imputed**2) / 2
    variances = {
        "hc1": (deviations.sum() + reuse @ local_variances) / count**2,
        "classical": (deviations.sum() + common_variance * reuse.sum()) / count**2,
    }

    # Influence values need each row's own noise, so the controls' trend is removed by a running mean.
    tie_starts, tie_ends = score.ties
    rows, half_width = np.concatenate([treated, controls[used]]), max(int(np.sqrt(count)), 3)
    ranks = np.concatenate([np.searchsorted(control_scores, scores[treated]), tie_starts.take(used)])
    trend = problem.compute_range_means(
        tie_starts.take(ranks - half_width, mode="clip"), tie_ends.take(ranks + half_width, mode="clip")
    )[0]
    weights, influence = np.zeros((2, design.row_count))
    weights[rows] = shares = np.concatenate([np.ones(count), matches.total[used]]) / count
    noise = trend - outcome[rows]
    noise[:count] = -noise[:count] - estimate
    influence[rows] = shares * noise
    return TreatmentComparison(estimate, influence, variances, weights, score)


def _compare_by_weighting(
    design: Design[ScoreSettings], score: PropensityScore, is_adjusted: bool
) -> TreatmentComparison:
    """Regress with the controls weighted by their odds. The influence values allow for the estimated score."""
    logit, is_control = score.state, design.treatment == 0
    weights = np.where(is_control, np.exp(logit.eta), find_common_support(design, logit.eta))
    covariates = logit.basis * np.sqrt(design.row_count) if is_adjusted else ()
    regressors = np.vstack([design.treatment, np.ones(design.row_count), *covariates])
    solver = np.linalg.pinv((regressors * weights) @ regressors.T, hermitian=True) @ regressors
    coefficients = solver @ (weights * design.outcome)
    direct_influence = solver[0] * weights * (design.outcome - coefficients @ regressors)
    influence = direct_influence + logit.solve_information(direct_influence * is_control)[0] * logit.derivatives[0]
    shares = weights / np.where(is_control, weights[is_control].sum(), weights[~is_control].sum())
    return TreatmentComparison(float(coefficients[0]), influence, {}, shares, score, len(regressors) - 1)


def split_periods(design: Design) -> list[tuple[int, Ints]]:
    """Return the sign and rows of each period: after and before for repeated cross-sections, or else all rows."""
    post = design.settings.post
    if post is None:
        return [(1, np.arange(design.row_count))]
    periods: list[tuple[int, Ints]] = [(1, np.flatnonzero(post == 1)), (-1, np.flatnonzero(post == 0))]
    if any(len(set(design.treatment[rows])) < 2 for _, rows in periods):
        raise FitError(FailureCode.ONE_PERIOD)
    return periods


def _fit_score_estimator(name: str, design: Design[ScoreSettings], request: FitRequest) -> list[ModelResult]:
    influence, estimate, unmatched_count, comparisons = np.zeros(design.row_count), 0.0, 0, []
    weights = np.zeros(design.row_count)
    for sign, rows in split_periods(design):
        is_whole = len(rows) == design.row_count
        period = design if is_whole else design.take_rows(rows)
        try:
            comparison = compare_groups(name, period, request.cache)
        except SeparationError as error:
            raise SeparationError(np.isin(np.arange(design.row_count), rows[error.is_separated])) from None
        comparisons.append(comparison)
        estimate += sign * comparison.estimate
        influence[slice(None) if is_whole else rows] = sign * comparison.influence
        weights[slice(None) if is_whole else rows] = comparison.weights
        unmatched_count += int(np.count_nonzero((period.treatment == 1) & (comparison.weights == 0)))

    std_errors = {
        kind: (float(np.sqrt(max(sum(comparison.variances[kind] for comparison in comparisons), 0))), np.inf)
        for kind in comparisons[0].variances
    }
    notes = []
    if unmatched_count:
        notes.append(Note(NoteCode.UNMATCHED_TREATED, (unmatched_count, int(design.treatment.sum()))))
    if any(comparison.score.has_redundant for comparison in comparisons):
        notes.append(Note(NoteCode.REDUNDANT_SCORE_COVARIATE))
    slope_count = (comparisons[0].slope_count + 1) * len(comparisons) - 1
    working = partial(_build_working_regression, design, weights, std_errors["hc1"][0] if std_errors else None)
    return [ModelResult(estimate, influence, slope_count, std_errors, np.nan, notes, working, weights)]


def _build_working_regression(design: Design, weights: Floats, matching_std_error: float | None) -> WorkingRegression:
    """Return the comparison of weighted means, with the covariates if the estimator allows for its score."""
    post, covariates = design.settings.post, list(design.covariates) if matching_std_error is None else []
    regression = replace(design, covariates=covariates, weights=np.abs(weights))
    if post is not None:
        covariates = [*covariates, design.treatment[None], post[None]]
        regression = replace(regression, treatment=design.treatment * post, covariates=covariates)
    working = WorkingRegression.from_design(regression)
    if matching_std_error is None:
        return working
    return replace(working, influence=matching_std_error * weights / np.linalg.norm(weights))


def _find_support_conflict(settings: Mapping[str, Any]) -> str | None:
    if "trim" in settings and settings.get("support", "trim") != "trim":
        return "`trim` is the share that `support: trim` removes. Remove it, or change `support`."
    return find_timing_conflict(settings)


def _delegate_differenced(estimator: Estimator, design: Design) -> tuple[Estimator, Design]:
    return estimator, difference_outcome(design)


def _build_estimator(info: EstimatorInfo) -> PanelAdapter:
    estimator = SingleModelAdapter(info, partial(_fit_score_estimator, info.name), 3e-8)
    return PanelAdapter(info, partial(_delegate_differenced, estimator), estimator)


_WEIGHTING_INFO = EstimatorInfo(
    "ipw",
    SANDWICH_KINDS,
    ScoreSettings,
    supports_weights=False,
    supports_fixed_effects=False,
    treatment_type="binary",
    estimand_label="effect on the treated",
    has_coefficients=False,
    holds_gil=True,
    select_rows=select_panel_rows,
    find_conflict=_find_support_conflict,
)
_MATCHING_INFO = replace(_WEIGHTING_INFO, covariance_kinds=("classical", *ROBUST_KINDS))
_INFOS = (
    replace(
        _MATCHING_INFO,
        name="nearest_neighbor",
        settings_type=NeighborSettings,
        aliases=("nearest_neighbour", "nn"),
        # Resampling repeats controls, which makes the bootstrap fail here (Abadie and Imbens 2008).
        joint_test_methods=("permutation",),
    ),
    replace(_MATCHING_INFO, name="radius", settings_type=RadiusSettings),
    replace(_MATCHING_INFO, name="stratified", settings_type=StrataSettings),
    replace(_MATCHING_INFO, name="kernel", settings_type=KernelSettings),
    replace(_MATCHING_INFO, name="local_linear", settings_type=KernelSettings),
    _WEIGHTING_INFO,
    replace(_WEIGHTING_INFO, name="doubly_robust"),
)
SCORE_ESTIMATORS = tuple(map(_build_estimator, _INFOS))
