"""Summarizing and filtering fit nothing, except where loaded results or evicted influence values require it."""

from dataclasses import FrozenInstanceError

import numpy as np
import pandas as pd
import pytest

import multiverse as mv
from multiverse.analysis.summary import summarize_study
from multiverse.engine import fitting
from multiverse.engine.batch import Batch
from multiverse.engine.executor import TaskExecutor
from multiverse.engine.study import load_study
from multiverse.engine.study_fits import fit_study
from multiverse.estimators.linear.estimator import OLS
from tests.test_snapshots import assert_nested_close

pytestmark = pytest.mark.filterwarnings("ignore::multiverse.core.errors.MultiverseWarning")

SPEC = {
    "outcome": "y",
    "treatment": "d",
    "covariates": {"optional": ["a", "b", "c"]},
    "estimator": {"ols": "ols", "iv": {"method": "2sls", "instruments": ["z"]}},
    "se": {"robust": "hc1", "clustered": "cluster(g)"},
}
FULL_SPEC = SPEC | {
    "original": {"estimator": "ols", "se": "clustered", "with": ["a"]},
    "pre_programme": "y_before",
    "requests": {"subsample": {"sample": "a > 0"}},
}


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(240, 7)), columns=["y", "y_before", "d", "z", "a", "b", "c"])
    data["d"] += data["z"]
    data["y"] += data["d"] + data["a"]
    return data.assign(g=np.arange(240) % 12)


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of fits in each call of a linear estimator's `fit_batch`."""
    sizes = []
    fit_batch = type(OLS).fit_batch

    def fit_and_count(self, *args):
        result = fit_batch(self, *args)
        sizes.append(result.estimate.size)
        return result

    monkeypatch.setattr(type(OLS), "fit_batch", fit_and_count)
    return sizes


def assert_same_results(actual, expected):
    pd.testing.assert_frame_equal(actual.table, expected.table, check_categorical=False, rtol=1e-9)
    assert_nested_close(actual.summary, expected.summary, "summary")


def test_summarize_study_fits_nothing(data, batch_sizes):
    study = load_study(FULL_SPEC, data)
    study_fits = fit_study(study, TaskExecutor(1))
    assert batch_sizes
    batch_sizes.clear()

    record = summarize_study(study, study_fits)

    assert batch_sizes == []
    assert record.summary["requests"][0]["difference_from_sample"] is not None
    assert record.summary["ensembles"][0]["pre_programme"]
    assert "jackknife" in set(record.table["se_method"])


def test_filter_and_diagnostics_fit_nothing(data, batch_sizes, monkeypatch):
    results = mv.run(FULL_SPEC, data, jobs=1)
    batch_sizes.clear()
    monkeypatch.delattr(Batch, "build_layout")

    filtered = results.filter(with_a=True)

    assert len(filtered.filter(with_b=False).table) == 8
    assert (len(results.sensitivity()), len(filtered.sensitivity())) == (16, 8)
    assert (len(results.iv_diagnostics()), len(filtered.iv_diagnostics())) == (16, 8)
    assert batch_sizes == []


def test_filter_of_loaded_results_fits_selection_once(data, batch_sizes, tmp_path):
    mv.run(SPEC, data, jobs=1).save(tmp_path, plots=False)
    loaded = mv.load(tmp_path, data)
    batch_sizes.clear()

    filtered = loaded.filter(estimator="ols", with_a=True, with_b=True, se="robust")
    assert batch_sizes == [2]
    loaded.filter(estimator="iv", with_a=False, se="robust")
    filtered.filter(with_c=True).sensitivity()

    assert batch_sizes == [2, 4]


@pytest.mark.parametrize("spec", [FULL_SPEC, SPEC | {"inference": {"draws": 100, "method": "bootstrap"}}])
def test_filter_of_loaded_results_equals_filter_of_run(data, spec, tmp_path):
    results = mv.run(spec, data, jobs=1)
    results.save(tmp_path, plots=False)
    table = results.table
    # Each model appears under one `se` option, so pooling needs its unselected variant.
    mask = table["with_a"] & (table["with_b"] == (table["se"] == "robust"))

    actual = mv.load(tmp_path, data).filter(mask)

    assert_same_results(actual, results.filter(mask))
    assert actual.summary["filtered"] == actual.filter(with_c=True).summary["filtered"] == 32


def test_evicted_influence_values_are_recomputed(data, batch_sizes, monkeypatch):
    expected = mv.run(SPEC, data, jobs=1).filter(with_a=True)
    monkeypatch.setattr(fitting, "MAX_INFLUENCE_BYTES", 0)
    results = mv.run(SPEC, data, jobs=1)
    batch_sizes.clear()

    actual = results.filter(with_a=True)

    assert batch_sizes
    assert_same_results(actual, expected)


def test_fit_results_are_immutable(data):
    fits = fit_study(load_study(SPEC, data), TaskExecutor(1)).space

    with pytest.raises(ValueError, match="read-only"):
        fits.estimate[0] = 0
    with pytest.raises(FrozenInstanceError):
        fits.estimate = fits.std_error


def test_editing_table_does_not_change_fits(data):
    results = mv.run(SPEC, data, jobs=1)
    expected = list(results.table["estimate"][results.table["with_a"]])

    results.table.loc[:, "estimate"] = 0.0

    assert list(results.filter(with_a=True).table["estimate"]) == expected
