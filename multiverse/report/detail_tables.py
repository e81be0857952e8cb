"""The tables beyond the ensembles: joint tests, influence and diagnostics."""

from multiverse.core.record import Record
from multiverse.core.summary import EnsembleSummary
from multiverse.report.findings import TEST_NAMES, describe_overturn_scope, format_anderson_rubin_set, format_changes
from multiverse.report.formatting import (
    Formatter,
    format_chance,
    format_number,
    format_p_value,
    format_percent,
    make_effect_formatter,
    make_ensemble_formatter,
)
from multiverse.report.headline import format_evidence_subject, list_families
from multiverse.report.study_tables import STUDY_TABLES, TableBuilder
from multiverse.report.tables import (
    Table,
    TableCell,
    make_count_cell,
    make_numeric_cell,
)


def build_detail_tables(record: Record, ensemble: EnsembleSummary) -> dict[str, Table]:
    """Build each detail table for which `ensemble` has the statistics."""
    formatter = make_ensemble_formatter(ensemble)
    builders: dict[str, TableBuilder] = {
        "robustness": _build_robustness_table,
        "tests": _build_tests_table,
        "influence": _build_influence_table,
        "variance_shares": _build_shares_table,
        "overturn": _build_overturn_table,
        "sensitivity": _build_sensitivity_table,
        "instruments": _build_instruments_table,
        "posteriors": _build_posteriors_table,
        "bias": _build_bias_table,
        "pre_programme": _build_pre_programme_table,
    }
    return {
        name: table
        for name, build in (builders | STUDY_TABLES).items()
        if (table := build(record, ensemble, formatter))
    }


def _build_robustness_table(record: Record, ensemble: EnsembleSummary, formatter: Formatter) -> Table:
    robustness = ensemble["robustness"]
    rows: list[list[TableCell]] = [
        ["Sampling standard error", make_numeric_cell(robustness["sampling_se"], formatter)],
        ["Modelling standard error", make_numeric_cell(robustness["modelling_se"], formatter)],
        ["Total standard error", make_numeric_cell(robustness["total_se"], formatter)],
        ["Robustness ratio (mean over total)", make_numeric_cell(robustness["ratio"], format_number)],
        ["Sign stability", make_numeric_cell(robustness["sign_stability"], format_percent)],
        ["Share significant", make_numeric_cell(robustness["share_significant"], format_percent)],
        [f"τ² ({ensemble['tau2_method']})", make_numeric_cell(ensemble["tau2"], format_number)],
        ["I²", make_numeric_cell(ensemble["i2"] / 100, format_percent)],
        [
            "Standard error if the estimates were independent",
            make_numeric_cell(ensemble["std_error_independent"], format_number),
        ],
    ]
    scope = " All are across the families." if list_families(ensemble) else ""
    note = f"The first six follow Young and Holsteen (2017).{scope}"
    return Table("Spread of the estimates", ["", "Value"], rows, note)


def _build_tests_table(record: Record, ensemble: EnsembleSummary, formatter: Formatter) -> Table | None:
    if not (tests := ensemble.get("tests")):
        return None
    inference, formatters = ensemble["inference"], {"median": formatter, "share_significant": format_percent}
    rows: list[list[TableCell]] = [
        [
            TEST_NAMES[name],
            make_numeric_cell(test["value"], formatters.get(name, format_number)),
            make_numeric_cell(test["p_value"], format_p_value),
        ]
        for name, test in tests.items()
    ]
    errors = "score statistics in place of t" if inference["method"] == "score" else f"{inference['se']} errors"
    note = (
        f"{inference['draws']:,} {inference['method']} draws of {inference['units']}, with {errors}. "
        "The median is tested by the median t. "
        f"Fits that failed in a draw, and were left out of it: {inference['unfitted']:,}."
    )
    return Table("Joint tests of no effect in any specification", ["Statistic", "Observed", "p"], rows, note)


def _build_influence_table(record: Record, ensemble: EnsembleSummary, formatter: Formatter) -> Table | None:
    if not (influence := ensemble.get("influence")):
        return None
    rows: list[list[TableCell]] = [
        [
            format_changes(record, {effect["decision"]: effect["option"]}),
            format_changes(record, {effect["decision"]: effect["reference"]}),
            make_numeric_cell(effect["effect"], formatter),
        ]
        for effect in sorted(influence["effects"], key=lambda effect: -abs(effect["effect"] or 0))
    ]
    note = f"From a regression of the estimates on the choices (R² = {influence['r_squared']:.2f})."
    return Table("Influence of each choice", ["Choice", "Compared with", "Change in estimate"], rows, note)


def _build_shares_table(record: Record, ensemble: EnsembleSummary, formatter: Formatter) -> Table | None:
    if not (shares := ensemble.get("variance_shares")):
        return None
    rows: list[list[TableCell]] = [
        [record.get_label(item["decision"]), make_numeric_cell(item["share"], format_percent)] for item in shares
    ]
    pairs = "; ".join(
        f"{record.get_label(item['first'])} with {record.get_label(item['second'])}, {format_percent(item['share'])}"
        for item in ensemble["interactions"][:3]
    )
    note = f"Shapley shares ({shares[0]['method']}).{f' The largest interactions: {pairs}.' if pairs else ''}"
    return Table("Shares of the variance of the estimates", ["Decision", "Share"], rows, note)


def _build_overturn_table(record: Record, ensemble: EnsembleSummary, formatter: Formatter) -> Table | None:
    if not (overturns := ensemble.get("overturn")):
        return None
    rows: list[list[TableCell]] = [
        [
            overturn["aim"].capitalize(),
            make_count_cell(overturn["changes"]),
            make_count_cell(overturn["ways"]),
            format_changes(record, overturn["choices"]) or "never",
            make_numeric_cell(overturn["estimate"], formatter),
        ]
        for overturn in overturns
    ]
    return Table(
        f"The fewest changes that overturn the original{describe_overturn_scope(record)}",
        ["", "Changes", "Ways", "For example", "Estimate"],
        rows,
    )


def _build_sensitivity_table(record: Record, ensemble: EnsembleSummary, formatter: Formatter) -> Table | None:
    if not (sensitivity := ensemble.get("sensitivity")):
        return None
    original, quartiles = sensitivity["original"], sensitivity["quartiles"]
    indices = [
        (
            "Percent bias to invalidate or sustain (Frank)",
            original["percent_bias"] if original else None,
            quartiles["percent_bias"],
        ),
        ("Rows to replace (RIR)", original["rir"] if original else None, None),
        ("Impact threshold for a confounder", original["impact_threshold"] if original else None, None),
        (
            "Robustness value for no effect (Cinelli and Hazlett)",
            original["robustness_value"] if original else None,
            quartiles["robustness_value"],
        ),
        ("Robustness value for losing significance", original["robustness_value_alpha"] if original else None, None),
        ("Oster's δ for no effect", original["oster_delta"] if original else None, quartiles["oster_delta"]),
        ("Oster's adjusted estimate (δ = 1)", original["oster_estimate"] if original else None, None),
    ]
    rows: list[list[TableCell]] = [
        [
            title,
            *(
                make_numeric_cell(value, format_number)
                for value in (original_value, *(quartile_values or (None, None, None)))
            ),
        ]
        for title, original_value, quartile_values in indices
        if original_value is not None or quartile_values
    ]
    note = (
        f"Quartiles are over {sensitivity['sampled']:,} of the {sensitivity['k']:,} OLS models; "
        "the percent bias, over the significant ones; Oster's δ, over those with covariates. "
        "It is computed within any fixed effects, with R² "
        "bounded at 1.3 times the model's."
    )
    return Table(
        "Sensitivity to unobserved confounding",
        ["", "Original", "Lower quartile", "Median", "Upper quartile"],
        rows,
        note,
    )


def _build_instruments_table(record: Record, ensemble: EnsembleSummary, formatter: Formatter) -> Table | None:
    if not (instruments := ensemble.get("instruments")):
        return None
    stages = ensemble["first_stages"]
    rows: list[list[TableCell]] = [
        ["Weak first stage", make_numeric_cell(stages["share_weak"], format_percent)],
        ["Anderson–Rubin set is unbounded", make_numeric_cell(instruments["share_ar_unbounded"], format_percent)],
        [
            "Anderson–Rubin set excludes zero",
            make_numeric_cell(instruments["share_ar_excluding_zero"], format_percent),
        ],
        [
            f"Over-identification test rejects (of {instruments['overidentified']:,} models)",
            make_numeric_cell(instruments["share_overid_rejected"], format_percent),
        ],
    ]
    if undefined := stages["undefined"]:
        rows.insert(1, ["First-stage F is undefined", make_numeric_cell(undefined / stages["k"], format_percent)])
    if original := instruments["original"]:
        rows.append(["Original: first-stage F", make_numeric_cell(original["first_stage_f"], format_number)])
        rows.append(["Original: Anderson–Rubin set", format_anderson_rubin_set(original, formatter)])
        rows.append(["Original: Anderson–Rubin p", make_numeric_cell(original["ar_p_value"], format_p_value)])
        rows.append(["Original: over-identification p", make_numeric_cell(original["overid_p_value"], format_p_value)])
    return Table(
        "Instruments",
        ["", "Value"],
        rows,
        f"Tests are for {instruments['sampled']:,} of the {instruments['k']:,} instrumented models. "
        "Each share is of the models in which its test is defined.",
    )


def _build_posteriors_table(record: Record, ensemble: EnsembleSummary, formatter: Formatter) -> Table | None:
    if not (posteriors := ensemble.get("posteriors")):
        return None
    rows: list[list[TableCell]] = [
        [
            format_evidence_subject(ensemble, posterior["of"]).capitalize(),
            posterior["prior"] or f"{posterior['prior_mean']:g} ± {posterior['prior_sd']:g}",
            *(
                make_numeric_cell(value, make_effect_formatter(ensemble["std_error"], posterior["sd"]))
                for value in (posterior["mean"], posterior["sd"], posterior["low"], posterior["high"])
            ),
            make_numeric_cell(posterior["p_positive"], format_chance),
        ]
        for posterior in posteriors
    ]
    return Table(
        "Posteriors",
        [
            "",
            "Prior",
            "Mean",
            "SD",
            f"{record.confidence_level} low",
            f"{record.confidence_level} high",
            "P(effect > 0)",
        ],
        rows,
    )


def _build_bias_table(record: Record, ensemble: EnsembleSummary, formatter: Formatter) -> Table | None:
    if not (biases := ensemble.get("bias")):
        return None
    rows: list[list[TableCell]] = [
        [
            record.get_label(bias["estimator"]),
            make_count_cell(bias["k"]),
            *(
                make_numeric_cell(value, formatter)
                for value in (bias["mean"], bias["mean_absolute"], bias["min"], bias["max"])
            ),
        ]
        for bias in biases
    ]
    return Table("Bias against the benchmark", ["", "Models", "Mean", "Mean absolute", "Lowest", "Highest"], rows)


def _build_pre_programme_table(record: Record, ensemble: EnsembleSummary, formatter: Formatter) -> Table | None:
    if not (tests := ensemble.get("pre_programme")):
        return None
    rows: list[list[TableCell]] = [
        [
            record.get_label(test["estimator"]),
            make_count_cell(test["k"]),
            make_numeric_cell(test["share_rejected"], format_percent),
        ]
        for test in tests
    ]
    return Table(
        "Pre-programme test",
        ["", "Models", "Finding an effect"],
        rows,
        "A sound model finds no effect on an outcome from before the programme.",
    )
