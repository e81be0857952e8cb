"""OLS by statsmodels and IV by linearmodels, under our small-sample conventions."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
lazy import statsmodels.api as sm
lazy from linearmodels import iv
lazy from statsmodels.regression import linear_model

from multiverse.core.arrays import Floats, Ints, group_indices_by_code
from multiverse.core.design import Design
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.estimators.reference.absorption import residualize_columns
from multiverse.estimators.reference.frames import (
    ColumnNames,
    ReferenceFit,
    WorkingModel,
    build_coefficient_table,
    build_dummies,
    build_frame,
    find_independent_columns,
    find_rounding_lengths,
)
from multiverse.estimators.reference.small_sample import list_partitions
from multiverse.numerics.absorption import Absorber
from multiverse.numerics.sandwich import count_clusters

MAX_DUMMY_CELLS = 3_000_000
_INSTRUMENT_KEYS = ("endogenous", "instruments")


@dataclass(frozen=True)
class ModelMatrices:
    """A model's columns, without the redundant ones."""

    outcome: pd.Series[float]
    exogenous: pd.DataFrame
    endogenous: pd.DataFrame
    instruments: pd.DataFrame
    slope_count: int
    """The regressors other than the intercept and the fixed effects."""
    remarks: list[str]
    has_redundant: bool


def should_absorb(design: Design, spec: CovarianceSpec) -> bool:
    """Return whether the fixed effects are too many to enter as dummies."""
    levels = sum(int(codes.max()) + 1 for codes in design.fixed_effects)
    return levels * design.row_count > MAX_DUMMY_CELLS and spec.kind not in ("hc2", "hc3", "cr2")


def build_matrices(design: Design, names: ColumnNames, absorb: bool = False) -> ModelMatrices:
    """Return the matrices, with the fixed effects as dummies or, with `absorb`, removed from every column."""
    arrays, row_count = design.settings.list_arrays("terms"), design.row_count
    main = pd.DataFrame({names.treatment: design.treatment, names.reported: design.reported_column})
    instrumented = []
    if "instruments" in arrays:
        instrumented = [name for name in main if name == names.treatment or design.is_effect_term_endogenous]
    frames = {
        "covariates": build_frame([*block for block in design.covariates], names.covariates, row_count),
        "exogenous_main": main.drop(columns=instrumented),
        "endogenous_main": main[instrumented],
        **{key: build_frame(arrays.get(key, ()), names.settings.get(key, ()), row_count) for key in _INSTRUMENT_KEYS},
        "outcome": pd.DataFrame({names.outcome: design.outcome}),
    }
    lengths = {key: find_rounding_lengths(frame.to_numpy(float)) for key, frame in frames.items()}
    base, remarks = pd.DataFrame(index=main.index) if absorb else build_dummies(design, names), []
    if absorb:
        for key, frame in frames.items():
            residuals = residualize_columns(frame.to_numpy(float), design.fixed_effects, design.weights)
            frames[key] = pd.DataFrame(residuals, columns=frame.columns)
        remarks.append("The fixed effects were taken out of every column first, so R² is the within R².")
    outcome = frames.pop("outcome")[names.outcome]

    def drop_redundant(*keys: str) -> list[pd.DataFrame]:
        selected = [base, *(frames[key] for key in keys)]
        rounding_lengths = np.concatenate([lengths[key] for key in keys]) if absorb else None
        is_kept = find_independent_columns(pd.concat(selected, axis=1).to_numpy(float), rounding_lengths)
        masks = np.split(is_kept, np.cumsum([frame.shape[1] for frame in selected[:-1]]))
        return [frame.loc[:, mask] for frame, mask in zip(selected, masks, strict=True)]

    regressors = drop_redundant("covariates", "exogenous_main", "endogenous", "endogenous_main")
    instruments = drop_redundant("covariates", "exogenous_main", "instruments")[-1]
    slope_count = sum(frame.shape[1] for frame in regressors[1:])
    kept_count = slope_count + regressors[0].shape[1] + instruments.shape[1]
    has_redundant = kept_count < sum(frame.shape[1] for frame in [base, *frames.values()])
    exogenous, endogenous = pd.concat(regressors[:3], axis=1), pd.concat(regressors[3:], axis=1)
    return ModelMatrices(outcome, exogenous, endogenous, instruments, slope_count, remarks, has_redundant)


def drop_dummies(design: Design, regressors: pd.DataFrame, slope_count: int) -> pd.DataFrame:
    """Return the columns of `regressors` that the fixed effects of `design`, which come first, do not span."""
    return regressors.iloc[:, -slope_count:] if design.fixed_effects else regressors


def compute_small_sample_correction(design: Design, spec: CovarianceSpec, slope_count: int) -> tuple[float, float]:
    """Return the variance multiplier and the degrees of freedom for `spec`.

    `slope_count` excludes the intercept and the fixed effects of `design`.
    """
    n, clusters = design.row_count, [design.clusters[name] for name in spec.clusters]
    residual_df = n - slope_count - Absorber(design.fixed_effects, None, n).count_non_nested_parameters(clusters)
    if spec.kind == "cr1":
        cluster_count = int(count_clusters(design, spec))
        return cluster_count / (cluster_count - 1) * (n - 1) / residual_df, cluster_count - 1
    if spec.kind in ("classical", "hc1"):
        return n / residual_df, residual_df
    return 1.0, np.inf if spec.kind == "ml" else residual_df


def stack_cluster_codes(design: Design, spec: CovarianceSpec) -> Ints:
    """Return one column of cluster codes, or two."""
    return np.column_stack([design.clusters[name] for name in spec.clusters]).squeeze()


def compute_score_covariance(scores: Floats, design: Design, spec: CovarianceSpec) -> Floats:
    """Return the uncorrected meat of a sandwich from `scores`, of shape (rows, parameters)."""

    def compute_meat(*clusters: str) -> Floats:
        sums = scores
        if clusters:
            sums = pd.DataFrame(scores).groupby([design.clusters[name] for name in clusters]).sum().to_numpy()
        return np.asarray(sums.T @ sums)

    if len(spec.clusters) == 2:
        return compute_meat(spec.clusters[0]) + compute_meat(spec.clusters[1]) - compute_meat(*spec.clusters)
    return compute_meat(*spec.clusters)


def fit_ols(design: Design, names: ColumnNames, spec: CovarianceSpec) -> ReferenceFit:
    """Fit statsmodels' OLS or WLS."""
    matrices = build_matrices(design, names, should_absorb(design, spec))
    factor, df = compute_small_sample_correction(design, spec, matrices.slope_count)
    remarks = list(matrices.remarks)
    if design.weights is None:
        model = sm.OLS(matrices.outcome, matrices.exogenous)
    else:
        model = sm.WLS(matrices.outcome, matrices.exogenous, design.weights)
    plain = model.fit()
    # Unlike the wrapper that `fit` returns, these results take a covariance.
    if spec.kind in ("classical", "ml"):
        params, unscaled = np.asarray(plain.params), np.asarray(plain.normalized_cov_params)
        result = linear_model.RegressionResults(model, params, unscaled, use_t=spec.kind != "ml")
        covariance = unscaled * plain.ssr / design.row_count
    elif spec.clusters:
        groups = stack_cluster_codes(design, spec)
        result = plain.get_robustcov_results("cluster", use_t=True, groups=groups, use_correction=False)
        covariance = result.cov_params()
    else:
        result = plain.get_robustcov_results(spec.kind.upper(), use_t=True)
        covariance = result.cov_HC0 if spec.kind == "hc1" else result.cov_params()
    if spec.kind == "cr2":
        covariance, df = _compute_cr2_covariance(
            model.exog, result.resid, design.weights, groups, list(matrices.exogenous).index(names.reported)
        )
        remarks.append(
            "statsmodels has no cr2. It is computed from the fit's residuals, and all of this table's tests use the "
            "df of the reported effect."
        )
    result.cov_params_default, result.df_resid_inference = covariance * factor, df
    wrapped = linear_model.RegressionResultsWrapper(result)
    fit = build_reference_fit(wrapped, wrapped.params, wrapped.bse, names, remarks, factor, matrices.has_redundant)
    working = partial(
        WorkingModel,
        design=design,
        regressors=drop_dummies(design, matrices.exogenous, matrices.slope_count),
        reported=names.reported,
        weights=design.weights,
        residuals=np.asarray(plain.resid),
    )
    return replace(fit, df=df, build_working_model=working, accepts_covariance=True)


def fit_two_stage(design: Design, names: ColumnNames, spec: CovarianceSpec) -> ReferenceFit:
    """Fit linearmodels' IV2SLS."""
    return _fit_instrumented(iv.IV2SLS, design, names, spec, should_absorb(design, spec))


def fit_liml(design: Design, names: ColumnNames, spec: CovarianceSpec) -> ReferenceFit:
    """Fit linearmodels' IVLIML."""
    return _fit_instrumented(iv.IVLIML, design, names, spec, should_absorb(design, spec))


def fit_gmm(design: Design, names: ColumnNames, spec: CovarianceSpec) -> ReferenceFit:
    """Fit linearmodels' IVGMM, which is defined on columns with the fixed effects removed."""
    return _fit_instrumented(iv.IVGMM, design, names, spec, bool(design.fixed_effects))


def _fit_instrumented(
    library: Any, design: Design, names: ColumnNames, spec: CovarianceSpec, absorb: bool
) -> ReferenceFit:
    matrices = build_matrices(design, names, absorb)
    factor, df = compute_small_sample_correction(design, spec, matrices.slope_count)
    exogenous = matrices.exogenous if matrices.exogenous.size else None
    columns = matrices.outcome, exogenous, matrices.endogenous, matrices.instruments
    model = library(*columns, weights=design.weights)
    options: dict[str, Any] = {"cov_type": "unadjusted" if spec.kind in ("classical", "ml") else "robust"}
    if spec.clusters:
        options = {"cov_type": "clustered", "clusters": stack_cluster_codes(design, spec)}
    remarks, is_debiased = list(matrices.remarks), spec.kind not in ("ml", "hc0")
    if library is iv.IVGMM and len(spec.clusters) == 2:
        partitions = list_partitions([design.clusters[name] for name in spec.clusters])
        first, second, both = (model.fit(cov_type="clustered", clusters=codes).std_errors ** 2 for codes in partitions)
        std_errors = np.sqrt((first + second - both) * factor)
        result = model.fit(cov_type="clustered", clusters=partitions[0], debiased=is_debiased)
        remarks.append("linearmodels has no two-way errors for GMM, so its table is clustered by the first variable.")
    else:
        std_errors = model.fit(**options).std_errors * np.sqrt(factor)
        result = model.fit(**options, debiased=is_debiased)
    if abs((ratio := std_errors[names.reported] / result.std_errors[names.reported]) - 1) > 1e-10:
        remarks.append(
            f"linearmodels counts parameters or clusters differently. The {spec.kind} standard error is its own times "
            f"{ratio:.6f}."
        )

    def build_working_model() -> WorkingModel:
        """Return 2SLS as a regression on its first-stage fits. LIML and GMM take its ratio of the two errors."""
        one_way = options | {"clusters": design.clusters[spec.clusters[0]]} if spec.clusters else options
        two_stage = iv.IV2SLS(*columns, weights=design.weights).fit(**one_way)
        instruments = pd.concat([matrices.exogenous, matrices.instruments], axis=1).to_numpy(float)
        root_weights = 1.0 if design.weights is None else np.sqrt(design.weights)[:, None]
        basis = np.linalg.qr(instruments * root_weights)[0]
        fitted = basis @ (basis.T @ (matrices.endogenous.to_numpy(float) * root_weights)) / root_weights
        regressors = pd.concat([matrices.exogenous, pd.DataFrame(fitted, columns=matrices.endogenous.columns)], axis=1)
        regressors = drop_dummies(design, regressors, matrices.slope_count)
        return WorkingModel(
            design=design,
            regressors=regressors,
            reported=names.reported,
            weights=design.weights,
            residuals=np.asarray(two_stage.resids),
            error_ratios=(model.fit(**one_way).std_errors / two_stage.std_errors)[regressors.columns],
        )

    fit = build_reference_fit(result, result.params, std_errors, names, remarks, factor, matrices.has_redundant)
    return replace(fit, df=df, build_working_model=build_working_model)


def build_reference_fit(
    result: Any,
    estimates: Any,
    std_errors: Any,
    names: ColumnNames,
    remarks: list[str],
    factor: float,
    has_redundant: bool,
) -> ReferenceFit:
    """Return the fit of a model that reports one of its coefficients."""
    table = build_coefficient_table(estimates, std_errors, names)
    return ReferenceFit(
        result,
        float(estimates[names.reported]),
        float(std_errors[names.reported]),
        table,
        remarks,
        factor,
        has_redundant,
    )


def _compute_cr2_covariance(
    x: Floats, residuals: Floats, weights: Floats | None, cluster: Ints, reported_index: int
) -> tuple[Floats, float]:
    """Return Bell and McCaffrey's covariance, and the df of column `reported_index`, from their definitions."""
    weighted = x if weights is None else x * weights[:, None]
    bread = np.linalg.inv(weighted.T @ x)
    spread, scores, squares, factors = bread @ weighted.T @ weighted @ bread, [], [], []
    for _, rows in group_indices_by_code(cluster):
        hat = x[rows] @ bread @ weighted[rows].T
        values, vectors = np.linalg.eigh(np.eye(len(rows)) - hat - hat.T + x[rows] @ spread @ x[rows].T)
        solver = bread @ weighted[rows].T @ vectors / np.sqrt(np.where(values > 1e-10, values, np.inf)) @ vectors.T
        t = solver[reported_index]
        scores.append(solver @ residuals[rows])
        squares.append(t @ t)
        factors.append(np.concatenate([t @ x[rows], t @ weighted[rows]]))
    # Under errors of variance 1, the scores of the reported column have the covariance diag(squares) + left @ right.
    left, right = factors @ np.block([[spread, -bread], [-bread, 0 * bread]]), np.transpose(factors)
    low_rank_diagonal, product = np.einsum("gp,pg->g", left, right), right @ left
    diagonal = squares + low_rank_diagonal
    total_squares = diagonal @ diagonal + np.sum(product * product.T) - low_rank_diagonal @ low_rank_diagonal
    return np.asarray(np.transpose(scores) @ scores), float(diagonal.sum() ** 2 / total_squares)
