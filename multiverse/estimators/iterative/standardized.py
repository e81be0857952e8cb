"""Linear models in coordinates that do not depend on the units or the origin of any column."""

from dataclasses import dataclass

import numpy as np

from multiverse.core.arrays import Bools, Floats
from multiverse.core.design import Design
from multiverse.core.estimator_info import SANDWICH_KINDS, EstimatorInfo
from multiverse.estimators.linear.subspaces import SubspaceBatch

ITERATIVE_INFO = EstimatorInfo(
    "",
    ("classical", *SANDWICH_KINDS),
    unhashed_covariance_kind="classical",
    supports_weights=False,
    supports_fixed_effects=False,
    holds_gil=True,
)


@dataclass(frozen=True)
class StandardizedModel:
    """A regression of `outcome` on `basis`, whose reported effect is `contrast` times the coefficients."""

    basis: Floats
    """(parameters, rows): orthonormal, and spanning the intercept."""
    outcome: Floats
    """Less its median, over its typical distance from that."""
    contrast: Floats


class StandardizedBatch:
    """The F models of a design, as `projections` (F, m, m) and `contrasts` (F, m) in one orthonormal `basis`."""

    def __init__(self, design: Design, included: Bools) -> None:
        batch = SubspaceBatch(design, included)
        centered = design.outcome - np.median(design.outcome)
        scale = np.median(np.abs(centered[centered != 0]))
        self.basis, self.outcome = batch.basis, centered / scale
        self.contrasts = np.empty((included.shape[1], len(self.basis)))
        self.projections = np.empty((*self.contrasts.shape, len(self.basis)))
        for chunk in batch:
            self.projections[chunk.models], self.contrasts[chunk.models] = chunk.projections, chunk.contrasts * scale

    def build_frame(self, fit: int) -> Floats:
        """Return orthonormal rows that span the coordinates of one model."""
        values, vectors = np.linalg.eigh(self.projections[fit])
        return np.asarray(vectors[:, values > 0.5].T)

    def build_model(self, fit: int) -> StandardizedModel:
        """Return one model in a basis of its own."""
        frame = self.build_frame(fit)
        return StandardizedModel(frame @ self.basis, self.outcome, frame @ self.contrasts[fit])
