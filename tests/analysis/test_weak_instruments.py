"""Anderson–Rubin inference for rows with weak first stages."""

import numpy as np
import pandas as pd
import pytest

from multiverse.core.record import INSTRUMENT_COLUMNS, is_significant
from multiverse.report.verdicts import describe_verdict
from tests.helpers import run_spec


def test_table_has_instrument_columns_only_with_instruments(frame):
    assert not set(INSTRUMENT_COLUMNS) & set(run_spec(frame).table)
    results = run_spec(frame, estimator=["ols", {"method": "2sls", "instruments": ["z1", "z2"]}])
    ols, two_stage = results.table[list(INSTRUMENT_COLUMNS)].to_numpy()
    expected = results.iv_diagnostics()[["ar_low", "ar_high", "ar_p_value", "overid_p_value"]].iloc[0]
    assert np.isnan(ols).all()
    assert two_stage.tolist() == expected.tolist()


def test_anderson_rubin_decides_only_weak_or_undefined_rows():
    table = pd.DataFrame(
        {
            "p_value": [0.01, 0.01, 0.5, 0.01, 0.01, np.nan],
            "first_stage_f": [10, 9.9, 2, np.nan, np.nan, np.nan],
            "ar_p_value": [0.5, 0.5, 0.01, 0.5, np.nan, np.nan],
        }
    )
    assert is_significant(table, 0.05).tolist() == [True, False, True, False, True, False]
    assert is_significant(table[["p_value"]], 0.05).tolist() == [True, True, False, True, True, False]


@pytest.fixture
def weak_frame():
    """Return data in which the instrument `weak` gives a significant Wald test only, and `strong` is strong."""
    rng = np.random.default_rng(5)
    strong, weak, confounder, noise = rng.normal(size=(4, 300))
    d = strong + 0.1 * weak + confounder
    return pd.DataFrame({"strong": strong, "weak": weak, "d": d, "y": d + confounder + 0.3 * noise})


ESTIMATORS = {name: {"method": "2sls", "instruments": name} for name in ("strong", "weak")}


def test_weak_row_is_counted_by_anderson_rubin(weak_frame):
    results = run_spec(weak_frame, estimator=ESTIMATORS, original={"estimator": "strong"})
    weak = results.table.iloc[1]
    assert weak["first_stage_f"] < 10 and weak["p_value"] < 0.05 < weak["ar_p_value"]
    assert results.summary["ensembles"][0]["robustness"]["share_significant"] == 0.5
    assert results.variation()[["votes_positive", "votes_insignificant"]].iloc[0].tolist() == [1, 1]
    assert results.overturn().iloc[0]["spec_id"] == weak["spec_id"]


def test_weak_request_is_judged_by_anderson_rubin(weak_frame):
    requests = {"Other instrument": {"estimator": ESTIMATORS["weak"]}}
    results = run_spec(weak_frame, estimator=ESTIMATORS["strong"], original={}, requests=requests)
    (request,) = results.summary["requests"]
    assert request["p_value"] < 0.05 < request["ar_p_value"]
    assert request["significance_holds"] is False
    assert describe_verdict(request) == "similar, less precise, weak IV"
    assert (request["ar_shape"], request["original"]["ar_shape"]) == ("unbounded", "bounded")
    assert request["difference_interval_shape"] == "unbounded"


def test_difference_from_weak_model_spans_both_sets(frame):
    frame["z"] = frame["z3"] + 0.2 * frame["z1"]
    frame["y"] += 0.3 * frame["z3"]
    requests = {"Instrumented": {"estimator": {"method": "2sls", "instruments": "z"}}}
    (request,) = run_spec(frame, se="hc1", original={}, requests=requests).summary["requests"]
    alpha = request["difference_p_value"]
    (at_boundary,) = run_spec(frame, se="hc1", original={}, requests=requests, alpha=alpha).summary["requests"]
    limits = at_boundary["difference_conf_low"], at_boundary["difference_conf_high"]
    assert np.abs(limits).min() == pytest.approx(0, abs=1e-6)
    assert (request["difference_interval_method"], request["difference_interval_shape"]) == (
        "anderson_rubin",
        "bounded",
    )
    assert request["difference_conf_low"] == pytest.approx(request["ar_low"] - request["original"]["conf_high"])
    assert request["difference_conf_high"] == pytest.approx(request["ar_high"] - request["original"]["conf_low"])


def test_weak_row_with_several_endogenous_regressors_rejects_nothing(frame):
    estimator = {"method": "2sls", "instruments": ["z3", "year"], "endogenous": "d2"}
    (row,) = run_spec(frame, covariates="age", estimator=estimator).table.itertuples()
    assert row.first_stage_f < 10
    assert (row.ar_low, row.ar_high, row.ar_p_value) == (-np.inf, np.inf, 1)
