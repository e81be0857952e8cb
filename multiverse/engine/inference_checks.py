"""Validation of joint tests before any model is fitted."""

from collections.abc import Mapping

import numpy as np

from multiverse.core.arrays import group_indices_by_code
from multiverse.core.errors import suggest_name, truncate_text
from multiverse.core.estimator import Estimator
from multiverse.core.validation import ErrorCollector, SpecValidationError
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.engine.resampling import get_assigned_variable
from multiverse.engine.resampling_method import list_test_methods, plan_tested_batches, select_method
from multiverse.engine.resampling_schemes import build_schemes
from multiverse.specification.grouping import EnsembleGrouping
from multiverse.specification.model import Model
from multiverse.specification.space import Space
from multiverse.specification.specifications import Specifications


def check_inference(space: Space, specifications: Specifications, error_collector: ErrorCollector) -> None:
    """Collect each reason why the requested joint tests would be invalid."""
    if not (settings := space.settings.inference):
        return
    variables = {decision.name for decision in space.decisions if decision.kind == "variable"}
    for node in (*term.factors for term in (*space.strata, *space.inference_clusters)):
        if any(column.value in variables for column in node.find_columns()):
            error_collector.add_error(
                node.key_path, f"{node} is one of `variables`. Write it here in terms of the data's columns."
            )
    if settings.method in ("wild", "multiplier", "score") and space.strata:
        error_collector.add_error(
            ("inference", "strata"),
            f"the {settings.method} test keeps every row, so strata do not apply. Remove them.",
        )
    names = dict.fromkeys(["outcome", "treatment", *(decision.name for decision in space.decisions)])
    for name in (name for name in settings.family if name not in names):
        error_collector.add_error(
            ("inference", "family"), f"'{truncate_text(name)}' is not a decision. {suggest_name(name, names)}"
        )
    test_method = settings.method or "bootstrap"
    methods = {resolved.model.estimator.info for resolved in specifications.models}
    for resolved in specifications.models:
        model, method = resolved.model, resolved.model.estimator.info
        if test_method not in list_test_methods(method):
            shared_tests = [
                test for test in method.joint_test_methods if all(test in other.joint_test_methods for other in methods)
            ]
            remedy = f"Use `method: {shared_tests[0]}`" if shared_tests else "Remove `inference`"
            if any(test_method in list_test_methods(other) for other in methods):
                remedy += ", or leave that estimator out"
            error_collector.add_error(
                ("inference", "method"),
                f"the {test_method} test is not valid for {method.name}. {remedy}.",
            )
        if settings.method == "permutation" and _is_outcome_derived(model):
            error_collector.add_error(
                ("inference", "method"),
                f"the outcome {model.outcome} is computed from the treatment. Use `method: bootstrap`.",
            )


def can_resample(model: Model, method: str | None) -> bool:
    """Return whether the draws of `method` test the reported term of a request's `model`."""
    is_shuffled = not _is_outcome_derived(model) and (not model.effect or model.effect.contains_node(model.treatment))
    return (method or "bootstrap") in list_test_methods(model.estimator.info) and (
        method != "permutation" or is_shuffled
    )


def _is_outcome_derived(model: Model) -> bool:
    return get_assigned_variable(model.treatment) in set(model.outcome.iterate_nodes())


def check_draws(
    space: Space,
    specifications: Specifications,
    grouping: EnsembleGrouping,
    samples: SampleSelector,
    estimators: Mapping[str, Estimator],
    error_collector: ErrorCollector,
) -> None:
    """Collect each reason why an ensemble's rows cannot be resampled, under any of its `se` options."""
    if not (settings := space.settings.inference):
        return
    covariance_specs = [resolved.se_option.spec for resolved in specifications.models]
    has_covariance_spec = {
        covariance_spec: np.array([other == covariance_spec for other in covariance_specs])[
            specifications.model_indices
        ]
        for covariance_spec in set(covariance_specs)
    }
    groups_by_message: dict[str, list[int]] = {}
    for group, spec_indices in group_indices_by_code(grouping.ensemble_indices):
        options = {
            resolved.se_option.spec: resolved.se_option.clusters
            for resolved in specifications.list_models(spec_indices)
        }
        for covariance_spec, clusters in options.items():
            variant_indices = specifications.find_covariance_variants(
                spec_indices, has_covariance_spec[covariance_spec]
            )
            tested = specifications.select_subset(
                np.unique(np.where(variant_indices >= 0, variant_indices, spec_indices))
            )
            batches = [
                batch
                for batch in plan_tested_batches(tested, samples, estimators, settings.method)
                if _may_fit(batch, samples)
            ]
            try:
                if any(covariance_spec in batch.covariance_specs for batch in batches):
                    build_schemes(samples, space, batches, clusters, select_method(samples, space, batches, clusters))
            except SpecValidationError as error:
                groups_by_message.setdefault(str(error), []).append(group)
    for message, groups in groups_by_message.items():
        is_general = len(set(groups)) == len(grouping.names)
        error_collector.add_error(
            ("inference",), message if is_general else f"in '{truncate_text(grouping.names[groups[0]])}', {message}"
        )


def _may_fit(batch: Batch, samples: SampleSelector) -> bool:
    """Return False for a batch with under three rows or a single cluster, which fails and is not tested."""
    rows = batch.select_rows(samples)[0]
    return len(rows) > 2 and any(
        all(np.ptp(samples.get_group_codes(term)[rows]) for term in se_option.clusters)
        for se_option in batch.se_options
    )
