"""Speed of everything except fitting: compared with a peer where one exists, and otherwise at two input sizes.

Run `python -m benchmarks.features`. It prints the later tables of docs/performance.md.
"""

import json
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed
from threadpoolctl import threadpool_limits

import multiverse as mv
from benchmarks.timing import run_python, time_call, time_interleaved
from benchmarks.workloads import simulate_data
from multiverse.io.reading import read_data
from multiverse.meta_analysis.tau2 import TAU2_METHODS
from multiverse.specification.schema import DataSettings

ROOT = Path(__file__).parent.parent
LALONDE = ROOT / "examples" / "data" / "lalonde.csv"
COVARIATES = ["age", "education", "black", "hispanic", "married", "nodegree", "re75"]


def measure_seconds(function, max_runs=5):
    return time_call(function, time_budget=2, max_runs=max_runs)[0]


def _simulate_survey(rng, row_count):
    """Return 50 columns of ratings, counts, amounts and strings, with missing values in every other column."""
    column_generators = [
        *[lambda: pd.array(rng.integers(1, 6, row_count))] * 4,
        *[lambda: pd.array(rng.integers(100_000, size=row_count))] * 2,
        *[lambda: rng.lognormal(3, 1, row_count).round(2)] * 3,
        lambda: rng.choice(["north", "south", "east", "far west"], row_count),
    ]
    return pd.DataFrame(
        {i: pd.Series(column_generators[i % 10]()).mask(rng.random(row_count) < i % 2 * 0.03) for i in range(50)}
    )


def benchmark_reading(directory):
    rng, row_count, path = np.random.default_rng(0), 1_000_000, directory / "wide.csv"
    decimals, survey = pd.DataFrame(rng.normal(size=(row_count, 50)).round(5)), _simulate_survey(rng, row_count)
    decimals[0], decimals[1] = rng.choice(["north", "south"], row_count), rng.integers(999, size=row_count)
    column_counts = (50, 25, 10)
    for file_description, frame, options in (
        ("a CSV", decimals, {}),
        ("a survey with gaps and decimal commas", survey, {"sep": ";", "decimal": ","}),
    ):
        frame.add_prefix("x").to_csv(path, index=False, **options)
        peer_seconds, *durations = time_interleaved(
            15,
            partial(pd.read_csv, path, **options),
            *(
                partial(read_data, path, DataSettings(), [f"x{i}" for i in range(column_count)])
                for column_count in column_counts
            ),
        )
        for column_count, seconds in zip(column_counts, durations, strict=True):
            yield (
                f"reading {column_count} of 50 columns of {file_description}, 1,000,000 rows",
                seconds,
                "`pandas.read_csv`",
                peer_seconds,
            )


def _fit_matching_reference(frame, rows):
    """Return each model's estimate, without a standard error, from statsmodels' logit and scikit-learn's neighbors."""
    import statsmodels.api as sm
    from sklearn.neighbors import NearestNeighbors

    estimates = []
    for row in rows:
        names = {"none": [], "1975": ["re75", "u75"]}.get(row["earnings"], ["re74", "u74", "re75", "u75"])
        names = [*COVARIATES[:6], *names]
        if row["with_squares"]:
            names += ["age2", "education2"]
        data = frame[
            ((frame["source"] == row["experiment"]) & (frame["treat"] == 1)) | (frame["source"] == row["comparison"])
        ]
        is_treated, y = data["treat"].to_numpy() == 1, data["re78"].to_numpy()
        if "DiD" in row["estimator"]:
            y = y - data["re75"].to_numpy()
        score = sm.Logit(is_treated, sm.add_constant(data[names].to_numpy(float))).fit(disp=False).fittedvalues[:, None]
        search = NearestNeighbors(n_neighbors=10 if "=10" in row["estimator"] else 1).fit(score[~is_treated])
        estimates.append(np.mean(y[is_treated] - y[~is_treated][search.kneighbors(score[is_treated])[1]].mean(axis=1)))
    return estimates


def benchmark_matching():
    spec = ROOT / "specs" / "lalonde.yaml"
    results = mv.run(spec)
    frame = pd.read_csv(LALONDE)
    frame = frame.assign(
        u74=frame["re74"] == 0, u75=frame["re75"] == 0, age2=frame["age"] ** 2, education2=frame["education"] ** 2
    )
    chunks = np.array_split(results.table.sample(frac=1, random_state=0).to_dict("records"), cpu_count())

    def run_serial_loop():
        with threadpool_limits(1):  # The libraries' own threads only slow it down.
            _fit_matching_reference(frame, np.concatenate(chunks))

    seconds, serial_seconds, parallel_seconds = time_interleaved(
        15,
        lambda: mv.run(spec),
        run_serial_loop,
        lambda: Parallel(cpu_count())(delayed(_fit_matching_reference)(frame, chunk) for chunk in chunks),
    )
    yield (
        f"`specs/lalonde.yaml`, {len(results.table)} models",
        seconds,
        "a loop of logits and neighbour searches",
        serial_seconds,
    )
    yield "the same", seconds, "that loop under joblib, on all cores", parallel_seconds


def benchmark_startup(directory):
    import_seconds = measure_seconds(lambda: run_python("-c", "import pandas, matplotlib.pyplot, statsmodels.api"))
    example_seconds = measure_seconds(
        lambda: run_python("-m", "multiverse", "run", ROOT / "specs" / "card.yaml", cwd=directory)
    )
    yield (
        "the README's example, start to finish",
        example_seconds,
        "importing pandas, pyplot and statsmodels",
        import_seconds,
    )
    yield (
        "`multiverse --help`",
        measure_seconds(lambda: run_python("-m", "multiverse", "--help")),
        "starting Python",
        measure_seconds(lambda: run_python("-c", "")),
    )


def benchmark_features(scale, directory):
    """Yield each feature's description and seconds, on an input `scale` times the small one."""
    frame, rng = simulate_data(10_000 * scale, 13, seed=77), np.random.default_rng(scale)
    frame.to_csv(directory / "data.csv", index=False)
    optional = [f"x{i}" for i in range(13)]
    spec = {
        "data": str(directory / "data.csv"),
        "outcome": "y",
        "treatment": "d",
        "covariates": {"optional": optional},
        "original": {},
    }
    spec |= {
        "sample": [f"year != {i}" for i in range(scale)],
        "exclude": [{"with": optional[i : i + 4]} for i in range(8)],
    }
    (directory / "spec.yaml").write_text(json.dumps(spec))
    results = mv.run(spec)
    results.save(directory / "out", plots=False)
    yield "`mv.run` from a file, with exclusions, influence and Shapley shares", measure_seconds(lambda: mv.run(spec))
    for arguments in (
        ("check", "spec.yaml"),
        ("plot", "out", "--format", "png"),
        ("export", "out"),
        ("diff", "out", "out"),
        ("verify", "out"),
    ):
        yield (
            f"`multiverse {arguments[0]}`",
            measure_seconds(
                lambda arguments=arguments: run_python("-m", "multiverse", *arguments, cwd=directory), max_runs=1
            ),
        )
    yield "`results.save` with the report", measure_seconds(lambda: results.save(directory / "out", plots=False))
    yield "`results.filter`", measure_seconds(lambda: results.filter(with_x0=True))
    matching_spec = {
        "outcome": "y",
        "treatment": "d > 1",
        "covariates": {"optional": optional[:4]},
        "estimator": {"method": "nn", "neighbors": [1, 5]},
    }
    yield "nearest-neighbour matching, 32 models", measure_seconds(lambda: mv.run(matching_spec, data=frame))
    std_errors = rng.uniform(0.1, 1, 100_000 * scale)
    estimates = rng.normal(0, np.hypot(std_errors, 0.3))
    seconds_by_method = {
        method: measure_seconds(
            lambda method=method: mv.pool(estimates, std_errors, independent=True, tau2=method), max_runs=1
        )
        for method in TAU2_METHODS
    }
    yield "`mv.pool` of 100,000 estimates, DL", seconds_by_method["DL"]
    yield "the same, the slowest τ² estimator", max(seconds_by_method.values())
    studies = mv.pool(
        pd.DataFrame({"estimate": estimates, "se": std_errors, "group": np.arange(len(std_errors)) // 12})[
            : 600 * scale
        ],
        independent=True,
    )
    yield (
        "leave-one-out hierarchical Bayes, 600 results in 50 groups",
        measure_seconds(lambda: studies.leave_one_out("group", placebos=0)),
    )
    yield "the same with 100 placebos", measure_seconds(lambda: studies.leave_one_out("group"), max_runs=1)


def benchmark_peak_memory(directory):
    """Yield the seconds and peak megabytes of whole commands, on two data sets and on specs that exceed each limit."""
    frame = simulate_data(1_000_000, 10)
    frame.to_parquet(directory / "long.parquet")
    frame[:1_000].to_parquet(directory / "short.parquet")
    base_spec = "data: short.parquet\noutcome: y\ntreatment: d\n"
    space = f"covariates: {{optional: [{', '.join(f'x{i}' for i in range(10))}]}}\n"
    aliases = "".join(f"  a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12))
    specs = {
        "1,024 models on 1,000 rows": base_spec + space,
        "the same on 1,000,000 rows, of which it uses 96 MB": base_spec.replace("short", "long") + space,
        "refusing a spec of 100 MB": base_spec + "# padding\n" * 10_000_000,
        "refusing aliases that expand to 9^12 values": f"{base_spec}labels:\n  a0: &a0 [x]\n{aliases}",
        "refusing an expression 4,000 levels deep": f"{base_spec}sample: {'(' * 4_000}y > 0{')' * 4_000}\n",
        "refusing 2^60 specifications": f"{base_spec}covariates: {{optional: {[f'x0 > {i}' for i in range(60)]}}}\n",
        "refusing 100,000 categories as dummies": base_spec.replace("short", "long") + "covariates: [C(unit)]\n",
    }
    for description, text in specs.items():
        (directory / "spec.yaml").write_text(text)
        run = partial(run_python, "-m", "multiverse", "run", "spec.yaml", "--no-plots", cwd=directory)
        exit_code = 2 if description.startswith("refusing") else 0
        yield description, *time_call(partial(run, expected_exit_code=exit_code), max_runs=3)


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        print("| work | seconds | peer | its seconds |\n| --- | --- | --- | --- |")
        for measurements in (
            benchmark_reading(Path(directory)),
            benchmark_matching(),
            benchmark_startup(Path(directory)),
        ):
            for description, seconds, peer, peer_seconds in measurements:
                print(f"| {description} | {seconds:.2f} | {peer} | {peer_seconds:.2f} |", flush=True)
        print("\n| work | seconds | at ten times the size |\n| --- | --- | --- |")
        small_input_seconds = dict(benchmark_features(1, Path(directory)))
        for description, large_input_seconds in benchmark_features(10, Path(directory)):
            print(f"| {description} | {small_input_seconds[description]:.2f} | {large_input_seconds:.2f} |", flush=True)
        print("\n| command | seconds | peak MB |\n| --- | --- | --- |")
        for description, seconds, megabytes in benchmark_peak_memory(Path(directory)):
            print(f"| {description} | {seconds:.2f} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
