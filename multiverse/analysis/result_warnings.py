"""Warnings about the results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from multiverse.core.arrays import Ints
from multiverse.core.record import WEAK_FIRST_STAGE_F
from multiverse.core.summary import EnsembleSummary
from multiverse.engine.fit_results import FitResults
from multiverse.engine.rare_events import MIN_EXPECTED_EVENTS, find_rare_event_models
from multiverse.engine.study import Study
from multiverse.engine.study_fits import StudyFits

MAX_FEW_CLUSTERS = 20


def list_instrument_warnings(ensembles: Sequence[EnsembleSummary], scheme: str) -> Iterator[str]:
    """Warn of weak or undefined first stages, and of ensembles that the weighting `scheme` does not apply to."""
    instrumented = [entry for entry in ensembles if "first_stages" in entry]
    count = sum(entry["first_stages"]["k"] for entry in instrumented)
    weak_count = sum(entry["first_stages"]["weak"] for entry in instrumented)
    undefined_count = sum(entry["first_stages"]["undefined"] for entry in instrumented)
    if weak_count:
        warning = (
            f"{weak_count:,} of {count:,} instrumented models have a weak first stage (F under {WEAK_FIRST_STAGE_F})."
        )
        diagnostics = [entry["instruments"] for entry in instrumented if entry["first_stages"]["weak"]]
        if any(instruments and instruments["ar_tested"] for instruments in diagnostics):
            warning += " For one such row, read its Anderson–Rubin set, `ar_low` to `ar_high`."
        yield warning
    if undefined_count:
        yield (
            f"{undefined_count:,} of {count:,} instrumented models have an undefined first-stage F, so the strength of "
            "their instruments is unknown. If they are clustered, use fewer instruments than there are clusters."
        )
    if "strength" in scheme and any(entry["weights"] != scheme for entry in instrumented):
        yield f"{scheme} weights apply to ensembles in which every model has a first-stage F. The others use precision."


def list_model_warnings(study: Study, study_fits: StudyFits, spec_indices: Ints) -> Iterator[str]:
    """Warn of a failed original, of few events, and of cr1 with few clusters, among `spec_indices`."""
    fits, originals = study_fits.space, spec_indices[study.enumerated.is_original[spec_indices]]
    if not fits.is_ok[originals].all():
        yield "The original could not be fitted, so there is no updated effect for it."
    if rare_count := _count_rare_outcomes(fits, spec_indices):
        yield (
            f"{rare_count:,} OLS models of a 0/1 outcome expect under {MIN_EXPECTED_EVENTS} events in their smaller "
            "group. A group that has few by chance gets too small a robust error. Add `classical` to `se`, and the "
            "pooled interval is then the wider of the two."
        )
    uses_cr1 = fits.is_ok & np.array([spec.kind == "cr1" for spec in fits.covariance_specs])[fits.covariance_indices]
    clustered = spec_indices[uses_cr1[spec_indices]]
    if len(clustered) and fits.n_clusters[index := clustered[fits.n_clusters[clustered].argmin()]] <= MAX_FEW_CLUSTERS:
        option = replace(fits.covariance_specs[fits.covariance_indices[index]], kind="cluster")
        yield (
            f"Some models have only {fits.n_clusters[index]:.0f} clusters. With so few, `cr1` gives intervals that are "
            f"too narrow. Prefer `se: {option}`."
        )


def _count_rare_outcomes(fits: FitResults, spec_indices: Ints) -> int:
    """Return how many rare-event models have no floor under their errors, unless some have classical errors."""
    kinds = [spec.kind for spec in fits.covariance_specs]
    if set(kinds) == {"robust"} or {"classical", "ml"} & set(kinds):
        return 0
    indices = np.intersect1d(find_rare_event_models(fits), spec_indices)
    return int(np.count_nonzero(np.array(kinds)[fits.covariance_indices[indices]] != "robust"))
