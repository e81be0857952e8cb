"""Formatting of numbers and names for display."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from multiverse.core.record import Record
from multiverse.core.summary import ComparisonGroup, EnsembleSummary, EstimatorSummary, EstimatorTest, NullableInterval
from multiverse.report.headline import list_families
from multiverse.report.intervals import Limits, get_limits

MISSING_MARK = "–"
_MAX_COMPARISONS = 6
_MAX_CONDITION_LENGTH = 120
_ZERO_TOLERANCE = 1e-9
_CONVENTIONAL_LEVELS = (0.005, 0.01, 0.05, 0.1)
type Formatter = Callable[[float | None], str]


def format_number(value: float | None, digits: int = 3) -> str:
    """Format `value` with at least `digits` significant digits."""
    if value is None or not math.isfinite(value):
        return MISSING_MARK if value is None or math.isnan(value) else "∞" if value > 0 else "−∞"
    if value and not 1e-4 <= abs(value) < 1e9:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0) if value else 0}f}"


def make_effect_formatter(*std_errors: float | None) -> Formatter:
    """Return a formatter with the decimals that give the smallest of `std_errors` two significant digits."""
    smallest = min((value for value in std_errors if value and math.isfinite(value)), default=None)
    if smallest is None:
        return format_number
    decimals = 1 - math.floor(math.log10(smallest))

    def format_effect(value: float | None) -> str:
        if value is None or not math.isfinite(value):
            return format_number(value)
        if abs(value) < _ZERO_TOLERANCE * smallest:
            value = 0.0
        if not 1e-5 <= smallest < 1e8 or abs(value) >= 1e12:
            digits = math.floor(math.log10(abs(value))) + decimals + 1 if value else 0
            return format_number(value, min(max(digits, 3), 15))
        # A bound that rounds to zero would hide which side of zero it is on.
        if value and not round(value, max(decimals, 0)):
            return f"{value:.1g}"
        return f"{value:,.{max(decimals, 0)}f}"

    return format_effect


def make_ensemble_formatter(ensemble: EnsembleSummary) -> Formatter:
    """Return the formatter that the tables and sentences of `ensemble` share."""
    summaries: list[EstimatorSummary] = [ensemble, *ensemble["by_estimator"].values(), *list_families(ensemble)]
    updates = [summary["update"] for summary in summaries if summary["update"]]
    return make_effect_formatter(
        ensemble["mean_std_error"],
        *(summary["std_error"] for summary in summaries),
        *(update["std_error"] for update in updates),
        *(update["original_std_error"] for update in updates),
    )


def format_p_value(value: float | None) -> str:
    """Format a p-value, with more decimals where three would round it up to a usual significance level."""
    if value is None or math.isnan(value):
        return MISSING_MARK
    if value < 0.001:
        return "<0.001"
    decimals = 3
    while decimals < 8 and (rounded := round(value, decimals)) > value and rounded in _CONVENTIONAL_LEVELS:
        decimals += 1
    return f"{value:.{decimals}f}"


def format_p_clause(value: float | None) -> str:
    """Format a p-value for use in a sentence."""
    return f"p = {format_p_value(value)}".replace("= <", "< ")


def format_f_test(test: EstimatorTest) -> str:
    """Format the statistic of a Wald test with its degrees of freedom."""
    denominator = "∞" if test["df_denominator"] is None else f"{test['df_denominator']:.0f}"
    text = f"F({test['df_numerator']}, {denominator}) = {format_number(test['statistic'])}"
    return text if test["method"] == "wald" else f"largest {text}, by Bonferroni's rule"


def format_percent(share: float | None) -> str:
    """Format `share` as a percentage, never rounding it to 0% or 100%."""
    if share is None or math.isnan(share):
        return MISSING_MARK
    share = round(share, 12)  # A sum of shares may miss 1 by rounding error.
    if 0 < share < 0.01 or 0.99 < share < 1:
        return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"
    return f"{share:z.0%}"


def format_chance(value: float | None) -> str:
    """Format a posterior probability as a percentage that is never 0% or 100%."""
    return MISSING_MARK if value is None else format_percent(min(max(value, 1e-6), 1 - 1e-6))


def format_limits(limits: Limits, formatter: Formatter) -> str:
    """Format `limits` in brackets, with a parenthesis at an infinite end."""
    low, high = limits
    if math.isnan(low):
        return "empty"
    return f"{'(' if math.isinf(low) else '['}{formatter(low)}, {formatter(high)}{')' if math.isinf(high) else ']'}"


def format_interval(interval: NullableInterval, formatter: Formatter) -> str:
    """Format the ends of `interval` in brackets."""
    return format_limits(get_limits(interval), formatter)


def format_range(low: int, high: int) -> str:
    """Format the smallest and largest of some counts, as one number if they are equal."""
    return f"{low:,} to {high:,}" if low < high else f"{high:,}"


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, pluralised if needed."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_comparison_groups(groups: Sequence[ComparisonGroup]) -> list[str]:
    """Describe the treated and comparison rows of each distinct pair in `groups`."""
    counts = Counter[tuple[str, str, str]]()
    # A condition that is built from many variables cannot be read in a sentence. The summary still holds it.
    for group in (group for group in groups if len(group["treatment"]) <= _MAX_CONDITION_LENGTH):
        counts[group["treatment"], group["treated"], group["comparison"]] += group["k"]
    sentences = []
    for (_, treated, comparison), count in counts.most_common(_MAX_COMPARISONS):
        start = f"In {format_count(count, 'specification')}, the" if len(counts) > 1 else "The"
        sentences.append(f"{start} treated group is {treated}; the comparison group is {comparison}.")
    if len(counts) > _MAX_COMPARISONS:
        sentences.append(
            f"The remaining specifications make {format_count(len(counts) - _MAX_COMPARISONS, 'other comparison')}."
        )
    return sentences


def format_heading(record: Record, ensemble: EnsembleSummary) -> str:
    """Format the name of `ensemble` with the user's labels."""
    group = ensemble["group"]
    if group in record.summary["labels"] or "outcome" not in ensemble:
        return record.get_label(group)
    outcome, treatment = ensemble["outcome"], ensemble["treatment"]
    stem = f"{outcome} ~ {treatment}"
    return (
        f"Effect of {record.get_label(treatment)} on {record.get_label(outcome)}{group.removeprefix(stem)}"
        if group == stem or group.startswith((f"{stem}, ", f"{stem} ("))
        else group
    )
