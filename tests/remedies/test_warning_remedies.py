"""Each remedy that a warning about the fitted models suggests, applied as worded."""

import re

import pytest

from tests.helpers import run_spec, simulate_dataset

IV = {"method": "2sls", "instruments": "z1"}


def get_warning(results, fragment):
    (warning,) = [text for text in results.summary["warnings"] if fragment in text]
    return warning


def assert_clean_run(results):
    assert (set(results.table["status"]), results.summary["warnings"]) == ({"ok"}, [])


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"fixed_effects": "year", "weights": "w"},
        {"covariates": {"optional": ["age"]}},
        {"estimator": IV},
        {"requests": {"R": {"estimator": IV}}},
        {"estimator": "logit", "outcome": "y > 0"},
        {"se": "cr1(year + firm)"},
    ],
)
def test_few_clusters_remedy_removes_warning(frame, spec):
    warning = get_warning(run_spec(frame, **{"se": "cr1(year)"} | spec), "too narrow")
    (option,) = re.findall(r"Prefer `se: (.+?)`", warning)
    assert_clean_run(run_spec(frame, **spec | {"se": option}))


def test_filtered_results_warn_only_of_their_own_models(frame):
    results = run_spec(frame, se=["hc1", "cr1(year)"])
    assert get_warning(results, "too narrow")
    assert_clean_run(results.filter(se="hc1"))


def test_weak_instrument_remedy_gives_interval(frame):
    results = run_spec(frame, estimator=IV | {"instruments": "z3"})
    low, high = re.findall(r"`(\w+)`", get_warning(results, "weak first stage"))
    assert results.table[low].item() < results.table[high].item()


def test_anderson_rubin_is_not_offered_with_two_endogenous_regressors(frame):
    results = run_spec(
        frame, covariates="age", estimator={"method": "2sls", "instruments": ["z3", "x4"], "endogenous": "d2"}
    )
    assert "Anderson" not in get_warning(results, "weak first stage")


@pytest.mark.parametrize("se", ["cr1(year)", "cluster(year)", "cluster(firm + year)"])
def test_undefined_first_stage_remedy_defines_it(frame, se):
    spec = {"se": se, "sample": "year < 3"}
    results = run_spec(frame, **spec, estimator=IV | {"instruments": ["z1", "z2", "z3"]})
    assert "use fewer instruments than there are clusters" in get_warning(results, "undefined")
    assert run_spec(frame, **spec, estimator=IV | {"instruments": ["z1", "z2"]}).table["first_stage_f"].item() > 0


def test_few_events_warning_is_cleared_by_its_remedy():
    frame = simulate_dataset().assign(rare=lambda frame: frame["x3"] > 2.3, treated=lambda frame: frame["z1"] > 0.8)
    spec = {"outcome": "rare", "treatment": "treated"}
    (warning,) = run_spec(frame, se="hc1", **spec).summary["warnings"]
    assert "Add `classical` to `se`" in warning
    assert not run_spec(frame, se=["hc1", "classical"], **spec).summary["warnings"]
    assert not run_spec(frame, outcome="x3 > 0", treatment="treated").summary["warnings"]
