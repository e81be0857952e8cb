"""The pooled Anderson–Rubin set, against the test computed from each model's own regressions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import multiverse as mv
from multiverse.engine import fitting
from tests.helpers import approx_relative, run_spec

COVARIATES = {"optional": ["age", "wage", "x3", "x4"]}


def build_estimator(*instruments, method="2sls", **settings):
    return {"method": method, "instruments": list(instruments), **settings}


ALTERNATIVES = {"a": build_estimator("a"), "b": build_estimator("b"), "both": build_estimator("a", "b")}


@pytest.fixture
def data(frame):
    """Return `frame` with the instruments `a` and `b`, whose first-stage F is under 50."""
    noise = np.random.default_rng(1).normal(size=(2, len(frame)))
    return frame.assign(a=frame["z1"] + 3 * noise[0], b=100 * (frame["z1"] + 3 * noise[1]))


def get_ensemble(results):
    (ensemble,) = results.summary["ensembles"]
    return ensemble


def get_limits(entry):
    return entry["conf_low"], entry["conf_high"]


def compute_reference_p_value(data, table, beta, model_weights, cluster=None, weights=None, has_effects=False):
    """Return Hotelling's p-value for the moments of the models in `table`, with `hc1` or `cr1` factors."""
    moments, scores, inverse_df = pd.Series(0.0, ["a", "b"]), pd.DataFrame(0.0, data.index, ["a", "b"]), 0
    for (_, row), model_weight in zip(table.iterrows(), model_weights, strict=True):
        rows = data if row.get("sample", "all") == "all" else data.query(row["sample"])
        names = ALTERNATIVES[row["estimator"]]["instruments"]
        w = rows[weights].to_numpy() if weights else np.ones(len(rows))
        columns = rows[[name for name in COVARIATES["optional"] if row[f"with_{name}"]]]
        dummies = pd.get_dummies(rows["region"]) if has_effects else np.ones(len(rows))
        x, z, u = (
            np.column_stack(values) * np.sqrt(w)[:, None]
            for values in ([dummies, columns], [rows[names]], [rows["y"] - beta * rows["d"]])
        )
        z_sd, d_sd = (np.sqrt(np.atleast_2d(np.cov(rows[v].T, aweights=w, ddof=0)).diagonal()) for v in (names, ["d"]))
        z = (z - x @ np.linalg.lstsq(x, z)[0]) / (z_sd * d_sd * w.mean())
        regressors = np.hstack([x, z])
        residual = u - regressors @ np.linalg.lstsq(regressors, u)[0]
        n, k = regressors.shape
        count = rows[cluster].nunique() if cluster else None
        factor, df = (count / (count - 1) * (n - 1) / (n - k), count - 1) if count else (n / (n - k), n - k)
        moments[names] += model_weight * (z * u).sum(axis=0)
        scores.loc[rows.index, names] += model_weight * np.sqrt(factor) * z * residual
        inverse_df += model_weight / df
    sums = (scores.groupby(data[cluster]).sum() if cluster else scores).to_numpy()
    statistic, df = moments @ np.linalg.solve(sums.T @ sums, moments), 1 / inverse_df
    return stats.f.sf(statistic * (df - 1) / (2 * df), 2, df - 1)


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ({"se": "hc1"}, {}),
        ({"se": "cr1(firm)", "sample": ["all", "year > 1"]}, {"cluster": "firm"}),
        ({"se": "hc1", "weights": "w", "fixed_effects": "region"}, {"weights": "w", "has_effects": True}),
    ],
)
def test_set_inverts_the_summed_test(data, spec, options):
    original = {"estimator": "a", **({"sample": "all"} if "sample" in spec else {})}
    results = run_spec(data, covariates=COVARIATES, estimator=ALTERNATIVES, original=original, **spec)
    ensemble, table = get_ensemble(results), results.table
    weight = ensemble["update"]["lambda"]
    equal_weights = np.full(len(table), 1 / len(table))
    for entry, model_weights in (
        (ensemble["headline"], equal_weights),
        (ensemble["update"], (1 - weight) * equal_weights + weight * table["is_original"].to_numpy()),
    ):
        assert (entry["interval_method"], entry["interval_shape"]) == ("anderson_rubin", "bounded")
        actual = [
            compute_reference_p_value(data, table, beta, model_weights, **options) for beta in (0, *get_limits(entry))
        ]
        assert actual == approx_relative([entry["p_value"], 0.05, 0.05], 1e-6)
    assert get_limits(ensemble) == get_limits(ensemble["headline"])
    assert ensemble["estimate"] == approx_relative(table["weight"] @ table["estimate"])


@pytest.mark.parametrize("se", ["classical", "robust", "cr1(firm)", "cluster(firm)", "cluster(firm + year)"])
@pytest.mark.parametrize("method", ["2sls", "liml"])
def test_one_model_returns_its_own_set(data, se, method):
    results = run_spec(data, se=se, estimator=build_estimator("a", "b", method=method), original={})
    ensemble, row = get_ensemble(results), results.table.iloc[0]
    for entry in (ensemble, ensemble["update"]):
        assert (*get_limits(entry), entry["p_value"]) == tuple(row[["ar_low", "ar_high", "ar_p_value"]])


@pytest.mark.parametrize(("se", "tolerance"), [("hc1", 1e-8), ("cr1(firm)", 1e-8), ("jackknife(firm)", 0.02)])
def test_estimators_with_one_reduced_form_share_its_set(data, se, tolerance):
    estimators = [build_estimator("a", method=method) for method in ("2sls", "liml", "gmm")]
    results = run_spec(data, se=se, estimator=estimators, covariates="age", standardize=True)
    low, high = results.table.iloc[0][["ar_low", "ar_high"]]
    assert get_limits(get_ensemble(results)) == pytest.approx((low, high), abs=tolerance * (high - low))


def test_standardized_set_ignores_the_units_of_each_outcome(data):
    spec = {"covariates": COVARIATES, "estimator": ALTERNATIVES, "standardize": True}
    expected = get_limits(get_ensemble(run_spec(data, **spec)))
    results = run_spec(data.assign(y2=1e6 * data["y"]), outcome=["y", "y2"], ensemble={"by": []}, **spec)
    assert get_limits(get_ensemble(results)) == approx_relative(expected)


def test_redundant_instrument_adds_no_degree_of_freedom(data):
    data["doubled"] = 2 * data["a"]
    results = run_spec(data, se="hc1", estimator=[build_estimator("a"), build_estimator("doubled")])
    assert get_limits(get_ensemble(results)) == approx_relative(tuple(results.table.iloc[0][["ar_low", "ar_high"]]))


def test_several_se_options_give_the_hull(data):
    spec, options = {"covariates": COVARIATES, "estimator": ALTERNATIVES}, ["hc1", "cluster(firm + year)"]
    low, high = np.array(
        [get_limits(get_ensemble(run_spec(data, se=se, **spec | {"estimator": ALTERNATIVES["a"]}))) for se in options],
        float,
    ).T
    ensemble = get_ensemble(run_spec(data, se=options, **spec | {"estimator": ALTERNATIVES["a"]}))
    assert get_limits(ensemble) == approx_relative((low.min(), high.max()))


def test_more_instruments_than_clusters_give_an_unbounded_set(data):
    estimators = [build_estimator(name) for name in ("a", "b", "z2", "z3")]
    ensemble = get_ensemble(run_spec(data, se="cr1(region)", estimator=estimators))
    assert (ensemble["interval_shape"], *get_limits(ensemble), ensemble["p_value"]) == ("unbounded", None, None, 1)


def test_contradictory_instruments_give_an_empty_set(data):
    data["y"] += 3 * data["a"] - 0.03 * data["b"]
    ensemble = get_ensemble(run_spec(data, estimator=[ALTERNATIVES["a"], ALTERNATIVES["b"]]))
    assert (ensemble["interval_shape"], *get_limits(ensemble)) == ("empty", None, None)
    assert {entry["interval_shape"] for entry in ensemble["by_estimator"].values()} == {"bounded"}


def test_only_weak_families_and_estimators_get_a_set(data):
    estimators = {"ols": "ols", "weak": ALTERNATIVES["a"], "strong": build_estimator("z1")}
    ensemble = get_ensemble(run_spec(data, covariates={"optional": ["age"]}, estimator=estimators))
    methods = {name: entry["interval_method"] for name, entry in ensemble["by_estimator"].items()}
    assert methods == {"ols": "wald", "weak": "anderson_rubin", "strong": "wald"}
    assert ensemble["interval_method"] == "wald"


@pytest.mark.parametrize(("instruments", "shape"), [(["a", "z3"], "bounded"), (["year", "z3"], "unbounded")])
def test_several_endogenous_regressors_keep_wald_unless_weak(data, instruments, shape):
    estimator = build_estimator(*instruments, endogenous="d2")
    ensemble = get_ensemble(run_spec(data, covariates={"optional": ["age"]}, estimator=estimator))
    assert ensemble["interval_shape"] == shape
    assert ensemble["interval_method"] == ("wald" if shape == "bounded" else "anderson_rubin")


def test_update_of_published_estimate_adds_its_interval(data):
    original = {"estimate": 0.5, "std_error": 0.2}
    ensemble = get_ensemble(run_spec(data, covariates=COVARIATES, estimator=ALTERNATIVES["a"], original=original))
    update = ensemble["update"]
    published = 0.5 + 0.2 * stats.norm.ppf([0.025, 0.975])
    expected = (1 - update["lambda"]) * np.array(get_limits(ensemble)) + update["lambda"] * published
    assert get_limits(update) == approx_relative(tuple(expected))
    results = run_spec(
        data, covariates=COVARIATES, estimator=ALTERNATIVES["a"], original=original, alpha=update["p_value"]
    )
    assert get_ensemble(results)["update"]["conf_low"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("se", ["ml", "classical"])
def test_correlation_matrix_gives_the_normal_theory_set(se):
    names = ["y", "d", "z", "unrelated"]
    matrix = pd.DataFrame([[1, 0.5, 0.1, 0], [0.5, 1, 0.2, 0], [0.1, 0.2, 1, 0], [0, 0, 0, 1]], names, names)
    spec = {"outcome": "y", "treatment": "d", "estimator": build_estimator("z"), "se": se}
    data = {"correlations": matrix.to_dict(), "n": 500}
    results = mv.run({**spec, "covariates": {"optional": ["unrelated"]}, "data": data})
    # The covariate changes only the residual df, so the pooled set lies midway between the two models' sets.
    expected = tuple(results.table[["ar_low", "ar_high"]].mean())
    assert get_limits(get_ensemble(results)) == approx_relative(expected, 1e-4)


def test_filtering_fits_nothing_and_eviction_changes_nothing(data, monkeypatch):
    spec = {"covariates": COVARIATES, "estimator": [ALTERNATIVES["a"], build_estimator("a", "b", method="liml")]}
    results = run_spec(data, **spec)
    with monkeypatch.context() as patch:
        patch.setattr("multiverse.engine.batch_fitting.fit_design", None)
        filtered = results.filter(with_age=True)
    expected = run_spec(data, **spec | {"covariates": {"always": "age", "optional": ["wage", "x3", "x4"]}})
    assert get_limits(get_ensemble(filtered)) == approx_relative(get_limits(get_ensemble(expected)))
    monkeypatch.setattr(fitting, "MAX_INFLUENCE_BYTES", 0)
    assert get_limits(get_ensemble(run_spec(data, **spec))) == approx_relative(get_limits(get_ensemble(results)))


def test_moderate_first_stage_gives_the_hull_with_the_wald_interval(data):
    results = run_spec(data.assign(z=data["z1"] + 1.4 * data["z3"]), estimator=build_estimator("z"))
    ensemble, row = get_ensemble(results), results.table.iloc[0]
    assert 50 < row["first_stage_f"] < 100 and ensemble["interval_method"] == "anderson_rubin"
    assert row["ar_low"] < row["conf_low"] < row["ar_high"] < row["conf_high"]
    assert get_limits(ensemble) == approx_relative((row["ar_low"], row["conf_high"]))
    assert ensemble["p_value"] == approx_relative(max(row["p_value"], row["ar_p_value"]))
