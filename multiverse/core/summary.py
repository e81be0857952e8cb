"""The types of a summary, as `summary.json` stores it.

A number that is not finite is stored as None, so a `df` of None means the normal distribution.
"""

from typing import Literal, NotRequired, ReadOnly, TypedDict

# Intervals

type IntervalMethod = Literal["wald", "union", "anderson_rubin", "bound"]
"""A `bound` adds the standard errors of estimates that have no influence values, as if perfectly correlated."""
type IntervalShape = Literal["bounded", "unbounded", "empty"]


class NullableInterval(TypedDict):
    """An estimate with its interval and p-value, which are all None if the fit failed."""

    estimate: ReadOnly[float | None]
    std_error: ReadOnly[float | None]
    conf_low: ReadOnly[float | None]
    conf_high: ReadOnly[float | None]
    p_value: ReadOnly[float | None]
    df: ReadOnly[float | None]
    interval_method: ReadOnly[IntervalMethod]
    interval_shape: ReadOnly[IntervalShape]


class Interval(TypedDict):
    """An estimate with its interval and p-value. `p_value` is None if `std_error` is 0."""

    estimate: float
    std_error: float
    conf_low: float
    conf_high: float
    p_value: float | None
    df: float | None
    interval_method: IntervalMethod
    interval_shape: IntervalShape


class SumInterval(TypedDict):
    """The interval of a weighted sum of estimates, under the `se` option that makes it widest.

    An infinite end is None, as are both ends of an empty set. Only a `wald` interval or a `bound` is symmetric.
    """

    estimate: float
    std_error: float
    conf_low: float | None
    conf_high: float | None
    p_value: float | None
    df: float | None
    interval_method: IntervalMethod
    interval_shape: IntervalShape
    se: str


# Pooling


class PoolingStatistics(TypedDict):
    """The pooled statistics that need no covariances. `i2` is a percentage."""

    k: int
    mean: float
    median: float
    estimate: float
    std_error_independent: float
    tau2: float
    tau2_method: str
    weights: str
    q: float
    i2: float


class Robustness(TypedDict):
    """Young and Holsteen's statistics."""

    sampling_se: float
    modelling_se: float
    total_se: float
    ratio: float
    sign_stability: float
    share_positive: float
    share_significant: float
    share_significant_positive: float
    share_significant_negative: float
    min: float
    max: float


# `lambda` is a keyword, so these two need the functional syntax.
UpdatePath = TypedDict(
    "UpdatePath",
    {
        "lambda": list[float],
        "estimate": list[float],
        "conf_low": list[float | None],
        "conf_high": list[float | None],
        "interval_shape": list[IntervalShape],
    },
)
UpdateWeight = TypedDict("UpdateWeight", {"lambda": float})


class UpdateSummary(SumInterval, UpdateWeight):
    """The weighted mean of the original estimate and the ensemble estimate."""

    original: float
    original_std_error: float
    original_se_method: str | None
    """None for a published original, as are the next two."""
    original_std_error_conventional: float | None
    original_p_value_conventional: float | None
    original_is_published: bool
    original_interval: Interval
    rule: str
    lambda_published: float
    lambda_joint: float
    estimate_published: float
    estimate_joint: float
    path: UpdatePath


class EstimatorSummary(PoolingStatistics, SumInterval):
    """The pooled estimates of one estimator, or of all."""

    mean_std_error: float
    mean_conf_low: float | None
    mean_conf_high: float | None
    mean_p_value: float | None
    mean_interval_method: IntervalMethod
    mean_interval_shape: IntervalShape
    weight_share: float
    robustness: Robustness
    update: UpdateSummary | None


class EstimatorDifference(SumInterval):
    """The ensemble estimate of `estimator` less that of `minus`."""

    estimator: str
    minus: str


class EstimatorTest(TypedDict):
    """The test, as an F statistic, that all estimators' ensemble estimates are equal.

    Where their covariance is unknown or too imprecise to invert, it is Bonferroni's test of the largest difference.
    """

    method: Literal["wald", "bonferroni"]
    statistic: float
    df_numerator: int
    df_denominator: float | None
    p_value: float


class PooledSummary(EstimatorSummary):
    """The pooled estimates of all estimators, with each estimator's and their differences.

    `estimator_test` is None if there is one estimator.
    """

    by_estimator: dict[str, EstimatorSummary]
    estimator_differences: list[EstimatorDifference]
    estimator_test: EstimatorTest | None


class FamilySummary(PooledSummary):
    """The pooled specifications that target one quantity. `weight_share` is their weight in the whole ensemble."""

    name: str


class MonteCarloError(TypedDict):
    """The standard errors due to fitting a random sample of the space."""

    estimate: float
    mean: float
    median: float
    share_significant: float


class ComparisonGroup(TypedDict):
    """The treated and comparison rows of `k` specifications."""

    treatment: str
    treated: str
    comparison: str
    k: int


# Effects of choices


class OptionEffect(TypedDict):
    """The change in the estimate from `reference` to `option`. `effect` is None if the option is collinear."""

    decision: str
    option: str
    reference: str
    effect: float | None


class Influence(TypedDict):
    """The regression of the estimates on the choices."""

    intercept: float
    r_squared: float
    effects: list[OptionEffect]


class VarianceShare(TypedDict):
    """A decision's Shapley share of the variance of the estimates."""

    decision: str
    share: float
    method: str


class Interaction(TypedDict):
    """The share of the variance due to the interaction of two decisions."""

    first: str
    second: str
    share: float


class ChoiceEffects(TypedDict):
    """The effects of the choices on the estimates."""

    influence: Influence | None
    variance_shares: list[VarianceShare]
    interactions: list[Interaction]


class Overturn(TypedDict):
    """The nearest specification that achieves `aim`, an `OverturnAim` value. None marks that there is none."""

    aim: str
    changes: int | None
    ways: int
    spec_id: str | None
    estimate: float | None
    choices: dict[str, str]


# Diagnostics


class SensitivityIndices(TypedDict):
    """One OLS model's sensitivity to unobserved confounding. An undefined index is None."""

    percent_bias: float | None
    rir: float | None
    impact_threshold: float | None
    partial_r2: float | None
    robustness_value: float | None
    robustness_value_alpha: float | None
    oster_delta: float | None
    oster_estimate: float | None


class SensitivityQuartiles(TypedDict):
    """The three quartiles of each index, or None if no model defines it."""

    percent_bias: list[float] | None
    robustness_value: list[float] | None
    oster_delta: list[float] | None


class Sensitivity(TypedDict):
    """The original's indices, and their quartiles over `sampled` of the `k` OLS models."""

    k: int
    sampled: int
    original: SensitivityIndices | None
    quartiles: SensitivityQuartiles


class FirstStages(TypedDict):
    """The counts of weak and undefined first stages among `k` instrumented models."""

    k: int
    weak: int
    undefined: int
    share_weak: float


class InstrumentDiagnostics(TypedDict):
    """One model's Anderson–Rubin set and over-identification test. An infinite or undefined value is None."""

    first_stage_f: float | None
    ar_shape: str
    ar_low: float | None
    ar_high: float | None
    ar_gap_low: float | None
    ar_gap_high: float | None
    ar_p_value: float | None
    overid_statistic: float | None
    overid_df: float | None
    overid_p_value: float | None


class Instruments(TypedDict):
    """The original's diagnostics, and shares over `sampled` of the `k` instrumented models."""

    k: int
    sampled: int
    original: InstrumentDiagnostics | None
    ar_tested: int
    share_ar_unbounded: float | None
    share_ar_excluding_zero: float | None
    overidentified: int
    share_overid_rejected: float | None


# Joint tests


class JointTest(TypedDict):
    """One statistic of the curve. Only the median has `t`, by which it is tested."""

    value: float
    p_value: float
    t: NotRequired[float]


class NullBand(TypedDict):
    """Pointwise quantiles of the sorted curves under no effect, at each `share` of the curve's length."""

    share: list[float]
    low: list[float]
    median: list[float]
    high: list[float]


class DrawSummary(TypedDict):
    """The draws under no effect. `critical_t` is None if they are too few for the significance level."""

    draws: int
    models: int
    unfitted: int
    incomplete_draws: int
    critical_t: float | None
    null_band: NullBand
    min_share_with_effect: NotRequired[float]
    """From the score test: a lower confidence bound on the share of the models whose effect is not 0."""


class InferenceSummary(DrawSummary):
    """The resampling behind the joint tests."""

    se: str
    method: str
    direction: str | None
    units: str
    adjusted_across: int
    """The number of ensembles that `p_adjusted` and `q_value` allow for, which `inference.family` sets."""


# External evidence


class ShrunkenEstimate(TypedDict):
    """The ensemble or the original (`of`), corrected for the winner's curse."""

    of: str
    estimate: float
    std_error: float
    p_sign_error: float
    p_exaggerated: float
    exaggeration_low: float
    exaggeration_median: float
    exaggeration_high: float
    power: float


class Posterior(TypedDict):
    """The posterior of the ensemble or the original (`of`). Its statistics are None if the standard error is 0."""

    prior: str
    prior_mean: float
    prior_sd: float
    of: str
    mean: float | None
    sd: float | None
    low: float | None
    high: float | None
    p_positive: float | None


class BenchmarkBias(TypedDict):
    """One estimator's bias against the benchmark."""

    estimator: str
    k: int
    mean: float
    mean_absolute: float
    min: float
    max: float


class PreProgrammeTest(TypedDict):
    """The share of one estimator's models that find an effect on the pre-programme outcome."""

    estimator: str
    k: int
    share_rejected: float


class ExternalEvidence(TypedDict, total=False):
    """The comparisons with external evidence that the spec asks for."""

    shrunken: list[ShrunkenEstimate]
    posteriors: list[Posterior]
    bias: list[BenchmarkBias]
    pre_programme: list[PreProgrammeTest]


# Independent studies


class StudyIntervals(TypedDict, total=False):
    """The further intervals of two or more independent studies. The t prediction interval needs three."""

    q_p_value: float
    tau2_low: float
    tau2_high: float
    knapp_hartung: Interval
    prediction_low: float
    prediction_high: float
    prediction_t_low: float | None
    prediction_t_high: float | None


class Variation(TypedDict):
    """Descriptive measures of disagreement between estimates."""

    coefficient_of_variation: float | None
    share_overlapping: float | None
    votes_positive: int
    votes_negative: int
    votes_insignificant: int


class HierarchicalSummary(TypedDict):
    """The posterior of μ and τ. `mu_sd` is infinite, so None, for fewer than five studies."""

    mu: float
    mu_sd: float | None
    mu_low: float
    mu_median: float
    mu_high: float
    tau_low: float
    tau_median: float
    tau_high: float


class PredictionSlopes(TypedDict):
    """The regression of each study on its prediction, which needs two or more groups."""

    slope: float | None
    slope_adjusted: float | None
    slope_adjusted_std_error: float | None


class LeaveOneOutSummary(PredictionSlopes):
    """The accuracy of predicting each study from the others in its group."""

    k: int
    groups: int
    left_out: int
    press: float
    press_corrected: float
    predictive_r_squared: float | None
    placebo_press: float | None
    placebo_p_value: float | None


class PriorDiagnostics(TypedDict, total=False):
    """The diagnostics of a fitted signal-to-noise prior."""

    bic: list[float]
    correlation_with_std_error: float | None
    correlation_p_value: float | None


class WinnersCurseSummary(PriorDiagnostics):
    """The signal-to-noise prior, and its consequences for the studies."""

    shares: list[float]
    sds: list[float]
    is_fitted: bool
    median_power: float
    share_reversed: float | None


class CaliperTest(TypedDict):
    """The counts of results or papers (`by`) just over and just under the critical value."""

    by: str
    caliper: float
    over: int
    under: int
    p_value: float


class MetaRegressionTerm(Interval):
    """One coefficient of a meta-regression."""

    term: str
    tau2: float
    q_residual: float


# The whole summary


class EnsembleSummary(PooledSummary, ExternalEvidence, StudyIntervals):
    """One ensemble, of a run or of `pool`."""

    group: str
    families: dict[str, FamilySummary]
    headline: FamilySummary | None
    """The original's family, or the only one."""
    tests: dict[str, JointTest] | None
    comparison_groups: list[ComparisonGroup]

    # All but independent studies.
    influence: NotRequired[Influence | None]
    variance_shares: NotRequired[list[VarianceShare]]
    interactions: NotRequired[list[Interaction]]

    # Every run.
    outcome: NotRequired[str]
    treatment: NotRequired[str]
    n_min: NotRequired[int]
    n_max: NotRequired[int]
    overturn: NotRequired[list[Overturn]]
    sensitivity: NotRequired[Sensitivity | None]
    instruments: NotRequired[Instruments | None]

    # Runs with instruments, joint tests or a drawn space.
    first_stages: NotRequired[FirstStages]
    inference: NotRequired[InferenceSummary]
    monte_carlo_error: NotRequired[MonteCarloError]

    # `pool`.
    independent: NotRequired[bool]
    variation: NotRequired[Variation]

    # `Pooled.analysed`.
    hierarchical: NotRequired[HierarchicalSummary]
    leave_one_out: NotRequired[LeaveOneOutSummary]
    winners_curse: NotRequired[WinnersCurseSummary]
    caliper_tests: NotRequired[list[CaliperTest]]
    meta_regression: NotRequired[list[MetaRegressionTerm]]


class AndersonRubinSummary(TypedDict):
    """One model's first stage and the hull of its Anderson–Rubin set, all None without instruments."""

    first_stage_f: float | None
    ar_low: float | None
    ar_high: float | None
    ar_p_value: float | None
    ar_shape: IntervalShape | None
    overidentification_p_value: float | None


class ModelEstimate(NullableInterval, AndersonRubinSummary):
    """The fit of one specification. Under a weak first stage, `is_significant` follows `ar_p_value`."""

    spec_id: str
    n: int
    is_significant: bool
    se_method: str
    std_error_conventional: float | None
    p_value_conventional: float | None
    scale_error_ratio: NotRequired[float]
    """Present if the sampling error of the standard deviations changed `std_error`."""
    p_value_resampled: NotRequired[float | None]
    """Present with `inference`."""


class RequestDifferences(TypedDict):
    """A request's estimate less the original's, if comparable, and its decomposition, if their rows differ."""

    difference: float | None
    difference_std_error: float | None
    difference_conf_low: float | None
    difference_conf_high: float | None
    difference_p_value: float | None
    difference_interval_method: IntervalMethod | None
    difference_interval_shape: IntervalShape | None
    difference_from_sample: float | None
    difference_from_sample_std_error: float | None
    difference_from_model: float | None
    difference_from_model_std_error: float | None


class TestedTerm(ModelEstimate):
    """One of the coefficients that a request tests together."""

    term: str


class RequestTest(EstimatorTest):
    """The Wald test that several coefficients are all zero."""

    terms: list[TestedTerm]


type Verdict = Literal["similar", "smaller", "larger", "reversed", "passes", "fails", "not_comparable"]


class RequestSummary(ModelEstimate, RequestDifferences):
    """One request against one original. `sign_holds` and `significance_holds` are None if either fit failed.

    With a `test` of several coefficients, `p_value` is the test's and there is no estimate.
    """

    name: str
    group: str
    original: ModelEstimate
    verdict: Verdict
    expect: Literal["zero", "nonzero"] | None
    show: Literal["first_stage", "reduced_form"] | None
    test: RequestTest | None
    series: str | None
    """The name of the leave-one-out request that this was expanded from."""
    other_units: bool
    changed_comparison: str | None
    sign_holds: bool | None
    significance_holds: bool | None
    status: str
    note: str


class ContrastTest(EstimatorTest):
    """The test that the arms of `variable` have no effect, or that the effect is the same at each of its levels.

    It is for the mean of the `k` specifications that every one of `ensembles` has. `original` is for the original.
    """

    kind: str
    variable: str
    group: str
    family: str
    ensembles: list[str]
    k: int
    original: EstimatorTest | None


class Counts(TypedDict):
    """The number of specifications by outcome. None marks a count that a space is too large to give."""

    declared: int | None
    ok: int
    failed: int
    excluded: int | None
    duplicate: int
    not_drawn: int | None


class Provenance(TypedDict):
    """The software, data and spec behind the results. Those of `pool` have no spec, data file or seed."""

    versions: dict[str, str]
    data_file: NotRequired[str | None]
    data_source: NotRequired[str]
    data_rows: int
    data_hash: str
    column_hashes: dict[str, str]
    spec_hash: str | None
    seed: NotRequired[int]


class Summary(TypedDict):
    """The summary of a run or of `pool`. `filtered` is the number of estimates before any filter was applied."""

    format: int
    conventions: int
    """The format whose defaults gave the numbers: 1 for migrated results."""
    title: str
    counts: Counts
    failures: dict[str, int]
    ensembles: list[EnsembleSummary]
    requests: list[RequestSummary]
    contrast_tests: list[ContrastTest]
    warnings: list[str]
    filtered: int | None
    alpha: float
    standardize: bool
    decisions: dict[str, list[str]]
    labels: dict[str, str]
    provenance: Provenance
