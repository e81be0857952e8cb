"""Orthonormal bases for many subsets of the rows, as small transforms of one basis for all rows.

If the shared basis Q has the Gram matrix LLᵀ on a sample, then L⁻¹Q is orthonormal there, and a column with
coordinates r in Q has coordinates rL in it. That Gram matrix is near a multiple of the identity, so little is lost.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from multiverse.core.arrays import Bools, Floats, Ints
from multiverse.core.row_masks import RowMasks

_MAX_CONDITION_NUMBER = 1e4
"""Of a sample's Gram matrix. The relative error of a result is about this times the machine's precision."""


@dataclass(frozen=True)
class Subsamples:
    """The samples of F fits, and their bases in terms of a shared one of dimension m."""

    masks: RowMasks
    transforms: Floats
    """(F, dimension, m): the basis in which each fit has its coordinates."""
    effect_transforms: Floats
    """(F, levels, m): a basis of the intercept and the fixed effects."""

    def select_fits(self, fits: Ints | slice) -> Self:
        """Return those of `fits`."""
        return type(self)(self.masks.select_fits(fits), self.transforms[fits], self.effect_transforms[fits])

    def convert_coordinates(self, coordinates: Floats) -> Floats:
        """Return `coordinates`, of shape (..., dimension, F), in the shared basis."""
        return np.ascontiguousarray(np.vecmat(coordinates.mT, self.transforms).mT)

    def build_regressors(self, hat: Floats) -> Floats:
        """Return P, of shape (F, p, m), for which PQ has each fit's whole hat matrix as its cross-product."""
        return np.concatenate([self.effect_transforms, hat.T @ self.transforms], axis=1)


def factorize_grams(grams: Floats) -> tuple[Floats, Floats, Bools]:
    """Return L and L⁻¹ for each of `grams`, and which are too ill-conditioned. Those get the identity's."""
    identity = np.eye(grams.shape[1])
    scales = np.einsum("sii->s", grams) / len(identity)
    # The ridge lets a singular matrix through, which would otherwise raise for the whole stack.
    pivots = np.einsum("sii->si", np.linalg.cholesky(grams + 1e-12 * identity)) ** 2
    is_singular = ~(pivots.min(axis=1) * _MAX_CONDITION_NUMBER > np.maximum(scales, 1e-6))
    factors = np.linalg.cholesky(np.where(is_singular[:, None, None], identity, grams))
    inverses = np.linalg.inv(factors)
    return (
        factors,
        inverses,
        is_singular | (np.einsum("sij,sij->s", inverses, inverses) * scales > _MAX_CONDITION_NUMBER),
    )
