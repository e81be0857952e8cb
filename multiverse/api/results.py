"""The public results of a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from multiverse.analysis.balance import compute_balance
from multiverse.analysis.instruments import build_instrument_columns
from multiverse.analysis.joint_tests import add_joint_tests
from multiverse.analysis.sensitivity import compute_sensitivity, select_ols_models
from multiverse.analysis.summary import summarize_study
from multiverse.api.filtering import find_matching_rows
from multiverse.api.migration import migrate_record
from multiverse.api.plot import draw_model_plot
from multiverse.api.redaction import redact_record
from multiverse.api.run_context import RunContext
from multiverse.codegen.precomputed import compute_extra_columns
from multiverse.core.arrays import Array, Ints
from multiverse.core.errors import ResultsError
from multiverse.core.record import Record
from multiverse.core.summary import EnsembleSummary
from multiverse.engine.executor import TaskExecutor
from multiverse.engine.fit_results import FitResults
from multiverse.engine.stored_model import StoredModel, find_model
from multiverse.engine.study import CustomEstimators
from multiverse.engine.study_fits import StudyFits
from multiverse.io.output_directory import write_files
from multiverse.io.reading import DataSource
from multiverse.io.stored_results import build_record_writers, read_record
from multiverse.meta_analysis.studies import compute_variation
from multiverse.report.terminal import format_summary
lazy from multiverse.api.export import EXPORT_DIRECTORY, FILTERED_EXPORT_DIRECTORY, export_record, remove_exports
lazy from multiverse.report.html import render_report, render_summary
lazy from multiverse.report.plots.registry import build_default_plot_writers, draw_plot
lazy from multiverse.report.plots.style import FigureSize


@dataclass(frozen=True, eq=False, repr=False)
class Results(Record):
    """The record of a run, with access to its data."""

    context: RunContext = field(default_factory=lambda: RunContext(None))

    @classmethod
    def from_record(cls, record: Record, context: RunContext) -> Results:
        """Attach `context` to `record`."""
        return cls(record.table, record.summary, record.spec_text, context)

    def __repr__(self) -> str:
        return format_summary(self)

    def _repr_html_(self) -> str:
        return render_summary(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Results, (
            self.table,
            self.summary,
            self.spec_text,
            RunContext(self.context.path, correlations_path=self.context.correlations_path),
        )

    def filter(self, where: Any = None, /, **choices: Any) -> Results:
        """Return a subset of the space, pooled again: `filter(sample="urban", with_black=True)`, or by a mask."""
        ids = self.table["spec_id"][find_matching_rows(self, where, choices)]
        selection = self.context.find_spec_indices(self, ids)
        study, study_fits = self.context.load_study(self), self.context.load_fits(self, selection)
        space_ok_count = self.summary["filtered"] or self.summary["counts"]["ok"]
        record = summarize_study(study, study_fits, selection, space_ok_count)
        if study.space.settings.inference:
            record = add_joint_tests(record, study, study_fits, TaskExecutor(self.context.jobs), selection)
        # The copy keeps these fits when a later filter of loaded results replaces the cached ones.
        return Results.from_record(redact_record(record), replace(self.context))

    def fit(self, spec_id: str) -> Any:
        """Refit one model with statsmodels or linearmodels, and return that library's result object.

        The results of OLS and likelihood models have the row's small-sample errors. Others have the library's own.
        """
        return self._find_model(spec_id).fit_reference().result

    def data(self, spec_id: str | None = None) -> pd.DataFrame:
        """Return the columns that the spec uses, as read, and with `spec_id` those precomputed for its scripts."""
        frame = self.context.load_study(self).dataset.to_frame()
        return frame if spec_id is None else frame.assign(**compute_extra_columns(self._find_model(spec_id)))

    def joint_tests(self) -> pd.DataFrame:
        """Return each ensemble's joint tests."""
        if not any(ensemble["tests"] for ensemble in self.summary["ensembles"]):
            raise ResultsError(
                "These results have no joint tests. Add `inference: {draws: 1000}` to the spec and run it again."
            )
        return self._tabulate_ensembles(
            lambda ensemble: [{"test": name, **test} for name, test in (ensemble["tests"] or {}).items()]
        )

    def robustness(self) -> pd.DataFrame:
        """Return Young and Holsteen's statistics."""
        return self._tabulate_ensembles(lambda ensemble: [{"mean": ensemble["mean"], **ensemble["robustness"]}])

    def variation(self) -> pd.DataFrame:
        """Return the coefficient of variation, the overlap of the intervals, and the vote counts."""
        return self._tabulate_ensembles(
            lambda ensemble: [compute_variation(self.get_ensemble_rows(ensemble), self.summary["alpha"])]
        )

    def influence(self) -> pd.DataFrame:
        """Return each option's effect on the estimate, from a regression of the estimates on the choices."""
        return self._tabulate_ensembles(
            lambda ensemble: ensemble["influence"]["effects"] if ensemble["influence"] else []
        )

    def variance_shares(self) -> pd.DataFrame:
        """Return each decision's Shapley share of the variance of the estimates."""
        return self._tabulate_ensembles(lambda ensemble: ensemble["variance_shares"])

    def interactions(self) -> pd.DataFrame:
        """Return the pairs of decisions whose interaction explains the most variance."""
        return self._tabulate_ensembles(lambda ensemble: ensemble["interactions"])

    def overturn(self) -> pd.DataFrame:
        """Return the fewest changes to the original that change its significance, and that reverse its sign."""
        return self._tabulate_ensembles(lambda ensemble: ensemble["overturn"])

    def requests(self) -> pd.DataFrame:
        """Return the results of the spec's `requests`."""
        return pd.json_normalize([dict(request) for request in self.summary["requests"]], sep="_")

    def contrast_tests(self) -> pd.DataFrame:
        """Return the tests of arms, moderators and subgroups."""
        return pd.json_normalize([dict(test) for test in self.summary["contrast_tests"]], sep="_")

    def sensitivity(self) -> pd.DataFrame:
        """Return Frank's, Oster's, and Cinelli and Hazlett's indices for each OLS model."""
        return self._tabulate_models(
            select_ols_models,
            lambda study_fits, spec_indices: compute_sensitivity(study_fits.space, spec_indices, self.summary["alpha"]),
        )

    def iv_diagnostics(self) -> pd.DataFrame:
        """Return the first-stage F, Anderson–Rubin set and over-identification test of each instrumented model."""
        return self._tabulate_models(FitResults.select_instrumented_models, build_instrument_columns)

    def balance(self, spec_id: str = "original") -> pd.DataFrame:
        """Return the covariate balance of a matching or weighting model, before and after adjustment."""
        return compute_balance(self._find_model(spec_id))

    def plot_balance(self, spec_id: str = "original", width: float = 7.0, font_size: float = 8.0) -> Figure:
        """Plot the standardized differences of `balance`."""
        return draw_model_plot(self, self._find_model(spec_id), "balance", width, font_size)

    def plot_overlap(self, spec_id: str = "original", width: float = 7.0, font_size: float = 8.0) -> Figure:
        """Plot the propensity scores of a matching or weighting model."""
        return draw_model_plot(self, self._find_model(spec_id), "overlap", width, font_size)

    def plot(self, kind: str = "curve", width: float = 7.0, font_size: float = 8.0) -> Figure:
        """Draw the figure named `kind`, with `width` in inches and `font_size` in points."""
        return draw_plot(self, kind, FigureSize(width, font_size))

    def plot_curve(self, width: float = 7.0, font_size: float = 8.0) -> Figure:
        """Plot the specification curve."""
        return self.plot("curve", width, font_size)

    def plot_distribution(self, width: float = 7.0, font_size: float = 8.0) -> Figure:
        """Plot the unweighted and weighted distributions of the estimates."""
        return self.plot("distribution", width, font_size)

    def save(self, folder: str | Path, plots: bool = True) -> list[Path]:
        """Write the results to the directory `folder`, and return the paths written."""
        folder = Path(folder).expanduser()
        record = redact_record(self)
        writers = build_record_writers(record, self.context.get_input_paths(), folder)
        writers["report.html"] = lambda path: path.write_text(render_report(record), "utf-8", errors="replace")
        if plots:
            writers |= build_default_plot_writers(record)
        paths = write_files(
            folder, writers, is_run=True, outdated_directories=(EXPORT_DIRECTORY, FILTERED_EXPORT_DIRECTORY)
        )
        remove_exports(folder)
        return paths

    def export(
        self, folder: str | Path, formats: list[str] | None = None, models: list[str] | None = None
    ) -> list[Path]:
        """Write the tables and the paragraph for a manuscript. `models` are the ids for the regression table."""
        return export_record(self, self.context, Path(folder).expanduser(), formats or [], models or [])

    def _find_model(self, spec_id: str) -> StoredModel:
        return find_model(self, self.context.load_study(self), spec_id)

    def _tabulate_ensembles(
        self, list_entries: Callable[[EnsembleSummary], Sequence[Mapping[str, object]]]
    ) -> pd.DataFrame:
        return pd.DataFrame(
            [
                {"ensemble": ensemble["group"], **entry}
                for ensemble in self.summary["ensembles"]
                for entry in list_entries(ensemble)
            ]
        )

    def _tabulate_models(
        self,
        select: Callable[[FitResults, Ints], Ints],
        compute_columns: Callable[[StudyFits, Ints], Mapping[str, Array]],
    ) -> pd.DataFrame:
        spec_indices = self.context.find_spec_indices(self, self.table["spec_id"])
        study_fits = self.context.load_fits(self, spec_indices)
        selected_indices = select(study_fits.space, spec_indices)
        rows = self.table.iloc[pd.Index(spec_indices).get_indexer(pd.Index(selected_indices))]
        table = rows[["spec_id", *self.decisions, "estimate", "std_error", "is_original"]]
        return table.assign(**compute_columns(study_fits, selected_indices)) if len(selected_indices) else table


def load(folder: str | Path, data: DataSource | None = None, estimators: CustomEstimators = None) -> Results:
    """Load the results in `folder`; pass `data` if the data have moved or came from a DataFrame."""
    record, paths = read_record(Path(folder).expanduser())
    context = RunContext(
        paths.get("data") if data is None else data, estimators, correlations_path=paths.get("correlations")
    )
    return Results.from_record(migrate_record(record), context)
