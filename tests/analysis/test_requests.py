"""Requested changes to the original specification, and their differences from it."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.linalg import block_diag

import multiverse as mv
from tests.helpers import approx_relative, run_single_specification, run_spec

SPACE = {"covariates": {"always": "x3", "optional": ["age", {"pair": ["wage", "x4"]}]}, "original": {"with": "age"}}


def fit_stacked_contrast(models, contrast, groups):
    """Return a contrast of stacked regressions' treatment coefficients, and its uncorrected clustered error."""
    blocks = [sm.add_constant(rows[["d", *terms]], prepend=False) for rows, terms in models]
    codes = np.concatenate([groups[rows.index] for rows, _ in models])
    fit = sm.OLS(np.concatenate([rows["y"] for rows, _ in models]), block_diag(*blocks))
    fit = fit.fit(cov_type="cluster", cov_kwds={"groups": codes, "use_correction": False})
    contrast_vector = np.concatenate(
        [weight * np.eye(block.shape[1])[0] for weight, block in zip(contrast, blocks, strict=True)]
    )
    return contrast_vector @ fit.params, np.sqrt(contrast_vector @ fit.cov_params() @ contrast_vector)


def test_request_differences_equal_stacked_regression(frame):
    (request,) = run_spec(frame, **SPACE, se="hc0", requests={"R": {"add": "incomplete", "drop": "x3"}}).summary[
        "requests"
    ]
    complete_rows, row_ids = frame.dropna(), np.arange(len(frame))
    original, requested, original_on_complete_rows = (
        (frame, ["x3", "age"]),
        (complete_rows, ["age", "incomplete"]),
        (complete_rows, ["x3", "age"]),
    )
    assert (request["difference"], request["difference_std_error"]) == approx_relative(
        fit_stacked_contrast([original, requested], [-1, 1], row_ids)
    )
    for component, pair in {
        "model": [original_on_complete_rows, requested],
        "sample": [original, original_on_complete_rows],
    }.items():
        actual = request[f"difference_from_{component}"], request[f"difference_from_{component}_std_error"]
        assert actual == approx_relative(fit_stacked_contrast(pair, [-1, 1], row_ids))
    assert (request["n"], request["sign_holds"], request["significance_holds"]) == (len(complete_rows), True, True)


def test_clustered_difference_equals_corrected_stacked_regression(frame):
    (request,) = run_spec(
        frame, se="cr1(firm)", covariates="age", requests={"R": {"add": "wage", "drop": "age"}}
    ).summary["requests"]
    _, std_error = fit_stacked_contrast([(frame, ["age"]), (frame, ["wage"])], [-1, 1], frame["firm"].to_numpy())
    assert request["difference_std_error"] == approx_relative(std_error * np.sqrt(30 / 29 * 399 / 397))


@pytest.mark.parametrize(
    ("change", "equivalent_spec"),
    [
        ({"add": "pair"}, {"covariates": ["x3", "age", "wage", "x4"], "sample": "year > 0"}),
        ({"sample": "age > 0"}, {"covariates": ["x3", "age"], "sample": "age > 0"}),
        ({"sample": "everyone", "without": "age"}, {"covariates": "x3"}),
        ({"restrict": "age > 0"}, {"covariates": ["x3", "age"], "sample": "age > 0 & year > 0"}),
        (
            {"fixed_effects": "firm", "se": "cluster(firm)", "sample": "all"},
            {"covariates": ["x3", "age"], "fixed_effects": "firm", "se": "cluster(firm)"},
        ),
        ({"form": "curved", "sample": "all"}, {"covariates": ["x3", "age", "age^2"]}),
    ],
)
def test_request_equals_equivalent_specification(frame, change, equivalent_spec):
    extra_decisions = {
        "sample": {"late": "year > 0", "everyone": "all"},
        "choices": {"form": {"straight": "none", "curved": {"add": "age^2"}}},
    }
    results = run_spec(frame, **SPACE, **extra_decisions, requests={"R": change})
    (actual,), expected = results.summary["requests"], run_single_specification(frame, **equivalent_spec)
    assert (actual["spec_id"], actual["estimate"], actual["std_error"]) == (
        expected.spec_id,
        approx_relative(expected.estimate),
        approx_relative(expected.std_error),
    )
    assert results.summary["ensembles"][0]["k"] == 16


def test_requests_expand_over_values_and_originals(frame):
    requests = {
        "By": {"sample": "each(region)"},
        "Errors": {"se": ["hc3", "cluster(firm)"]},
        "None": {"sample": "year > 9"},
    }
    table = run_spec(frame, outcome=["y", "wage"], requests=requests, original={}).requests()
    assert len(table) == 14
    assert list(table["name"][3:7]) == ['By: region == "west"', "Errors: hc3", "Errors: cluster(firm)", "None"]
    assert list(table["difference"][4:6]) == [0, 0]
    assert table["difference_from_model"][0] == 0
    assert (table["status"][6], table["note"][6]) == ("failed", "too few rows for the number of parameters")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"drop": "wage"}, "not in the original"),
        ({"add": "agee"}, "Did you mean 'age'"),
        ({"ad": "x4"}, "Did you mean 'add'"),
        ({"fixed_effects": "firm"}, "must say `se`"),
        ("x4", "set of changes"),
    ],
)
def test_invalid_request_raises_spec_error(frame, change, message):
    with pytest.raises(mv.SpecError, match=message):
        run_spec(frame, **SPACE, requests={"R": change})


def test_requests_with_weak_instruments_or_different_units_are_flagged(frame):
    requests = {"Weak": {"estimator": {"method": "2sls", "instruments": "z3"}}, "Doubled": {"outcome": "2 * y"}}
    weak_line, doubled_line = (
        line
        for line in repr(run_spec(frame, requests=requests)).partition("† Another")[0].splitlines()
        if "Weak" in line or "Doubled" in line
    )
    assert ("weak IV" in weak_line, "†" in weak_line, "weak IV" in doubled_line, "†" in doubled_line) == (
        True,
        False,
        False,
        True,
    )


def test_covariates_key_in_request_raises_spec_error(frame):
    with pytest.raises(mv.SpecError, match="Use `add` and `drop`"):
        run_spec(frame, **SPACE, requests={"R": {"covariates": ["wage"]}})


def test_regression_tables_include_every_request_and_raw_coefficients(frame, tmp_path):
    requests = {"Average": {"add": "d:year", "effect": "average"}, "Year": {"sample": "each(firm % 6)"}}
    results = run_spec(
        frame, covariates="year", requests=requests | {"Weighted": {"treatment": "treated", "estimator": "ipw"}}
    )
    results.export(tmp_path, ["csv", "markdown"])
    first_table, second_table = (
        pd.read_csv(tmp_path / f"{name}.csv", index_col=0) for name in ("regressions", "regressions_2")
    )
    assert [*first_table, *second_table] == [f"({i})" for i in range(1, 10)]
    expected = smf.ols("y ~ d * year", frame).fit().params
    assert float(first_table.loc["d", "(2)"]) == approx_relative(expected["d"])
    assert float(first_table.loc["Average effect", "(2)"]) == approx_relative(
        expected["d"] + expected["d:year"] * frame["year"].mean()
    )
    assert "propensity" not in (tmp_path / "robustness.md").read_text()
