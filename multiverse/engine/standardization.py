"""Effects in standard deviations, and the sampling error of those standard deviations."""

from dataclasses import replace

import numpy as np

from multiverse.core.arrays import Floats, Ints, group_indices_by_code
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch_fitting import FittedBatch
from multiverse.engine.fit_results import FitResults
from multiverse.engine.influence_covariance import InfluenceCovariance
from multiverse.expressions.summaries import compute_standard_deviation
from multiverse.specification.model import Model


def compute_scale_factor(samples: SampleSelector, model: Model) -> float:
    """Return the multiplier that converts the effect of `model` to standard deviations."""
    return float(
        np.prod([compute_standard_deviation(values) ** power for values, power in _list_scales(samples, model)])
    )


def compute_scale_influence(samples: SampleSelector, model: Model) -> Floats:
    """Return each data row's influence on the logarithm of the scale factor."""
    influence = np.zeros(samples.evaluator.dataset.row_count)
    for values, power in _list_scales(samples, model):
        squares = (values - np.nanmean(values)) ** 2
        influence += power / 2 * np.nan_to_num((squares - np.nanmean(squares)) / np.nansum(squares))
    return influence


def add_scale_error(fits: FitResults, source: InfluenceCovariance) -> FitResults:
    """Return `fits` with the scale factor's influence in the errors of the `robust` and `cluster` options.

    An option that names its formula is used exactly, and so takes the standard deviations as known.
    """
    is_adaptive = np.array([spec.is_adaptive for spec in fits.covariance_specs])[fits.covariance_indices]
    is_adjusted = fits.is_ok & is_adaptive & source.norms.any(axis=0)
    adjusted, norms, max_norms = np.flatnonzero(is_adjusted), source.norms.copy(), source.norms.copy()
    for batch_index, members in group_indices_by_code(fits.batch_indices[adjusted]):
        batch, fitted_batch = fits.batches[batch_index], source.get_fitted_batch(batch_index)
        for model_index, group in group_indices_by_code(batch.model_indices[fits.fit_indices[adjusted[members]]]):
            indices = adjusted[members[group]]
            adjusted_norms = _compute_adjusted_norms(fits, source, batch.models[model_index], fitted_batch, indices)
            norms[:, indices], max_norms[:, indices] = adjusted_norms[0], adjusted_norms.max(axis=0)
    ratios = np.ones(len(is_adjusted))
    for covariance_index, members in group_indices_by_code(fits.covariance_indices[adjusted]):
        partitions = [source.partitions.index(name) for name in fits.covariance_specs[covariance_index].partitions]
        cells = np.ix_(partitions, adjusted[members])
        old_norms, new_norms = source.norms[cells].max(axis=0), max_norms[cells].max(axis=0)
        ratios[adjusted[members]] = np.divide(new_norms, old_norms, out=np.ones(len(members)), where=old_norms > 0)
    # Influence values from a checkpoint are summed in another order, and a resumed run must give the same table.
    ratios = ratios.round(10)
    adjusted_source = replace(
        source,
        norms=norms,
        scale_coefficients=np.where(is_adjusted, fits.estimate, 0),
        compute_scale_influence=lambda model: compute_scale_influence(fits.samples, model),
    )
    return replace(fits, std_error=fits.std_error * ratios, scale_error_ratio=ratios, covariance_source=adjusted_source)


def _compute_adjusted_norms(
    fits: FitResults, source: InfluenceCovariance, model: Model, fitted_batch: FittedBatch, indices: Ints
) -> Floats:
    """Return ‖ψ + βu‖, for influence values ψ and the scale's influence u, of shape (3, partitions, specifications).

    β is the estimate, and then 2 standard errors either side. The estimate alone covers 91% with 30 rows.
    """
    scale_influence = compute_scale_influence(fits.samples, model)
    cluster_sums = np.tile(scale_influence, (len(source.partitions), 1))
    for sums, name in zip(cluster_sums, source.partitions, strict=True):
        if name:
            codes = fits.samples.get_group_codes(source.clusters[name])
            sums[:] = np.bincount(codes, scale_influence)[codes]
    assert fitted_batch.influence is not None, "only successful fits are adjusted"
    influence = fitted_batch.influence.select_fits(fits.fit_indices[indices])
    covariances = (
        influence.compute_products(lambda rows: cluster_sums[:, fitted_batch.rows[rows]]) * fits.scale_factor[indices]
    )
    estimates = fits.estimate[indices] + np.array([0, -2, 2])[:, None, None] * fits.std_error[indices]
    norms = source.norms[:, indices]
    variances = norms**2 + 2 * estimates * covariances + estimates**2 * (cluster_sums @ scale_influence)[:, None]
    return np.asarray(np.where(norms > 0, np.sqrt(variances.clip(min=0)), 0))


def _list_scales(samples: SampleSelector, model: Model) -> list[tuple[Floats, int]]:
    """Return the values whose standard deviations are in the scale factor, each with its power."""
    treatment = samples.evaluator(model.treatment)
    scales = [(samples.evaluator(model.outcome).values, -1)]
    if not treatment.is_binary and (model.effect is None or model.treatment in model.effect.factors):
        scales.append((treatment.values, 1))
    return scales if all(compute_standard_deviation(values) > 0 for values, _ in scales) else []
