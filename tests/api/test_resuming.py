"""An interrupted run resumes, locally or on a cluster, with identical results."""

import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import pandas as pd
import pytest
from distributed import Client, LocalCluster

import multiverse as mv
from multiverse.engine import checkpoints, resuming
from multiverse.estimators.single_model import SingleModelAdapter
from tests.helpers import approx_relative, run_command, simulate_dataset

SLOW_SPEC = {
    "outcome": "y**2",
    "treatment": "d",
    "estimator": "negbin",
    "covariates": {"optional": ["age", "wage", "incomplete"]},
}
LONG_RUNNING_SPEC = (
    "data: data.csv\noutcome: y\ntreatment: d\ncovariates: {optional: [age, wage, incomplete, x3]}\nsample: "
    "each_but(year)\ninference: {draws: 2500}\n"
)


@pytest.fixture
def fit_counts(monkeypatch):
    """Return a list that records the number of models in each call to `SingleModelAdapter.fit_batch`."""
    counts, fit_batch = [], SingleModelAdapter.fit_batch
    monkeypatch.setattr(resuming, "_MIN_CHECKPOINTED_SECONDS", 0)

    def fit_and_count(self, design, request):
        counts.append(request.fit_count)
        return fit_batch(self, design, request)

    monkeypatch.setattr(SingleModelAdapter, "fit_batch", fit_and_count)
    return counts


def test_checkpointed_run_fits_only_new_or_changed_models(frame, tmp_path, fit_counts, monkeypatch):
    def run_and_count_fits(spec=SLOW_SPEC, data=frame):
        fit_counts.clear()
        actual = mv.run(spec, data=data, checkpoints=tmp_path)
        fit_count, expected = sum(fit_counts), mv.run(spec, data=data)
        pd.testing.assert_frame_equal(actual.table, expected.table, check_exact=True, check_categorical=False)
        assert actual.summary["ensembles"][0]["std_error"] == approx_relative(
            expected.summary["ensembles"][0]["std_error"], 1e-12
        )
        return fit_count

    assert [run_and_count_fits(), run_and_count_fits()] == [8, 0]
    assert run_and_count_fits(SLOW_SPEC | {"covariates": {"optional": ["x3", "age", "wage", "incomplete"]}}) == 8
    assert run_and_count_fits(data=frame.assign(age=frame["age"] ** 2)) == 4
    assert (
        run_and_count_fits(SLOW_SPEC | {"estimator": {"method": "robust", "norm": "bisquare"}})
        == run_and_count_fits()
        == 8
    )
    monkeypatch.setattr(checkpoints, "_hash_program", lambda: b"another version")
    assert run_and_count_fits() == 8


def test_slow_batch_of_fast_models_is_checkpointed(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "_MIN_CHECKPOINTED_SECONDS", 0)
    monkeypatch.setattr(resuming, "_MIN_BATCH_SECONDS", 0)
    monkeypatch.setattr(resuming, "_MIN_MODEL_SECONDS", 1)
    expected = mv.run(SLOW_SPEC | {"estimator": "ols"}, data=frame, checkpoints=tmp_path)
    with pytest.warns(mv.MultiverseWarning, match="Took 8 fits"):
        assert mv.run(SLOW_SPEC | {"estimator": "ols"}, data=frame, checkpoints=tmp_path).summary == expected.summary


@pytest.mark.parametrize("fault", ["corrupt", "full"])
def test_unusable_checkpoints_warn_without_aborting_run(frame, tmp_path, fit_counts, monkeypatch, fault):
    connect = sqlite3.connect

    def connect_with_page_limit(*arguments, **options):
        (database := connect(*arguments, **options)).execute("PRAGMA max_page_count = 5")
        return database

    if fault == "corrupt":
        path = checkpoints.get_checkpoint_path(tmp_path)
        path.parent.mkdir(exist_ok=True)
        path.write_text("rubbish" * 99)
    monkeypatch.setattr(sqlite3, "connect", connect_with_page_limit)
    with pytest.warns(mv.MultiverseWarning, match="could not be used"):
        results = mv.run(SLOW_SPEC, data=frame, checkpoints=tmp_path)
    assert results.summary == mv.run(SLOW_SPEC, data=frame).summary


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("long")
    simulate_dataset().to_csv(directory / "data.csv")
    (directory / "long.yaml").write_text(LONG_RUNNING_SPEC)
    return directory / "long.yaml", mv.run(directory / "long.yaml").summary


def start_run_until_checkpoint(spec, output_directory, *options):
    """Start `multiverse run` and return its process once it has written a checkpoint or exited."""
    process = subprocess.Popen(
        [sys.executable, "-m", "multiverse", "run", spec, "--out", output_directory, "--no-plots", *options],
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )
    while process.poll() is None:
        with (
            suppress(sqlite3.Error),
            closing(
                sqlite3.connect(f"file:{checkpoints.get_checkpoint_path(output_directory)}?mode=ro", uri=True)
            ) as database,
        ):
            if database.execute("SELECT 1 FROM results").fetchone():
                break
        time.sleep(0.02)
    return process


@pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")
@pytest.mark.parametrize("fault", ["Ctrl-C", "kill -9", "dead worker"])
def test_repeated_command_resumes_interrupted_run(long_run, tmp_path, fault):
    import psutil

    spec, expected = long_run
    process = start_run_until_checkpoint(spec, tmp_path, "--jobs", "2")
    if fault == "dead worker":
        next(
            child for child in psutil.Process(process.pid).children() if "LokyProcess" in " ".join(child.cmdline())
        ).kill()
    else:
        os.killpg(process.pid, signal.SIGINT if fault == "Ctrl-C" else signal.SIGKILL)
    stderr = process.communicate()[1]
    assert process.returncode != 0
    assert fault != "dead worker" or ("resume" in stderr and "Traceback" not in stderr)
    assert not (tmp_path / "summary.json").exists()
    assert "from the checkpoints" in run_command("run", spec, "--out", tmp_path, "--no-plots").stderr
    assert mv.load(tmp_path).summary == expected


def test_concurrent_saves_leave_consistent_results(frame, tmp_path):
    candidates = [
        mv.run(SLOW_SPEC | {"estimator": "ols", "sample": samples}, data=frame)
        for samples in ("all", ["all", "year > 0"])
    ]
    threads = [
        threading.Thread(target=lambda results=results: [results.save(tmp_path, plots=False) for _ in range(8)])
        for results in candidates
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    stored = mv.load(tmp_path)
    assert [
        stored.summary == results.summary
        and stored.spec_text == results.spec_text
        and len(stored.table) == len(results.table)
        for results in candidates
    ].count(True) == 1


def test_dask_run_recovers_from_killed_worker(long_run, tmp_path):
    spec, expected = long_run
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        pids = client.run(os.getpid)
        process = start_run_until_checkpoint(spec, tmp_path, "--scheduler", cluster.scheduler_address)
        assert process.poll() is None, process.communicate()[1]
        assert any("return_payload" in name for name in client.who_has())
        os.kill(next(iter(pids.values())), signal.SIGKILL)
        stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 0, stderr
    assert mv.load(tmp_path).summary == expected


def test_monte_carlo_error_matches_deviation_across_seeds(frame):
    spec = SLOW_SPEC | {
        "estimator": "ols",
        "covariates": {"optional": ["age", "wage", "x3", "x4", "z1", "z2", "z3", "w", "year", "d2"]},
    }
    draws = pd.json_normalize(
        [mv.run(spec | {"draw": 100, "seed": seed}, data=frame).summary["ensembles"][0] for seed in range(60)]
    )
    for name in ("mean", "median", "estimate"):
        assert draws[f"monte_carlo_error.{name}"].mean() == approx_relative(draws[name].std(), 0.3)
