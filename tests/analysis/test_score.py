"""The sign-flip score test, against its definition with statsmodels' restricted fits."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import multiverse as mv
from tests.helpers import list_included, run_spec, simulate_dataset

OPTIONAL = ["age", "wage", "incomplete"]
DRAW_COUNT = 199
SCORE = {"method": "score", "draws": DRAW_COUNT}
FAMILIES = {
    "ols": ("y", sm.families.Gaussian()),
    "logit": ("high", sm.families.Binomial()),
    "poisson": ("count", sm.families.Poisson()),
}


def simulate_outcomes():
    frame = simulate_dataset()
    rng = np.random.default_rng(1)
    frame["d"] = rng.normal(size=len(frame)) + 0.3 * frame["age"] + 0.03 * frame["y"]
    frame["wage"] = frame["wage"].mask(rng.random(len(frame)) < 0.1)
    return frame.assign(high=1.0 * (frame["y"] > 0), count=rng.poisson(np.exp(frame["y"] / 8)))


@pytest.mark.parametrize("fixed_effects", ["none", "year"])
@pytest.mark.parametrize("cluster", [None, "firm"])
@pytest.mark.parametrize("method", FAMILIES)
@pytest.mark.parametrize("optional", [OPTIONAL, OPTIONAL[:1]], ids=["together", "one at a time"])
def test_score_test_equals_definition(optional, method, cluster, fixed_effects):
    frame, (outcome, family) = simulate_outcomes(), FAMILIES[method]
    spec = {"outcome": outcome, "estimator": method, "fixed_effects": fixed_effects, "inference": SCORE}
    results = run_spec(
        frame, covariates={"optional": optional}, se=f"cluster({cluster})" if cluster else "robust", **spec
    )
    units = frame[cluster] if cluster else frame.index.to_series()
    rngs = (np.random.default_rng([0, draw, 0]) for draw in range(DRAW_COUNT))
    signs = np.array([rng.choice([-1.0, 1.0], units.nunique()) for rng in rngs])
    observed, draws = [], []
    for _, row in results.table.iterrows():
        terms = ["1" if fixed_effects == "none" else "C(year)", *list_included(row, optional)]
        null = smf.glm(f"{outcome} ~ {' + '.join(terms)}", frame, family=family).fit(tol=1e-13)
        rows, (n, k) = null.fittedvalues.index, null.model.exog.shape
        treatment = sm.WLS(frame["d"][rows], null.model.exog, family.variance(null.fittedvalues)).fit().resid
        scores = (treatment * null.resid_response).reindex(frame.index, fill_value=0).groupby(units).sum()
        count = units[rows].nunique()
        factor = count / (count - 1) * (n - 1) / (n - k - 1)
        observed.append(scores.sum() / np.linalg.norm(scores) / np.sqrt(factor))
        draws.append(signs @ scores / np.linalg.norm(scores))
    observed, draws = np.array(observed), np.transpose(draws)
    (ensemble,) = results.summary["ensembles"]
    assert ensemble["tests"]["mean_z"]["value"] == pytest.approx(observed.mean(), rel=1e-6)
    largest = np.abs(draws).max(axis=1)
    expected_p = (1 + (largest >= np.abs(observed).max()).sum()) / (1 + DRAW_COUNT)
    assert ensemble["tests"]["max_t"]["p_value"] == expected_p == results.table["p_adjusted"].min()
    expected_p = (1 + (np.abs(draws.mean(axis=1)) >= abs(observed.mean())).sum()) / (1 + DRAW_COUNT)
    assert ensemble["tests"]["mean_z"]["p_value"] == expected_p


def test_share_bound_approaches_the_true_share_from_below():
    rng = np.random.default_rng(0)
    frame = simulate_dataset(n=4_000)
    for index in range(10):
        frame[f"y{index}"] = rng.normal(size=len(frame)) + (0.5 * frame["d"] if index < 6 else 0)
    spec = {"outcome": [f"y{index}" for index in range(10)], "ensemble": {"by": "estimator"}, "inference": SCORE}
    results = run_spec(frame, **spec)
    assert results.summary["ensembles"][0]["inference"]["min_share_with_effect"] == pytest.approx(0.6)
    assert "at least 60% of the specifications have a true effect" in " ".join(str(results).split())


def test_band_contains_each_interval_with_few_clusters():
    frame = simulate_dataset().assign(state=lambda frame: frame["firm"] % 8)
    table = run_spec(frame, covariates={"optional": OPTIONAL}, se="cluster(state)", inference=SCORE).table
    assert (table["band_high"] - table["estimate"] >= table["conf_high"] - table["estimate"] - 1e-12).all()


@pytest.mark.parametrize(
    "spec",
    [
        {"estimator": {"method": "2sls", "instruments": "z1"}},
        {"se": "cluster(firm + year)"},
        {"outcome": "high", "estimator": "logit", "fixed_effects": "firm", "se": "cluster(firm)"},
        {"outcome": "high", "estimator": "logit", "covariates": "d*age", "effect": "average"},
    ],
)
def test_invalid_uses_are_refused_with_a_remedy_that_works(spec):
    frame = simulate_outcomes()
    with pytest.raises(mv.SpecError, match="Use `method: bootstrap`"):
        run_spec(frame, inference=SCORE, **spec)
    assert run_spec(frame, inference={"method": "bootstrap", "draws": 3}, **spec).summary["ensembles"][0]["tests"]
