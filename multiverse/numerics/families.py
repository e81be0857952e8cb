"""Likelihood families and their derivatives with respect to the linear predictor η."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from multiverse.core.arrays import Floats

type ScoreAndInformation = tuple[Floats, Floats]


@dataclass(frozen=True)
class Family:
    """A likelihood and its link function.

    `compute_derivatives(y, η)` returns the score and the observed information. `compute_mean(η)` returns μ, μ′ and μ″.
    """

    compute_derivatives: Callable[[Floats, Floats], ScoreAndInformation]
    compute_mean: Callable[[Floats], tuple[Floats, Floats, Floats]]
    link: Callable[[Floats], Floats]
    compute_log_likelihood: Callable[[Floats, Floats], Floats]


def _compute_logit_derivatives(y: Floats, eta: Floats) -> ScoreAndInformation:
    # In place, because this dominates a batch's run time. `buffer` holds the odds, then μ, then μ(1 − μ).
    buffer = np.exp(eta)
    complement = buffer + 1
    np.reciprocal(complement, out=complement)
    buffer *= complement
    score = y - buffer
    buffer *= complement
    return score, buffer


def _compute_logit_mean(eta: Floats) -> tuple[Floats, Floats, Floats]:
    mean = special.expit(eta)
    return mean, mean * (1 - mean), mean * (1 - mean) * (1 - 2 * mean)


def _compute_probit_derivatives(y: Floats, eta: Floats) -> ScoreAndInformation:
    sign = 2 * y - 1
    score = sign * (2 / np.pi) ** 0.5 / special.erfcx(eta * (sign * -(0.5**0.5)))
    return score, score * (score + eta)


def _compute_probit_mean(eta: Floats) -> tuple[Floats, Floats, Floats]:
    density = np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)
    return special.ndtr(eta), density, -eta * density


def _compute_poisson_derivatives(y: Floats, eta: Floats) -> ScoreAndInformation:
    mean = np.exp(eta)
    return y - mean, mean


def _compute_exponential_mean(eta: Floats) -> tuple[Floats, Floats, Floats]:
    mean = np.exp(eta)
    return mean, mean, mean


def _compute_logit_log_likelihood(y: Floats, eta: Floats) -> Floats:
    return np.asarray(y * eta - np.maximum(eta, 0) - np.log1p(np.exp(-np.abs(eta))))


def _compute_probit_log_likelihood(y: Floats, eta: Floats) -> Floats:
    return np.asarray(special.log_ndtr((2 * y - 1) * eta))


def _compute_poisson_log_likelihood(y: Floats, eta: Floats) -> Floats:
    return np.asarray(y * eta - np.exp(eta))


LOGIT = Family(_compute_logit_derivatives, _compute_logit_mean, special.logit, _compute_logit_log_likelihood)
PROBIT = Family(_compute_probit_derivatives, _compute_probit_mean, special.ndtri, _compute_probit_log_likelihood)
POISSON = Family(_compute_poisson_derivatives, _compute_exponential_mean, np.log, _compute_poisson_log_likelihood)


def build_negative_binomial(theta: float) -> Family:
    """Return the negative binomial family with variance μ + μ²/θ, for a fixed θ."""

    def compute_derivatives(y: Floats, eta: Floats) -> ScoreAndInformation:
        mean = np.exp(eta)
        share = theta / (theta + mean)
        return (y - mean) * share, mean * (1 + y / theta) * share**2

    return Family(
        compute_derivatives,
        _compute_exponential_mean,
        np.log,
        lambda y, eta: y * eta - (theta + y) * np.log1p(np.exp(eta) / theta),
    )


def compute_dispersion_derivatives(y: Floats, eta: Floats, theta: float) -> tuple[Floats, Floats, Floats]:
    """Return each row's score and information for the negative binomial's θ, and its cross-information with η."""
    mean = np.exp(eta)
    total = theta + mean
    inverse_indices, counts = pd.factorize(y)
    digamma_difference = (special.digamma(counts + theta) - special.digamma(theta))[inverse_indices]
    trigamma_difference = (special.zeta(2, counts + theta) - special.zeta(2, theta))[inverse_indices]
    score = digamma_difference - np.log1p(mean / theta) + (mean - y) / total
    information = -trigamma_difference - mean / (theta * total) + (mean - y) / total**2
    return score, information, mean * (mean - y) / total**2
