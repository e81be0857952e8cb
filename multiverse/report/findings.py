"""Sentences that describe a run's results."""

import math
from collections.abc import Iterator

from multiverse.core.record import WEAK_FIRST_STAGE_F, OverturnAim, Record, is_optional_column
from multiverse.core.summary import EnsembleSummary, FamilySummary, InstrumentDiagnostics, PooledSummary, UpdateSummary
from multiverse.report.formatting import (
    Formatter,
    describe_comparison_groups,
    format_chance,
    format_count,
    format_interval,
    format_limits,
    format_number,
    format_p_clause,
    format_percent,
    format_range,
    make_effect_formatter,
    make_ensemble_formatter,
)
from multiverse.report.headline import format_evidence_subject, is_headline, list_families, list_families_or_ensemble
from multiverse.report.intervals import find_original_row, get_limits, get_original_interval
from multiverse.report.standard_errors import CLASSICAL_FLOOR, CORRECTIONS
from multiverse.report.study_tables import describe_studies

TEST_NAMES = {"median": "Median", "share_significant": "Share significant", "mean_z": "Mean z", "max_t": "Largest t"}
_INTERVAL_NAMES = {
    "wald": "interval",
    "union": "union interval",
    "anderson_rubin": "pooled Anderson–Rubin set",
    "bound": "interval (only a bound)",
}
# The phrase for when a specification achieves the aim, and for when none does.
_OVERTURN_PHRASES = {
    OverturnAim.LOSES_SIGNIFICANCE: ("loses significance", "loses significance"),
    OverturnAim.FLIPS_SIGN: ("flips sign", "flips the sign"),
    OverturnAim.GAINS_SIGNIFICANCE: ("gains significance", "is significant with the original's sign"),
    OverturnAim.GAINS_OPPOSITE_SIGNIFICANCE: (
        "becomes significant in the opposite direction",
        "is significant with the opposite sign",
    ),
}


def describe_counts(record: Record) -> str:
    """Describe how many specifications were fitted, failed or omitted."""
    counts = record.summary["counts"]
    if not record.spec_text:
        kind = "from independent studies" if record.summary["ensembles"][0]["independent"] else "that share their data"
        assert counts["declared"] is not None
        return f"Pooled {counts['ok']:,} of {format_count(counts['declared'], 'estimate')} {kind}."
    omitted = {
        "excluded": counts["excluded"],
        "the same as another": counts["duplicate"],
        "not drawn": counts["not_drawn"],
    }
    clauses = [f"{counts['failed']:,} failed", *(f"{count:,} {reason}" for reason, count in omitted.items() if count)]
    declared = (
        "a space too large to count"
        if counts["declared"] is None
        else format_count(counts["declared"], "specification")
    )
    return f"Fitted {counts['ok']:,} of {declared} ({', '.join(clauses)})."


def find_estimator_p_value(ensemble: EnsembleSummary) -> float | None:
    """Return the p-value of the joint test that the estimators agree, or None if there is nothing to compare."""
    if test := ensemble["estimator_test"]:
        return test["p_value"]
    # Results migrated from format 1 have only the pairs, whose joint test is Bonferroni's.
    p_values = [pair["p_value"] for pair in ensemble["estimator_differences"] if pair["p_value"] is not None]
    return min(len(p_values) * min(p_values), 1) if p_values else None


def describe_spread(record: Record, ensemble: EnsembleSummary) -> str:
    """Describe the range, signs and significance of the estimates."""
    robustness, formatter = ensemble["robustness"], make_ensemble_formatter(ensemble)
    low, high, total = ensemble.get("n_min", 0), ensemble.get("n_max", 0), record.summary["provenance"]["data_rows"]
    rows = f" Rows used: {format_range(low, high)} of {total:,}." if high else ""
    units = ""
    if record.summary["standardize"]:
        units = (
            " Effects are in standard deviations of the outcome, and a treatment that is not 0/1 is standardised "
            "too, both over all rows of the data."
        )
    if ensemble["k"] == 1:
        return f"There is one estimate.{rows}{units}"
    shares = [
        (robustness["share_significant_positive"], "positive"),
        (robustness["share_significant_negative"], "negative"),
    ]
    significant = " and ".join(f"{format_percent(share)} significantly {sign}" for share, sign in shares if share)
    return (
        f"Estimates run from {formatter(robustness['min'])} to {formatter(robustness['max'])}; "
        f"{format_percent(robustness['share_positive'])} are positive, with {significant or 'none significant'} "
        f"at the {100 * record.summary['alpha']:g}% level.{rows}{units}"
    )


def describe_estimator_differences(
    record: Record, ensemble: EnsembleSummary, include_advice: bool = True
) -> Iterator[str]:
    """Describe the joint test that the estimators agree, and the clearest difference if it rejects."""
    if (p_value := find_estimator_p_value(ensemble)) is None:
        return
    if p_value >= record.summary["alpha"]:
        yield f"A joint test finds no difference between the estimators ({format_p_clause(p_value)})."
        return
    pair = min(ensemble["estimator_differences"], key=lambda pair: 1 if pair["p_value"] is None else pair["p_value"])
    higher, lower = pair["estimator"], pair["minus"]
    if pair["estimate"] <= 0:
        higher, lower = lower, higher
    yield (
        f"The estimators differ by more than chance (joint {format_p_clause(p_value)}): “{record.get_label(higher)}” "
        f"exceeds “{record.get_label(lower)}” by {make_ensemble_formatter(ensemble)(abs(pair['estimate']))}."
    )
    if ensemble["by_estimator"][higher]["k"] != ensemble["by_estimator"][lower]["k"]:
        yield "The two have different sets of specifications, so other choices may explain part of that."
    if any({higher, lower} <= pooled["by_estimator"].keys() for pooled in list_families_or_ensemble(ensemble)):
        yield "Weights follow precision, not validity" + (
            ", so read each estimator's own ensemble." if include_advice else "."
        )


def describe_headline(record: Record, ensemble: EnsembleSummary) -> Iterator[str]:
    """Describe the headline and its update, or each family if there is no headline."""
    formatter = make_ensemble_formatter(ensemble)
    if not (families := list_families(ensemble)):
        yield f"The ensemble estimate is {_describe_estimate(record, ensemble, formatter)}."
        yield from describe_monte_carlo_error(ensemble)
        yield from describe_update(ensemble["update"], formatter)
    for family in families[:1] if ensemble["headline"] else families:
        yield describe_family(record, ensemble, family)
        yield from describe_update(family["update"], formatter)


def describe_family(record: Record, ensemble: EnsembleSummary, family: FamilySummary) -> str:
    """Describe the ensemble estimate of `family` and its interval."""
    subject = "the original's family," if is_headline(ensemble, family) else "the family"
    return (
        f"In {subject} “{family['name']}” ({format_count(family['k'], 'specification')}), the ensemble estimate is "
        f"{_describe_estimate(record, family, make_ensemble_formatter(ensemble))}."
    )


def _describe_estimate(record: Record, pooled: PooledSummary, formatter: Formatter) -> str:
    name = f"its {record.confidence_level} {_INTERVAL_NAMES[pooled['interval_method']]}"
    (low, high), limits = get_limits(pooled), format_interval(pooled, formatter)
    if pooled["interval_shape"] == "empty":
        verdict = f"{name} is empty, so no one effect fits all the instruments"
    elif not low <= 0 <= high:
        verdict = f"{name}, {limits}, excludes zero"
    elif pooled["interval_method"] == "anderson_rubin" and (pooled["p_value"] or 0) < record.summary["alpha"]:
        verdict = f"{name} spans {limits}, with a gap that excludes zero"
    else:
        verdict = f"{name}, {limits}, includes zero"
    return f"{formatter(pooled['estimate'])}; {verdict} (errors: {pooled['se']}; τ² = {format_number(pooled['tau2'])})"


def describe_average(ensemble: EnsembleSummary) -> Iterator[str]:
    """Describe the ensemble of all specifications and its update, with no verdict, if it spans several families."""
    if not list_families(ensemble):
        return
    formatter = make_ensemble_formatter(ensemble)
    yield (
        f"The ensemble of all {ensemble['k']:,} specifications, {formatter(ensemble['estimate'])} "
        f"(τ² = {format_number(ensemble['tau2'])}), is an average across different quantities."
    )
    yield from describe_monte_carlo_error(ensemble)
    yield from describe_update(ensemble["update"], formatter, "With that average, the original")


def describe_original(record: Record, ensemble: EnsembleSummary) -> Iterator[str]:
    """Describe any correction of the original's standard error, and the tests of its instruments."""
    formatter = make_ensemble_formatter(ensemble)
    for row in find_original_row(record, ensemble).to_dict("records"):
        is_floored = row.get("se_method") == "classical" and row["std_error_conventional"] != row["std_error"]
        if correction := CLASSICAL_FLOOR if is_floored else CORRECTIONS.get(row.get("se_method", "")):
            yield (
                f"The original's standard error, {formatter(row['std_error'])} ({format_p_clause(row['p_value'])}), "
                f"is from {correction}; {correction.conventional_name} gives "
                f"{formatter(row['std_error_conventional'])} ({format_p_clause(row['p_value_conventional'])})."
            )
    original = instruments["original"] if (instruments := ensemble.get("instruments")) else None
    if original and original["ar_p_value"] is not None:
        first_stage_f = original["first_stage_f"]
        yield (
            f"The original's first-stage F is {'undefined' if first_stage_f is None else format_number(first_stage_f)}"
            f", and its Anderson–Rubin set is {format_anderson_rubin_set(original, formatter)} "
            f"({format_p_clause(original['ar_p_value'])})."
        )
    if original and original["overid_p_value"] is not None:
        yield f"The over-identification test of the original gives {format_p_clause(original['overid_p_value'])}."


def format_anderson_rubin_set(diagnostics: InstrumentDiagnostics, formatter: Formatter) -> str:
    """Format one model's Anderson–Rubin set, as two pieces if it has a gap."""
    if diagnostics["ar_shape"] in ("empty", "not available"):
        return diagnostics["ar_shape"]
    low = -math.inf if diagnostics["ar_low"] is None else diagnostics["ar_low"]
    high = math.inf if diagnostics["ar_high"] is None else diagnostics["ar_high"]
    gap_low, gap_high = diagnostics["ar_gap_low"], diagnostics["ar_gap_high"]
    pieces = [(low, high)] if gap_low is None or gap_high is None else [(low, gap_low), (gap_high, high)]
    return " and ".join(format_limits(piece, formatter) for piece in pieces)


def describe_monte_carlo_error(ensemble: EnsembleSummary) -> Iterator[str]:
    """Describe the error due to fitting only a sample of the space."""
    if errors := ensemble.get("monte_carlo_error"):
        yield (
            f"The ensemble estimate's Monte Carlo error from drawing specifications is "
            f"{format_number(errors['estimate'], 2)} (the median's: "
            f"{format_number(errors['median'], 2)})."
        )


def describe_update(update: UpdateSummary | None, formatter: Formatter, subject: str = "The original") -> Iterator[str]:
    """Describe the updated effect under each rule for λ."""
    if update:
        custom_clause = (
            f"{formatter(update['estimate'])} with the given λ = {update['lambda']:g}, "
            if update["rule"] == "given"
            else ""
        )
        yield (
            f"{subject} {formatter(update['original'])} updates to {custom_clause}"
            f"{formatter(update['estimate_published'])} "
            f"with the published λ = {format_number(update['lambda_published'], 2)}, "
            f"or {formatter(update['estimate_joint'])} with the joint λ = {format_number(update['lambda_joint'], 2)}."
        )


def describe_joint_tests(record: Record, ensemble: EnsembleSummary) -> Iterator[str]:
    """Describe the joint tests and their draws."""
    if tests := ensemble.get("tests"):
        inference = ensemble["inference"]
        direction = f", for a {inference['direction']} effect" if inference["direction"] else ""
        results = "; ".join(
            f"{TEST_NAMES[name].lower()}, {format_p_clause(test['p_value'])}" for name, test in tests.items()
        )
        yield (
            f"Joint tests of no effect in any specification "
            f"({inference['draws']:,} {inference['method']} draws{direction}): {results}."
        )
        if (share := inference.get("min_share_with_effect")) is not None:
            yield (
                f"With {100 * (1 - record.summary['alpha']):g}% confidence, at least {math.floor(100 * share + 1e-9)}% "
                "of the specifications have a true effect."
            )
        if inference["draws"] < 999 and min(test["p_value"] for test in tests.values()) < 1.5 / (
            inference["draws"] + 1
        ):
            yield f"With so few draws, no p can be under 1/{inference['draws'] + 1}."
        if inference["unfitted"]:
            yield (
                f"In {format_count(inference['incomplete_draws'], 'draw')}, "
                f"{format_count(inference['unfitted'], 'fit')} in all failed and were left out."
            )


def describe_choice_effects(record: Record, ensemble: EnsembleSummary) -> Iterator[str]:
    """Describe which decisions move the estimate, and which changes overturn the original."""
    if shares := ensemble.get("variance_shares"):
        leading = ", ".join(
            f"{record.get_label(share['decision'])} ({format_percent(share['share'])})"
            for share in shares[:3]
            if share["share"] > 0.005
        )
        yield f"The largest shares of the variance of the estimates are due to {leading or 'no single decision'}."
    scope = describe_overturn_scope(record)
    for overturn in ensemble.get("overturn") or ():
        reached, unreached = _OVERTURN_PHRASES[OverturnAim(overturn["aim"])]
        if overturn["changes"]:
            example = f" ({format_changes(record, overturn['choices'])})" if overturn["changes"] < 3 else ""
            yield f"The original {reached} with {format_count(overturn['changes'], 'change')}{example}{scope}."
        elif ensemble["k"] > 1:
            yield f"No specification {unreached}{scope}."


def describe_overturn_scope(record: Record) -> str:
    """Return the qualifier for a search that covered only a subset of the space."""
    limits = []
    if record.summary["counts"]["not_drawn"] != 0:
        limits.append("drawn")
    if record.summary.get("filtered"):
        limits.append("that pass the filter")
    return f", among those {' '.join(limits)}" if limits else ""


def describe_confounding(ensemble: EnsembleSummary) -> Iterator[str]:
    """Describe the confounding that would remove the original's significance, and its whole estimate."""
    sensitivity = ensemble.get("sensitivity")
    indices = sensitivity["original"] if sensitivity else None
    if not indices or indices["percent_bias"] is None:
        return
    bias, to_zero = format_percent(indices["percent_bias"] / 100), format_percent(indices["robustness_value"])
    variance = "of the residual variance of treatment and outcome"
    delta = "" if indices["oster_delta"] is None else f"; Oster's δ {format_number(indices['oster_delta'], 2)}"
    if is_original_significant(ensemble):
        yield (
            f"The original would lose significance if {bias} of it were bias, or if a confounder explained "
            f"{format_percent(indices['robustness_value_alpha'])} {variance}."
        )
        yield f"To bring it to zero, the confounder must explain {to_zero} (robustness value{delta})."
    else:
        yield f"The original falls {bias} short of the threshold for significance."
        yield f"To bring it to zero, a confounder must explain {to_zero} {variance} (robustness value{delta})."


def is_original_significant(ensemble: EnsembleSummary) -> bool:
    """Return whether the interval of the ensemble's original excludes zero."""
    original = get_original_interval(ensemble)
    return original["conf_low"] > 0 or original["conf_high"] < 0


def describe_instruments(ensemble: EnsembleSummary) -> Iterator[str]:
    """Report weak and undefined first stages, and unbounded Anderson–Rubin sets."""
    if not (stages := ensemble.get("first_stages")):
        return
    if stages["weak"] and (instruments := ensemble["instruments"]):
        tested_count = instruments["ar_tested"]
        subset = f" of the {tested_count:,} tested" if tested_count < instruments["k"] else ""
        unbounded = instruments["share_ar_unbounded"]
        clause = f"; {format_percent(unbounded)}{subset} have an unbounded Anderson–Rubin set" if unbounded else ""
        yield (
            f"Of the instrumented models, {format_percent(stages['share_weak'])} have a first-stage F under "
            f"{WEAK_FIRST_STAGE_F}{clause}."
        )
    if undefined := stages["undefined"]:
        yield f"The first-stage F is undefined in {undefined:,} of {format_count(stages['k'], 'instrumented model')}."


def describe_external_evidence(record: Record, ensemble: EnsembleSummary) -> Iterator[str]:
    """Describe the posteriors, the bias against a benchmark, and the pre-programme test."""
    formatter = make_ensemble_formatter(ensemble)
    for posterior in ensemble.get("posteriors", ())[:4]:
        posterior_formatter = make_effect_formatter(ensemble["std_error"], posterior["sd"])
        prior = f"the prior “{posterior['prior']}”" if posterior["prior"] else "the prior"
        yield (
            f"Under {prior}, the {format_evidence_subject(ensemble, posterior['of'])} has posterior mean "
            f"{posterior_formatter(posterior['mean'])} "
            f"[{posterior_formatter(posterior['low'])}, {posterior_formatter(posterior['high'])}], "
            f"and is positive with probability {format_chance(posterior['p_positive'])}."
        )
    if biases := sorted(ensemble.get("bias", ()), key=lambda bias: bias["mean_absolute"]):
        extremes = dict.fromkeys(
            f"{formatter(bias['mean_absolute'])} for “{record.get_label(bias['estimator'])}”"
            for bias in (biases[0], biases[-1])
        )
        yield (
            f"The mean absolute bias against the benchmark {'runs from' if len(extremes) > 1 else 'is'} "
            f"{' to '.join(extremes)}."
        )
    if tests := ensemble.get("pre_programme"):
        count = sum(test["k"] for test in tests)
        share_rejected = sum(test["k"] * test["share_rejected"] for test in tests) / count
        yield (
            f"Of {format_count(count, 'model')} tested, {format_percent(share_rejected)} fail the pre-programme test."
        )


def format_changes(record: Record, choices: dict[str, str]) -> str:
    """Format `choices`, which maps decisions to options, as a short phrase."""
    verbs = {"True": "with", "False": "without"}
    return "; ".join(
        f"{verbs[option]} {record.get_label(name)}"
        if is_optional_column(record.table[name])
        else f"{record.get_label(name)}: {record.get_label(option)}"
        for name, option in choices.items()
    )


def list_findings(record: Record, ensemble: EnsembleSummary) -> list[str]:
    """Return one paragraph for each topic on which `ensemble` has results."""
    topics = [
        describe_comparison_groups(ensemble["comparison_groups"]),
        describe_headline(record, ensemble),
        describe_original(record, ensemble),
        describe_average(ensemble),
        describe_estimator_differences(record, ensemble),
        [describe_spread(record, ensemble), *describe_instruments(ensemble)],
        describe_joint_tests(record, ensemble),
        describe_external_evidence(record, ensemble),
        describe_studies(record, ensemble),
        [*describe_choice_effects(record, ensemble), *describe_confounding(ensemble)],
    ]
    return list(filter(None, map(" ".join, topics)))
