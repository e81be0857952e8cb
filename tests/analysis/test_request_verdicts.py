"""Verdicts on requests, and the requests that are tests."""

import numpy as np
import pytest
import statsmodels.formula.api as smf

import multiverse as mv
from multiverse.report.paragraph import build_manuscript_text
from multiverse.report.request_tables import build_requests_table
from tests.helpers import approx_relative, run_command, run_spec

IV = {"method": "2sls", "instruments": ["z1", "z2"]}


def run_request(frame, request, **spec):
    (entry,) = run_spec(frame, requests={"R": request}, **spec).summary["requests"]
    return entry


@pytest.mark.parametrize(
    ("slope", "noise", "verdict", "text"),
    [
        (0.95, 0.01, "similar", "similar"),
        (0.6, 0.01, "smaller", "40% smaller, still significant"),
        (3.65, 0.01, "larger", "265% larger, still significant"),
        (-1, 0.01, "reversed", "reversed"),
        (0, 0.01, "smaller", "100% smaller, no longer significant"),
        (0.6, 30, "similar", "similar, less precise"),
    ],
)
def test_verdict_follows_the_change(frame, slope, noise, verdict, text):
    is_other = frame["year"] > 2
    residuals = smf.ols("x4 ~ d * is_other", frame.assign(is_other=is_other)).fit().resid
    frame["y"] = np.where(is_other, slope * frame["d"] + noise * residuals, frame["d"] + 0.01 * residuals)

    results = run_spec(frame, sample="year <= 2", requests={"R": {"sample": "year > 2"}})

    assert results.summary["requests"][0]["verdict"] == verdict
    assert build_requests_table(results).rows[1][-1] == text


def test_placebos_are_judged_by_their_own_test_and_counted_apart(frame):
    requests = {
        "Balance": {"outcome": ["z3", "age"], "expect": "zero"},
        "Relevance": {"outcome": "z1", "expect": "nonzero"},
        "Other outcome": {"outcome": "wage"},
        "Control": {"add": "z3"},
    }

    results = run_spec(frame, covariates=["age", "age^2"], requests=requests)

    entries = results.summary["requests"]
    assert [entry["verdict"] for entry in entries] == ["passes", "fails", "passes", "not_comparable", "similar"]
    assert entries[1]["estimate"] == approx_relative(smf.ols("age ~ d", frame).fit().params["d"])
    assert entries[1]["note"].startswith("without ")
    text = build_manuscript_text(results)[0][-1]
    assert "Of 2 requested alternatives" in text
    assert "Of 2 placebo tests, 1 passed and 1 did not pass." in text


@pytest.mark.parametrize("se", ["hc1", "cr1(firm)"])
@pytest.mark.parametrize(
    ("request_keys", "formula", "pattern"),
    [
        ({"add": ["x3", "incomplete"], "test": ["x3", "incomplete"]}, "y ~ d + age + x3 + incomplete", "x3|incomplete"),
        ({"test": ["d", "age"]}, "y ~ d + age", "d|age"),
        ({"test": "region"}, "y ~ d + age + region", "region.*"),
        ({"add": "region", "test": "d:region"}, "y ~ d * region + age", "d:.*"),
        ({"estimator": IV, "show": "first_stage"}, "d ~ z1 + z2 + age", "z."),
        ({"estimator": IV | {"instruments": "C(year)"}, "show": "reduced_form"}, "y ~ C(year) + age", "C.*"),
    ],
)
def test_joint_request_equals_statsmodels_wald_test(frame, request_keys, formula, pattern, se):
    rows = frame.dropna() if "incomplete" in formula else frame
    options = {"cov_type": "HC1"} if se == "hc1" else {"cov_type": "cluster", "cov_kwds": {"groups": rows["firm"]}}
    fit = smf.ols(formula, rows).fit(use_t=True, **options)
    expected = fit.f_test(np.eye(len(fit.params))[fit.params.index.str.fullmatch(pattern)])

    entry = run_request(frame, request_keys, covariates="age", se=se)

    assert (entry["test"]["statistic"], entry["p_value"]) == approx_relative((expected.fvalue, expected.pvalue), 1e-7)
    assert entry["estimate"] is None


def test_first_stage_keeps_the_rows_of_its_model(frame):
    estimator = {"method": "2sls", "instruments": "z1"}
    entry = run_request(frame, {"show": "first_stage"}, outcome="incomplete", estimator=estimator, se="hc1")

    fit = smf.ols("d ~ z1", frame.dropna()).fit(cov_type="HC1")
    assert (entry["estimate"], entry["std_error"], entry["n"]) == approx_relative(
        (fit.params["z1"], fit.bse["z1"], fit.nobs)
    )


def test_leave_one_out_is_one_row_that_names_the_influential_unit(frame):
    frame["y"] = frame["d"] * np.where(frame["firm"] == 7, 30, 1) + 0.1 * frame["x4"]

    results = run_spec(frame, se="classical", requests={"Each firm": {"sample": "each_but(firm)"}})

    table = build_requests_table(results)
    assert [row[0] for row in table.rows] == ["Original", "Each firm (30 models)"]
    assert f"run from {results.requests()['estimate'].min():.2f}" in table.note
    assert "What matters: without firm 7, " in table.note


def test_screen_shows_every_request_and_why_one_failed(frame):
    requests = {f"R{index}": {"sample": f"firm != {index}"} for index in range(30)} | {"Last": {"sample": "d > 99"}}
    screen = " ".join(repr(run_spec(frame.assign(d=frame["d"].where(frame.index > 1, 100)), requests=requests)).split())
    assert "R29" in screen
    assert "Last failed: " in screen


@pytest.mark.parametrize("method", ["bootstrap", "wild", "score", "permutation"])
def test_resampled_p_values_approach_the_analytic_ones(frame, method):
    requests = {"Placebo": {"outcome": "z3", "expect": "zero"}, "Half": {"sample": "year > 2"}}

    results = run_spec(frame, treatment="z2", requests=requests, inference={"method": method, "draws": 999})

    entries = results.summary["requests"]
    for model in (*entries, entries[0]["original"], results.table.iloc[0]):
        assert model["p_value_resampled"] == pytest.approx(model["p_value"], abs=0.06)


def test_request_that_the_method_cannot_test_has_no_resampled_p_value(frame):
    entry = run_request(frame, {"test": "age"}, inference={"method": "permutation", "draws": 19})
    assert (entry["p_value_resampled"], entry["original"]["p_value_resampled"]) == (None, 0.05)


def test_decision_called_test_keeps_its_key(frame):
    entry = run_request(frame, {"test": "wage"}, variables={"test": ["age", "wage"]}, covariates="test")
    assert entry["estimate"] == approx_relative(smf.ols("y ~ d + wage", frame).fit().params["d"])


def test_tests_and_stages_can_be_shown_verified_and_exported(frame, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("data.csv", index=False)
    requests = {
        "Joint": {"test": ["age", "region"]},
        "Stage": {"show": "first_stage"},
        "Each": {"sample": "each_but(year)"},
    }
    results = mv.run({"data": "data.csv", "outcome": "y", "treatment": "d", "estimator": IV, "requests": requests})
    results.save("out")

    assert run_command("verify", "out").exit_code == run_command("export", "out").exit_code == 0
    for entry in results.summary["requests"][:2]:
        exec(run_command("show", "out", entry["name"], "--code", "python").stdout, {})
        assert float(capsys.readouterr().out.split()[0]) == approx_relative(entry["test"]["terms"][0]["estimate"], 1e-7)
