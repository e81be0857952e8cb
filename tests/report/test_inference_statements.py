"""Families, interval methods and shapes, and corrected standard errors, as users see them."""

import copy
import csv
import io
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import multiverse as mv
from multiverse.core.record import Record
from multiverse.report.comparison import format_comparison
from multiverse.report.findings import list_findings
from multiverse.report.plots.registry import list_available_plots
from multiverse.report.plots.style import save_figure
from multiverse.report.tables import build_ensemble_table, build_overview_table
from tests.helpers import approx_relative, run_spec, simulate_dataset
from tests.report.test_statements import get_paragraph, get_screen

COVARIATES = {"optional": ["age", "wage"]}
ESTIMATORS = {"ols": "ols", "iv": {"method": "2sls", "instruments": "z1"}}


def get_rows(results):
    return {row[0]: row for row in build_ensemble_table(results, results.summary["ensembles"][0]).rows}


def export_markdown(results, directory):
    results.export(directory, ["markdown"])
    return (directory / "robustness.md").read_text("utf-8")


def get_line(axes, label):
    (line,) = [line for line in axes.lines if line.get_label() == label]
    return line


@pytest.fixture(scope="module", params=["unbounded", "empty"])
def shaped_run(request):
    """Return a shape, and results whose headline has it: from an irrelevant instrument, or from an invalid one."""
    frame = simulate_dataset()
    frame["noise"] = np.random.default_rng(3).normal(size=len(frame))
    instruments = ["noise"]
    if request.param == "empty":
        frame["y"] += 3 * frame["z2"]
        instruments += ["z1", "z2", "z3"]
    results = run_spec(
        frame,
        covariates=COVARIATES,
        estimator={"ols": "ols", "iv": {"method": "2sls", "instruments": instruments}},
        original={"estimator": "iv"},
        requests={"Age": {"add": "age"}, "OLS": {"estimator": "ols"}},
        prior={"mean": 0, "sd": 1},
    )
    assert results.summary["ensembles"][0]["headline"]["interval_shape"] == request.param
    return request.param, results


def test_headline_leads_and_average_has_no_verdict(frame):
    results = run_spec(frame, covariates=COVARIATES, estimator=ESTIMATORS, original={"estimator": "iv"})
    alone = run_spec(frame, covariates=COVARIATES, estimator=ESTIMATORS["iv"], original={}).summary["ensembles"][0]
    (ensemble,), rows = results.summary["ensembles"], get_rows(results)
    assert next(iter(rows)) == "Headline: instrumented"
    assert rows["Headline: instrumented"][3].value == approx_relative(alone["estimate"])
    assert rows["Updated effect"][3].value == approx_relative(alone["update"]["estimate"])
    assert rows["Updated across families"][3].value == ensemble["update"]["estimate"]
    assert (rows["Average across families"][3].value, rows["Average across families"][7]) == (ensemble["estimate"], "")
    headline, *others = list_findings(results, ensemble)
    assert f"{alone['estimate']:.3f}" in headline and "excludes zero" in headline
    (average,) = [finding for finding in others if "average across different quantities" in finding]
    assert "τ² = " in average and "published λ" in average and "zero" not in average
    for axes, label in ((results.plot_curve().axes[0], "ydata"), (results.plot("distribution").axes[0], "xdata")):
        assert get_line(axes, "Headline ensemble").properties()[label][0] == approx_relative(alone["estimate"])
    path = get_line(results.plot("update").axes[0], "Updated effect in the headline family").get_ydata()
    assert list(path) == approx_relative(alone["update"]["path"]["estimate"])


def test_prior_applies_to_headline(frame):
    spec = {"covariates": COVARIATES, "prior": {"mean": 0, "sd": 1}, "original": {"estimator": "iv"}}
    results = run_spec(frame, estimator=ESTIMATORS, **spec)
    alone = run_spec(frame, estimator={"iv": ESTIMATORS["iv"]}, **spec).summary["ensembles"][0]
    assert f"the headline has posterior mean {alone['posteriors'][0]['mean']:.3f}" in get_screen(results)


def test_each_family_is_stated_without_original(frame):
    results = run_spec(frame, covariates=COVARIATES, estimator=ESTIMATORS)
    for text in (get_screen(results), get_paragraph(results)):
        assert re.findall("In the family “(.*?)”", text) == ["not instrumented", "instrumented"]
        assert text.count("cludes zero") == 2


def test_single_family_is_shown_once(frame):
    results = run_spec(frame, covariates=COVARIATES, original={})
    assert list(get_rows(results)) == ["Ensemble", "Mean", "Median", "Original", "Updated effect"]
    assert not re.search("famil|headline", get_screen(results) + get_paragraph(results), re.IGNORECASE)


def test_overview_marks_headline_and_average(frame):
    results = run_spec(frame, outcome=["y", "x3", "x4"], estimator=ESTIMATORS, original={"estimator": "iv"})
    headline, _, average = build_overview_table(results).rows[:3]
    assert (headline[0], average[0], average[7]) == ("y ~ d, headline: instrumented", "y ~ d, average", "")
    assert average[9].value == results.summary["ensembles"][0]["tau2"]
    assert "x4 ~ d: The original's first-stage F is" in get_screen(results)


def test_unbounded_and_empty_sets_are_printed(shaped_run, tmp_path):
    shape, results = shaped_run
    limits = {"unbounded": ["−∞", "∞"], "empty": ["empty", "empty"]}[shape]
    results.export(tmp_path)
    markdown = (tmp_path / "robustness.md").read_text("utf-8")
    for text in (get_screen(results), markdown, results._repr_html_()):
        assert not re.search(r"\b(None|nan|inf)\b", text)
        assert "pooled Anderson–Rubin set" in text
        assert {"unbounded": "(−∞, ∞)", "empty": "set is empty"}[shape] in text
    for name, columns in (("ensemble", slice(5, 7)), ("request_instruments", slice(2, 4))):
        assert list(csv.reader((tmp_path / f"{name}.csv").read_text("utf-8-sig").splitlines()))[1][columns] == limits
    assert set(pd.read_stata(tmp_path / "specifications.dta")["ar_shape"]) == {"", shape}
    assert "Anderson, T. W., and Rubin, H. (1949)" in markdown


def test_unbounded_and_empty_sets_are_drawn(shaped_run):
    shape, results = shaped_run
    figures = {name: results.plot(name) for name in list_available_plots(results)}
    for figure in figures.values():
        save_figure(figure, io.BytesIO(), "png")
    curve_axes, summary_axes = figures["curve"].axes[:2]
    assert f"Headline's 95% interval: {shape}" in curve_axes.get_legend_handles_labels()[1]
    band_paths = [path for path in figures["update"].axes[0].collections[0].get_paths() if len(path)]
    if shape == "empty":
        assert not curve_axes.patches and not band_paths
        assert "∅" in [text.get_text() for text in summary_axes.texts]
    else:
        assert tuple(summary_axes.lines[1].get_ydata()) == curve_axes.get_ylim()
        assert tuple(band_paths[0].get_extents().intervaly) == approx_relative(figures["update"].axes[0].get_ylim())


def test_curve_draws_weak_rows_by_anderson_rubin(card_results):
    table, lines = card_results.table, card_results.plot_curve().axes[0].lines
    p_values = table["ar_p_value"].where(table["first_stage_f"] < 10, table["p_value"])
    for family in ("instrumented", "not instrumented"):
        (line,) = [line for line in lines if line.get_label() == f"Significant: {family}"]
        assert list(line.get_ydata()) == sorted(table["estimate"][(p_values < 0.05) & (table["family"] == family)])
    assert ((p_values < 0.05) != (table["p_value"] < 0.05)).any()


def test_overidentification_is_shown_for_original_and_requests(frame):
    estimator = {"method": "2sls", "instruments": ["z1", "z2"]}
    results = run_spec(frame, covariates=COVARIATES, estimator=estimator, original={}, requests={"R": {"add": "age"}})
    p_values = results.table[~results.table["with_wage"]].set_index("with_age")["overidentification_p_value"]
    assert f"over-identification test of the original gives p = {p_values[False]:.3f}" in get_screen(results)
    assert get_screen(results).endswith(f"{p_values[True]:.3f}")


def test_union_is_named(frame):
    results = run_spec(frame, sample=["all", "year > 2"])
    assert get_rows(results)["Ensemble"][-1] == "union"
    assert "union interval" in get_screen(results)
    assert "the union of the intervals" in get_paragraph(results)


def test_bound_is_not_said_to_allow_for_shared_rows(frame, tmp_path):
    def estimate_slope(outcome, treatment, covariates):
        fit = sm.OLS(outcome, np.column_stack([treatment, np.ones(len(outcome)), covariates])).fit()
        return fit.params[0], fit.bse[0]

    spec = {"outcome": "y", "treatment": "d", "covariates": COVARIATES, "estimator": "own", "original": {}}
    results = mv.run(spec | {"requests": {"R": {"add": "age"}}}, data=frame, estimators={"own": estimate_slope})
    markdown = export_markdown(results, tmp_path)
    assert "only a bound" in get_screen(results) and "≤ Only a bound" in get_screen(results)
    assert "only an upper bound" in markdown and "unless it is a bound" in markdown
    assert not re.search("(Intervals allow|standard error allows) for", markdown)


@pytest.mark.parametrize(
    ("se", "author", "options"),
    [("robust", "Bell", {"cov_type": "HC1"}), ("cluster(firm)", "Hansen", {"cov_type": "cluster"})],
)
def test_conventional_error_is_given_beside_corrected_one(frame, tmp_path, se, author, options):
    data = frame[frame["firm"] < 6]
    keywords = {"groups": data["firm"]} if author == "Hansen" else None
    expected = smf.ols("z3 ~ d", data).fit(**options, cov_kwds=keywords, use_t=True)
    results = run_spec(data, outcome="z3", se=se, original={})
    clause = f"as in Stata and fixest) gives {expected.bse['d']:.3f} (p = {expected.pvalues['d']:.3f})"
    markdown = export_markdown(results, tmp_path)
    assert clause in get_screen(results)
    assert markdown.count(clause) == 2
    assert f"| ({results.table['std_error'][0]:.3f}) |" in markdown
    assert f"\n{author}, " in markdown


def test_uncorrected_error_has_no_remark(frame, tmp_path):
    results = run_spec(frame, se="hc1", original={})
    assert "conventional" not in get_screen(results) + export_markdown(results, tmp_path)


@pytest.mark.parametrize(("p_value", "expected"), [(0.04, True), (0.06, False)])
def test_estimators_differ_only_if_joint_test_rejects(card_results, p_value, expected):
    summary = copy.deepcopy(card_results.summary)
    (ensemble,) = summary["ensembles"]
    ensemble["estimator_test"]["p_value"] = p_value
    assert min(pair["p_value"] for pair in ensemble["estimator_differences"]) < 0.001
    findings = list_findings(Record(card_results.table, summary, card_results.spec_text), ensemble)
    assert ("The estimators differ" in " ".join(findings)) is expected


def test_diff_compares_headline_with_undivided_ensemble(frame):
    old = run_spec(frame, covariates=COVARIATES, original={})
    new = run_spec(frame, covariates=COVARIATES, estimator=ESTIMATORS, original={"estimator": "ols"})
    text, estimate = " ".join(format_comparison(old, new).split()), old.summary["ensembles"][0]["estimate"]
    assert f"Headline: y ~ d {estimate:.3f} {estimate:.3f} 0.000" in text
    assert "Family instrumented: y ~ d – " in text and "Average across families: y ~ d – " in text


def test_diff_counts_changes_in_significance(frame):
    old, new = run_spec(frame), run_spec(frame.assign(y=frame["z3"]))
    assert "Significance: 0 models gained it, and 1 lost it." in format_comparison(old, new)
