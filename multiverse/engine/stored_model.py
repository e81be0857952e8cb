"""Lookup of one row of the results by id, and its reference fit."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from multiverse.core.arrays import Ints
from multiverse.core.design import Design
from multiverse.core.errors import ResultsError, join_names, truncate_text
from multiverse.core.record import Record
from multiverse.core.row_selection import RowSelection
from multiverse.design.builder import DesignBuilder
from multiverse.engine.standardization import compute_scale_factor
from multiverse.engine.study import Study
from multiverse.estimators.reference.frames import ColumnNames, NoReferenceError, ReferenceFit
from multiverse.estimators.reference.separation import find_separated_rows
from multiverse.estimators.registry import get_reference_function
from multiverse.expressions.terms import Term
from multiverse.specification.model import CovarianceOption
from multiverse.specification.resolution import ResolvedModel
from multiverse.specification.specifications import build_from_models


class RefitError(ResultsError):
    """A stored model that no library can refit."""

    def __init__(self, spec_id: str, reason: str) -> None:
        super().__init__(f"Model {spec_id} cannot be refitted by a library: {reason}.")
        self.reason = reason


@dataclass(frozen=True)
class StoredModel:
    """A specification or a request, with its stored numbers."""

    study: Study
    resolved: ResolvedModel
    terms: list[Term]
    stored: Mapping[str, Any]
    """Its `std_error` takes the scale factor as known, as a library's does."""

    @cached_property
    def row_selection(self) -> RowSelection:
        """The rows passed to the estimator, with notes on those dropped beforehand."""
        samples, model = self.study.samples, self.resolved.model
        return samples.select_rows(
            model, samples.find_eligible_rows(model, [*self.terms, *self.resolved.se_option.clusters])
        )

    @cached_property
    def separated_rows(self) -> Ints:
        """The rows that the regressors predict perfectly, computed only if the run dropped rows."""
        rows = self.row_selection[0]
        if self.stored["n"] >= len(rows):
            return rows[:0]
        design = DesignBuilder(self.study.samples, self.resolved.model, rows).build_layout(self.terms, ()).design
        return rows[find_separated_rows(design, self.resolved.model.estimator.info)]

    @cached_property
    def rows(self) -> Ints:
        """The rows of the estimation sample."""
        return np.setdiff1d(self.row_selection[0], self.separated_rows, assume_unique=True)

    @cached_property
    def builder(self) -> DesignBuilder:
        """The builder of the design."""
        return DesignBuilder(self.study.samples, self.resolved.model, self.rows)

    @cached_property
    def design(self) -> Design:
        """The design arrays."""
        return self.builder.build_layout(self.terms, self.resolved.se_option.clusters).design

    @property
    def covariate_blocks(self) -> list[Term]:
        """The term of each covariate block of the design."""
        return self.builder.list_covariate_blocks(self.terms)

    @property
    def scale_factor(self) -> float:
        """The multiplier from the data's units to the reported units."""
        return (
            compute_scale_factor(self.study.samples, self.resolved.model)
            if self.study.space.settings.standardize
            else 1.0
        )

    def get_stored_number(self, column: str) -> float:
        """Return the stored value of `column`, or NaN if it has none. JSON holds an infinite `df` as null."""
        value = self.stored.get(column)
        return float(value) if value is not None else np.inf if column == "df" else np.nan

    def check_fitted(self) -> None:
        """Raise ResultsError if the model failed in the run."""
        if self.stored["estimate"] is None or np.isnan(self.stored["estimate"]):
            raise ResultsError(
                f"Model {self.stored['spec_id']} could not be fitted: {self.stored.get('note', 'see the summary')}."
            )

    def fit_reference(self) -> ReferenceFit:
        """Fit the model with statsmodels or linearmodels."""
        self.check_fitted()
        model, builder = self.resolved.model, self.builder
        treatment = str(Term.from_factors([model.treatment]))
        names = ColumnNames(
            str(model.outcome),
            treatment,
            str(model.effect or treatment),
            [*builder.list_column_names(block) for block in self.covariate_blocks],
            {
                key: [*builder.list_column_names(block) for block in builder.list_setting_blocks(key)]
                for key in model.estimator.list_keys("terms")
            },
            list(map(str, model.fixed_effects)),
        )
        reference_function = get_reference_function(self.study.estimators[model.estimator.info.name])
        try:
            with warnings.catch_warnings(action="ignore"):
                return reference_function(self.design, names, self.resolved.se_option.spec)
        except (NoReferenceError, ValueError) as error:  # The libraries raise ValueError for a singular matrix.
            raise RefitError(self.stored["spec_id"], truncate_text(error, 200)) from None


def find_model(record: Record, study: Study, query: str) -> StoredModel:
    """Return the model whose id starts with `query`, the request of that name, or the `original`."""
    table, requests = record.table, record.summary["requests"]
    query = str(query).strip()
    is_match = table["is_original"] if query == "original" else table["spec_id"].str.startswith(query.lower())
    rows: dict[str, Mapping[str, Any]] = {
        request["original"]["spec_id"]: request["original"]
        for request in requests
        if query == request["original"]["spec_id"]
    }
    for request in requests:
        models: list[Any] = request["test"]["terms"] if request["test"] else [request]
        rows |= {
            model["spec_id"]: model
            for model in models
            if (query == request["name"] and model is models[0]) or model["spec_id"].startswith(query.lower())
        }
    rows |= {
        str(row["spec_id"]): {str(key): value for key, value in row.items()}
        for row in table[is_match].head(20).to_dict("records")
    }
    if len(rows) != 1:
        cause = (
            f"'{truncate_text(query)}' could be {join_names(rows, 4)}"
            if rows
            else f"There is no model '{truncate_text(query)}'"
        )
        remedy = "Give a spec_id from the results table (its start will do)"
        if requests and not rows:
            remedy += ", or a request's name"
        if table["is_original"].sum() == 1:
            remedy += ", or `original`"
        raise ResultsError(f"{cause}. {remedy}.")
    ((spec_id, stored),) = rows.items()
    if "scale_error_ratio" in stored:
        stored = {**stored, "std_error": stored["std_error"] / stored["scale_error_ratio"]}
    requested = build_from_models([*(request.original, *request.models) for request in study.requests])
    for specifications in (study.enumerated.specifications, requested):
        if len(matches := np.flatnonzero(specifications.ids == np.uint64(int(spec_id, 16)))):
            spec_index = int(matches[0])
            resolved = specifications.models[specifications.model_indices[spec_index]]
            if (resolved.se_option.kind, stored.get("se_method")) == ("robust", "classical"):
                # Few events were expected, and the classical error was the larger.
                resolved = replace(resolved, se_option=CovarianceOption("classical"))
                stored = {**stored, "std_error_conventional": stored["std_error"]}
            return StoredModel(study, resolved, specifications.list_terms(spec_index), stored)
    raise ResultsError(f"The stored spec does not give model {spec_id}. Was spec.yaml edited? Run it again.")


def format_formula(resolved: ResolvedModel, terms: list[Term]) -> str:
    """Format a model as one line, with its variables expanded."""
    model = resolved.model
    regressors = " + ".join(
        map(str, [Term.from_factors([model.treatment]), *([model.effect] if model.effect else []), *terms])
    )
    details = {
        "fixed effects": " + ".join(map(str, model.fixed_effects)),
        "reporting": "the average effect" if model.is_average else model.effect,
        "by": model.estimator,
        "where": " and ".join(
            f"({condition})" if condition.op == "or" else str(condition) for condition in model.conditions
        ),
        "weights": model.weights,
        "se": resolved.se_option.spec,
    }
    return "; ".join(
        [f"{model.outcome} ~ {regressors}", *(f"{name} {value}" for name, value in details.items() if value)]
    )
