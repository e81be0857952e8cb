"""Arms, moderators, linear combinations and adjusted p-values, against R and pyfixest."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import multiverse as mv
from multiverse.meta_analysis.multiple_testing import compute_holm_p_values, compute_q_values
from multiverse.report.outcome_tables import build_outcomes_table
from tests.helpers import ROOT, STAR, approx_relative, run_spec
from tests.reference import make_romano_wolf

REFERENCE = pd.read_csv(ROOT / "tests" / "reference" / "contrasts.csv", index_col="case")
ARMS = {"treatment": 'arms(class_type, reference="reg")', "effect": "pairwise"}
CASES = {
    "arms": ARMS,
    "logit arms": ARMS | {"outcome": "math > 500", "estimator": "logit", "se": "classical"},
    "levels": {"effect": "by(school_type)"},
    "slope": {"effect": "by(teacher_exp)"},
    "combination": {
        "covariates": ["sex", "small * teacher_exp"],
        "effect": "term(small) + 10 * term(small:teacher_exp)",
    },
    "spline": {"covariates": "spline(teacher_exp, 4)"},
    "poly": {"covariates": "poly(teacher_exp, 4)"},
}


def run_case(name):
    star = pd.read_csv(STAR).dropna(subset=["math", "sex", "teacher_exp", "school_type"])
    spec = {"outcome": "math", "treatment": "small", "covariates": "sex", "se": "hc1", "original": {}}
    return mv.run(spec | CASES[name], data=star.assign(small=star["class_type"] == "small"))


@pytest.mark.parametrize("name", CASES)
def test_contrasts_equal_marginaleffects(name):
    columns = ["estimate", "std_error"]
    # marginaleffects differentiates numerically.
    np.testing.assert_allclose(run_case(name).table[columns], REFERENCE.loc[[name], columns], rtol=1e-5)


@pytest.mark.parametrize("name", ["arms", "levels", "slope"])
def test_omnibus_test_equals_linear_hypothesis(name):
    results, expected = run_case(name), REFERENCE.loc[f"{name} test"]

    (test,) = results.summary["contrast_tests"]

    for actual in (test, test["original"]):
        assert (actual["statistic"], actual["p_value"]) == approx_relative(
            (expected["estimate"], expected["p_value"]), 1e-7
        )
    assert results.contrast_tests()["p_value"].tolist() == [test["p_value"]]
    assert "Tests of arms and moderators" in repr(results)


def test_subgroups_are_compared_on_the_specifications_that_they_share(frame):
    sample = frame.assign(late=frame["year"] > 2)
    exclude = [{"sample": "late == 1", "with": "age"}]
    results = run_spec(sample, sample="each(late)", covariates={"optional": "age"}, exclude=exclude, se="hc1")

    (test,) = results.summary["contrast_tests"]

    fits = [sm.OLS(rows["y"], sm.add_constant(rows["d"])).fit(cov_type="HC1") for _, rows in sample.groupby("late")]
    expected = (fits[0].params["d"] - fits[1].params["d"]) ** 2 / (fits[0].bse["d"] ** 2 + fits[1].bse["d"] ** 2)
    assert (test["k"], test["statistic"]) == approx_relative((1, expected))


def test_moderator_is_not_tested_under_a_weak_first_stage(frame):
    results = run_spec(frame, sample="each(region)", estimator={"method": "2sls", "instruments": "z3"})
    assert not results.summary["contrast_tests"]
    assert any("not tested against each other" in warning for warning in results.summary["warnings"])


@pytest.mark.parametrize(("name", "adjust"), [("holm", compute_holm_p_values), ("BH", compute_q_values)])
def test_adjusted_p_values_equal_p_adjust(name, adjust):
    expected = REFERENCE.loc[name]
    np.testing.assert_allclose(adjust(expected["estimate"].to_numpy()), expected["p_value"], rtol=1e-12)


def test_family_of_outcomes_equals_romano_wolf():
    expected = pd.read_csv(ROOT / "tests" / "reference" / "romano_wolf.csv")
    inference = {"method": "wild", "draws": 20_000, "family": "outcome"}
    spec = {"outcome": list(expected["outcome"]), "treatment": "small", "covariates": "teacher_exp", "se": "hc1"}

    table = mv.run(spec | {"inference": inference}, data=make_romano_wolf.build_data()).table

    p_values = expected["p_adjusted"]
    monte_carlo_errors = np.sqrt(2 * (p_values * (1 - p_values) + 1e-4) / 20_000)
    assert (np.abs(table["p_adjusted"] - p_values) < 3.5 * monte_carlo_errors).all()
    np.testing.assert_allclose(table["q_value"], stats.false_discovery_control(table["p_value"]))


@pytest.mark.parametrize(
    ("family", "size"), [([], 1), (["outcome"], 2), (["treatment"], 3), (["outcome", "treatment"], 6)]
)
def test_family_spans_only_the_named_decisions(frame, family, size):
    spec = {"outcome": ["y", "wage"], "treatment": 'arms(region, reference="east")', "covariates": {"optional": "age"}}

    results = run_spec(frame, **spec, inference={"draws": 99, "family": family})

    assert {ensemble["inference"]["adjusted_across"] for ensemble in results.summary["ensembles"]} == {size}
    others = [name for name in ("outcome", "treatment") if name not in family]
    for _, rows in results.table.groupby(others or "status", observed=True):
        np.testing.assert_allclose(rows["q_value"], stats.false_discovery_control(rows["p_value"]))
    assert (results.table["p_adjusted"] >= results.table["p_value_resampled"]).all()
    assert ("Adjusted" in build_outcomes_table(results).header) == (size > 1)
    assert "Largest t" in repr(results)


def test_outcomes_plot_has_each_headline_in_its_standard_errors(frame):
    results = run_spec(frame, outcome=["y", "1000 * wage", "z3"])

    (ax,) = results.plot("outcomes").axes

    points = [line for line in ax.lines if line.get_marker() == "o"]
    assert [line.get_xdata()[0] for line in points] == approx_relative(results.table["statistic"].tolist())
    assert [line.get_markerfacecolor() == "white" for line in points] == [False, False, True]


@pytest.mark.parametrize("method", ["bootstrap", "multiplier", "permutation", "score", "wild"])
@pytest.mark.parametrize(
    "spec",
    [
        {"treatment": 'arms(region, reference="east")', "effect": "pairwise"},
        {"effect": "by(region)"},
        {"effect": "by(age)"},
        {"covariates": "z2", "effect": "term(z3) - term(z2)"},
        {"outcome": "item_subsets(x3, x4, incomplete)"},
        {"outcome": "zscore(x4, by=firm)", "covariates": "spline(age, 3)"},
    ],
    ids=str,
)
def test_resampled_p_values_of_each_form_approach_the_analytic_ones(frame, spec, method):
    inference = {"method": method, "draws": 499}
    table = run_spec(frame, **{"outcome": "x4", "treatment": "z3", **spec}, inference=inference).table
    np.testing.assert_allclose(table["p_value_resampled"], table["p_value"], atol=0.1)


def test_items_can_be_filtered_reported_and_exported(frame, tmp_path):
    results = run_spec(frame, outcome="item_subsets(y, wage, incomplete)", covariates={"optional": "age"})

    filtered = results.filter(outcome_has_y=True)

    assert len(filtered.table) == 8
    assert {path.name for path in filtered.save(tmp_path)} >= {"report.html", "curve.png"}
    assert "outcome_has_wage" in pd.read_stata(filtered.export(tmp_path / "export", ["stata"])[0])
