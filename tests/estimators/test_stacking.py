"""Fits that share a stack give what each gives in a batch of its own, and what statsmodels gives."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import multiverse as mv
from multiverse.engine import planning
from multiverse.engine.study import load_study

pytestmark = pytest.mark.filterwarnings("ignore::multiverse.MultiverseWarning")
IV = {"method": "2sls", "instruments": "z0 + z1"}
BASE = {"outcome": "y", "treatment": "d", "covariates": {"optional": ["x0", "x1", "kind", "x2"]}, "original": {}}
CASES = {
    "row errors": {"se": ["classical", "ml", "robust", "hc0", "hc1", "hc2", "hc3", "hc2_bm"]},
    "cluster errors": {"se": ["cluster(g)", "cr1(g)", "cluster(many)", "cluster(g + t)", "cr1(g + t)"]},
    "weights": {"weights": "w", "se": ["classical", "robust", "hc3", "hc2_bm", "cluster(g)", "cluster(many)"]},
    "fixed effects": {"fixed_effects": ["g", "g + t"], "se": ["robust", "hc2", "hc2_bm", "cluster(g)", "cluster(t)"]},
    "weighted fixed effects": {"fixed_effects": "t", "weights": "w", "se": ["hc2_bm", "cluster(g)"]},
    "a panel": {"fixed_effects": ["many", "many + t"], "se": ["classical", "hc1", "cluster(many)", "cr1(g)"]},
    "a weighted panel in few clusters": {"fixed_effects": "many + t", "se": "cluster(state)", "weights": "w"},
    "a panel with instruments": {"fixed_effects": "many + t", "se": "cluster(state)", "estimator": IV},
    "a panel with several outcomes": {"fixed_effects": "many", "se": "cluster(many)", "outcome": ["y", "y2"]},
    "outcomes and treatments": {"outcome": ["y", "y2", "b"], "treatment": ["d", "z0 > 0", "x1"]},
    "standardize": {"outcome": ["y", "y2"], "treatment": ["d", "z0"], "standardize": True},
    "samples": {"sample": ["all", "each_but(t)", "each(g < 10)"], "se": ["robust", "cluster(g)"]},
    "leave-one-out requests": {"requests": {"without": {"restrict": "each_but(t)"}}, "original": {"with": "x0"}},
    "zero weights": {"weights": "w * (t > 0)", "fixed_effects": ["none", "many"], "se": "cluster(many)"},
    "linear average effect": {
        "covariates": {"always": "z0*d", "optional": ["x0", "x0:d", "x1", "kind"]},
        "effect": "average",
        "weights": "w",
    },
    "did": {
        "treatment": "z0 > 0",
        "estimator": {"a": {"method": "did", "before": "x2"}, "b": {"method": "did", "post": "t > 2"}},
        "covariates": {"optional": ["x0", "x1", "kind"]},
    },
    "interaction": {"covariates": {"always": "z0*d", "optional": ["x0", "x1", "x0:kind"]}, "effect": "term(z0:d)"},
    "instruments": {"estimator": IV, "outcome": ["y", "y2"], "se": ["classical", "robust", "cluster(g)"]},
    "weak instruments": {"estimator": {"method": "2sls", "instruments": "z1"}, "weights": "w"},
    "liml": {"estimator": IV | {"method": "liml"}, "se": ["classical", "robust", "cluster(g)"]},
    "gmm": {"estimator": IV | {"method": "gmm"}, "fixed_effects": ["none", "t"], "se": ["robust", "cluster(g)"]},
    "logit": {"outcome": "b", "estimator": "logit", "se": ["classical", "robust", "cluster(g)"], "weights": "w"},
    "logit with fixed effects": {
        "outcome": "b",
        "estimator": "logit",
        "fixed_effects": "t",
        "se": ["hc2_bm", "cluster(g)"],
    },
    "average effect": {"outcome": "b", "estimator": "probit", "effect": ["coefficient", "average"]},
    "poisson": {"outcome": "count", "estimator": {"method": "poisson", "exposure": "w"}, "sample": ["all", "t > 1"]},
    "bootstrap": {"inference": {"draws": 19, "method": "bootstrap"}, "se": "cr1(g)", "fixed_effects": "g"},
    "permutation": {"inference": {"draws": 19, "method": "permutation"}},
}
IRREGULAR_CASES = {
    "a covariate that is constant where another is observed": {"covariates": {"optional": ["x0", "missing(x0)", "x1"]}},
    "an absent category": {"covariates": {"optional": ["C(t)", "x0"]}, "sample": ["all", "each_but(t)"]},
    "a single treated row": {"treatment": "rare", "sample": ["all", "each_but(t)"]},
    "a single treated cluster": {"treatment": "g < 2", "sample": ["all", "each_but(g)"], "se": "cr1(g)"},
    "leverages in a panel": {"fixed_effects": "many", "se": ["hc2_bm", "hc3", "jackknife(g)"]},
    "a panel by units": {"treatment": "many < 40", "estimator": {"method": "did", "post": "t > 2", "unit": "many"}},
    "a comparison group that loses a level": {
        "treatment": "t == 0",
        "covariates": {"optional": ["x0", "x1", "I(x2 / (t != 3))"]},
    },
    "singletons": {"fixed_effects": "pair", "sample": "many < 30", "se": "robust"},
    "a covariate with no values": {"covariates": {"optional": ["x0", "x1", "x2"]}, "sample": ["missing(x0)", "all"]},
    "powers of a year": {"covariates": {"always": "year", "optional": ["x0", "x1", "year2", "year3"]}},
    "a redundant covariate": {"covariates": {"always": ["x2", "I(2*x2)"], "optional": ["x0", "x1"]}},
    "separation": {"outcome": "b", "estimator": "logit", "covariates": {"optional": ["x0", "x1", "rare"]}},
}


def simulate_survey(row_count):
    rng = np.random.default_rng(5)
    frame = pd.DataFrame(rng.normal(size=(row_count, 5)), columns=["x0", "x1", "x2", "z0", "z1"])
    rows = np.arange(row_count)
    frame["d"] = frame["z0"] + 0.1 * frame["z1"] + 0.4 * frame["x0"] + rng.normal(size=row_count)
    index = 0.3 * frame["d"] + 0.5 * frame["x0"] - 0.3 * frame["x1"]
    year = rng.integers(1990, 2020, row_count).astype(float)
    frame = frame.assign(
        y=index + rng.normal(size=row_count) * (1 + frame["d"].abs()),
        y2=100 * index + 1e4 + 80 * rng.normal(size=row_count),
        b=1.0 * (index + rng.logistic(size=row_count) > 0),
        count=rng.poisson(np.exp(index / 2)),
        g=rng.integers(20, size=row_count),
        t=rows % 6,
        many=rng.integers(row_count // 3, size=row_count),
        w=rng.lognormal(0, 0.5, row_count),
        kind=rng.choice(["a", "b", "c"], row_count),
        rare=1.0 * (rows < 2),
        year=year,
        year2=year**2,
        year3=year**3,
    )
    frame["pair"] = frame["many"] % 30
    frame["state"] = frame["many"] % 25
    frame.loc[:1, "b"] = 1
    for name in ("x0", "x1", "kind", "y2", "year2"):
        frame[name] = frame[name].mask(rng.random(row_count) < 0.08)
    return frame


def assert_close(actual, expected, path="summary"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_close(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_close(actual_item, expected_item, path)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-6, abs=1e-9), path
    else:
        assert actual == expected, path


def compare_with_separate_batches(spec, frame, monkeypatch):
    monkeypatch.setattr(planning, "_is_stack_quicker", lambda group, samples, sizes, *_: sizes > 0)
    assert any(batch.is_stack for batch in load_study(spec, frame).plan_batches())
    stacked = mv.run(spec, data=frame, jobs=1)
    monkeypatch.setattr(planning, "_MIN_STACKED_GROUPS", np.inf)
    separate = mv.run(spec, data=frame, jobs=1)
    # Newton's method stops within 1e-8 of the maximum, from a start that depends on the batch.
    rtol, atol = (1e-7, 1e-8) if spec.get("estimator") and spec["outcome"] in ("b", "count") else (1e-9, 1e-11)
    pd.testing.assert_frame_equal(stacked.table, separate.table, check_categorical=False, rtol=rtol, atol=atol)
    assert_close(stacked.summary, separate.summary)
    return stacked


@pytest.mark.parametrize("row_count", [150, 1_500])
@pytest.mark.parametrize("name", CASES)
def test_a_stack_equals_separate_batches(name, row_count, monkeypatch):
    frame = simulate_survey(row_count)
    results = compare_with_separate_batches(BASE | CASES[name], frame, monkeypatch)
    fits = results.context.cached_fits.space
    if row_count > 1_000:
        assert np.mean([fits.batches[index].is_stack for index in fits.batch_indices]) > 0.9


@pytest.mark.parametrize("name", IRREGULAR_CASES)
def test_irregular_samples_get_batches_of_their_own(name, monkeypatch):
    compare_with_separate_batches(BASE | IRREGULAR_CASES[name], simulate_survey(300), monkeypatch)


def test_stacked_fits_equal_statsmodels():
    frame = simulate_survey(600)
    table = mv.run(BASE | {"se": "hc3", "sample": ["all", "t != 2"]}, data=frame).table
    for row in table.to_dict("records"):
        terms = [name for name in BASE["covariates"]["optional"] if row[f"with_{name}"]]
        rows = frame if row["sample"] == "all" else frame.query(row["sample"])
        fit = smf.ols(" + ".join(["y ~ d", *terms]), rows).fit(cov_type="HC3")
        assert (row["estimate"], row["std_error"], row["n"]) == pytest.approx(
            (fit.params["d"], fit.bse["d"], fit.nobs), rel=1e-10
        )
