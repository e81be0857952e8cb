"""The wild bootstrap for OLS, with the null of no effect imposed on each model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints, is_nested
from multiverse.core.design import Design
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.estimators.linear.regressions import RegressionBatch
from multiverse.numerics.absorption import Absorber
from multiverse.numerics.sandwich import compute_sandwich_variance


def compute_wild_draws(design: Design, included: Bools, unit: Ints, signs: Floats) -> Floats:
    """Return the estimates, standard errors and df, of shape (3, draws, F), for `signs` of shape (draws, units).

    A draw's outcome is the fit without the treatment plus its residual times each unit's sign. Its estimate and its
    scores are linear in the signs, so the rows are summed once for each model and never for a draw.
    """
    design = replace(design, clusters={"unit": unit})
    spec = CovarianceSpec("cr1", ("unit",)) if signs.shape[1] < design.row_count else CovarianceSpec("hc1")
    regressions = RegressionBatch(design, included, is_instrumented=False, needs_projections=True)
    absorber, basis = regressions.reduction.absorber, regressions.reduction.basis
    absorbed = absorber.build_basis() if _has_crossed_effects(absorber, unit) else np.empty((0, design.row_count))
    order = np.argsort(unit, kind="stable")
    starts = np.flatnonzero(np.diff(unit[order], prepend=-1))
    full_basis, split = np.vstack([absorbed, basis]).take(order, axis=1), len(absorbed)
    draws = np.empty((3, len(signs), included.shape[1]))
    for models, residuals, solution in regressions:
        assert solution.hat is not None
        parameter_count = solution.regressor_count + regressions.covariance_cache.count_absorbed_parameters(spec)
        meat = np.empty((len(signs), len(models)))
        for k, model in enumerate(models):
            weights, restricted = solution.a[:, k] @ full_basis[split:], residuals.state[1, :, k] @ full_basis[split:]
            unit_scores = np.add.reduceat(weights * restricted, starts)
            explained = signs @ np.add.reduceat(full_basis * restricted, starts, axis=1).T
            explained[:, split:] = explained[:, split:] @ solution.hat[..., k]
            scores = signs * unit_scores - explained @ np.add.reduceat(full_basis * weights, starts, axis=1)
            draws[0, :, model], meat[:, k] = signs @ unit_scores, np.einsum("dg,dg->d", scores, scores)
        variance = compute_sandwich_variance(design, spec, {"": meat, "unit": meat}.__getitem__, parameter_count)
        draws[1][:, models] = np.sqrt(variance)
        draws[2][:, models] = signs.shape[1] - 1 if spec.clusters else design.row_count - parameter_count
    draws[:2] *= regressions.scale_factors
    return draws


def can_flip_signs(fixed_effects: Sequence[Ints], unit: Ints) -> bool:
    """Return whether the fixed effects are few enough for `compute_wild_draws`."""
    absorber = Absorber(fixed_effects, None, len(unit))
    return not _has_crossed_effects(absorber, unit) or absorber.can_build_basis(sum(absorber.level_counts))


def _has_crossed_effects(absorber: Absorber, unit: Ints) -> bool:
    # Flipping whole units leaves a residual orthogonal only to the effects that are nested in them.
    return not all(is_nested(codes, unit) for codes in absorber.effects)
