"""A methods-and-results paragraph for a manuscript, with the references that it cites."""

from collections import Counter
from collections.abc import Iterator

from multiverse.core.record import WEAK_FIRST_STAGE_F, Record, is_optional_column
from multiverse.core.summary import (
    ContrastTest,
    EnsembleSummary,
    EstimatorSummary,
    PooledSummary,
    RequestSummary,
    SumInterval,
)
from multiverse.report import findings
from multiverse.report.formatting import (
    Formatter,
    describe_comparison_groups,
    format_count,
    format_f_test,
    format_heading,
    format_interval,
    format_p_clause,
    format_percent,
    make_ensemble_formatter,
)
from multiverse.report.headline import get_estimator_breakdown, list_families, list_families_or_ensemble
from multiverse.report.intervals import has_anderson_rubin_tests
from multiverse.report.standard_errors import CORRECTIONS
from multiverse.report.study_tables import describe_studies
from multiverse.report.verdicts import get_verdict_word, loses_significance

_MAX_ENSEMBLES = 12
_VERDICT_PHRASES = {
    "similar": "gave a similar estimate",
    "smaller": "gave a significantly smaller estimate",
    "larger": "gave a significantly larger estimate",
    "reversed": "gave a significant estimate of the opposite sign",
    "not comparable": "could not be compared with it",
    "failed": "could not be fitted",
}
_CHECK_PHRASES = {"passes": "passed", "fails": "did not pass", "failed": "could not be fitted"}
_WEIGHT_PHRASES = {
    "precision": "inverse-variance weights",
    "equal": "equal weights",
    "instrument_strength": "weights in proportion to the first-stage F",
    "precision_and_strength": "inverse-variance weights times the first-stage F",
}
_METHOD_PHRASES = {"wald": "", "union": " (union)", "anderson_rubin": " (Anderson–Rubin)", "bound": " (a bound)"}
REFERENCES = {
    "Anderson and Rubin": "Anderson, T. W., and Rubin, H. (1949). Estimation of the parameters of a single equation in "
    "a complete system of stochastic equations. Annals of Mathematical Statistics, 20(1), 46–63.",
    "Bell and McCaffrey": "Bell, R. M., and McCaffrey, D. F. (2002). Bias reduction in standard errors for linear "
    "regression with multi-stage samples. Survey Methodology, 28(2), 169–181.",
    "DerSimonian and Laird": "DerSimonian, R., and Laird, N. (1986). Meta-analysis in clinical trials. "
    "Controlled Clinical Trials, 7(3), 177–188.",
    "Hansen": "Hansen, B. E. (2026). Jackknife standard errors for clustered regression. Review of Economic Studies. "
    "doi:10.1093/restud/rdag050.",
    "Simonsohn": (
        "Simonsohn, U., Simmons, J. P., and Nelson, L. D. (2020). Specification curve analysis. Nature Human "
        "Behaviour, 4(11), 1208–1214."
    ),
    "Tait": "Tait, J. (2022). Extended Ensemble Estimation. Doctoral dissertation, Michigan State University.",
}


def build_manuscript_text(record: Record) -> tuple[list[str], list[str]]:
    """Return the paragraphs and the references that they cite."""
    ensembles = record.summary["ensembles"]
    paragraphs, cited = [_describe_space(record)], set()
    if record.spec_text:
        cited.add("Simonsohn")
    for sentence, authors_key in _describe_model_inference(record):
        paragraphs[0] += f" {sentence}"
        cited.add(authors_key)
    if ensembles:
        pooling, authors = _describe_pooling(ensembles)
        paragraphs[0] += f" {pooling}"
        cited |= authors
    paragraphs += [_describe_results(record, ensemble) for ensemble in ensembles[:_MAX_ENSEMBLES]]
    if len(ensembles) > _MAX_ENSEMBLES:
        paragraphs.append(f"The table gives the other {format_count(len(ensembles) - _MAX_ENSEMBLES, 'ensemble')}.")
    if tests := record.summary["contrast_tests"][:_MAX_ENSEMBLES]:
        paragraphs.append(" ".join(_describe_contrast_test(record, test) for test in tests))
    if text := _describe_requests(record):
        paragraphs.append(text)
    return paragraphs, [reference for author, reference in REFERENCES.items() if author in cited]


def _describe_requests(record: Record) -> str:
    """Count the verdicts, with alternatives, leave-one-out requests and checks apart."""
    requests = record.summary["requests"]

    def list_verdicts(members: list[RequestSummary]) -> str:
        counts, phrases = Counter(map(get_verdict_word, members)), _VERDICT_PHRASES | _CHECK_PHRASES
        return _join_items([f"{counts[word]:,} {phrase}" for word, phrase in phrases.items() if counts[word]])

    sentences = []
    unchecked = [request for request in requests if not (request["expect"] or request["show"] or request["test"])]
    for noun, is_series in (("requested alternative", False), ("leave-one-out alternative", True)):
        if members := [request for request in unchecked if bool(request["series"]) == is_series]:
            sentences.append(f"Of {format_count(len(members), noun)} to the original, {list_verdicts(members)}.")
            comparable = (request for request in members if request["verdict"] != "not_comparable")
            if lost_count := sum(map(loses_significance, comparable)):
                sentences.append(f"The estimate was no longer significant in {lost_count:,} of them.")
    for expect, noun in (("zero", "placebo test"), ("nonzero", "positive control")):
        if members := [request for request in requests if request["expect"] == expect]:
            sentences.append(f"Of {format_count(len(members), noun)}, {list_verdicts(members)}.")
    return " ".join(sentences)


def _describe_contrast_test(record: Record, test: ContrastTest) -> str:
    variable = record.get_label(test["variable"])
    hypothesis = (
        f"no arm of {variable} has an effect" if test["kind"] == "arms" else f"the effect is the same across {variable}"
    )
    return (
        f"For {record.get_label(test['group'])} ({test['family']}), the test that {hypothesis} gives "
        f"{format_f_test(test)}, {format_p_clause(test['p_value'])}."
    )


def _describe_space(record: Record) -> str:
    summary, counts = record.summary, record.summary["counts"]
    if record.spec_text:
        ok_rows = record.table.loc[record.table["status"] == "ok", record.decisions]
        varying = {name: count for name in record.decisions if (count := ok_rows[name].nunique()) > 1}
        choices = [
            f"{record.get_label(name)} ({count} options)"
            for name, count in varying.items()
            if not is_optional_column(ok_rows[name])
        ]
        if optional := [record.get_label(name) for name in varying if is_optional_column(ok_rows[name])]:
            choices.append(f"the inclusion of {_join_items(optional)}")
        clauses = [format_count(counts["ok"], "specification")]
        if counts["not_drawn"] != 0:
            clauses.append("drawn at random from a larger set")
        if choices:
            clauses.append(f"varying {_join_items(choices)}")
        sentences = [
            "We carried out a specification-curve analysis (Simonsohn, Simmons and Nelson 2020) "
            f"of {', '.join(clauses)}."
        ]
    else:
        sentences = [f"We collected {format_count(counts['ok'], 'estimate')}."]
    if counts["failed"]:
        sentences.append(
            f"A further {counts['failed']:,} could not be {'fitted' if record.spec_text else 'used'} "
            f"({'; '.join(summary['failures'])})."
        )
    if summary.get("filtered"):
        sentences.append(f"These are a part of a larger analysis of {summary['filtered']:,} specifications.")
    return " ".join(sentences)


def _describe_model_inference(record: Record) -> Iterator[tuple[str, str]]:
    """Yield each sentence on small-sample errors and weak instruments, with the key of `REFERENCES` that it cites."""
    table, requests = record.table, record.summary["requests"]
    for se_method, correction in CORRECTIONS.items():
        model_counts = {
            "specification": int(((table.get("se_method") == se_method) & (table["status"] == "ok")).sum()),
            "requested alternative": sum(
                request["se_method"] == se_method and request["status"] == "ok" for request in requests
            ),
        }
        if subjects := [format_count(count, noun) for noun, count in model_counts.items() if count]:
            yield f"For {_join_items(subjects)}, standard errors are from {correction}.", correction.authors
    if has_anderson_rubin_tests(table) or any(request["ar_shape"] for request in requests):
        sentence = (
            f"Where a first-stage F is under {WEAK_FIRST_STAGE_F} or undefined, we judged significance by the test of "
            "Anderson and Rubin (1949)."
        )
        yield sentence, "Anderson and Rubin"


def _describe_pooling(ensembles: list[EnsembleSummary]) -> tuple[str, set[str]]:
    """Return the sentences on pooling, and the keys of `REFERENCES` that they cite."""
    method, is_independent = ensembles[0]["tau2_method"], ensembles[0].get("independent")
    scheme, *other_schemes = sorted({ensemble["weights"] for ensemble in ensembles}, key=list(_WEIGHT_PHRASES).index)
    weights = _WEIGHT_PHRASES[scheme]
    weights += "".join(
        f" (or, where every model has a first-stage F, {_WEIGHT_PHRASES[name]})" for name in other_schemes
    )
    cited = set()
    if is_independent or scheme in ("precision", "precision_and_strength"):
        variance = "between-study variance" if is_independent else "between-specification variance"
        if method == "EE":
            weights += f" and no {variance}"
        elif method == "DL":
            weights += f" and DerSimonian and Laird's (1986) estimate of the {variance}"
            cited.add("DerSimonian and Laird")
        else:
            weights += f" and the {method} estimate of the {variance}"
    if is_independent:
        return f"We pooled them as independent studies, with {weights}.", cited
    target = (
        "an extended ensemble estimate" if len(ensembles) == 1 else f"{len(ensembles):,} extended ensemble estimates"
    )
    sentences = [f"We pooled them into {target} (Tait 2022), with {weights}."]
    if any(map(list_families, ensembles)):
        sentences.append("We also pooled each family of specifications that target the same quantity.")
    summaries: list[EstimatorSummary] = [
        *(pooled, *pooled["by_estimator"].values())
        for ensemble in ensembles
        for pooled in list_families_or_ensemble(ensemble)
    ]
    methods = {summary["interval_method"] for summary in summaries}
    sentences.append(
        "An ensemble's standard error allows for the specifications sharing their data."
        if "bound" not in methods
        else "Where the covariances of the estimates are unknown, an ensemble's standard error is only an upper bound."
    )
    sentences.append(
        "Its interval is for the weighted mean of what they estimate, and cannot reveal a bias in any of them."
    )
    if "union" in methods:
        sentences.append(
            "Where samples differ or are small, we report the union of the intervals under these weights and under "
            "weights that depend only on the design."
        )
    if "anderson_rubin" in methods:
        sentences.append("Where weak first stages carry weight, the interval is a pooled Anderson–Rubin set.")
    return " ".join(sentences), cited | {"Tait"}


def _describe_results(record: Record, ensemble: EnsembleSummary) -> str:
    formatter, families = make_ensemble_formatter(ensemble), list_families(ensemble)
    sentences = [
        f"{format_heading(record, ensemble)}.",
        *describe_comparison_groups(ensemble["comparison_groups"]),
        *findings.describe_headline(record, ensemble),
        *findings.describe_original(record, ensemble),
        *(findings.describe_family(record, ensemble, family) for family in families[1:] if ensemble["headline"]),
    ]
    for family in families:
        sentences += _describe_estimators(record, family, f"By estimator within “{family['name']}”", formatter)
    if not families:
        sentences += _describe_estimators(record, ensemble, "By estimator", formatter)
    sentences += [
        *findings.describe_average(ensemble),
        *findings.describe_estimator_differences(record, ensemble, include_advice=False),
        findings.describe_spread(record, ensemble),
        *findings.describe_instruments(ensemble),
        *findings.describe_joint_tests(record, ensemble),
        *findings.describe_external_evidence(record, ensemble),
        *describe_studies(record, ensemble),
    ]
    return " ".join(sentences)


def _describe_estimators(record: Record, pooled: PooledSummary, opening: str, formatter: Formatter) -> Iterator[str]:
    def format_estimate(interval: SumInterval) -> str:
        limits = format_interval(interval, formatter)
        limits = "[empty set]" if interval["interval_shape"] == "empty" else limits
        return f"{formatter(interval['estimate'])} {limits}{_METHOD_PHRASES[interval['interval_method']]}"

    breakdown = get_estimator_breakdown(pooled)
    if phrases := [
        f"{format_estimate(summary)} for “{record.get_label(name)}” "
        f"({format_percent(summary['weight_share'])} of the weight)"
        for name, summary in breakdown.items()
    ]:
        yield (
            f"{opening}, the ensemble estimates and their {record.confidence_level} intervals are "
            f"{_join_items(phrases)}."
        )
    for summary in breakdown.values():
        if summary["update"]:
            yield f"Within the original's estimator alone, the updated effect is {format_estimate(summary['update'])}."


def _join_items(items: list[str]) -> str:
    listed = items if len(items) <= 12 else [*items[:10], f"{len(items) - 10} others"]
    return " and ".join(filter(None, [", ".join(listed[:-1]), listed[-1]]))
