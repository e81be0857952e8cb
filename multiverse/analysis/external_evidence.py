"""Comparisons with external evidence: a prior, a benchmark and a pre-programme outcome."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import cast

import numpy as np

from multiverse.core.arrays import Floats, Ints
from multiverse.core.intervals import compute_p_value
from multiverse.core.summary import (
    EnsembleSummary,
    ExternalEvidence,
    Interval,
    Posterior,
    ShrunkenEstimate,
    SumInterval,
)
from multiverse.engine.fit_results import FitResults
from multiverse.engine.study import Study
from multiverse.engine.study_fits import StudyFits
from multiverse.meta_analysis.posterior import compute_posterior
from multiverse.meta_analysis.shrinkage import winners_curse
from multiverse.specification.schema import Prior
from multiverse.specification.space import Space


def compute_evidence_columns(study: Study, study_fits: StudyFits) -> dict[str, Floats]:
    """Return the table's columns for the priors, benchmarks and pre-programme outcome that the spec declares."""
    fits, space = study_fits.space, study.space
    benchmarks, codes = study.rules.benchmarks, study.enumerated.codes
    columns: dict[str, Floats] = {}
    for name, prior in space.priors.items():
        posterior = compute_posterior(
            fits.estimate, fits.std_error, fits.df, prior.mean, prior.sd, space.settings.alpha
        )
        suffix = f"_{name}" if name else ""
        columns |= {f"posterior_{field}{suffix}": values for field, values in posterior.items()}
    if benchmarks:
        benchmark = np.select(
            [rule.matches(codes) for rule, _ in benchmarks], [value for _, value in benchmarks], np.nan
        )
        columns["bias"] = fits.estimate - benchmark
    if pre_programme := study_fits.pre_programme:
        columns["pre_programme_estimate"] = pre_programme.estimate.copy()
        columns["pre_programme_p_value"] = compute_p_value(
            pre_programme.estimate / pre_programme.std_error, pre_programme.df
        )
    return columns


def summarize_evidence(
    entry: EnsembleSummary, columns: Mapping[str, Floats], fits: FitResults, spec_indices: Ints, space: Space
) -> ExternalEvidence:
    """Return an ensemble's external evidence, applying each prior once to the pooled estimate and not K times."""
    alpha = space.settings.alpha
    evidence: ExternalEvidence = {}
    subjects: dict[str, Interval | SumInterval] = {"ensemble": entry["headline"] or entry}
    if entry["update"]:
        subjects["original"] = entry["update"]["original_interval"]
    if shrink := space.settings.shrink:
        evidence["shrunken"] = [
            cast(
                ShrunkenEstimate,
                {"of": name, **asdict(winners_curse(interval["estimate"], interval["std_error"], shrink))},
            )
            for name, interval in subjects.items()
        ]
    if space.priors:
        evidence["posteriors"] = [
            _summarize_posterior(name, prior, subject, interval, alpha)
            for name, prior in space.priors.items()
            for subject, interval in subjects.items()
        ]
    masks = fits.specifications.build_estimator_masks(spec_indices) if columns else {}
    indices_by_estimator = {name: spec_indices[mask] for name, mask in masks.items()}
    if "bias" in columns:
        biases = {
            name: columns["bias"][indices][~np.isnan(columns["bias"][indices])]
            for name, indices in indices_by_estimator.items()
        }
        evidence["bias"] = [
            {
                "estimator": name,
                "k": len(values),
                "mean": float(values.mean()),
                "mean_absolute": float(np.abs(values).mean()),
                "min": float(values.min()),
                "max": float(values.max()),
            }
            for name, values in biases.items()
            if len(values)
        ]
    if "pre_programme_p_value" in columns:
        p_values = {name: columns["pre_programme_p_value"][indices] for name, indices in indices_by_estimator.items()}
        evidence["pre_programme"] = [
            {"estimator": name, "k": count, "share_rejected": (values < alpha).sum() / count}
            for name, values in p_values.items()
            if (count := int((~np.isnan(values)).sum()))
        ]
    return evidence


def _summarize_posterior(
    name: str, prior: Prior, subject: str, interval: Interval | SumInterval, alpha: float
) -> Posterior:
    estimate, std_error, df = np.array([[interval["estimate"]], [interval["std_error"]], [interval["df"]]])
    posterior = compute_posterior(estimate, std_error, df, prior.mean, prior.sd, alpha)
    return {
        "prior": name,
        "prior_mean": prior.mean,
        "prior_sd": prior.sd,
        "of": subject,
        "mean": posterior["mean"][0],
        "sd": posterior["sd"][0],
        "low": posterior["low"][0],
        "high": posterior["high"][0],
        "p_positive": posterior["p_positive"][0],
    }
