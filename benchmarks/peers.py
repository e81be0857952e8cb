"""Other packages, each fitting one model at a time on all cores.

Each `time_*` function returns its models a second, excluding process start-up and imports, and a (models, 2) array of
estimates and standard errors, with NaN for the models that it had no time for. It returns None if it lacks the method.
"""

import io
import subprocess
import tempfile
import time
import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed

SECONDS_PER_WORKER = 1.5


@dataclass
class Model:
    """One specification, in the terms that the peer packages need."""

    outcome: str
    treatment: str
    terms: list
    method: str
    instruments: list
    fixed_effects: list
    se: str
    """A conventional option, such as hc1 or cr1(g)."""
    sample: str

    @property
    def cluster(self):
        return self.se[4:-1] if self.se.startswith("cr1") else None

    def build_formula(self):
        """Return the model's formula in fixest's syntax."""
        sections = [" + ".join(["1" if self.instruments else self.treatment, *self.terms])]
        if self.fixed_effects:
            sections.append(" + ".join(self.fixed_effects))
        if self.instruments:
            sections.append(f"{self.treatment} ~ " + " + ".join(self.instruments))
        return f"{self.outcome} ~ " + " | ".join(sections)


def select_used_columns(frame, models):
    names = {"g"} if models[0].method == "mixed" else set()
    for model in models:
        names |= {model.outcome, model.treatment, model.cluster, model.sample.split()[0]}
        names |= {*model.instruments, *model.fixed_effects, *(term.strip("C()") for term in model.terms)}
    return frame[[name for name in frame if name in names]]


def _time_in_parallel(build_fitter, frame, models):
    chunks = np.array_split(np.array(models, object), cpu_count())
    rates, estimates = zip(
        *Parallel(cpu_count())(delayed(_time_chunk)(build_fitter, frame, chunk) for chunk in chunks), strict=True
    )
    return sum(rates), np.vstack(estimates)


def _time_chunk(build_fitter, frame, models):
    fit_model = build_fitter(frame)
    warnings.simplefilter("ignore")
    fit_model(models[-1])
    estimates, start = np.full((len(models), 2), np.nan), time.perf_counter()
    for index, model in enumerate(models):
        estimates[index] = fit_model(model)
        if (seconds := time.perf_counter() - start) > SECONDS_PER_WORKER:
            break
    return (index + 1) / seconds, estimates


def _build_library_fitter(frame):
    """Return a function that fits a model on arrays. With complete data it absorbs fixed effects once for all."""
    import pyhdfe

    columns = {name: frame[name].to_numpy(float)[:, None] for name in frame}
    columns |= {
        f"C({name})": pd.get_dummies(frame[name], drop_first=True).to_numpy(float) for name in frame if name[0] == "f"
    }
    incomplete = {name for name in frame if frame[name].isna().any()}

    @lru_cache(32)
    def prepare_columns(sample, fixed_effects, required, names):
        is_used = np.ones(len(frame), bool)
        for name in required:
            is_used &= ~np.isnan(columns[name][:, 0])
        if sample != "all":
            name, operator, value = sample.split()
            is_used &= {"<": np.less, ">": np.greater, "!=": np.not_equal}[operator](columns[name][:, 0], float(value))
        raw = columns if is_used.all() else {name: columns[name][is_used] for name in names}
        if not fixed_effects:
            return raw, raw
        codes = np.hstack([raw[name] for name in fixed_effects])
        absorb = pyhdfe.create(codes, drop_singletons=False, compute_degrees=False).residualize
        return raw, {name: absorb(raw[name]) for name in names if name not in fixed_effects}

    def fit_model(model):
        names = (model.outcome, model.treatment, *model.terms, *model.instruments, *model.fixed_effects, model.cluster)
        is_shared = not incomplete and "!=" not in model.sample
        raw, absorbed = prepare_columns(
            model.sample,
            tuple(model.fixed_effects),
            tuple(sorted(incomplete.intersection(names))),
            tuple(columns if is_shared else filter(None, names)),
        )
        regressors = [absorbed[model.treatment], *(absorbed[term] for term in model.terms)]
        x = np.hstack(regressors if model.fixed_effects else [*regressors, np.ones_like(regressors[0])])
        group_name = "g" if model.method == "mixed" else model.cluster
        groups = raw[group_name][:, 0].astype(int) if group_name else None
        instruments = np.hstack([absorbed[name] for name in model.instruments]) if model.instruments else None
        estimate, std_error = _fit_arrays(model, absorbed[model.outcome][:, 0], x, instruments, groups)
        n, k = x.shape
        absorbed_count = sum(int(raw[name].max()) + 1 for name in model.fixed_effects if name != model.cluster)
        return estimate, std_error * np.sqrt((n - k) / (n - k - absorbed_count))

    return fit_model


def _fit_arrays(model, y, x, instruments, groups):
    import statsmodels.api as sm
    from linearmodels import iv

    if model.instruments:
        options = {"cov_type": "clustered", "clusters": groups} if model.cluster else {}
        estimator = {"2sls": iv.IV2SLS, "liml": iv.IVLIML, "gmm": iv.IVGMM}[model.method]
        result = estimator(y, x[:, 1:] if x.shape[1] > 1 else None, x[:, 0], instruments).fit(debiased=True, **options)
        return result.params.iloc[-1], result.std_errors.iloc[-1]
    options = {"cov_type": "cluster", "cov_kwds": {"groups": groups}} if model.cluster else {"cov_type": model.se}
    if model.method == "ols":
        result = sm.OLS(y, x, hasconst=not model.fixed_effects).fit(**options)
    elif model.method == "mixed":
        result = sm.MixedLM(y, x, groups).fit()
    elif model.method in ("quantile", "robust"):
        result = (sm.RLM if model.method == "robust" else sm.QuantReg)(y, x).fit()
    else:
        estimator = {"logit": sm.Logit, "poisson": sm.Poisson, "negbin": sm.NegativeBinomial}[model.method]
        result = estimator(y, x, check_rank=False).fit(cov_type="HC0", disp=False)
    return result.params[0], result.bse[0]


def _build_pyfixest_fitter(frame):
    import pyfixest as pf

    def fit_model(model):
        data = frame if model.sample == "all" else frame.query(model.sample)
        options = {
            "vcov": {"CRV1": model.cluster} if model.cluster else model.se.upper(),
            "lean": model.se != "hc3",
            "copy_data": False,
            "store_data": model.method == "quantile",
        }
        function = {"logit": pf.feglm, "poisson": pf.fepois, "quantile": pf.quantreg}.get(model.method, pf.feols)
        options |= {"logit": {"family": "logit"}, "quantile": {"method": "pfn", "seed": 0}}.get(model.method, {})
        result = function(model.build_formula(), data, **options)
        return result.coef()[model.treatment], result.se()[model.treatment]

    return fit_model


def time_library_loop(frame, models):
    """Time statsmodels, or linearmodels for models with instruments."""
    if any(model.fixed_effects and model.method not in ("ols", "2sls") for model in models):
        return None
    return _time_in_parallel(_build_library_fitter, frame, models)


def time_pyfixest(frame, models):
    """Time pyfixest."""
    if models[0].method not in ("ols", "2sls", "logit", "poisson", "quantile"):
        return None
    return _time_in_parallel(_build_pyfixest_fitter, frame, models)


def _format_r_call(model):
    data = "df" if model.sample == "all" else f"subset(df, {model.sample})"
    formula = model.build_formula().replace("C(", "factor(")
    if model.method == "mixed":
        return (
            f"coef(summary(lme4::lmer({formula} + (1 | g), {data}, control = lme4::lmerControl(calc.derivs = FALSE))))"
        )
    if model.method == "quantile":
        return f"coef(summary(quantreg::rq({formula}, data = {data}, method = 'fn'), se = 'ker'))"
    if model.method == "robust":
        return f"coef(summary(MASS::rlm({formula}, {data})))"
    function = {"logit": "feglm", "poisson": "fepois", "negbin": "fenegbin"}.get(model.method, "feols")
    options = (f"~{model.cluster}" if model.cluster else f"'{model.se}'") + (
        model.method == "logit"
    ) * ", family = 'logit'"
    return f"coeftable({function}({formula}, data = {data}, notes = FALSE, vcov = {options}))"


def time_r(frame, models):
    """Time fixest, or lme4, quantreg or MASS for the estimators that fixest lacks, with a process for each core."""
    if models[0].method in ("liml", "gmm"):
        return None
    with tempfile.TemporaryDirectory() as directory:
        frame.to_numpy(float).T.tofile(Path(directory) / "data")
        script = f"""
            suppressMessages(library(fixest)); setFixest_nthreads(1)
            df <- as.data.frame(matrix(readBin("data", "double", {frame.size}), {len(frame)}))
            names(df) <- c({", ".join(map(repr, frame.columns))})
            calls <- list({",\n".join(f"quote({_format_r_call(model)})" for model in models)})
            invisible(eval(calls[[1]]))
            time_chunk <- function(chunk) {{
                estimates <- matrix(NaN, 2, length(chunk))
                start <- proc.time()[["elapsed"]]
                for (i in seq_along(chunk)) {{
                    table <- eval(calls[[chunk[i]]])
                    estimates[, i] <- unlist(table[grepl("^(fit_)?d", rownames(table)), 1:2])
                    seconds <- proc.time()[["elapsed"]] - start
                    if (seconds > {SECONDS_PER_WORKER}) break
                }}
                list(rate = i / seconds, estimates = estimates)
            }}
            chunks <- parallel::splitIndices(length(calls), {cpu_count()})
            results <- parallel::mclapply(chunks, time_chunk, mc.cores = {cpu_count()})
            estimates <- unlist(lapply(results, `[[`, "estimates"))
            cat(sum(sapply(results, `[[`, "rate")), sprintf("%.12g", estimates))
        """
        (Path(directory) / "loop.R").write_text(script)
        output = subprocess.run(["Rscript", "loop.R"], cwd=directory, capture_output=True, text=True, check=True).stdout
    values = np.loadtxt(io.StringIO(output))
    return values[0], values[1:].reshape(-1, 2)
