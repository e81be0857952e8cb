"""Intervals for weighted sums of estimates that share their data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Final

import numpy as np

from multiverse.core.arrays import Floats, Ints
from multiverse.core.intervals import build_interval, compute_critical_value
from multiverse.core.summary import SumInterval

_UNION_KEYS: Final = ("conf_low", "conf_high", "p_value")


@dataclass(frozen=True)
class SumCovariance:
    """The uncertainty of J sums under one `se` option."""

    covariances: Floats
    """(partitions, J, J): covariances of the parts that have influence values."""
    bound: Floats
    """(J,): Σ w·s over the estimates that have none, which are taken as perfectly correlated."""
    weighted_std_error: Floats
    """(J,): Σ w·s."""
    weighted_inverse_df: Floats
    """(J,): Σ w·s/df."""
    term_counts: Ints
    """(J,): the number of estimates in each sum."""

    @classmethod
    def from_weights(
        cls, weights: Floats, std_errors: Floats, df: Floats, covariances: Floats, is_bounded: Floats
    ) -> SumCovariance:
        """Build from `weights` of shape (J, K). `is_bounded` is 1 for the estimates that `covariances` omits."""
        weighted_errors = np.abs(weights) * std_errors
        return cls(
            covariances,
            (weighted_errors * is_bounded).sum(axis=1),
            weighted_errors.sum(axis=1),
            (weighted_errors / df).sum(axis=1),
            np.count_nonzero(weights, axis=1),
        )

    def compute_std_error(self, coefficients: Floats) -> tuple[float, float]:
        """Return the standard error and degrees of freedom of a linear combination of the sums."""
        magnitudes = np.abs(coefficients)
        exact_std_error = np.sqrt(max(float((self.covariances @ coefficients @ coefficients).max()), 0.0))
        inverse_df = float(magnitudes @ self.weighted_inverse_df)
        df = float(magnitudes @ self.weighted_std_error) / inverse_df if inverse_df else np.inf
        return float(exact_std_error + magnitudes @ self.bound), df

    def is_bound(self, coefficients: Floats) -> bool:
        """Return whether the standard error of a linear combination is only an upper bound."""
        if not self.bound.any():
            return False
        is_used = coefficients != 0
        return bool(self.bound[is_used].any() and self.term_counts[is_used].sum() > 1)


@dataclass(frozen=True)
class WeightedSums:
    """J weighted sums of estimates, and their uncertainty under each `se` option."""

    estimates: Floats
    covariances: Mapping[str, SumCovariance]
    alpha: float
    independent: bool = False
    """Whether the estimates, and so a published one too, are from separate studies."""
    design_indices: Mapping[int, int] = field(default_factory=dict)
    """For each sum whose weights may depend on the outcome, the index of that sum under design weights."""

    def compute_interval(
        self, coefficients: Mapping[int, float], design_coefficients: Mapping[int, float] | None = None
    ) -> SumInterval:
        """Return the interval of a combination of the sums, in union with that under design weights if it has any.

        `design_coefficients` replace, under design weights, `coefficients` that depend on the outcome.
        """
        interval, *others = map(self._compute_single_interval, self.list_vectors(coefficients, design_coefficients))
        if not others:
            return interval
        low, high, p_values = (np.array([interval[key], others[0][key]], float) for key in _UNION_KEYS)
        # Two rejections in opposite directions leave zero inside the interval.
        is_contradictory = low.max() > 0 > high.min()
        return interval | {
            "conf_low": float(low.min()),
            "conf_high": float(high.max()),
            "p_value": 1.0 if is_contradictory else float(p_values.max()),
            "interval_method": "union",
        }

    def list_vectors(
        self, coefficients: Mapping[int, float], design_coefficients: Mapping[int, float] | None = None
    ) -> list[Floats]:
        """Return `coefficients` with shape (J,), followed by the same under design weights if that differs."""
        vector, design_vector = np.zeros(len(self.estimates)), np.zeros(len(self.estimates))
        for index, coefficient in coefficients.items():
            vector[index] = coefficient
        for index, coefficient in (design_coefficients or coefficients).items():
            design_vector[self.design_indices.get(index, index)] = coefficient
        return [vector] if vector.tolist() == design_vector.tolist() else [vector, design_vector]

    def _compute_single_interval(self, vector: Floats) -> SumInterval:
        """Return the symmetric interval under the `se` option that makes it widest."""
        std_error_and_df = {name: covariance.compute_std_error(vector) for name, covariance in self.covariances.items()}
        widest_option, *others = std_error_and_df
        if others:
            widths = {
                name: std_error * float(compute_critical_value(df, self.alpha))
                for name, (std_error, df) in std_error_and_df.items()
            }
            widest_option = max(widths, key=widths.__getitem__)
        return {
            **build_interval(float(vector @ self.estimates), *std_error_and_df[widest_option], self.alpha),
            "interval_method": "bound" if self.covariances[widest_option].is_bound(vector) else "wald",
            "se": widest_option,
        }

    def append_published(self, estimate: float, std_error: float) -> WeightedSums:
        """Return the sums followed by a published estimate, which has no influence values."""
        covariances = {
            name: SumCovariance(
                np.pad(covariance.covariances, ((0, 0), (0, 1), (0, 1)))
                + np.diag(np.append(np.zeros_like(covariance.bound), std_error**2 if self.independent else 0.0)),
                np.append(covariance.bound, 0 if self.independent else std_error),
                np.append(covariance.weighted_std_error, std_error),
                np.append(covariance.weighted_inverse_df, 0.0),
                np.append(covariance.term_counts, 1),
            )
            for name, covariance in self.covariances.items()
        }
        return replace(self, estimates=np.append(self.estimates, estimate), covariances=covariances)
