"""Time and peak memory of whole commands, on the workloads of `benchmarks.speed` and on ten times their rows.

Run `python -m benchmarks.memory [substring of a row's name ...]`. It prints a table of docs/performance.md.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.speed import is_selected, print_table
from benchmarks.timing import run_python, time_call
from benchmarks.workloads import OPTION_WORKLOADS, WORKLOADS


def measure_command(workload):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        workload.build_data().to_parquet(directory / "data.parquet")
        (directory / "spec.yaml").write_text(json.dumps({"data": "data.parquet", **workload.build_spec()}))
        run = partial(run_python, "-m", "multiverse", "run", "spec.yaml", "--no-plots", cwd=directory)
        seconds, megabytes = time_call(run, max_runs=1)
    return f"{seconds:.1f}", f"{megabytes:,.0f}"


def main(*name_filters):
    workloads = [*WORKLOADS, *(workload for workload, _ in OPTION_WORKLOADS)]
    print_table(
        ["work", "seconds", "peak MB", "seconds at ten times the rows", "peak MB"],
        (
            [workload.name, *measure_command(workload), *measure_command(workload.scale_rows(10))]
            for workload in workloads
            if is_selected(workload, name_filters)
        ),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
