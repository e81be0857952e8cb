"""Execution of a spec."""

import warnings
from dataclasses import replace
from pathlib import Path

from multiverse.analysis.joint_tests import add_joint_tests
from multiverse.analysis.summary import summarize_study
from multiverse.api.redaction import redact_record
from multiverse.api.results import Results
from multiverse.api.run_context import RunContext
from multiverse.core.errors import MultiverseWarning
from multiverse.engine.checkpoints import CheckpointStore, get_checkpoint_path
from multiverse.engine.cluster import connect_cluster
from multiverse.engine.executor import TaskExecutor, limit_blas_threads
from multiverse.engine.study import CustomEstimators, Spec, Study, load_study
from multiverse.engine.study_fits import fit_study
from multiverse.io.output_directory import check_overwrite_conflicts, check_writable, remove_stored_checkpoints
from multiverse.io.reading import DataSource


def run(
    spec: Spec,
    data: DataSource | None = None,
    jobs: int | None = None,
    estimators: CustomEstimators = None,
    scheduler: str | None = None,
    checkpoints: str | Path | None = None,
) -> Results:
    """Fit every specification of a spec file or dict. `data` replaces the spec's own.

    With `checkpoints`, a directory, finished work is kept in the user's cache under that directory's name.
    """
    results, notices = execute_run(
        spec,
        data,
        TaskExecutor(jobs),
        estimators,
        scheduler,
        None if checkpoints is None else Path(checkpoints).expanduser(),
    )
    for warning in [*results.summary["warnings"], *notices]:
        warnings.warn(warning, MultiverseWarning, stacklevel=2)
    return results


def execute_run(
    spec: Spec,
    data: DataSource | None,
    executor: TaskExecutor,
    estimators: CustomEstimators,
    scheduler: str | None,
    output_directory: Path | None,
) -> tuple[Results, list[str]]:
    """Run a spec and return the results with notices about the checkpoints, without emitting warnings."""
    study = load_study(spec, data, estimators)
    checkpoints = None
    if output_directory:
        remove_stored_checkpoints(output_directory)
        checkpoints = CheckpointStore(get_checkpoint_path(output_directory))
    with connect_cluster(scheduler) as cluster, limit_blas_threads():
        executor = replace(executor, checkpoints=checkpoints, cluster=cluster)
        study_fits = fit_study(study, executor)
        record = summarize_study(study, study_fits)
        if study.space.settings.inference:
            record = add_joint_tests(record, study, study_fits, executor)
    notices = []
    if checkpoints:
        checkpoints.delete_unused()
        if checkpoints.reused_count:
            notices.append(f"Took {checkpoints.reused_count:,} fits from the checkpoints.")
        if checkpoints.error_message:
            notices.append(checkpoints.error_message)
    context = RunContext(study.path, estimators, study, study_fits, _get_correlations_path(study), executor.jobs)
    return Results.from_record(redact_record(record), context), notices


def _get_correlations_path(study: Study) -> Path | None:
    simulation = study.space.settings.simulate
    if study.is_simulated and simulation and isinstance(simulation.correlations, str):
        return (study.source.directory / Path(simulation.correlations).expanduser()).resolve()
    return None


def check_destination(output_directory: Path, plots: bool) -> None:
    """Validate `output_directory` before the run, so that a long run does not fail when saving."""
    plot_files = ["curve.png", "curve.pdf", "distribution.png", "distribution.pdf"] if plots else []
    check_overwrite_conflicts(
        output_directory,
        ["results.parquet", "results.csv", "summary.json", "spec.yaml", "report.html", *plot_files],
        is_run=True,
    )
    check_writable(output_directory)
