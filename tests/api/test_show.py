"""The reference library's fit and the generated code reproduce each results row."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import multiverse as mv
from multiverse.api.show import format_model_report
from multiverse.estimators.reference import linear
from tests.helpers import approx_relative, run_command, run_spec

IV = {"method": "2sls", "instruments": ["z1", "z2", "z1:age"]}
MODELS = {
    "plain": {"covariates": ["incomplete", "region", "age^2"]},
    "expressions": {
        "outcome": "winsorize(y, 0.05) + where(incomplete > 0, 1, 0)",
        "treatment": 'region in ["north", "east"] & !(age < -1)',
        "covariates": [
            "zscore(log(year))",
            "fill_missing(incomplete, mean(incomplete))",
            "missing(incomplete)",
            "asinh(`odd $name`)",
            "firm % 2",
        ],
        "sample": "incomplete < 1 | age > 0",
        "standardize": True,
        "se": "ml",
    },
    "prepared": {
        "outcome": "row_mean(y, incomplete, wage, min_answered=2) + rank(x3, by=region)",
        "covariates": ["cut(age, [-1, 0.5])", "spline(x4, 3)", "poly(z1, 2)", "ntile(z2, 3)", "month(day + 40)"],
        "sample": "abs(zscore(y, by=firm, among=age > -2)) < 2 and abs(wage - median(wage)) < 3 * mad(wage)",
    },
    "reference": {"covariates": 'd * C(region, reference="south")', "effect": "coefficient"},
    "items": {"outcome": "item_subsets(y, incomplete, wage)", "covariates": "where(age > -1, floor(age), NA)"},
    "arms": {"treatment": 'arms(region, reference="south")', "effect": "by(age)"},
    "moderator": {"effect": "by(region)", "estimator": IV},
    "combination": {"covariates": ["d2"], "effect": "term(d) - 2 * term(d2)"},
    "codes": {"covariates": "C(code)"},
    "dates": {"sample": 'day > "2020-02-01"', "se": "hc0"},
    "interaction": {"covariates": ["d*region", "d*age"], "effect": "coefficient", "se": "classical"},
    "term": {"covariates": ["d*age"], "effect": "term(d:age)", "weights": "w", "se": "hc3"},
    "fixed effects": {
        "fixed_effects": "pair + region:year",
        "covariates": ["age", "year"],
        "se": "cluster(firm)",
        "weights": "w",
    },
    "two-way": {"fixed_effects": "firm + year", "se": "cluster(firm + year)"},
    "two-way cr1": {"fixed_effects": "firm + year", "se": "cr1(firm + year)"},
    "hc2_bm": {"fixed_effects": "firm + year", "se": "hc2_bm", "covariates": "age", "weights": "w"},
    "leverage": {"fixed_effects": "year", "se": "hc2", "covariates": "age"},
    "cr2": {"fixed_effects": "year", "se": "cr2(firm)", "weights": "w"},
    "common": {"covariates": {"optional": ["incomplete"]}, "missing": "common"},
    "2sls": {"estimator": IV, "covariates": ["age", "region", "I(2 * age)"], "weights": "w"},
    "2sls with more": {
        "estimator": IV | {"endogenous": "d:age"},
        "effect": "term(d:age)",
        "covariates": "age",
        "fixed_effects": "firm",
        "se": "cluster(firm)",
    },
    "logit": {
        "outcome": "y > 1",
        "estimator": "logit",
        "covariates": ["age", "region"],
        "weights": "w",
        "se": "cluster(firm)",
        "fixed_effects": "year",
    },
    "logit in small groups": {
        "outcome": "y > 1",
        "estimator": "logit",
        "covariates": ["age", "region"],
        "se": "cluster(firm)",
        "fixed_effects": "pair",
    },
    "probit": {"outcome": "y > 0", "estimator": "probit", "covariates": "age"},
    "poisson": {
        "outcome": "firm",
        "estimator": {"method": "poisson", "offset": "log(w)"},
        "covariates": "age",
        "se": "classical",
    },
    "negbin": {"outcome": "firm", "estimator": "negbin", "covariates": "age"},
    "weighted negbin": {
        "outcome": "firm",
        "estimator": "negbin",
        "weights": "w",
        "fixed_effects": "year",
        "se": "cluster(year + region)",
        "effect": "average",
    },
    "average": {"covariates": ["d*region", "center(d)^2"], "effect": "average", "weights": "w"},
    "average logit": {
        "outcome": "y > 0",
        "estimator": "logit",
        "covariates": ["d*age", "d^2"],
        "effect": "average",
        "fixed_effects": "year",
        "se": "hc1",
    },
    "mixed": {"estimator": {"method": "mixed", "groups": "firm"}, "covariates": "age"},
    "quantile": {"estimator": {"method": "quantile", "q": 0.3}, "se": "cluster(firm)"},
    "robust": {"estimator": {"method": "robust", "norm": "bisquare"}, "covariates": "region"},
    "liml": {"estimator": IV | {"method": "liml"}, "covariates": "age", "weights": "w"},
    "gmm": {"estimator": IV | {"method": "gmm"}, "covariates": "age", "se": "cluster(firm)"},
    "two-way gmm": {"estimator": IV | {"method": "gmm"}, "se": "cluster(firm + year)"},
    "did": {
        "treatment": "person > 40",
        "estimator": {"method": "did", "post": "wave > 1", "unit": "person", "restricted": False},
        "covariates": "age",
    },
    "before-after": {
        "treatment": "treated",
        "estimator": {"method": "before_after", "before": "age"},
        "weights": "w",
        "se": "cluster(firm)",
    },
    "heckman": {
        "treatment": "treated",
        "estimator": {"method": "heckman", "instruments": "z1"},
        "covariates": ["age", "region"],
        "se": "cluster(firm)",
    },
    **{
        str(settings): {"treatment": "treated", "covariates": ["age", "region", "year"], "estimator": settings}
        for settings in [
            {"method": "nearest_neighbor", "neighbors": 3, "caliper": 0.02, "before": "wage"},
            {"method": "radius", "caliper": 0.01, "scale": "probability"},
            {"method": "stratified", "support": "range", "post": "firm > 14"},
            {"method": "kernel", "trim": 0.1},
            {"method": "local_linear", "adjust": True, "kernel": "gaussian"},
            {"method": "ipw", "post": "firm > 14"},
            {"method": "doubly_robust", "support": "range"},
        ]
    },
}


@pytest.fixture(params=MODELS)
def stored_model(request, frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extra_columns = {"odd $name": frame["x3"], "day": pd.date_range("2020-01-01", periods=400).strftime("%d/%m/%Y")}
    extra_columns |= {
        "person": np.arange(400) // 4,
        "wave": np.arange(400) % 4,
        "code": ["1.1", "1.10", "2", "2.5"] * 100,
    }
    frame.assign(pair=frame["firm"] * 10 + np.arange(400) % 5, **extra_columns).to_csv("data.csv", index=False)
    results = mv.run({"data": "data.csv", "outcome": "y", "treatment": "d", **MODELS[request.param]})
    results.save("out", plots=False)
    return results.table.iloc[0]


def check_script_output(output, row):
    """Check the printed numbers. A script that does not compute the row's correction must say so."""
    numbers, _, remark = output.partition("\n")
    std_error = row["std_error_conventional" if "std_error_conventional" in remark else "std_error"]
    assert [float(token) for token in numbers.split()] == approx_relative([row["estimate"], std_error, row["n"]], 1e-7)
    if remark.startswith("df"):
        assert float(remark.split()[1]) == approx_relative(row["df"], 1e-7)


@pytest.mark.parametrize("max_dummy_cells", [10**6, 0])
def test_reference_fit_and_python_code_reproduce_row(stored_model, capsys, monkeypatch, max_dummy_cells):
    monkeypatch.setattr(linear, "MAX_DUMMY_CELLS", max_dummy_cells)
    spec_id = stored_model["spec_id"]
    assert run_command("verify", "out").exit_code == 0
    assert "untested" in run_command("show", "out", spec_id[:8]).stdout
    exec(run_command("show", "out", spec_id, "--code", "python").stdout, {})
    check_script_output(capsys.readouterr().out, stored_model)


@pytest.mark.r
def test_r_code_reproduces_row(stored_model, tmp_path):
    spec_id = stored_model["spec_id"]
    code = run_command("show", "out", spec_id, "--code", "r", "--write-data", "model_data.csv").stdout
    if "no R call" in code:
        pytest.skip("R has no equivalent")
    (tmp_path / "model.R").write_text(code, "utf-8")
    process = subprocess.run([shutil.which("Rscript"), "model.R"], capture_output=True, text=True, check=False)
    if "there is no package" in process.stderr:
        pytest.skip(process.stderr.splitlines()[0])
    assert process.returncode == 0, process.stderr
    check_script_output(process.stdout, stored_model)


def test_fit_returns_native_library_result(card_results):
    for _, row in card_results.table.groupby("estimator", observed=True).tail(1).iterrows():
        fit = card_results.fit(row["spec_id"])
        assert type(fit).__module__.split(".")[0] == ("statsmodels" if row["estimator"] == "ols" else "linearmodels")
        assert (fit.params["educ"], fit.pvalues["educ"]) == approx_relative((row["estimate"], row["p_value"]), 1e-6)
    assert card_results.fit("R1.1 Control for ability").nobs == 2061


@pytest.mark.parametrize("spec", [{"fixed_effects": "year"}, {"outcome": "y > 0", "estimator": "logit"}], ids=str)
def test_fit_and_show_give_corrected_error(frame, spec, tmp_path):
    results = run_spec(frame, covariates="age", se="cluster(firm)", **spec)
    row = results.table.iloc[0]

    fit, report = results.fit(row["spec_id"]), format_model_report(results, tmp_path, row["spec_id"])

    assert [fit.bse["d"], fit.pvalues["d"], *fit.conf_int().loc["d"]] == approx_relative(
        row[["std_error", "p_value", "conf_low", "conf_high"]].tolist(), 1e-6
    )
    assert f"Formula:  jackknife, with {row['df']:.6g} df." in report
    assert f"The conventional standard error (cr1) is {row['std_error_conventional']:.10g}." in report


@pytest.mark.parametrize("spec", [{}, {"outcome": "y > 0", "estimator": "probit"}], ids=str)
def test_covariate_has_corrected_error_that_it_has_as_treatment(frame, spec):
    results = run_spec(frame, covariates="age", se="jackknife(firm)", **spec)
    swapped = run_spec(frame, treatment="age", covariates="d", se="jackknife(firm)", **spec)

    fit = results.fit(results.table["spec_id"][0])

    assert fit.bse["age"] == approx_relative(swapped.table["std_error"][0], 1e-7)


def test_filtered_results_equal_run_of_same_subset(card_directory):
    filtered = mv.load(card_directory).filter(
        sample="urban", ability=["none", "IQ"], with_region=False, with_family=False
    )
    spec = {
        "outcome": "lwage", "treatment": "educ", "sample": "smsa66 == 1",
        "covariates": {"always": "age + age^2", "optional": ["black", "smsa", "IQ"]},
        "estimator": {"ols": "ols", "near_4yr": {"method": "2sls", "instruments": "nearc4"}},
    }  # fmt: skip
    (actual,), (expected,) = (
        filtered.summary["ensembles"],
        mv.run(spec, data=filtered.context.path).summary["ensembles"],
    )
    assert [actual[key] for key in ("k", "estimate", "std_error", "tau2")] == approx_relative(
        [expected[key] for key in ("k", "estimate", "std_error", "tau2")]
    )
    assert (filtered.summary["counts"]["excluded"], filtered.table["weight"].sum()) == (432 - 16, approx_relative(1))
