"""The linear programme of quantile regression, by a primal-dual interior-point method."""

import numpy as np

from multiverse.core.arrays import Floats

_MAX_ITERATIONS = 200
_MAX_MEAN_GAP = 1e-14
_SMOOTHED_STEP_COUNT = 8


def solve_quantile(basis: Floats, outcome: Floats, quantile: float) -> tuple[Floats, Floats]:
    """Return the coefficients on an orthonormal `basis`, and each row's score, from q − 1 to q; NaN if unsolved.

    With many rows, those far above a first estimate are summed into one, and so are those far below. The solution is
    exact if none of them then changes side (Portnoy and Koenker 1997).
    """
    band_size = int(2 * np.sqrt(basis.size)) + 200
    if 4 * band_size < len(outcome):
        start, residuals = _approximate_solution(basis, outcome, quantile, 3 * band_size)
        distances = np.abs(residuals) / np.sqrt(np.einsum("mi,mi->i", basis, basis))
        is_near = np.zeros(len(outcome), bool)
        while 2 * band_size < len(outcome):
            is_near |= distances <= np.partition(distances, band_size)[band_size]
            sides = np.array([(residuals < 0) & ~is_near, (residuals > 0) & ~is_near], float)
            reduced_basis = np.hstack([basis.compress(is_near, axis=1), basis @ sides.T])
            reduced_outcome = np.append(residuals[is_near], sides @ residuals)
            (shift,), (near_scores,) = solve_programmes(
                reduced_basis[None], reduced_outcome, quantile, np.zeros((1, len(basis)))
            )
            if np.isnan(shift).any():
                break
            has_crossed = ~is_near & ((residuals - shift @ basis) * np.sign(residuals) <= 0)
            if not has_crossed.any():
                scores = quantile - sides[0]
                scores[is_near] = near_scores[:-2]
                return start + shift, scores
            if np.count_nonzero(has_crossed) < band_size // 4:
                is_near |= has_crossed
            band_size *= 2
    (coefficients,), (scores,) = solve_programmes(basis[None], outcome, quantile, (basis @ outcome)[None])
    return coefficients, scores


def _approximate_solution(basis: Floats, outcome: Floats, quantile: float, window_size: int) -> tuple[Floats, Floats]:
    """Return coefficients and residuals after Newton steps, with the density of the `window_size` nearest rows."""
    coefficients = basis @ outcome
    residuals = outcome - coefficients @ basis
    rank = int(quantile * len(outcome))
    shift = np.partition(residuals, rank)[rank]
    coefficients, residuals = coefficients + shift * basis.sum(axis=1), residuals - shift
    for _ in range(_SMOOTHED_STEP_COUNT):
        scores, distances = quantile - (residuals < 0), np.abs(residuals)
        gradient, loss = basis @ scores, scores @ residuals
        # Sampling alone gives the gradient about this length times 10.
        if gradient @ gradient < 0.01 * quantile * (1 - quantile) * len(basis):
            break
        bandwidth = np.partition(distances, window_size)[window_size]
        near = basis.compress(distances <= bandwidth, axis=1)
        step = 2 * bandwidth * np.linalg.lstsq(near @ near.T, gradient, 1e-6)[0]
        for _ in range(10):
            moved = residuals - step @ basis
            if (quantile - (moved < 0)) @ moved < loss:
                coefficients, residuals = coefficients + step, moved
                break
            step /= 2
        else:
            break
    return coefficients, residuals


def solve_programmes(bases: Floats, outcome: Floats, quantile: float, coefficients: Floats) -> tuple[Floats, Floats]:
    """Return the coefficients and scores for `bases`, (F, m, rows), from a start of `coefficients`; NaN if unsolved.

    A residual is `parts[0] - parts[1]`, and `slacks` are the distances of its score from q and from q − 1.
    Each step is Mehrotra's predictor and corrector.
    """
    solutions, scores = np.full(coefficients.shape, np.nan), np.full((len(bases), len(outcome)), np.nan)
    active, residuals = np.arange(len(bases)), outcome - np.vecmat(coefficients, bases)
    parts = np.maximum([residuals, -residuals], 0) + np.abs(residuals).mean(axis=1, keepdims=True)
    slacks = np.array([quantile, 1 - quantile])[:, None, None] * np.ones(residuals.shape)
    signs = np.array([-1.0, 1.0])[:, None, None]
    for _ in range(_MAX_ITERATIONS):
        products = parts * slacks
        gaps = products.sum(axis=(0, 2)) / (2 * len(outcome))
        if not (is_open := gaps >= _MAX_MEAN_GAP).all():
            is_solved = gaps < _MAX_MEAN_GAP
            solutions[active[is_solved]], scores[active[is_solved]] = (
                coefficients[is_solved],
                quantile - slacks[0, is_solved],
            )
            if not is_open.any():
                break
            active, bases, coefficients, gaps = (values[is_open] for values in (active, bases, coefficients, gaps))
            parts, slacks, products = (values[:, is_open] for values in (parts, slacks, products))
        weights = 1 / (parts[0] / slacks[0] + parts[1] / slacks[1])
        # Where the solution is not unique the matrix becomes singular, and the step along the solutions is 0.
        values, vectors = np.linalg.eigh(np.nan_to_num(bases * weights[:, None] @ bases.mT))
        inverse = vectors / np.where(values > 1e-13 * values[:, -1:], values, np.inf)[:, None] @ vectors.mT
        targets = -products
        for is_predictor in (True, False):
            shift = targets[1] / slacks[1] - targets[0] / slacks[0]
            step = np.matvec(inverse, np.matvec(bases, weights * shift + (quantile - slacks[0])))
            slack_steps = signs * (weights * (shift - np.vecmat(step, bases)))
            part_steps = (targets - parts * slack_steps) / slacks
            part_sizes, slack_sizes = _find_step_sizes(parts, part_steps), _find_step_sizes(slacks, slack_steps)
            if is_predictor:
                predicted = np.vecdot(parts + part_sizes * part_steps, slacks + slack_sizes * slack_steps).sum(axis=0)
                targets = (
                    (gaps * (predicted / (2 * len(outcome) * gaps)) ** 3)[:, None] - products - part_steps * slack_steps
                )
        coefficients = coefficients + part_sizes * step
        parts += part_sizes * part_steps
        slacks += slack_sizes * slack_steps
    return solutions, scores


def _find_step_sizes(values: Floats, steps: Floats) -> Floats:
    """Return each model's largest size up to 1 that keeps `values` positive, with shape (F, 1)."""
    return np.asarray(1 / np.maximum(1, -(steps / values).min(axis=(0, 2)) / 0.9995))[:, None]
