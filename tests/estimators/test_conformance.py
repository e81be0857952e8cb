"""The contract that every registered estimator must meet."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest

import multiverse as mv
from multiverse.api.verify import verify_results
from multiverse.core.estimator import BatchShape
from multiverse.core.estimator_info import CLUSTER_COVARIANCE_KINDS, ROBUST_KINDS, CovarianceSpec, EstimatorInfo
from multiverse.core.settings import EstimatorSettings, declare_setting
from multiverse.engine.batch_fitting import fit_design
from multiverse.engine.planning import plan_batches
from multiverse.estimators.likelihood import single_model
from multiverse.estimators.registry import BUILT_IN_ESTIMATORS, REFERENCE_FUNCTIONS
from multiverse.estimators.single_model import ModelResult, SingleModelAdapter
from multiverse.numerics.batched_newton import BatchedNewton
from tests.estimators.registered import build_spec, simulate_data
from tests.helpers import approx_relative

for_each_estimator = pytest.mark.parametrize("name", BUILT_IN_ESTIMATORS)
NUMBERS = ["estimate", "std_error", "df", "n"]


@pytest.fixture
def data():
    return simulate_data(2)


def list_se_options(name):
    kinds = BUILT_IN_ESTIMATORS[name].info.covariance_kinds
    return [f"{kind}(group)" if kind in CLUSTER_COVARIANCE_KINDS else kind for kind in kinds]


def build_batch(name, data):
    results = mv.run(build_spec(name), data=data)
    study = results.context.load_study(results)
    (batch,) = plan_batches(study.enumerated.specifications, study.samples, study.estimators, split=False)
    layout = batch.build_layout(study.samples, batch.select_rows(study.samples).rows)
    return batch, layout.design, layout.select_blocks(batch.included)


@for_each_estimator
def test_every_declared_se_option_agrees_with_the_reference_fit(name, data):
    results = mv.run(build_spec(name, se=list_se_options(name), covariates={"always": ["x1", "x2"]}), data=data)

    verification = verify_results(results, len(results.table), 0)

    assert (results.table["status"] == "ok").all()
    assert ("All agree" if name in REFERENCE_FUNCTIONS else "Cannot check") in verification.text


@for_each_estimator
def test_model_does_not_depend_on_the_rest_of_its_batch(name, data):
    batch_table = mv.run(build_spec(name, se=list_se_options(name)), data=data).table.set_index("spec_id")

    single_table = mv.run(build_spec(name, covariates={"always": ["x2"]}), data=data).table.set_index("spec_id")

    np.testing.assert_allclose(single_table[NUMBERS], batch_table.loc[single_table.index, NUMBERS], 1e-7)


@for_each_estimator
def test_row_order_and_incomplete_rows_do_not_change_the_results(name, data):
    expected = mv.run(build_spec(name), data=data.iloc[10:]).table
    data.loc[:9, BUILT_IN_ESTIMATORS[name].info.outcome_type] = np.nan

    actual = mv.run(build_spec(name), data=data.sample(frac=1, random_state=0)).table

    np.testing.assert_allclose(actual[NUMBERS], expected[NUMBERS], 1e-6)


@for_each_estimator
def test_redundant_covariate_is_dropped_with_a_note(name, data):
    expected = mv.run(build_spec(name, covariates={"always": ["x1"]}), data=data).table

    actual = mv.run(
        build_spec(name, covariates={"always": ["x1", "copy"]}), data=data.assign(copy=2 * data["x1"])
    ).table

    np.testing.assert_allclose(actual[NUMBERS], expected[NUMBERS], 1e-7)
    assert "redundant" in actual["note"][0]


@for_each_estimator
@pytest.mark.parametrize("row_count", [0, 2])
def test_sample_that_is_too_small_fails_with_a_reason(name, row_count, data):
    data["row"] = np.arange(len(data))

    table = mv.run(build_spec(name, sample={"all": "all", "small": f"row < {row_count}"}), data=data).table

    is_small = table["sample"] == "small"
    assert (table["status"] == "ok").tolist() == (~is_small).tolist()
    assert (table["note"][is_small].str.len() > 0).all()


@for_each_estimator
def test_influence_values_match_their_norms_and_the_design_is_unchanged(name, data):
    batch, design, included = build_batch(name, data)
    serialized = pickle.dumps(design)

    result = fit_design(pickle.loads(pickle.dumps(batch)), design, included, partitions=[""])

    influence = result.influence.compute_sums(np.eye(included.shape[1]))
    assert influence.shape == (included.shape[1], design.row_count)
    np.testing.assert_allclose(np.linalg.norm(influence, axis=1), result.influence_norms[0], 1e-8)
    assert pickle.dumps(design) == serialized


@for_each_estimator
def test_runtime_estimate_grows_with_the_batch(name):
    shape = BatchShape(1_000, 8, 10, [CovarianceSpec("hc1")])
    estimate_runtime = BUILT_IN_ESTIMATORS[name].estimate_runtime

    assert 0 < estimate_runtime(shape) < estimate_runtime(shape._replace(row_count=10_000))
    assert estimate_runtime(shape) < estimate_runtime(shape._replace(fit_count=100))


@pytest.mark.parametrize(
    ("owner", "function_name", "covariates"),
    [(single_model, "maximize_likelihood", ["x1"]), (BatchedNewton, "maximize_block", ["x1", "x2", "z1"])],
)
def test_coefficient_and_average_effect_share_one_fit(owner, function_name, covariates, data, monkeypatch):
    calls, maximize = [], getattr(owner, function_name)
    monkeypatch.setattr(owner, function_name, lambda *arguments: calls.append(1) or maximize(*arguments))
    spec = build_spec("logit", covariates={"optional" if len(covariates) > 1 else "always": covariates})

    table = mv.run(spec | {"effect": ["coefficient", "average"]}, data=data).table.set_index("spec_id")

    assert len(calls) == 1
    for effect in ("coefficient", "average"):
        expected = mv.run(spec | {"effect": effect}, data=data).table.set_index("spec_id")
        np.testing.assert_allclose(table.loc[expected.index, NUMBERS], expected[NUMBERS], 1e-8)


def test_estimator_with_its_own_settings_and_rows_needs_only_a_registry_entry(data, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class WindowSettings(EstimatorSettings):
        running: np.ndarray = declare_setting("column", required=True)
        radius: float = declare_setting("number", default=1.0)

    def select_window(sample):
        selection = EstimatorInfo("", ()).select_rows(sample)
        return selection._replace(
            rows=selection.rows[abs(sample.settings.running[selection.rows]) < sample.settings.radius]
        )

    def fit_mean(design, request):
        return [ModelResult(design.outcome.mean(), (design.outcome - design.outcome.mean()) / design.row_count, 0)]

    info = replace(EstimatorInfo("window_mean", ROBUST_KINDS, WindowSettings), select_rows=select_window)
    monkeypatch.setitem(BUILT_IN_ESTIMATORS, info.name, SingleModelAdapter(info, fit_mean, 1e-8))
    estimator = {"method": "window_mean", "running": "z1", "radius": 0.5}

    results = mv.run({"outcome": "number", "treatment": "dose", "estimator": estimator, "se": "hc1"}, data=data)

    expected = data["number"][data["z1"].abs() < 0.5]
    assert results.table[["estimate", "std_error", "n"]].iloc[0].tolist() == approx_relative(
        [expected.mean(), expected.sem(), len(expected)]
    )
    assert "Cannot check" in verify_results(results, 1, 0).text
