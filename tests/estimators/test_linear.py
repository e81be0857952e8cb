"""Linear batches, compared with single fits by statsmodels and linearmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from linearmodels.iv import IV2SLS
from linearmodels.panel import PanelOLS

import multiverse as mv
from multiverse.engine import executor, fitting, planning
from multiverse.numerics import absorption
from tests.helpers import CARD, approx_relative, list_included, run_single_specification, run_spec, simulate_dataset

OPTIONAL_COVARIATES = ["age", "wage", "incomplete", "region", "x3:x4", "C(year):x3"]
NUMERIC_COLUMNS = ["estimate", "std_error", "df", "n"]


def fit_statsmodels_reference(frame, terms, se, is_weighted=False, term="d"):
    """Return the estimate, standard error, p-value and confidence limits of `term`, and the row count."""
    rows = frame.dropna(subset=["incomplete"] if "incomplete" in terms else [])
    model = smf.wls(" + ".join(["y ~ d", *terms]), rows, weights=rows["w"] if is_weighted else 1.0)
    if se == "cr1(firm)":
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": rows["firm"]}, use_t=True)
    else:
        fit = model.fit(cov_type="nonrobust" if se == "classical" else se.upper(), use_t=True)
    return fit.params[term], fit.bse[term], fit.pvalues[term], *fit.conf_int().loc[term], fit.nobs


@pytest.mark.parametrize("seed", range(3))
def test_ols_equals_statsmodels(seed):
    frame = simulate_dataset(seed)
    se_options = ["classical", "hc0", "hc1", "hc2", "hc3", "cr1(firm)"]
    table = run_spec(frame, covariates={"optional": OPTIONAL_COVARIATES}, se=se_options, weights=["none", "w"]).table
    for _, actual in table.sample(50, random_state=seed).iterrows():
        expected = fit_statsmodels_reference(
            frame, list_included(actual, OPTIONAL_COVARIATES), actual["se"], actual["weights"] == "w"
        )
        assert tuple(actual[["estimate", "std_error", "p_value", "conf_low", "conf_high", "n"]]) == approx_relative(
            expected, 1e-7
        )
        assert tuple(actual[["estimate", "std_error"]]) == approx_relative(expected[:2], 1e-10)


@pytest.mark.parametrize(
    "se", ["hc1", "robust", "cr1(firm)", "cr1(firm + year)", "cluster(firm)", "cluster(firm + year)"]
)
def test_large_batch_equals_single_fits(se):
    """A large batch takes its variances from moments, and a small one from the rows."""
    frame = simulate_dataset(1, 3000).assign(firm=lambda data: np.arange(len(data)) % 300)
    names = ["age", "wage", "x3", "x4", "z3", "w", "year", "d2"]
    estimators = {"ols": "ols", "iv": {"method": "2sls", "instruments": ["z1", "z2"]}}
    table = run_spec(frame, covariates={"optional": names}, se=se, estimator=estimators).table
    for _, actual in table.sample(8, random_state=0).iterrows():
        expected = run_single_specification(
            frame, covariates=list_included(actual, names), se=se, estimator=estimators[actual["estimator"]]
        )
        assert (expected.spec_id, expected.std_error) == (
            actual["spec_id"],
            approx_relative(actual["std_error"], 1e-10),
        )
        assert expected.first_stage_f == pytest.approx(actual["first_stage_f"], rel=1e-9, nan_ok=True)


@pytest.mark.parametrize("se", ["hc1", "cr1(firm)"])
def test_subset_tree_split_into_blocks_equals_single_fits(se):
    """Each block is solved in reduced coordinates. Redundant covariates occur on both sides of the block split."""
    frame = simulate_dataset(2, 2000).eval("total = age + wage").eval("twice = 2 * x3")
    names = ["age", "wage", "total", "x3", "x4", "z3", "w", "year", "d2", "age:wage", "x3:x4", "z3:w", "w:d2", "twice"]
    estimators = {"ols": "ols", "iv": {"method": "2sls", "instruments": ["z1", "z2"]}}
    table = run_spec(frame, covariates={"optional": names}, se=se, estimator=estimators).table
    for _, actual in table.sample(24, random_state=0).iterrows():
        terms = list_included(actual, names)
        redundant = {"total"} if {"age", "wage", "total"} <= {*terms} else set()
        redundant |= {"twice"} if {"x3", "twice"} <= {*terms} else set()
        assert ("redundant" in actual["note"]) == bool(redundant)
        if actual["estimator"] == "ols":
            expected = fit_statsmodels_reference(frame, [term for term in terms if term not in redundant], se)[:2]
        else:
            single_fit = run_single_specification(frame, covariates=terms, se=se, estimator=estimators["iv"])
            expected = single_fit.estimate, single_fit.std_error
            assert actual["first_stage_f"] == approx_relative(single_fit.first_stage_f, 1e-10)
        assert (actual["estimate"], actual["std_error"]) == approx_relative(expected, 1e-10)


@pytest.mark.parametrize("endogenous", [[], ["d2"]])
@pytest.mark.parametrize(
    ("se", "covariance_type"), [("classical", "unadjusted"), ("hc1", "robust"), ("cr1(firm)", "clustered")]
)
def test_2sls_equals_linearmodels(frame, se, covariance_type, endogenous):
    estimator = {"method": "2sls", "instruments": ["z1", "z2", "z3"], "endogenous": endogenous}
    table = run_spec(
        frame, covariates={"optional": OPTIONAL_COVARIATES[:4]}, se=se, weights="w", estimator=estimator
    ).table
    for _, actual in table.iterrows():
        terms = list_included(actual, OPTIONAL_COVARIATES[:4])
        rows = frame.dropna() if "incomplete" in terms else frame
        formula = " + ".join(["y ~ 1", *terms, f"[{' + '.join(['d', *endogenous])} ~ z1 + z2 + z3]"])
        options = {"clusters": rows["firm"]} if covariance_type == "clustered" else {}
        expected = IV2SLS.from_formula(formula, rows, weights=rows["w"]).fit(
            cov_type=covariance_type, debiased=True, **options
        )
        assert tuple(actual[["estimate", "std_error", "r_squared"]]) == approx_relative(
            (expected.params["d"], expected.std_errors["d"], expected.rsquared)
        )


def test_effect_selects_interaction_or_main_coefficient(frame):
    actual = run_single_specification(
        frame, covariates=["age", "d:age", "d:region", "region"], effect="term(d:age)", se="hc1"
    )
    assert (actual.estimate, actual.std_error) == approx_relative(
        fit_statsmodels_reference(frame, ["age", "d:age", "d*region"], "hc1", term="d:age")[:2]
    )
    actual = run_single_specification(frame, covariates="d*region", effect="coefficient", se="hc1")
    assert (actual.estimate, actual.std_error) == approx_relative(
        fit_statsmodels_reference(frame, ["d*region"], "hc1")[:2]
    )


@pytest.mark.parametrize("term", ["d:age", "age"])
def test_2sls_reports_selected_term(frame, term):
    estimator = {"method": "2sls", "instruments": ["z1", "z1:age"], "endogenous": ["d:age"]}
    actual = run_single_specification(frame, covariates=["age"], estimator=estimator, effect=f"term({term})", se="hc1")
    expected = IV2SLS.from_formula("y ~ 1 + age + [d + d:age ~ z1 + z1:age]", frame).fit(debiased=True)
    assert (actual.estimate, actual.std_error) == approx_relative((expected.params[term], expected.std_errors[term]))


@pytest.mark.parametrize("max_solved_levels", [1000, 0])
def test_fixed_effects_equal_dummies(frame, monkeypatch, max_solved_levels):
    monkeypatch.setattr(absorption, "MAX_SOLVED_LEVELS", max_solved_levels)
    actual = run_single_specification(
        frame, covariates="age", fixed_effects="firm + region:year", weights="w", se="hc1"
    )
    dummy_data = frame.assign(cell=frame["region"] + frame["year"].astype(str))
    assert (actual.estimate, actual.std_error) == approx_relative(
        fit_statsmodels_reference(dummy_data, ["age", "C(firm)", "cell"], "hc1", True)[:2]
    )


def test_singletons_and_zero_weights_are_dropped_with_note(frame):
    frame.loc[:2, "firm"], frame.loc[3:6, "w"] = [100, 101, 102], 0
    actual = run_single_specification(frame, fixed_effects="firm", weights="w", se="classical")
    retained_rows = frame[7:].assign(row=range(393)).set_index(["firm", "row"])
    expected = PanelOLS(retained_rows["y"], retained_rows[["d"]], weights=retained_rows["w"], entity_effects=True).fit()
    assert (actual.estimate, actual.std_error, actual.n) == approx_relative(
        (expected.params["d"], expected.std_errors["d"], 393)
    )
    assert actual.note == "dropped 4 rows of zero weight; dropped 3 singleton rows"


def run_large_space(frame, jobs=1, order=1):
    return run_spec(
        frame,
        jobs,
        covariates={"optional": OPTIONAL_COVARIATES[::order]},
        se=["hc1", "robust", "cr1(firm)", "cluster(firm)"][::order],
        estimator=["ols", {"method": "2sls", "instruments": ["z1", "z2"][::order]}][::order],
        sample=["all", "year > 0"][::order],
    )


def test_results_are_invariant_to_worker_count_and_memory_limit(frame, monkeypatch):
    monkeypatch.setattr(executor, "_MIN_THREAD_SECONDS", 0)
    monkeypatch.setattr(planning, "_MIN_BATCH_SECONDS", 0)
    expected = run_large_space(frame)
    monkeypatch.setattr(fitting, "MAX_INFLUENCE_BYTES", 0)
    actual = run_large_space(frame, jobs=2)
    pd.testing.assert_frame_equal(expected.table, actual.table, check_exact=True)
    assert expected.summary == actual.summary


def test_results_and_ids_are_invariant_to_order_and_scale(frame):
    transformed = (
        frame.sample(frac=1, random_state=1)
        .iloc[:, ::-1]
        .assign(wage=lambda data: data["wage"] * 1e9, x4=lambda data: data["x4"] / 1e9)
    )
    expected, actual = run_large_space(frame), run_large_space(transformed, order=-1)
    tables = [
        results.table.set_index("spec_id").sort_index()[[*NUMERIC_COLUMNS, "weight"]] for results in (expected, actual)
    ]
    pd.testing.assert_frame_equal(*tables, rtol=1e-9, atol=0)
    assert expected.summary["ensembles"][0]["std_error"] == approx_relative(actual.summary["ensembles"][0]["std_error"])


def test_collinear_covariates_are_dropped_with_a_note():
    card = pd.read_csv(CARD).rename(columns={"lwage": "y", "nearc4": "d"})
    dummies = [f"region66 == {region}" for region in range(1, 10)]
    table = run_spec(card, covariates={"optional": ["age", "educ", "exper", {"regions": dummies}]}).table
    full_model = table[table.filter(like="with_").all(axis=1)].iloc[0]
    assert (full_model["estimate"], full_model["std_error"]) == approx_relative(
        fit_statsmodels_reference(card, ["age", "educ", "C(region66)"], "hc1")[:2]
    )
    assert (full_model["df"], "redundant" in full_model["note"]) == (3010 - 12, True)
    table = run_spec(card, treatment="educ", covariates={"optional": ["age", "exper"]}).table
    assert list(table["status"] == "failed") == list(table["with_age"] & table["with_exper"])
    assert set(table["note"]) == {"", "the treatment is collinear with the covariates"}


def test_raw_cubic_in_years_equals_centered_cubic(frame):
    frame["t"] = np.random.default_rng(0).integers(1990, 2021, len(frame))
    actual = run_single_specification(frame, covariates=["t", "t**2", "t^3"], se="hc1")
    expected = fit_statsmodels_reference(frame.assign(c=(frame["t"] - 2005) / 10), ["c", "I(c**2)", "I(c**3)"], "hc1")
    assert (actual.estimate, actual.std_error, actual.df, actual.note) == (
        approx_relative(expected[0]),
        approx_relative(expected[1]),
        395,
        "",
    )


def test_dummy_constant_in_subsample_is_dropped_with_note(frame):
    actual = run_single_specification(
        frame, covariates=['region == "north"', "age"], sample='region != "north"', se="hc1"
    )
    assert (actual.estimate, actual.std_error) == approx_relative(
        fit_statsmodels_reference(frame.query("region != 'north'"), ["age"], "hc1")[:2]
    )
    assert "redundant" in actual.note


def test_hc3_ignores_row_with_unit_leverage(frame):
    frame["is_first_row"] = (frame.index == 0).astype(int)
    assert run_single_specification(frame, covariates="is_first_row", se="hc3").std_error == approx_relative(
        fit_statsmodels_reference(frame[1:], [], "hc3")[1]
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"sample": "y > 1000"}, "too few rows"),
        ({"sample": "row < 4", "add": ["age", "wage"]}, "too few rows"),
        ({"treatment": "year", "sample": "year == 1"}, "treatment is constant"),
        ({"treatment": "year", "fixed_effects": "year"}, "absorbed"),
        ({"outcome": "2 * d + 1"}, "perfect fit"),
        ({"outcome": "year", "sample": "year == 1"}, "outcome is constant"),
        ({"estimator": {"method": "2sls", "instruments": "I(2 * d)"}}, "perfect first stage"),
        ({"estimator": {"method": "2sls", "instruments": "age"}, "add": "age"}, "not identified"),
        ({"estimator": {"method": "2sls", "instruments": "z1", "endogenous": "d2"}}, "not identified"),
        ({"sample": "firm == 1", "se": "cluster(firm)"}, "single cluster"),
        ({"treatment": "firm == 1", "se": "cluster(firm)"}, "single treated or control cluster"),
        ({"treatment": "row == 1"}, "single treated or control row"),
    ],
)
def test_unfittable_model_gives_failed_row_with_reason(frame, change, reason):
    spec = {"outcome": "y", "treatment": "d", "se": "hc1", "choices": {"case": {"valid": "none", "invalid": change}}}
    results = mv.run(spec, data=frame.assign(row=range(len(frame))))
    valid, invalid = results.table.itertuples()
    assert (valid.status, invalid.status, invalid.weight) == ("ok", "failed", 0)
    assert reason in invalid.note
    assert np.isnan([invalid.estimate, invalid.std_error, invalid.p_value]).all()
    assert results.summary["failures"] == {invalid.note: 1}


def test_standardize_rescales_estimates_and_standard_errors(frame):
    unscaled, scaled = (
        run_spec(frame, treatment=["d", "treated"], sample="year > 1", se="hc1", standardize=standardize)
        for standardize in (False, True)
    )
    scale_factors = np.array([frame["d"].std(), 1]) / frame["y"].std()
    np.testing.assert_allclose(
        scaled.table[NUMERIC_COLUMNS[:2]], unscaled.table[NUMERIC_COLUMNS[:2]] * scale_factors[:, None]
    )
    assert [ensemble["std_error"] for ensemble in scaled.summary["ensembles"]] == approx_relative(
        list(scaled.table["std_error"])
    )


def test_models_drawn_from_many_covariates_equal_statsmodels():
    rng = np.random.default_rng(3)
    names = [f"c{index}" for index in range(30)]
    frame = pd.DataFrame(rng.normal(size=(200, 32)) + rng.normal(size=(200, 1)), columns=["y", "d", *names])
    frame["c29"] = frame["c0"] + frame["c1"]
    table = run_spec(frame, covariates={"optional": names}, draw=60, se="hc3").table
    assert 0 < table["note"].str.contains("redundant").sum() < len(table)
    for row in table.to_dict("records"):
        fit = sm.OLS(frame["y"], sm.add_constant(frame[["d", *list_included(row, names)]])).fit(cov_type="HC3")
        assert (row["estimate"], row["std_error"]) == pytest.approx((fit.params["d"], fit.bse["d"]), rel=1e-9)
