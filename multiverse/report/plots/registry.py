"""The registry of figures, and their file writers."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from matplotlib.figure import Figure

from multiverse.core.errors import ResultsError, suggest_name, truncate_text
from multiverse.core.record import Record
from multiverse.core.summary import EnsembleSummary
from multiverse.io.output_directory import FileWriter
from multiverse.report.plots import studies
from multiverse.report.plots.curve import plot_curve
from multiverse.report.plots.diagnostics import plot_instruments, plot_sensitivity
from multiverse.report.plots.distribution import plot_distribution, plot_update
from multiverse.report.plots.forests import plot_influence, plot_options, plot_outcomes, plot_requests
from multiverse.report.plots.style import FigureSize, NotebookFigure, save_figure
from multiverse.report.plots.treatment_effects import plot_posterior

PLOTS: dict[str, Callable[[Record, FigureSize], NotebookFigure]] = {
    "curve": plot_curve,
    "distribution": plot_distribution,
    "update": plot_update,
    "influence": plot_influence,
    "options": plot_options,
    "requests": plot_requests,
    "outcomes": plot_outcomes,
    "sensitivity": plot_sensitivity,
    "instruments": plot_instruments,
    "posterior": plot_posterior,
    "forest": studies.plot_forest,
    "funnel": studies.plot_funnel,
    "z_values": studies.plot_z_values,
    "shrinkage": studies.plot_shrinkage,
    "prediction": studies.plot_prediction,
}
# The predicate that some ensemble must satisfy for a figure, and its description.
_REQUIREMENTS: dict[str, tuple[Callable[[EnsembleSummary], object], str]] = {
    "update": (lambda ensemble: ensemble.get("update"), "an `original`"),
    "influence": (lambda ensemble: ensemble.get("influence"), "estimates that vary with a choice"),
    "options": (lambda ensemble: ensemble.get("influence"), "estimates that vary with a choice"),
    "sensitivity": (lambda ensemble: ensemble.get("sensitivity"), "an OLS model"),
    "instruments": (lambda ensemble: ensemble.get("instruments"), "an instrumented model"),
    "posterior": (lambda ensemble: ensemble.get("posteriors"), "a `prior`"),
    "forest": (lambda ensemble: ensemble.get("variation"), "estimates from `pool`"),
    "funnel": (lambda ensemble: ensemble.get("variation"), "estimates from `pool`"),
    "z_values": (lambda ensemble: ensemble.get("independent"), "independent studies"),
    "shrinkage": (lambda ensemble: ensemble.get("winners_curse"), "independent studies, analysed with a prior"),
    "prediction": (lambda ensemble: ensemble.get("leave_one_out"), "four or more independent studies, analysed"),
}


def list_available_plots(record: Record) -> list[str]:
    """Return the names of the figures that `record` has the results for."""
    ensembles = record.summary["ensembles"]
    is_available = {name: any(map(predicate, ensembles)) for name, (predicate, _) in _REQUIREMENTS.items()}
    is_available["requests"] = bool(record.summary["requests"])
    is_available["outcomes"] = len(ensembles) > 1
    return [name for name in PLOTS if is_available.get(name, bool(ensembles))]


def draw_plot(record: Record, name: str, size: FigureSize) -> NotebookFigure:
    """Draw the figure called `name`."""
    if name not in PLOTS:
        raise ResultsError(f"There is no plot '{truncate_text(name)}'. {suggest_name(name, PLOTS)}")
    if name not in list_available_plots(record):
        if not record.summary["ensembles"]:
            requirement = "a model that could be fitted"
        elif name == "requests":
            requirement = "`requests`"
        elif name == "outcomes":
            requirement = "several ensembles"
        else:
            requirement = _REQUIREMENTS[name][1]
        raise ResultsError(f"The {name} plot needs {requirement}, which these results lack.")
    return PLOTS[name](record, size)


def build_default_plot_writers(record: Record) -> dict[str, FileWriter]:
    """Return the writers of the figures that every run saves."""
    names, draw = list_available_plots(record), partial(draw_plot, record, size=FigureSize())
    main = build_plot_writers(draw, [name for name in names if name in ("curve", "distribution")], ["png", "pdf"])
    return main | build_plot_writers(
        draw,
        [name for name in names if name in ("update", "requests", "outcomes", "posterior", "forest", "funnel")],
        ["png"],
    )


def build_plot_writers(
    draw: Callable[[str], Figure], names: Sequence[str], formats: Sequence[str], suffix: str = ""
) -> dict[str, FileWriter]:
    """Return a writer for each figure in each format, by file name."""
    draw_cached = cache(draw)

    def write_plot(name: str, file_format: str, path: Path) -> None:
        save_figure(draw_cached(name), path, file_format)

    return {
        f"{name}{suffix}.{file_format}": partial(write_plot, name, file_format)
        for name in names
        for file_format in formats
    }
