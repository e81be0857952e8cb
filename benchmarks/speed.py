"""Fitting speed, compared with other packages in one run, on all cores.

Run `python -m benchmarks.speed [substring of a row's name ...]`. It prints the first tables of docs/performance.md.
Peers are timed on a random sample of each space's models, and their results are checked against multiverse's. They
compute only conventional errors, so theirs are compared with `std_error_conventional`.
"""

import json
import shutil
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import multiverse as mv
from benchmarks import peers
from benchmarks.timing import run_python, time_call, time_interleaved
from benchmarks.workloads import OPTION_WORKLOADS, WORKLOADS, simulate_data
from multiverse.api.check import estimate_runtime
from multiverse.engine.study import load_study

MAX_PEER_MODELS = 1_000
ESTIMATE_TOLERANCES = {"quantile": 1e-2, "robust": 1e-3, "negbin": 1e-3, "mixed": 1e-4, "poisson": 1e-5}
"""Where the peers' default convergence criteria are looser than 1e-6."""
OTHER_ERROR_FORMULAS = ("quantile", "robust", "mixed", "negbin")


def write_study(workload, frame, directory):
    frame.to_csv(directory / "data.csv", index=False)
    (directory / "spec.yaml").write_text(json.dumps({"data": "data.csv", **workload.build_spec()}))


def time_multiverse(workload, frame, directory):
    """Return the seconds and the results."""
    if not workload.uses_command_line:
        return time_call(lambda: mv.run(workload.build_spec(), data=frame))
    write_study(workload, frame, directory)
    seconds, _ = time_call(lambda: run_python("-m", "multiverse", "run", "spec.yaml", "--out", "out", cwd=directory))
    return seconds, mv.load(directory / "out")


def check_agreement(peer_name, peer_results, sample, method, row_count):
    is_fitted = ~np.isnan(peer_results[:, 0])
    estimates, std_errors = peer_results[is_fitted].T
    message = f"{peer_name} disagrees"
    np.testing.assert_allclose(
        estimates, sample["estimate"][is_fitted], ESTIMATE_TOLERANCES.get(method, 1e-6), err_msg=message
    )
    if method not in OTHER_ERROR_FORMULAS:
        # The peers' small-sample factors differ from one another by about k/n.
        tolerance = 20 / row_count + 5e-4 * (method == "poisson")
        np.testing.assert_allclose(std_errors, sample["std_error_conventional"][is_fitted], tolerance, err_msg=message)


def measure_workload(workload, peer_timers):
    frame = workload.build_data()
    with tempfile.TemporaryDirectory() as directory:
        seconds, results = time_multiverse(workload, frame, Path(directory))
        table = workload.list_rows(results)
    sample = table.sample(min(len(table), MAX_PEER_MODELS), random_state=0)
    peer_frame, sample = workload.add_scores(frame, sample)
    models = [workload.build_peer_model(row) for row in sample.to_dict("records")]
    rates = {}
    for name, time_peer in peer_timers.items():
        if timing := time_peer(peers.select_used_columns(peer_frame, models), models):
            rates[name] = timing[0]
            check_agreement(name, timing[1], sample, models[0].method, workload.row_count)
    rate = len(table) * (1 + workload.spec.get("inference", {}).get("draws", 0)) / seconds
    speedup = rate / max(rates.values())
    return [
        workload.name,
        f"{seconds:.2f}",
        f"{estimate_runtime(load_study(workload.build_spec(), frame)):.2f}",
        *(format_rate(value) for value in (rate, *map(rates.get, peer_timers))),
        f"**{format_rate(speedup)}**",
        workload.target_speedup,
    ]


def measure_option(workload, changes):
    frame, spec = workload.build_data(), workload.build_spec()
    base_spec = {key: value for key, value in (spec | changes).items() if value is not None}
    seconds, base_seconds = time_interleaved(5, *(partial(mv.run, each, data=frame) for each in (spec, base_spec)))
    predicted = estimate_runtime(load_study(spec, frame))
    cells = f"{seconds:.3f}", f"{predicted:.2f}", f"{base_seconds:.3f}", f"**{seconds / base_seconds:.1f}**"
    return [workload.name, *cells, workload.target_speedup]


def format_rate(rate):
    return "–" if rate is None else format(rate, ",.1f" if rate < 20 else ",.0f")


def print_table(header, rows):
    print("\n| " + " | ".join(header) + " |\n" + "| --- " * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def is_selected(workload, name_filters):
    return not name_filters or any(substring in workload.name for substring in name_filters)


def main(*name_filters):
    warnings.simplefilter("ignore")
    mv.run({"outcome": "y", "treatment": "d"}, data=simulate_data(100, 16))  # The first call imports the package.
    peer_timers = {"library loop": peers.time_library_loop, "pyfixest": peers.time_pyfixest}
    if shutil.which("Rscript"):
        peer_timers["R"] = peers.time_r
    print_table(
        ["work", "seconds", "`check` expects", "ours", *peer_timers, "over the fastest", "aim"],
        (measure_workload(workload, peer_timers) for workload in WORKLOADS if is_selected(workload, name_filters)),
    )
    print_table(
        ["work", "seconds", "`check` expects", "seconds without", "ratio", "aim, at most"],
        (measure_option(*pair) for pair in OPTION_WORKLOADS if is_selected(pair[0], name_filters)),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
