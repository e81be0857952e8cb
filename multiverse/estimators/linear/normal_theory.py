"""OLS and 2SLS on rows generated from a covariance matrix, of which only the second moments are meaningful."""

from dataclasses import dataclass, replace

import numpy as np

from multiverse.core.arrays import Floats
from multiverse.core.design import Design
from multiverse.core.estimator import BatchResult, FitRequest
from multiverse.estimators.linear.estimator import OLS, TWO_STAGE, LinearEstimator
from multiverse.estimators.linear.influence import LinearInfluence
from multiverse.estimators.linear.reduced_form import VARIANCE_RATIO_COLUMNS, LinearReducedForm
from multiverse.numerics.subsets import dot_by_model


class _NormalTheoryInfluence(LinearInfluence):
    """For normal variables, Cov(a₁e₁, a₂e₂) is an inner product of the symmetric matrices a eᵀ + e aᵀ."""

    def compute_sums(self, coefficients: Floats) -> Floats:
        forms = np.array([self.basis.T @ ((self.a * row) @ self.e.T) @ self.basis for row in coefficients])
        return np.asarray((forms + forms.mT).reshape(len(forms), -1) / np.sqrt(2))


class _NormalTheoryReducedForm(LinearReducedForm):
    """Scores in the representation of `_NormalTheoryInfluence`."""

    def build_influence(self, instrument: Floats, residual: Floats) -> LinearInfluence:
        return _NormalTheoryInfluence(self.basis, instrument, residual)


@dataclass(frozen=True)
class NormalTheoryEstimator(LinearEstimator):
    """A linear estimator for data in which only the first `nonzero_row_count` rows are not 0."""

    nonzero_row_count: int

    def fit_batch(self, design: Design, request: FitRequest) -> BatchResult:
        """Fit each model of `request`."""
        result = super().fit_batch(design, request)
        assert isinstance(result.influence, LinearInfluence)
        a, e = result.influence.a / np.sqrt(design.row_count), result.influence.e
        result.influence_norms[:] = np.sqrt(dot_by_model(a, a) * dot_by_model(e, e))
        basis = result.influence.basis[:, : self.nonzero_row_count].copy()
        if isinstance(form := result.reduced_form, LinearReducedForm):
            instruments = form.instruments / np.sqrt(design.row_count)
            result = replace(
                result, reduced_form=_NormalTheoryReducedForm(basis, instruments, form.residuals, form.moments)
            )
            if (df := result.diagnostics.get("ar_df")) is not None:
                # These scores give the `ml` variance.
                result.diagnostics[VARIANCE_RATIO_COLUMNS[0]][:] = np.where(np.isinf(df), 1, design.row_count / df)
        return replace(result, influence=_NormalTheoryInfluence(basis, a, e))


def build_normal_theory_estimators(variable_count: int) -> dict[str, NormalTheoryEstimator]:
    """Return the estimators for a matrix of `variable_count` variables."""
    infos = (
        replace(
            estimator.info,
            covariance_kinds=("classical", "ml"),
            default_covariance_kind="classical",
            unhashed_covariance_kind="classical",
            stacked_parts=(),
        )
        for estimator in (OLS, TWO_STAGE)
    )
    return {info.name: NormalTheoryEstimator(info, variable_count + 1) for info in infos}
