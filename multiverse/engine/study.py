"""A spec and its data, validated against each other and ready to fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from multiverse.core.arrays import Ints
from multiverse.core.dataset import Dataset
from multiverse.core.errors import DataError, MultiverseError, suggest_name, truncate_text
from multiverse.core.estimator import Estimator
from multiverse.core.estimator_info import EstimatorInfo
from multiverse.core.validation import ErrorCollector, SpecValidationError
from multiverse.design.evaluation import Evaluator
from multiverse.design.expression_checks import check_expressions, check_raw_expressions
from multiverse.design.panel_structure import check_panels
from multiverse.design.rival_treatments import check_rival_treatments
from multiverse.design.sample_checks import check_samples
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.engine.executor import TaskExecutor
from multiverse.engine.fit_results import FitResults
from multiverse.engine.fitting import fit_specifications
from multiverse.engine.inference_checks import check_draws, check_inference
from multiverse.engine.planning import plan_batches
from multiverse.engine.simulation import DataGeneratingProcess
from multiverse.engine.space_expansion import expand_space, list_indicators
from multiverse.estimators.linear.normal_theory import build_normal_theory_estimators
from multiverse.estimators.registry import build_format_1_estimators, collect_estimators
from multiverse.expressions.syntax_tree import quote_name
from multiverse.io.matrices import build_moment_dataset, check_diagonal, read_matrix
from multiverse.io.reading import DataSource, read_data
from multiverse.meta_analysis.ensemble import PoolingConfig
from multiverse.meta_analysis.shrinkage import resolve_signal_prior
from multiverse.specification.compatibility import check_support
from multiverse.specification.data_names import has_data_names, resolve_data_names
from multiverse.specification.decisions import read_space
from multiverse.specification.enumerated_space import EnumeratedSpace, enumerate_space
from multiverse.specification.grouping import EnsembleGrouping, group_specifications
from multiverse.specification.moment_checks import check_moment_support
from multiverse.specification.requests import Request, read_requests, resolve_requests
from multiverse.specification.resolution import ModelResolver
from multiverse.specification.rules import Rules, read_rules
from multiverse.specification.source import SpecSource, load_source
from multiverse.specification.space import Space
from multiverse.specification.specifications import build_from_models

type CustomEstimators = Mapping[str, Any] | None
type Spec = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class Study:
    """The validated inputs of a run."""

    source: SpecSource
    space: Space
    rules: Rules
    enumerated: EnumeratedSpace
    requests: Sequence[Request]
    grouping: EnsembleGrouping
    samples: SampleSelector
    estimators: Mapping[str, Estimator]
    path: Path | None
    """The data file, unless the data came as a DataFrame."""
    is_simulated: bool

    @property
    def dataset(self) -> Dataset:
        """The columns that were read."""
        return self.samples.evaluator.dataset

    @property
    def pooling_config(self) -> PoolingConfig:
        """The pooling settings."""
        settings = self.space.settings
        return PoolingConfig(
            settings.ensemble.tau2, settings.ensemble.weights, self.space.update_weight, settings.alpha
        )

    def plan_batches(self, stack: bool = True) -> list[Batch]:
        """Return the batches that a run would fit, or without `stack` those of one model and one set of rows."""
        return plan_batches(self.enumerated.specifications, self.samples, self.estimators, stack=stack)

    def fit_specifications(
        self, executor: TaskExecutor, selection: Ints | None = None, diagnostics_alpha: float | None = None
    ) -> FitResults:
        """Fit the specifications at the indices in `selection`, or all of them."""
        specifications, standardize = self.enumerated.specifications, self.space.settings.standardize
        return fit_specifications(
            specifications,
            self.samples,
            self.estimators,
            executor,
            standardize,
            selection,
            diagnostics_alpha,
            self.space.is_format_1,
        )

    @property
    def warnings(self) -> list[str]:
        """The warnings about the spec and the data."""
        return [*self.samples.evaluator.warnings, *self.enumerated.warnings, *self.grouping.warnings]


def load_study(spec: Spec, data: DataSource | None = None, custom_estimators: CustomEstimators = None) -> Study:
    """Return the study of a spec file or dict, with the further checks that a run needs."""
    study = prepare_study(load_source(spec), data, custom_estimators)
    error_collector = study.source.error_collector
    check_draws(
        study.space, study.enumerated.specifications, study.grouping, study.samples, study.estimators, error_collector
    )
    error_collector.raise_errors()
    return study


def prepare_study(
    source: SpecSource, data: DataSource | None = None, custom_estimators: CustomEstimators = None
) -> Study:
    """Read the data and enumerate the space, reporting all errors of one validation stage together."""
    error_collector, estimators = source.error_collector, collect_estimators(source.text, custom_estimators)
    if source.is_format_1:
        estimators |= build_format_1_estimators()
    estimator_infos = get_estimator_infos(estimators, source.is_format_1)
    space = _read_space_with_requests(source, estimator_infos)
    settings = space.settings
    if data is None and settings.data.path is not None:
        data = source.directory / Path(settings.data.path.replace("\\", "/")).expanduser()
    is_simulated = data is None and settings.data.correlations is None and settings.simulate is not None
    if is_simulated and settings.simulate:
        data = DataGeneratingProcess(settings.simulate, source.directory, error_collector).draw_dataset(
            settings.seed, 0
        )
    if data is None and isinstance(settings.data.correlations, str):
        data = source.directory / Path(settings.data.correlations).expanduser()
    dataset, resolved_space = _read_columns(space, data, error_collector)
    if dataset.has_only_moments:
        estimators = estimators | build_normal_theory_estimators(len(dataset.columns))
        estimator_infos = get_estimator_infos(estimators, source.is_format_1)
        dataset, resolved_space = _read_columns(
            _read_space_with_requests(source, estimator_infos), data, error_collector
        )
    evaluator = Evaluator(dataset, space.settings.data.day_first)
    space = expand_space(resolved_space, evaluator, error_collector)
    rules = read_rules(space, estimator_infos, error_collector)
    check_raw_expressions(space, evaluator, error_collector)
    error_collector.raise_errors()

    resolver = ModelResolver(space.always, estimator_infos["ols"])
    enumerated = enumerate_space(space, rules, resolver, error_collector)
    requests = resolve_requests(space, rules.originals, resolver, error_collector, partial(list_indicators, evaluator))
    requested = build_from_models([*request.models for request in requests])
    check_expressions(requested, evaluator, error_collector)
    check_inference(space, enumerated.specifications, error_collector)
    if dataset.has_only_moments:
        check_moment_support(
            space,
            [*enumerated.specifications.models, *requested.models],
            [*enumerated.specifications.terms, *requested.terms],
            error_collector,
        )
        error_collector.raise_errors()
    check_support(space, rules, enumerated, error_collector)
    check_expressions(enumerated.specifications, evaluator, error_collector)
    if space.earlier_outcome:
        for resolved in enumerated.specifications.models:
            with error_collector.collect_errors(("pre_programme",)):
                evaluator.check_role(
                    resolved.variables(space.earlier_outcome), resolved.model.estimator.info.outcome_type
                )
    error_collector.raise_errors()
    grouping = group_specifications(space, rules, enumerated, evaluator, error_collector)
    error_collector.raise_errors()
    samples = SampleSelector(evaluator, (node for node, _ in enumerated.specifications.iterate_expressions()))
    check_rival_treatments(enumerated.specifications, requests, samples, error_collector)
    for specifications in (enumerated.specifications, requested):
        check_samples(specifications, samples, error_collector)
        if not source.is_format_1:
            check_panels(specifications, samples, error_collector)
    error_collector.raise_errors()
    path = Path(data).expanduser().resolve() if isinstance(data, str | Path) else None
    return Study(source, space, rules, enumerated, requests, grouping, samples, estimators, path, is_simulated)


def get_estimator_infos(estimators: Mapping[str, Estimator], is_format_1: bool) -> dict[str, EstimatorInfo]:
    """Return the declarations that a spec is read against. In format 1, the default `se` was conventional."""
    return {
        name: replace(estimator.info, default_covariance_kind=estimator.info.unhashed_covariance_kind)
        if is_format_1
        else estimator.info
        for name, estimator in estimators.items()
    }


def _read_space_with_requests(source: SpecSource, estimator_infos: Mapping[str, EstimatorInfo]) -> Space:
    space = read_space(source, estimator_infos)
    with source.error_collector.collect_errors(("shrink",)):
        try:
            resolve_signal_prior(space.settings.shrink or "eef")
        except MultiverseError as error:
            raise SpecValidationError(str(error)) from None
    return replace(space, requests=read_requests(space, estimator_infos, source.error_collector))


def _read_columns(space: Space, data: DataSource | None, error_collector: ErrorCollector) -> tuple[Dataset, Space]:
    """Return the columns that `space` uses, and `space` with the names that depend on the header resolved."""
    column_nodes, settings = space.find_columns(), space.settings.data
    column_names = sorted({str(node.value) for node in column_nodes})
    if (settings.correlations is None) != (settings.n is None) or (
        settings.path and (settings.n or settings.covariances)
    ):
        error_collector.add_error(("data",), "`correlations` and `n` go together, in place of `path`.")
        raise error_collector.build_exception()
    if data is None and settings.n is None:
        error_collector.add_error(
            ("data",), "no data are named. Add a line such as `data: survey.csv`, or pass the data to the run."
        )
        raise error_collector.build_exception()
    try:
        if settings.n is None and data is not None:
            dataset = read_data(data, settings, column_names, categories=space.find_category_columns())
        else:
            matrix = read_matrix(settings.correlations if data is None else data, Path())
            if not settings.covariances:
                check_diagonal(matrix.to_numpy())
            dataset = build_moment_dataset(matrix, settings.n or 0, column_names)
    except DataError as error:
        if not error_collector.messages:
            raise
        error_collector.add_error(("data",), str(error))
        raise error_collector.build_exception() from None
    if has_data_names(space, dataset.source_names):
        with error_collector.collect_errors(()):
            space = resolve_data_names(space, dataset.source_names)
        if has_data_names(space, dataset.source_names):
            raise error_collector.build_exception()
        column_nodes = space.find_columns()
        if not {str(node.value) for node in column_nodes} <= set(column_names):
            return _read_columns(space, data, error_collector)
    variables = [decision.name for decision in space.decisions if decision.kind == "variable"]
    for node in (node for node in column_nodes if node.value not in dataset.columns):
        name = str(node.value)
        quoted_matches = [
            candidate for candidate in dataset.source_names if name in candidate and quote_name(candidate) != candidate
        ]
        hint = suggest_name(name, map(quote_name, [*dataset.source_names, *variables]))
        if name.startswith("i.") and name[2:] in dataset.source_names:
            hint = f"Write Stata's {name} as `C({name[2:]})`."
        elif quoted_matches:
            hint += f' A name with spaces or symbols goes in backticks: "{quote_name(quoted_matches[0])}".'
        elif name.isalpha() and any(name in column.labels.values() for column in dataset.columns.values()):
            hint = f'If it is a value, put it in quotes: "{name}".'
        if not dataset.columns:
            hint += " If the header was not found, set `header_row` or `separator` under `data`."
        error_collector.add_error(node.key_path, f"the data have no column '{truncate_text(name)}'. {hint}")
    return dataset, space
